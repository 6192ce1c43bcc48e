//! The real GPUs, through the CUDA driver API.

use std::collections::HashMap;
use std::ffi::{CStr, c_int, c_uint};
use std::ptr::null_mut;
use std::sync::Mutex;

use super::api::{Api, Handle};
use super::kernel::{Kernel, Module, Pattern};
use super::{Buffer, Gpus, Memory, nvml};
use crate::checks::observed::{Gpu, Host, ProbeFailure, Probed};
use crate::cuda::{Version, status};
use crate::util::lock;

const CLOCK_KHZ: c_int = 13;
const MULTIPROCESSORS: c_int = 16;
const INTEGRATED: c_int = 18;
const CAPABILITY_MAJOR: c_int = 75;
const CAPABILITY_MINOR: c_int = 76;
/// The grid of the kernels that loop over a buffer.
pub const BLOCKS: u32 = 2048;
pub const THREADS: c_uint = 256;

/// What has been created on one GPU.
#[derive(Default)]
struct Resources {
    context: Option<Handle>,
    modules: HashMap<Module, Handle>,
    /// The start and the end of what is being timed.
    events: Option<[Handle; 2]>,
    /// One word, in which `verify` counts.
    counter: Option<Buffer>,
}

// SAFETY: the driver's handles may be used by any thread.
unsafe impl Send for Resources {}

struct Device {
    id: c_int,
    resources: Mutex<Resources>,
}

/// The GPUs that CUDA shows to this process. Each may be used by a thread of its own.
pub struct Cuda {
    api: Api,
    devices: Vec<Device>,
}

