//! Health counters from NVML. Any of them may be denied or unsupported, and so may NVML as a whole.

use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::{Device, Nvml};

use crate::checks::observed::{Counters, Host};

pub fn add_counters(host: &mut Host) {
    let Ok(nvml) = Nvml::init() else { return };
    host.driver = nvml.sys_driver_version().ok().and_then(|version| version.parse().ok());
    for gpu in &mut host.gpus {
        // CUDA and NVML number the GPUs differently, so they are matched by UUID.
        let device = ["GPU", "MIG"]
            .iter()
            .find_map(|kind| nvml.device_by_uuid(format!("{kind}-{}", gpu.uuid)).ok());
        gpu.counters = device.map(|device| counters(&nvml, &device)).unwrap_or_default();
    }
}

fn counters(nvml: &Nvml, device: &Device) -> Counters {
    let power_limit =
        device.enforced_power_limit().ok().zip(device.power_management_limit_default().ok());
    Counters {
        used_mib: memory_bytes(nvml, device).map(|(used, _)| used >> 20),
        uncorrected_ecc: device
            .total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile)
            .ok(),
        retirement_pending: device.are_pages_pending_retired().ok(),
        remap_pending_or_failed: remap_pending_or_failed(nvml, device),
        throttle_bits: device.current_throttle_reasons().ok().map(|reasons| reasons.bits()),
        power_limit: power_limit.map(|(limit, default)| (limit / 1000, default / 1000)),
    }
}

/// The used and the total memory.
pub fn memory_bytes(nvml: &Nvml, device: &Device) -> Option<(u64, u64)> {
    // The wrapper's call needs driver 510, so older drivers get the older call.
    device.memory_info().ok().map(|memory| (memory.used, memory.total)).or_else(|| {
        let query = nvml.lib().nvmlDeviceGetMemoryInfo.as_ref().ok()?;
        // SAFETY: the handle is live, and the call fills a plain struct of integers.
        unsafe {
            let mut memory = std::mem::zeroed();
            (query(device.handle(), &mut memory) == 0).then_some((memory.used, memory.total))
        }
    })
}

fn remap_pending_or_failed(nvml: &Nvml, device: &Device) -> Option<bool> {
    let query = nvml.lib().nvmlDeviceGetRemappedRows.as_ref().ok()?;
    let mut corrected = 0;
    let mut uncorrected = 0;
    let mut pending = 0;
    let mut failed = 0;
    // SAFETY: the handle is live, and the call writes the four integers.
    let status = unsafe {
        query(device.handle(), &mut corrected, &mut uncorrected, &mut pending, &mut failed)
    };
    (status == 0).then_some(pending != 0 || failed != 0)
}
