//! `forward`: makes ports of a run's pod reachable on this machine.

use futures_util::future::join_all;
use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::job::settings::Ports;
use crate::run::Interrupts;
use crate::run::viewer::forward;
use crate::util::text::simulated_mark;
use crate::util::{Cause, Exit, Failure, Result};

/// The arguments of `forward`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    run: String,
    /// A port on the pod, and the local port if that differs. LOCAL 0 takes any free one
    #[arg(required = true, value_name = "[LOCAL:]PORT")]
    ports: Vec<Ports>,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let opened = context.find(&args.run)?;
    opened.restart_guardian();
    let (handle, viewer) = (&opened.handle, opened.handle.viewer());
    viewer.enter_pod()?;
    let run = handle.run();
    let mut listeners = Vec::new();
    for ports in &args.ports {
        let next = format!("use another local port, as in 0:{}", ports.on_pod());
        listeners.push((
            forward::bind(&run, ports.local(), ports.on_pod(), &next).await?,
            ports.on_pod(),
        ));
    }
    signals::forward_to(handle);
    let mut forwarded = Vec::new();
    for (address, port) in
        listeners.iter().filter_map(|(listener, port)| Some((listener.local_addr().ok()?, port)))
    {
        context.say(&format!(
            "Port {port} of run {}{} is at http://{address}",
            run.id,
            simulated_mark(run.simulated)
        ));
        forwarded.push(json!({ "port": port, "local_port": address.port() }));
    }
    context.say("Ctrl-C stops the forwarding, and leaves the pod running.");
    let failure = tokio::select! {
        _ = join_all(listeners.into_iter().map(|(listener, port)| viewer.forward_port(listener, port))) => None,
        () = viewer.until_closed() => None,
        () = handle.interrupted(Interrupts::any) => Some(Failure::new(Exit::Interrupted, Cause::Interrupted, "the forwarding was stopped", "the pod is still running")),
    };
    let output =
        Output::new(json!({ "run": run.id, "simulated": run.simulated, "ports": forwarded }), "");
    Ok(Output {
        shows_error: false,
        closing: Some(handle.refresh().summary(handle.now())),
        ..output.failing(failure)
    })
}
