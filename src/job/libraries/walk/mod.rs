//! Follows the needs of a job's programs, and decides where each shared library comes from.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use super::missing::{Gap, Why};
use super::pod::PodLibraries;
use super::search_path::SearchPath;
use crate::catalog::Catalog;
use crate::cuda::{Binary, COPIES_FOLDER, Format, library_stem};
use crate::inspect;
use crate::inspect::loader::{Found, Loader, Object, is_library_for};
use crate::job::programs::tidy;
use crate::util::Result;
use crate::util::os::slashed;

/// A larger library is sent only when the job is known to need our copy.
const LARGE: u64 = 64 << 20;

/// How sure we are that a file is loaded, from most to least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    /// A program of the job does not start without it.
    AtStart,
    /// Part of a library that the job names. The program that loads it may supply its needs.
    ByHost,
    /// Opened at run time, if at all.
    Opened,
    /// Part of a program that is uploaded, and that the command does not name.
    Unnamed,
}

/// A program or library from which the walk starts.
pub struct Root {
    pub binary: Binary,
    pub source: PathBuf,
    /// Its path in the job's folder, or its absolute path.
    pub place: String,
    pub usage: Use,
}

/// A library that this machine supplies.
pub struct Library {
    /// The name by which it is looked up.
    pub name: String,
    pub source: PathBuf,
    /// Its path in the job's folder, or its absolute path where the job reads this disk.
    pub place: String,
    pub binary: Binary,
    pub usage: Use,
    /// The name of the file that opens it at run time, where no list of needs leads to it.
    pub opened_by: Option<String>,
    /// Installed for this whole machine, so another machine may well have its own.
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
pub struct Surroundings {
    /// The local folder that the job's folder is a copy of.
    pub folder: PathBuf,
    /// The uploads that may be libraries, by their place.
    pub uploads: BTreeMap<String, PathBuf>,
    pub search_path: SearchPath,
    pub sharing: Sharing,
    pub runs_python: bool,
}

pub struct Walk<'a> {
    job: &'a Surroundings,
    catalog: &'a Catalog,
    pod: PodLibraries<'a>,
    loader: Loader,
    queue: VecDeque<Step>,
    /// Places of the files that have been queued.
    seen: Vec<String>,
    libraries: Vec<Library>,
    gaps: Vec<Gap>,
}

/// A file whose needs are still to be followed.
#[derive(Clone)]
struct Step {
    object: Object,
    usage: Use,
    is_root: bool,
    is_system: bool,
}

/// One library that one file asks for.
#[derive(Clone, Copy)]
struct Request<'a> {
    name: &'a str,
    user: &'a Step,
    usage: Use,
    is_opened: bool,
}

impl Request<'_> {
    fn is_required(self) -> bool {
        self.usage <= Use::ByHost
    }
}

impl<'a> Walk<'a> {
    pub fn new(job: &'a Surroundings, pod: PodLibraries<'a>, catalog: &'a Catalog) -> Self {
        let own_folders = job.search_path.absolute.iter().map(PathBuf::from);
        Self {
            job,
            catalog,
            pod,
            loader: Loader::new(own_folders.chain(Loader::own_library_path()).collect()),
            queue: VecDeque::new(),
            seen: Vec::new(),
            libraries: Vec::new(),
            gaps: Vec::new(),
        }
    }

