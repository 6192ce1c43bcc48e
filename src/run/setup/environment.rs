//! Sets up a job's environment on its pod: system packages, Python packages, and the job's `setup` script.

use super::PodSetup;
use crate::checks::observed::Host;
use crate::checks::{Stage, StageName, Status};
use crate::cuda::build_variables;
use crate::job::install::{self, Mode, NO_SUCH_PYTHON};
use crate::protocol::log::{Decoder, Stream};
use crate::protocol::{Check, Request, SetupRecord};
use crate::run::Event;
use crate::run::supervisor::outcome::AttemptError;
use crate::run::supervisor::tail::Tail;
use crate::transfer::Listing;
use crate::util::{Cause, Exit, Failure, sha256_hex, text};

const KEPT_OUTPUT: usize = 64 << 10;
const KEEP_HINT: &str = "--keep-on-failure keeps the pod while you fix it";

fn keep_end(output: &mut Vec<u8>, data: &[u8]) {
    output.extend_from_slice(data);
    output.drain(..output.len().saturating_sub(KEPT_OUTPUT));
}

/// The line of a build's output that says what went wrong: a compiler's first error, or else the last line.
fn build_error(output: &str) -> String {
    let marks = [" error:", "error[", " fatal ", "CMake Error", "E: Unable", "undefined reference"];
    let mut lines = output.lines().skip_while(|line| !marks.iter().any(|mark| line.contains(mark)));
    match lines.next() {
        // CMake says what is wrong on the next line.
        Some(line) if line.ends_with(':') => {
            text::excerpt(&format!("{line} {}", lines.next().unwrap_or_default()))
        }
        Some(line) => text::excerpt(line),
        None => last_line(output),
    }
}

fn last_line(output: &str) -> String {
    text::excerpt(output.trim().lines().last().unwrap_or_default())
}

/// The part of an installer's output that says what went wrong.
fn installer_error(output: &str) -> String {
    let lines: Vec<&str> = output.lines().collect();
    let marks = ["error:", "×", "E:", "error    libmamba", "critical libmamba"];
    let start = lines.iter().rposition(|line| {
        marks.iter().any(|mark| line.starts_with(mark) || line.trim_start().starts_with('×'))
    });
    let Some(start) = start else { return last_line(output) };
    let first = text::excerpt(lines[start..].join(" ").trim_start_matches("error:"));
    // A failed build ends with its own cause, far below uv's first line.
    match lines[start..]
        .iter()
        .rfind(|line| line.contains("Error: "))
        .map(|line| text::excerpt(line))
    {
        Some(cause) if !first.contains(&cause) => {
            format!("{}: {cause}", text::excerpt(lines[start].trim_start_matches("error:")))
        }
        _ => first,
    }
}

