use serde_json::{Value, json};

use super::fit::size;
use super::model::from_config;
use super::servers::{Origin, Setup};
use super::tune::{Card, Hardware, tune};
use crate::catalog::Catalog;
use crate::catalog::sizing::Profile;

/// `batch level`, and then the letters of what is on: mixed precision, gradient checkpointing, TF32, flash attention, compile.
fn settings(name: &str, memory_mib: u64, profile: &Profile) -> String {
    let catalog = Catalog::built_in();
    let capability = catalog
        .find_gpus(name)
        .map_or(crate::cuda::Version::new(12, 0), |found| found.gpus[0].capability.unwrap());
    let config = tune(
        Hardware::new(vec![Card::new(0, name, capability, memory_mib, None)], None),
        16,
        profile,
        false,
        catalog,
    )
    .config;
    let flags = [
        config.mixed_precision,
        config.gradient_checkpointing,
        config.use_tf32,
        config.use_flash_attention,
        config.compile_model,
    ];
    let letters: String =
        "mgtfc".chars().zip(flags).filter_map(|(letter, is_on)| is_on.then_some(letter)).collect();
    format!("{} {:?} {letters}", config.batch_size, config.optimization_level)
}

#[test]
fn every_row_of_the_training_table_by_the_name_and_memory_that_the_driver_reports() {
    let rows = [
        ("NVIDIA A100-SXM4-40GB", 40960, "256 O2 mtfc"),
        ("NVIDIA A100 80GB PCIe", 81920, "512 O2 mtfc"),
        ("NVIDIA RTX A6000", 49140, "256 O2 mtfc"),
        ("NVIDIA A40", 46068, "128 O2 mtfc"),
        ("NVIDIA A10", 23028, "64 O2 mtc"),
        ("Tesla V100-SXM2-16GB", 16384, "64 O1 mg"),
        ("Tesla V100-PCIE-32GB", 32768, "128 O1 m"),
        ("Tesla T4", 15360, "32 O1 mg"),
        ("NVIDIA GeForce RTX 4090", 24564, "128 O2 mtfc"),
        ("NVIDIA GeForce RTX 4080", 16376, "96 O2 mtfc"),
        ("NVIDIA GeForce RTX 4070", 12282, "64 O1 mgtc"),
        ("NVIDIA GeForce RTX 3090", 24576, "96 O1 mtc"),
        ("NVIDIA GeForce RTX 3080", 10240, "32 O1 mgtc"),
        ("NVIDIA GeForce RTX 3080", 12288, "48 O1 mtc"),
        ("NVIDIA GeForce RTX 3070", 8192, "32 O1 mgtc"),
        ("NVIDIA GeForce RTX 3060", 12288, "48 O1 mt"),
        ("NVIDIA GeForce RTX 3050 Laptop GPU", 4095, "16 O1 mg"),
        ("NVIDIA GeForce RTX 3050", 8192, "24 O1 mg"),
        // By rule.
        ("NVIDIA L40S", 46068, "256 O2 mtfc"),
        ("NVIDIA A10G", 23028, "128 O2 mtfc"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 16376, "64 O2 mtfc"),
        ("NVIDIA GeForce RTX 2080 Ti", 11264, "32 O1 mg"),
        ("NVIDIA GeForce GTX 1660 Ti", 6144, "16 O0 g"),
        ("Tesla P40", 24576, "128 O0 "),
        ("NVIDIA Unheard Of", 98000, "512 O2 mtfc"),
    ];
    for (name, memory_mib, expected) in rows {
        assert_eq!(settings(name, memory_mib, &Profile::default()), expected, "{name}");
    }
}

#[test]
fn a_profile_changes_the_settings_and_the_hardware_wins() {
    let built_in = |name: &str| Catalog::built_in().tuning.profiles[name].clone();
    let eager: Profile =
        serde_json::from_value(json!({ "use_tf32": true, "use_flash_attention": true })).unwrap();
    assert_eq!(settings("Tesla T4", 15360, &built_in("ultra_performance")), "64 O2 mgc");
    assert_eq!(settings("NVIDIA A40", 46068, &built_in("memory_saver")), "64 O1 mgtfc");
    assert_eq!(settings("Tesla T4", 15360, &built_in("inference_only")), "128 O1 mc");
    assert_eq!(settings("Tesla P40", 24576, &built_in("ultra_performance")), "256 O0 ");
    assert_eq!(settings("Tesla T4", 15360, &eager), "32 O1 mg");
}

fn shape(
    width: u32,
    layers: u32,
    heads: (u32, u32),
    inner: u32,
    vocabulary: u32,
    more: Value,
) -> Value {
    let mut config = json!({
        "hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads.0, "num_key_value_heads": heads.1,
        "intermediate_size": inner, "vocab_size": vocabulary, "torch_dtype": "bfloat16",
    });
    json_patch::merge(&mut config, &more);
    config
}

