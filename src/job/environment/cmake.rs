//! Which GPUs a CMakeLists.txt compiles for, whatever CMake's command line says.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use super::builds::{Build, nvcc_targets};
use crate::util::text;

const FLAG_VARIABLES: [&str; 2] = ["CMAKE_CUDA_FLAGS", "CUDA_NVCC_FLAGS"];
const ARCHITECTURES: &str = "CMAKE_CUDA_ARCHITECTURES";

/// The values that the file's variables are sure to end with. A part that depends on a condition is left out.
fn fixed_values(code: &str) -> BTreeMap<&str, String> {
    static COMMAND: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?m)^\s*([[:word:]]+)\s*\(\s*(APPEND\s+)?([[:word:]]*)([^)]*)")
            .expect("the pattern is fixed")
    });
    let mut values: BTreeMap<&str, String> = BTreeMap::new();
    let mut depth = 0_usize;
    for found in COMMAND.captures_iter(code) {
        let (name, rest) = (found.get(3).map_or("", |name| name.as_str()), &found[4]);
        let appends = found.get(2).is_some() || rest.contains(&format!("${{{name}}}"));
        match found[1].to_lowercase().as_str() {
            "if" | "foreach" | "while" | "function" | "macro" => depth += 1,
            end if end.starts_with("end") => depth = depth.saturating_sub(1),
            "set" | "unset" | "string" | "list" => {
                let value = values.entry(name).or_default();
                if !appends {
                    value.clear();
                }
                // The command line wins over a cached value.
                if depth == 0 && !rest.contains("CACHE") {
                    *value += &format!(" {rest}");
                }
            }
            _ => {}
        }
    }
    values
}

/// Reads a list such as `75;86-real`. Empty if any item, such as `native`, is not a fixed target.
fn architectures(value: &str) -> Vec<String> {
    let targets = |item: &str| {
        let (number, kinds) = match item.split_once('-') {
            None => (item, &["sm", "compute"][..]),
            Some((number, "real")) => (number, &["sm"][..]),
            Some((number, _)) => (number, &["compute"][..]),
        };
        number.trim_end_matches(['a', 'f']).parse::<u32>().ok()?;
        Some(kinds.iter().map(|kind| format!("{kind}_{number}")).collect::<Vec<_>>())
    };
    let items = value.split([' ', '\n', '\t', ';', '"']).filter(|item| !item.is_empty());
    items.map(targets).collect::<Option<Vec<_>>>().unwrap_or_default().concat()
}

pub fn read(file: &str) -> Build {
    let code = text::join(file.lines().filter_map(|line| line.split('#').next()), "\n");
    let values = fixed_values(&code);
    let flags = FLAG_VARIABLES.iter().filter_map(|name| values.get(name));
    let mut build = Build {
        some_targets: nvcc_targets(&text::join(flags, " ").replace([';', '\n'], " ")),
        ..Build::default()
    };
    let named = values
        .get(ARCHITECTURES)
        .filter(|_| code.matches("CUDA_ARCHITECTURES").count() == 1)
        .map(|value| architectures(value))
        .unwrap_or_default();
    let lower = code.to_lowercase();
    let may_add_more = ["add_subdirectory", "include(", "-arch", "-gencode"]
        .iter()
        .any(|word| lower.contains(word));
    if may_add_more { &mut build.some_targets } else { &mut build.targets }.extend(named);
    build
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_targets_that_are_sure_to_be_compiled_are_read() {
        // The file, all of its targets, and some of them.
        let cases = [
            ("set(CMAKE_CUDA_FLAGS \"-arch=sm_35 -g\")", "", "sm_35 compute_35"),
            (
                "SET(CUDA_NVCC_FLAGS ${CUDA_NVCC_FLAGS};-gencode arch=compute_30,code=sm_30)",
                "",
                "sm_30",
            ),
            ("string(APPEND CMAKE_CUDA_FLAGS \" -arch sm_35\")", "", "sm_35 compute_35"),
            ("set(CMAKE_CUDA_FLAGS -arch=sm_35)\nset(CMAKE_CUDA_FLAGS -O3)", "", ""),
            ("if(OLD)\n  set(CMAKE_CUDA_FLAGS -arch=sm_35)\nendif()", "", ""),
            ("# set(CMAKE_CUDA_FLAGS -arch=sm_35)", "", ""),
            ("set(CMAKE_CUDA_ARCHITECTURES \"80;90-real\")", "sm_80 compute_80 sm_90", ""),
            ("set(CMAKE_CUDA_ARCHITECTURES 35)\nadd_subdirectory(a)", "", "sm_35 compute_35"),
            ("set(CMAKE_CUDA_ARCHITECTURES 35 CACHE STRING \"\")", "", ""),
            ("set(CMAKE_CUDA_ARCHITECTURES native)", "", ""),
            (
                "if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)\nset(CMAKE_CUDA_ARCHITECTURES 35)\nendif()",
                "",
                "",
            ),
        ];
        for (file, all, some) in cases {
            let build = super::read(file);
            assert_eq!(
                [build.targets.join(" "), build.some_targets.join(" ")],
                [all, some],
                "{file}"
            );
        }
    }
}
