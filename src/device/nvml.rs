//! Health counters from NVML. Any of them may be denied or unsupported, and so may NVML as a whole.

use std::time::Duration;

use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::{Device, Nvml};

use crate::checks::observed::{Counters, Gpu, Host};
use crate::cuda::throttle;

pub fn add_counters(host: &mut Host) {
    let Ok(nvml) = Nvml::init() else { return };
    host.driver = nvml.sys_driver_version().ok().and_then(|version| version.parse().ok());
    for gpu in &mut host.gpus {
        gpu.counters = find(&nvml, gpu).map(|device| counters(&nvml, &device)).unwrap_or_default();
    }
}

/// CUDA and NVML number the GPUs differently, so they are matched by UUID.
fn find<'a>(nvml: &'a Nvml, gpu: &Gpu) -> Option<Device<'a>> {
    ["GPU", "MIG"].iter().find_map(|kind| nvml.device_by_uuid(format!("{kind}-{}", gpu.uuid)).ok())
}

/// Reads one GPU while it is tested.
pub struct Meter<'a>(Option<Device<'a>>);

/// One reading of a busy GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub clock_mhz: Option<f64>,
    pub power_w: Option<f64>,
    pub temperature_c: Option<f64>,
    pub throttle_bits: Option<u64>,
    /// An idle GPU may narrow its link to save power.
    pub pcie_width: Option<u32>,
}

/// The errors that a GPU has counted so far.
pub struct ErrorCounts {
    pub uncorrected_ecc: Option<u64>,
    pub corrected_ecc: Option<u64>,
    pub pcie_replays: Option<u64>,
}

impl<'a> Meter<'a> {
    pub fn new(nvml: Option<&'a Nvml>, gpu: &Gpu) -> Self {
        Self(nvml.and_then(|nvml| find(nvml, gpu)))
    }

    pub fn sample(&self) -> Sample {
        let Some(device) = &self.0 else { return Sample::default() };
        Sample {
            clock_mhz: device.clock_info(Clock::SM).ok().map(f64::from),
            power_w: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1000.0),
            temperature_c: device.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
            throttle_bits: throttle_bits(device),
            pcie_width: device.current_pcie_link_width().ok(),
        }
    }

    pub fn max_clock_mhz(&self) -> Option<f64> {
        self.0.as_ref()?.max_clock_info(Clock::SM).ok().map(f64::from)
    }

    pub fn errors(&self) -> ErrorCounts {
        let device = self.0.as_ref();
        let ecc = |kind| device?.total_ecc_errors(kind, EccCounter::Volatile).ok();
        ErrorCounts {
            uncorrected_ecc: ecc(MemoryError::Uncorrected),
            corrected_ecc: ecc(MemoryError::Corrected),
            pcie_replays: device
                .and_then(|device| device.pcie_replay_counter().ok())
                .map(u64::from),
        }
    }
}

pub fn throttle_bits(device: &Device) -> Option<u64> {
    device.current_throttle_reasons().ok().map(|reasons| reasons.bits())
}

/// A fault must show in three readings, since a hardware slowdown is also reported while the clock changes.
fn lasting_throttle_bits(device: &Device) -> Option<u64> {
    let mut bits = throttle_bits(device)?;
    for _ in 0..2 {
        if bits & throttle::FAULTY != 0 {
            std::thread::sleep(Duration::from_millis(200));
            bits &= throttle_bits(device)?;
        }
    }
    Some(bits)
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
        throttle_bits: lasting_throttle_bits(device),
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
