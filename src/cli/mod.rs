//! The command line: one file per command, each of which parses, calls and prints.

mod agent_main;
mod commands;
mod context;
mod default_command;
mod internal;
mod job_args;
mod launch;
mod prices;
mod sources;
mod ui;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{FromArgMatches, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::run::bug_report::keep_failed_start;
use crate::util::{Failure, OrFail, Result, text};
pub use agent_main::agent_main;
#[cfg(unix)]
use commands::doctor;
use commands::{
    adopt, attach, bench, bug_report, check, choose, compare, cost, dev, diagnose, down, exec,
    export, extend, fit, forward, gc, gpus, init, inspect, logs, matrix, monitor, plan, ps, pull,
    rerun, run, selftest, shell, show, ssh_config, sweep, sync, tune, validate,
};
pub use context::Context;
use ui::help;
use ui::output::Output;

/// Run a CUDA program on the cheapest cloud GPU that it works on, and never leave a pod billing
#[derive(Parser)]
#[command(name = "gpudeploy", version, max_term_width = 80)]
struct Cli {
    /// Print one JSON object on stdout, also on failure
    #[arg(long, global = true)]
    json: bool,
    /// Show the debug log on stderr. GPUDEPLOY_LOG=debug does the same
    #[arg(long, short, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Rent a pod, run the job, download its outputs, terminate the pod
    Run(Box<run::Args>),
    /// Run an earlier job again, with its files as they were
    Rerun(Box<rerun::Args>),
    /// Show the pod that `run` would rent, without renting it
    Plan(Box<plan::Args>),
    /// Write a job file for the project in a folder
    Init(init::Args),
    /// List GPUs with their memory, drivers and prices
    Gpus(gpus::Args),
    /// Show the GPU code in programs, packages and images
    Inspect(inspect::Args),
    /// Say whether a program runs on a GPU and driver
    Check(check::Args),
    /// Find the cause of a failure in a log or a run
    Diagnose(diagnose::Args),
    /// Check this machine's GPUs, as a rented pod's are checked
    #[cfg(unix)]
    Doctor(doctor::Args),
    /// Compare the metrics and cost of runs or logs with a baseline
    Compare(compare::Args),
    /// Test whether moving a job to another GPU is safe and cheaper
    Validate(Box<validate::Args>),
    /// Switch the job file to the GPU that passed `validate`
    Adopt(adopt::Args),
    /// Switch the job file back to the GPU that it had before `adopt`
    Rollback(adopt::RollbackArgs),
    /// Run every combination of --param values, and rank the results
    Sweep(Box<sweep::Args>),
    /// Measure the job on several GPUs, and rank them by cost per run
    Choose(Box<choose::Args>),
    /// Suggest training settings for a GPU
    Tune(tune::Args),
    /// Show how well each kind of work uses each GPU
    Matrix(matrix::Args),
    /// List the cheapest GPUs that can serve a language model
    Fit(fit::Args),
    /// Measure the speed of an OpenAI-compatible server
    Bench(bench::Args),
    /// Watch the GPUs of this machine, of a run, or of a saved log
    Monitor(monitor::Args),
    /// Write the job as a Dockerfile, Kubernetes or Slurm file
    Export(Box<export::Args>),
    /// List recent runs, and what they cost
    Ps(ps::Args),
    /// Show what a run ran, and what it reported
    Show(show::Args),
    /// Print the output of a run's job
    Logs(logs::Args),
    /// Follow a run to its end, as if it had been started here
    Attach(attach::Args),
    /// Run a command on a run's pod
    Exec(exec::Args),
    /// Rent a pod with the job's environment, and open a shell on it
    Dev(Box<run::Args>),
    /// Open a shell on a run's pod
    Shell(shell::Args),
    /// Print the settings with which ssh and editors reach a run's pod
    SshConfig(ssh_config::Args),
    /// Reach ports of a run's pod from this machine
    Forward(forward::Args),
    /// Send the uploads that have changed to a run's pod
    Sync(sync::Args),
    /// Download a run's outputs, from its pod or its store
    Pull(pull::Args),
    /// Raise the cost or time cap of a running job
    Extend(extend::Args),
    /// Stop a run, save its outputs and terminate its pod
    Down(down::Args),
    /// Terminate overdue gpudeploy pods, from any machine
    Gc(gc::Args),
    /// Show what was spent, next to each cloud's own bill
    Cost(cost::Args),
    /// Test gpudeploy on your Runpod or Vast.ai account, for a few cents
    Selftest(selftest::Args),
    /// Write a file for a bug report, with a run's record and debug log
    BugReport(bug_report::Args),
    /// Print a completion script for a shell
    Completions(help::CompletionArgs),
    #[command(subcommand, hide = true)]
    Internal(internal::Command),
}

/// Runs the command that this process was started with.
pub fn main() -> ExitCode {
    // On Windows the main thread has only an eighth of the stack that it has on Linux.
    if cfg!(windows)
        && let Ok(thread) = std::thread::Builder::new().stack_size(8 << 20).spawn(parse_and_run)
    {
        return thread.join().unwrap_or(ExitCode::from(101));
    }
    parse_and_run()
}

fn parse_and_run() -> ExitCode {
    let typed: Vec<OsString> = std::env::args_os().collect();
    let wants_json = typed.iter().take_while(|arg| *arg != "--").any(|arg| arg == "--json");
    let parsed = help::command()
        .try_get_matches_from(default_command::with_default_command(typed.clone()))
        .and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)));
    let output = match parsed {
        Ok((cli, matches)) => run_logged(cli, matches.subcommand_name().unwrap_or_default()),
        Err(error) => match default_command::unknown_first_word(&typed) {
            Some(failure) => failure.into(),
            None if wants_json && error.use_stderr() => usage_failure(&error).into(),
            None => error.exit(),
        },
    };
    output.print(wants_json)
}

