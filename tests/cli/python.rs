//! Python projects, resolved and installed by the real uv from a folder of wheels.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

pub const OFFLINE: &str = "--no-index\n--find-links wheels\n";

pub fn path_with_uv() -> String {
    format!("{}:{}", tool("uv/bin").display(), std::env::var("PATH").unwrap())
}

pub fn world_with_uv(mut host: Value) -> World {
    host["env"]["PATH"] = json!(path_with_uv());
    let mut world = World::new(json!({ "hosts": [host] }));
    world.set("PATH", path_with_uv());
    world
}

/// A wheel of our own making, under a real package's name.
pub fn wheel(
    world: &World,
    name: &str,
    version: &str,
    requires: &[&str],
    files: &[(&str, Vec<u8>)],
) {
    let stem = format!("{}-{version}", name.replace('-', "_"));
    let (source, info) = (format!("source/{stem}"), format!("{stem}.dist-info"));
    let needs: String = requires.iter().map(|need| format!("Requires-Dist: {need}\n")).collect();
    world.write(
        &format!("{source}/{info}/METADATA"),
        format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"),
    );
    world.write(
        &format!("{source}/{info}/WHEEL"),
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    );
    world.write(
        &format!("{source}/{info}/RECORD"),
        files.iter().map(|(path, _)| format!("{path},,\n")).collect::<String>(),
    );
    files.iter().for_each(|(path, content)| world.write(&format!("{source}/{path}"), content));
    std::fs::create_dir_all(world.path("wheels")).unwrap();
    let pack = format!("python3 -m zipfile -c ../../wheels/{stem}-py3-none-any.whl *");
    Started::new(Command::new("sh").args(["-c", &pack]).current_dir(world.path(&source)))
        .finish()
        .exits(0);
}

/// Just enough of torch for the program stage, which multiplies two matrices of ones.
pub const STAND_IN_TORCH: &str = "class ones:
    def __init__(self, rows, columns, device, value=1):
        self.rows, self.columns, self.value = rows, columns, value
    def __matmul__(self, other):
        return ones(self.rows, other.columns, 'cpu', self.value * other.value * self.columns)
    def sum(self):
        return self.rows * self.columns * self.value
";

pub fn publish_torch(world: &World) {
    wheel(world, "nvidia-cuda-runtime", "13.2.86", &[], &[]);
    wheel(world, "nvidia-cuda-runtime-cu12", "12.8.90", &[], &[]);
    wheel(world, "torch", "2.16.0", &["nvidia-cuda-runtime"], &[]);
    wheel(world, "torch", "2.8.0", &["nvidia-cuda-runtime-cu12"], &[]);
    wheel(world, "server", "1.0", &["torch>=2.11"], &[]);
}

fn plan(world: &World, list: &str, gpu: &str, more: &[&str]) -> Ran {
    world.run(
        &[
            &[
                "plan",
                "--json",
                "--requirements",
                list,
                "--gpu-type",
                gpu,
                "--command",
                "python3 -m site",
            ],
            more,
        ]
        .concat(),
    )
}

#[test]
#[ignore = "needs uv"]
fn the_host_is_chosen_for_the_torch_that_will_really_be_installed() {
    let world = world_with_uv(json!({}));
    publish_torch(&world);
    let (with_torch, bare) =
        ("runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404", "nvidia/cuda:12.8.1-base-ubuntu24.04");
    for (wanted, image, host) in [
        ("torch", with_torch, "12.8"),
        ("server", with_torch, "13.0"),
        ("torch", bare, "13.0"),
        ("torch<2.9", bare, "12.8"),
    ] {
        world.write("requirements.txt", format!("{OFFLINE}{wanted}\n"));
        let ran = plan(&world, "requirements.txt", "L40S", &["--image", image]).exits(0);
        assert_eq!(ran.json()["candidates"][0]["min_cuda"], host, "{wanted} on {image}");
        assert_eq!(
            ran.stderr.contains("replace the image's torch 2.8.0+cu128 with 2.16.0"),
            wanted == "server"
        );
    }
    world.write("requirements.txt", format!("{OFFLINE}server\n"));
    world
        .job("true", &["--requirements", "requirements.txt", "--image", with_torch, "--force"])
        .exits(0);
    assert_eq!(world.creates()[0]["gpu"]["minCudaVersion"], "13.0");

    world.write("requirements.txt", format!("{OFFLINE}torhc\n"));
    world.job("true", &["--requirements", "requirements.txt"]).exits(2).says("torhc was not found");
    assert_eq!(world.creates().len(), 1);
}

#[test]
#[ignore = "needs uv"]
fn a_project_and_its_lock_are_judged_for_linux_and_installed() {
    let world = world_with_uv(json!({}));
    publish_torch(&world);
    wheel(
        &world,
        "greeting",
        "1.0",
        &[],
        &[("greeting.py", b"print('hello from a wheel')".into())],
    );
    let dependencies = r#"["greeting", "torch==2.16.0; sys_platform == 'linux'", "torch==2.8.0; sys_platform != 'linux'"]"#;
    let wheels = world.path("wheels");
    world.write("pyproject.toml", format!("[project]\nname = 'p'\nversion = '1'\nrequires-python = '>=3.9'\ndependencies = {dependencies}\n[tool.uv]\nno-index = true\nfind-links = [{wheels:?}]\n"));
    Started::new(
        Command::new(tool("uv/bin/uv"))
            .args(["lock", "--offline", "--no-cache"])
            .current_dir(world.path("")),
    )
    .finish()
    .exits(0);
    for list in ["pyproject.toml", "uv.lock"] {
        let ran = plan(&world, list, "L40S", &[]).exits(0);
        assert!(!ran.stderr.contains("warning"), "{ran:?}");
        assert_eq!(ran.json()["candidates"][0]["min_cuda"], "13.0", "{list}");
        world.run(&["check", "--requirements", list, "--gpu-type", "V100"]).exits(1);
        world
            .job("python3 -m greeting", &["--requirements", list, "--upload", "wheels", "--force"])
            .exits(0)
            .says("hello from a wheel");
    }
}

