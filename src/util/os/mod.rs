//! The few calls that differ between Unix and Windows.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;

/// Whether this build can also run as the agent, so that this machine can act as a pod.
pub const IS_LIKE_A_POD: bool = cfg!(all(target_os = "linux", target_arch = "x86_64"));

/// The path with `/` between its parts, as a pod would write it.
pub fn slashed(path: &std::path::Path) -> String {
    path.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/")
}

/// Call before any thread starts. glibc otherwise gives each thread a heap, and each heap keeps the transfer buffers
/// that it once held, so that memory grows with the length of a transfer.
pub fn share_one_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: mallopt only sets a limit of the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
