//! `export`: writes a job as a Dockerfile, a Kubernetes manifest or a Slurm script.

use std::path::Path;

use serde_json::json;

use crate::cli::Context;
use crate::cli::job_args::{JobArgs, find_job_file};
use crate::cli::ui::output::{Output, write_files};
use crate::cuda::build_variables;
use crate::export::docker::{JOB_FOLDER, TOOL_FOLDER};
use crate::export::{self, Exported, plain_name};
use crate::job::job_file::read_job_file;
use crate::job::prepare::Prepared;
use crate::job::settings::Where;
use crate::job::{install, programs};
use crate::protocol::bundle::Bundle;
use crate::provider::Site;
use crate::provider::self_hosted::LAUNCHER;
use crate::resolve::Needs;
use crate::transfer::{Disk, Durability, copy, store};
use crate::util::time::secs;
use crate::util::typed::{Count, Gigabytes};
use crate::util::{Cause, Exit, Failure, OrFail, Result, os, text};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Docker,
    Kubernetes,
    Slurm,
}

/// The arguments of `export`.
#[derive(clap::Args)]
pub struct Args {
    /// The system to export the job for
    target: Format,
    /// The name of the image that `export docker` builds and Kubernetes runs [default: NAME:latest]
    #[arg(long, value_name = "REF")]
    tag: Option<String>,
    /// For Kubernetes: write a Deployment with this many replicas, instead of a Job
    #[arg(long, value_name = "N")]
    replicas: Option<Count>,
    #[command(flatten)]
    job: JobArgs,
}

pub async fn run(context: &Context, mut args: Args) -> Result<Output> {
    // Here --into says where the export goes. The job file's `into` is still the folder for outputs.
    let folder = args.job.settings.into.take().map(std::path::PathBuf::from);
    let nodes = set_export_target(&mut args)?;
    let prepared = args.job.request(context)?.prepare(context, false).await?;
    let job = &prepared.job;
    if job.on_pod.command.is_none() {
        return Err(Failure::input(
            "there is no command to export",
            "name a job file, or give --command",
        ));
    }
    if !job.on_pod.inputs.is_empty() {
        context.terminal.warn("an exported job does not fetch its inputs; put them in place yourself, or fetch them in `setup`");
    }
    let name = plain_name(prepared.name.as_deref().unwrap_or("gpudeploy"));
    let tag = args.tag.unwrap_or_else(|| format!("{name}:latest"));
    let max_time = prepared.caps.max_time.unwrap_or(secs(12 * 3600));
    let exported = Exported {
        name: &name,
        job: &job.on_pod,
        secrets: &job.secrets,
        gpu_count: job.wanted.count,
        nodes,
        max_time,
        tag: &tag,
        profile: &job.profile,
        force: job.wanted.force,
    };
    let files = match args.target {
        Format::Docker => docker(context, &exported, &prepared, folder.as_deref()).await?,
        Format::Kubernetes => {
            vec![("job.yaml", kubernetes(context, &exported, &prepared, args.replicas)?)]
        }
        Format::Slurm => vec![("job.sbatch", slurm(context, &exported, &prepared).await?)],
    };
    let text = match (&folder, &files[..]) {
        (None, [(_, only)]) => only.clone(),
        (None, [(_, first), (_, commands)]) => format!(
            "{first}\n{}",
            text::join(commands.lines().skip(1).map(|line| format!("# {line}")), "\n")
        ),
        _ => write_files(folder.as_deref(), &files)?,
    };
    Ok(Output::verbatim(
        json!({ "files": files.into_iter().collect::<std::collections::BTreeMap<_, _>>(), "image": tag }),
        text,
    ))
}

/// Points the job's settings at the system that it is exported for. Returns the number of nodes that the user asked for.
fn set_export_target(args: &mut Args) -> Result<u32> {
    let file = find_job_file(args.job.job_file.as_deref())?
        .map(|file| read_job_file(&file))
        .transpose()?
        .unwrap_or_default();
    let settings = &mut args.job.settings;
    let is_slurm = args.target == Format::Slurm;
    let nodes = settings.nodes.as_ref().or(file.nodes.as_ref()).map_or(1, |nodes| nodes.0);
    settings.on = Some(Where(if is_slurm { Site::for_sbatch() } else { Site::default() }.into()));
    settings.spot = false;
    settings.nodes = Some(Count(if is_slurm { nodes } else { 1 }));
    settings.gpu.min_vram =
        settings.gpu.min_vram.take().or(file.gpu.min_vram).or(Some(Gigabytes(0)));
    Ok(nodes)
}

async fn docker(
    context: &Context,
    exported: &Exported<'_>,
    prepared: &Prepared,
    folder: Option<&Path>,
) -> Result<Vec<(&'static str, String)>> {
    let wanted = &prepared.job.wanted;
    let catalog = &context.catalog;
    let has_no_kernels =
        !prepared.binaries.iter().any(|binary| binary.with_kernels().next().is_some());
    let chosen = Needs::of(&prepared.binaries, &wanted.tools, has_no_kernels, catalog)
        .suitable(catalog)
        .first()
        .map(|image| &image.name);
    let base = wanted.image.as_ref().map(|image| &image.name).or(chosen);
    let base = base.ok_or_else(|| {
        Failure::new(
            Exit::NothingToRent,
            Cause::MissingLibrary,
            "no image of the catalog has all that the program needs",
            "name one with --image",
        )
    })?;
    match folder {
        Some(folder) => write_build_context(context, prepared, folder).await?,
        None => context.terminal.line("note: --into DIR writes the folder to build it from, with the job's files and gpudeploy"),
    }
    Ok(vec![
        ("Dockerfile", export::docker::dockerfile(exported, base)),
        ("run.sh", export::docker::commands(exported)),
    ])
}

