//! Tests of which pods and images a plan chooses.

use super::tests::fixture;
use super::*;
use crate::catalog::{Catalog, Cloud};
use crate::cuda::Binary;
use crate::util::Usd;

fn wanted(gpus: &[&str]) -> PodRequirements {
    let gpus = gpus.iter().map(|gpu| gpu.to_string()).collect();
    PodRequirements {
        gpus,
        count: 1,
        clouds: vec![Cloud::Secure],
        has_command: true,
        ..PodRequirements::default()
    }
}

fn planned(wanted: &PodRequirements, program: &[Binary]) -> Plan {
    let catalog = Catalog::built_in();
    plan(wanted, program, &catalog.prices.offers(), catalog)
}

#[test]
fn a_plan_is_ranked_by_price_and_holds_only_what_runs() {
    let plan = planned(
        &PodRequirements { min_vram_gb: 16, ..wanted(&[]) },
        &[fixture("cuda12.9-sm86-sass-only")],
    );
    assert_eq!(
        (plan.candidates[0].gpu.as_str(), plan.candidates[0].usd_per_hour),
        ("RTX 2000 Ada", Usd(240_000))
    );
    assert!(plan.candidates.is_sorted_by_key(|candidate| candidate.usd_per_hour));
    let cause = |gpu: &str| {
        plan.rejected
            .iter()
            .find(|rejected| rejected.gpu == gpu)
            .map(|rejected| rejected.cause.as_str())
    };
    assert_eq!(
        (cause("H100 SXM"), cause("AMD MI300X"), cause("L40S")),
        (Some("no-kernel-image"), Some("not-cuda"), None)
    );
}

#[test]
fn the_image_has_the_libraries_and_glibc_and_raises_the_host_floor() {
    let choice = |binary: Binary, gpu| {
        let plan = planned(
            &PodRequirements { clouds: vec![Cloud::Secure, Cloud::Community], ..wanted(&[gpu]) },
            &[binary],
        );
        plan.candidates.first().map_or_else(
            || plan.refusal().cause.to_string(),
            |best| format!("{} {}", best.image, best.min_cuda.unwrap()),
        )
    };
    let old = || fixture("cuda12.0-sm70-sm80-ptx80");
    let glibc = |version: &str| Binary { glibc: version.parse().ok(), ..old() };
    let cudnn = Binary { needs: vec!["libcudart.so.12".into(), "libcudnn.so.9".into()], ..old() };
    assert_eq!(choice(old(), "L40S"), "nvidia/cuda:12.2.2-base-ubuntu22.04 12.2");
    assert_eq!(choice(glibc("2.38"), "L40S"), "nvidia/cuda:12.5.1-base-ubuntu24.04 12.5");
    assert_eq!(choice(glibc("2.43"), "L40S"), "glibc-too-old");
    assert_eq!(choice(cudnn, "L40S"), "nvidia/cuda:12.4.1-cudnn-runtime-ubuntu22.04 12.4");
    assert_eq!(
        choice(fixture("cuda13.0-sm75-to-sm120"), "L40S"),
        "nvidia/cuda:13.0.3-base-ubuntu24.04 13.0"
    );
    assert_eq!(
        choice(fixture("cuda12.9-sm86-sass-only"), "RTX 4000 SFF Ada"),
        "nvidia/cuda:12.2.2-base-ubuntu22.04 12.2"
    );
    assert_eq!(
        choice(fixture("cuda12.9-compute80-ptx-only"), "RTX 4000 SFF Ada"),
        "driver-too-old"
    );
}

/// The first candidate's image and oldest host, or the cause of the refusal.
fn first_choice(wanted: PodRequirements, program: &[Binary]) -> String {
    let plan = planned(
        &PodRequirements { clouds: vec![Cloud::Secure, Cloud::Community], ..wanted },
        program,
    );
    let choice = |best: &Candidate| format!("{} {}", best.image, best.min_cuda.unwrap());
    plan.candidates.first().map_or_else(|| plan.refusal().cause.to_string(), choice)
}

