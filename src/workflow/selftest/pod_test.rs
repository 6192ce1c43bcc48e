//! Tries on a pod what Runpod's documents leave open. The pod is an ordinary run's, with every layer that ends one.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::findings::{Finding, Findings, Item, SizeSearch, Status};
use crate::checks;
use crate::checks::StageName;
use crate::ledger::budget;
use crate::protocol::{LinkError, Request, TerminateMethod};
use crate::provider::ProviderError;
use crate::provider::{ErrorKind, SelfTest};
use crate::resolve::Plan;
use crate::run::ConnectedPod;
use crate::run::setup::PodSetup;
use crate::run::supervisor::outcome::AttemptError;
use crate::run::supervisor::with_teardown;
use crate::run::{RunHandle, terminate_and_confirm};
use crate::transfer::{Entry, FIRST_BATCH, Piece, Tree};
use crate::util::time::secs;
use crate::util::{Failure, Result, random_hex};

/// On either side of the two limits that Runpod has documented.
const CREATE_SIZES: [usize; 4] = [100_000, 110_000, 1_000_000, 1_100_000];
const CHUNK_SIZES: [usize; 4] = [256 << 10, FIRST_BATCH as usize, 16 << 20, 64 << 20];
/// The last is as many values as exec is documented to take.
fn part_sizes(needed: usize) -> [usize; 4] {
    [12 << 10, 192 << 10, needed, 63 * (12 << 10)]
}
/// After a size that took this long, a larger one would only measure this machine's line.
const SLOW: Duration = secs(15);
const ENDING_PATIENCE: Duration = secs(60);
const RESTART_PATIENCE: Duration = secs(180);

/// Rents one pod, and tries the items that have no finding yet until one of them uses the pod up.
pub async fn test_one_pod(handle: &RunHandle, plan: Plan, findings: &mut Findings) {
    with_teardown(handle, async {
        let calls = handle.provider.self_test().ok_or_else(|| {
            Failure::input("this provider has no self-test", "use `gpudeploy run` to try it")
        })?;
        let number = handle.supervisor().rent(&[], Some(plan)).await?;
        let attempt = handle.attempt(number);
        let pod = &handle.supervisor().connect(number)?;
        let setup = PodSetup::new(handle, pod);
        let bench = Bench { setup, calls, pod };
        let proved = handle
            .supervisor()
            .unless_stopped(bench.watched(async { Ok(setup.run_stages().await) }))
            .await??;
        let has_failed_a_stage = handle
            .attempt(number)
            .stages
            .iter()
            .any(|stage| stage.status == checks::Status::Failed);
        // A pod whose GPU is bad can still answer all the rest.
        let stages = match proved {
            Ok(()) => Status::Passed.because(format!("on {}", attempt.candidate.gpu)),
            Err(AttemptError::BadHost(failure)) if has_failed_a_stage => {
                Status::Failed.because(format!("on {}: {}", attempt.candidate.gpu, failure.message))
            }
            Err(error) => return Err(error),
        };
        if !findings.contains_key(&Item::Stages) || stages.status == Status::Failed {
            findings.insert(Item::Stages, stages);
        }
        // Before the deadline, whose ending of the pod would pass for the pod key's.
        let left = handle.attempt(number).limits.stop_at.since(handle.now());
        match handle.supervisor().unless_stopped(timeout(left, bench.go_through(findings))).await? {
            Ok(outcome) => outcome,
            Err(_) => {
                Err(budget::capped(&handle.run(), &handle.attempt(number), handle.now()).into())
            }
        }
    })
    .await
}

struct Bench<'a> {
    setup: PodSetup<'a>,
    calls: &'a dyn SelfTest,
    pod: &'a ConnectedPod,
}

