//! The real client, guardian, agent and `gc` against the simulated Runpod and Vast, on a virtual clock, with faults from a seed.
//!
//! To look into one failure: `GPUDEPLOY_TEST_SEED=N cargo test --lib some_schedules_on_runpod`, or `_on_vast`.

mod client;
mod laptop;
mod market;
mod pods;
mod schedule;
mod verdict;
mod wire;
mod world;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic;
use std::path::Path;
use std::sync::Once;

use tokio::time::{sleep, timeout};

use self::schedule::{Incident, Kind, Schedule};
use self::verdict::Gap;
use self::world::World;
use crate::ledger::Caps;
use crate::provider::rehearsal::HostPlan;
use crate::provider::simulated::{PodKey, Scenario, StopTime};
use crate::transfer::memory::{Memory, Quirks};
use crate::util::time::secs;
use crate::util::{Usd, lock};

const ONE_SEED: &str = "GPUDEPLOY_TEST_SEED";

/// A safeguard that can be taken out, to show that the simulation notices. The first six can end a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layer {
    Client,
    Guardian,
    Agent,
    Timer,
    StopTime,
    Gc,
    Digests,
    EarlyCommits,
    Handover,
    /// The agent's count of billed traffic.
    Meter,
}

impl Layer {
    fn quirks(without: Option<Self>) -> Quirks {
        Quirks {
            lacks_digests: without == Some(Self::Digests),
            commits_late: without == Some(Self::EarlyCommits),
            ..Quirks::default()
        }
    }
}

/// Runs one schedule. Returns what went wrong, and the known gaps that it met.
async fn simulate(schedule: Schedule, without: Option<Layer>) -> (Vec<String>, Vec<Gap>) {
    let doublings =
        schedule.incidents.iter().filter(|(_, incident)| *incident == Incident::Extend).count()
            as u32;
    let runs = if schedule.kind == Kind::Reuse { 2 } else { 1 };
    let horizon =
        schedule.caps.span_at(Usd::from_dollars(if schedule.market.is_some() { 0.9 } else { 1.0 }))
            * 2_u32.pow(doublings)
            * runs
            + secs(900);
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
    for folder in world.laptop.folders() {
        let handle = folder.connected(None).await;
        let _ = timeout(secs(600), folder.wait_until_over(&handle, false)).await;
        let pulled = Memory::with(Layer::quirks(without));
        let _ = handle.viewer().pull(&pulled, Path::new("pulled")).await;
        faults.extend(verdict::results(&world, &folder, &pulled));
    }
    if std::env::var_os(ONE_SEED).is_some() {
        world.describe();
    }
    world.clear();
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

/// As [`simulate`], with a panic as one more fault. tokio would hide one in a spawned task, such as the guardian.
fn judge(schedule: Schedule) -> (Vec<String>, Vec<Gap>) {
    thread_local!(static PANIC: Cell<Option<String>> = const { Cell::new(None) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            PANIC.set(Some(info.to_string()));
            usual(info);
        }));
    });
    let (mut faults, gaps) =
        panic::catch_unwind(|| on_virtual_clock(simulate(schedule, None))).unwrap_or_default();
    faults.extend(PANIC.take());
    (faults, gaps)
}

fn simulate_seeds(seeds: std::ops::Range<u64>, draw: fn(u64) -> Schedule) -> BTreeMap<Gap, u32> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let share = |index| {
        let seeds = seeds.clone().skip(index).step_by(threads);
        move || seeds.map(|seed| (seed, judge(draw(seed)))).collect::<Vec<_>>()
    };
    // As much stack as the client's main thread has.
    let spawn =
        |index| std::thread::Builder::new().stack_size(8 << 20).spawn(share(index)).unwrap();
    let workers: Vec<_> = (0..threads).map(spawn).collect();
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

fn first_seeds_or_one(count: u64) -> std::ops::Range<u64> {
    std::env::var(ONE_SEED)
        .map(|seed| seed.parse().unwrap())
        .map_or(0..count, |seed| seed..seed + 1)
}

#[test]
fn some_schedules_on_runpod_leak_nothing_and_lose_nothing() {
    simulate_seeds(first_seeds_or_one(200), Schedule::draw);
}

#[test]
fn some_schedules_on_vast_leak_nothing_and_lose_nothing() {
    simulate_seeds(first_seeds_or_one(100), Schedule::draw_on_vast);
}

