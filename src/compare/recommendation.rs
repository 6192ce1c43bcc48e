//! Turns a comparison into advice: move to the candidate, or stay.

use serde::Serialize;

use super::{Comparison, Verdict};

/// What the user should do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Advice {
    Move,
    Stay,
    Undecided,
}

/// The advice, with its reason.
#[derive(Clone, Debug, Serialize)]
pub struct Recommendation {
    #[serde(rename = "recommendation")]
    pub advice: Advice,
    #[serde(rename = "recommendation_reason")]
    pub reason: String,
}

impl Advice {
    pub fn word(self) -> &'static str {
        ["move", "stay", "undecided"][self as usize]
    }
}

impl Recommendation {
    pub fn of(comparison: &Comparison) -> Self {
        let Comparison { verdict, reason, baseline, candidate, .. } = comparison;
        let extra_cost = |saving: Option<f64>| match saving? {
            saving if saving > 0.0 => None,
            saving if saving > -0.5 => Some("a run costs about the same".to_owned()),
            saving => Some(format!("a run costs {:.0}% more", -saving)),
        };
        // The user pays the billed prices, whatever others were given.
        let is_not_cheaper = extra_cost(comparison.run_saving_pct).or_else(|| {
            Some(format!("{} at the billed prices", extra_cost(comparison.billed_run_saving_pct)?))
        });
        let (advice, reason) = match (verdict, is_not_cheaper, comparison.run_saving_pct) {
            (Verdict::Fail, ..) => (Advice::Stay, format!("the candidate failed: {reason}")),
            (Verdict::Inconclusive, ..) if baseline.simulated != candidate.simulated => {
                (Advice::Undecided, reason.clone())
            }
            (Verdict::Inconclusive, None, _) => (Advice::Undecided, reason.clone()),
            (Verdict::Inconclusive, Some(cost), _) => (Advice::Stay, cost),
            (Verdict::Pass, Some(cost), _) => {
                (Advice::Stay, format!("the results hold, but {cost}"))
            }
            (Verdict::Pass, None, Some(_)) if comparison.is_candidate_shorter => (
                Advice::Undecided,
                "the results hold, but the candidate stopped earlier than the baseline, so the saving is unknown".into(),
            ),
            (Verdict::Pass, None, Some(saving)) => {
                let saving = if saving < 1.0 { "under 1".into() } else { format!("{saving:.0}") };
                (Advice::Move, format!("the results hold, and a run costs {saving}% less"))
            }
            (Verdict::Pass, None, None) => {
                let lacking = match baseline.seconds.zip(candidate.seconds) {
                    Some(_) => "both prices; give --baseline-price and --candidate-price",
                    None => "the time of both sides",
                };
                (
                    Advice::Undecided,
                    format!("the results hold, but the saving is unknown without {lacking}"),
                )
            }
        };
        Self { advice, reason }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pass_that_is_cheaper_at_every_price_is_a_move() {
        let cases = [
            (Verdict::Pass, Some(26.0), None, "move"),
            (Verdict::Pass, Some(26.0), Some(3.0), "move"),
            (Verdict::Pass, Some(26.0), Some(-38.0), "stay"),
            (Verdict::Pass, Some(0.0), None, "stay"),
            (Verdict::Pass, Some(-445.0), Some(10.0), "stay"),
            (Verdict::Pass, None, None, "undecided"),
            (Verdict::Fail, Some(50.0), None, "stay"),
            (Verdict::Inconclusive, Some(50.0), None, "undecided"),
            (Verdict::Inconclusive, Some(-5.0), None, "stay"),
        ];
        for (verdict, run_saving_pct, billed_run_saving_pct, expected) in cases {
            let comparison = Comparison {
                verdict,
                run_saving_pct,
                billed_run_saving_pct,
                ..Comparison::default()
            };
            assert_eq!(Recommendation::of(&comparison).advice.word(), expected, "{comparison:?}");
        }
    }
}
