//! The CUDA driver API, loaded at run time. Only calls that driver 470 already has.
//! <https://docs.nvidia.com/cuda/cuda-driver-api/>

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use libloading::Library;

use super::{Buffer, Gpus, Kernel, kernel, nvml};
use crate::checks::observed::{Gpu, Host, ProbeFailure, Probed};
use crate::cuda::Version;

type Handle = *mut c_void;

const MULTIPROCESSORS: c_int = 16;
const CAPABILITY_MAJOR: c_int = 75;
const CAPABILITY_MINOR: c_int = 76;
const BLOCKS: c_uint = 2048;
const THREADS: c_uint = 256;

/// Declares each call as a field, and as a method that turns its status into a `Result`.
/// The status stays an integer, since a newer driver may return one that we do not know.
macro_rules! driver_api {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Api {
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
            describe: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int,
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of cuda.h, and the library is never unloaded.
                unsafe {
                    let library = Box::leak(Box::new(Library::new("libcuda.so.1")?));
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* describe: *library.get(b"cuGetErrorString")? })
                }
            }

            $(unsafe fn $name(&self, $($argument: $type),*) -> Probed<()> {
                // SAFETY: the caller passes what NVIDIA documents for this call.
                self.check(stringify!($name), unsafe { (self.$name)($($argument),*) })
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
    cuMemsetD32_v2(address: u64, value: c_uint, count: usize);
    cuMemcpyDtoH_v2(to: *mut u32, from: u64, bytes: usize);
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

#[derive(Clone, Copy)]
struct Context {
    handle: Handle,
    module: Handle,
    /// The address of one word of GPU memory, in which `verify` counts.
    counter: u64,
}

/// The real GPUs, through the CUDA driver API.
pub struct Cuda {
    api: Api,
    devices: Vec<c_int>,
    contexts: Vec<Option<Context>>,
}

impl Cuda {
    pub fn open() -> Probed<Self> {
        let api =
            Api::load().map_err(|error| ProbeFailure::NoDriver { detail: error.to_string() })?;
        let mut count = 0;
        let mut devices = Vec::new();
        // SAFETY: these calls only write the integers given.
        unsafe {
            api.cuInit(0)?;
            api.cuDeviceGetCount(&mut count)?;
            for ordinal in 0..count {
                let mut device = 0;
                api.cuDeviceGet(&mut device, ordinal)?;
                devices.push(device);
            }
        }
        Ok(Self { api, contexts: vec![None; devices.len()], devices })
    }

    /// Makes the GPU's context current, with the smoke kernels loaded.
    fn enter(&mut self, gpu: usize) -> Probed<Context> {
        let is_new = self.contexts[gpu].is_none();
        let mut context = self.contexts[gpu].unwrap_or(Context {
            handle: null_mut(),
            module: null_mut(),
            counter: 0,
        });
        // SAFETY: the device came from the driver, and the image is aligned and ends in NUL.
        unsafe {
            if is_new {
                self.api.cuDevicePrimaryCtxRetain(&mut context.handle, self.devices[gpu])?;
            }
            self.api.cuCtxSetCurrent(context.handle)?;
            if is_new {
                self.api
                    .cuModuleLoadData(&mut context.module, aligned(kernel::PTX).as_ptr().cast())?;
                self.api.cuMemAlloc_v2(&mut context.counter, 4)?;
            }
        }
        Ok(*self.contexts[gpu].insert(context))
    }

    /// Runs a smoke kernel. Each takes the buffer, its length and the seed; `verify` also takes the counter.
    fn launch(&mut self, name: &CStr, mut buffer: Buffer, mut seed: u32) -> Probed<()> {
        let mut context = self.enter(buffer.gpu)?;
        let mut arguments: [Handle; 4] = [
            (&raw mut buffer.address).cast(),
            (&raw mut buffer.words).cast(),
            (&raw mut seed).cast(),
            (&raw mut context.counter).cast(),
        ];
        let mut function = null_mut();
        // SAFETY: the arguments match kernel.cu and outlive the launch, and the buffer holds that many words.
        unsafe {
            self.api.cuModuleGetFunction(&mut function, context.module, name.as_ptr())?;
            self.api.cuLaunchKernel(
                function,
                BLOCKS,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                null_mut(),
                arguments.as_mut_ptr(),
                null_mut(),
            )?;
            self.api.cuCtxSynchronize()
        }
    }

    fn describe(&self, device: c_int) -> Probed<Gpu> {
        let mut name = [0; 256];
        let mut uuid = [0; 16];
        let mut bytes = 0;
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: each call writes within the value given, and the name's last byte stays NUL.
        unsafe {
            self.api.cuDeviceGetName(name.as_mut_ptr(), 255, device)?;
            self.api.cuDeviceGetUuid_v2(&mut uuid, device)?;
            self.api.cuDeviceTotalMem_v2(&mut bytes, device)?;
            self.api.cuDeviceGetAttribute(&mut major, CAPABILITY_MAJOR, device)?;
            self.api.cuDeviceGetAttribute(&mut minor, CAPABILITY_MINOR, device)?;
        }
        let mut count = 0;
        // SAFETY: the call only writes the integer given.
        let counted = unsafe { self.api.cuDeviceGetAttribute(&mut count, MULTIPROCESSORS, device) };
        Ok(Gpu {
            multiprocessors: counted.ok().map(|_| count as u32),
            name: CStr::from_bytes_until_nul(&name)
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
            uuid: [0..4, 4..6, 6..8, 8..10, 10..16]
                .map(|group| hex::encode(&uuid[group]))
                .join("-"),
            capability: Version::new(major as u32, minor as u32),
            memory_mib: bytes as u64 >> 20,
            ..Gpu::default()
        })
    }
}

impl Gpus for Cuda {
    fn count(&self) -> usize {
        self.devices.len()
    }

    fn observe(&self) -> Probed<Host> {
        let mut version = 0;
        // SAFETY: the call only writes the integer given.
        unsafe { self.api.cuDriverGetVersion(&mut version)? };
        let gpus =
            self.devices.iter().map(|device| self.describe(*device)).collect::<Probed<_>>()?;
        let mut host =
            Host { cuda: Version::from_cuda_api(version as u32), gpus, ..Host::default() };
        nvml::add_counters(&mut host);
        Ok(host)
    }

    fn free_words(&mut self, gpu: usize) -> Probed<u64> {
        self.enter(gpu)?;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: a context is current.
        unsafe { self.api.cuMemGetInfo_v2(&mut free, &mut total)? };
        Ok(free as u64 / 4)
    }

    fn allocate(&mut self, gpu: usize, words: u64) -> Probed<Buffer> {
        self.enter(gpu)?;
        let mut address = 0;
        // SAFETY: a context is current.
        unsafe { self.api.cuMemAlloc_v2(&mut address, words as usize * 4)? };
        Ok(Buffer { gpu, address, words })
    }

    fn run(&mut self, kernel: Kernel, buffer: Buffer, seed: u32) -> Probed<()> {
        self.launch(if let Kernel::Answer = kernel { c"answer" } else { c"fill" }, buffer, seed)
    }

    fn verify(&mut self, buffer: Buffer, seed: u32) -> Probed<u64> {
        let counter = Buffer { address: self.enter(buffer.gpu)?.counter, words: 1, ..buffer };
        // SAFETY: the counter is one word of the current context.
        unsafe { self.api.cuMemsetD32_v2(counter.address, 0, 1)? };
        self.launch(c"verify", buffer, seed)?;
        Ok(self.read(counter)?[0].into())
    }

    fn read(&mut self, buffer: Buffer) -> Probed<Vec<u32>> {
        self.enter(buffer.gpu)?;
        let mut words = vec![0; buffer.words as usize];
        // SAFETY: both sides hold that many words.
        unsafe { self.api.cuMemcpyDtoH_v2(words.as_mut_ptr(), buffer.address, words.len() * 4)? };
        Ok(words)
    }

    fn copy(&mut self, from: Buffer, to: Buffer, repeats: u32) -> Probed<Option<f64>> {
        let target = self.enter(to.gpu)?.handle;
        let source = self.enter(from.gpu)?.handle;
        let bytes = from.words.min(to.words) as usize * 4;
        let mut start = null_mut();
        let mut end = null_mut();
        let mut milliseconds = 0.0;
        let mut is_direct = 0;
        // SAFETY: the contexts and events came from the driver, and both buffers hold `bytes`.
        unsafe {
            if from.gpu != to.gpu {
                self.api.cuDeviceCanAccessPeer(
                    &mut is_direct,
                    self.devices[from.gpu],
                    self.devices[to.gpu],
                )?;
            }
            if is_direct != 0 {
                // Test the direct path, since that is the one that breaks. Without it the driver copies through the
                // host.
                let _ = self.api.cuCtxEnablePeerAccess(target, 0);
            }
            self.api.cuEventCreate(&mut start, 0)?;
            self.api.cuEventCreate(&mut end, 0)?;
            self.api.cuEventRecord(start, null_mut())?;
            for _ in 0..repeats {
                if from.gpu == to.gpu {
                    self.api.cuMemcpyDtoD_v2(to.address, from.address, bytes)?;
                } else {
                    self.api.cuMemcpyPeer(to.address, target, from.address, source, bytes)?;
                }
            }
            self.api.cuEventRecord(end, null_mut())?;
            self.api.cuCtxSynchronize()?;
            self.api.cuEventElapsedTime(&mut milliseconds, start, end)?;
        }
        Ok(Some(f64::from(milliseconds).max(1e-6) / 1000.0 / f64::from(repeats)))
    }

    fn load(&mut self, image: &[u8]) -> Probed<()> {
        self.enter(0)?;
        let mut module = null_mut();
        // SAFETY: a context is current, and the image is aligned and ends in NUL.
        unsafe {
            self.api.cuModuleLoadData(&mut module, aligned(image).as_ptr().cast())?;
            self.api.cuModuleUnload(module)
        }
    }
}

/// A copy that starts on an 8-byte boundary, as a fat binary must, and ends in NUL, as PTX must.
fn aligned(image: &[u8]) -> Vec<u64> {
    let word = |chunk: &[u8]| {
        u64::from_ne_bytes(std::array::from_fn(|index| chunk.get(index).copied().unwrap_or(0)))
    };
    image.chunks(8).map(word).chain([0]).collect()
}
