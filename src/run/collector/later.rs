//! Downloads from a pod that was kept after all of its job's results had arrived.
//!
//! Which checkpoint is whole was decided then, with a saved one that is gone now. So that decision is never made again.

use std::collections::HashSet;

use super::fetch::{Fetch, Origin};
use super::{Collected, Collector, Download, Manifest, checkpoint};
use crate::protocol::Link;
use crate::protocol::outputs::JobOutputs;
use crate::run::outputs::RUNS_FOLDER;
use crate::transfer::{Entry, Folder, Listing, Tree, Unsaved, is_under, versions};
use crate::util::text;

/// Which of a kept pod's outputs to download.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    All,
    /// Those that are not as the run has recorded them. Times say nothing, since a moved file keeps its time.
    Later,
}

impl Collector<'_> {
    /// Downloads outputs from a kept pod, and never a file that the job left half written.
    pub async fn collect_from_kept_pod(
        self,
        link: &Link,
        wanted: Wanted,
        into: &dyn Folder,
        download: &Download,
    ) -> Collected {
        let run = self.handle.run();
        let mut listing = match JobOutputs::list(link, &run.job.on_pod.output_names()).await {
            Ok(outputs) => outputs.listing,
            Err(error) => {
                let failed = vec![Unsaved::new("all outputs", error)];
                return Collected { failed, ..Collected::default() };
            }
        };
        let manifest = Manifest::read(&*self.handle.local.own_store()).await.unwrap_or_default();
        let recorded = checkpoint::versions_on_pod(&run.id, &manifest.files);
        let in_place = versions(&manifest.files);
        let is_later = |entry: &Entry| !entry.is_dir && !recorded.contains(&entry.version());
        listing.entries.retain(|entry| {
            is_later(entry)
                || wanted == Wanted::All && (entry.is_dir || in_place.contains(&entry.version()))
        });
        let later: Vec<&Entry> = listing.entries.iter().filter(|entry| is_later(entry)).collect();
        self.announce_later(&later, &manifest);
        if listing.entries.is_empty() && wanted == Wanted::Later {
            let missing = |path| Unsaved::new(path, "the job did not write it");
            let absent = listing.missing.iter().map(missing).chain(listing.skipped).collect();
            return Collected { absent, ..Collected::default() };
        }
        let mut collected = self.fetch_as_listed(listing, link, into, download).await;
        if wanted == Wanted::All {
            self.add_from_here(&mut collected, manifest, into).await;
        }
        collected
    }

    fn announce_later(self, later: &[&Entry], manifest: &Manifest) {
        if later.is_empty() {
            return;
        }
        let count = text::plural(later.len(), "output");
        self.handle.note(&format!("downloading {count} written after the job"));
        let names = self.handle.run().job.on_pod.checkpoint_names();
        let is_checkpoint = is_under(&names);
        if !manifest.checkpoint.is_empty() && later.iter().any(|file| is_checkpoint(&file.path)) {
            self.handle.warn("the checkpoint was changed after the job, and --resume uses the job's own; to start from the later files, name them with --upload");
        }
    }

    /// Adds the results that the pod does not list as outputs: the whole checkpoint, the folders beside it, and the files
    /// that were found in place of a missing output.
    async fn add_from_here(
        self,
        collected: &mut Collected,
        mut manifest: Manifest,
        into: &dyn Folder,
    ) {
        let from_pod = collected.arrived.iter().map(|entry| &*entry.path);
        let from_pod: HashSet<&str> =
            from_pod.chain(collected.failed.iter().map(|file| &*file.path)).collect();
        let whole = versions(&manifest.checkpoint);
        let names = self.handle.run().job.on_pod.output_names();
        let is_output = is_under(&names);
        manifest.files.retain(|entry| {
            let is_elsewhere = entry.path.starts_with(RUNS_FOLDER) || !is_output(&entry.path);
            (is_elsewhere || whole.contains(&entry.version())) && !from_pod.contains(&*entry.path)
        });
        if manifest.files.is_empty() {
            return;
        }
        let here = self.handle.local.downloaded(&manifest);
        let listing = Listing { entries: manifest.files, ..Listing::default() };
        let copied = self.fetch_as_listed(listing, &*here, into, &Download::default()).await;
        collected.arrived.extend(copied.arrived);
        // The user may have removed them, and the pod cannot make up for that.
        collected.absent.extend(copied.failed);
    }

    async fn fetch_as_listed(
        self,
        listing: Listing,
        from: &dyn Tree,
        into: &dyn Folder,
        download: &Download,
    ) -> Collected {
        let fetch = Fetch { listing, from, origin: Origin::Pod, end: None, lacking: Vec::new() };
        self.fetch(fetch, into, download).await
    }
}
