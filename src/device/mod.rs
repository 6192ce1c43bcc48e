//! The GPUs of this machine, real or simulated, behind one trait.

mod api;
mod cuda;
mod gate;
mod kernel;
mod nvml;
pub mod sampler;
mod simulated;

pub use gate::smoke;
use kernel::Pattern;
#[cfg(test)]
pub use simulated::observe_model;

use crate::checks::observed::{Host, Probed};
use crate::util::env_var;

/// Names the model of a simulated GPU. A simulator sets it inside its pods.
pub const SIMULATED_GPU: &str = "GPUDEPLOY_SIMULATED_GPU";

/// Memory on a GPU, in 32-bit words. It lives until the process ends.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    gpu: usize,
    address: u64,
    words: u64,
}

impl Buffer {
    fn bytes(self) -> u64 {
        self.words * 4
    }

    /// Its start, up to this many words.
    fn first(self, words: u64) -> Self {
        Self { words: self.words.min(words), ..self }
    }
}

/// The memory of a GPU, once this process has a context on it.
pub struct Memory {
    free_bytes: u64,
    total_bytes: u64,
}

/// The GPUs of one machine. Any call can hang with a faulty driver, so use this only in a child process with a time
/// limit.
pub trait Gpus: Sync {
    /// Describes the host. It creates no CUDA context, so any memory in use belongs to another process.
    fn observe(&self) -> Probed<Host>;
    fn memory(&self, gpu: usize) -> Probed<Memory>;
    fn allocate(&self, gpu: usize, words: u64) -> Probed<Buffer>;
    /// Fills the buffer with the results of [`kernel::answer`].
    fn answer(&self, buffer: Buffer, seed: u32) -> Probed<()>;
    fn fill(&self, buffer: Buffer, pattern: Pattern) -> Probed<()>;
    /// How many words do not hold the pattern.
    fn count_wrong(&self, buffer: Buffer, pattern: Pattern) -> Probed<u64>;
    fn read(&self, buffer: Buffer) -> Probed<Vec<u32>>;
    /// Copies within or between GPUs, and returns the seconds that one copy took. `None` when simulated.
    fn copy(&self, from: Buffer, to: Buffer, repeats: u32) -> Probed<Option<f64>>;
    /// Loads one of the user's modules on the first GPU.
    fn load(&self, image: &[u8]) -> Probed<()>;
    /// The driver, for the tests that only make sense on real hardware.
    fn real(&self) -> Option<&cuda::Cuda>;
}

pub fn open() -> Probed<Box<dyn Gpus>> {
    match env_var(SIMULATED_GPU) {
        Some(model) => {
            let count = env_var("RUNPOD_GPU_COUNT")
                .or(env_var("GPU_COUNT"))
                .and_then(|count| count.parse().ok())
                .unwrap_or(1);
            Ok(Box::new(simulated::Simulated::new(&model, count)?))
        }
        None => Ok(Box::new(cuda::Cuda::open()?)),
    }
}
