//! The job's folder as the pod will see it, and the local files that could be added to it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::job::programs::{normalize, reader};
use crate::transfer::{Disk, Listing};
use crate::util::os::slashed;

/// The job's files by their places: those that are uploaded, and the local ones that could be.
pub struct Files {
    uploaded: HashSet<String>,
    uploads: Disk,
    /// True if the job's whole folder is uploaded.
    has_whole_folder: bool,
    /// Pairs of a folder on the pod and the local folder that its files come from.
    origins: Vec<(PathBuf, PathBuf)>,
}

/// Joins two paths on the pod. `None` outside the job's folder.
pub fn join(folder: &str, name: &str) -> Option<String> {
    let path = normalize(&Path::new(folder).join(name));
    (!path.has_root() && !path.starts_with("..")).then(|| slashed(&path))
}

pub fn parent(place: &str) -> &str {
    place.rsplit_once('/').map_or("", |(folder, _)| folder)
}

impl Files {
    /// `base` is the local folder that the job's relative paths start from.
    pub fn new(uploads: &[(String, PathBuf)], listing: &Listing, base: &Path) -> Self {
        // A script from another folder is uploaded to the top of the job's folder, but its modules are beside its source.
        let is_script = |place: &str| place.ends_with(".py") || place.ends_with(".sh");
        let elsewhere = uploads
            .iter()
            .filter(|(place, source)| is_script(place) && *source != base.join(place))
            .filter_map(|(place, source)| Some((parent(place).into(), source.parent()?.into())));
        Self {
            uploaded: listing.entries.iter().map(|entry| entry.path.clone()).collect(),
            uploads: reader(uploads),
            has_whole_folder: uploads.iter().any(|(place, _)| place.is_empty()),
            origins: elsewhere.chain([(PathBuf::new(), base.into())]).collect(),
        }
    }

    pub fn is_uploaded(&self, place: &str) -> bool {
        self.uploaded.contains(place)
    }

    /// Whether this folder may be on the pod. One that holds scripts or modules may still be uploaded with them.
    pub fn will_have_folder(&self, folder: &str) -> bool {
        let is_inside = |place: &String| Path::new(place).starts_with(folder);
        let is_code = |name: &String| name.ends_with(".py") || name.ends_with(".sh");
        self.uploaded.iter().any(is_inside) || self.names_in(folder).iter().any(is_code)
    }

    /// Whether a project in this folder is uploaded whole, or at least with a package.
    pub fn has_uploaded_sources(&self, folder: &str) -> bool {
        let is_package = |place: &String| {
            Path::new(place).starts_with(folder) && place.ends_with("/__init__.py")
        };
        self.has_whole_folder && folder.is_empty()
            || self.is_uploaded(folder)
            || join(folder, "src").is_some_and(|sources| self.is_uploaded(&sources))
            || self.uploaded.iter().any(is_package)
    }

    /// Where a file or folder of the job is on this machine, uploaded or not.
    pub fn find(&self, place: &str) -> Option<PathBuf> {
        let through_uploads = self.uploads.source_of(place).ok();
        if self.is_uploaded(place) {
            return through_uploads;
        }
        let beside = self.origins.iter().filter_map(|(on_pod, here)| {
            Some(here.join(Path::new(place).strip_prefix(on_pod).ok()?))
        });
        through_uploads.into_iter().chain(beside).find(|path| path.exists())
    }

    pub fn file(&self, place: &str) -> Option<PathBuf> {
        self.find(place).filter(|path| path.is_file())
    }

    /// The names in a folder, whether they come from uploads or from the folder here.
    pub fn names_in(&self, folder: &str) -> HashSet<String> {
        let here = self.origins.iter().filter(|(on_pod, _)| on_pod == Path::new(folder));
        let folders = self.find(folder).into_iter().chain(here.map(|(_, here)| here.clone()));
        let entries =
            folders.flat_map(|folder| std::fs::read_dir(folder).into_iter().flatten().flatten());
        let uploaded = self.uploaded.iter().filter_map(|place| {
            let rest = if folder.is_empty() {
                place
            } else {
                place.strip_prefix(folder)?.strip_prefix('/')?
            };
            rest.split('/').next().map(String::from)
        });
        entries
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .chain(uploaded)
            .collect()
    }

    /// The uploaded folders that hold a module or package of this name, the shallowest first.
    pub fn folders_with_module(&self, name: &str) -> Vec<String> {
        let file = format!("{name}.py");
        let holds = |place: &&String| {
            let last = place.rsplit('/').next().unwrap_or_default();
            last == file || last == name && self.find(place).is_some_and(|path| path.is_dir())
        };
        let mut folders: Vec<String> =
            self.uploaded.iter().filter(holds).map(|place| parent(place).to_owned()).collect();
        folders.sort_by_key(|folder| (folder.len(), folder.clone()));
        folders
    }
}
