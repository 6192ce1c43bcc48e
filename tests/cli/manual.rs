//! Runs every command line that the manual shows, through a shell. `SPECIAL` lists the few that get an addition.

use serde_json::json;

use crate::containers::{Podman, TOOLS};
use crate::driver::host;
use crate::harness::*;
use crate::python::{STAND_IN_TORCH, path_with_uv, publish_torch, wheel};
use crate::registry::Repository;

const UNTIL_CTRL_C: &str = "timeout --preserve-status -s INT 8";

/// The start of a line, what this one machine needs before and after it, and its exit code. Any other line exits 0 as it is.
const SPECIAL: [(&str, &str, &str, i32); 10] = [
    // They go on until Ctrl-C.
    ("gpudeploy sync work --watch", UNTIL_CTRL_C, "", 130),
    ("gpudeploy forward", UNTIL_CTRL_C, "", 130),
    ("gpudeploy ssh-config", "mkdir -p ~/.ssh;", "", 0),
    // There is no terminal to ask on.
    ("gpudeploy selftest", "", "--yes", 0),
    ("gpudeploy check ./train --gpu-type H100 --driver 535", "", "", 1),
    ("gpudeploy check --requirements uv.lock --gpu-type V100", "", "", 1),
    // One side is simulated, and the other is not.
    ("gpudeploy validate --from-on", "", "", 6),
    ("gpudeploy --on slurm", "STAND_IN_GPUS=8 PATH=$TORCH:$PATH", "", 0),
    // The pod and this machine share their ports.
    ("gpudeploy examples/vllm", "exec", "--port 8000:8001", 130),
    ("gpudeploy bench", "", "--max-tokens 2", 0),
];

fn lines_of(page: &std::path::Path) -> Vec<String> {
    let text = std::fs::read_to_string(page).unwrap();
    let lines =
        text.lines().filter(|line| line.starts_with("gpudeploy ") && !line.contains("[run]"));
    lines.map(|line| line.split(" #").next().unwrap().trim().to_owned()).collect()
}

fn shell(world: &World, line: &str) -> Started {
    Started::new(&mut world.program("sh", &["-c", line]))
}

/// The image that a line with `--rehearse-image` runs in: the one that it names, or else the planned one.
fn image_of(world: &World, line: &str) -> String {
    let mut after = line.split_whitespace().skip_while(|word| *word != "--rehearse-image").skip(1);
    after.next().filter(|word| !word.starts_with('-')).map(String::from).unwrap_or_else(|| {
        let plan = shell(world, &line.replacen("gpudeploy", "gpudeploy plan --json", 1)).finish();
        plan.exits(0).json()["candidates"][0]["image"].as_str().unwrap().into()
    })
}

/// Answers every request with the config of a small model, and has no weights.
fn hub() -> String {
    crate::http::serve(|head| match head[0].contains("/config.json") {
        true => (
            "200 OK".into(),
            std::fs::read(tool("models/SmolLM2-135M-Instruct/config.json")).unwrap(),
        ),
        false => ("404 No".into(), Vec::new()),
    })
}

