//! `export`, against a real kube-apiserver, real Slurm and a real shell.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::containers::{BARE, TOOLS, WithPodman, write_wheel};
use crate::everywhere::{AWKWARD, Target};
use crate::harness::*;

fn program(world: &World, name: &str, args: &[&str]) -> Ran {
    Started::new(&mut world.program(name, args)).finish()
}

fn with_kubernetes() -> World {
    let mut world = World::offline();
    world
        .set("KUBECONFIG", std::env::var("KUBECONFIG").expect("run this test through .ci/run"))
        .set("TOKEN", "not-to-be-written");
    world
}

/// The last object of the export, as the API server would store it.
fn accepted(world: &World, args: &[&str]) -> Value {
    let manifest = world.run(&[&["export", "kubernetes"], args].concat()).exits(0).stdout;
    assert!(!manifest.contains("not-to-be-written"));
    world.write("job.yaml", manifest);
    let stored = program(
        world,
        "kubectl",
        &["create", "--dry-run=server", "--validate=strict", "-f", "job.yaml", "-o", "json"],
    )
    .exits(0)
    .stdout;
    serde_json::Deserializer::from_str(&stored).into_iter::<Value>().last().unwrap().unwrap()
}

#[test]
#[ignore = "needs kube-apiserver"]
fn the_api_server_accepts_a_job_an_indexed_job_and_a_deployment() {
    let (world, value) = (with_kubernetes(), format!("VALUE={AWKWARD}"));
    let job = [
        "--command",
        "echo $(VALUE)",
        "--name",
        "It's My Job",
        "--env",
        &value,
        "--env",
        "WORD=no",
        "--secret",
        "TOKEN",
        "--gpu-count",
        "2",
        "--max-time",
        "2h",
    ];
    let [single, spread, served] = [
        &[][..],
        &["--nodes", "3", "--volume", "results:/results"],
        &["--replicas", "4", "--port", "8000"],
    ]
    .map(|more| accepted(&world, &[&job[..], more].concat()));
    assert_eq!(
        (
            &single["spec"]["activeDeadlineSeconds"],
            &spread["spec"]["completionMode"],
            &spread["spec"]["parallelism"],
            &served["spec"]["replicas"]
        ),
        (&json!(7200), &json!("Indexed"), &json!(3), &json!(4))
    );
    for object in [single, spread, served] {
        let container = &object["spec"]["template"]["spec"]["containers"][0];
        let variable = |name: &str| {
            container["env"]
                .as_array()
                .unwrap()
                .iter()
                .find(|variable| variable["name"] == name)
                .unwrap()
        };
        // The kubelet reads `$$` as `$`, and would expand a lone `$(VALUE)`.
        assert_eq!(
            (
                variable("VALUE")["value"].as_str().unwrap().replace("$$", "$").as_str(),
                &variable("WORD")["value"]
            ),
            (AWKWARD, &json!("no"))
        );
        assert_eq!(
            container["command"][2],
            r#"gpudeploy doctor && settings=$$(gpudeploy internal job-settings) && eval "$$settings" && exec sh -c 'echo $$(VALUE)'"#
        );
        assert_eq!(
            (
                &variable("TOKEN")["valueFrom"]["secretKeyRef"]["key"],
                &container["resources"]["limits"]["nvidia.com/gpu"]
            ),
            (&json!("TOKEN"), &json!("2"))
        );
    }
}

/// A term of an affinity, as a selector for the API server to apply.
fn selector(term: &Value) -> String {
    let rule = |rule: &Value| {
        let (key, values) = (
            rule["key"].as_str().unwrap(),
            serde_json::from_value::<Vec<String>>(rule["values"].clone()).unwrap().join(","),
        );
        match rule["operator"].as_str().unwrap() {
            "In" => format!("{key} in ({values})"),
            "Gt" => format!("{key}>{values}"),
            "Lt" => format!("{key}<{values}"),
            other => panic!("{other}"),
        }
    };
    term["matchExpressions"].as_array().unwrap().iter().map(rule).collect::<Vec<_>>().join(",")
}

