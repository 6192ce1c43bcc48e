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
mod span;
#[cfg(test)]
mod tests;
mod unpacked;
pub mod uv;
pub mod wheel;

use std::fs::File;
use std::path::Path;

use memmap2::Mmap;
use object::read::archive::ArchiveFile;

use self::span::{DiskFile, Span, Tables};
use crate::cuda::{Binary, Format, Place};
use crate::util::os::slashed;
use crate::util::{Cause, Exit, Failure, OrFail, Result};

const CHECK_THE_PATH: &str = "check the path and its permissions";

/// An error in a file's format, and its position.
#[derive(Debug, thiserror::Error)]
#[error("{problem} (at byte {offset})")]
pub struct Damage {
    offset: u64,
    problem: String,
    /// The system could not give us the bytes, so the file itself may be fine.
    is_unreadable: bool,
}

impl Damage {
    fn at(offset: u64, problem: impl ToString) -> Self {
        Self { offset, problem: problem.to_string(), is_unreadable: false }
    }

    fn unreadable(offset: u64, error: std::io::Error) -> Self {
        Self { is_unreadable: true, ..Self::at(offset, error) }
    }
}

/// Opens a regular file, and turns it into the form in which it is read.
fn open<T>(path: &Path, prepare: impl FnOnce(File) -> std::io::Result<T>) -> Result<T> {
    let what = format!("could not read {}", path.display());
    // Opening a pipe or a device could wait for ever.
    if !path.metadata().or_fail(&what, CHECK_THE_PATH)?.is_file() {
        return Err(Failure::input(
            format!("{} is not a file", path.display()),
            "name a program, library or GPU code file",
        ));
    }
    File::open(path).and_then(prepare).or_fail(&what, CHECK_THE_PATH)
}

pub fn map(path: &Path) -> Result<Mmap> {
    // SAFETY: the mapping is only read, and every read is bounds-checked. Truncating the file meanwhile ends the process.
    open(path, |file| unsafe { Mmap::map(&file) })
}

pub fn file(path: &Path) -> Result<Binary> {
    bytes(&slashed(path), &map(path)?)
}

/// Reads only the linking information of a program or shared library. This is much faster than [`file()`].
pub fn linking(path: &Path) -> Option<Binary> {
    Some(Binary { path: slashed(path), ..elf::parse_linking(&map(path).ok()?[..]).ok()? })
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
        true => wheel::read(&slashed(path), &open(path, DiskFile::new)?, cache)?,
    };
    binaries.retain(|binary| !binary.is_packaged || binary.format != Format::Other);
    binaries.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(binaries)
}

pub fn bytes(path: &str, data: &[u8]) -> Result<Binary> {
    named(path, data.into())
}

fn named(path: &str, file: Span) -> Result<Binary> {
    parse(file)
        .map(|binary| Binary { path: path.to_owned(), ..binary })
        .map_err(|damage| damaged(path, &damage))
}

fn damaged(path: &str, damage: &Damage) -> Failure {
    if damage.is_unreadable {
        return Failure::input(
            format!("could not read {path}: {damage}"),
            "check the disk, and any limit on memory such as `ulimit -v`",
        );
    }
    let message = format!("{path} is damaged or truncated: {damage}");
    Failure::new(
        Exit::BadInput,
        Cause::DamagedFile,
        message,
        "rebuild it, or copy it again and compare the sizes",
    )
}

fn parse(file: Span) -> Result<Binary, Damage> {
    let head = file.first(ptx::FILE_HEAD as u64).view()?;
    if head.starts_with(&object::elf::ELFMAG) {
        elf::parse(file)
    } else if head.starts_with(&object::archive::MAGIC) {
        archive(file)
    } else if head.starts_with(b"ftrt") || head.starts_with(b"ptrt") {
        Ok(Binary { format: Format::TensorrtEngine, ..Binary::default() })
    } else if head.starts_with(&fatbin::MAGIC) {
        let mut binary = Binary { format: Format::Fatbin, ..Binary::default() };
        fatbin::read_all(file, Place::Linked, &mut binary)?;
        Ok(binary)
    } else if ptx::is_file(&head)? {
        ptx::parse_file(&file.view()?)
    } else {
        Ok(Binary { cpu: foreign_platform(&head), ..Binary::default() })
    }
}

fn archive(file: Span) -> Result<Binary, Damage> {
    let mut whole = Binary { format: Format::Archive, ..Binary::default() };
    let tables = Tables::of(file);
    let mut offset = 0;
    for member in ArchiveFile::parse(&tables).map_err(|error| Damage::at(0, error))?.members() {
        let (start, size) = member.map_err(|error| Damage::at(offset, error))?.file_range();
        offset = start;
        let content = file
            .part(start, size)
            .ok_or_else(|| Damage::at(start, "a member runs past the end"))?;
        if *content.first(4).view()? == object::elf::ELFMAG {
            let part = elf::parse(content)?;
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
