//! What is said of a run at its end, and left beside its outputs.

use std::io::Write;
use std::path::Path;

use super::output::{Output, simulated_mark};
use crate::catalog::FaultOf;
use crate::cli::Context;
use crate::ledger::advice::advise;
use crate::ledger::report::Report;
use crate::ledger::{Run, State};
use crate::run::{RunHandle, resume};
use crate::transfer::Unsaved;
use crate::util::Cause;
use crate::util::home::write_private;
use crate::util::text;
use crate::workflow::migration::measure::SIMULATED_FILE;

const REPORT_FILE: &str = "gpudeploy-run.json";
/// Where outputs land, unless `--into` says otherwise.
pub const RUNS_FOLDER: &str = "gpudeploy-runs";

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
        if run.attempts.iter().any(|attempt| {
            attempt.is_live() && attempt.condemned_at.is_none() && attempt.kept_until.is_some()
        }) {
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
        Output { closing: Some(run.summary(now)), ..Output::new(json, "").failing(run.outcome()) }
    }
}

/// Puts the report beside the outputs, so that they say where they came from. False if there are none.
pub fn leave_report(run: &Run, report: &Report) -> bool {
    let has_outputs = run.state != State::Running
        && std::fs::read_dir(&run.outputs_dir).is_ok_and(|mut files| files.next().is_some());
    if has_outputs && run.attempts.iter().any(|attempt| attempt.released_at.is_some()) {
        let _ = write_private(
            &run.outputs_dir.join(REPORT_FILE),
            format!("{:#}\n", serde_json::json!(report)).as_bytes(),
        );
        mark_simulated(run, &run.outputs_dir);
        if let Some(ours) = run.outputs_dir.ancestors().find(|folder| folder.ends_with(RUNS_FOLDER))
        {
            let _ = std::fs::File::create_new(ours.join(".gitignore"))
                .and_then(|mut file| file.write_all(b"*\n"));
        }
        return true;
    }
    false
}

/// A real run into the same folder takes the mark away again.
pub fn mark_simulated(run: &Run, folder: &Path) {
    const WORDS: &str =
        "These outputs are from a simulated pod. They are no evidence about real hardware.\n";
    let mark = folder.join(SIMULATED_FILE);
    if run.simulated {
        let _ = write_private(&mark, WORDS.as_bytes());
    } else if std::fs::read(&mark).is_ok_and(|words| words == WORDS.as_bytes()) {
        let _ = std::fs::remove_file(mark);
    }
}
