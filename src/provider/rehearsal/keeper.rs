//! A simulated pod in a real container. A small shell script keeps it running, and removes it at the end.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use super::{ContainerPlan, SimPod, full_name};
use crate::util::os;

const SCRIPT: &str = include_str!("keeper.sh");
/// Set in a rehearsal's container, where the image is real and only the cloud and the GPU are simulated.
const SIMULATED_IMAGE: &str = "GPUDEPLOY_SIMULATED_IMAGE";
/// An image may have the real runpodctl, which a rehearsal must never run.
const RUNPODCTL_PATHS: [&str; 2] = ["/usr/bin/runpodctl", "/usr/local/bin/runpodctl"];

/// A running `keeper.sh` with its container. Dropping it removes the container, and waits until that is done.
pub struct Keeper {
    engine: String,
    name: String,
    script: Child,
}

impl Keeper {
    /// `folder` is the pod's folder on this machine. The pod's disk is the container's own, as on a cloud.
    pub fn start(
        plan: &ContainerPlan,
        pod: &SimPod,
        mut variables: BTreeMap<String, String>,
        folder: &Path,
        volume: Option<(&Path, &str)>,
        log: &Path,
    ) -> io::Result<Self> {
        let name = format!("gpudeploy-{}", pod.id);
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "gpudeploy-keeper", &plan.engine, &name]).arg(log);
        // The simulator, the agent and a store on loopback all find each other on this machine's network.
        command.args(["--pull=never", "--network=host", "--stop-timeout=0", "--stop-signal=KILL"]);
        // PyTorch's data loaders need more than the default 64 MB. SELinux would refuse the mounts.
        command.args(["--shm-size=8g", "--security-opt=label=disable"]);
        command.arg("--label=gpudeploy.rehearsal=1");
        for (source, inside) in read_only_mounts(plan, pod, folder)? {
            command.arg(mount_option(&source, &inside, false));
        }
        command.args(volume.map(|(source, inside)| mount_option(source, inside, true)));
        variables.insert(SIMULATED_IMAGE.into(), "1".into());
        pass_variables(&mut command, &variables);

        let mut words = pod.launch.argv.iter().map(String::as_str);
        let ordered = || full_name(&pod.launch.image);
        // Docker takes a single word as the entrypoint, so the rest of it goes before the command.
        command.args(&plan.options).args(["--entrypoint", words.next().unwrap_or_default()]);
        command.arg(plan.image.clone().unwrap_or_else(ordered)).args(words);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // podman leaves a file called `oom` in its working folder when a job runs out of memory.
        command.current_dir(folder);
        let script = os::in_new_session(&mut command).spawn()?;
        Ok(Self { engine: plan.engine.clone(), name, script })
    }

    /// A command that takes the program to run in the container as its next arguments.
    pub fn exec(&self, variables: &BTreeMap<String, String>) -> Command {
        let mut command = Command::new(&self.engine);
        pass_variables(command.arg("exec"), variables);
        command.arg(&self.name).stdin(Stdio::null());
        command
    }

    /// Kills the container's processes. The script then starts it again, on the same disk.
    pub fn restart(&self) {
        let mut command = Command::new(&self.engine);
        let _ = command.args(["kill", &self.name]).stdin(Stdio::null()).output();
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // This closes the script's stdin first.
        let _ = self.script.wait();
    }
}

/// Each source on this machine, with its path in the container.
fn read_only_mounts(
    plan: &ContainerPlan,
    pod: &SimPod,
    folder: &Path,
) -> io::Result<Vec<(PathBuf, String)>> {
    let mut mounts: Vec<_> =
        RUNPODCTL_PATHS.map(|inside| (folder.join("bin/runpodctl"), inside.into())).into();
    mounts.extend(pod.host.mounts.iter().map(|(inside, source)| (source.clone(), inside.clone())));
    for (index, (inside, source)) in plan.copies.iter().enumerate() {
        let copy = folder.join(format!("copy-{index}"));
        fs::create_dir_all(&copy)?;
        for entry in fs::read_dir(source).into_iter().flatten().flatten() {
            // What cannot be read here, such as a broken link, is of no use in the container either.
            let _ = fs::copy(entry.path(), copy.join(entry.file_name()));
        }
        mounts.push((copy, inside.clone()));
    }
    for (index, (inside, content)) in plan.files.iter().enumerate() {
        let file = folder.join(format!("file-{index}"));
        fs::write(&file, content)?;
        mounts.push((file, inside.clone()));
    }
    Ok(mounts)
}

/// `--volume` cannot take a path with a colon, and `--mount` cannot take one with a comma.
fn mount_option(source: &Path, inside: &str, is_writable: bool) -> String {
    let source = source.display().to_string();
    if source.contains(':') || inside.contains(':') {
        let mode = if is_writable { "" } else { ",readonly" };
        format!("--mount=type=bind,source={source},target={inside}{mode}")
    } else {
        format!("--volume={source}:{inside}:{}", if is_writable { "rw" } else { "ro" })
    }
}

/// Values go through the engine's own environment, since anyone can read a command line.
fn pass_variables(command: &mut Command, variables: &BTreeMap<String, String>) {
    for (name, value) in variables {
        // These would change how the engine itself runs, and they hold no secret.
        if ["PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH"].contains(&name.as_str()) {
            command.arg(format!("--env={name}={value}"));
        } else {
            command.arg(format!("--env={name}")).env(name, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_written_in_the_form_that_can_hold_its_path() {
        for (source, is_writable, expected) in [
            ("/data", true, "--volume=/data:/in:rw"),
            ("/a,b c", false, "--volume=/a,b c:/in:ro"),
            ("/12:30", true, "--mount=type=bind,source=/12:30,target=/in"),
            ("/12:30", false, "--mount=type=bind,source=/12:30,target=/in,readonly"),
        ] {
            assert_eq!(mount_option(Path::new(source), "/in", is_writable), expected);
        }
    }
}
