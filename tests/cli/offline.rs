//! What needs no key: the catalog, inspection, verdicts, plans and the refusal of bad input.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::*;

/// Compares all that `inspect` says of a file with its entry in expected.json.
pub fn assert_inspection(world: &World, path: &str, expected: &Value) {
    let all = world.run(&["inspect", "--json", "--modules", path]).exits(0).json();
    let modules = expected["modules"].as_array().unwrap();
    let file = &all[if modules.is_empty() { "files_without_gpu_code" } else { "files" }][0];
    assert_eq!(
        (&file["format"], &file["needs"], &file["runtime"]),
        (&expected["format"], &expected["needed"], &expected["runtime"]),
        "{path}"
    );
    assert_eq!(file["modules"], modules.len(), "{path}");
    for (seen, module) in file["module_list"].as_array().unwrap().iter().zip(modules) {
        assert_eq!(seen["has_kernels"], module["has_kernels"], "{path}");
        assert!(
            module["file_offset"].is_null()
                || expected["absent"].is_string()
                || seen["offset"] == module["file_offset"],
            "{path}"
        );
        assert_eq!(seen["place"] == "relocatable", module["section"] == "__nv_relfatbin", "{path}");
        let entries = |module: &Value, arch: &dyn Fn(&Value) -> Value| -> Vec<Value> {
            module["entries"]
                .as_array()
                .unwrap()
                .iter()
                .map(|entry| {
                    json!([entry["kind"], arch(entry), entry["ptx_isa"], entry["compression"]])
                })
                .collect()
        };
        assert_eq!(
            entries(seen, &|entry| json!(format!("sm_{}", entry["target"].as_str().unwrap()))),
            entries(module, &|entry| entry["arch"].clone()),
            "{path}"
        );
    }
    for (kind, prefix) in [("sass", "sm_"), ("ptx", "compute_")] {
        let entries = modules
            .iter()
            .filter(|module| module["has_kernels"] == true)
            .flat_map(|module| module["entries"].as_array().unwrap());
        let targets: BTreeSet<String> = entries
            .filter(|entry| entry["kind"] == kind)
            .map(|entry| entry["arch"].as_str().unwrap().replace("sm_", prefix))
            .collect();
        assert_eq!(
            serde_json::from_value::<BTreeSet<String>>(file[kind].clone()).unwrap(),
            targets,
            "{path}"
        );
    }
    match (modules.is_empty(), expected["runtime"].as_str().unwrap()) {
        (false, _) if !path.contains("lto") => {
            assert_eq!(file["cuda"], expected["toolkit"], "{path}")
        }
        (true, "shared") => assert_eq!(file["cuda"], "12", "{path}"),
        _ => assert_eq!(file["cuda"], Value::Null, "{path}"),
    }
}

pub fn expected_files() -> serde_json::Map<String, Value> {
    serde_json::from_value(
        serde_json::from_slice::<Value>(&std::fs::read(fixture("expected.json")).unwrap()).unwrap()
            ["files"]
            .take(),
    )
    .unwrap()
}

#[test]
fn inspect_agrees_with_what_cuobjdump_showed_of_every_fixture() {
    let (world, files) = (World::offline(), expected_files());
    let stored: Vec<_> =
        files.iter().filter(|(_, expected)| expected["absent"].is_null()).collect();
    assert_eq!(stored.len(), files.len() - 2, "all but the two static runtimes");
    stored.iter().for_each(|(name, expected)| assert_inspection(&world, &fixture(name), expected));
}

#[test]
fn inspect_finds_the_ptx_among_the_strings_of_a_real_rust_program() {
    let file = &World::offline().run(&["inspect", "--json", BINARY]).exits(0).json()["files"][0];
    assert_eq!(
        (&file["ptx"], &file["ptx_isa"], &file["cpu"]),
        (&json!(["compute_50", "compute_75"]), &json!("6.5"), &json!("x86_64"))
    );
}

