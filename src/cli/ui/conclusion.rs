//! What is said of a run at its end, and left beside its outputs.

use super::output::Output;
use crate::catalog::FaultOf;
use crate::cli::Context;
use crate::ledger::State;
use crate::ledger::advice::advise;
use crate::run::outputs::leave_report;
use crate::run::{RunHandle, resume};
use crate::transfer::Unsaved;
use crate::util::Cause;
use crate::util::text;
use crate::util::text::simulated_mark;

impl Context {
    pub fn warn_of_unsaved(&self, unsaved: &[Unsaved]) {
        const MOST_SHOWN: usize = 20;
        self.terminal.clear();
        for file in unsaved.iter().take(MOST_SHOWN) {
            self.terminal.warn(&format!(
                "not saved: {} ({})",
                text::excerpt(&file.path),
                text::excerpt(&file.why)
            ));
        }
        if unsaved.len() > MOST_SHOWN {
            self.terminal.warn(&format!(
                "and {} more were not saved; --json lists them all",
                unsaved.len() - MOST_SHOWN
            ));
        }
    }

    /// The report of a run that this process saw to its end, or left running.
    pub fn conclude(&self, handle: &RunHandle) -> Output {
        let (run, now) = (handle.refresh(), handle.now());
        self.warn_of_unsaved(&run.unsaved);
        let report = run.report(now);
        // A job that could not use its GPU may well exit 0.
        let found = run
            .last_pod()
            .filter(|_| run.state == State::Succeeded)
            .and_then(|attempt| handle.diagnose(attempt.number));
        if let Some(found) = found
            .filter(|found| found.cause == Cause::CpuFallback || found.fault_of == FaultOf::Host)
        {
            self.terminal.warn(&format!(
                "the job may not have used the GPU ({}): {}",
                found.cause, found.line
            ));
        }
        if let Some(usage) = report.usage.as_ref().and_then(|usage| usage.summary()) {
            self.terminal.line(&format!("GPU use{}: {usage}.", simulated_mark(run.simulated)));
        }
        let served = run
            .finished()
            .filter(|_| run.state == State::Succeeded)
            .or(run.last_pod().filter(|_| run.job.on_pod.port.is_some()));
        let advice = served
            .map(|pod| {
                advise(&run, pod, || handle.local.program().unwrap_or_default(), &self.catalog)
            })
            .unwrap_or_default();
        advice.iter().for_each(|advice| self.terminal.line(&format!("advice: {advice}")));
        if report.unconfirmed_creates > 0 {
            self.terminal.warn("a create got no answer; the guardian watches for its pod, and so does `gpudeploy gc`");
        }
        if run.attempts.iter().any(|attempt| attempt.is_kept() && attempt.kept_until().is_some()) {
            self.terminal.line(&format!("The pod is kept: run again with --reuse, look with `gpudeploy exec {0}`, or end it with `gpudeploy down {0}`.", run.id));
        }
        if leave_report(&run, &report) {
            self.terminal.line(&format!(
                "Outputs{}: {}",
                simulated_mark(run.simulated),
                run.outputs_dir.display()
            ));
            if run.state != State::Succeeded
                && resume::send_checkpoint(&run, &mut run.job.clone()).is_ok()
            {
                self.terminal.line(&format!(
                    "To go on from its checkpoint, run it again with --resume {}.",
                    run.id
                ));
            }
        }
        let mut json = serde_json::json!(report);
        json["advice"] = serde_json::json!(advice);
        let mut output = Output::new(json, "").failing(run.outcome());
        output.closing = Some(run.summary(now));
        // The user asked for this, so it is not shown as an error.
        if run.stopped_by_down && output.exit == crate::util::Exit::Interrupted {
            self.terminal.line("The run was stopped by `gpudeploy down`.");
            output.shows_error = false;
        }
        output
    }
}
