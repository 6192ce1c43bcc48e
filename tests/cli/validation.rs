//! `compare`, `validate`, and what follows from a validation.

use serde_json::{Value, json};

use crate::harness::*;

const REFERENCE: [&str; 8] =
    ["--from", "A6000", "--to", "L40S", "--baseline-price", "1.20", "--candidate-price", "0.89"];

/// `resolver=passed smoke=simulated …`
fn phases(report: &Value) -> String {
    stages(&json!({ "stages": report["phases"] }))
}

fn migrate(world: &World, more: &[&str]) -> Ran {
    let example = repository("examples/migration").display().to_string();
    world.run(&[&["validate", &example, "--json", "--into", "out"], &REFERENCE[..], more].concat())
}

fn rented(world: &World) -> Vec<String> {
    world
        .creates()
        .iter()
        .map(|create| create["gpu"]["id"].as_str().unwrap().replace("NVIDIA ", ""))
        .collect()
}

#[test]
fn the_reference_migration_passes_in_a_rehearsal_and_says_that_todays_prices_differ() {
    let world = World::offline();
    let report = migrate(&world, &["--rehearse", "--min-saving", "25%"]).exits(0).json();
    assert_eq!(
        phases(&report),
        "resolver=passed smoke=simulated quick=passed production=passed baseline=passed"
    );
    assert_eq!(
        (
            &report["verdict"],
            &report["simulated"],
            report["hourly_saving_pct"].as_f64().unwrap().round()
        ),
        (&json!("pass"), &json!(true), 26.0)
    );
    let reward = &report["metrics"][1];
    assert!(
        reward["candidate"].as_f64() > Some(0.7) && reward["candidate"] == reward["baseline"],
        "it should have learnt the way: {reward}"
    );
    assert!(report["payback"]["yearly_saving_usd"].as_f64() > Some(0.0));
    for page in ["out/report.md", "out/report.html"].map(|name| world.read(name)) {
        assert!(
            page.contains("SIMULATED")
                && page.contains("the L40S is 26% cheaper per hour")
                && page.contains("% more expensive per hour"),
            "{page}"
        );
    }
    assert_eq!(world.read("out/report.html").matches("<svg").count(), 2);
}

#[test]
fn a_drift_fails_in_production_on_one_pod_a_side_and_the_baseline_is_measured_once() {
    let world = World::new(json!({}));
    let report = migrate(&world, &["--param", "fault=drift"]).exits(1).json();
    assert_eq!(
        phases(&report),
        "resolver=passed smoke=simulated quick=passed production=failed baseline=passed"
    );
    assert_eq!(
        (&report["verdict"], report["metrics"][0]["change_pct"].as_f64().unwrap().round()),
        (&json!("fail"), 8.0)
    );
    assert_eq!(rented(&world), ["L40S", "RTX A6000"]);
    let billed: f64 =
        world.run(&["cost", "--json"]).json()["simulated_total"]["cost_usd"].as_f64().unwrap();
    assert!((report["cost_usd"].as_f64().unwrap() - billed).abs() < 2e-5);

    let report =
        migrate(&world, &["--param", "fault=drift", "--within", "10%", "--metric", "reward"])
            .exits(0)
            .json();
    assert!(
        report["phases"][4]["detail"].as_str().unwrap().starts_with("reused from run"),
        "{report}"
    );
    assert_eq!(rented(&world).len(), 3);
    migrate(&world, &[]).exits(0);
    assert_eq!(rented(&world)[3..], ["L40S", "RTX A6000"], "other inputs need a new baseline");
    world.assert_no_pod_is_left();
}

#[test]
fn with_no_model_saved_it_fails_in_quick_and_rents_nothing_more() {
    let world = World::new(json!({}));
    let report = migrate(&world, &["--param", "fault=no-model"])
        .exits(1)
        .says("did not write the output model.json")
        .json();
    assert_eq!(
        phases(&report),
        "resolver=passed smoke=simulated quick=failed production=skipped baseline=skipped"
    );
    assert_eq!((&report["verdict"], rented(&world)), (&json!("fail"), vec!["L40S".to_owned()]));
    world.assert_no_pod_is_left();
}

