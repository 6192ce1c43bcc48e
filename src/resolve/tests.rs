use std::path::Path;

use super::*;
use crate::catalog::Catalog;
use crate::cuda::{Binary, Driver, Entry, Kind, Place};
use crate::util::Cause;

pub(super) fn fixture(name: &str) -> Binary {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
    Binary { path: name.into(), ..crate::inspect::file(&path).unwrap() }
}

/// `driver` may be empty, and may end in `+compat`.
fn verdict(binary: &Binary, gpu: &str, driver: &str) -> Verdict {
    let catalog = Catalog::built_in();
    let device = Device::of(&catalog.choose_gpus(gpu).unwrap().gpus[0], &catalog.toolkits);
    let host = Host {
        driver: Driver::parse_installed(driver.trim_end_matches("+compat")).ok(),
        forward_compat: driver.ends_with("+compat"),
    };
    judge(std::slice::from_ref(binary), &device, host, &catalog.toolkits)
}

fn short(verdict: &Verdict) -> String {
    format!("{} {}", verdict.outcome.word(), verdict.cause.as_ref().map_or("", Cause::as_str))
        .trim()
        .to_owned()
}

#[test]
fn verdicts_hold_on_both_sides_of_each_boundary() {
    let cases = [
        ("cuda12.9-sm80-sass-and-ptx", "A100", "535", "runs"),
        ("cuda12.9-sm80-sass-and-ptx", "A100", "525.60.13", "runs"),
        ("cuda12.9-sm80-sass-and-ptx", "A100", "520", "fails driver-too-old"),
        ("cuda12.9-sm80-sass-and-ptx", "H100", "570", "fails ptx-too-new"),
        ("cuda12.9-sm80-sass-and-ptx", "H100", "575.51.03", "runs"),
        ("cuda12.9-sm80-sass-and-ptx", "H100", "535+compat", "runs"),
        ("cuda12.9-sm80-sass-and-ptx", "H100", "545+compat", "fails forward-compat-unsupported"),
        ("cuda12.9-sm80-sass-and-ptx", "H100", "580+compat", "fails compat-older-than-driver"),
        (
            "cuda12.9-sm80-sass-and-ptx",
            "RTX 4090",
            "535+compat",
            "fails forward-compat-unsupported",
        ),
        ("cuda12.9-sm80-sass-and-ptx", "RTX A6000", "535+compat", "unknown cannot-tell"),
        ("cuda12.9-sm80-sass-and-ptx", "T4", "", "fails no-kernel-image"),
        ("cuda12.9-sm80-sass-and-ptx", "B200", "550", "fails driver-too-old"),
        ("cuda12.9-compute80-ptx-only", "L40S", "580", "runs"),
        ("cuda12.9-compute80-ptx-only", "H100", "580", "runs"),
        ("cuda12.9-compute80-ptx-only", "RTX 6000 Ada", "580", "runs"),
        ("cuda13.0-sm75-to-sm120", "L40S", "550", "fails driver-too-old"),
        ("cuda13.0-sm75-to-sm120", "L40S", "550+compat", "runs"),
        ("cuda13.0-sm75-to-sm120", "V100", "", "fails no-kernel-image"),
        ("cuda13.5-sm75-to-sm120", "L40S", "580", "runs"),
        ("cuda13.5-concat-entries", "L40S", "610", "fails driver-too-old"),
        ("cuda13.5-concat-entries", "L40S", "615", "runs"),
        ("cuda12.9-compress-size-zstd", "A100", "545", "fails driver-too-old"),
        ("cuda12.9-compress-size-zstd", "A100", "550", "runs"),
        ("cuda12.9-compress-all-lz4", "A100", "535", "runs"),
        ("cuda12.9-default-arch", "V100", "580", "runs"),
        ("cuda12.9-default-arch", "V100", "590", "fails driver-too-new"),
        ("cuda12.9-sm90a-sass-only", "B200", "", "fails no-kernel-image"),
        ("cuda12.9-arch-sm90a-shorthand", "B200", "", "runs"),
        ("cuda12.9-sm100f-sass-only", "B300", "", "runs"),
        ("cuda12.9-sm80sm90-plus-empty-unit", "H100", "535", "runs"),
        ("cuda12.9-two-units-linked-by-nvcc", "A100", "", "runs"),
        ("cuda12.9-two-units-linked-by-nvcc", "H100", "", "partly no-kernel-image"),
        ("cuda12.9-two-members.a", "H100", "", "partly no-kernel-image"),
        ("cuda12.9-rdc", "B200", "575", "runs"),
        ("cuda12.9-rdc", "B200", "570", "fails ptx-too-new"),
        ("cuda12.9-rdc", "T4", "", "fails no-kernel-image"),
        ("cuda12.9-lto80.o", "A100", "", "unknown cannot-tell"),
        ("cuda12.9-sm86-sass-only", "MI300X", "", "fails not-cuda"),
        ("cuda12.9-sm90a-sass-only", "GH200", "", "fails wrong-cpu-architecture"),
        ("cuda12.9-runtime-but-no-kernels", "L4", "", "runs"),
        ("no-cuda", "L4", "", "unknown no-gpu-code"),
    ];
    for (file, gpu, driver, expected) in cases {
        let verdict = verdict(&fixture(file), gpu, driver);
        assert_eq!(short(&verdict), expected, "{file} on {gpu} with {driver}: {}", verdict.reason);
        assert_eq!(verdict.fix.is_some(), expected != "runs");
    }
}