#[test]
fn a_newer_image_is_chosen_only_if_the_program_uses_something_in_it() {
    let plain = || fixture("cuda12.9-sm80-sass-and-ptx");
    let calling = |function: &str| Binary { cuda_calls: vec![function.into()], ..plain() };
    let with_cublas = |mut binary: Binary| {
        binary.needs.push("libcublas.so.12".into());
        binary
    };
    let cases = [
        (plain(), "L40S", "12.2.2-base-ubuntu22.04 12.2"),
        (plain(), "H100 SXM", "12.9.2-base-ubuntu24.04 12.9"),
        (calling("cudaFuncGetParamInfo"), "L40S", "12.4.1-base-ubuntu22.04 12.4"),
        (calling("cudaStreamGetDevice_ptsz"), "L40S", "12.8.2-base-ubuntu24.04 12.8"),
        (calling("cudaStreamGetDevice"), "RTX 4000 SFF Ada", "driver-too-old"),
        (with_cublas(plain()), "L40S", "12.9.2-runtime-ubuntu24.04 12.9"),
        (with_cublas(plain()), "RTX 4000 SFF Ada", "12.6.3-runtime-ubuntu24.04 12.6"),
        (
            with_cublas(fixture("cuda12.0-sm70-sm80-ptx80")),
            "B200",
            "12.8.2-runtime-ubuntu24.04 12.8",
        ),
    ];
    for (program, gpu, expected) in cases {
        let choice = first_choice(wanted(&[gpu]), &[program]);
        assert_eq!(choice.trim_start_matches("nvidia/cuda:"), expected, "{gpu}");
    }
}

fn with_tools(tools: &[&str], gpus: &[&str]) -> PodRequirements {
    PodRequirements { tools: tools.iter().map(|tool| tool.to_string()).collect(), ..wanted(gpus) }
}

#[test]
fn every_gpu_for_rent_gets_an_nvcc_that_compiles_for_it_on_a_host_that_it_has() {
    let catalog = Catalog::built_in();
    let offers = catalog.prices.offers();
    let wanted = PodRequirements {
        clouds: vec![Cloud::Secure, Cloud::Community],
        ..with_tools(&["nvcc", "cmake"], &[])
    };
    let plan = planned(&wanted, &[]);
    assert!(
        plan.rejected.iter().all(|rejected| rejected.cause == "not-cuda"),
        "{:?}",
        plan.rejected
    );
    for candidate in &plan.candidates {
        let image = catalog.images.find(&candidate.image).unwrap();
        let capability = catalog.gpu_of_offer(&candidate.provider_id).unwrap().capability.unwrap();
        let offer = offers.iter().find(|offer| offer.id == candidate.provider_id).unwrap();
        assert!(
            catalog.images.provides(image, "nvcc")
                && catalog.toolkits.supports(image.cuda, capability),
            "{candidate:?}"
        );
        assert!(
            offer.host_cuda.iter().any(|(host, _)| Some(*host) >= candidate.min_cuda),
            "{candidate:?}"
        );
    }
    let without = |release: &str, gpu| {
        let images = catalog.images.images.iter().filter(|image| image.cuda.to_string() == release);
        let missing_images = images.map(|image| image.name.clone()).collect();
        first_choice(PodRequirements { missing_images, ..with_tools(&["nvcc"], &[gpu]) }, &[])
    };
    assert_eq!(without("12.9", "B300"), "runpod/base:1.0.2-cuda1300-ubuntu2404 13.0");
    assert_eq!(without("12.9", "B200"), "runpod/base:1.0.2-cuda1281-ubuntu2404 12.8");
    assert_eq!(without("none", "V100 16GB"), "runpod/base:0.7.0-cuda1241-ubuntu2204 12.4");
}

