//! Finds a request that a Slurm site accepts, by asking `sbatch --test-only`.

use std::time::Duration;

use super::request::{self, Request, Sizing};
use super::{candidates, commands};
use crate::cluster::site::{Preemption, Rules};
use crate::provider::self_hosted::Shell;
use crate::provider::{OnMessage, ProviderError, Target};
use crate::resolve::Candidate;
use crate::util::text::{self, quote};

/// A job that would start within this many seconds counts as starting now.
const SOON_SECONDS: u64 = 60;

/// What Slurm says that it would do with a request.
#[derive(Debug, PartialEq)]
struct Estimate {
    starts_now: bool,
    cpus: u64,
}

impl Estimate {
    /// From `sbatch: Job 7 to start at 1798227338 using 4 processors on nodes …`, and then a line with the time.
    fn parse(printed: &str) -> Self {
        let number_after = |words: &str| {
            printed.split_once(words)?.1.split_whitespace().next()?.parse::<u64>().ok()
        };
        let now = printed.lines().last().and_then(|now| now.parse::<u64>().ok());
        Self {
            starts_now: number_after(" to start at ")
                .zip(now)
                .is_none_or(|(at, now)| at <= now + SOON_SECONDS),
            cpus: number_after(" using ").unwrap_or(1),
        }
    }
}

/// One job, and the rules of the site that it is for.
pub struct Submission<'a> {
    target: &'a Target,
    candidate: &'a Candidate,
    time_limit: Duration,
    rules: Rules,
}

impl<'a> Submission<'a> {
    pub async fn new(target: &'a Target, candidate: &'a Candidate, time_limit: Duration) -> Self {
        Self { target, candidate, time_limit, rules: commands::rules().await }
    }

    /// Every request worth trying, best first. There is at least one.
    pub async fn requests(&self) -> Vec<Request> {
        let split = |names: &str| names.split(',').map(String::from).collect::<Vec<_>>();
        let groups = match (request::named_in(&self.target.sbatch), &self.target.partition) {
            (Some(names), _) => {
                let request = |asks_for_share| Request { partitions: split(names), asks_for_share };
                return vec![request(true), request(false)];
            }
            (None, Some(names)) if self.candidate.data_centers.is_empty() => vec![split(names)],
            (None, None) if !self.candidate.data_centers.is_empty() => {
                let all = candidates::all_partitions(self.target, self.candidate).await;
                request::rank(&all, &self.rules, self.time_limit)
            }
            (None, _) => vec![self.candidate.data_centers.clone()],
        };
        request::in_order(&groups, &self.rules, self.time_limit)
    }

    /// The options of `sbatch` for a request. `None` if the request asks for a share of the node, and that is not
    /// needed or not available.
    pub async fn options(&self, request: &Request) -> Option<Vec<String>> {
        let plain = self.options_with(request, &[]);
        if !request.asks_for_share {
            return Some(plain);
        } else if self.target.force_cpu {
            return None;
        }
        let by_default = estimate(&plain).await.ok()?;
        let variables = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let sizing = Sizing {
            rules: &self.rules,
            partitions: &request.partitions,
            label: candidates::label_of(self.candidate),
            gpus: self.candidate.count,
            user_options: &self.target.sbatch.iter().cloned().chain(variables).collect::<Vec<_>>(),
            default_cpus: by_default.cpus / u64::from(self.target.nodes.max(1)),
        };
        for share in sizing.options() {
            let options = self.options_with(request, &share);
            // Do not let a job that could start now wait for CPUs that other jobs hold.
            if estimate(&options).await.is_ok_and(|with| with.starts_now || !by_default.starts_now)
            {
                return Some(options);
            }
        }
        None
    }

    fn options_with(&self, request: &Request, share: &[String]) -> Vec<String> {
        let candidate =
            Candidate { data_centers: request.partitions.clone(), ..self.candidate.clone() };
        let mut options = commands::options(self.target, &candidate, self.time_limit);
        options.splice(0..0, share.iter().cloned());
        options
    }

