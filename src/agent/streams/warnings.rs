//! Warns in each terminal before a limit ends the pod.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::agent::life::{Agent, Memory};
use crate::protocol::Progress;
use crate::util::time::{secs, show_duration};
use crate::util::{Time, lock};

/// How long before the end each warning comes.
const LEADS: [Duration; 2] = [secs(300), secs(60)];

/// The next limit, what to say of it, and the longest that a warning of it should come early.
fn next_limit(memory: &Memory) -> Option<(Time, String, Duration)> {
    let job = &memory.state.spec;
    let limits = memory.state.limits?;
    let idle = job
        .idle_limit
        .filter(|_| memory.state.job == Progress::Running)
        .map(|limit| (memory.busy_at + limit, limit));
    match (memory.state.job, idle) {
        (_, Some((at, limit))) if at < memory.stop_at() => {
            Some((at, "it is idle; press a key to keep it".into(), limit / 3))
        }
        (Progress::Running, _) => Some((
            memory.stop_at(),
            format!("it reaches its cap; `gpudeploy extend {}` raises that", job.run),
            LEADS[0],
        )),
        _ => limits.held.then(|| (limits.deadline, "it is kept only until then".into(), LEADS[0])),
    }
}

/// How many warnings should have been given when this much time is left.
fn warnings_due(left: Duration, earliest: Duration) -> usize {
    usize::from(left <= earliest.min(LEADS[0]))
        + usize::from(left <= LEADS[1] && earliest > LEADS[1] * 2)
}

impl Agent {
    pub(in crate::agent) async fn warn_terminals(&self) -> Infallible {
        self.streams.opened.notified().await;
        // For each terminal, the limit that it was last warned of, and how often.
        let mut warned: HashMap<usize, (Time, usize)> = HashMap::new();
        loop {
            sleep(secs(1) / 2).await;
            let Some((at, why, earliest)) = next_limit(&lock(&self.memory)) else { continue };
            let left = at.since(self.clock.now());
            let due = (at, warnings_due(left, earliest));
            let streams = self.streams.all();
            let terminals = streams.iter().filter_map(|cell| {
                Some((
                    Arc::as_ptr(cell) as usize,
                    cell.get().filter(|stream| stream.terminal.is_some())?,
                ))
            });
            let mut now_warned = HashMap::new();
            for (key, stream) in terminals {
                if due.1 > 0 && warned.get(&key) != Some(&due) {
                    let text = format!(
                        "\r\n\x07gpudeploy: this pod ends in {}, because {why}.\r\n",
                        show_duration(secs(left.as_secs()))
                    );
                    stream.output.buffer.send_modify(|buffer| buffer.push(false, text.as_bytes()));
                }
                now_warned.insert(key, due);
            }
            warned = now_warned;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_limit_is_warned_of_twice_and_a_short_one_once() {
        let counts =
            |earliest| [600, 300, 100, 60, 5].map(|left| warnings_due(secs(left), secs(earliest)));
        assert_eq!(counts(600), [0, 1, 1, 2, 2]);
        assert_eq!(counts(10), [0, 0, 0, 0, 1]);
    }
}
