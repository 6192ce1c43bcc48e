//! `bench`.

use serde_json::json;

use crate::bench::{Level, Load, Percentiles, Server};
use crate::cli::Context;
use crate::cli::ui::output::{Output, or_dash, table};
use crate::monitor::Reading;
use crate::protocol::Request;
use crate::util::Cause;
use crate::util::typed::{Count, Money};
use crate::util::{Exit, Failure, Result, env_var};

#[derive(clap::Args)]
pub struct Args {
    /// An OpenAI-compatible server, such as http://localhost:8000
    url: String,
    /// [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The numbers of requests at once to try
    #[arg(long, value_name = "N,N", value_delimiter = ',', default_value = "1,4,16")]
    concurrency: Vec<Count>,
    /// At each of them [default: twice the concurrency, and at least 8]
    #[arg(long, value_name = "N")]
    requests: Option<Count>,
    #[arg(long, value_name = "N", default_value_t = 128)]
    max_tokens: u32,
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "Tell a long story about a lighthouse keeper."
    )]
    prompt: String,
    /// The server's cost per hour, for the dollars per million tokens
    #[arg(long, value_name = "USD")]
    price: Option<Money>,
    /// The run that serves it, for its price and the GPU memory in use
    #[arg(long)]
    run: Option<String>,
    /// The local variable that holds the server's key
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let unset = || {
        Failure::input(
            "the variable that --secret names is not set",
            "export it, and pass its name without a $",
        )
    };
    let server = Server::new(
        &args.url,
        args.secret.as_deref().map(|name| env_var(name).ok_or_else(unset)).transpose()?,
    )?;
    let handle =
        args.run.as_deref().map(|run| context.find(run)).transpose()?.map(|opened| opened.handle);
    let run = handle.as_ref().map(|handle| handle.run());
    let price =
        args.price.map(|price| price.0).or(run.as_ref().and_then(|run| Some(run.last_pod()?.rate)));
    let failed = |why: String| {
        Failure::new(
            Exit::Failed,
            Cause::ServerFailed,
            format!("the server cannot be measured: {why}"),
            "check the address, and that the model has loaded; --model names it",
        )
    };
    let model = match args.model {
        Some(model) => model,
        None => server.first_model().await.map_err(failed)?,
    };
    let load = Load { model: &model, prompt: &args.prompt, max_tokens: args.max_tokens };
    // The first request loads the model, and is not counted.
    server.ask(&Load { max_tokens: 8, ..load }).await.map_err(failed)?;
    let mut levels = Vec::new();
    for Count(concurrency) in args.concurrency {
        context.terminal.line(&format!("measuring {concurrency} at once"));
        let requests = args
            .requests
            .as_ref()
            .map_or((2 * concurrency).max(8), |requests| requests.0.max(concurrency));
        levels.push(server.measure(&load, concurrency, requests, price).await);
    }
    let memory = async {
        let (gpus, _) = handle?
            .viewer()
            .reach()
            .await?
            .link
            .call::<Vec<Reading>>(&Request::Gpus, &[])
            .await
            .ok()?;
        gpus.iter()
            .map(|gpu| gpu.memory_used_mib)
            .sum::<Option<f64>>()
            .filter(|_| !gpus.is_empty())
            .map(|mib| mib / 1024.0)
    };
    let (memory_gb, simulated) = (memory.await, run.is_some_and(|run| run.simulated));
    if levels.iter().any(|level| !level.tokens_are_counted) {
        context
            .terminal
            .warn("the server does not count its tokens, so each streamed chunk is taken for one");
    }
    let row = |level: &Level| {
        let spread = |times: &Option<_>| {
            or_dash(
                times
                    .as_ref()
                    .map(|Percentiles { p50, p90, p99 }| format!("{p50:.2} {p90:.2} {p99:.2}")),
            )
        };
        [
            level.concurrency.to_string(),
            format!("{:.1}", level.tokens_per_second),
            or_dash(level.tokens_per_second_each.map(|each| format!("{each:.1}"))),
            spread(&level.first_token_seconds),
            spread(&level.latency_seconds),
            or_dash(level.usd_per_million_tokens),
            level.failed.to_string(),
        ]
    };
    let mut text = table(
        ["at once", "tokens/s", "each", "first token", "latency", "per million", "failed"],
        levels.iter().map(row),
    );
    text +=
        "\nTimes are seconds, at the 50th, 90th and 99th percentile. Only generated tokens count.";
    text.extend(memory_gb.map(|gb| format!("\nGPU memory in use: {gb:.1} GiB.")));
    text.extend(simulated.then_some("\nThe run is SIMULATED: these are not the figures of a GPU."));
    let failure = levels.iter().find_map(|level| level.first_error.clone()).map(|why| {
        Failure::new(
            Exit::Failed,
            Cause::ServerFailed,
            format!("some requests failed: {why}"),
            "lower --concurrency, or see the server's log",
        )
    });
    let json = json!({ "model": model, "levels": levels, "usd_per_hour": price, "memory_used_gb": memory_gb, "simulated": simulated });
    Ok(Output::new(json, text).failing(failure))
}
