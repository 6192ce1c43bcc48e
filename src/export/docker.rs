//! A Dockerfile, and the lines that build and run it.

use serde_json::json;

use super::Exported;
use crate::basics::text::{join, quote};
use crate::transfer::{is_glob, place_of};

/// In the build's context: the job's files, and gpudeploy with its launcher and installer.
pub const JOB_FOLDER: &str = "job";
pub const TOOL_FOLDER: &str = "gpudeploy";

/// `base` has been checked to be an image's name.
pub fn dockerfile(exported: &Exported, base: &str) -> String {
    // In this form a line is not read by any shell, and Docker expands nothing in it.
    let install = exported.job.requirements.as_ref().map(|list| {
        let steps = json!(["sh", "/opt/gpudeploy/install.sh", list, "image"]);
        format!("ENV GPUDEPLOY_VENV=/opt/python UV_PROJECT_ENVIRONMENT=/opt/python PATH=/opt/python/bin:$PATH\nRUN {steps}\n")
    });
    let port = exported.job.port.map(|port| format!("EXPOSE {port}\n"));
    format!(
        "FROM {base}\nCOPY {TOOL_FOLDER} /opt/gpudeploy\nENV PATH=/opt/gpudeploy/bin:$PATH PYTHONUNBUFFERED=1\nWORKDIR /job\nCOPY {JOB_FOLDER} /job\n{}{}ENTRYPOINT []\nCMD {}\n",
        install.unwrap_or_default(),
        port.unwrap_or_default(),
        json!(["sh", "-c", exported.gated_command()]),
    )
}

/// A script to run from the build's context.
pub fn commands(exported: &Exported) -> String {
    let (job, name, tag) = (exported.job, exported.name, quote(exported.tag));
    let mut options = vec![
        format!("--name {name}"),
        "--init".into(),
        format!("--shm-size {}g", exported.shared_memory_gb()),
    ];
    options.extend((!job.force_cpu).then(|| format!("--gpus {}", exported.gpu_count)));
    options.extend(job.port.map(|port| format!("-p 127.0.0.1:{port}:{port}")));
    options.extend(
        job.env.iter().map(|(name, value)| format!("-e {}", quote(&format!("{name}={value}")))),
    );
    options.extend(exported.secrets.iter().map(|name| format!("-e {name}")));
    let copy = |output: &String| {
        // Docker expands no glob, so the folder that holds its matches is copied.
        let plain = |path: &str| join(path.split('/').take_while(|part| !is_glob(part)), "/");
        let (source, place) = (plain(output), plain(&place_of(output)));
        let source = if output.starts_with('/') { source } else { format!("/job/{source}") };
        let (source, folder) = match place.as_str() {
            "" => (format!("{}/.", source.trim_end_matches('/')), ""),
            place => (source, place.rsplit_once('/').map_or("", |(folder, _)| folder)),
        };
        let folder = quote(&format!("outputs/{folder}"));
        format!("mkdir -p {folder} && docker cp {} {folder}\n", quote(&format!("{name}:{source}")))
    };
    let copies: String = job.outputs.iter().chain(&job.checkpoints).map(copy).collect();
    format!(
        "#!/bin/sh\ncd \"$(dirname \"$0\")\" && docker build -t {tag} . || exit\ntimeout {} docker run {} {tag}\ncode=$?\n{copies}echo 'once the outputs are safe: docker rm -f {name}'\nexit $code\n",
        exported.max_time.as_secs(),
        join(options, " "),
    )
}
