//! Tests on one pod the behaviour that its cloud does not document.
//!
//! The pod belongs to an ordinary run, so all the usual safeguards terminate it.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::findings::{Finding, Findings, Item, SizeSearch, Status};
use crate::checks;
use crate::checks::StageName;
use crate::ledger::budget;
use crate::protocol::{LinkError, Request, TerminateMethod};
use crate::provider::ProviderError;
use crate::provider::{EXIT_ONCE, ErrorKind, Question, SelfTest};
use crate::resolve::Plan;
use crate::run::ConnectedPod;
use crate::run::setup::PodSetup;
use crate::run::supervisor::outcome::AttemptError;
use crate::run::supervisor::with_teardown;
use crate::run::{RunHandle, terminate_and_confirm};
use crate::transfer::{Entry, LARGEST_BATCH, Piece, Tree, rate};
use crate::util::time::secs;
use crate::util::{Failure, Result, random_hex};

const CHUNK_SIZES: [usize; 4] = [256 << 10, LARGEST_BATCH as usize, 16 << 20, 64 << 20];
/// The last size is the documented limit of the exec call.
fn part_sizes(needed: usize) -> [usize; 4] {
    [12 << 10, 192 << 10, needed, 63 * (12 << 10)]
}
/// After a size that took this long, a larger one would only measure this machine's network speed.
const SLOW: Duration = secs(15);
const TERMINATION_TIMEOUT: Duration = secs(60);
const RESTART_TIMEOUT: Duration = secs(180);

/// Rents one pod, and tries the items that have no finding yet until one of them uses the pod up.
pub async fn test_one_pod(handle: &RunHandle, plan: Plan, findings: &mut Findings) {
    with_teardown(handle, async {
        let calls = handle.providers.first().self_test().ok_or_else(|| {
            Failure::input("this provider has no self-test", "use `gpudeploy run` to try it")
        })?;
        let number = handle.supervisor().rent(&[], Some(plan)).await?;
        let attempt = handle.attempt(number);
        let pod = &handle.supervisor().connect(number)?;
        let setup = PodSetup::new(handle, pod);
        let test = PodTest { setup, calls, pod };
        let checked = handle
            .supervisor()
            .unless_stopped(test.while_watching_pod(async { Ok(setup.run_stages().await) }))
            .await??;
        let has_failed_a_stage = handle
            .attempt(number)
            .stages
            .iter()
            .any(|stage| stage.status == checks::Status::Failed);
        // A pod whose GPU is bad can still answer all the rest.
        let stages = match checked {
            Ok(()) => Status::Passed.because(format!("on {}", attempt.candidate.gpu)),
            Err(AttemptError::BadHost(failure)) if has_failed_a_stage => {
                Status::Failed.because(format!("on {}: {}", attempt.candidate.gpu, failure.message))
            }
            Err(error) => return Err(error),
        };
        if !findings.contains_key(&Item::Stages) || stages.status == Status::Failed {
            findings.insert(Item::Stages, stages);
        }
        // Finish before the deadline. A pod that the deadline terminated would look like proof that its key works.
        let left = handle.attempt(number).limits.stop_at.since(handle.now());
        match handle
            .supervisor()
            .unless_stopped(timeout(left, test.try_remaining_items(findings)))
            .await?
        {
            Ok(outcome) => outcome,
            Err(_) => {
                Err(budget::capped(&handle.run(), &handle.attempt(number), handle.now()).into())
            }
        }
    })
    .await
}

/// The tests, and the pod that they run on.
pub(super) struct PodTest<'a> {
    pub setup: PodSetup<'a>,
    calls: &'a dyn SelfTest,
    pub pod: &'a ConnectedPod,
}

