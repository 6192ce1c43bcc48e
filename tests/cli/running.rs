//! The main job, from the command line to the end of its pod.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn the_readmes_command_runs_the_example_through_every_stage() {
    let (world, readme) =
        (World::offline(), std::fs::read_to_string(repository("README.md")).unwrap());
    let line = readme.lines().find_map(|line| line.strip_prefix("cargo run -- ")).unwrap();
    std::os::unix::fs::symlink(repository("examples"), world.path("examples")).unwrap();
    let ran = world
        .run(&line.split_whitespace().take_while(|word| *word != "#").collect::<Vec<_>>())
        .exits(0)
        .says("SIMULATED: Runpod and the GPU");
    let last_line = ran.stderr.lines().last().unwrap();
    assert!(
        last_line.starts_with("SIMULATED run")
            && last_line.contains('$')
            && last_line.ends_with("confirmed gone."),
        "{last_line}"
    );
    assert!(ran.stdout.contains("drew 256 x 256") && !ran.stderr.contains('\x1b'));

    let report = &world.run(&["ps", "--json"]).exits(0).json()["runs"][0];
    assert_eq!(stages(report), "host=simulated smoke=simulated program=simulated trial=passed");
    let folder = format!("gpudeploy-runs/{}", report["run"].as_str().unwrap());
    assert!(
        std::fs::read(world.path(&format!("{folder}/mandelbrot.png")))
            .unwrap()
            .starts_with(b"\x89PNG")
    );
    assert!(world.read(&format!("{folder}/SIMULATED.txt")).contains("simulated"));
    assert!(world.read(&format!("{folder}/gpudeploy-run.json")).contains("\"simulated\": true"));
    assert_eq!(world.run(&["cost", "--json"]).json()["total"]["cost_usd"], 0.0);
}

#[test]
fn with_no_command_a_pod_is_validated_and_ended_by_its_own_key() {
    let world = World::new(json!({}));
    let report = world.run(&["--gpu-type", "L40S", "--json"]).exits(0).json();
    assert_eq!(stages(&report), "host=simulated smoke=simulated program=skipped trial=skipped");
    assert_eq!(
        (&report["state"], &report["max_time_seconds"], &report["pods"][0]["terminated"]),
        (&json!("succeeded"), &json!(600), &json!(true))
    );
    assert_eq!((&report["simulated"], &world.pods()[0]["ended_by"]), (&json!(true), &json!("pod")));
    world.assert_no_pod_is_left();
    eventually("the guardian's exit", || world.guardians().is_empty().then_some(()));
}

#[test]
fn files_variables_and_arguments_reach_the_job_unchanged_and_outputs_come_back() {
    let world = World::new(json!({ "proxy_body_limit": 1_500_000 }));
    let (odd, big): (_, Vec<u8>) = (
        "a 'b' \"c\" $(d)\n`e`",
        std::iter::repeat_with(|| fastrand::u8(..)).take(9_000_001).collect(),
    );
    world.write(&format!("data/{odd}"), &big);
    world.write("data/skipped.tmp", "");
    world.write(".gitignore", "*.tmp\n");
    world.write("job.sh", "#!/bin/sh\nmkdir res; printf %s \"$1$ODD\" >res/said; cp -r data res; echo out; echo err >&2\n");
    let env = format!("ODD={odd}");
    let args = [
        "--gpu-type",
        "L4",
        "--into",
        "out",
        "--upload",
        "data",
        "--env",
        &env,
        "--output",
        "res",
        "--output",
        "never",
        "--",
        "./job.sh",
        odd,
    ];
    let ran =
        world.run(&args).exits(0).says("err\n").says("not saved: never (the job did not write it)");
    assert_eq!(ran.stdout, "out\n");
    assert_eq!(world.read("out/res/said"), format!("{odd}{odd}"));
    assert!(std::fs::read(world.path(&format!("out/res/data/{odd}"))).unwrap() == big);
    assert!(!world.path("out/res/data/skipped.tmp").exists());
}

#[test]
fn a_jobs_own_failure_keeps_its_code_and_outputs_and_is_never_retried() {
    let world = World::new(json!({}));
    let report = world.job("echo half >model; exit 7", &["--checkpoint", "model"]).exits(1).json();
    assert_eq!(
        (&report["state"], &report["exit_code"], world.read("out/model").as_str()),
        (&json!("failed"), &json!(7), "half\n")
    );
    assert_eq!(world.creates().len(), 1);
    world.assert_no_pod_is_left();
}

#[test]
fn a_failed_trial_keeps_the_job_from_starting() {
    let world = World::new(json!({}));
    let ran = world
        .job("echo the job ran", &["--smoke", "echo trying; exit 3"])
        .exits(1)
        .says("trying")
        .says("the trial exited with code 3");
    assert!(
        stages(&ran.json()).ends_with("trial=failed")
            && !ran.stderr.contains("the job ran")
            && ran.json()["exit_code"].is_null()
    );
    world.assert_no_pod_is_left();
}

