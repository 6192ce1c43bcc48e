//! `plan`, and the part of `run`'s arguments that describes the job.

use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::{Output, or_dash, table};
use crate::job::identity::Identity;
use crate::job::job_file::JOB_FILE;
use crate::job::prepare::{Prepared, prepare};
use crate::job::settings::Settings;
use crate::protocol::Install;
use crate::provider::Provider;
use crate::provider::runpod::Runpod;
use crate::provider::self_hosted::Own;
use crate::resolve::{self, Plan};
use crate::util::time::show_duration;
use crate::util::{Failure, OrFail, Result, text};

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
    pub async fn prepare(&self, context: &Context, offline: bool) -> Result<Prepared> {
        if self.allow_cuda13 {
            context.terminal.line("note: --allow-cuda13 is no longer needed; the driver is worked out from the program");
        }
        let mut prepared = self.read(context, self.settings.clone())?;
        let on_pod = &prepared.job.on_pod;
        if on_pod.command.is_none()
            && on_pod.trial.is_none()
            && prepared.binaries.is_empty()
            && on_pod.requirements.is_none()
            && on_pod.install == Install::default()
        {
            let above = std::env::current_dir()
                .ok()
                .filter(|_| prepared.job.file.is_none())
                .and_then(|here| {
                    here.ancestors().map(|folder| folder.join(JOB_FILE)).find(|file| file.exists())
                });
            let hint = above
                .map(|file| format!("; to run {}, name it", file.display()))
                .unwrap_or_default();
            context
                .terminal
                .line(&format!("note: there is no command, so a run only proves a pod{hint}"));
        }
        prepared.warnings.iter().for_each(|warning| context.terminal.warn(warning));
        context
            .survey(self.deep, offline, async |survey| survey.complete(&mut prepared).await)
            .await?;
        Ok(prepared)
    }

    /// The job with other flags, and with the image and packages that were found for `base`.
    pub fn variant(
        &self,
        context: &Context,
        base: &Prepared,
        change: impl FnOnce(&mut Settings),
    ) -> Result<Prepared> {
        let mut settings = self.settings.clone();
        change(&mut settings);
        let mut prepared = self.read(context, settings)?;
        (prepared.job.wanted.image, prepared.job.software) =
            (base.job.wanted.image.clone(), base.job.software.clone());
        prepared.job.wanted.tools.clone_from(&base.job.wanted.tools);
        let setup = prepared.job.on_pod.install.setup.take();
        prepared.job.on_pod.install = Install { setup, ..base.job.on_pod.install.clone() };
        prepared.binaries.extend(base.job.software.clone());
        prepared.job.identity = Identity::of(&prepared.job)?;
        Ok(prepared)
    }

    fn read(&self, context: &Context, mut settings: Settings) -> Result<Prepared> {
        if !self.program.is_empty() {
            let words = self.program.iter().map(String::as_str);
            settings.command = Some(
                shlex::try_join(words).or_fail("the program's arguments", "remove the NUL byte")?,
            );
        }
        let job_file = find_job_file(self.job_file.as_deref())?;
        let mut prepared = prepare(settings, job_file.as_deref(), self.force, &context.catalog)?;
        prepared.binaries.extend(context.inspect(&prepared.job.packages)?);
        Ok(prepared)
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

/// A network volume ties the pod to its data centre.
pub async fn pin_to_volume(prepared: &mut Prepared, runpod: &Runpod) -> Result<()> {
    let Some(mount) = &prepared.job.mount else { return Ok(()) };
    let center = runpod.data_center_of_volume(&mount.volume).await?;
    match prepared.job.wanted.data_center.replace(center.clone()) {
        Some(asked) if asked != center => Err(Failure::input(
            format!("volume {} is in {center}, not in {asked}", mount.volume),
            "leave out --data-center",
        )),
        _ => Ok(()),
    }
}

/// Also says whether the prices are live.
pub async fn make(
    context: &Context,
    prepared: &mut Prepared,
    offline: bool,
) -> Result<(Plan, bool)> {
    let wanted = &prepared.job.wanted;
    if let Some(terms) = &prepared.job.own {
        return Ok((
            Own::new(terms, &context.home)
                .plan(wanted, &prepared.binaries, &context.catalog)
                .await?,
            true,
        ));
    }
    let (offers, runpod) = context.offers(&wanted.clouds, wanted.count, offline).await?;
    if let Some(runpod) = &runpod {
        pin_to_volume(prepared, runpod).await?;
    }
    Ok((
        resolve::plan(&prepared.job.wanted, &prepared.binaries, &offers, &context.catalog),
        runpod.is_some(),
    ))
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let (mut prepared, rehearses) =
        (args.run.job.prepare(context, args.offline).await?, args.run.launch.rehearse);
    context.consult_ledger(&mut prepared, rehearses)?;
    let (plan, is_live) = make(context, &mut prepared, args.offline || rehearses).await?;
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
    let prices = date
        .map_or(if prepared.job.own.is_some() { "" } else { "Live prices." }.into(), |date| {
            format!("Prices of {date}, and no stock; with a key both are live.")
        });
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
