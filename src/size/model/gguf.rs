//! Reads a model's shape from GGUF metadata, as llama.cpp and Ollama lay out its cache.

use serde_json::Value;

use super::config::Config;
use super::{Cache, Model, layer_count};
use crate::catalog::sizing::Family;
use crate::util::text;

/// `keys` are those of the architecture, without its name in front. The weights are left empty.
pub fn from_metadata(
    architecture: &str,
    keys: &Value,
    families: &[Family],
) -> Result<Model, String> {
    let config = Config::new(&[keys], Some(architecture), families);
    add_up(&config).map_err(|why| config.explain(why))
}

fn add_up(config: &Config) -> Result<Model, String> {
    let width = config.required(&["embedding_length"])?;
    let count = layer_count(config.required(&["block_count"])?)?;
    let layers = || (0..count).map(|layer| config.of_layer(layer));
    let heads =
        layers().filter_map(|layer| layer.size(&["attention.head_count"])).fold(0.0, f64::max);
    let state = state(config, width);
    if heads == 0.0 && state == 0.0 {
        return Err("it has no usable `attention.head_count`".into());
    }
    // The last layers may predict further tokens, or use the cache of earlier layers.
    let without_cache = ["nextn_predict_layers", "attention.shared_kv_layers"]
        .map(|key| config.size(&[key]).unwrap_or(0.0) as usize);
    let mut cache = Cache::default();
    for layer in layers().take(count.saturating_sub(without_cache.iter().sum())) {
        let kv_heads = match layer.ends_group(&["full_attention_interval"]) {
            Some(false) if !layer.get(&["attention.head_count_kv"]).is_array() => 0.0,
            _ => layer.count(&["attention.head_count_kv"]).unwrap_or(heads),
        };
        let is_only_feed_forward =
            layer.is_on("one_block_per_layer") && layer.size(&["feed_forward_length"]).is_some();
        if kv_heads == 0.0 && !is_only_feed_forward || layer.is_on("attention_and_mamba") {
            cache.state += state;
        }
        if kv_heads > 0.0 && heads > 0.0 {
            let window = layer.size(&["attention.sliding_window"]).filter(|_| is_sliding(&layer));
            cache.add(kv_heads * head_size(&layer, window.is_some(), width / heads), window);
        }
    }
    Ok(Model {
        architecture: config.architecture.map(text::excerpt),
        width,
        cache,
        max_context: config.size(&["context_length"]).map(|tokens| tokens as u64),
        attention_heads: heads as u64,
        experts: config.size(&["expert_count"]).unwrap_or(0.0) as u64,
        is_counted: true,
        unknowns: Vec::from_iter(config.unknown()),
        ..Model::default()
    })
}

/// The pattern is a flag for each layer, or the length of a group with one full layer. With none, llama.cpp
/// ignores the window.
fn is_sliding(layer: &Config) -> bool {
    let key = ["attention.sliding_window_pattern"];
    if layer.get(&key).is_array() {
        layer.size(&key).is_some()
    } else {
        layer.ends_group(&key) == Some(false)
    }
}

/// The numbers that one head caches for one token.
fn head_size(layer: &Config, is_sliding: bool, usual: f64) -> f64 {
    let length = |key: &str| {
        (layer.size(&[&format!("{key}_swa")]).filter(|_| is_sliding))
            .or(layer.size(&[key]))
            .unwrap_or(usual)
    };
    // Latent attention keeps no values.
    let is_latent = layer.size(&["attention.key_length_mla"]).is_some();
    length("attention.key_length") + if is_latent { 0.0 } else { length("attention.value_length") }
}

/// The state of one recurrent layer.
fn state(config: &Config, width: f64) -> f64 {
    let size = |key: &str| config.size(&[key]).unwrap_or(0.0);
    let remembered = (size("ssm.conv_kernel") - 1.0).max(0.0);
    if let Some(kernel) = config.size(&["shortconv.l_cache"]) {
        return width * (kernel - 1.0);
    }
    if let Some(head) = config.size(&["kda.head_dim"]) {
        return size("attention.head_count") * head * (head + 3.0 * remembered);
    }
    let inner = size("ssm.inner_size");
    let channels = inner + 2.0 * size("ssm.group_count") * size("ssm.state_size");
    inner * size("ssm.state_size") + channels * remembered
}
