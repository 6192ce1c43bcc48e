//! Judges a whole program on one GPU and driver.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::fit::{Fit, Need, fit};
use super::package;
use super::reason::{Doubt, Reason, Why};
use crate::catalog::{Gpu, Toolkits};
use crate::cuda::{
    Binary, Driver, Entry, Format, Kind, Module, Place, Runtime, Version, library_stem,
};
use crate::util::Cause;
use crate::util::text;

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Runs,
    Unknown,
    Partly,
    Fails,
}

impl Outcome {
    pub fn word(self) -> &'static str {
        ["runs", "unknown", "partly", "fails"][self as usize]
    }
}

#[derive(Clone, Debug)]
pub struct Device {
    pub name: String,
    pub capability: Option<Version>,
    pub first_driver: Option<Driver>,
    pub last_branch: Option<u32>,
    pub forward_compat: Option<bool>,
    /// The processor of its hosts, where known.
    pub cpu: Option<&'static str>,
}

impl Device {
    pub fn of(gpu: &Gpu, toolkits: &Toolkits) -> Self {
        let chip = Self::with_capability(gpu.capability.unwrap_or_default(), toolkits);
        Self {
            name: gpu.name.clone(),
            capability: gpu.capability,
            first_driver: gpu.min_driver.or(chip.first_driver),
            forward_compat: gpu.class.allows_forward_compat(),
            cpu: gpu.arm_host.then_some("aarch64"),
            ..chip
        }
    }

