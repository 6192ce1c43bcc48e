//! The Windows versions of the calls that differ between systems.

use std::ffi::OsString;
use std::fs::{File, Metadata, OpenOptions};
use std::io;
pub use std::os::windows::fs::symlink_file as symlink;
use std::os::windows::fs::{FileExt as _, OpenOptionsExt};
use std::os::windows::io::AsRawHandle;
use std::os::windows::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use windows_sys::Win32::Foundation::{HANDLE_FLAG_INHERIT, SetHandleInformation};
use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_OPEN_REPARSE_POINT;
use windows_sys::Win32::System::Threading::{
    CREATE_BREAKAWAY_FROM_JOB, CREATE_NEW_PROCESS_GROUP, CREATE_NO_WINDOW,
};

/// Gives the child a hidden console of its own, so that the user cannot close it.
const APART: u32 = CREATE_NO_WINDOW | CREATE_NEW_PROCESS_GROUP;

/// Reading and writing at an offset, under the same names as on Unix.
pub trait FileExt {
    fn write_all_at(&self, data: &[u8], offset: u64) -> io::Result<()>;
    fn read_exact_at(&self, data: &mut [u8], offset: u64) -> io::Result<()>;
}

impl FileExt for File {
    fn write_all_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        until_done(data.len(), |done| self.seek_write(&data[done..], offset + done as u64))
    }

    fn read_exact_at(&self, data: &mut [u8], offset: u64) -> io::Result<()> {
        until_done(data.len(), |done| self.seek_read(&mut data[done..], offset + done as u64))
    }
}

fn until_done(total: usize, mut step: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
    let mut done = 0;
    while done < total {
        match step(done)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            more => done += more,
        }
    }
    Ok(())
}

/// The folder inherits the permissions of the user's profile, which is private.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    std::fs::create_dir_all(path)
}

pub fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.custom_flags(FILE_FLAG_OPEN_REPARSE_POINT);
    options
}

pub fn mode(_: &Metadata) -> Option<u32> {
    None
}

pub fn set_mode(_: &File, _: u32) -> io::Result<()> {
    Ok(())
}

pub fn file_id(_: &Metadata) -> Option<(u64, u64)> {
    None
}

/// The nearest that Windows offers. A download makes a new file, so this is when it arrived.
pub fn changed_at(file: &Metadata) -> Option<std::time::SystemTime> {
    file.created().ok()
}

pub fn free_bytes(_: &Path) -> Option<u64> {
    None
}

pub fn files_open_for_writing() -> impl Iterator<Item = (u64, u64)> {
    std::iter::empty()
}

pub fn os_string(bytes: Vec<u8>) -> OsString {
    String::from_utf8_lossy(&bytes).into_owned().into()
}

pub fn in_new_session(command: &mut Command) -> &mut Command {
    command.creation_flags(APART)
}

pub fn spawn_detached(command: &mut Command) -> io::Result<Child> {
    // A child gets every handle that may be inherited, and would keep whoever reads our output waiting.
    for handle in
        [io::stdin().as_raw_handle(), io::stdout().as_raw_handle(), io::stderr().as_raw_handle()]
    {
        // SAFETY: the call only clears a flag, and fails for a handle that is not valid.
        unsafe { SetHandleInformation(handle, HANDLE_FLAG_INHERIT, 0) };
    }
    // A launcher's job object would kill the child when it closes. Some job objects forbid leaving.
    command
        .creation_flags(APART | CREATE_BREAKAWAY_FROM_JOB)
        .spawn()
        .or_else(|_| in_new_session(command).spawn())
}
