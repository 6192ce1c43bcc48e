use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::catalog::Catalog;

fn read(log: &[u8], size: usize) -> Option<Diagnosis> {
    let mut reader = Reader::new(&Catalog::built_in().failures).unwrap();
    log.chunks(size).for_each(|part| reader.feed(part));
    reader.finish()
}

/// Checks each log of a file in `examples/`, whole and in small reads with Windows line ends.
fn check_examples(file: &str) {
    let start = "Traceback (most recent call last):\n  File \"/job/train.py\", line 9, in <module>\n    main()";
    let mut wrong = Vec::new();
    for example in file.split("\n=== ").skip(1) {
        let (title, log) = example.split_once('\n').unwrap();
        let expected: Vec<&str> = title.split('|').map(str::trim).collect();
        let log = log.replace("TRACEBACK", start);
        let found = read(log.as_bytes(), 4096);
        assert_eq!(read(log.replace('\n', "\r\n").as_bytes(), 7), found, "{title}");
        let (cause, fix) = found.as_ref().map_or(("none", ""), |it| (it.cause.as_str(), &it.fix));
        if cause != expected[0] || !fix.contains(expected[1]) {
            wrong.push(format!("{title}: {found:?}"));
        }
    }
    assert!(file.contains("\n=== ") && wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_failed_log_gets_its_cause_and_a_fix_for_its_framework() {
    check_examples(include_str!("examples/failed.txt"));
}

#[test]
fn a_healthy_log_with_alarming_words_raises_no_alarm() {
    check_examples(include_str!("examples/healthy.txt"));
}

#[test]
fn every_pattern_in_the_catalog_compiles() {
    let Failures { harmless, remarks, retries, progress, traceback, log, advice, .. } =
        &Catalog::built_in().failures;
    let of_progress = [&progress.full_bar, &progress.except];
    let of_traceback =
        [&traceback.exception, &traceback.source, &traceback.entry_point, &traceback.uncaught];
    let all = [harmless, remarks, retries].into_iter().chain(of_progress).chain(of_traceback);
    for patterns in all.chain(advice.iter().map(|advice| &advice.when)) {
        patterns.regex().unwrap();
    }
    assert!(log.last().unwrap().is_catch_all, "rows after the catch-all are taken for a user's");
}

#[test]
fn a_users_row_wins_over_a_built_in_one_and_keeps_its_fix() {
    let folder = tempfile::tempdir().unwrap();
    let row = "[[log]]\ncause = 'access-denied'\nfault_of = 'job'\npatterns = 'VaultError'\nfix = 'ask Kim'";
    std::fs::write(folder.path().join("failures.toml"), row).unwrap();
    let catalog = Catalog::load(Some(folder.path())).unwrap();
    let mut reader = Reader::new(&catalog.failures).unwrap();
    reader.feed(b"VaultError: 403 Client Error for huggingface");
    assert_eq!(reader.finish().unwrap().fix, "ask Kim");
}

#[test]
fn after_a_success_a_survived_gpu_error_counts_and_a_probe_does_not() {
    let cause = |then: &str| {
        let mut reader = Reader::new(&Catalog::built_in().failures).unwrap();
        reader.feed(format!("CUDA out of memory. Tried\n{then}\nstep 1\nstep 2\n").as_bytes());
        reader.finish_after_success().map(|found| found.cause)
    };
    assert_eq!(cause("skipped"), Some(Cause::GpuOutOfMemory));
    assert_eq!(cause("AutoBatch: Using batch-size 4"), None);
}

#[test]
fn the_first_cause_wins_and_a_line_that_only_mentions_a_failure_is_ignored() {
    let cases = [
        (
            "peak memory 21.3 GiB, no OOM\nTo avoid CUDA out of memory. errors, lower the batch\n",
            "none",
        ),
        ("CUDA out of memory. Tried to allocate 2 GiB\nreducing batch size to 8\ndone", "none"),
        ("ConnectionError: reset by peer. Retrying in 1s\ndone", "none"),
        ("[rank1]: KeyError: 'label'\n[rank0]: NCCL error: remote process exited", "user-error"),
        (
            "ValueError: caught and logged\nXlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying",
            "gpu-out-of-memory",
        ),
        ("CUDA error: \x1b[1;31mout\x1b[0m of memory", "gpu-out-of-memory"),
        (
            "RuntimeError: Error 803: system has unsupported display driver",
            "driver-library-mismatch",
        ),
        (
            "ptxas: PTX .version 8.8 does not support .target sm_90\nCUDA_ERROR_INVALID_PTX",
            "invalid-ptx",
        ),
        (
            "./a: error while loading shared libraries: libcuda.so.1: cannot open shared object file",
            "no-gpu-visible",
        ),
        ("No GPU/TPU found, falling back to CPU.\nstep 1", "cpu-fallback"),
        ("Disk\u{a0}quota\u{a0}exceeded", "disk-full"),
        ("loading\r\nKilled\r\n", "host-out-of-memory"),
        ("loading\n 50%|##\rKilled\n", "host-out-of-memory"),
        (
            "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 80 GiB",
            "host-out-of-memory",
        ),
        ("/bin/sh: 1: ecoh: not found", "user-error"),
    ];
    for (log, cause) in cases {
        assert_eq!(
            read(log.as_bytes(), 4096).map_or("none".into(), |found| found.cause.to_string()),
            cause,
            "{log}"
        );
    }
}

#[test]
fn the_original_error_wins_over_an_exception_that_wraps_it() {
    let wrappers = [
        "torch.multiprocessing.spawn.ProcessRaisedException: ",
        "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with exit code 1",
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "concurrent.futures.process._RemoteTraceback: ",
        "concurrent.futures.process.BrokenProcessPool: A process in the process pool was terminated",
        "multiprocessing.pool.RemoteTraceback: ",
        "[rank0]: KeyError: Caught KeyError in DataLoader worker process 0.",
        "RuntimeError: Caught RuntimeError in replica 1 on device 1.",
        "RuntimeError: DataLoader worker (pid(s) 71, 72) exited unexpectedly",
        "subprocess.CalledProcessError: Command '['python3']' returned non-zero exit status 1.",
    ];
    let carried = [
        ("torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:93", "nccl-failure"),
        ("KeyError: 'label'", "user-error"),
        ("  traceback : Signal 9 (SIGKILL) received by PID 71", "host-out-of-memory"),
        ("  traceback : Signal 11 (SIGSEGV) received by PID 71", "user-error"),
        ("OSError: [Errno 28] No space left on device", "disk-full"),
    ];
    for wrapper in wrappers {
        let alone = read(wrapper.as_bytes(), 4096).unwrap();
        assert!(alone.cause == "user-error" && alone.fix.contains("another process"), "{alone:?}");
        for (line, cause) in carried {
            for log in [format!("{wrapper}\n{line}\n"), format!("{line}\n{wrapper}\n")] {
                let found = read(log.as_bytes(), 4096).unwrap();
                assert_eq!(
                    (found.cause.as_str(), found.line.trim()),
                    (cause, line.trim()),
                    "{log}"
                );
            }
        }
    }
    let killed = b"ProcessExitedException: process 0 terminated with signal SIGKILL";
    assert_eq!(read(killed, 4096).unwrap().cause, "host-out-of-memory");
}

#[test]
fn two_ranks_on_one_gpu_are_told_to_take_one_each() {
    let log = b"DistBackendError: NCCL error\nDuplicate GPU detected : rank 1 and rank 0 both on";
    let found = read(log, 4096).unwrap();
    assert!(found.cause == "nccl-failure" && found.fix.contains("one rank per GPU"), "{found:?}");
}

#[test]
fn the_line_and_its_number_do_not_depend_on_the_size_of_the_reads() {
    let log = "one\r\n 1%|#\r 2%|##\nthree\n\x1b[31m[rank3]: OSError: [Errno 28] No space left on device\x1b[0m\nKilled";
    for size in [1, 2, 7, 16, 1000] {
        let found = read(log.as_bytes(), size).unwrap();
        assert_eq!(
            (found.line_number, found.line.as_str()),
            (4, "[rank3]: OSError: [Errno 28] No space left on device"),
            "reads of {size}"
        );
    }
}

#[test]
fn running_out_of_gpu_memory_names_the_cheapest_larger_gpu() {
    let found =
        read(b"CUDA out of memory. GPU 0 has a total capacity of 23.64 GiB of which", 99).unwrap();
    let fix = |vram_gb| found.clone().with_specific_fix(vram_gb, Catalog::built_in()).fix;
    assert!(
        fix(None).contains("halve the batch") && fix(None).contains("A40 with 48 GB"),
        "{}",
        fix(None)
    );
    assert!(fix(Some(48)).contains("A100 PCIe 80GB"));
    assert!(!fix(Some(288)).contains("larger GPU"));
}

#[test]
fn a_missing_python_module_names_the_package_to_add() {
    let cases = [
        ("ModuleNotFoundError: No module named 'numpy'", "add numpy to --requirements"),
        ("ModuleNotFoundError: No module named 'cv2'", "add opencv-python-headless to"),
        ("ModuleNotFoundError: No module named 'yaml'", "add pyyaml to"),
        ("[rank1]: ModuleNotFoundError: No module named 'sklearn.svm'", "pin scikit-learn in"),
        ("ModuleNotFoundError: No module named 'my_models'", "add my_models to"),
        ("ImportError: No module named numpy", "add numpy to"),
        ("ModuleNotFoundError: No module named 'imp'", "use a Python that includes `imp`"),
    ];
    let diagnose = |line: &str| {
        read(line.as_bytes(), 4096).unwrap().with_specific_fix(Some(24), Catalog::built_in())
    };
    for (line, start) in cases {
        let found = diagnose(line);
        assert_eq!(found.cause, Cause::MissingPackage, "{line}");
        assert!(found.fix.starts_with(start), "{line}: {}", found.fix);
        assert!(found.fix.ends_with("or upload it, if it is your own module"), "{}", found.fix);
    }
    assert!(diagnose("KeyError: 'numpy'").fix.starts_with("fix the job"));
    assert!(diagnose("ModuleNotFoundError: No module named ''").fix.starts_with("add the package"));
}

/// A log of errors, lines that change how errors are read, and noise, with every kind of line end.
fn any_log() -> impl Strategy<Value = String> {
    let known_line = select(vec![
        "Killed",
        "Error: no such key",
        "MemoryError",
        "AssertionError",
        "CUDA out of memory. Tried to allocate 2 GiB",
        "reducing batch size to 8",
        "Retrying in 1s",
        "hint: CUDA out of memory.",
        "LD_LIBRARY_PATH=/usr/local/cuda/compat",
        "RuntimeError: Error 803",
        "ChildFailedError: ",
        "[rank0]: NCCL error",
        "CUDA error: \x1b[1;31mout\x1b[0m of memory",
        "Disk\u{a0}quota\u{a0}exceeded",
        " 50%|██",
        "Traceback (most recent call last):",
        "  File \"train.py\", line 3, in <module>",
        "    main()",
        "StopIteration",
        "ModuleNotFoundError: No module named 'apex'",
        "step 7 loss 0.3",
        "done",
    ]);
    let line = prop_oneof![known_line.prop_map(String::from), "[ -~]{0,20}"];
    let end = select(vec!["\n", "\r\n", "\r", " "]);
    vec((line, end), 0..16)
        .prop_map(|lines| lines.into_iter().map(|(line, end)| line + end).collect::<String>())
}

proptest! {
    #![proptest_config(crate::util::property_config())]

    #[test]
    fn the_answer_is_the_same_wherever_the_log_is_cut(
        log in any_log(),
        sizes in vec(1..60_usize, 1..8),
    ) {
        let mut reader = Reader::new(&Catalog::built_in().failures).unwrap();
        let mut rest = log.as_bytes();
        for size in sizes.into_iter().cycle() {
            let (chunk, after) = rest.split_at(size.min(rest.len()));
            reader.feed(chunk);
            rest = after;
            if rest.is_empty() {
                break;
            }
        }
        prop_assert_eq!(reader.finish(), read(log.as_bytes(), usize::MAX));
    }
}
