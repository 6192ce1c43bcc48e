//! Finds the libraries in an image while its layers are downloaded. Only one file at a time is unpacked.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::folder::may_be_native;
use super::registry::Image;
use super::unpacked::{UnpackError, Unpacked};
use super::wheel::{LARGEST_MEMBER, max_unpacked_size};
use crate::cuda::{Binary, Format};
use crate::util::{Cause, Exit, Failure, Result};

/// The GPU libraries and Python packages that one image layer adds or removes.
#[derive(Default, Serialize, Deserialize)]
pub struct Layer {
    /// Files and folders of earlier layers that are gone or replaced.
    removed: Vec<String>,
    binaries: Vec<Binary>,
    /// The `.dist-info` folders of installed Python packages.
    packages: Vec<String>,
}

/// The GPU libraries and Python packages in a whole image.
#[derive(Default)]
pub struct Contents {
    pub binaries: Vec<Binary>,
    /// Paths such as `…/python3.11/site-packages/torch-2.1.0+cu118.dist-info`.
    pub packages: Vec<String>,
}

pub async fn read(image: &Image, cache: &Path, progress: impl Fn(usize)) -> Result<Contents> {
    let mut layers = Vec::new();
    for (index, descriptor) in image.layers.iter().enumerate() {
        progress(index + 1);
        let file = super::cache::file(cache, "layers", &descriptor.digest);
        if let Some(layer) = super::cache::load(&file) {
            layers.push(layer);
            continue;
        }
        let failed = |error: &dyn std::fmt::Display| {
            let message = format!("layer {} of the image cannot be read: {error}", index + 1);
            Failure::new(
                Exit::BadInput,
                Cause::DamagedFile,
                message,
                "try again, or leave out --deep",
            )
        };
        let stream = image.open(descriptor).await.map_err(|error| failed(&error))?;
        let source = Blocking { stream, runtime: Handle::current(), part: Bytes::new() };
        let size = descriptor.size as u64;
        let folder = cache.to_owned();
        let scan = move || scan_with_cache(source, size, Some(&folder));
        let scanned = tokio::task::spawn_blocking(scan).await.map_err(|error| failed(&error))?;
        let layer = scanned.map_err(|error| match error.downcast::<UnpackError>() {
            Ok(error) => error.no_room(&format!("layer {} of the image", index + 1)),
            Err(error) => failed(&error),
        })?;
        super::cache::store(&file, &layer);
        layers.push(layer);
    }
    Ok(stack(layers))
}

fn stack(layers: Vec<Layer>) -> Contents {
    let mut files: BTreeMap<String, Option<Binary>> = BTreeMap::new();
    for layer in layers {
        let removed: std::collections::HashSet<&Path> =
            layer.removed.iter().map(Path::new).collect();
        files.retain(|path, _| !Path::new(path).ancestors().any(|part| removed.contains(part)));
        files.extend(layer.binaries.into_iter().map(|binary| (binary.path.clone(), Some(binary))));
        files.extend(layer.packages.into_iter().map(|path| (path, None)));
    }
    let mut contents = Contents::default();
    for (path, binary) in files {
        match binary {
            Some(binary) => contents.binaries.push(binary),
            None => contents.packages.push(path),
        }
    }
    contents
}

#[cfg(fuzzing)]
pub fn scan(source: impl Read, packed_size: u64) -> io::Result<Layer> {
    scan_with_cache(source, packed_size, None)
}

/// Large files are unpacked into `cache`.
fn scan_with_cache(source: impl Read, packed_size: u64, cache: Option<&Path>) -> io::Result<Layer> {
    let mut source = BufReader::with_capacity(1 << 18, source);
    let plain: Box<dyn Read> = match source.fill_buf()? {
        [0x1F, 0x8B, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(&mut source)),
        [0x28, 0xB5, 0x2F, 0xFD, ..] => Box::new(zstd::Decoder::with_buffer(&mut source)?),
        _ => Box::new(&mut source),
    };
    let mut archive = tar::Archive::new(plain.take(max_unpacked_size(packed_size)));
    let scanned = scan_files(&mut archive, cache);
    let mut rest = archive.into_inner();
    // Read to the end, which is where the digest is checked.
    let drained = io::copy(&mut rest, &mut io::sink());
    if rest.limit() == 0 {
        return Err(io::Error::other(
            "it inflates past the limits of 32 GiB and 100 times its own size",
        ));
    }
    drained.and(scanned)
}

fn scan_files(archive: &mut tar::Archive<impl Read>, cache: Option<&Path>) -> io::Result<Layer> {
    let mut layer = Layer::default();
    for entry in archive.entries()? {
        let entry = entry?;
        let named = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let path = format!("/{}", named.trim_start_matches("./").trim_matches('/'));
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        if let Some(gone) = name.strip_prefix(".wh.") {
            layer.removed.push(if gone == ".wh..opq" {
                format!("{folder}/")
            } else {
                format!("{folder}/{gone}")
            });
        } else if name == "METADATA" && folder.ends_with(".dist-info") {
            layer.packages.push(folder.into());
        } else if may_be_native(name) && !entry.header().entry_type().is_dir() {
            layer.removed.push(path.clone());
            // Stubs and compat libraries only replace the driver, and files in package caches are never loaded.
            let is_unused = ["/stubs/", "/compat/", "/.cache/", "/conda/pkgs/"]
                .iter()
                .any(|part| path.contains(part));
            if is_unused || name.ends_with(".a") || entry.size() > LARGEST_MEMBER {
                continue;
            }
            let size = entry.size();
            let binary = inspect_elf(entry, size, cache)?;
            let is_gpu_code =
                |binary: &Binary| binary.uses_cuda() && binary.format != Format::ElfObject;
            layer.binaries.extend(binary.filter(is_gpu_code).map(|binary| Binary {
                path,
                is_packaged: true,
                ..binary
            }));
        }
    }
    Ok(layer)
}

/// `None` if the file is not an ELF file. An image has many files that nothing runs, so a damaged one is also ignored.
fn inspect_elf(mut file: impl Read, size: u64, cache: Option<&Path>) -> io::Result<Option<Binary>> {
    let mut magic = Vec::new();
    file.by_ref().take(4).read_to_end(&mut magic)?;
    if magic != object::elf::ELFMAG {
        return Ok(None);
    }
    let content = match Unpacked::read(Read::chain(magic.as_slice(), file), size, cache) {
        Err(UnpackError::Read(error)) => return Err(error),
        unpacked => unpacked.map_err(io::Error::other)?,
    };
    match super::parse(content.span()) {
        Err(damage) if damage.is_unreadable => Err(io::Error::other(damage)),
        parsed => Ok(parsed.ok()),
    }
}

/// An adapter that reads an async stream from a thread that may block.
struct Blocking {
    stream: BoxStream<'static, io::Result<Bytes>>,
    runtime: Handle,
    part: Bytes,
}

impl Read for Blocking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.part.is_empty() {
            match self.runtime.block_on(self.stream.next()) {
                Some(part) => self.part = part?,
                None => {
                    self.stream = futures_util::stream::empty().boxed();
                    return Ok(0);
                }
            }
        }
        (&mut self.part).reader().read(buffer)
    }
}
