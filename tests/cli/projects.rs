//! Small projects of each kind, taken from `init` to their results in real containers.

use std::process::Command;

use serde_json::Value;

use crate::containers::{BARE, TOOLS, TORCH, WithPodman};
use crate::harness::*;

pub fn copy_project(world: &World, name: &str) {
    let source = repository(&format!("tests/fixtures/projects/{name}/."));
    Started::new(Command::new("cp").arg("-r").arg(source).arg(world.path(""))).finish().exits(0);
}

pub fn shell(world: &World, line: &str) {
    Started::new(&mut world.program("sh", &["-ec", line])).finish().exits(0);
}

/// Runs the drafted job as it is, in the root that stands in for the image that is planned.
#[track_caller]
pub fn init_and_run(world: &WithPodman, root: &str) -> Ran {
    world.run(&["init", "--force"]).exits(0);
    let plan: Value = world.run(&["plan", "--json", "--gpu-type", "L40S"]).exits(0).json();
    let image = plan["candidates"][0]["image"].as_str().unwrap();
    let planned = match image.split(':').next().unwrap() {
        "runpod/pytorch" => TORCH,
        "runpod/base" => TOOLS,
        _ => BARE,
    };
    assert_eq!(planned, root, "{image}");
    let ran = world
        .run(&["--json", "--gpu-type", "L40S", "--into", "results", "--rehearse-image", root])
        .exits(0);
    assert_eq!(ran.json()["unsaved"], serde_json::json!([]), "{ran:?}");
    ran
}

#[test]
#[ignore = "needs podman"]
fn a_pytorch_script_with_ignored_data_trains_and_its_model_comes_back() {
    let world = WithPodman::new();
    copy_project(&world, "script");
    world.write("data/tokens.bin", "to be or not to be");
    init_and_run(&world, TORCH).says("step 2: loss").says("torch 2.8.0 multiplied two matrices");
    assert!(world.path("results/out/ckpt.pt").is_file());
}

#[test]
#[ignore = "needs podman and g++"]
fn a_program_with_openmp_and_a_library_of_its_own_runs_on_a_bare_image() {
    let world = WithPodman::new();
    copy_project(&world, "openmp");
    shell(
        &world,
        r#"mkdir build; g++ -fopenmp -shared -fPIC sum.cpp -o build/libsum.so
           g++ main.cpp -Lbuild -lsum -Wl,-rpath,"$PWD/build" -o build/sum"#,
    );
    init_and_run(&world, BARE);
    assert_eq!(world.read("results/sum.txt"), "5050");
}

#[test]
#[ignore = "needs podman"]
fn cuda_source_is_built_for_the_pods_gpu_with_nvcc_make_and_cmake() {
    let makefile = "scale: scale.cu\n\tnvcc -arch=sm_$(CUDAARCHS) -o $@ $<\n";
    let cmake = "cmake_minimum_required(VERSION 3.20)\nproject(scale CUDA)\nadd_executable(${PROJECT_NAME} scale.cu)\n";
    each([("README", ""), ("Makefile", makefile), ("CMakeLists.txt", cmake)], |(file, content)| {
        let world = WithPodman::new();
        copy_project(&world, "cuda-source");
        world.write(file, content);
        init_and_run(&world, TOOLS).says("it has machine code for");
        assert_eq!(world.read("results/built-for.txt"), "890", "{file}");
    });
}

#[test]
#[ignore = "needs podman"]
fn apt_runs_before_setup_and_a_wrong_name_stops_the_run() {
    let world = WithPodman::new();
    let root = world.root_with_debs(BARE, &[("greet", "#!/bin/sh\necho hello from apt\n")]);
    world
        .job_in(&root, "cat made", &["--apt", "greet", "--setup", "greet >made"])
        .exits(0)
        .says("hello from apt");
    let ran = world
        .job_in(&root, "true", &["--apt", "gret"])
        .exits(1)
        .says("Unable to locate package gret");
    assert_eq!(ran.json()["cause"], "install-failed");
}

#[test]
#[ignore = "needs podman"]
fn the_images_torch_is_kept_where_it_is_allowed_and_takes_its_companions_along_when_replaced() {
    let mut world = WithPodman::new();
    world.publish_wheel("torch", "2.16.0", "__version__ = '2.16.0'");
    let show = "python3 -c 'import torch; print(torch.__version__)' && pip list 2>/dev/null | grep -c torchvision";
    world.job_in(TORCH, show, &["--package", "torch"]).exits(0).says("2.8.0\n1\n");
    world.job_in(TORCH, show, &["--package", "torch>2.9", "--force"]).exits(1).says("2.16.0\n0\n");
}

#[test]
#[ignore = "needs podman"]
fn the_images_settings_do_not_break_hugging_face_or_hide_a_wheels_cublas() {
    let mut world = WithPodman::new();
    world.publish_wheel("nvidia-cublas-cu12", "12.8", "");
    world.publish_wheel("plain", "1", "");
    let show = r#"echo "<${HF_HUB_ENABLE_HF_TRANSFER:-} $LD_LIBRARY_PATH>""#;
    world.job_in(TOOLS, show, &["--package", "plain"]).exits(0).says("< /usr/local/cuda/lib64>");
    world.job_in(TOOLS, show, &["--package", "nvidia-cublas-cu12"]).exits(0).says("< >");
}
