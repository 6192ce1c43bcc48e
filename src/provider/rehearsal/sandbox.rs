//! Keeps a simulated pod from writing outside its own folder, with bubblewrap.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::HostPlan;

/// The top-level folders of which the sandbox has its own.
const REPLACED_FOLDERS: [&str; 3] = ["dev", "proc", "tmp"];
/// The most symbolic links to follow, in case they form a loop.
const MAX_LINKS: usize = 16;

pub fn works() -> bool {
    let mut command = Command::new("bwrap");
    command.args([
        "--ro-bind",
        "/",
        "/",
        "--dev",
        "/dev",
        "--proc",
        "/proc",
        "--unshare-pid",
        "true",
    ]);
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .is_ok_and(|status| status.success())
}

/// A command that takes the program to run as its next arguments. The network is shared.
pub fn command(host: &HostPlan, disk: &Path, volume: Option<(&Path, &str)>) -> Command {
    let mut command = Command::new("bwrap");
    command.args(["--unshare-pid", "--die-with-parent"]);
    // Each entry is mounted separately onto an empty root, so that the volume's mount point can be added.
    let entries = |folder: &Path| std::fs::read_dir(folder).into_iter().flatten().flatten();
    for entry in entries(host.root.as_deref().unwrap_or(Path::new("/"))) {
        let inside = Path::new("/").join(entry.file_name());
        if REPLACED_FOLDERS.iter().any(|name| entry.file_name() == *name)
            || host.mounts.keys().any(|mount| inside == Path::new(mount))
        {
            continue;
        }
        match std::fs::read_link(entry.path()) {
            Ok(target) => command.arg("--symlink").args([target, inside]),
            Err(_) => command.arg("--ro-bind-try").args([entry.path(), inside]),
        };
    }
    command.args(["--dev", "/dev", "--proc", "/proc", "--bind"]).arg(disk.join("tmp")).arg("/tmp");
    // The job is real, so it may use a GPU that this machine has.
    for device in entries(Path::new("/dev"))
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("nvidia"))
    {
        command.arg("--dev-bind-try").args([device.path(), device.path()]);
    }
    for (inside, source) in &host.mounts {
        command.arg("--ro-bind").arg(source).arg(inside);
    }
    // After the mounts, since one of them may hold the disk.
    command.arg("--bind").args([disk, disk]);
    if let Some((folder, inside)) = volume {
        command.arg("--bind").arg(folder).arg(inside);
    }
    command.arg("--chdir").arg(disk).arg("--");
    command
}

/// The programs on this machine's `PATH` that a sandboxed pod cannot see, since it has its own /tmp and working folder.
#[derive(Debug, Default, PartialEq)]
pub struct Hidden {
    /// Folders and files to mount read-only, each at its own path.
    pub mounts: BTreeMap<String, PathBuf>,
    /// Programs that cannot be mounted. The pod may run another program of the same name instead.
    pub lost: Vec<PathBuf>,
}

impl Hidden {
    pub fn on_path(path: &std::ffi::OsStr) -> Self {
        let mut hidden = Self::default();
        for folder in std::env::split_paths(path) {
            let python = folder.join("python3");
            if folder.is_relative() || folder == Path::new("/tmp") {
                hidden.lost.extend(python.exists().then_some(python));
                continue;
            }
            // A virtual environment's python3 is a chain of links into another installation.
            let links = std::iter::successors(Some(python), |link| {
                Some(link.parent()?.join(std::fs::read_link(link).ok()?))
            });
            for program in links.take(MAX_LINKS) {
                let Some(folder) = program.parent() else { continue };
                hidden.show(installation_of(folder));
                if let Ok(real) = folder.canonicalize() {
                    hidden.show(installation_of(&real));
                }
            }
        }
        hidden
    }

    /// Mounts this path, unless the sandbox already sees it or it does not exist.
    pub fn show(&mut self, path: &Path) {
        let is_below = |folder: &str| path.starts_with(folder) && path != Path::new(folder);
        let is_plain = !path.components().any(|part| part == std::path::Component::ParentDir);
        let is_shown = self.mounts.values().any(|shown| path.starts_with(shown));
        if (is_below("/tmp") || is_below("/dev/shm")) && is_plain && !is_shown && path.exists() {
            self.mounts.retain(|_, shown| !shown.starts_with(path));
            self.mounts.insert(path.to_string_lossy().into_owned(), path.into());
        }
    }
}

/// A `bin` or `shims` folder is of no use without the libraries beside it.
fn installation_of(folder: &Path) -> &Path {
    let is_installation = |parent: &&Path| {
        ["lib", "pyvenv.cfg", "versions"].iter().any(|mark| parent.join(mark).exists())
            && *parent != Path::new("/tmp")
    };
    folder.parent().filter(is_installation).unwrap_or(folder)
}
