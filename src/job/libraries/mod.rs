//! Finds the shared libraries that a job's programs need, and adds them to the uploads.

mod missing;
mod pod;
mod search_path;
mod walk;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use self::missing::{MissingLibrary, Reason};
use self::pod::PodLibraries;
use self::search_path::SearchPath;
use self::walk::{JobContext, Library, Root, Sharing, Usage, Walk, is_part_of_python};
use super::programs::{UploadPlan, normalize, reader};
use super::settings::Settings;
use crate::catalog::Catalog;
use crate::checks::setup::may_bring_libraries;
use crate::cuda::{Binary, COPIES_FOLDER, Format, OPENED_MARK};
use crate::inspect;
use crate::transfer::{Entry, Listing, place_of};
use crate::util::os::slashed;
use crate::util::{Exit, Failure, Result, text};

/// Looking at more uploads than this would slow down every `plan` of a large project.
const MAX_UNNAMED_PROGRAMS: usize = 200;
const MAX_SCRIPT_BYTES: u64 = 1 << 20;

impl UploadPlan {
    /// Adds the libraries that the programs need and the pod may lack. Fails if one is known to be absent everywhere.
    pub fn add_libraries(
        &mut self,
        settings: &Settings,
        force: bool,
        catalog: &Catalog,
    ) -> Result<Listing> {
        let listing = self.list()?;
        let named = self.inspect.iter().zip(&self.binaries);
        let mut roots: Vec<Root> =
            named.filter_map(|((place, source), binary)| root(binary, source, place)).collect();
        let names_a_program = roots.iter().any(|root| root.usage == Usage::AtStart);
        roots.extend(self.unnamed_programs(&listing));
        if roots.is_empty() {
            return Ok(listing);
        }

        let commands: Vec<String> =
            settings.command.iter().chain(&settings.trial).cloned().collect();
        let scripts = [commands.clone(), self.scripts_named_in(&commands, &listing)].concat();
        let variable = settings.env.iter().rfind(|(name, _)| name == "LD_LIBRARY_PATH");
        let variable = variable.map(|(_, value)| value.as_str());
        let job = self.job_context(settings, &listing, SearchPath::of(variable, &scripts));
        let image = settings.image.as_deref().map(str::trim);
        let pod = if settings.site().capabilities().runs_image {
            PodLibraries::new(image, &self.tools, catalog)
        } else {
            PodLibraries::unknown(catalog)
        };
        let is_pod_known = pod.is_known();
        let may_get_more = variable.is_some()
            || !settings.apt.is_empty()
            || settings.setup.is_some()
            || installs_python_packages(settings)
            || scripts.iter().any(|script| may_bring_libraries(script))
            || self.searches_the_volume();

        self.offer_uploads_to_pod_programs(&roots, catalog);
        self.libraries.programs = roots.iter().map(|root| root.place.clone()).collect();
        let (libraries, missing_libraries) = follow(roots, &job, pod, catalog)?;
        let (fatal, doubtful): (Vec<_>, Vec<_>) = missing_libraries
            .into_iter()
            .partition(|missing| missing.is_fatal && !may_get_more && !force);
        if let Some(missing) = MissingLibrary::merge(fatal).first() {
            let (message, next) = missing.explain();
            let exit = if image.is_some() { Exit::NothingToRent } else { Exit::BadInput };
            return Err(Failure::new(exit, missing.cause(), message, next));
        }
        self.warnings.extend(warnings(doubtful));
        self.warn_if_copies_are_lost(&libraries, &job.search_path);
        // The `program` stage runs no script, so the programs that it looks at cannot rely on one.
        let is_checked_without_scripts =
            names_a_program && !commands.iter().any(|command| may_bring_libraries(command));
        let later =
            SearchPath::of(None, if is_checked_without_scripts { &commands } else { &scripts });
        self.libraries.own_folders = [later.relative, later.absolute].concat();
        self.record(libraries, &listing, is_pod_known)
    }

    fn job_context(
        &self,
        settings: &Settings,
        listing: &Listing,
        search_path: SearchPath,
    ) -> JobContext {
        let capabilities = settings.site().capabilities();
        JobContext {
            folder: self.project_folder(),
            uploads: self.possible_libraries(listing),
            search_path,
            sharing: if capabilities.is_this_machine {
                Sharing::Everything
            } else if capabilities.shares_disk {
                Sharing::UserFolders
            } else {
                Sharing::Nothing
            },
            runs_python: self.starts_python() || installs_python_packages(settings),
        }
    }

