//! An SFTP server on the standard streams, for `scp` and `sftp` on an image that has no OpenSSH.

use std::collections::HashMap;
use std::fs::{self, File, FileTimes, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use russh_sftp::protocol::{
    self, Attrs, Data, FileAttributes, Handle, Name, OpenFlags, Status, StatusCode,
};
use russh_sftp::server::{Handler, StatusReply};
use tokio::sync::oneshot;

use crate::util::time::secs;

const LARGEST_READ: u32 = 255 << 10;
const NAMES_IN_REPLY: usize = 100;

/// A failed request.
struct Refusal(StatusReply);

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        let code = match error.kind() {
            io::ErrorKind::NotFound => StatusCode::NoSuchFile,
            io::ErrorKind::PermissionDenied => StatusCode::PermissionDenied,
            _ => StatusCode::Failure,
        };
        Self(code.with_message(error.to_string()))
    }
}

impl From<Refusal> for StatusReply {
    fn from(refusal: Refusal) -> Self {
        refusal.0
    }
}

type Reply<T> = Result<T, Refusal>;

/// One client's open files and folders, by their handles.
struct Server {
    files: HashMap<String, File>,
    folders: HashMap<String, fs::ReadDir>,
    /// It is dropped with the server, at the end of the input.
    _alive: oneshot::Sender<()>,
}

pub async fn serve() {
    let (alive, ended) = oneshot::channel();
    let server = Server { files: HashMap::new(), folders: HashMap::new(), _alive: alive };
    russh_sftp::server::run(tokio::io::join(tokio::io::stdin(), tokio::io::stdout()), server).await;
    let _ = ended.await;
}

fn ok(id: u32) -> Reply<Status> {
    Ok(Status {
        id,
        status_code: StatusCode::Ok,
        error_message: String::new(),
        language_tag: "en".into(),
    })
}

/// The library's own conversion calls a link a regular file.
fn attributes(metadata: &Metadata) -> FileAttributes {
    FileAttributes { permissions: Some(metadata.mode()), ..metadata.into() }
}

fn one_name(id: u32, path: &Path) -> Reply<Name> {
    Ok(Name { id, files: vec![protocol::File::dummy(path.to_string_lossy())] })
}

fn apply(file: &File, wanted: &FileAttributes) -> io::Result<()> {
    wanted.size.map_or(Ok(()), |size| file.set_len(size))?;
    wanted
        .permissions
        .map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode & 0o7777)))?;
    let time = |seconds: u32| UNIX_EPOCH + secs(seconds.into());
    let times = wanted.atime.zip(wanted.mtime).map(|(read, written)| {
        FileTimes::new().set_accessed(time(read)).set_modified(time(written))
    });
    times.map_or(Ok(()), |times| file.set_times(times))
}

impl Server {
    fn file(&self, handle: &str) -> io::Result<&File> {
        self.files.get(handle).ok_or_else(|| io::Error::other("the file is not open"))
    }
}

impl Handler for Server {
    type Error = Refusal;

    fn unimplemented(&self) -> Refusal {
        Refusal(StatusCode::OpUnsupported.into())
    }

    async fn open(
        &mut self,
        id: u32,
        path: String,
        flags: OpenFlags,
        wanted: FileAttributes,
    ) -> Reply<Handle> {
        let file = OpenOptions::from(flags).mode(wanted.permissions.unwrap_or(0o666)).open(path)?;
        let handle = crate::util::random_hex(8);
        self.files.insert(handle.clone(), file);
        Ok(Handle { id, handle })
    }

    async fn close(&mut self, id: u32, handle: String) -> Reply<Status> {
        self.files.remove(&handle);
        self.folders.remove(&handle);
        ok(id)
    }

