//! Tests of what is found in the commands and files of a job.

use super::check::{self, PodPython};
use super::*;
use crate::util::text;

/// Reads a job whose folder holds these files, all uploaded.
fn read(command: &str, files: &[(&str, &str)]) -> Environment {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    let mut upload_plan = UploadPlan::default();
    upload_plan.upload(".", folder.path()).unwrap();
    let parts = JobParts {
        install: &Install::default(),
        commands: vec![command],
        env: &BTreeMap::new(),
        list: None,
        base: folder.path(),
        packages_base: folder.path(),
        force: false,
    };
    Environment::read(parts, &mut upload_plan, Catalog::built_in()).unwrap()
}

/// What the job gets on an image with Python and no packages: `refused`, `warned` or `passed`.
fn verdict(command: &str, files: &[(&str, &str)]) -> &'static str {
    let job = read(command, files);
    let catalog = Catalog::built_in();
    let install = Install::default();
    let pod_python =
        PodPython { python: Some(Version::new(3, 12)), is_complete: true, ..PodPython::default() };
    let image = catalog
        .images
        .images
        .iter()
        .find(|image| catalog.images.provides(image, "torchrun"))
        .unwrap();
    let problems = [
        check::imports(&job, &install, &pod_python, catalog),
        check::tools(&job, &install, image, &pod_python, catalog),
        check::own_files(&job, &install),
        check::mistakes(&job, true),
        check::against_image(&job, image, &pod_python, false, catalog),
        check::gpus(&job, 1).into_iter().collect(),
    ];
    match problems.iter().flatten().map(|problem| problem.is_certain).max() {
        Some(true) => "refused",
        Some(false) => "warned",
        None => "passed",
    }
}

#[test]
fn a_missing_import_is_found_behind_every_way_of_starting_python() {
    let files = [
        ("t.py", "import helper"),
        ("helper.py", "from pkg.inner import thing"),
        ("pkg/__init__.py", ""),
        ("pkg/__main__.py", "from . import inner"),
        ("pkg/inner.py", "from .deep import x"),
        ("pkg/deep.py", "import tiktoken"),
        ("direct", "#!/usr/bin/env python3\nimport tiktoken"),
        (
            "run.sh",
            "#!/bin/bash\r\nset -eu\r\nN=$(nproc)\r\nSCRIPT=t.py\r\n${PYTHON:-python3} $SCRIPT --n $N\r\necho done",
        ),
        (
            "scripts/go.sh",
            "cd \"$(dirname \"$0\")/..\"\nARGS=(\n --a 1\n)\nbash run.sh \"${ARGS[@]}\"",
        ),
        (
            "scripts/here.sh",
            "DIR=\"$(cd \"$(dirname \"${BASH_SOURCE[0]}\")\" && pwd)\"\npython \"$DIR/../t.py\"",
        ),
    ];
    for command in [
        "python3 t.py",
        "CUDA_VISIBLE_DEVICES=0 timeout 1h python -u -W ignore t.py 2>&1 | tee log",
        "torchrun --standalone --nproc_per_node 2 t.py --config c.py",
        "python -m torch.distributed.run --nproc-per-node=2 t.py",
        "accelerate launch --config_file c.yaml -m pkg.inner",
        "deepspeed --num_gpus=1 t.py",
        "mpirun -np 2 python t.py",
        "python -m pkg",
        "cd pkg && python deep.py",
        "python -c 'import t'",
        "python - <<END\nimport t\nEND",
        "./direct",
        "bash -c 'python t.py'",
        "bash run.sh",
        "./scripts/go.sh",
        "sh scripts/here.sh",
    ] {
        let job = read(command, &files);
        let found = job.imports.external.get("tiktoken").map(|import| import.certainty);
        assert_eq!(found, Some(Certainty::Certain), "{command}");
        assert_eq!(
            text::join(job.imports.external.keys().filter(|name| *name != "torch"), " "),
            "tiktoken",
            "{command}"
        );
    }
}

