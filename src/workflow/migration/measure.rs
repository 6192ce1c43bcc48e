//! Reads the metrics of a run, a log, a metrics file or TensorBoard's event files.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use crate::compare::events::{self, EventReader};
use crate::compare::{Metric, Reader, Readings, Sample};
use crate::compare::{MetricArgs, choose_metrics};
use crate::diagnose::{self, Diagnosis};
use crate::ledger::report::Report;
use crate::ledger::{Attempt, Run, State};
use crate::protocol::log::{Decoder, Log, Stream};
use crate::run::Client;
use crate::run::collector::Manifest;
use crate::run::outputs::SIMULATED_FILE;
use crate::transfer::{Disk, Durability, place_of};
use crate::util::Time;
use crate::util::{Failure, OrFail, Result, lines, text};

/// Event files are looked for among this many files of a folder.
const MOST_FILES_SEARCHED: usize = 100_000;

/// `also` gets the bytes of a text file too.
fn read_file<'a>(
    path: &Path,
    metrics: impl IntoIterator<Item = &'a Metric>,
    mut also: impl FnMut(&[u8]),
) -> Result<Readings> {
    let what = format!("could not read {}", path.display());
    let next = "name a log, a CSV or JSON-lines file, or TensorBoard's event files";
    if path.is_dir() {
        return read_events(
            &path.display().to_string(),
            event_files_in(path).or_fail(&what, next)?,
            metrics,
        );
    }
    // The file may be a pipe, so it is opened only once.
    let mut file = File::open(path).or_fail(&what, next)?;
    let mut head = Vec::new();
    file.by_ref().take(events::HEADER_SIZE as u64).read_to_end(&mut head).or_fail(&what, next)?;
    let is_events = events::record_length(&head).is_some();
    let source = head.as_slice().chain(file);
    if is_events {
        let mut reader = EventReader::new(metrics);
        reader
            .read("the event file", BufReader::new(source))
            .or_fail(&what, "copy the file again, or name the run's log")?;
        return Ok(reader.finish());
    }
    let mut reader = Reader::new(metrics)?;
    let feed = |data: &[u8]| {
        reader.feed(data);
        also(data);
    };
    lines::stream(source, feed).or_fail(&what, next)?;
    reader.finish().or_fail(&what, "correct that row")
}

fn read_run(run: &Run, attempt: &Attempt, client: &Client, metrics: &[Metric]) -> Result<Readings> {
    // Stdout and stderr are read separately. If both have a metric, the value on stdout counts.
    let from_log = || metrics.iter().filter(|metric| metric.file.is_none());
    let mut readers = [Reader::new(from_log())?, Reader::new(from_log())?];
    let mut decoder = Decoder::default();
    decoder.offset = attempt.job_log_from;
    decoder.catch_up(&log_of(client, run, attempt), |stream, data| {
        readers[usize::from(stream == Stream::Out)].feed(data)
    });
    let mut readings = Readings::default();
    for reader in readers {
        readings.merge(reader.finish().or_fail(
            format_args!("could not read the log of run {}", run.id),
            "give the metric a pattern",
        )?);
    }
    add_outputs(&mut readings, client, run, attempt, metrics)?;
    Ok(readings)
}

fn log_of(client: &Client, run: &Run, attempt: &Attempt) -> Log {
    Log::open(&client.home.run_dir(&run.id).join(format!("log-{}", attempt.number)))
}

/// The error that the job's output ends in. A job can exit with code 0 after one, as through `| tee`.
pub fn last_error(client: &Client, run: &Run, attempt: &Attempt) -> Option<Diagnosis> {
    let mut errors = diagnose::Reader::new(&client.catalog.failures).ok()?;
    let mut decoder = Decoder::default();
    decoder.offset = attempt.job_log_from;
    decoder.catch_up(&log_of(client, run, attempt), |_, data| errors.feed(data));
    errors.last_error()
}

/// The last value of each metric that a run has reported so far. `None` if its log is larger than `most_bytes`.
pub fn last_values(client: &Client, run: &Run, most_bytes: u64) -> Option<BTreeMap<String, f64>> {
    let Some(attempt) = run.attempts.iter().rfind(|attempt| attempt.has_started_job()) else {
        return Some(BTreeMap::new());
    };
    if log_of(client, run, attempt).size() > most_bytes {
        return None;
    }
    let rules = serde_json::from_value(run.job.settings["metrics"].clone()).unwrap_or_default();
    let metrics = choose_metrics(&MetricArgs::default(), &rules).unwrap_or_default();
    Some(
        read_run(run, attempt, client, &metrics)
            .map(|readings| readings.last_values())
            .unwrap_or_default(),
    )
}

/// A run's report with its metrics, unless reading them would keep the user waiting.
pub fn report_with_metrics(client: &Client, run: &Run, now: Time) -> Report {
    Report { metrics: last_values(client, run, 8 << 20), ..run.report(now) }
}

fn is_event_file(name: &str) -> bool {
    name.rsplit('/').next().is_some_and(|last| last.contains("tfevents") && !last.starts_with('.'))
}