    pub fn with_capability(capability: Version, toolkits: &Toolkits) -> Self {
        let architecture = toolkits.architecture(capability);
        Self {
            name: format!("sm_{}", capability.arch()),
            capability: Some(capability),
            first_driver: architecture.map(|architecture| architecture.first_driver),
            last_branch: architecture.and_then(|architecture| architecture.last_branch),
            forward_compat: None,
            cpu: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Host {
    /// `None` asks about the best driver for the GPU.
    pub driver: Option<Driver>,
    /// The compat libraries of the program's toolkit are loaded.
    pub forward_compat: bool,
}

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

type Problem = (Outcome, Reason);

#[derive(Default)]
pub(super) struct Finding {
    pub problem: Option<Problem>,
    pub need: Option<Need>,
    pub compiled: bool,
    /// Some module loads without being compiled.
    pub has_own_code: bool,
    /// Modules that do not load because they are variants for other chips.
    pub other_variants: usize,
}

impl Finding {
    /// Lower is better.
    pub fn rank(&self) -> (Option<Outcome>, bool, Option<Need>) {
        (self.problem.as_ref().map(|(outcome, _)| *outcome), self.compiled, self.need)
    }
}

pub fn judge(program: &[Binary], device: &Device, host: Host, toolkits: &Toolkits) -> Verdict {
    let toolkit = program.iter().filter_map(|binary| release_of(binary, toolkits)).max();
    let (driver, host_problem) = judge_host(device, host, toolkit, toolkits);
    let loaded =
        program.iter().filter(|binary| package::is_loaded(binary) && !binary.is_opened_only());
    let judged = loaded
        .filter_map(|binary| Some((binary, judge_binary(binary, device, driver, toolkits)?)))
        .collect();
    let mut judged = package::as_loaded(judged, toolkits);
    let mut notes = notes(program, toolkits);
    if let Some((plugin, finding)) = best_plugin(program, device, driver, toolkits) {
        // The program may do without it, unless it has no other way to use the GPU.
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
    // Among equals, report what stops CUDA from starting, and then what no driver cures.
    let worst = problems.into_iter().max_by_key(|(_, (outcome, reason))| {
        let order = match reason {
            Reason::NotCuda
            | Reason::CompatRefusesGpu
            | Reason::CompatIsStale { .. }
            | Reason::CompatRefusesBranch { .. } => 2,
            Reason::DriverTooOld { .. } | Reason::DriverTooNew { .. } => 0,
            _ => 1,
        };
        (*outcome, order)
    });

    let needed = judged
        .iter()
        .filter_map(|(_, finding)| finding.need)
        .map(|need| need.driver)
        .max()
        .max(compiler.map(|(_, driver)| driver))
        .max(device.first_driver);
    let is_hopeless = |(outcome, reason): &Problem| {
        *outcome == Outcome::Fails && !matches!(reason, Reason::DriverTooOld { .. })
    };
    let can_run = device.capability.is_some()
        && !judged.iter().flat_map(|(_, finding)| &finding.problem).any(is_hopeless);
    let min_driver = needed
        .filter(|needed| can_run && device.last_branch.is_none_or(|last| needed.branch <= last));
    match worst {
        Some((file, (outcome, reason))) => {
            let (text, fix) = reason.explain(file, device, toolkits);
            Verdict {
                outcome,
                cause: Some(reason.cause()),
                reason: text,
                fix: Some(fix),
                min_driver,
                notes,
            }
        }
        None => {
            let reason = if let Some(files) = package::compiled_only_if_used(&judged) {
                format!(
                    "it has machine code for {}; the driver compiles PTX in {files} only if the job uses that code",
                    device.name
                )
            } else if judged.iter().any(|(_, finding)| finding.compiled) {
                format!(
                    "the driver compiles its PTX for {} at the first start, which takes time",
                    device.name
                )
            } else if program.iter().any(|binary| binary.with_kernels().next().is_some()) {
                format!("it has machine code for {}", device.name)
            } else {
                "it has no kernels of its own, and its CUDA runtime starts".to_owned()
            };
            Verdict { outcome: Outcome::Runs, cause: None, reason, fix: None, min_driver, notes }
        }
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

/// The release of the NVRTC that the program brings, and the oldest driver that reads the PTX which it writes.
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

fn release_of(binary: &Binary, toolkits: &Toolkits) -> Option<Version> {
    toolkits.built_with(binary).or(match binary.runtime {
        Runtime::Shared(major) => Some(Version::new(major, 0)),
        _ => None,
    })
}

/// The user-space driver that the program would meet, and whatever is wrong before it starts.
fn judge_host(
    device: &Device,
    host: Host,
    toolkit: Option<Version>,
    toolkits: &Toolkits,
) -> (Option<Driver>, Option<Problem>) {
    let driver = host.driver.or(device.last_branch.map(Driver::newest_of));
    let fails = |reason| (driver, Some((Outcome::Fails, reason)));
    if device.capability.is_none() {
        return fails(Reason::NotCuda);
    }
    if host.forward_compat && device.forward_compat == Some(false) {
        return fails(Reason::CompatRefusesGpu);
    }
    match (host.driver, device.first_driver, device.last_branch) {
        (Some(driver), Some(first), _) if driver < first => {
            return fails(Reason::DriverTooOld {
                need: Need { driver: first, why: Why::Gpu },
                driver,
            });
        }
        (Some(driver), _, Some(last_branch)) if driver.branch > last_branch => {
            return fails(Reason::DriverTooNew { last_branch, driver });
        }
        _ if !host.forward_compat => return (driver, None),
        _ => {}
    }
    let unsure = |doubt| Some((Outcome::Unknown, Reason::Unsure(doubt)));
    let Some(compat) = toolkit.and_then(|toolkit| toolkits.release(toolkit)) else {
        return (None, unsure(Doubt::UnknownRelease));
    };
    let toolkit = compat.cuda;
    let problem = match host
        .driver
        .map(|driver| (driver, driver.branch, compat.compat_accepts(driver.branch)))
    {
        Some((driver, branch, _)) if branch > compat.native.branch => {
            return fails(Reason::CompatIsStale { toolkit, driver });
        }
        Some((_, branch, Some(false))) => {
            return fails(Reason::CompatRefusesBranch { toolkit, branch });
        }
        Some((_, branch, None)) => unsure(Doubt::CompatBranch { toolkit, branch }),
        _ if device.forward_compat.is_none() => unsure(Doubt::CompatBoard),
        _ => None,
    };
    (Some(Driver::newest_of(compat.native.branch)), problem)
}

/// Such a library has code only for what its own toolkit can build.
fn calls_kernels_of_nvidias(binary: &Binary) -> bool {
    const LIBRARIES: [&str; 6] =
        ["libcublas", "libcufft", "libcurand", "libcusolver", "libcusparse", "libnpp"];
    binary.needs.iter().any(|need| LIBRARIES.iter().any(|library| need.starts_with(library)))
}

/// `None` for a file that has nothing to do with the GPU.
fn judge_binary(
    binary: &Binary,
    device: &Device,
    driver: Option<Driver>,
    toolkits: &Toolkits,
) -> Option<Finding> {
    let gpu = device.capability?;
    let fails =
        |reason| Some(Finding { problem: Some((Outcome::Fails, reason)), ..Finding::default() });
    if let Some(built_for) =
        binary.cpu.clone().filter(|built| device.cpu.is_some_and(|host| host != built))
    {
        return fails(Reason::WrongPlatform { built_for });
    }
    let fits = module_fits(binary, gpu, toolkits);
    if fits.is_empty() && binary.runtime == Runtime::None {
        return None;
    }
    let toolkit = release_of(binary, toolkits);
    let mut missing: Vec<&Module> =
        fits.iter().filter(|(_, fit)| *fit == Fit::Missing).map(|(module, _)| *module).collect();
    // A program that was built for this GPU too does not pick the variants for other chips on it.
    let has_own_code =
        fits.iter().any(|(_, fit)| matches!(fit, Fit::Loads { compiled: false, .. }));
    let other_variants = if has_own_code && missing.iter().all(|module| module.is_chip_variant()) {
        missing.drain(..).count()
    } else {
        0
    };
    let targets: BTreeSet<Entry> = missing
        .iter()
        .flat_map(|module| &module.entries)
        .map(|entry| Entry::plain(entry.kind, entry.target, None))
        .collect();
    let has = targets.iter().map(Entry::to_string).collect();
    let no_image = Reason::NoKernelImage { has, missing: missing.len(), of: fits.len(), toolkit };
    let is_dropped = binary.runtime != Runtime::None
        && toolkits
            .architecture(gpu)
            .and_then(|chip| chip.last_cuda)
            .zip(toolkit)
            .is_some_and(|(last, used)| used.major > last.major);
    if !fits.is_empty() && missing.len() == fits.len()
        || is_dropped && (!missing.is_empty() || calls_kernels_of_nvidias(binary))
    {
        return fails(no_image);
    }

    let loading = || {
        fits.iter().filter_map(|(_, fit)| {
            if let Fit::Loads { need, compiled } = fit { Some((*need, *compiled)) } else { None }
        })
    };
    // PTX text alone asks nothing of the driver beyond its own version.
    let floor_applies = binary.runtime != Runtime::None || loading().any(|(_, compiled)| !compiled);
    let floor = toolkit
        .filter(|_| floor_applies)
        .map(|cuda| Some(Need { driver: toolkits.floor(cuda)?, why: Why::Runtime(cuda.major) }));
    let mut problems: Vec<Problem> = Vec::new();
    for (_, fit) in &fits {
        match *fit {
            Fit::Unsure(doubt) => problems.push((Outcome::Unknown, Reason::Unsure(doubt))),
            Fit::Broken { isa, target } => {
                let outcome =
                    if loading().next().is_none() { Outcome::Fails } else { Outcome::Partly };
                problems.push((outcome, Reason::BrokenPtx { isa, target }));
            }
            Fit::Loads { .. } | Fit::Missing => {}
        }
    }
    if fits.is_empty() && binary.format == Format::Described {
        problems.push((Outcome::Unknown, Reason::Unsure(Doubt::UnknownBuild)));
    }
    if floor == Some(None) {
        problems.push((Outcome::Unknown, Reason::Unsure(Doubt::UnknownRelease)));
    }
    let (floor, hardest, easiest) = (
        floor.flatten(),
        loading().map(|fit| fit.0).max().flatten(),
        loading().map(|fit| fit.0).min().flatten(),
    );
    let too_old = |need: Option<Need>| {
        need.zip(driver)
            .filter(|(need, driver)| *driver < need.driver)
            .map(|(need, driver)| Reason::DriverTooOld { need, driver })
    };
    problems.extend(too_old(hardest).map(|reason| {
        (if too_old(easiest).is_some() { Outcome::Fails } else { Outcome::Partly }, reason)
    }));
    problems.extend((!missing.is_empty()).then_some((Outcome::Partly, no_image)));
    problems.extend(too_old(floor).map(|reason| (Outcome::Fails, reason)));
    let problem = problems.into_iter().max_by_key(|(outcome, _)| *outcome);
    Some(Finding {
        problem,
        need: floor.max(hardest),
        compiled: loading().any(|(_, compiled)| compiled),
        has_own_code,
        other_variants,
    })
}

/// The modules that decide the verdict, each with how it would load.
fn module_fits<'a>(
    binary: &'a Binary,
    gpu: Version,
    toolkits: &Toolkits,
) -> Vec<(&'a Module, Fit)> {
    let is_unlinked = matches!(binary.format, Format::ElfObject | Format::Archive);
    let in_place = |place| binary.with_kernels().filter(move |module| module.place == place);
    let with_fit = |module| (module, fit(module, gpu, toolkits));
    let mut fits: Vec<_> =
        in_place(Place::Linked).chain(in_place(Place::Text)).map(with_fit).collect();
    let inputs: Vec<_> = in_place(Place::Relocatable).map(with_fit).collect();
    if is_unlinked || fits.is_empty() {
        fits.extend(inputs);
    } else if let Some(relinked) = relink(&inputs) {
        // A device link keeps only SASS, for the targets that its inputs share.
        let is_in_inputs = |entry: &Entry| {
            entry.kind == Kind::Sass
                && inputs.iter().all(|(input, _)| {
                    input.entries.iter().any(|other| other.target == entry.target)
                })
        };
        let results = fits.iter_mut().filter(|(module, fit)| {
            *fit == Fit::Missing && module.entries.iter().all(is_in_inputs)
        });
        results.for_each(|(_, fit)| *fit = relinked);
    }
    let only_strays = fits.is_empty();
    if only_strays || toolkits.is_self_selecting(binary.name()) {
        fits.extend(in_place(Place::Stray).map(with_fit));
        if let Some(best) = fits
            .iter()
            .filter_map(|&(module, fit)| Some((ease(fit)?, module, fit)))
            .min_by_key(|(ease, ..)| *ease)
        {
            return vec![(best.1, best.2)];
        }
        if only_strays {
            fits.iter_mut().for_each(|(_, fit)| *fit = Fit::Unsure(Doubt::StrayCode));
        }
    }
    fits
}

/// Lower is easier; `None` if it does not load.
fn ease(fit: Fit) -> Option<(bool, Option<Need>)> {
    if let Fit::Loads { need, compiled } = fit { Some((compiled, need)) } else { None }
}

/// The driver can link relocatable code again, provided that every input loads.
fn relink(inputs: &[(&Module, Fit)]) -> Option<Fit> {
    let needs: Vec<Option<Need>> =
        inputs.iter().map(|(_, fit)| Some(ease(*fit)?.1)).collect::<Option<_>>()?;
    Some(Fit::Loads { need: needs.into_iter().max()?, compiled: true })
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
