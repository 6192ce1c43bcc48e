//! The content of a validation's report. `render` turns it into Markdown or HTML.

use std::time::Duration;

use crate::checks::Measurements;
use crate::compare::{Advice, Comparison, Recommendation, Row, Verdict};
use crate::ledger::Run;
use crate::ledger::validation::{RankedGpu, Validation};
use crate::util::text::or_dash;
use crate::util::time::show_duration;
use crate::util::{Usd, text};

/// One part of a report. Its strings are plain text, which each output format escapes.
pub enum Block {
    Title(String),
    Heading(String),
    Verdict(Verdict, String),
    Text(String),
    List(Vec<String>),
    /// One line for a shell.
    Command(String),
    /// The first row is the header.
    Table(Vec<Vec<String>>),
    /// A metric's values over time, and the names of the baseline and the candidate.
    Curves(Box<Row>, [String; 2]),
}

/// Shows a number with four significant digits, or a dash for none.
pub fn figure(value: Option<f64>) -> String {
    match value {
        None => "-".into(),
        Some(value) if value != 0.0 && !(1e-3..1e7).contains(&value.abs()) => {
            format!("{value:.3e}")
        }
        Some(value) => {
            format!("{value:.*}", (3.0 - value.abs().log10().floor()).clamp(0.0, 6.0) as usize)
                .parse::<f64>()
                .unwrap_or(value)
                .to_string()
        }
    }
}

