//! Samples every GPU's counters through NVML, with no CUDA context.

use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::{Device, Nvml};

use super::nvml::{memory_bytes, throttle_bits};
use crate::checks::observed::{Gpu, ProbeFailure, Probed};
use crate::monitor::{Process, Reading};
use crate::util::{env_var, failure, text};

fn open_nvml() -> Probed<Nvml> {
    Nvml::init().map_err(|error| ProbeFailure::NoDriver { detail: failure::chain(&error) })
}

/// Each GPU with its index. One that has fallen off the bus keeps its index, and is `None`.
fn devices(nvml: &Nvml) -> impl Iterator<Item = (u32, Option<Device<'_>>)> {
    (0..nvml.device_count().unwrap_or(0)).map(|index| (index, nvml.device_by_index(index).ok()))
}

/// Calls `on_sample` with one sample after another, until it returns false. It must do the waiting between samples.
pub fn sample(mut on_sample: impl FnMut(&[Reading]) -> bool) -> Probed<()> {
    if env_var(super::SIMULATED_GPU).is_some() {
        let gpus = super::open()?.observe()?.gpus;
        let reading = |(index, gpu): (u32, &Gpu)| Reading {
            index,
            name: Some(gpu.name.clone()),
            memory_total_mib: Some(gpu.memory_mib as f64),
            ..Reading::default()
        };
        let readings: Vec<Reading> = (0..).zip(&gpus).map(reading).collect();
        while on_sample(&readings) {}
        return Ok(());
    }
    let nvml = open_nvml()?;
    let describe = |(index, device): (u32, Option<Device<'_>>)| {
        let device = device.as_ref();
        let max_sm_clock_mhz =
            device.and_then(|device| device.max_clock_info(Clock::SM).ok()).map(f64::from);
        Reading {
            index,
            name: device.and_then(|device| device.name().ok()),
            uuid: device.and_then(|device| device.uuid().ok()),
            max_sm_clock_mhz,
            ..Reading::default()
        }
    };
    let handles: Vec<_> = devices(&nvml).map(|(_, device)| device).collect();
    let mut readings: Vec<_> = devices(&nvml).map(describe).collect();
    loop {
        for (device, reading) in handles.iter().zip(&mut readings) {
            if let Some(device) = device {
                read(&nvml, device, reading);
            }
        }
        if !on_sample(&readings) {
            return Ok(());
        }
    }
}

fn read(nvml: &Nvml, device: &Device, reading: &mut Reading) {
    let memory = memory_bytes(nvml, device);
    let watts = |milliwatts: u32| f64::from(milliwatts) / 1000.0;
    reading.utilization_pct = device.utilization_rates().ok().map(|rates| rates.gpu.into());
    reading.memory_used_mib = memory.map(|(used, _)| (used >> 20) as f64);
    reading.memory_total_mib = memory.map(|(_, total)| (total >> 20) as f64);
    reading.temperature_c = device.temperature(TemperatureSensor::Gpu).ok().map(f64::from);
    reading.power_w = device.power_usage().ok().map(watts);
    reading.power_limit_w = device.enforced_power_limit().ok().map(watts);
    reading.sm_clock_mhz = device.clock_info(Clock::SM).ok().map(f64::from);
    reading.memory_clock_mhz = device.clock_info(Clock::Memory).ok().map(f64::from);
    reading.throttle_bits = throttle_bits(device);
    let process = |info: nvml_wrapper::struct_wrappers::device::ProcessInfo| Process {
        pid: info.pid,
        name: std::fs::read_to_string(format!("/proc/{}/comm", info.pid))
            .ok()
            .map(|name| text::excerpt(&name)),
        memory_mib: if let UsedGpuMemory::Used(bytes) = info.used_gpu_memory {
            Some(bytes >> 20)
        } else {
            None
        },
    };
    reading.processes = device
        .running_compute_processes()
        .ok()
        .map(|running| running.into_iter().map(process).collect());
}

/// The version of the system's cuDNN. One that came in a wheel is not on the loader's path.
pub fn cudnn_version() -> Option<u64> {
    ["libcudnn.so.9", "libcudnn.so.8"].into_iter().find_map(|name| {
        // SAFETY: this is NVIDIA's library, whose call takes nothing and returns a size_t.
        unsafe {
            Some(libloading::Library::new(name)
                .ok()?
                .get::<unsafe extern "C" fn() -> usize>(b"cudnnGetVersion")
                .ok()?() as u64)
        }
    })
}
