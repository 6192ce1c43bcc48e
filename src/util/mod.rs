//! What every other module may use: errors, units, time, text files and our own folders.

pub mod backoff;
mod cause;
pub mod debug_log;
pub mod failure;
pub mod home;
pub mod http;
pub mod lines;
pub mod money;
pub mod named;
pub mod os;
pub mod process;
pub mod redact;
pub mod server;
pub mod text;
pub mod threads;
pub mod time;
pub mod tls;
pub mod typed;

pub use backoff::Backoff;
pub use cause::{Cause, FaultOf};
pub use failure::{Exit, Failure, OrFail, Result};
pub use home::Home;
pub use money::Usd;
pub use time::{Clock, Time};

/// Implements serde through `Display` and `FromStr`, so that files and flags share one spelling.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(
                &self,
                serializer: S,
            ) -> std::result::Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(
                deserializer: D,
            ) -> std::result::Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;

/// Locks a mutex even after a panic elsewhere: terminating a pod matters more than a clean state.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The middle value, or the upper one of the two in the middle.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// Lower-case hex from the system's random source.
pub fn random_hex(bytes: usize) -> String {
    let mut buffer = vec![0; bytes];
    getrandom::fill(&mut buffer).expect("the system has a random source");
    hex::encode(buffer)
}

pub fn sha256_hex(data: impl AsRef<[u8]>) -> String {
    use sha2::Digest;
    hex::encode(sha2::Sha256::digest(data))
}

/// A variable's value without surrounding space; an empty one counts as unset.
pub fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The settings of every property test: few cases, and the same ones on each run.
#[cfg(test)]
pub fn property_config() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
