//! Sends the notice that `--notify` asks for, when no pod has sent it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::{Client, RunHandle};
use crate::job::prepare::Prepared;
use crate::ledger::{Run, State};
use crate::protocol::notice::{Notice, NoticeFacts};
use crate::util::time::secs;
use crate::util::{Failure, Time, Usd};

const LIMIT: Duration = secs(15);

impl Run {
    /// `None` for a run of a series, which sends one notice at its own end.
    pub fn notice_facts(&self, now: Time) -> Option<NoticeFacts> {
        let facts = NoticeFacts {
            name: self.name.clone(),
            simulated: self.simulated,
            cost: self.cost(now),
            at: now,
            rate: self.usd_per_hour(),
        };
        Some(facts).filter(|_| self.series.is_none())
    }

    fn needs_notice(&self) -> bool {
        let was_sent = self.notified
            || self.attempts.iter().any(|attempt| attempt.end.is_some_and(|end| end.notified));
        self.state != State::Running && self.series.is_none() && !was_sent
    }
}

impl RunHandle {
    /// Of the client and the guardian, the first to get here sends it.
    pub async fn notify(&self) {
        let Some(url) = self.local.notify_url().filter(|_| self.run().needs_notice()) else {
            return;
        };
        let is_ours = AtomicBool::new(false);
        self.update(|run| {
            is_ours.store(run.needs_notice(), Ordering::Relaxed);
            run.notified = true;
        });
        if !is_ours.into_inner() {
            return;
        }
        let report = self.run().report(self.now());
        let notice = Notice {
            run: report.run,
            name: report.name,
            state: report.state.word(),
            exit_code: report.exit_code,
            cost_usd: report.cost_usd,
            simulated: report.simulated,
            text: String::new(),
        };
        // The message could quote the job's output, which is not for a chat.
        let cause = report.cause.map(|cause| cause.to_string());
        if let Err(why) = notice.described("run", cause).send(&url, LIMIT).await {
            self.warn(&format!("the notice for --notify was not sent: {why}"));
        }
    }
}

/// How a sweep, validation or choice ended.
pub struct SeriesEnd<'a> {
    pub kind: &'a str,
    pub id: &'a str,
    pub simulated: bool,
    pub cost: Usd,
    pub failure: Option<&'a Failure>,
}

impl Client {
    pub async fn notify_of_series(&self, base: &Prepared, end: SeriesEnd<'_>) {
        let Some(url) = &base.job.private.notify else { return };
        let notice = Notice {
            run: end.id.into(),
            name: base.name.clone(),
            state: State::after(end.failure).word(),
            exit_code: None,
            cost_usd: end.cost,
            simulated: end.simulated,
            text: String::new(),
        };
        let cause = end.failure.map(|failure| failure.cause.to_string());
        if let Err(why) = notice.described(end.kind, cause).send(url, LIMIT).await {
            self.warn(&format!("the notice for --notify was not sent: {why}"));
        }
    }
}
