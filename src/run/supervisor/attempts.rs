//! The loop over a run's attempts: rent a pod, use it, and replace it if it is bad.

use super::late_pods::UnprovenRefusal;
use super::outcome::AttemptError;
use super::placement::placements;
use super::{Role, Supervisor, refusal, term};
use crate::cuda::Binary;
use crate::ledger::Attempt;
use crate::protocol::End;
use crate::resolve::Plan;
use crate::run::uploads;
use crate::transfer::Unsaved;
use crate::util::time::secs;
use crate::util::{Cause, Exit, Failure, Result, text};
use std::time::Duration;
use tokio::time::{Instant, timeout};

/// How long a bad pod is kept to occupy its host, so that the next pod gets another host.
const HOLD: Duration = secs(60);

/// How many pods may fail through gpudeploy's own choice of image or request, without counting against --attempts.
const MOST_FREE_ATTEMPTS: usize = 6;

/// The same for pods that were outbid.
const MOST_TIMES_OUTBID: usize = 20;

/// What the earlier attempts have left for the next one.
#[derive(Default)]
struct NextRental {
    /// A recent plan, which saves asking for prices again.
    plan: Option<Plan>,
    /// The job's program. It is read when it is first needed.
    program: Option<Vec<Binary>>,
    /// Why the last pod was replaced.
    last_failure: Option<Failure>,
}