impl PodSetup<'_> {
    /// Uploads the job's files and sets up its environment. Within a series, a pod is set up only once.
    pub async fn set_up(&self, host: &Host, uploads: &Listing) -> Result<(), AttemptError> {
        let run = self.handle.run();
        let job = &run.job.on_pod;
        let is_in_series = run.series.is_some();
        // Only these leave files in the job's folder that the next run of the series needs.
        let builds = job.install.setup.is_some() || job.installs_python();
        let digest = sha256_hex(
            serde_json::json!([job.install, job.requirements, run.job.upload_names(), job.inputs])
                .to_string(),
        );
        let mut changed_by_setup: Option<Vec<String>> = None;
        if is_in_series {
            if builds {
                changed_by_setup =
                    self.link.ask(Request::Setup(SetupRecord::Recall(digest.clone()))).await?;
            }
            self.link
                .tell(Request::Prune(
                    uploads.entries.iter().map(|entry| entry.path.clone()).collect(),
                ))
                .await?;
        }
        self.upload(uploads, changed_by_setup.as_deref().unwrap_or_default()).await?;
        self.tune(host, uploads).await?;
        if changed_by_setup.is_some() {
            self.finish_inputs(true).await?;
            return self.link_libraries().await;
        }
        if is_in_series && builds {
            self.link.tell(Request::Setup(SetupRecord::Begin)).await?;
        }
        self.install_system_packages().await?;
        self.install_python_packages(host).await?;
        self.finish_inputs(false).await?;
        self.link_libraries().await?;
        self.run_setup().await?;
        if is_in_series && builds {
            self.link.tell(Request::Setup(SetupRecord::End(digest))).await?;
        }
        Ok(())
    }

    /// The `program` stage does this too, but it comes after `setup` and is not always run.
    async fn link_libraries(&self) -> Result<(), AttemptError> {
        if !self.handle.run().job.on_pod.libraries.is_empty() {
            self.link.check::<bool>(Check::Libraries).await?;
        }
        Ok(())
    }

    /// Returns the script's exit code and the end of its output, which is shown only if it fails.
    async fn run_installer(
        &self,
        name: &str,
        script: String,
    ) -> Result<(i32, String), AttemptError> {
        let mut output = Vec::new();
        let id = format!("{name}-{}", self.handle.run().id);
        let keep = |_, data: &[u8]| {
            keep_end(&mut output, data);
            self.handle.reporter.report(Event::Detail(&last_line(&String::from_utf8_lossy(data))));
        };
        let code = self.link.execute(&id, &["/bin/sh".into(), "-c".into(), script], keep).await?;
        let printed = String::from_utf8_lossy(&output).into_owned();
        if code != 0 {
            self.handle.reporter.report(Event::Output(Stream::Err, &output));
        }
        for line in printed.lines().filter(|_| code == 0) {
            if let Some(note) = line.strip_prefix("gpudeploy note: ") {
                self.handle.note(note);
            } else if let Some(warning) = line.strip_prefix("gpudeploy warning: ") {
                self.handle.warn(warning);
            }
        }
        Ok((code, printed))
    }

    async fn install_system_packages(&self) -> Result<(), AttemptError> {
        let run = self.handle.run();
        let Some(script) = install::apt_script(&run.job, Mode::of(&run.job)) else { return Ok(()) };
        let step = self.handle.begin(StageName::Apt);
        let (code, output) = self.run_installer("apt", script).await?;
        let names = run.job.on_pod.install.apt.join(", ");
        if code != 0 {
            let message = format!("apt could not install {names}: {}", installer_error(&output));
            let next = format!("check the names against the image's distribution; {KEEP_HINT}");
            return Err(AttemptError::UserFixable(Failure::new(
                Exit::Failed,
                Cause::InstallFailed,
                message,
                next,
            )));
        }
        step.done(if output.contains("gpudeploy warning: ") {
            "nothing was installed".into()
        } else {
            names
        });
        Ok(())
    }

    async fn install_python_packages(&self, host: &Host) -> Result<(), AttemptError> {
        let run = self.handle.run();
        let job = &run.job.on_pod;
        let install = &job.install;
        let has_list = job.requirements.is_some() || !install.packages.is_empty();
        // A real pod's own Python is ready as it is.
        let is_ready = !job.installs_python() && !run.simulated;
        // A build finds a real GPU's architecture by itself.
        let capabilities = host.gpus.iter().filter(|_| host.simulated).map(|gpu| gpu.capability);
        let script = install::python_script(
            &run.job,
            Mode::of(&run.job),
            build_variables(capabilities),
            &self.handle.catalog,
        )?;
        let Some(script) = script.filter(|_| !is_ready) else { return Ok(()) };
        let step = self.handle.begin(StageName::Install);
        let (code, output) = self.run_installer("install", script).await?;
        let origins = job
            .requirements
            .iter()
            .map(String::as_str)
            .chain((!install.packages.is_empty()).then_some("`packages`"));
        let origins = text::join(origins, " and ");
        if code == 0 {
            let count = output.lines().filter(|line| line.trim_start().starts_with("+ ")).count();
            step.done(if has_list && count == 0 {
                format!("everything in {origins} is already installed")
            } else if has_list {
                format!("{} from {origins}", text::plural(count, "package"))
            } else {
                "the job's Python is ready".into()
            });
            return Ok(());
        }
        Err(AttemptError::UserFixable(if code == NO_SUCH_PYTHON {
            Failure::new(
                Exit::Failed,
                Cause::PythonUnavailable,
                installer_error(&output),
                "choose another version with --python, or install that one there",
            )
        } else {
            let what = if has_list { origins } else { "the job's Python packages".into() };
            let message = format!("{what} did not install: {}", installer_error(&output));
            Failure::new(
                Exit::Failed,
                Cause::InstallFailed,
                message,
                format!("fix the error above; {KEEP_HINT}"),
            )
        }))
    }

    /// Its output goes to the run's log, as the trial's does.
    async fn run_setup(&self) -> Result<(), AttemptError> {
        let handle = self.handle;
        let run = handle.run();
        let Some(script) = run.job.on_pod.install.setup_script() else { return Ok(()) };
        let step = handle.begin(StageName::Setup);
        let mut tail = Tail::new(handle, self.number, self.link);
        let argv = ["/bin/sh".into(), "-c".into(), script];
        let code = tokio::select! {
            code = self.link.execute_logged(format!("setup-{}", run.id), &argv) => code?,
            lost = tail.until(|_| None::<i32>) => lost?,
        };
        tail.until(|_| Some(())).await?;
        tail.drain().await?;
        let size = handle.local.log(self.number).size();
        handle.update_attempt(self.number, |attempt| attempt.job_log_from = size);
        let status = if code == 0 { Status::Passed } else { Status::Failed };
        self.record(
            &step,
            Stage {
                status,
                seconds: step.seconds(),
                ..Stage::skipped(StageName::Setup, &format!("it exited with code {code}"))
            },
        );
        if code == 0 {
            return Ok(());
        }
        let mut output = Vec::new();
        Decoder::default()
            .catch_up(&handle.local.log(self.number), |_, data| keep_end(&mut output, data));
        let line =
            Some(build_error(&String::from_utf8_lossy(&output))).filter(|line| !line.is_empty());
        let line = line.map(|line| format!(": {line}")).unwrap_or_default();
        let next = format!("`gpudeploy logs {}` shows its output; {KEEP_HINT}", run.id);
        Err(AttemptError::UserFixable(Failure::new(
            Exit::Failed,
            Cause::SetupFailed,
            format!("setup exited with code {code}{line}"),
            next,
        )))
    }
}
