//! Turns offers into the pods to try, cheapest first, and keeps the reason for each one left out.

use serde::{Deserialize, Serialize};

use super::image::{Choice, OLDEST_USUAL_HOST, glibc_advice};
use super::{Device, Host, ImageFacts, Measured, Needs, Outcome, Pick, judge_and_advise};
use crate::catalog::sizing::Workload;
use crate::catalog::{Catalog, Cloud, Gpu, Image, Offer};
use crate::cuda::{Binary, Version};
use crate::size::matrix::{self, Status};
use crate::util::Cause;
use crate::util::{Exit, Failure, Usd, text};

/// What the user asks of a pod.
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
    /// False when the pod is only to be validated.
    pub has_command: bool,
    pub force: bool,
    pub pick: Option<Pick>,
    pub measured: Measured,
    pub workload: Option<Workload>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub gpu: String,
    pub provider_id: String,
    pub cloud: Cloud,
    pub count: u32,
    pub vram_gb: u32,
    /// For all its GPUs, without the disk.
    pub usd_per_hour: Usd,
    pub price_date: Option<String>,
    pub min_cuda: Option<Version>,
    pub verdict: Outcome,
    pub reason: String,
    pub image: String,
    /// Where there is stock, if known.
    pub data_centers: Vec<String>,
    /// From a validation of this job; `None` where there is only a price.
    #[serde(default)]
    pub measured_seconds: Option<f64>,
    #[serde(default)]
    pub cost_per_run_usd: Option<Usd>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Rejected {
    pub gpu: String,
    pub cloud: Option<Cloud>,
    pub cause: Cause,
    pub reason: String,
    pub fix: String,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub candidates: Vec<Candidate>,
    pub rejected: Vec<Rejected>,
    pub notes: Vec<String>,
    /// Of money that the first candidate would waste.
    pub warnings: Vec<String>,
}

impl Plan {
    pub fn is_out_of_stock(&self) -> bool {
        self.rejected.iter().any(|rejected| rejected.cause == Cause::OutOfStock)
    }

    /// Why there is nothing to rent, told by the nearest miss.
    pub fn refusal(&self) -> Failure {
        let mut failure = self.refusal_beside_table();
        if self.rejected.len() > 1 {
            failure.next += "; `gpudeploy plan` gives the reason for each GPU";
        }
        failure
    }

    pub fn refusal_beside_table(&self) -> Failure {
        let distance = |rejected: &&Rejected| match rejected.cause {
            Cause::OutOfStock => 0,
            Cause::OverMaxPrice | Cause::NotValidated => 1,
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
                "Runpod offers no GPU at all",
                "try again later",
            ),
        }
    }
}

type Refusal = (Cause, String, String);

