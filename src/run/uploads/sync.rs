//! Sends the uploads that have changed to a live pod, and adds them to the run's record.

use std::collections::{HashMap, HashSet};

use serde::Serialize;

use super::copies::Copies;
use super::{freeze, unpack};
use crate::job::{Job, programs};
use crate::protocol::Link;
use crate::run::{Client, RunHandle};
use crate::transfer::packed::{Stored, UploadManifest};
use crate::transfer::store::all_or_error;
use crate::transfer::{
    Entry, Folder, Prefixed, Replaced, Replacement, TransferResult, Unsaved, copy, files,
    retry_transfer,
};
use crate::util::{Cause, Exit, Failure, Result, random_hex};

/// What one sync did. Each list holds paths.
#[derive(Default, Serialize)]
pub struct Synced {
    pub sent: Vec<String>,
    pub deleted: Vec<String>,
    /// They were edited on the pod, and are left as they are.
    pub conflicts: Vec<String>,
    /// The new names of edited files that `--force` has replaced.
    pub set_aside: Vec<String>,
    /// They are gone from this machine, and stay on the pod.
    pub only_on_pod: Vec<String>,
    pub failed: Vec<Unsaved>,
}

impl Synced {
    /// Puts each file in its list. Returns the paths that the pod has left as they were.
    fn count(
        &mut self,
        files: Vec<Replacement>,
        results: Vec<Replaced>,
        ending: Option<&str>,
    ) -> HashSet<String> {
        let mut refused = HashSet::new();
        for (file, result) in files.into_iter().zip(results) {
            if let (Replaced::SetAside, Some(ending)) = (&result, ending) {
                self.set_aside.push(format!("{}{ending}", file.path));
            }
            if matches!(result, Replaced::Edited | Replaced::Failed(_)) {
                refused.insert(file.path.clone());
            }
            match result {
                Replaced::Edited => self.conflicts.push(file.path),
                Replaced::Failed(why) => self.failed.push(Unsaved::new(file.path, why)),
                _ if file.new.is_none() => self.deleted.push(file.path),
                _ => self.sent.push(file.path),
            }
        }
        refused
    }
}

/// Keeps one pod's uploads up to date.
pub struct Syncer<'a> {
    client: &'a Client,
    handle: &'a RunHandle,
    pub force: bool,
    pub deletes: bool,
    /// Uploads that the job did not have, each with its place and source.
    pub added: Vec<(String, std::path::PathBuf)>,
    /// The files as the pod last got them, and after how many syncs that was.
    known: Option<(usize, HashMap<String, Entry>)>,
    /// Files that need no second look while they stay as they are: each was refused, or was only touched.
    settled: HashSet<Entry>,
}

fn is_same_version(old: &Entry, new: &Entry) -> bool {
    old.version() == new.version() && old.mode == new.mode
}

impl<'a> Syncer<'a> {
    pub fn new(client: &'a Client, handle: &'a RunHandle) -> Self {
        Self {
            client,
            handle,
            force: false,
            deletes: false,
            added: Vec::new(),
            known: None,
            settled: HashSet::new(),
        }
    }

    fn job(&self) -> Result<Job> {
        let mut job = self.handle.refresh().job.clone();
        if job.settings.is_null() {
            return Err(Failure::input(
                "the run is from a release that cannot sync",
                "start a new run",
            ));
        }
        let added: Vec<_> =
            self.added.iter().filter(|upload| !job.uploads.contains(upload)).cloned().collect();
        job.uploads.extend(added);
        if job.uploads.is_empty() {
            return Err(Failure::input(
                "the run has no uploads",
                "name the files or folders to send, as in `gpudeploy sync last .`",
            ));
        }
        Ok(job)
    }

