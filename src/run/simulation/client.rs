//! The user's command: one run, or several that pass a pod on.
//!
//! Each run, each handover and each limit is the real code. The loops of `sweep` and `validate` around them need real
//! folders, so they are modelled here, with one pod at a time.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::ready;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::Layer;
use super::laptop::Laptop;
use super::schedule::Kind;
use crate::ledger::{Attempt, Caps, Run, Series, State};
use crate::run::{Interrupts, Role, reuse, supervise};
use crate::util::time::secs;
use crate::util::{Cause, Usd, lock};

/// Does `work`, except while the process is stopped.
pub async fn stoppable(work: impl Future<Output = ()>, stopped_until: Arc<Mutex<Instant>>) {
    let mut work = pin!(work);
    let mut pause = pin!(sleep_until(Instant::now()));
    poll_fn(|context| {
        let until = *lock(&stopped_until);
        if until > Instant::now() {
            pause.as_mut().reset(until);
            ready!(pause.as_mut().poll(context));
        }
        work.as_mut().poll(context)
    })
    .await
}

/// Gives the next run of a series its caps. False if too little is left.
fn join_series(laptop: &Laptop, run: &mut Run, earlier: &[Run], kept: Option<&Attempt>) -> bool {
    let schedule = &laptop.schedule;
    let now = laptop.now();
    let spent: Usd = earlier.iter().map(|run| run.most_spent(now)).sum();
    let started =
        earlier.iter().find_map(|run| run.attempts.first()).map_or(now, |first| first.started_at);
    let left = Caps {
        max_cost: run.caps.max_cost.map(|cap| cap - spent),
        max_time: run.caps.max_time.map(|cap| (started + cap).since(now)),
        ..run.caps
    };
    run.caps = left;
    let mut series = Series {
        caps_left: Some(left),
        ends_at: left
            .max_time
            .map(|left| now + left)
            .filter(|_| earlier.iter().any(|run| !run.attempts.is_empty())),
        hands_over: earlier.len() + 1 < schedule.kind.runs(),
        ..Series::default()
    };
    if schedule.kind == Kind::Sweep {
        series.sweep = Some("sweep".into());
        series.inherited = kept.map(|pod| pod.limits);
        if kept.is_some() {
            run.job.attempts = 1;
        }
    } else if earlier.is_empty() {
        // The first phase has a lower cap of its own.
        run.caps.max_time = Some(left.max_time.unwrap_or(secs(400)).min(secs(150)));
    }
    run.series = Some(series);
    left.span_at(Usd::from_dollars(3.0)) > secs(30)
}

pub async fn run_all(laptop: Arc<Laptop>, interrupts: watch::Sender<Interrupts>) {
    let schedule = &laptop.schedule;
    for _ in 0..schedule.kind.runs() {
        let earlier: Vec<Run> = laptop.folders().iter().map(|folder| folder.run()).collect();
        let last = earlier.last();
        let kept = last.and_then(|run| reuse::kept_pod(run, laptop.now()));
        let mut run = laptop.draft();
        let is_over = last.is_some_and(|last| {
            last.state == State::Running || last.stop_requested || interrupts.borrow().any()
        });
        if is_over || schedule.kind.is_series() && !join_series(&laptop, &mut run, &earlier, kept) {
            return;
        }
        let folder = laptop.record(&run);
        let _held = folder.supervisor_lock.lock().await;
        let mut handle = folder.connected(Some(Layer::Client)).await;
        handle.interrupts = interrupts.clone();
        if let Some((old, pod)) = last.zip(kept) {
            match reuse::take_over(&handle, old, pod).await {
                Ok(()) => {}
                Err(failure) if failure.cause == Cause::StopTimeFixed => {
                    laptop.folders()[earlier.len() - 1]
                        .connected(Some(Layer::Client))
                        .await
                        .teardown()
                        .terminate_now()
                        .await;
                }
                Err(failure) => return handle.teardown().finish(Some(failure)).await,
            }
        }
        supervise(&handle, Role::Start { plan: None, detach: schedule.detaches }).await;
    }
}
