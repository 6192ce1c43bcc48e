//! Estimates what a run costs on each GPU from what it has done so far, and decides which can no longer win.

use super::steps::Pace;
use crate::util::Usd;

/// A smaller difference in time is noise.
const IGNORED_SECONDS: f64 = 2.0;
/// Pairs of the seconds that two rates were measured over, and by what factor one must then be behind to be given up.
const MARGINS: [(f64, f64); 2] = [(5.0, 1.5), (30.0, 1.15)];
const FEWEST_READINGS: usize = 5;
/// Measuring a rate for longer would only cost money.
const ENOUGH_SECONDS: f64 = 120.0;

/// What one GPU's job has done so far.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub usd_per_hour: Usd,
    /// How long the job has run.
    pub seconds: f64,
    /// It exited with code 0.
    pub is_finished: bool,
    pub pace: Option<Pace>,
}

/// The time of a whole run, and how that is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Estimate {
    /// Its steps at their steady rate, with no start-up time.
    Steady(f64),
    /// From its start to its end. That of an unfinished job is calculated from its steps.
    Whole(f64),
    /// It ran this long without finishing, and reports no steps.
    AtLeast(f64),
}

impl Estimate {
    pub fn seconds(self) -> f64 {
        let (Self::Steady(seconds) | Self::Whole(seconds) | Self::AtLeast(seconds)) = self;
        seconds
    }
}

/// Why a job is stopped before its end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// The GPU with this index is clearly better.
    BeatenBy(usize),
    Measured,
}

/// One estimate for each GPU. Start-up time is left out for all of them or for none.
pub fn estimates(all: &[Progress]) -> Vec<Estimate> {
    let is_steady = all.iter().filter(|job| job.is_finished).all(|job| job.pace.is_some());
    let have_all_finished = all.iter().all(|job| job.is_finished || job.pace.is_none());
    // An evaluation after the last step is work too, but only a job that finished has shown it.
    let after_steps = |job: &Progress, pace: &Pace| {
        Some(job.seconds - pace.last_at)
            .filter(|rest| have_all_finished && *rest > IGNORED_SECONDS)
            .unwrap_or(0.0)
    };
    let estimate = |job: &Progress| {
        let steps = job.pace.as_ref().and_then(|pace| Some((pace, steps_of_run(job, pace, all)?)));
        match steps {
            Some((pace, steps)) if is_steady => {
                Estimate::Steady(steps / pace.per_second + after_steps(job, pace))
            }
            _ if job.is_finished => Estimate::Whole(job.seconds),
            Some((pace, steps)) if pace.total.is_some() => {
                Estimate::Whole(job.seconds + (steps - pace.done) / pace.per_second)
            }
            _ => Estimate::AtLeast(job.seconds),
        }
    };
    all.iter().map(estimate).collect()
}

/// The steps that make a run. A job may take other numbers on other GPUs, as when it fits its batch to the memory.
fn steps_of_run(job: &Progress, pace: &Pace, all: &[Progress]) -> Option<f64> {
    let alike = || all.iter().filter_map(|other| Some((other, other.pace.as_ref()?)));
    if job.is_finished {
        return Some(pace.done);
    }
    let finished = alike().find(|(other, theirs)| other.is_finished && theirs.unit == pace.unit);
    // Rates of different things cannot be compared.
    if alike().any(|(_, theirs)| theirs.unit != pace.unit) && finished.is_none() {
        return None;
    }
    let steps = match (finished, pace.total) {
        (Some((_, theirs)), Some(total)) if let Some(their_total) = theirs.total => {
            theirs.done * total / their_total
        }
        (Some((_, theirs)), _) => theirs.done,
        (None, Some(total)) if alike().all(|(_, theirs)| theirs.total.is_some()) => total,
        (None, _) => alike().map(|(_, theirs)| theirs.done).fold(0.0, f64::max),
    };
    Some(steps.max(pace.done))
}

