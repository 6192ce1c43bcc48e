//! Follows the needs of a job's programs, and decides where each shared library comes from.

mod search;
mod supply;

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use super::missing::{MissingLibrary, Reason};
use super::pod::PodLibraries;
use super::search_path::SearchPath;
use crate::catalog::Catalog;
use crate::cuda::{Binary, COPIES_FOLDER, Format, library_stem};
use crate::inspect;
use crate::inspect::loader::{Loader, Object};
use crate::util::Result;

/// A library of more bytes than this is uploaded only when the job is known to need our copy.
const LARGE_LIBRARY_BYTES: u64 = 64 << 20;

/// How sure we are that a file is loaded, from most to least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Usage {
    /// A program of the job does not start without it.
    AtStart,
    /// Needed by a library that the job names. The program that loads that library may supply it.
    ByHost,
    /// Opened at run time, if at all.
    Opened,
    /// Needed by a program that is uploaded, but that the command does not name.
    Unnamed,
}

/// A program or library from which the walk starts.
pub struct Root {
    pub binary: Binary,
    pub source: PathBuf,
    /// Its path in the job's folder, or its absolute path.
    pub place: String,
    pub usage: Usage,
}

/// A library that this machine supplies.
pub struct Library {
    /// The name by which it is looked up.
    pub name: String,
    pub source: PathBuf,
    /// Its path in the job's folder, or its absolute path where the job reads this disk.
    pub place: String,
    pub binary: Binary,
    pub usage: Usage,
    /// The name of the file that opens it at run time. `None` if it is linked in the usual way.
    pub opened_by: Option<String>,
    /// True if it is installed for this whole machine, so that another machine probably has its own.
    pub is_system: bool,
}

/// Whether the job runs where this machine's files can be read in place.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Sharing {
    #[default]
    Nothing,
    /// A cluster's nodes share the user's folders, but not the system's.
    UserFolders,
    Everything,
}

/// What the walk needs to know about the job.
#[derive(Default)]
pub struct JobContext {
    /// The local folder that the job's folder is a copy of.
    pub folder: PathBuf,
    /// The uploads that may be libraries, by their place.
    pub uploads: BTreeMap<String, PathBuf>,
    pub search_path: SearchPath,
    pub sharing: Sharing,
    pub runs_python: bool,
}

/// A walk through the libraries that a job's programs need, in the order that the dynamic loader uses.
pub struct Walk<'a> {
    job: &'a JobContext,
    catalog: &'a Catalog,
    pod: PodLibraries<'a>,
    loader: Loader,
    queue: VecDeque<Step>,
    /// Places of the files that have been queued.
    seen: Vec<String>,
    libraries: Vec<Library>,
    missing_libraries: Vec<MissingLibrary>,
}

/// A file whose needs are still to be followed.
#[derive(Clone)]
struct Step {
    object: Object,
    usage: Usage,
    is_root: bool,
    is_system: bool,
}

/// One library that one file, its `user`, asks for.
#[derive(Clone, Copy)]
struct Request<'a> {
    name: &'a str,
    user: &'a Step,
    usage: Usage,
    is_opened: bool,
}

impl Request<'_> {
    fn is_required(self) -> bool {
        self.usage <= Usage::ByHost
    }
}

impl<'a> Walk<'a> {
    pub fn new(job: &'a JobContext, pod: PodLibraries<'a>, catalog: &'a Catalog) -> Self {
        let own_folders = job.search_path.absolute.iter().map(PathBuf::from);
        Self {
            job,
            catalog,
            pod,
            loader: Loader::new(own_folders.chain(Loader::own_library_path()).collect()),
            queue: VecDeque::new(),
            seen: Vec::new(),
            libraries: Vec::new(),
            missing_libraries: Vec::new(),
        }
    }

    pub fn follow(mut self, mut roots: Vec<Root>) -> Result<(Vec<Library>, Vec<MissingLibrary>)> {
        roots.sort_by_key(|root| root.usage);
        let (named, unnamed): (Vec<_>, Vec<_>) =
            roots.into_iter().partition(|root| root.usage < Usage::Unnamed);
        for root in &named {
            self.pod.require_glibc_of(&root.binary);
        }
        // What is required comes first, since it decides which images are left.
        for group in [named, unnamed] {
            let mut steps = Vec::new();
            for root in group {
                self.start_from(root);
                steps.extend(self.follow_needs()?);
            }
            while let Some(step) = steps.pop() {
                self.follow_opened(&step)?;
                steps.extend(self.follow_needs()?);
            }
        }
        // A program that opens a library usually tries several names for it.
        self.missing_libraries.retain(|missing| {
            let mut supplied = self.libraries.iter().map(|library| &library.name);
            missing.reason != Reason::OpenedAndNotFound
                || !supplied.any(|name| library_stem(name) == library_stem(&missing.library))
                    && !self
                        .catalog
                        .images
                        .versions_of(&missing.library)
                        .any(|name| self.pod.lists(name))
        });
        for missing in &mut self.missing_libraries {
            let may_be_there = match missing.reason {
                Reason::TooOld { .. } | Reason::OwnLoader => false,
                Reason::PartOfPythonPackage { .. } => true,
                Reason::FixedPath => {
                    ["/usr/", "/lib"].iter().any(|start| missing.library.starts_with(start))
                }
                _ => self.pod.may_have_unlisted(&missing.library),
            };
            missing.is_fatal &= self.pod.is_known() && !may_be_there;
        }
        Ok((self.libraries, self.missing_libraries))
    }

