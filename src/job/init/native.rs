//! Drafts the job of a compiled program: one that is built here, or one that `setup` builds on the pod.

use std::path::Path;

use regex::Regex;

use super::{Draft, Folder};
use crate::catalog::Catalog;
use crate::cuda::Format;
use crate::inspect;
use crate::inspect::python::project::lookup;
use crate::util::os::slashed;
use crate::util::text::{self, quote};

/// Where build tools leave programs, the likeliest first.
const PROGRAM_FOLDERS: [&str; 6] =
    ["", "target/release", "build", "build/bin", "bin", "target/debug"];
const SOURCE_ENDINGS: [&str; 6] = [".cu", ".cpp", ".cc", ".cxx", ".c", ".rs"];
/// Text in a source file, such as a header's name, and the nvcc flags that the file then needs.
const LINK_FLAGS: [(&str, &str); 13] = [
    ("cublas_v2.h", "-lcublas"),
    ("cublasLt.h", "-lcublasLt"),
    ("cufft.h", "-lcufft"),
    ("curand.h", "-lcurand"),
    ("cusolverDn.h", "-lcusolver"),
    ("cusparse.h", "-lcusparse"),
    ("cudnn.h", "-lcudnn"),
    ("nccl.h", "-lnccl"),
    ("nvrtc.h", "-lnvrtc"),
    ("cuInit(", "-lcuda"),
    ("<zlib.h>", "-lz"),
    ("<png.h>", "-lpng"),
    ("omp.h", "-Xcompiler -fopenmp"),
];
/// CMake's build folder on the pod. It is not `build`, because an uploaded CMakeCache.txt from this machine would stop CMake.
const CMAKE_FOLDER: &str = "build-pod";
const MAX_SOURCES: usize = 200;

/// The first group that took part in each match.
fn captures(pattern: &str, text: &str) -> Vec<String> {
    let pattern = Regex::new(pattern).expect("the patterns are fixed");
    pattern
        .captures_iter(text)
        .filter_map(|found| Some(found.iter().skip(1).flatten().next()?.as_str().to_owned()))
        .collect()
}

fn sources(folder: &Folder) -> Vec<(&String, String)> {
    let files = folder
        .files
        .iter()
        .filter(|file| SOURCE_ENDINGS.iter().any(|ending| file.ends_with(ending)));
    files.take(MAX_SOURCES).filter_map(|file| Some((file, folder.text(file)?))).collect()
}

/// The literal paths that the sources open for writing.
fn written_paths(folder: &Folder) -> Vec<String> {
    let path = r#""([[:word:]][[:word:]./-]*)""#;
    let pattern = format!(
        r#"fopen\( *{path} *, *"[wa]|(?:ofstream(?: +[[:word:]]+)?|File::create|fs::write|stbi_write_[a-z]+)[({{] *{path}"#
    );
    let mut paths: Vec<String> =
        sources(folder).iter().flat_map(|(_, text)| captures(&pattern, text)).take(8).collect();
    paths.sort();
    paths.dedup();
    paths
}

/// Drafts a job for a program that is already built. With `uses_cuda`, it must have GPU code or a CUDA runtime of its own.
pub fn built_program(folder: &Folder, uses_cuda: bool) -> Option<Draft> {
    let is_program = |path: &Path| {
        inspect::map(path).is_ok_and(|data| data.starts_with(&object::elf::ELFMAG))
            && inspect::file(path).is_ok_and(|binary| {
                binary.format == Format::ElfExecutable && (binary.uses_cuda() || !uses_cuda)
            })
    };
    let program = PROGRAM_FOLDERS.iter().find_map(|name| {
        let mut paths: Vec<_> = std::fs::read_dir(folder.root.join(name))
            .ok()?
            .flatten()
            .map(|entry| entry.path())
            .collect();
        paths.sort();
        paths.into_iter().find(|path| {
            path.to_str().is_some() && !path.ends_with("micromamba") && is_program(path)
        })
    })?;
    let command = quote(&format!("./{}", slashed(program.strip_prefix(&folder.root).ok()?)));
    Some(Draft { command, output: written_paths(folder), ..Draft::default() })
}

