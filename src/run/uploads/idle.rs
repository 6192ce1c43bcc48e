//! Says before renting how a job's files will travel, and how long its GPU is likely to wait for them.

use std::time::Duration;

use indicatif::HumanBytes;
use serde::Serialize;

use super::STAGED_ABOVE;
use crate::job::{Caps, Job};
use crate::ledger::Ledger;
use crate::resolve::Candidate;
use crate::run::Client;
use crate::transfer::{Entry, Folder, Piece};
use crate::util::time::{secs, show_duration};
use crate::util::{Result, Usd};

/// 10 Mbit/s, a usual home link's rate upwards.
const USUAL_RATE: f64 = 1.25e6;
/// A shorter wait is not worth a line.
const NOTABLE: Duration = secs(10);
const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 32 << 10;

/// The `transfer` object in the JSON of `plan`.
#[derive(Serialize)]
pub struct Forecast {
    upload_bytes: u64,
    input_bytes: u64,
    /// The uploads wait in the store, and the GPU does not wait for them.
    through_store: bool,
    bytes_per_second: f64,
    /// The rate is that of an earlier upload from this machine, and not a guess.
    is_measured: bool,
    idle_seconds: f64,
    idle_cost_usd: Option<Usd>,
}

/// The share of the bytes that is left after compression, from evenly spaced samples.
async fn compressed_share(files: &dyn Folder, entries: &[Entry]) -> f64 {
    let total: u64 = entries.iter().map(|entry| entry.size).sum();
    let mut shares = Vec::new();
    let (mut start, mut next) = (0, 0);
    for entry in entries {
        while next < start + entry.size {
            let offset = (next - start).min(entry.size.saturating_sub(SAMPLE_BYTES));
            let piece = Piece { entry: entry.clone(), offset, len: SAMPLE_BYTES.min(entry.size) };
            let small = files
                .read(&[piece])
                .await
                .ok()
                .and_then(|data| zstd::bulk::compress(&data, 3).ok());
            shares.push(
                small
                    .map_or(1.0, |small| small.len() as f64 / SAMPLE_BYTES.min(entry.size) as f64)
                    .min(1.0),
            );
            next += total.div_ceil(SAMPLES);
        }
        start += entry.size;
    }
    shares.iter().sum::<f64>() / shares.len().max(1) as f64
}

impl Forecast {
    pub async fn of(client: &Client, job: &Job, pod: Option<&Candidate>) -> Result<Self> {
        let files = super::of_job(&client.home, job)?;
        let listing = files.list(&job.upload_names()).await.unwrap_or_default();
        let ledger = Ledger::exists(&client.home).then(|| client.ledger().ok()).flatten();
        let api = job
            .target
            .site
            .backend
            .endpoint(&job.target.site)
            .map(|endpoint| endpoint.api)
            .unwrap_or_default();
        let measured = ledger.and_then(|ledger| ledger.upload_rate(&api));
        let bytes_per_second = measured.unwrap_or(USUAL_RATE);
        let upload_bytes = listing.bytes();
        let through_store = job.goes_through_store() && upload_bytes > STAGED_ABOVE;
        let waits = job.capabilities().is_rented && !through_store;
        let share = if waits && upload_bytes > 1 << 20 {
            compressed_share(&*files, &listing.entries).await
        } else {
            f64::from(waits)
        };
        let idle = Duration::from_secs_f64(upload_bytes as f64 * share / bytes_per_second);
        Ok(Self {
            upload_bytes,
            input_bytes: job.on_pod.inputs.iter().map(|input| input.bytes).sum(),
            through_store,
            bytes_per_second,
            is_measured: measured.is_some(),
            idle_seconds: idle.as_secs_f64().round(),
            idle_cost_usd: pod.map(|pod| job.rate(pod).over(idle)),
        })
    }

    fn idle(&self) -> Duration {
        Duration::from_secs_f64(self.idle_seconds)
    }

    pub fn lines(&self, job: &Job) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(url) = job.bucket.as_ref().map(|url| url.trim_end_matches('/')) {
            let uploads = format!(
                "the uploads ({}) go to {url}/uploads/ before renting, unless they are there, and ",
                HumanBytes(self.upload_bytes)
            );
            lines.push(format!(
                "Store: {}the run's record and results go to {url}/RUN/. The store may bill for storage and traffic.",
                if self.through_store { &uploads } else { "" }
            ));
        }
        if self.idle() >= NOTABLE {
            let rate = format!("{:.0} Mbit/s", (self.bytes_per_second * 8e-6).max(1.0));
            let rate = if self.is_measured {
                format!("this machine's last rate of {rate}")
            } else {
                format!("an assumed {rate}")
            };
            let cheaper = match job.bucket {
                Some(_) => "without --direct, they go to the store before renting",
                None => {
                    "with --store s3://BUCKET/PREFIX they go before renting, and with --input the pod fetches data by itself"
                }
            };
            lines.push(format!(
                "Idle GPU: about {}{} for the uploads, at {rate}. That is avoidable: {cheaper}.",
                show_duration(self.idle()),
                self.idle_cost_usd.map(|cost| format!(" and {cost}")).unwrap_or_default()
            ));
        }
        lines
    }

    /// For an upload that would use up the run's cap.
    pub fn warning(&self, caps: &Caps) -> Option<String> {
        let is_over = caps.max_time.is_some_and(|cap| self.idle() > cap)
            || caps.max_cost.is_some_and(|cap| self.idle_cost_usd > Some(cap));
        (is_over && self.idle() >= NOTABLE).then(|| "at that rate the cap comes before the uploads have arrived, and the job never starts".into())
    }
}

impl Client {
    pub async fn announce_transfer(
        &self,
        job: &Job,
        caps: &Caps,
        pod: Option<&Candidate>,
    ) -> Result<()> {
        let forecast = Forecast::of(self, job, pod).await?;
        forecast.lines(job).iter().for_each(|line| self.say(line));
        forecast.warning(caps).iter().for_each(|warning| self.warn(warning));
        Ok(())
    }
}
