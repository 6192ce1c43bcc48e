//! Keeps every multiprocessor of a GPU busy with checked work, and reads its clock and power meanwhile.

use std::collections::BTreeSet;
use std::time::Instant;

use super::{Subject, rounded};
use crate::checks::gate::{Figures, Level};
use crate::checks::observed::{Gpu, Probed};
use crate::cuda::throttle;
use crate::device::cuda::{Cuda, THREADS};
use crate::device::kernel::{self, FIRST_WITH_TENSOR_KERNEL, Kernel, TENSOR_OPERATIONS};
use crate::device::nvml::{Meter, Sample};
use crate::device::{Buffer, Gpus};
use crate::util::median;

/// The most that any multiprocessor runs at once, so that none can be left without one.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 8;
/// After the threads' counts, `burn` writes each block's multiprocessor, cycles and nanoseconds.
const RECORD_WORDS: usize = 3;
/// NVML is read once during each launch, which makes ten readings a second.
const LAUNCH_SECONDS: f64 = 0.1;
/// Fewer readings could not tell a brief slowdown from a lasting one.
const FEWEST_READINGS: usize = 3;

/// The seconds of tensor-core work and then of arithmetic. A hot GPU can take nearly two minutes to slow down.
fn seconds_of_load(level: Level) -> (f64, f64) {
    match level {
        Level::Quick => (0.5, 3.0),
        Level::Deep => (120.0, 30.0),
    }
}

/// The memory of the timed kernels.
#[derive(Clone, Copy)]
pub struct Buffers {
    pub blocks: u32,
    /// A word for each thread, and then a record for each block.
    pub counts: Buffer,
    tensor_cases: Buffer,
}

impl Buffers {
    pub fn new(cuda: &Cuda, index: usize, gpu: &Gpu) -> Probed<Self> {
        let blocks = gpu.multiprocessors.unwrap_or(1) * BLOCKS_PER_MULTIPROCESSOR;
        let words = u64::from(blocks) * (u64::from(THREADS) + RECORD_WORDS as u64);
        Ok(Self {
            blocks,
            counts: cuda.allocate(index, words)?,
            tensor_cases: cuda.allocate(index, kernel::TENSOR_TABLE_WORDS)?,
        })
    }
}

/// What a series of launches of one kernel gave.
#[derive(Default)]
struct Series {
    launches: Vec<Launch>,
    wrong: u64,
    multiprocessors: BTreeSet<u32>,
}

struct Launch {
    results_per_second: f64,
    sample: Sample,
    /// By the GPU's own cycle counter and timer.
    counted_mhz: Option<f64>,
}

impl Series {
    /// The later half of the launches, when the clock has settled.
    fn settled(&self) -> &[Launch] {
        let count = self.launches.len();
        &self.launches[(count / 2).min(count.saturating_sub(FEWEST_READINGS))..]
    }

    fn median(&self, figure: impl Fn(&Launch) -> Option<f64>) -> Option<f64> {
        median(self.settled().iter().filter_map(figure))
    }

    /// The throttle reasons that most readings show.
    fn usual_throttle_bits(&self) -> Option<u64> {
        let readings: Vec<u64> =
            self.settled().iter().filter_map(|launch| launch.sample.throttle_bits).collect();
        let is_usual = |bit: &u64| {
            2 * readings.iter().filter(|reading| *reading & bit != 0).count() > readings.len()
        };
        let bits = throttle::REASONS.iter().map(|reason| reason.0).filter(is_usual);
        (readings.len() >= FEWEST_READINGS).then(|| bits.sum())
    }
}

