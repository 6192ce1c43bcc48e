//! `ps`: lists recent runs, and what they cost.

use futures_util::future::join_all;
use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::ledger::{Ledger, Run};
use crate::provider::{Pod, PodName, Site};
use crate::run::{CloudAccount, Opened};
use crate::util::text::{or_dash, simulated_mark};
use crate::util::time::{secs, show_duration};
use crate::util::{Clock, Result, Time, Usd};

/// How long a run that has ended is still listed without --all.
const RECENT: std::time::Duration = secs(24 * 3600);

/// The arguments of `ps`.
#[derive(clap::Args)]
pub struct Args {
    /// Also list runs that ended more than a day ago
    #[arg(long, short)]
    all: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let ledger = context.ledger()?;
    let damaged = warn_of_damaged_runs(context, &ledger, false)?;
    let clouds = context.clouds()?;
    let list = async |cloud: &CloudAccount| {
        let pods = cloud.ask(context, context.warn_of_overdue_pods(&*cloud.provider)).await;
        Some((cloud.site.clone(), pods.ok().flatten()?))
    };
    let cloud_pods: Vec<_> =
        join_all(clouds.iter().map(list)).await.into_iter().flatten().collect();
    for run in ledger.runs(true)? {
        let opened = context.open(run.clone(), ledger.clone())?;
        let pods = if run.job.capabilities().is_rented {
            let of_site = cloud_pods.iter().find(|(site, _)| site == current_site(&run));
            of_site.map(|(_, pods)| pods.clone())
        } else {
            opened.handle.providers.first().list().await.ok()
        };
        bring_up_to_date(context, &run, &opened, pods).await;
    }

    let now =
        clouds.first().map_or_else(|| Clock::system().now(), |cloud| cloud.provider.clock().now());
    let mut runs = ledger.runs(false)?;
    let is_recorded = |name: &PodName| runs.iter().any(|run| run.id == name.run);
    let other_pods: Vec<Pod> = cloud_pods
        .into_iter()
        .flat_map(|(_, pods)| pods)
        .filter(|pod| PodName::parse(&pod.name).is_some_and(|name| !is_recorded(&name)))
        .collect();
    runs.retain(|run| args.all || run.is_open() || now.since(last_activity(run)) < RECENT);
    Ok(report(context, &runs, &other_pods, &damaged, now))
}

/// Warns of each run that a list leaves out because its record is damaged. Returns their ids.
pub(super) fn warn_of_damaged_runs(
    context: &Context,
    ledger: &Ledger,
    only_open: bool,
) -> Result<Vec<String>> {
    let damaged = ledger.damaged_runs(only_open)?;
    damaged.iter().for_each(|run| context.warn(&run.warning()));
    Ok(damaged.into_iter().map(|run| run.id).collect())
}

/// Restarts an open run's guardian if it has none, and gives it a moment to record what has happened.
///
/// `pods` are the pods of the run's provider, or `None` if they could not be listed.
async fn bring_up_to_date(context: &Context, run: &Run, opened: &Opened, pods: Option<Vec<Pod>>) {
    let is_checked = pods.is_some() || run.is_rehearsal;
    let is_running = |id: &String| {
        run.is_rehearsal || pods.iter().flatten().any(|pod| pod.id == *id && !pod.is_stopped)
    };
    let live_attempts = run.attempts.iter().filter(|attempt| attempt.is_live());
    let has_no_pod = !live_attempts.flat_map(|attempt| &attempt.pod).any(is_running);
    let is_unsupervised = opened.workspace.try_lock().is_some();
    opened.restart_guardian();
    if !is_checked {
        context.terminal.warn(&format!(
            "run {} is shown as last recorded, since {} could not be asked",
            run.id,
            current_site(run).title()
        ));
    } else if is_unsupervised && opened.has_key() {
        let catch_up = async {
            if has_no_pod || opened.handle.viewer().has_job_ended().await {
                opened.handle.viewer().settled().await
            }
        };
        let _ = tokio::time::timeout(secs(5), catch_up).await;
    }
}

fn current_site(run: &Run) -> &Site {
    run.last_pod().map_or(&run.job.target.site, |pod| run.site_of(pod.number))
}

fn last_activity(run: &Run) -> Time {
    run.attempts.iter().filter_map(|attempt| attempt.closed_at()).max().unwrap_or(run.created_at)
}

/// `other_pods` are gpudeploy pods that are not in this machine's ledger, or belong to one of the `damaged` runs.
fn report(
    context: &Context,
    runs: &[Run],
    other_pods: &[Pod],
    damaged: &[String],
    now: Time,
) -> Output {
    let other_rates = other_pods.iter().filter_map(|pod| pod.usd_per_hour);
    let rate: Usd = runs.iter().map(Run::usd_per_hour).chain(other_rates).sum();
    let simulated_rate: Usd = runs.iter().filter(|run| run.simulated).map(Run::usd_per_hour).sum();

    let mut lines = vec![if runs.is_empty() {
        "No recent runs.".into()
    } else {
        let header = ["RUN", "NAME", "STATE", "GPU", "STARTED", "COST", "PER HOUR", "LEFT"];
        table(header, runs.iter().map(|run| table_row(run, now)))
    }];
    for run in runs {
        for event in &run.events {
            let age = show_duration(now.since(event.at));
            lines.push(format!("Run {}, {age} ago: {}", run.id, event.message));
        }
    }
    for pod in other_pods {
        let origin = match PodName::parse(&pod.name).filter(|name| damaged.contains(&name.run)) {
            Some(name) => format!("belongs to run {}, whose record is damaged", name.run),
            None => "was started from another machine".into(),
        };
        lines.push(format!("Pod {} ({}) {origin}.", pod.id, pod.name));
    }
    lines.push(if simulated_rate > Usd::ZERO {
        format!("Billing now: {rate}/h, of which {simulated_rate}/h is simulated.")
    } else {
        format!("Billing now: {rate}/h.")
    });
    let (unchecked, caveat) = context.unchecked_clouds();
    lines.extend(caveat);
    let json = json!({
        "unchecked_clouds": unchecked,
        "runs": runs.iter().map(|run| run.report(now)).collect::<Vec<_>>(),
        "usd_per_hour": rate,
        "simulated_usd_per_hour": simulated_rate,
        "other_pods": other_pods.iter().map(|pod| &pod.id).collect::<Vec<_>>(),
        "damaged_runs": damaged,
    });
    Output::new(json, lines.join("\n"))
}

fn table_row(run: &Run, now: Time) -> [String; 8] {
    let report = run.report(now);
    let live = run.attempts.iter().find(|attempt| attempt.is_live());
    [
        report.run,
        or_dash(report.name),
        format!("{}{}", run.state.word(), simulated_mark(run.simulated)),
        or_dash(report.gpu),
        format!("{} ago", show_duration(now.since(run.created_at))),
        report.cost_usd.to_string(),
        or_dash(live.map(|attempt| attempt.rate)),
        or_dash(live.map(|attempt| show_duration(attempt.limits.deadline.since(now)))),
    ]
}
