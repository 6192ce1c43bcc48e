//! The stages that check a pod before its job starts: host, smoke, program and trial.

use super::PodSetup;
use crate::checks::gate::{PeerPath, Smoke};
use crate::checks::observed::{Host, Probed, Program};
use crate::checks::{
    Fault, Judgement, Order, Owner, Stage, StageName, Status, device_of, is_too_slow, judge_host,
    judge_program, judge_smoke,
};
use crate::cuda::Binary;
use crate::ledger::Evidence;
use crate::protocol::{Check, Ending, Request};
use crate::resolve::Compatibility;
use crate::run::Event;
use crate::run::handle::Step;
use crate::run::supervisor::outcome::AttemptError;
use crate::run::supervisor::tail::Tail;
use crate::transfer::Listing;
use crate::util::time::secs;
use crate::util::{Cause, Exit, Failure};
use std::time::Duration;

/// A GPU that failed is refused for this long, since some faults show only now and then.
const BAD_GPU_BAN: Duration = secs(24 * 3600);

/// The faults for which a GPU is remembered as bad.
const LASTING_FAULTS: [Cause; 7] = [
    Cause::WrongAnswer,
    Cause::HardwareFault,
    Cause::SlowMemory,
    Cause::SlowGpu,
    Cause::SlowPcie,
    Cause::PeerCopyFailed,
    Cause::DriverHung,
];

