//! Decides which entry of a module a GPU would load, and which driver that needs.

use super::reason::{Doubt, Why};
use crate::catalog::Toolkits;
use crate::cuda::{Compression, Driver, Entry, Kind, Module, Target, Version};

/// A minimum driver version, and the reason for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Need {
    pub driver: Driver,
    pub why: Why,
}

/// Whether one module loads on a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fit {
    Loads {
        need: Option<Need>,
        compiled: bool,
    },
    Unsure(Doubt),
    /// PTX whose `.version` is too old for its own `.target`; no GPU can compile it.
    Broken {
        isa: Version,
        target: Target,
    },
    Missing,
}

pub fn fit(module: &Module, gpu: Version, toolkits: &Toolkits) -> Fit {
    let best = |kind: Kind, covers: &dyn Fn(Target) -> bool| {
        module
            .entries
            .iter()
            .filter(|entry| entry.kind == kind && covers(entry.target))
            .max_by_key(|entry| entry.target)
    };
    let own_sass_only =
        toolkits.architecture(gpu).is_some_and(|architecture| architecture.own_sass_only);
    let sass = best(Kind::Sass, &|target| target.sass_loads_on(gpu));
    if let Some(entry) = sass.filter(|entry| !own_sass_only || entry.target.capability == gpu) {
        return Fit::Loads { need: unpacking_need(entry, toolkits), compiled: false };
    }
    if let Some(entry) = best(Kind::Ptx, &|target| target.ptx_compiles_for(gpu)) {
        return compile(entry, toolkits);
    }
    let has = |kind| module.entries.iter().any(|entry| entry.kind == kind);
    match sass {
        Some(entry) => Fit::Unsure(Doubt::EmbeddedChip(entry.target)),
        None if has(Kind::Unknown) => Fit::Unsure(Doubt::UnknownEntry),
        None if best(Kind::Lto, &|target| target.ptx_compiles_for(gpu)).is_some() => {
            Fit::Unsure(Doubt::NotLinked)
        }
        None => Fit::Missing,
    }
}

fn compile(entry: &Entry, toolkits: &Toolkits) -> Fit {
    let Some(isa) = entry.ptx_isa else { return Fit::Unsure(Doubt::UnknownRelease) };
    if toolkits
        .architecture(entry.target.capability)
        .is_some_and(|architecture| isa < architecture.min_isa)
    {
        return Fit::Broken { isa, target: entry.target };
    }
    match toolkits.first_with_isa(isa) {
        Some(toolkit) => {
            let jit = Need { driver: toolkit.native, why: Why::Ptx(isa) };
            Fit::Loads { need: Some(jit).max(unpacking_need(entry, toolkits)), compiled: true }
        }
        None => Fit::Unsure(Doubt::UnknownRelease),
    }
}

fn unpacking_need(entry: &Entry, toolkits: &Toolkits) -> Option<Need> {
    if entry.concatenated {
        return Some(Need { driver: toolkits.concat_driver, why: Why::Concatenated });
    }
    (entry.compression == Compression::Zstd)
        .then_some(Need { driver: toolkits.zstd_driver, why: Why::Zstd })
}