/// Drafts a job whose `setup` builds the program on the pod.
pub fn from_source(folder: &Folder, catalog: &Catalog) -> Option<Draft> {
    let draft = cargo(folder)
        .or_else(|| cmake(folder))
        .or_else(|| make(folder))
        .or_else(|| nvcc(folder))?;
    let recipes = folder
        .files
        .iter()
        .filter(|file| file.ends_with("CMakeLists.txt"))
        .filter_map(|file| folder.text(file));
    let required = recipes.flat_map(|text| {
        captures(r"(?im)^\s*find_package\s*\(\s*([[:word:]]+)[^)]*REQUIRED", &text)
    });
    let included = sources(folder)
        .into_iter()
        .flat_map(|(_, text)| captures(r"(?m)^#include <([[:word:]./]+)>", &text));
    let mut apt: Vec<String> = required
        .chain(included)
        .filter_map(|name| catalog.tools.libraries.get(&name).cloned())
        .collect();
    apt.sort();
    apt.dedup();
    Some(Draft { apt, upload: vec![".".into()], output: written_paths(folder), ..draft })
}

fn built_by(setup: &[&str], program: &str) -> Draft {
    let script = if let [line] = setup { line.to_string() } else { setup.join("\n") + "\n" };
    Draft { setup: Some(script), command: quote(&format!("./{program}")), ..Draft::default() }
}

fn cargo(folder: &Folder) -> Option<Draft> {
    let manifests =
        folder.files.iter().filter_map(|file| Some((file.strip_suffix("Cargo.toml")?, file)));
    let program = |(place, file): (&str, &String)| {
        let manifest: toml::Table = text::read(&folder.root.join(file)).ok()?.parse().ok()?;
        let package = lookup(&manifest, &["package", "name"])?.as_str()?.to_owned();
        let declared = manifest
            .get("bin")
            .and_then(|programs| programs.get(0)?.get("name")?.as_str())
            .map(String::from);
        let in_bin = folder
            .files
            .iter()
            .find_map(|file| file.strip_prefix(&format!("{place}src/bin/"))?.strip_suffix(".rs"));
        let main = folder.root.join(place).join("src/main.rs").is_file().then(|| package.clone());
        let feature = if lookup(&manifest, &["features", "cuda"]).is_some() {
            " --features cuda"
        } else {
            ""
        };
        Some((package, declared.or(main).or(in_bin.map(String::from))?, feature))
    };
    let (package, name, feature) =
        manifests.filter(|_| folder.root.join("Cargo.toml").is_file()).find_map(program)?;
    let steps = [
        r#"export PATH="$HOME/.cargo/bin:$PATH""#,
        "command -v cargo || curl -sSf https://sh.rustup.rs | sh -s -- -y --profile minimal",
        &format!("cargo build --release -p {} --bin {}{feature}", quote(&package), quote(&name)),
    ];
    Some(built_by(&steps, &format!("target/release/{name}")))
}