/// Pinned memory of the host, which a GPU copies to and from at the full speed of its link.
pub struct Pinned<'a> {
    api: &'a Api,
    address: *mut u32,
    words: u64,
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        // SAFETY: the driver allocated it, and every copy has returned.
        let _ = unsafe { self.api.cuMemFreeHost(self.address) };
    }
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
                let mut id = 0;
                api.cuDeviceGet(&mut id, ordinal)?;
                devices.push(Device { id, resources: Mutex::default() });
            }
        }
        Ok(Self { api, devices })
    }

    /// Makes the GPU's context the current one of this thread.
    fn enter(&self, gpu: usize) -> Probed<Handle> {
        let mut resources = lock(&self.devices[gpu].resources);
        let mut context = resources.context.unwrap_or(null_mut());
        // SAFETY: the device and the context came from the driver.
        unsafe {
            if resources.context.is_none() {
                self.api.cuDevicePrimaryCtxRetain(&mut context, self.devices[gpu].id)?;
            }
            self.api.cuCtxSetCurrent(context)?;
        }
        Ok(*resources.context.insert(context))
    }

    fn load_image(&self, gpu: usize, image: &[u8]) -> Probed<Handle> {
        self.enter(gpu)?;
        let mut module = null_mut();
        // SAFETY: a context is current, and the image is aligned and ends in NUL.
        unsafe { self.api.cuModuleLoadData(&mut module, aligned(image).as_ptr().cast())? };
        Ok(module)
    }

    /// Finds a kernel, and has the driver compile its module if this is the first use.
    pub fn function(&self, gpu: usize, kernel: Kernel) -> Probed<Handle> {
        self.enter(gpu)?;
        let (source, name) = kernel.place();
        let resources = &self.devices[gpu].resources;
        let loaded = lock(resources).modules.get(&source).copied();
        let module = loaded.map_or_else(|| self.load_image(gpu, source.ptx()), Ok)?;
        lock(resources).modules.insert(source, module);
        let mut function = null_mut();
        // SAFETY: the module belongs to the current context.
        unsafe { self.api.cuModuleGetFunction(&mut function, module, name.as_ptr())? };
        Ok(function)
    }

    /// Starts a kernel, and does not wait for it. `arguments` are those of its source; of a 32-bit one, the driver
    /// reads the low half.
    pub fn start(&self, gpu: usize, kernel: Kernel, blocks: u32, arguments: &[u64]) -> Probed<()> {
        let function = self.function(gpu, kernel)?;
        let mut pointers: Vec<Handle> = arguments
            .iter()
            .map(|argument| std::ptr::from_ref(argument).cast_mut().cast())
            .collect();
        // SAFETY: the driver copies the arguments before it returns. A wrong address can fault only on the GPU.
        unsafe {
            let (stream, extra) = (null_mut(), null_mut());
            let pointers = pointers.as_mut_ptr();
            self.api
                .cuLaunchKernel(function, blocks, 1, 1, THREADS, 1, 1, 0, stream, pointers, extra)
        }
    }

    fn run(&self, gpu: usize, kernel: Kernel, arguments: &[u64]) -> Probed<()> {
        self.start(gpu, kernel, BLOCKS, arguments)?;
        // SAFETY: a context is current.
        unsafe { self.api.cuCtxSynchronize() }
    }

    /// Returns the seconds that the GPU took for `work`. `meanwhile` is called while the GPU is still busy with it.
    pub fn time(
        &self,
        gpu: usize,
        work: impl FnOnce() -> Probed<()>,
        meanwhile: impl FnOnce(),
    ) -> Probed<f64> {
        let [start, end] = self.events(gpu)?;
        // SAFETY: the event belongs to the current context.
        unsafe { self.api.cuEventRecord(start, null_mut())? };
        work()?;
        self.enter(gpu)?;
        // SAFETY: as above.
        unsafe { self.api.cuEventRecord(end, null_mut())? };
        meanwhile();
        let mut milliseconds = 0.0;
        // SAFETY: both events have been recorded.
        unsafe {
            self.api.cuCtxSynchronize()?;
            self.api.cuEventElapsedTime(&mut milliseconds, start, end)?;
        }
        Ok(f64::from(milliseconds).max(1e-9) / 1000.0)
    }

    fn events(&self, gpu: usize) -> Probed<[Handle; 2]> {
        self.enter(gpu)?;
        let mut resources = lock(&self.devices[gpu].resources);
        if let Some(events) = resources.events {
            return Ok(events);
        }
        let mut events = [null_mut(); 2];
        // SAFETY: a context is current.
        events.iter_mut().try_for_each(|event| unsafe { self.api.cuEventCreate(event, 0) })?;
        Ok(*resources.events.insert(events))
    }

    pub fn clear(&self, buffer: Buffer) -> Probed<()> {
        self.enter(buffer.gpu)?;
        // SAFETY: the buffer holds that many words.
        unsafe { self.api.cuMemsetD32_v2(buffer.address, 0, buffer.words as usize) }
    }

    pub fn write(&self, buffer: Buffer, words: &[u32]) -> Probed<()> {
        self.enter(buffer.gpu)?;
        let bytes = buffer.first(words.len() as u64).bytes();
        // SAFETY: both sides hold that many bytes.
        unsafe { self.api.cuMemcpyHtoD_v2(buffer.address, words.as_ptr(), bytes as usize) }
    }

    pub fn pin(&self, gpu: usize, words: u64) -> Probed<Pinned<'_>> {
        self.enter(gpu)?;
        let mut address = null_mut();
        // SAFETY: a context is current.
        unsafe { self.api.cuMemAllocHost_v2(&mut address, words as usize * 4)? };
        Ok(Pinned { api: &self.api, address, words })
    }

    pub fn copy_to_host(&self, from: Buffer, to: &mut Pinned) -> Probed<()> {
        self.enter(from.gpu)?;
        let bytes = from.first(to.words).bytes();
        // SAFETY: both sides hold that many bytes.
        unsafe { self.api.cuMemcpyDtoH_v2(to.address, from.address, bytes as usize) }
    }

    pub fn copy_from_host(&self, from: &Pinned, to: Buffer) -> Probed<()> {
        self.enter(to.gpu)?;
        let bytes = to.first(from.words).bytes();
        // SAFETY: both sides hold that many bytes.
        unsafe { self.api.cuMemcpyHtoD_v2(to.address, from.address, bytes as usize) }
    }

    /// Lets `from` reach the memory of `to` directly. Returns false if the hardware has no such path.
    pub fn connect(&self, from: usize, to: usize) -> Probed<bool> {
        let peer = self.enter(to)?;
        self.enter(from)?;
        let mut can = 0;
        // SAFETY: the devices and the context came from the driver.
        unsafe {
            self.api.cuDeviceCanAccessPeer(&mut can, self.devices[from].id, self.devices[to].id)?;
            if can == 0 {
                return Ok(false);
            }
            match self.api.cuCtxEnablePeerAccess(peer, 0) {
                Err(failure) if !failure.is(&[status::PEER_ACCESS_ALREADY_ENABLED]) => Err(failure),
                _ => Ok(true),
            }
        }
    }

    pub fn max_clock_mhz(&self, gpu: usize) -> Option<f64> {
        self.attribute(gpu, CLOCK_KHZ).ok().map(|khz| f64::from(khz) / 1000.0)
    }

    fn attribute(&self, gpu: usize, attribute: c_int) -> Probed<u32> {
        let mut value = 0;
        // SAFETY: the call only writes the integer given.
        unsafe { self.api.cuDeviceGetAttribute(&mut value, attribute, self.devices[gpu].id)? };
        Ok(value as u32)
    }

    fn describe(&self, gpu: usize) -> Probed<Gpu> {
        let device = self.devices[gpu].id;
        let mut name = [0; 256];
        let mut uuid = [0; 16];
        let mut bytes = 0;
        // SAFETY: each call writes within the value given, and the name's last byte stays NUL.
        unsafe {
            self.api.cuDeviceGetName(name.as_mut_ptr(), 255, device)?;
            self.api.cuDeviceGetUuid_v2(&mut uuid, device)?;
            self.api.cuDeviceTotalMem_v2(&mut bytes, device)?;
        }
        Ok(Gpu {
            multiprocessors: self.attribute(gpu, MULTIPROCESSORS).ok(),
            has_unified_memory: self.attribute(gpu, INTEGRATED) == Ok(1),
            name: CStr::from_bytes_until_nul(&name)
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
            uuid: [0..4, 4..6, 6..8, 8..10, 10..16]
                .map(|group| hex::encode(&uuid[group]))
                .join("-"),
            capability: Version::new(
                self.attribute(gpu, CAPABILITY_MAJOR)?,
                self.attribute(gpu, CAPABILITY_MINOR)?,
            ),
            memory_mib: bytes as u64 >> 20,
            ..Gpu::default()
        })
    }
}

