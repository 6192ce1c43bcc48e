//! Reads the GPU code and the needs of a file. Nothing is executed.

mod cache;
pub mod conda;
mod cubin;
mod elf;
mod fatbin;
mod folder;
pub mod layers;
pub mod loader;
pub mod model;
mod opened;
mod ptx;
pub mod python;
pub mod registry;
pub mod requirement_line;
pub mod requirements;
#[cfg(test)]
mod tests;
pub mod uv;
pub mod wheel;

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::Mmap;
use object::read::archive::ArchiveFile;

use crate::cuda::{Binary, Format, Place};
use crate::util::os::slashed;
use crate::util::{Cause, Exit, Failure, OrFail, Result};

/// The thread count is limited because each thread may hold a whole library in memory.
const MAX_THREADS: usize = 4;

/// An error in a file's format, and its position.
#[derive(Debug, thiserror::Error)]
#[error("{problem} (at byte {offset})")]
pub struct Damage {
    offset: u64,
    problem: String,
}

impl Damage {
    fn at(offset: u64, problem: impl ToString) -> Self {
        Self { offset, problem: problem.to_string() }
    }
}

pub fn map(path: &Path) -> Result<Mmap> {
    let what = format!("could not read {}", path.display());
    let next = "check the path and its permissions";
    // Opening a pipe or a device could wait for ever.
    if !path.metadata().or_fail(&what, next)?.is_file() {
        return Err(Failure::input(
            format!("{} is not a file", path.display()),
            "name a program, library or GPU code file",
        ));
    }
    let file = File::open(path).or_fail(&what, next)?;
    // SAFETY: the mapping is only read, and every read is bounds-checked. Truncating the file meanwhile ends the process.
    unsafe { Mmap::map(&file) }.or_fail(&what, next)
}

pub fn file(path: &Path) -> Result<Binary> {
    bytes(&slashed(path), &map(path)?)
}

/// Reads only the linking information of a program or shared library. This is much faster than [`file()`].
pub fn linking(path: &Path) -> Option<Binary> {
    Some(Binary { path: slashed(path), ..elf::parse_linking(&map(path).ok()?).ok()? })
}

/// The symbols that a program or shared library imports and exports.
pub fn symbols(path: &Path) -> Option<elf::Symbols> {
    elf::symbols(&map(path).ok()?).ok()
}

pub fn is_package(path: &Path) -> bool {
    path.is_dir() || path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("whl"))
}

/// Inspects a file, or every native file of a wheel or a folder. The results for wheels are stored in `cache`.
pub fn all(path: &Path, cache: Option<&Path>) -> Result<Vec<Binary>> {
    let mut binaries = match is_package(path) {
        false => vec![file(path)?],
        true if path.is_dir() => folder::read(path, cache)?,
        true => wheel::read(&slashed(path), &map(path)?, cache)?,
    };
    binaries.retain(|binary| !binary.is_packaged || binary.format != Format::Other);
    binaries.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(binaries)
}

pub fn bytes(path: &str, data: &[u8]) -> Result<Binary> {
    parse(data)
        .map(|binary| Binary { path: path.to_owned(), ..binary })
        .map_err(|damage| damaged(path, &damage))
}

fn damaged(path: &str, damage: &Damage) -> Failure {
    let message = format!("{path} is damaged or truncated: {damage}");
    Failure::new(
        Exit::BadInput,
        Cause::DamagedFile,
        message,
        "rebuild it, or copy it again and compare the sizes",
    )
}

/// Runs `work` on each item, on several threads. The results come in any order.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let share = || {
        std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed)))
            .map(&work)
            .collect::<Vec<R>>()
    };
    std::thread::scope(|scope| {
        let worker = || std::thread::Builder::new().stack_size(python::source::STACK_SIZE);
        let workers: Vec<_> = (0..threads.min(MAX_THREADS).min(items.len()))
            .map(|_| worker().spawn_scoped(scope, share).expect("a thread can be started"))
            .collect();
        workers
            .into_iter()
            .flat_map(|worker| {
                worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .collect()
    })
}

fn parse(data: &[u8]) -> Result<Binary, Damage> {
    if data.starts_with(&object::elf::ELFMAG) {
        elf::parse(data, 0)
    } else if data.starts_with(&object::archive::MAGIC) {
        archive(data)
    } else if data.starts_with(b"ftrt") || data.starts_with(b"ptrt") {
        Ok(Binary { format: Format::TensorrtEngine, ..Binary::default() })
    } else if data.starts_with(&fatbin::MAGIC) {
        let mut binary = Binary { format: Format::Fatbin, ..Binary::default() };
        fatbin::read_all(data, 0, Place::Linked, &mut binary)?;
        Ok(binary)
    } else {
        Ok(ptx::parse_file(data)?
            .unwrap_or_else(|| Binary { cpu: foreign_platform(data), ..Binary::default() }))
    }
}

fn archive(data: &[u8]) -> Result<Binary, Damage> {
    let mut whole = Binary { format: Format::Archive, ..Binary::default() };
    let mut offset = 0;
    for member in ArchiveFile::parse(data).map_err(|error| Damage::at(0, error))?.members() {
        let member = member.map_err(|error| Damage::at(offset, error))?;
        offset = member.file_range().0;
        let content = member.data(data).map_err(|error| Damage::at(offset, error))?;
        if content.starts_with(&object::elf::ELFMAG) {
            let part = elf::parse(content, offset)?;
            whole.cpu = whole.cpu.or(part.cpu);
            whole.compiler = whole.compiler.max(part.compiler);
            whole.modules.extend(part.modules);
        }
    }
    Ok(whole)
}

/// Recognises Windows and macOS programs, since users sometimes name the build from their laptop.
fn foreign_platform(data: &[u8]) -> Option<String> {
    match data {
        [b'M', b'Z', ..]
            if memchr::memmem::find(&data[..data.len().min(1024)], b"PE\0\0").is_some() =>
        {
            Some("windows".into())
        }
        [0xCF, 0xFA, 0xED, 0xFE, ..] | [0xCA, 0xFE, 0xBA, 0xBE, 0, 0, 0, 1..=8, ..] => {
            Some("macos".into())
        }
        _ => None,
    }
}