#[test]
#[ignore = "needs kube-apiserver"]
fn the_affinity_matches_exactly_the_nodes_that_check_passes() {
    let world = with_kubernetes();
    let gpus = [
        ("Tesla-V100-SXM2-16GB", 7, 0, 16384),
        ("Tesla-T4", 7, 5, 15360),
        ("NVIDIA-A100-SXM4-80GB", 8, 0, 81920),
        ("NVIDIA-L40S", 8, 9, 46068),
        ("NVIDIA-H100-80GB-HBM3", 9, 0, 81559),
        ("NVIDIA-B200", 10, 0, 183359),
    ];
    let drivers = [
        "470.256.02",
        "525.60.12",
        "525.60.13",
        "570.86.15",
        "575.57.08",
        "580.65.06",
        "590.44.01",
    ];
    let machines: Vec<_> = gpus
        .iter()
        .flat_map(|gpu| {
            drivers.map(|driver| (format!("{}-{driver}", gpu.0.to_lowercase()), gpu, driver))
        })
        // No node is labelled so: those drivers know the chip, and not this card.
        .filter(|(name, ..)| !name.starts_with("nvidia-l40s-525"))
        .collect();
    let nodes = machines.iter().enumerate().map(|(index, (name, (product, major, minor, mib), driver))| {
        let mut labels = json!({ "nvidia.com/gpu.product": product, "nvidia.com/gpu.compute.major": major.to_string(), "nvidia.com/gpu.compute.minor": minor.to_string(), "nvidia.com/gpu.memory": mib.to_string() });
        let keys = [["driver-version.major", "driver-version.minor", "driver-version.revision"], ["driver.major", "driver.minor", "driver.rev"]][index % 2];
        keys.iter().zip(driver.split('.')).for_each(|(key, part)| labels[format!("nvidia.com/cuda.{key}")] = json!(part));
        json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name, "labels": labels }, "spec": { "unschedulable": index == 0 }, "status": { "capacity": { "nvidia.com/gpu": "4" } } })
    });
    let container = json!({ "name": "busy", "image": "busy", "resources": { "limits": { "nvidia.com/gpu": 3 } } });
    let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "busy" }, "spec": { "nodeName": machines[1].0, "containers": [container] } });
    world.write("cluster.json", json!({ "apiVersion": "v1", "kind": "List", "items": nodes.chain([pod]).collect::<Vec<_>>() }).to_string());
    program(&world, "kubectl", &["create", "-f", "cluster.json"]).exits(0);
    let listed = world.run(&["gpus", "V100", "--on", "kubernetes", "--json"]).exits(0).json();
    assert_eq!((&listed["gpus"][0]["total"], &listed["gpus"][0]["free"]), (&json!(28), &json!(21)));

    for name in [
        "cuda12.0-sm70-sm80-ptx80",
        "cuda12.9-sm80-sass-and-ptx",
        "cuda12.9-sm90a-sass-only",
        "cuda13.0-sm75-to-sm120",
    ] {
        let job = accepted(&world, &["--command", "true", "--binary", &fixture(name)]);
        let terms = &job["spec"]["template"]["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
            ["nodeSelectorTerms"];
        let select = |term| {
            program(&world, "kubectl", &["get", "nodes", "-o", "name", "-l", &selector(term)])
                .exits(0)
                .stdout
        };
        let matched: BTreeSet<String> = terms
            .as_array()
            .unwrap()
            .iter()
            .map(select)
            .collect::<String>()
            .lines()
            .map(|line| line.replace("node/", ""))
            .collect();
        let passes = |gpu: &str, driver: &str| {
            world.run(&["check", &fixture(name), "--gpu-type", gpu, "--driver", driver]).code == 0
        };
        let passed: BTreeSet<String> = machines
            .iter()
            .filter(|(_, gpu, driver)| passes(gpu.0, driver))
            .map(|(name, ..)| name.clone())
            .collect();
        assert!(!passed.is_empty() && passed.len() < machines.len());
        assert_eq!(matched.symmetric_difference(&passed).collect::<Vec<_>>(), [""; 0], "{name}");
    }
}

