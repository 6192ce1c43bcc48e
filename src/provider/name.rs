//! Pod names. A name marks the pod as gpudeploy's and holds its deadline, so any machine can tell that it is overdue.

use std::fmt;

use crate::util::{Time, random_hex};

pub const RUN_ID_LENGTH: usize = 10;

/// The name of a pod: `gpudeploy-RUN-ATTEMPT-DEADLINE`, with the deadline in seconds since 1970.
#[derive(Clone, Debug, PartialEq)]
pub struct PodName {
    pub run: String,
    pub attempt: u32,
    pub deadline: Time,
}

impl PodName {
    pub fn new(run: &str, attempt: u32, deadline: Time) -> Self {
        // Rounded up, so that a reader of the name never terminates the pod early.
        Self { run: run.into(), attempt, deadline: Time::from_secs(Time(deadline.0 + 999).secs()) }
    }

    pub fn new_run_id() -> String {
        random_hex(RUN_ID_LENGTH / 2)
    }

    /// Returns `None` for a name that gpudeploy did not make.
    pub fn parse(name: &str) -> Option<Self> {
        let ["gpudeploy", run, attempt, seconds] = *name.split('-').collect::<Vec<_>>() else {
            return None;
        };
        let is_run_id = run.len() == RUN_ID_LENGTH
            && run.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        let parsed = Self {
            run: run.into(),
            attempt: attempt.parse().ok()?,
            deadline: Time::from_secs(seconds.parse().ok()?),
        };
        (is_run_id && seconds.len() == 10 && parsed.to_string() == name).then_some(parsed)
    }
}

impl fmt::Display for PodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gpudeploy-{}-{}-{}", self.run, self.attempt, self.deadline.secs())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::Config;

    use super::*;

    #[test]
    fn only_a_name_in_the_exact_format_is_parsed() {
        let name = PodName::new("00ff00ff00", 2, Time(1_800_000_000_001));
        assert_eq!(name.to_string(), "gpudeploy-00ff00ff00-2-1800000001");
        assert_eq!(PodName::parse(&name.to_string()), Some(name));
        for other in [
            "gpudeploy",
            "gpudeploy-test-1-1800000001",
            "gpudeploy-00ff00ff00-2-1800000001-copy",
            "my-gpudeploy-00ff00ff00-2-1800000001",
            "gpudeploy-00ff00ff00-2-20261225",
            "gpudeploy-00ff00ff00-+2-1800000001",
        ] {
            assert_eq!(PodName::parse(other), None, "{other}");
        }
    }

    proptest! {
        #![proptest_config(Config { cases: 64, ..crate::util::property_config() })]

        #[test]
        fn a_name_is_read_back_and_its_deadline_is_never_early(
            run in "[0-9a-f]{10}",
            attempt in any::<u32>(),
            deadline_ms in 1_000_000_000_000_i64..9_999_999_999_000,
        ) {
            let name = PodName::new(&run, attempt, Time(deadline_ms));
            prop_assert!((deadline_ms..deadline_ms + 1000).contains(&name.deadline.0));
            prop_assert_eq!(PodName::parse(&name.to_string()), Some(name));
        }
    }
}
