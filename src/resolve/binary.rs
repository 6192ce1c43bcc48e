//! Judges one file of a program on one GPU and driver.

use std::collections::BTreeSet;

use super::Device;
use super::fit::{Fit, Need, fit};
use super::reason::{Doubt, Reason, Why};
use super::verdict::{Outcome, Problem};
use crate::catalog::Toolkits;
use crate::cuda::{Binary, Driver, Entry, Format, Kind, Module, Place, Runtime, Version};

/// The result of judging one file.
#[derive(Default)]
pub(super) struct Finding {
    pub problem: Option<Problem>,
    /// The oldest driver that runs the file.
    pub need: Option<Need>,
    /// The driver must compile some module from PTX.
    pub compiled: bool,
    /// Some module loads without being compiled.
    pub has_own_code: bool,
    /// Modules that do not load because they are variants for other chips.
    pub other_variants: usize,
}

impl Finding {
    fn failed(reason: Reason) -> Self {
        Self { problem: Some((Outcome::Fails, reason)), ..Self::default() }
    }

    /// Lower is better.
    pub fn rank(&self) -> (Option<Outcome>, bool, Option<Need>) {
        (self.problem.as_ref().map(|(outcome, _)| *outcome), self.compiled, self.need)
    }
}

pub(super) fn release_of(binary: &Binary, toolkits: &Toolkits) -> Option<Version> {
    toolkits.built_with(binary).or(match binary.runtime {
        Runtime::Shared(major) => Some(Version::new(major, 0)),
        _ => None,
    })
}

/// These libraries have code only for the GPUs that their own CUDA release supports.
fn links_nvidia_kernel_library(binary: &Binary) -> bool {
    const LIBRARIES: [&str; 6] =
        ["libcublas", "libcufft", "libcurand", "libcusolver", "libcusparse", "libnpp"];
    binary.needs.iter().any(|need| LIBRARIES.iter().any(|library| need.starts_with(library)))
}

/// Judges one file. `None` if the file does not use the GPU.
pub(super) fn judge_binary(
    binary: &Binary,
    device: &Device,
    driver: Option<Driver>,
    toolkits: &Toolkits,
) -> Option<Finding> {
    let gpu = device.capability?;
    if let Some(built_for) =
        binary.cpu.clone().filter(|built| device.cpu.is_some_and(|host| host != built))
    {
        return Some(Finding::failed(Reason::WrongPlatform { built_for }));
    }
    let fits = module_fits(binary, gpu, toolkits);
    if fits.is_empty() && binary.runtime == Runtime::None {
        return None;
    }
    let toolkit = release_of(binary, toolkits);
    let mut missing: Vec<&Module> =
        fits.iter().filter(|(_, fit)| *fit == Fit::Missing).map(|(module, _)| *module).collect();
    // If the program also has code for this GPU, it does not use the variants for other chips.
    let has_own_code =
        fits.iter().any(|(_, fit)| matches!(fit, Fit::Loads { compiled: false, .. }));
    let only_variants = has_own_code && missing.iter().all(|module| module.is_chip_variant());
    let other_variants = if only_variants { missing.drain(..).count() } else { 0 };
    let no_image = no_kernel_image(&missing, fits.len(), toolkit);
    let is_dropped = binary.runtime != Runtime::None && has_dropped(toolkit, gpu, toolkits);
    if !fits.is_empty() && missing.len() == fits.len()
        || is_dropped && (!missing.is_empty() || links_nvidia_kernel_library(binary))
    {
        return Some(Finding::failed(no_image));
    }

    let needs = DriverNeeds::of(binary, &fits, toolkit, toolkits);
    let mut problems = module_problems(binary, &fits);
    if needs.is_release_unknown {
        problems.push((Outcome::Unknown, Reason::Unsure(Doubt::UnknownRelease)));
    }
    let too_old = |need: Option<Need>| {
        need.zip(driver)
            .filter(|(need, driver)| *driver < need.driver)
            .map(|(need, driver)| Reason::DriverTooOld { need, driver })
    };
    if let Some(reason) = too_old(needs.all_modules) {
        let loads_none = too_old(needs.any_module).is_some();
        problems.push((if loads_none { Outcome::Fails } else { Outcome::Partly }, reason));
    }
    if !missing.is_empty() {
        problems.push((Outcome::Partly, no_image));
    }
    if let Some(reason) = too_old(needs.runtime) {
        problems.push((Outcome::Fails, reason));
    }
    Some(Finding {
        problem: problems.into_iter().max_by_key(|(outcome, _)| *outcome),
        need: needs.runtime.max(needs.all_modules),
        compiled: fits.iter().any(|(_, fit)| matches!(fit, Fit::Loads { compiled: true, .. })),
        has_own_code,
        other_variants,
    })
}

