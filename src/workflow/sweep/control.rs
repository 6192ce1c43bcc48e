//! A sweep's own folder, through which other processes find it and stop it.

use std::fs::File;

use crate::util::os::create_private_dir;
use crate::util::{Cause, Exit, Failure, Home, OrFail, Result};

const LOCK_FILE: &str = "lock";
/// Its files are fixed, so the user may edit them.
const OPENED_FILE: &str = "opened";
const STOP_FILE: &str = "stop";

/// Keeps other processes out of the sweep for as long as the returned file is open.
pub fn lock(home: &Home, id: &str) -> Result<File> {
    let folder = home.sweep_dir(id);
    let lock = create_private_dir(&folder)
        .and_then(|()| File::create(folder.join(LOCK_FILE)))
        .or_fail(folder.display(), "free some disk space, or set GPUDEPLOY_HOME")?;
    lock.try_lock().map_err(|_| {
        let next = format!("wait for it, or stop it with `gpudeploy down {id}`");
        Failure::new(
            Exit::BadInput,
            Cause::SweepRunning,
            format!("sweep {id} is running in another process"),
            next,
        )
    })?;
    let _ = std::fs::remove_file(folder.join(STOP_FILE));
    Ok(lock)
}

pub fn is_running(home: &Home, id: &str) -> bool {
    File::open(home.sweep_dir(id).join(LOCK_FILE)).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

/// The ids of the sweeps that a process is working on.
pub fn running(home: &Home) -> Vec<String> {
    let folders = std::fs::read_dir(home.sweep_dir("")).into_iter().flatten().flatten();
    folders
        .filter_map(|folder| folder.file_name().into_string().ok())
        .filter(|id| is_running(home, id))
        .collect()
}

/// The sweep then starts no other combination.
pub fn request_stop(home: &Home, id: &str) -> Result<()> {
    File::create(home.sweep_dir(id).join(STOP_FILE))
        .map(drop)
        .or_fail(format_args!("sweep {id} cannot be told to stop"), "free some disk space")
}

pub fn is_stop_requested(home: &Home, id: &str) -> bool {
    home.sweep_dir(id).join(STOP_FILE).exists()
}

pub fn mark_opened(home: &Home, id: &str) {
    let _ = File::create(home.sweep_dir(id).join(OPENED_FILE));
}

pub fn forget_opened(home: &Home, id: &str) {
    let _ = std::fs::remove_file(home.sweep_dir(id).join(OPENED_FILE));
}

pub fn has_opened(home: &Home, id: &str) -> bool {
    home.sweep_dir(id).join(OPENED_FILE).exists()
}
