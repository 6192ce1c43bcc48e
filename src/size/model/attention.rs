//! The size of one attention block.

use super::Block;
use super::config::Config;

const QUERIES: &str = "self_attn.q_proj";
const OUTPUT: &str = "self_attn.o_proj";

/// A block that `shares_cache` uses the keys and values of an earlier layer.
pub fn block(
    config: &Config,
    width: f64,
    is_full: bool,
    shares_cache: bool,
) -> Result<Block, String> {
    let heads = config.heads()?;
    if let Some(rank) = config.size(&["kv_lora_rank"]) {
        return latent(config, width, heads, rank);
    }
    // Gemma 4's full layers have their own heads.
    let global = |key: &str| config.size(&[key]).filter(|_| is_full);
    let key_size = global("global_head_dim")
        .or(config.size(&["head_dim", "attention_head_dim", "kv_channels"]))
        .unwrap_or(width / heads);
    let value_size = config.size(&["v_head_dim"]).unwrap_or(key_size);
    let kv_heads = if shares_cache {
        0.0
    } else if config.is_on("multi_query") && !config.is_on("new_decoder_architecture") {
        1.0
    } else {
        global("num_global_key_value_heads")
            .filter(|_| config.flag("attention_k_eq_v") != Some(false))
            .or(config.size(&["swa_num_key_value_heads"]).filter(|_| !is_full))
            .or(config.size(&[
                "num_key_value_heads",
                "num_kv_heads",
                "n_head_kv",
                "multi_query_group_num",
            ]))
            .unwrap_or(heads)
    };
    let gate = if config.is_on("attn_output_gate") { value_size } else { 0.0 };
    // Values that come from the keys' matrix are still cached apart, since they are not rotated.
    let value_matrices = if is_full && config.is_on("attention_k_eq_v") { 0.0 } else { 1.0 };
    Ok(Block {
        matrices: vec![
            (QUERIES, width * heads * (key_size + gate)),
            ("self_attn.k_proj", width * kv_heads * key_size),
            ("self_attn.v_proj", width * kv_heads * value_size * value_matrices),
            (OUTPUT, width * heads * value_size),
        ],
        cached_per_token: kv_heads * (key_size + value_size),
        state: 0.0,
    })
}

/// Latent attention caches one short vector in place of every head's keys and values.
fn latent(config: &Config, width: f64, heads: f64, rank: f64) -> Result<Block, String> {
    let rope = config.count(&["qk_rope_head_dim"]).ok_or("it has no usable `qk_rope_head_dim`")?;
    let plain = config.required(&["qk_nope_head_dim"])?;
    let value = config.required(&["v_head_dim"])?;
    let queries = heads * (rope + plain);
    let query_rank = config.size(&["q_lora_rank"]);
    let mut matrices = match query_rank {
        Some(rank) => {
            vec![("self_attn.q_a_proj", width * rank), ("self_attn.q_b_proj", rank * queries)]
        }
        None => vec![(QUERIES, width * queries)],
    };
    // Sparse attention has an indexer, with one more key for each token.
    let index_size = config.size(&["index_head_dim"]).unwrap_or(0.0);
    let index_queries = index_size * config.size(&["index_n_heads"]).unwrap_or(0.0);
    matrices.extend([
        ("self_attn.kv_a_proj_with_mqa", width * (rank + rope)),
        ("self_attn.kv_b_proj", rank * heads * (plain + value)),
        (
            "self_attn.indexer.wq_b",
            query_rank.unwrap_or(width) * index_queries + width * index_size,
        ),
        (OUTPUT, heads * value * width),
    ]);
    Ok(Block { matrices, cached_per_token: rank + rope + index_size, state: 0.0 })
}
