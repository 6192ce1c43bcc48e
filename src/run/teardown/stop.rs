//! Stops runs and terminates pods at the user's request.

use futures_util::future::join_all;

use super::terminate_and_confirm;
use crate::ledger::State;
use crate::provider::{Pod, PodName, Provider, ProviderError};
use crate::run::{Interrupts, Opened, RunHandle, kept};
use crate::util::time::{secs, show_duration};
use crate::util::{Cause, Failure, Result};

/// Stops a run and terminates its pods. Unless `at_once`, its outputs are saved first.
/// Returns the pods that were up and are now gone.
pub async fn stop_run(opened: &Opened, at_once: bool) -> Result<Vec<String>> {
    if !opened.handle.run().is_open() {
        return Ok(Vec::new());
    }
    opened.require_key()?;
    let handle = &opened.handle;
    if !at_once {
        save_from_kept_pod(handle).await?;
    }
    stop_open_run(handle, || opened.wait_until_over(), at_once).await
}

/// Fails if work on the pod was not saved, unless an earlier `down` has said so and this one has tried again.
async fn save_from_kept_pod(handle: &RunHandle) -> Result<()> {
    kept::save(handle).await;
    let run = handle.run();
    let has_unsaved_work = run.kept_for_outputs().is_some_and(|pod| pod.has_unsaved_work);
    if !has_unsaved_work || run.stopped_by_down && !handle.interrupts.borrow().any() {
        return Ok(());
    }
    handle.update(|run| run.stopped_by_down = true);
    refuse_if_kept_for_outputs(handle)
}

fn refuse_if_kept_for_outputs(handle: &RunHandle) -> Result<()> {
    let run = handle.refresh();
    let Some(pod) = run.kept_for_outputs() else { return Ok(()) };
    let (id, left) = (&run.id, show_duration(pod.limits.deadline.since(handle.now())));
    Err(Failure::provider(
        Cause::OutputsNotSaved,
        format!("not all outputs of run {id} arrived, so its pod is kept, and bills, for {left}"),
        format!(
            "run `gpudeploy pull {id} --into DIR`, or `gpudeploy down {id}`, which tries once more and then terminates the pod"
        ),
    ))
}

/// `wait_until_over` supervises the run if no other process does.
pub async fn stop_open_run<F: Future<Output = ()>>(
    handle: &RunHandle,
    wait_until_over: impl Fn() -> F,
    at_once: bool,
) -> Result<Vec<String>> {
    let before = handle.run();
    let has_answered = handle.viewer().request_stop(true).await;
    let has_job = before.state == State::Running
        && before.reachable_pod().is_some_and(|attempt| attempt.has_started_job());
    // If the request could not be recorded, another supervisor would never tell us that it is done.
    if has_job && !at_once && handle.is_recorded() {
        if !has_answered {
            handle.note(
                "waiting for the pod to answer; Ctrl-C terminates it now, without its outputs",
            );
        }
        tokio::select! {
            biased;
            () = wait_until_over() => {}
            () = handle.interrupted(Interrupts::any) => {}
        }
    }
    if has_job && !at_once {
        refuse_if_kept_for_outputs(handle)?;
    }
    if !at_once && handle.run().kept_for_outputs().is_some_and(|pod| !pod.collected) {
        // What kept them from arriving may have been fixed since.
        let outputs = handle.local.outputs();
        tokio::select! {
            biased;
            _ = handle.viewer().pull(&*outputs, &before.outputs_dir) => {}
            () = handle.interrupted(Interrupts::any) => {}
        }
    }
    handle.teardown().terminate_now().await;
    // The pods are gone; this only lets the record say so.
    let _ = tokio::time::timeout(secs(10), wait_until_over()).await;
    let run = handle.refresh();
    if let Some(pod) = run
        .attempts
        .iter()
        .filter(|attempt| attempt.is_live())
        .find_map(|attempt| attempt.pod.as_ref())
    {
        return Err(Failure::provider(
            Cause::PodNotConfirmedGone,
            format!("pod {pod} may still be billing"),
            "try again, or terminate it in the provider's console",
        ));
    }
    Ok(before
        .attempts
        .iter()
        .filter(|attempt| attempt.is_live())
        .filter_map(|attempt| attempt.pod.clone())
        .collect())
}

/// Terminates every pod of ours among `pods` but those in `except`. Returns each pod's id and result.
pub async fn terminate_all(
    provider: &dyn Provider,
    mut pods: Vec<Pod>,
    except: &[String],
) -> Vec<(String, Result<(), ProviderError>)> {
    pods.retain(|pod| PodName::parse(&pod.name).is_some() && !except.contains(&pod.id));
    join_all(
        pods.iter()
            .map(async |pod| (pod.id.clone(), terminate_and_confirm(provider, &pod.id).await)),
    )
    .await
}
