//! Programs built here with gcc arrive on the pod with their shared libraries.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::*;

/// Prints what `value()` returns.
const MAIN: &str =
    "#include <stdio.h>\nint value(void);\nint main(void) { printf(\"value=%d\\n\", value()); }\n";

/// Compiles C source, in the project's folder.
#[track_caller]
fn gcc(world: &World, output: &str, source: &str, flags: &str) {
    std::fs::create_dir_all(world.path(output).parent().unwrap()).unwrap();
    world.write("../outside/source.c", source);
    let line = format!("gcc ../outside/source.c -o '{output}' -Wl,--no-as-needed {flags}");
    Started::new(&mut world.program("sh", &["-c", &line])).finish().exits(0);
}

/// Builds a library whose soname is its file's name.
#[track_caller]
fn library(world: &World, path: &str, source: &str, flags: &str) {
    let soname = path.rsplit('/').next().unwrap();
    gcc(world, path, source, &format!("-shared -fPIC -Wl,-soname,{soname} {flags}"));
}

fn returning(number: u32) -> String {
    format!("int value(void) {{ return {number}; }}\n")
}

/// The linker flag that gives a library's symbols this version.
fn versioned(world: &World, version: &str) -> String {
    world.write("../outside/versions", format!("{version} {{ global: *; }};"));
    "-Wl,--version-script=../outside/versions".into()
}

/// A program that opens a library and prints what its `value()` returns.
fn opener(name: &str) -> String {
    format!(
        "#include <dlfcn.h>\n#include <stdio.h>\nint main(void) {{ void *library = dlopen(\"{name}\", RTLD_NOW);\n\
         if (library) printf(\"value=%d\\n\", ((int (*)(void))dlsym(library, \"value\"))()); else puts(\"not opened\"); }}\n"
    )
}

/// Only the client gets this search path, since the simulator has already started.
fn search_here(world: &mut World, folder: &str) {
    world.set("LD_LIBRARY_PATH", world.outside(folder));
}

fn plan(world: &World, command: &str, more: &[&str]) -> Ran {
    world.run(&[&["plan", "--json", "--gpu-type", "L40S", "--command", command], more].concat())
}

#[track_caller]
fn image_of(planned: Ran) -> String {
    let first = &planned.exits(0).json()["candidates"][0];
    format!("{} {}", first["image"].as_str().unwrap(), first["min_cuda"].as_str().unwrap())
}

const LIST_COPIES: &str = "echo copies: $(ls .gpudeploy-libraries)";

#[test]
#[ignore = "needs gcc"]
fn a_library_is_sent_with_its_own_needs_and_again_to_a_reused_pod() {
    let mut world = World::new(json!({}));
    let inner = "int inner(void) { return 40; }";
    gcc(
        &world,
        "../outside/deep/libinner.so.3.1",
        inner,
        "-shared -fPIC -Wl,-soname,libinner.so.3",
    );
    std::os::unix::fs::symlink("libinner.so.3.1", world.outside("deep/libinner.so.3")).unwrap();
    library(&world, "../outside/lib/libcuda.so.1", "", "");
    let outer = |added: u32| {
        let source = format!("int inner(void); int value(void) {{ return inner() + {added}; }}");
        let flags = "../outside/deep/libinner.so.3 -lm '-Wl,-rpath,$ORIGIN/../deep'";
        (source, flags)
    };
    library(&world, "../outside/lib/libouter.so.1", &outer(2).0, outer(2).1);
    gcc(&world, "app", MAIN, "../outside/lib/libouter.so.1");
    gcc(&world, "uses-driver", "int main(void) {}", "../outside/lib/libcuda.so.1");
    search_here(&mut world, "lib");

    let flags = ["--keep-on-failure", "15m", "--binary", "uses-driver"];
    let command = format!("cd . && ./app; {LIST_COPIES}; false");
    world
        .job(&command, &flags)
        .exits(1)
        .says("value=42")
        .says("copies: libinner.so.3 libouter.so.1\n");
    library(&world, "../outside/lib/libouter.so.1", &outer(3).0, outer(3).1);
    world.job("./app", &["--reuse"]).exits(0).says("value=43");
    assert_eq!(world.pods().len(), 1);
}

