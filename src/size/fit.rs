//! How much memory serving a model takes, and the servers' settings for it.

use serde::Serialize;
use serde_json::{Value, json};

use super::model::Model;
use crate::catalog::sizing::{Quantization, Serving};

const GIB: f64 = (1_u64 << 30) as f64;
/// Ollama and vLLM keep the cache in 16-bit floats unless told otherwise.
const CACHE_BYTES: f64 = 2.0;
pub const UNQUANTIZED: &str = "none";
/// The share of GPU memory that `ollama-config.yaml` allows.
const OLLAMA_SHARE: f64 = 0.8;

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
fn quantized_bytes(model: &Model, bits: f64) -> f64 {
    let weights = &model.weights;
    let output_bits = if model.width % 256.0 == 0.0 { bits.max(6.5625) } else { 8.5 };
    ((weights.parameters - weights.in_vectors - weights.in_output) * bits
        + weights.in_output * output_bits
        + weights.in_vectors * 32.0)
        / 8.0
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
    let cache = model.cached_per_token * CACHE_BYTES * context as f64 * f64::from(users);
    let margin_gb = (weights + cache) / GIB * rules.margin_share + rules.margin_gb;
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

/// The settings to write into a model server's configuration.
pub struct Setup<'a> {
    pub model: Option<&'a str>,
    pub quantization: &'a str,
    /// The server must apply the quantization, since the model is not stored that way.
    pub must_quantize: bool,
    pub context: u64,
    pub users: u32,
    pub gpu_count: u32,
    /// For one GPU: its memory, and how much of that the model leaves free.
    pub room_gb: Option<(u32, f64)>,
}

impl Setup<'_> {
    /// The text of `ollama-config.yaml`. Users' own scripts read that file; Ollama does not.
    pub fn ollama_config(&self) -> String {
        format!(
            "gpu:\n  enabled: true\n  memory_limit: \"{:.0}%\"\n  model_swap: true\n  quantization: {}\n",
            OLLAMA_SHARE * 100.0,
            json!(self.quantization)
        )
    }

    pub fn ollama_env(&self) -> std::collections::BTreeMap<String, String> {
        let mut env = vec![
            ("OLLAMA_CONTEXT_LENGTH", self.context.to_string()),
            ("OLLAMA_NUM_PARALLEL", self.users.to_string()),
            ("OLLAMA_MAX_LOADED_MODELS", "1".into()),
        ];
        // Do not reserve so much that layers which would fit on the GPU move to the CPU.
        let kept_free = self.room_gb.map(|(vram_gb, spare_gb)| {
            (f64::from(vram_gb) * (1.0 - OLLAMA_SHARE)).min(spare_gb).max(0.0)
        });
        env.extend(kept_free.map(|gb| ("OLLAMA_GPU_OVERHEAD", ((gb * GIB) as u64).to_string())));
        env.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    pub fn modelfile(&self) -> String {
        let source = self.model.unwrap_or("./model.gguf").replace(char::is_control, " ");
        let flag = if self.must_quantize {
            format!(" --quantize {}", self.quantization)
        } else {
            String::new()
        };
        format!(
            "# ollama create NAME -f Modelfile{flag}\nFROM {source}\nPARAMETER num_ctx {}\n",
            self.context
        )
    }

    /// The keys of `vllm serve --config`.
    pub fn vllm(&self, rules: &Serving) -> Value {
        let mut settings = json!({
            "max-model-len": self.context, "max-num-seqs": self.users, "gpu-memory-utilization": 0.95, "tensor-parallel-size": self.gpu_count,
        });
        let nearest = rules
            .quantizations
            .iter()
            .find(|known| known.name == self.quantization && self.must_quantize);
        if let Some(method) = nearest.and_then(|known| known.vllm.as_ref()) {
            settings["quantization"] = json!(method);
        }
        settings
    }
}
