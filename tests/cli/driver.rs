//! The real `dlopen` path, against stand-in libraries and against NVIDIA's own tools.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use serde_json::{Value, json};

use crate::harness::*;
use crate::offline::{assert_inspection, expected_files};

#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    Started::new(command).finish().exits(0).stdout
}

/// A folder with `libcuda.so.1` and `libnvidia-ml.so.1`, and under `compat` a `libcuda` that fails with 803.
pub fn stand_ins() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-ins");
        std::fs::create_dir_all(folder.join("compat")).unwrap();
        let builds = [
            ("cuda.cpp", "libcuda.so.1", "-O2"),
            ("nvml.cpp", "libnvidia-ml.so.1", "-O2"),
            ("cores.cpp", "cores.so", "-O2"),
            ("cuda.cpp", "compat/libcuda.so.1", "-DINIT_ERROR=803"),
        ];
        for (source, library, flag) in builds {
            let mut compiler = Command::new("g++");
            compiler
                .args([
                    "-shared",
                    "-fPIC",
                    "-fno-exceptions",
                    "-fno-threadsafe-statics",
                    "-ffp-contract=off",
                    flag,
                    "-I",
                ])
                .arg(tool("cuda/targets/x86_64-linux/include"))
                .arg(format!("-DPTXAS={:?}", tool("cuda/bin/ptxas")));
            succeeds(
                compiler
                    .arg(repository("tests/stand_in").join(source))
                    .arg("-o")
                    .arg(folder.join(library))
                    .arg("-lm"),
            );
        }
        folder
    })
}