#[test]
fn a_program_without_code_for_the_gpu_rents_nothing_unless_forced() {
    let (world, program) = (World::new(json!({})), fixture("cuda12.9-sm86-sass-only"));
    let report = world
        .run(&["--json", "--gpu-type", "H100", "--command", &program])
        .exits(3)
        .says("-gencode arch=compute_90,code=sm_90")
        .json();
    assert_eq!(report["cause"], "no-kernel-image");
    assert!(world.creates().is_empty());
    let forced = world
        .run(&[
            "--json",
            "--gpu-type",
            "H100",
            "--force",
            "--binary",
            &program,
            "--command",
            "echo went on",
        ])
        .exits(0)
        .says("went on");
    assert!(stages(&forced.json()).contains("program=failed"));
}

#[test]
fn a_cuda_13_program_asks_for_a_cuda_13_host_and_is_uploaded_unasked() {
    let world = World::new(json!({}));
    let ran = world
        .job(&format!("{} || ls", fixture("cuda13.0-sm75-to-sm120")), &[])
        .exits(0)
        .says("\ncuda13.0-sm75-to-sm120\n");
    ran.says("not checked, since only the real image has them: libcudart.so.13");
    let create = &world.creates()[0];
    assert_eq!(
        (&create["gpu"]["minCudaVersion"], &create["image"]),
        (&json!("13.0"), &json!("nvidia/cuda:13.0.3-base-ubuntu24.04"))
    );
}

#[test]
fn a_program_on_the_volume_is_inspected_there_and_may_call_for_a_newer_host() {
    let world = World::offline();
    let volume = world.outside("volume");
    std::fs::create_dir(&volume).unwrap();
    ["cuda13.0-sm75-to-sm120", "cuda12.9-sm90a-sass-only"]
        .iter()
        .for_each(|name| _ = std::fs::copy(fixture(name), format!("{volume}/{name}")).unwrap());
    let world = world.with_runpod(
        json!({ "volumes": [{ "id": "v1", "data_center": "US-GA-2", "folder": volume }] }),
    );
    let on_volume = |name: &str| {
        let (program, mount) = (format!("{volume}/{name}"), format!("v1:{volume}"));
        world.run(&[
            "--json",
            "--gpu-type",
            "RTX 4090",
            "--volume",
            &mount,
            "--binary",
            &program,
            "--command",
            "echo the job ran",
        ])
    };
    on_volume("cuda13.0-sm75-to-sm120").exits(0).says("needs driver 580").says("the job ran");
    let creates = world.creates();
    assert_eq!(
        creates
            .iter()
            .map(|create| create["gpu"]["minCudaVersion"].as_str().unwrap())
            .collect::<Vec<_>>(),
        ["12.9", "13.0"]
    );
    assert_eq!(
        (&creates[1]["dataCenterIds"], &creates[1]["mounts"]["network"][0]["volumeId"]),
        (&json!(["US-GA-2"]), &json!("v1"))
    );

    let refused = on_volume("cuda12.9-sm90a-sass-only").exits(3);
    assert!(
        refused.json()["cause"] == "no-kernel-image" && !refused.stderr.contains("the job ran")
    );
    on_volume("absent").exits(2).says("is not on the pod");
    assert_eq!(world.creates().len(), 4);
    world.assert_no_pod_is_left();
}

#[test]
fn an_interruption_before_the_release_leaves_no_pod_and_no_job() {
    let slow_create =
        json!({ "faults": [{ "on": "POST /v2/pods$", "effect": { "slow": 60_000 } }] });
    let moments = [
        (slow_create, ""),
        (json!({ "hosts": [{ "is_stuck": true }] }), "rent"),
        (json!({}), "in the trial"),
    ];
    each(
        moments.iter().flat_map(|moment| [(moment, Signal::INT), (moment, Signal::HUP)]),
        |((scenario, words), signal)| {
            let world = World::new(scenario.clone());
            let mut run = world.start_job(
                &format!("touch {}", world.outside("ran")),
                &["--smoke", "echo in the trial; sleep 600"],
            );
            eventually("a pod", || world.pods().pop());
            let report = run.wait_for(words).signal(signal).finish().exits(130).json();
            assert_eq!(
                (&report["state"], &report["pods"][0]["terminated"]),
                (&json!("stopped"), &json!(true))
            );
            assert!(!std::path::Path::new(&world.outside("ran")).exists());
            world.assert_no_pod_is_left();
        },
    );
}

