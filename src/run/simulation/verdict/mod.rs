//! What must hold after every schedule, judged by the simulated provider's own records and not by ours.

mod money;
mod results;

use std::time::Duration;

pub use self::money::{Gap, REASONS, money, wrongly_terminated};
pub use self::results::results;
use super::world::World;
use crate::util::time::secs;
use crate::util::{Cause, Time};

const ALLOWED: Duration = secs(10);

fn overlaps(spans: &[(Time, Time)], from: Time, to: Time) -> bool {
    spans.iter().any(|&(start, end)| start < to && from < end + ALLOWED)
}

/// Whether nothing on the user's machine could reach the provider for some of the time from `from` to `to`.
fn was_away(world: &World, from: Time, to: Time) -> bool {
    // A client that has detached, or has left a pod for the guardian to watch, has exited.
    let has_left = world.laptop.folders().iter().map(|folder| folder.run()).any(|run| {
        run.detached
            || run.attempts.iter().any(|attempt| {
                attempt.fault == Some(Cause::CreateUnanswered)
                    || attempt.kept_until().is_some()
                    || run.series.is_some()
            })
    });
    let has_no_client = has_left
        || world.client_killed.is_some_and(|at| at < to)
        || overlaps(&world.client_stops, from, to);
    world.guardian_killed.is_some_and(|at| at < to) && has_no_client
        || overlaps(&world.outages, from, to)
}
