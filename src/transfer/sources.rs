//! Maps the names of transferred files to their real paths, for files that are not under the root folder.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

use super::names::is_glob;

/// A compiled pattern with wildcards.
pub struct Glob {
    pub matcher: GlobMatcher,
    /// The parts of the pattern before the first one with a wildcard.
    pub folder: String,
    /// The number of parts after `folder`.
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

/// Returns a test of whether a name is one of these patterns, or is in a folder that is.
pub fn is_under(patterns: &[String]) -> impl Fn(&str) -> bool {
    let globs: Vec<Glob> = patterns.iter().filter_map(|pattern| Glob::of(pattern)).collect();
    move |name| {
        Path::new(name).ancestors().any(|part| {
            patterns.iter().any(|pattern| Path::new(pattern) == part)
                || globs.iter().any(|glob| glob.matcher.is_match(part))
        })
    }
}

/// A map from transfer names to real paths.
#[derive(Default)]
pub struct Sources {
    places: HashMap<PathBuf, PathBuf>,
    globs: Vec<(Glob, PathBuf)>,
}

impl Sources {
    pub fn new(sources: impl IntoIterator<Item = (String, PathBuf)>) -> Self {
        let mut all = Self::default();
        for (place, source) in sources {
            all.globs.extend(Glob::of(&place).map(|glob| (glob, source.clone())));
            all.places.insert(place.into(), source);
        }
        all
    }

    /// The nearest source that covers the name, and the rest of the name below it.
    pub fn find<'a>(&'a self, name: &'a Path) -> Option<(&'a Path, &'a Path)> {
        name.ancestors().find_map(|place| {
            let is_match = |glob: &Glob| {
                Path::new(&glob.folder) == place
                    && name.ancestors().any(|part| glob.matcher.is_match(part))
            };
            let by_glob = self
                .globs
                .iter()
                .find(|(glob, _)| is_match(glob))
                .and_then(|(glob, source)| source.ancestors().nth(glob.depth));
            Some((
                by_glob.or(self.places.get(place).map(PathBuf::as_path))?,
                name.strip_prefix(place).ok()?,
            ))
        })
    }
}