/// A clap error without its usage text, for `--json`.
fn usage_failure(error: &clap::Error) -> Failure {
    let rendered = error.render().to_string();
    let message = rendered.split("\nUsage:").next().unwrap_or_default();
    let message = message.split("\nFor more").next().unwrap_or_default();
    Failure::input(text::excerpt(message.trim_start_matches("error: ")), "see `gpudeploy --help`")
}

/// Runs a command with the debug log on.
fn run_logged(cli: Cli, name: &str) -> Output {
    // Our own helper processes do not show the log, since their stderr is a file with no size limit.
    let is_internal = matches!(cli.command, Command::Internal(_));
    let level = ui::debug_log::requested_level(cli.verbose);
    ui::debug_log::start(if is_internal { LevelFilter::OFF } else { level });
    let name = if let Command::Internal(internal::Command::Guardian { .. }) = cli.command {
        "guardian"
    } else {
        name
    };
    // Only the names of flags are logged, since a secret may have been typed as a value.
    let words = std::env::args_os()
        .filter_map(|word| word.into_string().ok())
        .take_while(|word| word != "--");
    let flags: String = words
        .filter(|word| word.starts_with("--"))
        .filter_map(|flag| Some(format!(" {}", flag.split(['=', ' ']).next()?)))
        .collect();
    tracing::info!("gpudeploy {} started: {name}{flags}", env!("CARGO_PKG_VERSION"));
    let rents = matches!(
        cli.command,
        Command::Run(_)
            | Command::Sweep(_)
            | Command::Choose(_)
            | Command::Validate(_)
            | Command::Selftest(_)
    );
    // These move no files, and their threads that parse Python would wait for each other at one heap.
    if !matches!(cli.command, Command::Plan(_) | Command::Check(_) | Command::Init(_)) {
        crate::util::os::share_one_heap();
    }
    let output = dispatch(cli).unwrap_or_else(Output::from);
    if let Some(failure) = &output.error {
        tracing::error!("{name} failed ({}): {failure}", failure.cause);
        if rents {
            keep_failed_start();
        }
    }
    output
}

