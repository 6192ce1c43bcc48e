//! The size of one feed-forward block, dense or with experts.

use super::Block;
use super::config::Config;

const DENSE: [&str; 3] = ["mlp.up_proj", "mlp.down_proj", "mlp.gate_proj"];
const ROUTED: [&str; 3] =
    ["mlp.experts.0.up_proj", "mlp.experts.0.down_proj", "mlp.experts.0.gate_proj"];
const SHARED: [&str; 3] =
    ["mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj", "mlp.shared_expert.gate_proj"];
const SIZE: [&str; 5] =
    ["block_ff_dim", "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"];

/// The number of experts in a layer that has them.
pub fn experts(config: &Config) -> Option<f64> {
    config
        .size(&["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"])
        .filter(|experts| *experts > 1.0 && config.flag("enable_moe_block") != Some(false))
}

/// Whether `config`'s layer has experts.
pub fn is_sparse(config: &Config) -> bool {
    if experts(config).is_none() {
        return false;
    }
    let listed = (config.own(&["mlp_layer_types"]).as_str().map(|kind| kind != "dense"))
        .or(config.is_listed(&["moe_layers"]));
    let first =
        config.count(&["first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"]);
    let by_frequency = if config.get(&["moe_layer_freq"]).is_array() {
        config.count(&["moe_layer_freq"]).map(|flag| flag == 1.0)
    } else {
        config.is_at("moe_layer_freq", "")
    };
    let rules = [
        first.map(|first| config.layer as f64 >= first),
        config.is_listed(&["mlp_only_layers"]).map(|is_dense| !is_dense),
        config.ends_group(&[
            "decoder_sparse_step",
            "interleave_moe_layer_step",
            "moe_layer_interval",
        ]),
        config.is_at("expert_layer_period", "expert_layer_offset"),
        by_frequency,
    ];
    listed.unwrap_or(!rules.contains(&Some(false)))
}

/// The matrices of a block, each with the same number of parameters. The last one, the gate, is optional.
fn matrices(config: &Config, names: [&'static str; 3], each: f64) -> Vec<(&'static str, f64)> {
    let count = if config.flag("gated_mlp") == Some(false) { 2 } else { 3 };
    names[..count].iter().map(|name| (*name, each)).collect()
}

/// In a layer that `shares_cache`, Gemma 4 may make the block twice as wide.
pub fn dense(config: &Config, width: f64, shares_cache: bool) -> Block {
    let mut inner = (config.size(&["intermediate_size_mlp", "shared_intermediate_size"]))
        .or(config.size(&SIZE))
        .unwrap_or(4.0 * width);
    if config.is_on("block_auto_adjust_ff_dim") {
        let multiple = config.size(&["block_multiple_of"]).unwrap_or(256.0);
        let factor = config.count(&["block_ffn_dim_multiplier"]).unwrap_or(1.0);
        inner = ((2.0 * inner / 3.0).floor() * factor / multiple).ceil() * multiple;
    }
    if shares_cache && config.is_on("use_double_wide_mlp") {
        inner *= 2.0;
    }
    Block { matrices: matrices(config, DENSE, width * inner), ..Block::default() }
}

/// Every expert is in memory, although a token uses only a few of them.
pub fn sparse(config: &Config, width: f64) -> Block {
    let experts = experts(config).unwrap_or(1.0);
    let inner = (config.size(&["moe_intermediate_size", "expert_intermediate_size"]))
        .or(config.size(&SIZE))
        .unwrap_or(4.0 * width);
    let shared_experts =
        ["n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert"];
    let shared = config
        .size(&[
            "shared_expert_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "shared_intermediate_size",
        ])
        .unwrap_or(inner * config.size(&shared_experts).unwrap_or(0.0));
    // Nemotron's experts may work in a narrower space, with a matrix to it and one back.
    let latent = config.size(&["moe_latent_size"]);
    let mut all = matrices(config, ROUTED, experts * inner * latent.unwrap_or(width));
    all.extend(matrices(config, SHARED, width * shared));
    all.push(("mlp.gate", width * experts));
    all.extend(latent.map(|latent| ("mlp.fc1_latent_proj", 2.0 * width * latent)));
    // Gemma 4 keeps its dense block beside the experts.
    if config.is_on("enable_moe_block") {
        all.extend(dense(config, width, false).matrices);
    }
    Block { matrices: all, ..Block::default() }
}
