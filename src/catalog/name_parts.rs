//! Splits a GPU's name into model, marks, memory and count, however it is spaced or ordered.

use std::collections::{BTreeMap, BTreeSet};

/// Words that say nothing about which GPU is meant.
const NOISE: [&str; 30] = [
    "nvidia",
    "geforce",
    "tesla",
    "rtx",
    "gt",
    "gpu",
    "generation",
    "edition",
    "shared",
    "ac",
    "lc",
    "oam",
    "amd",
    "instinct",
    "with",
    "design",
    "dgx",
    "hgx",
    "grid",
    "vgpu",
    "jetson",
    "lovelace",
    "hopper",
    "ampere",
    "active",
    "me",
    "hbm2",
    "hbm3e",
    "e",
    "graphics",
];
/// Words that tell the members of a family apart.
const MARKS: [&str; 22] = [
    "ti",
    "super",
    "s",
    "d",
    "v2",
    "laptop",
    "sff",
    "maxq",
    "mig",
    "pcie",
    "sxm",
    "nvl",
    "ada",
    "pro",
    "quadro",
    "gtx",
    "pascal",
    "server",
    "workstation",
    "agx",
    "nx",
    "nano",
];
const LONGEST_NAME: usize = 200;

/// A GPU's name, split into its parts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parts {
    pub model: Option<String>,
    /// Words that tell the members of a family apart, such as `ti` or `sxm`.
    pub marks: BTreeSet<String>,
    /// The last size in the name, apart from a MIG profile's.
    pub memory_gb: Option<u32>,
    /// Compute slices and memory, from `3g.40gb`.
    pub mig: Option<(u32, u32)>,
    /// Memory, from a vGPU profile such as `4C`.
    pub vgpu_gb: Option<u32>,
    pub count: Option<u32>,
}

/// The words that the catalog's GPU names are made of.
pub struct Vocabulary {
    models: BTreeSet<String>,
    tags: BTreeSet<String>,
    synonyms: BTreeMap<String, String>,
}

impl Vocabulary {
    pub fn new(synonyms: BTreeMap<String, String>) -> Self {
        Self { models: BTreeSet::new(), tags: BTreeSet::new(), synonyms }
    }

    /// Adds a catalog name. Its model is the first word that is not a mark or noise.
    pub fn learn(&mut self, name: &str, tags: &[String]) -> Parts {
        let name = name.to_lowercase().replace("titan ", "titan").replace("max-q", "maxq");
        let mut parts = Parts::default();
        for word in name
            .split(|c: char| !c.is_alphanumeric())
            .filter(|word| !word.is_empty() && !NOISE.contains(word))
        {
            if parts.model.is_none() && !MARKS.contains(&word) {
                self.models.insert(word.to_owned());
                parts.model = Some(word.to_owned());
            } else if number_before(word, "gb").is_none() {
                parts.marks.insert(word.to_owned());
            }
        }
        parts.marks.extend(tags.iter().map(|tag| tag.to_lowercase()));
        self.tags.extend(parts.marks.iter().cloned());
        parts
    }

    /// `None` if some word is unknown, since a guess could rent the wrong GPU.
    pub fn split(&self, typed: &str) -> Option<Parts> {
        if typed.len() > LONGEST_NAME {
            return None;
        }
        let mut tokens = Vec::new();
        for word in self.words(typed) {
            tokens.extend(self.segment(&word)?);
        }
        let expanded =
            tokens.iter().flat_map(|token| self.synonyms.get(token).unwrap_or(token).split(' '));
        let mut tokens = expanded.filter(|token| !NOISE.contains(token)).peekable();
        let mut parts = Parts::default();
        while let Some(token) = tokens.next() {
            let profile = number_before(token, "g").filter(|slices| *slices <= 7);
            if let Some(mig) = profile.zip(tokens.peek().and_then(|next| number_before(next, "gb")))
            {
                parts.mig = Some(mig);
                tokens.next();
            } else if self.models.contains(token) {
                if parts.model.replace(token.to_owned()).is_some_and(|other| other != token) {
                    return None;
                }
            } else if let Some(size) = size_in(token) {
                parts.memory_gb = Some(size);
            } else if let Some(count) = count_in(token) {
                parts.count = Some(count);
            } else if let Some(size) = vgpu_in(token) {
                parts.vgpu_gb = Some(size);
            } else {
                parts.marks.insert(if token.starts_with("sxm") { "sxm" } else { token }.to_owned());
            }
        }
        Some(parts)
    }

    /// Splits at punctuation, then rejoins what a space had cut in two, such as `L40 S` or `80 GB`.
    fn words(&self, typed: &str) -> Vec<String> {
        let mut text = typed.to_lowercase().replace(['*', '×'], " x ");
        if let Some((name, count)) = text
            .rsplit_once(':')
            .filter(|(_, count)| count.len() < 3 && count.parse::<u8>().is_ok())
        {
            text = format!("{name} x{count}");
        }
        let mut words: Vec<String> = Vec::new();
        for word in text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
            match words.last_mut() {
                Some(last)
                    if self.is_token(&format!("{last}{word}"))
                        && !(self.is_token(last) && word == "x") =>
                {
                    *last += word
                }
                _ => words.push(word.to_owned()),
            }
        }
        words
    }

    /// Splits a word such as `rtx4070ti` into known tokens. Longer tokens come first, so L40S is never read as L4.
    fn segment(&self, word: &str) -> Option<Vec<String>> {
        let mut from: Vec<Option<Vec<String>>> = vec![None; word.len() + 1];
        from[word.len()] = Some(Vec::new());
        for start in (0..word.len()).rev() {
            from[start] = (start + 1..=word.len()).rev().find_map(|end| {
                let token = word.get(start..end).filter(|token| self.is_token(token))?;
                Some([vec![token.to_owned()], from[end].clone()?].concat())
            });
        }
        from.swap_remove(0)
    }

    fn is_token(&self, word: &str) -> bool {
        self.models.contains(word)
            || self.tags.contains(word)
            || self.synonyms.contains_key(word)
            || NOISE.contains(&word)
            || MARKS.contains(&word)
            || word
                .strip_prefix("sxm")
                .is_some_and(|generation| generation.len() == 1 && generation.parse::<u8>().is_ok())
            || size_in(word).or(count_in(word)).or(vgpu_in(word)).is_some()
    }
}

fn number_before(word: &str, suffix: &str) -> Option<u32> {
    word.strip_suffix(suffix)
        .filter(|digits| !digits.starts_with('0') && digits.len() <= 3)?
        .parse()
        .ok()
}

fn size_in(word: &str) -> Option<u32> {
    ["gb", "gib", "g"].iter().find_map(|unit| number_before(word, unit))
}

fn count_in(word: &str) -> Option<u32> {
    number_before(word, "x")
        .or_else(|| number_before(word.strip_prefix('x')?, ""))
        .filter(|count| *count < 100)
}

fn vgpu_in(word: &str) -> Option<u32> {
    ["c", "q"].iter().find_map(|series| number_before(word, series))
}