#[test]
fn the_minimum_driver_runs_it_and_the_branch_before_does_not() {
    let catalog = Catalog::built_in();
    for file in [
        "cuda12.9-sm80-sass-and-ptx",
        "cuda12.9-compress-size-zstd",
        "cuda13.0-compress-all-zstd",
        "cuda12.9-rdc",
    ] {
        let binary = [fixture(file)];
        for gpu in catalog.gpus.all() {
            let on = |driver| {
                judge(
                    &binary,
                    &Device::of(gpu, &catalog.toolkits),
                    Host { driver, forward_compat: false },
                    &catalog.toolkits,
                )
            };
            let best = on(None);
            assert_eq!(
                best.min_driver.is_none(),
                best.outcome == Outcome::Fails,
                "{file} on {}",
                gpu.name
            );
            if let Some(least) = best.min_driver {
                assert_eq!(on(Some(least)).outcome, best.outcome, "{file} on {}", gpu.name);
                assert_eq!(
                    on(Some(Driver::newest_of(least.branch - 1))).outcome,
                    Outcome::Fails,
                    "{file} on {}",
                    gpu.name
                );
            }
        }
    }
}

#[test]
fn the_fix_depends_on_what_the_toolkit_can_build() {
    let fix = |file, gpu| verdict(&fixture(file), gpu, "").fix.unwrap();
    assert_eq!(
        fix("cuda12.9-sm86-sass-only", "H100"),
        "rebuild with `-gencode arch=compute_90,code=sm_90`"
    );
    assert!(fix("cuda13.0-sm75-to-sm120", "V100").starts_with("CUDA 13 dropped this architecture"));
    let mut old = fixture("cuda12.0-sm70-sm80-ptx80");
    old.modules
        .iter_mut()
        .for_each(|module| module.entries.retain(|entry| entry.kind == Kind::Sass));
    assert!(
        verdict(&old, "RTX 5090", "").fix.unwrap().starts_with("rebuild with CUDA 12.8 or later")
    );
}

#[test]
fn one_covering_module_is_enough_only_for_a_library_that_selects() {
    let mut binary = fixture("cuda12.9-two-units-sm80sm90-and-sm80");
    binary.soname = Some("libcublasLt.so.12".into());
    assert_eq!(short(&verdict(&binary, "H100", "")), "runs");
    assert_eq!(short(&verdict(&binary, "T4", "")), "fails no-kernel-image");
}

#[test]
fn code_that_we_cannot_read_or_place_never_refuses() {
    let mut loose = fixture("cuda12.9-sm86-sass-only");
    loose.modules.iter_mut().for_each(|module| module.place = Place::Loose);
    assert_eq!(short(&verdict(&loose, "A40", "")), "runs");
    assert_eq!(short(&verdict(&loose, "H100", "")), "unknown cannot-tell");
    let mut newer = fixture("cuda12.9-sm86-sass-only");
    newer.modules[1].entries.push(Entry::plain(Kind::Unknown, "80".parse().unwrap(), None));
    assert_eq!(short(&verdict(&newer, "H100", "")), "unknown cannot-tell");
}

