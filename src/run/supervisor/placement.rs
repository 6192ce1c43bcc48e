//! Where to ask for the next pod.
//!
//! If the provider cannot exclude a host, a bad one is avoided by its data centre and GPU type.

use crate::ledger::Attempt;
use crate::resolve::Candidate;
use crate::util::Cause;

/// A candidate, and the data centres in which to ask for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub candidate: Candidate,
    /// Empty leaves the choice to the provider.
    pub data_centers: Vec<String>,
    /// The pod could be put on a host that has already failed.
    pub may_get_bad_host: bool,
}

/// Whether an earlier attempt shows that this offer of a market is not worth renting.
fn rules_out(attempt: &Attempt, offer: &Candidate) -> bool {
    let is_same_machine = attempt.pod.is_some() && attempt.candidate.machine() == offer.machine();
    match attempt.fault {
        Some(Cause::Outbid) => is_same_machine && offer.is_bid(),
        Some(Cause::ImageMissing) | None => false,
        Some(_) => is_same_machine,
    }
}

/// The candidates in their order, but with those that cannot get a bad host first.
pub fn placements(
    candidates: &[Candidate],
    attempts: &[Attempt],
    is_pinned: bool,
) -> Vec<Placement> {
    let mut placements = Vec::new();
    for candidate in candidates {
        if candidate.host.is_some() {
            let is_usable = !attempts.iter().any(|attempt| rules_out(attempt, candidate));
            let placement = Placement {
                candidate: candidate.clone(),
                data_centers: Vec::new(),
                may_get_bad_host: false,
            };
            placements.extend(is_usable.then_some(placement));
            continue;
        }
        // A different request, such as for a newer driver or another image, may itself fix the failure.
        let is_same_request = |attempt: &&Attempt| {
            let tried = &attempt.candidate;
            (&tried.provider_id, tried.cloud, tried.min_cuda, &tried.image)
                == (&candidate.provider_id, candidate.cloud, candidate.min_cuda, &candidate.image)
        };
        let failed: Vec<&Attempt> = attempts
            .iter()
            .filter(|attempt| attempt.fault.is_some() && attempt.pod.is_some())
            .filter(is_same_request)
            .collect();
        let is_clean = |center: &&String| {
            failed
                .iter()
                .all(|attempt| attempt.data_center.as_ref().is_some_and(|bad| bad != *center))
        };
        let elsewhere: Vec<String> =
            candidate.data_centers.iter().filter(is_clean).cloned().collect();
        if !failed.is_empty() && !elsewhere.is_empty() {
            placements.push(Placement {
                candidate: candidate.clone(),
                data_centers: elsewhere,
                may_get_bad_host: false,
            });
        }
        let data_centers = if is_pinned { candidate.data_centers.clone() } else { Vec::new() };
        placements.push(Placement {
            candidate: candidate.clone(),
            data_centers,
            may_get_bad_host: !failed.is_empty(),
        });
    }
    placements.sort_by_key(|placement| placement.may_get_bad_host);
    placements
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::candidate;
    use crate::util::{Time, Usd};

    #[test]
    fn a_bad_host_is_left_for_another_data_centre_then_another_gpu() {
        let candidates = [candidate("L4", &["EU", "US"]), candidate("A40", &["EU"])];
        let bad = |center: &str| {
            let mut attempt = Attempt::new(1, candidates[0].clone(), Usd(1), 1, Time(0));
            attempt.pod = Some("p".into());
            attempt.data_center = Some(center.into());
            attempt.fault = Some(crate::util::Cause::WrongAnswer);
            attempt
        };
        let order = |attempts: &[Attempt]| {
            let show = |p: Placement| {
                format!(
                    "{}{:?}{}",
                    p.candidate.gpu,
                    p.data_centers,
                    if p.may_get_bad_host { "!" } else { "" }
                )
            };
            placements(&candidates, attempts, false)
                .into_iter()
                .map(show)
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(order(&[]), "L4[] A40[]");
        assert_eq!(order(&[bad("EU")]), r#"L4["US"] A40[] L4[]!"#);
        assert_eq!(order(&[bad("EU"), bad("US")]), "A40[] L4[]!");
    }
}
