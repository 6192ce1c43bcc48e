//! What a command has to say, as text or as one JSON object.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use comfy_table::{ContentArrangement, Table, presets};
use console::style;
use serde_json::{Value, json};

use super::wrap;
use crate::util::{Exit, Failure, OrFail, Result, os, text};

pub struct Output {
    pub json: Value,
    /// For stdout.
    pub text: String,
    pub exit: Exit,
    pub error: Option<Failure>,
    /// False keeps the error out of stderr. It is still in the JSON.
    pub shows_error: bool,
    /// The last line on stderr.
    pub closing: Option<String>,
}

impl Output {
    pub fn new(json: Value, text: impl Into<String>) -> Self {
        Self {
            json,
            text: text.into(),
            exit: Exit::Success,
            error: None,
            shows_error: true,
            closing: None,
        }
    }

    /// Adds these keys to the JSON object.
    pub fn with(mut self, more: Value) -> Self {
        more.as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, value)| self.json[key] = value.clone());
        self
    }

    pub fn failing(self, error: Option<Failure>) -> Self {
        Self { exit: error.as_ref().map_or(self.exit, |failure| failure.exit), error, ..self }
    }

    /// Write errors are ignored: a closed pipe or a lost terminal is no reason to change the exit code.
    pub fn print(mut self, as_json: bool) -> ExitCode {
        let (mut stdout, mut stderr) = (std::io::stdout(), std::io::stderr());
        if let Some(Failure { cause, message, next, .. }) = &self.error {
            self.json["error"] = json!({ "cause": cause, "message": message, "next": next });
            self.json["cause"] = json!(cause);
        }
        if as_json {
            let _ = writeln!(stdout, "{:#}", self.json);
        } else if !self.text.is_empty() {
            let _ = writeln!(stdout, "{}", self.text.trim_end_matches('\n'));
        }
        if let Some(failure) = self.error.as_ref().filter(|_| self.shows_error) {
            let message =
                format!("{} {}", style("error:").for_stderr().red().bold(), failure.message);
            let next = format!("{} {}", style("next:").for_stderr().bold(), failure.next);
            let _ = writeln!(stderr, "{}\n{}", wrap::stderr(&message), wrap::stderr(&next));
        }
        if let Some(closing) = &self.closing {
            let _ = writeln!(stderr, "{}", wrap::stderr(closing));
        }
        ExitCode::from(self.exit as u8)
    }
}

impl From<Failure> for Output {
    fn from(failure: Failure) -> Self {
        Self::new(json!({}), "").failing(Some(failure))
    }
}

pub fn table<'a>(
    header: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_header(header.into_iter().map(str::to_uppercase).collect::<Vec<_>>());
    table.add_rows(rows.into_iter().map(|row| {
        row.into_iter().map(|cell| cell.replace(char::is_control, " ")).collect::<Vec<_>>()
    }));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// Writes the files if there is a folder for them, and returns what to print: their paths, or else their content.
pub fn write_files(folder: Option<&Path>, files: &[(&str, String)]) -> Result<String> {
    let Some(folder) = folder else {
        return Ok(text::join(
            files.iter().map(|(name, content)| format!("==> {name} <==\n{content}")),
            "\n",
        ));
    };
    let write = |(name, content): &(&str, String)| {
        let path = folder.join(name);
        std::fs::create_dir_all(folder)
            .and_then(|()| write_file(&path, content))
            .or_fail(format_args!("could not write {}", path.display()), "choose another --into")
            .map(|()| format!("Wrote {}\n", path.display()))
    };
    files.iter().map(write).collect()
}

/// A script is made executable for all who may read it.
fn write_file(path: &Path, content: &str) -> std::io::Result<()> {
    let mut file = std::fs::File::create(path)?;
    file.write_all(content.as_bytes())?;
    match os::mode(&file.metadata()?).filter(|_| content.starts_with("#!")) {
        Some(mode) => os::set_mode(&file, mode | (mode & 0o444) >> 2),
        None => Ok(()),
    }
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
