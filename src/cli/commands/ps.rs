//! `ps`.

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::{Output, or_dash, table};
use crate::ledger::Run;
use crate::util::text::simulated_mark;

use crate::provider::PodName;
use crate::util::time::{secs, show_duration};
use crate::util::{Clock, Result, Usd};

const RECENT: std::time::Duration = secs(24 * 3600);

#[derive(clap::Args)]
pub struct Args {
    /// Also runs that ended more than a day ago
    #[arg(long, short)]
    all: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let ledger = context.ledger()?;
    let clouds = context.clouds()?;
    let mut cloud_pods = Vec::new();
    for (site, provider) in &clouds {
        cloud_pods.extend(context.warn_of_overdue_pods(&**provider).await.map(|pods| (site, pods)));
    }
    for run in ledger.runs(true)? {
        let opened = context.open(run.clone(), ledger.clone())?;
        let listed = if run.job.capabilities().is_rented {
            cloud_pods
                .iter()
                .find(|(site, _)| **site == run.job.target.site)
                .map(|(_, pods)| pods.clone())
        } else {
            opened.handle.provider.list().await.ok()
        };
        let is_checked = listed.is_some() || run.is_rehearsal;
        let is_listed = |id: &String| {
            run.is_rehearsal || listed.iter().flatten().any(|pod| pod.id == *id && !pod.is_stopped)
        };
        let has_gone = is_checked
            && !run
                .attempts
                .iter()
                .filter(|attempt| attempt.is_live())
                .flat_map(|attempt| &attempt.pod)
                .any(is_listed);
        let is_unwatched = opened.workspace.try_lock().is_some();
        opened.restart_guardian();
        if !is_checked {
            context.terminal.warn(&format!(
                "run {} is shown as last recorded, since {} could not be asked",
                run.id,
                run.job.target.site.title()
            ));
        } else if is_unwatched && opened.has_key {
            // The new guardian gets a moment to record what happened while nobody watched.
            let catch_up = async {
                if has_gone || opened.handle.viewer().has_job_ended().await {
                    opened.handle.viewer().settled().await
                }
            };
            let _ = tokio::time::timeout(secs(5), catch_up).await;
        }
    }

    let now = clouds
        .first()
        .map_or_else(|| Clock::system().now(), |(_, provider)| provider.clock().now());
    let mut runs = ledger.runs(false)?;
    let is_recorded = |name: &PodName| runs.iter().any(|run| run.id == name.run);
    let elsewhere: Vec<_> = cloud_pods
        .into_iter()
        .flat_map(|(_, pods)| pods)
        .filter(|pod| PodName::parse(&pod.name).is_some_and(|name| !is_recorded(&name)))
        .collect();
    let last_activity = |run: &Run| {
        run.attempts
            .iter()
            .filter_map(|attempt| attempt.closed_at())
            .max()
            .unwrap_or(run.created_at)
    };
    runs.retain(|run| args.all || run.is_open() || now.since(last_activity(run)) < RECENT);
    let rate: Usd = runs
        .iter()
        .map(Run::usd_per_hour)
        .chain(elsewhere.iter().filter_map(|pod| pod.usd_per_hour))
        .sum();
    let simulated_rate: Usd = runs.iter().filter(|run| run.simulated).map(Run::usd_per_hour).sum();

    let rows = runs.iter().map(|run| {
        let (report, live) =
            (run.report(now), run.attempts.iter().find(|attempt| attempt.is_live()));
        let state = format!("{}{}", run.state.word(), simulated_mark(run.simulated));
        let left = live.map(|attempt| show_duration(attempt.limits.deadline.since(now)));
        let age = format!("{} ago", show_duration(now.since(run.created_at)));
        [
            report.run,
            or_dash(report.name),
            state,
            or_dash(report.gpu),
            age,
            report.cost_usd.to_string(),
            or_dash(live.map(|attempt| attempt.rate)),
            or_dash(left),
        ]
    });
    let mut lines = vec![if runs.is_empty() {
        "No recent runs.".into()
    } else {
        table(["RUN", "NAME", "STATE", "GPU", "STARTED", "COST", "PER HOUR", "LEFT"], rows)
    }];
    for run in &runs {
        lines.extend(run.events.iter().map(|event| {
            crate::cli::ui::wrap::stdout(&format!(
                "Run {}, {} ago: {}",
                run.id,
                show_duration(now.since(event.at)),
                event.message
            ))
        }));
    }
    lines.extend(
        elsewhere
            .iter()
            .map(|pod| format!("Pod {} ({}) was started from another machine.", pod.id, pod.name)),
    );
    lines.push(format!(
        "Billing now: {rate}/h{}.",
        if simulated_rate > Usd::ZERO {
            format!(", of which {simulated_rate}/h is simulated")
        } else {
            String::new()
        }
    ));
    let json = json!({
        "runs": runs.iter().map(|run| run.report(now)).collect::<Vec<_>>(),
        "usd_per_hour": rate,
        "simulated_usd_per_hour": simulated_rate,
        "other_pods": elsewhere.iter().map(|pod| &pod.id).collect::<Vec<_>>(),
    });
    Ok(Output::new(json, lines.join("\n")))
}
