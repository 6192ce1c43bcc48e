//! `tune`, `matrix` and `fit`.

use std::process::Command;

use serde_json::{Value, json};

use crate::driver::stand_ins;
use crate::harness::*;

#[test]
#[ignore = "needs NVIDIA's headers and bubblewrap"]
fn tune_gives_the_laptop_example_and_follows_the_cgroup() {
    let mut world = World::offline();
    world.set("LD_LIBRARY_PATH", stand_ins().display());
    for (name, value) in [
        ("NAME", "NVIDIA GeForce RTX 3050 Laptop GPU"),
        ("ARCH", "86"),
        ("MIB", "4095"),
        ("SMS", "16"),
        ("CUDA", "12010"),
    ] {
        world.set(&format!("STAND_IN_{name}"), value);
    }
    let tune_within = |quota: &str| {
        world.write("cgroup/cpu.max", format!("{quota} 100000\n"));
        world.write("cgroup/cgroup.controllers", "cpu\n");
        world.write("proc/self/cgroup", "0::/\n");
        std::os::unix::fs::symlink(BINARY, world.path("proc/self/exe")).ok();
        let mut command = world.program(
            "bwrap",
            &[
                "--dev-bind",
                "/",
                "/",
                "--bind",
                "cgroup",
                "/sys/fs/cgroup",
                "--bind",
                "proc",
                "/proc",
                "--setenv",
                "LD_PRELOAD",
            ],
        );
        command.arg(stand_ins().join("cores.so")).args([BINARY, "tune", "--into", "out"]);
        Started::new(&mut command).finish().exits(0);
        (
            serde_json::from_str::<Value>(&world.read("out/gpu_config.json")).unwrap(),
            world.read("out/set_gpu_env.sh"),
        )
    };
    let expected = json!({
        "gpu_info": {
            "available": true, "count": 1, "cuda_version": "12.1", "cudnn_version": null,
            "devices": [{ "index": 0, "name": "NVIDIA GeForce RTX 3050 Laptop GPU", "compute_capability": "8.6", "memory_gb": 4.0, "memory_mb": 4095, "multi_processor_count": 16 }],
        },
        "config": {
            "device": "cuda", "mixed_precision": true, "batch_size": 16, "num_workers": 2, "pin_memory": true, "optimization_level": "O1",
            "gradient_checkpointing": true, "use_tf32": false, "compile_model": false, "use_channels_last": false, "use_flash_attention": false,
            "max_split_size_mb": 64, "persistent_workers": true, "prefetch_factor": 2,
        },
    });
    let script = "export CUDA_DEVICE_ORDER=PCI_BUS_ID\nexport CUDA_MEMORY_FRACTION=0.75\nexport MKL_NUM_THREADS=4\nexport OMP_NUM_THREADS=4\n";
    assert_eq!(tune_within("max"), (expected, script.into()));
    let (config, script) = tune_within("200000");
    assert!(
        config["config"]["num_workers"] == 1 && script.contains("OMP_NUM_THREADS=1\n"),
        "{config} {script}"
    );
}

#[test]
fn profiles_come_from_the_flag_the_variable_or_the_users_file() {
    let mut world = World::offline();
    let config = |world: &World, more: &[&str]| {
        world.run(&[&["tune", "--json", "--gpu-type", "a40"], more].concat()).exits(0).json()["config"].take()
    };
    world.write("custom_gpu_profiles.yaml", "\u{feff}profiles:\r\n  Mine:\r\n    batch_size_multiplier: 0.25  # small\r\n    use_tf32: no\r\n");
    world.set("GPU_PROFILE", "memory_saver");
    assert_eq!(config(&world, &[])["batch_size"], 64);
    let mine = config(&world, &["--profile", "mine"]);
    assert_eq!((&mine["batch_size"], &mine["use_tf32"]), (&json!(32), &json!(false)));
    let cpu = config(&world, &["--force-cpu"]);
    assert_eq!(
        [&cpu["device"], &cpu["mixed_precision"], &cpu["optimization_level"]],
        [&json!("cpu"), &json!(false), &json!("O0")]
    );
    world.run(&["tune", "--profile", "fast"]).exits(2).says("ultra_performance");
    world.write("custom_gpu_profiles.yaml", "profiles:\n  mine:\n    batchsize: 3\n");
    world.run(&["tune", "--profile", "mine"]).exits(2).says("batchsize").says("line 3");
}

