//! An input in an S3 bucket: one object, or all that are under a prefix.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use object_store::ObjectMeta;

use super::{Access, InputError, MOST_FILES, Remote, Source, entry};
use crate::transfer::{Bucket, Entry, RequestError, S3};

impl From<RequestError> for InputError {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::Missing(why) => Self::Missing(why),
            RequestError::Refused(why) if why.contains(" answered 4") => Self::Forbidden(why),
            RequestError::Refused(why) => Self::Unusable(why),
            other => Self::Unreachable(other.to_string()),
        }
    }
}

fn entry_of((name, object): (String, ObjectMeta)) -> Entry {
    let version = object
        .e_tag
        .map_or_else(|| object.last_modified.timestamp().to_string(), |tag| tag.replace('"', ""));
    entry(name, object.size, &version)
}

/// `access.bucket` has the input's key as its prefix.
pub async fn open(access: &Access, is_prefix: bool) -> Result<Remote, InputError> {
    let bucket = access
        .bucket
        .as_ref()
        .ok_or_else(|| InputError::Forbidden("its key is not on the pod".into()))?;
    let at = |prefix: &str| {
        let opened = S3::open(&Bucket { prefix: prefix.into(), ..bucket.clone() });
        opened.map(S3::in_data_center).map_err(|error| InputError::Unusable(error.to_string()))
    };
    let remote = |entries, folder, tree: S3| Remote {
        entries,
        folder,
        revision: None,
        sha256: HashMap::new(),
        has_versions: true,
        source: Source::Ranges(Arc::new(tree)),
    };
    let (above, name) = bucket.prefix.rsplit_once('/').unwrap_or(("", &bucket.prefix));
    let mut not_a_file = None;
    if !is_prefix && !name.is_empty() {
        let tree = at(above)?;
        match tree.describe(name).await {
            // Some services answer for a folder as for an empty file.
            Ok(object) if object.size == 0 && at(&bucket.prefix)?.objects(0).await.is_err() => {}
            Ok(object) => return Ok(remote(vec![entry_of((name.into(), object))], None, tree)),
            Err(error @ (RequestError::Temporary(_) | RequestError::TimedOut)) => {
                return Err(error.into());
            }
            Err(error) => not_a_file = Some(error),
        }
    }
    let tree = at(&bucket.prefix)?;
    let entries =
        without_folder_marks(tree.objects(MOST_FILES).await?.into_iter().map(entry_of).collect());
    let Some(largest) = entries.iter().max_by_key(|entry| entry.size) else {
        return Err(match not_a_file {
            Some(refused @ RequestError::Refused(_)) => refused.into(),
            _ => InputError::Missing("the bucket has no such key, and nothing under it".into()),
        });
    };
    tree.describe(&largest.path).await?;
    Ok(remote(entries, Some(String::new()), tree))
}

/// Consoles make a folder by storing an empty object of its name.
fn without_folder_marks(mut entries: Vec<Entry>) -> Vec<Entry> {
    let above = |entry: &Entry| {
        entry.path.match_indices('/').map(|(at, _)| entry.path[..at].to_owned()).collect::<Vec<_>>()
    };
    let folders: HashSet<String> = entries.iter().flat_map(above).collect();
    entries.retain(|entry| entry.size > 0 || !folders.contains(&entry.path));
    entries
}