#[test]
fn ptx_too_old_for_its_own_target_is_the_fault_of_the_file() {
    let ptx = |isa: &str| {
        crate::inspect::bytes(
            "k.ptx",
            format!(".version {isa}\n.target sm_90\n.entry k(){{}}").as_bytes(),
        )
        .unwrap()
    };
    assert_eq!(short(&verdict(&ptx("7.7"), "H100", "")), "fails invalid-ptx");
    assert_eq!(short(&verdict(&ptx("7.8"), "H100", "")), "runs");
    assert_eq!(short(&verdict(&ptx("8.8"), "H100", "580")), "runs");
}

#[test]
fn a_program_with_no_kernels_of_its_own_fails_where_its_cublas_has_none() {
    let blas = Binary {
        needs: vec!["libcudart.so.13".into(), "libcublas.so.13".into()],
        runtime: crate::cuda::Runtime::Shared(13),
        modules: Vec::new(),
        ..fixture("cuda13.0-sm75-to-sm120")
    };
    assert_eq!(short(&verdict(&blas, "V100", "")), "fails no-kernel-image");
    assert_eq!(short(&verdict(&blas, "T4", "")), "runs");
}

#[test]
fn ptx_in_a_minor_library_of_a_package_is_not_said_to_slow_the_start() {
    let toolkits = &Catalog::built_in().toolkits;
    let library = |name: &str, path: &str, size| {
        let mut binary = fixture(name).condensed();
        binary.modules.iter_mut().for_each(|module| module.size = size);
        Binary { path: path.into(), is_packaged: true, ..binary }
    };
    let reason = |ptx_size| {
        let package = [
            library("cuda12.9-sm90a-sass-only", "native.so", 100),
            library("cuda12.9-compute80-ptx-only", "portable.so", ptx_size),
        ];
        let device = Device::with_capability("9.0".parse().unwrap(), toolkits);
        judge(&package, &device, Host::default(), toolkits).reason
    };
    assert!(reason(1).contains("PTX in portable.so only if"), "{}", reason(1));
    assert!(reason(1000).contains("at the first start"), "{}", reason(1000));

    // JAX's plugin has machine code, and a few modules of PTX alone.
    let mut mixed = library("cuda12.9-sm90a-sass-only", "plugin.so", 100);
    mixed.modules.extend(library("cuda12.9-compute80-ptx-only", "", 1).modules);
    let device = Device::with_capability("9.0".parse().unwrap(), toolkits);
    let reason = judge(&[mixed], &device, Host::default(), toolkits).reason;
    assert!(reason.contains("PTX in plugin.so only if"), "{reason}");
}

#[test]
fn variants_for_other_chips_are_a_note_where_the_gpu_has_its_own_code() {
    let with = |own: &str, other: &str| {
        let mut binary = fixture(own);
        binary.modules.extend(fixture(other).modules);
        binary
    };
    let cases = [
        ("cuda12.9-sm89-sass-only", "cuda12.9-sm90a-sass-only", "L40S", "runs"),
        ("cuda12.9-sm89-sass-only", "cuda12.9-sm100f-sass-only", "L40S", "runs"),
        ("cuda12.9-sm89-sass-only", "cuda12.9-sm90a-sass-only", "H100", "partly no-kernel-image"),
        ("cuda12.9-sm89-sass-only", "cuda12.9-sm90a-sass-only", "A100", "fails no-kernel-image"),
        (
            "cuda12.9-compute80-ptx-only",
            "cuda12.9-sm90a-sass-only",
            "B200",
            "partly no-kernel-image",
        ),
    ];
    for (own, other, gpu, expected) in cases {
        let verdict = verdict(&with(own, other), gpu, "");
        assert_eq!(short(&verdict), expected, "{own} and {other} on {gpu}");
        assert_eq!(
            verdict.notes.iter().any(|note| note.contains("other chips")),
            expected == "runs"
        );
    }
}
