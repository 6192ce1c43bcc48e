//! The simulated job: it reads an upload, writes a checkpoint at each step, and leaves two outputs.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::sleep;

use super::Container;
use crate::agent::Signal;
use crate::catalog::Traffic;
use crate::protocol::log::{Log, Stream};
use crate::transfer::Digest;
use crate::util::lock;
use crate::util::time::secs;

pub const UPLOAD: &str = "data";
pub const SMALL_OUTPUT: &str = "model";
pub const LARGE_OUTPUT: &str = "optimizer";
pub const CHECKPOINT: &str = "ck";
pub const STEP: &str = "ck/step";
pub const WEIGHTS: &str = "ck/weights";

/// Bytes that differ for each label.
pub fn content(label: impl ToString, size: usize) -> Bytes {
    let mut data = vec![0; size];
    blake3::Hasher::new().update(label.to_string().as_bytes()).finalize_xof().fill(&mut data);
    data.into()
}

impl Container {
    fn write(&self, name: &str, data: impl Into<Bytes>) {
        let data = data.into();
        lock(&self.world.written).insert((name.into(), Digest::of(&data)));
        self.disk.files.set_at(name, data, self.world.epoch.elapsed().as_nanos() as i64);
    }

    /// The weights take a second to write, in place.
    async fn write_checkpoint(&self, step: u32) {
        let weights = content(step, self.world.schedule.sizes.weights);
        self.disk.files.set_open(Some(WEIGHTS));
        self.write(WEIGHTS, weights.slice(..weights.len() / 2));
        sleep(secs(1)).await;
        self.write(WEIGHTS, weights);
        self.write(STEP, step.to_string());
        self.disk.files.set_open(None);
    }

    async fn download_forever(&self) -> i32 {
        let market = self.world.schedule.market.as_ref();
        let Some(rate) = market.map(|market| market.bytes_per_second).filter(|rate| *rate > 0)
        else {
            return std::future::pending().await;
        };
        loop {
            sleep(secs(1) / 2).await;
            self.world.cloud().add_traffic(&self.pod.id, Traffic::inward(rate / 2));
        }
    }

    pub(super) async fn job(
        self: Arc<Self>,
        index: usize,
        log: Arc<Log>,
        mut signals: watch::Receiver<Option<Signal>>,
        exit: watch::Sender<Option<i32>>,
    ) {
        let schedule = &self.world.schedule;
        let execution = lock(&self.world.executions)[index].clone();
        let is_fatal = |signal: &Option<Signal>| {
            *signal == Some(Signal::Kill) || signal.is_some() && !schedule.ignores_sigterm
        };
        let work = async {
            self.write(LARGE_OUTPUT, content(&execution.run, schedule.sizes.large_output));
            for step in execution.first_step + 1..=schedule.job_steps {
                sleep(secs(4)).await;
                if schedule.can_resume {
                    self.write_checkpoint(step).await
                } else {
                    sleep(secs(1)).await
                }
                self.write(SMALL_OUTPUT, "partial");
                log.write(Stream::Out, format!("{step}\n").as_bytes());
            }
            self.write(SMALL_OUTPUT, format!("final {}", execution.run));
        };
        let code = tokio::select! {
            biased;
            _ = signals.wait_for(is_fatal) => 143,
            () = work => schedule.exit_code_of(&execution.run),
            never = self.download_forever() => never,
        };
        self.disk.files.set_open(None);
        let execution = &mut lock(&self.world.executions)[index];
        execution.is_running = false;
        execution.signalled_at = (code == 143).then(|| self.world.cloud().clock.now());
        execution.exited_at = (code != 143).then(|| self.world.cloud().clock.now());
        exit.send_replace(Some(code));
    }
}
