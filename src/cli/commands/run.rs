//! `run`: rents a pod, runs the job on it, downloads its outputs and terminates the pod.

use serde_json::json;

use crate::catalog::TrafficPrice;
use crate::cli::Context;
use crate::cli::job_args::JobArgs;
use crate::cli::launch::LaunchArgs;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::job::prepare::Prepared;
use crate::ledger::{Evidence, Run, State};
use crate::provider::Site;
use crate::resolve::{Candidate, Outcome};
use crate::run::launch::{Draft, PreviousRun};
use crate::run::viewer::forward;
use crate::run::{preflight, rerun, resume, reuse};
use crate::util::time::show_duration;
use crate::util::{Failure, Result, Usd, text};
use crate::workflow::migration::evidence::consult_ledger;

/// The arguments of `run`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub job: JobArgs,
    #[command(flatten)]
    pub launch: LaunchArgs,
    #[command(flatten)]
    pub start: StartArgs,
}

/// The flags that `run` and `rerun` share, besides those of the job.
#[derive(clap::Args)]
#[group(skip)]
pub struct StartArgs {
    /// Return once the job is running. The pod then enforces its deadline by itself
    #[arg(long, short)]
    pub detach: bool,
    /// Use the pod that --keep or --keep-on-failure kept, and upload only the files that changed
    #[arg(long, value_name = "RUN", num_args = 0..=1)]
    reuse: Option<Option<String>>,
    /// Start from the --checkpoint that was downloaded from this earlier run
    #[arg(long, value_name = "RUN")]
    resume: Option<String>,
}

pub async fn run(context: &Context, args: Args) -> Output {
    let started = async {
        let prepared = args.job.request(context)?.prepare(context, false).await?;
        start(context, prepared, &args.launch, &args.start, None).await
    };
    started.await.unwrap_or_else(|failure| unstarted(failure, args.launch.rehearse))
}

pub fn unstarted(failure: Failure, simulated: bool) -> Output {
    let json = json!({
        "run": null, "state": "failed", "simulated": simulated, "rehearsal_image": null, "exit_code": null, "gpu": null,
        "cost_usd": 0.0, "outputs_dir": null, "stages": [], "pods": [],
    });
    Output::new(json, "").failing(Some(failure))
}

/// `repeated` is the run whose job this is, for `rerun`.
pub async fn start(
    context: &Context,
    mut prepared: Prepared,
    launch: &LaunchArgs,
    args: &StartArgs,
    repeated: Option<&Run>,
) -> Result<Output> {
    let is_rehearsal = launch.rehearse;
    if let Some(earlier) = &args.resume {
        let earlier = context.ledger()?.find(earlier)?;
        if earlier.simulated && !is_rehearsal {
            context
                .terminal
                .warn(&format!("run {} was simulated, and so is its checkpoint", earlier.id));
        }
        resume::upload_checkpoint(context, &earlier, &mut prepared.job)?;
    }
    consult_ledger(context, &mut prepared, is_rehearsal)?;
    let mut previous = PreviousRun::default();
    if let Some(wanted) = &args.reuse {
        previous.kept = Some(reuse::find_and_save(context, wanted.as_deref(), is_rehearsal).await?);
    }
    let mut draft = launch.options().draft(context, prepared, previous).await?;
    draft.run.rerun_of = repeated.map(|run| run.id.clone());
    let listener = if args.detach { None } else { forward::listen(&draft.run).await? };
    announce(context, &draft, args.detach).await?;
    if draft.run.job.capabilities().is_rented {
        launch.confirm()?;
    }

    let launched = draft.launch(context, &signals::listen()).await?;
    let viewer = launched.handle.viewer();
    tokio::select! {
        biased;
        () = launched.supervise(args.detach) => {}
        never = viewer.forward(listener) => match never {},
    }
    let run = launched.handle.run();
    if let Some(differences) = repeated.and_then(|earlier| rerun::differences(earlier, &run)) {
        context.warn(&differences);
    }
    if run.state != State::Running {
        return Ok(context.conclude(&launched.handle));
    }
    if !run.job.on_pod.is_dev {
        context.say(&format!(
            "Detached. `gpudeploy attach {0}` follows it, and `gpudeploy down {0}` stops it.",
            run.id
        ));
    }
    Ok(Output { text: run.id.clone(), ..context.conclude(&launched.handle) })
}

