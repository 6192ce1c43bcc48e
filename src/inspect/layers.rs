//! Finds the libraries in an image while its layers are downloaded. No file is unpacked to disk.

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
        let scanned = tokio::task::spawn_blocking(move || scan(source, size)).await;
        let layer = scanned.map_err(|error| failed(&error))?.map_err(|error| failed(&error))?;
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

pub fn scan(source: impl Read, packed_size: u64) -> io::Result<Layer> {
    let mut source = BufReader::with_capacity(1 << 18, source);
    let plain: Box<dyn Read> = match source.fill_buf()? {
        [0x1F, 0x8B, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(&mut source)),
        [0x28, 0xB5, 0x2F, 0xFD, ..] => Box::new(zstd::Decoder::with_buffer(&mut source)?),
        _ => Box::new(&mut source),
    };
    let mut archive = tar::Archive::new(plain.take(max_unpacked_size(packed_size)));
    let scanned = scan_files(&mut archive);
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

fn scan_files(archive: &mut tar::Archive<impl Read>) -> io::Result<Layer> {
    let mut layer = Layer::default();
    for entry in archive.entries()? {
        let mut entry = entry?;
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
            let mut content = Vec::new();
            entry.by_ref().take(4).read_to_end(&mut content)?;
            if content == object::elf::ELFMAG {
                entry.read_to_end(&mut content)?;
                // An image has many files that nothing runs, so a damaged one is ignored.
                let binary = super::bytes(&path, &content).ok();
                let is_gpu_code =
                    |binary: &Binary| binary.uses_cuda() && binary.format != Format::ElfObject;
                layer.binaries.extend(
                    binary.filter(is_gpu_code).map(|binary| Binary { is_packaged: true, ..binary }),
                );
            }
        }
    }
    Ok(layer)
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
