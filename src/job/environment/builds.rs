//! What a build command reads, and which GPUs it compiles for.

use super::cmake;
use super::files::Files;
use super::steps::Step;
use crate::util::text;

const COMPILERS: [&str; 6] = ["nvcc", "gcc", "g++", "cc", "c++", "gfortran"];
const SOURCE_ENDINGS: [&str; 6] = [".cu", ".c", ".cc", ".cpp", ".cxx", ".f90"];
/// With any of these, a Makefile's targets may depend on the machine.
const MAKEFILE_LOGIC: [&str; 7] =
    ["ifeq", "ifneq", "ifdef", "ifndef", "native", "$(shell", "include "];

/// What is known about one build command, such as `nvcc` or `make`.
#[derive(Default)]
pub struct Build {
    /// The places of files that it cannot start without.
    pub inputs: Vec<String>,
    /// The GPU architectures that it compiles for, such as `sm_90`. Empty if they are unknown.
    pub targets: Vec<String>,
    /// Targets that it compiles for, beside others that are unknown.
    pub some_targets: Vec<String>,
    /// A toolkit that it names by its path, such as `/usr/local/cuda-11.8`.
    pub toolkit: Option<String>,
    /// The shell lines of the targets that make is asked for.
    pub recipe: String,
}

/// `None` for a command that builds nothing.
pub fn read(step: &Step, name: &str, words: &[&str], files: &Files) -> Option<Build> {
    let after = |flag: &str| words.windows(2).find(|pair| pair[0] == flag).map(|pair| pair[1]);
    let is_all_known = words.len() == step.words.len();
    let place = |folder: &str, file: &str| step.shell.place_of(&format!("{folder}/{file}"));
    match name {
        _ if COMPILERS.contains(&name) => {
            let sources = words.iter().filter(|word| {
                !word.starts_with('-') && SOURCE_ENDINGS.iter().any(|ending| word.ends_with(ending))
            });
            let inputs = sources.filter_map(|source| step.shell.place_of(source)).collect();
            Some(Build { inputs, targets: nvcc_targets(&words.join(" ")), ..Build::default() })
        }
        "cmake" => {
            let has_list = |folder: &&str| {
                place(folder, "CMakeLists.txt").is_some_and(|list| files.file(&list).is_some())
            };
            let configures =
                !words.iter().any(|word| ["--build", "--install", "-E", "-P"].contains(word));
            let source =
                after("-S").or(words[1..].iter().copied().find(has_list).filter(|_| configures));
            let list = source.and_then(|folder| place(folder, "CMakeLists.txt"));
            let text = list.as_ref().and_then(|list| text::read(&files.file(list)?).ok());
            Some(Build { inputs: Vec::from_iter(list), ..cmake::read(&text.unwrap_or_default()) })
        }
        "make" if !words.iter().any(|word| word.starts_with("-f") || word.starts_with("--")) => {
            let folder = after("-C").unwrap_or(".");
            let names = ["GNUmakefile", "makefile", "Makefile"]
                .into_iter()
                .filter_map(|name| place(folder, name));
            let makefile = names.into_iter().find(|place| files.file(place).is_some());
            let Some(makefile) = makefile else {
                // With a target, make may have a rule of its own.
                let has_target = words[1..]
                    .iter()
                    .any(|word| !word.starts_with('-') && word.parse::<u32>().is_err());
                return Some(Build {
                    inputs: place(folder, "Makefile")
                        .filter(|_| is_all_known && !has_target)
                        .into_iter()
                        .collect(),
                    ..Build::default()
                });
            };
            let is_overridden = words.iter().any(|word| word.contains('='))
                || step.words.iter().skip(1).any(Option::is_none) && !words.contains(&"-j");
            let text =
                files.file(&makefile).and_then(|file| text::read(&file).ok()).unwrap_or_default();
            let recipe = recipes(&text, if folder == "." { &words[1..] } else { &[] });
            let fixed = of_makefile(if is_overridden { "" } else { &text }, |name| {
                step.shell.variables.contains_key(name)
            });
            Some(Build { inputs: vec![makefile], recipe, ..fixed })
        }
        _ => None,
    }
}

fn recipes(makefile: &str, targets: &[&str]) -> String {
    let recipe = |target: &&str| {
        let rule = format!("{target}:");
        let lines = makefile.lines().skip_while(move |line| !line.starts_with(&rule)).skip(1);
        lines
            .map_while(|line| line.strip_prefix('\t'))
            .map(|line| line.trim_start_matches(['@', '-']))
    };
    text::join(targets.iter().flat_map(recipe), "\n")
}

/// Reads the targets and toolkit of a Makefile, if they are fixed. `is_set` says whether the environment has a variable.
fn of_makefile(makefile: &str, is_set: impl Fn(&str) -> bool) -> Build {
    let lines: Vec<&str> = makefile.lines().filter_map(|line| line.split('#').next()).collect();
    let is_replaced =
        |line: &&str| line.split_once("?=").is_some_and(|(name, _)| is_set(name.trim()));
    let text = lines.join(" ");
    if MAKEFILE_LOGIC.iter().any(|word| text.contains(word))
        || text.contains("sm_$")
        || lines.iter().any(is_replaced)
    {
        return Build::default();
    }
    let toolkit = text.split_once("/usr/local/cuda-").map(|(_, rest)| {
        format!(
            "/usr/local/cuda-{}",
            rest.split(|c: char| !c.is_ascii_digit() && c != '.').next().unwrap_or_default()
        )
    });
    // A target in a variable may be given to -arch, which also embeds PTX.
    let has_variable_arch = text.contains("-arch=$") || text.contains("-arch $");
    let mut targets = nvcc_targets(&text);
    if has_variable_arch {
        let as_ptx: Vec<String> =
            targets.iter().map(|target| target.replace("sm_", "compute_")).collect();
        targets.extend(as_ptx);
    }
    Build { targets, toolkit, ..Build::default() }
}

/// Reads `-arch=sm_90` and `-gencode arch=compute_90,code=sm_90`. The first also embeds PTX.
pub fn nvcc_targets(line: &str) -> Vec<String> {
    let parts: Vec<&str> = line
        .split([' ', '\t', '=', ',', '[', ']', '"', '\\'])
        .filter(|part| !part.is_empty())
        .collect();
    let is_target = |word: &str| {
        let number = word.strip_prefix("sm_").or(word.strip_prefix("compute_"));
        number.is_some_and(|number| number.trim_end_matches(['a', 'f']).parse::<u32>().is_ok())
    };
    let mut targets = Vec::new();
    for pair in parts.windows(2).filter(|pair| is_target(pair[1]) && pair[0] != "arch") {
        targets.push(pair[1].to_owned());
        if ["-arch", "--gpu-architecture"].contains(&pair[0]) {
            targets.push(pair[1].replace("sm_", "compute_"));
        }
    }
    targets
}
