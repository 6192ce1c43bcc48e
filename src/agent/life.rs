//! The agent's state and main loop. It terminates the pod on time, and does the client's tasks one at a time.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::fetching::Fetching;
use super::machine::{Machine, Process, SelfTerminator};
use super::saving::SavePlan;
use super::slow_calls::SlowCalls;
use super::state::State;
use super::streams::Streams;
use super::traffic::Meter;
use super::tunnel::Tunnels;
use crate::monitor::Watch;
use crate::protocol::Saving;
use crate::protocol::log::Log;
use crate::protocol::{self, Check, End, Ending, Progress, Secrets, results};
use crate::transfer::store::{self, Store};
use crate::transfer::{TransferError, TransferResult};
use crate::util::redact::Redactor;
use crate::util::time::secs;
use crate::util::{Clock, Time, lock};

/// A container that is told to stop exits when no client has called for this long.
const LAST_CALL: std::time::Duration = secs(3);

/// Work that takes too long for one request, and is queued.
pub(super) enum Task {
    Check(Check),
    Trial,
    Job,
    Save,
}

/// A command that runs beside the job, such as one from `gpudeploy exec`.
pub(super) struct Exec {
    pub process: Box<dyn Process>,
    pub output: Arc<Log>,
}

/// All of the agent's changing state. Only `state` survives a restart.
pub(super) struct Memory {
    pub state: State,
    pub secrets: Option<Secrets>,
    pub log: Arc<Log>,
    pub last_contact: Time,
    pub own_key_works: Option<bool>,
    /// The result of each check that was started. `None` while it is running.
    pub checks: BTreeMap<Check, Option<Value>>,
    pub execs: HashMap<String, Arc<Exec>>,
    pub fetches: Vec<Fetching>,
    pub watch: Watch,
    /// When the job was last known to be doing something.
    pub busy_at: Time,
    pub plan: SavePlan,
    pub meter: Meter,
    /// The container has been told to stop.
    pub is_shutting_down: bool,
}

/// The gpudeploy process on a pod.
pub struct Agent {
    pub(super) machine: Arc<dyn Machine>,
    pub(super) terminator: Arc<dyn SelfTerminator>,
    pub(super) clock: Clock,
    pub(super) token_sha256: String,
    pub(super) memory: Mutex<Memory>,
    /// Grows at each change, which wakes the code that waits for one.
    pub(super) revision: watch::Sender<u64>,
    pub(super) tasks: mpsc::UnboundedSender<Task>,
    pub(super) tunnels: Tunnels,
    pub(super) streams: Streams,
    pub(super) slow_calls: SlowCalls,
    boot_deadline: Time,
}

impl Agent {
    /// Returns the agent, which answers requests, and its main loop, which the caller must run and which never returns.
    pub fn start(
        machine: Arc<dyn Machine>,
        terminator: Arc<dyn SelfTerminator>,
        clock: Clock,
        token_sha256: String,
        boot_deadline: Time,
    ) -> (Arc<Self>, impl Future<Output = ()> + Send) {
        let mut state = machine.recall().unwrap_or_default();
        tracing::info!(
            "agent {} started, protocol {}",
            env!("CARGO_PKG_VERSION"),
            protocol::VERSION
        );
        clock.set_offset_ms(state.clock_offset_ms);
        for progress in [&mut state.trial, &mut state.job]
            .into_iter()
            .filter(|progress| **progress == Progress::Running)
        {
            *progress = Progress::Ended(End::new(Ending::Restarted, None, clock.now()));
        }
        let (tasks, queue) = mpsc::unbounded_channel();
        if matches!(state.job, Progress::Ended(_)) {
            let _ = tasks.send(Task::Save);
        }
        let memory = Memory {
            log: machine.log(&state.spec.run),
            state,
            secrets: None,
            last_contact: clock.now(),
            own_key_works: None,
            checks: BTreeMap::new(),
            execs: HashMap::new(),
            fetches: Vec::new(),
            watch: Watch::default(),
            busy_at: Time(0),
            plan: SavePlan::default(),
            meter: Meter::default(),
            is_shutting_down: false,
        };
        let memory = Mutex::new(memory);
        let revision = watch::Sender::new(0);
        let agent = Arc::new(Self {
            machine,
            terminator,
            clock,
            token_sha256,
            memory,
            revision,
            tasks,
            tunnels: Tunnels::default(),
            streams: Streams::default(),
            slow_calls: SlowCalls::default(),
            boot_deadline,
        });
        let running = agent.clone();
        (agent, async move {
            tokio::join!(
                running.terminate_when_due(),
                running.try_own_key(),
                running.meter_traffic(),
                running.work(queue),
                running.warn_terminals()
            );
        })
    }

    pub(super) fn state(&self) -> State {
        lock(&self.memory).state.clone()
    }

    pub(super) fn mark_busy(&self) {
        lock(&self.memory).busy_at = self.clock.now();
    }