#[test]
#[ignore = "needs Slurm and NVIDIA's headers"]
fn the_batch_script_runs_the_job_on_each_node_once_all_have_passed() {
    let mut world = Target::new("slurm", json!({})).world;
    let path = format!(
        "{}:{}",
        std::path::Path::new(BINARY).parent().unwrap().display(),
        world.get("PATH")
    );
    world.set("PATH", path).set("TOKEN", "not-to-be-written");
    let export = [
        "export",
        "slurm",
        "--gpu-type",
        "L40S",
        "--nodes",
        "2",
        "--secret",
        "TOKEN",
        "--env",
        &format!("VALUE={AWKWARD}"),
        "--command",
        r#"printf %s "$VALUE $TOKEN" >rank$NODE_RANK"#,
        "--sbatch=--nodelist=n1,n2",
    ];
    let script = world.run(&export).exits(0).stdout;
    assert!(
        script.contains("--gres=gpu:l40s:1") && !script.contains("not-to-be-written"),
        "{script}"
    );
    world.write("job.sbatch", script);
    let faulty = program(
        &world,
        "sbatch",
        &[
            "--wait",
            "--output=log",
            "--export=ALL,STAND_IN_FAULT=wrong-answer,STAND_IN_FAULTY_NODE=n2",
            "job.sbatch",
        ],
    );
    assert!(
        faulty.code != 0 && world.read("log").contains("FAILED") && !world.path("rank0").exists(),
        "{}",
        world.read("log")
    );
    program(&world, "sbatch", &["--wait", "job.sbatch"]).exits(0);
    assert_eq!(
        [world.read("rank0"), world.read("rank1")],
        [(); 2].map(|()| format!("{AWKWARD} not-to-be-written"))
    );
}

#[test]
fn the_docker_context_holds_all_that_its_command_needs_and_no_secret() {
    let mut world = World::offline();
    world.set("TOKEN", "not-to-be-written").write("train.sh", "echo trained");
    world
        .run(&[
            "export",
            "docker",
            "--command",
            "sh train.sh",
            "--env",
            &format!("VALUE={AWKWARD}"),
            "--secret",
            "TOKEN",
            "--output",
            "a/model",
            "--output",
            "runs/*/log",
            "--output",
            "*.pt",
            "--into",
            "image",
        ])
        .exits(0);
    let dockerfile = world.read("image/Dockerfile");
    let command: Vec<String> =
        serde_json::from_str(dockerfile.split_once("\nCMD ").unwrap().1).unwrap();
    // This `docker` only writes down its arguments.
    world.write("bin/docker", "#!/bin/sh\nprintf '%s\\0' \"$@\" >>arguments");
    program(&world, "chmod", &["+x", "bin/docker"]).exits(0);
    let path = format!(
        "{}:{}:{}",
        world.path("bin").display(),
        world.path("image/gpudeploy/bin").display(),
        world.get("PATH")
    );
    world.set("PATH", path).set("CUDA_VISIBLE_DEVICES", "-1");
    program(&world, "sh", &["-c", "./image/run.sh"]).exits(0);
    assert!(
        world
            .read("image/arguments")
            .contains(&format!("\0--gpus\01\0-e\0VALUE={AWKWARD}\0-e\0TOKEN\0"))
    );
    for copy in [":/job/a/model\0outputs/a\0", ":/job/runs\0outputs/\0", ":/job/.\0outputs/\0"] {
        assert!(world.read("image/arguments").contains(copy), "{copy:?}");
    }
    assert!(!(dockerfile + &world.read("image/run.sh")).contains("not-to-be-written"));
    // With no GPU here, the gate stops the job.
    let gated = program(&world, "env", &["-C", "image/job", &command[0], &command[1], &command[2]])
        .exits(1);
    assert!(
        !gated.stdout.contains("trained") && world.read("image/job/train.sh") == "echo trained",
        "{gated:?}"
    );
}

/// Exports the job into `image`, with `root` in place of the catalog's image, and podman in place of Docker.
fn export_to_podman(root: &str, prepare: impl Fn(&WithPodman), args: &[&str]) -> WithPodman {
    let mut world = WithPodman::new();
    let path = format!("{}:{}", tool("containers/docker").display(), crate::python::path_with_uv());
    world.set("PATH", path).set("GPUDEPLOY_SIMULATED_GPU", "NVIDIA L40S").set("TOKEN", "unused");
    prepare(&world);
    world.run(&[&["export", "docker", "--into", "image"], args].concat()).exits(0);
    let dockerfile = world.read("image/Dockerfile");
    world.stand_in(dockerfile.lines().next().unwrap().strip_prefix("FROM ").unwrap(), root);
    world
}

fn start_export(world: &World) -> Started {
    Started::new(&mut world.program(world.path("image/run.sh").to_str().unwrap(), &[]))
}

