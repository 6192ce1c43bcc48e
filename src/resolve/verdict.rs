//! Judges a whole program on one GPU and driver.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::binary::{Finding, judge_binary, release_of};
use super::device::{Device, Host, judge_host};
use super::package;
use super::reason::{Doubt, Reason};
use crate::catalog::Toolkits;
use crate::cuda::{Binary, Driver, Format, Version, library_stem};
use crate::util::{Cause, text};

/// Whether a program runs, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Runs,
    #[default]
    Unknown,
    /// Some of its GPU code does not load.
    Partly,
    Fails,
}

impl Outcome {
    pub fn word(self) -> &'static str {
        ["runs", "unknown", "partly", "fails"][self as usize]
    }
}

/// Whether a program runs on a GPU and driver, with the reason and the fix.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
    #[serde(rename = "verdict")]
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    pub reason: String,
    pub fix: Option<String>,
    /// The oldest driver that runs it with no compat libraries; `None` where no driver would.
    pub min_driver: Option<Driver>,
    pub notes: Vec<String>,
}

/// Something that stops a program, or may stop it, and how bad that is.
pub(super) type Problem = (Outcome, Reason);

/// The files that decide the verdict, each with what was found in it.
type JudgedFiles<'a> = Vec<(&'a Binary, Finding)>;

/// Decides whether the program runs on this GPU and driver.
pub fn judge(program: &[Binary], device: &Device, host: Host, toolkits: &Toolkits) -> Verdict {
    let toolkit = program.iter().filter_map(|binary| release_of(binary, toolkits)).max();
    let (driver, host_problem) = judge_host(device, host, toolkit, toolkits);
    let mut notes = notes(program, toolkits);
    let judged = judge_files(program, device, driver, toolkits, &mut notes);
    let compiler = runtime_compiler_need(program, toolkits);

    let subject = if let [only] = program { only.path.as_str() } else { "the program" };
    let mut problems: Vec<(&str, Problem)> = judged
        .iter()
        .filter_map(|(binary, finding)| Some((binary.path.as_str(), finding.problem.clone()?)))
        .collect();
    if judged.is_empty() {
        problems.push((subject, (Outcome::Unknown, Reason::Unsure(Doubt::NoGpuCode))));
    }
    if let Some((toolkit, needed)) =
        compiler.filter(|(_, needed)| driver.is_some_and(|driver| driver < *needed))
    {
        let doubt = Doubt::RuntimeCompiler { toolkit, driver: needed };
        problems.push((subject, (Outcome::Unknown, Reason::Unsure(doubt))));
    }
    problems.extend(host_problem.map(|problem| (subject, problem)));
    let worst =
        problems.into_iter().max_by_key(|(_, (outcome, reason))| (*outcome, priority(reason)));

    let min_driver = min_driver(&judged, device, compiler.map(|(_, driver)| driver));
    match worst {
        Some((file, (outcome, reason))) => {
            let (text, fix) = reason.explain(file, device, toolkits);
            let cause = Some(reason.cause());
            Verdict { outcome, cause, reason: text, fix: Some(fix), min_driver, notes }
        }
        None => {
            let reason = why_it_runs(program, &judged, &device.name);
            Verdict { outcome: Outcome::Runs, cause: None, reason, fix: None, min_driver, notes }
        }
    }
}

/// Judges each file that the program would load. Problems that do not change the verdict go to `notes`.
fn judge_files<'a>(
    program: &'a [Binary],
    device: &Device,
    driver: Option<Driver>,
    toolkits: &Toolkits,
    notes: &mut Vec<String>,
) -> JudgedFiles<'a> {
    let loaded =
        program.iter().filter(|binary| package::is_loaded(binary) && !binary.is_opened_only());
    let judged = loaded
        .filter_map(|binary| Some((binary, judge_binary(binary, device, driver, toolkits)?)))
        .collect();
    let mut judged = package::as_loaded(judged, toolkits);
    if let Some((plugin, finding)) = best_plugin(program, device, driver, toolkits) {
        // The program may work without the plugin, unless it has no other way to use the GPU.
        match finding.problem.as_ref().filter(|_| !judged.is_empty()) {
            Some((_, reason)) => notes.push(reason.explain(&plugin.path, device, toolkits).0),
            None => judged.push((plugin, finding)),
        }
    }
    for (binary, _) in judged.iter().filter(|(_, finding)| finding.other_variants > 0) {
        notes.push(format!(
            "{} also has kernels for particular other chips (such as sm_90a); a job that calls one of those fails",
            binary.file_name()
        ));
    }
    judged
}

