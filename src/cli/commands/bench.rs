//! `bench`: measures the speed of an OpenAI-compatible server.

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::bench::{Level, Load, Percentiles, RequestError, Server};
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::ledger::{Run, State};
use crate::monitor::Reading;
use crate::protocol::Request;
use crate::run::RunHandle;
use crate::util::text::or_dash;
use crate::util::time::{secs, show_duration};
use crate::util::typed::{Count, Money, Span};
use crate::util::{Cause, Exit, Failure, Result, env_var};

/// How often a server that is still starting is asked again.
const RETRY_INTERVAL: Duration = secs(1);

/// How long an `attach` that was started together with `bench` gets to open its port.
const ATTACH_TIME: Duration = secs(10);

/// The arguments of `bench`.
#[derive(clap::Args)]
pub struct Args {
    /// The address of an OpenAI-compatible server, such as http://localhost:8000
    url: String,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// How many requests to keep open at once. Each number is measured in turn
    #[arg(long, value_name = "N,N", value_delimiter = ',', default_value = "1,4,16")]
    concurrency: Vec<Count>,
    /// How many requests to send at each concurrency [default: twice the concurrency, and at least 8]
    #[arg(long, value_name = "N")]
    requests: Option<Count>,
    /// The most tokens to generate in each answer
    #[arg(long, value_name = "N", default_value_t = 128)]
    max_tokens: u32,
    /// The prompt of each request
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "Tell a long story about a lighthouse keeper."
    )]
    prompt: String,
    /// The server's cost per hour, for calculating the cost per million tokens
    #[arg(long, value_name = "USD")]
    price: Option<Money>,
    /// The run whose job is the server. `bench` then waits for the server to start, and shows the run's cost and GPU memory
    #[arg(long)]
    run: Option<String>,
    /// The environment variable that holds the server's API key
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,
    /// How long to wait for a server that is starting: one that answers 502 or 503, or that of --run
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    wait: Span,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let server = Server::new(&args.url, args.secret.as_deref().map(read_key).transpose()?)?;
    let opened = args.run.as_deref().map(|run| context.find(run)).transpose()?;
    let handle = opened.as_ref().map(|opened| &opened.handle);
    let model = wait_until_ready(context, &server, &args, handle).await?;
    // The run may have got its pod during the wait.
    let run = handle.map(RunHandle::refresh);
    let pod_price = run.as_ref().and_then(|run| Some(run.last_pod()?.rate));
    let price = args.price.as_ref().map(|price| price.0).or(pod_price);

    let load = Load { model: &model, prompt: &args.prompt, max_tokens: args.max_tokens };
    let mut levels = Vec::new();
    for &Count(concurrency) in &args.concurrency {
        context.terminal.line(&format!("measuring {concurrency} at once"));
        let requests = match &args.requests {
            Some(requests) => requests.0.max(concurrency),
            None => (2 * concurrency).max(8),
        };
        levels.push(server.measure(&load, concurrency, requests, price).await);
    }
    let memory_gb = gpu_memory_in_use(handle).await;
    let simulated = run.is_some_and(|run| run.simulated);
    if levels.iter().any(|level| !level.tokens_are_counted) {
        context
            .terminal
            .warn("the server does not count its tokens, so each streamed chunk is counted as one");
    }
    let failure = levels.iter().find_map(|level| level.first_error.as_ref()).map(|why| {
        Failure::new(
            Exit::Failed,
            Cause::ServerFailed,
            format!("some requests failed: {why}"),
            "lower --concurrency, or see the server's log",
        )
    });
    let json = json!({ "model": model, "levels": levels, "usd_per_hour": price, "memory_used_gb": memory_gb, "simulated": simulated });
    Ok(Output::new(json, describe(&levels, memory_gb, simulated)).failing(failure))
}

fn read_key(variable: &str) -> Result<String> {
    env_var(variable).ok_or_else(|| {
        Failure::input(
            "the variable that --secret names is not set",
            "export it, and pass its name without a $",
        )
    })
}

