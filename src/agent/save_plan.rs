//! Decides how long before its deadline a job must stop, so that its outputs can be saved. It does no I/O.

use std::time::Duration;

use crate::protocol::Limits;
use crate::transfer::rate::time_to_copy;
use crate::util::Time;
use crate::util::time::secs;

/// Outputs that even a link of this many bytes a second can save in time are not worth measuring it for.
const SLOWEST_LINK: f64 = 125_000.0;
/// A job is never stopped early without this much notice, or a quarter of the time that is left.
const NOTICE: Duration = secs(300);

/// The time that the limits leave for saving, after the job has had its grace.
pub fn window(limits: Limits) -> Duration {
    limits.deadline.since(limits.stop_at + limits.grace)
}

/// When the job gets SIGTERM, given the time that is reserved for saving.
pub fn stop_at(limits: Limits, reserved: Duration) -> Time {
    limits.stop_at - reserved.saturating_sub(window(limits))
}

pub fn needs_rate(sizes: &[u64], limits: Limits) -> bool {
    sizes.iter().map(|size| time_to_copy(*size, SLOWEST_LINK)).sum::<Duration>() > window(limits)
}

/// The longest time that may be reserved now: at most half of the job's time, and only with notice.
pub fn longest(limits: Limits, reserved: Duration, started_at: Time, now: Time) -> Duration {
    let left = limits.deadline.since(now + limits.grace);
    let with_notice = left - NOTICE.min(left / 4);
    with_notice.max(reserved).min(limits.deadline.since(started_at) / 2).max(window(limits))
}

/// How long saving will take.
#[derive(Debug, PartialEq)]
pub struct Estimate {
    pub for_all: Duration,
    /// For the files that can be saved in the longest time allowed. Stopping early would not save the others.
    pub reserved: Duration,
    pub left_out: usize,
}

/// `sizes` are in rising order, which is the order of saving.
pub fn estimate(sizes: &[u64], bytes_per_second: f64, longest: Duration) -> Estimate {
    let mut estimate = Estimate { for_all: Duration::ZERO, reserved: Duration::ZERO, left_out: 0 };
    for size in sizes {
        estimate.for_all += time_to_copy(*size, bytes_per_second);
        if estimate.for_all <= longest {
            estimate.reserved = estimate.for_all;
        } else {
            estimate.left_out += 1;
        }
    }
    estimate
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stop_moves_only_for_files_that_it_saves_and_never_without_notice() {
        let at = Time::from_secs;
        let limits =
            Limits { stop_at: at(3360), grace: secs(120), deadline: at(3570), ..Limits::default() };
        let plan = |megabytes: &[u64], now| {
            let sizes: Vec<u64> = megabytes.iter().map(|size| size * 1_000_000).collect();
            let found = estimate(&sizes, 13e6, longest(limits, Duration::ZERO, at(0), at(now)));
            ((stop_at(limits, found.reserved) + Duration::from_millis(500)).secs(), found.left_out)
        };
        assert_eq!(plan(&[1, 800], 60), (3360, 0), "fits the window");
        assert_eq!(plan(&[5000], 60), (2950, 0), "takes 500 s");
        assert_eq!(plan(&[5000, 50_000], 60), (2950, 1), "the larger needs more than half the run");
        assert_eq!(plan(&[5000], 2940), (3360, 1), "appears too late");
        assert!(
            longest(limits, secs(500), at(0), at(2940)) >= secs(500),
            "a plan that was made stays"
        );
        assert!(!needs_rate(&[1_000_000], limits) && needs_rate(&[20_000_000], limits));
    }
}
