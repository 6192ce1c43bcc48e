//! CUDA releases and GPU architectures, and the drivers that go with them.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::cuda::{Binary, Driver, Runtime, Version, library_stem};

/// One CUDA release, and the drivers that it needs.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Toolkit {
    pub cuda: Version,
    pub ptx_isa: Version,
    /// The driver that was released with it. Compiling its PTX needs this driver.
    pub native: Driver,
    /// The oldest driver that runs its machine code.
    pub floor: Driver,
    compat: Option<Vec<u32>>,
    #[serde(default)]
    compat_known: Vec<u32>,
}

impl Toolkit {
    /// Whether its forward-compatibility package accepts this host; `None` when that is not known.
    pub fn compat_accepts(&self, branch: u32) -> Option<bool> {
        match &self.compat {
            Some(branches) => Some(branches.contains(&branch)),
            None => (branch == self.native.branch || self.compat_known.contains(&branch))
                .then_some(true),
        }
    }
}

/// One compute capability, and the CUDA releases and drivers that support it.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Architecture {
    pub capability: Version,
    pub first_cuda: Version,
    pub last_cuda: Option<Version>,
    pub min_isa: Version,
    pub first_driver: Driver,
    pub last_branch: Option<u32>,
    #[serde(default)]
    pub own_sass_only: bool,
}

/// The contents of `toolkits.toml`, which explains each field.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Toolkits {
    pub source: String,
    pub zstd_driver: Driver,
    pub concat_driver: Driver,
    self_selecting: Vec<String>,
    runtime_compilers: Vec<String>,
    alternatives: Vec<String>,
    driver_libraries: Vec<String>,
    companions: BTreeMap<String, String>,
    runtime_functions: BTreeMap<Version, Vec<String>>,
    toolkits: Vec<Toolkit>,
    architectures: Vec<Architecture>,
}

impl Toolkits {
    pub fn release(&self, cuda: Version) -> Option<&Toolkit> {
        self.toolkits.iter().find(|toolkit| toolkit.cuda == cuda)
    }

    pub fn architecture(&self, capability: Version) -> Option<&Architecture> {
        self.architectures.iter().find(|architecture| architecture.capability == capability)
    }

    /// The oldest driver that starts this runtime. An unlisted minor release gets that of its major version.
    pub fn floor(&self, cuda: Version) -> Option<Driver> {
        let same_major = self
            .toolkits
            .iter()
            .filter(|toolkit| toolkit.cuda.major == cuda.major && toolkit.cuda <= cuda);
        let older_than_all =
            || self.toolkits.iter().all(|toolkit| cuda < toolkit.cuda).then(Driver::default);
        same_major.map(|toolkit| toolkit.floor).max().or_else(older_than_all)
    }

    /// The first release that reads this PTX.
    pub fn first_with_isa(&self, isa: Version) -> Option<&Toolkit> {
        self.toolkits
            .iter()
            .filter(|toolkit| toolkit.ptx_isa >= isa)
            .min_by_key(|toolkit| toolkit.cuda)
    }

    /// The CUDA version that a host must report to have this driver or a later one.
    pub fn cuda_needed_for(&self, driver: Driver) -> Option<Version> {
        self.toolkits
            .iter()
            .filter(|toolkit| toolkit.native.branch >= driver.branch)
            .map(|toolkit| toolkit.cuda)
            .min()
    }

    /// The newest CUDA release that this driver fully supports.
    pub fn cuda_of(&self, driver: Driver) -> Option<Version> {
        self.toolkits
            .iter()
            .filter(|toolkit| toolkit.native <= driver)
            .map(|toolkit| toolkit.cuda)
            .max()
    }

    /// The driver branch of a host that reports this CUDA version.
    pub fn driver_of(&self, cuda: Version) -> Option<Driver> {
        let branches = self
            .toolkits
            .iter()
            .filter(|toolkit| toolkit.cuda <= cuda)
            .map(|toolkit| toolkit.native.branch);
        branches.max().map(Driver::newest_of)
    }

