//! The header of a GGUF file, version 2 or 3: typed keys, and then each tensor's shape and type.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::catalog::sizing::Family;
use crate::size::model::gguf::from_metadata;
use crate::size::model::{Model, Weights};

pub const MAGIC: &[u8] = b"GGUF";
/// The most array items, and the most keys, that are kept. The only arrays needed have one value per layer.
const MAX_KEPT: u64 = 4096;
const STRING: u64 = 8;
const ARRAY: u64 = 9;
/// Each tensor type's number, name and bits for one weight.
#[rustfmt::skip]
const TYPES: [(u64, &str, f64); 33] = [
    (0, "f32", 32.0), (1, "f16", 16.0), (2, "q4_0", 4.5), (3, "q4_1", 5.0), (6, "q5_0", 5.5), (7, "q5_1", 6.0),
    (8, "q8_0", 8.5), (10, "q2_k", 2.625), (11, "q3_k", 3.4375), (12, "q4_k", 4.5), (13, "q5_k", 5.5),
    (14, "q6_k", 6.5625), (15, "q8_k", 9.125), (16, "iq2_xxs", 2.0625), (17, "iq2_xs", 2.3125), (18, "iq3_xxs", 3.0625),
    (19, "iq1_s", 1.5625), (20, "iq4_nl", 4.5), (21, "iq3_s", 3.4375), (22, "iq2_s", 2.5625), (23, "iq4_xs", 4.25),
    (24, "i8", 8.0), (25, "i16", 16.0), (26, "i32", 32.0), (27, "i64", 64.0), (28, "f64", 64.0), (29, "iq1_m", 1.75),
    (30, "bf16", 16.0), (34, "tq1_0", 1.6875), (35, "tq2_0", 2.0625), (39, "mxfp4", 4.25), (40, "nvfp4", 4.5),
    (41, "q1_0", 1.125),
];

/// Why a GGUF header cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("its header is cut short, or over the limit of 128 MiB")]
    Short,
    #[error("{0}")]
    Wrong(String),
}

/// The metadata and the weight counts of one GGUF file.
#[derive(Default)]
pub struct Header {
    architecture: String,
    /// The keys whose values are integers.
    numbers: BTreeMap<String, Value>,
    pub weights: Weights,
    /// How many weights each type holds.
    by_type: BTreeMap<&'static str, f64>,
}

struct Cursor<'data>(&'data [u8]);

impl<'data> Cursor<'data> {
    fn take(&mut self, size: u64) -> Result<&'data [u8], Fault> {
        self.0.split_off(..usize::try_from(size).map_err(|_| Fault::Short)?).ok_or(Fault::Short)
    }

    fn number(&mut self, size: u64) -> Result<u64, Fault> {
        Ok(self.take(size)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    fn text(&mut self) -> Result<&'data [u8], Fault> {
        let size = self.number(8)?;
        self.take(size)
    }

    /// Reads a value that is not an array, and returns it if it is an integer.
    fn scalar(&mut self, kind: u64) -> Result<Option<u64>, Fault> {
        match kind {
            0 | 1 | 7 => self.number(1).map(Some),
            2 | 3 => self.number(2).map(Some),
            4 | 5 => self.number(4).map(Some),
            10 | 11 => self.number(8).map(Some),
            6 => self.take(4).map(|_| None),
            12 => self.take(8).map(|_| None),
            STRING => self.text().map(|_| None),
            _ => Err(Fault::Wrong(format!("it has a value of the unknown or nested type {kind}"))),
        }
    }
}

pub fn parse(data: &[u8]) -> Result<Header, Fault> {
    let mut cursor = Cursor(data);
    let mut header = Header::default();
    if cursor.take(4)? != MAGIC || !(2..=3).contains(&cursor.number(4)?) {
        return Err(Fault::Wrong("it is not little-endian GGUF of version 2 or 3".into()));
    }
    let tensors = cursor.number(8)?;
    let keys = cursor.number(8)?;
    for _ in 0..keys {
        let key = String::from_utf8_lossy(cursor.text()?);
        let kind = cursor.number(4)?;
        if key == "general.architecture" && kind == STRING {
            header.architecture = String::from_utf8_lossy(cursor.text()?).into_owned();
            continue;
        }
        let is_list = kind == ARRAY;
        let (kind, count) =
            if is_list { (cursor.number(4)?, cursor.number(8)?) } else { (kind, 1) };
        let mut numbers = Vec::new();
        for _ in 0..count {
            numbers.extend(cursor.scalar(kind)?.filter(|_| count <= MAX_KEPT));
        }
        if !numbers.is_empty() && header.numbers.len() < MAX_KEPT as usize {
            let value = if is_list { numbers.into() } else { numbers[0].into() };
            header.numbers.insert(key.into_owned(), value);
        }
    }
    for _ in 0..tensors {
        let name = cursor.text()?;
        let dimensions = cursor.number(4)?;
        let elements = (0..dimensions)
            .try_fold(1.0, |product, _| cursor.number(8).map(|size| product * size as f64))?;
        let kind = cursor.number(4)?;
        let _offset = cursor.number(8)?;
        let &(_, kind, bits) = TYPES.iter().find(|known| known.0 == kind).ok_or_else(|| {
            Fault::Wrong(format!(
                "it has a tensor of type {kind}, which is newer than this release"
            ))
        })?;
        let weights = &mut header.weights;
        weights.parameters += elements;
        weights.bytes += elements * bits / 8.0;
        weights.in_vectors += if dimensions < 2 { elements } else { 0.0 };
        if name == b"token_embd.weight" {
            weights.in_output = elements;
        } else {
            *header.by_type.entry(kind).or_default() += elements;
        }
    }
    Ok(header)
}

impl Header {
    pub fn model(&self, families: &[Family]) -> Result<Model, String> {
        let prefix = format!("{}.", self.architecture);
        let keys: Map<String, Value> = (self.numbers.iter())
            .filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.into(), value.clone())))
            .collect();
        let commonest =
            self.by_type.iter().max_by(|a, b| a.1.total_cmp(b.1)).map(|(kind, _)| *kind);
        Ok(Model {
            weights: self.weights.clone(),
            quantization: commonest
                .filter(|kind| !["f32", "f16", "bf16"].contains(kind))
                .map(String::from),
            ..from_metadata(&self.architecture, &keys.into(), families)?
        })
    }
}
