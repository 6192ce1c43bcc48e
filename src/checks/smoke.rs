//! The `smoke` stage: does every GPU compute, store and copy data correctly, and at its normal speed?

use super::gate::{PeerPath, Smoke};
use super::measurements::{Measurements, Tested, match_gpus};
use super::observed::{Host, Probed};
use super::speed::{Shortfall, shortfalls};
use super::{Fault, Judgement};
use crate::catalog::{Catalog, Severity};
use crate::util::{Cause, text};

pub(super) const AVOID_DIRECT_PATH: &str =
    "NCCL_P2P_DISABLE=1 makes a job copy through the host instead";

pub const LEAVE_GPU_OUT: &str =
    "reset or replace that GPU; until then, leave it out of CUDA_VISIBLE_DEVICES";

/// Whose machine is judged.
#[derive(Clone, Copy)]
pub enum Owner<'a> {
    /// Speed only warns, and others may be using the GPUs. The job needs this many.
    User { gpus_needed: usize },
    /// The pod is replaced if it is as slow as in the measurement before this one.
    Provider { first_try: Option<&'a Smoke> },
}

/// Whether a rented pod is so slow that a second such measurement would replace it.
pub fn is_too_slow(smoke: &Smoke, host: &Host, catalog: &Catalog) -> bool {
    !past_replace(smoke, host, catalog).is_empty()
}

fn past_replace(smoke: &Smoke, host: &Host, catalog: &Catalog) -> Vec<Shortfall> {
    let mut found = shortfalls(smoke, &match_gpus(smoke, host).unwrap_or_default(), catalog);
    found.retain(|shortfall| shortfall.severity == Severity::Replace);
    found
}

pub fn judge_smoke(
    seen: &Probed<Smoke>,
    host: &Host,
    owner: Owner,
    catalog: &Catalog,
) -> Judgement {
    let smoke = match seen {
        Ok(smoke) => smoke,
        Err(failure) => return Judgement::failed(failure.into()),
    };
    let Some(tested) = match_gpus(smoke, host) else {
        let message = "a GPU went away between two checks";
        return Judgement::failed(Fault::of_host(Cause::NoGpuVisible, message));
    };
    let mut faults: Vec<Fault> = tested.iter().filter_map(wrong_result).collect();
    if matches!(owner, Owner::User { .. }) {
        faults.iter_mut().for_each(|fault| fault.fix = LEAVE_GPU_OUT.into());
    }
    let mut warnings = Vec::new();
    judge_other_users(smoke, &tested, host, owner, catalog, &mut faults, &mut warnings);
    faults.extend(peer_fault(smoke, &tested));
    warnings.extend(tested.iter().flat_map(gaps));
    if let Some(error) =
        smoke.peers.iter().filter(|copy| copy.intact).find_map(|copy| copy.error.as_ref())
    {
        warnings.push(format!("the GPUs cannot reach each other directly: {error}"));
    }

    let mut before = match owner {
        Owner::Provider { first_try: Some(first) } => past_replace(first, host, catalog),
        _ => Vec::new(),
    };
    let mut measurements = Measurements::new(smoke, &tested, host.simulated);
    for shortfall in shortfalls(smoke, &tested, catalog) {
        measurements.slow.extend(shortfall.subject.0.map(|_| shortfall.message.clone()));
        let was_slow =
            before.extract_if(.., |first| first.subject == shortfall.subject).count() > 0;
        if was_slow && shortfall.severity == Severity::Replace {
            faults.push(Fault::of_host(shortfall.cause, shortfall.message));
        } else {
            warnings.push(shortfall.message);
        }
    }
    let recovered =
        before.iter().map(|first| format!("{}, but not when measured again", first.message));
    warnings.extend(recovered);
    Judgement {
        fault: faults.into_iter().next(),
        summary: summary(smoke, &tested, host, catalog),
        warnings,
        measurements: Some(measurements),
    }
}

fn wrong_result(&Tested { index, run, .. }: &Tested) -> Option<Fault> {
    let ecc_errors = run.figures.new_uncorrected_ecc_errors.unwrap_or(0);
    let results = [
        (run.wrong_answers, Cause::WrongAnswer, "got", "answer", "wrong"),
        (
            run.wrong_products.unwrap_or(0),
            Cause::WrongAnswer,
            "got",
            "result",
            "of its tensor cores wrong",
        ),
        (run.wrong_words, Cause::HardwareFault, "lost", "word", "of a memory pattern"),
        (run.lost_in_copy, Cause::HardwareFault, "lost", "word", "in a copy within its memory"),
        (
            run.lost_over_pcie,
            Cause::HardwareFault,
            "lost",
            "word",
            "in a copy to the host and back",
        ),
        (ecc_errors, Cause::HardwareFault, "had", "uncorrected ECC error", "during the test"),
    ];
    let (count, cause, verb, noun, rest) = results.into_iter().find(|result| result.0 > 0)?;
    let message = format!("GPU {index} {verb} {} {rest}", text::plural(count as usize, noun));
    Some(Fault::of_host(cause, message))
}

