//! The bits of NVML's throttle reasons, which say why a GPU's clock is lowered.

pub const POWER_CAP: u64 = 0x4;
pub const HARDWARE: u64 = 0x8;
pub const HEAT: u64 = 0x20;
pub const HARDWARE_HEAT: u64 = 0x40;
pub const POWER_BRAKE: u64 = 0x80;

/// The reasons that show a fault. Idle, application clocks and the power cap are normal.
pub const FAULTY: u64 = HARDWARE | HEAT | HARDWARE_HEAT | POWER_BRAKE;

/// Each bit, with its name in our messages and the name of its column in `nvidia-smi`.
pub const REASONS: [(u64, &str, &str); 5] = [
    (POWER_CAP, "power cap", "sw_power_cap"),
    (HARDWARE, "hardware slowdown", "hw_slowdown"),
    (HEAT, "heat", "sw_thermal_slowdown"),
    (HARDWARE_HEAT, "hardware heat", "hw_thermal_slowdown"),
    (POWER_BRAKE, "power brake", "hw_power_brake_slowdown"),
];

/// Our names of the reasons in `bits`.
pub fn names(bits: u64) -> impl Iterator<Item = &'static str> {
    REASONS.iter().filter(move |reason| bits & reason.0 != 0).map(|reason| reason.1)
}