#[test]
fn each_way_to_fail_by_itself_stops_before_the_baseline_is_rented() {
    let hopper_only = fixture("cuda12.9-sm90a-sass-only");
    let cases: [(&[&str], i32, &str, usize); 7] = [
        (&["--command", &hopper_only], 3, "no code for L40S", 0),
        (
            &["--smoke", "echo x >model", "--command", "echo loss=1", "--output", "model"],
            1,
            "production failed: the job did not write",
            1,
        ),
        (
            &["--command", "echo loss=1", "--upload", "old", "--output", "old"],
            1,
            "was there before",
            1,
        ),
        (&["--command", "echo loss=1; touch model", "--output", "model"], 1, "is empty", 1),
        (
            &[
                "--smoke",
                "echo 'CUDA error: no kernel image is available for execution on the device'",
                "--command",
                "true",
            ],
            1,
            "quick failed: the job exited with code 0",
            1,
        ),
        (&["--command", "echo loss=nan"], 1, "NaN", 1),
        (&["--command", "sleep 600", "--plan", "short.toml"], 5, "reached its cap of 12s", 1),
    ];
    each(cases, |(job, code, words, pods)| {
        let world = World::new(json!({}));
        world.write("old", "a model from last week");
        world.write(
            "short.toml",
            "[[phase]]\nname = 'all'\nrun = 'command'\nmax_time = '12s'\nchecks = ['metrics']",
        );
        let ran = world.run(
            &[&["validate", "--json", "--from", "A6000", "--to", "L40S", "--metric", "loss"], job]
                .concat(),
        );
        assert_eq!(ran.exits(code).says(words).json()["verdict"], "fail");
        assert_eq!(rented(&world).len(), pods, "{job:?}");
        world.assert_no_pod_is_left();
    });
}

#[test]
fn a_log_can_be_the_baseline_and_a_name_stays_text_in_the_report() {
    let world = World::new(json!({}));
    world.write("old.csv", "epoch;<script>;=1+1\n1;0,5;2\n");
    let job = [
        "--name",
        "<script>alert(1)</script>",
        "--command",
        "printf '<script>,=1+1\\n0.5,2\\n' >m.csv",
        "--metrics-file",
        "m.csv",
        "--into",
        "out",
    ];
    let metrics = ["--metric", "<script>:lower", "--metric", "=1+1:lower"];
    let report = world
        .run(
            &[&["validate", "--json", "--to", "L40S", "--baseline", "old.csv"], &job[..], &metrics]
                .concat(),
        )
        .exits(6)
        .json();
    assert_eq!((&report["metrics"][0]["verdict"], rented(&world).len()), (&json!("pass"), 1));
    assert!(
        report["reason"].as_str().unwrap().contains("a simulated run says nothing"),
        "{report}"
    );
    for page in ["out/report.md", "out/report.html"].map(|name| world.read(name)) {
        assert!(page.contains("&lt;script&gt;alert") && !page.contains("<script"), "{page}");
    }
    let csv = world
        .run(
            &[
                &["compare", "--csv", "--baseline", "old.csv", "--candidate", "old.csv"],
                &metrics[..],
            ]
            .concat(),
        )
        .exits(0)
        .stdout;
    assert!(csv.contains("\n'=1+1,2,2,0,"), "{csv}");
    world
        .run(&[
            "validate",
            "--to",
            "L40S",
            "--baseline",
            "old.csv",
            "--command",
            "true",
            "--metric",
            "loss",
        ])
        .exits(2)
        .says("never appears");
    assert_eq!(rented(&world).len(), 1);
}