#[test]
#[ignore = "needs podman"]
fn the_docker_export_runs_twice_and_each_run_has_its_own_outputs() {
    let job = r#"printf %s "$TOKEN $CUDA_MEMORY_FRACTION $OMP_NUM_THREADS" >seen; [ $TOKEN != last ] || exit 7; echo $TOKEN >model"#;
    let mut world = export_to_podman(
        BARE,
        |world| world.write("custom_gpu_profiles.yaml", "profiles: { mine: { num_workers: 77 } }"),
        &[
            &[
                "--command",
                job,
                "--secret",
                "TOKEN",
                "--env",
                "OMP_NUM_THREADS=3",
                "--profile",
                "mine",
            ][..],
            &["--output", "model", "--output", "seen", "--output", "gpu_config.json"],
        ]
        .concat(),
    );
    world.env.retain(|(name, _)| name != "TOKEN");
    let unset = start_export(&world).finish().says("TOKEN: is a secret of the job");
    assert_ne!(unset.code, 0);

    let tuned = world.run(&["tune", "--json", "--gpu-type", "L40S"]).exits(0).json();
    let fraction = tuned["env"]["CUDA_MEMORY_FRACTION"].as_str().unwrap();
    for token in ["first", "second"] {
        world.set("TOKEN", token);
        start_export(&world).finish().exits(0);
        assert_eq!(world.read("image/outputs/model").trim(), token);
        assert_eq!(world.read("image/outputs/seen"), format!("{token} {fraction} 3"));
        assert_eq!(world.containers(), 0);
    }
    let config: Value = serde_json::from_str(&world.read("image/outputs/gpu_config.json")).unwrap();
    assert_eq!(config["config"]["device"], "cuda");
    assert_eq!(config["config"]["num_workers"], 77);

    // A run that writes no model is not given the last one's, and none is lost.
    world.set("TOKEN", "last");
    start_export(&world).finish().exits(7).says("the container is kept");
    assert!(!world.path("image/outputs/model").exists());
    let models = files_under(&world.path("image"));
    assert_eq!(models.iter().filter(|file| file.ends_with("model")).count(), 2);
}

#[test]
#[ignore = "needs podman"]
fn an_interrupted_docker_export_stops_its_container_and_copies_its_outputs() {
    let job = ["--command", "echo half >model; echo at' 'work; sleep 600", "--output", "model"];
    let world = export_to_podman(BARE, |_| {}, &job);
    start_export(&world)
        .wait_for("at work")
        .signal(rustix::process::Signal::TERM)
        .finish()
        .exits(143);
    assert_eq!(world.read("image/outputs/model"), "half\n");
    assert_eq!(world.containers(), 0);
}

#[test]
#[ignore = "needs podman and uv"]
fn the_docker_export_installs_and_checks_the_jobs_packages() {
    each([(&[][..], 1), (&["--force"], 0)], |(force, exit)| {
        let prepare = |world: &WithPodman| {
            write_wheel(
                &world.path("wheels"),
                "torch",
                "2.8.0",
                "# It can be imported, and no more.",
            );
            let project = "[project]\nname = 'p'\nversion = '1'\nrequires-python = '>=3.9'\ndependencies = ['torch']";
            let index = "[tool.uv]\nno-index = true\nfind-links = ['wheels']";
            world.write("pyproject.toml", format!("{project}\n{index}"));
            program(world, "uv", &["lock", "--offline", "--no-cache"]).exits(0);
        };
        let job = ["--requirements", "uv.lock", "--upload", "wheels"];
        let more = ["--command", "python3 -c 'import torch; print(6 * 7000)'"];
        let world = export_to_podman(TOOLS, prepare, &[&job[..], &more, force].concat());
        let ran = start_export(&world).finish().exits(exit);
        assert_eq!(ran.stdout.contains("42000"), exit == 0, "{ran:?}");
        assert_eq!(ran.stderr.contains("torch 2.8.0"), exit == 1, "{ran:?}");
    });
}

#[test]
#[ignore = "needs podman"]
fn the_docker_export_runs_setup_for_the_containers_gpu_on_every_run() {
    let prepare =
        |world: &WithPodman| write_wheel(&world.path("wheels"), "greeting", "1", "WORD = 'hello'");
    let job = [
        "--package=wheels/greeting-1-py3-none-any.whl",
        "--setup=python3 -c 'import greeting; print(greeting.WORD)' >made; echo $CUDAARCHS >>made",
        "--command=echo \"<$(xargs <made)>\"",
    ];
    let world = export_to_podman(TOOLS, prepare, &job);
    for _ in 0..2 {
        let ran = start_export(&world).finish().exits(0);
        assert!(ran.stdout.contains("<hello 89>"), "{ran:?}");
    }
}
