//! Picks the GPUs to measure: those that the user named, or else a few that are worth trying.

use super::ranking::Ranked;
use crate::catalog::Catalog;
use crate::job::DEFAULT_VRAM_GB;
use crate::job::prepare::Prepared;
use crate::resolve::Candidate;
use crate::run::{Client, JobRequest};
use crate::util::{Exit, Failure, Result};

/// From this size on, a GPU holds the models that the cheap ones do not.
const LARGE_GB: u32 = 40;

/// More pods at once would pass the provider's rate limit.
const MOST_GPUS: usize = 8;

/// A GPU that is to be measured, and why.
pub struct Shortlisted {
    pub pod: Candidate,
    pub why: String,
}

/// Returns the GPUs to measure, and those that the user named and cannot have.
pub async fn pick_gpus(
    client: &Client,
    request: &JobRequest,
    base: &Prepared,
    offline: bool,
) -> Result<(Vec<Shortlisted>, Vec<Ranked>)> {
    let named = &base.job.wanted.gpus;
    let mut on_demand = base.clone();
    on_demand.job.wanted.spot = false;
    on_demand.job.wanted.lists_every_gpu = !named.is_empty();
    let (plan, _) = client.plan(&mut on_demand, offline).await?;
    let mut picks: Vec<Shortlisted> = Vec::new();
    let mut add = |pod: &Candidate, why: &str| {
        if !picks.iter().any(|pick| pick.pod.gpu == pod.gpu) {
            picks.push(Shortlisted { pod: pod.clone(), why: why.into() });
        }
    };
    plan.candidates.iter().filter(|_| !named.is_empty()).for_each(|pod| add(pod, "it was named"));
    // One GPU in the job file is the one in use, which others are to be compared with.
    if named.len() < 2 && request.settings.gpu.types.is_empty() {
        let mut any = on_demand;
        let wanted = &mut any.job.wanted;
        wanted.gpus.clear();
        wanted.lists_every_gpu = true;
        if wanted.min_vram_gb == 0 && wanted.workload.is_none() {
            wanted.min_vram_gb = DEFAULT_VRAM_GB;
        }
        let (plan, _) = client.plan(&mut any, offline).await?;
        shortlist(&plan.candidates, &client.catalog).iter().for_each(|(pod, why)| add(pod, why));
    }
    if picks.is_empty() {
        return Err(plan.refusal());
    } else if picks.len() > MOST_GPUS {
        let message = format!(
            "{} GPUs are named, and at most {MOST_GPUS} can be measured at once",
            picks.len()
        );
        return Err(Failure::input(message, "name fewer with --gpu-type"));
    }
    let mut left_out: Vec<Ranked> = Vec::new();
    for rejected in plan.rejected.iter().filter(|_| !named.is_empty()) {
        let mut listed =
            picks.iter().map(|pick| &pick.pod.gpu).chain(left_out.iter().map(|ranked| &ranked.gpu));
        if !listed.any(|gpu| *gpu == rejected.gpu) {
            client.warn(&format!("{} is left out: {}", rejected.gpu, rejected.reason));
            let failure = Failure::new(
                Exit::NothingToRent,
                rejected.cause.clone(),
                &rejected.reason,
                &rejected.fix,
            );
            left_out.push(Ranked::unavailable(&rejected.gpu, failure));
        }
    }
    Ok((picks, left_out))
}

/// Each pick, with the reason for it. `candidates` come cheapest first.
///
/// Memory bandwidth stands for speed, since it limits most training and nearly all serving.
fn shortlist<'a>(candidates: &'a [Candidate], catalog: &Catalog) -> Vec<(&'a Candidate, String)> {
    let bandwidth =
        |pod: &Candidate| catalog.gpu_of_offer(&pod.provider_id).map_or(0, |gpu| gpu.bandwidth);
    let value = |pod: &Candidate| f64::from(bandwidth(pod)) / pod.usd_per_hour.dollars();
    let best_value = |is_allowed: &dyn Fn(&Candidate) -> bool| {
        candidates.iter().filter(|pod| is_allowed(pod)).max_by(|a, b| value(a).total_cmp(&value(b)))
    };
    let (Some(cheapest), Some(best)) = (candidates.first(), best_value(&|_| true)) else {
        return Vec::new();
    };
    let most_gb = cheapest.vram_gb.max(best.vram_gb);
    let large = best_value(&|pod| pod.vram_gb >= LARGE_GB && pod.vram_gb > most_gb);
    let fastest_so_far =
        [Some(cheapest), Some(best), large].into_iter().flatten().map(bandwidth).max().unwrap_or(0);
    let fast = best_value(&|pod| 2 * bandwidth(pod) >= 3 * fastest_so_far);
    let picks = [
        (Some(cheapest), "the lowest price"),
        (Some(best), "the most memory bandwidth for the price"),
        (large, "the best value with more memory, in case the job needs it"),
        (fast, "the best value among much faster GPUs"),
    ];
    let mut list: Vec<(&Candidate, String)> = Vec::new();
    for (pod, why) in picks.into_iter().filter_map(|(pod, why)| Some((pod?, why))) {
        if !list.iter().any(|(other, _)| other.gpu == pod.gpu) {
            list.push((pod, format!("{why}: {} GB, {} GB/s", pod.vram_gb, bandwidth(pod))));
        }
    }
    list
}
