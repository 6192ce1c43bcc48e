//! Adds up a model's embeddings, layers and encoders, from its `config.json`.

use serde_json::Value;

use super::config::Config;
use super::layers::{self, Kind};
use super::quantized::Quantized;
use super::{Block, Cache, Model, Unknown, Weights, attention, feed_forward, recurrent};
use crate::catalog::sizing::Family;
use crate::util::text;

/// Reads the shape of a decoder-only language model.
pub fn from_config(file: &Value, families: &[Family]) -> Result<Model, String> {
    // A multimodal model has its language model in a section.
    let outer = Some(&file["thinker_config"]).filter(|section| section.is_object()).unwrap_or(file);
    let sections = ["text_config", "llm_config", "language_config"].map(|key| &outer[key]);
    let text_model = sections.into_iter().find(|section| section.is_object()).unwrap_or(outer);
    let architecture = text_model["model_type"].as_str().or(file["model_type"].as_str());
    let config = Config::new(&[text_model, file], architecture, families);
    if config.is_on("is_encoder_decoder") {
        return Err("it describes an encoder-decoder model, which these servers do not run".into());
    }
    add_up(&config, outer).map_err(|why| config.explain(why))
}

fn add_up(config: &Config, file: &Value) -> Result<Model, String> {
    let width = config.required(&["hidden_size", "n_embd", "d_model"])?;
    let count = layers::count(config)?;
    let vocabulary = config.required(&["vocab_size", "padded_vocab_size"])?;
    let mut unknowns = Vec::from_iter(config.unknown());
    let mut cache = Cache::default();
    let mut matrices = Vec::new();
    for layer in 0..count {
        let config = config.of_layer(layer);
        let kind = layers::kind(&config);
        let window = if let Kind::Window(tokens) = kind { Some(tokens) } else { None };
        for block in blocks(&config, kind, width, count, &mut unknowns)? {
            cache.add(block.cached_per_token, window);
            cache.state += block.state;
            matrices.extend(block.matrices.into_iter().map(|(name, size)| (layer, name, size)));
        }
    }

    let max_context =
        config.size(&["max_position_embeddings", "n_positions", "max_seq_len", "n_ctx"]);
    let positions = max_context.filter(|_| config.is_on("position_embeddings")).unwrap_or(0.0);
    let embedding_matrices = if config.is_on("tie_word_embeddings") { 1.0 } else { 2.0 };
    let outside_layers = width * (vocabulary * embedding_matrices + positions)
        + per_layer_embeddings(config, width, vocabulary) * count as f64
        + encoders(file, width, &mut unknowns);
    let in_vectors = width * (2.0 * count as f64 + 1.0);
    let in_matrices: f64 = matrices.iter().map(|(_, _, size)| size).sum();

    let quantized = Quantized::of(config);
    let float_bits = float_bits(config, file, quantized.is_some());
    unknowns.extend(quantized.as_ref().and_then(Quantized::unknown));
    let matrix_bits = (quantized.as_ref())
        .map_or(in_matrices * float_bits, |quantized| quantized.bits(&matrices, float_bits));
    Ok(Model {
        architecture: config.architecture.map(text::excerpt),
        weights: Weights {
            parameters: outside_layers + in_vectors + in_matrices,
            in_vectors,
            in_output: width * vocabulary,
            outside_layers,
            bytes: (matrix_bits + (outside_layers + in_vectors) * float_bits) / 8.0,
        },
        quantization: quantized.map(|quantized| quantized.method),
        width,
        cache,
        max_context: max_context.map(|tokens| tokens as u64),
        attention_heads: config.heads().unwrap_or(0.0) as u64,
        experts: feed_forward::experts(config).unwrap_or(0.0) as u64,
        is_counted: false,
        unknowns,
    })
}

/// The bits of a weight that is not quantized.
fn float_bits(config: &Config, file: &Value, is_quantized: bool) -> f64 {
    let stated = [config.get(&["dtype", "torch_dtype"]), &file["dtype"], &file["torch_dtype"]];
    match stated.into_iter().find_map(Value::as_str) {
        Some("float32") => 32.0,
        None if !is_quantized => 32.0,
        _ => 16.0,
    }
}

/// The blocks of `config`'s layer, which is one of `count`.
fn blocks(
    config: &Config,
    kind: Kind,
    width: f64,
    count: usize,
    unknowns: &mut Vec<Unknown>,
) -> Result<Vec<Block>, String> {
    let shares_cache =
        (count - config.layer) as f64 <= config.size(&["num_kv_shared_layers"]).unwrap_or(0.0);
    let attention =
        || attention::block(config, width, !matches!(kind, Kind::Window(_)), shares_cache);
    let mut guess = |name: &str| {
        if !unknowns.iter().any(|unknown| matches!(unknown, Unknown::Layer(_))) {
            unknowns.push(Unknown::Layer(text::excerpt(name)));
        }
        attention()
    };
    let mut blocks = match kind {
        Kind::Dense => return Ok(vec![feed_forward::dense(config, width, false)]),
        Kind::Experts => return Ok(vec![feed_forward::sparse(config, width)]),
        Kind::Full | Kind::Window(_) => vec![attention()?],
        Kind::Unknown(name) => vec![guess(name)?],
        Kind::Recurrent | Kind::Both => {
            vec![recurrent::block(config, width).map_or_else(|| guess("linear_attention"), Ok)?]
        }
    };
    if kind == Kind::Both {
        blocks.push(attention()?);
    }
    if !layers::has_one_block(config) {
        blocks.push(if feed_forward::is_sparse(config) {
            feed_forward::sparse(config, width)
        } else {
            feed_forward::dense(config, width, shares_cache)
        });
    }
    Ok(blocks)
}

/// The small Gemma models give each layer an embedding of its own, and three matrices to mix it in.
fn per_layer_embeddings(config: &Config, width: f64, vocabulary: f64) -> f64 {
    let rows = config.size(&["vocab_size_per_layer_input"]).unwrap_or(vocabulary);
    config.size(&["hidden_size_per_layer_input"]).unwrap_or(0.0) * (rows + 3.0 * width)
}

/// The parameters of the image and sound encoders. Each is taken for a plain transformer.
fn encoders(file: &Value, text_width: f64, unknowns: &mut Vec<Unknown>) -> f64 {
    let parameters = |config: Config| {
        let width = config.size(&["embed_dim", "hidden_size", "d_model"])?;
        let layers = config.size(&["depth", "num_hidden_layers", "encoder_layers"])?;
        let inner = config.size(&["intermediate_size", "encoder_ffn_dim"]).unwrap_or(4.0 * width);
        let matrices = if config.get(&["hidden_act"]) == "silu" { 3.0 } else { 2.0 };
        let merged = width * config.size(&["spatial_merge_size"]).unwrap_or(1.0).powi(2);
        Some(layers * width * (4.0 * width + matrices * inner) + merged * (merged + text_width))
    };
    let mut total = 0.0;
    for key in ["vision_config", "audio_config"].into_iter().filter(|key| file[key].is_object()) {
        match parameters(Config::new(&[&file[key]], None, &[])) {
            Some(parameters) => total += parameters,
            None => unknowns.push(Unknown::Encoder(key.into())),
        }
    }
    total
}