pub fn plan(
    wanted: &PodRequirements,
    program: &[Binary],
    offers: &[Offer],
    catalog: &Catalog,
) -> Plan {
    let has_gpu_code = program.iter().any(|binary| binary.with_kernels().next().is_some());
    let needs = Needs::of(program, &wanted.tools, wanted.has_command && !has_gpu_code, catalog);
    let planner = Planner {
        wanted,
        program,
        catalog,
        needs: &needs,
        choices: choices(wanted, &needs, catalog),
    };
    let mut plan = Plan::default();

    let mut offers: Vec<(&Offer, Option<Gpu>)> =
        offers.iter().map(|offer| (offer, catalog.gpu_of_offer(&offer.id))).collect();
    offers.sort_by_key(|(offer, gpu)| {
        (
            offer.usd_per_gpu_hour,
            offer.cloud,
            std::cmp::Reverse(gpu.as_ref().map(|gpu| gpu.bandwidth)),
        )
    });
    let is_named = |name: &String, offer: &Offer, gpu: &Option<Gpu>| {
        *name == offer.id || gpu.as_ref().is_some_and(|gpu| gpu.name == *name)
    };
    for (offer, gpu) in offers.iter().filter(|(offer, _)| wanted.clouds.contains(&offer.cloud)) {
        if wanted.gpus.is_empty() || wanted.gpus.iter().any(|name| is_named(name, offer, gpu)) {
            match planner.consider(offer, gpu.as_ref(), &mut plan.notes) {
                Ok(candidate) => plan.candidates.push(candidate),
                Err((cause, reason, fix)) => {
                    let gpu = gpu.as_ref().map_or(&offer.id, |gpu| &gpu.name).clone();
                    plan.rejected.push(Rejected {
                        gpu,
                        cloud: Some(offer.cloud),
                        cause,
                        reason,
                        fix,
                    });
                }
            }
        }
    }
    for name in &wanted.gpus {
        let clouds: Vec<Cloud> = offers
            .iter()
            .filter(|(offer, gpu)| is_named(name, offer, gpu))
            .map(|(offer, _)| offer.cloud)
            .collect();
        if !clouds.iter().any(|cloud| wanted.clouds.contains(cloud)) {
            let fix = clouds
                .first()
                .map_or("`gpudeploy gpus --on runpod` lists what it rents".into(), |cloud| {
                    format!("use --cloud {cloud}")
                });
            let reason = format!(
                "Runpod does not rent {name} in its {} cloud",
                text::join(&wanted.clouds, " or ")
            );
            plan.rejected.push(Rejected {
                gpu: name.clone(),
                cloud: None,
                cause: Cause::NotOffered,
                reason,
                fix,
            });
        }
    }
    plan.notes.extend(super::pick::order(&mut plan.candidates, wanted.pick, &wanted.measured));
    // A forced GPU is still tried only after every one that should work.
    plan.candidates.sort_by_key(|candidate| candidate.verdict.max(Outcome::Unknown));
    let first_image = plan.candidates.first().and_then(|first| catalog.images.find(&first.image));
    if let Some(image) = first_image {
        let lacking = text::join(needs.startup_in(image, catalog).lacking, ", ");
        plan.notes.extend((!lacking.is_empty()).then(|| {
            format!(
                "{} lacks {lacking}, or has too old a version, so the job must install that",
                image.name
            )
        }));
    }
    let first = plan.candidates.first().and_then(|first| {
        Some((
            catalog.gpu_of_offer(&first.provider_id)?,
            Usd(first.usd_per_hour.0 / i64::from(first.count.max(1))),
        ))
    });
    if let Some((workload, (gpu, price))) = wanted.workload.as_ref().zip(first) {
        let cell = matrix::cell(workload, &gpu, wanted.count, Some(price), &catalog.workloads);
        match cell.status {
            Status::Full => plan.notes.extend(
                (!cell.reason.is_empty()).then(|| format!("{}: {}", workload.name, cell.reason)),
            ),
            Status::IdleGpus | Status::NoFit => plan.warnings.push(cell.reason),
        }
    }
    plan
}

/// The catalog images to choose among; none where the user named an image.
fn choices<'a>(
    wanted: &PodRequirements,
    needs: &Needs,
    catalog: &'a Catalog,
) -> Result<Vec<Choice<'a>>, Refusal> {
    let too_old = |image: &Image| {
        let needed =
            needs.startup_in(image, catalog).glibc.filter(|needed| *needed > image.glibc)?;
        let (name, has) = (&image.name, image.glibc);
        let reason = match wanted.image {
            Some(_) => format!("the program needs glibc {needed}, and {name} has {has}"),
            None => {
                format!("the program needs glibc {needed}, and the newest catalog image has {has}")
            }
        };
        let fix = match catalog.images.images.iter().any(|other| other.glibc >= needed) {
            true => "leave out --image, and one that has it is chosen".into(),
            false => glibc_advice(needed, catalog),
        };
        Some((Cause::GlibcTooOld, reason, fix))
    };
    if let Some(named) = &wanted.image {
        let refusal = catalog.images.find(&named.name).and_then(too_old).filter(|_| !wanted.force);
        return refusal.map_or(Ok(Vec::new()), Err);
    }
    let mut choices = needs.choices(catalog);
    let any_would_do = !choices.is_empty();
    choices.retain(|choice| !wanted.missing_images.contains(&choice.image.name));
    let fix = "name an image that has all that the job needs with --image".to_owned();
    if !choices.is_empty() || wanted.force && fullest(wanted, catalog).is_some() {
        Ok(choices)
    } else if any_would_do {
        let reason = format!(
            "every image that suits the job is missing from its registry: {}",
            wanted.missing_images.join(", ")
        );
        Err((Cause::ImagePullFailed, reason, fix))
    } else {
        let no_image =
            (Cause::MissingLibrary, "no image has all that the program needs".into(), fix);
        Err(fullest(wanted, catalog).and_then(too_old).unwrap_or(no_image))
    }
}

