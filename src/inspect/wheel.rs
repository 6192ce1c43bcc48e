//! Inspects a Python wheel. Only its native files are decompressed.

use std::io::{BufReader, Read};
use std::path::Path;

use flate2::CrcReader;
use flate2::bufread::DeflateDecoder;
use zip::{CompressionMethod, ZipArchive};

use super::span::Span;
use super::unpacked::{BUFFER_SIZE, UnpackError, Unpacked};
use super::{Damage, damaged};
use crate::cuda::Binary;
use crate::util::threads::{MAX_THREADS, SMALL_STACK, on_threads};
use crate::util::{Cause, Exit, Failure, Result};

pub(super) const LARGEST_MEMBER: u64 = 4 << 30;
const LARGEST_TOTAL: u64 = 32 << 30;
/// The highest compression ratio allowed. Native code reaches about 20. `SMALL` bytes are allowed at any ratio.
const MAX_INFLATION: u64 = 100;
const SMALL: u64 = 64 << 20;

pub(super) fn max_unpacked_size(packed_size: u64) -> u64 {
    LARGEST_TOTAL.min(packed_size.saturating_mul(MAX_INFLATION).saturating_add(SMALL))
}

struct Member<'data> {
    name: String,
    packed: Span<'data>,
    is_deflated: bool,
    size: u64,
    crc: u32,
}

/// Inspects a wheel. The result is stored in `cache`, keyed by the members' names, sizes and checksums.
pub fn read<'data>(
    path: &str,
    data: impl Into<Span<'data>>,
    cache: Option<&Path>,
) -> Result<Vec<Binary>> {
    let data = data.into();
    let mut members = native_members(data).map_err(|damage| damaged(path, &damage))?;
    let total = members.iter().fold(0_u64, |total, member| total.saturating_add(member.size));

    if total > max_unpacked_size(data.size)
        || members.iter().any(|member| member.size > LARGEST_MEMBER)
    {
        let message = format!(
            "{path} would inflate to {total} bytes; the limits are 4 GiB a file, 32 GiB in all, and 100 times its own size"
        );
        return Err(Failure::new(
            Exit::BadInput,
            Cause::TooLarge,
            message,
            "unpack it yourself, and inspect the folder",
        ));
    }
    let identity: Vec<_> = members
        .iter()
        .map(|member| (&member.name, member.size, member.crc, member.packed.size))
        .collect();
    let cached = cache.map(|folder| super::cache::file(folder, "wheels", &format!("{identity:?}")));
    let cached_entry = cached.as_deref().and_then(super::cache::load);
    let binaries: Vec<Binary> = match cached_entry {
        Some(binaries) => binaries,
        None => {
            // Start with the largest file, so that the other threads do not wait for it at the end.
            members.sort_by_key(|member| std::cmp::Reverse(member.size));
            let one = |member: &Member| inspect_member(path, member, cache);
            let results = on_threads(MAX_THREADS, SMALL_STACK, &members, one);
            let binaries = results.into_iter().collect::<Result<Vec<_>>>()?;
            if let Some(file) = &cached {
                super::cache::store(file, &binaries);
            }
            binaries
        }
    };
    Ok(binaries
        .into_iter()
        .map(|binary| Binary {
            path: format!("{path}/{}", binary.path),
            is_packaged: true,
            ..binary
        })
        .collect())
}

fn native_members(data: Span<'_>) -> Result<Vec<Member<'_>>, Damage> {
    let mut archive = ZipArchive::new(BufReader::new(data.reader()))
        .map_err(|error| Damage::at(data.size, error))?;
    let mut members = Vec::new();
    for index in 0..archive.len() {
        let name =
            archive.name_for_index(index).and_then(Result::ok).unwrap_or_default().to_string();
        if !super::folder::may_be_native(&name) {
            continue;
        }
        let file = archive
            .by_index_raw(index)
            .map_err(|error| Damage::at(0, format!("{name}: {error}")))?;
        let start = file.data_start().unwrap_or(u64::MAX);
        let packed = data.part(start, file.compressed_size());
        let packed =
            packed.ok_or_else(|| Damage::at(start, format!("{name} runs past the end")))?;
        members.push(Member {
            packed,
            is_deflated: file.compression() != CompressionMethod::STORE,
            size: file.size(),
            crc: file.crc32(),
            name,
        });
    }
    Ok(members)
}

fn inspect_member(wheel: &str, member: &Member, cache: Option<&Path>) -> Result<Binary> {
    let path = format!("{wheel}/{}", member.name);
    let packed = BufReader::with_capacity(BUFFER_SIZE, member.packed.reader());
    let plain: Box<dyn Read> =
        if member.is_deflated { Box::new(DeflateDecoder::new(packed)) } else { Box::new(packed) };
    let mut plain = CrcReader::new(plain);
    // No more is unpacked than the size that the zip directory declares.
    let damage = match Unpacked::read(&mut plain, member.size, cache) {
        Ok(content) if (content.span().size, plain.crc().sum()) == (member.size, member.crc) => {
            return Ok(Binary {
                path: member.name.clone(),
                ..super::named(&path, content.span())?
            });
        }
        Err(error @ UnpackError::Write { .. }) => return Err(error.no_room(&path)),
        Err(UnpackError::Read(error)) if error.raw_os_error().is_some() => {
            Damage::unreadable(member.packed.offset, error)
        }
        _ => Damage::at(0, format!("{} does not match its size and checksum", member.name)),
    };
    Err(damaged(wheel, &damage))
}
