//! The header of a safetensors file: JSON with each tensor's shape and place.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::size::model::Weights;

#[derive(Deserialize)]
struct Tensor {
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

pub fn count(header: &[u8]) -> Result<Weights, String> {
    let mut entries: BTreeMap<String, serde_json::Value> = serde_json::from_slice(header)
        .map_err(|error| format!("its header is incomplete: {error}"))?;
    entries.remove("__metadata__");
    let mut weights = Weights::default();
    for entry in entries.into_values() {
        let Tensor { shape, data_offsets: (start, end) } = serde_json::from_value(entry)
            .map_err(|error| format!("the description of a tensor is invalid: {error}"))?;
        let elements: f64 = shape.iter().map(|size| *size as f64).product();
        weights.parameters += elements;
        weights.in_vectors += if shape.len() < 2 { elements } else { 0.0 };
        weights.bytes += end.checked_sub(start).ok_or("a tensor ends before it starts")? as f64;
    }
    Ok(weights)
}