/// Fills the Docker build context with the job's files and gpudeploy itself.
async fn write_build_context(context: &Context, prepared: &Prepared, folder: &Path) -> Result<()> {
    let uploads = programs::reader(&prepared.job.uploads);
    let tools = folder.join(TOOL_FOLDER);
    let what = format!("could not fill {}", folder.display());
    let mut entries =
        uploads.list_now(&prepared.job.upload_names()).or_fail(&what, "check the uploads")?.entries;
    // The uploads may contain an earlier export, which must not be copied into this one.
    let own = folder.canonicalize().ok();
    entries.retain(|entry| {
        !own.as_ref()
            .zip(uploads.source_of(&entry.path).ok())
            .is_some_and(|(own, source)| source.starts_with(own))
    });
    for entry in &mut entries {
        if prepared.job.inspect.iter().any(|(path, _)| *path == entry.path) {
            entry.mode |= 0o111;
        }
    }
    let bundle = Bundle::of_whole_client(&context.home)?;
    let apt = install::apt_script(&prepared.job, install::Mode::Image);
    // No GPU is visible while an image is built, so a source package is built for those that the job names.
    let gpus =
        context.catalog.gpus.all().filter(|gpu| prepared.job.wanted.gpus.contains(&gpu.name));
    let variables = build_variables(gpus.filter_map(|gpu| gpu.capability));
    let python =
        install::python_script(&prepared.job, install::Mode::Image, variables, &context.catalog)?;
    let unpack = || {
        [tools.join("bin"), folder.join(JOB_FOLDER)]
            .iter()
            .try_for_each(std::fs::create_dir_all)?;
        for archive in bundle.archives() {
            tar::Archive::new(flate2::read::GzDecoder::new(&archive.data[..])).unpack(&tools)?;
        }
        for (name, script) in [
            ("run", LAUNCHER),
            ("apt.sh", apt.as_deref().unwrap_or_default()),
            ("install.sh", python.as_deref().unwrap_or_default()),
            ("bin/gpudeploy", "#!/bin/sh\nexec sh \"$(dirname \"$0\")/../run\" \"$@\"\n"),
        ] {
            std::fs::write(tools.join(name), script)?;
            os::set_mode(&std::fs::File::open(tools.join(name))?, 0o755)?;
        }
        // The `Dockerfile.` prefix avoids overwriting the user's own .dockerignore.
        std::fs::write(folder.join("Dockerfile.dockerignore"), export::docker::dockerignore())
    };
    unpack().or_fail(&what, "choose another --into")?;
    store::all_or_error(
        copy(&entries, &uploads, &Disk::new(&folder.join(JOB_FOLDER), Durability::None), &|_| {})
            .await,
    )
    .or_fail(&what, "choose another --into")
}

fn kubernetes(
    context: &Context,
    exported: &Exported,
    prepared: &Prepared,
    replicas: Option<Count>,
) -> Result<String> {
    let job = &prepared.job;
    let terms = export::kubernetes::affinity(&prepared.binaries, &job.wanted, &context.catalog);
    if terms.is_empty() {
        return Err(Failure::new(
            Exit::NothingToRent,
            Cause::NoKernelImage,
            "the program runs on none of those GPUs",
            "`gpudeploy check` says why, and what it does run on",
        ));
    }
    context.terminal.line(&format!(
        "note: it runs the image {}, which `gpudeploy export docker` builds; --tag names it",
        exported.tag
    ));
    if !job.secrets.is_empty() {
        context.terminal.line(&format!(
            "note: it reads {} from a Secret called {}",
            job.secrets.join(", "),
            exported.name
        ));
    }
    if job
        .on_pod
        .outputs
        .iter()
        .any(|output| job.mount.as_ref().is_none_or(|mount| !output.starts_with(&mount.path)))
    {
        context.terminal.warn(
            "outputs are not downloaded from Kubernetes: write them under a --volume CLAIM:PATH",
        );
    }
    let manifests = export::kubernetes::manifests(
        exported,
        &terms,
        job.mount.as_ref(),
        replicas.map(|replicas| replicas.0),
    );
    let written = manifests
        .iter()
        .map(serde_saphyr::to_string)
        .collect::<Result<Vec<_>, _>>()
        .or_fail("the manifest cannot be written", "use --json")?;
    Ok(written.join("---\n"))
}

async fn slurm(context: &Context, exported: &Exported<'_>, prepared: &Prepared) -> Result<String> {
    let job = &prepared.job;
    let scheduler = job
        .target
        .site
        .backend
        .cluster()
        .ok_or_else(|| Failure::input("the job is not for Slurm", "add --on slurm"))?;
    let warn = &|warning: &str| context.warn(warning);
    let options = scheduler
        .batch_options(
            &job.target,
            &job.wanted,
            &prepared.binaries,
            exported.max_time,
            &context.catalog,
            warn,
        )
        .await?;
    let install = &job.on_pod.install;
    if job.on_pod.requirements.is_some()
        || !install.packages.is_empty()
        || !install.apt.is_empty()
        || install.setup.is_some()
    {
        context.terminal.warn(
            "the script installs no packages and runs no `setup`: prepare the environment before sbatch",
        );
    }
    Ok(export::slurm::script(exported, &options))
}
