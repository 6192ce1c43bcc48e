//! Decides what to ask Slurm for: which partitions in which order, how many CPUs, and how much memory. It does no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::cluster::site::{Preemption, Rules, Share};

/// Enough for a data loader. More would only add to the bill at sites that charge for it.
const MAX_PER_GPU: Share = Share { cpus: 8, memory_mib: 128 << 10 };
/// A job that asks for nothing gets one core, which may count as this many CPUs.
const ONE_CORE: u64 = 2;

/// Options and variables of `sbatch` with which the user decides the number of CPUs.
const CPU_OPTIONS: [&str; 9] = [
    "--cpus-per",
    "--mincpus",
    "--ntasks",
    "--tres-per-task",
    "--exclusive",
    "-c",
    "-n",
    "SBATCH_CPUS_PER_",
    "SBATCH_EXCLUSIVE",
];
const MEMORY_OPTIONS: [&str; 5] =
    ["--mem=", "--mem-per", "--exclusive", "SBATCH_MEM_PER_", "SBATCH_EXCLUSIVE"];

/// One way to submit a job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// Empty for the site's default partition.
    pub partitions: Vec<String>,
    /// Whether to ask for CPUs and memory in proportion to the GPUs. False uses the cluster's defaults.
    pub asks_for_share: bool,
}

/// The partitions in groups, best first: those that allow the job's time, and then those that do not preempt it.
/// Each group keeps the order of `partitions`.
pub fn rank(partitions: &[String], rules: &Rules, job_time: Duration) -> Vec<Vec<String>> {
    let mut groups: BTreeMap<(bool, Preemption), Vec<String>> = BTreeMap::new();
    for partition in partitions {
        let rank = (is_too_short(partition, rules, job_time), rules.preemption(partition));
        groups.entry(rank).or_default().push(partition.clone());
    }
    groups.into_values().collect()
}

fn is_too_short(partition: &str, rules: &Rules, job_time: Duration) -> bool {
    rules.time_limit(partition).is_some_and(|limit| limit < job_time)
}

/// Every request worth trying, in order. A list of partitions starts soonest, but some clusters accept only one.
pub fn in_order(groups: &[Vec<String>], rules: &Rules, job_time: Duration) -> Vec<Request> {
    let mut requests = Vec::new();
    for group in groups {
        let singles = group.chunks(1).filter(|_| group.len() > 1);
        for partitions in [&group[..]].into_iter().chain(singles) {
            let has_time = !partitions.iter().any(|name| is_too_short(name, rules, job_time));
            let request =
                |asks_for_share| Request { partitions: partitions.into(), asks_for_share };
            requests.extend(has_time.then(|| request(true)));
            requests.push(request(false));
        }
    }
    requests
}

/// The partitions in the user's own options for `sbatch`, which override ours.
pub fn named_in(options: &[String]) -> Option<&str> {
    options.iter().enumerate().rev().find_map(|(index, option)| {
        match option.strip_prefix("--partition").or_else(|| option.strip_prefix("-p"))? {
            "" => options.get(index + 1).map(String::as_str),
            value => Some(value.trim_start_matches(['=', ' '])),
        }
    })
}

/// The inputs that decide how many CPUs and how much memory to ask for on each node.
pub struct Sizing<'a> {
    pub rules: &'a Rules,
    pub partitions: &'a [String],
    /// The site's name for the GPU type.
    pub label: &'a str,
    pub gpus: u32,
    /// The user's options for `sbatch`, and the names of the variables that it would read.
    pub user_options: &'a [String],
    /// What Slurm would give on each node without being asked.
    pub default_cpus: u64,
}

