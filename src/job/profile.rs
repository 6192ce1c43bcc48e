//! Finds a tuning profile: a built-in one, or one of the user's own.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::catalog::Catalog;
use crate::catalog::sizing::Profile;
use crate::util::{Failure, OrFail, Result, text};

pub const PROFILE_VARIABLE: &str = "GPU_PROFILE";
const CUSTOM_FILE: &str = "custom_gpu_profiles.yaml";

#[derive(Deserialize)]
struct CustomFile {
    profiles: Option<BTreeMap<String, Profile>>,
}

/// With no name, returns the profile that changes nothing. `folder` is where the user's own file may be.
pub fn find(name: Option<&str>, folder: &Path, catalog: &Catalog) -> Result<Profile> {
    let Some(name) = name.map(str::trim).filter(|name| !name.is_empty()) else {
        return Ok(Profile::default());
    };
    let mut profiles = catalog.tuning.profiles.clone();
    let file = folder.join(CUSTOM_FILE);
    if file.exists() {
        let next = "correct that line; profiles go under `profiles:`, indented with plain spaces";
        let parsed = serde_saphyr::from_str::<Option<CustomFile>>(
            &text::read(&file)?.replace('\u{a0}', " "),
        )
        .map_err(|error| text::excerpt(&error.without_snippet().to_string()));
        profiles.extend(
            parsed
                .or_fail(file.display(), next)?
                .and_then(|custom| custom.profiles)
                .unwrap_or_default(),
        );
    }
    let normalized = |name: &str| name.to_lowercase().replace('-', "_");
    let found = profiles.get(name).or_else(|| {
        profiles
            .iter()
            .find(|(known, _)| normalized(known) == normalized(name))
            .map(|(_, profile)| profile)
    });
    match found {
        Some(profile)
            if profile.batch_size_multiplier.is_none_or(|factor| factor > 0.0 && factor <= 1e6) =>
        {
            Ok(profile.clone())
        }
        Some(_) => Err(Failure::input(
            format!("the batch_size_multiplier of `{name}` is not a positive number"),
            "correct it",
        )),
        None => {
            let next = format!(
                "use one of {}, or add it under `profiles:` in {CUSTOM_FILE}",
                text::join(profiles.keys(), ", ")
            );
            Err(Failure::input(format!("no profile is called `{}`", text::excerpt(name)), next))
        }
    }
}