/// The reader's project, accounts and machines, as the manual's examples take them to be.
fn reader(is_python: bool) -> World {
    let mut world = World::offline();
    let tools = world.outside("bin");
    let path = format!("{tools}:{}", path_with_uv());
    let server = format!(
        "#!/bin/sh\nexec {} -m {} --port 8001 -t 1",
        tool("llama/bin/llama-server").display(),
        tool("models/q8_0.gguf").display()
    );
    world.write("../outside/bin/vllm", server);
    std::os::unix::fs::symlink(BINARY, format!("{tools}/gpudeploy")).unwrap();
    std::os::unix::fs::symlink(repository("examples"), world.path("examples")).unwrap();
    std::os::unix::fs::symlink(tool("models/q8_0.gguf"), world.path("model.gguf")).unwrap();
    for (name, value) in host(json!({}))["env"].as_object().unwrap() {
        world.set(name, value.as_str().unwrap());
    }
    let far = world.outside("far");
    world
        .set("PATH", &path)
        .set("TORCH", tool("torch/bin").display())
        .set("HF_ENDPOINT", hub())
        .set("GPUDEPLOY_DIR", far);
    world
        .set("GPUDEPLOY_CHECK_TIMEOUT", "5m")
        .set("GPUDEPLOY_REGISTRY_MIRROR", std::env::var("GPUDEPLOY_TEST_REGISTRY").unwrap());
    crate::stores::use_bucket(&mut world);
    world.set("SLURM_CONF", std::env::var("SLURM_CONF").unwrap());
    world.write("train.py", "open('model.bin', 'w').write('1')");
    world.write("data/rows", "1");
    if is_python {
        publish_torch(&world);
        let module = [("torch/__init__.py", STAND_IN_TORCH.into())];
        wheel(&world, "torch", "2.16.0", &["nvidia-cuda-runtime"], &module);
        world.write("requirements.txt", "--no-index\n--find-links wheels\ntorch==2.16.0");
        let index =
            format!("[tool.uv]\nno-index = true\nfind-links = [{:?}]", world.path("wheels"));
        world.write("pyproject.toml", format!("[project]\nname = 'p'\nversion = '1'\nrequires-python = '>=3.9'\ndependencies = ['torch==2.16.0']\n{index}"));
        shell(&world, "uv lock --offline --no-cache").finish().exits(0);
    } else {
        world.write("train.cu", "#include <cstdio>\n__global__ void step() {}\nint main() { puts(\"loss=1\"); fputs(\"1\", fopen(\"model.bin\", \"w\")); }");
        let nvcc = format!(
            "PATH={}:$PATH nvcc -ccbin /usr/bin/g++ -arch=sm_80 -o train train.cu",
            tool("cuda/bin").display()
        );
        shell(&world, &nvcc).finish().exits(0);
        world.write("gpudeploy.toml", "command = './train {lr} {batch}'\nparams = { lr = 1, batch = 1 }\noutput = 'model.bin'");
    }
    shell(&world, &format!("chmod +x {tools}/vllm")).finish().exits(0);
    let host = json!({ "env": { "PATH": path } });
    let offers = json!([{ "usd": 0.5, "host": host }]);
    world.with_runpod(json!({ "hosts": [host] })).with_vast(json!({ "offers": offers }))
}

#[test]
#[ignore = "needs every service and tool"]
fn every_command_line_in_the_manual_runs() {
    Repository("pytorch/pytorch").image(
        "2.8.0-cuda12.8-cudnn9-runtime",
        "amd64",
        json!({}),
        Vec::new(),
    );
    Repository("vllm/vllm-openai").image("latest", "amd64", json!({}), Vec::new());
    let mut pages = files_under(&repository("docs"));
    pages.push(repository("README.md"));
    pages.retain(|page| {
        page.extension().is_some_and(|ending| ending == "md") && !lines_of(page).is_empty()
    });
    let all: Vec<String> = pages.iter().flat_map(|page| lines_of(page)).collect();
    assert!(SPECIAL.iter().all(|(start, ..)| all.iter().any(|line| line.starts_with(start))));
    each(pages, |page| {
        let (mut world, mut server) = (reader(page.ends_with("python.md")), None);
        let podman = Podman::for_world(&mut world);
        for line in lines_of(&page) {
            let (_, before, after, code) =
                SPECIAL.into_iter().find(|(start, ..)| line.starts_with(start)).unwrap_or_default();
            println!("{line}");
            if line.contains("--rehearse-image") {
                podman.stand_in(&image_of(&world, &line), TOOLS);
            }
            let mut started = shell(&world, &format!("{before} {line} {after}"));
            if before == "exec" {
                started.wait_for("listening on");
                server = Some((started, code));
            } else {
                started.finish().exits(code);
            }
        }
        if let Some((mut server, code)) = server {
            server.signal(rustix::process::Signal::INT).finish().exits(code);
        }
        world.assert_no_pod_is_left();
        let on_vast = world.control_vast(json!("state"))["pods"].take();
        assert!(on_vast.as_array().unwrap().iter().all(|pod| pod["is_deleted"] == true));
    });
}
