//! Projects that install real packages from PyPI and conda-forge.

use std::process::Command;

use crate::containers::{TOOLS, TORCH, WithPodman};
use crate::harness::*;
use crate::projects::{copy_project, init_and_run, shell};
use crate::python::path_with_uv;

fn world_with_index(project: &str) -> WithPodman {
    let mut world = WithPodman::new();
    world.env.retain(|(name, _)| !name.starts_with("UV_"));
    let is_for_downloads = |name: &str| {
        ["PROXY", "CERT", "CA_BUNDLE"].iter().any(|word| name.to_uppercase().contains(word))
    };
    world.env.extend(
        std::env::vars()
            .filter(|(name, _)| is_for_downloads(name) && !name.starts_with("GPUDEPLOY")),
    );
    world.set("PATH", path_with_uv()).set("UV_PYTHON_DOWNLOADS", "never");
    copy_project(&world, project);
    world
}

#[test]
#[ignore = "needs podman and PyPI"]
fn a_trainer_fine_tune_gets_accelerate_and_keeps_the_images_torch() {
    let world = world_with_index("trainer");
    init_and_run(&world, TORCH).says("torch 2.8.0 multiplied");
    assert!(world.path("results/tuned/checkpoint-2/model.safetensors").is_file());
}

#[test]
#[ignore = "needs podman and PyPI"]
fn a_uv_project_is_installed_with_its_own_python_and_command() {
    let world = world_with_index("uv-src");
    shell(&world, "uv lock --quiet");
    assert!(!init_and_run(&world, TOOLS).stderr.contains("could not be resolved"));
    assert_eq!(world.read("results/greeting.txt"), "Python 3.11, six");
    world
        .job_in(TOOLS, "python3 -m pip --version && pip --version", &[])
        .exits(0)
        .says("(python 3.11)");
}

#[test]
#[ignore = "needs podman, micromamba, conda-forge and PyPI"]
fn a_conda_project_is_installed_with_this_machines_micromamba() {
    let world = world_with_index("conda");
    init_and_run(&world, TOOLS);
    assert_eq!(world.read("results/result.yaml"), "- 10\n- true\n- from-conda\n");
}

#[test]
#[ignore = "needs ../shared, uv and PyPI"]
fn shared_public_lists_of_requirements_are_judged_and_installed() {
    let mut runner = Command::new("python3");
    runner
        .arg(repository("../shared/cases/reports/run"))
        .args([env!("CARGO_BIN_EXE_gpudeploy"), "r-"]);
    let output = runner.env("PATH", path_with_uv()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

#[test]
#[ignore = "needs podman, PyPI and Hugging Face"]
fn a_real_model_arrives_as_an_input_and_transformers_loads_it_offline() {
    let mut world = world_with_index("trainer");
    world.set(
        "HF_ENDPOINT",
        std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
    );
    let script = "from transformers import AutoModel\nprint('width', AutoModel.from_pretrained('model').config.hidden_size)";
    world.write("load.py", script);
    let input = "model=hf://sentence-transformers/all-MiniLM-L6-v2/{config.json,model.safetensors}";
    let flags = ["--input", input, "--package", "transformers", "--env", "HF_HUB_OFFLINE=1"];
    let report = world.job_in(TORCH, "python load.py", &flags).exits(0).says("width 384").json();
    assert_eq!(report["inputs"][0]["revision"].as_str().unwrap().len(), 40);
    assert!(report["packages"]["torch"].as_str().unwrap().starts_with("2.8.0"));
}

#[test]
#[ignore = "needs podman, OpenSSH and Debian's mirror"]
fn ssh_scp_sftp_and_rsync_work_on_a_bare_image() {
    crate::ssh::tools_work_on_a_bare_image(&world_with_index("trainer"));
}
