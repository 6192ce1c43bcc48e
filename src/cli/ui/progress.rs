//! The progress of a transfer in words: how much is done, how fast, and how long is left.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use indicatif::HumanBytes;

use crate::checks::StageName;
use crate::util::time::{secs, show_duration};

const RATE_WINDOW: Duration = secs(30);
const LINE_EVERY: Duration = secs(20);

/// The transfer of one stage.
pub struct Progress {
    pub stage: StageName,
    /// Recent times and byte counts, at most one a second. Files that were already there come before the first.
    samples: VecDeque<(Instant, u64)>,
    last_line: Instant,
}

impl Progress {
    pub fn new(stage: StageName, now: Instant) -> Self {
        Self { stage, samples: VecDeque::new(), last_line: now }
    }

    pub fn describe(&mut self, done: u64, total: u64, now: Instant) -> String {
        match self.samples.back_mut() {
            Some((at, bytes)) if now - *at < secs(1) / 10 => *bytes = done,
            Some((at, _)) if now - *at < secs(1) => {}
            _ => self.samples.push_back((now, done)),
        }
        while self.samples.get(1).is_some_and(|(at, _)| now - *at > RATE_WINDOW) {
            self.samples.pop_front();
        }
        // Some web servers do not say how large a file is.
        let mut text = if done <= total {
            format!("{} of {}", HumanBytes(done), HumanBytes(total))
        } else {
            HumanBytes(done).to_string()
        };
        let (since, before) = self.samples[0];
        if now - since >= secs(1) && done > before {
            let rate = (done - before) as f64 / (now - since).as_secs_f64();
            text += &format!(", {}/s", HumanBytes(rate as u64));
            if done < total {
                text += &format!(
                    ", {} left",
                    show_duration(secs(((total - done) as f64 / rate).ceil() as u64))
                );
            }
        }
        text
    }

    pub fn is_line_due(&mut self, now: Instant) -> bool {
        let is_due = now - self.last_line >= LINE_EVERY;
        if is_due {
            self.last_line = now;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_leaves_out_files_that_were_already_there() {
        let start = Instant::now();
        let mut progress = Progress::new(StageName::Upload, start);
        assert_eq!(progress.describe(50 << 20, 1000 << 20, start), "50.00 MiB of 1000.00 MiB");
        progress.describe(900 << 20, 1000 << 20, start);
        let text = progress.describe(920 << 20, 1000 << 20, start + secs(10));
        assert_eq!(
            text,
            format!("920.00 MiB of 1000.00 MiB, 2.00 MiB/s, {} left", show_duration(secs(40)))
        );
    }
}
