//! A GPU and its host's driver, and whether CUDA starts on them.

use super::fit::Need;
use super::reason::{Doubt, Reason, Why};
use super::verdict::{Outcome, Problem};
use crate::catalog::{Gpu, Toolkits};
use crate::cuda::{Driver, Version};

/// A GPU to judge a program against, with the drivers that support it.
#[derive(Clone, Debug)]
pub struct Device {
    pub name: String,
    pub capability: Option<Version>,
    pub first_driver: Option<Driver>,
    pub last_branch: Option<u32>,
    pub forward_compat: Option<bool>,
    /// The CPU architecture of its hosts, if known.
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

/// The driver setup to judge a program against.
#[derive(Clone, Copy, Debug, Default)]
pub struct Host {
    /// `None` means the best driver for the GPU.
    pub driver: Option<Driver>,
    /// The forward-compatibility libraries of the program's CUDA release are loaded.
    pub forward_compat: bool,
}

/// The user-space driver that the program would use, and any problem that stops CUDA from starting.
pub(super) fn judge_host(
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
