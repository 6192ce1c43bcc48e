//! Runs the `smoke` stage for a job: on the GPUs that the job chose, and the paths between them that it will use.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Mutex;

use super::environment::Environment;
use super::{probe, resources};
use crate::checks::gate::{GateOrder, Level, Resources, Smoke};
use crate::checks::observed::Probed;
use crate::cuda::{VISIBLE_GPUS, status};
use crate::device::SIMULATED_GPU;
use crate::protocol::Job;
use crate::util::time::secs;
use crate::util::{env_var, lock};

/// A job's variables that would stop our own kernels from loading, or from running while NVML is read.
const NOT_FOR_OUR_KERNELS: [&str; 3] =
    ["CUDA_DISABLE_PTX_JIT", "CUDA_DISABLE_JIT", "CUDA_LAUNCH_BLOCKING"];

/// What has been measured on this pod. A later run gets the pod only if it passed.
#[derive(Default)]
pub(super) struct Gate(Mutex<Option<Measured>>);

struct Measured {
    level: Level,
    /// The job's choice of GPUs.
    visible: Option<String>,
    has_tested_torch: bool,
}

impl Gate {
    /// `gpus` is the number that the `host` stage saw in `environment`.
    pub async fn run(
        &self,
        job: &Job,
        is_second_try: bool,
        mut environment: Environment,
        gpus: usize,
        folder: &Path,
    ) -> Probed<Smoke> {
        environment.retain(|name, _| !NOT_FOR_OUR_KERNELS.iter().any(|ours| name == ours));
        let visible = job.env.get(VISIBLE_GPUS).cloned();
        let level = if is_second_try { Level::Quick } else { job.gate.level };
        let is_known = |measured: &Measured| measured.level >= level && measured.visible == visible;
        let order = GateOrder {
            level,
            was_timed_before: !is_second_try && lock(&self.0).as_ref().is_some_and(is_known),
            peers: job.gate.peers_with(|name| {
                Some(environment.get(OsStr::new(name))?.to_string_lossy().into_owned())
            }),
            ..job.gate.clone()
        };
        let on_gpus = test_chosen_gpus(&order, environment, visible.as_deref(), gpus);
        let (smoke, machine) = tokio::join!(on_gpus, measure_machine(&order, folder));
        let smoke = smoke?;
        if !order.was_timed_before && !is_second_try {
            *lock(&self.0) = Some(Measured { level, visible, has_tested_torch: false });
        }
        Ok(Smoke { machine: Some(machine), ..smoke })
    }

    /// True once for each deep test, whose last part needs the job's torch.
    pub fn owes_torch_tests(&self, job: &Job) -> bool {
        job.gate.level == Level::Deep
            && lock(&self.0)
                .as_mut()
                .is_some_and(|measured| !std::mem::replace(&mut measured.has_tested_torch, true))
    }
}

async fn test_chosen_gpus(
    order: &GateOrder,
    environment: Environment,
    visible: Option<&str>,
    gpus: usize,
) -> Probed<Smoke> {
    // On the user's own machine, the environment already has the job's choice.
    if let Some(visible) = visible.filter(|_| !order.is_own_machine) {
        let mut chosen = environment.clone();
        chosen.insert(VISIBLE_GPUS.into(), visible.into());
        match probe::smoke(order, &chosen, gpus).await {
            // A job that hides every GPU of a rented pod says nothing against the host.
            Err(failure) if failure.is(&[status::NO_DEVICE, status::INVALID_DEVICE]) => {}
            result => return result.map(|smoke| Smoke { is_subset: true, ..smoke }),
        }
    }
    probe::smoke(order, &environment, gpus).await
}

async fn measure_machine(order: &GateOrder, folder: &Path) -> Resources {
    // In a rehearsal, this machine says nothing about a real pod.
    if env_var(SIMULATED_GPU).is_some() || order.was_timed_before {
        return Resources::default();
    }
    let folder = folder.to_owned();
    let measuring = tokio::task::spawn_blocking(move || resources::measure(&folder));
    match tokio::time::timeout(secs(20), measuring).await {
        Ok(measured) => measured.unwrap_or_default(),
        Err(_) => Resources { disk_mb_s: Some(0.0), ..Resources::default() },
    }
}
