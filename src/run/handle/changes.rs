//! Writes the changes of a run's record to the debug log.

use crate::ledger::{Attempt, Run};

/// Writes every decision about a pod to the debug log, by comparing the record before and after it.
pub fn log_changes(before: &Run, after: &Run) {
    for attempt in &after.attempts {
        let earlier = before.attempts.get(attempt.number as usize - 1);
        let name = || {
            attempt
                .pod
                .as_ref()
                .map_or(format!("attempt {}", attempt.number), |id| format!("pod {id}"))
        };
        if let Some(fault) =
            attempt.fault.as_ref().filter(|_| earlier.is_none_or(|earlier| earlier.fault.is_none()))
        {
            tracing::info!("{}: given up for {fault}", name());
        }
        if earlier.map(Attempt::state) != Some(attempt.state()) {
            tracing::info!("{}: now {:?}", name(), attempt.state());
        }
        if earlier.map(|earlier| earlier.limits.deadline) != Some(attempt.limits.deadline) {
            tracing::info!("{}: its deadline is {}", name(), attempt.limits.deadline);
        }
    }
    if after.stop_requested && !before.stop_requested {
        tracing::info!(by_down = after.stopped_by_down, "run {}: asked to stop", after.id);
    }
    if after.state != before.state {
        let why = after.failure.as_ref().map(|failure| format!(" ({}): {failure}", failure.cause));
        tracing::info!("run {}: {}{}", after.id, after.state.word(), why.unwrap_or_default());
    }
}
