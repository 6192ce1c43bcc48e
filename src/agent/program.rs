//! What the `program` stage looks at on the pod: the files, their libraries, and whether their modules load.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::catalog::Catalog;
use crate::checks::observed::{Load, Program};
use crate::cuda::{Binary, Format, Kind, Module, Place, library_stem};
use crate::device::Gpus;
use crate::inspect;
use crate::inspect::loader::{Loader, Object};
use crate::protocol::ProgramPath;
use crate::util::text;

/// The time allowed for loading modules. Compiling all the PTX of a large program would take minutes.
pub const LOAD_BUDGET: Duration = Duration::from_secs(10);

/// Inspects the job's programs and the libraries that they load.
pub fn survey(paths: &[ProgramPath]) -> Program {
    let toolkits = &Catalog::built_in().toolkits;
    let mut program = Program::default();
    let mut seen = BTreeSet::new();
    // Each file, with the program that loads it.
    let mut queue: VecDeque<(PathBuf, Option<Rc<Object>>)> = VecDeque::new();
    let mut digest = blake3::Hasher::new();
    for wanted in paths {
        if wanted.path.starts_with('/')
            && let Ok(content) = inspect::map(Path::new(&wanted.path))
        {
            program.digest = Some(digest.update(&content).finalize().to_hex()[..16].to_owned());
        }
        match locate(&wanted.path) {
            Some(path) => queue.push_back((path, None)),
            None if wanted.required => {
                program.unreadable.push(format!("{} is not on the pod", wanted.path))
            }
            None => {}
        }
    }
    let loader = Loader::new(Loader::own_library_path());
    while let Some((path, dependent)) = queue.pop_front() {
        let is_named = dependent.is_none();
        if !seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())) {
            continue;
        }
        let binary = match inspect::file(&path) {
            Ok(binary) => binary,
            Err(failure) => {
                program.unreadable.extend(is_named.then_some(failure.message));
                continue;
            }
        };
        let object = Object::new(binary.clone(), &path, None, dependent.as_deref(), Path::new("."));
        let object = Rc::new(object);
        let is_native = binary.cpu.as_deref() == Some(std::env::consts::ARCH);
        if is_named && is_native && !binary.needs.is_empty() {
            let found = record_libraries(&binary, &mut program);
            queue.extend(found.into_iter().map(|library| (library, Some(object.clone()))));
        }
        let is_from_nvidia = toolkits.is_nvidia_library(binary.name());
        if !is_from_nvidia {
            program.loads.extend(modules_to_load(&binary));
        }
        let belongs_to_job = is_named || !is_from_nvidia && binary.with_kernels().next().is_some();
        if is_native && (belongs_to_job || toolkits.nvrtc_release(&binary).is_some()) {
            check_runtime_libraries(&object, &loader, &mut program);
        }
        if belongs_to_job {
            program.binaries.push(binary);
        }
    }
    program.loads.sort_by_key(|load| load.size);
    program
}

pub fn packaged(files: &[String]) -> Vec<Binary> {
    let binaries = files
        .iter()
        .filter_map(|file| inspect::file(Path::new(file)).ok())
        .filter(Binary::uses_cuda);
    binaries.map(|binary| Binary { is_packaged: true, ..binary.condensed() }).collect()
}

pub(super) fn locate(path: &str) -> Option<PathBuf> {
    if path.contains('/') {
        return Path::new(path).exists().then(|| path.into());
    }
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join(path))
        .find(|candidate| candidate.is_file())
}

/// The libraries of one file, as the image's own `ldd` reports them.
#[derive(Default)]
struct Listed {
    found: Vec<PathBuf>,
    missing: Vec<String>,
    too_old: Vec<String>,
}

/// `None` if the image has no `ldd`, or it could not read the file.
fn list_libraries(path: &Path) -> Option<Listed> {
    let output = Command::new("ldd").arg("--").arg(path).env("LC_ALL", "C").output().ok()?;
    let report = [output.stdout, output.stderr].concat();
    let report = String::from_utf8_lossy(&report);
    let mut listed = Listed::default();
    for line in report.lines().map(str::trim) {
        match line.split_once(" => ") {
            Some((library, "not found")) => listed.missing.push(library.into()),
            Some((_, place)) => {
                listed.found.extend(place.rsplit_once(" (").map(|(path, _)| path.into()))
            }
            None if line.contains("version `") && !line.contains("weak version") => {
                listed.too_old.push(text::excerpt(line))
            }
            None => {}
        }
    }
    report.contains(" => ").then_some(listed)
}

