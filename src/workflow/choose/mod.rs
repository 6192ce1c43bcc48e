//! `choose`: runs a job on several GPUs at once under one cap, and ranks them by what a run costs.

mod entrant;
mod race;
pub mod ranking;
mod shortlist;
mod steps;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use self::entrant::{Entrant, Observer};
use self::race::{Progress, Stop};
use self::ranking::{Ranked, Standing};
use self::shortlist::{Shortlisted, pick_gpus};
use super::UserControls;
use crate::job::Caps;
use crate::job::identity::Identity;
use crate::job::prepare::Prepared;
use crate::ledger::{Choice, Series};
use crate::provider::PodName;
use crate::resolve::{Candidate, Pick};
use crate::run::launch::{Draft, LaunchOptions, PreviousRun};
use crate::run::outputs::{RUNS_FOLDER, leave_report};
use crate::run::{Client, JobRequest, SeriesEnd, uploads};
use crate::util::os::create_private_dir;
use crate::util::time::{secs, show_duration};
use crate::util::{Cause, Clock, Exit, Failure, OrFail, Result, Usd, lock, text};

const DEFAULT_TIME: Duration = secs(600);

/// The result of a choice.
pub struct ChoiceOutcome {
    pub id: String,
    pub ranking: Vec<Ranked>,
    pub is_of_trial: bool,
    pub simulated: bool,
    pub cost: Usd,
    /// The GPUs that the job's own settings allow. Empty allows any.
    pub allowed: Vec<String>,
    pub failure: Option<Failure>,
}

/// Measures the job. An error means that nothing was rented.
pub async fn choose(
    client: &Client,
    request: &JobRequest,
    launch: &LaunchOptions,
    user: &UserControls<'_>,
) -> Result<ChoiceOutcome> {
    let mut base = request.prepare(client, false).await?;
    check_request(&base)?;
    base.job.identity = Identity::of(&base.job)?;
    let keys = base.job.target.guarded_keys();
    uploads::freeze(client, &mut base.job, &keys)?;
    // The job file's time cap is for a whole run.
    base.caps.max_time =
        Some(request.settings.budget.max_time.as_ref().map_or(DEFAULT_TIME, |cap| cap.0));
    let (picks, mut ranking) = pick_gpus(client, request, &base, launch.rehearse).await?;
    let id = PodName::new_run_id();
    let folder = client.home.sweep_dir(&id);
    create_private_dir(&folder).or_fail(folder.display(), "check GPUDEPLOY_HOME")?;
    let client = &Client { shared_rate_limit: Some(folder.join("calls")), ..client.clone() };

    let mut drafts = Vec::new();
    for (index, pick) in picks.iter().enumerate() {
        let observer = Observer::new(&pick.pod.gpu, client.reporter.clone());
        let series = Series { id: id.clone(), trial: index, ..Series::default() };
        let previous = PreviousRun { kept: None, series: Some(series), is_later: index > 0 };
        let job = job_for(&base, &pick.pod, &picks, &id);
        drafts.push((pick.pod.gpu.clone(), observer, launch.draft(client, job, previous).await?));
    }
    announce(client, &base, &picks, &drafts);
    client.announce_transfer(&base.job, &base.caps, picks.first().map(|pick| &pick.pod)).await?;
    (user.confirm)()?;
    let interrupts = (user.listen_for_interrupts)();

    let mut entrants = Vec::new();
    for (gpu, observer, draft) in drafts {
        let watched = Client { reporter: observer.clone(), ..client.clone() };
        match draft.launch(&watched, &interrupts).await {
            Ok(launched) => entrants.push(Entrant::new(gpu, launched, observer, watched)),
            Err(failure) => ranking.push(Ranked::unavailable(&gpu, failure)),
        }
    }
    let counts_speed = base.job.wanted.pick == Some(Pick::Speed);
    tokio::select! {
        _ = join_all(entrants.iter().map(|entrant| entrant.launched.supervise(false))) => {}
        () = stop_losers(client, &entrants, counts_speed) => {}
    }
    ranking.extend(rank(&entrants));
    ranking::sort(&mut ranking);
    let outcome = ChoiceOutcome {
        id,
        is_of_trial: base.job.on_pod.trial.is_some(),
        simulated: launch.rehearse || entrants.iter().any(|entrant| entrant.run().simulated),
        cost: ranking.iter().map(|ranked| ranked.cost_usd).sum(),
        allowed: base.job.wanted.gpus.clone(),
        failure: failure_of(&entrants, &ranking, interrupts.borrow().any()),
        ranking,
    };
    conclude(client, &base, &outcome).await;
    Ok(outcome)
}