impl Sizing<'_> {
    /// Sets of options to try: the GPUs' full share of a node, and then smaller parts of it. No set asks for less than
    /// the defaults give.
    pub fn options(&self) -> Vec<Vec<String>> {
        let Some(share) = self.rules.share_of_node(self.partitions, self.label, self.gpus) else {
            return Vec::new();
        };
        let gpus = u64::from(self.gpus);
        let mut all = Vec::new();
        for divisor in [1, 2, 4] {
            let cpus = self.cpus(share.cpus.min(MAX_PER_GPU.cpus * gpus) / divisor);
            // A tenth is left for what the node reserves for itself.
            let memory = (share.memory_mib / 10 * 9).min(MAX_PER_GPU.memory_mib * gpus) / divisor;
            let memory = self.memory_mib(memory, cpus.unwrap_or(self.default_cpus));
            let cpus = cpus.map(|cpus| format!("--cpus-per-task={cpus}"));
            // Some sites refuse --mem, and give memory by the CPU.
            for memory in [memory.map(|mib| format!("--mem={mib}M")), None] {
                let options: Vec<String> = cpus.clone().into_iter().chain(memory).collect();
                if !options.is_empty() && !all.contains(&options) {
                    all.push(options);
                }
            }
        }
        all
    }

    fn user_gave(&self, names: &[&str]) -> bool {
        self.user_options.iter().any(|option| {
            let option = option.replace(' ', "=") + "=";
            names.iter().any(|name| option.starts_with(name))
        })
    }

    fn cpus(&self, wanted: u64) -> Option<u64> {
        let site_decides = self.default_cpus > ONE_CORE
            || self.partitions.iter().any(|partition| self.rules.sets_cpus_per_gpu(partition));
        let limits = self.partitions.iter().filter_map(|name| self.rules.most_cpus(name));
        let cpus = limits.fold(wanted, u64::min);
        (!site_decides && !self.user_gave(&CPU_OPTIONS) && cpus >= self.default_cpus.max(1))
            .then_some(cpus)
    }

    fn memory_mib(&self, wanted: u64, cpus: u64) -> Option<u64> {
        let limits =
            self.partitions.iter().filter_map(|name| self.rules.most_memory_mib(name, cpus));
        let memory = limits.fold(wanted, u64::min);
        let beats_default = |partition: &String| {
            self.rules.default_memory_mib(partition, cpus).is_some_and(|default| memory > default)
        };
        (!self.user_gave(&MEMORY_OPTIONS) && self.partitions.iter().all(beats_default))
            .then_some(memory)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::time::secs;

    fn words(text: &str) -> Vec<String> {
        text.split_whitespace().map(String::from).collect()
    }

    #[test]
    fn partitions_that_preempt_or_allow_too_little_time_come_last() {
        let rules = Rules::parse(
            "config PreemptType = preempt/partition_prio
partition PartitionName=a PriorityTier=5 PreemptMode=REQUEUE MaxTime=UNLIMITED
partition PartitionName=b PriorityTier=5 PreemptMode=REQUEUE MaxTime=1-00:00:00
partition PartitionName=low PriorityTier=1 PreemptMode=REQUEUE
partition PartitionName=gpu_preempt PriorityTier=5 PreemptMode=CANCEL
partition PartitionName=debug PriorityTier=9 PreemptMode=OFF MaxTime=00:30:00
node n1 a 8 100 gpu:1
node n1 b 8 100 gpu:1
node n1 low 8 100 gpu:1
node n2 debug 8 100 gpu:1",
        );
        let order = |job_time| {
            let groups = rank(&words("low b debug a gpu_preempt"), &rules, secs(job_time));
            let requests = in_order(&groups, &rules, secs(job_time));
            let plain = requests.iter().filter(|request| !request.asks_for_share);
            plain.map(|request| request.partitions.join(",")).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(order(1800), "debug b,a b a low,gpu_preempt low gpu_preempt");
        assert_eq!(order(1801), "b,a b a low,gpu_preempt low gpu_preempt debug");
    }

    #[test]
    fn a_job_asks_for_its_gpus_share_unless_the_user_or_the_site_has_decided() {
        let per_cpu = "DefMemPerCPU=1000";
        let cases = [
            // The partition's settings, the user's options, Slurm's default CPUs, and the request.
            (per_cpu, "", 1, "--cpus-per-task=12 --mem=90000M"),
            (per_cpu, "--mem-bind=local --comment=x", 2, "--cpus-per-task=12 --mem=90000M"),
            (per_cpu, "-c4", 1, "--mem=90000M"),
            (per_cpu, "--ntasks-per-node=2", 2, "--mem=90000M"),
            (per_cpu, "--mem 4G", 1, "--cpus-per-task=12"),
            (per_cpu, "SBATCH_MEM_PER_GPU", 1, "--cpus-per-task=12"),
            (per_cpu, "--exclusive", 24, ""),
            (per_cpu, "", 6, "--mem=90000M"),
            ("JobDefaults=DefCpuPerGPU=1,DefMemPerGPU=500", "", 2, ""),
            ("DefMemPerNode=UNLIMITED", "", 1, "--cpus-per-task=12"),
            ("DefMemPerNode=150000", "", 1, "--cpus-per-task=12"),
            (
                "DefMemPerNode=500 MaxMemPerCPU=2000 MaxCPUsPerNode=4",
                "",
                1,
                "--cpus-per-task=4 --mem=8000M",
            ),
        ];
        for (settings, user_options, default_cpus, expected) in cases {
            let rules = Rules::parse(&format!(
                "partition PartitionName=p {settings}
node large p 64 800000 gpu:l40s:4(S:0-1)
node small p 24 200000 gpu:l40s:2,gpu:a40:2
node other p 2 1000 gpu:a40:2"
            ));
            let partitions = &words("p");
            let user_options = &words(user_options);
            let sizing = Sizing {
                rules: &rules,
                partitions,
                label: "l40s",
                gpus: 2,
                user_options,
                default_cpus,
            };
            let first = sizing.options().first().map(|options| options.join(" "));
            assert_eq!(first.unwrap_or_default(), expected, "{settings} {user_options:?}");
        }
    }

    #[test]
    fn the_users_own_partition_is_found_in_each_spelling() {
        for options in ["--partition=a,b", "-pa,b", "-p a,b --qos=x", "-p z --partition a,b"] {
            assert_eq!(named_in(&words(options)), Some("a,b"), "{options}");
        }
        assert_eq!(named_in(&words("--parsable --prefer=x")), None);
    }
}
