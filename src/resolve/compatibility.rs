//! A short account of what a program was built for, for reports.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Device, Host, judge};
use crate::catalog::Toolkits;
use crate::cuda::{Binary, Driver, Kind};

/// The CUDA version and targets of a program, the oldest driver that runs it on one GPU, and the driver that it got.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Compatibility {
    pub cuda: Option<String>,
    pub sass: Vec<String>,
    pub ptx: Vec<String>,
    pub min_driver: Option<Driver>,
    pub driver: Option<Driver>,
}

impl Compatibility {
    /// It describes the job's own files, or else its packages. The driver is the one that all of them need.
    pub fn of(program: &[Binary], device: &Device, toolkits: &Toolkits) -> Self {
        let with_code = || program.iter().filter(|binary| binary.with_kernels().next().is_some());
        let has_own_code = with_code().any(|binary| !binary.is_packaged);
        let described = || with_code().filter(|binary| !has_own_code || !binary.is_packaged);
        let targets = |kind| {
            let names: BTreeSet<_> = described().flat_map(|binary| binary.targets(kind)).collect();
            let mut names = Vec::from_iter(names);
            names.sort_by_key(|name| name.trim_end_matches(char::is_alphabetic).len());
            names
        };
        let newest = described().max_by_key(|binary| toolkits.built_with(binary));
        let host = Host { driver: None, forward_compat: false };
        Self {
            cuda: newest.and_then(|binary| toolkits.cuda_name(binary)),
            sass: targets(Kind::Sass),
            ptx: targets(Kind::Ptx),
            min_driver: newest.and_then(|_| judge(program, device, host, toolkits).min_driver),
            driver: None,
        }
    }

    pub fn has_code(&self) -> bool {
        !self.sass.is_empty() || !self.ptx.is_empty()
    }
}
