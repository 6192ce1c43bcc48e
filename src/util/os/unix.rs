//! The Unix versions of the calls that differ between systems.

use std::ffi::OsString;
use std::fs::{DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
pub use std::os::unix::fs::{FileExt, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Options for a file that only its owner can read, and that is never opened through a symbolic link.
pub fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.mode(0o600).custom_flags(rustix::fs::OFlags::NOFOLLOW.bits() as i32);
    options
}

pub fn mode(file: &Metadata) -> Option<u32> {
    Some(file.mode() & 0o777)
}

pub fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode))
}

/// An id that is the same for every hard link to one file.
pub fn file_id(file: &Metadata) -> Option<(u64, u64)> {
    Some((file.dev(), file.ino()))
}

/// When the file's content, name or times last changed.
pub fn changed_at(file: &Metadata) -> Option<SystemTime> {
    Some(
        UNIX_EPOCH
            + Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?),
    )
}

pub fn free_bytes(path: &Path) -> Option<u64> {
    rustix::fs::statvfs(path).ok().map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// The ids of the files that any process can write to through an open descriptor. Empty without `/proc`.
pub fn files_open_for_writing() -> impl Iterator<Item = (u64, u64)> {
    let descriptors = living().flat_map(|process| {
        std::fs::read_dir(format!("/proc/{}/fd", process.pid.as_raw_pid()))
            .into_iter()
            .flatten()
            .flatten()
    });
    // The mode of a descriptor's link shows how the file was opened.
    descriptors
        .filter(|link| link.metadata().is_ok_and(|link| link.mode() & 0o200 != 0))
        .filter_map(|link| file_id(&link.path().metadata().ok()?))
}

pub fn os_string(bytes: Vec<u8>) -> OsString {
    std::os::unix::ffi::OsStringExt::from_vec(bytes)
}

/// Puts the child in a session of its own, out of reach of the terminal's signals.
pub fn in_new_session(command: &mut Command) -> &mut Command {
    // SAFETY: setsid is a single system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| rustix::process::setsid().map(drop).map_err(Into::into)) }
}

/// Starts a child that must outlive this process.
pub fn spawn_detached(command: &mut Command) -> io::Result<Child> {
    in_new_session(command).spawn()
}

/// As a shell reports it: 128 and up for a signal.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

/// A running process, with the ids of its parent, its process group and its session.
pub struct Living {
    pub pid: rustix::process::Pid,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    pub name: String,
    pub catches_sigterm: bool,
    /// With that of its children that have exited.
    pub cpu_time: std::time::Duration,
}

impl Living {
    /// Whether its `cmdline` or `environ` has this entry.
    pub fn has_in(&self, file: &str, wanted: &str) -> bool {
        let content =
            std::fs::read(format!("/proc/{}/{file}", self.pid.as_raw_pid())).unwrap_or_default();
        content.split(|&byte| byte == 0).any(|entry| entry == wanted.as_bytes())
    }
}

/// Every process except zombies, which in a container may never be reaped. Empty without `/proc`.
pub fn living() -> impl Iterator<Item = Living> {
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let pid = rustix::process::Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        let (name, after_name) = stat.split_at(memchr::memrchr(b')', &stat)?);
        let fields: Vec<&str> = str::from_utf8(&after_name[1..]).ok()?.split_whitespace().collect();
        let [state, parent, group, session, ..] = fields[..] else { return None };
        let caught_signals: u64 = fields.get(31).and_then(|mask| mask.parse().ok()).unwrap_or(0);
        let ticks: u64 =
            fields.iter().skip(11).take(4).filter_map(|field| field.parse::<u64>().ok()).sum();
        (state != "Z").then_some(Living {
            pid,
            cpu_time: std::time::Duration::from_millis(
                ticks * 1000 / rustix::param::clock_ticks_per_second(),
            ),
            parent: parent.parse().ok()?,
            group: group.parse().ok()?,
            session: session.parse().ok()?,
            name: String::from_utf8_lossy(&name[memchr::memchr(b'(', name)? + 1..]).into(),
            catches_sigterm: caught_signals >> (rustix::process::Signal::TERM.as_raw() - 1) & 1
                == 1,
        })
    })
}
