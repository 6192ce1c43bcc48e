//! The command line: one file per command, each of which parses, calls and prints.

mod commands;
mod context;
mod internal;
mod launch;
mod prices;
mod sources;
mod ui;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::util::{Failure, OrFail, Result};
#[cfg(unix)]
use commands::doctor;
use commands::{
    adopt, attach, bench, bug_report, check, compare, cost, diagnose, down, exec, export, extend,
    fit, gc, gpus, init, inspect, logs, matrix, monitor, plan, ps, pull, run, selftest, sweep,
    tune, validate,
};
pub use context::Context;
#[cfg(unix)]
use internal::pod;
use ui::help;
use ui::output::Output;

/// Run a CUDA program on the cheapest Runpod GPU that it works on, and never leave a pod billing
#[derive(Parser)]
#[command(name = "gpudeploy", version, max_term_width = 110)]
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
    /// Rent a pod, prove it, run the job, bring back its outputs and end the pod
    Run(Box<run::Args>),
    /// Show the pods that `run` would try, and why not the others; rents nothing
    Plan(Box<plan::Args>),
    /// Write a job file from what is in a folder
    Init(init::Args),
    /// List GPUs with their memory, drivers and prices
    Gpus(gpus::Args),
    /// Show the GPU code in programs, packages and images
    Inspect(inspect::Args),
    /// Say whether a program runs on a GPU and driver
    Check(check::Args),
    /// Find the cause of a failure in a log or a run
    Diagnose(diagnose::Args),
    /// Run the stages on this machine's GPUs
    #[cfg(unix)]
    Doctor(doctor::Args),
    /// Say whether runs, logs or metrics files are as good as their baseline, and cheaper
    Compare(compare::Args),
    /// Try a move to another GPU in phases, and report whether it is safe and cheaper
    Validate(Box<validate::Args>),
    /// Switch the job file to the GPU that passed `validate`
    Adopt(adopt::Args),
    /// Switch the job file back
    Rollback(adopt::RollbackArgs),
    /// Run a grid of --param NAME=A,B values under one cap, and rank the results
    Sweep(Box<sweep::Args>),
    /// Give training settings for a GPU, as gpu_config.json and set_gpu_env.sh
    Tune(tune::Args),
    /// Show which kinds of work use which GPUs fully, and what idle ones waste
    Matrix(matrix::Args),
    /// Size a language model for serving, and list the cheapest GPUs that it fits on
    Fit(fit::Args),
    /// Measure an OpenAI-compatible server
    Bench(bench::Args),
    /// Watch the GPUs of this machine, of a run, or of a saved log
    Monitor(monitor::Args),
    /// Write the job as a Dockerfile, a Kubernetes manifest or a Slurm script
    Export(Box<export::Args>),
    /// List runs, and what they cost now
    Ps(ps::Args),
    /// Print a run's output
    Logs(logs::Args),
    /// Follow a run to its end, as if it had been started here
    Attach(attach::Args),
    /// Run a command on a run's pod
    Exec(exec::Args),
    /// Fetch a run's outputs, from its pod or its store
    Pull(pull::Args),
    /// Raise a running job's caps
    Extend(extend::Args),
    /// Stop a run, save its outputs and end its pod
    Down(down::Args),
    /// End our overdue pods, from any machine
    Gc(gc::Args),
    /// Show what was spent, beside Runpod's own bill
    Cost(cost::Args),
    /// Try, for a few cents, what only a real Runpod account can prove
    Selftest(selftest::Args),
    /// Write one file to attach to a bug report: versions, a run's record and its debug log
    BugReport(bug_report::Args),
    /// Print completions for a shell
    Completions(help::CompletionArgs),
    #[command(subcommand, hide = true)]
    Internal(internal::Command),
}

/// Runs the command that this process was started with.
pub fn main() -> ExitCode {
    // Windows gives the first thread an eighth of the stack that Linux does.
    let roomy = cfg!(windows)
        .then(|| std::thread::Builder::new().stack_size(8 << 20).spawn(parse_and_run).ok());
    roomy
        .flatten()
        .map_or_else(parse_and_run, |thread| thread.join().unwrap_or(ExitCode::from(101)))
}

