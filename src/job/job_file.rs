//! Reads a job file. If the file is something else, the error says what the user probably meant.

use std::io::Read;
use std::path::Path;

use super::settings::Settings;
use crate::util::os::slashed;
use crate::util::{Failure, Result, text};

pub const JOB_FILE: &str = "gpudeploy.toml";

/// Hints for wrong keys that a spelling suggestion cannot fix: other words for a key, and keys that belong in a table.
const KEY_HINTS: [(&str, &str); 7] = [
    (
        "max_cost max_time save_time idle_limit linger",
        "put it in a table, as in budget = { max_cost = 5 }",
    ),
    (
        "type gpu_type gpus gpu_count count min_vram max_price pick",
        r#"put it in a table, as in gpu = { type = "L40S", count = 1 }"#,
    ),
    ("input files data workdir", "did you mean `upload`, or the table `inputs`?"),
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
    // An empty job would rent a pod only to check it.
    if written.trim().is_empty() {
        return Err(Failure::input(
            format!("{} is empty", path.display()),
            "write the job in it, or remove it",
        ));
    }
    if let Some(format) = OtherFormat::detect(path, &written) {
        return Err(format.failure(path));
    }
    text::parse_toml(&written, path).map_err(|failure| {
        // The error lists the known keys of the table, and only the top level has `command`.
        let is_top_level = failure.message.contains("`command`");
        let is_unknown_key =
            |key: &str| failure.message.contains(&format!("unknown field `{key}`"));
        match KEY_HINTS.iter().find(|(keys, _)| is_top_level && keys.split(' ').any(is_unknown_key))
        {
            Some((_, next)) => Failure { next: (*next).into(), ..failure },
            None => failure,
        }
    })
}

/// The command that would run this file, if it is a program or a script.
fn as_command(path: &Path) -> Option<String> {
    let mut start = [0; 4];
    // A pipe, as in `<(…)`, can be read only once.
    if !path.is_file() {
        return None;
    }
    std::fs::File::open(path).ok()?.read_exact(&mut start).ok()?;
    match path.extension().and_then(|ending| ending.to_str()) {
        Some("toml") => None,
        Some("py") => Some(format!("python3 {}", slashed(path))),
        Some("sh") => Some(format!("sh {}", slashed(path))),
        _ => (start == object::elf::ELFMAG || start.starts_with(b"#!"))
            .then(|| slashed(&Path::new(".").join(path.strip_prefix(".").unwrap_or(path)))),
    }
}

/// A format that is often given in place of TOML.
#[derive(Clone, Copy, Debug, PartialEq)]
enum OtherFormat {
    Yaml,
    /// YAML that lists conda packages, such as an environment.yml.
    CondaEnvironment,
    Json,
}

impl OtherFormat {
    /// `None` for TOML, whatever the file's name, and for TOML with a mistake, which the parser explains better.
    fn detect(path: &Path, content: &str) -> Option<Self> {
        if content.parse::<toml::Table>().is_ok_and(|table| !table.is_empty()) {
            return None;
        }
        let has_ending =
            |ending| path.extension().is_some_and(|found| found.eq_ignore_ascii_case(ending));
        if has_ending("yaml") || has_ending("yml") || looks_like_yaml(content) {
            let is_conda = content.lines().any(|line| line.starts_with("dependencies:"));
            return Some(if is_conda { Self::CondaEnvironment } else { Self::Yaml });
        }
        (has_ending("json") || content.trim_start().starts_with('{')).then_some(Self::Json)
    }

    fn failure(self, path: &Path) -> Failure {
        let name = if self == Self::Json { "JSON" } else { "YAML" };
        let init = format!("run `gpudeploy init` to write a {JOB_FILE}");
        let next = match self {
            Self::CondaEnvironment => format!(
                "to install this conda environment, pass --requirements {}; or {init}",
                text::quote(&slashed(path))
            ),
            Self::Yaml | Self::Json => format!("{init}, then copy your settings into it"),
        };
        Failure::input(format!("{} is {name}, but job files are TOML", path.display()), next)
    }
}

/// Whether the text starts with `---` or `key:`, and has no top-level `key =`.
fn looks_like_yaml(content: &str) -> bool {
    let starts_with_key = |line: &str, separator: char| {
        let is_in_key = |c: char| c.is_alphanumeric() || "_-.".contains(c);
        line.starts_with(is_in_key)
            && line.trim_start_matches(is_in_key).trim_start().starts_with(separator)
    };
    let first =
        content.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    first.is_some_and(|line| line == "---" || starts_with_key(line, ':'))
        && !content.lines().any(|line| starts_with_key(line, '='))
}

#[cfg(test)]
mod tests {
    use super::OtherFormat::{CondaEnvironment, Json, Yaml};
    use super::*;

    #[test]
    fn yaml_and_json_are_known_by_name_or_content_and_toml_is_left_to_its_parser() {
        let cases = [
            ("sky.yaml", "run: python train.py", Some(Yaml)),
            ("SKY.YML", "- a list", Some(Yaml)),
            ("sky.yaml", "# only a comment", Some(Yaml)),
            ("job.toml", "# a job\n\nrun: |\n  A=1 python train.py", Some(Yaml)),
            ("job", "---\nname: a", Some(Yaml)),
            ("environment.yml", "name: a\ndependencies:\n  - numpy", Some(CondaEnvironment)),
            ("job.json", "[1, 2]", Some(Json)),
            ("job.toml", "\n{ \"command\": \"true\" }", Some(Json)),
            ("job.yaml", "command = 'true'", None),
            ("job.toml", "# only a comment", None),
            ("job.toml", "command = 'echo a: b", None),
            ("job.toml", "name: a\ncommand = 'true'", None),
        ];
        for (name, content, expected) in cases {
            assert_eq!(
                OtherFormat::detect(Path::new(name), content),
                expected,
                "{name}: {content}"
            );
        }
    }
}
