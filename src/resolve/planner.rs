//! Decides whether one offer suits the job, and with which image.

use super::image::{Choice, OLDEST_USUAL_HOST, glibc_advice};
use super::{
    Candidate, Device, Host, ImageFacts, Needs, Outcome, PodRequirements, Verdict, judge_and_advise,
};
use crate::catalog::{Catalog, Gpu, Image, Offer, Traffic};
use crate::cuda::{Binary, Driver, Version};
use crate::size::matrix::{self, Status};
use crate::util::{Cause, Usd};

/// Why an offer is not a candidate, and what the user can do about it.
#[derive(Clone)]
pub(super) struct Rejection {
    pub cause: Cause,
    pub reason: String,
    pub fix: String,
}

impl Rejection {
    fn new(cause: Cause, reason: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause, reason: reason.into(), fix: fix.into() }
    }

    fn out_of_stock(reason: String) -> Self {
        Self::new(Cause::OutOfStock, reason, "add --wait, or allow more GPU types")
    }
}

/// The catalog images to choose from. Empty if the user named an image.
fn image_choices<'a>(
    wanted: &PodRequirements,
    needs: &Needs,
    catalog: &'a Catalog,
) -> Result<Vec<Choice<'a>>, Rejection> {
    let too_old = |image: &Image| {
        let needed =
            needs.startup_in(image, catalog).glibc.filter(|needed| *needed > image.glibc)?;
        let name = &image.name;
        let has = image.glibc;
        let reason = match wanted.image {
            Some(_) => format!("the program needs glibc {needed}, and {name} has {has}"),
            None => {
                format!("the program needs glibc {needed}, and the newest catalog image has {has}")
            }
        };
        let fix = match catalog.images.images.iter().any(|other| other.glibc >= needed) {
            true => "leave out --image, and gpudeploy chooses an image that has it".into(),
            false => glibc_advice(needed, catalog),
        };
        Some(Rejection::new(Cause::GlibcTooOld, reason, fix))
    };
    if let Some(named) = &wanted.image {
        let rejection =
            catalog.images.find(&named.name).and_then(too_old).filter(|_| !wanted.force);
        return rejection.map_or(Ok(Vec::new()), Err);
    }
    let mut choices = needs.choices(catalog);
    let any_would_do = !choices.is_empty();
    choices.retain(|choice| !wanted.missing_images.contains(&choice.image.name));
    let fix = "name an image that has all that the job needs with --image".to_owned();
    if !choices.is_empty() || wanted.force && fallback_image(wanted, catalog).is_some() {
        Ok(choices)
    } else if any_would_do {
        let reason = format!(
            "every image that suits the job is missing from its registry: {}",
            wanted.missing_images.join(", ")
        );
        Err(Rejection::new(Cause::ImagePullFailed, reason, fix))
    } else {
        let no_image =
            Rejection::new(Cause::MissingLibrary, "no image has all that the program needs", fix);
        Err(fallback_image(wanted, catalog).and_then(too_old).unwrap_or(no_image))
    }
}

/// An offer that names its driver is never tried with one that is too old, even with `--force`.
fn check_driver(offer: &Offer, gpu: &str, needed: Option<Driver>) -> Result<(), Rejection> {
    match offer.terms.as_ref().and_then(|terms| terms.driver).zip(needed) {
        Some((driver, needed)) if driver < needed => Err(Rejection::new(
            Cause::DriverTooOld,
            format!("a host with {gpu} has driver {driver}, and the program needs {needed}"),
            "add --wait, allow more GPU types, or build with an older CUDA",
        )),
        _ => Ok(()),
    }
}

/// The image to try with `--force` when none is suitable.
fn fallback_image<'a>(wanted: &PodRequirements, catalog: &'a Catalog) -> Option<&'a Image> {
    let images =
        catalog.images.images.iter().filter(|image| !wanted.missing_images.contains(&image.name));
    images.max_by_key(|image| (image.glibc, image.has_development_tools(), image.cuda))
}

/// What is needed to judge each offer for one job.
pub(super) struct Planner<'a> {
    wanted: &'a PodRequirements,
    program: &'a [Binary],
    catalog: &'a Catalog,
    needs: &'a Needs<'a>,
    choices: Result<Vec<Choice<'a>>, Rejection>,
}

