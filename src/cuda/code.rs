//! What inspection finds in a file. The resolver knows nothing else about the file.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{COPIES_FOLDER, OPENED_MARK, Scope, Target, Version};

/// The type of an inspected file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    ElfExecutable,
    ElfShared,
    ElfObject,
    Archive,
    Cubin,
    Fatbin,
    Ptx,
    TensorrtEngine,
    /// Not a real file: the code is described by the catalog or by flags.
    Described,
    #[default]
    Other,
}

/// The form of a piece of GPU code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Machine code for one GPU architecture.
    Sass,
    Ptx,
    /// Intermediate code for link-time optimization.
    Lto,
    /// A kind that this release of gpudeploy does not know.
    Unknown,
}

/// How a piece of GPU code is compressed.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum Compression {
    #[default]
    None,
    Lz4,
    Zstd,
}

/// The code of one module for one target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Entry {
    pub kind: Kind,
    pub target: Target,
    pub ptx_isa: Option<Version>,
    pub compression: Compression,
    /// Packed with others by `nvcc --concat`.
    pub concatenated: bool,
}

impl Entry {
    pub fn plain(kind: Kind, target: Target, ptx_isa: Option<Version>) -> Self {
        Self { kind, target, ptx_isa, compression: Compression::None, concatenated: false }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match self.kind {
            Kind::Sass => "sm",
            Kind::Ptx => "compute",
            Kind::Lto => "lto",
            Kind::Unknown => "unknown",
        };
        write!(f, "{prefix}_{}", self.target)
    }
}

/// Where in a file a module was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Place {
    /// `.nv_fatbin`, or a file that is GPU code and nothing else.
    Linked,
    /// `__nv_relfatbin`: inputs of the device linker.
    Relocatable,
    /// PTX text that the program hands to the driver.
    Text,
    /// A fat binary found among other data. The program may never load it.
    #[serde(rename = "stray")]
    Loose,
}

/// One fat binary container, usually from one source file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Module {
    pub place: Place,
    pub offset: u64,
    pub size: u64,
    pub has_kernels: bool,
    pub entries: Vec<Entry>,
}

impl Module {
    /// Whether it has only `a` and `f` targets. A program uses such a module only on those chips.
    pub fn is_chip_variant(&self) -> bool {
        self.entries.iter().all(|entry| entry.target.scope != Scope::Portable)
    }
}

/// How a file links the CUDA runtime.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Runtime {
    #[default]
    None,
    /// Linked as a shared library, whose name gives only the major version.
    Shared(u32),
    Static(Version),
}

/// One inspected file: its GPU code, and what it needs from the system.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Binary {
    pub path: String,
    pub format: Format,
    /// It was found in a wheel or a folder, so the job may never load it.
    pub is_packaged: bool,
    pub cpu: Option<String>,
    pub soname: Option<String>,
    /// The shared libraries that it links (`DT_NEEDED`).
    pub needs: Vec<String>,
    /// CUDA libraries named among its strings, which it may open at run time.
    pub may_open: Vec<String>,
    /// Every library file named among its strings, if it can open libraries at run time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub opens: Vec<String>,
    pub runpath: Vec<String>,
    /// The run path is a `DT_RPATH`, which also applies to the libraries that this file loads.
    pub is_rpath: bool,
    /// The path of the loader that starts it.
    pub interpreter: Option<String>,
    /// For each library except glibc, the symbol versions that it needs, such as `GLIBCXX_3.4.32`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub needed_versions: BTreeMap<String, Vec<String>>,
    /// The symbol versions that it offers as a library.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub defined_versions: Vec<String>,
    /// The functions that it imports from a shared CUDA runtime or NVRTC.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cuda_calls: Vec<String>,
    pub glibc: Option<Version>,
    pub runtime: Runtime,
    /// The CUDA release of the compiler, if the code records it.
    pub compiler: Option<Version>,
    pub modules: Vec<Module>,
}

impl Binary {
    /// The name that the dynamic loader uses for it.
    pub fn name(&self) -> &str {
        self.soname.as_deref().unwrap_or(self.file_name())
    }

    pub fn file_name(&self) -> &str {
        self.path.trim_end_matches(OPENED_MARK).rsplit('/').next().unwrap_or_default()
    }

    /// Whether it is a local copy of a library. The pod uses a copy only if its own is missing or too old.
    pub fn is_copy(&self) -> bool {
        self.path.starts_with(COPIES_FOLDER)
    }

    /// Whether the program starts without this library, and may open it later.
    pub fn is_opened_only(&self) -> bool {
        self.path.ends_with(OPENED_MARK)
    }

    /// The symbol versions that it needs of one library.
    pub fn versions_of(&self, library: &str) -> &[String] {
        self.needed_versions.get(library).map_or(&[], Vec::as_slice)
    }

    /// Whether it defines these symbol versions. The loader also accepts a library that defines none at all.
    pub fn has_versions(&self, needed: &[String]) -> bool {
        self.defined_versions.is_empty()
            || needed.iter().all(|version| self.defined_versions.contains(version))
    }

    /// Keeps one module for each set of targets, which is all that a verdict needs.
    pub fn condensed(self) -> Self {
        let mut kept: Vec<Module> = Vec::new();
        for module in self.modules.into_iter().filter(|module| module.has_kernels) {
            match kept
                .iter_mut()
                .find(|other| (other.place, &other.entries) == (module.place, &module.entries))
            {
                Some(other) => other.size += module.size,
                None => kept.push(module),
            }
        }
        Self { modules: kept, defined_versions: Vec::new(), cuda_calls: Vec::new(), ..self }
    }

    pub fn uses_cuda(&self) -> bool {
        self.runtime != Runtime::None || self.with_kernels().next().is_some()
    }

    pub fn with_kernels(&self) -> impl Iterator<Item = &Module> {
        self.modules.iter().filter(|module| module.has_kernels)
    }

    /// Its targets of one kind, such as `sm_86`, lowest first. Loose modules count only if there are no others.
    pub fn targets(&self, kind: Kind) -> Vec<String> {
        let only_loose = self.with_kernels().all(|module| module.place == Place::Loose);
        let modules =
            self.with_kernels().filter(|module| only_loose || module.place != Place::Loose);
        let entries = modules.flat_map(|module| &module.entries).filter(|entry| entry.kind == kind);
        let distinct: BTreeSet<Entry> =
            entries.map(|entry| Entry::plain(kind, entry.target, None)).collect();
        distinct.iter().map(Entry::to_string).collect()
    }

    pub fn ptx_isa(&self) -> Option<Version> {
        self.with_kernels()
            .flat_map(|module| &module.entries)
            .filter_map(|entry| entry.ptx_isa)
            .max()
    }
}
