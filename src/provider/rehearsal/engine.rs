//! The user's container engine, podman or Docker: finding it, and getting an image ready for a rehearsal.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use oci_client::Reference;
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::time::timeout;

use crate::util::time::{secs, show_duration};
use crate::util::{Cause, Exit, Failure, Result, env_var, text};

/// The variable that names the engine's program. Without it, the first of `ENGINES` that answers is used.
const ENGINE_VARIABLE: &str = "GPUDEPLOY_CONTAINER_ENGINE";
const ENGINES: [&str; 2] = ["podman", "docker"];
const ANSWER_TIMEOUT: Duration = secs(30);
/// Some storage drivers copy the whole image for each container.
const START_TIMEOUT: Duration = secs(600);

/// The settings with which a simulated host starts a real container.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ContainerPlan {
    /// The engine's program.
    pub engine: String,
    /// Replaces the image of the create request. Either one must already be on this machine.
    pub image: Option<String>,
    /// More options for the engine's `create`, such as `--read-only`.
    pub options: Vec<String>,
    /// Folders to copy, by their path in the container. Unlike a mount, a copy follows links.
    pub copies: BTreeMap<String, PathBuf>,
    /// The content of files to add, by their path in the container.
    pub files: BTreeMap<String, String>,
}

/// A container engine that has answered.
pub struct Engine {
    pub program: String,
    /// False for engines whose containers may run in a virtual machine or a network of their own.
    pub shares_network: bool,
}

