//! Tests a GPU's memory, and times and verifies the copies within it and over PCIe.

use std::sync::Mutex;

use super::{GIB, SMALLEST_TEST_BYTES, Subject, speed};
use crate::checks::gate::Level;
use crate::checks::observed::Probed;
use crate::cuda::status::OUT_OF_MEMORY;
use crate::device::kernel::{Kernel, Pattern};
use crate::device::{Buffer, Gpus};
use crate::util::lock;

/// Several times any L2 cache.
const BLOCK_BYTES: u64 = GIB;
const PCIE_WORDS: u64 = (256 << 20) / 4;
const TIMED_REPEATS: u32 = 8;
/// The deep level's extra patterns, as in NVIDIA's DCGM.
const FIXED_WORDS: [u32; 4] = [0, 0xAAAA_AAAA, 0x5555_5555, !0];

/// Two blocks of one size. They are smaller where the driver gives out less than it reports as free.
pub fn allocate_pair(gpus: &dyn Gpus, gpu: usize, budget_bytes: u64) -> Probed<[Buffer; 2]> {
    // The timed kernels move four words at a time.
    let mut words = (budget_bytes / 2).min(BLOCK_BYTES) / 16 * 4;
    let mut first: Option<Buffer> = None;
    loop {
        match gpus.allocate(gpu, words) {
            Ok(second) if let Some(first) = first => return Ok([first.first(words), second]),
            Ok(block) => first = Some(block),
            Err(failure) if failure.is(&[OUT_OF_MEMORY]) && words * 8 > SMALLEST_TEST_BYTES => {
                words = words / 8 * 4;
            }
            Err(failure) => return Err(failure),
        }
    }
}

impl Subject<'_> {
    pub(super) fn test_memory(&mut self) -> Probed<()> {
        let mut blocks = self.pair.to_vec();
        for _ in 2..self.budget_bytes / blocks[0].bytes() {
            match self.gpus.allocate(self.index, blocks[0].words) {
                Ok(block) => blocks.push(block),
                Err(failure) if failure.is(&[OUT_OF_MEMORY]) => break,
                Err(failure) => return Err(failure),
            }
        }
        let hashed: Vec<Pattern> = blocks.iter().map(|_| Pattern::random()).collect();
        // With the complement, every bit has held both values.
        let mut passes = vec![hashed.iter().map(|pattern| pattern.complement()).collect(), hashed];
        if self.level == Level::Deep {
            passes.extend(FIXED_WORDS.map(|word| vec![Pattern::fixed(word); blocks.len()]));
        }
        for patterns in passes {
            // All blocks are written before any is read, in case two of them share cells.
            let filled = || blocks.iter().copied().zip(patterns.iter().copied());
            filled().try_for_each(|(block, pattern)| self.gpus.fill(block, pattern))?;
            for (block, pattern) in filled() {
                self.result.wrong_words += self.gpus.count_wrong(block, pattern)?;
            }
        }
        self.result.tested_mib = (blocks.len() as u64 * blocks[0].bytes()) >> 20;
        Ok(())
    }

    pub(super) fn test_copies(&mut self) -> Probed<()> {
        let [from, to] = self.pair;
        let pattern = Pattern::random();
        self.gpus.fill(from, pattern)?;
        let seconds = self.gpus.copy(from, to, TIMED_REPEATS)?;
        self.result.lost_in_copy = self.gpus.count_wrong(to, pattern)?;
        let timed = seconds.filter(|_| self.is_timed);
        self.result.bandwidth = timed.map(|seconds| speed(2 * from.bytes(), seconds));
        Ok(())
    }

    /// On some GPUs the driver's copy reaches less than half of what a kernel can read.
    pub(super) fn time_reads(&mut self) -> Probed<()> {
        let (Some(cuda), Some(load), true) = (self.gpus.real(), &self.load, self.is_timed) else {
            return Ok(());
        };
        let block = self.pair[0];
        let word = fastrand::u32(..);
        cuda.function(self.index, Kernel::Scan)?;
        cuda.fill(block, Pattern::fixed(word))?;
        cuda.clear(load.counts)?;
        let arguments = [block.address, block.words / 4, load.counts.address, word.into()];
        let scan = |_| cuda.start(self.index, Kernel::Scan, load.blocks, &arguments);
        let seconds = cuda.time(self.index, || (0..TIMED_REPEATS).try_for_each(scan), || ())?;
        let right: u64 = cuda.read(load.counts)?.into_iter().map(u64::from).sum();
        let repeats = u64::from(TIMED_REPEATS);
        self.result.wrong_words += right.abs_diff(block.words * repeats).div_ceil(repeats);
        self.result.figures.read_gb_s = Some(speed(block.bytes() * repeats, seconds));
        Ok(())
    }

    /// Copies a pattern to the host and back into the other block, where damage in either direction shows.
    pub(super) fn test_pcie(&mut self, bus: &Mutex<()>) -> Probed<()> {
        let Some(cuda) = self.gpus.real().filter(|_| !self.gpu.has_unified_memory) else {
            return Ok(());
        };
        let [from, to] = self.pair.map(|block| block.first(PCIE_WORDS));
        let pattern = Pattern::random();
        cuda.fill(from, pattern)?;
        let _bus = lock(bus);
        let mut pinned = cuda.pin(self.index, from.words)?;
        // An idle link runs at a lower speed, until a first copy wakes it.
        cuda.copy_to_host(to.first(to.words / 8), &mut pinned)?;
        let down = cuda.time(self.index, || cuda.copy_to_host(from, &mut pinned), || ())?;
        let up = cuda.time(self.index, || cuda.copy_from_host(&pinned, to), || ())?;
        self.result.lost_over_pcie = cuda.count_wrong(to, pattern)?;
        if self.is_timed {
            self.result.figures.pcie_from_gpu_gb_s = Some(speed(from.bytes(), down));
            self.result.figures.pcie_to_gpu_gb_s = Some(speed(from.bytes(), up));
        }
        Ok(())
    }
}
