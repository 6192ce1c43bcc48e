//! A command's result, as text or as one JSON object.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use console::style;
use serde_json::{Value, json};

use super::wrap;
use crate::util::{Exit, Failure, OrFail, Result, os, text};

/// Everything that a command prints at its end, and its exit code.
pub struct Output {
    /// For stdout, with `--json`.
    pub json: Value,
    /// For stdout, without `--json`.
    pub text: String,
    /// False for text that another program may read, which is printed exactly as it is.
    pub wraps: bool,
    pub exit: Exit,
    pub error: Option<Failure>,
    /// False keeps the error out of stderr. It is still in the JSON.
    pub shows_error: bool,
    /// The last line on stderr.
    pub closing: Option<String>,
}

impl Output {
    /// A result for people to read. On a terminal, its lines wrap between words.
    pub fn new(json: Value, text: impl Into<String>) -> Self {
        Self {
            json,
            text: text.into(),
            wraps: true,
            exit: Exit::Success,
            error: None,
            shows_error: true,
            closing: None,
        }
    }

    /// A result that is never wrapped, such as a script, CSV or a path.
    pub fn verbatim(json: Value, text: impl Into<String>) -> Self {
        Self { wraps: false, ..Self::new(json, text) }
    }

    /// Adds these keys to the JSON object.
    pub fn with(mut self, more: Value) -> Self {
        for (key, value) in more.as_object().into_iter().flatten() {
            self.json[key] = value.clone();
        }
        self
    }

    /// Sets the error, if there is one, and its exit code.
    pub fn failing(self, error: Option<Failure>) -> Self {
        Self { exit: error.as_ref().map_or(self.exit, |failure| failure.exit), error, ..self }
    }

    /// Write errors are ignored: a closed pipe or a lost terminal is no reason to change the exit code.
    pub fn print(mut self, as_json: bool) -> ExitCode {
        let mut stdout = std::io::stdout();
        let mut stderr = std::io::stderr();
        if let Some(Failure { cause, message, next, .. }) = &self.error {
            self.json["error"] = json!({ "cause": cause, "message": message, "next": next });
            self.json["cause"] = json!(cause);
        }
        if as_json {
            let _ = writeln!(stdout, "{:#}", self.json);
        } else if !self.text.is_empty() {
            let text = self.text.trim_end_matches('\n');
            let text = if self.wraps { wrap::stdout(text) } else { text.to_owned() };
            let _ = writeln!(stdout, "{text}");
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
