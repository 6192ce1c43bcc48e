//! The job's folder on a pod, as a [`Tree`] and a [`Folder`].

use async_trait::async_trait;
use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::{Link, LinkError};
use crate::protocol::{DecodeError, Request};
use crate::transfer::{
    Digest, Entry, Folder, Listing, Piece, Replaced, Replacement, TransferError, TransferResult,
    Tree, Twin, retry_transfer,
};

impl Link {
    async fn transfer<T: DeserializeOwned>(
        &self,
        request: Request,
        payload: &[u8],
    ) -> TransferResult<(T, Bytes)> {
        match self.call::<TransferResult<T>>(&request, payload).await {
            Ok((outcome, data)) => Ok((outcome?, data)),
            Err(LinkError::TooLarge) => Err(TransferError::TooLarge),
            Err(LinkError::Refused(why)) => Err(TransferError::Failed(why)),
            Err(other) => Err(TransferError::Unreachable(other.to_string())),
        }
    }
}

/// Whether the agent is from a release that did not have the request.
fn is_unknown(error: &TransferError) -> bool {
    *error == TransferError::Failed(DecodeError::Unknown.to_string())
}

#[async_trait]
impl Tree for Link {
    async fn read(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        self.transfer::<()>(Request::Read(pieces.to_vec()), &[]).await.map(|((), data)| data)
    }

    async fn write(&self, pieces: &[Piece], data: Bytes) -> TransferResult<()> {
        self.transfer::<()>(Request::Write(pieces.to_vec()), &data).await.map(drop)
    }

    async fn commit(&self, entries: &[Entry]) -> TransferResult<()> {
        self.transfer::<()>(Request::Commit(entries.to_vec()), &[]).await.map(drop)
    }

    async fn digests(&self, entries: &[Entry]) -> TransferResult<Vec<Option<Digest>>> {
        match self.transfer(Request::Digests(entries.to_vec()), &[]).await {
            // An agent from before protocol 1.3.
            Err(error) if is_unknown(&error) => Ok(Vec::new()),
            other => other.map(|(digests, _)| digests),
        }
    }
}

/// A [`Tree`] that writes to the paths on the pod where the job keeps its checkpoint.
pub struct CheckpointPlaces<'a>(pub &'a Link);

#[async_trait]
impl Tree for CheckpointPlaces<'_> {
    async fn read(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        self.0.read(pieces).await
    }

    async fn write(&self, pieces: &[Piece], data: Bytes) -> TransferResult<()> {
        self.0.transfer::<()>(Request::WriteBack(pieces.to_vec()), &data).await.map(drop)
    }

    async fn commit(&self, entries: &[Entry]) -> TransferResult<()> {
        self.0.transfer::<()>(Request::CommitBack(entries.to_vec()), &[]).await.map(drop)
    }
}

#[async_trait]
impl Folder for Link {
    async fn list(&self, patterns: &[String]) -> TransferResult<Listing> {
        self.transfer(Request::List(patterns.to_vec()), &[]).await.map(|(listing, _)| listing)
    }

    async fn list_except(&self, patterns: &[String]) -> TransferResult<Listing> {
        match self.transfer(Request::ListExcept(patterns.to_vec()), &[]).await {
            // An agent from before protocol 1.8.
            Err(error) if is_unknown(&error) => {
                Ok(self.list(&[String::new()]).await?.without(patterns))
            }
            other => other.map(|(listing, _)| listing),
        }
    }

    async fn holds(&self, entries: &[Entry]) -> TransferResult<Vec<bool>> {
        self.transfer(Request::Holds(entries.to_vec()), &[]).await.map(|(held, _)| held)
    }

    async fn duplicate(&self, twins: &[Twin]) -> TransferResult<Vec<bool>> {
        self.transfer(Request::Duplicate(twins.to_vec()), &[]).await.map(|(made, _)| made)
    }

    async fn replace(&self, from: &str, files: &[Replacement]) -> TransferResult<Vec<Replaced>> {
        self.transfer(Request::Replace { from: from.into(), files: files.to_vec() }, &[])
            .await
            .map(|(replaced, _)| replaced)
    }

    async fn being_written(&self, patterns: &[String]) -> Vec<String> {
        self.ask(Request::BeingWritten(patterns.to_vec())).await.unwrap_or_default()
    }

    async fn snapshot(&self, entries: &[Entry]) {
        let _ =
            retry_transfer(|| self.transfer::<()>(Request::Snapshot(entries.to_vec()), &[])).await;
    }
}
