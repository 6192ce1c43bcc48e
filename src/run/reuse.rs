//! Hands a pod that was kept after a failure, or within a series, to a new run.

use super::{Client, RunHandle, edits, kept};
use crate::job::Job;
use crate::job::environment::PYTORCH_TOOL;
use crate::ledger::{Attempt, KeepReason, Ledger, PodState, Run, budget};
use crate::transfer::Unsaved;
use crate::util::time::secs;
use crate::util::{Clock, Failure, Result, Time, text};

/// A kept pod must have this much time left, for the new run to send its agent a new deadline.
const HANDOVER: std::time::Duration = secs(5);

/// The run's kept pod, if another run can still take it over.
pub fn kept_pod(run: &Run, now: Time) -> Option<&Attempt> {
    let is_usable = |attempt: &&Attempt| {
        // Never a pod that is kept for its outputs: the next run would write over them, and then terminate it.
        let reason = if run.series.is_some() { KeepReason::NextRun } else { KeepReason::Debugging };
        attempt.state() == PodState::Kept(reason)
            && attempt.fault.is_none()
            && now + HANDOVER < attempt.due()
    };
    run.attempts.iter().find(is_usable)
}

/// Finds the pod to take, and first saves what was written on it after its job.
pub async fn find_and_save(
    client: &Client,
    wanted: Option<&str>,
    is_rehearsal: bool,
) -> Result<(Run, Attempt)> {
    let ledger = client.ledger()?;
    let (run, _) = find(&ledger, wanted, is_rehearsal, Clock::system().now())?;
    let earlier = client.open(run, ledger.clone())?.handle;
    kept::save(&earlier).await;
    let run = earlier.run();
    if edits::folder_of(&run).is_dir() {
        let folder = edits::folder_of(&run);
        client.note(&format!("the files that were edited on the pod are in {}", folder.display()));
    }
    find(&ledger, Some(&run.id), is_rehearsal, Clock::system().now())
}

/// The run whose pod to take: the one named, or the newest that kept one.
fn find(
    ledger: &Ledger,
    wanted: Option<&str>,
    is_rehearsal: bool,
    now: Time,
) -> Result<(Run, Attempt)> {
    let runs = match wanted {
        Some(wanted) => vec![ledger.find(wanted)?],
        None => ledger.runs(true)?,
    };
    let found = runs
        .iter()
        .filter(|run| run.is_rehearsal == is_rehearsal && run.series.is_none())
        .find_map(|run| Some((run.clone(), kept_pod(run, now)?.clone())));
    let example =
        |file: &Unsaved| text::excerpt(&format!(", such as {} ({})", file.path, file.why));
    found.ok_or_else(|| {
        match runs
            .iter()
            .find(|run| run.is_rehearsal == is_rehearsal && run.kept_for_outputs().is_some())
        {
            Some(run) => Failure::input(
                format!(
                    "the pod of run {} cannot be reused, since it has outputs that did not arrive{}",
                    run.id,
                    run.unsaved.first().map(example).unwrap_or_default()
                ),
                format!(
                    "download them with `gpudeploy pull {} --into DIR`, or run without --reuse",
                    run.id
                ),
            ),
            None => Failure::input(
                "there is no kept pod to reuse",
                "run without --reuse; --keep 15m or --keep-on-failure 15m keeps a pod",
            ),
        }
    })
}

/// Checks that the job suits the settings of the pod that cannot change after its creation.
pub fn check_fit(old: &Run, pod: &Attempt, job: &Job) -> Result<()> {
    let wanted = &job.wanted;
    let rented = &pod.candidate;
    let is_rented = job.capabilities().is_rented;
    let asks_for_pytorch = |job: &Job| {
        job.wanted.image.is_none() && job.wanted.tools.iter().any(|tool| tool == PYTORCH_TOOL)
    };
    // Unless the job can install torch there by itself.
    let lacks_pytorch = asks_for_pytorch(job)
        && !asks_for_pytorch(&old.job)
        && old.job.wanted.image.is_none()
        && !job.on_pod.installs_python()
        && !old.job.on_pod.installs_python();
    let differences = [
        ("machine", job.target != old.job.target),
        (
            "GPU type",
            is_rented
                && !wanted.gpus.is_empty()
                && !wanted
                    .gpus
                    .iter()
                    .any(|name| *name == rented.gpu || *name == rented.provider_id),
        ),
        ("GPU count", wanted.count != old.job.wanted.count),
        ("GPU memory", is_rented && wanted.min_vram_gb > rented.vram_gb),
        ("price", wanted.max_price.is_some_and(|most| old.gpu_rate(pod) > most)),
        (
            "image",
            is_rented
                && wanted.image.as_ref().is_some_and(|image| {
                    image.name.split('@').next() != rented.image.split('@').next()
                }),
        ),
        ("image, which has no PyTorch", is_rented && lacks_pytorch),
        (
            "kind of host, which is not a data centre",
            rented.host.is_some() && !wanted.clouds.contains(&rented.cloud),
        ),
        ("price, which is a bid", rented.is_bid() && !wanted.spot),
        ("volume", job.mount != old.job.mount),
        ("disk", job.disk_gb > old.job.disk_gb),
    ];
    match differences.iter().find(|(_, differs)| *differs) {
        Some((what, _)) => Err(Failure::input(
            format!("the pod kept by run {} differs from this job in its {what}", old.id),
            format!("terminate it with `gpudeploy down {}`, and run without --reuse", old.id),
        )),
        None => Ok(()),
    }
}

/// Renames the pod, and then moves it between the two records in one step.
///
/// It fails with the cause `stop-time-fixed` if the provider would stop the pod at a time that does not suit the new run.
pub async fn take_over(handle: &RunHandle, old: &Run, kept: &Attempt) -> Result<()> {
    let run = handle.run();
    let now = handle.now();
    let mut attempt = kept.successor(now);
    attempt.is_taken_over = true;
    attempt.files_left_by = run.series.is_none().then(|| old.id.clone());
    attempt.image_digest.clone_from(&kept.image_digest);
    if let Some((pod, current)) = kept.pod.as_ref().zip(kept.stop_time) {
        attempt.stop_time = None;
        let deadline = budget::limits(&run, &attempt, now).deadline;
        // The stop time of a series is set for all its runs.
        attempt.stop_time =
            Some(match run.series.is_some() && budget::is_safe_stop_time(current, deadline) {
                true => current,
                false => {
                    handle
                        .move_stop_time(
                            (&kept.candidate, pod),
                            current,
                            budget::needed_until(&run, &attempt, now),
                        )
                        .await?
                }
            });
    }
    attempt.limits = budget::limits(&run, &attempt, now);
    attempt.boot_deadline = attempt.limits.stop_at.min(now + secs(120));
    let name = run.pod_name(1, attempt.limits.deadline);
    attempt.named_deadline = name.deadline;
    handle.local.start_guardian()?;
    if let Some(pod) = &kept.pod
        && !(run.is_in_sweep() && name.deadline == kept.named_deadline)
    {
        handle.providers.of(&kept.candidate).provider.set_deadline(pod, &name).await?;
    }
    let mut is_taken = false;
    handle.ledger.update([&old.id, &run.id], |runs| {
        is_taken = kept_pod(&runs[0], now).is_some();
        if is_taken {
            runs[0].attempt_mut(kept.number).hand_over(&run.id, now);
            runs[1].attempts.push(attempt);
        }
    })?;
    handle.refresh();
    is_taken.then_some(()).ok_or_else(|| {
        Failure::input(
            "the kept pod has just been terminated, or taken by another run",
            "run without --reuse",
        )
    })
}
