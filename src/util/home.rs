//! Where the ledger, cache and catalog overrides live.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::os::create_private_dir;
use super::{Failure, Result};

/// The folders where gpudeploy keeps its own files on this machine.
#[derive(Clone, Debug)]
pub struct Home {
    pub data: PathBuf,
    pub cache: PathBuf,
    pub catalog: PathBuf,
}

impl Home {
    pub fn find() -> Result<Self> {
        if let Some(root) = std::env::var_os("GPUDEPLOY_HOME").filter(|root| !root.is_empty()) {
            let root = std::path::absolute(&root).unwrap_or_else(|_| root.into());
            return Ok(Self {
                cache: root.join("cache"),
                catalog: root.join("catalog"),
                data: root,
            });
        }
        match (dirs::data_local_dir(), dirs::cache_dir(), dirs::config_dir()) {
            (Some(data), Some(cache), Some(config)) => Ok(Self {
                data: data.join("gpudeploy"),
                cache: cache.join("gpudeploy"),
                catalog: config.join("gpudeploy/catalog"),
            }),
            _ => Err(Failure::input(
                "this user has no home folder",
                "set GPUDEPLOY_HOME to a folder that you can write",
            )),
        }
    }

    pub fn sweep_dir(&self, sweep: &str) -> PathBuf {
        self.data.join("sweeps").join(sweep)
    }

    pub fn run_dir(&self, run: &str) -> PathBuf {
        self.data.join("runs").join(run)
    }
}

/// Replaces a file in one step, readable by its owner alone, and returns once it is on disk.
pub fn write_private(path: &Path, content: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    create_private_dir(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    // Some file systems cannot sync a folder.
    let _ = fs::File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}
