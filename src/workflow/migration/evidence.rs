//! What past validations, choices and runs show about a job. Simulated ones count only in a rehearsal.

use super::plan::{Check, PhaseSpec};
use crate::catalog::FaultOf;
use crate::compare::Verdict;
use crate::diagnose::Diagnosis;
use crate::job::Job;
use crate::job::identity::Identity;
use crate::job::prepare::Prepared;
use crate::ledger::validation::Validation;
use crate::ledger::{Choice, Ledger, Run, State};
use crate::resolve::Measured;
use crate::run::Client;
use crate::transfer::{Disk, Durability, place_of};
use crate::util::{Cause, Exit, Failure, Result};

/// The causes in a log which show that the job did not run properly on its GPU, even if it exited with code 0.
const GPU_CAUSES: [&str; 10] = [
    "compat-older-than-driver",
    "cpu-fallback",
    "gpu-out-of-memory",
    "gpu-too-old",
    "illegal-instruction",
    "invalid-ptx",
    "missing-library",
    "nccl-failure",
    "no-kernel-image",
    "ptx-target-mismatch",
];

/// Collects what is known about the job on each GPU.
///
/// `validations` come newest first. `earlier` is the runs of the same job file, if that file requires validation.
fn measured(
    job: &Job,
    validations: &[Validation],
    choice: Option<&Choice>,
    earlier: Option<&[Run]>,
    is_rehearsal: bool,
) -> Measured {
    let counts = |simulated: bool| !simulated || is_rehearsal;
    let usable = || validations.iter().filter(|validation| counts(validation.simulated));
    let of_same_code: Vec<&Validation> = usable()
        .filter(|validation| {
            validation.identity.has_same_code(&job.identity)
                && validation.gpu_count == job.wanted.count
        })
        .collect();
    let mut found = Measured::default();
    // Times can be compared only within one kind of measurement, so the newer kind counts.
    let is_newest = |choice: &&Choice| {
        of_same_code.iter().all(|validation| validation.created_at < choice.created_at)
    };
    match choice.filter(is_newest) {
        Some(choice) => add_choice(&mut found, job, choice),
        None => add_times(&mut found, job, &of_same_code),
    }

    // The newest verdict about a GPU counts.
    let mut passed = Vec::new();
    let mut refused = Vec::new();
    for ranked in of_same_code.iter().flat_map(|validation| &validation.ranking) {
        let gpu = ranked.gpu.clone();
        match ranked.comparison.verdict {
            _ if passed.contains(&gpu) || refused.contains(&gpu) => {}
            Verdict::Pass => passed.push(gpu),
            Verdict::Fail => {
                if ranked.has_broken || ranked.comparison.quality == Verdict::Fail {
                    found.failed.push(gpu.clone());
                }
                refused.push(gpu);
            }
            Verdict::Inconclusive => {}
        }
    }
    found.seconds.retain(|gpu, _| !found.failed.contains(gpu));
    found.cleared = earlier.map(|runs| {
        let is_ordinary_success = |run: &&Run| {
            counts(run.simulated) && run.state == State::Succeeded && run.series.is_none()
        };
        let used_before = runs
            .iter()
            .filter(is_ordinary_success)
            .filter_map(|run| Some(run.finished()?.candidate.gpu.clone()));
        let baselines = usable()
            .filter(|validation| validation.job_file == job.file)
            .filter_map(|validation| validation.baseline.as_ref()?.gpu.clone());
        used_before.chain(baselines).filter(|gpu| !refused.contains(gpu)).chain(passed).collect()
    });
    found
}

fn add_choice(found: &mut Measured, job: &Job, choice: &Choice) {
    found.seconds.clone_from(&choice.seconds);
    found.failed.clone_from(&choice.failed);
    found.notes.push(format!(
        "times are those of the {}, measured by `choose` on {}{}{}; other GPUs have only a price",
        if choice.is_of_trial { "trial" } else { "command" },
        choice.created_at.day(),
        if choice.simulated { ", SIMULATED" } else { "" },
        if choice.identity == job.identity { "" } else { ", with other inputs than these" },
    ));
}

/// Adds the time per run on each GPU, and a note on when that was measured.
fn add_times(found: &mut Measured, job: &Job, validations: &[&Validation]) {
    // Times can be compared only if the work was the same, so all must match one reference.
    let exact = validations.iter().find(|validation| validation.identity == job.identity);
    let Some(reference) = exact.or(validations.first()) else { return };
    let comparable = validations.iter().filter(|validation| {
        validation.identity == reference.identity && validation.simulated == reference.simulated
    });
    for validation in comparable {
        let good = validation.ranking.iter().filter(|ranked| {
            ranked.comparison.quality == Verdict::Pass && ranked.slow_host.is_none()
        });
        let baseline = validation.baseline.iter().filter(|_| {
            validation.baseline_gpu_count.is_none_or(|count| count == validation.gpu_count)
        });
        for side in good.map(|ranked| &ranked.comparison.candidate).chain(baseline) {
            if let Some((gpu, seconds)) = side.gpu.clone().zip(side.seconds) {
                found.seconds.entry(gpu).or_insert(seconds);
            }
        }
    }
    found.notes.push(format!(
        "times per run were measured on {}{}{}; other GPUs have only a price",
        reference.created_at.day(),
        if reference.simulated { ", SIMULATED" } else { "" },
        if reference.identity == job.identity { "" } else { ", with other inputs than these" },
    ));
}