/// Returns the model's name once the server has answered a request. Waits while the server seems to be starting.
async fn wait_until_ready(
    context: &Context,
    server: &Server,
    args: &Args,
    handle: Option<&RunHandle>,
) -> Result<String> {
    let started = Instant::now();
    let deadline = started + args.wait.0;
    let limit = show_duration(args.wait.0);
    let mut has_announced = false;
    loop {
        let problem = match server.warm_up(args.model.as_deref(), &args.prompt).await {
            Ok(model) => return Ok(model),
            Err(RequestError::Refused) if handle.is_none() => {
                return Err(cannot_measure(
                    "it is not listening yet (the connection was refused)",
                    "start the server, or check the address; with --run RUN, `bench` waits for it",
                ));
            }
            Err(RequestError::Refused) => {
                // A forwarder would answer 502, so nothing is forwarding this port.
                if let Some(handle) = handle.filter(|_| started.elapsed() > ATTACH_TIME) {
                    check_is_forwarded(&handle.refresh())?;
                }
                "the connection was refused".to_owned()
            }
            // The port forwarder answers 502 until the job listens, and servers answer 503 while they load a model.
            Err(RequestError::Status { code: code @ (502 | 503), .. }) => {
                format!("it answered {code}")
            }
            Err(error) => {
                return Err(cannot_measure(
                    &error.to_string(),
                    "check the address, and that the model has loaded; --model names it",
                ));
            }
        };
        if let Some(run) = handle.map(RunHandle::refresh).filter(|run| run.state != State::Running)
        {
            return Err(cannot_measure(
                &format!("it is not listening, and run {} is over ({})", run.id, run.state.word()),
                &format!("`gpudeploy logs {}` shows what the server printed", run.id),
            ));
        }
        if Instant::now() >= deadline {
            return Err(cannot_measure(
                &format!("it is not listening yet after {limit} ({problem})"),
                "check the address and the server's log, or raise --wait",
            ));
        }
        if !has_announced {
            context.terminal.line(&format!(
                "The server is not listening yet, or is still loading its model ({problem}). Waiting for up to {limit}; --wait changes that."
            ));
            has_announced = true;
        }
        sleep_until(deadline.min(Instant::now() + RETRY_INTERVAL)).await;
    }
}

/// For a run whose address refuses connections.
fn check_is_forwarded(run: &Run) -> Result<()> {
    if run.detached && run.state == State::Running && !run.job.capabilities().is_this_machine {
        return Err(cannot_measure(
            &format!("run {} is detached, so its port is not forwarded to this machine", run.id),
            &format!(
                "keep `gpudeploy attach {}` running in another terminal, and use the address that it prints",
                run.id
            ),
        ));
    }
    Ok(())
}

fn cannot_measure(why: &str, next: &str) -> Failure {
    Failure::new(
        Exit::Failed,
        Cause::ServerFailed,
        format!("the server cannot be measured: {why}"),
        next,
    )
}

/// The memory in use on all GPUs of the run's pod, in GiB.
async fn gpu_memory_in_use(handle: Option<&RunHandle>) -> Option<f64> {
    let pod = handle?.viewer().reach().await?;
    let (gpus, _) = pod.link.call::<Vec<Reading>>(&Request::Gpus, &[]).await.ok()?;
    let mib: f64 = gpus.iter().map(|gpu| gpu.memory_used_mib).sum::<Option<f64>>()?;
    (!gpus.is_empty()).then_some(mib / 1024.0)
}

fn describe(levels: &[Level], memory_gb: Option<f64>, simulated: bool) -> String {
    let percentiles = |times: &Option<Percentiles>| {
        or_dash(
            times
                .as_ref()
                .map(|Percentiles { p50, p90, p99 }| format!("{p50:.2} {p90:.2} {p99:.2}")),
        )
    };
    let row = |level: &Level| {
        [
            level.concurrency.to_string(),
            format!("{:.1}", level.tokens_per_second),
            or_dash(level.tokens_per_second_each.map(|each| format!("{each:.1}"))),
            percentiles(&level.first_token_seconds),
            percentiles(&level.latency_seconds),
            or_dash(level.usd_per_million_tokens),
            level.failed.to_string(),
        ]
    };
    let header = [
        "at once",
        "tokens/s",
        "tokens/s per request",
        "first token",
        "latency",
        "cost per 1M tokens",
        "failed",
    ];
    let mut text = table(header, levels.iter().map(row));
    text +=
        "\nTimes are seconds, at the 50th, 90th and 99th percentile. Only generated tokens count.";
    if let Some(gb) = memory_gb {
        text += &format!("\nGPU memory in use: {gb:.1} GiB.");
    }
    if simulated {
        text += "\nThe run is SIMULATED: these are not the figures of a GPU.";
    }
    text
}
