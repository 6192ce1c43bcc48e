//! The direction of imports, and the other rules of docs/architecture.md that the compiler does not check.

use std::path::{Path, PathBuf};

use regex::Regex;

/// From the top down. A module may import from its own row and from lower ones.
const LAYERS: [&[&str]; 12] = [
    &["cli", "fuzz", "replay"],
    &["workflow"],
    &["run"],
    &["ledger"],
    &["job"],
    &["export"],
    &["provider"],
    &["agent"],
    &["protocol"],
    &["inspect", "device", "transfer", "bench"],
    &["checks", "resolve", "compare", "size", "diagnose", "monitor", "cluster"],
    &["catalog", "cuda", "util"],
];

/// The command line, and code whose standard streams are read by gpudeploy or a test and not by the user.
const MAY_PRINT: [&str; 8] = [
    "cli/",
    "agent/",
    "provider/self_hosted/relay.rs",
    "provider/rehearsal/process.rs",
    "run/simulation/",
    "replay.rs",
    // These only hand our streams to a child, or keep them from one.
    "provider/rehearsal/engine.rs",
    "util/os/windows.rs",
];

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// Fails with the file and line of each match of `pattern` that `is_allowed` refuses. Unit tests and comments are exempt.
fn forbid(pattern: &str, is_allowed: impl Fn(&str, &regex::Captures) -> bool) {
    let pattern = Regex::new(pattern).unwrap();
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut matches = 0;
    let mut broken = Vec::new();
    for path in files_in(&root) {
        let file = path.strip_prefix(&root).unwrap().to_string_lossy().replace('\\', "/");
        if !file.ends_with(".rs") || file.ends_with("tests.rs") {
            continue;
        }
        let source = std::fs::read_to_string(&path).unwrap();
        let lines = source.lines().take_while(|line| !line.ends_with("mod tests {")).enumerate();
        for (index, line) in lines.filter(|(_, line)| !line.trim_start().starts_with("//")) {
            for found in pattern.captures_iter(line) {
                matches += 1;
                if !is_allowed(&file, &found) {
                    broken.push(format!("src/{file}:{}: {}", index + 1, line.trim()));
                }
            }
        }
    }
    assert!(matches > 0, "the pattern matches nothing, so it checks nothing");
    assert!(broken.is_empty(), "\n{}", broken.join("\n"));
}

fn row_of(module: &str) -> usize {
    let row = LAYERS.iter().position(|row| row.contains(&module));
    row.unwrap_or_else(|| {
        panic!("add `{module}` to LAYERS, and import one module in each `use crate::`")
    })
}

#[test]
fn modules_import_only_from_their_own_layer_or_a_lower_one() {
    forbid(r"\bcrate::(\w+|\{)", |file, found| {
        row_of(file.split(['/', '.']).next().unwrap()) <= row_of(&found[1])
    });
}

#[test]
fn only_the_registry_names_a_providers_folder() {
    forbid(r"(?:provider::|super::|&)(runpod|vast|ssh|slurm)::", |file, found| {
        // `cluster` has a parser of its own called `slurm`.
        !file.starts_with("provider/") && !found[0].starts_with("provider")
            || file == "provider/registry.rs"
            || file.starts_with(&format!("provider/{}/", &found[1]))
    });
}

#[test]
fn no_code_outside_a_providers_folder_has_a_providers_name_to_branch_on() {
    forbid(r#""(runpod|vast|local|slurm|ssh://)""#, |file, found| {
        let folder = if matches!(&found[1], "local" | "ssh://") { "ssh" } else { &found[1] };
        file.starts_with(&format!("provider/{folder}/"))
    });
}

#[test]
fn nothing_below_the_command_line_prints() {
    forbid(r"\be?print(ln)?!|\bio::std(out|err)\(|Term::std", |file, _| {
        MAY_PRINT.iter().any(|start| file.starts_with(start))
    });
}
