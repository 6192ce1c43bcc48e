//! A GPU that the CPU simulates, for rehearsals. It measures nothing.

use super::{Buffer, Gpus, Kernel};
use crate::catalog::Catalog;
use crate::checks::observed::{Gpu, Host, ProbeFailure, Probed};
use crate::cuda::Version;
use crate::util::{env_var, sha256_hex};

const FREE_WORDS: u64 = 5 << 16;
const DEFAULT_CUDA: Version = Version::new(13, 0);

/// Simulated GPUs, whose memory is ordinary vectors.
pub struct Simulated {
    host: Host,
    memory: Vec<Vec<u32>>,
}

/// What a healthy host with this model would report. Its UUIDs are derived from `machine`.
pub fn observe_model(
    model: &str,
    count: usize,
    cuda: Option<Version>,
    machine: &str,
) -> Probed<Host> {
    let catalog = Catalog::built_in();
    let card = catalog
        .find_gpus(model)
        .map_err(|error| ProbeFailure::NoDriver { detail: error.message })?
        .gpus
        .swap_remove(0);
    let gpu = |index| Gpu {
        name: model.to_owned(),
        uuid: format!("SIMULATED-{}-{index}", &sha256_hex(machine)[..12]),
        capability: card.capability.unwrap_or_default(),
        memory_mib: u64::from(card.vram_gb) * 960,
        ..Gpu::default()
    };
    let cuda = cuda.unwrap_or(DEFAULT_CUDA);
    let driver = catalog.toolkits.release(cuda).map(|toolkit| toolkit.native);
    Ok(Host {
        simulated: true,
        driver,
        cuda,
        gpus: (0..count).map(gpu).collect(),
        ..Host::default()
    })
}

impl Simulated {
    pub fn new(model: &str, count: usize) -> Probed<Self> {
        let version = |name| env_var(name).and_then(|cuda| cuda.parse().ok());
        // Unless the simulator says otherwise, the host is as new as was ordered.
        let cuda = version("GPUDEPLOY_SIMULATED_CUDA")
            .or(version("GPUDEPLOY_MIN_CUDA").max(Some(DEFAULT_CUDA)));
        let machine =
            env_var("RUNPOD_POD_HOSTNAME").or(env_var("RUNPOD_POD_ID")).unwrap_or_default();
        Ok(Self { host: observe_model(model, count, cuda, &machine)?, memory: Vec::new() })
    }

    fn words(&mut self, buffer: Buffer) -> &mut [u32] {
        &mut self.memory[buffer.address as usize][..buffer.words as usize]
    }
}

impl Gpus for Simulated {
    fn count(&self) -> usize {
        self.host.gpus.len()
    }

    fn observe(&self) -> Probed<Host> {
        Ok(self.host.clone())
    }

    fn free_words(&mut self, _: usize) -> Probed<u64> {
        Ok(FREE_WORDS)
    }

    fn allocate(&mut self, gpu: usize, words: u64) -> Probed<Buffer> {
        self.memory.push(vec![0; words as usize]);
        Ok(Buffer { gpu, address: self.memory.len() as u64 - 1, words })
    }

    fn run(&mut self, kernel: Kernel, buffer: Buffer, seed: u32) -> Probed<()> {
        for (index, word) in (0..).zip(self.words(buffer)) {
            *word = kernel.expected(index, seed);
        }
        Ok(())
    }

    fn verify(&mut self, buffer: Buffer, seed: u32) -> Probed<u64> {
        Ok((0..)
            .zip(self.words(buffer))
            .filter(|(index, word)| **word == Kernel::Fill.expected(*index, seed))
            .count() as u64)
    }

    fn read(&mut self, buffer: Buffer) -> Probed<Vec<u32>> {
        Ok(self.words(buffer).to_vec())
    }

    fn copy(&mut self, from: Buffer, to: Buffer, _: u32) -> Probed<Option<f64>> {
        let words = self.read(from)?;
        self.words(to).copy_from_slice(&words);
        Ok(None)
    }

    fn load(&mut self, _: &[u8]) -> Probed<()> {
        Ok(())
    }
}