async fn announce(context: &Context, draft: &Draft, detach: bool) -> Result<()> {
    let run = &draft.run;
    let on_pod = &run.job.on_pod;
    if on_pod.command.is_some()
        && on_pod.output_names().is_empty()
        && on_pod.port.is_none()
        && run.job.mount.is_none()
    {
        context.note(match on_pod.is_dev {
            true => "no --output is named, so only small files that you write on the pod are saved; `gpudeploy pull` fetches any others",
            false => "no --output is named, so only the log is downloaded",
        });
    }
    if !run.job.capabilities().is_rented {
        let target = &run.job.target;
        let span = show_duration(run.caps.span_at(target.usd_per_hour));
        context.say(&format!("Run {} on {}, for at most {span}.", run.id, target.site));
        return Ok(());
    }
    announce_cost(context, run, &draft.plan.candidates);
    // A kept pod has most of the uploads already.
    if !draft.takes_over_pod() {
        context.announce_transfer(&run.job, &run.caps, draft.plan.candidates.first()).await?;
    }
    if detach {
        explain_detaching(context, draft);
    }
    Ok(())
}

/// Says which pod will be rented, and the most that the run can cost.
fn announce_cost(context: &Context, run: &Run, candidates: &[Candidate]) {
    let Some(first) = candidates.first() else {
        let max_cost = run.caps.max_cost.map(|cap| cap.to_string());
        let caps = max_cost.into_iter().chain(run.caps.max_time.map(show_duration));
        return context.say(&format!(
            "Run {}: nothing is in stock, so it takes the first GPU that becomes available, for at most {}.",
            run.id,
            text::join(caps, " and ")
        ));
    };
    let rate: Usd = run.job.rate(first);
    let cloud = run
        .job
        .target
        .market()
        .map(|_| format!(" on {}", run.job.target.site_of(first).title()))
        .unwrap_or_default();
    context.say(&format!(
        "Run {}: {} x {}{cloud} at {}/h, for at most {} and {}.",
        run.id,
        first.count,
        first.gpu,
        first.usd_per_hour,
        show_duration(run.caps.span_at(rate)),
        preflight::most_cost(run, first)
    ));
    if let Some(host) = candidates.iter().find_map(|candidate| candidate.host.as_ref()) {
        let cap = match run.caps.max_cost {
            Some(_) => "--max-cost includes it",
            None => "that is on top of the amount above, and only --max-cost limits it",
        };
        let market = run.job.target.market().map_or("", Site::title);
        let TrafficPrice { usd_per_gb_in, usd_per_gb_out } = host.traffic;
        let when = if first.host.is_some() { "" } else { "If the run has to go there, " };
        context.say(&format!("{when}{market} also bills traffic, on its first host {usd_per_gb_in} a GB in and {usd_per_gb_out} out; {cap}."));
    }
    if let Some(most_expensive) = candidates.iter().max_by_key(|candidate| candidate.usd_per_hour)
        && most_expensive.usd_per_hour > first.usd_per_hour
    {
        context.say(&format!(
            "If that is sold out, the next is tried, up to {} at {}/h ({} at most). --max-price limits the hourly price.",
            most_expensive.gpu,
            most_expensive.usd_per_hour,
            preflight::most_cost(run, most_expensive)
        ));
    }
    if let Some((seconds, cost)) = first.measured_seconds.zip(first.cost_per_run_usd) {
        let time = show_duration(std::time::Duration::from_secs_f64(seconds));
        context.say(&format!("It was measured there at {time}, or {cost} a run."));
    }
    if first.verdict > Outcome::Unknown {
        context.terminal.warn(&format!("continuing because of --force: {}", first.reason));
    }
}

/// Says what happens to a detached run's pod, port and results while this machine is away.
fn explain_detaching(context: &Context, Draft { run, plan, ledger, .. }: &Draft) {
    let target = &run.job.target;
    let account =
        run.account_at(plan.candidates.first().map_or(&target.site, |first| target.site_of(first)));
    if !run.is_rehearsal {
        let proof = match ledger.recall(&account.endpoint.api, Evidence::PodKey(&account.key_fingerprint)) {
            Some((finding, at)) if finding == Evidence::WORKS => format!("That has worked on this account, most recently on {}.", at.day()),
            Some((_, at)) => format!("That FAILED on this account on {}: keep this machine on, or run `gpudeploy gc` from cron.", at.day()),
            None => "That is not yet tested on this account; any run that finishes while this machine is on will test it.".into(),
        };
        context.say(&format!(
            "With this machine off, the pod must terminate itself with its own key. {proof}"
        ));
    }
    let is_dev = run.job.on_pod.is_dev;
    if run.job.on_pod.port.is_some() && !is_dev {
        context.say("The job's port is forwarded to this machine while `gpudeploy attach` runs.");
    }
    if run.job.on_pod.store.is_none() && !(is_dev && run.job.on_pod.output_names().is_empty()) {
        let linger = show_duration(run.job.on_pod.linger);
        context.say(&format!(
            "With no --volume or --store, results wait on the pod for {linger} after the job, within the cap, and are then lost."
        ));
    }
}