/// A command, the content of t.py, and the expected verdict.
const VERDICTS: &[(&str, &str, &str)] = &[
    ("python t.py", "import tiktoken", "refused"),
    ("python t.py", "import os, json, own, data.own", "passed"),
    ("python t.py", "import wandb", "refused"),
    ("python t.py", "import imp", "refused"),
    ("python t.py", "try:\n import imp, tiktoken\nexcept ImportError:\n pass", "passed"),
    ("python t.py", "def f():\n import tiktoken", "warned"),
    ("python t.py", "if x:\n import needs_more", "warned"),
    ("python t.py", "import sys\nsys.path.append('/x')\nimport tiktoken", "warned"),
    ("python t.py", "import sys\nsys.path.append('data')\nimport own", "passed"),
    ("python t.py", "import os\nos.system('pip install tiktoken')\nimport tiktoken", "warned"),
    ("PYTHONPATH=/x python t.py", "import tiktoken", "warned"),
    ("PYTHONPATH=$PYTHONPATH:data python t.py", "import only_here", "passed"),
    ("pip install tiktoken==0.9 && python t.py", "import tiktoken", "passed"),
    ("pip install other && python t.py", "import tiktoken", "warned"),
    ("uv run t.py", "import tiktoken", "passed"),
    (". venv/bin/activate; python t.py", "import tiktoken", "passed"),
    ("/volume/env/bin/python t.py", "import tiktoken", "passed"),
    ("python t.py || true", "import tiktoken", "warned"),
    ("python t.py || exit 1", "import tiktoken", "refused"),
    ("if [ -f x ]; then python t.py; fi", "import tiktoken", "warned"),
    ("[ -f x ] && python t.py", "import tiktoken", "warned"),
    ("f() { python t.py; }; f", "import tiktoken", "warned"),
    ("python own.py && python t.py", "import generated_pb2", "warned"),
    ("python own.py && python t.py", "import tiktoken", "refused"),
    ("python -m nothing", "", "refused"),
    ("cargo run --release", "", "refused"),
    ("accelerate launch t.py; echo done", "", "refused"),
    ("wandb offline; python t.py", "", "passed"),
    ("tensorboard --logdir x & python t.py", "", "passed"),
    ("curl -s x | sh && cargo run", "", "passed"),
    ("source own.py && python t.py", "", "refused"),
    ("bash -c 'source own.py && python t.py'", "", "passed"),
    ("sh t.py", "set -euo pipefail", "warned"),
    ("bash t.py", "set -e\r\npython own.py\r\n", "refused"),
    ("bash t.py", "python own.py --steps 1\r\n", "warned"),
    ("./t.py", "x = 1", "refused"),
    ("python t.py >logs/out 2>&1", "", "refused"),
    ("mkdir logs; python t.py >logs/out 2>/dev/null", "", "passed"),
    ("python t.py >wandb/out", "", "passed"),
    ("python t.py \"open", "", "warned"),
    ("python t.py", "print 'old'", "warned"),
    ("python t.py", "from . import own", "refused"),
    ("python -m pkg", "", "refused"),
    ("python -m pkg.absent", "", "refused"),
    ("python -m pkg.present", "", "passed"),
    ("bash t.py", "RUN=(python\n needs_more.py)\nRUN+=(--a 1)\n\"${RUN[@]}\"", "refused"),
    ("bash t.py", "if true; then S=own.py; fi\npython ${S:-absent.py}", "passed"),
    ("bash -e t.py", "set -e\nsource .venv/bin/activate\npython own.py", "refused"),
    ("cd /home/me/work && python t.py", "", "refused"),
    ("cd /workspace && ls", "", "passed"),
    ("nohup python t.py &", "", "warned"),
    ("python t.py & wait", "", "passed"),
    ("torchrun --nproc_per_node=4 t.py", "", "warned"),
    ("CUDA_VISIBLE_DEVICES=0 torchrun --nproc_per_node 1 t.py", "", "passed"),
    ("nvcc absent.cu && ./a.out", "", "refused"),
    ("nvcc -arch=sm_35 k.cu && ./a.out", "", "refused"),
    ("make -j && ./a.out", "", "refused"),
    ("make k && ./k", "", "passed"),
    ("python t.py", "import paths, only_here", "passed"),
    ("cd rules && make train", "", "warned"),
    ("bash t.py", "source ~/conda.sh\nconda activate x\npython own.py", "warned"),
    ("frobnicate", "", "warned"),
    ("case $1 in cargo) true;; esac", "", "passed"),
    ("sh -c 'python absent.py'", "", "refused"),
];

