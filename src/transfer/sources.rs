//! Which file a travelling name stands for, where that is not the one under the root.

use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

use super::names::is_glob;

pub struct Glob {
    pub matcher: GlobMatcher,
    /// The plain parts before it, and how many parts follow them.
    pub folder: String,
    pub depth: usize,
}

impl Glob {
    pub fn of(pattern: &str) -> Option<Self> {
        let parts: Vec<&str> = pattern.split('/').collect();
        let plain = parts.iter().position(|part| is_glob(part))?;
        let matcher =
            GlobBuilder::new(pattern).literal_separator(true).build().ok()?.compile_matcher();
        Some(Self { matcher, folder: parts[..plain].join("/"), depth: parts.len() - plain })
    }
}

/// Each place, with where it really is.
#[derive(Default)]
pub struct Sources(Vec<(String, PathBuf, Option<Glob>)>);

impl Sources {
    pub fn new(sources: impl IntoIterator<Item = (String, PathBuf)>) -> Self {
        Self(
            sources
                .into_iter()
                .map(|(place, source)| (place.clone(), source, Glob::of(&place)))
                .collect(),
        )
    }

    /// The nearest source that covers the name, and the rest of the name below it.
    pub fn find<'a>(&'a self, name: &'a Path) -> Option<(&'a Path, &'a Path)> {
        let covering = self.0.iter().filter_map(|(place, source, glob)| {
            let found = match (name.strip_prefix(place), glob) {
                (Ok(rest), _) => (source.as_path(), rest),
                (_, Some(glob)) if name.ancestors().any(|part| glob.matcher.is_match(part)) => {
                    (source.ancestors().nth(glob.depth)?, name.strip_prefix(&glob.folder).ok()?)
                }
                _ => return None,
            };
            Some((place.len(), found))
        });
        covering.max_by_key(|(length, _)| *length).map(|(_, found)| found)
    }
}
