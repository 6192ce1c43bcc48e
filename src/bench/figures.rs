//! The statistics of the requests at one level of concurrency.

use std::time::Duration;

use serde::Serialize;

use crate::util::Usd;

/// The timing and size of one streamed answer. Times are measured from the start of its request.
pub struct Reply {
    /// Time to the first token.
    pub first: Duration,
    /// Time to the last token.
    pub last: Duration,
    /// Time to the end of the stream.
    pub total: Duration,
    pub tokens: u64,
    /// True if the server counted the tokens. Otherwise each streamed chunk counts as one.
    pub is_counted: bool,
}

/// The 50th, 90th and 99th percentile of some values, by the nearest-rank method.
#[derive(Debug, PartialEq, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
}

impl Percentiles {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        let at = |percent: usize| {
            values.get((values.len() * percent).div_ceil(100).checked_sub(1)?).copied()
        };
        Some(Self { p50: at(50)?, p90: at(90)?, p99: at(99)? })
    }
}

/// The results with a fixed number of requests open at once.
#[derive(Debug, Serialize)]
pub struct Level {
    pub concurrency: u32,
    pub requests: usize,
    pub failed: usize,
    pub first_error: Option<String>,
    pub tokens: u64,
    pub tokens_are_counted: bool,
    /// The throughput of all requests together.
    pub tokens_per_second: f64,
    /// The median speed of a single request, after its first token.
    pub tokens_per_second_each: Option<f64>,
    pub first_token_seconds: Option<Percentiles>,
    pub latency_seconds: Option<Percentiles>,
    pub usd_per_million_tokens: Option<Usd>,
}

impl Level {
    pub fn of(
        concurrency: u32,
        replies: &[Result<Reply, String>],
        span: Duration,
        usd_per_hour: Option<Usd>,
    ) -> Self {
        let answered = || replies.iter().flatten();
        let tokens = answered().fold(0_u64, |sum, reply| sum.saturating_add(reply.tokens));
        let tokens_per_second = tokens as f64 / span.as_secs_f64();
        let speeds = answered().filter(|reply| reply.last > reply.first).map(|reply| {
            reply.tokens.saturating_sub(1) as f64 / (reply.last - reply.first).as_secs_f64()
        });
        Self {
            concurrency,
            requests: replies.len(),
            failed: replies.len() - answered().count(),
            first_error: replies.iter().find_map(|reply| reply.as_ref().err()).cloned(),
            tokens,
            tokens_are_counted: answered().all(|reply| reply.is_counted),
            tokens_per_second,
            tokens_per_second_each: Percentiles::of(speeds).map(|speeds| speeds.p50),
            first_token_seconds: Percentiles::of(answered().map(|reply| reply.first.as_secs_f64())),
            latency_seconds: Percentiles::of(answered().map(|reply| reply.total.as_secs_f64())),
            usd_per_million_tokens: usd_per_hour
                .filter(|_| tokens > 0)
                .map(|price| Usd::from_dollars(price.dollars() / 3600.0 / tokens_per_second * 1e6)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::time::secs;

    #[test]
    fn failed_requests_take_time_and_give_no_tokens() {
        let reply = |seconds: u64| {
            Ok(Reply {
                first: secs(1),
                last: secs(1 + seconds),
                total: secs(1 + seconds),
                tokens: 101,
                is_counted: true,
            })
        };
        let replies: Vec<_> = (1..=10).map(reply).chain([Err("refused".into())]).collect();
        let level = Level::of(4, &replies, secs(101), Some(Usd::from_dollars(3.6)));
        assert_eq!(
            (level.failed, level.tokens_per_second, level.usd_per_million_tokens),
            (1, 10.0, Some(Usd::from_dollars(100.0)))
        );
        assert_eq!(level.latency_seconds, Some(Percentiles { p50: 6.0, p90: 10.0, p99: 11.0 }));
        assert_eq!(level.tokens_per_second_each, Some(100.0 / 6.0));
    }
}
