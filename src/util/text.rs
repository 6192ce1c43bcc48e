//! Reading text files as people save them, and showing text that we did not write.

use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::{Failure, OrFail, Result};

const LARGEST_SETTINGS_FILE: u64 = 4 << 20;

/// Reads a settings file of at most 4 MiB, in UTF-8 or UTF-16, with any line ending.
pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(LARGEST_SETTINGS_FILE + 1).read_to_end(&mut bytes))
        .or_fail(
            format_args!("could not read {}", path.display()),
            "check the path and its permissions",
        )?;
    if bytes.len() as u64 > LARGEST_SETTINGS_FILE {
        return Err(Failure::input(
            format!("{} is over the limit of 4 MiB", path.display()),
            "check that it is the right file",
        ));
    }
    decode(&bytes).or_fail(path.display(), "save the file as UTF-8")
}

/// Decodes UTF-8, or UTF-16 that has a byte order mark. Every line ending becomes `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, has_errors) = encoding_rs::UTF_8.decode(bytes);
    let text = text
        .trim_start_matches('\u{feff}')
        .trim_end_matches('\u{1a}')
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    if has_errors {
        let line = 1 + text.lines().take_while(|line| !line.contains('\u{fffd}')).count();
        return Err(format!("line {line} is not {}", encoding.name()));
    }
    Ok(text)
}

/// Parses TOML. An error gives the line, and the nearest valid key for a mistyped one.
pub fn parse_toml<T: DeserializeOwned>(text: &str, origin: &Path) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = 1 + text.as_bytes()[..start.min(text.len())]
            .iter()
            .filter(|&&byte| byte == b'\n')
            .count();
        let mut quoted = error.message().split('`').skip(1).step_by(2);
        let suggestion = match quoted.next() {
            Some(typed) if error.message().starts_with("unknown") => {
                nearest(typed, quoted, 1).pop()
            }
            _ => None,
        };
        let next = match suggestion {
            Some(key) => format!("did you mean `{key}`?"),
            None if text
                .lines()
                .nth(line - 1)
                .is_some_and(|line| line.contains(['“', '”', '‘', '’', '\u{a0}'])) =>
            {
                "replace its curly quotes or no-break spaces with plain ones".to_owned()
            }
            None => "correct that line".to_owned(),
        };
        Failure::input(
            format!("{}, line {line}: {}", origin.display(), error.message().trim()),
            next,
        )
    })
}

/// The candidates most like `typed`, best first.
pub fn nearest<'a>(
    typed: &str,
    candidates: impl Iterator<Item = &'a str>,
    limit: usize,
) -> Vec<&'a str> {
    let normalize = |text: &str| {
        text.to_lowercase().chars().filter(|c| c.is_alphanumeric()).take(64).collect::<String>()
    };
    let typed = normalize(typed);
    let mut scored: Vec<_> =
        candidates.map(|name| (strsim::jaro_winkler(&typed, &normalize(name)), name)).collect();
    scored.retain(|(score, _)| *score > 0.6);
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored.into_iter().take(limit).map(|(_, name)| name).collect()
}

/// Shortens text that we did not write to one line, without control characters.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 400;
    let plain: String = console::strip_ansi_codes(text)
        .chars()
        .map(|c| if c.is_control() { ' ' } else { c })
        .collect();
    let line = plain.split_whitespace().collect::<Vec<_>>().join(" ");
    match line.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line,
    }
}

pub fn join<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Quotes any text as one word for `sh`.
pub fn quote(text: &str) -> String {
    let is_plain =
        !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_-+.,/:=@%".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Rows as CSV. A spreadsheet would run a cell that starts like a formula, so such text gets a `'` before it.
pub fn csv<Row: IntoIterator<Item = String>>(rows: impl IntoIterator<Item = Row>) -> String {
    let escape_formula = |cell: String| {
        let is_formula = cell.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r']);
        if is_formula && !cell.parse::<f64>().is_ok_and(f64::is_finite) {
            format!("'{cell}")
        } else {
            cell
        }
    };
    let mut writer = csv::WriterBuilder::new().flexible(true).from_writer(Vec::new());
    for row in rows {
        writer.write_record(row.into_iter().map(escape_formula)).expect("memory can be written");
    }
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
}

/// Reads `5%`, `5 %` or `5`.
pub fn parse_percent(text: &str) -> Result<f64, String> {
    let typed = text.trim().trim_end_matches('%').trim().replace(',', ".");
    let has_sign = text.contains('%');
    match typed.parse::<f64>() {
        Ok(share) if !has_sign && share > 0.0 && share < 1.0 => {
            Err(format!("`{text}` could mean {share}% or {}%; write the % sign", share * 100.0))
        }
        Ok(percent) if (0.0..=1e4).contains(&percent) => Ok(percent),
        _ => Err(format!("`{text}` is not a percentage; write it like 5%")),
    }
}

/// Reads `24`, `24GB` or `24 GiB`.
pub fn parse_gigabytes(text: &str) -> Result<u32, String> {
    let lower = text.trim().to_lowercase();
    let number =
        ["gib", "gb", "g"].iter().find_map(|unit| lower.strip_suffix(unit)).unwrap_or(&lower);
    match number.trim().parse::<f64>() {
        Ok(size) if (0.0..=1e6).contains(&size) => Ok(size.ceil() as u32),
        _ => Err(format!("`{text}` is not a size in gigabytes; write it like 24 or 24GB")),
    }
}

/// The suffix for the name of something that may be simulated.
pub fn simulated_mark(is_simulated: bool) -> &'static str {
    if is_simulated { " (simulated)" } else { "" }
}

/// The text of a table cell: `-` if there is no value.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::util::property_config;

    #[test]
    fn saved_files_decode_to_the_same_text() {
        let utf16: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in ["é\nb".as_bytes(), "\u{feff}é\r\nb".as_bytes(), "é\rb".as_bytes(), &utf16]
        {
            assert_eq!(decode(bytes).as_deref(), Ok("é\nb"));
        }
        assert_eq!(decode(b"\xfe\xff\0a").as_deref(), Ok("a"));
    }

    #[test]
    fn invalid_text_is_reported_with_its_line() {
        assert_eq!(decode(b"a\nb\xe9"), Err("line 2 is not UTF-8".into()));
        assert_eq!(decode(b"\xff\xfea\0\n\0\0\xdc"), Err("line 2 is not UTF-16LE".into()));
    }

    proptest! {
        #![proptest_config(property_config())]

        #[test]
        fn quoted_words_are_split_back_into_the_same_words(
            words in prop::collection::vec(r#"[ -~\t\né]{0,12}|['"\\$ a]{0,6}"#, 0..4),
        ) {
            let line = join(words.iter().map(|word| quote(word)), " ");
            prop_assert_eq!(shlex::split(&line), Some(words));
        }
    }

    #[test]
    fn sizes_read_with_or_without_a_unit() {
        for text in ["24", "24GB", "24 gb", "24G", "23.5GiB"] {
            assert_eq!(parse_gigabytes(text), Ok(24), "{text}");
        }
        assert!(parse_gigabytes("24MB").is_err());
    }

    #[test]
    fn an_excerpt_holds_no_control_characters() {
        assert_eq!(excerpt("\x1b[31mred\x1b[0m\r\n\x07line"), "red line");
    }
}
