//! The `program` stage: the resolver's rules again, on the real GPU, driver and files.

use super::observed::{Host, Operated, Operation, ProbeFailure, Probed, Program};
use super::{Fault, Judgement};
use crate::catalog::Catalog;
use crate::cuda::{Place, Version};
use crate::diagnose::Reader;
use crate::resolve::{self, Device, Outcome};
use crate::util::Cause;
use crate::util::text;

const NO_BINARY_FOR_GPU: i32 = 209;
const SUPPLY: &str = "upload it, install it with --apt PACKAGE, or name an --image that has it";

pub fn judge_program(seen: &Probed<Program>, host: &Host, catalog: &Catalog) -> Judgement {
    let program = match seen {
        Ok(program) => program,
        Err(failure) => return Judgement::failed(failure.into()),
    };
    let (mut faults, mut warnings) = (Vec::new(), Vec::new());
    let mut fail =
        |cause, message: String, fix: &str| faults.push(Fault { cause, message, fix: fix.into() });
    for problem in &program.unreadable {
        fail(
            Cause::ProgramUnreadable,
            problem.clone(),
            "check the path, and that the file was uploaded or is on the volume",
        );
    }

    let verdict = judge_code(program, host, catalog);
    let has_worked =
        !host.simulated && program.operations.iter().any(|tried| tried.result == Operated::Worked);
    match (verdict.outcome, verdict.cause) {
        // The job may never import the library that falls short, and its framework does run.
        (Outcome::Partly, _)
            if has_worked
                && program
                    .binaries
                    .iter()
                    .all(|binary| binary.is_packaged || !binary.uses_cuda()) =>
        {
            warnings.push(verdict.reason.clone())
        }
        (Outcome::Fails | Outcome::Partly, Some(cause)) => {
            fail(cause, verdict.reason.clone(), verdict.fix.as_deref().unwrap_or_default())
        }
        (Outcome::Unknown, Some(Cause::CannotTell)) => warnings.push(verdict.reason.clone()),
        _ => {}
    }

    let mut left_to_image = Vec::new();
    for (file, library) in &program.missing_libraries {
        if host.simulated && catalog.toolkits.is_nvidia_library(library) {
            left_to_image.push(library);
        } else {
            fail(
                Cause::MissingLibrary,
                format!("{file} needs {library}, which is not on the pod"),
                SUPPLY,
            );
        }
    }
    for (file, library) in &program.unopenable {
        if host.simulated && catalog.toolkits.is_nvidia_library(library) {
            left_to_image.push(library);
        } else {
            warnings.push(format!("{file} may open {library} at run time, which is not on the pod; if the job uses it, {SUPPLY}"));
        }
    }
    left_to_image.sort();
    left_to_image.dedup();
    if !left_to_image.is_empty() {
        warnings.push(format!(
            "not checked, since only the real image has them: {}",
            text::join(left_to_image, ", ")
        ));
    }
    for complaint in &program.too_old {
        let cause =
            if complaint.contains("GLIBC_") { Cause::GlibcTooOld } else { Cause::LibraryTooOld };
        let fix = match newest_glibc_named(&program.too_old) {
            Some(needed) => resolve::glibc_advice(needed, catalog),
            None => "name a newer --image, or build on an older system".into(),
        };
        fail(cause, complaint.clone(), &fix);
    }
    warnings.extend(
        program.unlisted.iter().map(|file| format!("the libraries of {file} could not be listed")),
    );

    let mut worked = Vec::new();
    for Operation { framework, result } in &program.operations {
        match result {
            Operated::Worked => worked.push(framework),
            Operated::CpuOnly => warnings.push(format!("{framework} is a build for the CPU alone")),
            Operated::Slow => warnings.push(format!(
                "time ran out while {framework} started, so whether it runs is unknown"
            )),
            Operated::Failed(output) => {
                let (cause, line, fix) = explain_failed_operation(output, catalog);
                fail(cause, format!("{framework} cannot use the GPU: {line}"), &fix);
            }
        }
    }
    let mut loaded = 0;
    for load in &program.loads {
        // The runtime can link relocatable code again where the bare driver call cannot.
        let can_relink = program.binaries.iter().any(|binary| {
            binary.path == load.path
                && binary.modules.iter().any(|module| module.place == Place::Relocatable)
        });
        // The verdict above has already judged whether the program can do without such a module.
        let is_chip_variant = program
            .binaries
            .iter()
            .filter(|binary| binary.path == load.path)
            .flat_map(|binary| &binary.modules)
            .any(|module| module.offset == load.offset && module.is_chip_variant());
        match &load.result {
            Some(Ok(())) => loaded += 1,
            Some(Err(ProbeFailure::Cuda { code: NO_BINARY_FOR_GPU, .. }))
                if can_relink || is_chip_variant => {}
            Some(Err(failure)) => {
                let fault = Fault::from(failure);
                fail(
                    fault.cause,
                    format!("the driver refused a module of {}: {}", load.path, fault.message),
                    &fault.fix,
                );
            }
            None => warnings.push(format!(
                "time ran out while the driver compiled {}, so whether it loads is unknown",
                load.path
            )),
        }
    }
    warnings.dedup();
    let mut summary = match loaded {
        0 => verdict.reason,
        _ => format!("{}; {} loaded", verdict.reason, text::plural(loaded, "module")),
    };
    if !worked.is_empty() {
        let place = if host.simulated { "CPU, since the GPU is simulated" } else { "GPU" };
        summary +=
            &format!("; {} multiplied two matrices on the {place}", text::join(worked, " and "));
    }
    Judgement { fault: faults.into_iter().next(), summary, warnings }
}