/// Among equally bad problems, the highest is reported: what stops CUDA from starting, then what no driver fixes.
fn priority(reason: &Reason) -> u8 {
    match reason {
        Reason::NotCuda
        | Reason::CompatRefusesGpu
        | Reason::CompatIsStale { .. }
        | Reason::CompatRefusesBranch { .. } => 2,
        Reason::DriverTooOld { .. } | Reason::DriverTooNew { .. } => 0,
        _ => 1,
    }
}

/// The oldest driver that runs all the files on this GPU. `None` if no driver does.
fn min_driver(
    judged: &JudgedFiles,
    device: &Device,
    for_runtime_compiler: Option<Driver>,
) -> Option<Driver> {
    let for_files = judged.iter().filter_map(|(_, finding)| Some(finding.need?.driver)).max();
    let needed = for_files.max(for_runtime_compiler).max(device.first_driver);
    let fails_on_every_driver = |(outcome, reason): &Problem| {
        *outcome == Outcome::Fails && !matches!(reason, Reason::DriverTooOld { .. })
    };
    let can_run = device.capability.is_some()
        && !judged.iter().flat_map(|(_, finding)| &finding.problem).any(fails_on_every_driver);
    needed.filter(|needed| can_run && device.last_branch.is_none_or(|last| needed.branch <= last))
}

fn why_it_runs(program: &[Binary], judged: &JudgedFiles, gpu: &str) -> String {
    if let Some(files) = package::compiled_only_if_used(judged) {
        format!(
            "it has machine code for {gpu}; the driver compiles PTX in {files} only if the job uses that code"
        )
    } else if judged.iter().any(|(_, finding)| finding.compiled) {
        format!("the driver compiles its PTX for {gpu} at the first start, which takes time")
    } else if program.iter().any(|binary| binary.with_kernels().next().is_some()) {
        format!("it has machine code for {gpu}")
    } else {
        "it has no kernels of its own, and its CUDA runtime starts".to_owned()
    }
}

/// Of the libraries with kernels that the program opens at run time, the one that suits the GPU best.
fn best_plugin<'a>(
    program: &'a [Binary],
    device: &Device,
    driver: Option<Driver>,
    toolkits: &Toolkits,
) -> Option<(&'a Binary, Finding)> {
    let is_plugin = |binary: &&Binary| {
        binary.is_opened_only()
            && binary.with_kernels().next().is_some()
            && !toolkits.is_nvidia_library(binary.name())
    };
    (program.iter().filter(is_plugin))
        .filter_map(|binary| Some((binary, judge_binary(binary, device, driver, toolkits)?)))
        .min_by_key(|(_, finding)| finding.rank())
}

/// The release of the program's own NVRTC, and the oldest driver that reads the PTX which that NVRTC writes.
fn runtime_compiler_need(program: &[Binary], toolkits: &Toolkits) -> Option<(Version, Driver)> {
    let files = || program.iter().filter(|binary| !binary.is_packaged);
    let calls = |function: &str| {
        files().any(|binary| binary.cuda_calls.iter().any(|call| call == function))
    };
    if calls("nvrtcGetCUBIN") && !calls("nvrtcGetPTX") {
        return None;
    }
    let releases = files().filter_map(|binary| toolkits.nvrtc_release(binary));
    releases
        .filter_map(|release| {
            Some((release.cuda, toolkits.first_with_isa(release.ptx_isa)?.native))
        })
        .max()
}

fn notes(program: &[Binary], toolkits: &Toolkits) -> Vec<String> {
    let is_present =
        |library: &str| program.iter().any(|binary| binary.name().starts_with(library));
    let own = program.iter().filter(|binary| !toolkits.is_nvidia_library(binary.name()));
    let mut libraries: BTreeSet<&String> =
        program.iter().flat_map(|binary| &binary.needs).collect();
    for binary in own {
        let is_named = |stem: &&String| binary.opens.iter().any(|name| library_stem(name) == *stem);
        libraries.extend(
            binary.opens.iter().chain(binary.may_open.iter().filter(|stem| !is_named(stem))),
        );
    }
    let mut notes = Vec::new();
    for engine in program.iter().filter(|binary| binary.format == Format::TensorrtEngine) {
        notes.push(format!("{} is a TensorRT engine, which loads only on the architecture that built it: build it on the pod", engine.path));
    }
    let mut names =
        libraries.iter().map(|library| library.as_str()).chain(program.iter().map(Binary::name));
    if names.any(|name| toolkits.is_runtime_compiler(name)) {
        notes.push(
            "it may also compile kernels at run time (NVRTC or Triton), which cannot be seen here"
                .to_owned(),
        );
    }
    let unseen: Vec<_> = libraries
        .iter()
        .filter(|library| toolkits.is_self_selecting(library) && !is_present(library))
        .collect();
    if !unseen.is_empty() {
        notes.push(format!("not inspected: {}", text::join(unseen, ", ")));
    }
    notes
}
