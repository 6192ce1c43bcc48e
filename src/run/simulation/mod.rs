//! The real client, guardian, agent and `gc` against the simulated Runpod, on a virtual clock, with faults from a seed.
//!
//! To look into one failure: `GPUDEPLOY_TEST_SEED=N cargo test --lib some_schedules`.

mod laptop;
mod pods;
mod schedule;
mod verdict;
mod wire;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use self::laptop::Laptop;
use self::pods::Pods;
use self::schedule::{Incident, Schedule};
use super::teardown::gc;
use super::{Role, RunHandle, extend, supervise};
use crate::ledger::{Caps, State};
use crate::provider::rehearsal::HostPlan;
use crate::provider::simulated::{Cloud, PodKey, Scenario, SimPod};
use crate::util::time::secs;
use crate::util::{Time, Usd, lock};

const ONE_SEED: &str = "GPUDEPLOY_TEST_SEED";

/// The five things that can terminate a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layer {
    Client,
    Guardian,
    Agent,
    Timer,
    Gc,
}

struct World {
    schedule: Arc<Schedule>,
    cloud: Arc<Cloud>,
    pods: Arc<Pods>,
    laptop: Arc<Laptop>,
    handle: Arc<RunHandle>,
    client: JoinHandle<()>,
    /// When each was killed, if it was still running.
    client_killed: Option<Time>,
    guardian_killed: Option<Time>,
    outages: Vec<(Time, Time)>,
    was_pod_disturbed: bool,
    faults: Vec<String>,
}

impl World {
    async fn start(schedule: Schedule, without: Option<Layer>) -> Self {
        fastrand::seed(schedule.seed);
        let schedule = Arc::new(schedule);
        let epoch = Instant::now();
        let pods = Pods::new(schedule.clone(), without, epoch);
        let cloud = Cloud::new(schedule.scenario.clone(), wire::clock(epoch, 0), pods.clone());
        pods.cloud.set(Arc::downgrade(&cloud)).unwrap();
        let laptop =
            Laptop::new(cloud.clone(), schedule.clone(), without, epoch, pods.store.clone());
        let handle = laptop.handle(Some(Layer::Client));
        let held = laptop.supervisor_lock.clone().lock_owned().await;
        let running = handle.clone();
        let detach = schedule.detaches;
        let client = tokio::spawn(async move {
            supervise(&running, Role::Start { plan: None, detach }).await;
            drop(held);
        });
        Self {
            schedule,
            cloud,
            pods,
            laptop,
            handle,
            client,
            client_killed: None,
            guardian_killed: None,
            outages: vec![],
            was_pod_disturbed: false,
            faults: vec![],
        }
    }

    fn all_pods(&self) -> Vec<SimPod> {
        lock(&self.cloud.account).pods.clone()
    }

    fn describe(&self) {
        println!("{:?}\n{:?}", self.schedule, lock(&self.pods.executions));
        for pod in self.all_pods() {
            println!(
                "{} created {:?}, started {:?}, ended {:?} by {:?}",
                pod.name, pod.created_at, pod.started_at, pod.ended_at, pod.ended_by
            );
        }
        let run = self.laptop.ledger.get(laptop::RUN).unwrap();
        println!("{:?} {:?}", run.state, run.failure);
        for mut attempt in run.attempts {
            attempt.stages.clear();
            println!("{attempt:?}");
        }
    }

    fn is_billing(&self) -> bool {
        lock(&self.cloud.account).pods.iter().any(|pod| pod.ended_at.is_none())
    }

