//! Reads a job file, and says what was probably meant where it is not one.

use std::io::Read;
use std::path::Path;

use super::settings::Settings;
use crate::util::os::slashed;
use crate::util::{Failure, Result, text};

pub const JOB_FILE: &str = "gpudeploy.toml";

/// Keys that are spelled nothing like what they mean, or that belong in a table.
const MEANT: [(&str, &str); 7] = [
    (
        "max_cost max_time save_time idle_limit linger",
        "put it in a table, as in budget = { max_cost = 5 }",
    ),
    (
        "type gpu_type gpus gpu_count count min_vram max_price pick",
        r#"put it in a table, as in gpu = { type = "L40S", count = 1 }"#,
    ),
    ("input inputs files data workdir", "did you mean `upload`?"),
    ("results artifacts download", "did you mean `output`?"),
    ("run cmd script entrypoint", "did you mean `command`?"),
    ("pip package dependencies", "did you mean `packages`, or `requirements`?"),
    ("build install prepare", "did you mean `setup`?"),
];

pub fn read_job_file(path: &Path) -> Result<Settings> {
    if let Some(command) = as_command(path) {
        return Err(Failure::input(
            format!("{} is a program, and not a job file", path.display()),
            format!("write --command {}", text::quote(&command)),
        ));
    }
    let written = text::read(path)?;
    // Taken as it is, it would rent a pod only to validate it.
    if written.trim().is_empty() {
        return Err(Failure::input(
            format!("{} is empty", path.display()),
            "write the job in it, or remove it",
        ));
    }
    text::parse_toml(&written, path).map_err(|failure| {
        let is_top_level = failure.message.contains("`command`");
        let is_typed = |key: &str| failure.message.contains(&format!("unknown field `{key}`"));
        match MEANT.iter().find(|(keys, _)| is_top_level && keys.split(' ').any(is_typed)) {
            Some((_, next)) => Failure { next: (*next).into(), ..failure },
            None => failure,
        }
    })
}

fn as_command(path: &Path) -> Option<String> {
    let mut start = [0; 4];
    // A pipe, as in `<(…)`, can be read only once.
    path.is_file().then(|| std::fs::File::open(path).ok())??.read_exact(&mut start).ok()?;
    match path.extension().and_then(|ending| ending.to_str()) {
        Some("toml") => None,
        Some("py") => Some(format!("python3 {}", slashed(path))),
        Some("sh") => Some(format!("sh {}", slashed(path))),
        _ => (start == object::elf::ELFMAG || start.starts_with(b"#!"))
            .then(|| slashed(&Path::new(".").join(path.strip_prefix(".").unwrap_or(path)))),
    }
}