async fn conclude(client: &Client, base: &Prepared, outcome: &ChoiceOutcome) {
    let ChoiceOutcome { id, simulated, cost, failure, .. } = outcome;
    if failure.is_none() {
        remember(client, base, outcome);
    }
    let end = SeriesEnd {
        kind: "choice",
        id,
        simulated: *simulated,
        cost: *cost,
        failure: failure.as_ref(),
    };
    client.notify_of_series(base, end).await;
}

fn check_request(base: &Prepared) -> Result<()> {
    if base.job.on_pod.command.is_none() && base.job.on_pod.trial.is_none() {
        Err(Failure::input(
            "there is no command to measure",
            "name a job file, or give --trial or --command",
        ))
    } else if !base.job.capabilities().is_rented {
        Err(Failure::input(
            "`choose` compares GPUs that are rented",
            "leave out --on; `validate --from-on` compares with your own machine",
        ))
    } else {
        Ok(())
    }
}

/// The job on one GPU. The cost cap is shared in proportion to price, so that all get the same time.
fn job_for(base: &Prepared, pod: &Candidate, picks: &[Shortlisted], id: &str) -> Prepared {
    let rate = |pod: &Candidate| base.job.rate(pod).dollars();
    let share = rate(pod) / picks.iter().map(|pick| rate(&pick.pod)).sum::<f64>();
    let mut prepared = base.clone();
    prepared.caps = Caps {
        max_cost: base.caps.max_cost.map(|cap| Usd((cap.0 as f64 * share) as i64)),
        ..base.caps
    };
    let folder =
        base.into.clone().unwrap_or_else(|| Path::new(RUNS_FOLDER).join(format!("choose-{id}")));
    let gpu = pod.gpu.replace([' ', '/'], "-");
    prepared.name = Some(format!("{}-{gpu}", base.name.as_deref().unwrap_or("choose")));
    prepared.into = Some(folder.join(gpu));
    let job = &mut prepared.job;
    job.wanted.gpus = vec![pod.gpu.clone()];
    job.wanted.spot = false;
    job.local_port = None;
    let on_pod = &mut job.on_pod;
    on_pod.command = on_pod.trial.take().or(on_pod.command.take());
    on_pod.keep_on_failure = None;
    // A job that resumed on a second pod would seem faster than it is.
    on_pod.outputs.append(&mut on_pod.checkpoints);
    prepared
}

fn announce(
    client: &Client,
    base: &Prepared,
    picks: &[Shortlisted],
    drafts: &[(String, Arc<Observer>, Draft)],
) {
    let time = base.caps.max_time.unwrap_or(DEFAULT_TIME);
    let most = |(_, _, draft): &(_, _, Draft)| {
        let by_time = draft.plan.highest_rate(base.job.disk_usd_per_hour).over(time);
        draft.run.caps.max_cost.map_or(by_time, |cap| cap.min(by_time))
    };
    client.say(&format!(
        "Measuring the {} on {} at once, for at most {} each and {} in all:",
        if base.job.on_pod.trial.is_some() { "trial" } else { "command" },
        text::plural(picks.len(), "GPU"),
        show_duration(time),
        drafts.iter().map(most).sum::<Usd>()
    ));
    for Shortlisted { pod, why } in picks {
        client.say(&format!("  {} x {} at {}/h: {why}", pod.count, pod.gpu, pod.usd_per_hour));
    }
}