fn cmake(folder: &Folder) -> Option<Draft> {
    let top = folder.text("CMakeLists.txt")?;
    let project = captures(r"(?im)^\s*project\s*\(\s*([[:word:].-]+)", &top)
        .into_iter()
        .next()
        .unwrap_or_default();
    let (name, text) =
        folder.files.iter().filter(|file| file.ends_with("CMakeLists.txt")).find_map(|file| {
            let text = folder
                .text(file)?
                .replace("${PROJECT_NAME}", &project)
                .replace("${CMAKE_PROJECT_NAME}", &project);
            let names =
                captures(r"(?im)^\s*(?:cuda_)?add_executable\s*\(\s*([[:word:].-]+)[\s)]", &text);
            Some((names.into_iter().min_by_key(|name| name.contains("test"))?, text))
        })?;
    let steps = [
        &*format!(
            r#"cmake -S . -B {CMAKE_FOLDER} -DCMAKE_BUILD_TYPE=Release -DCMAKE_CUDA_ARCHITECTURES="$CUDAARCHS" -DCMAKE_RUNTIME_OUTPUT_DIRECTORY="$PWD/{CMAKE_FOLDER}/bin""#
        ),
        &format!(r#"cmake --build {CMAKE_FOLDER} --parallel "$(nproc)" --target {name}"#),
    ];
    let mut draft = built_by(&steps, &format!("{CMAKE_FOLDER}/bin/{name}"));
    if [&top, &text]
        .iter()
        .any(|text| text.contains("RUNTIME_OUTPUT_DIRECTORY") || text.contains("OUTPUT_NAME"))
    {
        draft.warnings.push(format!(
            "CMakeLists.txt chooses where {name} is written: check the path in `command`"
        ));
    }
    Some(draft)
}

fn make(folder: &Folder) -> Option<Draft> {
    let mut text =
        folder.text("Makefile").or_else(|| folder.text("makefile"))?.replace("\r\n", "\n");
    if !text.to_lowercase().contains("nvcc") {
        return None;
    }
    let plain_variable = Regex::new(r"(?m)^([[:word:]]+) *[:?]?= *([[:word:]./-]+) *$")
        .expect("the pattern is fixed");
    for found in plain_variable.captures_iter(&text.clone()).take(100) {
        text = text.replace(&format!("$({})", &found[1]), &found[2]);
    }
    let is_program = |name: &String| {
        !["all", "clean", "run", "test", "build", "default", "install", "help"].contains(&&**name)
            && !name.contains('.')
    };
    let is_linked = |name: &String| {
        let recipe =
            captures(&format!(r"(?m)^{} *:.*\n((?:\t.*\n?)+)", regex::escape(name)), &text);
        recipe.iter().any(|recipe| recipe.contains("$@") || recipe.contains(&format!("-o {name}")))
    };
    let program = captures(r"(?m)^([[:word:]/-]+) *:[^=]", &text)
        .into_iter()
        .filter(is_program)
        .find(is_linked)?;
    // -B, since an uploaded object may be newer than its source and built for another GPU.
    let mut draft = built_by(&[&format!(r#"make -B -j "$(nproc)" {program}"#)], &program);
    if let Some(target) = captures(r"(sm_[0-9]+)", &text).first() {
        draft.warnings.push(format!(
            "the Makefile names {target}, which limits the choice of GPUs; write sm_$(CUDAARCHS) there to build for the pod's"
        ));
    }
    Some(draft)
}

fn nvcc(folder: &Folder) -> Option<Draft> {
    let all = sources(folder);
    let has_main = |text: &str| !captures(r"(?m)^\s*(?:int|auto)\s+(main)\s*\(", text).is_empty();
    let beside = |one: &str, other: &str| Path::new(one).parent() == Path::new(other).parent();
    let has_kernels_beside =
        |main: &str| all.iter().any(|(file, _)| file.ends_with(".cu") && beside(file, main));
    let mains = all.iter().filter(|(file, text)| {
        !file.ends_with(".rs") && has_main(text) && has_kernels_beside(file)
    });
    let (main, _) = mains.min_by_key(|(file, _)| {
        (file.matches('/').count(), !file.contains("main"), !file.ends_with(".cu"))
    })?;
    let is_included = |file: &str| {
        all.iter().any(|(_, text)| {
            text.contains(&format!("{}\"", file.rsplit('/').next().unwrap_or(file)))
        })
    };
    let is_part = |(file, text): &&(&String, String)| {
        file == main
            || (beside(file, main)
                || !main.contains('/') && file.starts_with("src/") && !file.ends_with(".rs"))
                && !has_main(text)
                && !is_included(file)
                && !text.contains("torch/")
    };
    let parts: Vec<_> = all.iter().filter(is_part).collect();
    let flags = LINK_FLAGS
        .iter()
        .filter(|(mark, _)| parts.iter().any(|(_, text)| text.contains(mark)))
        .map(|(_, flag)| format!(" {flag}"));
    let stem = Path::new(main).file_stem()?.to_str()?;
    let name = if folder.root.join(stem).is_dir() { format!("{stem}.out") } else { stem.into() };
    let include = if folder.root.join("include").is_dir() { " -Iinclude" } else { "" };
    let files = text::join(parts.iter().map(|(file, _)| quote(&format!("./{file}"))), " ");
    let line = format!(
        "nvcc -O3 -arch=sm_$CUDA_COMPUTE_CAP{include} -o {} {files}{}",
        quote(&name),
        flags.collect::<String>()
    );
    Some(built_by(&[&line], &name))
}