impl Subject<'_> {
    pub(super) fn load_tensor_cores(&mut self, meter: &Meter) -> Probed<()> {
        let (Some(cuda), Some(load)) = (self.gpus.real(), self.load) else { return Ok(()) };
        if self.gpu.capability < FIRST_WITH_TENSOR_KERNEL {
            self.result.is_too_old_for_tensor_test = true;
            return Ok(());
        }
        cuda.write(load.tensor_cases, &kernel::tensor_cases(self.seed))?;
        let seconds = seconds_of_load(self.level).0;
        let series = self.repeat(cuda, Kernel::Multiply, load.tensor_cases, seconds, meter)?;
        self.result.wrong_products = Some(series.wrong);
        if self.is_timed {
            let rate = series.median(|launch| Some(launch.results_per_second));
            let figures = &mut self.result.figures;
            figures.tensor_tflops = rate.map(|rate| rounded(rate * TENSOR_OPERATIONS / 1e12));
            // This is the hottest load, so heat may show here and be gone under the next.
            if self.level == Level::Deep {
                figures.throttle_bits =
                    series.usual_throttle_bits().map(|bits| bits & throttle::FAULTY);
                figures.temperature_c = series.median(|launch| launch.sample.temperature_c);
            }
        }
        Ok(())
    }

    pub(super) fn load_arithmetic(&mut self, meter: &Meter) -> Probed<()> {
        let Some(cuda) = self.gpus.real() else { return Ok(()) };
        let seconds = seconds_of_load(self.level).1;
        let series = self.repeat(cuda, Kernel::Burn, self.answers, seconds, meter)?;
        self.result.wrong_answers += series.wrong;
        if !self.is_timed {
            return Ok(());
        }
        let by_nvml = series.median(|launch| launch.sample.clock_mhz).zip(meter.max_clock_mhz());
        let counted =
            series.median(|launch| launch.counted_mhz).zip(cuda.max_clock_mhz(self.index));
        let (clock_mhz, max_clock_mhz) = by_nvml.or(counted).unzip();
        let earlier = std::mem::take(&mut self.result.figures);
        let temperature = series.median(|launch| launch.sample.temperature_c);
        let rate = series.median(|launch| Some(launch.results_per_second));
        self.result.figures = Figures {
            multiprocessors_tested: Some(series.multiprocessors.len() as u32),
            billion_answers_per_s: rate.map(|rate| rounded(rate / 1e9)),
            clock_mhz: clock_mhz.map(f64::round),
            max_clock_mhz,
            power_w: series.median(|launch| launch.sample.power_w).map(f64::round),
            temperature_c: temperature.into_iter().chain(earlier.temperature_c).reduce(f64::max),
            throttle_bits: series
                .usual_throttle_bits()
                .map(|bits| bits | earlier.throttle_bits.unwrap_or(0)),
            pcie_width: series.settled().iter().filter_map(|launch| launch.sample.pcie_width).max(),
            ..earlier
        };
        Ok(())
    }

    /// Launches a kernel again and again for about `seconds`. Where speed is not measured, it launches it once.
    fn repeat(
        &self,
        cuda: &Cuda,
        kernel: Kernel,
        table: Buffer,
        seconds: f64,
        meter: &Meter,
    ) -> Probed<Series> {
        let mut series = Series::default();
        let Some(Buffers { blocks, counts, .. }) = self.load else { return Ok(series) };
        cuda.function(self.index, kernel)?;
        let threads = (blocks * THREADS) as usize;
        let fewest = if let Kernel::Burn = kernel { FEWEST_READINGS } else { 1 };
        let mut repeats = 1_u32;
        let mut spent = 0.0;
        loop {
            let started = Instant::now();
            cuda.clear(counts)?;
            let arguments = [table.address, repeats.into(), counts.address, self.seed.into()];
            let mut sample = Sample::default();
            let mut blocked = 0.0;
            let launch = || {
                let result = cuda.start(self.index, kernel, blocks, &arguments);
                blocked = started.elapsed().as_secs_f64();
                result
            };
            let busy = cuda.time(self.index, launch, || sample = meter.sample())?;
            let words = cuda.read(counts)?;
            let (right, records) = words.split_at(threads);
            // One comparison of the whole is much faster, and the GPU is idle meanwhile.
            if right != vec![repeats; threads] {
                series.wrong +=
                    right.iter().map(|&count| u64::from(count.abs_diff(repeats))).sum::<u64>();
            }
            let records = records.chunks(RECORD_WORDS).filter(|record| record[2] > 0);
            series.multiprocessors.extend(records.clone().map(|record| record[0]));
            let clocks = records.map(|record| f64::from(record[1]) * 1000.0 / f64::from(record[2]));
            series.launches.push(Launch {
                results_per_second: threads as f64 * f64::from(repeats) / busy,
                sample,
                counted_mhz: median(clocks),
            });
            spent += busy.max(started.elapsed().as_secs_f64());
            if series.wrong > 0
                || !self.is_timed
                || spent >= seconds && series.launches.len() >= fewest
            {
                return Ok(series);
            }
            // A short launch is mostly overhead, so it grows in steps.
            let factor = (LAUNCH_SECONDS / busy.max(blocked)).min(16.0);
            repeats = ((f64::from(repeats) * factor) as u32).max(1);
        }
    }
}
