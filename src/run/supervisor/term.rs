//! Passes a run on when its supervisor is stopped, as by Ctrl-Z, or blocked, as by a pager.
//!
//! Such a process keeps the run's lock. So the supervisor also beats once a second, from the task that does its work,
//! and another process starts a new term when the beats end. The ledger refuses the changes of an earlier term.

use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::ledger::{Attempt, PodState, Run, State};
use crate::run::RunHandle;
use crate::util::time::secs;
use crate::util::{Time, lock};

const BEAT: Duration = secs(1);
/// The watcher counts its own looks and not the time, so that a machine that sleeps misses no beat.
const MISSED_BEATS: u32 = 6;

/// Does `work` as the run's supervisor. `None` if another process took over meanwhile.
pub async fn unless_replaced<T>(handle: &RunHandle, work: impl Future<Output = T>) -> Option<T> {
    handle.local.beat();
    handle.begin_term();
    let beat_until_replaced = async {
        loop {
            let last = Instant::now();
            sleep(BEAT).await;
            let stored = (last.elapsed() > BEAT * 2).then(|| handle.ledger.get(&handle.run().id));
            if stored
                .is_some_and(|stored| stored.is_ok_and(|stored| handle.is_replaced_in(&stored)))
            {
                return;
            }
            handle.local.beat();
        }
    };
    let done = tokio::select! {
        biased;
        () = beat_until_replaced => None,
        () = handle.until(|_| Time(i64::MAX), |run| handle.is_replaced_in(run).then_some(())) => None,
        done = Box::pin(work) => Some(done).filter(|_| !handle.is_replaced_in(&handle.run())),
    };
    handle.end_term();
    done
}

/// The pod on which another process can go on from where a stopped supervisor is.
pub fn pod_to_continue(run: &Run, may_rent: bool) -> Option<&Attempt> {
    // The runs of a series clear their pod's folder first, so their stages cannot be repeated.
    let may_repeat_stages = may_rent && run.series.is_none();
    run.attempts.last().filter(|attempt| {
        let is_starting = matches!(attempt.state(), PodState::Booting | PodState::Checking);
        run.state == State::Running
            && attempt.fault.is_none()
            && (attempt.has_started_job() || is_starting && may_repeat_stages)
    })
}

/// Returns when the run's supervisor has stopped beating.
pub async fn beats_end(handle: &RunHandle) {
    let mut last = None;
    let mut missed = 0;
    while missed < MISSED_BEATS {
        sleep(BEAT).await;
        let beat = handle.local.last_beat();
        missed = if beat.is_some() && beat == last { missed + 1 } else { 0 };
        last = beat;
    }
}

/// Returns when the supervisor has stopped beating, at a point where this process can continue.
pub async fn supervisor_stalls(handle: &RunHandle, may_rent: bool) {
    loop {
        beats_end(handle).await;
        if pod_to_continue(&handle.refresh(), may_rent).is_some() {
            return;
        }
    }
}

/// How the following of another supervisor ended.
#[derive(PartialEq)]
pub enum Followed {
    /// The run is over, or was left to that supervisor.
    ToTheEnd,
    UntilItStalled,
}

/// Shows the rest of a run that another process has taken over, and passes interrupts on.
pub async fn follow(handle: &RunHandle, detach: bool) -> Followed {
    let viewer = handle.viewer();
    let (number, offset) = *lock(&handle.shown);
    let leave = async {
        if detach {
            while !handle.refresh().has_started_job() {
                sleep(BEAT).await;
            }
        } else {
            handle.interrupted(|seen| seen.hung_up).await;
        }
        handle.update(|run| run.detached = true);
    };
    let stalls = async {
        beats_end(handle).await;
        let run = handle.refresh();
        if run.state != State::Running {
            // Only its pods are left to terminate.
            if !run.is_settled() {
                handle.teardown().finish(run.failure.clone()).await;
            }
            pending::<()>().await;
        }
    };
    tokio::select! {
        biased;
        _ = async { tokio::join!(viewer.show_log_from(number, offset, true), viewer.settled()) } => Followed::ToTheEnd,
        () = leave => Followed::ToTheEnd,
        never = viewer.pass_interrupts_on() => match never {},
        () = stalls => Followed::UntilItStalled,
    }
}
