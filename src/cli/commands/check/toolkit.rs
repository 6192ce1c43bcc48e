//! `check --cuda` with no `--arch`: whether a CUDA release suits a driver and a GPU.

use super::{overall, report};
use crate::catalog::Catalog;
use crate::cli::ui::output::Output;
use crate::cuda::Version;
use crate::resolve::builds::describe;
use crate::resolve::{Device, Host, Outcome, Verdict, judge};
use crate::util::{Cause, Failure, Result};

/// The capability to assume when no GPU is named. Every current toolkit and driver supports it.
const DEFAULT_CAPABILITY: Version = Version::new(7, 5);

pub(super) fn check(
    cuda: Version,
    devices: &[Device],
    host: Host,
    catalog: &Catalog,
) -> Result<Output> {
    if devices.is_empty() {
        let capability = catalog
            .toolkits
            .nearest_supported(cuda, DEFAULT_CAPABILITY)
            .unwrap_or(DEFAULT_CAPABILITY);
        let any = Device {
            name: "the GPU".into(),
            capability: Some(capability),
            first_driver: None,
            last_branch: None,
            forward_compat: Some(true),
            cpu: None,
        };
        let mut verdict = verdict_on(&any, cuda, host, catalog)?;
        verdict.notes.extend(host.forward_compat.then(|| {
            "forward compatibility works only on data-centre GPUs; --gpu-type checks yours".into()
        }));
        return Ok(report(&verdict, &[], false));
    }
    let judge_one = |device| Ok((device, verdict_on(device, cuda, host, catalog)?));
    let judged = devices.iter().map(judge_one).collect::<Result<Vec<_>>>()?;
    Ok(report(&overall(&judged, false)?, &judged, false))
}

/// Judges the best build that this toolkit can make for the GPU.
fn verdict_on(device: &Device, cuda: Version, host: Host, catalog: &Catalog) -> Result<Verdict> {
    let toolkits = &catalog.toolkits;
    let gpu = &device.name;
    let capability = device.capability.unwrap_or(DEFAULT_CAPABILITY);
    let nearest = toolkits.nearest_supported(cuda, capability);
    let is_supported = toolkits.supports(cuda, capability);
    let targets = match nearest.map(Version::arch) {
        _ if is_supported => format!("sm_{}", capability.arch()),
        Some(older) => format!("sm_{older},compute_{older}"),
        None => format!("sm_{}", DEFAULT_CAPABILITY.arch()),
    };
    let program = describe("the program", cuda, targets.split(','), catalog).map_err(|_| {
        Failure::input(format!("{gpu} has no CUDA architecture"), "name the targets with --arch")
    })?;
    let mut verdict = judge(&[program], device, host, toolkits);
    if verdict.cause == Some(Cause::NoKernelImage) {
        verdict.reason =
            format!("CUDA {cuda} cannot build for {gpu} (compute capability {capability})");
    }
    if verdict.outcome != Outcome::Runs {
        return Ok(verdict);
    }
    let driver = host.driver.map_or("a current driver".into(), |driver| format!("driver {driver}"));
    verdict.reason = match nearest.filter(|_| !is_supported) {
        Some(older) => format!(
            "CUDA {cuda} runs on {driver}, but cannot build for {gpu}: include its code for compute_{}, the nearest target",
            older.arch()
        ),
        None => format!("CUDA {cuda} runs on {driver}, if the program has machine code for {gpu}"),
    };
    let ptx_driver =
        toolkits.release(cuda).and_then(|release| toolkits.first_with_isa(release.ptx_isa));
    verdict.notes.extend(ptx_driver.map(|release| release.native).map(|needed| {
        let on_this_driver = match host.driver {
            Some(driver) if driver < needed && !host.forward_compat => ", so it fails on this one",
            Some(_) => ", so it runs here too",
            None => "",
        };
        format!("a program that relies on PTX from CUDA {cuda} needs driver {needed}{on_this_driver}; --arch checks the targets that yours has")
    }));
    Ok(verdict)
}
