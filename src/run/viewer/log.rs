//! Shows a run's log: each pod's output in turn, and between them what happened to the pods.

use tokio::time::sleep;

use super::{ANSWER_TIMEOUT, POLL_INTERVAL, Viewer};
use crate::ledger::{Attempt, Run, State};
use crate::protocol::Progress;
use crate::protocol::log::{Decoder, Stream};
use crate::run::{ConnectedPod, Event};
use crate::util::process;
use crate::util::time::secs;

/// How much of the log has been shown.
struct Position {
    /// The attempt whose output is being shown.
    number: u32,
    decoder: Decoder,
    /// The number of pod events that have been handled.
    events: usize,
}

impl Viewer<'_> {
    /// Shows the log from its start. With `follows`, goes on until the run is over.
    pub async fn show_log(self, follows: bool) {
        self.show_log_from(1, 0, follows).await
    }

    /// Starts at this offset in the output of this attempt.
    pub async fn show_log_from(self, number: u32, offset: u64, follows: bool) {
        let decoder = if offset == 0 {
            Decoder::default()
        } else {
            Decoder::at(&self.handle.local.log(number), offset)
        };
        let mut at = Position { number, decoder, events: 0 };
        loop {
            // Read before the log, so that whatever was written before the end is shown.
            let run = self.handle.refresh();
            let is_last_look = !follows || run.state != State::Running;
            self.show_events(&run, &mut at);
            let Some(attempt) = run.attempts.get(at.number as usize - 1) else {
                if is_last_look {
                    return;
                }
                sleep(POLL_INTERVAL).await;
                continue;
            };
            self.show_stored(&mut at);
            let is_up = run.state == State::Running && attempt.is_live() && attempt.has_booted();
            if let Some(pod) = self.handle.connect(attempt).filter(|_| is_up) {
                self.show_from_pod(&pod, &mut at, follows).await;
            }
            let has_next = run.attempts.len() > at.number as usize;
            if is_last_look || has_next && !attempt.is_live() {
                self.complete_from_store(attempt).await;
                self.show_stored(&mut at);
                at.number += 1;
                at.decoder = Decoder::default();
            } else {
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    fn show_output(self, stream: Stream, data: &[u8]) {
        self.handle.reporter.report(Event::Output(stream, data));
    }

    fn show_stored(self, at: &mut Position) {
        at.decoder.catch_up(&self.handle.local.log(at.number), |stream, data| {
            self.show_output(stream, data)
        });
    }

    fn show_events(self, run: &Run, at: &mut Position) {
        while let Some(event) =
            run.events.get(at.events).filter(|event| event.before_attempt <= at.number)
        {
            if event.recorded_by != process::unique_id() {
                self.handle
                    .reporter
                    .report(Event::Note(&format!("[{}] {}", event.at, event.message)));
            }
            at.events += 1;
        }
    }

    async fn show_from_pod(self, pod: &ConnectedPod, at: &mut Position, follows: bool) {
        let gives_up = async {
            while follows || pod.link.failing_for() < Some(ANSWER_TIMEOUT) {
                sleep(secs(1)).await;
            }
        };
        tokio::select! {
            biased;
            () = self.poll_pod(pod, at, follows) => {}
            () = self.pod_is_gone(pod) => {}
            () = gives_up => self.handle.warn("the pod does not answer, so this is the log as far as it had reached this machine"),
        }
    }

    async fn poll_pod(self, pod: &ConnectedPod, at: &mut Position, follows: bool) {
        let mut seen = None;
        let mut findings_shown = 0;
        while let Ok((status, records)) = pod.link.status(seen, Some(at.decoder.offset)).await {
            let mut run = self.handle.run();
            // A replacement pod's last event is recorded just before its job starts.
            if !run.attempt(pod.number).has_started_job() {
                run = self.handle.refresh();
            }
            self.show_events(&run, at);
            let mut records = Vec::from(records);
            self.handle.local.redactor().mask_in_place(&mut records);
            at.decoder.feed(&records, |stream, data| self.show_output(stream, data));
            for finding in run.priced(pod.number, &status.findings).iter().skip(findings_shown) {
                self.handle.warn(&finding.message);
            }
            findings_shown = status.findings.len();
            let is_over = matches!(status.job, Progress::Ended(_));
            if at.decoder.offset >= status.log_size && (is_over || !follows) {
                return;
            }
            seen = follows.then_some(status.revision);
        }
    }

    /// The store may have the end of a log whose pod was terminated while no process watched.
    async fn complete_from_store(self, attempt: &Attempt) {
        if attempt.has_started_job()
            && attempt.end.is_none()
            && let Ok(Some((store, saved))) = self.handle.collector().find_saved().await
            && saved.attempt == attempt.number
        {
            let _ = saved.complete_log(&*store, &self.handle.local.log(attempt.number)).await;
        }
    }
}
