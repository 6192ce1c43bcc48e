//! The `host` stage: is this the machine that was ordered, and is it healthy?

use std::collections::BTreeSet;

use super::observed::{Gpu, Host, Probed};
use super::{Fault, Judgement};
use crate::catalog::{self, Catalog, Severity};
use crate::cuda::{Version, throttle};
use crate::util::{Cause, text};

/// What was ordered from the provider, which the host must match.
pub struct Order<'a> {
    pub gpu: &'a catalog::Gpu,
    pub count: u32,
    pub min_cuda: Option<Version>,
    pub upload_bytes: u64,
}

/// Judges a host. With no `order`, it is the user's own machine: it may have any GPU, and others may be using it.
pub fn judge_host(seen: &Probed<Host>, order: Option<&Order>, catalog: &Catalog) -> Judgement {
    let host = match seen {
        Ok(host) if host.gpus.is_empty() => {
            return Judgement::failed(Fault::of_host(Cause::NoGpuVisible, "CUDA sees no GPU"));
        }
        Ok(host) => host,
        Err(failure) => return Judgement::failed(failure.into()),
    };
    let mut warnings: Vec<String> = host.repair.iter().cloned().collect();
    let mut faults = Vec::new();
    if let Some(order) = order {
        faults.extend(machine_fault(host, order));
    }
    if let Some(error) = &host.disk_error {
        faults
            .push(Fault::of_host(Cause::DiskFault, format!("the disk cannot be written: {error}")));
    }
    let mut unread = BTreeSet::new();
    for (position, gpu) in host.gpus.iter().enumerate() {
        let index = host.number_of(position);
        if let Some(order) = order {
            faults.extend(identity_fault(gpu, order.gpu, catalog, &mut warnings));
        }
        faults.extend(health_fault(index, gpu));
        let problems = [
            in_use(index, gpu, catalog),
            slowed_down(index, gpu).map(|fault| (Severity::Replace, fault)),
        ];
        for (severity, fault) in problems.into_iter().flatten() {
            if order.is_some() && severity == Severity::Replace {
                faults.push(fault)
            } else {
                warnings.push(fault.message)
            }
        }
        unread.extend(unread_counters(gpu));
    }
    let first = &host.gpus[0];
    let driver = host.driver.map_or("unknown".into(), |driver| driver.to_string());
    let mut summary = format!(
        "{} x {}, {} MiB, driver {driver}, CUDA {}",
        host.gpus.len(),
        first.name,
        first.memory_mib,
        host.cuda
    );
    if !unread.is_empty() && !host.simulated {
        summary += &format!("; not readable here, so skipped: {}", text::join(unread, ", "));
    }
    Judgement { fault: faults.into_iter().next(), summary, warnings, measurements: None }
}

fn machine_fault(host: &Host, order: &Order) -> Option<Fault> {
    if host.gpus.len() < order.count as usize {
        return Some(Fault::of_host(
            Cause::WrongGpuCount,
            format!("{} GPUs were ordered, and CUDA sees {}", order.count, host.gpus.len()),
        ));
    }
    if let Some(least) = order.min_cuda.filter(|least| host.cuda < *least) {
        return Some(Fault::of_host(
            Cause::DriverTooOld,
            format!("CUDA {least} was ordered, and the driver has {}", host.cuda),
        ));
    }
    let free = host.disk_free_bytes.filter(|free| *free < order.upload_bytes)?;
    let message = format!(
        "the disk has {} MiB free, and the uploads and inputs take {} MiB",
        free >> 20,
        order.upload_bytes >> 20
    );
    Some(Fault::of_host(Cause::DiskFault, message))
}

fn identity_fault(
    gpu: &Gpu,
    ordered: &catalog::Gpu,
    catalog: &Catalog,
    warnings: &mut Vec<String>,
) -> Option<Fault> {
    let is_slice = ordered.name.contains(" MIG ");
    // A MIG slice may report its own name or that of the whole card.
    let whole_card = |name: &str| {
        catalog.find_gpus(name.split(" MIG ").next().unwrap_or(name)).map(|found| found.gpus)
    };
    let is_same_model = match (whole_card(&gpu.name), whole_card(&ordered.name)) {
        (Ok(seen), _) if !is_slice => seen.iter().any(|seen| seen.name == ordered.name),
        (Ok(seen), Ok(cards)) => seen.iter().any(|seen| cards.contains(seen)),
        _ => {
            warnings.push(format!(
                "the GPU reports the name `{}`, which is not in the catalog",
                text::excerpt(&gpu.name)
            ));
            true
        }
    };
    if !is_same_model || ordered.capability.is_some_and(|capability| capability != gpu.capability) {
        return Some(Fault::of_host(
            Cause::WrongGpu,
            format!("{} was ordered, and the pod has {}", ordered.name, text::excerpt(&gpu.name)),
        ));
    }
    let gate = &catalog.gate;
    let limit = if is_slice { &gate.mig_memory_size_pct } else { &gate.memory_size_pct };
    let pct = 100.0 * gpu.memory_mib as f64 / (f64::from(ordered.vram_gb) * 1024.0);
    let is_short = limit.as_floor(pct) == Some(Severity::Replace);
    is_short.then(|| {
        Fault::of_host(
            Cause::WrongGpu,
            format!("{} GB were ordered, and the GPU has {} MiB", ordered.vram_gb, gpu.memory_mib),
        )
    })
}

fn in_use(index: usize, gpu: &Gpu, catalog: &Catalog) -> Option<(Severity, Fault)> {
    let used = gpu.counters.used_mib.filter(|_| !gpu.has_unified_memory)?;
    let message = format!("something else holds {used} MiB of GPU {index}");
    Some((catalog.gate.used_mib.as_ceiling(used as f64)?, Fault::of_host(Cause::GpuInUse, message)))
}

/// The driver's own slowdown for heat is left to the `smoke` stage, since some idle GPUs report it.
fn slowed_down(index: usize, gpu: &Gpu) -> Option<Fault> {
    let bits = gpu.counters.throttle_bits? & throttle::FAULTY & !throttle::HEAT;
    let message = format!("GPU {index} is slowed by its hardware protection, for heat or power");
    (bits != 0).then(|| Fault::of_host(Cause::HardwareFault, message))
}

fn health_fault(index: usize, gpu: &Gpu) -> Option<Fault> {
    let counters = &gpu.counters;
    let problem = if counters.uncorrected_ecc.is_some_and(|errors| errors > 0) {
        "has uncorrected ECC errors"
    } else if counters.retirement_pending == Some(true) {
        "has memory pages waiting to be retired"
    } else if counters.remap_pending_or_failed == Some(true) {
        "has a pending or failed row remap"
    } else {
        return None;
    };
    Some(Fault {
        fix: "reset the GPU, and check its cooling and power".into(),
        ..Fault::of_host(Cause::HardwareFault, format!("GPU {index} {problem}"))
    })
}

fn unread_counters(gpu: &Gpu) -> impl Iterator<Item = &'static str> {
    let counters = &gpu.counters;
    let read = [
        ("memory in use", counters.used_mib.is_some()),
        ("ECC", counters.uncorrected_ecc.is_some()),
        (
            "retired memory",
            counters.retirement_pending.or(counters.remap_pending_or_failed).is_some(),
        ),
        ("throttling", counters.throttle_bits.is_some()),
        ("power limit", counters.power_limit.is_some()),
    ];
    read.into_iter().filter(|(_, is_read)| !is_read).map(|(name, _)| name)
}
