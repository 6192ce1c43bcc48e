//! The reasons why a program may not run, and the message for each.

use super::Device;
use super::fit::Need;
use crate::catalog::Toolkits;
use crate::cuda::{Driver, Target, Version};
use crate::util::Cause;

/// What makes a program need a certain driver version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Why {
    Gpu,
    Runtime(u32),
    Zstd,
    Concatenated,
    Ptx(Version),
}

/// Why it cannot be known whether a program runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    NoGpuCode,
    NotLinked,
    UnknownEntry,
    UnknownRelease,
    UnknownBuild,
    EmbeddedChip(Target),
    LooseCode,
    RuntimeCompiler { toolkit: Version, driver: Driver },
    CompatBoard,
    CompatBranch { toolkit: Version, branch: u32 },
}

/// Why a program does not run, or may not run.
#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    NotCuda,
    WrongPlatform { built_for: String },
    NoKernelImage { has: Vec<String>, missing: usize, of: usize, toolkit: Option<Version> },
    BrokenPtx { isa: Version, target: Target },
    DriverTooOld { need: Need, driver: Driver },
    DriverTooNew { last_branch: u32, driver: Driver },
    CompatRefusesGpu,
    CompatRefusesBranch { toolkit: Version, branch: u32 },
    CompatIsStale { toolkit: Version, driver: Driver },
    Unsure(Doubt),
}

impl Reason {
    pub fn cause(&self) -> Cause {
        match self {
            Self::NotCuda => Cause::NotCuda,
            Self::WrongPlatform { .. } => Cause::WrongCpuArchitecture,
            Self::NoKernelImage { .. } => Cause::NoKernelImage,
            Self::BrokenPtx { .. } => Cause::InvalidPtx,
            Self::DriverTooOld { need: Need { why: Why::Ptx(_), .. }, .. } => Cause::PtxTooNew,
            Self::DriverTooOld { .. } => Cause::DriverTooOld,
            Self::DriverTooNew { .. } => Cause::DriverTooNew,
            Self::CompatRefusesGpu | Self::CompatRefusesBranch { .. } => {
                Cause::ForwardCompatUnsupported
            }
            Self::CompatIsStale { .. } => Cause::CompatOlderThanDriver,
            Self::Unsure(Doubt::NoGpuCode) => Cause::NoGpuCode,
            Self::Unsure(_) => Cause::CannotTell,
        }
    }

    /// Returns what is wrong with `file` on `device`, and the simplest fix.
    pub fn explain(&self, file: &str, device: &Device, toolkits: &Toolkits) -> (String, String) {
        let gpu = &device.name;
        let capability = device.capability.unwrap_or_default();
        match self {
            Self::NotCuda => (format!("{gpu} does not run CUDA"), "choose an NVIDIA GPU".into()),
            Self::WrongPlatform { built_for } => {
                let host = device.cpu.unwrap_or("x86_64");
                (format!("{file} is built for {built_for}, and hosts with {gpu} run Linux on {host}"), format!("build it for Linux on {host}"))
            }
            Self::NoKernelImage { missing: 0, toolkit, .. } => (
                format!("{file} needs CUDA libraries that have no code for {gpu} (compute capability {capability})"),
                rebuild_advice(capability, *toolkit, toolkits),
            ),
            Self::NoKernelImage { has, missing, of, toolkit } => {
                let part = if missing == of { format!("{file} has") } else { format!("{missing} of the {of} modules in {file} have") };
                let reason = format!("{part} no code for {gpu} (compute capability {capability}), only {}", has.join(", "));
                (reason, rebuild_advice(capability, *toolkit, toolkits))
            }
            Self::BrokenPtx { isa, target } => (
                format!("{file} has PTX whose .version {isa} is too old for its own .target sm_{target}; no GPU can compile it"),
                "regenerate the PTX with a toolchain that knows that target".into(),
            ),
            Self::DriverTooOld { need, driver } => explain_old_driver(file, device, *need, *driver, toolkits),
            Self::DriverTooNew { last_branch, driver } => {
                (format!("driver {driver} no longer supports {gpu}"), format!("use a driver of branch {last_branch} or older"))
            }
            Self::CompatRefusesGpu => (
                format!("{gpu} does not allow forward compatibility, so CUDA fails to start with error 804"),
                "remove the compat folder from the library path, and use a driver that is new enough by itself".into(),
            ),
            Self::CompatRefusesBranch { toolkit, branch } => (
                format!("the CUDA {toolkit} compat libraries do not accept driver branch {branch}"),
                "use a long-term driver branch, or one that is new enough without them".into(),
            ),
            Self::CompatIsStale { toolkit, driver } => (
                format!("the CUDA {toolkit} compat libraries are older than driver {driver}, so CUDA fails to start with error 803"),
                "remove the compat folder from the library path; this driver does not need it".into(),
            ),
            Self::Unsure(doubt) => explain_doubt(*doubt, file, gpu, capability),
        }
    }
}