    async fn apply(&mut self, incident: Incident) {
        let now = self.cloud.clock.now();
        let pod = self.all_pods().into_iter().rfind(|pod| pod.ended_at.is_none());
        match (incident, pod) {
            (Incident::Restart { wipes }, Some(pod)) => self.cloud.restart(&pod.id, wipes),
            (Incident::DeletedElsewhere, Some(pod)) => self.cloud.end(&pod.id, "elsewhere", true),
            (Incident::CtrlC, _) => self.handle.interrupts.send_modify(|seen| seen.stops += 1),
            (Incident::HangUp, _) => self.handle.interrupts.send_modify(|seen| seen.hung_up = true),
            (Incident::NetworkDown(span), _) => {
                *lock(&self.laptop.down_until) = now + span;
                self.outages.push((now, now + span));
            }
            (Incident::Extend, _) => {
                let caps = self.laptop.ledger.get(laptop::RUN).unwrap().caps;
                let _ = extend::extend(
                    &*self.connected().await,
                    caps.max_cost.map(|cap| cap * 2),
                    caps.max_time.map(|cap| cap * 2),
                )
                .await;
            }
            (Incident::Gc, _) => self.gc().await,
            _ => {}
        }
        self.was_pod_disturbed |=
            matches!(incident, Incident::Restart { .. } | Incident::DeletedElsewhere);
        if matches!(incident, Incident::ClientKilled | Incident::LaptopOff) {
            self.client.abort();
            self.client_killed.get_or_insert(now);
        }
        if let (Incident::GuardianKilled | Incident::LaptopOff, Some(guardian)) =
            (incident, self.laptop.guardian.get())
        {
            guardian.abort();
            self.guardian_killed.get_or_insert(now);
        }
    }

    /// The handle of another command. Each command begins by listing the pods, which also sets its clock.
    async fn connected(&self) -> Arc<RunHandle> {
        let handle = self.laptop.handle(None);
        while handle.provider.list().await.is_err() {}
        handle
    }

    async fn gc(&mut self) {
        let provider = &*self.connected().await.provider.clone();
        for (overdue, _) in
            gc::overdue_pods(provider, &provider.list().await.unwrap_or_default()).await
        {
            let before = self.cloud.find(&overdue.id);
            if gc::terminate_if_overdue(provider, &overdue.id).await == Ok(true) {
                self.faults.extend(
                    before
                        .and_then(|pod| verdict::wrongly_terminated(&pod, self.cloud.clock.now())),
                );
            }
        }
    }

    /// Runs the schedule until nothing more will happen by itself, or well past every cap.
    async fn play(&mut self, horizon: Duration) {
        for (pause, incident) in self.schedule.incidents.clone() {
            sleep(pause).await;
            self.apply(incident).await;
        }
        let rest = async {
            let could_land_until = self.cloud.clock.now()
                + secs(if self.schedule.create_fault_rate + self.schedule.fault_rate > 0.0 {
                    330
                } else {
                    0
                });
            let is_supervised = || self.laptop.supervisor_lock.try_lock().is_err();
            while self.is_billing() || is_supervised() || self.cloud.clock.now() < could_land_until
            {
                sleep(secs(5)).await;
            }
        };
        let _ = timeout(horizon, rest).await;
    }
}

/// Runs one schedule. Returns what went wrong, and the gaps that no layer but `gc` covers.
async fn simulate(schedule: Schedule, without: Option<Layer>) -> (Vec<String>, Vec<&'static str>) {
    let doublings =
        schedule.incidents.iter().filter(|(_, incident)| *incident == Incident::Extend).count()
            as u32;
    let horizon = schedule.caps.span_at(Usd::from_dollars(1.0)) * 2_u32.pow(doublings) + secs(500);
    let mut world = World::start(schedule, without).await;
    world.play(horizon).await;
    let (mut faults, gaps) = verdict::money(&world);
    for _ in (0..3).filter(|_| without != Some(Layer::Gc)) {
        if world.all_pods().iter().any(|pod| !pod.is_deleted) {
            world.gc().await;
        }
    }
    faults.extend(
        world
            .all_pods()
            .iter()
            .filter(|pod| !pod.is_deleted)
            .map(|pod| format!("pod {} is left after gc", pod.id)),
    );

    // The user comes back, attaches, and pulls.
    let handle = world.connected().await;
    if let Ok(_held) = timeout(secs(300), world.laptop.supervisor_lock.clone().lock_owned()).await
        && handle.refresh().state == State::Running
    {
        supervise(&handle, Role::TakeOver { may_rent: false }).await;
    }
    let pulled = crate::transfer::memory::Memory::default();
    let _ = handle.viewer().pull(&pulled).await;
    faults.extend(verdict::results(&world, &pulled));
    if std::env::var_os(ONE_SEED).is_some() {
        world.describe();
    }
    world.pods.clear();
    ([faults, world.faults].concat(), gaps)
}

fn on_virtual_clock<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(work)
}

