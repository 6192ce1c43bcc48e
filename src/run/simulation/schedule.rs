//! Everything that happens to one simulated run, drawn from its seed.

use std::time::Duration;

use fastrand::Rng;

use super::market::Market;
use crate::ledger::Caps;
use crate::provider::rehearsal::HostPlan;
use crate::provider::simulated::{PodKey, Scenario, StopTime};
use crate::util::Usd;
use crate::util::time::secs;

pub const GPU: &str = "NVIDIA L40S";
pub const IDLE_LIMIT: Duration = secs(40);
pub const KEY: &str = "account-key";

/// Something that happens to a run from outside.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Incident {
    Restart {
        wipes: bool,
    },
    DeletedElsewhere,
    CtrlC,
    HangUp,
    ClientKilled,
    GuardianKilled,
    /// The client and the guardian at once.
    LaptopOff,
    NetworkDown(Duration),
    /// Doubles the caps.
    Extend,
    Gc,
    /// As by Ctrl-Z, or a pager.
    ClientStopped(Duration),
    /// A `pull` into the run's own folder, beside whatever else goes on.
    Pull,
    Down,
    PriceTriples,
    /// The pod is stopped with no notice, and may start again after this long.
    Outbid(Option<Duration>),
    AddressChanges,
    /// The account's key gets the 404 of a wrong one for this long.
    KeyRefused(Duration),
    QuotaSpent,
}

/// How the runs of a schedule follow one another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Single,
    /// A run that fails and keeps its pod, and then one with `--reuse`.
    Reuse,
    Sweep,
    Validation,
}

impl Kind {
    pub fn runs(self) -> usize {
        match self {
            Self::Single => 1,
            Self::Reuse | Self::Validation => 2,
            Self::Sweep => 3,
        }
    }

    pub fn is_series(self) -> bool {
        matches!(self, Self::Sweep | Self::Validation)
    }
}

/// The sizes of the job's files, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub upload: usize,
    pub weights: usize,
    pub large_output: usize,
}

impl Incident {
    /// A random incident, and the pause before it.
    fn draw(random: &mut Rng) -> (Duration, Self) {
        let kinds = [
            Self::Restart { wipes: random.bool() },
            Self::DeletedElsewhere,
            Self::CtrlC,
            Self::HangUp,
            Self::ClientKilled,
            Self::GuardianKilled,
            Self::LaptopOff,
            Self::LaptopOff,
            Self::NetworkDown(secs(random.u64(1..90))),
            Self::Extend,
            Self::Gc,
            Self::ClientStopped(secs(random.u64(100..500))),
            Self::ClientStopped(secs(random.u64(1..20))),
            Self::Pull,
            Self::Pull,
            Self::Down,
            Self::PriceTriples,
        ];
        // The first seconds hold most of the steps, so they get most of the incidents.
        let latest = [1500, 15_000, 15_000, 70_000][random.usize(..4)];
        (Duration::from_millis(random.u64(..latest)), kinds[random.usize(..kinds.len())])
    }
}

/// The job, the provider's behaviour and the incidents of one simulated run.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub seed: u64,
    pub kind: Kind,
    pub scenario: Scenario,
    /// For a schedule on Vast.
    pub market: Option<Market>,
    pub caps: Caps,
    pub max_price: Option<Usd>,
    pub boot_timeout: Duration,
    pub sizes: Sizes,
    /// In bytes a second. `None` has no limit.
    pub link_rate: Option<f64>,
    pub has_slow_store: bool,
    /// The first run's output folder takes nothing.
    pub has_full_disk: bool,
    /// A piece of a download is lost without an error.
    pub has_bad_disk: bool,
    /// In steps of five seconds.
    pub job_steps: u32,
    pub exit_code: i32,
    pub ignores_sigterm: bool,
    pub has_store: bool,
    pub can_resume: bool,
    pub detaches: bool,
    /// For a dev pod: how long its user keeps its CPU busy.
    pub dev_work: Option<Duration>,
    pub bad_hosts: usize,
    /// Whether the image has a tool with which the bootstrap's timer can call the API.
    pub image_has_tools: bool,
    pub client_skew_s: i64,
    pub pod_skew_s: i64,
    /// The share of all calls that go wrong.
    pub fault_rate: f64,
    /// The share of creates that go wrong.
    pub create_fault_rate: f64,
    /// Each with its time after the one before.
    pub incidents: Vec<(Duration, Incident)>,
}

