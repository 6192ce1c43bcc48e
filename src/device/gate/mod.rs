//! The smoke stage: tests and measures all GPUs at once, and then the paths between them.

mod load;
mod memory;
mod peers;

use std::sync::Mutex;

use nvml_wrapper::Nvml;

use super::kernel::{self, ANSWERS, Pattern};
use super::nvml::{ErrorCounts, Meter};
use super::{Buffer, Gpus, Memory};
use crate::checks::gate::{Exercise, GateOrder, Level, Smoke};
use crate::checks::observed::{Gpu, Probed};
use crate::cuda::status;

const GIB: u64 = 1 << 30;
const TESTED_PCT: u64 = 85;
/// A GPU with less free memory than this counts as full.
const SMALLEST_TEST_BYTES: u64 = 1 << 20;

/// One GPU under test, with the memory that has been allocated on it.
struct Subject<'a> {
    gpus: &'a dyn Gpus,
    gpu: &'a Gpu,
    index: usize,
    level: Level,
    seed: u32,
    /// Speed is measured only on a real GPU that nothing else is using.
    is_timed: bool,
    answers: Buffer,
    /// `None` on a simulated GPU.
    load: Option<load::Buffers>,
    /// The first two blocks of the memory test. Copies go from one to the other.
    pair: [Buffer; 2],
    budget_bytes: u64,
    result: Exercise,
}

/// `before_peers` gets what is known before the paths between GPUs are tested, since those can hang.
pub fn smoke(
    gpus: &dyn Gpus,
    order: &GateOrder,
    before_peers: impl FnOnce(&Smoke),
) -> Probed<Smoke> {
    let host = gpus.observe()?;
    let nvml = gpus.real().and_then(|_| Nvml::init().ok());
    let memories = in_parallel(0..host.gpus.len(), |index| gpus.memory(index));
    let mut subjects = Vec::new();
    let mut smoke =
        Smoke { level: order.level, was_timed_before: order.was_timed_before, ..Smoke::default() };
    for (index, (gpu, memory)) in host.gpus.iter().zip(memories).enumerate() {
        let prepared = memory.and_then(|memory| Subject::new(gpus, gpu, index, &memory, order));
        match prepared {
            Ok(subject) => subjects.push(subject),
            Err(failure) if failure.is(&[status::OUT_OF_MEMORY, status::DEVICE_UNAVAILABLE]) => {
                smoke.unavailable.push((gpu.uuid.clone(), failure));
            }
            Err(failure) => return Err(failure),
        }
    }
    // GPUs often share a PCIe switch, so each has the bus to itself while its link is timed.
    let bus = Mutex::new(());
    let tested = in_parallel(&mut subjects, |subject| {
        subject.test(&Meter::new(nvml.as_ref(), subject.gpu), &bus)
    });
    tested.into_iter().collect::<Probed<()>>()?;
    smoke.gpus = subjects.iter().map(|subject| subject.result.clone()).collect();
    if let Some(path) = order.peers.filter(|_| subjects.len() > 1) {
        before_peers(&Smoke { unfinished_peers: Some(path), ..smoke.clone() });
        smoke.peers = peers::test(&subjects, path);
    }
    Ok(smoke)
}

fn in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        let finish = |thread: std::thread::ScopedJoinHandle<R>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(finish).collect()
    })
}

impl<'a> Subject<'a> {
    fn new(
        gpus: &'a dyn Gpus,
        gpu: &'a Gpu,
        index: usize,
        memory: &Memory,
        order: &GateOrder,
    ) -> Probed<Self> {
        // Unified memory is the system's RAM, so some of it is always taken.
        let taken_mib = (!gpu.has_unified_memory)
            .then_some(memory.total_bytes.saturating_sub(memory.free_bytes) >> 20);
        let is_in_use = taken_mib.is_some_and(|taken| {
            taken > order.max_taken_mib || gpu.counters.used_mib > Some(order.max_used_mib)
        });
        let answers = gpus.allocate(index, ANSWERS)?;
        // This also allocates the word in which `verify` counts, while there is room for it.
        gpus.count_wrong(answers, Pattern::random())?;
        let load = gpus.real().map(|cuda| load::Buffers::new(cuda, index, gpu)).transpose()?;
        // Filling a shared GPU can kill another job, and filling unified memory can freeze the machine.
        let most = if is_in_use || gpu.has_unified_memory { GIB } else { u64::MAX };
        let budget_bytes = (gpus.memory(index)?.free_bytes / 100 * TESTED_PCT).min(most);
        let pair = memory::allocate_pair(gpus, index, budget_bytes.max(SMALLEST_TEST_BYTES))?;
        Ok(Self {
            gpus,
            gpu,
            index,
            level: order.level,
            seed: fastrand::u32(..),
            is_timed: !order.was_timed_before && !is_in_use && load.is_some(),
            answers,
            load,
            pair,
            budget_bytes,
            result: Exercise {
                uuid: gpu.uuid.clone(),
                taken_mib,
                is_in_use,
                ..Exercise::default()
            },
        })
    }

    fn test(&mut self, meter: &Meter, bus: &Mutex<()>) -> Probed<()> {
        let errors_before = meter.errors();
        self.gpus.answer(self.answers, self.seed)?;
        let answers = (0..).zip(self.gpus.read(self.answers)?);
        let wrong = answers.filter(|&(index, word)| word != kernel::answer(index, self.seed));
        self.result.wrong_answers = wrong.count() as u64;
        // The load compares its results with these answers.
        if self.result.wrong_answers > 0 {
            return Ok(());
        }
        self.optional("tensor cores", |subject| subject.load_tensor_cores(meter))?;
        self.optional("arithmetic under load", |subject| subject.load_arithmetic(meter))?;
        // Copies are timed before the large allocation, since WSL then moves memory to the host.
        self.test_copies()?;
        self.optional("reading speed", Self::time_reads)?;
        self.optional("PCIe copies", |subject| subject.test_pcie(bus))?;
        self.test_memory()?;
        self.count_new_errors(&errors_before, &meter.errors());
        Ok(())
    }

    /// Runs a test that a healthy host may be unable to run. If so, the result says that it was left out, and why.
    fn optional(&mut self, name: &str, test: impl FnOnce(&mut Self) -> Probed<()>) -> Probed<()> {
        use status::{INVALID_PTX, NOT_FOUND, NOT_SUPPORTED, OUT_OF_MEMORY};
        match test(self) {
            Err(failure) if failure.is(&[INVALID_PTX, NOT_FOUND, NOT_SUPPORTED, OUT_OF_MEMORY]) => {
                self.result.not_run.push((name.into(), failure));
                Ok(())
            }
            result => result,
        }
    }

    fn count_new_errors(&mut self, before: &ErrorCounts, after: &ErrorCounts) {
        let new =
            |count: fn(&ErrorCounts) -> Option<u64>| count(after)?.checked_sub(count(before)?);
        let figures = &mut self.result.figures;
        figures.new_uncorrected_ecc_errors = new(|errors| errors.uncorrected_ecc);
        figures.new_corrected_ecc_errors = new(|errors| errors.corrected_ecc);
        figures.new_pcie_replays = new(|errors| errors.pcie_replays);
    }
}

/// In GB/s, to four significant digits.
fn speed(bytes: u64, seconds: f64) -> f64 {
    rounded(bytes as f64 / 1e9 / seconds)
}

fn rounded(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}