#[test]
fn check_gives_each_verdict_its_exit_code() {
    let world = World::offline();
    let (sm86, partial) =
        (fixture("cuda12.9-sm86-sass-only"), fixture("cuda12.9-two-units-linked-by-nvcc"));
    let cases: [(&[&str], i32, &str, Value); 7] = [
        (&[&sm86, "--gpu-type", "l40s"], 0, "runs", Value::Null),
        (&[&sm86, "--compute-capability", "9.0"], 1, "fails", json!("no-kernel-image")),
        (&[&partial, "--gpu-type", "H100"], 6, "partly", json!("no-kernel-image")),
        (
            &[
                "--cuda",
                "12.9",
                "--arch",
                "compute_80",
                "--gpu-type",
                "L40S,H100,RTX 6000 Ada",
                "--driver",
                "580",
            ],
            0,
            "runs",
            Value::Null,
        ),
        (
            &["--cuda", "13.0", "--arch", "sm_89", "--gpu-type", "L40S", "--driver", "550"],
            1,
            "fails",
            json!("driver-too-old"),
        ),
        (
            &[
                "--cuda",
                "13.0",
                "--arch",
                "sm_89",
                "--gpu-type",
                "L40S",
                "--driver",
                "550",
                "--forward-compat",
            ],
            0,
            "runs",
            Value::Null,
        ),
        (
            &["--cuda", "14.0", "--arch", "sm_89", "--gpu-type", "L40S"],
            6,
            "unknown",
            json!("cannot-tell"),
        ),
    ];
    for (args, code, verdict, cause) in cases {
        let said = world.run(&[&["check", "--json"], args].concat()).exits(code).json();
        assert_eq!((&said["verdict"], &said["cause"]), (&json!(verdict), &cause), "{args:?}");
    }
    let text = world.run(&["check", &sm86, "--gpu-type", "H100"]).stdout;
    assert!(
        text.contains("-gencode arch=compute_90,code=sm_90")
            && text.contains("RTX 2000 Ada ($0.24/h"),
        "{text}"
    );
    assert!(world.run(&["check", &sm86]).exits(0).stdout.contains("no-kernel-image"));
}

#[test]
fn gpus_and_plan_work_from_the_dated_snapshot() {
    let world = World::offline();
    let l4 = world.run(&["--json", "gpus", "NVIDIA L4"]).exits(0).json()["gpus"].take();
    assert_eq!(
        (
            l4.as_array().unwrap().len(),
            &l4[0]["vram_gb"],
            &l4[0]["usd_per_hour"],
            &l4[0]["price_date"]
        ),
        (1, &json!(24), &json!(0.49), &json!("2026-10-07"))
    );
    assert_eq!(world.run(&["gpus", "--json", "V100S"]).json()["gpus"][0]["last_driver"], "580");
    let plan = world
        .run(&[
            "plan",
            "--json",
            "--gpu-type",
            "2xH100",
            "--binary",
            &fixture("cuda13.0-sm75-to-sm120"),
        ])
        .exits(0)
        .json();
    assert_eq!(plan["prices"], "snapshot");
    let first = &plan["candidates"][0];
    assert_eq!(
        (&first["provider_id"], &first["usd_per_hour"], &first["min_cuda"]),
        (&json!("NVIDIA H100 PCIe"), &json!(5.78), &json!("13.0"))
    );
    world.run(&["plan", "--gpu-type", "RTX 3070"]).exits(3).says("use --cloud community");
}

