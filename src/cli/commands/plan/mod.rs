//! `plan`, and the part of `run`'s arguments that describes the job.

use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::{Output, or_dash, table};
use crate::job::job_file::JOB_FILE;
use crate::job::settings::Settings;
use crate::resolve::Plan;
use crate::run::JobRequest;
use crate::util::time::show_duration;
use crate::util::{Failure, OrFail, Result, text};
use crate::workflow::migration::evidence::consult_ledger;

#[derive(clap::Args)]
pub struct JobArgs {
    /// [default: gpudeploy.toml, where there is one]
    pub job_file: Option<PathBuf>,
    /// The job as a program and its arguments, in place of --command
    #[arg(last = true, value_name = "PROGRAM ARGS", conflicts_with = "command")]
    program: Vec<String>,
    #[command(flatten)]
    pub settings: Settings,
    /// Override a verdict against the program; never a failed host or smoke stage
    #[arg(long)]
    force: bool,
    /// Download the image's layers and the requirements' wheels, and judge their real code
    #[arg(long)]
    deep: bool,
    #[arg(long, hide = true)]
    allow_cuda13: bool,
}

/// The job file that a word on the command line means: itself, the one in a folder, or the one here.
pub fn find_job_file(named: Option<&Path>) -> Result<Option<PathBuf>> {
    if let Some(word) =
        named.filter(|path| !path.exists() && path.extension().is_none()).and_then(Path::to_str)
    {
        let next = crate::cli::nearest_command(word)
            .map_or("see `gpudeploy --help`".into(), |command| {
                format!("did you mean `gpudeploy {command}`?")
            });
        return Err(Failure::input(format!("`{word}` is neither a command nor a job file"), next));
    }
    let named = named.map(|path| if path.is_dir() { path.join(JOB_FILE) } else { path.into() });
    Ok(named.or_else(|| Path::new(JOB_FILE).exists().then(|| JOB_FILE.into())))
}

impl JobArgs {
    pub fn request(&self, context: &Context) -> Result<JobRequest> {
        if self.allow_cuda13 {
            context.note(
                "--allow-cuda13 is no longer needed; the driver is worked out from the program",
            );
        }
        let mut settings = self.settings.clone();
        if !self.program.is_empty() {
            let command = shlex::try_join(self.program.iter().map(String::as_str));
            settings.command =
                Some(command.or_fail("the program's arguments", "remove the NUL byte")?);
        }
        let job_file = find_job_file(self.job_file.as_deref())?;
        Ok(JobRequest { settings, job_file, force: self.force, deep: self.deep })
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    run: super::run::Args,
    /// Ask no server: use the dated price snapshot, and judge an image by its name
    #[arg(long)]
    offline: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let (mut prepared, rehearses) = (
        args.run.job.request(context)?.prepare(context, args.offline).await?,
        args.run.launch.rehearse,
    );
    consult_ledger(context, &mut prepared, rehearses)?;
    let (plan, is_live) = context.plan(&mut prepared, args.offline || rehearses).await?;
    plan.warnings.iter().for_each(|warning| context.terminal.warn(warning));
    let date = (!is_live).then_some(&context.catalog.prices.date);
    let json = json!({
        "prices": if date.is_some() { "snapshot" } else { "live" },
        "prices_date": date,
        "candidates": plan.candidates,
        "rejected": plan.rejected,
        "notes": plan.notes,
        "warnings": plan.warnings,
    });
    let prices = date.map_or(
        if !prepared.job.capabilities().is_rented { "" } else { "Live prices." }.into(),
        |date| format!("Prices of {date}, and no stock; with a key both are live."),
    );
    let (files, bytes) = prepared.upload_size;
    let job = prepared.job.on_pod.command.as_ref().map(|command| {
        format!(
            "Job: {}\nUploads: {}, {}\n\n",
            text::excerpt(command),
            text::plural(files, "file"),
            HumanBytes(bytes)
        )
    });
    let refusal = plan.candidates.is_empty().then(|| plan.refusal_beside_table());
    Ok(Output::new(json, format!("{}{}{prices}", job.unwrap_or_default(), describe(&plan)))
        .failing(refusal))
}

fn describe(plan: &Plan) -> String {
    let mut parts = Vec::new();
    if !plan.candidates.is_empty() {
        let rows = plan.candidates.iter().map(|candidate| {
            let gpu = format!("{} x {}", candidate.count, candidate.gpu);
            let (price, verdict) =
                (candidate.usd_per_hour.to_string(), candidate.verdict.word().into());
            [
                gpu,
                candidate.vram_gb.to_string(),
                candidate.cloud.to_string(),
                price,
                candidate.measured_seconds.zip(candidate.cost_per_run_usd).map_or(
                    "not measured".into(),
                    |(seconds, cost)| {
                        format!(
                            "{cost} in {}",
                            show_duration(std::time::Duration::from_secs_f64(seconds))
                        )
                    },
                ),
                or_dash(candidate.min_cuda),
                verdict,
                candidate.image.clone(),
            ]
        });
        parts.push(table(
            [
                "TO TRY, IN ORDER",
                "GB",
                "CLOUD",
                "PER HOUR",
                "PER RUN",
                "HOST CUDA",
                "VERDICT",
                "IMAGE",
            ],
            rows,
        ));
    }
    if !plan.rejected.is_empty() {
        let rows = plan
            .rejected
            .iter()
            .map(|rejected| [rejected.gpu.clone(), rejected.reason.clone(), rejected.fix.clone()]);
        parts.push(table(["LEFT OUT", "WHY", "FIX"], rows));
    }
    parts.extend(plan.notes.iter().map(|note| format!("Note: {note}.")));
    parts.iter().map(|part| format!("{part}\n\n")).collect()
}