    /// The files that differ from those that the pod last got, and the paths of those that are gone.
    /// If `on_pod` has the pod's paths, a file that was deleted there counts as changed.
    fn changes(
        &mut self,
        job: &Job,
        on_pod: Option<HashSet<String>>,
    ) -> Result<(Vec<Stored>, Vec<String>)> {
        if self.known.as_ref().is_none_or(|(syncs, _)| *syncs != job.syncs.len()) {
            let latest = Copies::new(&self.client.home)
                .latest(job)?
                .files
                .into_iter()
                .filter(|file| !file.entry.is_dir);
            self.known = Some((
                job.syncs.len(),
                latest.map(|file| (file.entry.path.clone(), file.entry)).collect(),
            ));
        }
        let known = &mut self.known.get_or_insert_default().1;
        if let Some(on_pod) = on_pod {
            known.retain(|path, _| on_pod.contains(path));
        }
        let sources = programs::reader(&job.uploads);
        let listed = freeze::list_for_pod(&sources, job)?;
        let here: HashSet<&str> = files(&listed).map(|entry| &*entry.path).collect();
        let mut gone: Vec<String> =
            known.keys().filter(|path| !here.contains(path.as_str())).cloned().collect();
        gone.sort();
        let is_news = |entry: &&Entry| {
            known.get(&entry.path).is_none_or(|old| !is_same_version(old, entry))
                && !self.settled.contains(entry)
        };
        let candidates: Vec<Entry> = files(&listed).filter(is_news).cloned().collect();
        if candidates.is_empty() {
            return Ok((Vec::new(), gone));
        }
        let keys = job.target.guarded_keys();
        let mut changed = freeze::read(self.client, &sources, candidates, &keys)?;
        let is_only_touched = |file: &mut Stored| {
            known
                .get(&file.entry.path)
                .is_some_and(|old| (old.digest, old.mode) == (file.entry.digest, file.entry.mode))
        };
        self.settled.extend(
            changed
                .extract_if(.., is_only_touched)
                .map(|file| Entry { digest: None, ..file.entry }),
        );
        Ok((changed, gone))
    }

    pub async fn once(&mut self, link: &Link) -> Result<Synced> {
        let job = self.job()?;
        let names = job.upload_names();
        let on_pod = match self.force {
            true => retry_transfer(|| link.list(&names))
                .await
                .ok()
                .map(|listing| listing.entries.into_iter().map(|entry| entry.path).collect()),
            false => None,
        };
        let (changed, mut gone) = self.changes(&job, on_pod)?;
        let mut synced = Synced {
            only_on_pod: if self.deletes { Vec::new() } else { std::mem::take(&mut gone) },
            ..Synced::default()
        };
        gone.retain(|path| {
            !self.settled.contains(&Entry { path: path.clone(), ..Entry::default() })
        });
        if changed.is_empty() && gone.is_empty() {
            return Ok(synced);
        }
        let ending = self.force.then(|| format!(".pod-{}", random_hex(3)));
        let known = &self.known.get_or_insert_default().1;
        let replacement = |path: &String, new| Replacement {
            path: path.clone(),
            old: known.get(path).and_then(|old| old.digest),
            new,
            set_aside_as: ending.clone(),
        };
        let wanted: Vec<Replacement> = gone
            .iter()
            .map(|path| replacement(path, None))
            .chain(changed.iter().map(|file| replacement(&file.entry.path, file.entry.digest)))
            .collect();
        let mut change = UploadManifest { files: changed, removed: gone };
        let source = unpack(&Copies::new(&self.client.home), change.clone(), &job)?;
        let results = send(&source, &source.manifest.listing().entries, &wanted, link)
            .await
            .map_err(|error| {
                Failure::new(
                    Exit::Provider,
                    Cause::UploadFailed,
                    format!("could not send {error}"),
                    "sync again",
                )
            })?;
        let refused = synced.count(wanted, results, ending.as_deref());
        let kept_files = change
            .files
            .extract_if(.., |file| refused.contains(&file.entry.path))
            .map(|file| Entry { digest: None, ..file.entry });
        let kept_paths = change
            .removed
            .extract_if(.., |path| refused.contains(path))
            .map(|path| Entry { path, ..Entry::default() });
        self.settled.extend(kept_files.chain(kept_paths));
        self.record(change, &job)?;
        Ok(synced)
    }

    fn record(&self, change: UploadManifest, job: &Job) -> Result<()> {
        if change == UploadManifest::default() {
            return Ok(());
        }
        let digest = freeze::keep(self.client, change)?;
        self.handle.commit(|run| {
            run.job.syncs.push(digest);
            run.job.uploads.clone_from(&job.uploads);
            run.staged_uploads = None;
        })
    }
}

/// The files arrive in a hidden folder. The agent then checks each one's place and fills it in one step.
async fn send(
    source: &dyn Folder,
    entries: &[Entry],
    wanted: &[Replacement],
    link: &Link,
) -> TransferResult<Vec<Replaced>> {
    let folder = format!(".gpudeploy-sync-{}", random_hex(4));
    let prefix = format!("{folder}/");
    let hidden: Vec<Entry> = entries
        .iter()
        .map(|entry| Entry { path: format!("{prefix}{}", entry.path), ..*entry })
        .collect();
    let copied =
        all_or_error(copy(&hidden, &Prefixed { source, prefix: &prefix }, link, &|_| {}).await);
    // With no files, this only removes the folder.
    let replaced =
        retry_transfer(|| link.replace(&folder, if copied.is_ok() { wanted } else { &[] })).await;
    copied.and(replaced)
}
