//! Finds the steps that a job reports in its output, and how fast it takes them once it has warmed up.

use std::sync::LazyLock;

use regex::Regex;

const MOST_COUNTERS: usize = 32;
const MOST_POINTS: usize = 600;
/// Output that arrives this close together came in one piece.
const SAME_MOMENT: f64 = 0.02;
/// Over a shorter time, the delays of the network would decide the rate.
const SHORTEST_WINDOW: f64 = 0.3;

/// `step 5`, `iter=5/100`, `'global_step': 5`, `Epoch [2/10]` or `Step 5 of 100`.
static NAMED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?i)(?:^|[^a-z_/])(?:(?:global|train|total|num)[_ /]?)?(step|timestep|iter(?:ation)?|batch|update|episode|epoch)s?["']?[\s:=#|\[]*(\d[\d,]*(?:\.\d+)?)(?:\s*(?:/|of)\s*(\d[\d,]*))?(\s*(?:ms|s)\b)?"#).unwrap()
});
/// A progress bar of tqdm, with its description, or one of Keras.
static BAR: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(?:(.*?)\d+%\|[^|]*\|\s*(\d+)/(\d+) \[|()(\d+)/(\d+) [\[━])").unwrap()
});
/// Other bars count downloads and the preparation of data, which a GPU does not speed up.
static TRAINING: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i)^\s*$|epoch|train|step|iter|^\s*\d+/\d+\s").unwrap());

/// One number that rises in a job's output.
#[derive(Debug)]
struct Counter {
    name: String,
    total: Option<f64>,
    latest: f64,
    /// The steps of earlier rounds. A counter starts again in each epoch.
    before: f64,
    /// Pairs of the job's seconds and its steps so far.
    points: Vec<(f64, f64)>,
}

/// The counters of one job.
#[derive(Debug, Default)]
pub struct Steps(Vec<Counter>);

/// A job's steady speed.
#[derive(Clone, Debug, PartialEq)]
pub struct Pace {
    /// What is counted, such as `step` or `epoch`.
    pub unit: String,
    pub per_second: f64,
    /// The seconds and the readings that the rate is measured over.
    pub window: f64,
    pub readings: usize,
    pub done: f64,
    /// The job's time at the last step, in seconds.
    pub last_at: f64,
    /// The steps of the whole job, if it tells.
    pub total: Option<f64>,
}

impl Steps {
    /// `at` is the job's time in seconds.
    pub fn read(&mut self, line: &str, at: f64) {
        let number = |text: regex::Match| text.as_str().replace(',', "").parse::<f64>().ok();
        if let Some(bar) = BAR.captures(line) {
            let [about, done, total] = [1, 2, 3].map(|group| bar.get(group).or(bar.get(group + 3)));
            if !about.is_some_and(|about| TRAINING.is_match(about.as_str())) {
                return;
            } else if let Some(done) = done.and_then(number) {
                self.add("step", done, total.and_then(number), at);
            }
        }
        // With a unit after it, the number is a time.
        for found in NAMED.captures_iter(line).filter(|found| found.get(4).is_none()) {
            if let Some(done) = found.get(2).and_then(number) {
                self.add(&found[1].to_lowercase(), done, found.get(3).and_then(number), at);
            }
        }
    }

    fn add(&mut self, name: &str, value: f64, total: Option<f64>, at: f64) {
        let is_same = |counter: &&mut Counter| counter.name == name && counter.total == total;
        let Some(counter) = self.0.iter_mut().find(is_same) else {
            if self.0.len() < MOST_COUNTERS {
                self.0.push(Counter {
                    name: name.into(),
                    total,
                    latest: value,
                    before: 0.0,
                    points: vec![(at, value)],
                });
            }
            return;
        };
        // Several ranks may print the same steps slightly out of order.
        if value < counter.latest / 2.0 {
            counter.before += total.unwrap_or(counter.latest);
        } else if value <= counter.latest {
            return;
        }
        counter.latest = value;
        let points = &mut counter.points;
        if points.len() == MOST_POINTS {
            *points = points.iter().copied().step_by(2).collect();
        }
        let moment = points.pop_if(|last| at - last.0 < SAME_MOMENT).map_or(at, |last| last.0);
        points.push((moment, counter.before + value));
    }