impl Gpus for Cuda {
    fn observe(&self) -> Probed<Host> {
        let mut version = 0;
        // SAFETY: the call only writes the integer given.
        unsafe { self.api.cuDriverGetVersion(&mut version)? };
        let gpus = (0..self.devices.len()).map(|gpu| self.describe(gpu)).collect::<Probed<_>>()?;
        let mut host =
            Host { cuda: Version::from_cuda_api(version as u32), gpus, ..Host::default() };
        let chosen = crate::util::env_var(crate::cuda::VISIBLE_GPUS).unwrap_or_default();
        for (gpu, word) in host.gpus.iter_mut().zip(chosen.split(',')) {
            gpu.number = word.trim().parse().ok();
        }
        nvml::add_counters(&mut host);
        Ok(host)
    }

    fn memory(&self, gpu: usize) -> Probed<Memory> {
        self.enter(gpu)?;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: a context is current.
        unsafe { self.api.cuMemGetInfo_v2(&mut free, &mut total)? };
        Ok(Memory { free_bytes: free as u64, total_bytes: total as u64 })
    }

    fn allocate(&self, gpu: usize, words: u64) -> Probed<Buffer> {
        self.enter(gpu)?;
        let mut address = 0;
        // SAFETY: a context is current.
        unsafe { self.api.cuMemAlloc_v2(&mut address, words as usize * 4)? };
        Ok(Buffer { gpu, address, words })
    }

    fn answer(&self, buffer: Buffer, seed: u32) -> Probed<()> {
        self.run(buffer.gpu, Kernel::Answer, &[buffer.address, buffer.words, seed.into()])
    }

    fn fill(&self, buffer: Buffer, Pattern { seed, keep, flip }: Pattern) -> Probed<()> {
        let arguments = [buffer.address, buffer.words, seed.into(), keep.into(), flip.into()];
        self.run(buffer.gpu, Kernel::Fill, &arguments)
    }

    fn count_wrong(&self, buffer: Buffer, Pattern { seed, keep, flip }: Pattern) -> Probed<u64> {
        let resources = &self.devices[buffer.gpu].resources;
        let allocated = lock(resources).counter;
        let counter = allocated.map_or_else(|| self.allocate(buffer.gpu, 1), Ok)?;
        lock(resources).counter = Some(counter);
        self.clear(counter)?;
        let arguments =
            [buffer.address, buffer.words, seed.into(), counter.address, keep.into(), flip.into()];
        self.run(buffer.gpu, Kernel::Verify, &arguments)?;
        Ok(buffer.words.abs_diff(self.read(counter)?[0].into()))
    }

    fn read(&self, buffer: Buffer) -> Probed<Vec<u32>> {
        self.enter(buffer.gpu)?;
        let mut words = vec![0; buffer.words as usize];
        // SAFETY: both sides hold that many words.
        unsafe { self.api.cuMemcpyDtoH_v2(words.as_mut_ptr(), buffer.address, words.len() * 4)? };
        Ok(words)
    }

    fn copy(&self, from: Buffer, to: Buffer, repeats: u32) -> Probed<Option<f64>> {
        let target = self.enter(to.gpu)?;
        let source = self.enter(from.gpu)?;
        let bytes = from.first(to.words).bytes() as usize;
        // SAFETY: the contexts came from the driver, and both buffers hold `bytes`.
        let copy = |_| unsafe {
            if from.gpu == to.gpu {
                self.api.cuMemcpyDtoD_v2(to.address, from.address, bytes)
            } else {
                self.api.cuMemcpyPeer(to.address, target, from.address, source, bytes)
            }
        };
        let seconds = self.time(from.gpu, || (0..repeats).try_for_each(copy), || ())?;
        Ok(Some(seconds / f64::from(repeats)))
    }

    fn load(&self, image: &[u8]) -> Probed<()> {
        let module = self.load_image(0, image)?;
        // SAFETY: the module belongs to the current context.
        unsafe { self.api.cuModuleUnload(module) }
    }

    fn real(&self) -> Option<&Cuda> {
        Some(self)
    }
}

/// A copy that starts on an 8-byte boundary, as a fat binary must, and ends in NUL, as PTX must.
fn aligned(image: &[u8]) -> Vec<u64> {
    let word = |chunk: &[u8]| {
        u64::from_ne_bytes(std::array::from_fn(|index| chunk.get(index).copied().unwrap_or(0)))
    };
    image.chunks(8).map(word).chain([0]).collect()
}
