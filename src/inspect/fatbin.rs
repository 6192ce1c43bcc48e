//! Walks fat binary containers. The layout is not documented by NVIDIA; `docs/compatibility.md` has what we rely on.

use std::borrow::Cow;

use super::span::Span;
use super::{Damage, cubin, ptx};
use crate::cuda::{Binary, Compression, Entry, Kind, Module, Place, Scope, Target, Version};

pub const MAGIC: [u8; 4] = 0xBA55_ED50_u32.to_le_bytes();
const CONTAINER_HEADER: u64 = 16;
const ENTRY_HEADER: u64 = 64;
const CONCATENATED: u64 = 0x100;
/// Modules without kernels are tiny. If the smallest image is larger than this, we assume kernels and do not unpack it.
const LARGEST_UNPACKED: u64 = 64 << 10;
const LARGEST_UNPACKED_GROUP: u64 = 1 << 20;

/// Some bytes, and their offset in the file. All bounds checks are in this type.
#[derive(Clone, Copy)]
struct Region<'data> {
    data: &'data [u8],
    offset: u64,
}

impl<'data> Region<'data> {
    fn part(self, start: u64, size: u64, what: &str) -> Result<Self, Damage> {
        let offset = self.offset.saturating_add(start);
        match start.checked_add(size).filter(|&end| end <= self.len()) {
            Some(end) => Ok(Self { data: &self.data[start as usize..end as usize], offset }),
            None => Err(Damage::at(offset, format!("{what} runs past the end"))),
        }
    }

    fn after(self, start: u64) -> Result<Self, Damage> {
        self.part(start, self.len().saturating_sub(start), "a fat binary entry")
    }

    fn number(self, at: u64, width: u64) -> Result<u64, Damage> {
        let bytes = self.part(at, width, "a fat binary header")?.data;
        Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn len(self) -> u64 {
        self.data.len() as u64
    }
}

/// An entry, and what is needed to unpack its code.
struct Image<'data> {
    entry: Entry,
    packed: &'data [u8],
    unpacked_size: u64,
    /// Its offset in the unpacked data. It is zero unless entries are concatenated.
    start: u64,
}

impl<'data> Image<'data> {
    fn unpack(&self) -> Option<Cow<'data, [u8]>> {
        let limit = if self.entry.concatenated { LARGEST_UNPACKED_GROUP } else { LARGEST_UNPACKED };
        let size = (self.unpacked_size <= limit).then_some(self.unpacked_size as usize)?;
        let unpacked = match self.entry.compression {
            Compression::None => return self.packed.get(self.start as usize..).map(Cow::Borrowed),
            Compression::Lz4 => lz4_flex::block::decompress(self.packed, size).ok()?,
            Compression::Zstd => zstd::bulk::decompress(self.packed, size).ok()?,
        };
        unpacked.get(self.start as usize..).map(|image| Cow::Owned(image.to_vec()))
    }
}

/// Adds the containers that follow one another in `rest`.
pub fn read_all(mut rest: Span, place: Place, into: &mut Binary) -> Result<(), Damage> {
    while rest.size > 0 {
        let window = rest.first_window();
        let padding = window.view()?.iter().position(|&byte| byte != 0);
        rest = rest.after(padding.map_or(window.size, |padding| padding as u64));
        if padding.is_some() {
            rest = rest.after(read_first(rest, place, into)?);
        }
    }
    Ok(())
}

/// Adds the containers found among other data. Bytes that only look like a container are skipped.
pub fn find_loose_modules(data: Span, into: &mut Binary) -> Result<(), Damage> {
    let mut resume = 0;
    let header = [&MAGIC[..], &[1, 0, CONTAINER_HEADER as u8, 0]].concat();
    for window in data.windows(header.len() as u64) {
        for found in memchr::memmem::find_iter(&window.view()?, &header) {
            let start = window.offset - data.offset + found as u64;
            if start < resume {
                continue;
            }
            match read_first(data.after(start), Place::Loose, into) {
                Ok(size) => resume = start + size,
                Err(damage) if damage.is_unreadable => return Err(damage),
                Err(_) => {}
            }
        }
    }
    Ok(())
}

/// Adds the container at the start of `data`, and returns its size. Only that container is mapped.
fn read_first(data: Span, place: Place, into: &mut Binary) -> Result<u64, Damage> {
    let header = data.first(CONTAINER_HEADER);
    let fields = Region { data: &header.view()?, offset: data.offset };
    let size = fields.number(6, 2)?.saturating_add(fields.number(8, 8).unwrap_or(0));
    // If the size is wrong, the header is enough to say so.
    let container = data.part(0, size.max(CONTAINER_HEADER)).unwrap_or(header);
    read_container(Region { data: &container.view()?, offset: data.offset }, place, into)
}

