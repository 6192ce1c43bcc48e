//! The size of one block that keeps a fixed state in place of a KV cache.

use super::Block;
use super::config::Config;

/// `None` if the keys are not those of any kind that we know.
pub fn block(config: &Config, width: f64) -> Option<Block> {
    short_convolution(config, width)
        .or_else(|| gated_delta_net(config, width))
        .or_else(|| kimi_delta(config, width))
        .or_else(|| mamba(config, width))
        .or_else(|| lightning(config, width))
}

/// The inputs that a convolution remembers in each channel.
fn remembered(config: &Config) -> f64 {
    config.size(&["linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel"]).unwrap_or(4.0) - 1.0
}

fn with_state(matrices: &[(&'static str, f64)], state: f64) -> Option<Block> {
    Some(Block { matrices: matrices.into(), cached_per_token: 0.0, state })
}

/// LFM2.
fn short_convolution(config: &Config, width: f64) -> Option<Block> {
    let kernel = config.size(&["conv_L_cache"])?;
    let matrices = [("conv.in_proj", 3.0 * width * width), ("conv.out_proj", width * width)];
    with_state(&matrices, width * (kernel - 1.0))
}

/// Qwen3-Next, Qwen3.5 and OLMo Hybrid.
fn gated_delta_net(config: &Config, width: f64) -> Option<Block> {
    let heads = config.size(&["linear_num_value_heads"])?;
    let key_size = config.size(&["linear_key_head_dim"])?;
    let keys = config.size(&["linear_num_key_heads"])? * key_size;
    let values = heads * config.size(&["linear_value_head_dim"])?;
    let channels = 2.0 * keys + values;
    let matrices = [
        ("linear_attn.in_proj_qkv", width * channels),
        ("linear_attn.in_proj_z", width * values),
        ("linear_attn.in_proj_b", width * 2.0 * heads),
        ("linear_attn.out_proj", values * width),
    ];
    with_state(&matrices, key_size * values + channels * remembered(config))
}

/// Kimi Linear.
fn kimi_delta(config: &Config, width: f64) -> Option<Block> {
    let nested = Config::new(&[config.get(&["linear_attn_config"])], None, &[]);
    let heads = config.size(&["linear_num_heads"]).or(nested.size(&["num_heads"]))?;
    let size = config.size(&["linear_head_dim"]).or(nested.size(&["head_dim"]))?;
    let inner = heads * size;
    let matrices = [
        ("self_attn.q_proj", 3.0 * width * inner),
        ("self_attn.g_a_proj", 2.0 * size * (width + inner) + width * heads),
        ("self_attn.o_proj", inner * width),
    ];
    with_state(&matrices, inner * (size + 3.0 * remembered(config)))
}

/// Mamba 2 has heads, and Mamba 1 does not.
fn mamba(config: &Config, width: f64) -> Option<Block> {
    let state = config.size(&["mamba_d_state", "ssm_state_size", "state_size"])?;
    let heads = config.size(&["mamba_n_heads", "mamba_num_heads", "num_heads"]);
    let inner = config
        .size(&["mamba_d_ssm"])
        .or_else(|| Some(heads? * config.size(&["mamba_head_dim"])?))
        .unwrap_or(width * config.size(&["mamba_expand", "expand"]).unwrap_or(2.0));
    let (channels, inputs) = if let Some(heads) = heads {
        let groups = config.size(&["mamba_n_groups", "n_groups"]).unwrap_or(1.0);
        let channels = inner + 2.0 * groups * state;
        (channels, width * (inner + channels + heads))
    } else {
        let rank =
            config.size(&["mamba_dt_rank", "time_step_rank"]).unwrap_or((width / 16.0).ceil());
        (inner, inner * (2.0 * width + 2.0 * rank + 3.0 * state))
    };
    let matrices = [("mamba.in_proj", inputs), ("mamba.out_proj", inner * width)];
    with_state(&matrices, inner * state + channels * remembered(config))
}

/// MiniMax's lightning attention.
fn lightning(config: &Config, width: f64) -> Option<Block> {
    let heads = config.heads().ok().filter(|_| config.is_on("lightning_attention"))?;
    let size = config.size(&["head_dim"]).unwrap_or(width / heads);
    with_state(&[("self_attn.qkv_proj", 5.0 * width * heads * size)], heads * size * size)
}
