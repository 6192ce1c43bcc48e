//! A Slurm cluster's rules: which partitions preempt jobs, and the default CPUs and memory of a job.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::slurm::{duration, gpus_in};

/// The script that prints a cluster's rules. Hidden partitions are included, since their jobs can preempt
/// ours. If one command fails, only its part is unknown.
pub const SURVEY: &str = "scontrol show config | sed 's/^/config /'
scontrol --all --oneliner show partition | sed 's/^/partition /'
sinfo --all -h -N -O 'NodeList:256 ,PartitionName:128 ,CPUs:16 ,Memory:16 ,Gres:1024' | sed 's/^/node /'";

/// Words that clusters use in the names of partitions whose jobs can be preempted.
const PREEMPTIBLE_NAMES: [&str; 7] =
    ["preempt", "scaveng", "requeue", "killable", "ckpt", "spot", "owners"];

/// Whether another job can preempt ours in a partition, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Preemption {
    Never,
    /// Preemption is on, but no partition is known to have a higher priority.
    Possible,
    Expected,
}

/// The CPUs and memory of a node, or a part of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Share {
    pub cpus: u64,
    pub memory_mib: u64,
}

#[derive(Debug)]
struct Node {
    partitions: BTreeSet<String>,
    size: Share,
    /// The number of GPUs of each type, by the cluster's name for the type.
    gpus: Vec<(String, u32)>,
}

type Settings = BTreeMap<String, String>;

/// The settings, partitions and nodes of a Slurm cluster.
#[derive(Debug, Default)]
pub struct Rules {
    config: Settings,
    partitions: BTreeMap<String, Settings>,
    nodes: BTreeMap<String, Node>,
}

impl Rules {
    /// Reads what [`SURVEY`] printed.
    pub fn parse(printed: &str) -> Self {
        let mut rules = Self::default();
        for (kind, line) in printed.lines().filter_map(|line| line.split_once(' ')) {
            match (kind, &line.split_whitespace().collect::<Vec<_>>()[..]) {
                ("config", [name, "=", value]) => add_setting(&mut rules.config, name, value),
                ("partition", pairs) => {
                    let mut settings = Settings::new();
                    for (name, value) in pairs.iter().filter_map(|pair| pair.split_once('=')) {
                        add_setting(&mut settings, name, value);
                    }
                    if let Some(name) = settings.remove("partitionname") {
                        rules.partitions.insert(name, settings);
                    }
                }
                ("node", [name, partition, cpus, memory, gres]) => {
                    let number = |text: &str| text.trim_end_matches('+').parse().unwrap_or(0);
                    let node = rules.nodes.entry((*name).into()).or_insert_with(|| Node {
                        partitions: BTreeSet::new(),
                        size: Share { cpus: number(cpus), memory_mib: number(memory) },
                        gpus: gpus_in(gres).into_iter().map(|(kind, n)| (kind.into(), n)).collect(),
                    });
                    node.partitions.insert(partition.trim_end_matches('*').into());
                }
                _ => {}
            }
        }
        rules
    }

    fn own_setting(&self, partition: &str, name: &str) -> Option<&str> {
        self.partitions.get(partition)?.get(name).map(String::as_str)
    }

    /// A numeric setting of the partition, or else of the cluster. `None` if both are unlimited or unset.
    fn number(&self, partition: &str, name: &str) -> Option<u64> {
        let of = |settings: &Settings| number_in(settings, name);
        self.partitions.get(partition).and_then(of).or_else(|| of(&self.config))
    }

    pub fn preemption(&self, partition: &str) -> Preemption {
        let mode = self.own_setting(partition, "preemptmode");
        let is_off = |mode: &str| mode.split(',').all(|mode| ["OFF", "GANG"].contains(&mode));
        let tier = |partition: &str| self.number(partition, "prioritytier");
        let is_outranked = self.config.get("preempttype").is_some_and(|kind| kind.contains("prio"))
            && self
                .nodes
                .values()
                .filter(|node| node.partitions.contains(partition))
                .any(|node| node.partitions.iter().any(|other| tier(other) > tier(partition)));
        // Preemption by QOS is recorded only in the accounting database, so we guess from the partition's name.
        let name = partition.to_lowercase();
        if mode.is_some_and(is_off) {
            Preemption::Never
        } else if is_outranked || PREEMPTIBLE_NAMES.iter().any(|part| name.contains(part)) {
            Preemption::Expected
        } else {
            Preemption::Possible
        }
    }

    pub fn time_limit(&self, partition: &str) -> Option<Duration> {
        duration(self.own_setting(partition, "maxtime")?)
    }

    /// The proportional share of CPUs and memory for `count` GPUs of type `label`. The smallest share on any node counts.
    pub fn share_of_node(&self, partitions: &[String], label: &str, count: u32) -> Option<Share> {
        let is_usable = |node: &&Node| {
            partitions.iter().any(|partition| node.partitions.contains(partition))
                && node.gpus.iter().any(|(kind, has)| kind == label && *has >= count)
        };
        let share = |node: &Node| {
            let gpus = node.gpus.iter().map(|(_, count)| u64::from(*count)).sum::<u64>().max(1);
            Share {
                cpus: node.size.cpus / gpus * u64::from(count),
                memory_mib: node.size.memory_mib / gpus * u64::from(count),
            }
        };
        self.nodes.values().filter(is_usable).map(share).reduce(|least, other| Share {
            cpus: least.cpus.min(other.cpus),
            memory_mib: least.memory_mib.min(other.memory_mib),
        })
    }

    pub fn sets_cpus_per_gpu(&self, partition: &str) -> bool {
        self.number(partition, "defcpupergpu").is_some()
    }

    /// The memory that a job gets on a node if it asks for this many CPUs, and does not ask for memory.
    /// `None` if the cluster gives memory per GPU, or sets no limit.
    pub fn default_memory_mib(&self, partition: &str, cpus: u64) -> Option<u64> {
        if self.number(partition, "defmempergpu").is_some() {
            return None;
        }
        let of = |settings: &Settings| per_node(settings, "defmem", cpus);
        self.partitions.get(partition).and_then(of).or_else(|| of(&self.config))
    }

    pub fn most_memory_mib(&self, partition: &str, cpus: u64) -> Option<u64> {
        let of = |settings: &Settings| per_node(settings, "maxmem", cpus);
        self.partitions.get(partition).and_then(of).or_else(|| of(&self.config))
    }

    pub fn most_cpus(&self, partition: &str) -> Option<u64> {
        self.number(partition, "maxcpuspernode")
    }
}

/// Names are kept in lower case. `JobDefaults` holds further settings, as in `DefCpuPerGPU=4,DefMemPerGPU=8000`.
fn add_setting(settings: &mut Settings, name: &str, value: &str) {
    if name == "JobDefaults" {
        for (name, value) in value.split(',').filter_map(|pair| pair.split_once('=')) {
            add_setting(settings, name, value);
        }
    } else {
        settings.insert(name.to_lowercase(), value.into());
    }
}

fn number_in(settings: &Settings, name: &str) -> Option<u64> {
    settings.get(name)?.parse().ok().filter(|number| *number > 0)
}

/// A memory setting is given either for the node or for each CPU.
fn per_node(settings: &Settings, prefix: &str, cpus: u64) -> Option<u64> {
    number_in(settings, &format!("{prefix}pernode"))
        .or_else(|| Some(number_in(settings, &format!("{prefix}percpu"))?.saturating_mul(cpus)))
}
