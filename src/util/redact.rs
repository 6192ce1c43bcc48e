//! Masks secrets in a stream, also when one is split across reads.

use aho_corasick::{AhoCorasick, MatchKind};

const MASK: &[u8] = b"***";
/// Masking anything shorter would wreck ordinary output.
pub const SHORTEST_SECRET: usize = 4;

#[derive(Clone)]
pub struct Redactor {
    secrets: Vec<Vec<u8>>,
    finder: AhoCorasick,
    held: Vec<u8>,
}

impl Redactor {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let secrets: Vec<Vec<u8>> = secrets
            .into_iter()
            .map(str::trim)
            .filter(|secret| secret.len() >= SHORTEST_SECRET)
            .map(Into::into)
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

    fn mask(&self, data: &[u8]) -> Vec<u8> {
        self.finder.replace_all_bytes(data, &vec![MASK; self.secrets.len()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_wherever_the_stream_is_cut() {
        let text = b"a hf_abab and hf_ababcd, abab-hf_a";
        for size in 1..text.len() {
            let mut redactor = Redactor::new(["hf_abab", "hf_ababcd", "abab-x", "a"]);
            let mut shown: Vec<u8> =
                text.chunks(size).flat_map(|chunk| redactor.feed(chunk)).collect();
            shown.extend(redactor.finish());
            assert_eq!(
                String::from_utf8(shown).unwrap(),
                "a *** and ***, abab-hf_a",
                "reads of {size}"
            );
        }
    }
}
