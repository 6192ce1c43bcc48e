//! Points in time, durations, and a clock that the provider's clock can correct.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// The longest duration accepted, and the furthest that a deadline may lie.
pub const LONGEST: Duration = Duration::from_secs(366 * 86_400);

/// A point in time, in milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub i64);

impl Time {
    pub fn from_secs(seconds: i64) -> Self {
        Self(seconds.saturating_mul(1000))
    }

    pub fn secs(self) -> i64 {
        self.0.div_euclid(1000)
    }

    /// Zero when `earlier` is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    pub fn parse(text: &str) -> Option<Self> {
        text.parse::<jiff::Timestamp>().ok().map(|stamp| Self(stamp.as_millisecond()))
    }

    pub fn with_milliseconds(self) -> String {
        format!("{:.3}", self.stamp())
    }

    /// The day in UTC, as `2026-10-07`.
    pub fn day(self) -> String {
        self.stamp().strftime("%F").to_string()
    }

    fn stamp(self) -> jiff::Timestamp {
        jiff::Timestamp::from_millisecond(self.0).unwrap_or(jiff::Timestamp::MAX)
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64)
    }
}

/// RFC 3339, to the second.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Self::from_secs(self.secs()).stamp().fmt(f)
    }
}

impl std::ops::Add<Duration> for Time {
    type Output = Self;
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(i64::try_from(span.as_millis()).unwrap_or(i64::MAX)))
    }
}

impl std::ops::Sub<Duration> for Time {
    type Output = Self;
    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(i64::try_from(span.as_millis()).unwrap_or(i64::MAX)))
    }
}

/// This machine's clock, corrected to the provider's time.
///
/// Deadlines are in the provider's time, so that every machine that enforces one agrees on it.
#[derive(Clone)]
pub struct Clock {
    local: Arc<dyn Fn() -> Time + Send + Sync>,
    offset_ms: Arc<AtomicI64>,
    is_checked: Arc<AtomicBool>,
}

impl Clock {
    /// HTTP dates are whole seconds, so a smaller difference is noise.
    const TOLERANCE_MS: i64 = 1500;

    pub fn system() -> Self {
        Self::reading(|| SystemTime::now().into())
    }

    pub fn reading(local: impl Fn() -> Time + Send + Sync + 'static) -> Self {
        Self { local: Arc::new(local), offset_ms: Arc::default(), is_checked: Arc::default() }
    }

    pub fn now(&self) -> Time {
        Time((self.local)().0.saturating_add(self.offset_ms()))
    }

    pub fn offset_ms(&self) -> i64 {
        self.offset_ms.load(Ordering::Relaxed)
    }

    pub fn set_offset_ms(&self, offset_ms: i64) {
        self.offset_ms.store(offset_ms, Ordering::Relaxed);
    }

    /// Accepts an offset that another process has just measured.
    pub fn trust(&self, offset_ms: i64) {
        self.set_offset_ms(offset_ms);
        self.is_checked.store(true, Ordering::Relaxed);
    }

    /// Whether the clock has been compared with a trusted one. If not, it may be wrong by any amount.
    pub fn is_checked(&self) -> bool {
        self.is_checked.load(Ordering::Relaxed)
    }

    /// Corrects the clock from a reading that a trusted clock made at most `age` ago.
    pub fn correct(&self, trusted: Time, age: Duration) {
        self.is_checked.store(true, Ordering::Relaxed);
        let now = self.now();
        let error = now.clamp(trusted, trusted + age).0 - now.0;
        if error.abs() > Self::TOLERANCE_MS {
            self.offset_ms.fetch_add(error, Ordering::Relaxed);
        }
    }

    /// Corrects the clock from the `Date` of a reply that took this long.
    pub fn correct_by_reply(&self, headers: &http::HeaderMap, took: Duration) {
        let date = super::http::header(headers, "date")
            .and_then(|date| httpdate::parse_http_date(date).ok());
        self.correct(date.map_or(self.now(), Into::into), took + secs(1));
    }

    /// Sleeps in short steps, since timers stand still while a laptop sleeps and the clock may be corrected.
    pub async fn sleep_until(&self, moment: Time) {
        while self.now() < moment {
            tokio::time::sleep(moment.since(self.now()).min(Duration::from_secs(5))).await;
        }
    }
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Reads `90s`, `10m`, `2h30m`, `1.5h` or `2d`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let days_are_24_hours = jiff::SpanRelativeTo::days_are_24_hours();
    let span = text.trim().to_lowercase().parse::<jiff::Span>().ok();
    let duration = span.and_then(|span| span.to_duration(days_are_24_hours).ok());
    match duration.and_then(|duration| Duration::try_from(duration).ok()) {
        Some(duration) if duration > LONGEST => {
            Err(format!("`{text}` is longer than the limit of 366 days"))
        }
        Some(duration) if !duration.is_zero() => Ok(duration),
        _ => Err(format!(
            "`{text}` is not a positive duration with a unit; write it like 90s, 10m or 2h30m"
        )),
    }
}

pub fn show_duration(span: Duration) -> String {
    let seconds = span.as_secs_f64().round() as u64;
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, 0, 0..10) => format!("{:.1}s", span.as_secs_f64()),
        (0, 0, s) => format!("{s}s"),
        (0, m, 0) => format!("{m}m"),
        (0, m, s) => format!("{m}m{s:02}s"),
        (h, 0, _) => format!("{h}h"),
        (h, m, _) => format!("{h}h{m:02}m"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::util::property_config;

    #[test]
    fn durations_need_a_unit_and_print_as_they_read() {
        for (text, seconds, shown) in [
            ("90s", 90, "1m30s"),
            ("10m", 600, "10m"),
            ("2h30m", 9000, "2h30m"),
            ("1.5H", 5400, "1h30m"),
            ("2d", 172_800, "48h"),
        ] {
            assert_eq!(parse_duration(text), Ok(secs(seconds)), "{text}");
            assert_eq!(show_duration(secs(seconds)), shown);
        }
        for text in ["", "10", "0s", "-5m", "soon", "400d", "1mo"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(property_config())]

        /// From one hour on, the seconds are not shown.
        #[test]
        fn a_shown_duration_is_parsed_back(
            seconds in prop_oneof![1..70_u64, 1..4000_u64, 1..=LONGEST.as_secs()],
        ) {
            let expected = if seconds < 3600 { seconds } else { seconds - seconds % 60 };
            prop_assert_eq!(parse_duration(&show_duration(secs(seconds))), Ok(secs(expected)));
        }
    }

    #[test]
    fn the_clock_moves_only_when_a_reading_proves_it_wrong() {
        let clock = Clock::reading(|| Time(100_000));
        clock.correct(Time(99_000), secs(0));
        clock.correct(Time(70_000), secs(40));
        assert_eq!(clock.now(), Time(100_000));
        clock.correct(Time(400_000), secs(1));
        assert_eq!(clock.now(), Time(400_000));
        clock.correct(Time(10_000), secs(1));
        assert_eq!(clock.now(), Time(11_000));
    }
}
