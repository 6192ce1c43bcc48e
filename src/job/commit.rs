//! The git commit that a job is launched from.

use std::path::Path;
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

/// The state of a git checkout.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Commit {
    pub id: String,
    /// A tracked file had changes that were not committed.
    pub is_dirty: bool,
}

impl Commit {
    /// `None` without git, or for a folder that is no part of a repository.
    pub fn of(folder: &Path) -> Option<Self> {
        let git = |args: &[&str]| {
            let mut command = Command::new("git");
            command
                .args(["--no-optional-locks", "-c", "core.fsmonitor=false"])
                .args(args)
                .current_dir(folder);
            let output = command
                .stdin(Stdio::null())
                .output()
                .ok()
                .filter(|output| output.status.success())?;
            Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
        };
        let id =
            git(&["rev-parse", "HEAD"]).filter(|_| git(&["check-ignore", "-q", "."]).is_none())?;
        Some(Self {
            id,
            is_dirty: !git(&["status", "--porcelain", "--untracked-files=no"])?.is_empty(),
        })
    }
}
