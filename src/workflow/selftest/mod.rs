//! The selftest: rents a few cheap pods, to find out what only a real account can show.

pub mod findings;
mod pod_test;
mod stop_time;

use std::time::Duration;

use self::findings::{Findings, Item};
use self::pod_test::test_one_pod;
use super::UserControls;
use crate::job::prepare::prepare;
use crate::job::settings::{BudgetSettings, GpuSettings, Settings, Where};
use crate::ledger::{Evidence, Run};
use crate::provider::Site;
use crate::run::launch::{LaunchOptions, PreviousRun};
use crate::run::{Client, Event, preflight};
use crate::util::time::{secs, show_duration};
use crate::util::typed::{Count, Gigabytes, Money, Span};
use crate::util::{Clock, Exit, Failure, Result, Usd};

/// Three pods are needed, since a pod can be terminated only once. The fourth replaces a bad one.
const MAX_PODS: u32 = 4;
const MAX_TIME_PER_POD: Duration = secs(600);

/// What the user asked of a selftest.
pub struct SelftestOptions {
    pub site: Site,
    /// The GPUs that may be rented. Empty means the cheapest.
    pub gpu_types: Vec<String>,
    /// The cap for all pods together.
    pub max_cost: Usd,
    pub launch: LaunchOptions,
}

/// The result of a selftest, whether it finished or not.
#[derive(Default)]
pub struct SelftestOutcome {
    pub findings: Findings,
    /// One run for each pod, oldest first.
    pub runs: Vec<Run>,
    pub cost: Usd,
    /// Why it stopped early, if it did.
    pub failure: Option<Failure>,
}

/// Runs the selftest, and records in the ledger whether a pod can terminate itself.
pub async fn run(
    client: &Client,
    options: &SelftestOptions,
    user: &UserControls<'_>,
) -> SelftestOutcome {
    let mut outcome = SelftestOutcome::default();
    outcome.failure =
        test_pods(client, options, user, &mut outcome.findings, &mut outcome.runs).await.err();
    let now = Clock::system().now();
    outcome.cost = outcome.runs.iter().map(|run| run.cost(now)).sum();
    if let Some(last) = outcome.runs.last()
        && let Some(works) =
            findings::pod_key_works(&outcome.findings, Item::all_for(&options.site))
    {
        let finding = if works { Evidence::WORKS } else { Evidence::REFUSED };
        let _ = client.ledger().and_then(|ledger| {
            ledger.note(&last.endpoint.api, Evidence::PodKey(&last.key_fingerprint), finding, now)
        });
    }
    outcome
}

/// Rents one pod after another, until every item has a finding or a limit is reached.
async fn test_pods(
    client: &Client,
    options: &SelftestOptions,
    user: &UserControls<'_>,
    findings: &mut Findings,
    runs: &mut Vec<Run>,
) -> Result<()> {
    let mut left = options.max_cost;
    let mut interrupts = None;
    let mut outcome = Ok(());
    let items = Item::all_for(&options.site);
    let pods = if items.contains(&Item::StopTimeStops) {
        "three pods in turn, or four if one is bad"
    } else {
        "two pods in turn, or up to four if some are bad"
    };
    while runs.len() < MAX_PODS as usize && findings.len() < items.len() && left > Usd::ZERO {
        let prepared = prepare(pod_settings(options, left), None, false, &client.catalog)?;
        let previous = PreviousRun { is_later: !runs.is_empty(), ..PreviousRun::default() };
        let draft = options.launch.draft(client, prepared, previous).await?;
        if let Some(first) = draft.plan.candidates.first().filter(|_| runs.is_empty()) {
            let max_cost = (preflight::most_cost(&draft.run, first) * MAX_PODS).min(left);
            client.say(&format!(
                "The selftest rents {pods}, each for at most {}. On {} at {}/h that costs at most {max_cost}, and on any GPU at most {left}.",
                show_duration(MAX_TIME_PER_POD), first.gpu, first.usd_per_hour,
            ));
            (user.confirm)()?;
        }
        let plan = draft.plan.clone();
        let interrupts = interrupts.get_or_insert_with(user.listen_for_interrupts);
        let launched = draft.launch(client, interrupts).await?;
        let handle = &launched.handle;
        test_one_pod(handle, plan, findings).await;
        let run = handle.run();
        client.reporter.report(Event::Idle);
        client.say(&run.summary(handle.now()));
        left = left - run.most_spent(handle.now());
        runs.push(Run::clone(&run));
        outcome = run.outcome().map_or(Ok(()), Err);
        match &outcome {
            // The pod was bad and is gone, so another one may be tried.
            Err(failure) if failure.exit == Exit::Provider && !run.is_open() => {
                client.warn(&failure.message)
            }
            Err(_) => break,
            Ok(()) => {}
        }
    }
    outcome
}

fn pod_settings(options: &SelftestOptions, max_cost: Usd) -> Settings {
    Settings {
        name: Some("selftest".into()),
        on: Some(Where(options.site.clone().into())),
        gpu: GpuSettings {
            types: options.gpu_types.clone(),
            min_vram: Some(Gigabytes(1)),
            ..Default::default()
        },
        budget: BudgetSettings {
            max_cost: Some(Money(max_cost)),
            max_time: Some(Span(MAX_TIME_PER_POD)),
            save_time: Some(Span(secs(40))),
            ..Default::default()
        },
        boot_timeout: Some(Span(MAX_TIME_PER_POD / 2)),
        attempts: Some(Count(1)),
        ..Settings::default()
    }
}