fn simulate_seeds(seeds: std::ops::Range<u64>) -> BTreeMap<&'static str, u32> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let share = |index| {
        let seeds = seeds.clone().skip(index).step_by(threads);
        move || {
            seeds
                .map(|seed| (seed, on_virtual_clock(simulate(Schedule::draw(seed), None))))
                .collect::<Vec<_>>()
        }
    };
    let workers: Vec<_> = (0..threads).map(|index| std::thread::spawn(share(index))).collect();
    let mut failures = Vec::new();
    let mut gaps = BTreeMap::new();
    for (seed, (faults, uncovered)) in workers.into_iter().flat_map(|worker| worker.join().unwrap())
    {
        failures.extend(faults.first().map(|fault| format!("seed {seed}: {fault}")));
        for gap in uncovered {
            *gaps.entry(gap).or_default() += 1;
        }
    }
    assert!(
        failures.is_empty(),
        "{} schedules failed:\n{}",
        failures.len(),
        failures[..failures.len().min(25)].join("\n")
    );
    gaps
}

#[test]
fn some_schedules_leak_nothing_and_lose_nothing() {
    match std::env::var(ONE_SEED).map(|seed| seed.parse().unwrap()) {
        Ok(seed) => simulate_seeds(seed..seed + 1),
        Err(_) => simulate_seeds(0..300),
    };
}

#[test]
#[ignore = "takes minutes; .ci/run runs it"]
fn ten_thousand_schedules_leak_nothing_and_lose_nothing() {
    let gaps = simulate_seeds(0..10_000);
    println!("left to gc, or ended late, with this machine off or offline: {gaps:#?}");
    assert_eq!(gaps.len(), verdict::GAPS.len(), "each named gap should occur");
}

#[test]
fn the_simulation_fails_when_any_layer_is_taken_out() {
    for layer in [Layer::Client, Layer::Guardian, Layer::Agent, Layer::Timer, Layer::Gc] {
        let fails = |seed: &u64, without| {
            !on_virtual_clock(simulate(Schedule::draw(*seed), without)).0.is_empty()
        };
        let seed = (0..1000)
            .find(|seed| fails(seed, Some(layer)))
            .unwrap_or_else(|| panic!("nothing needs {layer:?}"));
        assert!(!fails(&seed, None), "seed {seed} fails with {layer:?} too");
    }
}

fn endless_job(caps: Caps, price_factor: f64) -> Schedule {
    let drawn = Schedule::draw(0);
    let scenario = Scenario {
        price_factor: Some(price_factor),
        pod_key: PodKey::Deletes,
        hosts: vec![HostPlan::default()],
        ..drawn.scenario.clone()
    };
    Schedule {
        scenario,
        caps,
        job_steps: u32::MAX,
        fault_rate: 0.0,
        create_fault_rate: 0.0,
        bad_hosts: 0,
        incidents: Vec::new(),
        detaches: false,
        can_resume: false,
        ..drawn
    }
}

#[test]
fn a_five_dollar_cap_follows_the_price_that_is_billed_and_not_the_one_listed() {
    let caps =
        Caps { max_cost: Some(Usd::from_dollars(5.0)), max_time: None, save_time: secs(240) };
    for (incidents, ignores_sigterm) in
        [(vec![], false), (vec![(secs(60), Incident::LaptopOff)], true)]
    {
        on_virtual_clock(async {
            let mut world = World::start(
                Schedule { incidents, ignores_sigterm, ..endless_job(caps, 3.0) },
                None,
            )
            .await;
            world.play(secs(6 * 3600)).await;
            let pod = &world.all_pods()[0];
            let minutes = pod.ended_at.unwrap().since(pod.created_at).as_secs_f64() / 60.0;
            println!(
                "listed at $1/h, billed at {}/h: ended after {minutes:.1} minutes",
                pod.usd_per_hour
            );
            assert!((95.0..=100.0).contains(&minutes), "{minutes}");
        });
    }
}

#[test]
fn gc_spares_an_extended_pod_and_so_does_every_other_layer() {
    on_virtual_clock(async {
        let caps = Caps { max_cost: None, max_time: Some(secs(3600)), save_time: secs(240) };
        let mut world = World::start(endless_job(caps, 1.0), None).await;
        sleep(secs(600)).await;
        world.apply(Incident::Extend).await;
        sleep(secs(4000)).await;
        world.gc().await;
        assert!(world.is_billing() && lock(&world.pods.executions)[0].is_running);
        sleep(secs(2600)).await;
        assert!(!world.is_billing());
    });
}
