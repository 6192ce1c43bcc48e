//! Replays what `validations/real-gpu.py` recorded on real GPUs, from each folder of `tests/fixtures/recorded`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::catalog::Catalog;
use crate::checks::gate::Smoke;
use crate::checks::observed::{Host, Probed, Program};
use crate::checks::{Order, Owner, judge_host, judge_program, judge_smoke};
use crate::cuda::{Binary, Place};
use crate::diagnose;
use crate::inspect;
use crate::monitor::{Reading, Watch, smi};
use crate::resolve::{self, Device, Outcome};
use crate::util::Cause;
use crate::util::time::secs;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[derive(Deserialize)]
struct Recording {
    simulated: bool,
    host: Probed<Host>,
    smoke: Probed<Smoke>,
    /// By their path in this repository.
    files: BTreeMap<String, File>,
    /// The GPU code of the Python frameworks. Some recordings lack this field and the next.
    packages: Option<Probed<Vec<Binary>>>,
    #[serde(default)]
    works_without_ptx_compiler: BTreeMap<String, bool>,
    monitor: Monitor,
}

#[derive(Deserialize)]
struct File {
    /// The cause that `check` reported.
    cause: Option<String>,
    program: Program,
    /// The driver's answer to each module, by the module's SHA-256.
    codes: BTreeMap<String, i32>,
    /// The CUDA status that it printed, if it is a program.
    status: Option<i32>,
}

#[derive(Deserialize)]
struct Monitor {
    /// Our own reading through NVML, taken at the end of nvidia-smi's log.
    reading: Reading,
}

#[derive(Deserialize)]
struct Log {
    name: String,
    cause: String,
    log: String,
}

impl Recording {
    fn host(&self) -> &Host {
        self.host.as_ref().unwrap()
    }

    fn judge(&self, binary: Binary) -> resolve::Verdict {
        let toolkits = &Catalog::built_in().toolkits;
        let device = Device::with_capability(self.host().gpus[0].capability, toolkits);
        let host = resolve::Host { driver: self.host().driver, forward_compat: false };
        resolve::judge(&[binary], &device, host, toolkits)
    }
}

impl File {
    fn was_refused(&self) -> bool {
        self.status.map_or_else(|| self.codes.values().any(|code| *code != 0), |status| status != 0)
    }
}

fn read(folder: &Path, name: &str) -> String {
    std::fs::read_to_string(folder.join(name)).unwrap()
}

fn for_each_recording(check: impl Fn(&Path, Recording)) {
    let entries = std::fs::read_dir(Path::new(ROOT).join("tests/fixtures/recorded")).unwrap();
    let folders: Vec<PathBuf> =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(!folders.is_empty());
    for folder in folders {
        println!("replaying {}", folder.display());
        let recording: Recording = serde_json::from_str(&read(&folder, "recording.json")).unwrap();
        assert!(!recording.simulated && !recording.files.is_empty());
        check(&folder, recording);
    }
}

#[test]
fn a_healthy_gpu_passes_host_and_smoke_as_its_own_model_and_no_other() {
    let catalog = Catalog::built_in();
    for_each_recording(|_, recording| {
        let host = recording.host();
        let ordered_as = |name: &str| {
            let found = catalog.find_gpus(name).unwrap();
            let count = host.gpus.len() as u32;
            let min_cuda = Some(host.cuda);
            let order = Order { gpu: &found.gpus[0], count, min_cuda, upload_bytes: 0 };
            judge_host(&recording.host, Some(&order), catalog)
        };
        let name = &host.gpus[0].name;
        for judgement in [
            judge_host(&recording.host, None, catalog),
            ordered_as(name),
            judge_smoke(
                &recording.smoke,
                host,
                Owner::Provider { first_try: recording.smoke.as_ref().ok() },
                catalog,
            ),
        ] {
            assert!(judgement.fault.is_none() && judgement.warnings.is_empty(), "{judgement:?}");
        }
        let other = if name.contains("L40S") { "A40" } else { "L40S" };
        assert_eq!(ordered_as(other).fault.unwrap().cause, "wrong-gpu");
    });
}

