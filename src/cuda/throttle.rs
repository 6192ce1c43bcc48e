//! The bits of NVML's throttle reasons, which say why a GPU's clock is lowered.

pub const POWER_CAP: u64 = 0x4;
pub const HARDWARE: u64 = 0x8;
pub const HEAT: u64 = 0x20;
pub const HARDWARE_HEAT: u64 = 0x40;
pub const POWER_BRAKE: u64 = 0x80;

/// Each bit, with its name in our messages and the name of its column in `nvidia-smi`.
pub const REASONS: [(u64, &str, &str); 5] = [
    (POWER_CAP, "power cap", "sw_power_cap"),
    (HARDWARE, "hardware slowdown", "hw_slowdown"),
    (HEAT, "heat", "sw_thermal_slowdown"),
    (HARDWARE_HEAT, "hardware heat", "hw_thermal_slowdown"),
    (POWER_BRAKE, "power brake", "hw_power_brake_slowdown"),
];
