//! Masks secrets in a stream, also when one is split across reads.

use std::collections::BTreeSet;

use aho_corasick::{AhoCorasick, MatchKind};

const MASK: &[u8] = b"***";
/// Masking anything shorter would wreck ordinary output.
pub const SHORTEST_SECRET: usize = 4;
/// A shorter secret could appear in a command or a file by chance.
pub const SHORTEST_SEARCHED_SECRET: usize = 8;

/// A shorter line of a multi-line secret, such as `{`, is not masked by itself.
const SHORTEST_LINE: usize = 8;

/// The ways in which programs print a secret: as it is, quoted by Python, JSON, Rust or a shell, or one line at a time.
fn forms_of(secret: &str) -> BTreeSet<String> {
    let unquoted = |quoted: String| quoted[1..quoted.len() - 1].to_owned();
    let python = |character: char| match character {
        '\\' | '\n' | '\r' | '\t' => character.escape_default().to_string(),
        _ if character.is_control() => format!("\\x{:02x}", u32::from(character)),
        _ => character.into(),
    };
    let python: String = secret.chars().map(python).collect();
    let json = unquoted(serde_json::Value::from(secret).to_string());
    let ascii = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).into(),
        _ => format!("\\u{unit:04x}"),
    };
    let mut forms = BTreeSet::from([
        secret.into(),
        secret.replace(char::is_control, " "),
        secret.replace('\'', r"'\''"),
        unquoted(format!("{secret:?}")),
        python.replace('\'', r"\'"),
        python,
        json.encode_utf16().map(ascii).collect(),
        json,
    ]);
    forms.extend(
        secret.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE).map(String::from),
    );
    forms
}

/// Replaces known secrets with `***`, in a stream or in a whole text.
#[derive(Clone)]
pub struct Redactor {
    secrets: Vec<Vec<u8>>,
    finder: AhoCorasick,
    /// The end of the stream so far, which is held back because a secret may start in it.
    held: Vec<u8>,
}

impl Redactor {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let secrets: Vec<Vec<u8>> = secrets
            .into_iter()
            .map(str::trim)
            .filter(|secret| secret.len() >= SHORTEST_SECRET)
            .flat_map(forms_of)
            .map(String::into_bytes)
            .collect();
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&secrets);
        Self {
            finder: finder.expect("secrets come from the environment, which is small"),
            secrets,
            held: Vec::new(),
        }
    }

    /// Returns what is safe to show. A tail that could begin a secret waits for the next call.
    pub fn feed(&mut self, data: &[u8]) -> Vec<u8> {
        if self.secrets.is_empty() {
            return data.to_vec();
        }
        self.held.extend_from_slice(data);
        let longest = self.secrets.iter().map(Vec::len).max().unwrap_or(0);
        let is_unfinished = |tail: &[u8]| {
            self.secrets.iter().any(|secret| secret.len() > tail.len() && secret.starts_with(tail))
        };
        let mut safe = (self.held.len().saturating_sub(longest)..self.held.len())
            .find(|&start| is_unfinished(&self.held[start..]))
            .unwrap_or(self.held.len());
        if let Some(cut) = self
            .finder
            .find_iter(&self.held)
            .find(|found| found.start() < safe && found.end() > safe)
        {
            safe = cut.start();
        }
        let ready: Vec<u8> = self.held.drain(..safe).collect();
        self.mask(&ready)
    }

    pub fn finish(&mut self) -> Vec<u8> {
        let rest = std::mem::take(&mut self.held);
        self.mask(&rest)
    }

    pub fn mask_text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.mask(text.as_bytes())).into_owned()
    }

    /// Overwrites each secret with as many stars, for data that is read by offset. One that is cut in two is missed.
    pub fn mask_in_place(&self, data: &mut [u8]) {
        let found: Vec<_> = self.finder.find_iter(&*data).map(|found| found.range()).collect();
        for range in found {
            data[range].fill(b'*');
        }
    }

    fn mask(&self, data: &[u8]) -> Vec<u8> {
        self.finder.replace_all_bytes(data, &vec![MASK; self.secrets.len()])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::util::property_config;

    /// Some of these start with another, and the last is too short to mask.
    const SECRETS: [&str; 4] = ["hf_abab", "hf_ababcd", "abab-x", "a"];

    #[test]
    fn the_longest_secret_is_masked_and_a_short_one_is_not() {
        let shown = Redactor::new(SECRETS).mask_text("a hf_abab and hf_ababcd, abab-hf_a");
        assert_eq!(shown, "a *** and ***, abab-hf_a");
    }

    #[test]
    fn a_secret_is_masked_as_python_and_json_print_it_and_line_by_line() {
        let redactor = Redactor::new(["first 'é' line\n\"second\"\\\u{8}line"]);
        for printed in [
            r#"first \'é\' line\n"second"\\\x08line"#,
            r#"first 'é' line\n\"second\"\\\bline"#,
            r#"first '\u00e9' line\n\"second\"\\\bline"#,
            "first 'é' line",
        ] {
            assert_eq!(redactor.mask_text(printed), "***", "{printed}");
        }
    }

    proptest! {
        #![proptest_config(property_config())]

        #[test]
        fn a_secret_is_masked_wherever_the_stream_is_cut(
            text in "(hf_abab|hf_ababcd|abab-x|hf_|ab|cd|-x|a| ){0,12}",
            read_size in 1..20_usize,
        ) {
            let mut redactor = Redactor::new(SECRETS);
            let mut shown = Vec::new();
            for chunk in text.as_bytes().chunks(read_size) {
                shown.extend(redactor.feed(chunk));
            }
            shown.extend(redactor.finish());
            let shown = String::from_utf8(shown).unwrap();
            prop_assert!(SECRETS[..3].iter().all(|secret| !shown.contains(secret)));
            prop_assert_eq!(shown, redactor.mask_text(&text));
        }
    }
}
