//! A schedule on Vast: any other schedule, with the offers and the faults of a market.

use std::time::Duration;

use fastrand::Rng;

use super::schedule::{Incident, KEY, Kind, Schedule};
use crate::provider::Site;
use crate::provider::rehearsal::HostPlan;
use crate::provider::simulated::{PodKey, Quirk, SimOffer, StopTime, VastScenario};
use crate::util::Usd;
use crate::util::time::secs;

/// What a schedule on Vast has besides.
#[derive(Clone, Debug)]
pub struct Market {
    pub scenario: VastScenario,
    pub bids: bool,
    /// What the job downloads for as long as it runs.
    pub bytes_per_second: u64,
}

fn draw_offer(random: &mut Rng, index: i64) -> SimOffer {
    let quirks = [
        Quirk::Taken,
        Quirk::RefusedButMade,
        Quirk::RefusedButMade,
        Quirk::Parked,
        Quirk::Offline,
        Quirk::ClosedPort,
    ];
    SimOffer {
        usd: Usd(1_000_000 + index * 1000),
        min_bid: Some(Usd(850_000 + index * 1000)),
        usd_per_gb: Usd([1000, 10_000, 40_000][random.usize(..3)]),
        quirk: quirks.get(random.usize(..30)).copied().unwrap_or(Quirk::None),
        host: Some(HostPlan {
            pull_ms: random.u64(..12_000),
            is_stuck: random.f64() < 0.08,
            ..HostPlan::default()
        }),
        ..SimOffer::default()
    }
}

fn draw_incident(random: &mut Rng) -> (Duration, Incident) {
    let kinds = [
        Incident::Outbid(None),
        Incident::Outbid(Some(secs(random.u64(1..8)))),
        Incident::Outbid(Some(secs(random.u64(8..200)))),
        Incident::AddressChanges,
        Incident::AddressChanges,
        Incident::KeyRefused(secs(random.u64(1..90))),
        Incident::QuotaSpent,
    ];
    (Duration::from_millis(random.u64(..45_000)), kinds[random.usize(..kinds.len())])
}

impl Schedule {
    pub fn site(&self) -> Site {
        Site::clouds().find(|site| site.capabilities().is_market == self.market.is_some()).unwrap()
    }

    pub fn draw_on_vast(seed: u64) -> Self {
        let mut schedule = Self::draw(seed);
        let mut random = Rng::with_seed(!seed);
        // Vast's pod key is known to work, its price is fixed, a restart keeps the disk, and it has no stop time.
        let price_factor = schedule.scenario.price_factor.replace(1.0).unwrap_or(1.0);
        (schedule.scenario.pod_key, schedule.scenario.stop_time) =
            (PodKey::Deletes, StopTime::Ignored);
        schedule.incidents.retain(|(_, incident)| {
            !matches!(incident, Incident::PriceTriples | Incident::Restart { wipes: true })
        });
        for _ in 0..random.usize(..3) {
            let place = random.usize(..=schedule.incidents.len());
            schedule.incidents.insert(place, draw_incident(&mut random));
        }
        // Room for the five minutes that each pod may be billed after its end, for one pod or for more.
        let after_end = Usd::from_dollars(1.0).over(secs(300)) * [1, 1, 2, 3][random.usize(..4)];
        schedule.caps.max_cost = schedule
            .caps
            .max_cost
            .map(|cap| Usd::from_dollars(cap.dollars() / price_factor) + after_end);
        let scenario = VastScenario {
            key: KEY.into(),
            offers: Some((0..7).map(|index| draw_offer(&mut random, index)).collect()),
            page_size: random.usize(1..4),
            hidden_ms: [0, 0, 3000, 9000][random.usize(..4)],
            log_delay_ms: random.u64(..4000),
            seconds_billed_after_end: [0, 120, 290][random.usize(..3)],
            ..VastScenario::default()
        };
        schedule.market = Some(Market {
            scenario,
            bids: schedule.can_resume && schedule.kind != Kind::Validation && random.f64() < 0.7,
            bytes_per_second: [0, 0, 10_000_000, 110_000_000][random.usize(..4)],
        });
        schedule
    }
}