    pub fn follow(mut self, mut roots: Vec<Root>) -> Result<(Vec<Library>, Vec<Gap>)> {
        roots.sort_by_key(|root| root.usage);
        let (named, unnamed): (Vec<_>, Vec<_>) =
            roots.into_iter().partition(|root| root.usage < Use::Unnamed);
        named.iter().for_each(|root| self.pod.require_glibc_of(&root.binary));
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
        self.gaps.retain(|gap| {
            let mut supplied = self.libraries.iter().map(|library| &library.name);
            gap.why != Why::OpenedAndNotFound
                || !supplied.any(|name| library_stem(name) == library_stem(&gap.library))
                    && !self
                        .catalog
                        .images
                        .versions_of(&gap.library)
                        .any(|name| self.pod.lists(name))
        });
        for gap in &mut self.gaps {
            let may_be_there = match gap.why {
                Why::TooOld { .. } | Why::OwnLoader => false,
                Why::PartOfPythonPackage { .. } => true,
                Why::FixedPath => {
                    ["/usr/", "/lib"].iter().any(|start| gap.library.starts_with(start))
                }
                _ => self.pod.may_have_unlisted(&gap.library),
            };
            gap.is_fatal &= self.pod.is_known() && !may_be_there;
        }
        Ok((self.libraries, self.gaps))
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
            self.note(
                Request { name, user: &step, usage: step.usage, is_opened: false },
                Why::OwnLoader,
            );
        }
        self.seen.push(root.place);
        self.queue.push_back(step);
    }

    /// Breadth first, as the loader goes. Returns the files that it went through.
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

    fn follow_opened(&mut self, user: &Step) -> Result<()> {
        let binary = &user.object.binary;
        // System and NVIDIA libraries name many that they can do without, so only their own parts are followed.
        let follows_all =
            !user.is_system && !self.catalog.toolkits.is_nvidia_library(binary.name());
        let family = |name: &'_ str| name.split(['-', '_', '.']).next().map(String::from);
        let named =
            binary.opens.iter().filter(|name| follows_all || family(name) == family(binary.name()));
        for name in named.cloned().chain(self.companions(&user.object)) {
            let usage = user.usage.max(Use::Opened);
            self.supply(Request { name: &name, user, usage, is_opened: true })?;
        }
        Ok(())
    }

    /// The files beside a library that it opens by names that it puts together at run time.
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

    fn supply(&mut self, request: Request) -> Result<()> {
        let (name, user) = (request.name, &request.user.object.binary);
        let (images, toolkits) = (&self.catalog.images, &self.catalog.toolkits);
        if name.contains('/') {
            return self.supply_by_path(request);
        }
        if images.is_part_of_glibc(name) || toolkits.is_driver_library(name) {
            return Ok(());
        }
        let is_nvidias = toolkits.is_nvidia_library(name);
        // A library that we send must get its own parts, and not those of the image's release.
        let is_part = is_nvidias && name.starts_with(library_stem(user.name()));
        let is_left_to_image = is_nvidias && !is_part && self.can_leave_to_image(request);
        if is_left_to_image && !request.is_required() {
            return Ok(());
        }
        if let Some((place, source)) = self.find_in_job_folder(request) {
            let is_large_addition =
                !self.job.uploads.contains_key(&place) && file_size(&source) > LARGE;
            if request.usage == Use::Unnamed && is_large_addition {
                return Ok(());
            }
            return self.take(request, place, &source, false);
        }
        if self.libraries.iter().any(|library| library.name == name) {
            return Ok(());
        }
        // On the search path, a library that a wheel may also have would hide the wheel's own.
        let may_hide_a_wheels = self.job.runs_python && request.usage == Use::Unnamed;
        let is_system_library =
            || self.loader.find(name, &request.user.object).is_some_and(|found| found.is_system);
        if may_hide_a_wheels && (is_nvidias || !is_system_library()) {
            return Ok(());
        }
        if let Some((place, source)) = self.find_among_uploads(request) {
            return self.take(request, place, &source, false);
        }
        if self.pod.always_has(name, user) && !is_part {
            return Ok(());
        }
        // A job that replaces the search path would not find our copy.
        let prefers_image = self.job.search_path.is_replaced && self.pod.can_have(name, user);
        let outcome = if is_left_to_image || prefers_image {
            Err(None)
        } else {
            self.find_copy(request).map_err(Some)
        };
        match outcome {
            Ok((found, copy)) => {
                if request.is_required() {
                    self.pod.require(name, user, Some(&copy));
                }
                let place = match self.is_read_in_place(&found) {
                    true => slashed(&found.path),
                    false => format!("{COPIES_FOLDER}/{name}"),
                };
                return self.take(request, place, &found.path, found.is_system);
            }
            Err(_) if self.pod.can_have(name, user) => {
                if request.is_required() {
                    self.pod.require(name, user, None);
                }
            }
            // An image that the user chose for a CUDA job is likely to have CUDA's libraries.
            Err(_) if !self.pod.is_known() && images.any_provides(name) => {}
            Err(why) => why.into_iter().for_each(|why| self.note(request, why)),
        }
        Ok(())
    }

    /// NVIDIA's libraries are large, and a pod pulls an image much faster than we can upload.
    fn can_leave_to_image(&self, request: Request) -> bool {
        let (name, images) = (request.name, &self.catalog.images);
        if request.is_opened && name.ends_with(".so") && self.pod.is_known() {
            // Programs that try the name without a version try the others too.
            return images.any_provides_a_version_of(name);
        }
        if self.pod.is_known() {
            return self.pod.can_have(name, &request.user.object.binary);
        }
        self.job.sharing == Sharing::Nothing
            && library_stem(name) != "libcudart"
            && images.any_provides_a_version_of(name)
    }

    /// A need such as `./libmine.so` or `/opt/libmine.so`, which the loader does not search for.
    fn supply_by_path(&mut self, request: Request) -> Result<()> {
        let place = slashed(&tidy(Path::new(request.name)));
        let source = self.job.uploads.get(&place).cloned();
        let source = source.unwrap_or_else(|| self.job.folder.join(request.name));
        if !is_inside_job(&place) {
            self.note(request, Why::FixedPath);
        } else if source.is_file() {
            self.take(request, place, &source, false)?;
        } else {
            self.note(request, Why::NotFound);
        }
        Ok(())
    }

    /// By a run path or an `LD_LIBRARY_PATH` that is relative to the job, and so works on the pod too.
    fn find_in_job_folder(&self, request: Request) -> Option<(String, PathBuf)> {
        let user = &request.user.object;
        let on_path = self.job.search_path.relative.iter().map(|folder| {
            let place = Path::new(folder).join(request.name);
            (place.clone(), self.job.folder.join(place))
        });
        user.relative_paths(request.name).chain(on_path).find_map(|(place, source)| {
            let place = slashed(&tidy(&place));
            let source = self.job.uploads.get(&place).cloned().unwrap_or(source);
            let is_reachable = is_inside_job(&place) || place.starts_with('/');
            (is_reachable && is_library_for(&source, &user.binary)).then_some((place, source))
        })
    }

    /// By its file's name, or else by its soname, as `libx.so.1.2` serves for `libx.so.1`.
    fn find_among_uploads(&self, request: Request) -> Option<(String, PathBuf)> {
        let (name, user) = (request.name, &request.user.object);
        let serves = |(place, source): &(&String, &PathBuf)| {
            let file = place.rsplit('/').next().unwrap_or_default();
            let has_soname = || inspect::linking(source).is_some_and(|file| file.name() == name);
            let may_be_it = || library_stem(file).starts_with(library_stem(name));
            (file == name || may_be_it() && has_soname()) && is_library_for(source, &user.binary)
        };
        let matches: Vec<_> = self.job.uploads.iter().filter(serves).collect();
        // Of several builds, take the one that the program uses on this machine.
        let used_here = (matches.len() > 1).then(|| self.loader.find(name, user)).flatten();
        let used_here = used_here.and_then(|found| found.path.canonicalize().ok());
        let best = matches.iter().find(|(_, source)| source.canonicalize().ok() == used_here);
        best.or(matches.first()).map(|&(place, source)| (place.clone(), source.clone()))
    }

    /// This machine's copy, or why there is none that can be sent.
    fn find_copy(&self, request: Request) -> Result<(Found, Binary), Why> {
        let (name, user) = (request.name, &request.user.object);
        let absent = || match self.too_new_need(name, &user.binary) {
            Some(lacks) => Why::TooOld { lacks },
            None if request.is_opened => Why::OpenedAndNotFound,
            None => Why::NotFound,
        };
        let (found, copy) = (self.loader.find(name, user).into_iter())
            .chain(self.find_nearby(request))
            .filter_map(|found| inspect::linking(&found.path).map(|copy| (found, copy)))
            .find(|(_, copy)| copy.has_versions(user.binary.versions_of(name)))
            .ok_or_else(absent)?;
        let path = tidy(&found.path);
        if self.job.runs_python && is_part_of_python(&path) {
            return Err(Why::PartOfPythonPackage { copy: path });
        }
        if let (false, Some(needed), Some(newest)) =
            (self.pod.can_load(&copy), copy.glibc, self.pod.newest_glibc())
        {
            return Err(Why::CopyNeedsNewerGlibc { copy: path, needed, newest });
        }
        let is_part_of_library = request.usage == Use::Opened && !request.user.is_root;
        let is_needed = self.pod.is_known() && (request.is_required() || is_part_of_library);
        let size = file_size(&found.path);
        if size > LARGE && !is_needed && !self.is_read_in_place(&found) {
            return Err(Why::TooLarge { copy: path, size });
        }
        Ok((found, copy))
    }

    /// Where a project keeps its own libraries when it relies on `LD_LIBRARY_PATH` to find them.
    fn find_nearby(&self, request: Request) -> impl Iterator<Item = Found> {
        let user = &request.user.object;
        let beside = [".", "lib", "../lib"].map(|folder| user.source.with_file_name(folder));
        let in_project = [".", "lib"].map(|folder| self.job.folder.join(folder));
        (beside.into_iter().chain(in_project))
            .map(move |folder| folder.join(request.name))
            .filter(|path| is_library_for(path, &user.binary))
            .map(|path| Found { path, is_system: request.user.is_system })
    }

    /// A symbol version or CUDA release that `user` needs, and that no image's copy of this library has.
    fn too_new_need(&self, name: &str, user: &Binary) -> Option<String> {
        if library_stem(name) == "libcudart" && self.pod.lists(name) {
            let release = self.catalog.toolkits.runtime_needed_by(user)?;
            return Some(format!("functions of CUDA {release}"));
        }
        self.pod.version_lacking(name, user).cloned()
    }

    fn is_read_in_place(&self, found: &Found) -> bool {
        match self.job.sharing {
            Sharing::Nothing => false,
            Sharing::UserFolders => !found.is_system && found.path.has_root(),
            Sharing::Everything => found.path.has_root(),
        }
    }

    /// Adds a library to those that we supply, and queues its own needs.
    fn take(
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
            // The folder of copies is flat, so a run path leads nowhere from it.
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

    fn note(&mut self, request: Request, why: Why) {
        let is_worth_telling = match (request.usage, &why) {
            (Use::Unnamed, _) => false,
            (Use::Opened, Why::OpenedAndNotFound) => request.user.is_root,
            _ => true,
        };
        if !is_worth_telling || self.gaps.iter().any(|gap| gap.library == request.name) {
            return;
        }
        self.gaps.push(Gap {
            user: request.user.object.binary.path.clone(),
            library: request.name.to_owned(),
            is_fatal: request.usage == Use::AtStart,
            usage: request.usage,
            why,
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