    async fn read(&mut self, id: u32, handle: String, offset: u64, len: u32) -> Reply<Data> {
        let mut data = vec![0; len.min(LARGEST_READ) as usize];
        let read = self.file(&handle)?.read_at(&mut data, offset)?;
        data.truncate(read);
        if read == 0 { Err(Refusal(StatusCode::Eof.into())) } else { Ok(Data { id, data }) }
    }

    async fn write(
        &mut self,
        id: u32,
        handle: String,
        offset: u64,
        data: Vec<u8>,
    ) -> Reply<Status> {
        self.file(&handle)?.write_all_at(&data, offset)?;
        ok(id)
    }

    async fn lstat(&mut self, id: u32, path: String) -> Reply<Attrs> {
        Ok(Attrs { id, attrs: attributes(&fs::symlink_metadata(path)?) })
    }

    async fn stat(&mut self, id: u32, path: String) -> Reply<Attrs> {
        Ok(Attrs { id, attrs: attributes(&fs::metadata(path)?) })
    }

    async fn fstat(&mut self, id: u32, handle: String) -> Reply<Attrs> {
        Ok(Attrs { id, attrs: attributes(&self.file(&handle)?.metadata()?) })
    }

    async fn setstat(&mut self, id: u32, path: String, wanted: FileAttributes) -> Reply<Status> {
        apply(&File::options().read(true).write(wanted.size.is_some()).open(path)?, &wanted)?;
        ok(id)
    }

    async fn fsetstat(&mut self, id: u32, handle: String, wanted: FileAttributes) -> Reply<Status> {
        apply(self.file(&handle)?, &wanted)?;
        ok(id)
    }

    async fn opendir(&mut self, id: u32, path: String) -> Reply<Handle> {
        let handle = crate::util::random_hex(8);
        self.folders.insert(handle.clone(), fs::read_dir(path)?);
        Ok(Handle { id, handle })
    }

    async fn readdir(&mut self, id: u32, handle: String) -> Reply<Name> {
        let describe = |entry: fs::DirEntry| {
            Some(protocol::File::new(
                entry.file_name().to_string_lossy(),
                attributes(&entry.metadata().ok()?),
            ))
        };
        let entries = self.folders.get_mut(&handle).into_iter().flatten().flatten();
        let files: Vec<_> = entries.filter_map(describe).take(NAMES_IN_REPLY).collect();
        if files.is_empty() { Err(Refusal(StatusCode::Eof.into())) } else { Ok(Name { id, files }) }
    }

    async fn remove(&mut self, id: u32, path: String) -> Reply<Status> {
        fs::remove_file(path)?;
        ok(id)
    }

    async fn mkdir(&mut self, id: u32, path: String, wanted: FileAttributes) -> Reply<Status> {
        fs::DirBuilder::new().mode(wanted.permissions.unwrap_or(0o777)).create(path)?;
        ok(id)
    }

    async fn rmdir(&mut self, id: u32, path: String) -> Reply<Status> {
        fs::remove_dir(path)?;
        ok(id)
    }

    /// `scp -r` asks for the path of a folder that it has yet to make.
    async fn realpath(&mut self, id: u32, path: String) -> Reply<Name> {
        let path = std::env::current_dir()?.join(path);
        let not_yet = |error| {
            path.parent()
                .zip(path.file_name())
                .ok_or(error)
                .and_then(|(folder, name)| Ok(folder.canonicalize()?.join(name)))
        };
        one_name(id, &path.canonicalize().or_else(not_yet)?)
    }

    async fn rename(&mut self, id: u32, from: String, to: String) -> Reply<Status> {
        fs::rename(from, to)?;
        ok(id)
    }

    async fn readlink(&mut self, id: u32, path: String) -> Reply<Name> {
        one_name(id, &fs::read_link(path)?)
    }

    /// OpenSSH sends the two paths in the opposite order to the standard's, and other clients follow it.
    async fn symlink(&mut self, id: u32, target: String, link: String) -> Reply<Status> {
        std::os::unix::fs::symlink(target, link)?;
        ok(id)
    }
}
