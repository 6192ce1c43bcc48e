//! What past validations and runs say of a job. Simulated ones count only for what is itself simulated.

use super::plan::{Check, Step};
use crate::catalog::FaultOf;
use crate::compare::Verdict;
use crate::diagnose::Diagnosis;
use crate::job::Job;
use crate::job::identity::Identity;
use crate::job::prepare::Prepared;
use crate::ledger::Ledger;
use crate::ledger::validation::Validation;
use crate::ledger::{Run, State};
use crate::run::Client;
use crate::util::Result;

use crate::resolve::Measured;
use crate::transfer::{Disk, Durability, place_of};
use crate::util::Cause;
use crate::util::{Exit, Failure};

/// `validations` come newest first. `earlier` is the runs of the same job file, where it requires validation.
pub fn measured(
    job: &Job,
    validations: &[Validation],
    earlier: Option<&[Run]>,
    is_rehearsal: bool,
) -> Measured {
    let counts = |simulated: bool| !simulated || is_rehearsal;
    let usable = || validations.iter().filter(|validation| counts(validation.simulated));
    let of_code = || {
        usable().filter(|validation| {
            validation.identity.has_same_code(&job.identity)
                && validation.gpu_count == job.wanted.count
        })
    };
    let mut found = Measured::default();

    // Times can be compared only where the work was the same.
    let like =
        of_code().find(|validation| validation.identity == job.identity).or(of_code().next());
    let alike = |validation: &&Validation| {
        like.is_some_and(|like| {
            (&like.identity, like.simulated) == (&validation.identity, validation.simulated)
        })
    };
    for validation in of_code().filter(alike) {
        let good = validation
            .ranking
            .iter()
            .filter(|contender| contender.comparison.quality == Verdict::Pass);
        let baseline = validation.baseline.iter().filter(|_| {
            validation.baseline_gpu_count.is_none_or(|count| count == validation.gpu_count)
        });
        for side in good.map(|contender| &contender.comparison.candidate).chain(baseline) {
            if let Some((gpu, seconds)) = side.gpu.clone().zip(side.seconds) {
                found.seconds.entry(gpu).or_insert(seconds);
            }
        }
    }
    if let Some(like) = like {
        let caveats = [
            (like.simulated, ", SIMULATED"),
            (like.identity != job.identity, ", with other inputs than these"),
        ];
        let caveats: String =
            caveats.into_iter().filter_map(|(applies, words)| applies.then_some(words)).collect();
        found.notes.push(format!(
            "times per run were measured on {}{caveats}; other GPUs have only a price",
            like.created_at.day()
        ));
    }

    // The newest conclusion about a GPU stands.
    let (mut passed, mut refused) = (Vec::new(), Vec::new());
    for contender in of_code().flat_map(|validation| &validation.ranking) {
        let (gpu, comparison) = (contender.gpu.clone(), &contender.comparison);
        match comparison.verdict {
            _ if passed.contains(&gpu) || refused.contains(&gpu) => {}
            Verdict::Pass => passed.push(gpu),
            Verdict::Fail => {
                found.failed.extend(
                    (contender.has_broken || comparison.quality == Verdict::Fail)
                        .then(|| gpu.clone()),
                );
                refused.push(gpu);
            }
            Verdict::Inconclusive => {}
        }
    }
    found.seconds.retain(|gpu, _| !found.failed.contains(gpu));
    found.cleared = earlier.map(|runs| {
        let has_served = |run: &&Run| {
            counts(run.simulated) && run.state == State::Succeeded && run.series.is_none()
        };
        let served = runs
            .iter()
            .filter(has_served)
            .filter_map(|run| Some(run.finished()?.candidate.gpu.clone()));
        let baselines = usable()
            .filter(|validation| validation.job_file == job.file)
            .filter_map(|validation| validation.baseline.as_ref()?.gpu.clone());
        served.chain(baselines).filter(|gpu| !refused.contains(gpu)).chain(passed).collect()
    });
    found
}

