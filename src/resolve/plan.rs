//! Turns offers into the pods to try, cheapest first, and keeps the reason for each one left out.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::planner::{Planner, Rejection};
use super::{Candidate, ExpectedUse, ImageFacts, Measured, Needs, Outcome, Pick};
use crate::catalog::sizing::Workload;
use crate::catalog::{Catalog, Cloud, Gpu, Offer};
use crate::cuda::Binary;
use crate::size::matrix::{self, Status};
use crate::util::{Cause, Exit, Failure, Usd, text};

/// What the user requires of a pod.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PodRequirements {
    /// Catalog names, or the provider's own ids; empty for any GPU.
    pub gpus: Vec<String>,
    pub count: u32,
    pub min_vram_gb: u32,
    pub max_price: Option<Usd>,
    pub clouds: Vec<Cloud>,
    pub data_center: Option<String>,
    pub image: Option<ImageFacts>,
    /// Catalog images that the provider could not find, and that are not chosen again.
    pub missing_images: Vec<String>,
    /// Programs that the command starts by name.
    pub tools: Vec<String>,
    /// False when the pod is only checked, and runs no job.
    pub has_command: bool,
    pub force: bool,
    pub pick: Option<Pick>,
    pub measured: Measured,
    pub workload: Option<Workload>,
    /// Bids are allowed too.
    pub spot: bool,
    pub expected: ExpectedUse,
    /// The machines that have failed, by provider. They are read from the ledger for each plan.
    #[serde(skip)]
    pub bad_hosts: BTreeMap<String, Vec<String>>,
    /// Every GPU model is of interest, and not only the cheapest offers.
    #[serde(skip)]
    pub lists_every_gpu: bool,
}

/// A GPU that is left out of a plan, with the reason and the fix.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Rejected {
    pub gpu: String,
    pub cloud: Option<Cloud>,
    pub cause: Cause,
    pub reason: String,
    pub fix: String,
}

/// The pods to try, best first, and the GPUs that were left out.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub candidates: Vec<Candidate>,
    pub rejected: Vec<Rejected>,
    pub notes: Vec<String>,
    /// Warnings about money that the first candidate would waste.
    pub warnings: Vec<String>,
    /// The price per hour of the most expensive pod that is left out only for lack of stock.
    pub highest_price_out_of_stock: Option<Usd>,
}

impl Plan {
    /// The highest price per hour at which a pod could be rented, now or once there is stock. The disk is not included.
    pub fn highest_price(&self) -> Option<Usd> {
        let in_stock = self.candidates.iter().map(|candidate| candidate.usd_per_hour);
        in_stock.chain(self.highest_price_out_of_stock).max()
    }

    /// As [`Self::highest_price`], with the disk. `disk` is its usual price.
    pub fn highest_rate(&self, disk: Usd) -> Usd {
        let in_stock = self.candidates.iter().map(Candidate::rate);
        in_stock.fold(self.highest_price().unwrap_or_default() + disk, Usd::max)
    }

    pub fn is_out_of_stock(&self) -> bool {
        self.rejected.iter().any(|rejected| rejected.cause == Cause::OutOfStock)
    }

    /// The error for a plan with no candidates. It gives the reason of the GPU that came closest to being suitable.
    pub fn refusal(&self) -> Failure {
        let mut failure = self.refusal_without_plan_hint();
        if self.rejected.len() > 1 {
            failure.next += "; `gpudeploy plan` gives the reason for each GPU";
        }
        failure
    }

    /// Like [`Self::refusal`], for output that already lists the reason for each GPU.
    pub fn refusal_without_plan_hint(&self) -> Failure {
        let distance = |rejected: &&Rejected| match rejected.cause {
            Cause::OutOfStock => 0,
            Cause::OverMaxPrice | Cause::MaxCost | Cause::NotValidated => 1,
            Cause::TooLittleMemory | Cause::TooFewGpus => 3,
            Cause::NotOffered | Cause::NotCuda | Cause::UnknownGpu => 4,
            _ => 2,
        };
        match self.rejected.iter().min_by_key(distance) {
            Some(nearest) => Failure::new(
                Exit::NothingToRent,
                nearest.cause.clone(),
                format!("nothing to rent: {}", nearest.reason),
                &nearest.fix,
            ),
            None => Failure::new(
                Exit::NothingToRent,
                Cause::OutOfStock,
                "no GPU at all is for rent",
                "try again later",
            ),
        }
    }
}

/// An offer, with its GPU if the catalog knows it.
type OfferedGpu<'a> = (&'a Offer, Option<Gpu>);