#[test]
fn tools_choose_the_image_and_each_usual_job_has_a_second_one() {
    let kernels = || vec![fixture("cuda12.9-sm89-sass-only")];
    let cases: [(&[&str], Vec<Binary>, &str, &str); 7] = [
        (&[], vec![], "12.9.2-cudnn-runtime", "12.9.1-cudnn-runtime"),
        (&[], kernels(), "12.2.2-base", "12.2.2-runtime"),
        (&[], vec![fixture("cuda13.0-sm75-to-sm120")], "13.0.3-base", "13.0.2-base"),
        (&["python3", "uv"], vec![], "base:1.0.2-cuda1290", "base:1.0.3-cuda1290"),
        (&["python3"], kernels(), "base:1.0.2-cuda1281", "base:1.0.3-cuda1281"),
        (&["nvcc"], vec![], "base:1.0.2-cuda1290", "base:1.0.3-cuda1290"),
        (&["torchrun", "nvcc"], vec![], "pytorch:1.0.2-cu1281", "pytorch:1.0.3-cu1281"),
    ];
    for (tools, program, first, second) in cases {
        let mut wanted = with_tools(tools, &["L40S"]);
        for expected in [first, second] {
            let image = planned(&wanted, &program).candidates.remove(0).image;
            assert!(image.contains(expected), "{tools:?}: {image}");
            wanted.missing_images.push(image);
        }
    }
    let only_validating = PodRequirements { has_command: false, ..wanted(&["L40S"]) };
    assert_eq!(first_choice(only_validating, &[]), "nvidia/cuda:12.2.2-base-ubuntu22.04 12.2");
}

#[test]
fn no_image_is_suitable_if_none_has_both_the_tools_and_the_cuda_libraries() {
    let catalog = Catalog::built_in();
    let program = [Binary {
        needs: vec!["libcublas.so.11".into(), "libgomp.so.1".into()],
        ..Binary::default()
    }];
    let best = |tools: &[String]| {
        let suitable = Needs::of(&program, tools, false, catalog).suitable(catalog);
        suitable.first().map(|image| image.name.as_str())
    };
    assert_eq!(best(&[]), Some("nvidia/cuda:11.8.0-runtime-ubuntu22.04"));
    assert_eq!(best(&["python3".into()]), None);
}

#[test]
fn a_glibc_that_no_image_has_is_refused_with_an_image_that_would_do() {
    for (glibc, example) in [("2.41", "debian:13"), ("2.42", "ubuntu26.04"), ("2.50", "built on")] {
        let program = Binary { glibc: glibc.parse().ok(), ..fixture("cuda12.9-sm89-sass-only") };
        let refusal = planned(&wanted(&["L40S"]), &[program]).refusal();
        assert!(refusal.cause == "glibc-too-old" && refusal.next.contains(example), "{refusal:?}");
    }
}

#[test]
fn a_named_image_sets_the_floor_from_its_tag() {
    let cases = [
        ("nvidia/cuda:12.4.1-devel-ubuntu22.04", Some("12.4")),
        ("pytorch/pytorch:2.1.0-cuda11.8-cudnn8-runtime", Some("11.8")),
        ("runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404", Some("12.8")),
        ("ubuntu:24.04", None),
    ];
    for (name, cuda) in cases {
        assert_eq!(
            ImageFacts::from_name(name).cuda,
            cuda.map(|cuda| cuda.parse().unwrap()),
            "{name}"
        );
    }
}

#[test]
fn force_overrides_a_verdict_and_still_prefers_what_runs() {
    let plan = planned(
        &PodRequirements { force: true, ..wanted(&["A100 PCIe 80GB", "H100 SXM"]) },
        &[fixture("cuda12.9-sm90a-sass-only")],
    );
    let order: Vec<_> = plan
        .candidates
        .iter()
        .map(|candidate| (candidate.gpu.as_str(), candidate.verdict))
        .collect();
    assert_eq!(order, [("H100 SXM", Outcome::Runs), ("A100 PCIe 80GB", Outcome::Fails)]);
}
