//! Reads the scalars in TensorBoard's event files.
//!
//! A file is a series of records: a length, its checksum, an `Event` message, and its checksum. The fields'
//! numbers are those of `event.proto`, `summary.proto` and `tensor.proto` in TensorBoard's `compat/proto`.

use std::collections::HashMap;
use std::io::{self, Read};

use prost::Message;

use super::metric::Metric;
use super::names;
use super::quantity::Quantity;
use super::readings::Readings;
use super::recorder::{Field, Recorder, shortened};

pub const HEADER_SIZE: usize = 12;
/// A larger record holds an image or a graph, and is skipped.
const LARGEST_RECORD: u64 = 4 << 20;
const MOST_TAGS: usize = 10_000;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, boxed, tag = "8")]
    tensor: Option<Box<Tensor>>,
}

#[derive(Message)]
struct Tensor {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(bytes = "vec", tag = "4")]
    content: Vec<u8>,
    #[prost(float, repeated, tag = "5")]
    floats: Vec<f32>,
    #[prost(double, repeated, tag = "6")]
    doubles: Vec<f64>,
    #[prost(int32, repeated, tag = "7")]
    ints: Vec<i32>,
    #[prost(int64, repeated, tag = "10")]
    longs: Vec<i64>,
}

/// The number that was meant: 0.1, and not 0.10000000149.
fn widened(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}

impl Tensor {
    /// `None` unless it holds one number.
    fn scalar(&self) -> Option<f64> {
        let content = &self.content[..];
        match (self.dtype, &self.floats[..], &self.doubles[..], &self.ints[..], &self.longs[..]) {
            (1, [value], ..) => Some(widened(*value)),
            (2, _, [value], ..) => Some(*value),
            (3, _, _, [value], _) => Some((*value).into()),
            (9, .., [value]) => Some(*value as f64),
            (1, ..) => Some(widened(f32::from_le_bytes(content.try_into().ok()?))),
            (2, ..) => Some(f64::from_le_bytes(content.try_into().ok()?)),
            (3, ..) => Some(i32::from_le_bytes(content.try_into().ok()?).into()),
            (9, ..) => Some(i64::from_le_bytes(content.try_into().ok()?) as f64),
            _ => None,
        }
    }
}

fn checksum(data: &[u8]) -> [u8; 4] {
    let crc = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, data) as u32;
    crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// The length of the record that starts with these bytes. `None` if none does, as in a file of text.
pub fn record_length(header: &[u8]) -> Option<u64> {
    let (length, sum) = header.split_first_chunk::<8>()?;
    (checksum(length) == sum).then(|| u64::from_le_bytes(*length))
}

/// Reads the event files of one run, oldest first.
pub struct EventReader {
    recorder: Recorder,
    /// The folder that each stage's tag came from.
    folders: HashMap<(String, String), String>,
    /// The times of the first and the last event in each file.
    spans: Vec<(f64, f64)>,
}

impl EventReader {
    pub fn new<'a>(metrics: impl IntoIterator<Item = &'a Metric>) -> Self {
        Self { recorder: Recorder::new(metrics), folders: HashMap::new(), spans: Vec::new() }
    }

    /// Reads one file. `path` is its place among the run's files, with `/` between its parts.
    pub fn read(&mut self, path: &str, mut source: impl Read) -> io::Result<()> {
        let folder = path.rsplit_once('/').map_or("", |(folder, _)| folder);
        // Keras writes the same tags into the folders `train` and `validation`.
        let last_words = names::words(folder.rsplit('/').next().unwrap_or_default());
        let stage =
            last_words.last().and_then(|word| names::held_out_stage(word)).unwrap_or_default();
        let mut span: Option<(f64, f64)> = None;
        let mut offset = 0;
        let mut data = Vec::new();
        let is_whole = loop {
            data.clear();
            source.by_ref().take(HEADER_SIZE as u64).read_to_end(&mut data)?;
            // A crash can leave zeros where the last records were to go.
            if data.len() < HEADER_SIZE || data.iter().all(|byte| *byte == 0) {
                break data.is_empty();
            }
            let damaged = || io::Error::other(format!("the record at byte {offset} is damaged"));
            let length = record_length(&data).ok_or_else(damaged)?;
            let mut body = source.by_ref().take(length.saturating_add(4));
            data.clear();
            if length > LARGEST_RECORD {
                io::copy(&mut body, &mut io::sink())?;
            } else {
                body.read_to_end(&mut data)?;
            }
            if body.limit() > 0 {
                break false;
            }
            if let Some((message, sum)) = data.split_last_chunk::<4>() {
                let event = (checksum(message) == *sum).then(|| Event::decode(message).ok());
                let event = event.flatten().ok_or_else(damaged)?;
                span = Some((span.map_or(event.wall_time, |span| span.0), event.wall_time));
                self.record(event, folder, stage)?;
            }
            offset += HEADER_SIZE as u64 + length + 4;
        };
        self.spans.extend(span.filter(|(first, last)| *first > 0.0 && first <= last));
        if !is_whole {
            let name = crate::util::text::excerpt(path);
            self.recorder
                .found
                .gaps
                .push(format!("{name} is cut short, so its last values are missing"));
        }
        Ok(())
    }

    fn record(&mut self, event: Event, folder: &str, stage: &str) -> io::Result<()> {
        self.recorder.position.step = Some(event.step as f64);
        for Value { tag, simple_value, tensor } in
            event.summary.into_iter().flat_map(|all| all.values)
        {
            let value = simple_value.map(widened).or_else(|| tensor?.scalar());
            let Some(value) = value.filter(|_| !tag.starts_with("_hparams_") && tag != "hp_metric")
            else {
                continue;
            };
            let tag = shortened(&tag);
            if self.folders.len() < MOST_TAGS {
                let first =
                    self.folders.entry((stage.into(), tag.into())).or_insert_with(|| folder.into());
                if first != folder {
                    let words = format!(
                        "`{first}` and `{folder}` both have `{tag}`, so they are different runs"
                    );
                    return Err(io::Error::other(crate::util::text::excerpt(&words)));
                }
            }
            let stage = if names::is_held_out(tag) { "" } else { stage };
            self.recorder.record(Field {
                stage: stage.into(),
                ..Field::new(tag, Quantity::plain(value), tag)
            });
        }
        Ok(())
    }

    /// Unless a scalar gives the run's time, that is the time in which any of the files was being written.
    pub fn finish(mut self) -> Readings {
        let mut found = self.recorder.finish();
        self.spans.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut end = f64::MIN;
        let parts = self.spans.iter().map(|&(first, last)| {
            let start = first.max(end);
            end = end.max(last);
            end - start
        });
        let seconds: f64 = parts.sum();
        // A file that is cut short would make the run look faster.
        let is_known = found.gaps.is_empty() && seconds > 0.0 && seconds.is_finite();
        found.seconds = found.seconds.or(is_known.then_some(seconds));
        found
    }
}
