//! Starts this binary again as a child process, and names the current process.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;
use std::process::Command;

/// The variable that names the agent bundle's folder. The bootstrap sets it when this binary runs
/// through the bundled dynamic loader.
const BUNDLE_DIR: &str = "GPUDEPLOY_OWN_LIBC";

/// Builds a command that runs `gpudeploy internal NAME`.
///
/// `library_path` is the child's `LD_LIBRARY_PATH`. It is passed again because the loader's
/// `--library-path` option replaces that variable.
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
