//! The files that gpudeploy leaves beside a run's outputs.

use std::io::Write;
use std::path::Path;

use crate::ledger::report::Report;
use crate::ledger::{Run, State};
use crate::util::home::write_private;

pub const REPORT_FILE: &str = "gpudeploy-run.json";
/// Where outputs are downloaded to, unless `--into` says otherwise.
pub const RUNS_FOLDER: &str = "gpudeploy-runs";
/// The file that marks a folder of outputs as simulated.
pub const SIMULATED_FILE: &str = "SIMULATED.txt";

/// Puts the report beside the outputs, so that they say where they came from. False if there are none.
pub fn leave_report(run: &Run, report: &Report) -> bool {
    let has_outputs = run.state != State::Running
        && std::fs::read_dir(&run.outputs_dir).is_ok_and(|mut files| files.next().is_some());
    if has_outputs && run.has_started_job() {
        write_report(report, &run.outputs_dir);
        mark_simulated(run, &run.outputs_dir);
        if let Some(runs_folder) =
            run.outputs_dir.ancestors().find(|folder| folder.ends_with(RUNS_FOLDER))
        {
            hide_from_git(runs_folder);
        }
        return true;
    }
    false
}

/// A file of that name that is not a report is the job's own, and stays.
pub fn write_report(report: &impl serde::Serialize, folder: &Path) {
    let path = folder.join(REPORT_FILE);
    let is_report = |content: Vec<u8>| {
        serde_json::from_slice::<serde_json::Value>(&content)
            .is_ok_and(|old| old.get("pods").is_some())
    };
    if std::fs::read(&path).map_or(true, is_report) {
        let _ = write_private(&path, format!("{:#}\n", serde_json::json!(report)).as_bytes());
    }
}

pub fn hide_from_git(folder: &Path) {
    let _ = std::fs::File::create_new(folder.join(".gitignore"))
        .and_then(|mut file| file.write_all(b"*\n"));
}

/// The start of the names of the files that a run puts to one side, within its output folder.
pub fn side_folder(what: &str, run: &str) -> String {
    format!("{RUNS_FOLDER}/{what}-{run}/")
}

/// Marks a simulated run's outputs. A real run into the same folder removes the mark.
pub fn mark_simulated(run: &Run, folder: &Path) {
    const NOTICE: &str =
        "These outputs are from a simulated pod. They are no evidence about real hardware.\n";
    let mark = folder.join(SIMULATED_FILE);
    if run.simulated && !mark.exists() {
        let _ = write_private(&mark, NOTICE.as_bytes());
    } else if !run.simulated
        && std::fs::read(&mark).is_ok_and(|content| content == NOTICE.as_bytes())
    {
        let _ = std::fs::remove_file(mark);
    }
}