    /// Adds the libraries to the uploads, and returns the new listing.
    /// `uses_system_copies` is true if the pod is sure to load our copy of a system library.
    fn record(
        &mut self,
        libraries: Vec<Library>,
        listing: &Listing,
        uses_system_copies: bool,
    ) -> Result<Listing> {
        let mut listed: HashSet<String> =
            listing.entries.iter().map(|entry| entry.path.clone()).collect();
        if libraries.is_empty() {
            self.libraries.programs.clear();
            return Ok(listing.clone());
        }
        for library in libraries {
            let source = library.source.canonicalize().unwrap_or_else(|_| library.source.clone());
            if !library.place.starts_with('/') && listed.insert(library.place.clone()) {
                self.uploads.push((library.place.clone(), source.clone()));
            }
            if let Some(user) = &library.opened_by {
                self.libraries.opened.entry(user.clone()).or_default().push(library.name.clone());
            }
            self.libraries.copies.entry(library.name.clone()).or_insert(library.place.clone());
            let is_judged =
                library.usage < Usage::Unnamed && (uses_system_copies || !library.is_system);
            if is_judged && !self.inspect.iter().any(|(place, _)| *place == library.place) {
                let binary = library.reported_as(&library.place);
                self.inspect.push((binary.path.clone(), source));
                self.binaries.push(binary);
            }
        }
        self.list()
    }

    /// Handles programs that are only on the pod. We cannot read what they need, so the pod picks among the uploaded libraries.
    fn offer_uploads_to_pod_programs(&mut self, roots: &[Root], catalog: &Catalog) {
        let is_read = |path: &str| {
            self.inspect.iter().any(|(place, _)| place == path.trim_start_matches("./"))
        };
        let paths = self.programs.iter().map(|program| program.path.clone());
        self.libraries.pod_programs = paths.filter(|path| !is_read(path)).collect();
        if self.libraries.pod_programs.is_empty() {
            return;
        }
        for library in roots.iter().filter(|root| root.binary.format == Format::ElfShared) {
            for name in [library.binary.name(), file_name(&library.place)] {
                if !catalog.images.is_part_of_glibc(name)
                    && !catalog.toolkits.is_driver_library(name)
                {
                    self.libraries.uploads.entry(name.into()).or_insert(library.place.clone());
                }
            }
        }
    }

    fn with_sources(&self, entries: Vec<&Entry>) -> Vec<(String, PathBuf)> {
        let files = reader(&self.uploads);
        let source = |entry: &Entry| Some((entry.path.clone(), files.source_of(&entry.path).ok()?));
        entries.into_iter().filter_map(source).collect()
    }

    /// Uploaded programs that a script may start, and libraries that it may open.
    fn unnamed_programs(&self, listing: &Listing) -> Vec<Root> {
        let may_be_program = |entry: &&Entry| {
            let name = file_name(&entry.path);
            let is_executable = entry.mode & 0o111 != 0
                && name
                    .rsplit_once('.')
                    .is_none_or(|(_, ending)| ["out", "bin", "exe"].contains(&ending));
            !entry.is_dir
                && (is_executable || is_library_name(name))
                && !is_part_of_python(Path::new(&entry.path))
                && !self.inspect.iter().any(|(place, _)| *place == entry.path)
        };
        let entries =
            listing.entries.iter().filter(may_be_program).take(MAX_UNNAMED_PROGRAMS).collect();
        let unnamed = |(place, source): (String, PathBuf)| {
            let mut binary = inspect::linking(&source)?;
            if binary.format == Format::ElfExecutable {
                binary = inspect::file(&source).ok()?;
            }
            binary.path.clone_from(&place);
            Some(Root { usage: Usage::Unnamed, ..root(&binary, &source, &place)? })
        };
        self.with_sources(entries).into_iter().filter_map(unnamed).collect()
    }

    fn possible_libraries(&self, listing: &Listing) -> BTreeMap<String, PathBuf> {
        let entries = listing.entries.iter();
        let entries =
            entries.filter(|entry| !entry.is_dir && is_library_name(file_name(&entry.path)));
        let read_in_place =
            self.inspect.iter().filter(|(place, _)| place.starts_with('/')).cloned();
        self.with_sources(entries.collect()).into_iter().chain(read_in_place).collect()
    }

    /// The text of the uploaded shell scripts that the commands start or source, directly or not.
    fn scripts_named_in(&self, commands: &[String], listing: &Listing) -> Vec<String> {
        let is_script = |entry: &&Entry| {
            let is_started = self.inspect.iter().any(|(place, _)| *place == entry.path);
            (is_started || entry.path.ends_with(".sh")) && entry.size <= MAX_SCRIPT_BYTES
        };
        let mut unread = self.with_sources(listing.entries.iter().filter(is_script).collect());
        let mut texts = commands.to_vec();
        let mut next = 0;
        while let Some(text) = texts.get(next).cloned() {
            next += 1;
            let named = unread.extract_if(.., |(place, _)| text.contains(file_name(place)));
            let read = named.filter_map(|(_, source)| std::fs::read_to_string(source).ok());
            texts.extend(read.filter(|text| !text.contains('\0')));
        }
        texts.split_off(commands.len())
    }

    /// The local folder that the uploads' places start from: the current one, or the job file's.
    fn project_folder(&self) -> PathBuf {
        let here = std::env::current_dir().unwrap_or_default();
        let base = |(place, source): &(String, PathBuf)| {
            let depth = Path::new(place).components().count();
            let base = source.ancestors().nth(depth).filter(|_| source.ends_with(place))?;
            // A file from outside the project is also uploaded under its bare name, so such a name proves nothing.
            (depth != 1 || base == here || base.join("gpudeploy.toml").is_file())
                .then(|| base.to_owned())
        };
        self.uploads.iter().find_map(base).unwrap_or_else(|| here.clone())
    }