#[test]
fn measurements_order_the_plan_and_open_the_gate_only_when_they_are_real() {
    // The L4 is the cheapest by the hour, the L40S by the run, and the H100 the fastest.
    let world = World::new(
        json!({ "prices": { "NVIDIA L4": 0.4, "NVIDIA L40S": 0.5, "NVIDIA RTX A6000": 0.6, "NVIDIA H100 PCIe": 9.0, "NVIDIA A40": 0.45 } }),
    );
    world.write("job.sh", "case $GPUDEPLOY_SIMULATED_GPU in *L40S) sleep 2;; *H100*) ;; *A40) exit 1;; *) sleep 5;; esac; echo loss=1");
    let file = "\u{feff}# ours\r\ncommand = 'sh job.sh'\r\nupload = '.'\r\nrequire_validation = true\r\n[gpu]\r\ntype = 'a6000'  # for now\r\n";
    world.write("gpudeploy.toml", file);
    let order = |more: &[&str]| {
        let plan = world
            .run(
                &[
                    &["plan", "--json", "--gpu-type", "L4,L40S,H100 PCIe,A40,RTX 4090", "--force"],
                    more,
                ]
                .concat(),
            )
            .exits(0)
            .json();
        let word = |one: &Value| {
            format!(
                "{}{}",
                one["gpu"].as_str().unwrap(),
                if one["cost_per_run_usd"].is_null() { "" } else { "*" }
            )
        };
        plan["candidates"].as_array().unwrap().iter().map(word).collect::<Vec<_>>().join(", ")
    };
    let gated = || world.run(&["plan", "--gpu-type", "L40S"]);
    world.run(&["adopt"]).exits(1).says("has not been validated on any GPU");

    let report = world
        .run(&["validate", "--json", "--to", "L4,H100 PCIe,A40,L40S", "--min-saving", "1%"])
        .exits(0)
        .json();
    let ranked: Vec<_> = report["ranking"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| format!("{} {}", one["gpu"].as_str().unwrap(), one["verdict"].as_str().unwrap()))
        .collect();
    assert_eq!((ranked.len(), &ranked[3][..]), (4, "A40 fail"));
    assert!(
        ranked.iter().position(|one| one == "L40S pass")
            < ranked.iter().position(|one| one == "L4 pass"),
        "{ranked:?}"
    );
    assert_eq!(order(&[]), "L4, A40, L40S, RTX 4090, H100 PCIe");
    gated().exits(3).says("requires a validation");
    world.run(&["adopt"]).exits(1).says("was simulated");

    world.pretend_all_was_real();
    assert_eq!(order(&[]).replace("H100 PCIe*, ", ""), "L40S*, L4*, RTX 4090, A40");
    assert_eq!(order(&["--pick", "speed"]), "H100 PCIe*, L40S*, L4*, RTX 4090, A40");
    assert_eq!(order(&["--pick", "price"]), "L4*, L40S*, RTX 4090, H100 PCIe*, A40");
    world.run(&["--gpu-type", "A40"]).exits(3).says("requires a validation");
    world.run(&["plan"]).exits(0);
    world.run(&["adopt", "--to", "L40S"]).exits(0);
    assert_eq!(world.read("gpudeploy.toml"), file.replace("'a6000'", "\"L40S\""));
    gated().exits(0);
    world.run(&["rollback"]).exits(0);
    assert_eq!(world.read("gpudeploy.toml"), file);
    world.run(&["rollback"]).exits(2).says("has adopted no GPU");

    world.write("job.sh", "echo another program");
    gated().exits(3);
    world.run(&["adopt"]).exits(1).says("the program has changed");
    world.assert_no_pod_is_left();
}

