//! Changes the GPU type in a job file, and leaves every other byte as it was.

use std::io::Write;
use std::path::Path;

use toml_edit::{DocumentMut, InlineTable, Item, Value};

use crate::util::{OrFail, Result, text};

/// `new_type` is a TOML value, or `None` to remove the type. Returns the new text, and the value that was there.
fn with_type(file: &str, new_type: Option<&str>) -> Result<(String, Option<String>), String> {
    let mut document: DocumentMut =
        file.parse().map_err(|error: toml_edit::TomlError| text::excerpt(error.message()))?;
    let gpu = document
        .entry("gpu")
        .or_insert(Item::Value(InlineTable::new().into()))
        .as_table_like_mut()
        .ok_or("`gpu` is not a table")?;
    let old = gpu.get("type").and_then(Item::as_value).cloned();
    match (
        new_type.map(str::parse::<Value>).transpose().map_err(|error| error.to_string())?,
        gpu.get_mut("type"),
        &old,
    ) {
        (Some(mut new), Some(slot), Some(old)) => {
            *new.decor_mut() = old.decor().clone();
            *slot = Item::Value(new);
        }
        (Some(new), ..) => drop(gpu.insert("type", Item::Value(new))),
        (None, ..) => drop(gpu.remove("type")),
    }
    if gpu.is_empty() && document["gpu"].is_inline_table() {
        document.remove("gpu");
    }
    Ok((document.to_string(), old.map(|old| old.decorated("", "").to_string())))
}

/// A change to a job file that is prepared, but not yet new_type.
pub struct Change {
    /// The old value of `gpu.type`, as TOML.
    pub before: Option<String>,
    content: Vec<u8>,
}

impl Change {
    /// Prepares to set `gpu.type` to this TOML value, or to remove it. The file keeps its encoding and line endings.
    pub fn of(path: &Path, new_type: Option<&str>) -> Result<Self> {
        let old = text::read(path)?;
        let bytes = std::fs::read(path).or_fail(path.display(), "check its permissions")?;
        let (mut new, before) =
            with_type(&old, new_type).or_fail(path.display(), "correct the file")?;
        if !old.ends_with('\n') {
            new.truncate(new.trim_end_matches('\n').len());
        }
        let new = if bytes.contains(&b'\r') { new.replace('\n', "\r\n") } else { new };
        let with_byte_order_mark = || format!("\u{feff}{new}");
        let content = match bytes[..] {
            [0xFF, 0xFE, ..] => {
                with_byte_order_mark().encode_utf16().flat_map(u16::to_le_bytes).collect()
            }
            [0xFE, 0xFF, ..] => {
                with_byte_order_mark().encode_utf16().flat_map(u16::to_be_bytes).collect()
            }
            [0xEF, 0xBB, 0xBF, ..] => with_byte_order_mark().into_bytes(),
            _ => new.into_bytes(),
        };
        Ok(Self { before, content })
    }

    /// Replaces the file in one step, so that a full disk cannot leave half a file.
    pub fn apply(&self, path: &Path) -> Result<()> {
        let replace = || -> std::io::Result<()> {
            let mut file =
                tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
            file.write_all(&self.content)?;
            file.as_file().set_permissions(path.metadata()?.permissions())?;
            file.as_file().sync_all()?;
            Ok(file.persist(path).map(drop)?)
        };
        replace().or_fail(
            format_args!("could not write {}", path.display()),
            "check the folder's permissions and free space",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_write_the_type_is_changed_and_comes_back_as_it_was() {
        let files = [
            "# why\ngpu = { type = 'A6000', count = 2 }  # two\n",
            "[gpu]\n# the old one\ntype   = [\n  \"A6000\", # first\n  \"A40\",\n] # both\n\n[metrics]\n",
            "gpu.type = \"A6000\" # dotted\nname = 'x'\n",
            "name = 'x' # no gpu\n\n[metrics]\nloss = {}\n",
            "[gpu]\ncount = 2\n",
        ];
        for file in files {
            let (adopted, before) = with_type(file, Some("\"L40S\"")).unwrap();
            assert_eq!(
                adopted.parse::<toml::Table>().unwrap()["gpu"]["type"].as_str(),
                Some("L40S"),
                "{adopted}"
            );
            assert_eq!(
                adopted.matches('#').count(),
                file.replace("# first", "").matches('#').count(),
                "{adopted}"
            );
            assert_eq!(with_type(&adopted, before.as_deref()).unwrap().0, file);
        }
    }
}
