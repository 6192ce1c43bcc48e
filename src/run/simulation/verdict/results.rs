//! The job ran as often as it should, no file is wrong under its name, and no file that was saved is lost.

use std::collections::HashSet;

use super::{ALLOWED, overlaps, was_away};
use crate::ledger::{Run, State};
use crate::protocol::Ending;
use crate::protocol::log::Decoder;
use crate::protocol::results::Saved;
use crate::provider::PodName;
use crate::run::Local;
use crate::run::collector::Manifest;
use crate::run::outputs::RUNS_FOLDER;
use crate::run::simulation::laptop::RunFolder;
use crate::run::simulation::pods::Execution;
use crate::run::simulation::pods::job::{LARGE_OUTPUT, SMALL_OUTPUT, STEP, WEIGHTS, content};
use crate::run::simulation::schedule::IDLE_LIMIT;
use crate::run::simulation::world::World;
use crate::transfer::memory::Memory;
use crate::transfer::{Digest, Entry};
use crate::util::lock;
use crate::util::time::secs;

/// Whether an attempt's log has each step exactly once.
fn is_log_complete(folder: &RunFolder, number: u32) -> bool {
    let mut text = Vec::new();
    Decoder::default().catch_up(&folder.log(number), |_, data| text.extend_from_slice(data));
    let text = String::from_utf8(text).unwrap();
    let steps: Vec<u32> = text
        .lines()
        .filter(|line| !line.starts_with("gpudeploy: "))
        .map(|line| line.parse().unwrap())
        .collect();
    steps.windows(2).all(|pair| pair[1] == pair[0] + 1)
}

fn has_wrong_file(world: &World, folder: &Memory) -> bool {
    folder.all().into_iter().any(|(entry, data)| {
        let in_side_folder =
            entry.path.strip_prefix(RUNS_FOLDER).and_then(|rest| rest[1..].split_once('/'));
        let name = in_side_folder.map_or(&*entry.path, |(_, name)| name);
        !lock(&world.pods.written).contains(&(name.into(), Digest::of(&data)))
    })
}

fn read<T: serde::de::DeserializeOwned>(store: &Memory, name: &str) -> Option<T> {
    Some(serde_json::from_slice(&store.content(name)?).unwrap())
}

/// Whether `--resume` would upload files that do not belong together.
fn would_resume_from_half(world: &World, manifest: &Manifest) -> bool {
    let digest = |name| {
        manifest.checkpoint.iter().find(|entry| entry.path == name).and_then(|entry| entry.digest)
    };
    let step =
        (0..1000_u32).find(|step| digest(STEP) == Some(Digest::of(step.to_string().as_bytes())));
    let is_whole = || {
        step.is_some_and(|step| {
            digest(WEIGHTS) == Some(Digest::of(&content(step, world.schedule.sizes.weights)))
        })
    };
    !manifest.checkpoint.is_empty() && !manifest.is_checkpoint_unsure && !is_whole()
}

/// Which outputs a job that finished must have delivered: the small one, and the large one.
///
/// It had somewhere to put them, unless its pod was taken from it, nobody came for them, or the cap left too little time.
fn owed(world: &World, run: &Run, last: Option<&Execution>) -> (bool, bool) {
    let schedule = &world.schedule;
    let Some((exited_at, execution)) = last.and_then(|last| Some((last.exited_at?, last))) else {
        return (false, false);
    };
    let pod = world.all_pods().into_iter().find(|pod| pod.id == execution.pod).unwrap();
    let attempt =
        run.attempts.iter().find(|attempt| attempt.pod.as_ref() == Some(&pod.id)).unwrap();
    let end = pod.ended_at.unwrap_or(exited_at);
    let has_room = !(schedule.has_full_disk && run.id.ends_with('0'));
    let could_save = !world.was_pod_disturbed
        && world.interrupts.borrow().stops <= 1
        && (schedule.has_store || has_room && !was_away(world, exited_at, end + ALLOWED));
    let time =
        attempt.limits.deadline.min(PodName::parse(&pod.name).unwrap().deadline).since(exited_at);
    let is_slow =
        schedule.link_rate.is_some() || schedule.has_slow_store || schedule.fault_rate > 0.0;
    let is_delayed = is_slow || overlaps(&world.client_stops, exited_at, end);
    let was_capped = end + secs(5) >= attempt.limits.deadline;
    (
        could_save && (!was_capped || time >= secs(if is_delayed { 60 } else { 8 })),
        could_save && (!was_capped || time >= secs(if is_slow { 200 } else { 30 })),
    )
}

