//! Multipart uploads. The parts of an unfinished one are hidden and billed, so each is completed or aborted.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{Attribute, Attributes, GetOptions, ObjectStore};

use super::client::{Client, RequestError};
use super::{PART_SIZE, REQUEST_LIMIT};
use crate::transfer::{Entry, Piece};
use crate::util::{lock, random_hex};

/// The metadata that tells which upload an object came from.
const MARKER: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("gpudeploy-upload"));
const ABORT_LIMIT: Duration = Duration::from_secs(10);
/// How long a drop waits for its aborts. It is short because it blocks a thread, perhaps close to a deadline.
const DROP_WAIT: Duration = Duration::from_secs(2);

/// An upload that was started and is not known to be completed.
#[derive(Clone)]
struct Upload {
    entry: Entry,
    id: String,
    marker: String,
    /// By their number, from zero.
    parts: BTreeMap<u64, PartId>,
}

#[derive(Default)]
struct State {
    open: HashMap<Path, Upload>,
    /// Kept so that completing a file twice is not an error.
    completed: HashMap<Path, Entry>,
    /// The paths of the uploads that must still be aborted, by id.
    abandoned: HashMap<String, Path>,
}

/// The multipart uploads of one folder. Dropping it aborts the unfinished ones.
pub struct Uploads {
    client: Arc<Client>,
    state: Mutex<State>,
    /// Keeps two pieces of one file from starting two uploads.
    starting: tokio::sync::Mutex<()>,
}

impl Uploads {
    pub fn new(client: Arc<Client>) -> Self {
        Self { client, state: Mutex::default(), starting: tokio::sync::Mutex::default() }
    }

    /// The id of the upload of this version of the file, which is started if there is none.
    pub(super) async fn start(&self, path: &Path, entry: &Entry) -> Result<String, RequestError> {
        let _alone = self.starting.lock().await;
        if let Some(upload) =
            lock(&self.state).open.get(path).filter(|open| open.entry.version() == entry.version())
        {
            return Ok(upload.id.clone());
        }
        // Parts of an earlier version must not end up in this one.
        self.abort(path).await;
        let marker = random_hex(8);
        let attributes = &Attributes::from_iter([(MARKER, marker.clone())]);
        let id = self
            .client
            .call(REQUEST_LIMIT, |api| async move {
                api.create_multipart_opts(path, attributes.clone().into()).await
            })
            .await?;
        let upload =
            Upload { entry: entry.clone(), id: id.clone(), marker, parts: BTreeMap::new() };
        let mut state = lock(&self.state);
        state.completed.remove(path);
        state.open.insert(path.clone(), upload);
        Ok(id)
    }

    pub async fn write(
        &self,
        path: &Path,
        piece: &Piece,
        data: &Bytes,
        limit: Duration,
    ) -> Result<(), RequestError> {
        let id = &self.start(path, &piece.entry).await?;
        let number = piece.offset / PART_SIZE;
        let part = self
            .client
            .call(limit, |api| async move {
                api.put_part(path, id, number as usize, data.clone().into()).await
            })
            .await?;
        if let Some(upload) = lock(&self.state).open.get_mut(path).filter(|open| open.id == *id) {
            upload.parts.insert(number, part);
        }
        Ok(())
    }

    /// Makes the file visible. It is safe to repeat, also after a lost reply.
    pub async fn complete(&self, path: &Path, entry: &Entry) -> Result<(), RequestError> {
        if lock(&self.state).completed.get(path) == Some(entry) {
            return Ok(());
        }
        let is_whole = |upload: &Upload| {
            upload.entry.version() == entry.version()
                && upload.parts.len() as u64 == entry.size.div_ceil(PART_SIZE)
        };
        let upload = lock(&self.state).open.get(path).cloned().filter(is_whole);
        let upload = &upload.ok_or_else(|| {
            RequestError::Refused(format!("pieces of {} are missing", entry.path))
        })?;
        let request = self.client.call(REQUEST_LIMIT, |api| async move {
            api.complete_multipart(path, &upload.id, upload.parts.values().cloned().collect()).await
        });
        match request.await {
            Ok(_) => {}
            // A service forgets an upload that it has completed, even if its reply never arrived.
            Err(RequestError::Missing(_) | RequestError::Refused(_))
                if self.is_in_bucket(path, upload).await? => {}
            Err(error) => return Err(error),
        }
        let mut state = lock(&self.state);
        state.open.remove(path);
        state.completed.insert(path.clone(), entry.clone());
        Ok(())
    }

    /// Whether the object at `path` came from this upload. An older checkpoint often has the same size.
    async fn is_in_bucket(&self, path: &Path, upload: &Upload) -> Result<bool, RequestError> {
        // Runpod refuses some HEAD requests, so this reads one byte.
        let request = self.client.call(REQUEST_LIMIT, |api| async move {
            api.get_opts(path, GetOptions::new().with_range(Some(0..1))).await
        });
        match request.await {
            // Some services keep no metadata.
            Ok(object) => Ok(object.meta.size == upload.entry.size
                && object.attributes.get(&MARKER).is_none_or(|found| **found == *upload.marker)),
            Err(RequestError::Missing(_) | RequestError::Refused(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Aborts the file's upload, if it has one. If that fails, it is tried again at the drop.
    pub async fn abort(&self, path: &Path) {
        let id = {
            let mut state = lock(&self.state);
            let Some(upload) = state.open.remove(path) else { return };
            state.abandoned.insert(upload.id.clone(), path.clone());
            upload.id
        };
        if send_abort(&self.client, path, &id).await {
            lock(&self.state).abandoned.remove(&id);
        }
    }
}

/// Returns whether the upload is gone.
async fn send_abort(client: &Client, path: &Path, id: &String) -> bool {
    match client.call(ABORT_LIMIT, |api| async move { api.abort_multipart(path, id).await }).await {
        Ok(()) | Err(RequestError::Missing(_)) => true,
        Err(error) => {
            tracing::debug!("the upload of {path} was not aborted: {error}");
            false
        }
    }
}

impl Drop for Uploads {
    fn drop(&mut self) {
        let State { open, mut abandoned, .. } = std::mem::take(&mut *lock(&self.state));
        abandoned.extend(open.into_iter().map(|(path, upload)| (upload.id, path)));
        if abandoned.is_empty() {
            return;
        }
        // A task would be lost if the process or its pod ends next. So the aborts get a thread, with its own runtime
        // and connections, and this one waits.
        let bucket = self.client.bucket();
        let (done, wait) = mpsc::channel();
        let _ = std::thread::Builder::new().spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
            let client = Client::open(&bucket, None).ok()?;
            let aborts = abandoned.iter().map(|(id, path)| send_abort(&client, path, id));
            runtime.block_on(join_all(aborts));
            done.send(()).ok()
        });
        let _ = wait.recv_timeout(DROP_WAIT);
    }
}
