//! Tells build tools which GPU to compile for.

use std::collections::{BTreeMap, BTreeSet};

use super::Version;
use crate::util::text;

/// The variables that CMake, PyTorch and candle read. Empty for no GPUs.
pub fn build_variables(
    capabilities: impl IntoIterator<Item = Version>,
) -> BTreeMap<String, String> {
    let capabilities: BTreeSet<Version> = capabilities.into_iter().collect();
    let Some(oldest) = capabilities.first() else { return BTreeMap::new() };
    let architectures = text::join(capabilities.iter().map(|capability| capability.arch()), ";");
    BTreeMap::from([
        ("CUDAARCHS".into(), architectures.clone()),
        ("CMAKE_CUDA_ARCHITECTURES".into(), architectures),
        ("TORCH_CUDA_ARCH_LIST".into(), text::join(&capabilities, ";")),
        ("CUDA_COMPUTE_CAP".into(), oldest.arch().to_string()),
    ])
}
