use super::observed::*;
use super::*;
use crate::catalog::Catalog;
use crate::cuda::Version;
use crate::util::Cause;

fn l40s() -> Host {
    let gpu = Gpu {
        name: "NVIDIA L40S".into(),
        capability: Version::new(8, 9),
        memory_mib: 46068,
        ..Gpu::default()
    };
    Host {
        driver: "570.86.15".parse().ok(),
        cuda: Version::new(12, 8),
        gpus: vec![gpu],
        ..Host::default()
    }
}

fn host_cause(ordered: &str, change: impl Fn(&mut Host)) -> Option<Cause> {
    let catalog = Catalog::built_in();
    let mut host = l40s();
    change(&mut host);
    let gpu = catalog.gpu_of_offer(ordered).unwrap();
    let order =
        Order { gpu: &gpu, count: 1, min_cuda: Some(Version::new(12, 8)), upload_bytes: 100 };
    judge_host(&Ok(host), Some(&order), catalog).fault.map(|fault| fault.cause)
}

#[test]
fn a_host_fails_only_past_each_limit() {
    type Case = (&'static str, fn(&mut Host), Option<Cause>);
    let cases: [Case; 14] = [
        ("as ordered", |_| {}, None),
        ("88% of the label", |host| host.gpus[0].memory_mib = 43254, None),
        ("under 88%", |host| host.gpus[0].memory_mib = 43253, Some(Cause::WrongGpu)),
        ("sibling model", |host| host.gpus[0].name = "NVIDIA L40".into(), Some(Cause::WrongGpu)),
        ("unknown name", |host| host.gpus[0].name = "Graphics Device".into(), None),
        ("1 GiB in use", |host| host.gpus[0].counters.used_mib = Some(1024), None),
        (
            "another tenant",
            |host| host.gpus[0].counters.used_mib = Some(1025),
            Some(Cause::GpuInUse),
        ),
        ("normal throttling", |host| host.gpus[0].counters.throttle_bits = Some(0x7), None),
        (
            "thermal slowdown",
            |host| host.gpus[0].counters.throttle_bits = Some(0x40),
            Some(Cause::HardwareFault),
        ),
        (
            "row remap",
            |host| host.gpus[0].counters.remap_pending_or_failed = Some(true),
            Some(Cause::HardwareFault),
        ),
        ("ECC", |host| host.gpus[0].counters.uncorrected_ecc = Some(1), Some(Cause::HardwareFault)),
        ("older driver", |host| host.cuda = Version::new(12, 4), Some(Cause::DriverTooOld)),
        ("full disk", |host| host.disk_free_bytes = Some(99), Some(Cause::DiskFault)),
        ("no GPU", |host| host.gpus.clear(), Some(Cause::NoGpuVisible)),
    ];
    for (case, change, expected) in cases {
        assert_eq!(host_cause("NVIDIA L40S", change), expected, "{case}");
    }
}

#[test]
fn every_gpu_that_runpod_rents_passes_under_its_own_name() {
    let catalog = Catalog::built_in();
    for listing in &catalog.prices.listings {
        let card = catalog.gpu_of_offer(&listing.id).unwrap();
        let Some(capability) = card.capability else { continue };
        for name in [listing.id.as_str(), listing.id.split(" MIG ").next().unwrap()] {
            let seen = Gpu {
                name: name.into(),
                capability,
                memory_mib: u64::from(card.vram_gb) * 957,
                ..Gpu::default()
            };
            assert_eq!(
                host_cause(&listing.id, |host| host.gpus = vec![seen.clone()]),
                None,
                "{name}"
            );
        }
    }
}

#[test]
fn bandwidth_is_judged_against_the_share_of_the_card() {
    let judged = |memory_mib, bandwidth| {
        let mut host = l40s();
        host.gpus[0].memory_mib = memory_mib;
        let smoke = Smoke {
            gpus: vec![Exercise { bandwidth: Some(bandwidth), ..Exercise::default() }],
            peers: vec![],
        };
        let judgement = judge_smoke(&Ok(smoke), &host, Catalog::built_in());
        (judgement.fault.map(|fault| fault.cause), judgement.warnings.len())
    };
    assert_eq!(judged(46068, 650.0), (None, 0));
    assert_eq!(judged(46068, 300.0), (None, 1));
    assert_eq!(judged(46068, 100.0), (Some(Cause::SlowMemory), 0));
    assert_eq!(judged(6000, 100.0), (None, 0));
}

#[test]
fn the_program_is_judged_by_the_libcuda_that_was_loaded() {
    let binary =
        crate::inspect::bytes("k.ptx", b".version 8.8\n.target sm_80\n.entry k(){}").unwrap();
    let unfinished = Load { path: "k.ptx".into(), offset: 0, size: 1, result: None };
    let program =
        Ok(Program { binaries: vec![binary], loads: vec![unfinished], ..Program::default() });
    assert_eq!(
        judge_program(&program, &l40s(), Catalog::built_in()).fault.unwrap().cause,
        "ptx-too-new"
    );
    let under_compat =
        judge_program(&program, &Host { cuda: Version::new(12, 9), ..l40s() }, Catalog::built_in());
    assert_eq!(under_compat.fault, None);
    assert!(under_compat.warnings[0].contains("time ran out"));
}

#[test]
fn the_driver_may_refuse_a_variant_for_another_chip_and_no_other_module() {
    let module = |target: &str| {
        let text = format!(".version 8.0\n.target {target}\n.entry k(){{}}");
        crate::inspect::bytes("k.ptx", text.as_bytes()).unwrap().modules.remove(0)
    };
    let own = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/cuda12.9-sm89-sass-only");
    for (target, expected) in [("sm_90a", None), ("sm_80", Some(Cause::NoKernelImage))] {
        let mut binary = crate::inspect::file(own.as_ref()).unwrap();
        binary.modules.push(module(target));
        let refusal = super::observed::ProbeFailure::Cuda {
            call: "load".into(),
            code: 209,
            text: String::new(),
        };
        let load =
            Load { path: binary.path.clone(), offset: 0, size: 1, result: Some(Err(refusal)) };
        let program = Program { binaries: vec![binary], loads: vec![load], ..Program::default() };
        let judgement = judge_program(&Ok(program), &l40s(), Catalog::built_in());
        assert_eq!(judgement.fault.map(|fault| fault.cause), expected, "{target}");
    }
}

#[test]
fn a_glibc_that_is_too_old_on_the_pod_gets_an_image_that_would_do() {
    let complaint = |version| format!("./app: /lib/libc.so.6: version `GLIBC_{version}' not found");
    let program =
        Program { too_old: vec![complaint("2.38"), complaint("2.41")], ..Program::default() };
    let fault = judge_program(&Ok(program), &l40s(), Catalog::built_in()).fault.unwrap();
    assert!(fault.cause == "glibc-too-old" && fault.fix.contains("debian:13"), "{}", fault.fix);
}