#[test]
fn a_job_file_reads_the_same_however_it_was_saved_and_flags_override_it() {
    let world = World::offline();
    let clean = "name = \"dqn\"\ncommand = \"./train --epochs {epochs}\"\nupload = [\"train\"]\nparams = { epochs = 100 }\n\
                 gpu = { type = [\"L40S\", \"RTX A6000\"], count = 1, max_price = 1.20 }\nbudget = { max_cost = 12, max_time = \"8h\" }\n\
                 [metrics]\nloss = { better = \"lower\", within = \"5%\" }\n";
    world.write("train", std::fs::read(fixture("cuda12.9-sm86-sass-only")).unwrap());
    let planned = |file: &[u8], flags: &[&str]| {
        world.write("gpudeploy.toml", file);
        let plan = world.run(&[&["plan", "--json"], flags].concat()).exits(0).json();
        plan["candidates"]
            .as_array()
            .unwrap()
            .iter()
            .map(|candidate| candidate["gpu"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let saved = format!(
        "\u{feff}{}",
        clean.replace('\n', "\r\n").replace("L40S", "l40s").replace("1.20", "\"$1.20\"")
    );
    for file in [
        clean.into(),
        saved.clone().into_bytes(),
        saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>(),
    ] {
        assert_eq!(planned(&file, &[]), ["RTX A6000", "L40S"]);
    }
    assert_eq!(planned(clean.as_bytes(), &["--max-price", "1"]), ["RTX A6000"]);
}

#[test]
fn bad_input_is_named_before_anything_is_rented() {
    let mut world = World::new(json!({}));
    world.write("cut", &std::fs::read(fixture("cuda12.9-sm86-sass-only")).unwrap()[..9000]);
    world.write("typo.toml", "name = 'x'\ncomand = 'true'\n");
    world.write("unit.toml", "[budget]\nmax_time = 8\n");
    world.write("dos.sh", "#!/bin/sh\r\necho hi\r\n");
    world.write("a-file", "");
    world.write("empty.toml", "\r\n");
    world.set("TOKEN", "hf_secretvalue");
    let cases: [(&[&str], &str); 21] = [
        (&["empty.toml"], "empty.toml is empty"),
        (&["--command", "./absent"], "starts ./absent, and there is no such file"),
        (&["--command", "python3 absent.py"], "absent.py"),
        (&["--command", "/runpod-volume/train"], "needs --volume"),
        (&["--command", "./cut"], "cut is damaged or truncated"),
        (&["--command", "./dos.sh"], "Windows line endings"),
        (&["--command", "true", "--upload", "absent"], "absent to upload"),
        (&["typo.toml"], "typo.toml, line 2: unknown field `comand`"),
        (&["typo.toml"], "did you mean `command`?"),
        (&["unit.toml"], "line 2: `8` is not a positive duration with a unit"),
        (&["plna"], "did you mean `gpudeploy plan`?"),
        (&["--gpu-type", "L40X"], "L40S"),
        (&["--gpu-type", "RTX 6000"], "say which one"),
        (&["--max-cost", "0"], "not a positive amount"),
        (&["--command", "true", "--secret", "UNSET"], "UNSET is not set"),
        (&["--command", "true", "--secret", "hf_secretvalue"], "was given its value"),
        (
            &["--command", "echo hf_secretvalue", "--secret", "TOKEN"],
            "the value of TOKEN is in the command",
        ),
        (&["--command", "true", "--env", &format!("K={KEY}")], "holds the account key"),
        (&["--command", "true", "--volume", "absent"], "no network volume `absent`"),
        (
            &["--command", "true", "--output", "x", "--into", "a-file/out"],
            "outputs cannot be written",
        ),
        (&["--command", "true", "--store", "s3://bucket"], "no credentials for the bucket"),
    ];
    for (args, words) in cases {
        let ran = world.run(&[&["--json"], args].concat()).exits(2).says(words);
        assert!(
            ran.json()["error"]["next"].as_str().is_some_and(|next| !next.is_empty()),
            "{args:?}"
        );
        assert!(!ran.stderr.contains(KEY) && !ran.stderr.contains("hf_secretvalue"), "{args:?}");
    }
    world.control(json!({ "set": { "balance": 0.5 } }));
    assert_eq!(world.job("true", &[]).exits(2).json()["cause"], "no-funds");
    world.set("RUNPOD_API_KEY", "expired");
    assert_eq!(world.job("true", &[]).exits(2).json()["cause"], "bad-key");
    assert!(world.creates().is_empty());
}

#[test]
fn with_no_key_nothing_is_simulated_unasked() {
    let ran = World::offline()
        .job("true", &["--allow-cuda13"])
        .exits(2)
        .says("RUNPOD_API_KEY")
        .says("no longer needed");
    assert_eq!((&ran.json()["cause"], &ran.json()["simulated"]), (&json!("no-key"), &json!(false)));
    World::offline().run(&[]).exits(2).says("Usage");
}

#[test]
fn the_key_is_also_read_from_runpodctls_settings() {
    let mut world = World::new(json!({}));
    world.set("RUNPOD_API_KEY", "");
    std::fs::create_dir(world.home().join(".runpod")).unwrap();
    std::fs::write(
        world.home().join(".runpod/config.toml"),
        format!("apikey = '{KEY}'\r\napiurl = 'unused'\r\n"),
    )
    .unwrap();
    assert_eq!(world.run(&["plan", "--json"]).exits(0).json()["prices"], "live");
}
