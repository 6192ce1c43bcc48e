//! Has the pod fetch files by itself: the job's inputs, and the uploads that wait in the store.

use indicatif::HumanBytes;

use super::PodSetup;
use crate::checks::StageName;
use crate::protocol::{Fetch, FetchProgress, LinkError, Request};
use crate::run::Event;
use crate::run::supervisor::outcome::AttemptError;
use crate::transfer::DISK_FULL;
use crate::util::{Cause, Exit, Failure, text};

impl PodSetup<'_> {
    /// Shows a fetch's progress until it has ended.
    async fn follow_fetch(
        &self,
        what: Fetch,
        total: u64,
    ) -> Result<(u64, Result<Vec<String>, String>), LinkError> {
        loop {
            let FetchProgress { done, held, result } =
                self.link.ask(Request::Fetch { what: what.clone(), waits: true }).await?;
            match result {
                Some(result) => return Ok((held, result)),
                None => self.handle.reporter.report(Event::Bytes { done, total }),
            }
        }
    }

    /// The inputs then arrive while the uploads do, and while packages install.
    pub async fn start_inputs(&self) -> Result<(), AttemptError> {
        if !self.handle.run().job.on_pod.inputs.is_empty() {
            self.link
                .ask::<FetchProgress>(Request::Fetch { what: Fetch::Inputs, waits: false })
                .await?;
        }
        Ok(())
    }

    /// Waits for the inputs, and puts them in the job's folder. `keeps_existing` is for a pod whose setup has already run.
    pub async fn finish_inputs(&self, keeps_existing: bool) -> Result<(), AttemptError> {
        let run = self.handle.run();
        let inputs = &run.job.on_pod.inputs;
        if inputs.is_empty() {
            return Ok(());
        }
        let step = self.handle.begin(StageName::Inputs);
        let total = inputs.iter().map(|input| input.bytes).sum();
        let failed = |why: String| {
            let next = match why.contains(DISK_FULL) {
                true if run.job.on_pod.cache.is_some() => {
                    "make room on the volume, or leave out --cache"
                }
                true => "raise --disk",
                false => "check that it can be reached from the internet, and run the job again",
            };
            let message = self
                .handle
                .local
                .redactor()
                .mask_text(&format!("the pod could not fetch the input {why}"));
            AttemptError::UserFixable(Failure::new(
                Exit::BadInput,
                Cause::InputFailed,
                message,
                next,
            ))
        };
        let (held, fetched) = self.follow_fetch(Fetch::Inputs, total).await?;
        fetched.map_err(failed)?.iter().for_each(|warning| self.handle.warn(warning));
        self.follow_fetch(Fetch::LinkInputs { keeps_existing }, 0).await?.1.map_err(failed)?;
        let files = text::plural(inputs.iter().map(|input| input.files).sum(), "file");
        step.done(match held {
            0 => format!("{files}, {}", HumanBytes(total)),
            _ if held >= total => format!("{files}, {}, all there already", HumanBytes(total)),
            _ => format!(
                "{files}, {}, of which {} was there already",
                HumanBytes(total),
                HumanBytes(held)
            ),
        });
        Ok(())
    }

    /// Returns false if the uploads are not in the store, or could not be had from there.
    pub async fn fetch_staged_uploads(
        &self,
        except: &[String],
        total: u64,
    ) -> Result<bool, LinkError> {
        let Some(manifest) = self.handle.run().staged_uploads else { return Ok(false) };
        let (_, fetched) =
            self.follow_fetch(Fetch::Uploads { manifest, except: except.to_vec() }, total).await?;
        if let Err(why) = &fetched {
            self.handle.warn(&format!("the pod could not fetch the uploads from the store, so they are sent from here: {why}"));
        }
        Ok(fetched.is_ok())
    }
}
