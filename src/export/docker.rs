//! Exports a job as a Dockerfile, with a script that builds and runs it.

use serde_json::json;

use super::Exported;
use crate::transfer::{is_glob, place_of};
use crate::util::text::{join, quote};

/// The folder of the build context that holds the job's files.
pub const JOB_FOLDER: &str = "job";
/// The folder of the build context that holds gpudeploy, with its launcher and installer.
pub const TOOL_FOLDER: &str = "gpudeploy";

/// Keeps the outputs of earlier runs, which are in the same folder, out of each build's context.
pub fn dockerignore() -> String {
    format!("*\n!{JOB_FOLDER}\n!{TOOL_FOLDER}\n")
}

/// A build step that has the job's variables, as installs on a pod do.
fn run_step(exported: &Exported, words: &[&str]) -> String {
    let mut all = vec!["env".to_owned()];
    all.extend(exported.job.env.iter().map(|(name, value)| format!("{name}={value}")));
    all.extend(words.iter().map(|word| (*word).to_owned()));
    // In this form a line is not read by any shell, and Docker expands nothing in it.
    format!("RUN {}\n", json!(all))
}

/// The lines that install what the job needs. They run in /job, after its files are copied.
fn install_steps(exported: &Exported) -> String {
    let mut lines = String::new();
    if !exported.job.install.apt.is_empty() {
        lines += &run_step(exported, &["sh", "/opt/gpudeploy/apt.sh"]);
    }
    if exported.job.installs_python() {
        lines += "ENV GPUDEPLOY_VENV=/opt/python UV_PROJECT_ENVIRONMENT=/opt/python PATH=/opt/python/bin:$PATH\n";
        lines += &run_step(exported, &["sh", "/opt/gpudeploy/install.sh"]);
    }
    if exported.job.uses_python {
        // Runpod's images turn this on, and Hugging Face downloads then fail wherever hf_transfer is not installed.
        lines += "ENV HF_HUB_ENABLE_HF_TRANSFER=0\n";
    }
    lines
}

/// The caller must have checked that `base` is a valid image name.
pub fn dockerfile(exported: &Exported, base: &str) -> String {
    let port = exported.job.port.map(|port| format!("EXPOSE {port}\n"));
    format!(
        "FROM {base}\nCOPY {TOOL_FOLDER} /opt/gpudeploy\nENV PATH=/opt/gpudeploy/bin:$PATH PYTHONUNBUFFERED=1\nWORKDIR /job\nCOPY {JOB_FOLDER} /job\n{}{}ENTRYPOINT []\nCMD {}\n",
        install_steps(exported),
        port.unwrap_or_default(),
        json!(["sh", "-c", exported.command_with_checks()]),
    )
}

/// The script that builds the image, runs the job and copies its outputs. It is saved in the build context.
pub fn commands(exported: &Exported) -> String {
    let job = exported.job;
    let name = exported.name;
    let tag = quote(exported.tag);
    let copies: String =
        job.outputs.iter().chain(&job.checkpoints).map(|output| copy_command(output)).collect();
    let secret_checks: String = exported
        .secrets
        .iter()
        .map(|name| format!(": \"${{{name}:?is a secret of the job; export it first}}\"\n"))
        .collect();
    let seconds = exported.max_time.as_secs().max(1);
    let options = join(run_options(exported), " ");
    format!(
        r#"#!/bin/sh
{secret_checks}cd "$(dirname "$0")" && docker build -t {tag} . || exit
run=$(date +%Y%m%d-%H%M%S)-$$
container={name}-$run
# At the time limit or on Ctrl-C, the job is stopped and its outputs are still copied.
trap : HUP INT TERM
timeout -k 30 {seconds} docker run {options} {tag} &
wait $!
code=$?
docker container inspect "$container" >/dev/null || exit $code
docker stop "$container" >/dev/null
# An earlier run's outputs must not be mistaken for this run's.
if [ -e outputs ]; then mv outputs "outputs-before-$run" || exit; fi
keep=
{copies}if [ -n "$keep" ]; then
  echo "Some outputs were not copied, so the container is kept. Remove it with: docker rm $container" >&2
else
  docker rm "$container" >/dev/null
fi
exit $code
"#
    )
}

/// The options of `docker run`.
fn run_options(exported: &Exported) -> Vec<String> {
    let job = exported.job;
    let mut options = vec![
        r#"--name "$container""#.to_owned(),
        "--init".into(),
        format!("--shm-size {}g", exported.shared_memory_gb()),
    ];
    options.extend((!job.force_cpu).then(|| format!("--gpus {}", exported.gpu_count)));
    options.extend(job.port.map(|port| format!("-p 127.0.0.1:{port}:{port}")));
    options.extend(
        job.env.iter().map(|(name, value)| format!("-e {}", quote(&format!("{name}={value}")))),
    );
    options.extend(exported.secrets.iter().map(|name| format!("-e {name}")));
    options
}

/// The line that copies one output from the container.
fn copy_command(output: &str) -> String {
    // Docker expands no glob, so the folder that holds its matches is copied.
    let before_glob = |path: &str| join(path.split('/').take_while(|part| !is_glob(part)), "/");
    let source = before_glob(output);
    let place = before_glob(&place_of(output));
    let source = if output.starts_with('/') { source } else { format!("/job/{source}") };
    let (source, folder) = match place.as_str() {
        "" => (format!("{}/.", source.trim_end_matches('/')), ""),
        place => (source, place.rsplit_once('/').map_or("", |(folder, _)| folder)),
    };
    let folder = quote(&format!("outputs/{folder}"));
    let source = quote(&source);
    format!("mkdir -p {folder} && docker cp \"$container\":{source} {folder} || keep=yes\n")
}
