//! `sync`: sends the uploads that have changed to a run's pod.

use std::time::Duration;

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::job::programs::UploadPlan;
use crate::ledger::Run;
use crate::run::uploads::sync::{Synced, Syncer};
use crate::run::{ConnectedPod, Interrupts, RunHandle};
use crate::util::text::simulated_mark;
use crate::util::{Cause, Exit, Failure, OrFail, Result, text};

const LOOK_EVERY: Duration = Duration::from_millis(300);

/// The arguments of `sync`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    #[arg(default_value = "last")]
    run: String,
    /// Files or folders to add to the run's uploads
    #[arg(value_name = "PATH")]
    paths: Vec<String>,
    /// Go on sending each change, until Ctrl-C or the run's end
    #[arg(long)]
    watch: bool,
    /// Also replace files that were edited on the pod. They are kept there under other names
    #[arg(long)]
    force: bool,
    /// Remove from the pod the uploads that are gone from this machine
    #[arg(long)]
    delete: bool,
}

fn added_uploads(run: &Run, paths: &[String]) -> Result<Vec<(String, std::path::PathBuf)>> {
    let here = std::env::current_dir()
        .and_then(|here| here.canonicalize())
        .or_fail("the current folder", "change to one that exists")?;
    let folder = run.job.folder.clone().unwrap_or_else(|| here.clone());
    let mut plan = UploadPlan { uploads: run.job.uploads.clone(), ..UploadPlan::default() };
    for path in paths {
        let source = here.join(path);
        source.metadata().or_fail(text::excerpt(path), "name a file or folder on this machine")?;
        plan.upload(&source.strip_prefix(&folder).unwrap_or(&source).to_string_lossy(), &folder)?;
    }
    Ok(plan.uploads.split_off(run.job.uploads.len()))
}

fn pod_with_uploads(handle: &RunHandle) -> Result<ConnectedPod> {
    let pod = handle.viewer().enter_pod()?;
    let attempt = handle.attempt(pod.number);
    let still_starting = || {
        Failure::provider(
            Cause::AgentUnreachable,
            "the run's pod is still being set up",
            "sync again when its job has started",
        )
    };
    Some(pod).filter(|_| attempt.has_started_job() || attempt.is_kept()).ok_or_else(still_starting)
}

fn names(paths: &[String]) -> String {
    text::excerpt(&paths.join(", "))
}

fn describe(synced: &Synced) -> Option<String> {
    let parts = [("sent", &synced.sent), ("deleted", &synced.deleted)]
        .into_iter()
        .filter(|(_, paths)| !paths.is_empty());
    Some(text::join(
        parts.map(|(verb, paths)| {
            format!("{verb} {}: {}", text::plural(paths.len(), "file"), names(paths))
        }),
        "; ",
    ))
    .filter(|line| !line.is_empty())
}

/// Warns of each file that needs the user's attention, and returns the failure if any was not sent.
fn tell(context: &Context, synced: &Synced, run: &str) -> Option<Failure> {
    for path in &synced.set_aside {
        context.warn(&format!(
            "the version that was edited on the pod is now {} there",
            text::excerpt(path)
        ));
    }
    if let Some(first) = synced.failed.first() {
        let message = format!(
            "{} could not be put in place: {}",
            text::excerpt(&first.path),
            text::excerpt(&first.why)
        );
        return Some(Failure::new(
            Exit::Provider,
            Cause::UploadFailed,
            message,
            "look at that path on the pod, and sync again",
        ));
    }
    let first = synced.conflicts.first()?;
    let message =
        format!("edited on the pod, and so left unchanged there: {}", names(&synced.conflicts));
    let next = format!(
        "`gpudeploy pull {run} {} --into DIR` fetches the pod's version; --force replaces it",
        text::quote(first)
    );
    Some(Failure::new(Exit::Failed, Cause::EditedOnPod, message, next))
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let handle = &context.find(&args.run)?.handle;
    let run = handle.run();
    let mut syncer = Syncer::new(context, handle);
    (syncer.force, syncer.deletes, syncer.added) =
        (args.force, args.delete, added_uploads(&run, &args.paths)?);
    let pod = pod_with_uploads(handle)?;
    let synced = handle.viewer().while_pod_lives(&pod, syncer.once(&pod.link)).await??;
    if !synced.only_on_pod.is_empty() {
        context.note(&format!(
            "gone from this machine, and still on the pod until you add --delete: {}",
            names(&synced.only_on_pod)
        ));
    }
    let failure = tell(context, &synced, &run.id);
    let line = format!(
        "{}{}",
        describe(&synced).unwrap_or("nothing was sent".into()),
        simulated_mark(run.simulated)
    );
    let output =
        Output::new(json!(synced), line).with(json!({ "run": run.id, "simulated": run.simulated }));
    if !args.watch {
        return Ok(output.failing(failure));
    }
    failure
        .iter()
        .for_each(|failure| context.warn(&format!("{}; {}", failure.message, failure.next)));
    signals::forward_to(handle);
    context.say(&format!(
        "{}. Watching for changes; Ctrl-C stops that, and leaves the pod running.",
        output.text
    ));
    let exit = tokio::select! {
        () = watch(context, handle, syncer, pod) => Exit::Success,
        () = handle.viewer().until_closed() => Exit::Success,
        () = handle.interrupted(Interrupts::any) => Exit::Interrupted,
    };
    Ok(Output {
        exit,
        text: String::new(),
        closing: Some(handle.refresh().summary(handle.now())),
        ..output
    })
}

/// A file that is being saved just then fails one look, so each failure is told once and tried again.
async fn watch(
    context: &Context,
    handle: &RunHandle,
    mut syncer: Syncer<'_>,
    mut pod: ConnectedPod,
) {
    let mut last_failure = None;
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        match pod_with_uploads(handle) {
            Ok(latest) if latest.id != pod.id => pod = latest,
            Ok(_) => {}
            Err(_) => continue,
        }
        let failure =
            match handle.viewer().while_pod_lives(&pod, syncer.once(&pod.link)).await.flatten() {
                Ok(synced) => {
                    describe(&synced).iter().for_each(|line| context.say(line));
                    tell(context, &synced, &handle.run().id)
                }
                Err(failure) => Some(failure),
            };
        if let Some(failure) = failure.as_ref().filter(|_| failure != last_failure) {
            context.warn(&format!("{}; {}", failure.message, failure.next));
        }
        last_failure = failure;
    }
}
