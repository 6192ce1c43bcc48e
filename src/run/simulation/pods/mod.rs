//! Pods in memory. The agent is the real one; the bootstrap, the GPU and the job are modelled.

pub mod job;
mod machine;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use self::machine::SimulatedMachine;
use super::Layer;
use super::schedule::Schedule;
use super::wire::{Cloud, Wire, clock};
use crate::agent::{Agent, SelfTerminator, State};
use crate::protocol::log::Log;
use crate::protocol::{
    BOOT_DEADLINE_VARIABLE, FINGERPRINT_PREFIX, RECEIVER_HEADER, TOKEN_HASH_VARIABLE,
};
use crate::provider::rehearsal::{Hosts, SimPod};
use crate::provider::simulated::DEADLINE_VARIABLE;
use crate::transfer::Digest;
use crate::transfer::memory::{Memory, Quirks};
use crate::util::http::{Request, Response, response};
use crate::util::time::secs;
use crate::util::{Clock, Time, lock};

/// One start of the job.
#[derive(Clone, Debug)]
pub struct Execution {
    pub run: String,
    pub pod: String,
    pub first_step: u32,
    pub has_right_upload: bool,
    pub has_whole_checkpoint: bool,
    pub is_running: bool,
    pub started_at: Time,
    /// When a signal ended it.
    pub signalled_at: Option<Time>,
    /// When it wrote its output and exited.
    pub exited_at: Option<Time>,
    pub followed_a_saved_end: bool,
    pub overlapped: bool,
}

#[derive(Default)]
struct Disk {
    has_agent: Mutex<bool>,
    state: Mutex<Option<State>>,
    logs: Mutex<HashMap<String, Arc<Log>>>,
    files: Memory,
}

struct Container {
    world: Arc<Pods>,
    pod: SimPod,
    disk: Arc<Disk>,
    agent: OnceLock<Arc<Agent>>,
    is_dead: watch::Sender<bool>,
}

/// The hosts of the simulated provider, with every pod's disk and container.
pub struct Pods {
    me: Weak<Self>,
    pub cloud: OnceLock<Weak<Cloud>>,
    schedule: Arc<Schedule>,
    without: Option<Layer>,
    epoch: Instant,
    pub store: Memory,
    pub executions: Mutex<Vec<Execution>>,
    /// Each content that a job has ever had under each name.
    pub written: Mutex<HashSet<(String, Digest)>>,
    disks: Mutex<HashMap<String, Arc<Disk>>>,
    containers: Mutex<HashMap<String, Arc<Container>>>,
}

impl Pods {
    pub fn new(schedule: Arc<Schedule>, without: Option<Layer>, epoch: Instant) -> Arc<Self> {
        let delay_per_kb = Duration::from_millis(if schedule.has_slow_store { 80 } else { 0 });
        let store = Memory::with(Quirks { delay_per_kb, ..Layer::quirks(without) });
        Arc::new_cyclic(|me| Self {
            me: me.clone(),
            cloud: OnceLock::new(),
            schedule,
            without,
            epoch,
            store,
            executions: Mutex::default(),
            written: Mutex::default(),
            disks: Mutex::default(),
            containers: Mutex::default(),
        })
    }

    fn cloud(&self) -> Arc<Cloud> {
        self.cloud.get().unwrap().upgrade().unwrap()
    }

    pub fn has_agent(&self, pod: &str) -> bool {
        lock(&self.disks).get(pod).is_some_and(|disk| *lock(&disk.has_agent))
    }

    pub fn is_armed(&self, pod: &str) -> bool {
        lock(&self.disks).get(pod).is_some_and(|disk| {
            lock(&disk.state).as_ref().is_some_and(|state| state.limits.is_some())
        })
    }

    /// Breaks the cycles, so that a long test does not keep every world.
    pub fn clear(&self) {
        lock(&self.containers).clear();
    }
}