/// What went wrong with one run's job and its results. `pulled` is what a `pull` gave after everything was over.
pub fn results(world: &World, folder: &RunFolder, pulled: &Memory) -> Vec<String> {
    let schedule = &world.schedule;
    let run = folder.run();
    let mut executions = lock(&world.pods.executions).clone();
    executions.retain(|execution| execution.run == run.id);
    let any = |test: fn(&Execution) -> bool| executions.iter().any(test);
    let has_small =
        pulled.content(SMALL_OUTPUT).is_some_and(|model| model == format!("final {}", run.id));
    let has_large =
        pulled.content(LARGE_OUTPUT) == Some(content(&run.id, schedule.sizes.large_output));
    let (owes_small, owes_large) = owed(world, &run, executions.last());

    let store = world.pods.store.within(&run.id);
    let stored: Vec<Entry> =
        read::<Saved>(&store, "result.json").map(|saved| saved.outputs.entries).unwrap_or_default();
    let manifest: Manifest = read(&folder.own_store, "collected.json").unwrap_or_default();
    let digests_in = |files: &Memory| {
        files.all().iter().map(|(_, data)| Some(Digest::of(data))).collect::<HashSet<_>>()
    };
    let got = digests_in(pulled);
    let is_ended = run
        .attempts
        .iter()
        .rfind(|attempt| attempt.has_started_job())
        .is_some_and(|attempt| attempt.end.is_some());
    let is_named =
        |name: &str| run.unsaved.iter().any(|file| file.path == name || file.path == "all outputs");
    let is_accounted_for = |name| folder.outputs.content(name).is_some() || is_named(name);
    let lost_only_copy = run
        .attempts
        .iter()
        .any(|attempt| attempt.reused_by.is_some() && attempt.end.is_some() && !attempt.collected);

    let checks = [
        (
            [&folder.outputs, pulled, &store.within("outputs")]
                .into_iter()
                .any(|files| has_wrong_file(world, files)),
            "a file is wrong under its real name",
        ),
        (any(|execution| !execution.has_right_upload), "the job started with a wrong upload"),
        (
            any(|execution| !execution.has_whole_checkpoint),
            "the job resumed from a half-written checkpoint",
        ),
        (
            would_resume_from_half(world, &manifest),
            "--resume would upload a half-written checkpoint",
        ),
        (
            !folder.outputs.whole_but_hidden().is_empty(),
            "a file that had fully arrived was discarded",
        ),
        (
            stored.iter().any(|entry| !got.contains(&entry.digest)),
            "an output in the store could not be pulled",
        ),
        (
            is_ended && ![SMALL_OUTPUT, LARGE_OUTPUT].into_iter().all(is_accounted_for),
            "an output is neither here nor named as unsaved",
        ),
        (lost_only_copy, "a pod with unsaved outputs was reused"),
        (executions.len() > 1 && !schedule.can_resume, "the job ran twice"),
        (any(|execution| execution.overlapped), "the job ran on two pods at once"),
        (any(|execution| execution.followed_a_saved_end), "the job ran again after it had ended"),
        (
            executions.len() > 1 && !world.was_pod_disturbed,
            "the job ran again though no host was lost",
        ),
        (owes_small && !has_small, "the small output of a finished job was lost"),
        (owes_large && !has_large, "the large output of a finished job was lost"),
        (
            run.state == State::Succeeded && !(has_small && has_large),
            "the run succeeded without its outputs",
        ),
        (
            run.state == State::Succeeded && schedule.exit_code_of(&run.id) != 0,
            "a failed job was called a success",
        ),
        (run.state == State::Running, "the run never ended"),
        (
            !(1..=run.attempts.len() as u32).all(|number| is_log_complete(folder, number)),
            "a line of the log was lost or repeated",
        ),
    ];
    checks
        .into_iter()
        .filter(|(is_broken, _)| *is_broken)
        .map(|(_, fault)| format!("run {}: {fault}", run.id))
        .chain(idling(world, &run))
        .collect()
}

/// A dev pod's job is stopped once it has been idle for its limit, whoever is watching, and never while it is busy.
fn idling(world: &World, run: &Run) -> Vec<String> {
    let Some(work) = world.schedule.dev_work else { return Vec::new() };
    let mut faults = Vec::new();
    for execution in lock(&world.pods.executions).iter() {
        let due = execution.started_at + work + IDLE_LIMIT;
        let attempt =
            run.attempts.iter().find(|attempt| attempt.pod.as_ref() == Some(&execution.pod));
        let idle_end = attempt
            .and_then(|attempt| attempt.end)
            .filter(|end| end.why == Ending::Idle)
            .and(execution.signalled_at);
        // The CPU is looked at every five seconds, and a job that ignores SIGTERM gets its grace.
        if idle_end.is_some_and(|end| end + secs(6) < due) {
            faults.push("a busy dev pod was ended as idle".into());
        } else if execution.signalled_at.is_some_and(|end| {
            end > due + secs(6) + attempt.map_or(secs(60), |attempt| attempt.limits.grace)
        }) {
            faults.push("a dev pod outlived its idle limit".into());
        }
    }
    faults
}
