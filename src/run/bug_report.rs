//! Puts together what a maintainer needs to understand a failed run, with no secret in it.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::Client;
use crate::ledger::Run;
use crate::provider::Site;
use crate::util::home::write_private;
use crate::util::{Cause, Clock, Failure, Home, Result, debug_log, text};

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

/// The run that a report is about.
pub enum Subject {
    Recorded(Box<Run>),
    /// The ledger cannot be read. The run's folder may still have its logs.
    Unreadable {
        id: Option<String>,
        failure: Failure,
    },
    /// There are no runs.
    Nothing,
}

impl Subject {
    /// Finds the named run, or the last one. A broken ledger is something to report, and not an error.
    pub fn find(client: &Client, wanted: Option<&str>) -> Result<Self> {
        match client.ledger().and_then(|ledger| ledger.find(wanted.unwrap_or("last"))) {
            Ok(run) => Ok(Self::Recorded(Box::new(run))),
            Err(failure) if failure.cause == Cause::LedgerUnusable => {
                let prefix = wanted.filter(|wanted| *wanted != "last").unwrap_or_default();
                Ok(Self::Unreadable { id: newest_folder(&client.home, prefix), failure })
            }
            Err(failure) if wanted.is_some() => Err(failure),
            Err(_) => Ok(Self::Nothing),
        }
    }

    pub fn id(&self) -> Option<&str> {
        match self {
            Self::Recorded(run) => Some(&run.id),
            Self::Unreadable { id, .. } => id.as_deref(),
            Self::Nothing => None,
        }
    }
}

/// The id of the run whose folder changed last, among those that start with `prefix`.
fn newest_folder(home: &Home, prefix: &str) -> Option<String> {
    let folders = std::fs::read_dir(home.run_dir("")).ok()?.flatten();
    let dated = folders.filter_map(|folder| {
        Some((folder.metadata().ok()?.modified().ok()?, folder.file_name().into_string().ok()?))
    });
    dated.filter(|(_, id)| id.starts_with(prefix)).max().map(|(_, id)| id)
}

/// The report's text. The job's own output and files are never in it.
pub fn write(client: &Client, subject: &Subject, with_failed_start: bool) -> String {
    // A key that comes from a settings file is not in the environment, where the debug log looks.
    for account in Site::clouds().filter_map(|site| site.backend.find_key().ok().flatten()) {
        debug_log::mask(secrecy::ExposeSecret::expose_secret(&account));
    }
    let read = |path: PathBuf| {
        String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
    };
    let (summary, record) = match subject {
        Subject::Recorded(run) => {
            client.workspace(run).mask_secrets();
            run.job.on_pod.env.values().for_each(|value| debug_log::mask_if_long(value));
            (summary(run), format!("{:#}", record(run)))
        }
        Subject::Unreadable { failure, .. } => (failure.message.clone(), String::new()),
        Subject::Nothing => Default::default(),
    };
    let mut logs = vec![("Summary", summary)];
    if let Some(folder) = subject.id().map(|id| client.home.run_dir(id)) {
        let guardian = read(folder.join("guardian.log"));
        let skipped = guardian.lines().count().saturating_sub(GUARDIAN_LINES);
        logs.push(("Debug log", debug_log::read(&folder)));
        logs.push(("The guardian's output", text::join(guardian.lines().skip(skipped), "\n")));
    }
    if with_failed_start {
        let log = read(client.home.data.join(FAILED_START));
        logs.push(("The last command that failed before it started a run", log));
    }
    let sections = [("Versions", versions(client))]
        .into_iter()
        .chain(logs.into_iter().map(|(title, log)| (title, debug_log::masked(&log))))
        .chain([("The run's record", record)])
        .filter(|(_, content)| !content.is_empty());
    text::join(
        sections.map(|(title, content)| format!("== {title} ==\n{}\n", content.trim_end())),
        "\n",
    )
}

fn summary(run: &Run) -> String {
    let mut lines = vec![run.summary(Clock::system().now())];
    lines.push(format!(
        "started: {}, on {}",
        run.created_at,
        text::join(run.job.target.sites(), ",")
    ));
    lines.extend(run.job.on_pod.command.iter().map(|command| format!("command: {command}")));
    lines.extend(run.outcome().map(|failure| format!("failure ({}): {failure}", failure.cause)));
    lines.extend(run.events.iter().map(|event| format!("{}: {}", event.at, event.message)));
    lines.join("\n")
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