#[test]
fn only_what_is_certain_to_fail_is_refused() {
    for &(command, script, expected) in VERDICTS {
        let files = [
            ("t.py", script),
            ("own.py", ""),
            ("k.cu", ""),
            ("paths.py", "import sys\nsys.path.insert(0, here)"),
            ("rules/Makefile", "train:\n\t@$(PYTHON) ../needs_more.py\n"),
            ("pkg/__init__.py", ""),
            ("pkg/present.py", ""),
            ("needs_more.py", "import tiktoken"),
            ("data/own.py", ""),
            ("data/only_here.py", ""),
            ("wandb/latest-run/log", ""),
        ];
        assert_eq!(verdict(command, &files), expected, "{command}: {script}");
    }
}

#[test]
fn scripts_and_modules_that_start_each_other_are_followed_once() {
    let files = [
        ("a.sh", "sh b.sh"),
        ("b.sh", "sh a.sh; python a.py"),
        ("a.py", "import b"),
        ("b.py", "import a, numpy"),
    ];
    assert_eq!(text::join(read("sh a.sh", &files).imports.external.keys(), " "), "numpy");
}

#[test]
fn a_scripts_arguments_and_their_defaults_are_known() {
    let launch = "torchrun --nproc_per_node=${1:-2} train.py";
    let cases = [
        ("bash run.sh", launch.to_owned(), true),
        ("bash run.sh 1", launch.into(), false),
        (
            "bash run.sh 4",
            "set -euo pipefail\nN=$1\ntorchrun --nproc_per_node $N train.py".into(),
            true,
        ),
        ("bash run.sh $UNKNOWN", launch.into(), false),
        ("bash run.sh 4 1", format!("shift\n{launch}"), false),
        ("bash run.sh 4", format!("set -- 1\n{launch}"), false),
        ("bash run.sh", format!("go() {{\n{launch}\n}}\ngo 1"), false),
    ];
    for (command, script, needs_more_gpus) in cases {
        let job = read(command, &[("run.sh", &script), ("train.py", "")]);
        assert_eq!(check::gpus(&job, 1).is_some(), needs_more_gpus, "{command}: {script}");
    }
}

#[test]
fn a_target_in_cmakelists_that_nvcc_has_dropped_is_refused() {
    for command in ["cmake -S . -B out", "mkdir out && cd out && cmake .."] {
        let with = |flags: &str| {
            verdict(command, &[("CMakeLists.txt", &format!("set(CMAKE_CUDA_FLAGS {flags})"))])
        };
        assert_eq!(with("-arch=compute_35"), "refused", "{command}");
        assert_ne!(with("-arch=compute_75"), "refused", "{command}");
    }
}

#[test]
fn the_targets_that_nvcc_is_given_are_read() {
    let makefiles = [
        ("fixed/Makefile", "# was sm_35\nARCH ?= sm_80\nk: k.cu\n\tnvcc -arch=$(ARCH) k.cu"),
        ("clever/Makefile", "ifeq ($(GPU),old)\nARCH = sm_60\nendif"),
    ];
    let cases = [
        ("nvcc -arch=sm_90 k.cu", "sm_90 compute_90"),
        (
            "nvcc -gencode arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=compute_90 k.cu",
            "sm_80 compute_90",
        ),
        ("nvcc -arch=sm_$CUDAARCHS k.cu", ""),
        ("nvcc -arch=native k.cu", ""),
        ("make -C fixed", "sm_80 compute_80"),
        ("make -C fixed ARCH=sm_89", ""),
        ("make -C clever", ""),
    ];
    for (command, expected) in cases {
        assert_eq!(read(command, &makefiles).trace.nvcc_targets.join(" "), expected, "{command}");
    }
}
