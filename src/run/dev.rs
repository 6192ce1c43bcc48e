//! Dev pods: runs whose job only waits, so that their user can work on them.

use std::path::Path;
use std::time::Duration;

use super::{Client, JobRequest};
use crate::job::job_file::read_job_file;
use crate::job::prepare::Prepared;
use crate::ledger::{Run, State};
use crate::util::time::secs;
use crate::util::{Failure, Result};

const WAIT: &str = "while :; do sleep 86400; done";
const IDLE_LIMIT: Duration = secs(1800);

/// The job's own command still decides the image, the uploads and the GPU.
pub async fn prepare(client: &Client, mut request: JobRequest) -> Result<Prepared> {
    let of_file =
        request.job_file.as_deref().map(read_job_file).transpose()?.and_then(|file| file.command);
    if of_file.is_none() {
        request.settings.command.get_or_insert(WAIT.into());
    }
    let mut prepared = request.prepare(client, false).await?;
    let on_pod = &mut prepared.job.on_pod;
    on_pod.is_dev = true;
    on_pod.command = Some(WAIT.into());
    on_pod.trial = None;
    on_pod.keep_on_failure = on_pod.keep_on_failure.filter(|_| !on_pod.keeps_always);
    on_pod.idle_limit.get_or_insert(IDLE_LIMIT);
    Ok(prepared)
}

/// Refuses a name that would lead `down` and SSH to the wrong pod, and says which other dev pods are billing.
pub fn check_others(client: &Client, name: Option<&str>) -> Result<()> {
    for run in client.ledger()?.runs(true)?.iter().filter(|run| run.state == State::Running) {
        let place = run
            .job
            .folder
            .as_ref()
            .map(|folder| format!(" of {}", folder.display()))
            .unwrap_or_default();
        if name.is_some() && run.name.as_deref() == name {
            let next =
                format!("give another --name, or use that pod with `gpudeploy shell {}`", run.id);
            return Err(Failure::input(
                format!("run {}{place} has that name, and is still running", run.id),
                next,
            ));
        } else if run.job.on_pod.is_dev {
            client.warn(&format!(
                "the dev pod of run {}{place} is running too; `gpudeploy down {0}` ends it",
                run.id
            ));
        }
    }
    Ok(())
}

/// The dev pod that is running for this folder. With a name, only one of that name counts.
pub fn find(
    client: &Client,
    folder: Option<&Path>,
    name: Option<&str>,
    is_rehearsal: bool,
) -> Result<Option<Run>> {
    let is_it = |run: &Run| {
        let is_running = run.state == State::Running
            && !run.stop_requested
            && run.last_pod().is_none_or(|pod| pod.end.is_none());
        let is_same = run.job.folder.as_deref() == folder
            && name.is_none_or(|name| run.name.as_deref() == Some(name));
        // Without --rehearse, nobody means a rehearsal. With it, nobody means to use a paid pod.
        run.job.on_pod.is_dev && is_running && is_same && run.is_rehearsal == is_rehearsal
    };
    Ok(client.ledger()?.runs(true)?.into_iter().find(is_it))
}