#[test]
fn the_program_stage_fails_just_what_the_driver_refused() {
    for_each_recording(|_, recording| {
        for (path, file) in &recording.files {
            let program = Ok(file.program.clone());
            let fault = judge_program(&program, recording.host(), Catalog::built_in()).fault;
            let expected = file.was_refused().then(|| file.cause.as_deref().unwrap());
            assert_eq!(fault.as_ref().map(|fault| fault.cause.as_str()), expected, "{path}");
        }
        if let Some(packages) = recording.packages.clone() {
            let program = packages.map(|binaries| Program { binaries, ..Program::default() });
            let judged = judge_program(&program, recording.host(), Catalog::built_in());
            assert!(judged.fault.is_none(), "{judged:?}");
            let needs_ptx = recording.works_without_ptx_compiler.values().any(|works| !works);
            assert!(needs_ptx || !judged.summary.contains("at the first start"), "{judged:?}");
        }
    });
}

#[test]
fn the_resolver_predicts_the_drivers_answer_to_each_module_and_program() {
    for_each_recording(|_, recording| {
        for (path, file) in &recording.files {
            let source = Path::new(ROOT).join(path);
            let binary = inspect::file(&source).unwrap();
            let data = std::fs::read(&source).unwrap();
            if file.status.is_some() || !file.codes.is_empty() {
                let verdict = recording.judge(binary.clone());
                assert_eq!(verdict.outcome != Outcome::Runs, file.was_refused(), "{path}");
            }
            for (digest, code) in &file.codes {
                let module = binary.modules.iter().find(|module| {
                    let image = &data[module.offset as usize..][..module.size as usize];
                    hex::encode(Sha256::digest(image)) == *digest
                });
                let module = module.unwrap_or_else(|| panic!("{path} is not what was recorded"));
                let mut alone = binary.clone();
                alone.modules.retain(|other| other == module || other.place == Place::Relocatable);
                let is_packed = module.entries.iter().any(|entry| entry.concatenated);
                let predicted = match recording.judge(alone).cause.as_ref().map(Cause::as_str) {
                    None => 0,
                    Some("no-kernel-image") => 209,
                    // A driver that cannot unpack the entries finds no image.
                    Some("driver-too-old") if is_packed => 209,
                    Some("ptx-too-new") => 222,
                    Some(cause) => panic!("{path}: {cause}, and the driver said {code}"),
                };
                assert_eq!(predicted, *code, "{path}");
            }
        }
    });
}

#[test]
fn each_real_error_gets_its_cause() {
    for_each_recording(|folder, _| {
        let logs: Vec<Log> = serde_json::from_str(&read(folder, "logs.json")).unwrap();
        assert!(!logs.is_empty());
        for Log { name, cause, log } in logs {
            // A recording may have the more exact cause from `check`, which a status code alone cannot show.
            let cause =
                if log.starts_with("cuda status 209 ") { "no-kernel-image" } else { &cause };
            let mut reader = diagnose::Reader::new(&Catalog::built_in().failures).unwrap();
            reader.feed(log.as_bytes());
            assert_eq!(
                reader.finish().map_or("none".into(), |found| found.cause.to_string()),
                cause,
                "{name}"
            );
        }
    });
}

#[test]
fn nvidia_smis_log_reads_as_nvml_did() {
    for_each_recording(|folder, recording| {
        let text = read(folder, "monitor.csv");
        let mut log = smi::Log::new(None, secs(1));
        let mut watch = Watch::new(Catalog::built_in().health.clone());
        let mut add = |at, gpus| {
            watch.add(at, gpus);
        };
        text.lines().for_each(|line| log.line(line, true, &mut add));
        log.flush(&mut add);
        assert!(log.complaint.is_none() && log.caveats().is_empty());
        let rows = text.lines().count() - 1;
        assert_eq!(watch.usage.samples as usize, rows / recording.host().gpus.len());

        let theirs = &watch.latest[0];
        let ours = &recording.monitor.reading;
        assert_eq!((&theirs.name, &theirs.uuid), (&ours.name, &ours.uuid));
        assert!(theirs.throttle_bits.is_some());
        let counters = |gpu: &Reading| {
            [
                gpu.utilization_pct,
                gpu.memory_used_mib,
                gpu.memory_total_mib,
                gpu.temperature_c,
                gpu.power_w,
                gpu.power_limit_w,
                gpu.sm_clock_mhz,
                gpu.max_sm_clock_mhz,
            ]
            .map(Option::unwrap)
        };
        // The two were read up to half a second apart.
        for (read, expected) in counters(theirs).into_iter().zip(counters(ours)) {
            assert!((read - expected).abs() <= 0.1 * expected, "{theirs:?} against {ours:?}");
        }
    });
}