/// Stops each job as soon as more of it would show nothing. Never returns.
async fn stop_losers(client: &Client, entrants: &[Entrant], counts_speed: bool) {
    loop {
        tokio::time::sleep(Duration::from_millis(250)).await;
        let all: Vec<Progress> = entrants.iter().map(Entrant::progress).collect();
        for (index, entrant) in entrants.iter().enumerate() {
            if lock(&entrant.stop).is_some() || !entrant.is_job_running() {
                continue;
            }
            let Some(stop) = race::should_stop(index, &all, counts_speed) else { continue };
            *lock(&entrant.stop) = Some(stop);
            client.say(&match stop {
                Stop::BeatenBy(rival) => format!(
                    "{}: stopping, since a run costs less on {}",
                    entrant.gpu, entrants[rival].gpu
                ),
                Stop::Measured => format!("{}: stopping, since its speed is known", entrant.gpu),
            });
            entrant.launched.handle.update(|run| run.stop_requested = true);
        }
    }
}

fn rank(entrants: &[Entrant]) -> Vec<Ranked> {
    let all: Vec<Progress> = entrants.iter().map(Entrant::progress).collect();
    let rank = |((entrant, job), estimate): ((&Entrant, &Progress), _)| {
        let run = entrant.launched.handle.refresh();
        let now = entrant.launched.handle.now();
        leave_report(&run, &run.report(now));
        let ranked = Ranked::of_run(&entrant.gpu, &run, job, estimate, *lock(&entrant.stop), now);
        match entrant.hidden_error() {
            Some(line) => ranked.ending_in(line),
            None => ranked,
        }
    };
    entrants.iter().zip(&all).zip(race::estimates(&all)).map(rank).collect()
}

/// A pod that may still be billing comes first. Otherwise the choice has succeeded if it measured any GPU.
fn failure_of(entrants: &[Entrant], ranking: &[Ranked], was_interrupted: bool) -> Option<Failure> {
    let open = entrants.iter().map(Entrant::run).find(|run| run.is_open());
    if let Some(failure) = open.and_then(|run| run.outcome()) {
        return Some(failure);
    } else if was_interrupted {
        return Some(Failure::new(
            Exit::Interrupted,
            Cause::Interrupted,
            "the choice was stopped",
            "start it again when you are ready",
        ));
    } else if ranking.iter().any(|ranked| ranked.status == Standing::Measured) {
        return None;
    }
    let tried = ranking.iter().max_by_key(|ranked| (ranked.status, ranked.run.is_some()))?;
    let failure = tried.failure.clone()?;
    let next = match failure.exit {
        Exit::Capped => format!(
            "give a shorter --trial, have the job print `step N/TOTAL`, or {}",
            failure.next.split(';').next().unwrap_or_default()
        ),
        _ => failure.next,
    };
    Some(Failure {
        message: format!("no GPU could be measured; on {}, {}", tried.gpu, failure.message),
        next,
        ..failure
    })
}

/// A failure to store it is only a warning, since the user has paid for the result.
fn remember(client: &Client, base: &Prepared, outcome: &ChoiceOutcome) {
    let with =
        |status| outcome.ranking.iter().filter(move |ranked: &&Ranked| ranked.status == status);
    let timed = with(Standing::Measured).filter(|ranked| ranked.slow_host.is_none());
    let choice = Choice {
        created_at: Clock::system().now(),
        simulated: outcome.simulated,
        identity: base.job.identity.clone(),
        gpu_count: base.job.wanted.count,
        is_of_trial: outcome.is_of_trial,
        seconds: timed.filter_map(|ranked| Some((ranked.gpu.clone(), ranked.seconds?))).collect(),
        failed: with(Standing::Failed).map(|ranked| ranked.gpu.clone()).collect(),
    };
    if let Err(failure) = client.ledger().and_then(|ledger| ledger.put_choice(&choice)) {
        client.warn(&failure.message);
    }
}
