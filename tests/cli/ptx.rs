//! The smoke kernels' own PTX: built from its source, assembled by NVIDIA's tools, and executed by an interpreter.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::driver::succeeds;
use crate::harness::*;

/// A folder whose `libcuda.so.1` is the interpreter.
fn interpreter() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ptx-interpreter");
        std::fs::create_dir_all(&folder).unwrap();
        succeeds(
            Command::new("g++")
                .args([
                    "-std=c++20",
                    "-O2",
                    "-ffp-contract=off",
                    "-Wall",
                    "-Werror",
                    "-shared",
                    "-fPIC",
                ])
                .arg(repository("tests/stand_in/ptx.cpp"))
                .arg("-o")
                .arg(folder.join("libcuda.so.1")),
        );
        folder
    })
}

fn doctor(settings: &[&str]) -> Ran {
    let mut world = World::offline();
    // The interpreter is slow on a busy machine.
    world.set("LD_LIBRARY_PATH", interpreter().display()).set("GPUDEPLOY_CHECK_TIMEOUT", "5m");
    for (name, value) in settings.iter().filter_map(|setting| setting.split_once('=')) {
        world.set(name, value);
    }
    world.run(&["doctor", "--json"])
}

#[test]
#[ignore = "needs g++"]
fn every_kernel_gives_the_right_results() {
    let ran = doctor(&["PTX_GPUS=2", "PTX_MHZ=495"]).exits(0);
    let smoke = &ran.json()["stages"][1];
    assert!(smoke["detail"].as_str().unwrap().ends_with("direct peer copies intact"), "{smoke}");
    assert!(!ran.stderr.contains("not tested"), "{}", ran.stderr);
    let gpu = &smoke["measurements"]["gpus"][1];
    assert!(gpu["multiprocessors_tested"] == 132 && gpu["tensor_tflops"].is_f64(), "{gpu}");
    // There is no NVML here, so the kernel itself has counted the clock.
    assert!((490.0..500.0).contains(&gpu["clock_mhz"].as_f64().unwrap()), "{gpu}");
    ran.says("MHz of its 1980 MHz under load");
}

#[test]
#[ignore = "needs g++"]
fn each_fault_of_the_hardware_or_the_ptx_is_caught() {
    let cases: [(&[&str], &str, &str); 15] = [
        (&["PTX_FAULT=lane-rounds-wrong"], "wrong-answer", "answer wrong"),
        (&["PTX_FAULT=lane-multiplies-wrong"], "wrong-answer", "answer wrong"),
        (&["PTX_FAULT=fma-unfused"], "wrong-answer", "answers wrong"),
        (&["PTX_FAULT=last-multiprocessor-wrong"], "wrong-answer", "answers wrong"),
        (&["PTX_FAULT=tensor-wrong"], "wrong-answer", "1 result of its tensor cores"),
        (&["PTX_FAULT=block-lost"], "hardware-fault", "memory pattern"),
        (&["PTX_FAULT=address-line"], "hardware-fault", "memory pattern"),
        // Of a pattern and its complement, exactly one needs the bit to be set.
        (&["PTX_FAULT=stuck-bit"], "hardware-fault", "lost 1 word of a memory pattern"),
        (&["PTX_FAULT=copy-lost"], "hardware-fault", "within its memory"),
        (&["PTX_FAULT=pcie-copy-lost"], "hardware-fault", "to the host and back"),
        (&["PTX_FAULT=peer-copy-lost", "PTX_GPUS=2"], "peer-copy-failed", "GPU 1 to GPU 0"),
        (&["PTX_FAULT=peer-store-lost", "PTX_GPUS=2"], "peer-copy-failed", "GPU 1 to GPU 0"),
        // One change to each module shows that it is the PTX that runs.
        (&["PTX_EDIT=0f3F400000=0f3F400001"], "wrong-answer", "answers wrong"),
        (&["PTX_EDIT=%r19, 1, 0=%r19, 2, 0"], "hardware-fault", "memory pattern"),
        (&["PTX_EDIT={%r66, %r67}={%r67, %r66}"], "wrong-answer", "tensor cores"),
    ];
    // One at a time, since each keeps a core busy.
    for (settings, cause, words) in cases {
        assert_eq!(doctor(settings).exits(1).says(words).json()["cause"], cause, "{settings:?}");
    }
}

#[test]
#[ignore = "needs nvcc and ptxas"]
fn each_module_is_its_source_and_assembles_for_every_architecture_that_it_is_meant_for() {
    let catalog: toml::Table =
        std::fs::read_to_string(repository("catalog/toolkits.toml")).unwrap().parse().unwrap();
    let arch =
        |row: &toml::Value| row["capability"].as_str().unwrap().replace('.', "").parse().unwrap();
    let archs: Vec<u32> = catalog["architectures"].as_array().unwrap().iter().map(arch).collect();
    for (name, oldest) in [("kernel", 50), ("load", 50), ("tensor", 75)] {
        let ptx = repository(&format!("validations/smoke/{name}.ptx"));
        let mut build = Command::new(repository("validations/smoke/build.sh"));
        let built = succeeds(build.arg(name).env("NVCC", tool("cuda/bin/nvcc")));
        assert_eq!(built, std::fs::read_to_string(&ptx).unwrap());
        let meant_for: Vec<&u32> = archs.iter().filter(|arch| **arch >= oldest).collect();
        assert!(meant_for.len() > 10);
        for arch in meant_for {
            let ptxas =
                tool(if *arch < 75 { "cuda/bin/ptxas" } else { "cuda13/nvidia/cu13/bin/ptxas" });
            succeeds(
                Command::new(ptxas)
                    .arg(format!("-arch=sm_{arch}"))
                    .arg(&ptx)
                    .args(["-o", "/dev/null"]),
            );
        }
    }
}
