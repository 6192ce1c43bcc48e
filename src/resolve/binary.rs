//! Judges one file of a program on one GPU and driver.

use std::collections::BTreeSet;

use super::Device;
use super::fit::{Fit, Need, fit};
use super::reason::{Doubt, Reason, Why};
use super::verdict::{Outcome, Problem};
use crate::catalog::Toolkits;
use crate::cuda::{Binary, Driver, Entry, Format, Kind, Module, Place, Runtime, Version};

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

pub(super) fn release_of(binary: &Binary, toolkits: &Toolkits) -> Option<Version> {
    toolkits.built_with(binary).or(match binary.runtime {
        Runtime::Shared(major) => Some(Version::new(major, 0)),
        _ => None,
    })
}

/// Such a library has code only for what its own toolkit can build.
fn calls_kernels_of_nvidias(binary: &Binary) -> bool {
    const LIBRARIES: [&str; 6] =
        ["libcublas", "libcufft", "libcurand", "libcusolver", "libcusparse", "libnpp"];
    binary.needs.iter().any(|need| LIBRARIES.iter().any(|library| need.starts_with(library)))
}

/// `None` for a file that has nothing to do with the GPU.
pub(super) fn judge_binary(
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