/// The agent gets `has_threads`, since it must enforce its deadline even while a transfer keeps one thread busy.
fn block_on<T>(has_threads: bool, work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut runtime = match has_threads {
        true => tokio::runtime::Builder::new_multi_thread(),
        false => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = runtime
        .worker_threads(2)
        .enable_all()
        .build()
        .or_fail("could not start", "raise the limit on open files or threads")?;
    let outcome = runtime.block_on(work);
    // A call stuck in a faulty driver or a dead mount must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

fn dispatch(cli: Cli) -> Result<Output> {
    let is_agent = match &cli.command {
        #[cfg(unix)]
        Command::Internal(internal::Command::OnPod(command)) => command.is_agent(),
        _ => false,
    };
    block_on(is_agent, async {
        let context = |needs_catalog| Context::new(cli.json, needs_catalog);
        match cli.command {
            Command::Internal(command) => internal::run(command).await,
            Command::Run(args) => Ok(run::run(&context(true)?, *args).await),
            Command::Rerun(args) => Ok(rerun::run(&context(true)?, *args).await),
            Command::Show(args) => show::run(&context(false)?, args),
            Command::Dev(args) => Ok(dev::run(&context(true)?, *args).await),
            Command::Shell(args) => shell::run(&context(false)?, args).await,
            Command::SshConfig(args) => ssh_config::run(&context(false)?, args).await,
            Command::Forward(args) => forward::run(&context(false)?, args).await,
            Command::Sync(args) => sync::run(&context(false)?, args).await,
            Command::Plan(args) => plan::run(&context(true)?, *args).await,
            Command::Init(args) => init::run(&context(true)?, args).await,
            Command::Gpus(args) => gpus::run(&context(true)?, args).await,
            Command::Inspect(args) => inspect::run(&context(true)?, args).await,
            Command::Check(args) => check::run(&context(true)?, args).await,
            Command::Diagnose(args) => diagnose::run(&context(true)?, args).await,
            #[cfg(unix)]
            Command::Doctor(args) => doctor::run(&context(true)?, args).await,
            Command::Compare(args) => compare::run(&context(true)?, args).await,
            Command::Validate(args) => validate::run(&context(true)?, *args).await,
            Command::Adopt(args) => adopt::adopt(&context(true)?, args).await,
            Command::Rollback(args) => adopt::rollback(&context(false)?, args).await,
            Command::Sweep(args) => sweep::run(&context(true)?, *args).await,
            Command::Choose(args) => choose::run(&context(true)?, *args).await,
            Command::Tune(args) => tune::run(&context(true)?, args).await,
            Command::Matrix(args) => matrix::run(&context(true)?, args).await,
            Command::Fit(args) => fit::run(&context(true)?, args).await,
            Command::Bench(args) => bench::run(&context(false)?, args).await,
            Command::Monitor(args) => monitor::run(&context(true)?, args, cli.json).await,
            Command::Export(args) => export::run(&context(true)?, *args).await,
            Command::Ps(args) => ps::run(&context(false)?, args).await,
            Command::Logs(args) => logs::run(&context(false)?, args).await,
            Command::Attach(args) => attach::run(&context(false)?, args).await,
            Command::Exec(args) => exec::run(&context(false)?, args).await,
            Command::Pull(args) => pull::run(&context(false)?, args).await,
            Command::Extend(args) => extend::run(&context(false)?, args).await,
            Command::Down(args) => down::run(&context(false)?, args).await,
            Command::Gc(args) => gc::run(&context(false)?, args).await,
            Command::Selftest(args) => selftest::run(&context(true)?, args).await,
            Command::Completions(args) => Ok(help::completions(args)),
            Command::BugReport(args) => bug_report::run(&context(false)?, args),
            Command::Cost(args) => cost::run(&context(false)?, args).await,
        }
    })
}