    /// Changes the state and saves it. The change takes effect even if the write fails; the error is for callers that
    /// cannot accept that.
    pub(super) fn change(&self, change: impl FnOnce(&mut Memory)) -> io::Result<()> {
        let mut memory = lock(&self.memory);
        let before = memory.state.clone();
        change(&mut memory);
        memory.state.clock_offset_ms = self.clock.offset_ms();
        memory.state.log_changes(&before);
        self.revision.send_modify(|revision| *revision += 1);
        if memory.state == before { Ok(()) } else { self.machine.remember(&memory.state) }
    }

    /// Waits until `test` returns a value.
    pub(super) async fn until<T>(&self, test: impl Fn(&Memory) -> Option<T>) -> T {
        let mut changes = self.revision.subscribe();
        loop {
            if let Some(found) = test(&lock(&self.memory)) {
                return found;
            }
            let _ = changes.changed().await;
        }
    }

    /// Waits until a time that may change during the wait.
    pub(super) async fn until_time(&self, moment: impl Fn(&Memory) -> Time) {
        let mut changes = self.revision.subscribe();
        loop {
            let due = moment(&lock(&self.memory));
            if self.clock.now() >= due {
                return;
            }
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                () = self.clock.sleep_until(due) => {}
            }
        }
    }

    /// Terminates the pod when it is due, and keeps trying for as long as this process lives.
    async fn terminate_when_due(&self) {
        // The host's own clock may be wrong, and the provider's first reply sets ours.
        let _ = tokio::time::timeout(secs(3), self.until(|memory| memory.own_key_works)).await;
        for tries in 0_u64.. {
            self.until_time(|memory| {
                let due = memory.state.terminates_at(self.boot_deadline, memory.last_contact);
                due.min(memory.meter.cuts.deadline)
            })
            .await;
            tracing::info!("the pod's time is up, so terminating it");
            let is_accepted = self.terminator.terminate_pod().await;
            tracing::info!(is_accepted, "asked the provider to terminate the pod");
            sleep(secs(1 + tries.min(14))).await;
        }
    }

    /// Stops the job because the container is about to stop. Returns once its results are as safe as they can be.
    pub async fn shut_down(&self) {
        tracing::info!("the container is told to stop");
        let _ = self.change(|memory| memory.is_shutting_down = true);
        self.until(|memory| match memory.state.job {
            Progress::NotStarted => (memory.state.trial != Progress::Running).then_some(()),
            Progress::Running => None,
            Progress::Ended(_) => (memory.state.saving != Saving::Pending).then_some(()),
        })
        .await;
        // A client may be about to download them.
        let now = self.clock.now();
        self.until_time(|memory| memory.last_contact.max(now) + LAST_CALL).await;
    }

    /// Tells the user something, through the job's log.
    pub(super) fn note(&self, message: &str) {
        let memory = lock(&self.memory);
        let secrets = memory.secrets.iter().flat_map(|secrets| secrets.env.values());
        memory.log.note(&Redactor::new(secrets.map(String::as_str)).mask_text(message));
    }

    /// Tests the pod's own key. The reply also sets our clock to the provider's.
    async fn try_own_key(&self) {
        let works = self.terminator.can_see_pod().await;
        tracing::info!(works, "tried the pod's own key");
        let _ = self.change(|memory| memory.own_key_works = Some(works));
    }

    async fn work(&self, mut queue: mpsc::UnboundedReceiver<Task>) {
        while let Some(task) = queue.recv().await {
            match task {
                Task::Check(check) => {
                    let started = tokio::time::Instant::now();
                    let observed = self.check(check).await;
                    tracing::debug!(
                        ms = started.elapsed().as_millis(),
                        "{check:?} check: {}",
                        describe_observation(&observed)
                    );
                    let _ = self.change(|memory| drop(memory.checks.insert(check, Some(observed))));
                }
                Task::Trial => self.run_trial().await,
                Task::Job => self.run_job().await,
                Task::Save => self.save_results().await,
            }
        }
    }

    async fn check(&self, check: Check) -> Value {
        let job = self.state().spec;
        match check {
            Check::Host
            | Check::Smoke
            | Check::SmokeAgain
            | Check::Program
            | Check::Nodes
            | Check::Packages
            | Check::Libraries => self.machine.observe(check, &job).await,
            Check::Store => {
                let result = tokio::time::timeout(secs(60), async {
                    store::check_access(&*self.store()?).await
                })
                .await;
                json!(result.unwrap_or_else(|_| Err(TransferError::Failed(
                    "it did not answer within 60 s".into()
                ))))
            }
            Check::Restore => json!(
                async {
                    results::restore(&*self.store()?, &*self.machine.checkpoint_places(&job)).await
                }
                .await
            ),
        }
    }

    pub(super) fn store(&self) -> TransferResult<Arc<dyn Store>> {
        let memory = lock(&self.memory);
        self.machine.store(&memory.state.spec, &memory.secrets.clone().unwrap_or_default())
    }
}

/// A check's result, for the debug log. The description of a large program can take megabytes, so only its size is
/// logged. It is not cut here, since half of a secret would not be masked.
fn describe_observation(observed: &Value) -> String {
    const LONGEST: usize = 16 << 10;
    let text = observed.to_string();
    if text.len() > LONGEST && observed.get("Err").is_none() {
        format!("a result of {} bytes", text.len())
    } else {
        text
    }
}
