//! Decides whether one offer suits the job, and with which image.

use super::image::{Choice, OLDEST_USUAL_HOST, glibc_advice};
use super::{
    Candidate, Device, Host, ImageFacts, Needs, Outcome, PodRequirements, Verdict, judge_and_advise,
};
use crate::catalog::{Catalog, Gpu, Image, Offer};
use crate::cuda::{Binary, Driver, Version};
use crate::size::matrix::{self, Status};
use crate::util::Cause;

type Refusal = (Cause, String, String);

/// The catalog images to choose among; none where the user named an image.
pub(super) fn choices<'a>(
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

pub(super) struct Planner<'a> {
    pub wanted: &'a PodRequirements,
    pub program: &'a [Binary],
    pub catalog: &'a Catalog,
    pub needs: &'a Needs<'a>,
    pub choices: Result<Vec<Choice<'a>>, Refusal>,
}

impl Planner<'_> {
    pub fn consider(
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
