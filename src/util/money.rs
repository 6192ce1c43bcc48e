//! Dollars, held as whole millionths so that sums are exact.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const MICROS: f64 = 1e6;
const HOUR_MS: i128 = 3_600_000;
const MOST_DOLLARS: f64 = 1e9;

/// An amount of US dollars, or a rate per hour, in millionths of a dollar.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Usd(pub i64);

impl Usd {
    pub const ZERO: Self = Self(0);

    pub fn from_dollars(dollars: f64) -> Self {
        Self((dollars.clamp(-MOST_DOLLARS, MOST_DOLLARS) * MICROS).round() as i64)
    }

    pub fn dollars(self) -> f64 {
        self.0 as f64 / MICROS
    }

    /// What this hourly rate costs over `span`.
    pub fn over(self, span: Duration) -> Self {
        Self((i128::from(self.0) * span.as_millis() as i128 / HOUR_MS) as i64)
    }

    /// How long this amount lasts at an hourly rate; `None` when the rate is zero.
    pub fn lasts(self, rate: Self) -> Option<Duration> {
        let millis =
            (i128::from(self.0.max(0)) * HOUR_MS).checked_div(i128::from(rate.0.max(0)))?;
        Some(Duration::from_millis(u64::try_from(millis).unwrap_or(u64::MAX)))
    }
}

impl std::ops::Add for Usd {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl std::ops::Sub for Usd {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl std::ops::Mul<u32> for Usd {
    type Output = Self;
    fn mul(self, count: u32) -> Self {
        Self(self.0.saturating_mul(count.into()))
    }
}

impl std::iter::Sum for Usd {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, |total, amount| total + amount)
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = if (1..10_000).contains(&self.0) { 4 } else { 2 };
        f.pad(&format!("${:.digits$}", self.dollars()))
    }
}

/// Reads a positive amount as a user types it.
impl FromStr for Usd {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().trim_start_matches('$').trim().parse::<f64>() {
            Ok(dollars) if dollars > 0.0 && dollars <= MOST_DOLLARS => {
                Ok(Self::from_dollars(dollars).max(Self(1)))
            }
            _ => Err(format!(
                "`{text}` is not a positive amount of dollars; write it like 5, 0.15 or $5"
            )),
        }
    }
}

impl Serialize for Usd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.dollars())
    }
}

impl<'de> Deserialize<'de> for Usd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        f64::deserialize(deserializer).map(Self::from_dollars)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_read_as_people_type_them() {
        for (text, micros) in [
            ("5", 5_000_000),
            ("0.15", 150_000),
            ("$5", 5_000_000),
            (" $ 1.20", 1_200_000),
            ("1e-9", 1),
        ] {
            assert_eq!(text.parse(), Ok(Usd(micros)), "{text}");
        }
        for text in ["", "0", "-1", "NaN", "inf", "1,20", "five", "1e30"] {
            assert!(text.parse::<Usd>().is_err(), "{text}");
        }
    }

    #[test]
    fn rates_and_time_convert_both_ways() {
        let rate = Usd::from_dollars(3.0);
        assert_eq!(Usd::from_dollars(5.0).lasts(rate), Some(Duration::from_secs(6000)));
        assert_eq!(rate.over(Duration::from_secs(6000)), Usd::from_dollars(5.0));
        assert_eq!(Usd(-5).lasts(rate), Some(Duration::ZERO));
        assert_eq!(rate.lasts(Usd::ZERO), None);
    }
}