impl Bench<'_> {
    /// For work during which the pod should stay as it is.
    async fn watched<T>(
        &self,
        work: impl Future<Output = Result<T, AttemptError>>,
    ) -> Result<T, AttemptError> {
        let supervisor = self.setup.handle.supervisor();
        tokio::select! {
            biased;
            done = work => done,
            error = supervisor.watch_pod(self.pod) => Err(error),
        }
    }

    /// What was seen of a pod that no longer answers afterwards says nothing of Runpod.
    async fn if_pod_lives<T>(&self, work: impl Future<Output = T>) -> Result<T, AttemptError> {
        self.watched(async {
            let seen = work.await;
            self.setup.link.status(None, None).await?;
            Ok(seen)
        })
        .await
    }

    async fn go_through(&self, findings: &mut Findings) -> Result<(), AttemptError> {
        let PodSetup { handle, link, .. } = self.setup;
        for item in Item::ALL {
            if findings.contains_key(&item) {
                continue;
            }
            handle.begin(StageName::Other(item.question().into()));
            let finding = match item {
                Item::Stages => continue,
                Item::Receiver => self.watched(self.receiver()).await?,
                Item::CreateBody => self.create_body().await?,
                Item::ProxyChunk => self.if_pod_lives(self.proxy_chunk()).await?,
                Item::ExecPart => self.if_pod_lives(self.exec_part()).await?,
                Item::PodKeyDelete | Item::LogsAfterDeletion => {
                    return self.deletion(findings).await;
                }
                Item::DiskAfterRestart => self.restart().await,
                Item::PodKeyStop => {
                    if link.has_lost_agent() {
                        self.setup.boot().await?;
                    }
                    self.own_key(TerminateMethod::Stop).await?
                }
            };
            let is_used_up = item == Item::DiskAfterRestart
                && link.failing_for().is_some()
                && !link.has_lost_agent();
            findings.insert(item, finding);
            if is_used_up {
                break;
            }
        }
        Ok(())
    }

    async fn shell(&self, script: &str) -> Result<i32, LinkError> {
        let argv = ["/bin/sh", "-c", script].map(String::from);
        self.setup.link.execute(&random_hex(8), &argv, |_, _| {}).await
    }

    async fn receiver(&self) -> Result<Finding, AttemptError> {
        Ok(match self.shell(self.calls.came_by_receiver_script()).await? {
            0 => Status::Passed.because("it took the agent"),
            _ => Status::Failed.because("the agent had to come through exec"),
        })
    }

    async fn create_body(&self) -> Result<Finding> {
        let handle = self.setup.handle;
        // No attempt has the number 0, and with this deadline `gc` would end it at once.
        let (name, needed) = (handle.run().pod_name(0, handle.now()), self.calls.create_size());
        let sizes = [needed].into_iter().chain(CREATE_SIZES);
        let climb = climb(
            sizes,
            async |bytes| self.calls.try_create(&name, bytes).await,
            |error| error.kind == ErrorKind::TooLarge,
        )
        .await;
        for pod in handle.provider.list().await?.iter().filter(|pod| pod.name == name.to_string()) {
            terminate_and_confirm(&*handle.provider, &pod.id).await?;
        }
        Ok(climb.judge(needed))
    }

    async fn proxy_chunk(&self) -> Finding {
        let (link, mut speed) = (self.setup.link, String::new());
        let there_and_back = async |bytes| {
            let (data, size, started) =
                (bytes::Bytes::from(noise(bytes)), bytes as u64, Instant::now());
            let entry =
                Entry { path: "chunk".into(), size, mode: 0o600, modified_ns: 0, is_dir: false };
            let pieces = [Piece { entry, offset: 0, len: size }];
            link.write(&pieces, data.clone()).await.map_err(|error| format!("up: {error}"))?;
            if link.read(&pieces).await.map_err(|error| format!("down: {error}"))? != data {
                return Err("it came back changed".to_owned());
            }
            speed = format!(
                ". One stream moved {:.1} MB/s",
                2e-6 * bytes as f64 / started.elapsed().as_secs_f64()
            );
            Ok(())
        };
        let mut finding =
            climb(CHUNK_SIZES, there_and_back, |_| true).await.judge(FIRST_BATCH as usize);
        finding.detail += &speed;
        finding
    }

    async fn exec_part(&self) -> Finding {
        let is_limit = |error: &ProviderError| error.kind == ErrorKind::TooLarge;
        let needed = self.calls.exec_part_size();
        climb(
            part_sizes(needed),
            async |bytes| self.calls.try_exec(&self.pod.id, &noise(bytes)).await,
            is_limit,
        )
        .await
        .judge(needed)
    }

    /// Both items, since the log must be read before the pod goes, and the pod must go whatever its key may do.
    async fn deletion(&self, findings: &mut Findings) -> Result<(), AttemptError> {
        let before = self.calls.has_log(&self.pod.id).await;
        findings.insert(Item::PodKeyDelete, self.own_key(TerminateMethod::Delete).await?);
        self.setup
            .handle
            .teardown()
            .terminate_pod(self.setup.number)
            .await
            .map_err(Failure::from)?;
        let logs = match (before, self.calls.has_log(&self.pod.id).await) {
            (Err(error), _) => {
                Status::Untried.because(format!("the living pod's could not be read: {error}"))
            }
            (Ok(false), _) => Status::Untried.because("the living pod's were empty"),
            (_, Ok(true)) => Status::Observed.because("they can still be read just after it"),
            (_, Err(error))
                if matches!(error.kind, ErrorKind::Unreachable | ErrorKind::OutcomeUnknown) =>
            {
                Status::Untried.because(error)
            }
            _ => Status::Observed.because("they go with the pod"),
        };
        findings.insert(Item::LogsAfterDeletion, logs);
        Ok(())
    }

    async fn restart(&self) -> Finding {
        let started = Instant::now();
        let outcome = timeout(RESTART_PATIENCE, self.shell(self.calls.exit_once_script())).await;
        let back = |disk: &str| {
            Status::Observed.because(format!(
                "the container came back in {} s, and its disk was {disk}",
                started.elapsed().as_secs()
            ))
        };
        match outcome {
            Ok(Ok(0)) => back("kept"),
            Ok(Err(LinkError::NoAgent)) => back("wiped"),
            Ok(Ok(_)) => Status::Untried.because("the container could not be made to exit"),
            Ok(Err(error)) => Status::Untried.because(error),
            Err(_) => Status::Observed.because(format!(
                "the container did not come back within {} s of its exit",
                RESTART_PATIENCE.as_secs()
            )),
        }
    }

    async fn own_key(&self, way: TerminateMethod) -> Result<Finding, AttemptError> {
        let (PodSetup { handle, link, .. }, started) = (self.setup, Instant::now());
        // A pod that something else has already ended proves nothing about its key.
        self.if_pod_lives(async {}).await?;
        let mut answer = None;
        loop {
            // The reply is lost when the pod goes at once, and so is a request that never arrived.
            if answer != Some(Ok(())) {
                let reply = link.call::<Result<(), String>>(&Request::EndBy(way), &[]).await;
                answer = reply.map(|(answer, _)| answer).ok().or(answer);
            }
            let pod = handle.provider.get(&self.pod.id).await.map_err(Failure::from)?;
            let seconds = started.elapsed().as_secs();
            match (pod, &answer) {
                (None, _) => {
                    return Ok(Status::Passed.because(format!("the pod was gone in {seconds} s")));
                }
                (Some(pod), _) if pod.is_stopped_for_free() && way == TerminateMethod::Stop => {
                    return Ok(
                        Status::Passed.because(format!("the pod was stopped in {seconds} s"))
                    );
                }
                (_, Some(Err(refusal))) if started.elapsed() > secs(5) => {
                    return Ok(Status::Failed.because(refusal));
                }
                (_, None) if started.elapsed() > ENDING_PATIENCE => {
                    return Ok(Status::Untried.because("the agent did not answer"));
                }
                _ if started.elapsed() > ENDING_PATIENCE => {
                    return Ok(Status::Failed.because(format!(
                        "it was accepted, and after {seconds} s the pod is still there"
                    )));
                }
                _ => sleep(secs(2)).await,
            }
        }
    }
}

async fn climb<E: ToString>(
    sizes: impl IntoIterator<Item = usize>,
    mut attempt: impl AsyncFnMut(usize) -> Result<(), E>,
    is_limit: impl Fn(&E) -> bool,
) -> SizeSearch {
    let mut climb = SizeSearch::default();
    for bytes in sizes {
        let started = Instant::now();
        // A second try keeps one lost call from passing for a limit.
        if attempt(bytes).await.is_err()
            && let Err(why) = attempt(bytes).await
        {
            (climb.stopped_at, climb.met_a_limit) =
                (Some((bytes, why.to_string())), is_limit(&why));
            break;
        }
        climb.largest = Some(bytes);
        if started.elapsed() > SLOW && bytes >= FIRST_BATCH as usize {
            break;
        }
    }
    climb
}

/// Nothing on the way can make it smaller.
fn noise(bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    blake3::Hasher::new().finalize_xof().fill(&mut data);
    data
}
