//! The CUDA driver API, loaded at run time. Only calls that driver 470 already has.
//! <https://docs.nvidia.com/cuda/cuda-driver-api/>

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use libloading::Library;

use crate::checks::observed::{ProbeFailure, Probed};
use crate::cuda::status;

/// A context, module, function or stream of the driver.
pub type Handle = *mut c_void;

/// Declares each call as a field, and as a method that turns its status into a `Result`.
/// The status stays an integer, since a newer driver may return one that we do not know.
macro_rules! driver_api {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        /// The calls that were found in `libcuda`.
        #[allow(non_snake_case)]
        pub struct Api {
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
            describe: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int,
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {
            /// A call that the driver lacks fails only when it is made, since most checks do not need it.
            pub fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of cuda.h, and the library is never unloaded.
                unsafe {
                    let library = Box::leak(Box::new(Library::new("libcuda.so.1")?));
                    Ok(Self {
                        $($name: library.get(stringify!($name).as_bytes()).ok().map(|call| *call),)*
                        describe: *library.get(b"cuGetErrorString")?,
                    })
                }
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> Probed<()> {
                // SAFETY: the caller passes what NVIDIA documents for this call.
                let code = self.$name.map_or(status::NOT_FOUND, |call| unsafe { call($($argument),*) });
                self.check(stringify!($name), code)
            })*
        }
    };
}

driver_api! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: &mut c_int);
    cuDeviceGetCount(count: &mut c_int);
    cuDeviceGet(device: &mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut u8, size: c_int, device: c_int);
    cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: c_int);
    cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int);
    cuDeviceTotalMem_v2(bytes: &mut usize, device: c_int);
    cuDeviceCanAccessPeer(can: &mut c_int, device: c_int, peer: c_int);
    cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int);
    cuCtxSetCurrent(context: Handle);
    cuCtxEnablePeerAccess(peer: Handle, flags: c_uint);
    cuCtxSynchronize();
    cuModuleLoadData(module: &mut Handle, image: *const c_void);
    cuModuleUnload(module: Handle);
    cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
    cuMemAlloc_v2(address: &mut u64, bytes: usize);
    cuMemAllocHost_v2(address: &mut *mut u32, bytes: usize);
    cuMemFreeHost(address: *mut u32);
    cuMemsetD32_v2(address: u64, value: c_uint, count: usize);
    cuMemcpyDtoH_v2(to: *mut u32, from: u64, bytes: usize);
    cuMemcpyHtoD_v2(to: u64, from: *const u32, bytes: usize);
    cuMemcpyDtoD_v2(to: u64, from: u64, bytes: usize);
    cuMemcpyPeer(to: u64, to_context: Handle, from: u64, from_context: Handle, bytes: usize);
    cuEventCreate(event: &mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle);
    cuLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint, block_z: c_uint,
        shared_bytes: c_uint, stream: Handle, arguments: *mut Handle, extra: *mut Handle
    );
}

impl Api {
    fn check(&self, call: &str, code: c_int) -> Probed<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver stores a static string, or null for a code that it does not know.
        let text = unsafe {
            (self.describe)(code, &mut text);
            if text.is_null() {
                "no description".into()
            } else {
                CStr::from_ptr(text).to_string_lossy().into_owned()
            }
        };
        Err(ProbeFailure::Cuda { call: call.into(), code, text })
    }
}
