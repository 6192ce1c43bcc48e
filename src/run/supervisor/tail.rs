//! Copies a pod's log to this machine while a command runs there.

use crate::protocol::log::{CHUNK, Decoder, Log};
use crate::protocol::{End, Link, LinkError, Progress, Status};
use crate::run::{Event, RunHandle};
use crate::util::lock;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::sleep;

/// Copies a pod's log to this machine and shows it.
pub struct Tail<'a> {
    handle: &'a RunHandle,
    number: u32,
    link: &'a Link,
    log: Arc<Log>,
    decoder: Decoder,
    last: Option<Status>,
}

impl<'a> Tail<'a> {
    /// Starts after the part of the log that this machine already has.
    pub fn new(handle: &'a RunHandle, number: u32, link: &'a Link) -> Self {
        let log = handle.local.log(number);
        let mut decoder = Decoder::default();
        decoder.catch_up(&log, |_, _| {});
        Self { handle, number, link, log, decoder, last: None }
    }

    async fn poll(&mut self, waits: bool) -> Result<Status, LinkError> {
        let seen = self.last.as_ref().map(|status| status.revision).filter(|_| waits);
        let (status, records) = self.link.status(seen, Some(self.decoder.offset)).await?;
        let mut records = Vec::from(records);
        self.handle.local.redactor().mask_in_place(&mut records);
        self.log.append(&records);
        self.decoder.feed(&records, |stream, data| {
            self.handle.reporter.report(Event::Output(stream, data))
        });
        *lock(&self.handle.shown) = (self.number, self.decoder.offset);
        self.take_findings(&status);
        if waits
            && !records.is_empty()
            && (records.len() as u64) < CHUNK
            && status.revision == seen.unwrap_or(u64::MAX)
        {
            // One call for each line would be a heavy load on the proxy.
            sleep(Duration::from_millis(50)).await;
        }
        Ok(self.last.insert(status).clone())
    }

    fn take_findings(&self, status: &Status) {
        let handle = self.handle;
        let run = handle.run();
        let new = run.priced(
            self.number,
            status.findings.get(run.attempt(self.number).findings.len()..).unwrap_or_default(),
        );
        let is_final = matches!(status.job, Progress::Ended(_)) && status.usage.samples > 0;
        if !new.is_empty()
            || is_final && run.attempt(self.number).usage.as_ref() != Some(&status.usage)
        {
            handle.update_attempt(self.number, |attempt| {
                attempt.findings.extend(new.clone());
                attempt.usage = Some(status.usage.clone());
            });
        }
        for finding in &new {
            handle.warn(&finding.message);
        }
    }

    pub async fn until<T>(&mut self, test: impl Fn(&Status) -> Option<T>) -> Result<T, LinkError> {
        let mut waits = false;
        loop {
            if let Some(found) = test(&self.poll(waits).await?) {
                return Ok(found);
            }
            waits = true;
        }
    }

    pub async fn until_ended(
        &mut self,
        progress: impl Fn(&Status) -> Progress,
    ) -> Result<End, LinkError> {
        self.until(|status| match progress(status) {
            Progress::Running => None,
            Progress::Ended(end) => Some(Ok(end)),
            Progress::NotStarted => Some(Err(LinkError::NoAgent)),
        })
        .await?
    }

    /// Downloads the log up to the size that the last status reported.
    pub async fn drain(&mut self) -> Result<(), LinkError> {
        let size = self.last.as_ref().map_or(0, |status| status.log_size);
        while self.decoder.offset < size {
            let before = self.decoder.offset;
            if self.poll(false).await.map(|_| self.decoder.offset)? == before {
                break;
            }
        }
        Ok(())
    }
}
