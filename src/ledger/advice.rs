//! What a run's use of its GPUs suggests for the next one.

use super::{Attempt, Run};
use crate::catalog::Catalog;
use crate::cuda::Binary;
use crate::monitor::Kind;
use crate::resolve::{self, PodRequirements};

/// A safety factor on the peak memory, because a peak between two samples is not seen.
const HEADROOM: f64 = 1.3;
/// With fewer samples, the job may have ended before its peak memory was measured.
const LEAST_SAMPLES: u64 = 3;

/// Suggests fewer or cheaper GPUs. `program` is called only if a smaller GPU might be enough.
pub fn advise(
    run: &Run,
    pod: &Attempt,
    program: impl FnOnce() -> Vec<Binary>,
    catalog: &Catalog,
) -> Vec<String> {
    let mut advice = Vec::new();
    let idle = pod
        .findings
        .iter()
        .find(|finding| finding.kind == Kind::IdleGpus && finding.gpus.len() < finding.gpu_count);
    let count = idle.map_or(pod.candidate.count, |idle| (idle.gpu_count - idle.gpus.len()) as u32);
    advice.extend(idle.map(|idle| format!("{}: --gpu-count {count} would do", idle.message)));
    let usage = pod.usage.as_ref().filter(|usage| {
        // The built-in prices say nothing of a market.
        run.job.capabilities().is_rented
            && pod.candidate.host.is_none()
            && usage.samples >= LEAST_SAMPLES
            && usage.mean_utilization_pct > Some(0.0)
    });
    let rented = &pod.candidate;
    let peak_gb = usage.and_then(|usage| usage.peak_memory_mib).map(|peak| peak / 1024.0);
    if let Some(peak_gb) = peak_gb.filter(|peak| peak * HEADROOM < f64::from(rented.vram_gb)) {
        let min_vram_gb = (peak_gb * HEADROOM).ceil() as u32;
        let wanted = PodRequirements {
            gpus: Vec::new(),
            count,
            min_vram_gb,
            pick: None,
            measured: Default::default(),
            force: false,
            data_center: None,
            ..run.job.wanted.clone()
        };
        let plan = resolve::plan(&wanted, &program(), &catalog.prices.offers(), catalog);
        // A MIG slice has the memory and a fraction of the cores.
        let is_cheaper_and_enough = |other: &&resolve::Candidate| {
            other.usd_per_hour * rented.count < rented.usd_per_hour * count
                && other.vram_gb < rented.vram_gb
                && !other.gpu.contains("MIG")
        };
        if let Some(other) = plan.candidates.iter().find(is_cheaper_and_enough) {
            let date = other.price_date.as_deref().unwrap_or_default();
            let how_many = if count == 1 { "the".into() } else { format!("{count} x") };
            advice.push(format!(
                "peak {peak_gb:.0} GB of {}: {how_many} {} would do, at {}/h on {date}; \
                 `gpudeploy validate` measures whether a run costs less there",
                rented.vram_gb, other.gpu, other.usd_per_hour
            ));
        }
    }
    advice
}