/// Whether a run finished where the job would run. On the user's own machine the GPU is not compared, since it has only one kind.
pub fn is_on(run: &Run, job: &Job) -> bool {
    let place = |job: &Job| (job.target.force_cpu, job.target.nodes);
    let is_one_machine = !job.capabilities().has_many_hosts || job.target.force_cpu;
    place(&run.job) == place(job)
        && run.finished().is_some_and(|attempt| {
            job.target.sites().any(|site| site == run.site_of(attempt.number))
                && (is_one_machine || job.wanted.gpus.contains(&attempt.candidate.gpu))
        })
}

/// Whether `run` measured the same work as `candidate_run`, where `job` would run.
pub fn is_baseline_for(run: &Run, candidate_run: &Run, job: &Job) -> bool {
    let Some((attempt, other)) = run.finished().zip(candidate_run.finished()) else { return false };
    run.state == State::Succeeded
        && run.series.as_ref().is_some_and(|series| series.phase.is_some() && !series.failed_checks)
        && (&run.job.identity, &run.job.on_pod.command, run.simulated)
            == (
                &candidate_run.job.identity,
                &candidate_run.job.on_pod.command,
                candidate_run.simulated,
            )
        && (&attempt.program_digest, run.job.wanted.count)
            == (&other.program_digest, job.wanted.count)
        && is_on(run, job)
}

/// Whether the job started, and then reached its phase's own cap or went idle.
pub fn exceeded_phase_limit(run: &Run, spec: &PhaseSpec) -> bool {
    let is_phase_limit = match run.failure.as_ref().map(|failure| failure.cause.clone()) {
        Some(Cause::MaxTime) => run.caps.max_time == Some(spec.max_time.0),
        Some(Cause::MaxCost) => run.caps.max_cost == spec.max_cost.as_ref().map(|cap| cap.0),
        cause => cause == Some(Cause::Idle),
    };
    is_phase_limit && run.has_started_job()
}

/// What a phase's checks find wrong with a run that exited 0.
pub fn check(run: &Run, checks: &[Check], diagnosis: Option<Diagnosis>) -> Option<Failure> {
    // An ordinary error that the job survived says nothing about the GPU.
    let is_cuda_error = |found: &Diagnosis| {
        found.fault_of == FaultOf::Host || GPU_CAUSES.contains(&found.cause.as_str())
    };
    if let Some(found) =
        diagnosis.filter(is_cuda_error).filter(|_| checks.contains(&Check::NoCudaError))
    {
        return Some(Failure::new(
            Exit::Failed,
            found.cause.clone(),
            format!(
                "the job exited with code 0, and its log shows {}: {}",
                found.cause, found.line
            ),
            found.fix,
        ));
    }
    let attempt = run.finished()?;
    let outputs = Disk::new(&run.outputs_dir, Durability::None);
    let problem = |output: &String| {
        let listing = outputs.list_now(&[place_of(output)]).unwrap_or_default();
        let files = || listing.entries.iter().filter(|entry| !entry.is_dir);
        let fresh = || files().filter(|entry| attempt.has_written(entry));
        if fresh().any(|entry| entry.size > 0) {
            None
        } else if fresh().next().is_some() {
            Some(format!("the output {output} is empty"))
        } else if files().next().is_some() {
            Some(format!("the output {output} was there before, and the job did not write it"))
        } else {
            Some(format!("the job did not write the output {output}"))
        }
    };
    let problem = run
        .job
        .on_pod
        .outputs
        .iter()
        .filter(|_| checks.contains(&Check::Outputs))
        .find_map(problem)?;
    Some(Failure::new(
        Exit::Failed,
        Cause::OutputMissing,
        problem,
        format!("`gpudeploy logs {}` shows what it did", run.id),
    ))
}

/// Calculates the job's identity, and adds the results of its validations to its pod requirements.
pub fn consult_ledger(client: &Client, prepared: &mut Prepared, is_rehearsal: bool) -> Result<()> {
    let job = &mut prepared.job;
    // A job that is run again has the identity of its files as they were.
    if job.upload_manifest.is_none() {
        job.identity = Identity::of(job)?;
    }
    let ledger = Ledger::exists(&client.home).then(|| client.ledger()).transpose()?;
    let validations =
        ledger.as_ref().map(|ledger| ledger.validations()).transpose()?.unwrap_or_default();
    let choice = ledger
        .as_ref()
        .and_then(|ledger| ledger.choice(&job.identity, job.wanted.count, is_rehearsal));
    let earlier = match ledger.zip(job.file.as_ref()).filter(|_| prepared.requires_validation) {
        Some((ledger, file)) => ledger.runs_where("$.job.file", &file.to_string_lossy())?,
        None => Vec::new(),
    };
    job.wanted.measured = measured(
        job,
        &validations,
        choice.as_ref(),
        prepared.requires_validation.then_some(&earlier),
        is_rehearsal,
    );
    Ok(())
}
