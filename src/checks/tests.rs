use super::gate::*;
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
fn a_mig_slice_may_report_less_of_its_label_than_a_whole_card() {
    let listings = &Catalog::built_in().prices.listings;
    let slice = listings
        .iter()
        .find(|listing| listing.id.contains("B300") && listing.id.contains(" MIG "))
        .unwrap();
    let cause = |memory_mib| {
        let gpu = Gpu {
            name: slice.id.clone(),
            capability: Version::new(10, 3),
            memory_mib,
            ..Gpu::default()
        };
        host_cause(&slice.id, |host| host.gpus = vec![gpu.clone()])
    };
    assert_eq!([cause(27853), cause(27852)], [None, Some(Cause::WrongGpu)]);
}

/// Two healthy GPUs, as measured.
fn measured_pair() -> (Host, Smoke) {
    let mut host = l40s();
    host.gpus[0].counters.power_limit = Some((350, 350));
    host.gpus.push(host.gpus[0].clone());
    let figures = Figures {
        clock_mhz: Some(2000.0),
        max_clock_mhz: Some(2000.0),
        power_w: Some(340.0),
        throttle_bits: Some(0),
        pcie_to_gpu_gb_s: Some(25.0),
        pcie_width: Some(16),
        ..Figures::default()
    };
    let run = Exercise { bandwidth: Some(650.0), figures, ..Exercise::default() };
    let copy = PeerCopy {
        to: 1,
        path: Some(PeerPath::Direct),
        intact: true,
        bandwidth: Some(22.0),
        ..PeerCopy::default()
    };
    let machine = Resources { cpus: Some(16), ram_mib: Some(128_000), ..Resources::default() };
    (
        host,
        Smoke { gpus: vec![run; 2], peers: vec![copy], machine: Some(machine), ..Smoke::default() },
    )
}

#[test]
fn speed_warns_past_one_limit_and_replaces_a_rented_pod_past_the_other_twice() {
    fn clock(smoke: &mut Smoke, mhz: f64, bits: Option<u64>) -> &mut Figures {
        let figures = &mut smoke.gpus[1].figures;
        (figures.clock_mhz, figures.throttle_bits) = (Some(mhz), bits);
        figures
    }
    fn machine(smoke: &mut Smoke) -> &mut Resources {
        smoke.machine.as_mut().unwrap()
    }
    fn rename(host: &mut Host, smoke: &mut Smoke, name: &str) {
        host.gpus.iter_mut().for_each(|gpu| gpu.name = name.into());
        smoke.gpus.iter_mut().for_each(|run| run.bandwidth = Some(2500.0));
    }
    type Case = (&'static str, fn(&mut Host, &mut Smoke), &'static str);
    let cases: [Case; 28] = [
        ("healthy", |_, _| {}, "pass"),
        ("70% of the clock", |_, s| _ = clock(s, 1400.0, Some(0)), "pass"),
        ("half the clock", |_, s| _ = clock(s, 1000.0, Some(0)), "warn"),
        ("under half", |_, s| _ = clock(s, 999.0, Some(0)), "slow-gpu"),
        ("at the power cap", |_, s| _ = clock(s, 800.0, Some(4)), "pass"),
        (
            "a cap that is not reached",
            |_, s| clock(s, 800.0, Some(4)).power_w = Some(90.0),
            "slow-gpu",
        ),
        ("a quarter, even at the cap", |_, s| _ = clock(s, 500.0, Some(4)), "slow-gpu"),
        ("perhaps at the cap", |_, s| _ = clock(s, 800.0, None), "pass"),
        ("hot", |_, s| _ = clock(s, 2000.0, Some(0x20)), "slow-gpu"),
        ("60% of the power", |h, _| h.gpus[1].counters.power_limit = Some((210, 350)), "warn"),
        ("less power", |h, _| h.gpus[1].counters.power_limit = Some((209, 350)), "slow-gpu"),
        ("51% of the bandwidth", |_, s| s.gpus[1].bandwidth = Some(441.0), "pass"),
        ("36%", |_, s| s.gpus[1].bandwidth = Some(311.0), "warn"),
        ("34%", |_, s| s.gpus[1].bandwidth = Some(294.0), "slow-memory"),
        (
            "a slice",
            |h, s| {
                h.gpus[1].name = "NVIDIA A30".into();
                (h.gpus[1].memory_mib, s.gpus[1].bandwidth) = (6000, Some(150.0));
            },
            "pass",
        ),
        ("PCIe at its limit", |_, s| s.gpus[1].figures.pcie_from_gpu_gb_s = Some(2.85), "pass"),
        ("slow one way", |_, s| s.gpus[1].figures.pcie_from_gpu_gb_s = Some(2.8), "slow-pcie"),
        ("x8", |_, s| s.gpus[1].figures.pcie_width = Some(8), "pass"),
        ("x4", |_, s| s.gpus[1].figures.pcie_width = Some(4), "warn"),
        ("x1 beside a faster link", |_, s| s.gpus[1].figures.pcie_width = Some(1), "pass"),
        ("NVLink is down", |h, s| rename(h, s, "NVIDIA H100 80GB HBM3"), "warn"),
        ("it has no NVLink", |h, s| rename(h, s, "NVIDIA H100 PCIe"), "pass"),
        ("few cores", |_, s| machine(s).cpus = Some(3), "warn"),
        ("the usual quota", |_, s| machine(s).cpus_sold = Some(19), "pass"),
        ("half of what was sold", |_, s| machine(s).ram_sold_mib = Some(256_000), "weak-host"),
        ("little RAM", |_, s| machine(s).ram_mib = Some(87_000), "warn"),
        ("Docker's shared memory", |_, s| machine(s).shm_mib = Some(64), "warn"),
        ("a very slow disk", |_, s| machine(s).disk_mb_s = Some(1.0), "warn"),
    ];
    for (case, change, expected) in cases {
        let (mut host, mut smoke) = measured_pair();
        change(&mut host, &mut smoke);
        let verdict = |owner| {
            let judged = judge_smoke(&Ok(smoke.clone()), &host, owner, Catalog::built_in());
            let passed = if judged.warnings.is_empty() { "pass" } else { "warn" };
            judged.fault.map_or(passed.to_owned(), |fault| fault.cause.to_string())
        };
        assert_eq!(verdict(Owner::Provider { first_try: Some(&smoke) }), expected, "{case}");
        let at_most_a_warning = if expected == "pass" { "pass" } else { "warn" };
        assert_eq!(verdict(Owner::Provider { first_try: None }), at_most_a_warning, "{case}");
        assert_eq!(verdict(Owner::User { gpus_needed: 2 }), at_most_a_warning, "{case}");
    }
}

#[test]
fn two_different_shortfalls_are_not_one_twice() {
    let (host, mut first) = measured_pair();
    let mut second = first.clone();
    first.gpus[0].bandwidth = Some(100.0);
    second.gpus[1].bandwidth = Some(100.0);
    let judged = judge_smoke(
        &Ok(second),
        &host,
        Owner::Provider { first_try: Some(&first) },
        Catalog::built_in(),
    );
    assert_eq!((judged.fault, judged.warnings.len()), (None, 2));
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
