//! Slurm, through the user's own `sinfo`, `sbatch`, `squeue` and `srun`.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::cluster::site::{self, Rules};
use crate::cluster::{self, NodeGpus};
use crate::provider::self_hosted::Shell;
use crate::provider::{OnMessage, PodSpec, ProviderError, Target};
use crate::resolve::Candidate;
use crate::util::text::{self, quote};
use crate::util::time::secs;
use crate::util::{Cause, Exit, Failure};

const JOB_PREFIX: &str = "gpudeploy-";
/// A script that cancels the Slurm job of pod `$id`.
pub const CANCEL: &str = r#"scancel --user="$(id -u)" --name="gpudeploy-$id""#;
/// A prefix for a command, which runs it on the node where the agent of pod `$id` runs.
pub const ON_FIRST_NODE: &str = r#"set -- $(squeue -h --user="$(id -u)" --name="gpudeploy-$id" --states=R -o '%i %B'); test $# = 2
    exec srun --quiet --jobid="$1" --nodelist="$2" --nodes=1 --ntasks=1 --overlap --job-name=gpudeploy-relay"#;
/// Parts of Slurm's reasons for a pending job that mean that it will never start.
const NEVER_STARTS: [&str; 10] = [
    "PartitionTimeLimit",
    "PartitionNodeLimit",
    "PartitionConfig",
    "PerJob",
    "InvalidAccount",
    "InvalidQOS",
    "NotAllowed",
    "not permitted",
    "not_permitted",
    "MaxMemPerLimit",
];
/// Parts of the reasons that mean a quota. A job with fewer CPUs or less memory may fit under it.
const OVER_QUOTA: [&str; 4] = ["Cpu", "CPU", "Mem", "Billing"];
/// If a quota is reported later than this, the job keeps waiting: a new one would lose its place in the queue.
const QUOTA_SHOWS_WITHIN: Duration = secs(300);

/// The cluster's rules. They are empty if Slurm does not report them, and then have no effect on a request.
pub async fn rules() -> Rules {
    Rules::parse(&Shell::Here.run(site::SURVEY, &[]).await.unwrap_or_default())
}

pub async fn node_gpus() -> Result<Vec<NodeGpus>, ProviderError> {
    Ok(cluster::slurm::node_gpus(&Shell::Here.run(cluster::slurm::SINFO, &[]).await?))
}

fn minutes(time_limit: Duration) -> u64 {
    time_limit.as_secs().div_ceil(60).max(1)
}

/// The options for `sbatch`. The user's own come last, so that they override ours.
pub fn options(target: &Target, candidate: &Candidate, time_limit: Duration) -> Vec<String> {
    let partitions = Some(candidate.data_centers.join(","))
        .filter(|found| !found.is_empty())
        .or(target.partition.clone());
    let mut options = vec![
        format!("--nodes={}", target.nodes),
        "--ntasks-per-node=1".into(),
        format!("--time={}", minutes(time_limit)),
        "--no-requeue".into(),
    ];
    options.extend((!target.force_cpu).then(|| format!("--gres={}", candidate.provider_id)));
    options.extend(partitions.map(|partitions| format!("--partition={partitions}")));
    options.extend(target.sbatch.iter().cloned());
    options
}

/// A script that submits the agent's job and prints its number. It must run in the pod's folder.
pub fn sbatch(id: &str, target: &Target, spec: &PodSpec, mut options: Vec<String>) -> String {
    let user_excluded = target.sbatch.iter().filter_map(|option| option.strip_prefix("--exclude="));
    options.extend((!spec.excluded.is_empty()).then(|| {
        format!(
            "--exclude={}",
            text::join(user_excluded.chain(spec.excluded.iter().map(String::as_str)), ",")
        )
    }));
    options.extend([
        format!("--job-name={JOB_PREFIX}{id}"),
        // Slurm would expand a `%` anywhere in the path of an output file.
        "--output=/dev/null".into(),
        "--export=ALL".into(),
        format!("--wrap=exec sh agent/run internal pod serve {id} >agent.log 2>&1"),
    ]);
    format!("sbatch --parsable {}", text::join(options.iter().map(|option| quote(option)), " "))
}