fn parse_and_run() -> ExitCode {
    let args = with_default_command(std::env::args_os().collect());
    let wants_json = args.iter().take_while(|arg| *arg != "--").any(|arg| arg == "--json");
    let parsed = help::command().try_get_matches_from(args);
    let outcome = match parsed.and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches))) {
        Ok((cli, matches)) => Ok(run_logged(cli, matches.subcommand_name().unwrap_or_default())),
        Err(error) if wants_json && error.use_stderr() => {
            let rendered = error.render().to_string();
            let message = rendered
                .split("\nUsage:")
                .next()
                .unwrap_or_default()
                .split("\nFor more")
                .next()
                .unwrap_or_default();
            Err(Failure::input(
                crate::util::text::excerpt(message.trim_start_matches("error: ")),
                "see `gpudeploy --help`",
            ))
        }
        Err(error) => error.exit(),
    };
    outcome.unwrap_or_else(Output::from).print(wants_json)
}

fn with_default_command(mut args: Vec<OsString>) -> Vec<OsString> {
    let is_command = |word: &OsString| {
        ["help", "-h", "--help", "-V", "--version"].iter().any(|own| word == own)
            || word.to_str().is_some_and(Command::has_subcommand)
    };
    let has_job = || std::path::Path::new(crate::job::job_file::JOB_FILE).exists();
    if args
        .iter()
        .skip(1)
        .find(|arg| !["--json", "-v", "--verbose"].iter().any(|global| arg == global))
        .map_or_else(has_job, |first| !is_command(first))
    {
        args.insert(1, "run".into());
    }
    args
}

/// For a word that may have been meant as a command.
fn nearest_command(word: &str) -> Option<String> {
    // What other tools call them.
    const KNOWN_AS: [(&str, &str); 6] = [
        ("down", "stop kill cancel terminate delete rm"),
        ("ps", "status list ls jobs queue"),
        ("pull", "download fetch get cp"),
        ("exec", "ssh shell"),
        ("run", "launch up start deploy apply"),
        ("gpus", "prices offers"),
    ];
    if let Some((ours, _)) =
        KNOWN_AS.iter().find(|(_, theirs)| theirs.split(' ').any(|theirs| theirs == word))
    {
        return Some((*ours).into());
    }
    let cli = Cli::command();
    let names =
        cli.get_subcommands().filter(|command| !command.is_hide_set()).map(clap::Command::get_name);
    crate::util::text::nearest(word, names, 1).pop().map(String::from)
}

/// Runs a command with the debug log on.
fn run_logged(cli: Cli, name: &str) -> Output {
    // The stderr of our own helper processes is a file with no size limit.
    let is_internal = matches!(cli.command, Command::Internal(_));
    let level = ui::debug_log::requested_level(cli.verbose);
    ui::debug_log::start(if is_internal {
        tracing::level_filters::LevelFilter::OFF
    } else {
        level
    });
    let name = if let Command::Internal(internal::Command::Guardian { .. }) = cli.command {
        "guardian"
    } else {
        name
    };
    // The arguments are left out, since a secret may have been typed among them.
    tracing::info!("gpudeploy {} started: {name}", env!("CARGO_PKG_VERSION"));
    let rents = matches!(
        cli.command,
        Command::Run(_) | Command::Sweep(_) | Command::Validate(_) | Command::Selftest(_)
    );
    let output = dispatch(cli).unwrap_or_else(Output::from);
    if let Some(failure) = &output.error {
        tracing::error!("{name} failed ({}): {failure}", failure.cause);
        if rents {
            crate::run::bug_report::keep_failed_start();
        }
    }
    output
}

fn dispatch(cli: Cli) -> Result<Output> {
    let mut runtime = match cli.command {
        // The deadline must hold while a transfer keeps one thread busy.
        #[cfg(unix)]
        Command::Internal(
            internal::Command::Agent { .. } | internal::Command::Pod(pod::Command::Serve { .. }),
        ) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = runtime
        .worker_threads(2)
        .enable_all()
        .build()
        .or_fail("could not start", "raise the limit on open files or threads")?;
    let outcome = runtime.block_on(async {
        let context = |needs_catalog| Context::new(cli.json, needs_catalog);
        match cli.command {
            Command::Internal(command) => internal::run(command).await,
            Command::Run(args) => Ok(run::run(&context(true)?, *args).await),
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
    });
    // A call stuck in a sick driver or a dead mount must not keep the process alive.
    runtime.shutdown_background();
    outcome
}
