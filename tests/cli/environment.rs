//! A job's tools, Python packages and setup: what is refused before renting, and what the pod gets.

use serde_json::{Value, json};

use crate::harness::*;
use crate::python::{OFFLINE, publish_torch, wheel, world_with_uv};

fn plan(world: &World, command: &str, more: &[&str]) -> Ran {
    world.run(&[&["plan", "--json", "--gpu-type", "L40S", "--command", command], more].concat())
}

fn image_of(ran: Ran) -> String {
    let name = ran.exits(0).json()["candidates"][0]["image"].as_str().unwrap().to_owned();
    name.split(':').next().unwrap().into()
}

#[test]
fn the_image_has_what_the_job_imports_or_starts() {
    let world = World::offline();
    world.write("train.py", "import numpy\nfrom model import net\n");
    world.write("model.py", "import torch\n");
    world.write("plain.py", "import json\n");
    world.write("run.sh", "python plain.py\n");
    let cases: [(&str, &[&str], &str); 7] = [
        ("python3 train.py", &[], "runpod/pytorch"),
        ("torchrun plain.py", &[], "runpod/pytorch"),
        ("python3 train.py", &["--package", "torch", "--offline"], "runpod/pytorch"),
        ("python3 train.py", &["--package", "torch==2.10.0", "--offline"], "runpod/base"),
        ("pip install torch==2.10.0 && python3 train.py", &[], "runpod/base"),
        ("bash run.sh", &[], "runpod/base"),
        ("./built", &["--setup", "cc -o built -x c /dev/null"], "runpod/base"),
    ];
    for (command, more, expected) in cases {
        assert_eq!(image_of(plan(&world, command, more)), expected, "{command} {more:?}");
    }
}

