//! How much memory serving a model takes.

use serde::Serialize;

use super::model::Model;
use crate::catalog::sizing::{Quantization, Serving};

pub const GIB: f64 = (1_u64 << 30) as f64;
/// Ollama and vLLM keep the cache in 16-bit floats unless told otherwise.
const CACHE_BYTES: f64 = 2.0;
/// They keep the state of recurrent layers in 32-bit floats.
const STATE_BYTES: f64 = 4.0;
pub const UNQUANTIZED: &str = "none";

/// The memory that a model needs, for one quantization, context length and number of users.
#[derive(Clone, Debug, Serialize)]
pub struct Sizing {
    pub quantization: String,
    /// The context length of each user, in tokens.
    pub context: u64,
    pub users: u32,
    pub weights_bytes: u64,
    pub kv_cache_bytes: u64,
    pub weights_gb: f64,
    pub kv_cache_gb: f64,
    pub margin_gb: f64,
    pub total_gb: f64,
}

/// The size after llama.cpp quantizes the model. Vectors stay floats. The output matrix keeps six bits, or
/// eight if its rows do not fill whole blocks.
pub fn quantized_bytes(model: &Model, bits: f64) -> f64 {
    let weights = &model.weights;
    let output_bits = if model.width % 256.0 == 0.0 { bits.max(6.5625) } else { 8.5 };
    ((weights.parameters - weights.in_vectors - weights.in_output) * bits
        + weights.in_output * output_bits
        + weights.in_vectors * 32.0)
        / 8.0
}

/// The size after vLLM quantizes the layers of the model while it loads them.
pub fn vllm_weights_gb(model: &Model, bits: f64) -> f64 {
    let floats =
        (model.weights.outside_layers + model.weights.in_vectors).min(model.weights.parameters);
    ((model.weights.parameters - floats) * bits + floats * 16.0) / 8.0 / GIB
}

/// The size of the cache, when each sliding window holds `extra` more tokens than its length.
pub fn cache_bytes(model: &Model, context: u64, users: u32, extra: u64) -> f64 {
    (model.cache.keys_and_values(context, extra) * CACHE_BYTES + model.cache.state * STATE_BYTES)
        * f64::from(users)
}

/// Calculates the memory that a model needs. With no `quantization`, the model is used as it is stored.
pub fn size(
    model: &Model,
    quantization: Option<&Quantization>,
    context: u64,
    users: u32,
    rules: &Serving,
) -> Sizing {
    let weights =
        quantization.map_or(model.weights.bytes, |chosen| quantized_bytes(model, chosen.bits));
    let cache = cache_bytes(model, context, users, 0);
    let batch = cache_bytes(model, context, users, rules.batch_tokens) - cache;
    let margin_gb = ((weights + cache) * rules.margin_share + batch) / GIB + rules.margin_gb;
    Sizing {
        quantization: quantization
            .map(|chosen| &chosen.name)
            .or(model.quantization.as_ref())
            .map_or(UNQUANTIZED, String::as_str)
            .into(),
        context,
        users,
        weights_bytes: weights as u64,
        kv_cache_bytes: cache as u64,
        weights_gb: weights / GIB,
        kv_cache_gb: cache / GIB,
        margin_gb,
        total_gb: (weights + cache) / GIB + margin_gb,
    }
}

impl Sizing {
    /// The memory left over on `count` GPUs. It is negative if the model does not fit.
    pub fn spare_gb(&self, vram_gb: u32, count: u32, rules: &Serving) -> f64 {
        f64::from(vram_gb * count) * rules.usable_share
            - self.total_gb
            - rules.margin_gb * f64::from(count - 1)
    }
}