    /// The CUDA release that a file was built with, if the file shows it.
    pub fn built_with(&self, binary: &Binary) -> Option<Version> {
        let compiler =
            binary.compiler.or_else(|| Some(self.first_with_isa(binary.ptx_isa()?)?.cuda));
        match binary.runtime {
            Runtime::Static(version) => Some(version),
            Runtime::Shared(major) => compiler.filter(|compiler| compiler.major == major),
            Runtime::None => compiler,
        }
    }

    /// The same, for people. For a shared runtime, only the major version may be known.
    pub fn cuda_name(&self, binary: &Binary) -> Option<String> {
        match (self.built_with(binary), binary.runtime) {
            (None, Runtime::Shared(major)) => Some(major.to_string()),
            (release, _) => release.map(|release| release.to_string()),
        }
    }

    pub fn is_self_selecting(&self, soname: &str) -> bool {
        self.self_selecting.iter().any(|prefix| soname.starts_with(prefix))
    }

    pub fn set_of_alternatives(&self, file: &str) -> Option<&String> {
        self.alternatives.iter().find(|prefix| file.starts_with(*prefix))
    }

    pub fn is_runtime_compiler(&self, soname: &str) -> bool {
        self.runtime_compilers.iter().any(|prefix| soname.starts_with(prefix))
    }

    /// Whether a library comes with the host's driver, which it must match.
    pub fn is_driver_library(&self, soname: &str) -> bool {
        self.driver_libraries.iter().any(|prefix| soname.starts_with(prefix))
    }

    /// The name prefix of the files that this library opens at run time from its own folder.
    pub fn companions_of(&self, soname: &str) -> Option<&str> {
        self.companions.get(library_stem(soname)).map(String::as_str)
    }

    /// The oldest shared CUDA runtime that has every function which this file calls.
    /// `None` if any runtime of its major version will do.
    pub fn runtime_needed_by(&self, binary: &Binary) -> Option<Version> {
        let Runtime::Shared(major) = binary.runtime else { return None };
        // A build for per-thread default streams calls the same functions with this ending.
        let calls = |function: &String| {
            binary.cuda_calls.iter().any(|call| call.trim_end_matches("_ptsz") == function)
        };
        let used = self.runtime_functions.iter().filter(|(_, added)| added.iter().any(calls));
        used.map(|(release, _)| *release).filter(|release| release.major == major).max()
    }

    /// The CUDA release of an NVRTC library, taken from the name of the builtins file that it opens.
    pub fn nvrtc_release(&self, binary: &Binary) -> Option<&Toolkit> {
        let mut opened = binary.opens.iter().filter(|_| binary.name().starts_with("libnvrtc"));
        let builtins = opened.find(|name| name.starts_with("libnvrtc-builtins"))?;
        self.release(builtins.split_once(".so.")?.1.parse().ok()?)
    }

    /// Whether this release's compilers and libraries know a GPU architecture.
    pub fn supports(&self, cuda: Version, capability: Version) -> bool {
        self.architecture(capability).is_none_or(|architecture| {
            architecture.first_cuda <= cuda
                && architecture.last_cuda.is_none_or(|last| cuda <= last)
        })
    }

    /// The newest architecture that this release can build for, up to `capability`.
    pub fn nearest_supported(&self, cuda: Version, capability: Version) -> Option<Version> {
        let known = self.architectures.iter().map(|architecture| architecture.capability);
        known.filter(|known| *known <= capability && self.supports(cuda, *known)).max()
    }

    /// Whether a library is part of CUDA or its driver, and not the user's own code.
    pub fn is_nvidia_library(&self, soname: &str) -> bool {
        self.is_self_selecting(soname)
            || self.is_runtime_compiler(soname)
            || self.is_driver_library(soname)
            || ["libcudart", "libnvToolsExt"].iter().any(|prefix| soname.starts_with(prefix))
    }
}
