//! A validation's report, as Markdown and as one page that needs no other file.

use std::time::Duration;

use super::chart;
use crate::compare::{Comparison, Row, Verdict};
use crate::ledger::Run;
use crate::ledger::validation::Validation;
use crate::util::text;
use crate::util::time::show_duration;

const STYLE: &str = "body{font:16px/1.5 system-ui,sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem;color:#1b1f24;background:#fff}\
h2{margin:2rem 0 .5rem}table{border-collapse:collapse;display:block;overflow-x:auto}\
td,th{text-align:left;vertical-align:top;padding:.3rem 1rem .3rem 0;border-bottom:1px solid #ddd}td:last-child{overflow-wrap:anywhere;min-width:14rem}\
.verdict{padding:.7rem 1rem;border-left:6px solid;font-weight:600}.pass{background:#e6f4ea;border-color:#1a7f37}\
.fail{background:#fdecea;border-color:#c62828}.inconclusive{background:#fff6dd;border-color:#b58100}\
figure{margin:1.2rem 0}svg{max-width:100%;height:auto}";

/// Every string in it is plain text, and is escaped by whichever form shows it.
pub enum Block {
    Title(String),
    Heading(String),
    Verdict(Verdict, String),
    Text(String),
    Table(Vec<Vec<String>>),
    Curves(Box<Row>, [String; 2]),
}

/// To four digits.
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

