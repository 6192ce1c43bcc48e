use std::collections::BTreeMap;

use proptest::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Cache, Model, Unknown, from_config, gguf};
use crate::catalog::Catalog;
use crate::size::fit::size;

/// The figures of a model that `transformers` built, written by `tests/tools/measure_models.py`.
/// The configurations are model-recalled.
#[derive(Deserialize)]
struct Measured {
    name: String,
    parameters: f64,
    per_token: f64,
    per_token_in_window: BTreeMap<u64, f64>,
    state: f64,
    config: Value,
}

fn measured() -> Vec<Measured> {
    include_str!("measured.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn read(config: &Value) -> Result<Model, String> {
    from_config(config, &Catalog::built_in().serving.families)
}

/// A measured model, with these changes to its configuration.
fn changed(name: &str, changes: Value) -> Result<Model, String> {
    let mut config = measured().into_iter().find(|row| row.name == name).unwrap().config;
    json_patch::merge(&mut config, &changes);
    read(&config)
}

fn cache(per_token: f64, in_windows: &[(u64, f64)], state: f64) -> Cache {
    Cache { per_token, per_token_in_window: in_windows.iter().copied().collect(), state }
}

#[test]
fn parameters_are_within_one_percent_and_the_cache_is_that_of_transformers() {
    for row in measured() {
        let model = read(&row.config).unwrap();
        let error = model.weights.parameters / row.parameters - 1.0;
        assert!(error.abs() < 0.01, "{}: {error}", row.name);
        let Measured { per_token, per_token_in_window, state, .. } = row;
        let expected = Cache { per_token, per_token_in_window, state };
        assert_eq!((model.cache, model.unknowns), (expected, Vec::new()), "{}", row.name);
    }
}

#[test]
fn a_window_stops_the_cache_from_growing_and_a_state_is_kept_for_each_user() {
    let bytes = |name: &str, context: u64, users: u32| {
        let model = changed(name, json!({})).unwrap();
        size(&model, None, context, users, &Catalog::built_in().serving).kv_cache_bytes
    };
    // Twelve layers of each kind, with 2,048 bytes for a token, and a window of 128.
    assert_eq!(bytes("gpt-oss 20B", 100, 1), 24 * 2048 * 100);
    assert_eq!(bytes("gpt-oss 20B", 1000, 3), 3 * 12 * 2048 * (1000 + 128));
    assert_eq!(bytes("Falcon Mamba 7B", 1_000_000, 2), 2 * 64 * 8192 * (16 + 3) * 4);
}

#[test]
fn each_way_to_name_the_sliding_layers_is_read() {
    let every_other = ["sliding_attention", "full_attention"].repeat(14);
    let cases = [
        (json!({ "layer_types": every_other }), 0),
        (json!({ "layer_types": every_other, "use_sliding_window": true }), 14),
        (
            json!({ "layer_types": every_other, "use_sliding_window": true, "sliding_window": null }),
            0,
        ),
        (json!({ "use_sliding_window": true, "sliding_window_pattern": "LLLG" }), 21),
        (json!({ "use_sliding_window": true, "sliding_window_pattern": 1 }), 0),
        (json!({ "use_sliding_window": true, "max_window_layers": 28 }), 0),
        (json!({ "use_sliding_window": null, "max_window_layers": null, "model_type": "new" }), 0),
        (
            json!({ "use_sliding_window": null, "max_window_layers": null, "model_type": "llama" }),
            0,
        ),
    ];
    for (changes, sliding) in cases {
        let model = changed("Qwen2.5 7B", changes.clone()).unwrap();
        assert_eq!(model.cache.per_token, 1024.0 * f64::from(28 - sliding), "{changes}");
    }
}

#[test]
fn what_is_not_understood_is_named() {
    let unknowns = |changes| changed("Llama 3.2 1B", changes).unwrap().unknowns;
    let cases = [
        (json!({ "model_type": "llama9" }), Unknown::Architecture("llama9".into())),
        (json!({ "model_type": null }), Unknown::NoArchitecture),
        (json!({ "layer_types": vec!["ring"; 16] }), Unknown::Layer("ring".into())),
        (json!({ "full_attention_interval": 4 }), Unknown::Layer("linear_attention".into())),
        (
            json!({ "quantization_config": { "quant_method": "vq" } }),
            Unknown::Quantization("vq".into()),
        ),
        (
            json!({ "vision_config": { "architecture": "cnn" } }),
            Unknown::Encoder("vision_config".into()),
        ),
    ];
    for (changes, expected) in cases {
        assert_eq!(unknowns(changes), [expected]);
    }
    let refusals = [
        (json!({ "model_type": "rwkv", "num_attention_heads": null }), "`rwkv` is not known"),
        (json!({ "num_hidden_layers": 1025 }), "the limit is 1 to 1024"),
        (json!({ "hybrid_override_pattern": "M*" }), "kinds of only 2"),
    ];
    for (changes, expected) in refusals {
        let why = changed("Llama 3.2 1B", changes).unwrap_err();
        assert!(why.contains(expected), "{why}");
    }
}

/// The mean bits of the matrices in a model's layers.
fn bits(name: &str, settings: &Value) -> f64 {
    let weights = changed(name, json!({ "quantization_config": settings })).unwrap().weights;
    let floats = weights.outside_layers + weights.in_vectors;
    (weights.bytes * 8.0 - floats * 16.0) / (weights.parameters - floats)
}

fn group(targets: &[&str], bits: u32, kind: &str, size: Option<u32>) -> Value {
    json!({ "targets": targets, "weights": { "num_bits": bits, "type": kind, "group_size": size }, "input_activations": { "num_bits": 16 } })
}

#[test]
fn each_method_gives_its_bits_and_its_scales() {
    let grouped = |method: &str, group: Value| json!({ "quant_method": method, "config_groups": { "any": group } });
    let cases = [
        (grouped("compressed-tensors", group(&["Linear"], 4, "int", Some(32))), 4.5),
        (grouped("compressed-tensors", group(&["Linear"], 4, "int", Some(128))), 4.125),
        (grouped("compressed-tensors", group(&["Linear"], 8, "float", None)), 8.0),
        (grouped("modelopt", group(&[], 4, "float", Some(16))), 4.5),
        (json!({ "quant_method": "modelopt", "quant_algo": "NVFP4" }), 4.5),
        (json!({ "quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4" }), 8.0),
        (json!({ "quant_method": "awq", "bits": 4, "group_size": 128 }), 4.15625),
        (json!({ "quant_method": "gptq", "bits": 3, "group_size": -1 }), 3.0),
        (json!({ "quant_method": "fp8", "weight_block_size": [128, 128] }), 8.0),
        (json!({ "quant_method": "bitsandbytes", "load_in_4bit": true }), 4.5),
        (
            json!({ "quant_method": "bitsandbytes", "load_in_4bit": false, "load_in_8bit": true }),
            8.0,
        ),
        (
            json!({ "quant_method": "quark", "global_quant_config": { "weight": { "dtype": "fp4", "group_size": 32 } } }),
            4.25,
        ),
        (json!({ "bits": 4, "group_size": 64 }), 4.25),
    ];
    for (settings, expected) in cases {
        assert_eq!(bits("Mistral Nemo", &settings), expected, "{settings}");
    }
}

#[test]
fn modules_that_a_checkpoint_skips_stay_floats() {
    // A layer of Mistral 7B has 40 Mi parameters in attention, and 3 x 56 Mi in its feed-forward block.
    let cases = [
        (json!(["lm_head", "re:.*mlp.gate$", "vision_tower.layers.0.self_attn", "re:("]), 0.0),
        (json!(["re:.*self_attn.*"]), 40.0),
        (json!(["model.layers.*.self_attn"]), 40.0),
        (json!(["down_proj"]), 56.0),
        (json!(["language_model.model.layers.1.mlp"]), 168.0 / 32.0),
        (json!(["model.layers.3*"]), 3.0 * 208.0 / 32.0),
    ];
    for (ignore, skipped) in cases {
        let found = bits("Mistral 7B v0.1", &json!({ "quant_method": "fp8", "ignore": ignore }));
        assert!((found - (8.0 + 8.0 * skipped / 208.0)).abs() < 1e-9, "{ignore}: {found}");
    }
    let mixed = json!({ "config_groups": {
        "a": group(&["Linear"], 8, "int", None), "b": group(&[r"re:.*mlp\..*"], 4, "int", Some(32)),
    } });
    assert!((bits("Mistral 7B v0.1", &mixed) - (40.0 * 8.0 + 168.0 * 4.5) / 208.0).abs() < 1e-9);
}

/// The published checkpoint has 12.8 GiB.
#[test]
fn mxfp4_covers_only_the_experts_of_gpt_oss() {
    let model =
        changed("gpt-oss 20B", json!({ "quantization_config": { "quant_method": "mxfp4" } }));
    assert_eq!((model.unwrap().weights.bytes / f64::from(1 << 30) * 10.0).round(), 128.0);
}

fn read_gguf(architecture: &str, changes: &Value) -> Model {
    let mut keys = json!({ "block_count": 12, "embedding_length": 256, "attention.head_count": 4, "attention.head_count_kv": 2 });
    json_patch::merge(&mut keys, changes);
    gguf::from_metadata(architecture, &keys, &Catalog::built_in().serving.gguf_families).unwrap()
}

#[test]
fn gguf_metadata_gives_the_sliding_layers() {
    let window = json!({ "attention.sliding_window": 512 });
    let cases = [
        ("gemma3", window.clone(), cache(512.0, &[(512, 2560.0)], 0.0)),
        ("gpt-oss", window.clone(), cache(1536.0, &[(512, 1536.0)], 0.0)),
        ("phi3", window, cache(3072.0, &[], 0.0)),
        ("llama4", json!({}), cache(768.0, &[(8192, 2304.0)], 0.0)),
        ("llama4", json!({ "attention.sliding_window": 0 }), cache(3072.0, &[], 0.0)),
        (
            "gemma4",
            json!({
                "block_count": 4, "attention.head_count_kv": [2, 2, 1, 1], "attention.shared_kv_layers": 1,
                "attention.sliding_window": 512, "attention.sliding_window_pattern": [1, 1, 0, 0],
                "attention.key_length": 512, "attention.value_length": 512,
                "attention.key_length_swa": 256, "attention.value_length_swa": 256,
            }),
            cache(1024.0, &[(512, 2048.0)], 0.0),
        ),
    ];
    for (architecture, changes, expected) in cases {
        let model = read_gguf(architecture, &changes);
        assert_eq!((model.cache, model.unknowns), (expected, Vec::new()), "{architecture}");
    }
    assert_eq!(read_gguf("new", &json!({})).unknowns, [Unknown::Architecture("new".into())]);
}

#[test]
fn gguf_metadata_gives_the_recurrent_and_latent_layers() {
    let with_ssm = |mut keys: Value| {
        let ssm = json!({ "ssm.conv_kernel": 4, "ssm.inner_size": 512, "ssm.state_size": 64, "ssm.group_count": 4 });
        json_patch::merge(&mut keys, &ssm);
        keys
    };
    let state = 512.0 * 64.0 + 3.0 * 1024.0;
    let cases = [
        (
            "qwen35",
            with_ssm(json!({ "block_count": 13, "nextn_predict_layers": 1 })),
            768.0,
            9.0 * state,
        ),
        (
            "nemotron_h",
            with_ssm(
                json!({ "block_count": 4, "attention.head_count_kv": [0, 0, 2, 0], "feed_forward_length": [0, 9, 0, 0] }),
            ),
            256.0,
            2.0 * state,
        ),
        ("falcon-h1", with_ssm(json!({})), 3072.0, 12.0 * state),
        (
            "mamba2",
            with_ssm(json!({ "attention.head_count": 0, "attention.head_count_kv": null })),
            0.0,
            12.0 * state,
        ),
        (
            "lfm2",
            json!({ "block_count": 2, "attention.head_count_kv": [0, 2], "shortconv.l_cache": 3 }),
            256.0,
            512.0,
        ),
        (
            "deepseek2",
            json!({ "attention.head_count_kv": 1, "attention.key_length": 576, "attention.key_length_mla": 192 }),
            12.0 * 576.0,
            0.0,
        ),
    ];
    for (architecture, changes, per_token, state) in cases {
        assert_eq!(
            read_gguf(architecture, &changes).cache,
            cache(per_token, &[], state),
            "{architecture}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 200, ..ProptestConfig::default() })]

    #[test]
    fn a_wrong_value_gives_an_error_or_a_finite_size(row: prop::sample::Index, key: prop::sample::Index, value in 0..8_usize) {
        let wrong = [json!(0), json!(-1), json!(0.5), json!(1e8), json!(u64::MAX), json!("é"), json!([]), json!({})];
        let lines: Vec<&str> = include_str!("measured.jsonl").lines().collect();
        let mut config = serde_json::from_str::<Measured>(lines[row.index(lines.len())]).unwrap().config;
        let keys = config.as_object_mut().unwrap();
        let position = key.index(keys.len());
        *keys.values_mut().nth(position).unwrap() = wrong[value].clone();
        if let Ok(model) = read(&config) {
            let total = size(&model, None, 100_000_000, 8, &Catalog::built_in().serving).total_gb;
            prop_assert!(total.is_finite() && total > 0.0);
        }
    }
}
