//! `pull`: downloads a run's outputs, from its pod or its store.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::ledger::{Run, State};
use crate::run::collector::Collected;
use crate::run::outputs::{REPORT_FILE, RUNS_FOLDER, hide_from_git, mark_simulated, write_report};
use crate::run::storage::record;
use crate::run::{Client, Interrupts, RunHandle, Workspace};
use crate::transfer::{Unsaved, is_under, place_of};
use crate::util::text::simulated_mark;
use crate::util::{Cause, Exit, Failure, Home, OrFail, Result, text};

/// The arguments of `pull`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    #[arg(default_value = "last")]
    run: String,
    /// Files, folders or globs in the job's folder, in place of its outputs
    #[arg(value_name = "PATH", conflicts_with = "store")]
    paths: Vec<String>,
    /// The folder to download the outputs into [default: the run's own output folder]
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    /// Take the run from this store. It may have been started on any machine
    #[arg(long, value_name = "s3://BUCKET/PREFIX")]
    store: Option<String>,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    if let Some(url) = &args.store {
        return from_store(context, url, &args).await;
    }
    let opened = context.find_and_check_account(&args.run).await?;
    let run = opened.handle.run();
    let into = std::path::absolute(args.into.clone().unwrap_or_else(|| run.outputs_dir.clone()))
        .or_fail("--into", "name a folder")?;
    let handle = &opened.handle;
    signals::forward_to(handle);
    let folder = opened.workspace.download_folder(&into, run.state == State::Running);
    if !args.paths.is_empty() {
        let paths = args.paths.iter().map(|path| place(path, &run)).collect::<Result<Vec<_>>>()?;
        // These are not the run's final outputs, so they replace what is here and never wait for those.
        let folder = opened.workspace.download_folder(&into, false);
        if let Some(collected) =
            unless_interrupted(handle, handle.viewer().pull_paths(&paths, &folder)).await?
        {
            into.ancestors().filter(|folder| folder.ends_with(RUNS_FOLDER)).for_each(hide_from_git);
            return Ok(conclude(context, &run, &into, "pod", &collected));
        }
        let outputs = run.job.on_pod.output_names();
        if let Some(lost) = paths.iter().find(|path| !is_under(&outputs)(path)) {
            let message = format!(
                "run {} has no pod that answers, and {} is not among its outputs",
                run.id,
                text::excerpt(lost)
            );
            return Err(Failure::provider(
                Cause::NothingSaved,
                message,
                "name it with --output next time, or keep the pod with --keep",
            ));
        }
    }
    let pulled = unless_interrupted(handle, handle.viewer().pull(&folder, &into)).await;
    opened.restart_guardian();
    let (from, mut collected) = pulled?;
    for path in args.paths.iter().map(|path| place_of(path)) {
        let wanted = [path];
        if !collected.arrived.iter().map(|entry| &*entry.path).any(is_under(&wanted))
            && !into.join(&wanted[0]).exists()
        {
            collected.failed.push(Unsaved::new(&wanted[0], "the run saved no such file"));
        }
    }
    // The report of another run must not stand beside these files.
    if collected.files() > 0 && into.join(REPORT_FILE).exists() {
        write_report(&handle.run().report(handle.now()), &into);
    }
    Ok(conclude(context, &run, &into, from, &collected))
}

/// The name under which a path on the pod is transferred.
fn place(path: &str, run: &Run) -> Result<String> {
    let is_outside = path.starts_with(['/', '~']) || path.split('/').any(|part| part == "..");
    if is_outside && !run.job.on_pod.outputs.iter().any(|output| output == path) {
        let next = "name a path within it; scp reaches any other, with `gpudeploy ssh-config`";
        return Err(Failure::input(
            format!("{} is not inside the job's folder", text::excerpt(path)),
            next,
        ));
    }
    Ok(place_of(path))
}

/// An interrupt is caught, so that the unfinished files are removed.
async fn unless_interrupted<T>(
    handle: &RunHandle,
    download: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        pulled = download => pulled,
        () = handle.interrupted(Interrupts::any) => {
            Err(Failure::new(Exit::Interrupted, Cause::Interrupted, "the download was stopped", "pull again; the files that had arrived are kept"))
        }
    }
}

/// Works in a ledger of its own, which is thrown away, so that this machine never takes the run for one of its own.
async fn from_store(context: &Context, url: &str, args: &Args) -> Result<Output> {
    let mut stored = record::find(url, &args.run).await?;
    let run = stored.as_run(url);
    let into = std::path::absolute(
        args.into.clone().unwrap_or_else(|| Path::new(RUNS_FOLDER).join(&run.id)),
    )
    .or_fail("--into", "name a folder")?;
    let scratch = tempfile::tempdir().or_fail(
        "could not make a temporary folder",
        "set TMPDIR to a folder that you can write",
    )?;
    let client = Client {
        home: Home { data: scratch.path().into(), ..context.home.clone() },
        ..Client::clone(context)
    };
    Workspace::create(&client.home, &run.id, "", None)?;
    let ledger = client.ledger()?;
    ledger.put(&run)?;
    let opened = client.open(run.clone(), ledger)?;
    signals::forward_to(&opened.handle);
    let folder = opened.workspace.download_folder(&into, false);
    let (end, collected) =
        unless_interrupted(&opened.handle, opened.handle.viewer().pull_from_store(&folder)).await?;
    if let Some(end) = end {
        stored.add_end(end);
    }
    if collected.files() > 0 && stored.report.is_object() {
        write_report(&stored.report, &into);
    }
    let output = conclude(
        context,
        &run,
        &into,
        if end.is_some() { "store" } else { "last checkpoint" },
        &collected,
    );
    let exit_code = end.and_then(|end| end.exit_code);
    if end.is_some_and(|end| !end.has_succeeded()) {
        context.warn(&format!(
            "the job of run {} did not succeed (exit code {})",
            run.id,
            text::or_dash(exit_code)
        ));
    }
    Ok(output
        .with(json!({ "state": end.map_or("running", |end| end.state()), "exit_code": exit_code })))
}

fn conclude(
    context: &Context,
    run: &Run,
    into: &Path,
    from: &str,
    collected: &Collected,
) -> Output {
    context.tell_of_replaced_files(run, into);
    context.warn_of_unsaved(&collected.unsaved());
    if collected.files() > 0 {
        mark_simulated(run, into);
    }
    let failure = collected.failed.first().map(|first| {
        let message = format!(
            "{} did not arrive: {}",
            text::plural(collected.failed.len(), "file"),
            first.why
        );
        let next = match from {
            _ if first.why.ends_with("no such file") => {
                "check the path, which starts in the job's folder"
            }
            "pod" | "store" => "pull again, or to another disk with --into",
            _ => "if the reason is this machine's disk, pull to another one with --into",
        };
        Failure::provider(Cause::OutputsNotSaved, message, next)
    });
    let json = json!({
        "run": run.id, "simulated": run.simulated, "from": from, "files": collected.files(),
        "outputs_dir": into.to_string_lossy(), "unsaved": collected.unsaved(),
    });
    let simulated = simulated_mark(run.simulated);
    Output::new(
        json,
        format!(
            "{} in {}{simulated}, from: {from}",
            text::plural(collected.files(), "file"),
            into.display()
        ),
    )
    .failing(failure)
}
