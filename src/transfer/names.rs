//! Names that travel: relative, and never able to leave the folder that they land in.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use super::{Moved, TransferError};
use crate::basics::text;

/// Bytes that are not UTF-8 travel as private-use characters from here up, so that such a file is not lost.
const ESCAPES: u32 = 0xF700;

fn escaped_byte(c: char) -> Option<u8> {
    u32::from(c)
        .checked_sub(ESCAPES)
        .and_then(|byte| u8::try_from(byte).ok())
        .filter(|byte| *byte >= 0x80)
}

pub fn to_name(path: &Path) -> String {
    let escape = |byte: &u8| char::from_u32(ESCAPES + u32::from(*byte)).unwrap_or_default();
    let mut name = String::new();
    for chunk in path.as_os_str().as_bytes().utf8_chunks() {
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
pub fn to_path(name: &str) -> Moved<PathBuf> {
    if name.contains('\0') || name.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err(TransferError::Failed(format!(
            "the name `{}` is not a plain relative path",
            text::excerpt(name)
        )));
    }
    let mut bytes = Vec::with_capacity(name.len());
    for c in name.chars() {
        match escaped_byte(c) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    Ok(OsString::from_vec(bytes).into())
}

/// Where a path that the user gave lands on the other side: a relative one keeps its place, and
/// any other goes by its last part, or a glob from its last plain one. The folder itself is the empty name.
pub fn place_of(path: &str) -> String {
    let path = Path::new(path);
    let stays_inside =
        path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    let parts: Vec<_> =
        path.components().filter(|part| matches!(part, Component::Normal(_))).collect();
    let first = match parts.iter().position(|part| is_glob(&part.as_os_str().to_string_lossy())) {
        _ if stays_inside => 0,
        Some(glob) => glob.saturating_sub(1),
        None => parts.len() - usize::from(path.file_name().is_some()),
    };
    to_name(&parts[first..].iter().collect::<PathBuf>())
}

pub fn is_glob(part: &str) -> bool {
    part.contains(['*', '?', '[', '{'])
}
