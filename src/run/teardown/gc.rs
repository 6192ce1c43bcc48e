//! Finds our overdue pods from the provider's list alone, so that it works from any machine.

use futures_util::future::join_all;

use crate::provider::{Pod, PodName, Provider, ProviderError};
use crate::run::terminate_and_confirm;
use crate::util::Time;

/// Why a pod of ours should already have been terminated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Overdue {
    Stopped,
    PastDeadline,
    NeverStarted,
}

impl Overdue {
    pub fn words(self) -> &'static str {
        match self {
            Self::Stopped => "it is stopped",
            Self::PastDeadline => "it is past its deadline",
            Self::NeverStarted => "its container never started",
        }
    }
}

/// `None` for a pod that is not ours, or not overdue. `NeverStarted` is only a suspicion.
fn looks_overdue(pod: &Pod, now: Time) -> Option<Overdue> {
    let name = PodName::parse(&pod.name)?;
    if pod.is_stopped {
        Some(Overdue::Stopped)
    } else if now >= name.deadline {
        Some(Overdue::PastDeadline)
    } else if !pod.has_container && pod.boot_deadline.is_some_and(|deadline| now >= deadline) {
        Some(Overdue::NeverStarted)
    } else {
        None
    }
}

async fn overdue(provider: &dyn Provider, pod: &Pod) -> Option<Overdue> {
    match looks_overdue(pod, provider.clock().now())? {
        // A working pod can show no container for a moment, so its log must agree.
        Overdue::NeverStarted if provider.ever_started(&pod.id).await != Some(false) => None,
        overdue => Some(overdue),
    }
}

pub async fn overdue_pods(provider: &dyn Provider, pods: &[Pod]) -> Vec<(Pod, Overdue)> {
    join_all(pods.iter().map(async |pod| Some((pod.clone(), overdue(provider, pod).await?))))
        .await
        .into_iter()
        .flatten()
        .collect()
}

/// Returns false for a pod that was extended since it was listed.
pub async fn terminate_if_overdue(
    provider: &dyn Provider,
    id: &str,
) -> Result<bool, ProviderError> {
    match provider.get(id).await? {
        Some(pod) if looks_overdue(&pod, provider.clock().now()).is_none() => Ok(false),
        _ => terminate_and_confirm(provider, id).await.map(|()| true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_pods_can_be_overdue() {
        const DEADLINE: i64 = 1_800_000_000;
        let ours = format!("gpudeploy-00ff00ff00-1-{DEADLINE}");
        let cases = [
            // name, stopped, has a container, seconds from the deadline
            (&*ours, false, true, -1, None),
            (&ours, false, true, 0, Some(Overdue::PastDeadline)),
            (&ours, true, false, -5000, Some(Overdue::Stopped)),
            (&ours, false, false, -1001, None),
            (&ours, false, false, -1000, Some(Overdue::NeverStarted)),
            ("someone's notebook", true, false, 9999, None),
        ];
        for (name, is_stopped, has_container, offset, expected) in cases {
            let boot_deadline = Some(Time::from_secs(DEADLINE - 1000));
            let pod = Pod {
                id: "p".into(),
                name: name.into(),
                is_stopped,
                has_container,
                usd_per_hour: None,
                data_center: None,
                created_at: None,
                boot_deadline,
                stop_time: None,
            };
            assert_eq!(
                looks_overdue(&pod, Time::from_secs(DEADLINE + offset)),
                expected,
                "{name} at {offset}"
            );
        }
    }
}
