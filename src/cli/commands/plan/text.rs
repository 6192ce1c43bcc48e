//! A plan as text. Without `--all` it fits a terminal of 80 by 24, with room for a few warnings.

use std::collections::HashSet;
use std::time::Duration;

use indicatif::HumanBytes;

use super::left_out;
use crate::catalog::TrafficPrice;
use crate::cli::ui::table::table;
use crate::cli::ui::wrap;
use crate::job::prepare::Prepared;
use crate::resolve::{Candidate, Outcome, Plan};
use crate::run::uploads::idle::Forecast;
use crate::util::text::or_dash;
use crate::util::time::show_duration;
use crate::util::{Usd, text};

/// How many fallbacks are shown without `--all`.
const FALLBACKS_SHOWN: usize = 3;

/// A plan, and what is needed to show it.
pub struct PlanText<'a> {
    pub plan: &'a Plan,
    pub prepared: &'a Prepared,
    pub transfer: &'a Forecast,
    /// The date of the built-in prices. `None` if the prices are live.
    pub prices_date: Option<&'a str>,
    pub has_key: bool,
    pub shows_all: bool,
    /// The width of the terminal. `None` for a pipe or a file.
    pub width: Option<usize>,
}

impl PlanText<'_> {
    pub fn render(&self) -> String {
        let Plan { candidates, rejected, notes, .. } = self.plan;
        let wanted = &self.prepared.job.wanted;
        let mut sections = Vec::from_iter(self.job());
        let mut hidden_fallbacks = 0;
        if let Some((chosen, fallbacks)) = candidates.split_first() {
            sections.push(self.chosen(chosen));
            let shown =
                if self.shows_all { fallbacks.len() } else { fallbacks.len().min(FALLBACKS_SHOWN) };
            if shown > 0 {
                let has_market = self.prepared.job.target.market().is_some();
                sections.push(fallback_table(chosen, &fallbacks[..shown], has_market));
            }
            hidden_fallbacks = fallbacks.len() - shown;
        }
        // If the user named GPUs, only those were considered.
        let explains = self.shows_all || candidates.is_empty() || !wanted.gpus.is_empty();
        let mut hidden_gpus = 0;
        if !explains {
            hidden_gpus = rejected.iter().map(|one| &one.gpu).collect::<HashSet<_>>().len();
        } else if !rejected.is_empty() {
            sections.push(left_out::describe(rejected, wanted.clouds.len() > 1, self.width));
        }
        let mut footer = Vec::from_iter(not_shown(hidden_fallbacks, hidden_gpus));
        footer.extend(notes.iter().map(|note| format!("Note: {note}.")));
        footer.extend(self.prices());
        sections.push(footer.join("\n"));
        sections.join("\n\n")
    }

    fn is_rented(&self) -> bool {
        self.prepared.job.capabilities().is_rented
    }

    fn job(&self) -> Option<String> {
        let command = self.prepared.job.on_pod.command.as_ref()?;
        let mut line = format!("Job: {}", text::excerpt(command));
        if !self.shows_all
            && let Some(width) = self.width
            && console::measure_text_width(&line) > width
        {
            let wrapped = wrap::to_width(&line, Some(width.saturating_sub(2)), 0);
            line = format!("{} …", wrapped.lines().next().unwrap_or_default());
        }
        let (files, bytes) = self.prepared.upload_size;
        let job = &self.prepared.job;
        let mut lines =
            vec![line, format!("Uploads: {}, {}", text::plural(files, "file"), HumanBytes(bytes))];
        if let inputs @ [first, ..] = &job.on_pod.inputs[..] {
            let files = text::plural(inputs.iter().map(|input| input.files).sum(), "file");
            let size = HumanBytes(inputs.iter().map(|input| input.bytes).sum());
            lines.push(match first.is_checked {
                true if self.is_rented() => format!(
                    "Inputs: {files}, {size}, which the pod fetches; its disk is {} GB",
                    job.disk_gb
                ),
                true => format!("Inputs: {files}, {size}"),
                false => "Inputs: not checked, because of --offline".into(),
            });
        }
        lines.extend(self.transfer.lines(job));
        Some(lines.join("\n"))
    }

    fn chosen(&self, pod: &Candidate) -> String {
        let mut facts = vec![format!("{} x {}", pod.count, pod.gpu)];
        if pod.vram_gb > 0 {
            facts.push(format!("{} GB{}", pod.vram_gb, if pod.count > 1 { " each" } else { "" }));
        }
        if self.is_rented() || pod.usd_per_hour > Usd::ZERO {
            facts.push(format!("{}/h", pod.usd_per_hour));
        }
        if self.is_rented() {
            facts.push(format!("{} cloud", pod.cloud));
        }
        let job = &self.prepared.job;
        let has_market = job.target.market().is_some();
        if has_market {
            facts.push(format!("on {}", job.target.site_of(pod).title()));
        }
        let on_demand = pod
            .on_demand_usd_per_hour
            .map(|rate| format!(", against {rate}/h on demand"))
            .unwrap_or_default();
        let verdict = if pod.verdict == Outcome::Runs || pod.reason.is_empty() {
            pod.verdict.word().to_owned()
        } else {
            format!("{}: {}", pod.verdict.word(), pod.reason)
        };
        let details = [
            ("Image:", Some(pod.image.clone()).filter(|image| !image.is_empty())),
            ("Host CUDA:", pod.min_cuda.map(|cuda| format!("{cuda} or later"))),
            ("Verdict:", Some(verdict)),
            ("Bid:", pod.is_bid().then(|| format!("{}/h with the disk{on_demand}", pod.rate()))),
            ("Traffic:", pod.host.as_ref().map(|host| traffic_prices(host.traffic))),
            (
                "Expected:",
                pod.expected_cost_usd.filter(|_| has_market).map(|cost| {
                    let time = pod
                        .measured_seconds
                        .map_or(job.wanted.expected.time, Duration::from_secs_f64);
                    format!("{cost} for {}, with the disk and any traffic", show_duration(time))
                }),
            ),
            ("Per run:", measured_cost(pod).map(|cost| format!("{cost}, as measured"))),
        ];
        let mut lines = vec![format!("Chosen pod: {}", facts.join(", "))];
        for (label, value) in details {
            if let Some(value) = value {
                lines.push(wrap::labelled(&format!("  {label:11}"), &value, self.width));
            }
        }
        lines.join("\n")
    }

    fn prices(&self) -> Option<String> {
        match self.prices_date {
            // The notes have each cloud's date.
            Some(_) if !self.prepared.job.target.others.is_empty() => None,
            Some(date) if self.has_key => Some(format!("Prices of {date}; stock is unknown.")),
            Some(date) => {
                Some(format!("Prices of {date}; stock is unknown. With an API key, both are live."))
            }
            None => self.is_rented().then(|| "Live prices.".into()),
        }
    }
}

