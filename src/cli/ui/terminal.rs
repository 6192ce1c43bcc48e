//! Shows a run's progress on stderr, and the job's output where it belongs.

use std::io::{IsTerminal, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use console::style;
use indicatif::{ProgressBar, ProgressState, ProgressStyle};

use super::progress::Progress;
use super::{debug_log, wrap};
use crate::checks::{Stage, StageName, Status};
use crate::protocol::log::Stream;
use crate::run::{Event, Reporter};
use crate::util::time::show_duration;
use crate::util::{Usd, lock};

/// These stages show the job's own output, so they get no spinner.
const STAGES_WITH_OUTPUT: [StageName; 2] = [StageName::Trial, StageName::Job];

#[derive(Default)]
struct Screen {
    spinner: Option<ProgressBar>,
    /// The job left the cursor in the middle of a line.
    is_mid_line: bool,
    transfer: Option<Progress>,
}

/// How much of a run is shown.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Shown {
    /// Only warnings and messages, for when many runs share the terminal.
    Warnings,
    /// Also the stages.
    Steps,
    /// Also the job's output.
    All,
}

/// The [`Reporter`] that writes to this process's stdout and stderr.
pub struct Terminal {
    /// True sends the job's output to stderr, so that stdout has only the command's result.
    pub reserves_stdout: bool,
    shown: Shown,
    screen: Mutex<Screen>,
}

impl Terminal {
    pub fn new(reserves_stdout: bool, shown: Shown) -> Self {
        Self { reserves_stdout, shown, screen: Mutex::default() }
    }

    /// Removes the spinner.
    pub fn clear(&self) {
        if let Some(spinner) = lock(&self.screen).spinner.take() {
            spinner.finish_and_clear();
        }
    }

    pub fn line(&self, text: &str) {
        self.print(&wrap::stderr(text));
    }

    fn print(&self, text: &str) {
        let mut screen = lock(&self.screen);
        let start = if std::mem::take(&mut screen.is_mid_line) { "\n" } else { "" };
        let print = || drop(writeln!(std::io::stderr(), "{start}{text}"));
        screen.spinner.as_ref().map_or_else(print, |spinner| spinner.suspend(print));
    }

    pub fn warn(&self, text: &str) {
        self.line(&format!("{} {text}", style("warning:").for_stderr().yellow().bold()));
    }

    fn begin(&self, step: &StageName, spent: Usd, rate: Usd) {
        self.clear();
        lock(&self.screen).transfer = Some(Progress::new(step.clone(), Instant::now()));
        if STAGES_WITH_OUTPUT.contains(step)
            || !std::io::stderr().is_terminal()
            || debug_log::is_shown()
        {
            return;
        }
        let meter = move |state: &ProgressState, out: &mut dyn std::fmt::Write| {
            let _ = write!(
                out,
                "{:>6} {:>8}",
                show_duration(state.elapsed()),
                spent + rate.over(state.elapsed())
            );
        };
        let style = ProgressStyle::with_template("{prefix:8}{spinner:10}{meter}  {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_spinner());
        let spinner = ProgressBar::new_spinner()
            .with_style(style.with_key("meter", meter))
            .with_prefix(step.to_string());
        spinner.enable_steady_tick(Duration::from_millis(100));
        lock(&self.screen).spinner = Some(spinner);
    }

    fn finish(&self, stage: &Stage, spent: Usd) {
        let is_for_stage = |spinner: &mut ProgressBar| spinner.prefix() == stage.name.as_str();
        if let Some(spinner) = lock(&self.screen).spinner.take_if(is_for_stage) {
            spinner.finish_and_clear();
        }
        self.print(&stage_line(stage, Some(spent), true));
        for warning in &stage.warnings {
            self.warn(warning);
        }
    }

    fn detail(&self, text: String) {
        if let Some(spinner) = &lock(&self.screen).spinner {
            spinner.set_message(text);
        }
    }

    /// Without a spinner, as in the log of a CI job, a long transfer prints a line now and then.
    fn show_progress(&self, done: u64, total: u64) {
        let mut screen = lock(&self.screen);
        let has_spinner = screen.spinner.is_some();
        let Some(transfer) = &mut screen.transfer else { return };
        let text = transfer.describe(done, total, Instant::now());
        let line = (!has_spinner && done < total && transfer.is_line_due(Instant::now()))
            .then(|| format!("{:8}{text}", transfer.stage));
        drop(screen);
        line.iter().for_each(|line| self.line(line));
        self.detail(text);
    }

    fn output(&self, stream: Stream, data: &[u8]) {
        let mut screen = lock(&self.screen);
        let to_stdout = stream == Stream::Out && !self.reserves_stdout;
        let write = || {
            let mut sink: Box<dyn Write> =
                if to_stdout { Box::new(std::io::stdout()) } else { Box::new(std::io::stderr()) };
            let _ = sink.write_all(data).and_then(|()| sink.flush());
        };
        screen.spinner.as_ref().map_or_else(write, |spinner| spinner.suspend(write));
        if !to_stdout || std::io::stdout().is_terminal() {
            screen.is_mid_line = !data.ends_with(b"\n");
        }
    }
}

/// One line with a stage's name, result, time, cost so far and detail.
pub fn stage_line(stage: &Stage, spent: Option<Usd>, for_stderr: bool) -> String {
    let status = match stage.status {
        Status::Passed => style("ok").green(),
        Status::Failed => style("FAILED").red().bold(),
        Status::Stopped => style("stopped").yellow(),
        Status::Skipped => style("skipped").dim(),
        Status::Simulated => style("simulated").cyan(),
    };
    let status = if for_stderr { status.for_stderr() } else { status };
    let time = show_duration(Duration::from_secs_f64(stage.seconds));
    let spent = spent.map(|spent| format!(" {spent:>8}"));
    let columns = format!("{:8}{status:10}{time:>6}{}  ", stage.name, spent.unwrap_or_default());
    let stream = if for_stderr { console::Term::stderr() } else { console::Term::stdout() };
    wrap::labelled(&columns, &stage.detail, wrap::width_of(&stream))
}

impl Reporter for Terminal {
    fn report(&self, event: Event) {
        match event {
            Event::Warning(text) => self.warn(text),
            Event::Message(text) => self.line(text),
            Event::Idle => self.clear(),
            _ if self.shown == Shown::Warnings => {}
            Event::Note(text) => self.line(text),
            Event::Begin { step, spent, rate } => self.begin(step, spent, rate),
            Event::Detail(text) => self.detail(text.into()),
            Event::Bytes { done, total } => self.show_progress(done, total),
            Event::Output(stream, data) if self.shown == Shown::All => self.output(stream, data),
            Event::Output(..) => {}
            Event::Done { stage, spent } => self.finish(stage, spent),
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.clear();
    }
}
