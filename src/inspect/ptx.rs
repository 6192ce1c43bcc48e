//! PTX as text: a `.ptx` file, or strings inside a program.

use std::sync::LazyLock;

use memchr::memmem;
use regex::bytes::Regex;

use super::Damage;
use crate::cuda::{Binary, Entry, Format, Kind, Module, Place};
use crate::util::text;

/// A module's header lies within this many bytes of its `.version`.
const HEADER_SPAN: usize = 1024;
/// A PTX file's header lies this close to its start.
pub const FILE_HEAD: usize = 64 << 10;

static HEADER: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?-u)\A\.version[ \t]+(\d+\.\d+)(?:\s|//[^\n]*\n|/\*[^*]*\*/)+\.target[ \t]+(?:\w+,[ \t]*)*?(?:sm|compute)_(\d+[af]?)";
    Regex::new(pattern).expect("the pattern is fixed")
});

/// White space and comments, and then the start of a statement that PTX allows outside a function.
/// A statement in the group `whole` has no `;` or `}` to end it.
static STATEMENT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?x-u)\A (?:\s | //[^\n]*\n | /\*(?s:.*?)\*/)* (?:
        (?<whole>
            \.version \s+ [\d.]+ | \.target \s+ \w+ (?:\s*,\s*\w+)* | \.address_size \s+ \d+
          | \.file \s+ \d+ (?:[\ \t]+ "[^"\n]*")+ (?:\s*,\s*\d+){0,2} | ;
        )
      | \.(?:visible|extern|weak|common|entry|func|global|const|shared|local|tex|section|pragma|alias) \s
    )"#;
    Regex::new(pattern).expect("the pattern is fixed")
});

pub fn has_kernels(code: &[u8]) -> bool {
    memmem::find(code, b".entry").is_some()
}

/// Tells from its first [`FILE_HEAD`] bytes whether a file is PTX.
pub fn is_file(head: &[u8]) -> Result<bool, Damage> {
    if matches!(head, [0xFF, 0xFE, b'/' | b'.', ..] | [0xFE, 0xFF, 0, b'/' | b'.', ..]) {
        let is_ptx =
            text::decode(head).is_ok_and(|head| !find_modules(head.as_bytes(), 0).is_empty());
        return if is_ptx {
            Err(Damage::at(0, "the PTX is saved as UTF-16, which the driver cannot read"))
        } else {
            Ok(false)
        };
    }
    let is_text = !head.contains(&0) || head.last() == Some(&0);
    Ok(is_text && !find_modules(head, 0).is_empty())
}

pub fn parse_file(data: &[u8]) -> Result<Binary, Damage> {
    let mut modules = find_modules(data, 0);
    // The driver gets the whole file, including any text after the last statement.
    if let [only] = modules.as_mut_slice() {
        let text = until_nul(&data[only.offset as usize..]);
        only.size = text.len() as u64;
        only.has_kernels = has_kernels(text);
    }
    let lines = data
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.trim_ascii_start().starts_with(b"//"));
    let depth: isize =
        lines.flatten().map(|&byte| isize::from(byte == b'{') - isize::from(byte == b'}')).sum();
    if depth > 0 {
        return Err(Damage::at(data.len() as u64, "the PTX ends inside a function"));
    }
    Ok(Binary { format: Format::Ptx, modules, ..Binary::default() })
}

/// Each module starts at its header, and ends before the next header or NUL.
pub fn find_modules(data: &[u8], offset: u64) -> Vec<Module> {
    let headers: Vec<(usize, Entry)> = memmem::find_iter(data, b".version")
        .filter_map(|start| {
            Some((start, header(&data[start..data.len().min(start + HEADER_SPAN)])?))
        })
        .collect();
    let limits = headers.iter().skip(1).map(|(start, _)| *start).chain([data.len()]);
    let module = |(&(start, entry), limit): (&(usize, Entry), usize)| {
        let text = until_nul(&data[start..limit]);
        let size = module_size(text);
        let has_kernels = has_kernels(&text[..size]);
        Module {
            place: Place::Text,
            offset: offset + start as u64,
            size: size as u64,
            has_kernels,
            entries: vec![entry],
        }
    };
    headers.iter().zip(limits).map(module).collect()
}

fn until_nul(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}

/// Rust's strings have no NUL, so other text may follow the module. It ends with its last statement.
fn module_size(text: &[u8]) -> usize {
    let mut size = end_of_statements(text, 0);
    // A kernel further on means that we stopped at a statement that we do not know.
    let rest = &text[size..];
    let last_kernel =
        memmem::rfind(rest, b"\n.visible .entry ").max(memmem::rfind(rest, b"\n.entry "));
    if let Some(kernel) = last_kernel {
        let end =
            memmem::find(&rest[kernel..], b"\n}").map_or(rest.len(), |brace| kernel + brace + 2);
        size = end_of_statements(text, size + end);
    }
    size
}

fn end_of_statements(text: &[u8], mut end: usize) -> usize {
    while let Some(found) = STATEMENT.captures(&text[end..]) {
        let start = end + found[0].len();
        match found.name("whole").map(|_| 0).or_else(|| rest_of_statement(&text[start..])) {
            Some(length) => end = start + length,
            None => break,
        }
    }
    end
}

/// The length up to the `;` or `}` that ends a statement.
fn rest_of_statement(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    let mut depth = 0_usize;
    loop {
        let skip_past = |end: &[u8]| Some(1 + memmem::find(&text[at + 1..], end)? + end.len());
        at += match &text[at..] {
            [] => return None,
            [b';', ..] if depth == 0 => return Some(at + 1),
            [b'}', ..] if depth <= 1 => return Some(at + 1),
            [b'"', ..] => skip_past(b"\"")?,
            [b'/', b'/', ..] => skip_past(b"\n")?,
            [b'/', b'*', ..] => skip_past(b"*/")?,
            [byte, ..] => {
                depth = depth + usize::from(*byte == b'{') - usize::from(*byte == b'}');
                1
            }
        };
    }
}

fn header(text: &[u8]) -> Option<Entry> {
    let (_, [isa, target]) = HEADER.captures(text)?.extract();
    let isa = str::from_utf8(isa).ok()?.parse().ok()?;
    Some(Entry::plain(Kind::Ptx, str::from_utf8(target).ok()?.parse().ok()?, Some(isa)))
}