/// Describes a job to the user, from the number that `sbatch --parsable` or `squeue` printed.
pub fn describe_job(number: &str) -> String {
    format!("Slurm job {}", number.trim().split(';').next().unwrap_or_default())
}

/// One of gpudeploy's jobs in Slurm's queue.
pub struct Job {
    pub number: String,
    pub pod: String,
    is_running: bool,
    /// The time until its time limit.
    left: Option<Duration>,
    /// Slurm's reason why it has not started.
    reason: String,
}

/// Lists this user's gpudeploy jobs, except those that are already finishing.
pub async fn jobs() -> Result<Vec<Job>, ProviderError> {
    let listed = Shell::Here
        .run(r#"squeue -h --user="$(id -u)" --states=PD,CF,R,S,ST -o '%i|%T|%L|%j|%r'"#, &[])
        .await?;
    let job = |line: &str| {
        let [number, state, left, name, reason] = line.splitn(5, '|').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Job {
            number: number.into(),
            pod: name.strip_prefix(JOB_PREFIX)?.into(),
            is_running: state == "RUNNING",
            left: cluster::slurm::duration(left),
            reason: reason.into(),
        })
    };
    Ok(listed.lines().filter_map(job).collect())
}

/// Raises a running job's time limit where it would end before the deadline. Most sites let only operators do that.
pub async fn extend_time_limit(id: &str, needed: Duration) -> Result<(), ProviderError> {
    let too_short = jobs()
        .await?
        .into_iter()
        .filter(|job| job.pod == id && job.is_running)
        .find_map(|job| Some((needed.checked_sub(job.left? + secs(5))?, job.number)));
    let Some((missing_time, number)) = too_short else { return Ok(()) };
    Shell::Here
        .run(
            &format!(
                "scontrol update JobId={} TimeLimit=+{}",
                quote(&number),
                minutes(missing_time)
            ),
            &[],
        )
        .await
        .map(drop)
}

fn has_any(reason: &str, parts: &[&str]) -> bool {
    parts.iter().any(|part| reason.contains(part))
}

/// Whether a job that waits for this reason might start with fewer CPUs or less memory.
pub fn may_be_too_large(reason: &str) -> bool {
    has_any(reason, &OVER_QUOTA) || reason.contains("PartitionConfig")
}

/// The failure for a job that Slurm will not start for this reason.
pub fn blocked(reason: &str, can_retry: bool) -> Failure {
    // `PartitionConfig` does not say which limit was passed, and it is most often the time.
    let next = if has_any(reason, &["Invalid", "NotAllowed", "permitted"]) {
        "name another --partition, or pass what the site requires, as in --sbatch=--account=NAME"
    } else {
        "lower --max-time, which is the job's time limit, ask for fewer GPUs or nodes, or name another --partition"
    };
    Failure::new(
        Exit::NothingToRent,
        if can_retry { Cause::BlockedInQueue } else { Cause::RequestRejected },
        format!("Slurm will not start the job as submitted: {}", text::excerpt(reason)),
        next,
    )
}

/// Waits until the job starts or leaves the queue; the caller finds out which. An error is Slurm's reason for never
/// starting it. With `can_ask_for_less`, a quota of CPUs or memory counts as such a reason.
pub async fn wait_for_start(
    id: &str,
    can_ask_for_less: bool,
    on_step: OnMessage<'_>,
) -> Result<(), String> {
    let started = Instant::now();
    let is_blocked = |reason: &str| {
        let is_early = started.elapsed() < QUOTA_SHOWS_WITHIN;
        has_any(reason, &NEVER_STARTS)
            || can_ask_for_less && is_early && has_any(reason, &OVER_QUOTA)
    };
    loop {
        match jobs().await.map(|jobs| jobs.into_iter().find(|job| job.pod == id && !job.is_running))
        {
            Ok(None) => return Ok(()),
            Ok(Some(job)) if is_blocked(&job.reason) => return Err(job.reason),
            Ok(Some(job)) => {
                on_step(&format!("waiting in the queue ({})", text::excerpt(&job.reason)))
            }
            Err(_) => {}
        }
        sleep((started.elapsed() / 4).clamp(Duration::from_millis(300), secs(30))).await;
    }
}