/// A rented GPU must be ours alone. On the user's machine, it is enough that the job has the GPUs that it needs.
fn judge_other_users(
    smoke: &Smoke,
    tested: &[Tested],
    host: &Host,
    owner: Owner,
    catalog: &Catalog,
    faults: &mut Vec<Fault>,
    warnings: &mut Vec<String>,
) {
    let is_rented = matches!(owner, Owner::Provider { .. });
    let has_enough =
        matches!(owner, Owner::User { gpus_needed } if tested.len() >= gpus_needed.max(1));
    for (uuid, failure) in &smoke.unavailable {
        let index = text::or_dash(
            host.gpus
                .iter()
                .position(|gpu| gpu.uuid == *uuid)
                .map(|position| host.number_of(position)),
        );
        let message =
            format!("GPU {index} is full or reserved, and could not be tested: {failure}");
        if has_enough {
            warnings.push(format!("{message}; leave it out of CUDA_VISIBLE_DEVICES"));
        } else {
            faults.push(Fault { message, ..failure.into() });
        }
    }
    for &Tested { index, run, .. } in tested {
        let taken = run.taken_mib.unwrap_or(0);
        let message = format!("{taken} MiB of GPU {index} are in use");
        if is_rented && catalog.gate.taken_mib.as_ceiling(taken as f64) == Some(Severity::Replace) {
            faults.push(Fault::of_host(Cause::GpuInUse, format!("{message} by something else")));
        } else if run.is_in_use {
            let tested = run.tested_mib;
            warnings
                .push(format!("{message}, so only {tested} MiB were tested, and not its speed"));
        }
    }
}

fn peer_fault(smoke: &Smoke, tested: &[Tested]) -> Option<Fault> {
    let (cause, problem, path) =
        match (smoke.unfinished_peers, smoke.peers.iter().find(|copy| !copy.intact)) {
            (Some(path), _) => {
                (Cause::DriverHung, "a copy between the GPUs never finished".into(), Some(path))
            }
            (None, Some(copy)) => {
                let [from, to] =
                    [copy.from, copy.to].map(|at| tested.get(at).map_or(at, |gpu| gpu.index));
                let outcome = copy
                    .error
                    .as_ref()
                    .map_or("arrived damaged".into(), |error| format!("failed: {error}"));
                (
                    Cause::PeerCopyFailed,
                    format!("a copy from GPU {from} to GPU {to} {outcome}"),
                    copy.path,
                )
            }
            (None, None) => return None,
        };
    Some(match path {
        Some(PeerPath::ThroughHost) => {
            Fault::of_host(cause, format!("{problem}, though it went through the host"))
        }
        _ => Fault {
            cause,
            message: format!("{problem}; {AVOID_DIRECT_PATH}"),
            fix: "set NCCL_P2P_DISABLE=1, or turn off the IOMMU and PCIe ACS on that machine"
                .into(),
        },
    })
}

/// Warnings about what was not tested on a GPU, and about errors that it corrected.
fn gaps(&Tested { index, gpu, run }: &Tested) -> Vec<String> {
    let not_run =
        |(test, failure): &(String, _)| format!("GPU {index} was not tested for {test}: {failure}");
    let mut warnings: Vec<String> = run.not_run.iter().map(not_run).collect();
    let figures = &run.figures;
    if let Some((reached, all)) = figures.multiprocessors_tested.zip(gpu.multiprocessors)
        && reached < all
    {
        warnings.push(format!(
            "the test reached only {reached} of the {all} multiprocessors of GPU {index}"
        ));
    }
    if let Some(errors @ 1..) = figures.new_corrected_ecc_errors {
        let errors = text::plural(errors as usize, "ECC error");
        warnings.push(format!("GPU {index} corrected {errors} during the test"));
    }
    warnings
}

fn summary(smoke: &Smoke, tested: &[Tested], host: &Host, catalog: &Catalog) -> String {
    let runs = || tested.iter().map(|tested| tested.run);
    let intact: u64 = runs().map(|run| run.tested_mib).sum();
    let mut summary = format!("right answers, {intact} MiB of memory intact");
    if let Some(slowest) = runs().filter_map(|run| run.memory_gb_s()).reduce(f64::min) {
        summary += &format!(", {slowest:.0} GB/s");
    }
    if let Some(slowest) = runs().filter_map(|run| run.figures.clock_mhz).reduce(f64::min) {
        summary += &format!(", {slowest} MHz under load");
    }
    if let Some(slowest) = runs().filter_map(|run| run.figures.pcie_gb_s()).reduce(f64::min) {
        summary += &format!(", PCIe {slowest:.1} GB/s");
    }
    let has_path = |path| smoke.peers.iter().any(|copy| copy.path == Some(path));
    summary += match (has_path(PeerPath::Direct), has_path(PeerPath::ThroughHost)) {
        _ if smoke.peers.is_empty() && tested.len() > 1 => {
            "; no peer copies, since the job asks for one GPU"
        }
        _ if smoke.peers.is_empty() => "",
        (true, false) => ", direct peer copies intact",
        (false, true) if !host.simulated => ", peer copies intact through the host",
        _ => ", peer copies intact",
    };
    if runs().any(|run| run.is_too_old_for_tensor_test) {
        summary += "; tensor cores skipped, since that test needs compute capability 7.5";
    }
    if tested.iter().any(|tested| {
        tested.run.memory_gb_s().is_some() && catalog.find_gpus(&tested.gpu.name).is_err()
    }) {
        summary += "; bandwidth not judged, since the catalog lacks this model";
    }
    if smoke.was_timed_before && !host.simulated {
        summary += "; an earlier run measured this pod's speed";
    }
    summary
}