/// From the loader's complaints, such as "version `GLIBC_2.38' not found".
fn newest_glibc_named(complaints: &[String]) -> Option<Version> {
    let named =
        |complaint: &String| complaint.split_once("`GLIBC_")?.1.split('\'').next()?.parse().ok();
    complaints.iter().filter_map(named).max()
}

fn explain_failed_operation(output: &str, catalog: &Catalog) -> (Cause, String, String) {
    const TELLING: [Cause; 6] = [
        Cause::NoKernelImage,
        Cause::DriverTooOld,
        Cause::PtxTooNew,
        Cause::MissingLibrary,
        Cause::GlibcTooOld,
        Cause::NoGpuVisible,
    ];
    let found = Reader::new(&catalog.failures).ok().and_then(|mut reader| {
        reader.feed(output.as_bytes());
        reader.finish()
    });
    match found
        .and_then(|found| Some((TELLING.into_iter().find(|cause| *cause == found.cause)?, found)))
    {
        Some((cause, found)) => (cause, found.line, found.fix),
        None => {
            let last = text::excerpt(output.trim().lines().last().unwrap_or_default());
            (
                Cause::FrameworkFailed,
                last,
                "mend the installation, or pass --force if the job does not use it".into(),
            )
        }
    }
}

fn judge_code(program: &Program, host: &Host, catalog: &Catalog) -> resolve::Verdict {
    let toolkits = &catalog.toolkits;
    let gpu = host.gpus.first().cloned().unwrap_or_default();
    // CUDA started here, so the card and its driver suit each other whatever the catalog says.
    let device = Device {
        name: gpu.name,
        first_driver: None,
        last_branch: None,
        cpu: Some(if host.is_arm { "aarch64" } else { "x86_64" }),
        ..Device::with_capability(gpu.capability, toolkits)
    };
    // What counts is the libcuda that was loaded, which may be a newer compat one.
    let driver = host
        .driver
        .filter(|driver| toolkits.cuda_of(*driver) >= Some(host.cuda))
        .or_else(|| toolkits.driver_of(host.cuda));
    resolve::judge_and_advise(
        &program.binaries,
        &device,
        resolve::Host { driver, forward_compat: false },
        catalog,
    )
}