/// Ranks the offers that suit the job, and records why each of the others does not.
pub fn plan(
    wanted: &PodRequirements,
    program: &[Binary],
    offers: &[Offer],
    catalog: &Catalog,
) -> Plan {
    let has_gpu_code = program.iter().any(|binary| binary.with_kernels().next().is_some());
    let needs = Needs::of(program, &wanted.tools, wanted.has_command && !has_gpu_code, catalog);
    let planner = Planner::new(wanted, program, &needs, catalog);
    let offers = cheapest_first(offers, catalog);

    let mut plan = Plan::default();
    for (offer, gpu) in offers.iter().filter(|(offer, _)| wanted.clouds.contains(&offer.cloud)) {
        if wanted.gpus.is_empty() || wanted.gpus.iter().any(|name| is_named(name, offer, gpu)) {
            match planner.consider(offer, gpu.as_ref(), &mut plan.notes) {
                Ok(candidate) => plan.candidates.push(candidate),
                Err(Rejection { cause, reason, fix }) => {
                    // The offers come cheapest first.
                    if cause == Cause::OutOfStock {
                        plan.highest_price_out_of_stock =
                            Some(offer.usd_per_gpu_hour * wanted.count);
                    }
                    let gpu = gpu.as_ref().map_or(&offer.id, |gpu| &gpu.name).clone();
                    let rejected = Rejected { gpu, cloud: Some(offer.cloud), cause, reason, fix };
                    // A market has many offers of one GPU.
                    let is_alike = |other: &Rejected| {
                        (&other.gpu, other.cloud, &other.cause)
                            == (&rejected.gpu, rejected.cloud, &rejected.cause)
                    };
                    if offer.terms.is_none() || !plan.rejected.iter().any(is_alike) {
                        plan.rejected.push(rejected);
                    }
                }
            }
        }
    }
    plan.rejected.extend(wanted.gpus.iter().filter_map(|name| not_offered(name, wanted, &offers)));
    super::candidate::add_on_demand_prices(&mut plan.candidates);
    plan.notes.extend(super::pick::order(&mut plan.candidates, wanted));
    // A GPU that only --force allows is tried after every one that should work.
    plan.candidates.sort_by_key(|candidate| candidate.verdict.max(Outcome::Unknown));
    note_missing_libraries(&mut plan, &needs, catalog);
    note_workload_fit(&mut plan, wanted, catalog);
    plan
}

/// At the same price and in the same cloud, the GPU with faster memory comes first.
fn cheapest_first<'a>(offers: &'a [Offer], catalog: &Catalog) -> Vec<OfferedGpu<'a>> {
    let mut offers: Vec<OfferedGpu> =
        offers.iter().map(|offer| (offer, catalog.gpu_of_offer(&offer.id))).collect();
    offers.sort_by_key(|(offer, gpu)| {
        let bandwidth = gpu.as_ref().map(|gpu| gpu.bandwidth);
        (offer.usd_per_gpu_hour, offer.cloud, Reverse(bandwidth))
    });
    offers
}

fn is_named(name: &str, offer: &Offer, gpu: &Option<Gpu>) -> bool {
    name == offer.id || gpu.as_ref().is_some_and(|gpu| gpu.name == name)
}

/// Rejects a GPU that the user named, if none of the allowed clouds offers it.
fn not_offered(name: &str, wanted: &PodRequirements, offers: &[OfferedGpu]) -> Option<Rejected> {
    let clouds: Vec<Cloud> = offers
        .iter()
        .filter(|(offer, gpu)| is_named(name, offer, gpu))
        .map(|(offer, _)| offer.cloud)
        .collect();
    if clouds.iter().any(|cloud| wanted.clouds.contains(cloud)) {
        return None;
    }
    let fix = match clouds.first() {
        Some(cloud) => format!("use --cloud {cloud}"),
        None => "`gpudeploy gpus --on runpod` lists what Runpod rents, and `--on vast` what Vast.ai does".into(),
    };
    let allowed = text::join(&wanted.clouds, " or ");
    let reason = format!("{name} is not for rent in the {allowed} cloud");
    Some(Rejected { gpu: name.into(), cloud: None, cause: Cause::NotOffered, reason, fix })
}

/// Notes the libraries that the first candidate's image lacks.
fn note_missing_libraries(plan: &mut Plan, needs: &Needs, catalog: &Catalog) {
    let Some(first) = plan.candidates.first() else { return };
    let Some(image) = catalog.images.find(&first.image) else { return };
    let lacking = text::join(needs.startup_in(image, catalog).lacking, ", ");
    if !lacking.is_empty() {
        plan.notes.push(format!(
            "{} lacks {lacking}, or has too old a version, so the job must install that",
            image.name
        ));
    }
}

/// Says how well the job's workload would use the first candidate.
fn note_workload_fit(plan: &mut Plan, wanted: &PodRequirements, catalog: &Catalog) {
    let Some(workload) = &wanted.workload else { return };
    let Some(first) = plan.candidates.first() else { return };
    let Some(gpu) = catalog.gpu_of_offer(&first.provider_id) else { return };
    let price_per_gpu = Usd(first.usd_per_hour.0 / i64::from(first.count.max(1)));
    let cell = matrix::cell(workload, &gpu, wanted.count, Some(price_per_gpu), &catalog.workloads);
    match cell.status {
        Status::Full if cell.reason.is_empty() => {}
        Status::Full => plan.notes.push(format!("{}: {}", workload.name, cell.reason)),
        Status::IdleGpus | Status::NoFit => plan.warnings.push(cell.reason),
    }
}