/// Each event file under the folder: its name in the folder, and its path.
fn event_files_in(folder: &Path) -> Result<Vec<(String, PathBuf)>, String> {
    let mut files = Vec::new();
    for (count, entry) in
        ignore::WalkBuilder::new(folder).standard_filters(false).build().enumerate()
    {
        let path = entry.map_err(|error| error.to_string())?.into_path();
        let name = path.strip_prefix(folder).unwrap_or(&path).to_string_lossy().replace('\\', "/");
        if count > MOST_FILES_SEARCHED {
            return Err(format!("it has more than {MOST_FILES_SEARCHED} files"));
        } else if is_event_file(&name) && path.is_file() {
            files.push((name, path));
        }
    }
    if files.is_empty() {
        Err("it is a folder with no TensorBoard event file".into())
    } else {
        Ok(files)
    }
}

fn read_events<'a>(
    origin: &str,
    mut files: Vec<(String, PathBuf)>,
    metrics: impl IntoIterator<Item = &'a Metric>,
) -> Result<Readings> {
    // A file's name starts with the time at which it was created.
    files.sort();
    let mut reader = EventReader::new(metrics);
    for (name, path) in files {
        File::open(path).and_then(|file| reader.read(&name, BufReader::new(file))).or_fail(
            format_args!("could not read {} in {origin}", text::excerpt(&name)),
            "name the folder of one run, one event file, or the run's log",
        )?;
    }
    Ok(reader.finish())
}

/// Reads one sample from each source, which is a file if one of that name exists, and otherwise a run.
pub fn samples(client: &Client, sources: &[String], metrics: &[Metric]) -> Result<Vec<Sample>> {
    let read = |source: &String| {
        if Path::new(source).exists() {
            return file(Path::new(source), client, metrics);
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

fn file(path: &Path, client: &Client, metrics: &[Metric]) -> Result<Sample> {
    let mut errors = diagnose::Reader::new(&client.catalog.failures)?;
    let mut readings = read_file(path, metrics, |data| errors.feed(data))?;
    readings.last_error = errors.last_error().map(|found| (found.cause, found.line));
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

/// Reads the event files that the run's job wrote under a folder or a pattern, or anywhere if that is `None`.
fn read_event_outputs<'a>(
    client: &Client,
    run: &Run,
    attempt: &Attempt,
    under: Option<&str>,
    metrics: impl IntoIterator<Item = &'a Metric>,
) -> Result<Readings> {
    let glob =
        under.and_then(|under| globset::Glob::new(under).ok()).map(|glob| glob.compile_matcher());
    let is_wanted = |name: &str| match (under, &glob) {
        (None, _) => true,
        (Some(under), _) if Path::new(name).starts_with(under) => true,
        (_, glob) => glob
            .as_ref()
            .is_some_and(|glob| Path::new(name).ancestors().any(|part| glob.is_match(part))),
    };
    let manifest = Manifest::of_folder(&client.home.run_dir(&run.id)).unwrap_or_default();
    let mut files = Vec::new();
    for entry in
        manifest.files.iter().filter(|entry| is_event_file(&entry.path) && is_wanted(&entry.path))
    {
        files.extend(
            find_output(client, run, attempt, &entry.path)?.map(|path| (entry.path.clone(), path)),
        );
    }
    read_events(&format!("the outputs of run {}", run.id), files, metrics)
}

/// Adds the metrics in the run's outputs to those of its log.
fn add_outputs(
    readings: &mut Readings,
    client: &Client,
    run: &Run,
    attempt: &Attempt,
    metrics: &[Metric],
) -> Result<()> {
    for name in metrics.iter().filter_map(|metric| metric.file.as_ref()).collect::<BTreeSet<_>>() {
        let wanted = metrics.iter().filter(|metric| metric.file.as_ref() == Some(name));
        let found = match find_output(client, run, attempt, &place_of(name))? {
            Some(path) if !path.is_dir() => read_file(&path, wanted, |_| {})?,
            _ => read_event_outputs(client, run, attempt, Some(&place_of(name)), wanted)?,
        };
        readings.files.insert(name.clone(), found);
    }
    if metrics.iter().any(|metric| metric.file.is_none()) {
        // Nobody asked for these files, so one that cannot be read stops nothing.
        match read_event_outputs(client, run, attempt, None, metrics) {
            Ok(events) => readings.fill_from(events),
            Err(failure) => readings.gaps.push(failure.message),
        }
    }
    Ok(())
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
    let mut readings = read_run(run, attempt, client, metrics)?;
    readings.last_error = last_error(client, run, attempt).map(|found| (found.cause, found.line));
    // A job that resumed from a checkpoint did only part of its work on the last pod.
    let is_whole = run.attempts.iter().filter(|attempt| attempt.has_started_job()).count() == 1;
    readings.set_seconds(attempt.end.filter(|_| is_whole).map(|end| end.took.as_secs_f64()));
    let identity = &run.job.identity;
    Ok(Sample {
        source: format!("run {}", run.id),
        readings,
        gpu: Some(attempt.candidate.gpu.clone()),
        usd_per_hour: Some(run.gpu_rate(attempt)).filter(|price| price.0 > 0),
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