impl PodSetup<'_> {
    /// Records a stage's result, and returns its fault if it has one.
    pub fn conclude(
        &self,
        step: &Step,
        judgement: Judgement,
        host: Option<&Host>,
    ) -> Result<(), Fault> {
        self.record(
            step,
            judgement.stage(
                step.name.clone(),
                step.seconds(),
                host.is_some_and(|host| host.simulated),
            ),
        );
        judgement.fault.map_or(Ok(()), Err)
    }

    /// The error for a fault of the host. A rented GPU with a lasting fault is also recorded as bad.
    pub fn blame_host(&self, fault: Fault, host: Option<&Host>) -> AttemptError {
        let handle = self.handle;
        let api = &handle.run().account_of(self.number).endpoint.api;
        let capabilities = handle.run().job.capabilities();
        if !capabilities.is_rented {
            let (exit, next) = match fault.cause {
                Cause::NoGpuVisible if !capabilities.has_many_hosts => {
                    (Exit::NothingToRent, format!("{}; --force-cpu runs without a GPU", fault.fix))
                }
                Cause::PeerCopyFailed | Cause::GpuInUse => (Exit::Provider, fault.fix),
                _ if fault.fix == crate::checks::LEAVE_GPU_OUT && !capabilities.has_many_hosts => {
                    (Exit::Provider, fault.fix)
                }
                _ => (Exit::Provider, "`gpudeploy doctor` on that machine checks it again".into()),
            };
            let node = handle
                .attempt(self.number)
                .node
                .map(|node| format!("on node {node}, "))
                .unwrap_or_default();
            return AttemptError::BadHost(Failure::new(
                exit,
                fault.cause,
                node + &fault.message,
                next,
            ));
        }
        let real_gpus = host
            .filter(|host| !host.simulated && LASTING_FAULTS.contains(&fault.cause))
            .map(|host| &host.gpus);
        for gpu in real_gpus.into_iter().flatten() {
            let _ = handle.ledger.note(
                api,
                Evidence::BadGpu(&gpu.uuid),
                fault.cause.as_str(),
                handle.now(),
            );
        }
        AttemptError::BadHost(Failure::provider(
            fault.cause,
            fault.message,
            "try again, with more GPU types or another data centre",
        ))
    }

    pub(super) async fn host(&self, uploads: &Listing) -> Result<Host, AttemptError> {
        let handle = self.handle;
        let run = handle.run();
        let step = handle.begin(StageName::Host);
        let candidate = &run.attempt(self.number).candidate;
        let seen: Probed<Host> = self.link.check(Check::Host).await?;
        let gpu = handle.catalog.gpu_of_offer(&candidate.provider_id);
        let gpu = gpu.ok_or_else(|| {
            Failure::input(
                format!("{} is no longer in the catalog", candidate.gpu),
                "restore gpus.toml",
            )
        })?;
        let order = Order {
            gpu: &gpu,
            count: candidate.count,
            min_cuda: candidate.min_cuda,
            // A pod that is used again may have all of them already.
            upload_bytes: uploads.bytes()
                + if run.attempt(self.number).is_taken_over {
                    0
                } else {
                    run.job.on_pod.input_bytes_on_disk()
                },
        };
        let mut judgement = judge_host(&seen, Some(&order), &handle.catalog);
        let on_pod = &run.job.on_pod;
        let copies_directly = candidate.count > 1
            && on_pod.gate.peers_with(|name| on_pod.env.get(name).cloned())
                == Some(PeerPath::Direct);
        let failed_before = seen.iter().flat_map(|host| &host.gpus).find_map(|gpu| {
            let (cause, at) = handle
                .ledger
                .recall(&run.account_of(self.number).endpoint.api, Evidence::BadGpu(&gpu.uuid))?;
            let message = format!("GPU {} is on a host that failed at {at} ({cause})", gpu.uuid);
            let matters = copies_directly || cause != Cause::PeerCopyFailed.as_str();
            (matters && handle.now().since(at) < BAD_GPU_BAN)
                .then(|| Fault::of_host(Cause::KnownBadHost, message))
        });
        judgement.fault = failed_before.or(judgement.fault);
        self.conclude(&step, judgement, seen.as_ref().ok())
            .map_err(|fault| self.blame_host(fault, seen.as_ref().ok()))?;
        Ok(seen.unwrap_or_default())
    }

    pub(super) async fn smoke(&self, host: &Host) -> Result<(), AttemptError> {
        let step = self.handle.begin(StageName::Smoke);
        if self.skips_for_cpu(&step) {
            return Ok(());
        }
        let handle = self.handle;
        handle.update_attempt(self.number, |attempt| attempt.compatibility.driver = host.driver);
        let mut judgement = self.measure(host).await?;
        if let (Some(measured), None) = (&mut judgement.measurements, &judgement.fault) {
            let slower = handle.ledger.compare_speeds(measured, &handle.catalog.gate);
            measured.slow.extend(slower.iter().cloned());
            judgement.warnings.extend(slower);
            if !handle.run().simulated && !measured.simulated {
                let _ = handle.ledger.add_speeds(measured, handle.now());
            }
        }
        if let Some(measured) = &mut judgement.measurements {
            measured.simulated |= handle.run().simulated;
        }
        self.conclude(&step, judgement, Some(host))
            .map_err(|fault| self.blame_host(fault, Some(host)))
    }

    /// Runs the smoke tests. A rented pod that is too slow is measured a second time before it is given up.
    async fn measure(&self, host: &Host) -> Result<Judgement, AttemptError> {
        let catalog = &self.handle.catalog;
        let seen: Probed<Smoke> = self.link.check(Check::Smoke).await?;
        if !self.handle.run().job.capabilities().is_rented {
            return Ok(judge_smoke(&seen, host, self.as_user(), catalog));
        }
        let judgement = judge_smoke(&seen, host, Owner::Provider { first_try: None }, catalog);
        let first = match &seen {
            Ok(first) if judgement.fault.is_none() && is_too_slow(first, host, catalog) => first,
            _ => return Ok(judgement),
        };
        self.handle.reporter.report(Event::Detail("the pod seems slow, so it is measured again"));
        let again = match first.machine {
            Some(_) => self.link.check(Check::SmokeAgain).await?,
            None => seen.clone(),
        };
        Ok(judge_smoke(&again, host, Owner::Provider { first_try: Some(first) }, catalog))
    }

    pub(super) fn as_user(&self) -> Owner<'static> {
        Owner::User { gpus_needed: self.handle.run().job.wanted.count as usize }
    }

    pub(super) async fn program(&self, host: &Host) -> Result<(), AttemptError> {
        let handle = self.handle;
        let run = handle.run();
        let step = handle.begin(StageName::Program);
        if self.skips_for_cpu(&step) {
            return Ok(());
        } else if run.job.on_pod.programs.is_empty() && !run.job.on_pod.uses_python {
            self.record(
                &step,
                Stage::skipped(StageName::Program, "there is no compiled GPU code to check"),
            );
            return Ok(());
        }
        let seen: Probed<Program> = self.link.check(Check::Program).await?;
        if let Ok(program) = &seen {
            let toolkits = &handle.catalog.toolkits;
            let found = Compatibility::of(&program.binaries, &device_of(host, toolkits), toolkits);
            handle.update_attempt(self.number, |attempt| {
                attempt.program_digest = program.digest.clone().or(attempt.program_digest.take());
                attempt.compatibility = Compatibility { driver: host.driver, ..found.clone() };
            });
        }
        if seen.as_ref().is_ok_and(|program| *program == Program::default()) {
            self.record(
                &step,
                Stage::skipped(StageName::Program, "there is no compiled GPU code to check"),
            );
            return Ok(());
        }
        let Err(fault) =
            self.conclude(&step, judge_program(&seen, host, &handle.catalog), Some(host))
        else {
            return Ok(());
        };
        if seen.as_ref().is_ok_and(Program::shows_bad_host) {
            return Err(self.blame_host(fault, Some(host)));
        } else if run.job.wanted.force {
            handle.warn("continuing after the failed program stage, as --force asks");
            return Ok(());
        }
        let binaries = seen.map(|program| program.binaries).unwrap_or_default();
        Err(self.error_of_program(fault, binaries, host).await)
    }

    /// Decides whether another kind of pod could run a program that failed its check.
    ///
    /// A program on the volume is seen here for the first time, so the plan could not allow for it.
    async fn error_of_program(
        &self,
        fault: Fault,
        binaries: Vec<Binary>,
        host: &Host,
    ) -> AttemptError {
        let handle = self.handle;
        let run = handle.run();
        let exit = match fault.cause {
            Cause::ProgramUnreadable => Exit::BadInput,
            Cause::NoKernelImage | Cause::DriverTooOld | Cause::PtxTooNew => Exit::NothingToRent,
            _ => Exit::Failed,
        };
        let failure = Failure::new(exit, fault.cause.clone(), fault.message, fault.fix);
        let tried = &run.attempt(self.number).candidate;
        let depends_on_pod = exit == Exit::NothingToRent
            || [Cause::MissingLibrary, Cause::GlibcTooOld].contains(&fault.cause);
        let best = if depends_on_pod {
            handle
                .supervisor()
                .plan(&binaries)
                .await
                .ok()
                .and_then(|plan| plan.candidates.into_iter().next())
        } else {
            None
        };
        let has_better_pod = best.filter(|_| run.job.attempts > 1).is_some_and(|best| match exit {
            Exit::NothingToRent => {
                best.provider_id != tried.provider_id || best.min_cuda > Some(host.cuda)
            }
            _ => best.image != tried.image && !host.simulated,
        });
        if has_better_pod {
            AttemptError::Unsuitable(failure, binaries)
        } else {
            AttemptError::UserFixable(failure)
        }
    }

    pub(super) async fn trial(&self) -> Result<(), AttemptError> {
        let handle = self.handle;
        let step = handle.begin(StageName::Trial);
        if handle.run().job.on_pod.trial.is_none() {
            self.record(&step, Stage::skipped(StageName::Trial, "no --trial command was given"));
            return Ok(());
        }
        self.link.tell(Request::Trial).await?;
        let mut tail = Tail::new(handle, self.number, self.link);
        let end = tail.until_ended(|status| status.trial).await?;
        tail.drain().await?;
        let size = handle.local.log(self.number).size();
        handle.update_attempt(self.number, |attempt| attempt.job_log_from = size);
        let fault = match (end.why, end.exit_code) {
            (Ending::Exited, Some(0)) => None,
            (Ending::Exited, code) => {
                Some(handle.supervisor().failure_of(self.number, "the trial", code))
            }
            _ => return Err(handle.supervisor().error_of(self.number, end)),
        };
        let status = if fault.is_some() { Status::Failed } else { Status::Passed };
        let detail = fault
            .as_ref()
            .map_or("it exited with code 0".into(), |failure| failure.message.clone());
        self.record(
            &step,
            Stage { status, seconds: step.seconds(), ..Stage::skipped(StageName::Trial, &detail) },
        );
        fault.map_or(Ok(()), |failure| Err(AttemptError::UserFixable(failure)))
    }
}