#[test]
#[ignore = "needs gcc"]
fn our_copy_is_used_only_if_the_pods_own_is_absent_or_too_old() {
    let renamed = "int other(void) { return 0; }".to_owned();
    // The pod's own library, its symbol version, and whose value the job prints.
    let cases = [
        (returning(1), Some("MINE_2"), "value=1"),
        (returning(1), Some("MINE_1"), "value=2"),
        (returning(1), None, "value=1"),
        (renamed, None, "value=2"),
    ];
    each(cases, |(source, version, expected)| {
        let world = World::offline();
        let flags = |version: Option<&str>| {
            version.map(|version| versioned(&world, version)).unwrap_or_default()
        };
        library(&world, "../outside/pod/libmine.so.1", &source, &flags(version));
        library(
            &world,
            "../outside/lib/libmine.so.1",
            &returning(2),
            &flags(version.and(Some("MINE_2"))),
        );
        gcc(&world, "app", MAIN, "../outside/lib/libmine.so.1");
        let host = json!({ "env": { "LD_LIBRARY_PATH": world.outside("pod") } });
        let mut world = world.with_runpod(json!({ "hosts": [host] }));
        search_here(&mut world, "lib");
        world.job("./app", &[]).exits(0).says(expected);
    });
}

#[test]
#[ignore = "needs gcc"]
fn the_jobs_own_search_path_is_kept() {
    let mut world = World::new(json!({}));
    library(&world, "../outside/lib/libmine.so.1", &returning(1), "");
    library(&world, "fast/libmine.so.1", &returning(2), "");
    library(&world, "slow/libmine.so.1", &returning(3), "");
    gcc(&world, "app", MAIN, "fast/libmine.so.1");
    search_here(&mut world, "lib");
    let cases: [(&str, &[&str], &str); 4] = [
        ("./app", &["--env", "LD_LIBRARY_PATH=slow", "--upload", "."], "value=3"),
        ("LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$PWD/slow ./app", &["--upload", "."], "value=3"),
        ("LD_LIBRARY_PATH=fast ./app", &[], "value=2"),
        ("./app", &["--env", "LD_LIBRARY_PATH=/nowhere"], "value=1"),
    ];
    for (command, flags, expected) in cases {
        world.job(command, flags).exits(0).says(expected);
    }
    plan(&world, "LD_LIBRARY_PATH=/nowhere ./app", &[]).exits(0).says("replaces LD_LIBRARY_PATH");
}

#[test]
#[ignore = "needs gcc"]
fn an_uploaded_library_is_put_on_the_path_under_its_soname() {
    let world = World::new(json!({}));
    let file = world.outside("libmine.so.1.2.3");
    gcc(&world, &file, &returning(7), "-shared -fPIC -Wl,-soname,libmine.so.1");
    gcc(&world, "app", MAIN, &file);
    world.job("./app", &["--upload", &file]).exits(0).says("value=7");

    // A program in the user's own image, which cannot be read before the pod is there.
    std::fs::rename(world.path("app"), world.outside("in-image")).unwrap();
    let path = format!("PATH={}:/usr/bin:/bin", world.outside(""));
    let flags = ["--image", "me/own:1", "--env", &path];
    world.job("in-image", &flags).exits(1).says("needs libmine.so.1").says("upload it");
    world.job("in-image", &[&flags[..], &["--upload", &file]].concat()).exits(0).says("value=7");
}

#[test]
#[ignore = "needs gcc"]
fn a_project_library_is_found_by_run_path_by_relative_path_or_beside_the_program() {
    let world = World::new(json!({}));
    library(&world, "lib/deep/libinner.so", "int inner(void) { return 5; }", "");
    let outer = "int inner(void); int value(void) { return inner(); }";
    library(&world, "lib/libouter.so", outer, "lib/deep/libinner.so");
    // Only an old-style run path serves the needs of libraries too.
    let inherited =
        "lib/libouter.so '-Wl,--disable-new-dtags,-rpath,$ORIGIN/../lib:$ORIGIN/../lib/deep'";
    gcc(&world, "bin/inherits", MAIN, inherited);
    gcc(&world, "plain/libunnamed.so", &returning(6), "-shared -fPIC");
    gcc(&world, "by-path", MAIN, "plain/libunnamed.so");
    gcc(&world, "plain/beside", MAIN, "-Lplain -lunnamed");
    world.job("bin/inherits && ls lib/deep", &[]).exits(0).says("value=5").says("libinner.so");
    world.job(world.path("bin/inherits").to_str().unwrap(), &[]).exits(0).says("value=5");
    world.job("./by-path", &[]).exits(0).says("value=6");
    world.job("plain/beside", &[]).exits(0).says("value=6");
}

