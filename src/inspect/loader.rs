//! Finds shared libraries on this machine where glibc's loader would, without running anything.

use std::cell::OnceCell;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::cuda::{Binary, Format};

const CACHE_FILE: &str = "/etc/ld.so.cache";
/// Searched last. Debian and Ubuntu use the first two, and Fedora and SUSE the next two.
const DEFAULT_FOLDERS: [&str; 6] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
];

/// One folder of a run path.
#[derive(Clone, Debug)]
struct Folder {
    here: PathBuf,
    /// Where it is in the job's folder on the pod, if it moves with the program.
    place: Option<PathBuf>,
}

/// A program or library, with the folders that its run path adds to the search.
#[derive(Clone, Debug)]
pub struct Object {
    pub source: PathBuf,
    pub binary: Binary,
    /// `DT_RPATH`: its own, and then that of each file in the chain that loaded it.
    rpath: Vec<Folder>,
    /// `DT_RUNPATH`, which applies only to this file.
    runpath: Vec<Folder>,
}

impl Object {
    /// `place` is its path in the job's folder, and `user` the file that loads it.
    /// A relative run path starts from `working_folder`.
    pub fn new(
        binary: Binary,
        source: &Path,
        place: Option<&Path>,
        user: Option<&Self>,
        working_folder: &Path,
    ) -> Self {
        // `$ORIGIN` is the real folder of a program, but the folder in which a library was found.
        let real = source.canonicalize().ok().filter(|_| binary.format == Format::ElfExecutable);
        let origins = [real.as_deref(), Some(source)];
        let folders = |entry: &String| -> Vec<Folder> {
            match entry.strip_prefix("$ORIGIN").or(entry.strip_prefix("${ORIGIN}")) {
                Some(rest) => {
                    let from = |file: &Path| file.with_file_name(format!(".{rest}"));
                    let folder = |file: &&Path| Folder { here: from(file), place: place.map(from) };
                    origins.iter().flatten().map(folder).collect()
                }
                None => {
                    let place = (!entry.starts_with('/')).then(|| entry.into());
                    vec![Folder { here: working_folder.join(entry), place }]
                }
            }
        };
        let own: Vec<Folder> = binary.runpath.iter().flat_map(folders).collect();
        let (mut rpath, runpath) =
            if binary.is_rpath { (own, Vec::new()) } else { (Vec::new(), own) };
        rpath.extend(user.into_iter().flat_map(|user| user.rpath.clone()));
        Self { source: source.to_owned(), binary, rpath, runpath }
    }

    /// The loader ignores every `DT_RPATH` for a file that has a `DT_RUNPATH`.
    fn active_rpath(&self) -> &[Folder] {
        if self.runpath.is_empty() { &self.rpath } else { &[] }
    }

    /// Where its run path looks for a library: pairs of the path in the job's folder and the local path.
    pub fn relative_paths<'a>(
        &'a self,
        name: &'a str,
    ) -> impl Iterator<Item = (PathBuf, PathBuf)> + 'a {
        let folders = self.active_rpath().iter().chain(&self.runpath);
        folders.filter_map(move |folder| {
            Some((folder.place.as_ref()?.join(name), folder.here.join(name)))
        })
    }
}

/// A library that the dynamic loader would use.
pub struct Found {
    pub path: PathBuf,
    /// Installed for the whole machine, and not named by a run path or `LD_LIBRARY_PATH`.
    pub is_system: bool,
}

/// A search for shared libraries that follows the rules of glibc's dynamic loader.
pub struct Loader {
    library_path: Vec<PathBuf>,
    cache: OnceCell<Vec<u8>>,
}

impl Loader {
    pub fn new(library_path: Vec<PathBuf>) -> Self {
        Self { library_path, cache: OnceCell::new() }
    }

    /// The folders in this process's `LD_LIBRARY_PATH`.
    pub fn own_library_path() -> Vec<PathBuf> {
        let variable = std::env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
        variable.map(|path| std::env::split_paths(&path).collect()).unwrap_or_default()
    }

    pub fn find(&self, name: &str, user: &Object) -> Option<Found> {
        let suits = |path: &PathBuf| is_library_for(path, &user.binary);
        let named = (user.active_rpath().iter().map(|folder| &folder.here))
            .chain(&self.library_path)
            .chain(user.runpath.iter().map(|folder| &folder.here));
        if let Some(path) = named.map(|folder| folder.join(name)).find(suits) {
            return Some(Found { path, is_system: false });
        }
        let cache = self.cache.get_or_init(|| std::fs::read(CACHE_FILE).unwrap_or_default());
        let defaults = DEFAULT_FOLDERS.iter().map(|folder| Path::new(folder).join(name));
        let path = paths_in_cache(cache, name).into_iter().chain(defaults).find(suits)?;
        Some(Found { path, is_system: true })
    }
}

/// Whether `user` can load this file. The loader skips files for another CPU, and CUDA's stubs are only for linking.
pub fn is_library_for(path: &Path, user: &Binary) -> bool {
    let mut start = [0; 20];
    path.is_file()
        && path.parent().is_none_or(|folder| !folder.ends_with("stubs"))
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && super::elf::cpu_of_header(&start).is_some_and(|cpu| user.cpu.as_deref() == Some(cpu))
}

/// Reads `ld.so.cache`: a header, a table of entries, and the strings that they point to.
fn paths_in_cache(file: &[u8], name: &str) -> Vec<PathBuf> {
    const HEADER: usize = 48;
    const ENTRY: usize = 24;
    // Before glibc 2.32, a table in an older format comes first.
    let start = memchr::memmem::find(file, b"glibc-ld.so.cache1.1").unwrap_or(file.len());
    let cache = &file[start..];
    let number = |bytes: &[u8], at: usize| {
        Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
    };
    let text =
        |at: usize| std::ffi::CStr::from_bytes_until_nul(cache.get(at..)?).ok()?.to_str().ok();
    let path = |entry: &[u8]| {
        // A build for one kind of processor, which the pod may not have.
        let is_specialised = entry[16..].iter().any(|&byte| byte != 0);
        let is_wanted = !is_specialised && text(number(entry, 4)?)? == name;
        is_wanted.then_some(PathBuf::from(text(number(entry, 8)?)?))
    };
    let entries = cache.get(HEADER..).unwrap_or_default().chunks_exact(ENTRY);
    entries.take(number(cache, 20).unwrap_or(0)).filter_map(path).collect()
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use super::*;

    #[test]
    fn the_cache_gives_the_libc_that_this_process_has_loaded() {
        let cache = std::fs::read(CACHE_FILE).unwrap();
        let loaded = std::fs::read_to_string("/proc/self/maps").unwrap();
        let is_loaded =
            |path: &PathBuf| loaded.contains(path.canonicalize().unwrap().to_str().unwrap());
        assert!(paths_in_cache(&cache, "libc.so.6").iter().any(is_loaded));
        assert!(paths_in_cache(&cache, "libc.so").is_empty());
        for cut in [0, 30, 60, 100] {
            assert!(paths_in_cache(&cache[..cut], "libc.so.6").is_empty());
        }
    }
}
