//! Reads logs and tables of any size line by line, in any encoding and with any line ending.

use std::io::{self, Read};

/// A longer line is read in pieces.
pub const LONGEST_LINE: usize = 1 << 20;

/// Passes a file's bytes to `feed` as UTF-8, without the byte order mark.
pub fn stream(source: impl Read, mut feed: impl FnMut(&[u8])) -> io::Result<()> {
    let mut source = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(source);
    let mut buffer = vec![0; 256 << 10];
    let mut is_first = true;
    loop {
        let size = source.read(&mut buffer)?;
        match &buffer[..size] {
            [] => return Ok(()),
            [0x1F, 0x8B, ..] | [0x28, 0xB5, 0x2F, ..] if is_first => {
                return Err(io::Error::other("it is compressed; unpack it first"));
            }
            [b'P', b'K', 3, ..] if is_first => {
                return Err(io::Error::other("it is a workbook or an archive; save it as CSV"));
            }
            data => feed(data),
        }
        is_first = false;
    }
}

/// Cuts a stream into lines. A carriage return ends one too, since a progress bar never writes a newline.
#[derive(Default)]
pub struct Lines {
    unfinished: Vec<u8>,
}

impl Lines {
    /// Calls `line` for each complete line that is not blank, trimmed and without colours.
    pub fn feed(&mut self, mut data: &[u8], mut line: impl FnMut(&str)) {
        while let Some(end) = memchr::memchr2(b'\n', b'\r', data) {
            self.unfinished.extend_from_slice(&data[..end]);
            self.flush(&mut line);
            data = &data[end + 1..];
        }
        self.unfinished.extend_from_slice(data);
        if self.unfinished.len() > LONGEST_LINE {
            self.flush(line);
        }
    }

    /// Gives the last line, if it had no ending.
    pub fn flush(&mut self, mut line: impl FnMut(&str)) {
        let mut text = String::from_utf8_lossy(&self.unfinished);
        if text.contains(['\x1B', '\u{a0}', '\u{feff}']) {
            text = console::strip_ansi_codes(&text).replace(['\u{a0}', '\u{feff}'], " ").into();
        }
        // A tab may stand for an empty cell.
        let trimmed = text.trim_matches([' ', '\x1A']);
        if !trimmed.is_empty() {
            line(trimmed);
        }
        self.unfinished.clear();
    }
}

/// The trimmed cells of one row.
pub fn cells(line: &str, delimiter: u8) -> Vec<String> {
    if !line.contains('"') {
        return line.split(char::from(delimiter)).map(|cell| cell.trim().to_owned()).collect();
    }
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .delimiter(delimiter)
        .buffer_capacity(256)
        .from_reader(line.as_bytes());
    let record = reader.records().next().and_then(Result::ok).unwrap_or_default();
    record.iter().map(|cell| cell.trim().trim_matches('"').to_owned()).collect()
}

/// Reads `0.5`, `0,5`, `1,234.5` and `1.234,5`. `comma_is_decimal` decides what `1,234` means.
pub fn number(text: &str, comma_is_decimal: bool) -> Option<f64> {
    let text = text.trim().replace('−', "-");
    let Some((whole, last)) = text.rsplit_once(',') else { return text.parse().ok() };
    let could_group = last.len() == 3 && !whole.trim_start_matches('-').starts_with('0');
    if last.contains('.')
        || whole.contains(',')
        || could_group && !comma_is_decimal && !whole.contains('.')
    {
        text.replace(',', "").parse().ok()
    } else {
        format!("{}.{last}", whole.replace(['.', ' '], "")).parse().ok()
    }
}