#[test]
fn what_nothing_provides_is_refused_before_renting_with_the_line_to_add() {
    let world = World::new(json!({}));
    world.write("train.py", "import torch\nimport tiktoken, cv2\n");
    world.write("k.cu", "");
    let ran = world.job("python3 train.py", &[]).exits(2).says("tiktoken (train.py:2)");
    assert_eq!(
        ran.says(r#"packages = ["opencv-python-headless", "tiktoken"]"#).json()["cause"],
        "missing-package"
    );
    for (command, fix) in [
        ("accelerate launch train.py", "--package accelerate"),
        ("cargo run", "`setup`"),
        ("ninja", "--package ninja"),
    ] {
        assert_eq!(world.job(command, &[]).exits(2).says(fix).json()["cause"], "missing-tool");
    }
    world
        .job("nvcc -arch=sm_90 k.cu && ./a.out", &["--upload", "k.cu"])
        .exits(3)
        .says("has no code for L40S");
    assert_eq!(world.creates(), Vec::<Value>::new());

    plan(&world, "python3 train.py", &["--force"]).exits(0).says("warning: the job imports");
    plan(&world, "python3 train.py", &["--image", "me/mine:1"]).exits(0);
    plan(&world, "python3 train.py", &["--setup", "pip install something"])
        .exits(0)
        .says("may not be on the pod");
}

#[test]
fn bad_settings_are_refused_with_the_way_to_write_them() {
    let world = World::offline();
    let cases = [
        ("--apt=-oDebug", "not the name of a system package"),
        ("--apt=a;b", "not the name of a system package"),
        ("--package=numpy scipy", "not one Python package"),
        ("--package=numpy=2", "not one Python package"),
        ("--package=requirements.txt", "--requirements"),
        ("--package=git+https://me:hunter2@example.invalid/x", "--secret TOKEN"),
        ("--python=2.7", "write it like 3.11"),
    ];
    for (flag, words) in cases {
        let ran = plan(&world, "true", &[flag]).exits(2).says(words);
        assert!(!format!("{ran:?}").contains("hunter2"));
    }
    world.write("gpudeploy.toml", "python = 3.10\n");
    world.run(&["plan"]).exits(2).says("in quotes");
}

#[test]
fn a_scripts_own_modules_are_uploaded_unless_git_ignores_them() {
    let world = World::new(json!({}));
    world.write("run.sh", "python3 app/main.py\n");
    world.write("app/main.py", "from lib import words\nprint(words.HELLO)\n");
    world.write("app/lib/words.py", "HELLO = 'hello from a module'\n");
    world.job("sh run.sh", &[]).exits(0).says("hello from a module");
    world.write(".gitignore", "words.py\n");
    world.job("sh run.sh", &[]).exits(2).says("app/lib/words.py, which .gitignore keeps out");
}

#[test]
fn data_that_git_ignores_is_named_by_plan_and_added_by_init() {
    let world = World::offline();
    for file in
        ["data/a/prepare.py", "data/a/train.bin", "weights.pt", "__pycache__/t.pyc", "wandb/log"]
    {
        world.write(file, "x");
    }
    world.write("train.py", "");
    world.write(".gitignore", "*.bin\n*.pt\n__pycache__\nwandb\n");
    plan(&world, "true", &["--upload", "."])
        .exits(0)
        .says("uploads: data/a/train.bin (1 B), weights.pt (1 B);");
    let job = world.run(&["init", "--json"]).exits(0).says("weights.pt").json()["job"].take();
    assert_eq!(job["upload"], json!([".", "data", "data/a/train.bin"]));

    world.write("train.py", "torch.save(model, 'saved/model.pt')");
    world.write(".gitignore", "saved");
    std::fs::create_dir(world.path("saved")).unwrap();
    plan(&world, "true", &["--output", "saved/model.pt"]).exits(0).says("the empty folder saved");
    let job = world.run(&["init", "--json", "--force"]).exits(0).json()["job"].take();
    assert_eq!(job["upload"], json!([".", "data", "saved"]));
}

#[test]
fn init_finds_an_example_with_no_main_guard_and_warns_that_hydra_chooses_the_output() {
    let world = World::offline();
    world.write("examples/mnist.py", "import hydra\nprint(1)\n");
    let job = world.run(&["init", "--json"]).exits(0).says("Hydra saves to").json()["job"].take();
    assert_eq!(job["command"], "python3 examples/mnist.py");
    assert_eq!(job["output"], json!(["outputs"]));
}

#[test]
#[ignore = "needs uv"]
fn jax_for_the_cpu_is_found_in_a_conda_file_unless_conda_may_add_its_plugin() {
    let world = world_with_uv(json!({}));
    wheel(&world, "jax", "0.6.0", &[], &[("jax/__init__.py", Vec::new())]);
    for (of_conda, is_for_cpu) in [("numpy", true), ("jaxlib", false)] {
        let file = format!("dependencies: [{of_conda}, {{pip: [--no-index, -f wheels, jax]}}]");
        world.write("environment.yml", file);
        let ran = world.run(&["check", "--requirements", "environment.yml", "--gpu-type", "L40S"]);
        assert_eq!(ran.stderr.contains("for the CPU alone"), is_for_cpu, "{ran:?}");
    }
}

#[test]
fn an_output_written_in_another_folder_is_fetched_under_its_own_path() {
    let world = World::new(json!({}));
    world.write("old/ckpt.pt", "uploaded");
    let command = "mkdir -p run/1/logs; echo model >run/1/ckpt.pt; echo 1 >run/1/logs/a";
    let ran = world
        .job(command, &["--output", "ckpt.pt", "--output", "out/logs", "--upload", "old"])
        .exits(0);
    ran.says("the job did not write ckpt.pt, so run/1/ckpt.pt is downloaded");
    assert_eq!(
        (world.read("out/run/1/ckpt.pt"), world.read("out/run/1/logs/a")),
        ("model\n".into(), "1\n".into())
    );
    assert!(!world.path("out/old").exists());
}

#[test]
fn setup_knows_the_gpu_and_what_it_builds_is_judged_like_any_program() {
    let world = World::new(json!({}));
    world.write("hopper", std::fs::read(fixture("cuda12.9-sm90a-sass-only")).unwrap());
    let show = "echo \"<$CUDAARCHS $TORCH_CUDA_ARCH_LIST $CUDA_COMPUTE_CAP>\"";
    let ran = world.job("true", &["--setup", show, "--trial", "true"]).exits(0).says("<89 8.9 89>");
    assert_eq!(
        stages(&ran.json()["pods"][0]),
        "host=simulated smoke=simulated setup=passed program=skipped trial=passed"
    );
    assert_eq!(world.run(&["logs", "last"]).exits(0).stdout, "<89 8.9 89>\n");

    let ran = world.job("./built", &["--upload", "hopper", "--setup", "cp hopper built"]).exits(3);
    assert_eq!(ran.json()["cause"], "no-kernel-image");
    let ran = world.job("echo the job ran", &["--setup", "false\necho went on"]).exits(1);
    assert_eq!(ran.json()["cause"], "setup-failed");
    assert!(!ran.stderr.contains("went on\n") && !ran.stderr.contains("the job ran\n"), "{ran:?}");
    world.assert_no_pod_is_left();
}

#[test]
fn setup_runs_once_on_a_sweeps_pod_and_its_files_serve_every_trial() {
    let world = World::new(json!({}));
    world.write("config", "as uploaded\n");
    let count = world.outside("count");
    let setup = format!(
        "echo once >>{count}; mkdir build; echo made >build/a; ln -s build/a link; echo edited >config"
    );
    let command = "test ! -e left && grep -q made link && grep -q edited config && echo {n} >left";
    let arguments = [
        "sweep",
        "--gpu-type",
        "L40S",
        "--max-cost",
        "5",
        "--parallel",
        "1",
        "--param",
        "n=1,2,3",
        "--upload",
        "config",
    ];
    world.run(&[&arguments[..], &["--setup", &setup, "--command", command]].concat()).exits(0);
    assert_eq!(std::fs::read_to_string(count).unwrap(), "once\n");
}

#[test]
fn setup_runs_again_on_a_reused_pod() {
    let world = World::new(json!({}));
    let setup = ["--setup", "echo ran >>count"];
    world.job("false", &[&setup[..], &["--keep-on-failure", "5m"]].concat()).exits(1);
    world.job("test $(wc -l <count) = 2", &[&setup[..], &["--reuse"]].concat()).exits(0);
}

#[test]
fn a_kept_pod_is_not_reused_for_a_job_that_now_needs_a_pytorch_image() {
    let world = World::new(json!({}));
    world.job("false", &["--keep-on-failure", "5m"]).exits(1);
    world.job("python3 -c 'import torch'", &["--reuse"]).exits(2).says("which has no PyTorch");
}

#[test]
fn a_plain_rehearsal_says_that_it_installs_no_system_packages() {
    let world = World::offline();
    world
        .job("true", &["--rehearse", "--apt", "no-such-package"])
        .exits(0)
        .says("a rehearsal cannot install system packages");
}

#[test]
fn a_rehearsal_sees_the_packages_of_the_image_and_no_other_of_this_machine() {
    let mut world = World::offline();
    let venv = world.outside("venv");
    let make = format!(
        "python3 -m venv --without-pip {venv}; cd {venv}/lib/*/site-packages
         for name in yaml mine; do
           mkdir $name-1.dist-info; touch $name.py
           printf 'Name: %s\\nVersion: 1\\n' $name >$name-1.dist-info/METADATA; echo $name.py,, >$name-1.dist-info/RECORD
         done"
    );
    crate::projects::shell(&world, &make);
    world.set("PATH", format!("{venv}/bin:{}", std::env::var("PATH").unwrap()));
    world.job("python3 -c 'import yaml'", &["--rehearse"]).exits(0);
    world
        .job(r#"python3 -c '__import__("mine")'"#, &["--rehearse"])
        .exits(1)
        .says("No module named 'mine'");
}

#[test]
#[ignore = "needs uv"]
fn an_import_is_looked_for_in_the_wheels_before_it_is_refused() {
    let world = world_with_uv(json!({}));
    publish_torch(&world);
    wheel(&world, "odd-name", "1", &["inner"], &[("first.py", Vec::new())]);
    wheel(&world, "inner", "1", &[], &[("second/__init__.py", Vec::new())]);
    world.write("r.txt", format!("{OFFLINE}odd-name\n"));
    let list = ["--requirements", "r.txt"];
    assert_eq!(image_of(plan(&world, "python3 -c 'import first, second'", &list)), "runpod/base");
    assert_eq!(image_of(plan(&world, "python3 -c 'import first, torch'", &list)), "runpod/pytorch");
    plan(&world, "python3 -c 'import first, third'", &list)
        .exits(2)
        .says("imports third (the command)");
    world
        .job(
            "python3 -c 'import first, second'",
            &["--package=--no-index", "--package=-f wheels", "--package", "odd-name"],
        )
        .exits(0);
}

#[test]
#[ignore = "needs uv and git"]
fn a_package_whose_build_imports_another_is_built_after_it() {
    // A build backend of our own, since there is no index to fetch setuptools from.
    let backend = r#"
import zipfile, framework
def build_wheel(folder, config_settings=None, metadata_directory=None):
    with zipfile.ZipFile(folder + "/ops-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("ops.py", "print('built against the framework')")
        wheel.writestr("ops-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: ops\nVersion: 1\n")
        wheel.writestr("ops-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("ops-1.dist-info/RECORD", "")
    return "ops-1-py3-none-any.whl"
"#;
    each(["ops", "./ops-1", "ops @ ./ops-1", "git+file://REPOSITORY"], |line| {
        let world = world_with_uv(json!({}));
        wheel(&world, "framework", "1", &[], &[("framework.py", Vec::new())]);
        world.write("ops-1/backend.py", backend);
        world.write(
            "ops-1/pyproject.toml",
            "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']",
        );
        let repository = world.outside("repository");
        let publish = format!(
            "tar -czf wheels/ops-1.tar.gz ops-1; cp -r ops-1 {repository}; cd {repository}
             git init -q; git add .; git -c user.name=test -c user.email=test commit -qm test"
        );
        crate::projects::shell(&world, &publish);
        world.write(
            "r.txt",
            format!("{OFFLINE}{}\nframework\n", line.replace("REPOSITORY", &repository)),
        );
        world
            .job("python3 -c 'import ops'", &["--requirements", "r.txt"])
            .exits(0)
            .says("built against the framework");
    });
}

#[test]
#[ignore = "needs uv"]
fn a_list_in_a_subfolder_names_paths_from_the_projects_folder_and_never_from_this_machine() {
    let world = world_with_uv(json!({}));
    wheel(&world, "near", "1", &[], &[("near.py", Vec::new())]);
    world.write("requirements/base.txt", "--no-index\nwheels/near-1-py3-none-any.whl\n");
    world.job("python3 -c 'import near'", &["--requirements", "requirements/base.txt"]).exits(0);
    for (line, words) in
        [("six @ file:///home/conda/six", "not on the pod"), ("sklearn", "scikit-learn")]
    {
        world.write("r.txt", line);
        plan(&world, "true", &["--requirements", "r.txt", "--offline"]).exits(2).says(words);
    }
}

#[test]
#[ignore = "needs uv"]
fn a_conda_file_is_judged_and_needs_a_micromamba_to_send() {
    let mut world = world_with_uv(json!({}));
    world.write(
        "environment.yaml",
        "dependencies:\r\n  - pytorch=1.12.1\r\n  - cudatoolkit=11.6\r\n",
    );
    let checked =
        world.run(&["check", "--requirements", "environment.yaml", "--gpu-type", "H100"]).exits(1);
    assert!(checked.stdout.contains("torch 1.12.1 (CUDA 11.6)"), "{checked:?}");
    let bare = only_tools(&world, &[]);
    world.set("PATH", bare);
    let ran =
        plan(&world, "true", &["--requirements", "environment.yaml"]).exits(2).says("micromamba");
    assert_eq!(ran.json()["cause"], "missing-tool");
}

#[test]
fn a_projects_own_command_needs_the_project_to_be_uploaded() {
    let world = World::offline();
    crate::projects::copy_project(&world, "uv-src");
    let list = ["--requirements", "pyproject.toml", "--offline"];
    plan(&world, "greet", &list).exits(0).says("add \".\" to `upload`");
    let job = world.run(&["init", "--json"]).exits(0).json()["job"].take();
    assert_eq!(
        (&job["command"], &job["requirements"]),
        (&json!("greet"), &json!("pyproject.toml"))
    );
    plan(&world, "greet", &["--python", "3.12", "--offline"])
        .exits(2)
        .says("requires Python >=3.11, <3.12");
}

#[test]
fn only_the_jobs_own_files_are_named_as_unsaved_and_not_those_that_setup_built() {
    let world = World::new(json!({}));
    let ran = world.job("sleep 0.1; echo 1 >result", &["--setup", "echo 1 >built"]).exits(0);
    let warning = ran.stderr.lines().find(|line| line.contains("not saved")).unwrap();
    assert!(warning.ends_with(": result"), "{warning}");
}
