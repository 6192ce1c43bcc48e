//! Where readings come from: this machine, a run's agent, or a saved log.

use std::path::Path;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use tokio::time::{Instant, sleep, timeout};

use crate::agent::probe;
use crate::cli::Context;
use crate::device::SIMULATED_GPU;
use crate::ledger::State;
use crate::monitor::{Finding, Reading, Usage, Watch, smi};
use crate::protocol::{Request, Status};
use crate::run::RunHandle;
use crate::util::lines::{self, Lines};
use crate::util::time::secs;
use crate::util::{Cause, Exit, Failure, OrFail, Result, Usd, env_var};

/// What a run has spent, and what it may still spend.
pub struct Money {
    pub spent: Usd,
    pub usd_per_hour: Usd,
    /// What the pod will cost from now until its deadline.
    pub left: Usd,
    pub time_left: Duration,
}

/// Everything that is shown at one moment.
#[derive(Default)]
pub struct Frame {
    pub title: String,
    /// The time since the job or the watching started.
    pub at: Duration,
    pub gpus: Vec<Reading>,
    pub findings: Vec<Finding>,
    pub usage: Usage,
    pub money: Option<Money>,
    pub simulated: bool,
    pub is_over: bool,
}

/// A stream with one frame for each reading.
pub type Frames<'a> = LocalBoxStream<'a, Result<Frame>>;

fn frame_of(watch: &Watch, title: &str, at: Duration, price: Option<Usd>) -> Frame {
    let findings = watch.findings.iter().map(|finding| finding.priced(price)).collect();
    Frame {
        title: title.into(),
        at,
        gpus: watch.latest.clone(),
        findings,
        usage: watch.usage.clone(),
        ..Frame::default()
    }
}

/// Reads this machine's GPUs.
///
/// With `is_once`, the one reading is judged at once. Otherwise a problem is reported only after it has lasted.
pub fn of_this_machine(
    context: &Context,
    interval: Duration,
    price: Option<Usd>,
    is_once: bool,
) -> Frames<'_> {
    let mut watch = Watch::new(context.catalog.health.clone());
    let started = Instant::now();
    let no_gpu = |why: String| {
        Failure::new(
            Exit::Failed,
            Cause::NoGpuVisible,
            why,
            "name a run, or a saved log with --from; `gpudeploy doctor` checks this machine",
        )
    };
    let frames = probe::samples(std::env::vars_os().collect(), interval).map(move |sample| {
        let gpus = sample.map_err(|failure| no_gpu(failure.to_string()))?;
        if gpus.is_empty() {
            return Err(no_gpu("the driver shows no GPU".into()));
        }
        watch.add(started.elapsed(), gpus);
        if is_once {
            watch.conclude();
        }
        Ok(Frame {
            simulated: env_var(SIMULATED_GPU).is_some(),
            ..frame_of(&watch, "this machine", started.elapsed(), price)
        })
    });
    frames.boxed_local()
}

