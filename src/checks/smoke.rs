//! The `smoke` stage: does every GPU compute, store and copy data correctly?

use super::observed::{Gpu, Host, Probed, Smoke};
use super::{Fault, Judgement};
use crate::catalog::Catalog;
use crate::util::{Cause, text};

/// Shares of the data sheet's bandwidth. A healthy card reaches well over half, so these leave a wide margin.
const BROKEN_BANDWIDTH: f64 = 0.2;
const SLOW_BANDWIDTH: f64 = 0.5;
/// In GB/s. Even a copy through the host's memory is several times faster.
const SLOW_PEER_COPY: f64 = 0.5;

pub fn judge_smoke(seen: &Probed<Smoke>, host: &Host, catalog: &Catalog) -> Judgement {
    let smoke = match seen {
        Ok(smoke) if smoke.gpus.len() == host.gpus.len() && !smoke.gpus.is_empty() => smoke,
        Ok(_) => {
            return Judgement::failed(Fault::of_host(
                Cause::NoGpuVisible,
                "a GPU went away between two checks",
            ));
        }
        Err(failure) => return Judgement::failed(failure.into()),
    };
    let mut faults = Vec::new();
    let mut warnings = Vec::new();
    for (index, (run, gpu)) in smoke.gpus.iter().zip(&host.gpus).enumerate() {
        if run.wrong_answers > 0 {
            let answers = text::plural(run.wrong_answers as usize, "answer");
            faults.push(Fault::of_host(
                Cause::WrongAnswer,
                format!("GPU {index} got {answers} wrong"),
            ));
        }
        if run.wrong_words > 0 {
            let words = text::plural(run.wrong_words as usize, "word");
            let message = format!("GPU {index} lost {words} of a memory pattern");
            faults.push(Fault::of_host(Cause::HardwareFault, message));
        }
        if let Some((measured, rated)) = run.bandwidth.zip(rated_bandwidth(gpu, catalog))
            && measured < rated * SLOW_BANDWIDTH
        {
            let message =
                format!("GPU {index} moves {measured:.0} GB/s, and is rated for about {rated:.0}");
            if measured < rated * BROKEN_BANDWIDTH {
                faults.push(Fault::of_host(Cause::SlowMemory, message))
            } else {
                warnings.push(message)
            }
        }
    }
    for copy in &smoke.peers {
        let route = format!("a copy from GPU {} to GPU {}", copy.from, copy.to);
        if !copy.intact {
            faults.push(Fault::of_host(Cause::PeerCopyFailed, format!("{route} arrived damaged")));
        } else if let Some(speed) = copy.bandwidth.filter(|speed| *speed < SLOW_PEER_COPY) {
            warnings.push(format!("{route} ran at only {speed:.2} GB/s"));
        }
    }
    Judgement { fault: faults.into_iter().next(), summary: summary(smoke), warnings }
}

/// The data sheet's bandwidth in GB/s. It is scaled by memory, since a MIG slice may report the whole card's name.
fn rated_bandwidth(gpu: &Gpu, catalog: &Catalog) -> Option<f64> {
    let cards = catalog.find_gpus(&gpu.name).ok()?.gpus;
    let share = |vram_gb: u32| (gpu.memory_mib as f64 / 1024.0 / f64::from(vram_gb)).min(1.0);
    cards.iter().map(|card| f64::from(card.bandwidth) * share(card.vram_gb)).min_by(f64::total_cmp)
}

fn summary(smoke: &Smoke) -> String {
    let tested: u64 = smoke.gpus.iter().map(|run| run.tested_mib).sum();
    let mut summary = format!("right answers, {tested} MiB of memory intact");
    if let Some(slowest) = smoke.gpus.iter().filter_map(|run| run.bandwidth).min_by(f64::total_cmp)
    {
        summary += &format!(", {slowest:.0} GB/s");
    }
    if !smoke.peers.is_empty() {
        summary += ", peer copies intact";
    }
    summary
}