#[test]
#[ignore = "needs gcc"]
fn a_program_that_only_a_script_starts_gets_its_libraries() {
    let mut world = World::new(json!({}));
    library(&world, "../outside/lib/libmine.so.1", &returning(8), "");
    gcc(&world, "build/app", MAIN, "../outside/lib/libmine.so.1");
    world.write("run.sh", "#!/bin/sh\nfor program in build/*; do $program; done\n");
    search_here(&mut world, "lib");
    world.job("./run.sh", &["--upload", "."]).exits(0).says("value=8");
    world.job("sh run.sh", &["--upload", "run.sh", "--upload", "build"]).exits(0).says("value=8");
}

/// A project whose `app` needs a library that only the client can find.
fn with_a_library_to_send() -> World {
    let mut world = World::new(json!({}));
    library(&world, "../outside/lib/libmine.so.1", &returning(12), "");
    gcc(&world, "app", MAIN, "../outside/lib/libmine.so.1");
    search_here(&mut world, "lib");
    world
}

#[test]
#[ignore = "needs gcc"]
fn sent_libraries_do_not_come_back_as_outputs() {
    for output in [".", "*"] {
        let world = with_a_library_to_send();
        world.job("./app >result", &["--output", output]).exits(0);
        assert_eq!(world.read("out/result"), "value=12\n");
        assert!(!world.path("out/.gpudeploy-libraries").exists(), "{output}");
    }
}

