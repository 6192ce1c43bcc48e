//! The GPUs of this machine, real or simulated, behind one trait.

mod cuda;
mod exercise;
mod kernel;
mod nvml;
pub mod sampler;
mod simulated;

pub use exercise::smoke;
use kernel::Kernel;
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

/// The GPUs of one machine. Any call can hang with a faulty driver, so use this only in a child process with a time
/// limit.
pub trait Gpus {
    fn count(&self) -> usize;
    /// Describes the host. It creates no CUDA context, so any memory in use belongs to another process.
    fn observe(&self) -> Probed<Host>;
    fn free_words(&mut self, gpu: usize) -> Probed<u64>;
    fn allocate(&mut self, gpu: usize, words: u64) -> Probed<Buffer>;
    fn run(&mut self, kernel: Kernel, buffer: Buffer, seed: u32) -> Probed<()>;
    /// How many words hold the pattern of `seed`.
    fn verify(&mut self, buffer: Buffer, seed: u32) -> Probed<u64>;
    fn read(&mut self, buffer: Buffer) -> Probed<Vec<u32>>;
    /// Copies within or between GPUs, and returns the seconds that one copy took. `None` when simulated.
    fn copy(&mut self, from: Buffer, to: Buffer, repeats: u32) -> Probed<Option<f64>>;
    /// Loads one of the user's modules on the first GPU.
    fn load(&mut self, image: &[u8]) -> Probed<()>;
}

pub fn open() -> Probed<Box<dyn Gpus>> {
    match env_var(SIMULATED_GPU) {
        Some(model) => {
            let count =
                env_var("RUNPOD_GPU_COUNT").and_then(|count| count.parse().ok()).unwrap_or(1);
            Ok(Box::new(simulated::Simulated::new(&model, count)?))
        }
        None => Ok(Box::new(cuda::Cuda::open()?)),
    }
}