/// Whether the toolkit's major version no longer supports this GPU.
fn has_dropped(toolkit: Option<Version>, gpu: Version, toolkits: &Toolkits) -> bool {
    let last_cuda = toolkits.architecture(gpu).and_then(|chip| chip.last_cuda);
    last_cuda.zip(toolkit).is_some_and(|(last, used)| used.major > last.major)
}

fn no_kernel_image(missing: &[&Module], module_count: usize, toolkit: Option<Version>) -> Reason {
    let targets: BTreeSet<Entry> = missing
        .iter()
        .flat_map(|module| &module.entries)
        .map(|entry| Entry::plain(entry.kind, entry.target, None))
        .collect();
    let has = targets.iter().map(Entry::to_string).collect();
    Reason::NoKernelImage { has, missing: missing.len(), of: module_count, toolkit }
}

/// The oldest drivers that the parts of one file need.
struct DriverNeeds {
    /// To start its CUDA runtime.
    runtime: Option<Need>,
    /// `runtime` is not known, because the catalog lacks the file's CUDA release.
    is_release_unknown: bool,
    /// To load every module that has code for the GPU.
    all_modules: Option<Need>,
    /// To load at least one of those modules.
    any_module: Option<Need>,
}

impl DriverNeeds {
    fn of(
        binary: &Binary,
        fits: &[(&Module, Fit)],
        toolkit: Option<Version>,
        toolkits: &Toolkits,
    ) -> Self {
        let costs = || fits.iter().filter_map(|(_, fit)| load_cost(*fit));
        // A file with only PTX text needs a driver that reads that PTX version, and nothing more.
        let needs_runtime =
            binary.runtime != Runtime::None || costs().any(|(compiled, _)| !compiled);
        let release = toolkit.filter(|_| needs_runtime);
        let runtime = release.and_then(|cuda| {
            Some(Need { driver: toolkits.floor(cuda)?, why: Why::Runtime(cuda.major) })
        });
        Self {
            runtime,
            is_release_unknown: release.is_some() && runtime.is_none(),
            all_modules: costs().map(|(_, need)| need).max().flatten(),
            any_module: costs().map(|(_, need)| need).min().flatten(),
        }
    }
}

/// The problems of modules that are invalid, or that cannot be judged.
fn module_problems(binary: &Binary, fits: &[(&Module, Fit)]) -> Vec<Problem> {
    let any_loads = fits.iter().any(|(_, fit)| matches!(fit, Fit::Loads { .. }));
    let mut problems = Vec::new();
    for (_, fit) in fits {
        match *fit {
            Fit::Unsure(doubt) => problems.push((Outcome::Unknown, Reason::Unsure(doubt))),
            Fit::Broken { isa, target } => {
                let outcome = if any_loads { Outcome::Partly } else { Outcome::Fails };
                problems.push((outcome, Reason::BrokenPtx { isa, target }));
            }
            Fit::Loads { .. } | Fit::Missing => {}
        }
    }
    if fits.is_empty() && binary.format == Format::Described {
        problems.push((Outcome::Unknown, Reason::Unsure(Doubt::UnknownBuild)));
    }
    problems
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
        for (_, fit) in results {
            *fit = relinked;
        }
    }
    let only_loose = fits.is_empty();
    if only_loose || toolkits.is_self_selecting(binary.name()) {
        fits.extend(in_place(Place::Loose).map(with_fit));
        if let Some(best) = fits
            .iter()
            .filter_map(|&(module, fit)| Some((load_cost(fit)?, module, fit)))
            .min_by_key(|(cost, ..)| *cost)
        {
            return vec![(best.1, best.2)];
        }
        if only_loose {
            for (_, fit) in &mut fits {
                *fit = Fit::Unsure(Doubt::LooseCode);
            }
        }
    }
    fits
}

/// Whether loading needs compiling, and the driver that it needs. Lower is better. `None` if it does not load.
fn load_cost(fit: Fit) -> Option<(bool, Option<Need>)> {
    if let Fit::Loads { need, compiled } = fit { Some((compiled, need)) } else { None }
}

/// The driver can link relocatable code again, provided that every input loads.
fn relink(inputs: &[(&Module, Fit)]) -> Option<Fit> {
    let needs: Vec<Option<Need>> =
        inputs.iter().map(|(_, fit)| Some(load_cost(*fit)?.1)).collect::<Option<_>>()?;
    Some(Fit::Loads { need: needs.into_iter().max()?, compiled: true })
}
