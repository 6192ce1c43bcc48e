//! `show`: prints the record of a run: what was run, on what, and what it reported.

use console::Term;
use indicatif::HumanBytes;
use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::wrap;
use crate::ledger::Run;
use crate::ledger::report::Report;
use crate::run::edits;
use crate::run::uploads::Copies;
use crate::transfer::inputs::Input;
use crate::transfer::{Listing, files};
use crate::util::{Clock, Result, text};
use crate::workflow::migration::measure::last_values;
use crate::workflow::migration::report::figure;

/// Without `--all`, these are the packages that are named.
const MAIN_PACKAGES: [&str; 8] =
    ["python", "torch", "jax", "tensorflow", "transformers", "vllm", "triton", "numpy"];

/// The arguments of `show`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    #[arg(default_value = "last")]
    run: String,
    /// Name every package
    #[arg(long)]
    all: bool,
}

pub fn run(context: &Context, args: Args) -> Result<Output> {
    let run = context.ledger()?.find(&args.run)?;
    let now = Clock::system().now();
    let report = Report { metrics: last_values(context, &run, u64::MAX), ..run.report(now) };
    let width = wrap::width_of(&Term::stdout());
    let rows =
        rows(context, &run, &report, args.all).into_iter().filter(|(_, value)| !value.is_empty());
    let lines = rows.map(|(label, value)| {
        wrap::labelled(&format!("{label:10}"), &value.replace(char::is_control, " "), width)
    });
    let text = text::join([run.summary(now)].into_iter().chain(lines), "\n");
    // The command has succeeded, whatever became of the run.
    Ok(Output::new(json!(report), text))
}

fn describe_input(input: &Input) -> String {
    let revision =
        input.revision.as_ref().map(|commit| format!(" at {commit}")).unwrap_or_default();
    format!("{} from {}{revision} ({})", input.path, input.url, HumanBytes(input.bytes))
}

fn describe_files(all: &Listing) -> String {
    format!("{}, {}", text::plural(files(&all.entries).count(), "file"), HumanBytes(all.bytes()))
}

fn describe_packages(report: &Report, shows_all: bool) -> String {
    let all = &report.what_ran.packages;
    let mut named: Vec<String> = all
        .iter()
        .filter(|(name, _)| shows_all || MAIN_PACKAGES.contains(&name.as_str()))
        .map(|(name, version)| format!("{name} {version}"))
        .collect();
    let hidden = all.len() - named.len();
    named.extend((hidden > 0).then(|| format!("and {hidden} more (--all)")));
    named.join(", ")
}

fn rows(
    context: &Context,
    run: &Run,
    report: &Report,
    shows_all: bool,
) -> Vec<(&'static str, String)> {
    let ran = &report.what_ran;
    let uploads = ran.uploads.and_then(|digest| Copies::new(&context.home).manifest(digest).ok());
    let uploads = uploads.map(|manifest| describe_files(&manifest.listing()));
    let dirty =
        if ran.has_uncommitted_changes == Some(true) { ", with uncommitted changes" } else { "" };
    let metrics = report
        .metrics
        .iter()
        .flatten()
        .map(|(name, value)| format!("{name} {}", figure(Some(*value))));
    vec![
        ("Name:", run.name.clone().unwrap_or_default()),
        ("Started:", report.started_at.clone()),
        ("Repeats:", ran.rerun_of.clone().unwrap_or_default()),
        ("Command:", ran.command.clone().unwrap_or_default()),
        (
            "Params:",
            text::join(ran.params.iter().map(|(name, value)| format!("{name}={value}")), " "),
        ),
        (
            "Commit:",
            ran.commit.as_ref().map(|commit| format!("{commit}{dirty}")).unwrap_or_default(),
        ),
        ("Uploads:", uploads.unwrap_or_default()),
        (
            "Syncs:",
            Some(ran.syncs.len())
                .filter(|count| *count > 0)
                .map(|count| count.to_string())
                .unwrap_or_default(),
        ),
        ("Inputs:", text::join(ran.inputs.iter().map(describe_input), "; ")),
        ("GPU:", report.gpu.clone().unwrap_or_default()),
        ("Image:", ran.image.clone().unwrap_or_default()),
        ("Packages:", describe_packages(report, shows_all)),
        ("Metrics:", text::join(metrics, ", ")),
        (
            "Warnings:",
            text::join(
                run.last_pod().iter().flat_map(|pod| &pod.stages).flat_map(|stage| &stage.warnings),
                "; ",
            ),
        ),
        (
            "Edits:",
            Some(edits::folder_of(run))
                .filter(|folder| folder.exists())
                .map(|folder| folder.display().to_string())
                .unwrap_or_default(),
        ),
        ("Error:", report.error.as_ref().map(|error| error.message.clone()).unwrap_or_default()),
        (
            "Outputs:",
            Some(report.outputs_dir.clone())
                .filter(|_| run.outputs_dir.exists())
                .unwrap_or_default(),
        ),
    ]
}
