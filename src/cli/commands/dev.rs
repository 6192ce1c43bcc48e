//! `dev`: a checked pod with the job's environment and files, and a shell on it.

use std::time::Duration;

use serde_json::json;

use super::run::{self, Args};
use super::shell;
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::job::prepare::folder_of;
use crate::ledger::State;
use crate::run::viewer::forward;
use crate::run::{Opened, dev};
use crate::util::time::show_duration;
use crate::util::{Cause, Exit, Failure, Result};

pub async fn run(context: &Context, args: Args) -> Output {
    let simulated = args.launch.rehearse;
    work(context, args).await.unwrap_or_else(|failure| run::unstarted(failure, simulated))
}

async fn work(context: &Context, mut args: Args) -> Result<Output> {
    let opens_shell = !std::mem::replace(&mut args.start.detach, true);
    let request = args.job.request(context)?;
    let folder = folder_of(request.job_file.as_deref());
    let running = dev::find(
        context,
        folder.as_deref(),
        request.settings.name.as_deref(),
        args.launch.rehearse,
    )?;
    let mut earlier = None;
    if let Some(run) = running {
        earlier = return_to(context, context.find(&run.id)?).await?;
    }
    let opened = match earlier {
        Some(opened) => opened,
        None => {
            dev::check_others(context, request.settings.name.as_deref())?;
            let prepared = dev::prepare(context, request).await?;
            let started = run::start(context, prepared, &args.launch, &args.start, None).await?;
            match started.json["run"].as_str().filter(|_| started.json["state"] == "running") {
                Some(id) => context.find(id)?,
                None => return Ok(started),
            }
        }
    };
    let handle = &opened.handle;
    let report =
        || Output::new(json!(handle.refresh().report(handle.now())), handle.run().id.clone());
    if !opens_shell {
        let run = handle.run();
        context.say(&format!(
            "The pod is ready. `gpudeploy shell {0}` opens a shell, and `gpudeploy down {0}` ends it. So does being idle for {1}.",
            run.id,
            show_duration(run.job.on_pod.idle_limit.unwrap_or_default())
        ));
        return Ok(Output { closing: Some(run.summary(handle.now())), ..report() });
    }
    signals::forward_to(handle);
    let listener = forward::listen(&handle.run())
        .await
        .inspect_err(|failure| context.warn(&failure.message))
        .unwrap_or_default();
    let left = tokio::select! {
        biased;
        never = handle.viewer().forward(listener) => match never {},
        left = shell::open(context, handle) => left,
    };
    Ok(match left {
        // The shell's last command says nothing of the pod.
        Ok(left) => Output { closing: left.closing, text: String::new(), ..report() },
        Err(_) if handle.refresh().reachable_pod().is_none() => {
            opened.wait_until_over().await;
            context.conclude(handle)
        }
        Err(failure) => report().failing(Some(failure)),
    })
}

/// `None` if the pod turns out to have ended.
async fn return_to(context: &Context, opened: Opened) -> Result<Option<Opened>> {
    opened.require_key()?;
    opened.restart_guardian();
    let handle = &opened.handle;
    let id = handle.run().id.clone();
    context.say(&format!("Returning to the dev pod of run {id}, with the settings that it was started with. `gpudeploy sync {id}` sends your edits."));
    while handle.refresh().state == State::Running && !handle.run().has_started_job() {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    if handle.viewer().reach().await.is_some() && !handle.viewer().has_job_ended().await {
        return Ok(Some(opened));
    }
    // A second pod must not be rented while the first may only be out of reach.
    if tokio::time::timeout(Duration::from_secs(30), opened.wait_until_over()).await.is_err() {
        let next = format!("try again, or end it with `gpudeploy down {id}`");
        return Err(Failure::new(
            Exit::Provider,
            Cause::AgentUnreachable,
            format!("the dev pod of run {id} does not answer, or is saving its outputs"),
            next,
        ));
    }
    context.say(&format!("{} A new pod takes its place.", handle.run().summary(handle.now())));
    Ok(None)
}
