//! A language model's shape, and how to read it from `config.json` or from GGUF metadata.

mod attention;
mod config;
mod feed_forward;
pub mod gguf;
mod layers;
mod quantized;
mod recurrent;
#[cfg(test)]
mod tests;
mod whole;

use std::collections::BTreeMap;

pub use self::whole::from_config;

/// A limit on dimensions: larger than in any real model, and small enough that their products do not overflow.
pub const LARGEST_DIMENSION: f64 = 1e8;
const MAX_LAYERS: usize = 1024;

/// The size of a model's weights. The counts are floats, since they are used only for estimates.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights {
    pub parameters: f64,
    /// The parameters in norms and biases, which are never quantized.
    pub in_vectors: f64,
    /// The parameters in the output matrix, which is quantized less than the others.
    pub in_output: f64,
    /// The parameters in embeddings, the output matrix and image or sound encoders, which vLLM does not quantize.
    pub outside_layers: f64,
    pub bytes: f64,
}

/// How many numbers a model keeps for one user, over all its layers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cache {
    /// For each token, in the layers that see the whole context.
    pub per_token: f64,
    /// For each token, in the layers that see only the latest tokens. The key is the length of that window.
    pub per_token_in_window: BTreeMap<u64, f64>,
    /// The state of the recurrent layers, which does not grow with the context.
    pub state: f64,
}

impl Cache {
    fn add(&mut self, per_token: f64, window: Option<f64>) {
        match window {
            _ if per_token == 0.0 => {}
            Some(window) => {
                *self.per_token_in_window.entry(window as u64).or_default() += per_token
            }
            None => self.per_token += per_token,
        }
    }

    /// The keys and values of `context` tokens, when each window holds `extra` more tokens than its length.
    pub fn keys_and_values(&self, context: u64, extra: u64) -> f64 {
        let in_windows = self.per_token_in_window.iter().map(|(window, per_token)| {
            per_token * context.min(window.saturating_add(extra)) as f64
        });
        self.per_token * context as f64 + in_windows.sum::<f64>()
    }
}

/// A part of a model that is not understood, so that its size is a guess.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unknown {
    #[error("the architecture `{0}` is not known, so it is sized by the keys that known ones use")]
    Architecture(String),
    #[error(
        "config.json names no `model_type`, so it is sized by the keys that known architectures use"
    )]
    NoArchitecture,
    #[error("layers of the kind `{0}` are not known, so they are sized as full attention")]
    Layer(String),
    #[error("the bits of the quantization `{0}` are not known, so 8 are assumed")]
    Quantization(String),
    #[error("the encoder in `{0}` is not known, so its weights are left out")]
    Encoder(String),
}

/// The facts about a language model that decide how much memory it needs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub architecture: Option<String>,
    pub weights: Weights,
    /// The quantization method. `None` if the weights are plain floats.
    pub quantization: Option<String>,
    /// The hidden size.
    pub width: f64,
    pub cache: Cache,
    pub max_context: Option<u64>,
    pub attention_heads: u64,
    pub experts: u64,
    /// The weights were counted in a file's header, and not calculated from the configuration.
    pub is_counted: bool,
    pub unknowns: Vec<Unknown>,
}

impl Model {
    /// Replaces the calculated weights with those that were counted in the model's files.
    pub fn use_counted(&mut self, counted: Weights) {
        self.weights.bytes = counted.bytes;
        // A quantized file packs several parameters into one number, and adds scales.
        if self.quantization.is_none() {
            self.weights.parameters = counted.parameters;
            self.weights.in_vectors = counted.in_vectors;
        }
        self.is_counted = true;
        self.unknowns
            .retain(|unknown| !matches!(unknown, Unknown::Quantization(_) | Unknown::Encoder(_)));
    }
}

/// One part of a layer, such as its attention or its experts.
#[derive(Default)]
struct Block {
    /// The parameters of each matrix, under the name that checkpoints usually give it.
    matrices: Vec<(&'static str, f64)>,
    cached_per_token: f64,
    state: f64,
}

fn layer_count(count: f64) -> Result<usize, String> {
    Some(count as usize)
        .filter(|count| (1..=MAX_LAYERS).contains(count))
        .ok_or_else(|| format!("it has {count} layers, and the limit is 1 to {MAX_LAYERS}"))
}