impl Container {
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let mut is_dead = self.is_dead.subscribe();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = is_dead.wait_for(|dead| *dead) => {}
                () = work => {}
            }
        });
    }

    fn variable(&self, name: &str) -> &str {
        &self.pod.launch.env[name]
    }

    fn moment(&self, name: &str) -> Time {
        Time::from_secs(self.variable(name).parse().unwrap())
    }

    fn terminator(&self, layer: Layer) -> (Arc<dyn SelfTerminator>, Clock) {
        let world = &self.world;
        let clock = clock(world.epoch, world.schedule.pod_skew_s);
        let wire = Wire {
            cloud: world.cloud(),
            schedule: world.schedule.clone(),
            random: Mutex::new(fastrand::Rng::new()),
            down_until: Arc::default(),
            line: None,
            drops_terminations: world.without == Some(layer),
        };
        (wire.terminator(&self.pod.key, clock.clone(), self.pod.id.clone()), clock)
    }

    /// Follows `timer` in bootstrap.sh, which the tests of the real binary run.
    async fn timer(self: Arc<Self>) {
        let terminator = self.terminator(Layer::Timer).0;
        let clock = clock(self.world.epoch, self.world.schedule.pod_skew_s);
        let boot = self.moment(BOOT_DEADLINE_VARIABLE);
        let first = if clock.now() >= boot { clock.now() + secs(120) } else { boot }
            .min(self.moment(DEADLINE_VARIABLE));
        loop {
            let written = lock(&self.disk.state).as_ref().and_then(|state| {
                Some(Time(state.limits?.deadline.0 - state.clock_offset_ms) + secs(3))
            });
            if clock.now() >= written.unwrap_or(first) {
                terminator.terminate_pod().await;
                sleep(secs(2)).await;
            }
            sleep(secs(1)).await;
        }
    }

    fn start_agent(self: &Arc<Self>) {
        *lock(&self.disk.has_agent) = true;
        let (terminator, clock) = self.terminator(Layer::Agent);
        let token = self.variable(TOKEN_HASH_VARIABLE).into();
        let boot_deadline = self.moment(BOOT_DEADLINE_VARIABLE);
        let (agent, life) = Agent::start(
            Arc::new(SimulatedMachine(Arc::downgrade(self))),
            terminator,
            clock,
            token,
            boot_deadline,
        );
        self.agent.set(agent).ok().unwrap();
        self.spawn(life);
    }
}

#[async_trait]
impl Hosts for Pods {
    fn start(&self, pod: &SimPod) {
        let new_disk = || {
            Arc::new(Disk { files: Memory::with(Layer::quirks(self.without)), ..Disk::default() })
        };
        let disk = lock(&self.disks).entry(pod.id.clone()).or_insert_with(new_disk).clone();
        disk.files.set_open(None);
        let container = Arc::new(Container {
            world: self.me.upgrade().unwrap(),
            pod: pod.clone(),
            disk,
            agent: OnceLock::new(),
            is_dead: watch::Sender::new(false),
        });
        if self.schedule.image_has_tools {
            container.spawn(container.clone().timer());
        }
        if self.has_agent(&pod.id) {
            container.start_agent();
        }
        lock(&self.containers).insert(pod.id.clone(), container);
    }

    fn kill(&self, pod: &str, wipe_disk: bool) {
        if let Some(container) = lock(&self.containers).remove(pod) {
            container.is_dead.send_replace(true);
        }
        for execution in lock(&self.executions).iter_mut().filter(|execution| execution.pod == pod)
        {
            execution.is_running = false;
        }
        if wipe_disk && self.cloud().find(pod).is_some_and(|pod| pod.is_running()) {
            lock(&self.disks).remove(pod);
        }
    }

    fn container_log(&self, pod: &str) -> Vec<String> {
        let waiting = lock(&self.disks).get(pod).map(|_| "gpudeploy: waiting for the agent".into());
        let certificate =
            self.has_agent(pod).then(|| format!("{FINGERPRINT_PREFIX}{}", "0".repeat(64)));
        waiting.into_iter().chain(certificate).collect()
    }

    async fn exec(&self, _: &SimPod, _: &Value) -> Value {
        json!({ "stdout": "", "exitCode": 1 })
    }

    async fn forward(&self, pod: &str, request: Request) -> Option<Response> {
        let container = lock(&self.containers).get(pod)?.clone();
        // On Vast the receiver speaks only plain HTTP, and the agent only TLS.
        let is_tls = request.uri().scheme_str() == Some("https");
        if self.schedule.market.is_some() && is_tls != container.agent.get().is_some() {
            return None;
        }
        let Some(agent) = container.agent.get() else {
            if request.headers().contains_key("x-gpudeploy-offset") {
                container.start_agent();
            }
            return Some(response(200, &[(RECEIVER_HEADER, "1")], ""));
        };
        let mut is_dead = container.is_dead.subscribe();
        tokio::select! {
            biased;
            _ = is_dead.wait_for(|dead| *dead) => None,
            reply = agent.handle(request) => Some(reply),
        }
    }
}
