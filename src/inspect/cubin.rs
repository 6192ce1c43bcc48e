//! A cubin: an ELF file of machine code for one GPU architecture.

use memchr::memmem;
use object::LittleEndian as LE;
use object::elf::{FileHeader64, SHT_SYMTAB, STT_FUNC};
use object::read::elf::{FileHeader, SectionHeader, SectionTable, Sym};

use crate::cuda::{Scope, Target, Version};

type Header = FileHeader64<object::LittleEndian>;

/// From this ABI version on, the architecture is in other bits of `e_flags`, and the compiler's version is in a note.
const NEW_ABI: u8 = 8;
const ENTRY_POINT: u8 = 0x10;

fn sections(data: &[u8]) -> Option<SectionTable<'_, Header>> {
    Header::parse(data).ok()?.sections(LE, data).ok()
}

fn section<'data>(data: &'data [u8], name: &str) -> Option<&'data [u8]> {
    sections(data)?.section_by_name(LE, name.as_bytes())?.1.data(LE, data).ok()
}

fn word(data: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*data.get(at..)?.first_chunk()?))
}

/// `None` when the symbols cannot be read.
pub fn has_kernels(data: &[u8]) -> Option<bool> {
    let symbols = sections(data)?.symbols(LE, data, SHT_SYMTAB).ok()?;
    Some(
        symbols
            .iter()
            .any(|symbol| symbol.st_type() == STT_FUNC && symbol.st_other().0 & ENTRY_POINT != 0),
    )
}

pub fn target(data: &[u8]) -> Option<Target> {
    let flags = word(data, 0x30)?;
    let (arch, flagged) =
        if *data.get(8)? < NEW_ABI { (flags, flags & 0x800) } else { (flags >> 8, flags & 0x8) };
    let recorded = section(data, ".nv.compat")
        .is_some_and(|records| records.chunks(4).any(|record| record == [2, 9, 1, 0]));
    let capability = Version::from_arch(arch & 0xFF);
    let family_option = format!("sm_{}f", capability.arch());
    let scope = if flagged != 0 || recorded {
        Scope::ExactChip
    } else if section(data, ".note.nv.tkinfo")
        .is_some_and(|note| memmem::find(note, family_option.as_bytes()).is_some())
    {
        Scope::Family
    } else {
        Scope::Portable
    };
    Some(Target { capability, scope })
}

pub fn compiler(data: &[u8]) -> Option<Version> {
    if *data.get(8)? < NEW_ABI {
        return word(data, 0x14)
            .filter(|version| (90..200).contains(version))
            .map(Version::from_arch);
    }
    let note = String::from_utf8_lossy(section(data, ".note.nv.tkinfo")?);
    note.split_once("release ")?.1.split(',').next()?.parse().ok()
}
