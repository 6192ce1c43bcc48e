//! A job's output, read by offset so that a reconnect loses and repeats nothing.
//!
//! It is a series of records: 1 for stdout or 2 for stderr, a little-endian u32 length, and that many bytes.

use std::collections::VecDeque;
use std::fs::File;
use std::path::Path;
use std::sync::Mutex;

use indicatif::HumanBytes;
use tokio::sync::watch;

use crate::util::lock;
use crate::util::os::{self, FileExt};

/// The most that one read returns, unless more is asked for.
pub const CHUNK: u64 = 1 << 20;
pub const LARGEST_CHUNK: u64 = 16 << 20;
/// The most bytes to keep in memory once the disk is full, so that the job's error about that still arrives.
const MAX_IN_MEMORY: usize = 64 << 20;
const RECORD_HEADER: usize = 5;
/// How much of its end is kept of output that is over a log's limit.
const KEPT_END: usize = 1 << 20;

/// The stream that output came from: stdout or stderr.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Out = 1,
    Err = 2,
}

#[derive(Default)]
struct Backing {
    file: Option<File>,
    on_disk: u64,
    overflow: Vec<u8>,
}

/// The latest output that did not fit under the limit, and how many bytes before it were dropped.
#[derive(Default)]
struct HeldBack {
    records: VecDeque<Vec<u8>>,
    bytes: usize,
    dropped: u64,
}

fn record(stream: Stream, data: &[u8]) -> Vec<u8> {
    [&[stream as u8][..], &(data.len() as u32).to_le_bytes(), data].concat()
}

/// The output of a job or command. It is kept in a file, or in memory if that cannot be written.
#[derive(Default)]
pub struct Log {
    backing: Mutex<Backing>,
    size: watch::Sender<u64>,
    limit: Option<u64>,
    held_back: Mutex<Option<HeldBack>>,
}

impl Log {
    /// Continues the file if there is one. A file that cannot be opened leaves a log in memory.
    pub fn open(path: &Path) -> Self {
        let file =
            os::private().read(true).write(true).create(true).truncate(false).open(path).ok();
        let on_disk = file
            .as_ref()
            .and_then(|file| file.metadata().ok())
            .map_or(0, |metadata| metadata.len());
        Self {
            backing: Mutex::new(Backing { file, on_disk, overflow: Vec::new() }),
            size: watch::Sender::new(on_disk),
            ..Self::default()
        }
    }

    /// Past this size, only the end of a command's output is kept. It is added by [`Self::flush`].
    pub fn with_limit(self, limit: Option<u64>) -> Self {
        Self { limit, ..self }
    }

    pub fn size(&self) -> u64 {
        *self.size.borrow()
    }

    pub async fn grown_past(&self, offset: u64) {
        let _ = self.size.subscribe().wait_for(|size| *size > offset).await;
    }

    pub fn write(&self, stream: Stream, data: &[u8]) {
        if data.is_empty() {
            return;
        }
        let Some(limit) = self.limit.filter(|limit| self.size() >= *limit) else {
            return self.append(&record(stream, data));
        };
        let mut held_back = lock(&self.held_back);
        let held = held_back.get_or_insert_with(|| {
self.note(&format!("the log has reached its limit of {}; the end of the output follows when the command has ended", HumanBytes(limit)));
HeldBack::default()
});
        held.records.push_back(record(stream, data));
        held.bytes += data.len() + RECORD_HEADER;
        while held.bytes > KEPT_END
            && let Some(oldest) = held.records.pop_front()
        {
            held.bytes -= oldest.len();
            held.dropped += (oldest.len() - RECORD_HEADER) as u64;
        }
    }

    /// Adds a line of gpudeploy's own, whatever the limit.
    pub fn note(&self, message: &str) {
        self.append(&record(Stream::Err, format!("gpudeploy: {message}\n").as_bytes()));
    }

    /// Adds the output that the limit has held back.
    pub fn flush(&self) {
        let Some(held) = lock(&self.held_back).take() else { return };
        if held.dropped > 0 {
            self.note(&format!("{} of output are left out here", HumanBytes(held.dropped)));
        }
        self.append(&held.records.into_iter().flatten().collect::<Vec<u8>>());
    }

    /// Adds bytes that are already records, or part of them.
    pub fn append(&self, records: &[u8]) {
        let mut backing = lock(&self.backing);
        let file = backing.file.as_ref().filter(|_| backing.overflow.is_empty());
        if file.is_some_and(|file| file.write_all_at(records, backing.on_disk).is_ok()) {
            backing.on_disk += records.len() as u64;
        } else if backing.overflow.len() < MAX_IN_MEMORY {
            backing.overflow.extend_from_slice(records);
        }
        self.size.send_replace(backing.on_disk + backing.overflow.len() as u64);
    }

    pub fn read(&self, offset: u64) -> Vec<u8> {
        self.read_up_to(offset, CHUNK)
    }

