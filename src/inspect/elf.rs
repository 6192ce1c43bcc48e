//! An ELF file: its platform, the libraries it needs, and the GPU code in its sections.

use std::collections::HashSet;

use memchr::memmem;
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, SectionTable, Sym};
use object::{LittleEndian as LE, ReadRef, elf};

use super::span::{Span, Tables};
use super::{Damage, cubin, fatbin, opened, ptx};
use crate::cuda::{Binary, Entry, Format, Kind, Module, Place, Runtime, Version};

type Header = elf::FileHeader64<object::LittleEndian>;
type Sections<'data, R> = SectionTable<'data, Header, R>;

/// In a file that has a fat binary, larger sections are not searched: that would take far longer than all the rest.
const LARGEST_SEARCHED: u64 = 32 << 20;
/// The first glibc that reads packed relocations, which a file asks for as `GLIBC_ABI_DT_RELR`.
const PACKED_RELOCATIONS: Version = Version::new(2, 36);

/// The names in a file's dynamic symbol table.
#[derive(Default)]
pub struct Symbols {
    /// The imported symbols, except weak ones, which may be missing.
    pub imported: HashSet<String>,
    pub exported: HashSet<String>,
}

/// `file` may be a member of an archive.
pub fn parse(file: Span) -> Result<Binary, Damage> {
    if matches!(file.first(6).view()?.get(4..6), Some([1, _] | [_, 2])) {
        Ok(Binary { cpu: Some("32-bit or big-endian".into()), ..Binary::default() })
    } else if file.fits_one_window() {
        parse_with(&file.view()?[..], file)
    } else {
        parse_with(&Tables::of(file), file)
    }
}

/// Reads the headers and tables from `data`, and the sections that can be large from `file`. Both have the same bytes.
fn parse_with<'data>(data: impl ReadRef<'data>, file: Span) -> Result<Binary, Damage> {
    let damage = |error: object::Error| Damage::at(file.end(), error);
    let part = |(start, size), what: &str| {
        let past_the_end = || Damage::at(file.end(), format!("{what} runs past the end"));
        file.part(start, size).ok_or_else(past_the_end)
    };
    let header = Header::parse(data).map_err(damage)?;
    let sections = header.sections(LE, data).map_err(damage)?;
    if header.e_machine(LE) == elf::EM_CUDA {
        return parse_cubin(&file.view()?, file.offset);
    }
    for segment in header.program_headers(LE, data).map_err(damage)? {
        part(segment.file_range(LE), "a segment")?;
    }
    let mut binary = parse_linking(data).map_err(damage)?;
    let can_open_libraries = read_calls(&sections, data, &mut binary).map_err(damage)?;

    let mut code = Vec::new();
    let mut constants = Vec::new();
    for section in sections.iter() {
        let name = sections.section_name(LE, section).map_err(damage)?;
        let content = part(section.file_range(LE).unwrap_or_default(), "a section")?;
        match name {
            b".nv_fatbin" => fatbin::read_all(content, Place::Linked, &mut binary)?,
            b"__nv_relfatbin" => fatbin::read_all(content, Place::Relocatable, &mut binary)?,
            b".text" => code.push(content),
            _ if [&b".rodata"[..], b".lrodata", b".data"]
                .iter()
                .any(|start| name.starts_with(start)) =>
            {
                constants.push(content);
            }
            _ => {}
        }
    }
    if sections.is_empty() {
        constants.push(file);
    }
    search_sections(&code, constants, can_open_libraries, &mut binary)?;
    Ok(binary)
}

/// Searches the constants for GPU code and library names, and finds which CUDA runtime the file uses.
fn search_sections(
    code: &[Span],
    mut constants: Vec<Span>,
    can_open_libraries: bool,
    binary: &mut Binary,
) -> Result<(), Damage> {
    let has_fatbin = binary.with_kernels().next().is_some();
    constants.retain(|content| !has_fatbin || content.size <= LARGEST_SEARCHED);
    let mut names_the_driver = false;
    for content in constants {
        names_the_driver |= search_constants(content, can_open_libraries, binary)?;
    }
    binary.runtime = match binary.needs.iter().find_map(|library| runtime_major(library)) {
        Some(major) => Runtime::Shared(major),
        None if has_fatbin || names_the_driver => {
            find_static_runtime(code)?.map_or(Runtime::None, Runtime::Static)
        }
        None => Runtime::None,
    };
    Ok(())
}