/// Notes what is wrong with a file's libraries, and returns those that were found.
fn record_libraries(binary: &Binary, program: &mut Program) -> Vec<PathBuf> {
    // `ldd` uses the standard loader, whichever the file names.
    let absent_loader = binary.interpreter.clone().filter(|loader| !Path::new(loader).exists());
    program.missing_libraries.extend(absent_loader.map(|loader| (binary.path.clone(), loader)));
    let Some(listed) = list_libraries(Path::new(&binary.path)) else {
        program.unlisted.push(binary.path.clone());
        return Vec::new();
    };
    // A library that is opened by a host program gets its own needs from that program.
    if binary.format == Format::ElfShared {
        program.unlisted.extend((!listed.missing.is_empty()).then(|| binary.path.clone()));
    } else {
        let missing = listed.missing.into_iter().map(|library| (binary.path.clone(), library));
        program.missing_libraries.extend(missing);
    }
    program.too_old.extend(listed.too_old);
    listed.found
}

/// Looks for each library that a file may open at run time, and for what that one needs in turn.
/// They are not really opened, since that would run their code.
fn check_runtime_libraries(dependent: &Object, loader: &Loader, program: &mut Program) {
    let catalog = Catalog::built_in();
    let binary = &dependent.binary;
    // A program usually tries several names for one library.
    let mut names: BTreeMap<&str, Vec<&String>> = BTreeMap::new();
    for name in &binary.opens {
        if !catalog.toolkits.is_driver_library(name) && !catalog.images.is_part_of_glibc(name) {
            names.entry(library_stem(name)).or_default().push(name);
        }
    }
    for stem in &binary.may_open {
        names.entry(stem).or_insert_with(|| catalog.images.versions_of(stem).collect());
    }
    for (stem, names) in names {
        // A program may also give the path of a file beside it.
        let beside = |name: &&String| {
            Some(dependent.source.with_file_name(name)).filter(|path| path.is_file())
        };
        let searched = names.iter().find_map(|name| Some(loader.find(name, dependent)?.path));
        let Some(path) = searched.or_else(|| names.iter().find_map(beside)) else {
            let name = if let [only] = names[..] { only } else { stem };
            program.unopenable.push((binary.path.clone(), name.into()));
            continue;
        };
        let Some(mut listed) = list_libraries(&path) else { continue };
        // `ldd` does not know the run path of the program that opens it.
        listed.missing.retain(|name| loader.find(name, dependent).is_none());
        let opened = path.file_name().unwrap_or_default().to_string_lossy();
        let needs = listed.missing.iter().map(|name| format!("{name} (for {opened})"));
        let newer = listed.too_old.first().map(|_| format!("a newer library for {opened}"));
        program.unopenable.extend(needs.chain(newer).map(|what| (binary.path.clone(), what)));
    }
}

/// Picks the modules to test: the smallest one for each set of GPU targets.
fn modules_to_load(binary: &Binary) -> Vec<Load> {
    let is_loadable = |module: &&Module| {
        matches!(module.place, Place::Linked | Place::Text)
            && module.entries.iter().any(|entry| matches!(entry.kind, Kind::Sass | Kind::Ptx))
    };
    let mut smallest = BTreeMap::new();
    for module in binary.with_kernels().filter(is_loadable) {
        let best = smallest.entry(module.entries.iter().collect::<BTreeSet<_>>()).or_insert(module);
        *best = std::cmp::min_by_key(*best, module, |module| module.size);
    }
    smallest
        .values()
        .map(|module| Load {
            path: binary.path.clone(),
            offset: module.offset,
            size: module.size,
            result: None,
        })
        .collect()
}

pub fn load(loads: Vec<Load>, gpus: &dyn Gpus) -> Vec<Load> {
    let started = Instant::now();
    let try_one = |load: Load| {
        let file = inspect::map(Path::new(&load.path)).ok()?;
        let image = file.get(load.offset as usize..)?.get(..load.size as usize)?;
        // PTX that calls into another module loads only after the program has linked the two.
        let calls_out = |line: &[u8]| {
            line.starts_with(b".extern .func")
                && !line.ends_with(b"vprintf")
                && !line.ends_with(b"__assertfail")
        };
        if image.starts_with(b".version") && image.split(|&byte| byte == b'\n').any(calls_out) {
            return None;
        }
        Some(Load { result: (started.elapsed() < LOAD_BUDGET).then(|| gpus.load(image)), ..load })
    };
    loads.into_iter().filter_map(try_one).collect()
}
