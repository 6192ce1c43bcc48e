//! What a pod costs: its rent, and on a market its traffic and the minutes that are billed after its end.

use super::Attempt;
use crate::util::{Time, Usd};

impl Attempt {
    pub fn cost(&self, now: Time) -> Usd {
        self.rent(now) + self.charges()
    }

    /// All of its cost but the rent.
    pub fn charges(&self) -> Usd {
        self.traffic_cost() + self.cost_after_end()
    }

    /// What the agent has counted, and the image's pull, which it cannot see.
    pub fn traffic_cost(&self) -> Usd {
        let counted = self.metered.map(|(reading, _)| reading.total - self.paid_traffic);
        self.candidate.traffic_cost(counted.unwrap_or_default()) + self.pull_cost()
    }

    pub(super) fn pull_cost(&self) -> Usd {
        if self.pod.is_some() && !self.is_taken_over { self.candidate.pull_usd } else { Usd::ZERO }
    }

    fn cost_after_end(&self) -> Usd {
        let has_ended = self.pod.is_some() && !self.is_open() && self.reused_by.is_none();
        let host = self.candidate.host.as_ref().filter(|_| has_ended);
        host.map_or(Usd::ZERO, |host| self.rate.over(host.billed_after_end()))
    }

    /// What its cap must leave room for, however soon it ends.
    pub fn fixed_cost(&self) -> Usd {
        let pulled_before = if self.is_taken_over { self.candidate.pull_usd } else { Usd::ZERO };
        self.candidate.fixed_cost(self.rate) - pulled_before
    }

    /// The most that traffic can have cost between the last reading and the loss of the pod.
    pub fn unseen_traffic_cost(&self) -> Usd {
        let seen_at = self.metered.map(|(_, at)| at).or(self.booted_at);
        let unseen = seen_at.zip(self.closed_at).filter(|_| self.fault.is_some());
        match (&self.candidate.host, unseen) {
            (Some(host), Some((from, to))) => host.most_traffic_usd_per_hour.over(to.since(from)),
            _ => Usd::ZERO,
        }
    }

    /// What it may be billed beyond [`Self::cost`], besides more rent.
    pub fn reserve(&self) -> Usd {
        if self.reused_by.is_some() || self.pod.is_none() && !self.is_open() {
            return Usd::ZERO;
        }
        self.fixed_cost() - self.pull_cost() - self.cost_after_end() + self.unseen_traffic_cost()
    }

    pub fn has_reached_cap_by_traffic(&self) -> bool {
        self.metered.is_some_and(|(reading, _)| reading.has_reached_cap)
    }
}