impl<'a> Planner<'a> {
    pub fn new(
        wanted: &'a PodRequirements,
        program: &'a [Binary],
        needs: &'a Needs<'a>,
        catalog: &'a Catalog,
    ) -> Self {
        Self { wanted, program, catalog, needs, choices: image_choices(wanted, needs, catalog) }
    }

    /// Turns an offer into a candidate, or gives the first reason against it.
    pub fn consider(
        &self,
        offer: &Offer,
        gpu: Option<&Gpu>,
        notes: &mut Vec<String>,
    ) -> Result<Candidate, Rejection> {
        let toolkits = &self.catalog.toolkits;
        let Some(gpu) = gpu else {
            let reason = format!("{} is not in the catalog", offer.id);
            let fix = "add it to gpus.toml, or update gpudeploy";
            return Err(Rejection::new(Cause::UnknownGpu, reason, fix));
        };
        let device = Device {
            cpu: Some(if gpu.arm_host { "aarch64" } else { "x86_64" }),
            ..Device::of(gpu, toolkits)
        };
        let verdict = self.check_program(&device)?;
        for note in verdict.notes {
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
        self.check_memory(gpu)?;
        self.check_count_and_price(offer, &gpu.name)?;
        self.check_validated(&gpu.name)?;
        check_driver(offer, &gpu.name, verdict.min_driver)?;

        let driver_cuda = verdict.min_driver.and_then(|driver| toolkits.cuda_needed_for(driver));
        let workload_cuda = self.wanted.workload.as_ref().map(|_| self.catalog.workloads.min_cuda);
        let newest_cuda =
            device.last_branch.and_then(|last| toolkits.cuda_of(Driver::newest_of(last)));
        let (image, min_cuda) =
            self.pick_image(offer, gpu, driver_cuda.max(workload_cuda), newest_cuda)?;
        let data_centers = self.data_centers_with_stock(offer, &gpu.name)?;
        self.with_prices(
            offer,
            Candidate {
                provider: offer.provider.clone(),
                min_driver: verdict.min_driver,
                gpu: gpu.name.clone(),
                provider_id: offer.id.clone(),
                cloud: offer.cloud,
                count: self.wanted.count,
                vram_gb: gpu.vram_gb,
                usd_per_hour: offer.usd_per_gpu_hour * self.wanted.count,
                price_date: offer.date.clone(),
                min_cuda,
                verdict: verdict.outcome,
                reason: verdict.reason,
                image,
                data_centers,
                ..Candidate::default()
            },
        )
    }

    /// Adds what is billed besides the GPUs, and refuses a host on which that alone would use up the cost cap.
    fn with_prices(&self, offer: &Offer, mut pod: Candidate) -> Result<Candidate, Rejection> {
        let expected = &self.wanted.expected;
        let usual_disk = self.catalog.prices.disk_rate(expected.disk_gb);
        pod.host.clone_from(&offer.terms);
        pod.disk_usd_per_hour =
            Some(offer.terms.as_ref().map_or(usual_disk, |terms| terms.disk_usd_per_hour));
        let known_size = self.wanted.image.as_ref().and_then(|image| image.pull_bytes);
        let pull = known_size.unwrap_or_else(|| self.catalog.images.pull_bytes(&pod.image));
        pod.pull_usd = pod.traffic_cost(Traffic::inward(pull));
        let before_job = pod.fixed_cost(pod.rate()) + pod.traffic_cost(expected.known_traffic);
        match expected.max_cost.filter(|cap| before_job > Usd::ZERO && before_job >= *cap) {
            Some(cap) => {
                let reason = format!(
                    "on {}, the image's pull, the job's files and the minutes billed after the pod's end may cost {before_job}, which leaves nothing of the cap of {cap}",
                    pod.gpu
                );
                Err(Rejection::new(Cause::MaxCost, reason, "raise --max-cost"))
            }
            None => Ok(pod),
        }
    }

    fn check_program(&self, device: &Device) -> Result<Verdict, Rejection> {
        let mut verdict = judge_and_advise(self.program, device, Host::default(), self.catalog);
        if device.capability.is_none() || verdict.outcome >= Outcome::Partly && !self.wanted.force {
            let cause = verdict.cause.unwrap_or(Cause::CannotTell);
            return Err(Rejection::new(cause, verdict.reason, verdict.fix.unwrap_or_default()));
        }
        if !self.wanted.has_command && self.program.is_empty() {
            verdict.outcome = Outcome::Runs;
            verdict.reason = "only the smoke kernel is run".into();
        }
        Ok(verdict)
    }

    fn check_memory(&self, gpu: &Gpu) -> Result<(), Rejection> {
        let wanted = self.wanted;
        if gpu.vram_gb < wanted.min_vram_gb {
            let reason = format!(
                "{} has {} GB, under the {} GB asked for",
                gpu.name, gpu.vram_gb, wanted.min_vram_gb
            );
            return Err(Rejection::new(Cause::TooLittleMemory, reason, "lower --min-vram"));
        }
        if let Some(workload) = &wanted.workload {
            let cell = matrix::cell(workload, gpu, wanted.count, None, &self.catalog.workloads);
            if cell.status == Status::NoFit && !wanted.force {
                return Err(Rejection::new(
                    Cause::TooLittleMemory,
                    cell.reason,
                    "choose another GPU",
                ));
            }
        }
        Ok(())
    }

    fn check_count_and_price(&self, offer: &Offer, name: &str) -> Result<(), Rejection> {
        if offer.max_count < self.wanted.count {
            let reason = format!("a pod holds at most {} of {name}", offer.max_count);
            return Err(Rejection::new(Cause::TooFewGpus, reason, "lower --gpu-count"));
        }
        let usd_per_hour = offer.usd_per_gpu_hour * self.wanted.count;
        if let Some(limit) = self.wanted.max_price.filter(|limit| usd_per_hour > *limit) {
            let reason = format!("{name} costs {usd_per_hour}/h, over the limit of {limit}/h");
            return Err(Rejection::new(Cause::OverMaxPrice, reason, "raise --max-price"));
        }
        Ok(())
    }

    fn check_validated(&self, name: &String) -> Result<(), Rejection> {
        let cleared = self.wanted.measured.cleared.as_ref();
        if self.wanted.force || cleared.is_none_or(|cleared| cleared.contains(name)) {
            return Ok(());
        }
        let reason = format!(
            "the job file requires a validation, and none of this program has passed on a real {name}"
        );
        let fix = format!("run `gpudeploy validate --to '{name}'`, or pass --force");
        Err(Rejection::new(Cause::NotValidated, reason, fix))
    }

    fn data_centers_with_stock(&self, offer: &Offer, name: &str) -> Result<Vec<String>, Rejection> {
        match (&offer.data_centers, &self.wanted.data_center) {
            (Some(stocked), Some(asked)) if !stocked.contains(asked) => {
                Err(Rejection::out_of_stock(format!("{name} has no stock in {asked}")))
            }
            _ if !offer.in_stock => Err(Rejection::out_of_stock(format!("{name} is out of stock"))),
            (_, Some(asked)) => Ok(vec![asked.clone()]),
            (stocked, None) => Ok(stocked.clone().unwrap_or_default()),
        }
    }

    /// The images for one GPU, best first. `program` is the lowest CUDA version that the program needs from a host.
    fn images_for(
        &self,
        offer: &Offer,
        gpu: &Gpu,
        program: Option<Version>,
    ) -> Result<Vec<ImageFacts>, Rejection> {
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
                return Err(Rejection::new(
                    Cause::MissingTool,
                    reason,
                    "choose another GPU, or name an --image that has one",
                ));
            }
        }
        if images.is_empty() {
            images.extend(fallback_image(self.wanted, self.catalog));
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
    ) -> Result<(String, Option<Version>), Rejection> {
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
            (None, Some(_), _) => Err(Rejection::out_of_stock(format!(
                "every {gpu} host with CUDA {least} or later is taken"
            ))),
            (None, None, Some(image)) if self.wanted.force && offer.terms.is_none() => {
                Ok((image.name.clone(), None))
            }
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
                Err(Rejection::new(
                    Cause::DriverTooOld,
                    reason,
                    format!("choose another GPU, or {other_way}"),
                ))
            }
        }
    }
}