pub fn run_id(index: usize) -> String {
    format!("00ff00ff0{index}")
}

impl Schedule {
    pub fn honours_stop_time(&self) -> bool {
        matches!(self.scenario.stop_time, StopTime::Honoured | StopTime::Fixed)
    }

    pub fn exit_code_of(&self, run: &str) -> i32 {
        if self.kind == Kind::Reuse && run == run_id(0) { 3 } else { self.exit_code }
    }

    pub fn draw(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut chance = {
            let mut coin = random.fork();
            move |probability: f64| coin.f64() < probability
        };
        let price_factor = if chance(0.15) { 3.0 } else { 1.0 };
        let span = secs(random.u64(100..400));
        let (max_cost, max_time) = match random.u8(..3) {
            0 => (None, Some(span)),
            kind => (
                Some(Usd::from_dollars(price_factor).over(span)),
                (kind == 1).then(|| secs(random.u64(100..400))),
            ),
        };
        let mut host = || HostPlan {
            pull_ms: random.u64(..12_000),
            route_ms: random.u64(..4000),
            is_stuck: chance(0.1),
            ..HostPlan::default()
        };
        let hosts = vec![host(), host(), host()];
        let scenario = Scenario {
            key: KEY.into(),
            prices: [(GPU.into(), Usd::from_dollars(1.0))].into(),
            price_factor: Some(price_factor),
            pod_key: [PodKey::Deletes, PodKey::Deletes, PodKey::OnlyStops, PodKey::Refused]
                [random.usize(..4)],
            data_centers: if chance(0.5) { vec!["EU-RO-1".into()] } else { Vec::new() },
            stop_time: [
                StopTime::Honoured,
                StopTime::Honoured,
                StopTime::Honoured,
                StopTime::Fixed,
                StopTime::Refused,
                StopTime::Ignored,
            ][random.usize(..6)],
            stop_delay_ms: random.u64(..90_000),
            page_size: Some(random.usize(1..4)),
            hosts,
            ..Scenario::default()
        };
        let mut incidents = (0..3).map(|_| Incident::draw(&mut random)).collect::<Vec<_>>();
        incidents.truncate(random.usize(..=3));
        let kinds = [Kind::Reuse, Kind::Sweep, Kind::Validation];
        let kind = if chance(0.24) { kinds[random.usize(..3)] } else { Kind::Single };
        let mut size = || [10, 10, 300_000, random.usize(..1_500_000)][random.usize(..4)];
        let sizes = Sizes {
            upload: size().min(400_000),
            weights: size().min(400_000),
            large_output: size(),
        };
        let mut schedule = Self {
            dev_work: None,
            market: None,
            seed,
            kind,
            scenario,
            sizes,
            max_price: chance(0.3).then(|| Usd::from_dollars(price_factor * 2.0)),
            link_rate: [None, None, Some(200_000.0), Some(30_000.0)][random.usize(..4)],
            has_slow_store: chance(0.3),
            has_full_disk: chance(if kind == Kind::Reuse { 0.3 } else { 0.03 }),
            has_bad_disk: chance(0.2),
            caps: Caps { max_cost, max_time, save_time: secs(240) },
            boot_timeout: secs(random.u64(40..90)),
            job_steps: if chance(0.25) { 10_000 } else { random.u32(..12 / kind.runs() as u32) },
            exit_code: if chance(0.2) { 3 } else { 0 },
            ignores_sigterm: chance(0.3),
            has_store: chance(0.5),
            can_resume: chance(0.4),
            detaches: chance(0.25) && kind == Kind::Single,
            bad_hosts: if chance(0.25) { random.usize(1..=3) } else { 0 },
            image_has_tools: chance(0.7),
            client_skew_s: if chance(0.3) { random.i64(-7200..7200) } else { 0 },
            pod_skew_s: if chance(0.2) { random.i64(-300..300) } else { 0 },
            fault_rate: [0.0, 0.03, 0.12][random.usize(..3)],
            create_fault_rate: if chance(0.35) { 0.6 } else { 0.0 },
            incidents,
        };
        if kind == Kind::Single && chance(0.12) {
            schedule.dev_work = Some(secs(random.u64(..90)));
            (schedule.job_steps, schedule.detaches) = (10_000, true);
        }
        schedule
    }
}
