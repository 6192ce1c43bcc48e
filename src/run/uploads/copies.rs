//! The folder in which this machine keeps its copies of uploads, within a size limit.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::SystemTime;

use crate::job::Job;
use crate::transfer::packed::UploadManifest;
use crate::transfer::{Digest, Entry};
use crate::util::home::write_private;
use crate::util::os::create_private_dir;
use crate::util::{Cause, Exit, Failure, Home, OrFail, Result, env_var, lock, text};

const LIMIT_VARIABLE: &str = "GPUDEPLOY_UPLOAD_COPIES_GB";
const DEFAULT_LIMIT_GB: f64 = 5.0;

/// The manifest that was last read or written. A run needs it at several stages, and a long one is slow to decode.
static LAST_MANIFEST: Mutex<Option<(Digest, UploadManifest)>> = Mutex::new(None);

/// `uploads/` in gpudeploy's own folder. Blobs are cleared from it, and manifests never are.
pub struct Copies {
    pub blobs: PathBuf,
    manifests: PathBuf,
}

/// The most bytes that the copies may take.
pub fn size_limit() -> Result<u64> {
    let Some(typed) = env_var(LIMIT_VARIABLE) else { return Ok((DEFAULT_LIMIT_GB * 1e9) as u64) };
    let gigabytes = typed.trim().parse::<f64>().ok().filter(|size| *size >= 0.0);
    let not_a_size = || {
        Failure::input(
            format!("{LIMIT_VARIABLE} is `{}`", text::excerpt(&typed)),
            "set it to a number of gigabytes, such as 5",
        )
    };
    gigabytes.map(|size| (size * 1e9) as u64).ok_or_else(not_a_size)
}

/// The blobs to remove, given each one's last use, name and size. The oldest go first.
fn to_clear(
    mut blobs: Vec<(SystemTime, String, u64)>,
    in_use: &HashSet<String>,
    limit: u64,
) -> Vec<String> {
    let mut total: u64 = blobs.iter().map(|(.., size)| size).sum();
    blobs.sort();
    let mut cleared = Vec::new();
    for (_, name, size) in blobs {
        if total > limit && !in_use.contains(&name) {
            total -= size;
            cleared.push(name);
        }
    }
    cleared
}

impl Copies {
    pub fn new(home: &Home) -> Self {
        let folder = home.data.join("uploads");
        Self { blobs: folder.join("blobs"), manifests: folder.join("manifests") }
    }

    pub fn has(&self, blob: &Entry) -> bool {
        self.blobs.join(&blob.path).metadata().is_ok_and(|file| file.len() == blob.size)
    }

    /// Keeps a blob, or marks it as just used. `write` is called only for a new one.
    pub fn put(
        &self,
        blob: &Entry,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        let path = self.blobs.join(&blob.path);
        if self.has(blob) {
            return File::options().write(true).open(path)?.set_modified(SystemTime::now());
        }
        create_private_dir(&self.blobs)?;
        let mut new = tempfile::NamedTempFile::new_in(&self.blobs)?;
        write(new.as_file_mut())?;
        Ok(new.persist(path).map(drop)?)
    }

    pub fn put_manifest(&self, manifest: UploadManifest) -> Result<Digest> {
        let data = manifest.encode();
        let digest = Digest::of(&data);
        write_private(&self.manifests.join(digest.to_string()), &data).or_fail(
            format_args!("could not write in {}", self.manifests.display()),
            "free some disk space, or set GPUDEPLOY_HOME",
        )?;
        *lock(&LAST_MANIFEST) = Some((digest, manifest));
        Ok(digest)
    }

    pub fn manifest(&self, digest: Digest) -> Result<UploadManifest> {
        let data = fs::read(self.manifests.join(digest.to_string())).unwrap_or_default();
        let mut last = lock(&LAST_MANIFEST);
        if let Some((known, manifest)) = &*last
            && *known == digest
            && Digest::of(&data) == digest
        {
            return Ok(manifest.clone());
        }
        let manifest = UploadManifest::decode(&data, digest).map_err(|_| {
            let message = format!(
                "the list of the run's uploads is missing from {}, or damaged",
                self.manifests.display()
            );
            Failure::new(Exit::BadInput, Cause::UploadsChanged, message, "start a new run")
        })?;
        *last = Some((digest, manifest.clone()));
        Ok(manifest)
    }

    /// The job's uploads after its last `sync`.
    pub fn latest(&self, job: &Job) -> Result<UploadManifest> {
        let at_launch = job
            .upload_manifest
            .map(|digest| self.manifest(digest))
            .transpose()?
            .unwrap_or_default();
        Ok(at_launch
            .with(job.syncs.iter().map(|digest| self.manifest(*digest)).collect::<Result<_>>()?))
    }

    /// Removes the oldest blobs until the rest fit the limit. Those of the manifests that `in_use` returns stay.
    pub fn clear(&self, limit: u64, in_use: impl FnOnce() -> Vec<Digest>) {
        let describe = |file: fs::DirEntry| {
            let metadata = file.metadata().ok()?;
            Some((metadata.modified().ok()?, file.file_name().into_string().ok()?, metadata.len()))
        };
        let blobs: Vec<_> = fs::read_dir(&self.blobs)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(describe)
            .collect();
        if blobs.iter().map(|(.., size)| size).sum::<u64>() <= limit {
            return;
        }
        let manifests = in_use().into_iter().filter_map(|digest| self.manifest(digest).ok());
        let in_use =
            manifests.flat_map(|manifest| manifest.blobs()).map(|blob| blob.path).collect();
        for name in to_clear(blobs, &in_use, limit) {
            let _ = fs::remove_file(self.blobs.join(name));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::time::secs;

    #[test]
    fn the_oldest_copies_that_no_run_needs_are_cleared_until_the_rest_fit() {
        let blob =
            |age: u64, name: &str| (SystemTime::UNIX_EPOCH + secs(100 - age), name.to_owned(), 10);
        let blobs = vec![blob(1, "new"), blob(4, "needed"), blob(2, "old"), blob(3, "older")];
        let in_use = HashSet::from(["needed".to_owned()]);
        assert_eq!(to_clear(blobs.clone(), &in_use, 40), [""; 0]);
        assert_eq!(to_clear(blobs.clone(), &in_use, 25), ["older", "old"]);
        assert_eq!(to_clear(blobs, &in_use, 0), ["older", "old", "new"]);
    }
}