#[test]
fn compare_reads_runs_and_files_and_gives_the_saving() {
    let world = World::new(json!({}));
    world.write("a.log", "score is 10 points\n");
    world.write(
        "b.log",
        [
            &[0xFF, 0xFE][..],
            &"score is 9.6 points\r\n"
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>(),
        ]
        .concat(),
    );
    let files = |more: &[&str]| {
        world.run(
            &[&["compare", "--json", "--baseline", "a.log", "--candidate", "b.log"], more].concat(),
        )
    };
    for (from, saving) in [("1.20", 26.0), ("$1.60", 44.0)] {
        let found = files(&[
            "--metric",
            "score:higher",
            "--pattern",
            r"score=is (\S+)",
            "--baseline-price",
            from,
            "--candidate-price",
            "0.89",
        ])
        .exits(0)
        .json();
        assert_eq!(
            (found["hourly_saving_pct"].as_f64().unwrap().round(), &found["run_saving_pct"]),
            (saving, &Value::Null)
        );
        assert!(found["notes"].to_string().contains("noise is unknown"));
    }
    files(&["--metric", "score:higher", "--pattern", r"score=is (\S+)", "--within", "3 %"])
        .exits(1);
    files(&["--metric", "score:higher"]).exits(6);
    files(&[]).exits(6);
    files(&["--metric", "score"]).exits(2).says("score:higher");
    files(&["--within", "0.05"]).exits(2).says("write the % sign");

    world.job("echo loss=1", &["--name", "old", "--smoke", "echo loss=nan"]).exits(0);
    world.job("echo loss=1.01 >&2", &["--name", "new"]).exits(0);
    let ran = world
        .run(&["compare", "--json", "--baseline", "old", "--candidate", "new"])
        .exits(0)
        .says("differ in their program");
    assert_eq!(
        (&ran.json()["simulated"], &ran.json()["run_saving_pct"]),
        (&json!(true), &json!(0.0))
    );
    world
        .run(&["compare", "--baseline", "old", "old", "--candidate", "new"])
        .exits(2)
        .says("named twice");
}

#[test]
fn neither_an_old_local_output_nor_a_refused_baseline_passes() {
    let world = World::new(json!({}));
    let validate = |command: &str| {
        world.run(&[
            "validate",
            "--from",
            "A6000",
            "--to",
            "L40S",
            "--metric",
            "loss",
            "--speed-within",
            "900%",
            "--into",
            "out",
            "--output",
            "model",
            "--command",
            command,
        ])
    };
    let on_the_baseline = r#"echo loss=1; echo 1 >model; case $GPUDEPLOY_SIMULATED_GPU in *A6000) echo 'CUDA error: no kernel image is available for execution on the device';; esac"#;
    for _ in 0..2 {
        validate(on_the_baseline).exits(6).says("on the baseline, production failed");
    }
    validate("echo loss=1").exits(1).says("the job did not write it");
}

#[test]
fn a_cap_that_the_job_did_not_use_up_says_nothing_against_the_gpu() {
    let validate = |world: &World, more: &[&str]| {
        world.run(
            &[&["validate", "--json", "--from", "A6000", "--command", "sleep 600"], more].concat(),
        )
    };
    each([json!([{ "is_stuck": true }]), json!([])], |hosts| {
        let ran = validate(
            &World::new(json!({ "hosts": hosts })),
            &["--to", "L40S", "--max-time", "15s"],
        );
        assert_eq!(ran.exits(5).json()["verdict"], "inconclusive");
    });
    validate(&World::new(json!({})), &["--to", "2xL40S"])
        .exits(2)
        .says("set the job's gpu.count to 2");
}

#[test]
fn a_job_files_limit_reads_alike_however_it_is_written_and_saved() {
    let world = World::offline();
    world.write("old.log", "loss=1");
    world.write("new.log", "loss=1.07");
    let compare = |within: &str| {
        world.write(
            "gpudeploy.toml",
            format!("\u{feff}[metrics]\r\nloss = {{ better = 'Lower', within = {within} }}\r\n"),
        );
        world.run(&["compare", "--baseline", "old.log", "--candidate", "new.log"])
    };
    for (within, code) in
        [("'8%'", 0), ("\"8 %\"", 0), ("'8\u{a0}%'", 0), ("'6%'", 1), ("\"6 %\"", 1)]
    {
        compare(within).exits(code);
    }
    compare("8%").exits(2).says("line 2: string values must be quoted");
}

