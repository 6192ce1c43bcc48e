//! What `selftest` asks, and what each answer means for the user.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::provider::Site;
use crate::util::Exit;

/// One question that the selftest answers. The items are tried in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Item {
    Stages,
    Receiver,
    CreateBody,
    ProxyChunk,
    ExecPart,
    VariableSize,
    NewPodVisible,
    LogDelay,
    PullBilled,
    ScheduledDelete,
    StopTimeMoves,
    PodKeyDelete,
    LogsAfterDeletion,
    DiskAfterRestart,
    PodKeyStop,
    StopTimeStops,
}

impl Item {
    /// The items for a cloud, in their order.
    pub fn all_for(site: &Site) -> &'static [Self] {
        use Item::*;
        match site.capabilities().is_market {
            true => &[
                Stages,
                CreateBody,
                ProxyChunk,
                VariableSize,
                NewPodVisible,
                LogDelay,
                PullBilled,
                ScheduledDelete,
                PodKeyDelete,
                LogsAfterDeletion,
                DiskAfterRestart,
            ],
            false => &[
                Stages,
                Receiver,
                CreateBody,
                ProxyChunk,
                ExecPart,
                StopTimeMoves,
                PodKeyDelete,
                LogsAfterDeletion,
                DiskAfterRestart,
                PodKeyStop,
                StopTimeStops,
            ],
        }
    }

    pub fn question(self) -> &'static str {
        match self {
            Self::Stages => "the host and smoke stages",
            Self::Receiver => "the receiver behind the proxy",
            Self::CreateBody => "the size of a create",
            Self::ProxyChunk => "the size of a chunk through the link",
            Self::VariableSize => "the size of a variable",
            Self::NewPodVisible => "a pod just after its create",
            Self::LogDelay => "the delay of the log call",
            Self::PullBilled => "billing for the image's pull",
            Self::ScheduledDelete => "a scheduled delete",
            Self::ExecPart => "the size of a part through exec",
            Self::PodKeyDelete => "delete, with the pod's key",
            Self::LogsAfterDeletion => "logs after deletion",
            Self::DiskAfterRestart => "the disk after a restart",
            Self::PodKeyStop => "stop, with the pod's key",
            Self::StopTimeMoves => "moving the stop time",
            Self::StopTimeStops => "the stop at the stop time",
        }
    }

    /// What it means for the user when it fails.
    pub fn consequence(self) -> Option<&'static str> {
        Some(match self {
            Self::Stages => "no job is started on such a pod; try again with another --gpu-type",
            Self::Receiver => {
                "pods boot through exec, which is slower, and which some keys and hosts lack"
            }
            Self::CreateBody => "the cloud has lowered its limit; update gpudeploy",
            Self::ProxyChunk => "files are transferred in smaller chunks, which is slower",
            Self::ExecPart => "an image with neither perl nor python3 boots slowly, or not at all",
            Self::PodKeyDelete | Self::PodKeyStop => {
                "a pod needs either delete or stop to terminate itself; with neither, keep this machine on or run `gpudeploy gc` from cron"
            }
            Self::StopTimeMoves => {
                "`extend` is refused and --reuse rents a new pod, unless the run was started with --no-stop-time"
            }
            Self::StopTimeStops => {
                "Runpod does not stop a pod by itself; the other five ways to terminate it remain"
            }
            Self::LogsAfterDeletion
            | Self::DiskAfterRestart
            | Self::VariableSize
            | Self::NewPodVisible
            | Self::LogDelay
            | Self::PullBilled
            | Self::ScheduledDelete => return None,
        })
    }
}

/// The result of trying one item.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Passed,
    Failed,
    /// The item was answered, and no answer counts as a failure.
    Observed,
    Untried,
}

/// The result of one item, with what was seen.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub status: Status,
    pub detail: String,
}

impl Status {
    pub fn because(self, detail: impl ToString) -> Finding {
        Finding { status: self, detail: detail.to_string() }
    }
}

/// The findings so far. An item that has not been reached has no entry.
pub type Findings = BTreeMap<Item, Finding>;

/// An item that could not be tried is never a pass.
pub fn verdict(findings: &Findings, items: &[Item]) -> Exit {
    let status = |item| findings.get(item).map_or(Status::Untried, |found| found.status);
    let statuses: Vec<Status> = items.iter().map(status).collect();
    if statuses.contains(&Status::Failed) {
        Exit::Failed
    } else if statuses.contains(&Status::Untried) {
        Exit::Unsure
    } else {
        Exit::Success
    }
}

/// Whether a pod can terminate itself. `None` if that is not known yet.
pub fn pod_key_works(findings: &Findings, items: &[Item]) -> Option<bool> {
    let ways = items.iter().filter(|item| matches!(item, Item::PodKeyDelete | Item::PodKeyStop));
    let statuses: Vec<_> = ways.map(|item| findings.get(item).map(|found| found.status)).collect();
    let works = statuses.contains(&Some(Status::Passed));
    (works || statuses.iter().all(|status| *status == Some(Status::Failed))).then_some(works)
}

/// The result of trying a call with larger and larger sizes.
#[derive(Debug, Default)]
pub struct SizeSearch {
    pub largest: Option<usize>,
    /// The first size that did not pass, and why.
    pub stopped_at: Option<(usize, String)>,
    /// True if the size caused the failure. False if the key or the host would fail at any size.
    pub met_a_limit: bool,
}

impl SizeSearch {
    pub fn judge(&self, needed: usize) -> Finding {
        let passed = self.largest.map(|bytes| format!("{bytes} bytes passed"));
        let stopped =
            self.stopped_at.as_ref().map(|(bytes, why)| format!("{bytes} bytes failed ({why})"));
        let words: Vec<String> = passed.into_iter().chain(stopped).collect();
        let status = if self.largest >= Some(needed) {
            Status::Passed
        } else if self.met_a_limit {
            Status::Failed
        } else {
            Status::Untried
        };
        status.because(format!("{}; gpudeploy needs {needed} bytes", words.join(", and ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_full_set_of_answers_passes_and_only_two_refusals_show_that_the_key_fails() {
        let with = |delete: Option<Status>, stop: Status| {
            let items = Item::all_for(&Site::default());
            let mut findings: Findings =
                items.iter().map(|item| (*item, Status::Observed.because(""))).collect();
            findings.remove(&Item::PodKeyDelete);
            findings.extend(delete.map(|status| (Item::PodKeyDelete, status.because(""))));
            findings.insert(Item::PodKeyStop, stop.because(""));
            (verdict(&findings, items), pod_key_works(&findings, items))
        };
        assert_eq!(with(Some(Status::Passed), Status::Passed), (Exit::Success, Some(true)));
        assert_eq!(with(Some(Status::Failed), Status::Passed), (Exit::Failed, Some(true)));
        assert_eq!(with(Some(Status::Failed), Status::Failed), (Exit::Failed, Some(false)));
        assert_eq!(with(Some(Status::Failed), Status::Untried), (Exit::Failed, None));
        assert_eq!(with(None, Status::Passed), (Exit::Unsure, Some(true)));
    }
}