/// The shapes and the counts are those that the makers publish, model-recalled.
#[test]
fn grouped_queries_experts_and_latent_attention_give_the_published_sizes() {
    let latent = json!({
        "n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048, "first_k_dense_replace": 3,
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
    });
    let models = [
        ("Llama 3 8B", shape(4096, 32, (32, 8), 14336, 128_256, json!({})), 8.03, 131_072),
        ("Llama 2 7B", shape(4096, 32, (32, 32), 11008, 32000, json!({})), 6.74, 524_288),
        (
            "Mixtral 8x7B",
            shape(4096, 32, (32, 8), 14336, 32000, json!({ "num_local_experts": 8 })),
            46.7,
            131_072,
        ),
        (
            "Qwen3 30B A3B",
            shape(
                2048,
                48,
                (32, 4),
                6144,
                151_936,
                json!({ "num_experts": 128, "moe_intermediate_size": 768, "head_dim": 128 }),
            ),
            30.5,
            98_304,
        ),
        ("DeepSeek V3", shape(7168, 61, (128, 128), 18432, 129_280, latent), 671.0, 70_272),
    ];
    for (name, config, billions, bytes_per_token) in models {
        let model = from_config(&json!({ "text_config": config }), &[]).unwrap();
        let sizing = size(&model, None, 1000, 3, &Catalog::built_in().serving);
        assert!(
            (sizing.weights_bytes as f64 / 2e9 / billions - 1.0).abs() < 0.002,
            "{name}: {sizing:?}"
        );
        assert_eq!(sizing.kv_cache_bytes, 3000 * bytes_per_token, "{name}");
    }
}

fn setup(origin: Option<&Origin>) -> Setup<'_> {
    Setup {
        origin,
        quantization: "none",
        to_apply: None,
        context: 8192,
        users: 1,
        gpu_count: 1,
        attention_heads: 28,
        room_gb: None,
    }
}

/// Ollama's `--quantize` takes no GGUF type. vLLM has no `bitsandbytes`, and its `fp8` is deprecated.
#[test]
fn every_quantization_becomes_one_that_the_servers_accept() {
    let rules = &Catalog::built_in().serving;
    let written = rules.quantizations.iter().map(|known| {
        let setup = Setup { to_apply: Some(known), ..setup(None) };
        let modelfile = setup.modelfile();
        assert!(!modelfile.contains("--quantize"), "{modelfile}");
        let kind = modelfile.lines().nth(1).unwrap().rsplit(' ').next().unwrap();
        format!("{kind} {}", setup.vllm()["quantization"].as_str().unwrap())
    });
    let expected = [
        "Q8_0 fp8_per_tensor",
        "Q6_K mxfp4",
        "Q5_K_M mxfp4",
        "Q4_K_M mxfp4",
        "Q4_K_S mxfp4",
        "Q4_0 mxfp4",
    ];
    assert_eq!(written.collect::<Vec<_>>(), expected);
}

#[test]
fn a_hub_model_is_downloaded_unless_ollama_can_pull_it_as_it_is() {
    let q8_0 = Catalog::built_in().serving.quantizations.first();
    let shard = Some("q4/a-00001-of-00002.gguf");
    let cases = [
        (None, None, None, "o/m --local-dir ./o--m\n", "./converted.gguf"),
        (Some("v2"), Some("a.gguf"), None, "o/m a.gguf --revision v2 --local-dir", "./o--m/a.gguf"),
        (None, shard, None, "o/m --include 'q4/a-*.gguf' --local-dir", "./o--m/q4/a-*.gguf"),
        (None, Some("a-Q4_K_M.gguf"), None, "", "hf.co/o/m:a-Q4_K_M.gguf"),
        (None, Some("best-mix-of-all.gguf"), None, "", "hf.co/o/m:best-mix-of-all.gguf"),
        (None, Some("a-F16.gguf"), q8_0, "o/m a-F16.gguf --local-dir", "./model-q8_0.gguf"),
    ];
    for (revision, gguf, to_apply, download, from) in cases {
        let origin = Origin::Hub {
            repository: "o/m".into(),
            revision: revision.map(String::from),
            gguf: gguf.map(String::from),
        };
        let modelfile = Setup { to_apply, ..setup(Some(&origin)) }.modelfile();
        assert_eq!(
            modelfile.contains(&format!("hf download {download}")),
            !download.is_empty(),
            "{modelfile}"
        );
        assert!(modelfile.contains(&format!("\nFROM {from}\n")), "{modelfile}");
    }
}

#[test]
fn a_model_in_ollamas_store_is_not_quantized_and_a_note_says_so() {
    let rules = &Catalog::built_in().serving;
    let origin = Origin::Ollama("small:fp16".into());
    let setup = Setup { to_apply: rules.quantizations.first(), ..setup(Some(&origin)) };
    assert!(
        setup.modelfile().contains("run:\n#   ollama create NAME -f Modelfile\nFROM small:fp16\n")
    );
    assert!(super::notes::on_servers(&setup, None, None, rules)[0].contains("pull its q8_0 tag"));
}

#[test]
fn gpus_that_cannot_divide_the_heads_divide_the_layers() {
    for (gpu_count, tensor, pipeline) in [(4, 4, None), (8, 4, Some(2)), (3, 1, Some(3))] {
        let settings = Setup { gpu_count, ..setup(None) }.vllm();
        assert_eq!(
            (
                settings["tensor-parallel-size"].as_u64(),
                settings["pipeline-parallel-size"].as_u64()
            ),
            (Some(tensor), pipeline)
        );
    }
}
