//! Follows a stream of samples in bounded memory, and reports each kind of finding once.

use std::collections::VecDeque;
use std::time::Duration;

use super::findings::{self, Point};
use super::{Finding, Reading, Usage};
use crate::catalog::Health;
use crate::util::time::secs;

const JUDGED_EVERY: Duration = secs(5);
/// If samples arrive faster, some are dropped, so that a window holds at most this many.
const MAX_IN_WINDOW: u32 = 600;

/// The recent samples of a job's GPUs, with the usage and the findings so far.
#[derive(Default)]
pub struct Watch {
    health: Health,
    window: VecDeque<(Duration, Vec<Point>)>,
    busy_since: Option<Duration>,
    judged_at: Option<Duration>,
    pub latest: Vec<Reading>,
    pub usage: Usage,
    pub findings: Vec<Finding>,
}

impl Watch {
    pub fn new(health: Health) -> Self {
        Self { health, ..Self::default() }
    }

    /// `at` is the time since the job's start. Returns whether there is a new finding.
    pub fn add(&mut self, at: Duration, gpus: Vec<Reading>) -> bool {
        let health = &self.health;
        let hold = secs(self.health.hold_s);
        if self.busy_since.is_none()
            && gpus.iter().any(|gpu| gpu.utilization_pct > Some(health.idle_pct))
        {
            self.busy_since = Some(at);
            self.window.clear();
        }
        if self.window.back().is_none_or(|(last, _)| at >= *last + hold / MAX_IN_WINDOW) {
            self.window.push_back((at, gpus.iter().map(Point::of).collect()));
        }
        // Always keep two samples, so that one odd reading in a slow log does not make a finding.
        while self.window.len() > 2
            && self.window.front().is_some_and(|(first, _)| *first + hold < at)
        {
            self.window.pop_front();
        }
        self.usage.add(&gpus);
        self.latest = gpus;
        let warm_at = self
            .busy_since
            .map_or(secs(health.longest_start_s), |busy| busy + secs(health.warm_up_s));
        if at < warm_at + hold
            || self.judged_at.is_some_and(|last| at < last + JUDGED_EVERY.min(hold))
        {
            return false;
        }
        self.judged_at = Some(at);
        self.judge(at)
    }

    /// Judges the samples that there are, if they ended before the warm-up did.
    pub fn conclude(&mut self) {
        if let Some(&(at, _)) = self.window.back().filter(|_| self.judged_at.is_none()) {
            self.judge(at);
        }
    }

    fn judge(&mut self, at: Duration) -> bool {
        let known = self.findings.len();
        let window = self.window.iter().map(|(_, points)| &points[..]).collect::<Vec<_>>();
        for finding in findings::find(&window, &self.usage, &self.health, at) {
            if !self.findings.iter().any(|earlier| earlier.kind == finding.kind) {
                self.findings.push(finding);
            }
        }
        self.findings.len() > known
    }

    #[cfg(test)]
    pub(super) fn samples_held(&self) -> usize {
        self.window.len()
    }
}
