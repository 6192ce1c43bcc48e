//! The few calls that differ between Unix and Windows.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;

/// Whether this build is also the agent, so that a pod can be played on this machine.
pub const IS_LIKE_A_POD: bool = cfg!(all(target_os = "linux", target_arch = "x86_64"));

/// With `/` between its parts, as a pod would write it.
pub fn slashed(path: &std::path::Path) -> String {
    path.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/")
}