impl Engine {
    /// The first engine that answers. podman and Docker keep their images apart, so one that has `image` is preferred.
    pub async fn find(image: Option<&str>) -> Result<Self> {
        let programs = env_var(ENGINE_VARIABLE).map_or_else(
            || ENGINES.map(String::from).into(),
            |named| vec![absolute_if_path(named)],
        );
        let mut first = None;
        let mut errors = Vec::new();
        for program in &programs {
            match run_engine(program, &["info"], ANSWER_TIMEOUT).await {
                Ok(info) => {
                    let engine =
                        Self { program: program.clone(), shares_network: shares_network(&info) };
                    match image {
                        Some(image) if !engine.has(image).await => first = first.or(Some(engine)),
                        _ => return Ok(engine),
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => errors.push(format!("`{program} info` failed: {error}")),
            }
        }
        first.ok_or_else(|| no_engine(&programs, &errors))
    }

    pub fn name(&self) -> String {
        Path::new(&self.program).file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub async fn has(&self, image: &str) -> bool {
        let arguments = ["image", "inspect", "--format", "{{.Id}}", image];
        run_engine(&self.program, &arguments, ANSWER_TIMEOUT).await.is_ok()
    }

    /// Pulls with no time limit, and shows the engine's own progress on stderr.
    pub async fn pull(&self, image: &str) -> Result<()> {
        let name = self.name();
        let full_name = full_name(image);
        let mut command = Command::new(&self.program);
        command.args(["pull", &full_name]).stdin(Stdio::null()).stdout(io::stderr());
        let code =
            command.kill_on_drop(true).status().await.map_or(Some(1), |status| status.code());
        let (exit, next) = match code {
            Some(0) => return Ok(()),
            None | Some(130) => (Exit::Interrupted, "run it again to pull the image".into()),
            _ => (
                Exit::BadInput,
                format!(
                    "check the name, the network and the free disk space; a private image needs `{name} login`"
                ),
            ),
        };
        let message = format!("{name} could not pull {full_name}");
        Err(Failure::new(exit, Cause::ImagePullFailed, message, next))
    }

    /// Starts a container that exits at once, so that a broken engine is not taken for a broken pod.
    pub async fn try_image(&self, image: &str) -> Result<()> {
        let run = ["run", "--rm", "--pull=never", "--network=host", "--entrypoint=/bin/sh"];
        let args = [&run[..], &[image, "-c", "exit 0"]].concat();
        run_engine(&self.program, &args, START_TIMEOUT).await.map(drop).map_err(|error| {
            let name = self.name();
            Failure::new(
                Exit::BadInput,
                Cause::ImageUnusable,
                format!("{name} could not start /bin/sh in {image}: {error}"),
                format!(
                    "use an x86-64 image that has /bin/sh; if this is one, fix {name} until `{name} {} {image} -c true` works",
                    run.join(" ")
                ),
            )
        })
    }
}

/// A relative path is made absolute, since the simulator runs the engine from another folder.
fn absolute_if_path(program: String) -> String {
    match std::path::absolute(&program) {
        Ok(path) if program.contains('/') => path.to_string_lossy().into_owned(),
        _ => program,
    }
}

/// The command's stdout, or an error that holds its stderr.
async fn run_engine(program: &str, args: &[&str], limit: Duration) -> io::Result<String> {
    let mut command = Command::new(program);
    command.args(args).stdin(Stdio::null()).kill_on_drop(true);
    let too_slow = |_| io::Error::other(format!("no answer in {}", show_duration(limit)));
    let Output { status, stdout, stderr } =
        timeout(limit, command.output()).await.map_err(too_slow)??;
    let error_output = text::excerpt(&String::from_utf8_lossy(&stderr));
    match status.success() {
        true => Ok(String::from_utf8_lossy(&stdout).into_owned()),
        false if error_output.is_empty() => Err(io::Error::other(status.to_string())),
        false => Err(io::Error::other(error_output)),
    }
}

fn no_engine(tried: &[String], errors: &[String]) -> Failure {
    let (message, next) = if errors.is_empty() {
        (
            format!(
                "--rehearse-image needs a container engine, and {} was not found",
                tried.join(" or ")
            ),
            format!("install podman or Docker, or set {ENGINE_VARIABLE} to its path"),
        )
    } else {
        (
            format!("no container engine answers: {}", errors.join("; ")),
            "start the engine, and check that your user may use it".into(),
        )
    };
    let next = format!("{next}; a plain --rehearse needs none");
    Failure::new(Exit::BadInput, Cause::NoContainerEngine, message, next)
}

/// Reads the output of `info`. Docker lists `rootless` on a line of its own, among its security options.
fn shares_network(info: &str) -> bool {
    !info.lines().map(str::trim).any(|line| {
        ["rootless", "Operating System: Docker Desktop", "serviceIsRemote: true"].contains(&line)
    })
}

/// The name with its registry. Runpod and Docker assume Docker Hub, and podman assumes nothing.
pub fn full_name(image: &str) -> String {
    image.parse::<Reference>().map_or_else(|_| image.into(), |reference| reference.whole())
}

/// Whether this is podman's name for an image that was built on this machine. No registry has such an image.
pub fn is_local_name(image: &str) -> bool {
    image.starts_with("localhost/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_means_docker_hub() {
        for (image, expected) in [
            ("ubuntu:24.04", "docker.io/library/ubuntu:24.04"),
            ("nvidia/cuda:12.9.1-base", "docker.io/nvidia/cuda:12.9.1-base"),
            ("nvcr.io/nvidia/pytorch:25.01-py3", "nvcr.io/nvidia/pytorch:25.01-py3"),
            ("127.0.0.1:5000/trainer", "127.0.0.1:5000/trainer:latest"),
        ] {
            assert_eq!(full_name(image), expected);
        }
    }

    #[test]
    fn only_an_engine_on_this_machines_network_shares_it() {
        for (info, expected) in [
            ("host:\n  security:\n    rootless: true\n  serviceIsRemote: false", true),
            ("host:\n  serviceIsRemote: true", false),
            ("Server:\n Security Options:\n  seccomp\n Operating System: Ubuntu 24.04", true),
            ("Server:\n Security Options:\n  seccomp\n  rootless\n", false),
            ("Server:\n Operating System: Docker Desktop\n", false),
        ] {
            assert_eq!(shares_network(info), expected, "{info}");
        }
    }
}