/// Whether a run finished where the job would run. One machine of the user's has one kind of GPU.
pub fn is_on(run: &Run, job: &Job) -> bool {
    let place = |job: &Job| (job.target.site.clone(), job.target.force_cpu, job.target.nodes);
    let is_one_machine = !job.capabilities().has_many_hosts || job.target.force_cpu;
    place(&run.job) == place(job)
        && run.finished().is_some_and(|attempt| {
            is_one_machine || job.wanted.gpus.contains(&attempt.candidate.gpu)
        })
}

/// Whether `run` measured the same work as `like`, where `job` would run.
pub fn is_baseline_for(run: &Run, like: &Run, job: &Job) -> bool {
    let Some((attempt, other)) = run.finished().zip(like.finished()) else { return false };
    run.state == State::Succeeded
        && run.series.as_ref().is_some_and(|series| series.phase.is_some() && !series.failed_checks)
        && (&run.job.identity, &run.job.on_pod.command, run.simulated)
            == (&like.job.identity, &like.job.on_pod.command, like.simulated)
        && (&attempt.program_digest, run.job.wanted.count)
            == (&other.program_digest, job.wanted.count)
        && is_on(run, job)
}

/// Whether the job began, and then used up what its phase allows.
pub fn outlasted(run: &Run, step: &Step) -> bool {
    let is_phases = match run.failure.as_ref().map(|failure| failure.cause.clone()) {
        Some(Cause::MaxTime) => run.caps.max_time == Some(step.max_time.0),
        Some(Cause::MaxCost) => run.caps.max_cost == step.max_cost.as_ref().map(|cap| cap.0),
        cause => cause == Some(Cause::Idle),
    };
    is_phases && run.has_started_job()
}

/// What a phase's checks find wrong with a run that exited 0.
pub fn check(run: &Run, checks: &[Check], diagnosis: Option<Diagnosis>) -> Option<Failure> {
    // A traceback or a full disk that the job survived is not the GPU's doing.
    let is_cudas = |found: &Diagnosis| {
        found.fault_of == FaultOf::Host
            || ![Cause::UserError, Cause::DiskFull].contains(&found.cause)
    };
    if let Some(found) = diagnosis.filter(is_cudas).filter(|_| checks.contains(&Check::NoCudaError))
    {
        return Some(Failure::new(
            Exit::Failed,
            found.cause.clone(),
            format!("the job exited 0, and its log shows {}: {}", found.cause, found.line),
            found.fix,
        ));
    }
    let attempt = run.finished()?;
    let here = Disk::new(&run.outputs_dir, Durability::None);
    let problem = |output: &String| {
        let listing = here.list_now(&[place_of(output)]).unwrap_or_default();
        let files = || listing.entries.iter().filter(|entry| !entry.is_dir);
        let fresh = || files().filter(|entry| attempt.has_written(entry));
        match () {
            () if fresh().any(|entry| entry.size > 0) => None,
            () if fresh().next().is_some() => Some(format!("the output {output} is empty")),
            () if files().next().is_some() => {
                Some(format!("the output {output} was there before, and the job did not write it"))
            }
            () => Some(format!("the job did not write the output {output}")),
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

/// Works out the job's identity, and adds what its validations found to what it wants.
pub fn consult_ledger(client: &Client, prepared: &mut Prepared, is_rehearsal: bool) -> Result<()> {
    let job = &mut prepared.job;
    job.identity = Identity::of(job)?;
    let ledger = Ledger::exists(&client.home).then(|| client.ledger()).transpose()?;
    let validations =
        ledger.as_ref().map(|ledger| ledger.validations()).transpose()?.unwrap_or_default();
    let earlier = match ledger.zip(job.file.as_ref()).filter(|_| prepared.requires_validation) {
        Some((ledger, file)) => ledger.runs_where("$.job.file", &file.to_string_lossy())?,
        None => Vec::new(),
    };
    job.wanted.measured =
        measured(job, &validations, prepared.requires_validation.then_some(&earlier), is_rehearsal);
    Ok(())
}
