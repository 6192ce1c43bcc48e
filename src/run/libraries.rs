//! Finds the shared libraries that a job's programs need, and adds them to the uploads.

use std::path::Path;

use super::programs::{Cargo, reader, tidy};
use super::settings::Settings;
use crate::basics::os::slashed;
use crate::basics::{OrFail, Result};
use crate::catalog::Catalog;
use crate::transfer::Listing;

impl Cargo {
    /// Adds the libraries that the programs need: those beside them by `$ORIGIN`, and those among the uploads.
    pub fn add_libraries(
        &mut self,
        _settings: &Settings,
        _force: bool,
        _catalog: &Catalog,
    ) -> Result<Listing> {
        let (mut listing, mut next) = (self.list()?, 0);
        while let Some((binary, (place, source))) =
            self.binaries.get(next).cloned().zip(self.inspect.get(next).cloned())
        {
            next += 1;
            for library in &binary.needs {
                let origins = binary.runpath.iter().filter_map(|folder| {
                    folder.strip_prefix("$ORIGIN").or(folder.strip_prefix("${ORIGIN}"))
                });
                let beside = |file: &Path, folder: &str| {
                    tidy(&file.with_file_name(format!(".{folder}/{library}")))
                };
                let found = origins
                    .map(|folder| (beside(Path::new(&place), folder), beside(&source, folder)))
                    .find(|(place, source)| source.is_file() && !place.starts_with(".."));
                if let Some((place, source)) = found {
                    let place = slashed(&place);
                    if self.read(&place, &source)? && !place.starts_with('/') {
                        self.uploads.push((place, source));
                        listing = self.list()?;
                    }
                } else if let Some(entry) = listing
                    .entries
                    .iter()
                    .find(|entry| entry.path.rsplit('/').next() == Some(library))
                {
                    self.read(
                        &entry.path,
                        &reader(&self.uploads)
                            .source_of(&entry.path)
                            .or_fail(&entry.path, "rename the file")?,
                    )?;
                }
            }
        }
        Ok(listing)
    }
}
