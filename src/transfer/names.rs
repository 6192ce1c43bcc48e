//! The names under which files are transferred. They are relative, and can never point outside the target folder.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use super::{Entry, TransferError, TransferResult, Unsaved};
use crate::util::{os, text};

/// Bytes that are not UTF-8 are sent as private-use characters from this one up, so that such a file is not lost.
const ESCAPES: u32 = 0xF700;

fn escaped_byte(c: char) -> Option<u8> {
    u32::from(c)
        .checked_sub(ESCAPES)
        .and_then(|byte| u8::try_from(byte).ok())
        .filter(|byte| *byte >= 0x80)
}

pub fn to_name(path: &Path) -> String {
    if cfg!(windows) {
        return from_windows(&os::slashed(path));
    }
    let escape = |byte: &u8| char::from_u32(ESCAPES + u32::from(*byte)).unwrap_or_default();
    let mut name = String::new();
    for chunk in path.as_os_str().as_encoded_bytes().utf8_chunks() {
        for c in chunk.valid().chars() {
            match escaped_byte(c) {
                Some(_) => name.extend(c.to_string().as_bytes().iter().map(escape)),
                None => name.push(c),
            }
        }
        name.extend(chunk.invalid().iter().map(escape));
    }
    name
}

/// Refuses any name that could point outside its folder.
pub fn to_path(name: &str) -> TransferResult<PathBuf> {
    if name.contains('\0') || name.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err(TransferError::Failed(format!(
            "the name `{}` is not a plain relative path",
            text::excerpt(name)
        )));
    }
    if cfg!(windows) {
        return Ok(name.split('/').map(for_windows).collect());
    }
    let mut bytes = Vec::with_capacity(name.len());
    for c in name.chars() {
        match escaped_byte(c) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    Ok(os::os_string(bytes).into())
}

/// What Windows forbids in a name is stored as the private-use character that WSL and Cygwin have for it.
const WINDOWS_ESCAPES: u32 = 0xF000;

/// Escapes one part of a name. Unescaped, `a\..\..\b`, `c:b` or `nul` would not be a file in its folder.
fn for_windows(part: &str) -> String {
    let stem = part.split('.').next().unwrap_or_default().trim_end().to_uppercase();
    let is_device = ["CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"].contains(&stem.as_str())
        || stem.chars().count() == 4
            && ["COM", "LPT"].iter().any(|port| {
                stem.strip_prefix(port).is_some_and(|rest| rest.starts_with(char::is_numeric))
            });
    let escape = |(at, c): (usize, char)| {
        let is_forbidden = c < ' '
            || r#"\<>:"|?*"#.contains(c)
            || at == 0 && is_device
            || at + 1 == part.len() && ". ".contains(c);
        char::from_u32(WINDOWS_ESCAPES + u32::from(c)).filter(|_| is_forbidden).unwrap_or(c)
    };
    part.char_indices().map(escape).collect()
}

fn from_windows(name: &str) -> String {
    let plain = |c: char| {
        char::from_u32(u32::from(c).checked_sub(WINDOWS_ESCAPES)?)
            .filter(|c| c.is_ascii() && !"\0/".contains(*c))
    };
    name.chars().map(|c| plain(c).unwrap_or(c)).collect()
}

/// Removes and returns the files that would overwrite earlier ones on a disk that ignores case.
pub fn take_case_clashes(entries: &mut Vec<Entry>) -> Vec<Unsaved> {
    let mut first = HashMap::new();
    let mut clashes = Vec::new();
    entries.retain(|entry| {
        let (earlier, is_dir) =
            first.entry(entry.path.to_lowercase()).or_insert((entry.path.clone(), entry.is_dir));
        let is_distinct = *earlier == entry.path || *is_dir && entry.is_dir;
        if !is_distinct {
            clashes.push(Unsaved {
                path: entry.path.clone(),
                why: format!(
                    "this disk ignores case, so it would overwrite {earlier}; rename it with `gpudeploy exec`"
                ),
            });
        }
        is_distinct
    });
    clashes
}

/// The name on the other side for a path that the user gave. A path inside the current folder keeps its name. Any other
/// path keeps only its last part or, for a glob, starts at the part before its first wildcard. The current folder
/// itself has the empty name.
pub fn place_of(path: &str) -> String {
    let path = Path::new(path);
    let parts: Vec<_> =
        path.components().filter(|part| matches!(part, Component::Normal(_))).collect();
    let first = match parts.iter().position(|part| is_glob(&part.as_os_str().to_string_lossy())) {
        _ if stays_inside(path) => 0,
        Some(glob) => glob.saturating_sub(1),
        None => parts.len() - usize::from(path.file_name().is_some()),
    };
    to_name(&parts[first..].iter().collect::<PathBuf>())
}

/// Whether a path is relative, and has no `..`.
pub fn stays_inside(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

pub fn is_glob(part: &str) -> bool {
    part.contains(['*', '?', '[', '{'])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_name_that_windows_forbids_is_escaped_and_restored() {
        for part in
            [r"a\..\..\b", "12:30:00", "c:x", "nul", "Con.txt", "com1", ".. ", "end.", "why?\n"]
        {
            let escaped = for_windows(part);
            assert!(
                escaped != part && !escaped.contains(['\\', ':']) && !escaped.ends_with(['.', ' ']),
                "{part}"
            );
            assert_eq!(from_windows(&escaped), part);
        }
        for part in ["model.pt", ".hidden", "console", "comb", "é [1]"] {
            assert_eq!(for_windows(part), part);
        }
    }

    #[test]
    fn only_files_that_differ_by_case_alone_clash() {
        let entry = |path: &str| Entry {
            path: path.into(),
            is_dir: !path.contains('.'),
            ..Entry::default()
        };
        let mut entries = ["A", "A/x.pt", "a", "a/x.pt", "a/y.pt"].map(entry).to_vec();
        let clashes = take_case_clashes(&mut entries);
        assert_eq!((clashes.len(), clashes[0].path.as_str(), entries.len()), (1, "a/x.pt", 4));
    }

    proptest! {
        #![proptest_config(crate::util::property_config())]

        #[cfg(unix)]
        #[test]
        fn any_file_name_survives_the_transfer(
            text in "[a.é\u{f77f}-\u{f781}\u{f7ff}]{0,4}",
            raw in prop::collection::vec(b'0'..=255, 1..8),
        ) {
            let path = PathBuf::from(os::os_string([text.as_bytes(), &raw].concat()));
            prop_assert_eq!(to_path(&to_name(&path)), Ok(path));
        }

        #[test]
        fn an_accepted_name_stays_inside_its_folder(name in r"(\.\.|\.|/|\\|c:|a|\x{f72e}|\x{f72f}){0,6}") {
            if let Ok(path) = to_path(&name) {
                prop_assert!(path.components().all(|part| matches!(part, Component::Normal(_))));
            }
        }

        #[test]
        fn a_name_that_is_escaped_for_windows_is_restored(part in r"[\x01-\x2e0-~é]{1,8}") {
            prop_assert_eq!(from_windows(&for_windows(&part)), part);
        }
    }
}