    fn start_from(&mut self, root: Root) {
        if self.seen.contains(&root.place) {
            return;
        }
        let place = Some(Path::new(&root.place));
        let object = Object::new(root.binary, &root.source, place, None, &self.job.folder);
        let step = Step { object, usage: root.usage, is_root: true, is_system: false };
        let loader = step.object.binary.interpreter.as_deref();
        if let Some(name) = loader.filter(|path| !self.catalog.images.is_standard_loader(path)) {
            self.record_missing(
                Request { name, user: &step, usage: step.usage, is_opened: false },
                Reason::OwnLoader,
            );
        }
        self.seen.push(root.place);
        self.queue.push_back(step);
    }

    /// Follows the queued files breadth first, as the loader does. Returns the files that it went through.
    fn follow_needs(&mut self) -> Result<Vec<Step>> {
        let mut done = Vec::new();
        while let Some(user) = self.queue.pop_front() {
            for name in &user.object.binary.needs {
                self.supply(Request { name, user: &user, usage: user.usage, is_opened: false })?;
            }
            done.push(user);
        }
        Ok(done)
    }

    /// Follows the libraries that a file may open at run time.
    fn follow_opened(&mut self, user: &Step) -> Result<()> {
        let binary = &user.object.binary;
        // System and NVIDIA libraries name many that they can do without, so only their own parts are followed.
        let follows_all =
            !user.is_system && !self.catalog.toolkits.is_nvidia_library(binary.name());
        let family = |name: &'_ str| name.split(['-', '_', '.']).next().map(String::from);
        let named =
            binary.opens.iter().filter(|name| follows_all || family(name) == family(binary.name()));
        for name in named.cloned().chain(self.companions(&user.object)) {
            let usage = user.usage.max(Usage::Opened);
            self.supply(Request { name: &name, user, usage, is_opened: true })?;
        }
        Ok(())
    }

    /// The files beside a library that it opens under names that it builds at run time.
    fn companions(&self, object: &Object) -> Vec<String> {
        let Some(start) = self.catalog.toolkits.companions_of(object.binary.name()) else {
            return Vec::new();
        };
        let files = std::fs::read_dir(object.source.with_file_name(".")).into_iter().flatten();
        let mut names: Vec<String> = files
            .filter_map(|file| file.ok()?.file_name().into_string().ok())
            .filter(|name| name.starts_with(start) && name.contains(".so"))
            // A library has several links to it, and is opened by its own name.
            .filter(|name| {
                let file = inspect::linking(&object.source.with_file_name(name));
                file.is_some_and(|file| file.name() == name)
            })
            .collect();
        names.sort();
        names
    }

    /// Adds a library to those that we supply, and queues its own needs.
    fn add_library(
        &mut self,
        request: Request,
        place: String,
        source: &Path,
        is_system: bool,
    ) -> Result<()> {
        let is_taken = |library: &Library| library.place == place && library.name == request.name;
        if self.libraries.iter().any(is_taken) {
            return Ok(());
        }
        let binary = match inspect::file(source) {
            Ok(binary) if binary.format == Format::ElfShared || request.is_required() => {
                Binary { path: place.clone(), ..binary }
            }
            Err(failure) if request.is_required() => return Err(failure),
            _ => return Ok(()),
        };
        if !self.seen.contains(&place) {
            self.seen.push(place.clone());
            // The folder of copies is flat, so relative run paths do not work from it.
            let origin = Some(Path::new(&place)).filter(|place| !place.starts_with(COPIES_FOLDER));
            let user = Some(&request.user.object);
            let object = Object::new(binary.clone(), source, origin, user, &self.job.folder);
            self.queue.push_back(Step { object, usage: request.usage, is_root: false, is_system });
        }
        self.libraries.push(Library {
            name: request.name.to_owned(),
            source: source.to_owned(),
            place,
            binary,
            usage: request.usage,
            opened_by: request.is_opened.then(|| request.user.object.binary.name().to_owned()),
            is_system,
        });
        Ok(())
    }

    /// Records a library that is missing, unless it is too unlikely to matter.
    fn record_missing(&mut self, request: Request, reason: Reason) {
        let is_worth_telling = match (request.usage, &reason) {
            (Usage::Unnamed, _) => false,
            (Usage::Opened, Reason::OpenedAndNotFound) => request.user.is_root,
            _ => true,
        };
        if !is_worth_telling
            || self.missing_libraries.iter().any(|missing| missing.library == request.name)
        {
            return;
        }
        self.missing_libraries.push(MissingLibrary {
            user: request.user.object.binary.path.clone(),
            library: request.name.to_owned(),
            is_fatal: request.usage == Usage::AtStart,
            usage: request.usage,
            reason,
        });
    }
}

fn file_size(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.len())
}

fn is_inside_job(place: &str) -> bool {
    !place.starts_with('/') && !Path::new(place).starts_with("..") && !Path::new(place).has_root()
}

pub fn is_part_of_python(path: &Path) -> bool {
    path.iter().any(|part| part == "site-packages" || part == "dist-packages")
}
