//! Measures how fast a link or a store takes data, and estimates how long a copy will take.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::Instant;

use super::LARGEST_BATCH;
use super::copy::WORKERS;

const FIRST_SAMPLE: u64 = 64 << 10;
/// In a round of this length, the round trip matters little.
const LONG_ENOUGH: Duration = Duration::from_millis(700);
/// How often a rate is measured again.
pub const REMEASURE_EVERY: Duration = Duration::from_secs(600);
/// Links vary, and digests take time too.
const MARGIN: f64 = 1.3;
const SECONDS_PER_FILE: f64 = 0.001;

/// Random-looking bytes, which nothing on the way can compress.
pub fn sample(len: u64) -> Bytes {
    let mut data = vec![0; len as usize];
    blake3::Hasher::new().finalize_xof().fill(&mut data);
    data.into()
}

/// Returns bytes per second, from ever larger rounds of parallel calls. `send` takes the call's number within its
/// round and a size, and returns whether that many bytes got through. At most 21 MiB are moved.
pub async fn measure<F: Future<Output = bool>>(send: impl Fn(usize, u64) -> F) -> Option<f64> {
    let mut rate = None;
    let mut len = FIRST_SAMPLE;
    while len <= LARGEST_BATCH {
        let started = Instant::now();
        if join_all((0..WORKERS).map(|number| send(number, len))).await.contains(&false) {
            break;
        }
        let took = started.elapsed().max(Duration::from_millis(1));
        rate = Some((len * WORKERS as u64) as f64 / took.as_secs_f64());
        if took >= LONG_ENOUGH {
            break;
        }
        len *= 4;
    }
    rate
}

/// A careful estimate of the time to copy one file.
pub fn time_to_copy(bytes: u64, bytes_per_second: f64) -> Duration {
    Duration::from_secs_f64(MARGIN * bytes as f64 / bytes_per_second.max(1.0) + SECONDS_PER_FILE)
}