impl Supervisor<'_> {
    pub fn has_attempts_left(self) -> bool {
        let run = self.handle.run();
        let is_free = |attempt: &&Attempt| {
            matches!(attempt.fault, Some(Cause::ImageMissing | Cause::BlockedInQueue))
        };
        let free = run.attempts.iter().filter(is_free).count().min(MOST_FREE_ATTEMPTS);
        let outbid = run.attempts.iter().filter(|attempt| attempt.fault == Some(Cause::Outbid));
        run.attempts.len() - free - outbid.count().min(MOST_TIMES_OUTBID)
            < run.job.attempts as usize
    }

    /// Uses one pod after another, until the job has ended or no other pod may be tried.
    pub(super) async fn drive(
        self,
        role: Role,
        unproven: &UnprovenRefusal,
    ) -> Result<(), AttemptError> {
        let mut current = self.existing_pod(&role)?;
        let may_rent = role.may_rent();
        let detach = matches!(role, Role::Start { detach: true, .. });
        let mut next = NextRental::default();
        if let Role::Start { plan, .. } = role {
            next.plan = plan;
            self.handle.write_record_to_store().await;
        }
        loop {
            let number = match current.take() {
                Some(number) => number,
                None => self.rent_next(&mut next, unproven).await?,
            };
            let failure = match self.use_pod(number, detach).await {
                Err(AttemptError::BadHost(failure) | AttemptError::Fatal(failure))
                    if self.handle.run().job.wanted.image.is_none()
                        && refusal::is_missing_at_pull(&failure) =>
                {
                    self.abandon_image(number, failure, may_rent).await?;
                    continue;
                }
                Err(AttemptError::BadHost(failure)) => self.blame_host(number, failure).await,
                Err(AttemptError::Unsuitable(failure, found)) => {
                    next.program = Some(found);
                    failure
                }
                Err(AttemptError::UserFixable(failure)) => {
                    self.keep_for_debugging(number, false).await;
                    return Err(failure.into());
                }
                Err(AttemptError::AlreadyOver(end)) => return self.accept_earlier_end(end),
                Ok(()) => {
                    self.keep_for_debugging(number, true).await;
                    return Ok(());
                }
                outcome => return outcome,
            };
            self.handle
                .update_attempt(number, |attempt| attempt.fault = Some(failure.cause.clone()));
            let run = self.handle.run();
            let may_continue = !run.attempt(number).has_started_job() || run.job.can_resume();
            if !(may_continue && may_rent && self.has_attempts_left()) {
                return Err(self.explain_last_pod(number, failure).into());
            }
            self.announce_replacement(number, &format!("{}; replacing the pod", failure.message));
            next.plan = self.abandon_pod(number, next.program.as_deref()).await?;
            next.last_failure = Some(failure);
        }
    }

    /// The attempt to begin with: a pod from another run, or the pod whose job is already running.
    fn existing_pod(self, role: &Role) -> Result<Option<u32>> {
        let run = self.handle.run();
        if matches!(role, Role::Start { .. }) {
            return Ok(run.attempts.first().map(|reused| reused.number));
        }
        let relieved = match role {
            Role::Relieve { may_rent } => term::pod_to_continue(&run, *may_rent),
            _ => None,
        };
        match relieved.or(run.attempts.last().filter(|attempt| attempt.has_started_job())) {
            Some(attempt) => Ok(Some(attempt.number)),
            None => Err(Failure::new(
                Exit::Interrupted,
                Cause::ClientDied,
                "the process that started the run died before the job started",
                "start the run again",
            )),
        }
    }

    async fn rent_next(self, next: &mut NextRental, unproven: &UnprovenRefusal) -> Result<u32> {
        // Another process may have synced.
        self.handle.refresh();
        self.handle.uploads()?;
        let started = Instant::now();
        self.unless_stopped(uploads::stage(self.handle)).await??;
        // Stock and prices may have changed meanwhile.
        next.plan.take_if(|_| started.elapsed() > secs(30));
        let program = match &mut next.program {
            Some(program) => program,
            unread => unread.insert(self.handle.local.program()?),
        };
        let rented = self.rent_and_track_refusals(program, next.plan.take(), unproven).await;
        self.release_held_pods(rented.as_ref().ok().copied());
        rented.map_err(|failure| {
            // If there is no other host, the user needs to hear why the last one failed.
            let has_no_other_host = failure.cause == Cause::OutOfStock
                || !self.handle.run().job.capabilities().is_rented
                    && failure.exit == Exit::Provider;
            next.last_failure.take().filter(|_| has_no_other_host).unwrap_or(failure)
        })
    }

    /// Terminates a pod whose catalog image is not in its registry. Fails if no other image may be tried.
    async fn abandon_image(self, number: u32, failure: Failure, may_rent: bool) -> Result<()> {
        self.mark_image_missing(&self.handle.attempt(number).candidate.image);
        self.handle.update_attempt(number, |attempt| attempt.fault = Some(Cause::ImageMissing));
        if !(may_rent && self.has_attempts_left()) {
            return Err(Failure { next: refusal::NAME_ANOTHER_IMAGE.into(), ..failure });
        }
        self.announce_replacement(number, &format!("{}; trying another image", failure.message));
        Ok(self.handle.teardown().terminate_pod(number).await?)
    }

    /// Says why a pod that failed is not replaced, where the user would expect that it is.
    fn explain_last_pod(self, number: u32, mut failure: Failure) -> Failure {
        let run = self.handle.run();
        if run.job.can_resume() && run.has_started_job() {
            if !self.has_attempts_left() {
                failure.message += &format!(
                    ", and that was the last of {} allowed by --attempts",
                    text::plural(run.job.attempts as usize, "pod")
                );
            }
            failure.next = match run.checkpoint_in {
                Some(_) => format!(
                    "run it again with --resume {}, to continue from its checkpoint",
                    run.id
                ),
                None => "run it again; no checkpoint had been saved".into(),
            };
        }
        if let Some(pod) =
            run.attempt(number).pod.as_ref().filter(|_| run.detached || !run.events.is_empty())
        {
            self.handle.record_event(
                number + 1,
                &format!("pod {pod}: {}; no other pod is rented", failure.message),
            );
        }
        failure
    }

    fn announce_replacement(self, number: u32, message: &str) {
        self.handle.warn(message);
        if let Some(pod) = self.handle.attempt(number).pod {
            self.handle.record_event(number + 1, &format!("pod {pod}: {message}"));
        }
    }

    /// Terminates a bad pod, or keeps it for a while if the next pod could otherwise get the same host.
    /// Returns the plan that was made to decide this, if any.
    async fn abandon_pod(self, number: u32, program: Option<&[Binary]>) -> Result<Option<Plan>> {
        let attempt = self.handle.attempt(number);
        let capabilities = self.handle.run().site_of(number).capabilities();
        // The user's own machine has no other host, and a cluster can be told to leave a node out.
        let could_hold = attempt.is_open()
            && attempt.has_booted()
            && !attempt.has_started_job()
            && capabilities.is_rented
            && !capabilities.can_exclude_host;
        let plan = match program.filter(|_| could_hold) {
            Some(program) => timeout(secs(5), self.plan(program)).await.ok().and_then(Result::ok),
            None => None,
        };
        let best = plan.as_ref().and_then(|plan| {
            placements(&plan.candidates, &self.handle.run().attempts, false).into_iter().next()
        });
        if !(best.is_some_and(|best| best.may_get_bad_host)
            && self.handle.teardown().keep(number, HOLD).await)
        {
            // Two pods must never run one job, or both spend the same part of a cap.
            self.handle.teardown().terminate_pod(number).await?;
        }
        Ok(plan)
    }

    /// Marks for termination the bad pods that were kept until `next` had been rented.
    fn release_held_pods(self, next: Option<u32>) {
        for held in self.handle.run().attempts.iter().filter(|attempt| {
            attempt.is_live() && attempt.fault.is_some() && Some(attempt.number) != next
        }) {
            self.handle.teardown().mark_for_termination(held.number);
        }
    }

    async fn keep_for_debugging(self, number: u32, has_succeeded: bool) {
        if let Some(span) = self
            .handle
            .run()
            .job
            .on_pod
            .kept_after(has_succeeded)
            .filter(|_| self.handle.attempt(number).kept_until().is_none())
        {
            self.handle.teardown().keep(number, span).await;
        }
    }

    /// Records that the job had already ended on a pod that seemed lost.
    fn accept_earlier_end(self, end: End) -> Result<(), AttemptError> {
        let number = self
            .handle
            .run()
            .attempts
            .iter()
            .rev()
            .find(|attempt| attempt.has_started_job())
            .map_or(1, |attempt| attempt.number);
        let why = "the job had ended before its pod was lost; `gpudeploy pull` downloads them from the store";
        self.handle.update(|run| {
            let attempt = run.attempt_mut(number);
            attempt.end = Some(end);
            attempt.fault = None;
            run.unsaved = vec![Unsaved { path: "all outputs".into(), why: why.into() }];
        });
        self.outcome_of(number, end)
    }
}