    /// What the user should know about the request that was chosen.
    pub async fn warnings(&self, request: &Request) -> Vec<String> {
        let mut warnings = Vec::new();
        let is_named =
            self.target.partition.is_some() || request::named_in(&self.target.sbatch).is_some();
        let preempts = |name: &String| self.rules.preemption(name) == Preemption::Expected;
        if !is_named && request.partitions.iter().any(preempts) {
            warnings.push(format!(
                "the job can be preempted in {}, and no other partition would take it; with --checkpoint it resumes from its last checkpoint",
                request.partitions.join(",")
            ));
        }
        let has_one_cpu = async {
            let plain = estimate(&self.options_with(request, &[])).await;
            plain.is_ok_and(|plain| plain.cpus <= u64::from(self.target.nodes))
        };
        if !request.asks_for_share && !self.target.force_cpu && has_one_cpu.await {
            warnings.push("the job gets Slurm's default of one CPU; to ask for more, add --sbatch=--cpus-per-task=N and --sbatch=--mem=SIZE".into());
        }
        warnings
    }

    /// The options for a batch script: those of the first request that Slurm would accept now.
    pub async fn for_script(&self, warn: OnMessage<'_>) -> Vec<String> {
        for request in self.requests().await {
            if let Some(options) = self.options(&request).await
                && estimate(&options).await.is_ok()
            {
                for warning in self.warnings(&request).await {
                    warn(&warning);
                }
                return options;
            }
        }
        commands::options(self.target, self.candidate, self.time_limit)
    }
}

/// Asks Slurm what it would do, and submits nothing. Slurm does not check a partition's limits or accounts here, so a
/// job can still be stuck in the queue.
async fn estimate(options: &[String]) -> Result<Estimate, ProviderError> {
    let options = text::join(options.iter().map(|option| quote(option)), " ");
    let script = format!(
        "SLURM_TIME_FORMAT=%s sbatch --test-only {options} --output=/dev/null --wrap=true 2>&1 && date +%s"
    );
    Ok(Estimate::parse(&Shell::Here.run(&script, &[]).await?))
}

/// The requests to try next if the one that Slurm accepted gets stuck in the queue.
#[derive(Default)]
pub struct Fallbacks {
    /// The `--gres` that they are for.
    gres: String,
    accepted: Request,
    requests: Vec<Request>,
    is_active: bool,
}

impl Fallbacks {
    pub fn new(candidate: &Candidate, accepted: Request, later: Vec<Request>) -> Self {
        Self { gres: candidate.provider_id.clone(), accepted, requests: later, is_active: false }
    }

    pub fn can_ask_for_less(&self) -> bool {
        self.accepted.asks_for_share
    }

    /// Makes the next submission use the requests that could avoid what blocks the job. False if there are none.
    pub fn activate(&mut self, may_be_too_large: bool) -> bool {
        self.requests
            .retain(|request| may_be_too_large || request.partitions != self.accepted.partitions);
        self.is_active = !self.requests.is_empty();
        self.is_active
    }

    pub fn active_for(&self, candidate: &Candidate) -> Option<Vec<Request>> {
        (self.is_active && self.gres == candidate.provider_id).then(|| self.requests.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blocked_job_asks_for_less_only_where_its_size_may_be_the_reason() {
        let request =
            |name: &str, asks_for_share| Request { partitions: vec![name.into()], asks_for_share };
        let cases = [
            ("QOSMaxCpuPerJobLimit", "a"),
            ("AssocGrpMemLimit", "a"),
            ("PartitionConfig", "a"),
            ("AccountNotAllowed", "b"),
            ("QOSMaxWallDurationPerJobLimit", "b"),
        ];
        for (reason, next) in cases {
            let mut fallbacks = Fallbacks {
                accepted: request("a", true),
                requests: vec![request("a", false), request("b", true)],
                ..Fallbacks::default()
            };
            assert!(fallbacks.activate(commands::may_be_too_large(reason)));
            assert_eq!(fallbacks.requests[0].partitions, [next], "{reason}");
        }
    }

    #[test]
    fn an_estimate_is_read_among_a_sites_own_messages() {
        let printed = |start: u64| {
            format!(
                "sbatch: Welcome\nsbatch: Job 7 to start at {start} using 4 processors on nodes n1 in partition gpu\n1000\n"
            )
        };
        assert_eq!(Estimate::parse(&printed(1060)), Estimate { starts_now: true, cpus: 4 });
        assert_eq!(Estimate::parse(&printed(1061)), Estimate { starts_now: false, cpus: 4 });
    }
}