fn traffic_prices(price: TrafficPrice) -> String {
    format!("{} a GB in, {} out", price.usd_per_gb_in, price.usd_per_gb_out)
}

/// The cost and time of one run, if a validation has measured them.
fn measured_cost(pod: &Candidate) -> Option<String> {
    let time = show_duration(Duration::from_secs_f64(pod.measured_seconds?));
    Some(format!("{} in {time}", pod.cost_per_run_usd?))
}

/// To keep the table narrow, a column that would only repeat the chosen pod is left out, and images go in footnotes.
fn fallback_table(chosen: &Candidate, fallbacks: &[Candidate], has_market: bool) -> String {
    let mut other_images: Vec<&str> = Vec::new();
    for pod in fallbacks {
        if pod.image != chosen.image && !other_images.contains(&pod.image.as_str()) {
            other_images.push(&pod.image);
        }
    }
    let image_mark = |pod: &Candidate| {
        let index = other_images.iter().position(|image| *image == pod.image);
        index.map_or("same".into(), |index| format!("[{}]", index + 1))
    };
    let cells =
        |cell: &dyn Fn(&Candidate) -> String| fallbacks.iter().map(cell).collect::<Vec<_>>();

    let mut columns = vec![
        ("fallback", cells(&|pod| format!("{} x {}", pod.count, pod.gpu))),
        ("GB", cells(&|pod| pod.vram_gb.to_string())),
        ("per hour", cells(&|pod| pod.usd_per_hour.to_string())),
    ];
    if has_market {
        columns.push(("expected", cells(&|pod| or_dash(pod.expected_cost_usd))));
        columns.push((
            "on",
            cells(&|pod| format!("{}{}", pod.provider, if pod.is_bid() { " bid" } else { "" })),
        ));
    }
    if fallbacks.iter().any(|pod| pod.cloud != chosen.cloud) {
        columns.push(("cloud", cells(&|pod| pod.cloud.to_string())));
    }
    if fallbacks.iter().any(|pod| measured_cost(pod).is_some()) {
        columns.push(("per run", cells(&|pod| or_dash(measured_cost(pod)))));
    }
    columns.push(("host CUDA", cells(&|pod| or_dash(pod.min_cuda))));
    if fallbacks.iter().any(|pod| pod.verdict != chosen.verdict) {
        columns.push(("verdict", cells(&|pod| pod.verdict.word().into())));
    }
    if !other_images.is_empty() {
        columns.push(("image", cells(&image_mark)));
    }

    let row = |index: usize| columns.iter().map(move |(_, cells)| cells[index].clone());
    let mut lines =
        vec![table(columns.iter().map(|(title, _)| *title), (0..fallbacks.len()).map(row))];
    for (index, image) in other_images.iter().enumerate() {
        lines.push(format!("[{}] {image}", index + 1));
    }
    lines.join("\n")
}

/// The line that counts what only `--all` shows.
fn not_shown(fallbacks: usize, gpus_left_out: usize) -> Option<String> {
    let mut parts = Vec::new();
    if fallbacks > 0 {
        parts.push(text::plural(fallbacks, "more fallback"));
    }
    if gpus_left_out > 0 {
        parts.push(format!("{} left out", text::plural(gpus_left_out, "GPU")));
    }
    (!parts.is_empty())
        .then(|| format!("Not shown: {}. Add --all to see them.", parts.join(" and ")))
}