fn time(seconds: f64) -> String {
    show_duration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Block {
    Block::Table([header.map(String::from)].into_iter().chain(rows).map(Vec::from).collect())
}

pub const METRIC_HEADER: [&str; 6] = ["metric", "baseline", "candidate", "limit", "verdict", "why"];

pub fn metric_rows(comparison: &Comparison) -> impl Iterator<Item = [String; 6]> {
    comparison.metrics.iter().chain(&comparison.time).map(|row| {
        [
            row.name.clone(),
            figure(row.baseline),
            figure(row.candidate),
            format!("{}%", row.within_pct),
            row.verdict.word().into(),
            row.reason.clone(),
        ]
    })
}

pub const RANKING_HEADER: [&str; 6] =
    ["GPU", "verdict", "time", "per hour", "per run", "saving per run"];

pub fn ranking_rows(validation: &Validation) -> impl Iterator<Item = [String; 6]> {
    let candidates = validation.ranking.iter().map(|ranked| {
        (
            ranked.gpu.clone(),
            ranked.comparison.verdict.word(),
            &ranked.comparison.candidate,
            ranked.comparison.run_saving_pct,
        )
    });
    let baseline = validation.baseline.iter().map(|side| {
        (side.gpu.clone().unwrap_or_else(|| side.sources.join(", ")), "baseline", side, None)
    });
    candidates.chain(baseline).map(|(gpu, verdict, side, saving)| {
        [
            gpu,
            verdict.into(),
            or_dash(side.seconds.map(time)),
            or_dash(side.usd_per_hour),
            or_dash(side.cost_per_run_usd),
            or_dash(saving.map(|saving| format!("{saving:.0}%"))),
        ]
    })
}

pub const PHASE_HEADER: [&str; 6] = ["phase", "GPU", "result", "time", "cost", "detail"];

pub fn phase_rows(validation: &Validation) -> impl Iterator<Item = [String; 6]> {
    validation.phases.iter().map(|phase| {
        [
            phase.name.clone(),
            phase.gpu.clone(),
            phase.status.word().into(),
            time(phase.seconds),
            phase.cost_usd.to_string(),
            phase.detail.clone(),
        ]
    })
}

/// Says what the validation cost, and after how many runs the move has saved that much.
pub fn payback(validation: &Validation) -> String {
    let spent = format!(
        "The validation {} {}.",
        if validation.simulated { "would have cost" } else { "cost" },
        validation.cost_usd
    );
    let Some(payback) = validation.payback() else { return spent };
    let runs = payback.runs_per_year;
    let yearly = payback.yearly_saving_usd;
    let condition = if validation.passing().next().is_some() { "" } else { ", had it passed," };
    match payback.after_runs {
        Some(_)
            if validation.ranking[0]
                .comparison
                .billed_run_saving_pct
                .is_some_and(|saving| saving <= 0.0) =>
        {
            format!(
                "{spent} At {runs} runs a year and the prices that were given, the move{condition} would save {yearly} a year. At the billed prices it never pays back."
            )
        }
        Some(after) => format!(
            "{spent} At {runs} runs a year the move{condition} would save {yearly} a year, and pay that back after {}.",
            text::plural(after as usize, "run")
        ),
        None if yearly == Usd::ZERO => {
            format!("{spent} The move would save too little to count, so it never pays back.")
        }
        None => format!(
            "{spent} At {runs} runs a year the move would cost {} more a year, so it never pays back.",
            Usd(-yearly.0)
        ),
    }
}

/// The whole report. `runs` are the runs of the validation's phases.
pub fn blocks(validation: &Validation, runs: &[Run]) -> Vec<Block> {
    let mut blocks = summary_blocks(validation);
    blocks.extend(compatibility_blocks(validation));
    blocks.extend(gate_blocks(runs));
    blocks.extend(validation.ranking.iter().flat_map(metric_blocks));
    blocks.extend([
        Block::Heading("Cost and payback".into()),
        table(RANKING_HEADER, ranking_rows(validation)),
        Block::Text(payback(validation)),
        Block::Heading("What was not checked".into()),
        Block::List(validation.not_checked.clone()),
    ]);
    blocks.extend(next_step_blocks(validation));
    blocks.extend([Block::Heading("Phases".into()), table(PHASE_HEADER, phase_rows(validation))]);
    blocks.extend(pod_blocks(runs));
    blocks.push(Block::Text(format!(
        "Validation {} of {}, by gpudeploy {}. Program {}, inputs {}.",
        validation.id,
        validation.created_at,
        env!("CARGO_PKG_VERSION"),
        validation.identity.program,
        validation.identity.inputs
    )));
    blocks
}

/// The title, the recommendation, and the verdict on each candidate.
fn summary_blocks(validation: &Validation) -> Vec<Block> {
    let baseline_gpu = validation.baseline.as_ref().and_then(|side| side.gpu.as_ref());
    let from = baseline_gpu.map(|gpu| format!(" from {gpu}")).unwrap_or_default();
    let to = text::join(validation.ranking.iter().map(|ranked| &ranked.gpu), ", ");
    let name = validation.name.as_deref().unwrap_or("the job");
    let mut blocks = vec![Block::Title(format!("Moving {name}{from} to {to}"))];
    if let Some(best) = validation.ranking.first() {
        let Recommendation { advice, reason } = best.recommendation();
        let (colour, what) = match (advice, baseline_gpu) {
            (Advice::Move, _) => (Verdict::Pass, format!("move to {}", best.gpu)),
            (Advice::Stay, gpu) => (
                best.comparison.verdict.max(Verdict::Inconclusive),
                gpu.map_or("stay".into(), |gpu| format!("stay on {gpu}")),
            ),
            (Advice::Undecided, _) => (Verdict::Inconclusive, "undecided".into()),
        };
        let mark = if validation.simulated { " (SIMULATED)" } else { "" };
        blocks.push(Block::Verdict(
            colour,
            format!("Recommendation{mark}: {what}. {}.", sentence(&reason)),
        ));
    }
    if validation.simulated {
        let caveat = "SIMULATED: the pods and GPUs were simulated. Nothing here is evidence about real hardware.";
        blocks.push(Block::Verdict(Verdict::Inconclusive, caveat.into()));
    }
    for RankedGpu { gpu, comparison, .. } in &validation.ranking {
        let verdict = comparison.verdict.word().to_uppercase();
        blocks.push(Block::Text(format!("{verdict} on {gpu}: {}.", comparison.reason)));
        blocks.extend(comparison.notes.iter().cloned().map(Block::Text));
        let warnings = comparison.warnings.iter();
        blocks.extend(warnings.map(|warning| Block::Text(format!("Warning: {warning}."))));
    }
    blocks
}

fn sentence(words: &str) -> String {
    let mut letters = words.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

fn compatibility_blocks(validation: &Validation) -> [Block; 2] {
    let list = |names: &[String]| or_dash((!names.is_empty()).then(|| names.join(" ")));
    let rows = validation.ranking.iter().map(|RankedGpu { gpu, compatibility: found, .. }| {
        [
            gpu.clone(),
            or_dash(found.cuda.as_ref()),
            list(&found.sass),
            list(&found.ptx),
            or_dash(found.min_driver),
            or_dash(found.driver),
        ]
    });
    let header =
        ["GPU", "built with CUDA", "machine code", "PTX", "oldest driver", "the pod's driver"];
    [Block::Heading("The program and the driver".into()), table(header, rows)]
}

/// The commands that make the move and undo it. They are given only for a GPU that passed.
fn next_step_blocks(validation: &Validation) -> Vec<Block> {
    let Some(best) = validation.passing().next() else { return Vec::new() };
    let gpu = text::quote(&best.gpu);
    let is_advised = best.recommendation().advice == Advice::Move;
    let heading =
        if is_advised { "To move, and to go back" } else { "To move anyway, and to go back" };
    let commands = match &validation.job_file {
        Some(file) => {
            let file = text::quote(&file.to_string_lossy());
            let force = if validation.simulated { " --force" } else { "" };
            vec![
                Block::Command(format!("gpudeploy adopt {file} --to {gpu}{force}")),
                Block::Command(format!("gpudeploy rollback {file}")),
            ]
        }
        None => vec![
            Block::Text("The job has no job file to change. Add this flag to its runs, and remove it to go back:".into()),
            Block::Command(format!("--gpu-type {gpu}")),
        ],
    };
    [Block::Heading(heading.into())].into_iter().chain(commands).collect()
}

/// The table and the curves of a candidate's metrics, if it has any.
fn metric_blocks(ranked: &RankedGpu) -> Vec<Block> {
    let comparison = &ranked.comparison;
    if metric_rows(comparison).next().is_none() {
        return Vec::new();
    }
    let baseline_gpu = comparison.baseline.gpu.clone().unwrap_or_else(|| "baseline".into());
    let sides = [baseline_gpu, ranked.gpu.clone()];
    let mut blocks = vec![
        Block::Heading(format!("Metrics on {}", ranked.gpu)),
        table(METRIC_HEADER, metric_rows(comparison)),
    ];
    blocks.extend(
        comparison.metrics.iter().map(|row| Block::Curves(Box::new(row.clone()), sides.clone())),
    );
    blocks
}

/// What the `smoke` stage measured on each pod.
fn gate_blocks(runs: &[Run]) -> Vec<Block> {
    let mut blocks = Vec::new();
    for pod in runs.iter().filter_map(Run::last_pod) {
        for stage in &pod.stages {
            let Some(measured) =
                stage.measurements.as_ref().filter(|measured| measured.rows().next().is_some())
            else {
                continue;
            };
            let (gpu, id) = (&pod.candidate.gpu, or_dash(pod.pod.as_ref()));
            blocks.extend([
                Block::Heading(format!("Measured on {gpu}, pod {id}")),
                table(Measurements::HEADER, measured.rows()),
                Block::Text(measured.machine_line()),
            ]);
            blocks.extend(
                stage.warnings.iter().map(|warning| Block::Text(format!("Warning: {warning}."))),
            );
        }
    }
    if blocks.is_empty() {
        let why = "No speed was measured, since no real GPU ran the smoke stage.";
        blocks.extend([Block::Heading("Measured on the pods".into()), Block::Text(why.into())]);
    }
    blocks
}

/// How busy the GPU was in each run, and which pod ran it.
fn pod_blocks(runs: &[Run]) -> [Block; 4] {
    let pods = || {
        runs.iter()
            .filter_map(|run| Some((run, run.series.as_ref()?.phase.clone()?, run.last_pod()?)))
    };
    let usage = pods().filter(|(run, ..)| run.finished().is_some()).map(|(_, phase, pod)| {
        let summary = pod.usage.as_ref().and_then(|usage| usage.summary());
        let summary = summary.unwrap_or_else(|| "unknown: the counters could not be read".into());
        [phase, pod.candidate.gpu.clone(), summary]
    });
    let places = pods().map(|(run, phase, pod)| {
        let host = pod.stages.first().map(|stage| stage.detail.clone());
        let place = format!(
            "{}; pod {} in {} {}",
            or_dash(host),
            or_dash(pod.pod.as_ref()),
            or_dash(pod.data_center.as_ref()),
            pod.candidate.image
        );
        [phase, run.id.clone(), or_dash(run.job.on_pod.command.as_ref()), place]
    });
    [
        Block::Heading("GPU use".into()),
        table(["phase", "GPU", "use"], usage),
        Block::Heading("What was run, and where".into()),
        table(["phase", "run", "command", "where"], places),
    ]
}
