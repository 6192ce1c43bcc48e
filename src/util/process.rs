//! Starting this binary again.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;
use std::process::Command;

/// Set by the bootstrap, to the bundle's folder, when this binary runs through the loader that came with it.
const BUNDLE_DIR: &str = "GPUDEPLOY_OWN_LIBC";

/// Runs one of our hidden commands. `library_path` is the child's `LD_LIBRARY_PATH`, which a loader's own option would hide.
pub fn internal(name: &str, library_path: Option<&OsStr>) -> io::Result<Command> {
    let mut command = match std::env::var_os(BUNDLE_DIR) {
        Some(bundle) => {
            let bundle = Path::new(&bundle);
            let mut search = OsString::from(bundle.join("lib"));
            search.extend(library_path.into_iter().flat_map(|path| [OsStr::new(":"), path]));
            let mut command = Command::new(bundle.join("lib/ld-linux-x86-64.so.2"));
            command.arg("--library-path").arg(search).arg(bundle.join("gpudeploy"));
            command
        }
        None => Command::new(std::env::current_exe()?),
    };
    command.args(["internal", name]);
    Ok(command)
}

/// A random name for this process. Unlike a process id, it is never used again.
pub fn unique_id() -> &'static str {
    static ID: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| super::random_hex(4));
    &ID
}