#[test]
fn the_quoted_maximum_is_the_same_while_a_gpu_is_out_of_stock() {
    let quote = |to: &str, no_stock: &[&str]| {
        let world = World::new(json!({ "no_stock": no_stock }));
        let args = ["--from", "A6000", "--to", to, "--wait", "1s", "--gpu-count", "2"];
        let ran = world.run(&[&["validate", "--command", "false"], &args[..]].concat());
        let (_, rest) = ran.stderr.split_once(": at most ").unwrap_or_else(|| panic!("{ran:?}"));
        rest.lines().next().unwrap().to_owned()
    };
    let in_stock = quote("L40S", &[]);
    assert_eq!(quote("L40S", &["NVIDIA L40S"]), in_stock);
    assert_eq!(quote("L40S", &["NVIDIA RTX A6000"]), in_stock);
    // Only the more expensive members of the family are out of stock.
    assert_eq!(quote("H100", &["NVIDIA H100 80GB HBM3", "NVIDIA H100 NVL"]), quote("H100", &[]));
}

fn validate_once(world: &World, to: &str, job: &[&str]) -> Ran {
    let args = [
        "validate",
        "--json",
        "--from",
        "A6000",
        "--to",
        to,
        "--into",
        "out",
        "--speed-within",
        "9000%",
    ];
    world.run(&[&args[..], job].concat())
}

#[test]
fn a_pass_is_a_move_only_if_a_run_is_cheaper_at_the_billed_prices() {
    let job = ["--command", "echo loss=1; echo elapsed: 600s"];
    let given = [&job[..], &["--baseline-price", "1.20", "--candidate-price", "0.89"]].concat();
    let cases: [(&str, &[&str], &str, &str); 3] = [
        ("L4", &job, "move", "verdict pass\">Recommendation (SIMULATED): move to L4"),
        (
            "H100",
            &job,
            "stay",
            "verdict inconclusive\">Recommendation (SIMULATED): stay on RTX A6000",
        ),
        ("L40S", &given, "stay", "more at the billed prices"),
    ];
    each(cases, |(to, job, advice, words)| {
        let world = World::new(json!({ "prices": { "NVIDIA L4": 0.2 } }));
        let report = validate_once(&world, to, job).exits(0).json();
        assert_eq!(
            (&report["verdict"], &report["recommendation"]),
            (&json!("pass"), &json!(advice))
        );
        let page = world.read("out/report.html");
        assert!(page.contains(words) && page.contains("That the model is saved"), "{page}");
    });
}

#[test]
fn a_fault_of_the_host_does_not_count_against_the_gpu() {
    each(["exit 1", "echo loss=1"], |then| {
        let world = World::new(json!({}));
        let job =
            format!("echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'; {then}");
        let ran = validate_once(&world, "L40S", &["--command", &job]);
        let report = ran.exits(6).says("the host was at fault").json();
        assert_eq!(
            (&report["verdict"], &report["recommendation"]),
            (&json!("inconclusive"), &json!("undecided"))
        );
        world.assert_no_pod_is_left();
    });
}

#[test]
fn a_program_on_a_volume_is_described_as_the_pod_saw_it() {
    let world = World::offline();
    let program = world.path("vol/binaries/train");
    world.write("vol/binaries/train", "");
    std::fs::copy(fixture("cuda12.9-compute80-ptx-only"), program).unwrap();
    let volume = ["--rehearse", "--volume", "abc", "--rehearse-volume", "vol"];
    let command = ["--command", "/runpod-volume/binaries/train; echo loss=1"];
    let report = validate_once(&world, "L40S", &[&volume[..], &command].concat()).json();
    assert!(
        report["phases"][0]["detail"].as_str().unwrap().contains("judged on the pod"),
        "{report}"
    );
    let found = &report["compatibility"];
    assert_eq!(
        (&found["cuda"], &found["sass"], &found["ptx"]),
        (&json!("12.9"), &json!([]), &json!(["compute_80"]))
    );
    assert!(
        found["min_driver"].as_str().unwrap().starts_with("575") && found["driver"].is_string(),
        "{found}"
    );
}