#[test]
fn every_job_gets_the_settings_of_its_gpu_and_keeps_its_own() {
    let world = World::new(json!({}));
    let command = "cat gpu_config.json set_gpu_env.sh; echo $CUDA_MEMORY_FRACTION/$OMP_NUM_THREADS";
    let ran = world
        .job(command, &["--env", "OMP_NUM_THREADS=7", "--env", "GPU_PROFILE=memory_saver"])
        .exits(0);
    ran.says("\"batch_size\": 128")
        .says("NVIDIA L40S")
        .says("export OMP_NUM_THREADS=7")
        .says("0.95/7");
    world.write("gpu_config.json", "my own");
    assert!(
        !world
            .job(command, &["--upload", "gpu_config.json"])
            .exits(0)
            .says("my own")
            .stderr
            .contains("batch_size")
    );
}

#[test]
fn the_matrix_and_the_plan_price_idle_gpus() {
    let world = World::offline();
    let cells = world.run(&["matrix", "--json"]).exits(0).json()["cells"].take();
    let cell = |workload: &str, count: u32| {
        cells
            .as_array()
            .unwrap()
            .iter()
            .find(|cell| {
                cell["workload"] == workload && cell["gpu"] == "L40S" && cell["count"] == count
            })
            .unwrap()
            .clone()
    };
    assert_eq!(cells.as_array().unwrap().len(), 11 * 7 * 4);
    assert_eq!(
        [
            cell("nerf", 1)["status"].clone(),
            cell("nerf", 8)["status"].clone(),
            cell("multi-gpu-training", 8)["speedup"].clone()
        ],
        [json!("full"), json!("idle-gpus"), json!(6.5)]
    );
    assert_eq!(cell("nerf", 8)["wasted_usd_per_hour"], 7.63);

    let plan =
        |more: &[&str]| world.run(&[&["plan", "--json", "--command", "true"], more].concat());
    plan(&["--workload", "nerf", "--gpu-type", "L40S", "--gpu-count", "8"])
        .exits(0)
        .says("7 of 8 would sit idle, wasting $7.63/h");
    plan(&["--workload", "alphafold", "--gpu-type", "L4"]).exits(3).says("needs 40 GB");
    assert!(
        plan(&["--workload", "multi-gpu-training", "--gpu-count", "8"]).json()["notes"]
            .to_string()
            .contains("23% more than on one")
    );
    assert!(
        plan(&["--workload", "pinn", "--cloud", "community"]).json()["candidates"][0]["vram_gb"]
            .as_u64()
            < Some(16)
    );
    plan(&["--workload", "mine"]).exits(2).says("workloads.toml");
    std::fs::create_dir(world.home().join("catalog")).unwrap();
    std::fs::write(
        world.home().join("catalog/workloads.toml"),
        "[[workloads]]\nname = 'mine'\nmin_vram_gb = 90\nmax_gpus = 2",
    )
    .unwrap();
    let mine = world
        .run(&["matrix", "--json", "--workload", "mine", "--gpu-type", "L40S,B200"])
        .exits(0)
        .json();
    let statuses: Vec<_> = mine["cells"]
        .as_array()
        .unwrap()
        .iter()
        .map(|cell| cell["status"].as_str().unwrap())
        .collect();
    assert_eq!(statuses[3..], ["no-fit", "full", "full", "idle-gpus", "idle-gpus"]);
}

