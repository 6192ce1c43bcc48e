//! Slurm, through the user's own `sinfo`, `sbatch`, `squeue` and `srun`.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::catalog::Catalog;
use crate::cluster::site::{self, Preemption, Rules};
use crate::cluster::{self, NodeGpus, Pool};
use crate::cuda::Binary;
use crate::provider::Target;
use crate::provider::self_hosted::Shell;
use crate::provider::{OnMessage, PodSpec, ProviderError};
use crate::resolve::{Candidate, Outcome, Plan, PodRequirements, Rejected};
use crate::util::Cause;
use crate::util::text::{self, quote};
use crate::util::time::secs;
use crate::util::{Exit, Failure};

const JOB_PREFIX: &str = "gpudeploy-";
pub const CANCEL: &str = r#"scancel --user="$(id -u)" --name="gpudeploy-$id""#;
/// Goes before a command that is to run beside the agent.
pub const ON_FIRST_NODE: &str = r#"set -- $(squeue -h --user="$(id -u)" --name="gpudeploy-$id" --states=R -o '%i %B'); test $# = 2
    exec srun --quiet --jobid="$1" --nodelist="$2" --nodes=1 --ntasks=1 --overlap --job-name=gpudeploy-relay"#;
/// Reasons for which a job would wait for ever.
const NEVER: [&str; 10] = [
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
/// Parts of the reasons for which a job waits on a quota that fewer CPUs or less memory may stay under.
const OVER_QUOTA: [&str; 4] = ["Cpu", "CPU", "Mem", "Billing"];
/// A quota that shows later than this is waited out, since a new job would lose its place in the queue.
const QUOTA_SHOWS_WITHIN: Duration = secs(300);

/// Empty where Slurm does not say, which changes nothing about a request.
pub async fn rules() -> Rules {
    Rules::parse(&Shell::Here.run(site::SURVEY, &[]).await.unwrap_or_default())
}

pub async fn node_gpus() -> Result<Vec<NodeGpus>, ProviderError> {
    Ok(cluster::slurm::node_gpus(&Shell::Here.run(cluster::slurm::SINFO, &[]).await?))
}

/// A candidate's `provider_id` is its `--gres`, and its data centres are its preferred partitions.
/// Those that will not be preempted come first, then those with room, and then the smallest.
pub fn plan(
    holdings: &[NodeGpus],
    rules: &Rules,
    target: &Target,
    wanted: &PodRequirements,
    program: &[Binary],
    catalog: &Catalog,
) -> Plan {
    let (mut plan, mut found) = (Plan::default(), Vec::new());
    let is_named = |pool: &Pool, name: &String| {
        name.eq_ignore_ascii_case(pool.label) || pool.gpus.iter().any(|gpu| gpu.name == *name)
    };
    let pools = cluster::pools(holdings, catalog);
    for pool in pools.iter().filter(|pool| {
        wanted.gpus.is_empty() || wanted.gpus.iter().any(|name| is_named(pool, name))
    }) {
        match consider(pool, rules, target, wanted, program, catalog) {
            Ok(candidate) => found.push(candidate),
            Err((cause, reason, fix)) => {
                plan.rejected.push(Rejected { gpu: pool.name(), cloud: None, cause, reason, fix })
            }
        }
    }
    if found.is_empty() && plan.rejected.is_empty() {
        let reason =
            format!("the cluster has no {}", wanted.gpus.first().map_or("GPU", String::as_str));
        let fix =
            "`gpudeploy gpus --on slurm` lists what it has; --force-cpu runs without one".into();
        plan.rejected.push(Rejected {
            gpu: String::new(),
            cloud: None,
            cause: Cause::NotOffered,
            reason,
            fix,
        });
    }
    found.sort_by_key(|(candidate, has_room)| {
        let is_preempted = target.partition.is_none()
            && candidate
                .data_centers
                .iter()
                .any(|name| rules.preemption(name) == Preemption::Expected);
        (candidate.verdict, is_preempted, !has_room, candidate.vram_gb)
    });
    plan.candidates = found.into_iter().map(|(candidate, _)| candidate).collect();
    plan
}

/// Also says whether it could start now.
fn consider(
    pool: &Pool,
    rules: &Rules,
    target: &Target,
    wanted: &PodRequirements,
    program: &[Binary],
    catalog: &Catalog,
) -> Result<(Candidate, bool), (Cause, String, String)> {
    let (name, mut candidate) = (pool.name(), target.candidate(&pool.name(), wanted.count));
    if let Some(verdict) = pool.judge(program, None, catalog) {
        if verdict.outcome >= Outcome::Partly && !wanted.force {
            return Err((
                verdict.cause.unwrap_or(Cause::CannotTell),
                verdict.reason,
                verdict.fix.unwrap_or_default(),
            ));
        }
        (candidate.verdict, candidate.reason) = (verdict.outcome, verdict.reason);
    }
    let least_gb =
        wanted.min_vram_gb.max(wanted.workload.as_ref().map_or(0, |workload| workload.min_vram_gb));
    if let Some(has) = pool.vram_gb().filter(|has| *has < least_gb) {
        return Err((
            Cause::TooLittleMemory,
            format!("{name} has {has} GB, under the {least_gb} GB asked for"),
            "lower --min-vram".into(),
        ));
    }
    let mut partitions = usable_partitions(&pool.holdings, target, wanted.count);
    if partitions.is_empty() {
        let reason = format!(
            "no partition that may be used has {} in service with {} x {name}",
            text::plural(target.nodes as usize, "node"),
            wanted.count
        );
        return Err((
            Cause::TooFewGpus,
            reason,
            "lower --gpu-count or --nodes, or name another --partition".into(),
        ));
    }
    if target.partition.is_none() {
        let safest = partitions.keys().map(|name| rules.preemption(name)).min();
        partitions.retain(|name, _| Some(rules.preemption(name)) == safest);
    }
    let has_room = partitions.values().any(|has_room| *has_room);
    let kind = if pool.label.is_empty() { String::new() } else { format!("{}:", pool.label) };
    let data_centers = partitions.into_keys().map(String::from).collect();
    Ok((
        Candidate {
            provider_id: format!("gpu:{kind}{}", wanted.count),
            vram_gb: pool.vram_gb().unwrap_or(0),
            data_centers,
            ..candidate
        },
        has_room,
    ))
}

/// The partitions that have enough nodes in service for the job, and whether each has room for it now.
fn usable_partitions<'a>(
    holdings: &[&'a NodeGpus],
    target: &Target,
    count: u32,
) -> BTreeMap<&'a str, bool> {
    let is_allowed = |name: &&String| {
        target.partition.as_ref().is_none_or(|asked| asked.split(',').any(|asked| asked == *name))
    };
    // For each partition, the nodes that are large enough and those of them that are free.
    let mut nodes: BTreeMap<&str, (u32, u32)> = BTreeMap::new();
    for holding in holdings {
        if holding.total >= count && cluster::slurm::is_in_service(holding) {
            for partition in holding.partitions.iter().filter(is_allowed) {
                let (large_enough, free) = nodes.entry(partition).or_default();
                *large_enough += 1;
                *free += u32::from(holding.free >= Some(count));
            }
        }
    }
    nodes
        .into_iter()
        .filter(|(_, (large_enough, _))| *large_enough >= target.nodes)
        .map(|(name, (_, free))| (name, free >= target.nodes))
        .collect()
}