impl PodTest<'_> {
    /// Runs `work`, and fails if the pod is lost in the meantime.
    async fn while_watching_pod<T>(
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

    /// Runs `work`, and fails unless the pod still answers afterwards. A result from a dead pod says nothing about the cloud.
    pub(super) async fn if_pod_lives<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Result<T, AttemptError> {
        self.while_watching_pod(async {
            let seen = work.await;
            self.setup.link.status(None, None).await?;
            Ok(seen)
        })
        .await
    }

    async fn try_remaining_items(&self, findings: &mut Findings) -> Result<(), AttemptError> {
        let PodSetup { handle, link, .. } = self.setup;
        for &item in Item::all_for(&handle.run().job.target.site) {
            if findings.contains_key(&item) {
                continue;
            }
            handle.begin(StageName::Other(item.question().into()));
            let finding = match item {
                Item::Stages => continue,
                Item::Receiver => self.while_watching_pod(self.receiver()).await?,
                Item::CreateBody => self.create_body().await?,
                Item::ProxyChunk => self.if_pod_lives(self.proxy_chunk()).await?,
                Item::ExecPart => self.if_pod_lives(self.exec_part()).await?,
                Item::VariableSize => self.observe(Question::VariableSize).await?,
                Item::NewPodVisible => self.observe(Question::NewPodVisible).await?,
                Item::LogDelay => self.observe(Question::LogDelay).await?,
                Item::PullBilled => self.observe(Question::PullBilled).await?,
                Item::ScheduledDelete => self.observe(Question::ScheduledDelete).await?,
                Item::StopTimeMoves => self.move_stop_time(findings).await?,
                Item::StopTimeStops => self.wait_for_stop_time().await?,
                Item::PodKeyDelete | Item::LogsAfterDeletion => {
                    return self.deletion(findings).await;
                }
                Item::DiskAfterRestart => self.restart().await,
                Item::PodKeyStop => {
                    if link.has_lost_agent() {
                        self.setup.boot().await?;
                    }
                    self.terminate_with_own_key(TerminateMethod::Stop).await?
                }
            };
            let is_used_up = item == Item::PodKeyStop
                || item == Item::DiskAfterRestart
                    && link.failing_for().is_some()
                    && !link.has_lost_agent();
            findings.insert(item, finding);
            if is_used_up {
                break;
            }
        }
        Ok(())
    }

    pub(super) async fn shell(&self, script: &str) -> Result<i32, LinkError> {
        let argv = ["/bin/sh", "-c", script].map(String::from);
        self.setup.link.execute(&random_hex(8), &argv, |_, _| {}).await
    }

    async fn observe(&self, question: Question) -> Result<Finding, AttemptError> {
        Ok(match self.if_pod_lives(self.calls.observe(question, &self.pod.id)).await? {
            Some(Ok(answer)) => Status::Observed.because(answer),
            Some(Err(error)) => Status::Untried.because(error),
            None => Status::Untried.because("this cloud cannot be asked that"),
        })
    }

    async fn receiver(&self) -> Result<Finding, AttemptError> {
        let Some(exec) = self.calls.exec() else {
            return Ok(Status::Passed.because("there is no other way"));
        };
        Ok(match self.shell(exec.came_by_receiver_script()).await? {
            0 => Status::Passed.because("it received the agent"),
            _ => Status::Failed.because("the agent had to be uploaded through exec"),
        })
    }

    async fn create_body(&self) -> Result<Finding> {
        let handle = self.setup.handle;
        // No attempt has the number 0, and with this deadline `gc` would terminate it at once.
        let name = handle.run().pod_name(0, handle.now());
        let needed = self.calls.create_size();
        let sizes = [needed].into_iter().chain(self.calls.larger_create_sizes().iter().copied());
        let search = try_growing_sizes(
            sizes,
            async |bytes| self.calls.try_create(&name, bytes).await,
            |error| error.kind == ErrorKind::TooLarge,
        )
        .await;
        for pod in
            handle.providers.first().list().await?.iter().filter(|pod| pod.name == name.to_string())
        {
            terminate_and_confirm(handle.providers.first(), &pod.id).await?;
        }
        Ok(search.judge(needed))
    }

    async fn proxy_chunk(&self) -> Finding {
        let link = self.setup.link;
        let mut speed = String::new();
        let upload_and_download = async |bytes| {
            let data = rate::sample(bytes as u64);
            let size = bytes as u64;
            let started = Instant::now();
            let entry = Entry { path: "chunk".into(), size, mode: 0o600, ..Entry::default() };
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
        let mut finding = try_growing_sizes(CHUNK_SIZES, upload_and_download, |_| true)
            .await
            .judge(LARGEST_BATCH as usize);
        finding.detail += &speed;
        finding
    }

    async fn exec_part(&self) -> Finding {
        let is_limit = |error: &ProviderError| error.kind == ErrorKind::TooLarge;
        let Some(exec) = self.calls.exec() else {
            return Status::Untried.because("this cloud has no exec call");
        };
        let needed = exec.part_size();
        try_growing_sizes(
            part_sizes(needed),
            async |bytes| exec.try_part(&self.pod.id, &rate::sample(bytes as u64)).await,
            is_limit,
        )
        .await
        .judge(needed)
    }

    /// Tests two items. The log must be read before the pod is deleted, and the pod must be deleted even if its own key cannot do that.
    async fn deletion(&self, findings: &mut Findings) -> Result<(), AttemptError> {
        let before = self.calls.has_log(&self.pod.id).await;
        findings.insert(
            Item::PodKeyDelete,
            self.terminate_with_own_key(TerminateMethod::Delete).await?,
        );
        self.setup
            .handle
            .teardown()
            .terminate_pod(self.setup.number)
            .await
            .map_err(Failure::from)?;
        let logs = match (before, self.calls.has_log(&self.pod.id).await) {
            (Err(error), _) => Status::Untried
                .because(format!("the running pod's logs could not be read: {error}")),
            (Ok(false), _) => Status::Untried.because("the running pod's logs were empty"),
            (_, Ok(true)) => {
                Status::Observed.because("they can still be read just after the deletion")
            }
            (_, Err(error))
                if matches!(error.kind, ErrorKind::Unreachable | ErrorKind::OutcomeUnknown) =>
            {
                Status::Untried.because(error)
            }
            _ => Status::Observed.because("they are deleted with the pod"),
        };
        findings.insert(Item::LogsAfterDeletion, logs);
        Ok(())
    }

    async fn restart(&self) -> Finding {
        let started = Instant::now();
        let outcome = timeout(RESTART_TIMEOUT, self.shell(EXIT_ONCE)).await;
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
                RESTART_TIMEOUT.as_secs()
            )),
        }
    }

    /// Asks the pod to delete or stop itself with its own key.
    async fn terminate_with_own_key(
        &self,
        method: TerminateMethod,
    ) -> Result<Finding, AttemptError> {
        let PodSetup { handle, link, .. } = self.setup;
        let started = Instant::now();
        // A pod that something else has already terminated proves nothing about its key.
        self.if_pod_lives(async {}).await?;
        let mut answer = None;
        loop {
            // The reply is lost when the pod goes at once, and so is a request that never arrived.
            if answer != Some(Ok(())) {
                let reply = link.call::<Result<(), String>>(&Request::EndBy(method), &[]).await;
                answer = reply.map(|(answer, _)| answer).ok().or(answer);
            }
            let pod = handle.providers.first().get(&self.pod.id).await.map_err(Failure::from)?;
            let seconds = started.elapsed().as_secs();
            match (pod, &answer) {
                (None, _) => {
                    return Ok(Status::Passed.because(format!("the pod was gone in {seconds} s")));
                }
                (Some(pod), _) if pod.is_stopped_for_free() && method == TerminateMethod::Stop => {
                    return Ok(
                        Status::Passed.because(format!("the pod was stopped in {seconds} s"))
                    );
                }
                (_, Some(Err(refusal))) if started.elapsed() > secs(5) => {
                    return Ok(Status::Failed.because(refusal));
                }
                (_, None) if started.elapsed() > TERMINATION_TIMEOUT => {
                    return Ok(Status::Untried.because("the agent did not answer"));
                }
                _ if started.elapsed() > TERMINATION_TIMEOUT => {
                    return Ok(Status::Failed.because(format!(
                        "it was accepted, and after {seconds} s the pod is still there"
                    )));
                }
                _ => sleep(secs(2)).await,
            }
        }
    }
}

/// Tries each size in turn, and stops at the first that fails.
async fn try_growing_sizes<E: ToString>(
    sizes: impl IntoIterator<Item = usize>,
    mut attempt: impl AsyncFnMut(usize) -> Result<(), E>,
    is_limit: impl Fn(&E) -> bool,
) -> SizeSearch {
    let mut search = SizeSearch::default();
    for bytes in sizes {
        let started = Instant::now();
        // Retry once, so that one lost call is not mistaken for a limit.
        if attempt(bytes).await.is_err()
            && let Err(why) = attempt(bytes).await
        {
            search.stopped_at = Some((bytes, why.to_string()));
            search.met_a_limit = is_limit(&why);
            break;
        }
        search.largest = Some(bytes);
        if started.elapsed() > SLOW && bytes >= LARGEST_BATCH as usize {
            break;
        }
    }
    search
}