#[test]
fn fit_gives_the_tiers_or_the_best_quantization_that_fits() {
    let world = World::offline();
    let fit = |args: &[&str]| world.run(&[&["fit", "--json"], args].concat());
    for (gpu, quantization, context) in
        [("RTX 4090", "none", 8192), ("T4", "q4_0", 4096), ("RTX 3060", "q4_0", 2048)]
    {
        let found = fit(&["--gpu-type", gpu, "--into", "out"]).exits(0).json();
        assert_eq!(
            (&found["quantization"], &found["context"], found["tiers"].as_array().unwrap().len()),
            (&json!(quantization), &json!(context), 3)
        );
        let written: Value = serde_saphyr::from_str(&world.read("out/ollama-config.yaml")).unwrap();
        assert_eq!(
            written,
            json!({ "gpu": { "enabled": true, "memory_limit": "80%", "model_swap": true, "quantization": quantization } })
        );
    }
    let config = json!({ "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256, "torch_dtype": "bfloat16" });
    let config = config.to_string().replace('}', r#","time_step_limit": [0.0, Infinity]}"#);
    world.write("m/config.json", format!("\u{feff}{config}\r\n"));
    for (gpu, users, quantization, code) in [
        ("L4", "1", "none", 0),
        ("T4", "1", "q8_0", 0),
        ("T4", "8", "q4_0", 0),
        ("T4", "16", "q4_0", 1),
    ] {
        let found =
            fit(&["m", "--gpu-type", gpu, "--users", users, "--into", "out"]).exits(code).json();
        assert_eq!(
            (&found["quantization"], &found["fits"], found["kv_cache_gb"].as_f64()),
            (&json!(quantization), &json!(code == 0), users.parse().ok())
        );
        assert!(
            world.read("out/ollama.env").contains(&format!("OLLAMA_NUM_PARALLEL={users}\n"))
                && world.read("out/vllm.yaml").contains("max-model-len: 8192")
        );
    }
    let first = fit(&["m/config.json"]).exits(0).json()["gpus"][0].take();
    assert!(first["vram_gb"].as_u64().unwrap() * first["count"].as_u64().unwrap() >= 20, "{first}");
    world.write("m/model.safetensors", "version https://git-lfs.github.com/spec/v1");
    world.write(
        "cut.gguf",
        b"GGUF\x03\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff",
    );
    fit(&["m"]).exits(2).says("Git LFS");
    fit(&["cut.gguf"]).exits(2).says("cut short");
    fit(&["./absent"]).exits(2).says("no file or folder");
}

#[test]
fn tune_for_a_named_gpu_does_not_count_this_machines_cores() {
    let world = World::offline();
    let tune = |more: &[&str]| {
        world
            .run(&[&["tune", "--json", "--gpu-type", "A100", "--gpu-count", "2"], more].concat())
            .exits(0)
    };
    let assumed = tune(&[]).says("assume 16 CPU cores").says("--cpus").json();
    assert_eq!(
        (&assumed["config"]["num_workers"], &assumed["env"]["OMP_NUM_THREADS"]),
        (&json!(4), &json!("2"))
    );
    let given = tune(&["--cpus", "64"]);
    assert!(given.json()["env"]["OMP_NUM_THREADS"] == "8" && !given.stderr.contains("assume"));
}

fn llama_8b() -> Value {
    json!({ "model_type": "llama", "num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256, "torch_dtype": "bfloat16" })
}

#[test]
fn fit_writes_four_bit_settings_that_the_servers_accept() {
    let world = World::offline();
    world.write("my model/config.json", llama_8b().to_string());
    let prints = |args: &[&str], words: &str| {
        let printed = world.run(&[&["fit"], args].concat()).exits(0).stdout;
        assert!(printed.contains(words), "{printed}");
    };
    prints(
        &["my model/config.json", "--gpu-type", "RTX 3080", "--into", "out"],
        "vLLM quantizes to mxfp4 instead, in which the weights take 5.41 GiB.",
    );
    let folder = world.path("my model").canonicalize().unwrap();
    assert_eq!(
        world.read("out/Modelfile"),
        format!(
            "# In this folder, run:\n\
             #   python llama.cpp/convert_hf_to_gguf.py '{}' --outfile ./converted.gguf\n\
             #   llama-quantize ./converted.gguf ./model-q4_0.gguf Q4_0\n\
             #   ollama create NAME -f Modelfile\n\
             FROM ./model-q4_0.gguf\nPARAMETER num_ctx 8192\n",
            folder.display()
        )
    );
    assert!(world.read("out/vllm.yaml").contains("quantization: \"mxfp4\"\n"));
    prints(&["my model", "--gpu-type", "RTX 3070"], "and the model then does not fit");
    prints(&["my model", "--gpu-type", "V100"], "vLLM needs a GPU of compute capability 7.5");
    world.write("SMALL.JSON", llama_8b().to_string());
    prints(&["SMALL.JSON"], "8.03 billion parameters");
}

#[test]
fn fit_says_when_it_guesses_and_the_catalog_can_teach_it() {
    let world = World::offline();
    let mut config = llama_8b();
    json_patch::merge(
        &mut config,
        &json!({ "model_type": "llama9", "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32 }),
    );
    world.write("m/config.json", config.to_string());
    let printed = world.run(&["fit", "m"]).exits(0).stdout;
    assert!(printed.contains("only a guess: the architecture `llama9` is not known"), "{printed}");
    assert_eq!(world.run(&["fit", "m", "--json"]).json()["understood"], false);

    std::fs::create_dir(world.home().join("catalog")).unwrap();
    let row = "[[families]]\ntypes = 'llama9'\ndefaults = { sliding_window = 1024 }";
    std::fs::write(world.home().join("catalog/serving.toml"), row).unwrap();
    world.write(
        "m/hf_quant_config.json",
        r#"{ "quantization": { "quant_algo": "NVFP4", "group_size": 16 } }"#,
    );
    let found = world.run(&["fit", "m", "--json"]).exits(0).json();
    assert_eq!(
        [&found["understood"], &found["kv_cache_gb"], &found["quantization"]],
        [&json!(true), &json!(0.125), &json!("nvfp4")]
    );
}

/// The header of a GGUF file with two layers, one of them sliding, and one q8_0 matrix of 1,088 bytes.
fn small_gguf() -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let numbers = [
        ("block_count", 2_u32),
        ("embedding_length", 32),
        ("attention.head_count", 1),
        ("attention.sliding_window", 16),
    ];
    let mut file = [&b"GGUF\x03\0\0\0"[..], &1_u64.to_le_bytes(), &6_u64.to_le_bytes()].concat();
    file.extend([text("general.architecture"), vec![8, 0, 0, 0], text("gemma3")].concat());
    for (key, number) in numbers {
        file.extend(
            [text(&format!("gemma3.{key}")), vec![4, 0, 0, 0], number.to_le_bytes().into()]
                .concat(),
        );
    }
    file.extend(text("gemma3.attention.sliding_window_pattern"));
    file.extend([&[9, 0, 0, 0, 7, 0, 0, 0][..], &2_u64.to_le_bytes(), &[1, 0]].concat());
    file.extend(text("blk.0.attn_q.weight"));
    file.extend(
        [&[2, 0, 0, 0][..], &32_u64.to_le_bytes(), &32_u64.to_le_bytes(), &[8, 0, 0, 0], &[0; 8]]
            .concat(),
    );
    file
}

#[test]
fn fit_finds_an_ollama_name_in_the_local_store() {
    let mut world = World::offline();
    let store = world.path("store");
    world.set("OLLAMA_MODELS", store.display()).set("HF_ENDPOINT", NOWHERE);
    let layer = |kind: &str, digest: &str, size: u32| json!({ "mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{digest}"), "size": size });
    let manifest = json!({ "layers": [layer("license", "aa", 70), layer("model", "bb", 2000), layer("projector", "cc", 500)] });
    world.write("store/blobs/sha256-bb", small_gguf());
    for (path, name) in [
        ("registry.ollama.ai/library/small/1b-Q8_0", "Small:1b-q8_0"),
        ("registry.ollama.ai/library/small/latest", "small"),
        ("registry.ollama.ai/me/small/latest", "me/small"),
        ("hf.co/me/small-GGUF/Q8_0", "hf.co/me/small-GGUF:Q8_0"),
    ] {
        world.write(&format!("store/manifests/{path}"), manifest.to_string());
        let found = world.run(&["fit", name, "--context", "100", "--json"]).exits(0).json();
        assert_eq!(
            [&found["weights_bytes"], &found["kv_cache_bytes"]],
            [1088 + 500, 128 * (100 + 16)]
        );
        assert!(
            found["ollama"]["modelfile"]
                .as_str()
                .unwrap()
                .contains(&format!("Modelfile\nFROM {name}\n"))
        );
    }
    for (tag, content, error) in [
        ("cloud", json!({ "layers": null }).to_string(), "may be a cloud model"),
        ("lost", json!({ "layers": [layer("model", "dd", 1)] }).to_string(), "its file is missing"),
        ("cut", "{".into(), "not a manifest"),
    ] {
        world.write(&format!("store/manifests/registry.ollama.ai/library/small/{tag}"), content);
        world.run(&["fit", &format!("small:{tag}")]).exits(2).says(error);
    }
    world.run(&["fit", "llama3:8b"]).exits(2).says("ollama pull llama3:8b").says("OWNER/NAME");
}

/// A hub that redirects, as Hugging Face does, and honours ranges. Returns its address, and how much it has sent.
fn hub() -> (String, std::sync::Arc<std::sync::atomic::AtomicUsize>) {
    let sent = std::sync::Arc::<std::sync::atomic::AtomicUsize>::default();
    let counter = sent.clone();
    let address = crate::http::serve(move |head| {
        let path = head[0].split(' ').nth(1).unwrap();
        let most = head
            .iter()
            .find_map(|line| line.strip_prefix("range: bytes=0-")?.parse::<usize>().ok())
            .unwrap()
            + 1;
        let (status, mut body) =
            match path.strip_prefix("/files/").map(|file| std::fs::read(tool("models").join(file)))
            {
                None if !head.contains(&"authorization: Bearer hf_secret".into()) => {
                    ("401 No".into(), Vec::new())
                }
                None => (
                    format!(
                        "302 Found\r\nlocation: /files/{}",
                        path.replace("/owner/", "")
                            .replace("gguf/resolve/main/", "")
                            .replace("resolve/main/", "")
                    ),
                    Vec::new(),
                ),
                Some(Ok(content)) => ("206 Part".into(), content),
                Some(Err(_)) => ("404 No".into(), Vec::new()),
            };
        body.truncate(most);
        counter.fetch_add(body.len(), std::sync::atomic::Ordering::Relaxed);
        (status, body)
    });
    (address, sent)
}

#[test]
#[ignore = "needs three real models and llama.cpp"]
fn fit_is_within_two_percent_of_real_weights_and_of_the_cache_that_llama_cpp_reports() {
    let ((address, sent), mut world) = (hub(), World::offline());
    world.set("HF_ENDPOINT", address).run(&["fit", "owner/gpt2"]).exits(2).says("HF_TOKEN");
    world.set("HF_TOKEN", "hf_secret");
    let figure = |key: &str, args: &[&str]| {
        world.run(&[&["fit", "--json"], args].concat()).exits(0).json()[key].as_f64().unwrap()
    };
    let assert_near = |what: &str, ours: f64, real: f64| {
        println!("{what}: {ours} against {real}, {:+.2}%", (ours / real - 1.0) * 100.0);
        assert!((ours / real - 1.0).abs() < 0.02, "{what}");
    };
    for model in ["SmolLM2-135M-Instruct", "distilgpt2", "gpt2"] {
        let file = std::fs::read(tool("models").join(model).join("model.safetensors")).unwrap();
        let header: Value = serde_json::from_slice(
            &file[8..][..u64::from_le_bytes(file[..8].try_into().unwrap()) as usize],
        )
        .unwrap();
        let bytes = |masks: bool| {
            let tensors = header
                .as_object()
                .unwrap()
                .iter()
                .filter(|(name, _)| masks || !name.ends_with(".attn.bias"));
            tensors
                .filter_map(|(_, tensor)| {
                    Some(tensor["data_offsets"][1].as_f64()? - tensor["data_offsets"][0].as_f64()?)
                })
                .sum()
        };
        assert_near(model, figure("weights_bytes", &[&format!("owner/{model}")]), bytes(true));
        // GPT-2's file also holds its attention masks, which are not weights.
        assert_near(
            &format!("{model}, from its config"),
            figure("weights_bytes", &[&format!("owner/{model}/config.json")]),
            bytes(false),
        );
    }
    for quantization in ["q4_0", "q8_0"] {
        let file = tool("models").join(format!("{quantization}.gguf"));
        let mut llama = Command::new(tool("llama/bin/llama-completion"));
        let said = Started::new(
            llama.arg("-m").arg(&file).args(["-c", "4096", "-n", "1", "-p", "Hi", "-no-cnv", "-v"]),
        )
        .finish()
        .exits(0)
        .stderr;
        let reported = |label: &str| {
            said.rsplit(label)
                .next()
                .unwrap()
                .split_whitespace()
                .next()
                .unwrap()
                .parse::<f64>()
                .unwrap()
                * f64::from(1 << 20)
        };
        for model in [
            &["owner/SmolLM2-135M-Instruct", "--quantization", quantization][..],
            &[&format!("owner/gguf/{quantization}.gguf")],
        ] {
            assert_near(
                &model.join(" "),
                figure("weights_bytes", model),
                reported("file size   ="),
            );
            assert_near(
                "its cache",
                figure("kv_cache_bytes", &[model, &["--context", "4096"]].concat()),
                reported("llama_kv_cache: size ="),
            );
        }
    }
    assert!(
        sent.load(std::sync::atomic::Ordering::Relaxed) < 20 << 20,
        "no weights should be downloaded"
    );
}