#[test]
fn a_million_lines_arrive_exactly_once_through_twenty_cuts() {
    let world = World::new(json!({}));
    let mut run = world.start(&["--gpu-type", "L40S", "--command", &format!("echo 0; {}; for part in $(seq 0 49); do seq $((part * 20000 + 1)) $((part * 20000 + 20000)); sleep 0.08; done", world.gate())]);
    run.wait_for("0\n");
    world.control(json!({ "set": { "faults": [{ "on": "POST /proxy", "effect": "lose-reply", "every": 2, "times": 20 }] } }));
    world.open_gate();
    let ran = run.finish().exits(0);
    assert!(ran.stdout.lines().map(|line| line.parse::<u32>().unwrap()).eq(0..=1_000_000));
    assert_eq!(world.control(json!("state"))["faults"][0]["times"], 0, "all twenty cuts were made");
}

#[test]
fn keys_and_secrets_are_in_no_request_log_ledger_or_report() {
    let mut world = World::new(json!({}));
    world.set("HF_TOKEN", "hf_very_secret_value");
    let ran = world
        .job(
            "echo \"[$HF_TOKEN]\"; env; printf %s \"$HF_TOKEN\" | wc -c >length",
            &["--secret", "HF_TOKEN", "--output", "length"],
        )
        .exits(0)
        .says("[***]");
    assert_eq!(world.read("out/length").trim(), "20");
    assert!(!ran.stderr.contains("RUNPOD_API_KEY") && ran.stderr.contains("RUNPOD_POD_ID"));
    let token = std::fs::read_to_string(
        files_under(&world.home()).into_iter().find(|path| path.ends_with("token")).unwrap(),
    )
    .unwrap();
    let files = [world.home(), world.path("")]
        .into_iter()
        .flat_map(|folder| files_under(&folder))
        .filter(|path| !path.ends_with("token"));
    let mut places: Vec<Vec<u8>> = files.map(|path| std::fs::read(path).unwrap()).collect();
    assert!(places.len() > 4);
    places.extend(
        [
            ran.stdout,
            ran.stderr,
            json!(world.journal()).to_string(),
            world.run(&["logs", "last"]).stdout,
        ]
        .map(String::into_bytes),
    );
    for secret in [KEY, "hf_very_secret_value", &token] {
        assert!(
            places.iter().all(|place| memchr::memmem::find(place, secret.as_bytes()).is_none()),
            "{secret}"
        );
    }
}

#[test]
fn a_request_without_the_token_does_nothing() {
    let world = World::new(json!({}));
    world.job(&world.gate(), &["--detach"]).exits(0);
    let pod = &world.pods()[0];
    let port = pod["order"]["ports"][0].as_str().unwrap().replace("/http", "");
    let url = world
        .get("GPUDEPLOY_RUNPOD_PROXY")
        .replace("{pod}", pod["id"].as_str().unwrap())
        .replace("{port}", &port);
    let exec =
        json!({ "exec": { "id": "x", "argv": ["touch", world.outside("touched")], "offset": 0 } })
            .to_string();
    let body = [&(exec.len() as u32).to_le_bytes(), exec.as_bytes()].concat();
    let send = |token: Option<&str>| {
        let request = client()
            .post(format!("{url}/call"))
            .header("x-gpudeploy-blake3", blake3::hash(&body).to_hex().as_str())
            .body(body.clone());
        let reply = token
            .into_iter()
            .fold(request, |request, token| request.header("x-gpudeploy-token", token))
            .send()
            .unwrap();
        assert_eq!(reply.headers()["cache-control"], "no-store");
        (reply.status().as_u16(), std::path::Path::new(&world.outside("touched")).exists())
    };
    for token in
        [None, Some(""), Some("guess"), pod["order"]["env"]["GPUDEPLOY_TOKEN_SHA256"].as_str()]
    {
        assert_eq!(send(token), (401, false));
    }
    let token =
        files_under(&world.home()).into_iter().find(|path| path.ends_with("token")).unwrap();
    assert_eq!(send(Some(&std::fs::read_to_string(token).unwrap())), (200, true));
}

#[test]
fn globs_travel_both_ways_from_inside_the_folder_and_from_elsewhere() {
    let world = World::new(json!({}));
    world.write("data/a.csv", "a");
    world.write("data/a.txt", "not sent");
    world.write("../outside/more/b.csv", "b");
    let runs = world.outside("runs");
    world.write("../outside/run[1]/c.csv", "c");
    let job = format!(
        "mkdir -p {runs}/1; cat data/* more/* c.csv >{runs}/1/model; echo c >c.pt; echo d >{runs}/d.pt"
    );
    let flags = [
        "--upload",
        "data/*.csv",
        "--upload",
        "../outside/more/*.csv",
        "--output",
        &format!("{runs}/*/model"),
        "--output",
        "**/*.pt",
        "--output",
        &format!("{runs}/d.pt"),
        "--upload",
        "../outside/run[1]/c.csv",
    ];
    world.job(&job, &flags).exits(0);
    assert_eq!(
        ["runs/1/model", "c.pt", "d.pt"].map(|name| world.read(&format!("out/{name}"))).concat(),
        "abcc\nd\n"
    );
}