#[test]
fn without_uv_the_exact_pins_are_still_judged() {
    let mut world = World::offline();
    let bare = only_tools(&world, &[]);
    world.set("PATH", bare);
    world.write(
        "requirements.txt",
        "--extra-index-url https://example.invalid/whl/cu118\r\ntorch==2.1.0\r\nnumpy\r\n",
    );
    plan(&world, "requirements.txt", "RTX 5090", &[])
        .exits(3)
        .says("uv is not installed")
        .says("torch 2.1.0 (CUDA 11.8)")
        .says("`torch==2.8.0`");
    let found = plan(&world, "requirements.txt", "RTX 4090", &[]).exits(0).json();
    assert!(
        found["candidates"][0]["image"].as_str().unwrap().starts_with("runpod/base"),
        "{found}"
    );
    plan(&world, "absent.txt", "L40S", &[]).exits(2).says("could not read");
    world.write("poetry.lock", "");
    plan(&world, "poetry.lock", "L40S", &[]).exits(2).says("poetry export");
}

#[test]
#[ignore = "needs uv"]
fn an_unknown_package_is_read_when_asked_and_always_on_the_pod() {
    let world = world_with_uv(json!({}));
    wheel(
        &world,
        "kernels",
        "1.0",
        &[],
        &[("kernels/fast.so", std::fs::read(fixture("cuda12.9-sm90a-sass-only")).unwrap())],
    );
    world.write("requirements.txt", format!("{OFFLINE}kernels\n"));
    assert_eq!(
        plan(&world, "requirements.txt", "L40S", &[]).exits(0).json()["candidates"][0]["verdict"],
        "unknown"
    );
    plan(&world, "requirements.txt", "L40S", &["--deep"])
        .exits(3)
        .says("kernels/fast.so has no code for L40S");
    let ran = world
        .job("echo the job ran", &["--requirements", "requirements.txt"])
        .exits(3)
        .says("1 package from requirements.txt");
    assert_eq!(
        (&ran.json()["cause"], ran.stderr.contains("the job ran")),
        (&json!("no-kernel-image"), false)
    );
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs uv and the wheels of JAX"]
fn a_real_framework_calculates_before_the_job_is_released() {
    let world = world_with_uv(json!({}));
    world.write(
        "jax.txt",
        format!("--no-index\n--find-links file://{}\njax\n", tool("jax").display()),
    );
    world
        .job("true", &["--requirements", "jax.txt"])
        .exits(0)
        .says("multiplied two matrices on the CPU, since the GPU is simulated");

    let broken = b"raise RuntimeError('CUDA error: no kernel image is available for execution on the device')";
    wheel(&world, "torch", "2.8.0", &[], &[("torch/__init__.py", broken.into())]);
    world.write("torch.txt", format!("{OFFLINE}torch\n"));
    let report = world
        .job("true", &["--requirements", "torch.txt"])
        .exits(3)
        .says("torch 2.8.0 cannot use the GPU")
        .json();
    assert_eq!((&report["cause"], &report["exit_code"]), (&json!("no-kernel-image"), &Value::Null));

    // What this machine cannot resolve is left to the pod.
    world.write("far.txt", format!("--index-url {NOWHERE}\nsomething\n"));
    let ran = world.job("true", &["--requirements", "far.txt", "--env", "UV_HTTP_RETRIES=0"]);
    assert_eq!(
        ran.exits(1).says("could not be resolved here").says("far.txt did not install").json()["cause"],
        "install-failed"
    );
    world.assert_no_pod_is_left();
}

#[test]
fn init_writes_a_job_that_plan_accepts() {
    let world = World::offline();
    world.run(&["init"]).exits(2).says("no CUDA program and no Python script");
    world.write("py/util.py", "");
    world.write("py/train it's.py", "import os\nos.environ['HF_TOKEN']\ntorch.save(model.state_dict(), './model.pt')\nArgs(output_dir=\"runs/a\")\n");
    world.write("py/requirements.txt", "torch==2.8.0\n");
    world.write("py/data/model.engine", "ftrt....");
    let job = world.run(&["init", "py", "--json"]).exits(0).json()["job"].take();
    assert_eq!(
        (&job["output"], &job["secrets"], &job["requirements"]),
        (&json!(["model.pt", "runs/a"]), &json!(["HF_TOKEN"]), &json!("requirements.txt"))
    );
    let plan = world.run(&["plan", "py", "--json", "--offline"]).exits(0).json();
    assert_eq!(plan["candidates"][0]["verdict"], "runs");
    assert!(plan["notes"].to_string().contains("build it on the pod"), "{plan}");
    world.run(&["init", "py"]).exits(2).says("already exists");

    world.write("target/release/train", std::fs::read(fixture("cuda13.0-sm75-to-sm120")).unwrap());
    assert!(
        world
            .run(&["init"])
            .exits(0)
            .says("no output was found")
            .stdout
            .contains("command = \"./target/release/train\"")
    );
    assert_eq!(world.run(&["plan", "--json"]).exits(0).json()["candidates"][0]["min_cuda"], "13.0");
}