    pub fn read_up_to(&self, offset: u64, most: u64) -> Vec<u8> {
        let most = most.min(LARGEST_CHUNK);
        let backing = lock(&self.backing);
        match (&backing.file, offset.checked_sub(backing.on_disk)) {
            (_, Some(past)) => {
                let rest = backing.overflow.get(past as usize..).unwrap_or_default();
                rest[..rest.len().min(most as usize)].to_vec()
            }
            (Some(file), None) => {
                let mut data = vec![0; most.min(backing.on_disk - offset) as usize];
                file.read_exact_at(&mut data, offset).map(|()| data).unwrap_or_default()
            }
            (None, None) => Vec::new(),
        }
    }
}

/// A parser that turns records back into output, wherever the reads cut them.
#[derive(Default)]
pub struct Decoder {
    header: Vec<u8>,
    /// The bytes of the current record that have not arrived yet.
    left: usize,
    /// How much of the log it has been fed.
    pub offset: u64,
}

impl Decoder {
    pub fn feed(&mut self, mut records: &[u8], mut emit: impl FnMut(Stream, &[u8])) {
        self.offset += records.len() as u64;
        while !records.is_empty() {
            if self.header.len() < RECORD_HEADER {
                let (part, rest) =
                    records.split_at(records.len().min(RECORD_HEADER - self.header.len()));
                self.header.extend_from_slice(part);
                self.left = self.header[1..].try_into().map_or(0, u32::from_le_bytes) as usize;
                records = rest;
                continue;
            }
            let (data, rest) = records.split_at(records.len().min(self.left));
            emit(if self.header[0] == Stream::Err as u8 { Stream::Err } else { Stream::Out }, data);
            self.left -= data.len();
            records = rest;
            if self.left == 0 {
                self.header.clear();
            }
        }
    }

    /// A decoder that has been fed the first `offset` bytes of `log`.
    pub fn at(log: &Log, offset: u64) -> Self {
        let mut decoder = Self::default();
        loop {
            let mut records = log.read(decoder.offset);
            records.truncate((offset - decoder.offset) as usize);
            if records.is_empty() {
                return decoder;
            }
            decoder.feed(&records, |_, _| {});
        }
    }

    /// Feeds all that `log` has beyond what was already fed.
    pub fn catch_up(&mut self, log: &Log, mut emit: impl FnMut(Stream, &[u8])) {
        loop {
            let records = log.read(self.offset);
            if records.is_empty() {
                return;
            }
            self.feed(&records, &mut emit);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::Config;

    use super::*;

    #[test]
    fn output_survives_any_cut_and_a_disk_that_takes_nothing() {
        let log = Log::open(Path::new("/dev/full"));
        log.write(Stream::Out, b"one\n");
        log.write(Stream::Err, b"No space left on device\n");
        log.write(Stream::Out, b"two");
        for size in 1..50 {
            let mut decoder = Decoder::default();
            let mut streams = [vec![], vec![]];
            for part in log.read(0).chunks(size) {
                decoder.feed(part, |stream, data| {
                    streams[stream as usize - 1].extend_from_slice(data)
                });
            }
            assert_eq!(
                streams,
                [b"one\ntwo".to_vec(), b"No space left on device\n".to_vec()],
                "reads of {size}"
            );
        }
    }

    #[test]
    fn past_its_limit_a_log_keeps_only_the_end() {
        let log = Log::default().with_limit(Some(1000));
        log.write(Stream::Out, b"first\n");
        for _ in 0..100 {
            log.write(Stream::Out, &[b'x'; 50_000]);
        }
        log.write(Stream::Err, b"last\n");
        log.flush();
        let mut text = String::new();
        Decoder::default().catch_up(&log, |_, data| text += str::from_utf8(data).unwrap());
        assert!(
            text.starts_with("first\n")
                && text.ends_with("last\n")
                && text.contains("3.77 MiB of output are left out")
        );
        assert!(log.size() < 1_200_000);
    }

    proptest! {
        #![proptest_config(Config { cases: 64, ..crate::util::property_config() })]

        #[test]
        fn the_decoder_returns_what_was_written_however_the_log_is_cut(
            writes in vec((any::<bool>(), vec(any::<u8>(), 0..300)), 0..12),
            read_sizes in vec(1_usize..40, 1..8),
        ) {
            let log = Log::default();
            let mut written = Vec::new();
            for (is_stderr, data) in writes {
                let stream = if is_stderr { Stream::Err } else { Stream::Out };
                log.write(stream, &data);
                written.extend(data.into_iter().map(|byte| (stream, byte)));
            }
            let mut decoder = Decoder::default();
            let mut decoded = Vec::new();
            for size in read_sizes.into_iter().cycle() {
                let mut part = log.read(decoder.offset);
                if part.is_empty() {
                    break;
                }
                part.truncate(size);
                decoder.feed(&part, |stream, data| {
                    decoded.extend(data.iter().map(|byte| (stream, *byte)));
                });
            }
            prop_assert_eq!(decoded, written);
        }
    }
}