/// A host whose stand-in driver has these `STAND_IN_*` settings.
pub fn host(settings: Value) -> Value {
    let limit = if settings["FAULT"].as_str().is_some_and(|fault| fault.contains("hang")) {
        "10s"
    } else {
        "90s"
    };
    let mut env = json!({ "LD_LIBRARY_PATH": stand_ins(), "GPUDEPLOY_CHECK_TIMEOUT": limit });
    for (name, value) in settings.as_object().unwrap() {
        env[format!("STAND_IN_{name}")] =
            json!(value.as_str().map_or(value.to_string(), String::from));
    }
    json!({ "uses_driver": true, "env": env })
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn a_bad_host_never_gets_the_job_even_with_force() {
    let cases = [
        (json!({ "FAULT": "wrong-answer" }), "smoke", "wrong-answer"),
        (json!({ "FAULT": "kernels-do-nothing" }), "smoke", "wrong-answer"),
        (json!({ "FAULT": "bad-memory" }), "smoke", "hardware-fault"),
        (json!({ "FAULT": "hang-in-kernel" }), "smoke", "driver-hung"),
        (json!({ "FAULT": "peer-hangs" }), "smoke", "driver-hung"),
        (json!({ "FAULT": "peer-loses-data" }), "smoke", "peer-copy-failed"),
        (json!({ "FAULT": "wrong-under-load" }), "smoke", "wrong-answer"),
        (json!({ "FAULT": "tensor-wrong" }), "smoke", "wrong-answer"),
        (json!({ "FAULT": "copy-lost" }), "smoke", "hardware-fault"),
        (json!({ "FAULT": "pcie-copy-lost" }), "smoke", "hardware-fault"),
        (json!({ "FAULT": "ecc-under-load" }), "smoke", "hardware-fault"),
        (json!({ "FAULT": "peer-store-lost" }), "smoke", "peer-copy-failed"),
        (json!({ "FAULT": "no-room-for-a-context" }), "smoke", "gpu-in-use"),
        (json!({ "NO_NVML": 1, "FREE_MIB": 16 }), "smoke", "gpu-in-use"),
        (json!({ "GBS": 190 }), "smoke", "slow-memory"),
        (json!({ "GBS": 99999 }), "smoke", "hardware-fault"),
        (json!({ "MHZ": 630 }), "smoke", "slow-gpu"),
        (json!({ "MHZ": 630, "NO_NVML": 1 }), "smoke", "slow-gpu"),
        (json!({ "THROTTLE": 0x20 }), "smoke", "slow-gpu"),
        (json!({ "WATTS": 100 }), "smoke", "slow-gpu"),
        (json!({ "PCIE_GBS": 1.6, "PCIE_WIDTH": 1 }), "smoke", "slow-pcie"),
        (json!({ "FAULT": "hang-at-init" }), "host", "driver-hung"),
        (json!({ "FAULT": "crash" }), "host", "check-crashed"),
        (json!({ "FAULT": "ecc" }), "host", "hardware-fault"),
        (json!({ "FAULT": "row-remap" }), "host", "hardware-fault"),
        (json!({ "THROTTLE": 0x80 }), "host", "hardware-fault"),
        (json!({ "USED_MIB": 9000 }), "host", "gpu-in-use"),
        (json!({ "NAME": "NVIDIA L40" }), "host", "wrong-gpu"),
        (json!({ "GPUS": 1 }), "host", "wrong-gpu-count"),
        (json!({ "GPUS": 0 }), "host", "no-gpu-visible"),
    ];
    each(cases, |(mut settings, stage, cause)| {
        settings.as_object_mut().unwrap().entry("GPUS").or_insert(json!(2));
        let world = World::new(json!({ "hosts": [host(settings)] }));
        let ran = world
            .job("echo the job ran", &["--gpu-count", "2", "--attempts", "1", "--force"])
            .exits(4);
        assert!(
            ran.json()["cause"] == cause
                && stages(&ran.json()).contains(&format!("{stage}=failed")),
            "{cause}: {}",
            ran.stderr
        );
        assert!(!ran.stderr.contains("the job ran"));
        world.assert_no_pod_is_left();
    });
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn a_bad_host_is_held_while_it_is_replaced_and_known_when_it_comes_round_again() {
    let (bad, seems_well, other) = (
        host(json!({ "FAULT": "wrong-answer" })),
        host(json!({})),
        host(json!({ "HOST": 2, "WATTS": 250 })),
    );
    let world =
        World::new(json!({ "data_centers": ["EU-RO-1"], "hosts": [bad, seems_well, other] }));
    let report = world
        .job("true", &[])
        .exits(0)
        .says("limited to 250 W of its 350 W")
        .says("650 GB/s")
        .json();
    let faults: Vec<&Value> =
        report["pods"].as_array().unwrap().iter().map(|pod| &pod["fault"]).collect();
    assert_eq!(
        (json!(faults), &report["simulated"]),
        (json!(["wrong-answer", "known-bad-host", null]), &json!(true))
    );
    let pods = world.pods();
    assert!(pods[0]["ended_at"].as_i64() >= pods[1]["created_at"].as_i64());
    world.assert_no_pod_is_left();
    assert!(world.run(&["cost", "--json"]).json()["runs"][0]["bad_hosts_usd"].as_f64() > Some(0.0));
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn a_stale_compat_folder_is_put_right_for_the_checks_and_the_job() {
    let mut stale = host(json!({}));
    stale["env"]["LD_LIBRARY_PATH"] = json!(format!("{0}/compat:{0}", stand_ins().display()));
    let world = World::new(json!({ "hosts": [stale] }));
    world
        .job("echo \"[$LD_LIBRARY_PATH]\"", &[])
        .exits(0)
        .says("error 803")
        .says(&format!("[{}]", stand_ins().display()));
    assert_eq!(world.pods().len(), 1);
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn a_healthy_mig_slice_passes_and_says_what_it_could_not_read() {
    let name = "NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb";
    let world = World::new(
        json!({ "hosts": [host(json!({ "NAME": name, "MIG": 1, "MIB": 24192, "ARCH": 120, "GBS": 300 }))] }),
    );
    let ran =
        world.run(&["--json", "--gpu-type", "PRO 6000 MIG 24GB"]).exits(0).says("so skipped: ECC");
    assert!(stages(&ran.json()).starts_with("host=passed smoke=passed"));
    assert_eq!(crate::gate::gpu_warnings(&ran), [""; 0]);
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn the_program_stage_loads_eagerly_and_takes_a_slow_jit_for_unknown() {
    let cases = [
        (json!({}), 0, "1 module loaded"),
        (json!({ "LOAD_ERROR": 218 }), 1, "CUDA error 218"),
        (json!({ "FAULT": "slow-jit" }), 0, "time ran out"),
    ];
    each(cases, |(settings, code, words)| {
        let world = World::new(json!({ "hosts": [host(settings)] }));
        world
            .job("true", &["--binary", &fixture("cuda12.9-sm80-sm90-ptx90.fatbin")])
            .exits(code)
            .says(words);
        assert_eq!(world.pods().len(), 1);
    });
    let world = World::new(json!({ "hosts": [host(json!({}))] }));
    assert_eq!(
        world.job(&fixture("cuda13.0-sm75-to-sm120"), &[]).exits(1).says("libcudart.so.13").json()
            ["cause"],
        "missing-library"
    );
    // The file that it sources may put that library on the path.
    let command = format!(". /dev/null; {} || true", fixture("cuda13.0-sm75-to-sm120"));
    world.job(&command, &[]).exits(0).says("could not be listed");
}

#[test]
#[ignore = "needs nvcc and ptxas"]
fn ptx_with_debug_sections_reaches_the_driver_whole() {
    let mut world = World::offline();
    world.set("LD_LIBRARY_PATH", stand_ins().display());
    world.write(
        "k.cu",
        "__device__ __forceinline__ float square(float x) { return x * x; }\n\
         __device__ int table[2] = {1, 2};\n\
         __global__ void k(float *p) { p[threadIdx.x] = square(p[table[threadIdx.x]]); }\n",
    );
    // As in a Rust program, other text follows the module with no NUL between them.
    world.write(
        "embed.c",
        r#"__asm__(".section .rodata\n.incbin \"k.ptx\"\n.asciz \"next() {\\n}\"\n.text");
           int main(void) { return 0; }"#,
    );
    let nvcc = tool("cuda/bin/nvcc").display().to_string();
    for flag in ["-G", "-lineinfo", "-O3"] {
        succeeds(&mut world.program(&nvcc, &["-ptx", "-arch=sm_80", flag, "k.cu", "-o", "k.ptx"]));
        succeeds(&mut world.program("gcc", &["embed.c", "-o", "embedded"]));
        for file in ["k.ptx", "embedded"] {
            let ran = world.run(&["doctor", file]).exits(0);
            assert!(ran.stdout.contains("1 module loaded"), "{flag} {file}: {ran:?}");
        }
    }
    world.write("k.ptx", world.read("k.ptx").replace("ret;", "return;"));
    world.run(&["doctor", "k.ptx"]).exits(1).says("CUDA error 218");
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn the_idle_limit_ends_an_idle_job_and_not_a_busy_or_unreadable_one() {
    each(
        [
            (json!({ "BUSY": 0 }), 5),
            (json!({ "BUSY": 15 }), 0),
            (json!({ "BUSY": 0, "MIG": 1 }), 0),
        ],
        |(settings, code)| {
            let world = World::new(json!({ "hosts": [host(settings)] }));
            let report = world
                .job(if code == 0 { "sleep 4" } else { "sleep 600" }, &["--idle-limit", "1s"])
                .exits(code)
                .json();
            assert_eq!(report["cause"] == "idle", code == 5);
        },
    );
}

#[test]
#[ignore = "needs NVIDIA's headers and its real libcuda"]
fn doctor_passes_a_healthy_gpu_and_reports_none_well() {
    let mut world = World::offline();
    world.set("LD_LIBRARY_PATH", stand_ins().display()).set("STAND_IN_USED_MIB", 3000);
    let ran = world
        .run(&["doctor", "--json", &fixture("cuda12.9-compute80.ptx")])
        .exits(0)
        .says("something else holds 3000 MiB");
    assert_eq!(stages(&ran.json()), "host=passed smoke=passed program=passed");
    let real = tool("cuda/cuda-compat/libcuda.so.1");
    let exported = succeeds(Command::new("nm").args(["-D", "--defined-only"]).arg(real));
    let source = std::fs::read_to_string(repository("src/device/api.rs")).unwrap();
    let calls: Vec<&str> =
        source.lines().filter_map(|line| line.strip_prefix("    cu")?.split('(').next()).collect();
    assert!(calls.len() > 25);
    for call in calls {
        assert!(exported.contains(&format!(" cu{call}\n")), "{call}");
    }
    world
        .set("LD_LIBRARY_PATH", tool("cuda/cuda-compat").display())
        .set("CUDA_VISIBLE_DEVICES", "-1");
    let ran = world
        .run(&["doctor", "--json"])
        .exits(1)
        .says("cuInit failed with CUDA error 100 (no CUDA-capable device is detected)");
    assert_eq!(
        (stages(&ran.json()).as_str(), &ran.json()["cause"]),
        ("host=failed smoke=skipped program=skipped", &json!("no-gpu-visible"))
    );
}

#[test]
#[ignore = "needs nvcc, since NVIDIA's static runtime may not be stored here"]
fn inspect_finds_the_version_of_a_static_runtime() {
    let (world, expected) = (World::offline(), expected_files());
    let builds = [
        ("cuda12.9-sm86-static-runtime", "cuda", "-gencode=arch=compute_86,code=sm_86"),
        (
            "cuda13.0-sm90-static-runtime",
            "cuda130",
            "-gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_90,code=compute_90",
        ),
    ];
    for (name, toolkit, gencode) in builds {
        let mut nvcc = Command::new(tool(toolkit).join("bin/nvcc"));
        succeeds(
            nvcc.args(gencode.split(' '))
                .args([
                    "-cudart",
                    "static",
                    &fixture("src/scale.cu"),
                    &fixture("src/main.c"),
                    "-Xlinker",
                    "-s",
                    "-o",
                ])
                .arg(world.path(name)),
        );
        assert_inspection(&world, name, &expected[name]);
    }
}