    /// The pace of the counter that ran for the longest time, after its first third.
    pub fn pace(&self) -> Option<Pace> {
        let span =
            |counter: &Counter| counter.points[counter.points.len() - 1].0 - counter.points[0].0;
        let usable = || self.0.iter().filter(|counter| counter.points.len() >= 4);
        let longest = usable().map(span).reduce(f64::max)?;
        // Of those that ran throughout, the finest gives the best rate.
        let counter = usable()
            .filter(|counter| span(counter) >= 0.7 * longest)
            .max_by_key(|counter| counter.points.len())?;
        let steady = &counter.points[counter.points.len() / 3..];
        let (first, last) = (steady[0], steady[steady.len() - 1]);
        let window = last.0 - first.0;
        let epochs =
            self.0.iter().find(|other| other.name == "epoch" && other.name != counter.name);
        let total = match epochs {
            None if counter.before == 0.0 => counter.total,
            None => None,
            // It has run on through a second epoch, so it counts the whole job.
            Some(epochs) if counter.before == 0.0 && epochs.points.len() > 1 => counter.total,
            Some(epochs) if counter.before > 0.0 => {
                epochs.total.zip(counter.total).map(|(a, b)| a * b)
            }
            Some(_) => None,
        };
        (window >= SHORTEST_WINDOW && last.1 > first.1).then(|| Pace {
            unit: counter.name.clone(),
            per_second: (last.1 - first.1) / window,
            window,
            readings: steady.len(),
            done: last.1,
            last_at: last.0,
            total,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ten seconds of start-up, three slow steps, and then four steps a second.
    fn pace_of(line: impl Fn(u32) -> String) -> Option<Pace> {
        let mut steps = Steps::default();
        for step in 1..=60 {
            let at = 10.0 + f64::from(step.min(3)) * 5.0 + f64::from(step) / 4.0;
            line(step).lines().for_each(|line| steps.read(line, at));
        }
        steps.pace()
    }

    #[test]
    fn the_steady_rate_is_found_in_each_form() {
        type Case = (fn(u32) -> String, f64, Option<f64>);
        let cases: [Case; 10] = [
            (|n| format!("step {n}/500 loss 0.3"), 4.0, Some(500.0)),
            (|n| format!("iter {}: loss 2.1, time 12.5ms", n * 10), 40.0, None),
            (|n| format!("{{'loss': 0.3, 'global_step': {n}, 'step_time': 250}}"), 4.0, None),
            (|n| format!("Step {n} of 1,000 | step 250 ms"), 4.0, Some(1000.0)),
            (|n| format!(" 12%|█▏   | {n}/500 [00:15<01:50,  4.00it/s]"), 4.0, Some(500.0)),
            (
                |n| {
                    format!(
                        "Epoch {}/9: 50%|██  | {}/20 [00:02<00:02]",
                        (n - 1) / 20 + 1,
                        (n - 1) % 20 + 1
                    )
                },
                4.0,
                Some(180.0),
            ),
            (
                |n| {
                    format!(
                        "Epoch {}/3\n{}/20 ━━━━━ 1s 250ms/step",
                        (n - 1) / 20 + 1,
                        (n - 1) % 20 + 1
                    )
                },
                4.0,
                Some(60.0),
            ),
            (|n| format!("epoch {} step {n}/500", n / 20), 4.0, Some(500.0)),
            (|n| format!("|    total_timesteps | {} |", n * 2048), 8192.0, None),
            (|n| format!("step {n}\nstep {}", n - 1), 4.0, None),
        ];
        for (line, per_second, total) in cases {
            let pace = pace_of(line).unwrap_or_else(|| panic!("{}", line(7)));
            assert_eq!((pace.per_second, pace.total), (per_second, total), "{}", line(7));
        }
    }

    #[test]
    fn what_is_not_training_or_arrives_all_at_once_has_no_rate() {
        assert_eq!(pace_of(|n| format!("Map: 12%|█  | {n}/500 [00:01<00:09]")), None);
        assert_eq!(pace_of(|_| "batch 32, epochs 10".into()), None);
        let mut steps = Steps::default();
        (1..5000).for_each(|step| steps.read(&format!("step {step}"), 60.0));
        assert_eq!(steps.pace(), None);
    }

    #[test]
    fn a_long_job_keeps_few_points() {
        let mut steps = Steps::default();
        (1..5000).for_each(|step| steps.read(&format!("step {step}"), f64::from(step)));
        assert!(steps.0[0].points.len() <= MOST_POINTS);
        assert_eq!(steps.pace().unwrap().per_second, 1.0);
    }
}
