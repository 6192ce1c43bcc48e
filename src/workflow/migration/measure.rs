//! Reads the metrics of a run, a log or a metrics file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::compare::{Metric, Reader, Readings, Sample};
use crate::ledger::{Attempt, Run, State};
use crate::protocol::log::{Decoder, Log, Stream};
use crate::run::Client;
use crate::run::collector::Manifest;
use crate::run::outputs::SIMULATED_FILE;
use crate::transfer::{Disk, Durability, place_of};
use crate::util::{Failure, OrFail, Result, lines, text};

fn read_file<'a>(path: &Path, metrics: impl IntoIterator<Item = &'a Metric>) -> Result<Readings> {
    let mut reader = Reader::new(metrics)?;
    let what = format!("could not read {}", path.display());
    std::fs::File::open(path)
        .and_then(|file| lines::stream(file, |data| reader.feed(data)))
        .or_fail(&what, "name a log, or a CSV or JSON-lines file")?;
    reader.finish().or_fail(&what, "correct that row")
}

/// Reads one sample from each source, which is a file if one of that name exists, and otherwise a run.
pub fn samples(client: &Client, sources: &[String], metrics: &[Metric]) -> Result<Vec<Sample>> {
    let read = |source: &String| {
        if Path::new(source).exists() {
            return file(Path::new(source), metrics);
        }
        let neither = |failure: Failure| Failure {
            message: format!("there is no file {}, and {}", text::excerpt(source), failure.message),
            ..failure
        };
        run(&client.ledger()?.find(source).map_err(neither)?, client, metrics)
    };
    let samples: Vec<Sample> = sources.iter().map(read).collect::<Result<_>>()?;
    for (index, sample) in samples.iter().enumerate() {
        if samples[..index].iter().any(|other| other.source == sample.source) {
            return Err(Failure::input(
                format!("{} is named twice, which would hide the noise", sample.source),
                "name each repeat once",
            ));
        }
    }
    Ok(samples)
}

fn file(path: &Path, metrics: &[Metric]) -> Result<Sample> {
    let readings = read_file(path, metrics)?;
    let is_marked = path
        .canonicalize()
        .is_ok_and(|path| path.ancestors().any(|folder| folder.join(SIMULATED_FILE).exists()));
    Ok(Sample {
        source: path.display().to_string(),
        simulated: is_marked || readings.says_simulated,
        readings,
        ..Sample::default()
    })
}

/// The file that the run's job wrote under this name. The folder may since have been used by another run.
fn find_output(
    client: &Client,
    run: &Run,
    attempt: &Attempt,
    name: &str,
) -> Result<Option<PathBuf>> {
    let not_its_own = |why: String| {
        Failure::input(
            format!("{name} in {} {why}", run.outputs_dir.display()),
            format!(
                "`gpudeploy pull {} --into DIR` downloads it again if the run has a store; or name the file itself",
                run.id
            ),
        )
    };
    if let Some(manifest) = Manifest::of_folder(&client.home.run_dir(&run.id)) {
        let entry =
            manifest.files.iter().find(|entry| entry.path == name && attempt.has_written(entry));
        let changed =
            || not_its_own(format!("is no longer the file that run {} downloaded", run.id));
        return entry.map(|entry| manifest.locate(entry).ok_or_else(changed)).transpose();
    }
    // An earlier release recorded no digests.
    let here =
        Disk::new(&run.outputs_dir, Durability::None).list_now(&[name.into()]).unwrap_or_default();
    if !here.entries.iter().any(|entry| attempt.has_written(entry)) {
        return Ok(None);
    }
    let in_same_folder =
        client.ledger()?.runs_where("$.outputs_dir", &run.outputs_dir.to_string_lossy())?;
    match in_same_folder
        .iter()
        .find(|other| other.has_started_job())
        .filter(|newest| newest.id != run.id)
    {
        Some(other) => Err(not_its_own(format!(
            "may be from run {}, which used that folder after run {}",
            other.id, run.id
        ))),
        None => Ok(Some(run.outputs_dir.join(name))),
    }
}

/// Reads the metrics of a run that succeeded, from its log and its outputs.
pub fn run(run: &Run, client: &Client, metrics: &[Metric]) -> Result<Sample> {
    let Some(attempt) = run.finished().filter(|_| run.state == State::Succeeded) else {
        let message =
            format!("run {} has no job that succeeded: it is {}", run.id, run.state.word());
        return Err(Failure::input(
            message,
            "name another, or wait for it with `gpudeploy attach`",
        ));
    };
    // Stdout and stderr are read separately. If both have a metric, the value on stdout counts.
    let from_log = || metrics.iter().filter(|metric| metric.file.is_none());
    let mut readers = [Reader::new(from_log())?, Reader::new(from_log())?];
    let mut decoder = Decoder::default();
    decoder.offset = attempt.job_log_from;
    let log = Log::open(&client.home.run_dir(&run.id).join(format!("log-{}", attempt.number)));
    decoder.catch_up(&log, |stream, data| readers[usize::from(stream == Stream::Out)].feed(data));
    let mut readings = Readings::default();
    for reader in readers {
        readings.merge(reader.finish().or_fail(
            format_args!("could not read the log of run {}", run.id),
            "give the metric a pattern",
        )?);
    }
    for name in metrics.iter().filter_map(|metric| metric.file.as_ref()).collect::<BTreeSet<_>>() {
        if let Some(path) = find_output(client, run, attempt, &place_of(name))? {
            readings.merge(read_file(
                &path,
                metrics.iter().filter(|metric| metric.file.as_ref() == Some(name)),
            )?);
        }
    }
    // A job that resumed from a checkpoint did only part of its work on the last pod.
    let is_whole = run.attempts.iter().filter(|attempt| attempt.has_started_job()).count() == 1;
    readings.seconds = attempt.end.filter(|_| is_whole).map(|end| end.took.as_secs_f64());
    let identity = &run.job.identity;
    Ok(Sample {
        source: format!("run {}", run.id),
        readings,
        gpu: Some(attempt.candidate.gpu.clone()),
        usd_per_hour: Some(attempt.rate - run.job.disk_usd_per_hour).filter(|price| price.0 > 0),
        simulated: run.simulated,
        setup: vec![
            (
                "program",
                format!(
                    "{} {}",
                    identity.program,
                    attempt.program_digest.as_deref().unwrap_or_default()
                ),
            ),
            ("image", attempt.candidate.image.clone()),
            ("inputs", identity.inputs.clone()),
        ],
    })
}