/// Reads the GPUs of a run's pod, through its agent.
pub fn of_run(handle: RunHandle, interval: Duration) -> Frames<'static> {
    let next = move |(handle, is_first): (RunHandle, bool)| async move {
        sleep(if is_first { Duration::ZERO } else { interval }).await;
        let run = handle.refresh();
        let now = handle.now();
        let pod = run.last_pod();
        let live = run.reachable_pod().filter(|_| run.state == State::Running);
        let mut frame = Frame {
            title: format!("run {}, {}", run.id, run.state.word()),
            at: pod
                .and_then(|pod| pod.job_started_at())
                .map_or(Duration::ZERO, |started| now.since(started)),
            findings: pod.map(|pod| pod.findings.clone()).unwrap_or_default(),
            usage: pod.and_then(|pod| pod.usage.clone()).unwrap_or_default(),
            simulated: run.simulated,
            is_over: run.state != State::Running,
            ..Frame::default()
        };
        let time_left = live.map_or(Duration::ZERO, |pod| pod.limits.deadline.since(now));
        frame.money = Some(Money {
            spent: run.cost(now),
            usd_per_hour: run.usd_per_hour(),
            left: run.usd_per_hour().over(time_left),
            time_left,
        });
        if let Some(pod) = live.and_then(|pod| handle.connect(pod)) {
            let link = &pod.link;
            let asked = async {
                tokio::try_join!(
                    link.call_with_retry::<Vec<Reading>>(|| Request::Gpus),
                    link.call_with_retry::<Status>(|| Request::PING)
                )
            };
            match timeout(secs(5), asked).await {
                Ok(Ok(((gpus, _), (status, _)))) => {
                    frame.gpus = gpus;
                    frame.findings = run.priced(pod.number, &status.findings);
                    frame.usage = status.usage;
                }
                _ => frame.title += "; its pod does not answer",
            }
        }
        Some((Ok(frame), (handle, false)))
    };
    stream::unfold((handle, true), next).boxed_local()
}

/// Reads a saved log, and returns its last frame with all findings. `each` is called with every frame until it returns false.
pub fn from_log(
    context: &Context,
    path: &Path,
    query: Option<&str>,
    interval: Duration,
    price: Option<Usd>,
    mut each: Option<&mut dyn FnMut(&Frame) -> bool>,
) -> Result<Frame> {
    let mut log = smi::Log::new(query, interval);
    let mut lines = Lines::default();
    let mut watch = Watch::new(context.catalog.health.clone());
    let title = path.display().to_string();
    let mut last = Duration::ZERO;
    let mut take = |at: Duration, gpus: Vec<Reading>| {
        last = at;
        watch.add(at, gpus);
        if let Some(callback) = &mut each
            && !callback(&frame_of(&watch, "", at, price))
        {
            each = None;
        }
    };
    let feed = |data: &[u8]| lines.feed(data, |line| log.line(line, true, &mut take));
    let read = if path == "-" {
        lines::stream(std::io::stdin(), feed)
    } else {
        std::fs::File::open(path).and_then(|file| lines::stream(file, feed))
    };
    read.or_fail(format_args!("could not read {title}"), "check the path")?;
    lines.flush(|line| log.line(line, false, &mut take));
    log.flush(&mut take);
    watch.conclude();
    let smi_error = log.complaint.take();
    if smi_error.is_none() && log.is_mostly_binary() {
        return Err(Failure::input(
            format!("{title} is binary data, and not a log of nvidia-smi"),
            "record one with `nvidia-smi --query-gpu=… --format=csv`",
        ));
    }
    if watch.usage.samples == 0 {
        return Err(no_readings(&title, smi_error));
    }
    if let Some(error) = smi_error {
        context
            .terminal
            .warn(&format!("part of the log is missing, since nvidia-smi said: {error}"));
    }
    for caveat in log.caveats() {
        context.terminal.warn(caveat);
    }
    Ok(frame_of(&watch, &title, last, price))
}

/// The error for a log with no usable reading. `smi_error` is an error message from nvidia-smi in that log.
fn no_readings(title: &str, smi_error: Option<String>) -> Failure {
    let Some(error) = smi_error else {
        return Failure::input(
            format!("{title} holds no reading that can be understood"),
            "record it with `nvidia-smi`, `nvidia-smi dmon` or `nvidia-smi --query-gpu=… --format=csv`; for a log with no header, name its fields with --query-gpu",
        );
    };
    let message = format!("{title} holds no reading, since nvidia-smi said: {error}");
    if error.contains("not a valid field") {
        return Failure::new(
            Exit::BadInput,
            Cause::BadInput,
            message,
            "record it again without that field",
        );
    }
    Failure::new(
        Exit::Failed,
        Cause::NoGpuVisible,
        message,
        "`gpudeploy diagnose` on this file gives the cause",
    )
}
