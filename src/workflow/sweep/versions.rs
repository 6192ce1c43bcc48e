//! Fixes a sweep's files when it starts, so that every combination runs the same version of the job.

use std::collections::HashMap;

use super::grid::Params;
use crate::job::again::Earlier;
use crate::job::command::{arguments, fill, started};
use crate::job::prepare::Prepared;
use crate::job::settings::Settings;
use crate::ledger::Run;
use crate::run::{Client, JobRequest, uploads};
use crate::transfer::Listing;
use crate::util::Result;

/// The job for each set of files that the combinations need. Most sweeps have one.
pub struct FixedJobs(HashMap<Vec<String>, (Prepared, Listing)>);

/// The words that decide which files a combination uploads.
fn files_named(settings: &Settings, params: &Params) -> Vec<String> {
    let mut names: Vec<String> =
        settings.upload.iter().map(|path| fill(path, params, false)).collect();
    for command in [&settings.command, &settings.trial, &settings.setup]
        .into_iter()
        .flatten()
        .map(|text| fill(text, params, true))
    {
        names.extend(started(&command).into_iter().map(|program| program.word.text));
        let arguments = arguments(&command);
        let modules = arguments.windows(2).filter(|pair| pair[0] == "-m").map(|pair| &pair[1]);
        names.extend(
            modules
                .chain(
                    arguments.iter().filter(|word| word.ends_with(".py") || word.ends_with(".sh")),
                )
                .cloned(),
        );
    }
    names
}

impl FixedJobs {
    /// `earlier` are the runs that a resumed sweep has already made. Their files are used again.
    pub async fn new(
        client: &Client,
        request: &JobRequest,
        base: &Prepared,
        combinations: &[Params],
        earlier: &[Run],
    ) -> Result<Self> {
        let mut jobs = HashMap::new();
        let mut has_changed = false;
        for params in combinations {
            let key = files_named(&base.settings, params);
            if jobs.contains_key(&key) {
                continue;
            }
            let mut prepared = request
                .variant(client, base, |settings| {
                    settings.params = params.clone().into_iter().collect()
                })
                .await?;
            let job = &mut prepared.job;
            if let Some(old) = earlier
                .iter()
                .rfind(|run| run.job.upload_manifest.is_some() && run.job.uploads == job.uploads)
            {
                has_changed |= old.job.upload_manifest != job.upload_manifest;
                (job.upload_manifest, job.commit) =
                    (old.job.upload_manifest, old.job.commit.clone());
            }
            let listing = uploads::frozen(&client.home, job)?
                .map(|files| files.manifest.listing())
                .unwrap_or_default();
            jobs.insert(key, (prepared, listing));
        }
        if has_changed {
            client.note("some uploads have changed since the sweep began, and it goes on with them as they were; --fresh starts a new sweep");
        }
        Ok(Self(jobs))
    }

    /// Reads no file.
    pub fn job_for(&self, client: &Client, base: &Prepared, params: &Params) -> Result<Prepared> {
        let (fixed, uploads) = &self.0[&files_named(&base.settings, params)];
        let flags =
            Settings { params: params.clone().into_iter().collect(), ..Settings::default() };
        Earlier { job: &fixed.job, settings: &fixed.settings, binaries: &fixed.binaries, uploads }
            .with_flags(flags, false, &client.catalog)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_parameter_that_names_a_file_makes_another_set_of_files() {
        for (command, upload, differs) in [
            ("python t.py --lr {x}", ".", false),
            ("python t.py", "data/{x}", true),
            ("python {x}.py", ".", true),
            ("./bin/{x} 3", ".", true),
            ("torchrun --standalone -m models.{x}", ".", true),
        ] {
            let settings = Settings {
                command: Some(command.into()),
                upload: vec![upload.into()],
                ..Settings::default()
            };
            let [a, b] = ["a", "b"]
                .map(|value| files_named(&settings, &Params::from([("x".into(), value.into())])));
            assert_eq!(a != b, differs, "{command}");
        }
    }
}
