//! Saves a running job's checkpoint at each interval, and says so when it cannot keep up.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use indicatif::HumanBytes;
use tokio::time::{Instant, sleep};

use super::index::{self, SLOTS, SavedCheckpoint, State};
use super::wholeness::shrunken;
use super::{LONGEST_WRITE, UNCHANGED_FOR};
use crate::transfer::store::{Store, all_or_error};
use crate::transfer::{Entry, Folder, Step, TransferResult, copy, files, retry_transfer, versions};
use crate::util::lock;
use crate::util::time::{secs, show_duration};

const ADVICE: &str = "write checkpoints less often, or use a faster --store or a --volume";

/// Saves the checkpoints of one job.
pub struct Saver<'a> {
    pub from: &'a dyn Folder,
    pub patterns: &'a [String],
    pub store: &'a dyn Store,
    pub every: Duration,
    pub warn: &'a (dyn Fn(String) + Sync),
}

/// What the earlier tries have shown.
#[derive(Default)]
struct History {
    /// The job has changed a file before it was saved, so each later try reads from a snapshot.
    needs_snapshot: bool,
    has_warned_of_lag: bool,
    has_warned_of_loss: bool,
    /// The job changed a file during the last try.
    was_too_slow: bool,
}

impl Saver<'_> {
    pub async fn keep_saving(&self) -> Infallible {
        let mut history = History::default();
        loop {
            // A try that the job outran is repeated at once.
            if !history.was_too_slow {
                sleep(self.every).await;
            }
            if let Err(error) = self.try_once(&mut history).await {
                (self.warn)(format!("the checkpoint was not saved: {error}"));
            }
        }
    }

    /// For a job that has ended with its checkpoint whole.
    pub async fn save_final(&self) -> TransferResult<()> {
        let set = self.list().await?;
        if files(&set).next().is_none() {
            return Ok(());
        }
        self.save(&set, false, &AtomicU64::default()).await
    }

    async fn list(&self) -> TransferResult<Vec<Entry>> {
        Ok(retry_transfer(|| self.from.list(self.patterns)).await?.entries)
    }

    async fn try_once(&self, history: &mut History) -> TransferResult<()> {
        history.was_too_slow = false;
        let Some(set) = self.wait_for_stable_set().await? else { return Ok(()) };
        let started = Instant::now();
        let sent = AtomicU64::default();
        let describe = || {
            let rate =
                sent.load(Ordering::Relaxed) as f64 / started.elapsed().as_secs_f64().max(0.001);
            let size = HumanBytes(set.iter().map(|entry| entry.size).sum());
            format!(
                "the link cannot keep up with the job: its checkpoint is {size}, and is saved at {}/s",
                HumanBytes(rate as u64)
            )
        };
        let needs_snapshot = history.needs_snapshot;
        let warn_of_lag = async {
            if !history.has_warned_of_lag {
                self.wait_for_newer_set(&set).await;
                history.has_warned_of_lag = true;
                (self.warn)(format!(
                    "{}, so the saved one is older than --checkpoint-every asks; {ADVICE}",
                    describe()
                ));
            }
            std::future::pending::<Infallible>().await
        };
        let saved = tokio::select! {
            biased;
            saved = self.save(&set, needs_snapshot, &sent) => saved,
            never = warn_of_lag => match never {},
        };
        if needs_snapshot {
            self.from.snapshot(&[]).await;
        }
        if saved.is_ok() || versions(&set).is_subset(&versions(&self.list().await?)) {
            return saved;
        }
        history.needs_snapshot = true;
        history.was_too_slow = true;
        if !needs_snapshot {
            // A write that happens to meet a short save says nothing about the link.
            let was_slow = started.elapsed() >= UNCHANGED_FOR;
            if was_slow && !std::mem::replace(&mut history.has_warned_of_lag, true) {
                (self.warn)(format!(
                    "{}, and changed before it was saved; it is now copied on the pod first",
                    describe()
                ));
            }
        } else if !std::mem::replace(&mut history.has_warned_of_loss, true) {
            (self.warn)(format!(
                "no new checkpoint is being saved, since {}, and it could not be copied on the pod first; raise --disk, or {ADVICE}",
                describe()
            ));
        }
        Ok(())
    }

    /// Returns once the job has changed its checkpoint, but no sooner than one interval from now.
    async fn wait_for_newer_set(&self, set: &[Entry]) {
        loop {
            sleep(self.every.max(UNCHANGED_FOR)).await;
            if self.list().await.is_ok_and(|now| first_change(set, &now).is_some()) {
                return;
            }
        }
    }

    /// Waits until the job is not writing its checkpoint. `None` if there is nothing new to save.
    async fn wait_for_stable_set(&self) -> TransferResult<Option<Vec<Entry>>> {
        let saved = SavedCheckpoint::read(self.store).await?.entries();
        let started = Instant::now();
        let mut changed_at = started;
        let mut warn_at = Some(started + (self.every * 3).clamp(secs(10), secs(120)));
        let mut set = self.list().await?;
        while files(&set).next().is_some() && first_change(&saved, &set).is_some() {
            sleep(UNCHANGED_FOR).await;
            let open = self.from.being_written(self.patterns).await.into_iter().min();
            let now = self.list().await?;
            let Some(busy) = first_change(&set, &now).or(open) else {
                if shrunken(&saved, &now).is_none() || changed_at.elapsed() >= LONGEST_WRITE {
                    return Ok(Some(now));
                }
                continue;
            };
            changed_at = Instant::now();
            if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
                (self.warn)(format!(
                    "the checkpoint has not been saved for {}, since {busy} never stops changing; keep such files out of --checkpoint",
                    show_duration(started.elapsed())
                ));
            }
            set = now;
        }
        Ok(None)
    }

    /// Saves the files of `set` that the store lacks. If some fail, the others are kept for the next try.
    async fn save(
        &self,
        set: &[Entry],
        takes_snapshot: bool,
        sent: &AtomicU64,
    ) -> TransferResult<()> {
        let mut index = SavedCheckpoint::read(self.store).await?;
        let obsolete = index.begin(set);
        let pending = [0, 1].map(|slot| {
            let in_slot =
                index.files.iter().filter(|file| file.slot == slot && file.state == State::Pending);
            in_slot.map(|file| file.entry.clone()).filter(|entry| !entry.is_dir).collect::<Vec<_>>()
        });
        if takes_snapshot {
            self.from.snapshot(&pending.concat()).await;
        }
        index.write(self.store).await?;
        index::remove(self.store, &obsolete).await?;

        let arrived = Mutex::new(HashMap::new());
        let on_step = |step: Step| match step {
            Step::Bytes(bytes) => _ = sent.fetch_add(bytes, Ordering::Relaxed),
            Step::Saved(entry) | Step::Held(entry) => {
                lock(&arrived).insert(entry.path.clone(), entry.digest);
            }
            Step::Retrying(_) => {}
        };
        let mut unsaved = Vec::new();
        for (entries, slot) in pending.iter().zip(SLOTS) {
            unsaved.extend(copy(entries, self.from, &*self.store.folder(slot), &on_step).await);
        }
        for file in &unsaved {
            lock(&arrived).remove(&file.path);
        }
        for file in index.files.iter_mut().filter(|file| file.state == State::Pending) {
            if let Some(digest) = lock(&arrived).remove(&file.entry.path) {
                file.entry.digest = digest;
                file.state = State::Saved;
            }
        }
        let obsolete = if unsaved.is_empty() { index.complete(set) } else { Vec::new() };
        index.write(self.store).await?;
        index::remove(self.store, &obsolete).await?;
        all_or_error(unsaved)
    }
}

/// A file that is in only one of two listings, or differs between them.
pub fn first_change(before: &[Entry], now: &[Entry]) -> Option<String> {
    versions(before).symmetric_difference(&versions(now)).map(|(path, ..)| path.to_string()).min()
}