fn gencode(capability: Version) -> String {
    format!("`-gencode arch=compute_{0},code=sm_{0}`", capability.arch())
}

fn rebuild_advice(capability: Version, toolkit: Option<Version>, toolkits: &Toolkits) -> String {
    let flag = gencode(capability);
    match (toolkits.architecture(capability), toolkit) {
        (Some(architecture), Some(toolkit)) if toolkit < architecture.first_cuda => format!(
            "rebuild with CUDA {} or later and {flag}, or embed PTX with `code=compute_XX` for the newest target that CUDA {toolkit} has",
            architecture.first_cuda
        ),
        (Some(architecture), Some(toolkit))
            if architecture.last_cuda.is_some_and(|last| toolkit > last) =>
        {
            format!(
                "CUDA {} dropped this architecture: rebuild with CUDA {} or older and {flag}",
                toolkit.major,
                architecture.last_cuda.unwrap_or_default()
            )
        }
        _ => format!("rebuild with {flag}"),
    }
}

fn explain_old_driver(
    file: &str,
    device: &Device,
    need: Need,
    driver: Driver,
    toolkits: &Toolkits,
) -> (String, String) {
    let gpu = &device.name;
    let needed = need.driver;
    let older = toolkits
        .cuda_of(driver)
        .map_or("an older CUDA".into(), |cuda| format!("CUDA {cuda} or older"));
    let (what, rebuild) = match need.why {
        Why::Gpu => (gpu.clone(), None),
        Why::Runtime(major) => {
            (format!("{file} uses CUDA {major}, which"), Some(format!("rebuild with {older}")))
        }
        Why::Zstd => (
            format!("{file} is compressed with zstd, which"),
            Some("rebuild with `--compress-mode=speed`".into()),
        ),
        Why::Concatenated => (
            format!("{file} was packed by `nvcc --concat`, which"),
            Some("rebuild without `--concat`".into()),
        ),
        Why::Ptx(isa) => (
            format!("on {gpu}, {file} runs from PTX {isa}, which"),
            Some(format!(
                "rebuild with {} or with {older}",
                gencode(device.capability.unwrap_or_default())
            )),
        ),
    };
    let can_upgrade = device.last_branch.is_none_or(|last| needed.branch <= last);
    let can_compat = can_upgrade && need.why != Why::Gpu && device.forward_compat == Some(true);
    let fixes = [
        can_upgrade.then(|| format!("use driver {needed} or later")),
        rebuild,
        can_compat.then(|| "load NVIDIA's forward-compatibility libraries".into()),
    ];
    let has = if can_upgrade {
        format!("this one is {driver}")
    } else {
        format!("the last for {gpu} is {driver}")
    };
    (
        format!("{what} needs driver {needed}; {has}"),
        fixes.into_iter().flatten().collect::<Vec<_>>().join(", or "),
    )
}

fn explain_doubt(doubt: Doubt, file: &str, gpu: &str, capability: Version) -> (String, String) {
    let try_it = "try it with a short `--trial` command".to_owned();
    match doubt {
        Doubt::NoGpuCode => (
            format!("no GPU code was found in {file}"),
            "name the library that holds its kernels".into(),
        ),
        Doubt::NotLinked => (
            format!("{file} holds only LTO code, whose targets are set when it is linked"),
            "check the linked program".into(),
        ),
        Doubt::UnknownEntry => {
            (format!("{file} holds a kind of GPU code that this release cannot read"), try_it)
        }
        Doubt::UnknownRelease => (
            format!("{file} is from a CUDA release that is not in the catalog"),
            "update gpudeploy, or add it to toolkits.toml".into(),
        ),
        Doubt::UnknownBuild => (
            format!("the targets of {file} are not in the catalog"),
            "add --deep to download and read it".into(),
        ),
        Doubt::EmbeddedChip(target) => (
            format!("reports disagree on whether sm_{target} code loads on {gpu}"),
            format!("rebuild with {}", gencode(capability)),
        ),
        Doubt::LooseCode => (
            format!(
                "the GPU code among the data of {file} does not cover {gpu}, but it may have other ways to run"
            ),
            try_it,
        ),
        Doubt::RuntimeCompiler { toolkit, driver } => (
            format!(
                "{file} brings NVRTC {toolkit}, and the PTX that it writes needs driver {driver}"
            ),
            format!(
                "use driver {driver} or later, unless the program asks NVRTC only for machine code"
            ),
        ),
        Doubt::CompatBoard => (
            format!("only some boards like {gpu} allow forward compatibility"),
            "use a driver that is new enough by itself".into(),
        ),
        Doubt::CompatBranch { toolkit, branch } => (
            format!(
                "it is not known whether the CUDA {toolkit} compat libraries accept driver branch {branch}"
            ),
            try_it,
        ),
    }
}
