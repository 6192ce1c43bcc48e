//! Lets a pod end as soon as the store has its results, so that no GPU bills during the download home.

use std::future::pending;
use std::time::Duration;

use tokio::time::timeout;

use super::Supervisor;
use super::tail::Tail;
use crate::protocol::{End, Ending, Link, LinkError, Saving};
use crate::run::collector::Collected;
use crate::util::time::secs;

/// If the store takes longer than this, the download from the pod starts too, and the first to finish counts.
const HEAD_START: Duration = secs(20);

impl Supervisor<'_> {
    /// False if the pod is needed after its job anyway.
    fn may_end_early(self, end: End) -> bool {
        let run = self.handle.run();
        let job = &run.job.on_pod;
        let is_kept = end.why == Ending::Exited && job.kept_after(end.has_succeeded()).is_some();
        let has_next_run = run.series.as_ref().is_some_and(|series| series.hands_over);
        run.job.goes_through_store() && end.why != Ending::Restarted && !is_kept && !has_next_run
    }

    /// Shows the rest of the log meanwhile. Returns early if the store has failed.
    pub(super) async fn give_store_a_head_start(
        self,
        number: u32,
        link: &Link,
        end: End,
        tail: &mut Tail<'_>,
        show_end: &(impl Fn() + Sync),
    ) {
        if !self.may_end_early(end) {
            return;
        }
        let left = self.handle.attempt(number).limits.deadline.since(self.handle.now());
        let store_fails = async {
            if tail.drain().await.is_ok() {
                show_end();
            }
            until_saving(link, |saving| matches!(saving, Saving::Failed(_))).await
        };
        let _ = timeout(HEAD_START.min(left / 10), store_fails).await;
    }

    /// Returns once this machine has itself seen all the results in the store. Otherwise it never returns.
    pub(super) async fn until_store_has_results(self, number: u32, link: &Link, end: End) {
        let collector = self.handle.collector();
        if self.may_end_early(end)
            && until_saving(link, |saving| *saving == Saving::Done).await.is_ok()
            && let Ok(Some((_, saved))) = collector.find_saved().await
            && saved.attempt == number
            && saved.failed.is_empty()
            && !self.handle.attempt(number).collected
        {
            let stored = Collected { arrived: saved.outputs.entries, ..Collected::default() };
            return collector.warn_of_unnamed_files(link, &stored).await;
        }
        pending().await
    }
}

async fn until_saving(link: &Link, test: impl Fn(&Saving) -> bool) -> Result<(), LinkError> {
    let mut seen = None;
    loop {
        let status = link.status(seen, None).await?.0;
        if test(&status.saving) {
            return Ok(());
        }
        seen = Some(status.revision);
    }
}
