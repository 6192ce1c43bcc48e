//! Slurm's nodes, from `sinfo`.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use super::NodeGpus;

/// The command that lists nodes. Without widths, `sinfo` would cut each field at 20 characters.
pub const SINFO: &str = "sinfo -h -N -O 'NodeList:256 ,PartitionName:128 ,StateLong:64 ,Gres:1024 ,GresUsed:1024 ,Available:8'";

/// Each type and its count, from a list such as `gpu:a100:4(S:0-1),gpu:2,shard:8`. An untyped GPU's type is empty.
pub(super) fn gpus_in(gres: &str) -> Vec<(&str, u32)> {
    let mut depth = 0;
    let entries = gres.split(|c| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        c == ',' && depth == 0
    });
    let mut found: Vec<(&str, u32)> = Vec::new();
    for entry in entries {
        let Some(rest) = entry.strip_prefix("gpu:").map(|rest| rest.trim_start_matches("(null):"))
        else {
            continue;
        };
        let rest = rest.split('(').next().unwrap_or_default();
        let (kind, count) = rest.rsplit_once(':').unwrap_or(("", rest));
        let kind = kind.trim_end_matches("no_consume").trim_end_matches(':');
        let Ok(count) = count.parse::<u32>() else { continue };
        match found.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, sum)) => *sum = sum.saturating_add(count),
            None => found.push((kind, count)),
        }
    }
    found
}

/// Most suffixes mean not responding, in maintenance or about to restart. A powered-down node starts when needed.
fn accepts_jobs(state: &str) -> bool {
    ["idle", "mixed", "allocated", "completing", "planned"]
        .contains(&state.to_lowercase().trim_end_matches(['~', '#', '+', '-']))
}

/// Parses the output of [`SINFO`]. A node is listed once for each of its partitions, but is counted once.
pub fn node_gpus(listing: &str) -> Vec<NodeGpus> {
    let mut holdings: Vec<NodeGpus> = Vec::new();
    let mut known: HashMap<&str, Range<usize>> = HashMap::new();
    for line in listing.lines() {
        let [node, partition, state, gres, used, ref rest @ ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            continue;
        };
        let range = known.entry(node).or_insert_with(|| {
            let first = holdings.len();
            let has = gpus_in(gres);
            let used = gpus_in(used);
            for &(label, total) in &has {
                // GPUs in use may be listed without a type. They then count against every type.
                let in_use = used
                    .iter()
                    .filter(|(kind, _)| *kind == label || kind.is_empty() || has.len() == 1)
                    .fold(0_u32, |sum, (_, count)| sum.saturating_add(*count));
                let free = if accepts_jobs(state) { total.saturating_sub(in_use) } else { 0 };
                holdings.push(NodeGpus {
                    node: node.into(),
                    state: state.into(),
                    label: label.into(),
                    total,
                    free: Some(free),
                    ..NodeGpus::default()
                });
            }
            first..holdings.len()
        });
        if rest.first().is_none_or(|available| *available == "up") {
            for holding in &mut holdings[range.clone()] {
                holding.partitions.push(partition.trim_end_matches('*').into());
            }
        }
    }
    for holding in holdings.iter_mut().filter(|holding| holding.partitions.is_empty()) {
        holding.free = Some(0);
    }
    holdings
}

pub fn is_in_service(holding: &NodeGpus) -> bool {
    accepts_jobs(&holding.state)
}

/// Reads `[DAYS-][HOURS:]MINUTES:SECONDS`. `None` for `UNLIMITED` and the like.
pub fn duration(text: &str) -> Option<Duration> {
    let parts = text.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    let seconds = parts.map(|(part, unit)| Some(u64::from(part.parse::<u32>().ok()?) * unit));
    seconds.sum::<Option<u64>>().map(Duration::from_secs)
}
