//! The `host` stage: is this the machine that was ordered, and is it healthy?

use std::collections::BTreeSet;

use super::observed::{Gpu, Host, Probed};
use super::{Fault, Judgement};
use crate::catalog::{self, Catalog};
use crate::cuda::{Version, throttle};
use crate::util::{Cause, text};

/// A GPU reports about 6.5% less memory than advertised, and even less with ECC on.
const MIN_MEMORY_PCT: u64 = 88;
const MAX_USED_MIB: u64 = 1024;
/// The throttle reasons that show a fault. Idle, application clocks and the power cap are normal.
const FAULTY_THROTTLING: u64 = throttle::HARDWARE | throttle::HARDWARE_HEAT | throttle::POWER_BRAKE;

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
    for (index, gpu) in host.gpus.iter().enumerate() {
        if let Some(order) = order {
            faults.extend(identity_fault(gpu, order.gpu, catalog, &mut warnings));
        }
        faults.extend(health_fault(index, gpu));
        if let Some(used) = gpu.counters.used_mib.filter(|used| *used > MAX_USED_MIB) {
            let message = format!("something else holds {used} MiB of GPU {index}");
            if order.is_some() {
                faults.push(Fault::of_host(Cause::GpuInUse, message))
            } else {
                warnings.push(message)
            }
        }
        if let Some((limit, default)) =
            gpu.counters.power_limit.filter(|(limit, default)| limit * 100 < default * 95)
        {
            warnings.push(format!(
                "GPU {index} is limited to {limit} W of its {default} W, and may be slower"
            ));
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
    Judgement { fault: faults.into_iter().next(), summary, warnings }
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
        "the disk has {} MiB free, and the uploads take {} MiB",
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
    // A MIG slice may report its own name or that of the whole card.
    let whole_card = |name: &str| {
        catalog.find_gpus(name.split(" MIG ").next().unwrap_or(name)).map(|found| found.gpus)
    };
    let is_same_model = match (whole_card(&gpu.name), whole_card(&ordered.name)) {
        (Ok(seen), _) if !ordered.name.contains(" MIG ") => {
            seen.iter().any(|seen| seen.name == ordered.name)
        }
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
    let is_short = gpu.memory_mib * 100 < u64::from(ordered.vram_gb) * 1024 * MIN_MEMORY_PCT;
    is_short.then(|| {
        Fault::of_host(
            Cause::WrongGpu,
            format!("{} GB were ordered, and the GPU has {} MiB", ordered.vram_gb, gpu.memory_mib),
        )
    })
}

fn health_fault(index: usize, gpu: &Gpu) -> Option<Fault> {
    let counters = &gpu.counters;
    let problem = if counters.uncorrected_ecc.is_some_and(|errors| errors > 0) {
        "has uncorrected ECC errors"
    } else if counters.retirement_pending == Some(true) {
        "has memory pages waiting to be retired"
    } else if counters.remap_pending_or_failed == Some(true) {
        "has a pending or failed row remap"
    } else if counters.throttle_bits.is_some_and(|bits| bits & FAULTY_THROTTLING != 0) {
        "is slowed by its hardware protection, for heat or power"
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