/// Reads everything except the GPU code and the strings.
pub fn parse_linking<'data>(data: impl ReadRef<'data>) -> object::Result<Binary> {
    let header = Header::parse(data)?;
    let cpu = cpu_of_header(object::bytes_of(header)).unwrap_or("other");
    let mut binary = Binary { cpu: Some(cpu.into()), ..Binary::default() };
    read_dynamic(&header.sections(LE, data)?, data, &mut binary)?;
    let segments = header.program_headers(LE, data)?;
    let interpreter = segments.iter().find(|segment| segment.p_type(LE) == elf::PT_INTERP);
    let is_program = binary.soname.is_none() && interpreter.is_some();
    binary.format = match header.e_type(LE) {
        elf::ET_REL => Format::ElfObject,
        elf::ET_DYN if !is_program => Format::ElfShared,
        _ => Format::ElfExecutable,
    };
    binary.interpreter = interpreter
        .filter(|_| binary.format == Format::ElfExecutable)
        .and_then(|segment| segment.interpreter(LE, data).ok()?)
        .map(|path| String::from_utf8_lossy(path).into_owned());
    Ok(binary)
}

pub fn symbols(data: &[u8]) -> object::Result<Symbols> {
    let table = Header::parse(data)?.sections(LE, data)?.symbols(LE, data, elf::SHT_DYNSYM)?;
    let mut symbols = Symbols::default();
    for symbol in table.iter() {
        let name = String::from_utf8_lossy(table.symbol_name(LE, symbol)?).into_owned();
        if !symbol.is_undefined(LE) {
            symbols.exported.insert(name);
        } else if !symbol.is_weak() {
            symbols.imported.insert(name);
        }
    }
    Ok(symbols)
}

/// Notes the CUDA functions that it imports, and returns whether it imports `dlopen`.
fn read_calls<'data, R: ReadRef<'data>>(
    sections: &Sections<'data, R>,
    data: R,
    binary: &mut Binary,
) -> object::Result<bool> {
    let table = sections.symbols(LE, data, elf::SHT_DYNSYM)?;
    let mut can_open_libraries = false;
    for symbol in table.iter().filter(|symbol| symbol.is_undefined(LE)) {
        let name = table.symbol_name(LE, symbol)?;
        // Qt, GLib and libltdl wrap `dlopen`.
        let openers =
            [&b"dlopen"[..], b"dlmopen", b"g_module_open", b"lt_dlopen", b"_ZN8QLibrary4load"];
        can_open_libraries |= openers.iter().any(|opener| name.starts_with(opener));
        if !symbol.is_weak() && (name.starts_with(b"cuda") || name.starts_with(b"nvrtc")) {
            binary.cuda_calls.push(String::from_utf8_lossy(name).into_owned());
        }
    }
    Ok(can_open_libraries)
}

fn parse_cubin(data: &[u8], base: u64) -> Result<Binary, Damage> {
    let (target, has_kernels) = cubin::target(data)
        .zip(cubin::has_kernels(data))
        .ok_or_else(|| Damage::at(base, "the cubin's symbols cannot be read"))?;
    let entries = vec![Entry::plain(Kind::Sass, target, None)];
    let module = Module {
        place: Place::Linked,
        offset: base,
        size: data.len() as u64,
        has_kernels,
        entries,
    };
    Ok(Binary {
        format: Format::Cubin,
        compiler: cubin::compiler(data),
        modules: vec![module],
        ..Binary::default()
    })
}

/// The processor of a 64-bit little-endian ELF file, from its first 20 bytes.
pub fn cpu_of_header(start: &[u8]) -> Option<&'static str> {
    if !start.starts_with(b"\x7fELF\x02\x01") {
        return None;
    }
    Some(match elf::Machine(u16::from_le_bytes(*start.get(18..)?.first_chunk()?)) {
        elf::EM_X86_64 => "x86_64",
        elf::EM_AARCH64 => "aarch64",
        elf::EM_PPC64 => "ppc64le",
        elf::EM_RISCV => "riscv64",
        _ => "other",
    })
}

