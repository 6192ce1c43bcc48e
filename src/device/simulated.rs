//! A GPU that the CPU simulates, for rehearsals. It measures nothing.

use std::sync::Mutex;

use super::kernel::{self, Pattern};
use super::{Buffer, Gpus, Memory};
use crate::catalog::Catalog;
use crate::checks::observed::{Gpu, Host, ProbeFailure, Probed};
use crate::cuda::Version;
use crate::util::{env_var, lock, sha256_hex};

const FREE_BYTES: u64 = 5 << 18;
const DEFAULT_CUDA: Version = Version::new(13, 0);

/// Simulated GPUs, whose memory is ordinary vectors.
pub struct Simulated {
    host: Host,
    memory: Mutex<Vec<Vec<u32>>>,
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
        let machine = env_var("RUNPOD_POD_HOSTNAME")
            .or(env_var("RUNPOD_POD_ID"))
            .or(env_var("CONTAINER_ID"))
            .unwrap_or_default();
        Ok(Self { host: observe_model(model, count, cuda, &machine)?, memory: Mutex::default() })
    }

    fn write(&self, buffer: Buffer, word_at: impl Fn(u64) -> u32) -> Probed<()> {
        let words = &mut lock(&self.memory)[buffer.address as usize];
        (0..buffer.words).zip(words).for_each(|(index, word)| *word = word_at(index));
        Ok(())
    }
}

impl Gpus for Simulated {
    fn observe(&self) -> Probed<Host> {
        Ok(self.host.clone())
    }

    fn memory(&self, _: usize) -> Probed<Memory> {
        Ok(Memory { free_bytes: FREE_BYTES, total_bytes: FREE_BYTES })
    }

    fn allocate(&self, gpu: usize, words: u64) -> Probed<Buffer> {
        let mut memory = lock(&self.memory);
        memory.push(vec![0; words as usize]);
        Ok(Buffer { gpu, address: memory.len() as u64 - 1, words })
    }

    fn answer(&self, buffer: Buffer, seed: u32) -> Probed<()> {
        self.write(buffer, |index| kernel::answer(index, seed))
    }

    fn fill(&self, buffer: Buffer, pattern: Pattern) -> Probed<()> {
        self.write(buffer, |index| pattern.word(index))
    }

    fn count_wrong(&self, buffer: Buffer, pattern: Pattern) -> Probed<u64> {
        let words = (0..).zip(self.read(buffer)?);
        Ok(words.filter(|(index, word)| *word != pattern.word(*index)).count() as u64)
    }

    fn read(&self, buffer: Buffer) -> Probed<Vec<u32>> {
        Ok(lock(&self.memory)[buffer.address as usize][..buffer.words as usize].to_vec())
    }

    fn copy(&self, from: Buffer, to: Buffer, _: u32) -> Probed<Option<f64>> {
        let words = self.read(from)?;
        self.write(to.first(from.words), |index| words[index as usize]).map(|()| None)
    }

    fn load(&self, _: &[u8]) -> Probed<()> {
        Ok(())
    }

    fn real(&self) -> Option<&super::cuda::Cuda> {
        None
    }
}
