//! The status codes of the CUDA driver that gpudeploy acts on.

pub const OUT_OF_MEMORY: i32 = 2;
pub const STUB_LIBRARY: i32 = 34;
pub const DEVICE_UNAVAILABLE: i32 = 46;
pub const NO_DEVICE: i32 = 100;
pub const INVALID_DEVICE: i32 = 101;
pub const NO_BINARY_FOR_GPU: i32 = 209;
pub const INVALID_PTX: i32 = 218;
pub const NOT_FOUND: i32 = 500;
pub const PEER_ACCESS_ALREADY_ENABLED: i32 = 704;
pub const NOT_SUPPORTED: i32 = 801;
pub const SYSTEM_NOT_READY: i32 = 802;
pub const DRIVER_MISMATCH: i32 = 803;
pub const COMPAT_NOT_SUPPORTED: i32 = 804;
