//! Judges the files of a wheel or folder. A program loads only some of them.

use super::Outcome;
use super::binary::Finding;
use crate::catalog::Toolkits;
use crate::cuda::{Binary, Format};

/// Whether a file is loaded directly. Separate cubins, PTX and objects in a package are chosen or linked by its own code.
pub fn is_loaded(binary: &Binary) -> bool {
    !binary.is_packaged
        || binary.format == Format::Described
        || matches!(binary.format, Format::ElfShared | Format::ElfExecutable) && binary.uses_cuda()
}

/// Keeps the best of each set of alternative builds. The library with the most GPU code decides; another that
/// fails makes the verdict `partly`, since it may never be imported.
pub fn as_loaded<'a>(
    judged: Vec<(&'a Binary, Finding)>,
    toolkits: &Toolkits,
) -> Vec<(&'a Binary, Finding)> {
    let (mut packaged, unpackaged): (Vec<_>, Vec<_>) = judged
        .into_iter()
        .partition(|(binary, _)| binary.is_packaged && binary.format != Format::Described);
    packaged.sort_by_key(|(_, finding)| finding.rank());
    let mut chosen = std::collections::HashSet::new();
    packaged.retain(|(binary, _)| {
        toolkits.set_of_alternatives(binary.file_name()).is_none_or(|set| chosen.insert(set))
    });

    // A framework installs NVIDIA's libraries for every GPU, and calls only those that suit the one it finds.
    let is_own = |binary: &Binary| !toolkits.is_nvidia_library(binary.name());
    if packaged.iter().any(|(binary, _)| is_own(binary) && gpu_code_size(binary) > 0) {
        packaged.retain(|(binary, _)| is_own(binary));
    }
    let largest = packaged.iter().map(|(binary, _)| gpu_code_size(binary)).max();
    for (_, finding) in
        packaged.iter_mut().filter(|(binary, _)| Some(gpu_code_size(binary)) < largest)
    {
        if let Some((outcome, _)) = &mut finding.problem {
            *outcome = Outcome::Partly.min(*outcome);
        }
    }
    unpackaged.into_iter().chain(packaged).collect()
}

/// Names the packaged libraries that need their PTX compiled, if the one with the most GPU code has machine code.
pub fn compiled_only_if_used(judged: &[(&Binary, Finding)]) -> Option<String> {
    let (_, main) =
        judged.iter().max_by_key(|(binary, finding)| (gpu_code_size(binary), finding.compiled))?;
    let compiled: Vec<&Binary> =
        judged.iter().filter(|(_, finding)| finding.compiled).map(|(binary, _)| *binary).collect();
    let is_optional = |binary: &&Binary| binary.is_packaged && binary.format != Format::Described;
    let (first, others) = compiled.split_first()?;
    (main.has_own_code && compiled.iter().all(is_optional)).then(|| match others.len() {
        0 => first.file_name().to_owned(),
        more => format!("{} and {more} more", first.file_name()),
    })
}

fn gpu_code_size(binary: &Binary) -> u64 {
    binary.with_kernels().map(|module| module.size).sum()
}