/// The site's name for a candidate's GPU type; empty where it has none.
pub fn label_of(candidate: &Candidate) -> &str {
    let typed = candidate.provider_id.strip_prefix("gpu:").and_then(|rest| rest.rsplit_once(':'));
    typed.map_or("", |(label, _)| label)
}

/// Every partition that could run a candidate, preemptible or not. Those with room come first.
pub async fn all_partitions(target: &Target, candidate: &Candidate) -> Vec<String> {
    let holdings = node_gpus().await.unwrap_or_default();
    let of_type: Vec<_> =
        holdings.iter().filter(|holding| holding.label == label_of(candidate)).collect();
    let mut found = Vec::from_iter(usable_partitions(&of_type, target, candidate.count));
    if found.is_empty() {
        return candidate.data_centers.clone();
    }
    found.sort_by_key(|(_, has_room)| !has_room);
    found.into_iter().map(|(name, _)| name.into()).collect()
}

fn minutes(span: Duration) -> u64 {
    span.as_secs().div_ceil(60).max(1)
}

/// What `sbatch` is asked for, the user's own options last.
pub fn options(target: &Target, candidate: &Candidate, span: Duration) -> Vec<String> {
    let partitions = Some(candidate.data_centers.join(","))
        .filter(|found| !found.is_empty())
        .or(target.partition.clone());
    let mut options = vec![
        format!("--nodes={}", target.nodes),
        "--ntasks-per-node=1".into(),
        format!("--time={}", minutes(span)),
        "--no-requeue".into(),
    ];
    options.extend((!target.force_cpu).then(|| format!("--gres={}", candidate.provider_id)));
    options.extend(partitions.map(|partitions| format!("--partition={partitions}")));
    options.extend(target.sbatch.iter().cloned());
    options
}

/// Runs in the pod's folder, and prints the job's number.
pub fn sbatch(id: &str, target: &Target, spec: &PodSpec, mut options: Vec<String>) -> String {
    let users_own = target.sbatch.iter().filter_map(|option| option.strip_prefix("--exclude="));
    options.extend((!spec.excluded.is_empty()).then(|| {
        format!(
            "--exclude={}",
            text::join(users_own.chain(spec.excluded.iter().map(String::as_str)), ",")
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

pub fn place(number: &str) -> String {
    format!("Slurm job {}", number.trim().split(';').next().unwrap_or_default())
}

pub struct Job {
    pub number: String,
    pub pod: String,
    is_running: bool,
    left: Option<Duration>,
    reason: String,
}

/// Ours, less those that are already on their way out.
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
pub async fn make_room(id: &str, needed: Duration) -> Result<(), ProviderError> {
    let short = jobs()
        .await?
        .into_iter()
        .filter(|job| job.pod == id && job.is_running)
        .find_map(|job| Some((needed.checked_sub(job.left? + secs(5))?, job.number)));
    let Some((lacking, number)) = short else { return Ok(()) };
    Shell::Here
        .run(
            &format!("scontrol update JobId={} TimeLimit=+{}", quote(&number), minutes(lacking)),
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

/// Also returns if the job has gone, which the caller then finds out. An error is Slurm's reason for never starting it.
/// With `can_ask_for_less`, a quota of CPUs or memory counts as such a reason.
pub async fn wait_for_start(
    id: &str,
    can_ask_for_less: bool,
    on_step: OnMessage<'_>,
) -> Result<(), String> {
    let started = Instant::now();
    let is_blocked = |reason: &str| {
        let is_early = started.elapsed() < QUOTA_SHOWS_WITHIN;
        has_any(reason, &NEVER) || can_ask_for_less && is_early && has_any(reason, &OVER_QUOTA)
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