fn dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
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
    let contenders = validation.ranking.iter().map(|one| {
        (
            one.gpu.clone(),
            one.comparison.verdict.word(),
            &one.comparison.candidate,
            one.comparison.run_saving_pct,
        )
    });
    let baseline = validation.baseline.iter().map(|side| {
        (side.gpu.clone().unwrap_or_else(|| side.sources.join(", ")), "baseline", side, None)
    });
    contenders.chain(baseline).map(|(gpu, verdict, side, saving)| {
        [
            gpu,
            verdict.into(),
            dash(side.seconds.map(time)),
            dash(side.usd_per_hour),
            dash(side.cost_per_run_usd),
            dash(saving.map(|saving| format!("{saving:.0}%"))),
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

pub fn payback(validation: &Validation) -> String {
    let spent = format!(
        "The validation {} {}.",
        if validation.simulated { "would have cost" } else { "cost" },
        validation.cost_usd
    );
    let Some(payback) = validation.payback() else { return spent };
    let (runs, yearly) = (payback.runs_per_year, payback.yearly_saving_usd);
    let condition = if validation.passing().next().is_some() { "" } else { ", had it passed," };
    match payback.after_runs {
        Some(after) => format!(
            "{spent} At {runs} runs a year the move{condition} would save {yearly} a year, and pay that back after {}.",
            text::plural(after as usize, "run")
        ),
        None => format!(
            "{spent} At {runs} runs a year the move would cost {} more a year, so it never pays back.",
            crate::util::Usd(-yearly.0)
        ),
    }
}

/// `runs` are those of its phases.
pub fn blocks(validation: &Validation, runs: &[Run]) -> Vec<Block> {
    let from = validation
        .baseline
        .as_ref()
        .and_then(|side| side.gpu.as_ref())
        .map(|gpu| format!(" from {gpu}"))
        .unwrap_or_default();
    let to = text::join(validation.ranking.iter().map(|contender| &contender.gpu), ", ");
    let mut blocks = vec![Block::Title(format!(
        "Moving {}{from} to {to}",
        validation.name.as_deref().unwrap_or("the job")
    ))];
    if validation.simulated {
        blocks.push(Block::Verdict(Verdict::Inconclusive, "SIMULATED: the pods and GPUs were simulated. Nothing here is evidence about real hardware.".into()));
    }
    for contender in &validation.ranking {
        let found = &contender.comparison;
        blocks.push(Block::Verdict(
            found.verdict,
            format!(
                "{} on {}: {}.",
                found.verdict.word().to_uppercase(),
                contender.gpu,
                found.reason
            ),
        ));
        blocks.extend(
            found
                .notes
                .iter()
                .cloned()
                .chain(found.warnings.iter().map(|warning| format!("Warning: {warning}.")))
                .map(Block::Text),
        );
    }
    blocks.extend([
        Block::Heading("Cost per run".into()),
        table(RANKING_HEADER, ranking_rows(validation)),
        Block::Text(payback(validation)),
    ]);
    for contender in validation
        .ranking
        .iter()
        .filter(|contender| metric_rows(&contender.comparison).next().is_some())
    {
        let found = &contender.comparison;
        let sides = [
            found.baseline.gpu.clone().unwrap_or_else(|| "baseline".into()),
            contender.gpu.clone(),
        ];
        blocks.extend([
            Block::Heading(format!("Metrics on {}", contender.gpu)),
            table(METRIC_HEADER, metric_rows(found)),
        ]);
        blocks.extend(
            found.metrics.iter().map(|row| Block::Curves(Box::new(row.clone()), sides.clone())),
        );
    }
    blocks.extend([Block::Heading("Phases".into()), table(PHASE_HEADER, phase_rows(validation))]);

    let pods = || {
        runs.iter()
            .filter_map(|run| Some((run, run.series.as_ref()?.phase.clone()?, run.last_pod()?)))
    };
    let usage = pods().filter(|(run, ..)| run.finished().is_some()).map(|(_, phase, pod)| {
        [
            phase,
            pod.candidate.gpu.clone(),
            pod.usage
                .as_ref()
                .and_then(|usage| usage.summary())
                .unwrap_or_else(|| "unknown: the counters could not be read".into()),
        ]
    });
    blocks.extend([Block::Heading("GPU use".into()), table(["phase", "GPU", "use"], usage)]);
    let identity = &validation.identity;
    let places = pods().map(|(run, phase, pod)| {
        let host = pod.stages.first().map(|stage| stage.detail.clone());
        [
            phase,
            run.id.clone(),
            dash(run.job.on_pod.command.as_ref()),
            format!(
                "{}; pod {} in {} {}",
                dash(host),
                dash(pod.pod.as_ref()),
                dash(pod.data_center.as_ref()),
                pod.candidate.image
            ),
        ]
    });
    blocks.extend([
        Block::Heading("What was run, and where".into()),
        table(["phase", "run", "command", "where"], places),
        Block::Text(format!(
            "Validation {} of {}, by gpudeploy {}. Program {}, inputs {}.",
            validation.id,
            validation.created_at,
            env!("CARGO_PKG_VERSION"),
            identity.program,
            identity.inputs
        )),
    ]);
    blocks
}

fn escape(text: &str) -> String {
    text.replace(char::is_control, " ")
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

pub fn html(blocks: &[Block]) -> String {
    let row = |tag: &str, cells: &[String]| {
        format!(
            "<tr>{}</tr>\n",
            text::join(cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell))), "")
        )
    };
    let part = |block: &Block| match block {
        Block::Title(title) => format!("<title>{0}</title>\n<h1>{0}</h1>", escape(title)),
        Block::Heading(heading) => format!("<h2>{}</h2>", escape(heading)),
        Block::Verdict(verdict, words) => {
            format!("<p class=\"verdict {}\">{}</p>", verdict.word(), escape(words))
        }
        Block::Text(words) => format!("<p>{}</p>", escape(words)),
        Block::Table(rows) => format!(
            "<table>\n{}{}</table>",
            row("th", &rows[0]),
            text::join(rows[1..].iter().map(|cells| row("td", cells)), "")
        ),
        Block::Curves(metric, sides) => chart::svg(metric).map_or_else(String::new, |svg| {
            let key = sides.iter().zip(chart::COLOURS).map(|(side, (r, g, b))| {
                format!(" &ensp;<span style=\"color:rgb({r},{g},{b})\">■</span> {}", escape(side))
            });
            format!(
                "<figure><figcaption><b>{}</b>{}</figcaption>\n{svg}</figure>",
                escape(&metric.name),
                key.collect::<String>()
            )
        }),
    };
    let head = "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n\
        <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">";
    format!(
        "{head}\n<style>{STYLE}</style>\n{}\n</html>\n",
        text::join(blocks.iter().map(part), "\n")
    )
}

pub fn markdown(blocks: &[Block]) -> String {
    let plain = |words: &str| {
        escape(words)
            .replace("&quot;", "\"")
            .chars()
            .flat_map(|c| "\\`*_[]|~".contains(c).then_some('\\').into_iter().chain([c]))
            .collect::<String>()
    };
    let row = |cells: &Vec<String>| {
        format!("| {} |", text::join(cells.iter().map(|cell| plain(cell)), " | "))
    };
    let part = |block: &Block| match block {
        Block::Title(title) => format!("# {}", plain(title)),
        Block::Heading(heading) => format!("## {}", plain(heading)),
        Block::Verdict(_, words) => format!("**{}**", plain(words)),
        Block::Text(words) => plain(words),
        Block::Table(rows) => format!(
            "{}\n|{}\n{}",
            row(&rows[0]),
            "---|".repeat(rows[0].len()),
            text::join(rows[1..].iter().map(row), "\n")
        ),
        Block::Curves(metric, sides) => {
            let lines = sides.iter().zip(sparklines(metric)).map(|(side, line)| {
                format!("- `{line}` {} on {}", plain(&metric.name), plain(side))
            });
            text::join(lines, "\n")
        }
    };
    text::join(blocks.iter().map(part), "\n\n") + "\n"
}

/// The first run of each side, on one scale.
fn sparklines(row: &Row) -> [String; 2] {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let values = || row.curves.iter().flatten().flatten().map(|point| point.1);
    let (low, high) = (values().fold(f64::MAX, f64::min), values().fold(f64::MIN, f64::max));
    row.curves.each_ref().map(|curves| {
        let curve = curves.first().map_or(&[][..], Vec::as_slice);
        let bars: String = curve
            .iter()
            .step_by(curve.len().div_ceil(40).max(1))
            .map(|(_, value)| BARS[((value - low) / (high - low) * 7.0) as usize % 8])
            .collect();
        if bars.is_empty() { "-".into() } else { bars }
    })
}
