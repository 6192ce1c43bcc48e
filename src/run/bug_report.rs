//! Puts together what a maintainer needs to understand a failed run, with no secret in it.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::Client;
use crate::ledger::Run;
use crate::provider::Site;
use crate::util::home::write_private;
use crate::util::{Home, debug_log, text};

/// The debug log of the last command that failed before it had recorded a run.
const FAILED_START: &str = "failed-start.log";
/// How much of the end of the guardian's output is included.
const GUARDIAN_LINES: usize = 200;

/// Saves this process's debug log, unless a run has it already.
pub fn keep_failed_start() {
    if let Ok(home) = Home::find()
        && home.data.exists()
        && !debug_log::was_kept()
    {
        let (lines, _) = debug_log::lines_from(0);
        let _ = write_private(&home.data.join(FAILED_START), lines.join("\n").as_bytes());
    }
}

/// The report's text. The job's own output and files are never in it.
pub fn write(client: &Client, run: Option<&Run>, with_failed_start: bool) -> String {
    // A key that comes from a settings file is not in the environment, where the debug log looks.
    for account in Site::clouds().filter_map(|site| site.backend.find_key().ok().flatten()) {
        debug_log::mask(secrecy::ExposeSecret::expose_secret(&account));
    }
    let read = |path: PathBuf| {
        String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
    };
    let mut sections = vec![("Versions".to_owned(), versions(client))];
    if let Some(run) = run {
        client.workspace(run).mask_secrets();
        let folder = client.home.run_dir(&run.id);
        let guardian = read(folder.join("guardian.log"));
        let skipped = guardian.lines().count().saturating_sub(GUARDIAN_LINES);
        sections.extend([
            (
                format!("Record of run {}{}", run.id, text::simulated_mark(run.simulated)),
                format!("{:#}", record(run)),
            ),
            ("Debug log".into(), debug_log::masked(&debug_log::read(&folder))),
            (
                "The guardian's output".into(),
                debug_log::masked(&text::join(guardian.lines().skip(skipped), "\n")),
            ),
        ]);
    }
    if with_failed_start {
        let log = debug_log::masked(&read(client.home.data.join(FAILED_START)));
        sections.push(("The last command that failed before it started a run".into(), log));
    }
    sections.retain(|(_, content)| !content.is_empty());
    text::join(
        sections.iter().map(|(title, content)| format!("== {title} ==\n{}\n", content.trim_end())),
        "\n",
    )
}

fn versions(client: &Client) -> String {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    format!(
        "gpudeploy: {}\nagent protocol: {}\nprice snapshot: {}\ncatalog overrides: {}\nsystem: {} {} {kernel}",
        env!("CARGO_PKG_VERSION"),
        crate::protocol::VERSION,
        client.catalog.prices.date,
        if client.home.catalog.exists() { "yes" } else { "none" },
        std::env::consts::OS,
        std::env::consts::ARCH,
    )
}

/// The run's record without the values of its variables, since any of them may be a secret.
fn record(run: &Run) -> Value {
    let mut run = run.clone();
    for value in run.job.on_pod.env.values_mut() {
        *value = "***".into();
    }
    for (name, value) in run.series.iter_mut().flat_map(|series| &mut series.params) {
        if debug_log::looks_secret(name) {
            *value = "***".into();
        }
    }
    let mut record = json!(run);
    mask_strings(&mut record);
    record
}

/// Masks before the JSON is written, because escaping would disguise a secret that has quotes in it.
fn mask_strings(value: &mut Value) {
    match value {
        Value::String(text) => *text = debug_log::masked(text),
        Value::Array(items) => items.iter_mut().for_each(mask_strings),
        Value::Object(fields) => fields.values_mut().for_each(mask_strings),
        _ => {}
    }
}