fn read_container(region: Region, place: Place, into: &mut Binary) -> Result<u64, Damage> {
    let header_size = region.number(6, 2)?;
    if !region.data.starts_with(&MAGIC) || header_size < CONTAINER_HEADER {
        return Err(Damage::at(region.offset, "a fat binary container has a bad header"));
    }
    let mut rest = region.part(header_size, region.number(8, 8)?, "a fat binary container")?;
    let size = header_size + rest.len();
    let mut images = Vec::new();
    while rest.len() > 0 {
        let entry_size = read_entry(rest, &mut images)?;
        rest = rest.after(entry_size)?;
    }
    let readable = images.iter().filter(|image| matches!(image.entry.kind, Kind::Sass | Kind::Ptx));
    let smallest = readable.min_by_key(|image| (image.entry.kind, image.unpacked_size));
    let has_kernels = match smallest.and_then(|image| Some((image.entry.kind, image.unpack()?))) {
        Some((Kind::Sass, code)) => {
            into.compiler = into.compiler.max(cubin::compiler(&code));
            cubin::has_kernels(&code).unwrap_or(true)
        }
        Some((_, code)) => ptx::has_kernels(&code),
        None => !images.is_empty(),
    };
    let entries = images.iter().map(|image| image.entry).collect();
    into.modules.push(Module { place, offset: region.offset, size, has_kernels, entries });
    Ok(size)
}

fn read_entry<'data>(region: Region<'data>, images: &mut Vec<Image<'data>>) -> Result<u64, Damage> {
    let header_size = region.number(0x04, 4)?;
    if header_size < ENTRY_HEADER {
        return Err(Damage::at(region.offset, "a fat binary entry has a header that is too short"));
    }
    let payload = region.part(header_size, region.number(0x08, 8)?, "a fat binary entry")?;
    let entry = describe(region)?;
    let (packed, unpacked_size) = match entry.compression {
        Compression::None => (payload.data, payload.len()),
        _ => (
            payload.part(0, region.number(0x10, 4)?, "a compressed image")?.data,
            region.number(0x38, 8)?,
        ),
    };
    if region.number(0, 2)? != CONCATENATED {
        images.push(Image { entry, packed, unpacked_size, start: 0 });
        return Ok(header_size + payload.len());
    }
    let mut inner = region.part(0, header_size, "a fat binary header")?.after(0x48)?;
    for _ in 0..region.number(0x40, 4)? {
        let member =
            Entry { compression: entry.compression, concatenated: true, ..describe(inner)? };
        images.push(Image { entry: member, packed, unpacked_size, start: inner.number(0x04, 4)? });
        inner = inner.after(inner_header_size(inner)?.min(inner.len()))?;
    }
    Ok(header_size + payload.len())
}

fn describe(header: Region) -> Result<Entry, Damage> {
    let flags = header.number(0x28, 8)?;
    let kind = match header.number(0, 2)? {
        1 => Kind::Ptx,
        2 => Kind::Sass,
        8 => Kind::Lto,
        _ => Kind::Unknown,
    };
    let scope = match flags {
        _ if flags & 0x10_0000 != 0 => Scope::ExactChip,
        _ if flags & 0x20_0000 != 0 => Scope::Family,
        _ => Scope::Portable,
    };
    let compression = match flags {
        _ if flags & 0x8000 != 0 => Compression::Zstd,
        _ if flags & 0x2000 != 0 => Compression::Lz4,
        _ => Compression::None,
    };
    let version = Version::new(header.number(0x1A, 2)? as u32, header.number(0x18, 2)? as u32);
    let target =
        Target { capability: Version::from_arch(header.number(0x1C, 4)?.min(999) as u32), scope };
    Ok(Entry {
        kind,
        target,
        ptx_isa: (kind == Kind::Ptx).then_some(version),
        compression,
        concatenated: false,
    })
}

/// A concatenated member's header ends at the first multiple of 8 past its name and options.
fn inner_header_size(header: Region) -> Result<u64, Damage> {
    let end_of = |pair: u64| Ok::<_, Damage>(header.number(pair, 4)? + header.number(pair + 4, 4)?);
    let options_end = match header.number(0x14, 4)? {
        0 => 0,
        pair => end_of(pair)?.max(pair + 7),
    };
    Ok(match end_of(0x20)?.max(options_end) {
        ..ENTRY_HEADER => ENTRY_HEADER,
        end => end / 8 * 8 + 8,
    })
}