fn read_dynamic<'data, R: ReadRef<'data>>(
    sections: &Sections<'data, R>,
    data: R,
    binary: &mut Binary,
) -> object::Result<()> {
    if let Some((entries, link)) = sections.dynamic(LE, data)? {
        let strings = sections.strings(LE, data, link)?;
        let mut rpath = None;
        let mut runpath = None;
        for entry in entries {
            let text =
                || entry.string(LE, strings).map(|text| String::from_utf8_lossy(text).into_owned());
            match entry.tag(LE) {
                elf::DT_NEEDED => binary.needs.push(text()?),
                elf::DT_SONAME => binary.soname = Some(text()?),
                elf::DT_RPATH => rpath = Some(text()?),
                elf::DT_RUNPATH => runpath = Some(text()?),
                _ => {}
            }
        }
        binary.is_rpath = runpath.is_none() && rpath.is_some();
        binary.runpath =
            runpath.or(rpath).iter().flat_map(|path| path.split(':')).map(String::from).collect();
    }
    if let Some((mut libraries, link)) = sections.gnu_verneed(LE, data)? {
        let strings = sections.strings(LE, data, link)?;
        while let Some((library, mut versions)) = libraries.next()? {
            let library = String::from_utf8_lossy(library.file(LE, strings)?);
            while let Some(version) = versions.next()? {
                let name = String::from_utf8_lossy(version.name(LE, strings)?);
                let is_weak = version.vna_flags.get(LE).0 & elf::VER_FLG_WEAK.0 != 0;
                match name.strip_prefix("GLIBC_") {
                    _ if is_weak => {}
                    Some("ABI_DT_RELR") => {
                        binary.glibc = binary.glibc.max(Some(PACKED_RELOCATIONS))
                    }
                    Some(number) => binary.glibc = binary.glibc.max(number.parse().ok()),
                    None => binary
                        .needed_versions
                        .entry(library.to_string())
                        .or_default()
                        .push(name.into()),
                }
            }
        }
    }
    if let Some((mut versions, link)) = sections.gnu_verdef(LE, data)? {
        let strings = sections.strings(LE, data, link)?;
        while let Some((_, mut names)) = versions.next()? {
            if let Some(name) = names.next()? {
                let name = String::from_utf8_lossy(name.name(LE, strings)?);
                binary.defined_versions.push(name.into());
            }
        }
    }
    Ok(())
}

/// Adds the GPU code and the library names in one section. Returns whether it names the driver's library.
fn search_constants(
    mut rest: Span,
    can_open_libraries: bool,
    binary: &mut Binary,
) -> Result<bool, Damage> {
    let before = binary.modules.len();
    fatbin::find_loose_modules(rest, binary)?;
    let mut texts = Vec::new();
    let mut functions = opened::NamedFunctions::default();
    let mut names_the_driver = false;
    while rest.size > 0 {
        let window = rest.first_window().view()?;
        let strings = if rest.fits_one_window() { &window } else { whole_strings(&window) };
        texts.extend(ptx::find_modules(strings, rest.offset));
        functions.search(strings);
        if can_open_libraries {
            opened::add_by_file_name(strings, binary);
        }
        names_the_driver |= memmem::find(strings, b"libcuda.so").is_some();
        rest = rest.after(strings.len() as u64);
    }
    opened::add_by_function(functions, binary);
    let loose = &binary.modules[before..];
    texts.retain(|text| {
        !loose
            .iter()
            .any(|module| (module.offset..module.offset + module.size).contains(&text.offset))
    });
    binary.modules.extend(texts);
    Ok(names_the_driver)
}

/// Leaves out the last string of a window, which may go on in the next one.
fn whole_strings(window: &[u8]) -> &[u8] {
    let after_nul = memchr::memrchr(0, window).map(|nul| nul + 1);
    // Rust's strings have no NUL between them.
    let before_ptx = || memmem::rfind(window, b".version").filter(|&start| start > 0);
    &window[..after_nul.or_else(before_ptx).unwrap_or(window.len())]
}

/// The CUDA major version in the name of libcudart. Other libraries do not show it: CUDA 13 also has libcusparse.so.12.
/// A wheel's own copy has a hash in its name, as in `libcudart-9335f6a2.so.12`.
fn runtime_major(library: &str) -> Option<u32> {
    let (stem, version) = library.split_once(".so.")?;
    let major = version.split('.').next()?.parse().ok()?;
    (stem.split('-').next()? == "libcudart").then_some(major)
}

fn find_static_runtime(code: &[Span]) -> Result<Option<Version>, Damage> {
    const PATTERN_SIZE: u64 = 8;
    let mut windows = code.iter().flat_map(|section| section.windows(PATTERN_SIZE));
    windows
        .find_map(|window| window.view().map(|code| static_runtime(&code)).transpose())
        .transpose()
}

/// The static runtime has no version string, but its `cudaRuntimeGetVersion` stores the number: `C7 07 <u32> 31 C0`.
fn static_runtime(code: &[u8]) -> Option<Version> {
    memmem::find_iter(code, &[0, 0, 0x31, 0xC0]).find_map(|tail| {
        let &[0xC7, 0x07, low, high] = code.get(tail.checked_sub(4)?..tail)? else { return None };
        let number = u32::from(u16::from_le_bytes([low, high]));
        ((11_000..15_000).contains(&number) && number % 10 == 0)
            .then(|| Version::from_cuda_api(number))
    })
}