/// Few schedules have these: a guardian that ends a pod which Vast does not show yet, a create that is refused while the
/// guardian looks for its pod, and a sweep that waits for its next pod. A change to the draws needs new seeds here.
#[test]
fn rare_schedules_on_vast_leak_nothing_and_lose_nothing() {
    for seed in [1834, 3095, 5663, 3441] {
        assert_eq!(judge(Schedule::draw_on_vast(seed)).0, [""; 0], "seed {seed}");
    }
}

#[test]
#[ignore = "takes a minute or two; .ci/run runs it"]
fn more_schedules_leak_nothing_and_lose_nothing() {
    simulate_seeds(200..1000, Schedule::draw);
    simulate_seeds(100..600, Schedule::draw_on_vast);
}

#[test]
#[ignore = "takes too long for CI; run it after a change to how pods end or results are saved"]
fn ten_thousand_schedules_on_vast_leak_nothing_and_lose_nothing() {
    for (gap, count) in simulate_seeds(0..10_000, Schedule::draw_on_vast) {
        println!("{count:5} {gap:?}");
    }
}

#[test]
#[ignore = "takes too long for CI; run it after a change to how pods end or results are saved"]
fn ten_thousand_schedules_on_runpod_leak_nothing_and_lose_nothing() {
    let gaps = simulate_seeds(0..10_000, Schedule::draw);
    let with_stop_time =
        (0..10_000).filter(|seed| Schedule::draw(*seed).honours_stop_time()).count();
    println!(
        "Runpod honoured the stop time in {with_stop_time} schedules. With this machine off or offline:"
    );
    for (gap, count) in &gaps {
        println!("{count:5} {gap:?}");
    }
    let reasons: std::collections::BTreeSet<_> = gaps.keys().map(|gap| gap.reason).collect();
    assert_eq!(
        reasons.len(),
        verdict::REASONS.len() - 1,
        "each named gap but outbidding should occur"
    );
}

#[test]
fn the_simulation_fails_when_any_layer_is_taken_out() {
    use Layer::*;
    for layer in
        [Client, Guardian, Agent, Timer, StopTime, Gc, Digests, EarlyCommits, Handover, Meter]
    {
        let draw = if layer == Meter { Schedule::draw_on_vast } else { Schedule::draw };
        let faults = |seed: u64, without| on_virtual_clock(simulate(draw(seed), without)).0;
        let first_fault = |seed| Some((seed, faults(seed, Some(layer)).into_iter().next()?));
        // Only to find a seed sooner.
        let may_need_it = |seed: &u64| {
            let schedule = draw(*seed);
            let has = |test: fn(&Incident) -> bool| {
                schedule.incidents.iter().any(|(_, incident)| test(incident))
            };
            match layer {
                Client => has(|incident| *incident == Incident::GuardianKilled),
                Agent | Timer => has(|incident| *incident == Incident::LaptopOff),
                Digests => schedule.has_bad_disk && schedule.kind == Kind::Single,
                EarlyCommits => {
                    schedule.link_rate.is_some()
                        && schedule.sizes.large_output > 1_000_000
                        && schedule.sizes.weights > 260_000
                }
                Handover => {
                    !schedule.has_store
                        && has(|incident| matches!(incident, Incident::ClientStopped(_)))
                }
                Meter => schedule.job_steps > 100 && schedule.caps.max_cost.is_some(),
                Guardian | StopTime | Gc => true,
            }
        };
        let (seed, fault) = (0..10_000)
            .filter(may_need_it)
            .find_map(first_fault)
            .unwrap_or_else(|| panic!("nothing needs {layer:?}"));
        println!("without {layer:?}, seed {seed}: {fault}");
        assert_eq!(faults(seed, None), [""; 0], "seed {seed} fails with {layer:?} too");
    }
}

fn endless_job(caps: Caps, price_factor: f64) -> Schedule {
    let drawn = Schedule::draw(0);
    let scenario = Scenario {
        price_factor: Some(price_factor),
        pod_key: PodKey::Deletes,
        stop_time: StopTime::Honoured,
        hosts: vec![HostPlan::default()],
        ..drawn.scenario.clone()
    };
    Schedule {
        scenario,
        caps,
        kind: Kind::Single,
        max_price: None,
        link_rate: None,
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
