//! The messages at the end of a run, and the report that is saved with its outputs.

use std::path::Path;

use super::output::Output;
use crate::catalog::FaultOf;
use crate::cli::Context;
use crate::ledger::advice::advise;
use crate::ledger::{Run, State};
use crate::run::collector::KeepReplaced;
use crate::run::outputs::leave_report;
use crate::run::{RunHandle, resume};
use crate::transfer::Unsaved;
use crate::util::text::simulated_mark;
use crate::util::{Cause, Exit, text};
use crate::workflow::migration::measure::report_with_metrics;

impl Context {
    pub fn warn_of_unsaved(&self, unsaved: &[Unsaved]) {
        const MAX_SHOWN: usize = 20;
        self.terminal.clear();
        for file in unsaved.iter().take(MAX_SHOWN) {
            self.terminal.warn(&format!(
                "not saved: {} ({})",
                text::excerpt(&file.path),
                text::excerpt(&file.why)
            ));
        }
        if unsaved.len() > MAX_SHOWN {
            self.terminal.warn(&format!(
                "and {} more were not saved; --json lists them all",
                unsaved.len() - MAX_SHOWN
            ));
        }
    }

    pub fn tell_of_replaced_files(&self, run: &Run, folder: &Path) {
        if let Some(kept) = KeepReplaced::folder_in(folder, &run.id) {
            self.terminal.line(&format!(
                "note: the earlier files of the same names are now in {}",
                kept.display()
            ));
        }
    }

    /// Reports on a run that this process followed to its end, or left running.
    pub fn conclude(&self, handle: &RunHandle) -> Output {
        let run = handle.refresh();
        let now = handle.now();
        self.warn_of_unsaved(&run.unsaved_files());
        let report = report_with_metrics(self, &run, now);
        self.warn_if_gpu_was_unused(handle, &run);
        if let Some(usage) = report.usage.as_ref().and_then(|usage| usage.summary()) {
            self.terminal.line(&format!("GPU use{}: {usage}.", simulated_mark(run.simulated)));
        }
        if let Some(spot) = report.spot.as_ref().filter(|_| run.state != State::Running) {
            self.terminal.line(&format!(
                "Spot{}: {}.",
                simulated_mark(run.simulated),
                spot.summary()
            ));
        }
        let advice = self.advice_for(handle, &run);
        for advice in &advice {
            self.terminal.line(&format!("advice: {advice}"));
        }
        if report.unconfirmed_creates > 0 {
            self.terminal.warn("a request to create a pod got no answer; if that pod appears, the guardian process or `gpudeploy gc` terminates it");
        }
        if run.kept_for_outputs().is_some() {
            self.terminal.line(&format!("The pod is kept, since it has outputs that did not arrive: download them with `gpudeploy pull {0} --into DIR`, or terminate it with `gpudeploy down {0}`.", run.id));
        } else if run
            .attempts
            .iter()
            .any(|attempt| attempt.is_kept() && attempt.kept_until().is_some())
        {
            self.terminal.line(&format!("The pod is kept: run again with --reuse, look around with `gpudeploy shell {0}`, or terminate it with `gpudeploy down {0}`.", run.id));
        }
        if leave_report(&run, &report) {
            self.show_outputs(&run);
        }
        let mut json = serde_json::json!(report);
        json["advice"] = serde_json::json!(advice);
        let mut output = Output::new(json, "").failing(run.outcome());
        output.closing = Some(run.summary(now));
        // The user asked for this, so it is not shown as an error.
        if run.stopped_by_down && output.exit == Exit::Interrupted {
            self.terminal.line("The run was stopped by `gpudeploy down`.");
            output.shows_error = false;
        }
        output
    }

    /// A job that could not use its GPU may still exit 0.
    fn warn_if_gpu_was_unused(&self, handle: &RunHandle, run: &Run) {
        if run.state == State::Succeeded
            && let Some(found) = run.last_pod().and_then(|attempt| handle.diagnose(attempt.number))
            && (found.cause == Cause::CpuFallback || found.fault_of == FaultOf::Host)
        {
            self.terminal.warn(&format!(
                "the job may not have used the GPU ({}): {}",
                found.cause, found.line
            ));
        }
    }

    /// Advice is given for a job that succeeded, and for a server, which is normally stopped by the user.
    fn advice_for(&self, handle: &RunHandle, run: &Run) -> Vec<String> {
        let succeeded = run.finished().filter(|_| run.state == State::Succeeded);
        let server = run.last_pod().filter(|_| run.job.on_pod.port.is_some());
        let Some(pod) = succeeded.or(server) else { return Vec::new() };
        advise(run, pod, || handle.local.program().unwrap_or_default(), &self.catalog)
    }

    fn show_outputs(&self, run: &Run) {
        let mark = simulated_mark(run.simulated);
        self.terminal.line(&format!("Outputs{mark}: {}", run.outputs_dir.display()));
        self.tell_of_replaced_files(run, &run.outputs_dir);
        if run.state != State::Succeeded && resume::is_possible(run) {
            self.terminal.line(&format!(
                "To continue from its checkpoint, run it again with --resume {}.",
                run.id
            ));
        }
    }
}