/// Whether to stop the job with this index. With `counts_speed`, one that may still be the fastest goes on.
pub fn should_stop(index: usize, all: &[Progress], counts_speed: bool) -> Option<Stop> {
    let estimates = estimates(all);
    let job = &all[index];
    let window = |job: &Progress| match &job.pace {
        _ if job.is_finished => f64::INFINITY,
        Some(pace) if pace.readings >= FEWEST_READINGS => pace.window,
        _ => 0.0,
    };
    let beats = |other: &usize| {
        let rival = &all[*other];
        // The least that this job's run can take, to be fair to it.
        let (own, theirs) = match (estimates[index], estimates[*other]) {
            (Estimate::Steady(own), Estimate::Steady(theirs)) => {
                let measured = window(job).min(window(rival));
                let Some((_, margin)) =
                    MARGINS.into_iter().rfind(|(seconds, _)| measured >= *seconds)
                else {
                    return false;
                };
                (own / margin, theirs)
            }
            (Estimate::Whole(_) | Estimate::AtLeast(_), Estimate::Whole(theirs))
                if rival.is_finished =>
            {
                (job.seconds - IGNORED_SECONDS, theirs)
            }
            _ => return false,
        };
        own * job.usd_per_hour.dollars() > theirs * rival.usd_per_hour.dollars()
            && (!counts_speed || own > theirs)
    };
    let beaten = (0..all.len()).filter(|other| *other != index).find(beats).map(Stop::BeatenBy);
    let is_measured =
        matches!(estimates[index], Estimate::Steady(_)) && window(job) >= ENOUGH_SECONDS;
    beaten.or(is_measured.then_some(Stop::Measured))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn silent(dollars: f64, seconds: f64, is_finished: bool) -> Progress {
        Progress { usd_per_hour: Usd::from_dollars(dollars), seconds, is_finished, pace: None }
    }

    /// A job of 1,000 steps, after a minute of start-up.
    fn stepping(dollars: f64, per_second: f64, window: f64) -> Progress {
        let done = (per_second * window).min(1000.0);
        let pace = Pace {
            unit: "step".into(),
            per_second,
            window,
            readings: 9,
            done,
            last_at: 60.0 + window,
            total: Some(1000.0),
        };
        Progress { pace: Some(pace), ..silent(dollars, 60.0 + window, done == 1000.0) }
    }

    #[test]
    fn a_job_is_stopped_only_once_it_is_clearly_behind() {
        let beaten = Some(Stop::BeatenBy(1));
        let cases = [
            ("twice the cost", stepping(1.0, 1.0, 5.0), stepping(2.0, 4.0, 5.0), beaten),
            ("too early to tell", stepping(1.0, 1.0, 4.0), stepping(2.0, 4.0, 20.0), None),
            ("a little behind", stepping(1.0, 1.5, 29.0), stepping(2.0, 4.0, 29.0), None),
            ("and still so later", stepping(1.0, 1.5, 30.0), stepping(2.0, 4.0, 30.0), beaten),
            ("slower but cheaper", stepping(1.0, 3.0, 60.0), stepping(2.0, 4.0, 250.0), None),
            (
                "long enough",
                stepping(1.0, 3.0, 120.0),
                stepping(2.0, 4.0, 120.0),
                Some(Stop::Measured),
            ),
            ("still starting", silent(1.0, 900.0, false), stepping(2.0, 4.0, 250.0), None),
            (
                "no steps, cost the same so far",
                silent(1.0, 21.0, false),
                silent(2.0, 10.0, true),
                None,
            ),
            ("no steps, has cost more", silent(1.0, 23.0, false), silent(2.0, 10.0, true), beaten),
            ("no steps, nobody is done", silent(9.0, 500.0, false), silent(1.0, 10.0, false), None),
        ];
        for (case, job, rival, expected) in cases {
            assert_eq!(should_stop(0, &[job, rival], false), expected, "{case}");
        }
        let fast_and_dear = [stepping(9.0, 8.0, 40.0), stepping(1.0, 4.0, 40.0)];
        assert_eq!(
            [false, true].map(|speed| should_stop(0, &fast_and_dear, speed)),
            [beaten, None]
        );
    }

    #[test]
    fn work_after_the_last_step_counts_once_every_job_has_shown_it() {
        let evaluating = Progress { seconds: 400.0, ..stepping(2.0, 4.0, 250.0) };
        let beside = |other| estimates(&[evaluating.clone(), other])[0];
        assert_eq!(beside(stepping(1.0, 2.0, 500.0)), Estimate::Steady(340.0));
        assert_eq!(beside(stepping(1.0, 2.0, 50.0)), Estimate::Steady(250.0));
    }

    #[test]
    fn start_up_counts_for_all_or_for_none() {
        let (slow, fast) = (stepping(1.0, 1.0, 10.0), stepping(2.0, 4.0, 250.0));
        assert_eq!(
            estimates(&[slow.clone(), fast]),
            [Estimate::Steady(1000.0), Estimate::Steady(250.0)]
        );
        // This one was too quick for its rate to be measured.
        assert_eq!(
            estimates(&[slow, silent(2.0, 61.0, true)]),
            [Estimate::Whole(1060.0), Estimate::Whole(61.0)]
        );
    }
}