#[test]
#[ignore = "needs gcc"]
fn setup_and_every_trial_of_a_sweep_find_the_sent_libraries() {
    let world = with_a_library_to_send();
    let job = [
        "--gpu-type",
        "L40S",
        "--max-cost",
        "1",
        "--setup",
        "./app >made",
        "--command",
        "./app >{n} && cmp made {n}",
    ];
    world.run(&[&["sweep", "--param", "n=1,2"], &job[..]].concat()).exits(0);
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs gcc"]
fn a_job_on_the_cpu_gets_its_libraries_too() {
    let world = World::offline();
    library(&world, "lib/libmine.so.1", &returning(13), "");
    gcc(&world, "app", MAIN, "lib/libmine.so.1");
    world
        .run(&["--on", "local", "--force-cpu", "--command", "./app", "--json"])
        .exits(0)
        .says("value=13");
}

#[test]
#[ignore = "needs gcc"]
fn an_exported_container_finds_the_sent_libraries() {
    let mut world = with_a_library_to_send();
    world.run(&["export", "docker", "--command", "./app", "--into", "out"]).exits(0);
    let dockerfile = world.read("out/Dockerfile");
    let command = dockerfile.lines().find_map(|line| line.strip_prefix("CMD ")).unwrap();
    let [_, _, script]: [String; 3] = serde_json::from_str(command).unwrap();
    let path = format!("{}:{}", world.path("out/gpudeploy/bin").display(), world.get("PATH"));
    world
        .set("PATH", path)
        .set("LD_LIBRARY_PATH", "")
        .set("GPUDEPLOY_SIMULATED_GPU", "NVIDIA L40S");
    let mut container = world.program("sh", &["-c", &script]);
    let ran = Started::new(container.current_dir(world.path("out/job"))).finish().exits(0);
    assert!(ran.stdout.contains("value=12"), "{ran:?}");
}

#[test]
#[ignore = "needs gcc"]
fn a_library_that_is_nowhere_is_refused_unless_something_may_supply_it() {
    let world = World::new(json!({}));
    library(&world, "../outside/lib/libgone.so.4", &returning(1), "");
    gcc(&world, "app", MAIN, "../outside/lib/libgone.so.4");
    library(&world, "libplugin.so", "", "../outside/lib/libgone.so.4");
    let refused = world.job("./app", &[]).exits(2).says("app needs libgone.so.4").says("--apt");
    assert_eq!(refused.json()["cause"], "missing-library");
    assert!(world.creates().is_empty());
    plan(&world, "./app", &["--image", "nvidia/cuda:12.4.1-base-ubuntu22.04", "--offline"])
        .exits(3);

    world.write("run.sh", "sh prepare.sh\n./app\n");
    world.write("prepare.sh", "apt-get install -y libgone4\n");
    let excused: [(&str, &[&str]); 9] = [
        ("sh run.sh", &["--upload", ".", "--binary", "app"]),
        ("./app", &["--force"]),
        ("./app", &["--apt", "libgone4"]),
        ("./app", &["--setup", "true"]),
        ("./app", &["--image", "me/own:1", "--offline"]),
        ("./app", &["--env", "LD_LIBRARY_PATH=/opt/lib"]),
        ("apt-get install -y libgone4 && ./app", &[]),
        ("./app && gcc --version", &[]),
        ("true", &["--binary", "libplugin.so"]),
    ];
    for (command, flags) in excused {
        plan(&world, command, flags).exits(0).says("needs libgone.so.4");
    }
}

#[test]
#[ignore = "needs gcc"]
fn a_program_that_needs_a_path_or_loader_of_this_machine_is_refused() {
    let world = World::offline();
    let unnamed = world.outside("libunnamed.so");
    gcc(&world, &unnamed, &returning(1), "-shared -fPIC");
    gcc(&world, "fixed", MAIN, &unnamed);
    gcc(
        &world,
        "nix",
        "int main(void) {}",
        "-Wl,--dynamic-linker=/nix/store/x/ld-linux-x86-64.so.2",
    );
    plan(&world, "./fixed", &[]).exits(2).says("by that full path");
    plan(&world, "./nix", &[]).exits(2).says("the loader /nix/store/x/ld-linux-x86-64.so.2");
}

#[test]
#[ignore = "needs gcc"]
fn symbol_versions_choose_a_newer_image_and_then_send_a_newer_library() {
    let cases = [
        ("libstdc++.so.6", "GLIBCXX_3.4.30", "12.2.2-base-ubuntu22.04", true),
        ("libstdc++.so.6", "GLIBCXX_3.4.32", "12.5.1-base-ubuntu24.04", true),
        ("libstdc++.so.6", "CXXABI_1.3.15", "12.5.1-base-ubuntu24.04", true),
        ("libgcc_s.so.1", "GCC_14.0.0", "12.5.1-base-ubuntu24.04", true),
        ("libstdc++.so.6", "GLIBCXX_3.4.99", "12.2.2-base-ubuntu22.04", false),
    ];
    each(cases, |(name, version, image, is_in_an_image)| {
        let world = World::offline();
        let built_with = world.outside(&format!("lib/{name}"));
        library(&world, &built_with, &returning(1), &versioned(&world, version));
        gcc(&world, "app", MAIN, &built_with);
        let kernels = ["--binary", &fixture("cuda12.9-sm89-sass-only")];
        let without_a_copy = plan(&world, "./app", &kernels);
        if is_in_an_image {
            assert!(image_of(without_a_copy).contains(image), "{version}");
        } else {
            assert_eq!(without_a_copy.exits(2).says(version).json()["cause"], "library-too-old");
        }
        gcc(&world, "app", MAIN, &format!("{built_with} -Wl,-rpath,{}", world.outside("lib")));
        assert!(image_of(plan(&world, "./app", &kernels)).contains(image), "{version}");
    });
}

#[test]
#[ignore = "needs gcc and its OpenMP library"]
fn openmp_needs_no_development_image_even_with_cuda_11() {
    let world = World::new(json!({}));
    library(&world, "../outside/libcublas.so.11", "", "");
    let source = "#include <omp.h>\nint main(void) { return omp_get_max_threads() < 1; }";
    gcc(&world, "parallel", source, "-fopenmp");
    gcc(&world, "blas", source, "-fopenmp ../outside/libcublas.so.11");
    let kernels = ["--binary", &fixture("cuda12.9-sm89-sass-only")];
    assert!(image_of(plan(&world, "./parallel", &kernels)).contains("-base-"));
    assert!(image_of(plan(&world, "./blas", &[])).starts_with("nvidia/cuda:11.8.0-"));
    world.job(&format!("./parallel && {LIST_COPIES}"), &[]).exits(0).says("copies: libgomp.so.1\n");
    // Our copy would not be found, so the image must have its own.
    let replaced = plan(&world, "LD_LIBRARY_PATH=/opt/lib ./parallel", &kernels);
    assert!(image_of(replaced).starts_with("runpod/base"));
}

#[test]
#[ignore = "needs gcc"]
fn large_nvidia_libraries_come_from_the_image_even_when_this_machine_has_them() {
    let mut world = World::offline();
    library(&world, "../outside/lib/libnppig.so.12", &returning(1), "");
    library(&world, "../outside/lib/libcusparse.so.12", &returning(1), "");
    library(&world, "../outside/lib/libnccl.so.2", &returning(1), "");
    gcc(&world, "npp", MAIN, "../outside/lib/libnppig.so.12");
    gcc(&world, "nccl", MAIN, "../outside/lib/libnccl.so.2");
    gcc(&world, "sparse", &opener("libcusparse.so.12"), "");
    search_here(&mut world, "lib");
    let cases = [
        ("./npp", "cuda12.9-sm89-sass-only", "12.9.2-runtime"),
        ("./sparse", "cuda12.9-sm89-sass-only", "12.9.2-runtime"),
        ("./nccl", "cuda13.5-sm75-to-sm120", "13.0.3-runtime"),
    ];
    for (command, kernels, image) in cases {
        let args =
            ["plan", "--gpu-type", "L40S", "--command", command, "--binary", &fixture(kernels)];
        let text = world.run(&args).exits(0).stdout;
        assert!(text.contains(image) && text.contains("Uploads: 2 files"), "{text}");
    }
}

#[test]
#[ignore = "needs gcc"]
fn a_library_that_is_opened_at_run_time_is_sent_or_named_in_a_warning() {
    let mut world = World::new(json!({}));
    library(&world, "../outside/lib/libinner.so.1", "int inner(void) { return 9; }", "");
    let plugin = "int inner(void); int value(void) { return inner(); }";
    library(&world, "../outside/lib/libplugin.so.2", plugin, "../outside/lib/libinner.so.1");
    gcc(&world, "app", &opener("libplugin.so.2"), "");
    world
        .job("./app", &[])
        .exits(0)
        .says("app may open libplugin.so.2 at run time: not found on this machine")
        .says("app may open libplugin.so.2 at run time, which is not on the pod")
        .says("not opened");
    search_here(&mut world, "lib");
    let ran = world.job("./app", &[]).exits(0).says("value=9");
    assert!(!ran.stderr.contains("may open"), "{}", ran.stderr);
    std::fs::remove_file(world.outside("lib/libinner.so.1")).unwrap();
    world.job("./app", &[]).exits(0).says("libinner.so.1 (for libplugin.so.2)");
}

#[test]
#[ignore = "needs gcc"]
fn nvrtc_brings_the_file_that_it_opens_and_sets_the_oldest_host() {
    let world = World::new(json!({}));
    library(&world, "env/lib/libnvrtc-builtins.so.12.9", &returning(11), "");
    let nvrtc = "#include <dlfcn.h>\nint nvrtcGetCUBIN(void) { return 0; }\n\
                 int nvrtcGetPTX(void) { return ((int (*)(void))dlsym(dlopen(\"libnvrtc-builtins.so.12.9\", RTLD_NOW), \"value\"))(); }";
    library(&world, "env/lib/libnvrtc.so.12", nvrtc, "'-Wl,-rpath,$ORIGIN'");
    let flags = "env/lib/libnvrtc.so.12 '-Wl,-rpath,$ORIGIN/../lib'";
    gcc(&world, "env/bin/ptx", &MAIN.replace("value(", "nvrtcGetPTX("), flags);
    gcc(&world, "env/bin/cubin", &MAIN.replace("value(", "nvrtcGetCUBIN("), flags);
    let kernels = ["--binary", &fixture("cuda12.9-sm89-sass-only")];
    world.job("env/bin/ptx", &kernels).exits(0).says("value=11");
    assert_eq!(world.creates()[0]["gpu"]["minCudaVersion"], "12.9");
    assert!(image_of(plan(&world, "env/bin/cubin", &kernels)).ends_with(" 12.2"));
    let checked =
        world.run(&["check", "env/bin/ptx", "--gpu-type", "L40S", "--driver", "550"]).exits(6);
    assert!(checked.stdout.contains("NVRTC 12.9"), "{checked:?}");
}

#[test]
#[ignore = "needs gcc"]
fn check_inspect_and_plan_see_the_same_kernels() {
    let world = World::offline();
    world
        .write("lib/libkernels.so", std::fs::read(fixture("cuda12.9-sm75-sm86-ptx86.so")).unwrap());
    let linked = "-Llib -lkernels -Wl,--allow-shlib-undefined '-Wl,-rpath,$ORIGIN/../lib'";
    gcc(&world, "bin/linked", "int main(void) {}", linked);
    gcc(&world, "bin/opens", &opener("libkernels.so"), "'-Wl,-rpath,$ORIGIN/../lib'");
    let absolute = world.path("bin/linked").display().to_string();
    for program in ["bin/linked", "bin/opens", &absolute] {
        let files = world.run(&["inspect", "--json", program]).exits(0).json();
        assert_eq!(files["files"][0]["sass"], json!(["sm_75", "sm_86"]), "{program}");
        assert!(
            Path::new(files["files_without_gpu_code"][0]["path"].as_str().unwrap())
                .ends_with(program)
        );
        for (gpu, check_code, plan_code) in [("RTX A4000", 0, 0), ("A100 PCIe 80GB", 1, 3)] {
            world.run(&["check", program, "--gpu-type", gpu]).exits(check_code);
            world.run(&["plan", "--command", program, "--gpu-type", gpu]).exits(plan_code);
        }
    }
    // A program with kernels of its own can do without the library that it opens.
    let own = fixture("cuda12.9-sm80-sass-and-ptx");
    let checked =
        world.run(&["check", "--json", "bin/opens", &own, "--gpu-type", "A100"]).exits(0).json();
    assert!(checked["notes"].to_string().contains("(opened at run time) has no code"), "{checked}");
}

#[test]
fn check_answers_for_a_toolkit_and_driver_with_no_targets() {
    let world = World::offline();
    let cases = [
        ("--cuda 12.9 --driver 580", 0, Value::Null, "so it runs here too"),
        (
            "--cuda 12.9 --driver 535",
            0,
            Value::Null,
            "needs driver 575.51.03, so it fails on this one",
        ),
        ("--cuda 12.9 --driver 520", 1, json!("driver-too-old"), "needs driver 525.60.13"),
        ("--cuda 13.0 --driver 550", 1, json!("driver-too-old"), "needs driver 580"),
        (
            "--cuda 13.0 --driver 550 --gpu-type L40S",
            1,
            json!("driver-too-old"),
            "needs driver 580",
        ),
        ("--cuda 13.0 --driver 550 --forward-compat", 0, Value::Null, "data-centre"),
        ("--cuda 13.0 --driver 580 --gpu-type V100", 1, json!("no-kernel-image"), "dropped"),
        ("--cuda 12.4 --driver 580 --gpu-type B200", 0, Value::Null, "compute_90"),
        (
            "--cuda 12.9 --driver 550 --gpu-type B200",
            1,
            json!("driver-too-old"),
            "B200 needs driver 570",
        ),
        ("--cuda 11.8", 0, Value::Null, "450.80.02"),
        ("--cuda 14.0 --driver 580", 6, json!("cannot-tell"), "not in the catalog"),
    ];
    for (flags, code, cause, words) in cases {
        let args: Vec<&str> = ["check", "--json"].into_iter().chain(flags.split(' ')).collect();
        let ran = world.run(&args).exits(code);
        assert!(
            ran.json()["cause"] == cause && ran.stdout.contains(words),
            "{flags}: {}",
            ran.stdout
        );
    }
    world.run(&["check", "--cuda", "12.9", &fixture("no-cuda")]).exits(2);
    world.run(&["check", "--arch", "sm_80"]).exits(2);
}

#[test]
fn check_prints_a_row_for_each_gpu_and_gpus_lists_what_can_be_rented() {
    let world = World::offline();
    let program = fixture("cuda12.9-sm89-sass-only");
    let text = world.run(&["check", &program, "--gpu-type", "T4,H100,L40S"]).exits(1).stdout;
    for (gpu, verdict) in [("T4 ", "fails"), ("H100 SXM ", "fails"), ("L40S ", "runs")] {
        assert!(text.lines().any(|row| row.starts_with(gpu) && row.contains(verdict)), "{text}");
    }

    let rentable = world.run(&["gpus"]).exits(0).stdout;
    assert!(
        rentable.contains("L40S") && rentable.contains("--all") && !rentable.contains("V100S"),
        "{rentable}"
    );
    assert!(world.run(&["gpus", "--all"]).exits(0).stdout.contains("V100S"));
    let large = world.run(&["gpus", "--json", "--min-vram", "80GB"]).exits(0).json();
    let sizes =
        large["gpus"].as_array().unwrap().iter().map(|gpu| gpu["vram_gb"].as_u64().unwrap());
    assert_eq!(sizes.min(), Some(80));
}