    fn searches_the_volume(&self) -> bool {
        let mut folders = self.binaries.iter().flat_map(|binary| {
            binary.runpath.iter().chain(&binary.needs).chain(&binary.interpreter)
        });
        self.volume
            .as_ref()
            .is_some_and(|volume| folders.any(|folder| Path::new(folder).starts_with(volume)))
    }

    fn warn_if_copies_are_lost(&mut self, libraries: &[Library], search_path: &SearchPath) {
        let is_needed_copy = |library: &&Library| {
            library.usage == Usage::AtStart && library.place.starts_with(COPIES_FOLDER)
        };
        let names =
            text::join(libraries.iter().filter(is_needed_copy).map(|library| &library.name), ", ");
        if search_path.is_replaced && !names.is_empty() {
            self.warnings.push(format!(
                "the job replaces LD_LIBRARY_PATH, so it will not find the libraries that are uploaded for it ({names}); write LD_LIBRARY_PATH=FOLDER:$LD_LIBRARY_PATH"
            ));
        }
    }
}

/// The libraries that `plan` would count as part of these files, and warnings about those that it cannot find.
pub fn of_files(files: &[Binary], catalog: &Catalog) -> Result<(Vec<Binary>, Vec<String>)> {
    let loose = || files.iter().filter(|binary| !binary.is_packaged);
    let source = |binary: &Binary| std::path::absolute(&binary.path).unwrap_or_default();
    let place = |binary: &Binary| place_of(&slashed(&normalize(Path::new(&binary.path))));
    let job = JobContext {
        folder: std::env::current_dir().unwrap_or_default(),
        uploads: loose().map(|binary| (place(binary), source(binary))).collect(),
        ..JobContext::default()
    };
    let roots =
        loose().filter_map(|binary| root(binary, &source(binary), &place(binary))).collect();
    let (libraries, missing_libraries) =
        follow(roots, &job, PodLibraries::new(None, &[], catalog), catalog)?;
    let mut known: HashSet<&String> = job.uploads.keys().collect();
    let reported = |library: &Library| {
        let path = normalize(&library.source);
        library.reported_as(&slashed(path.strip_prefix(&job.folder).unwrap_or(&path)))
    };
    let new = libraries.iter().filter(|library| known.insert(&library.place));
    Ok((new.map(reported).collect(), warnings(missing_libraries)))
}

/// Finds the libraries that `roots` need: those that we supply, and those that are missing.
fn follow(
    roots: Vec<Root>,
    job: &JobContext,
    pod: PodLibraries,
    catalog: &Catalog,
) -> Result<(Vec<Library>, Vec<MissingLibrary>)> {
    let cannot_start = |root: &Root| {
        root.usage < Usage::Unnamed
            && (!pod.can_load(&root.binary) || root.binary.cpu.as_deref() != Some("x86_64"))
    };
    // The plan refuses a wrong processor or glibc, and that error is more useful than a list of missing libraries.
    if pod.is_known() && roots.iter().any(cannot_start) {
        let (libraries, _) =
            Walk::new(job, PodLibraries::unknown(catalog), catalog).follow(roots)?;
        return Ok((libraries, Vec::new()));
    }
    let (libraries, mut missing_libraries) = Walk::new(job, pod, catalog).follow(roots)?;
    // Python supplies what its extension modules need.
    missing_libraries.retain(|missing| {
        let is_not_uploaded =
            matches!(missing.reason, Reason::NotFound | Reason::PartOfPythonPackage { .. });
        !(job.runs_python && missing.usage == Usage::ByHost && is_not_uploaded)
    });
    Ok((libraries, missing_libraries))
}

/// `None` for a file that is neither a program nor a shared library.
fn root(binary: &Binary, source: &Path, place: &str) -> Option<Root> {
    let usage = match binary.format {
        Format::ElfExecutable => Usage::AtStart,
        Format::ElfShared => Usage::ByHost,
        _ => return None,
    };
    Some(Root { binary: binary.clone(), source: source.to_owned(), place: place.to_owned(), usage })
}

fn warnings(missing_libraries: Vec<MissingLibrary>) -> Vec<String> {
    let explained =
        MissingLibrary::merge(missing_libraries).into_iter().map(|missing| missing.explain());
    explained.map(|(message, next)| format!("{message}; {next}")).collect()
}

fn installs_python_packages(settings: &Settings) -> bool {
    settings.requirements.is_some() || !settings.packages.is_empty()
}

fn file_name(place: &str) -> &str {
    place.rsplit('/').next().unwrap_or_default()
}

fn is_library_name(name: &str) -> bool {
    name.ends_with(".so") || name.contains(".so.")
}

impl Library {
    fn reported_as(&self, path: &str) -> Binary {
        let mark = if self.usage == Usage::Opened { OPENED_MARK } else { "" };
        Binary { path: format!("{path}{mark}"), ..self.binary.clone() }
    }
}