/// The image to try with `--force` when none would do.
fn fullest<'a>(wanted: &PodRequirements, catalog: &'a Catalog) -> Option<&'a Image> {
    let images =
        catalog.images.images.iter().filter(|image| !wanted.missing_images.contains(&image.name));
    images.max_by_key(|image| (image.glibc, image.has_development_tools(), image.cuda))
}

struct Planner<'a> {
    wanted: &'a PodRequirements,
    program: &'a [Binary],
    catalog: &'a Catalog,
    needs: &'a Needs<'a>,
    choices: Result<Vec<Choice<'a>>, Refusal>,
}

impl Planner<'_> {
    fn consider(
        &self,
        offer: &Offer,
        gpu: Option<&Gpu>,
        notes: &mut Vec<String>,
    ) -> Result<Candidate, Refusal> {
        let (wanted, toolkits) = (self.wanted, &self.catalog.toolkits);
        let Some(gpu) = gpu else {
            return Err((
                Cause::UnknownGpu,
                format!("{} is not in the catalog", offer.id),
                "add it to gpus.toml, or update gpudeploy".into(),
            ));
        };
        let name = &gpu.name;
        let device = Device {
            cpu: Some(if gpu.arm_host { "aarch64" } else { "x86_64" }),
            ..Device::of(gpu, toolkits)
        };
        let mut verdict = judge_and_advise(self.program, &device, Host::default(), self.catalog);
        if gpu.capability.is_none() || verdict.outcome >= Outcome::Partly && !wanted.force {
            return Err((
                verdict.cause.unwrap_or(Cause::CannotTell),
                verdict.reason,
                verdict.fix.unwrap_or_default(),
            ));
        }
        if !wanted.has_command && self.program.is_empty() {
            (verdict.outcome, verdict.reason) =
                (Outcome::Runs, "only the smoke kernel is run".into());
        }
        for note in verdict.notes {
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
        if gpu.vram_gb < wanted.min_vram_gb {
            let reason = format!(
                "{name} has {} GB, under the {} GB asked for",
                gpu.vram_gb, wanted.min_vram_gb
            );
            return Err((Cause::TooLittleMemory, reason, "lower --min-vram".into()));
        }
        let cell = wanted.workload.as_ref().map(|workload| {
            matrix::cell(workload, gpu, wanted.count, None, &self.catalog.workloads)
        });
        if let Some(cell) = cell.filter(|cell| cell.status == Status::NoFit && !wanted.force) {
            return Err((Cause::TooLittleMemory, cell.reason, "choose another GPU".into()));
        }
        if offer.max_count < wanted.count {
            return Err((
                Cause::TooFewGpus,
                format!("a pod holds at most {} of {name}", offer.max_count),
                "lower --gpu-count".into(),
            ));
        }
        let usd_per_hour = offer.usd_per_gpu_hour * wanted.count;
        if let Some(most) = wanted.max_price.filter(|most| usd_per_hour > *most) {
            return Err((
                Cause::OverMaxPrice,
                format!("{name} costs {usd_per_hour}/h, over the limit of {most}/h"),
                "raise --max-price".into(),
            ));
        }
        if wanted.measured.cleared.as_ref().is_some_and(|cleared| !cleared.contains(name))
            && !wanted.force
        {
            let reason = format!(
                "the job file requires a validation, and none of this program has passed on a real {name}"
            );
            return Err((
                Cause::NotValidated,
                reason,
                format!("run `gpudeploy validate --to '{name}'`, or pass --force"),
            ));
        }
        let program_cuda = verdict.min_driver.and_then(|driver| toolkits.cuda_needed_for(driver));
        let program_cuda =
            program_cuda.max(wanted.workload.as_ref().map(|_| self.catalog.workloads.min_cuda));
        let newest_cuda = device
            .last_branch
            .and_then(|last| toolkits.cuda_of(crate::cuda::Driver::newest_of(last)));
        let (image, min_cuda) = self.pick_image(offer, gpu, program_cuda, newest_cuda)?;
        let data_centers = match (&offer.data_centers, &wanted.data_center) {
            (Some(stocked), Some(asked)) if !stocked.contains(asked) => {
                return Err(sold_out(format!("{name} has no stock in {asked}")));
            }
            _ if !offer.in_stock => return Err(sold_out(format!("{name} is out of stock"))),
            (_, Some(asked)) => vec![asked.clone()],
            (stocked, None) => stocked.clone().unwrap_or_default(),
        };
        Ok(Candidate {
            gpu: name.clone(),
            provider_id: offer.id.clone(),
            cloud: offer.cloud,
            count: wanted.count,
            vram_gb: gpu.vram_gb,
            usd_per_hour,
            price_date: offer.date.clone(),
            min_cuda,
            verdict: verdict.outcome,
            reason: verdict.reason,
            image,
            data_centers,
            measured_seconds: None,
            cost_per_run_usd: None,
        })
    }

    /// The images for one GPU, best first. `program` is the oldest host that the program runs on.
    fn images_for(
        &self,
        offer: &Offer,
        gpu: &Gpu,
        program: Option<Version>,
    ) -> Result<Vec<ImageFacts>, Refusal> {
        let choices = self.choices.as_ref().map_err(Clone::clone)?;
        if let Some(named) = &self.wanted.image {
            return Ok(vec![named.clone()]);
        }
        let capability = gpu.capability.unwrap_or_default();
        let knows_gpu = |cuda| self.catalog.toolkits.supports(cuda, capability);
        let hosts = offer.host_cuda.iter().map(|(cuda, _)| *cuda);
        let oldest_host =
            hosts.fold(OLDEST_USUAL_HOST, Version::min).max(program.unwrap_or_default());
        let mut images = self.needs.rank(choices, oldest_host, knows_gpu);
        if self.needs.compiles() && !self.wanted.force {
            images.retain(|image| knows_gpu(image.cuda));
            if images.is_empty() {
                let reason = format!(
                    "no suitable image has an nvcc that compiles for {} (sm_{})",
                    gpu.name,
                    capability.arch()
                );
                return Err((
                    Cause::MissingTool,
                    reason,
                    "choose another GPU, or name an --image that has one".into(),
                ));
            }
        }
        if images.is_empty() {
            images.extend(fullest(self.wanted, self.catalog));
        }
        let facts = |image: &Image| ImageFacts {
            name: image.name.clone(),
            cuda: Some(image.cuda),
            ..ImageFacts::default()
        };
        Ok(images.into_iter().map(facts).collect())
    }

    /// The best image that some host of this offer can start, and the CUDA version to ask for.
    fn pick_image(
        &self,
        offer: &Offer,
        gpu: &Gpu,
        program: Option<Version>,
        newest: Option<Version>,
    ) -> Result<(String, Option<Version>), Refusal> {
        let images = self.images_for(offer, gpu, program)?;
        let gpu = &gpu.name;
        let first_on = |with_room: bool| {
            images.iter().find(|image| {
                let floor = image.cuda.max(program);
                let has_host = offer
                    .host_cuda
                    .iter()
                    .any(|&(host, room)| Some(host) >= floor && (room || !with_room));
                (offer.host_cuda.is_empty() || has_host) && (newest.is_none() || floor <= newest)
            })
        };
        let least =
            images.iter().map(|image| image.cuda.max(program)).min().flatten().unwrap_or_default();
        match (first_on(true), first_on(false), images.first()) {
            (Some(image), ..) => Ok((image.name.clone(), image.cuda.max(program))),
            (None, Some(_), _) => {
                Err(sold_out(format!("every {gpu} host with CUDA {least} or later is taken")))
            }
            (None, None, Some(image)) if self.wanted.force => Ok((image.name.clone(), None)),
            _ => {
                let best = offer
                    .host_cuda
                    .iter()
                    .map(|(host, _)| *host)
                    .max()
                    .or(newest)
                    .unwrap_or_default();
                let reason = format!(
                    "the program and its image need a host with CUDA {least}, and the newest with {gpu} has {best}"
                );
                let other_way = match program <= Some(best) {
                    true => format!("name an --image with CUDA {best} or older"),
                    false => format!("build with CUDA {best} or older"),
                };
                Err((Cause::DriverTooOld, reason, format!("choose another GPU, or {other_way}")))
            }
        }
    }
}

fn sold_out(reason: String) -> Refusal {
    (Cause::OutOfStock, reason, "add --wait, or allow more GPU types".into())
}
