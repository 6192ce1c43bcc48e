//! Decides what kind each layer is. Each family of models has its own way to say it.

use serde_json::Value;

use super::config::Config;
use super::layer_count;

const LISTS: [&str; 2] = ["layer_types", "layers_block_type"];
/// Nemotron-H's string, with one character for each layer.
const PATTERN: [&str; 1] = ["hybrid_override_pattern"];

/// How a layer mixes its tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind<'a> {
    Full,
    /// Attention to only this many of the latest tokens.
    Window(f64),
    /// Mamba, linear attention or a short convolution, which keep a state and no cache.
    Recurrent,
    /// Full attention beside a recurrent block.
    Both,
    /// The layer is only a feed-forward block.
    Dense,
    /// The layer is only a block of experts.
    Experts,
    Unknown(&'a str),
}

pub fn count(config: &Config) -> Result<usize, String> {
    let listed = (config.get(&LISTS).as_array().map(Vec::len))
        .or(config.get(&PATTERN).as_str().map(str::len))
        .filter(|listed| *listed > 0);
    let stated = config.required(&["num_hidden_layers", "n_layer", "num_layers", "n_layers"]);
    let count = layer_count(stated.or_else(|why| listed.map(|listed| listed as f64).ok_or(why))?)?;
    match listed {
        Some(listed) if listed < count => {
            Err(format!("it has {count} layers, but gives the kinds of only {listed}"))
        }
        _ => Ok(count),
    }
}

/// Whether a layer has either a mixer or a feed-forward block, where the usual layer has both.
pub fn has_one_block(config: &Config) -> bool {
    config.is_on("one_block_per_layer") || config.get(&PATTERN).is_string()
}

/// The kind of `config`'s layer.
pub fn kind<'a>(config: &Config<'a>) -> Kind<'a> {
    let in_pattern = || config.get(&PATTERN).as_str()?.get(config.layer..=config.layer);
    if let Some(name) = config.own(&LISTS).as_str().or_else(in_pattern) {
        named(config, name)
    } else if has_attention(config) == Some(false) {
        Kind::Recurrent
    } else if let Some(every_layer) = config.get(&["every_layer"]).as_str() {
        named(config, every_layer)
    } else if is_chunked(config) {
        named(config, "chunked_attention")
    } else if is_sliding(config) {
        named(config, "sliding_attention")
    } else {
        Kind::Full
    }
}

fn named<'a>(config: &Config, name: &'a str) -> Kind<'a> {
    let window = |key: &str| config.size(&[key]).map_or(Kind::Full, Kind::Window);
    match name {
        "full_attention"
        | "attention"
        | "*"
        | "indexed_attention"
        | "deepseek_sparse_attention" => Kind::Full,
        "sliding_attention" if config.flag("use_sliding_window") == Some(false) => Kind::Full,
        "sliding_attention" => window("sliding_window"),
        "chunked_attention" => window("attention_chunk_size"),
        "linear_attention" | "mamba" | "conv" | "M" => Kind::Recurrent,
        "attention_and_mamba" => Kind::Both,
        "mlp" | "-" => Kind::Dense,
        "moe" | "E" => Kind::Experts,
        other => Kind::Unknown(other),
    }
}

/// `None` if the model does not mix attention with recurrent layers.
fn has_attention(config: &Config) -> Option<bool> {
    // Kimi counts its layers from one.
    let in_kimi_list = config.get(&["linear_attn_config"])["full_attn_layers"]
        .as_array()
        .map(|layers| layers.contains(&(config.layer + 1).into()));
    (config.is_listed(&["attn_layer_indices", "full_attn_idxs"]).or(in_kimi_list))
        .or(config.count(&["attn_type_list"]).map(|kind| kind == 1.0))
        .or(config.is_at("attn_layer_period", "attn_layer_offset"))
        .or(config.ends_group(&["full_attention_interval"]))
}

/// In Llama 4, the layers with rotary positions attend within chunks.
fn is_chunked(config: &Config) -> bool {
    (config.count(&["no_rope_layers"]).map(|has_rope| has_rope == 1.0))
        .or(config.ends_group(&["no_rope_layer_interval"]).map(|is_full| !is_full))
        .is_some_and(|has_rope| has_rope && config.size(&["attention_chunk_size"]).is_some())
}

fn is_sliding(config: &Config) -> bool {
    let keys = ["sliding_window_pattern", "_sliding_window_pattern", "global_attn_every_n_layers"];
    match config.get(&keys) {
        // Such as "LLLG", for local and global.
        Value::String(letters) if !letters.is_empty() => {
            letters.as_bytes()[config.layer % letters.len()] == b'L'
        }
        Value::Number(_) => config.ends_group(&keys) == Some(false),
        _ => (config.count(&["hybrid_layer_pattern"]).map(|kind| kind == 1.0))
            .or(config.count(&["max_window_layers"]).map(|first| config.layer as f64 >= first))
            // An unknown family may use its window in only some layers, so assume the larger cache.
            .unwrap_or(config.unknown().is_none()),
    }
}
