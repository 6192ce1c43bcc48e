//! The `program` stage: applies the resolver's rules again, to the real GPU, driver and files.

use std::collections::BTreeSet;

use super::observed::{
    Host, Load, Operation, OperationResult, ProbeFailure, Probed, Program, TorchResult, TorchTest,
};
use super::smoke::AVOID_DIRECT_PATH;
use super::{Fault, Judgement};
use crate::catalog::{Catalog, Toolkits};
use crate::cuda::status::{NO_BINARY_FOR_GPU, NOT_FOUND};
use crate::cuda::{Place, Version};
use crate::diagnose::Reader;
use crate::resolve::{self, Device, Outcome, Verdict};
use crate::util::{Cause, text};

const LIBRARY_FIX: &str =
    "upload it, install it with --apt PACKAGE, or name an --image that has it";

/// Decides whether the job's program can run on this pod.
pub fn judge_program(seen: &Probed<Program>, host: &Host, catalog: &Catalog) -> Judgement {
    let program = match seen {
        Ok(program) => program,
        Err(failure) => return Judgement::failed(failure.into()),
    };
    let verdict = judge_code(program, host, catalog);
    let mut found = Problems::default();
    found.add_torch_tests(program);
    for problem in &program.unreadable {
        let fix = "check the path, and that the file was uploaded or is on the volume";
        found.fail(Cause::ProgramUnreadable, problem.clone(), fix);
    }
    found.add_verdict(&verdict, program, host);
    found.add_missing_libraries(program, host, catalog);
    found.add_old_libraries(program, catalog);
    for file in &program.unlisted {
        found.warnings.push(format!("the libraries of {file} could not be listed"));
    }
    found.add_operations(program, catalog);
    found.add_loads(program);
    found.warnings.dedup();
    let summary = summary(verdict.reason, program, host);
    Judgement { fault: found.first_fault, summary, warnings: found.warnings, measurements: None }
}

/// What was found wrong so far. Only the first fault is reported.
#[derive(Default)]
struct Problems {
    first_fault: Option<Fault>,
    warnings: Vec<String>,
}

impl Problems {
    fn fail(&mut self, cause: Cause, message: String, fix: &str) {
        self.first_fault.get_or_insert_with(|| Fault { cause, message, fix: fix.into() });
    }

    fn add_verdict(&mut self, verdict: &Verdict, program: &Program, host: &Host) {
        let has_worked = !host.simulated
            && program.operations.iter().any(|tried| tried.result == OperationResult::Worked);
        let is_all_packaged =
            program.binaries.iter().all(|binary| binary.is_packaged || !binary.uses_cuda());
        let reason = verdict.reason.clone();
        match (verdict.outcome, verdict.cause.clone()) {
            // The framework does run, and the job may never import the library that lacks code for this GPU.
            (Outcome::Partly, _) if has_worked && is_all_packaged => self.warnings.push(reason),
            (Outcome::Fails | Outcome::Partly, Some(cause)) => {
                self.fail(cause, reason, verdict.fix.as_deref().unwrap_or_default())
            }
            (Outcome::Unknown, Some(Cause::CannotTell)) => self.warnings.push(reason),
            _ => {}
        }
    }

    fn add_missing_libraries(&mut self, program: &Program, host: &Host, catalog: &Catalog) {
        let is_only_in_image =
            |library: &str| host.simulated && catalog.toolkits.is_nvidia_library(library);
        let mut unchecked = BTreeSet::new();
        for (file, library) in &program.missing_libraries {
            if is_only_in_image(library) {
                unchecked.insert(library);
            } else {
                let message = format!("{file} needs {library}, which is not on the pod");
                self.fail(Cause::MissingLibrary, message, LIBRARY_FIX);
            }
        }
        for (file, library) in &program.unopenable {
            if is_only_in_image(library) {
                unchecked.insert(library);
            } else {
                self.warnings.push(format!("{file} may open {library} at run time, which is not on the pod; if the job uses it, {LIBRARY_FIX}"));
            }
        }
        if !unchecked.is_empty() {
            let names = text::join(unchecked, ", ");
            self.warnings.push(format!("not checked, since only the real image has them: {names}"));
        }
    }

    fn add_old_libraries(&mut self, program: &Program, catalog: &Catalog) {
        let Some(error) = program.too_old.first() else { return };
        let cause =
            if error.contains("GLIBC_") { Cause::GlibcTooOld } else { Cause::LibraryTooOld };
        let fix = match newest_glibc_named(&program.too_old) {
            Some(needed) => resolve::glibc_advice(needed, catalog),
            None => "name a newer --image, or build on an older system".into(),
        };
        self.fail(cause, error.clone(), &fix);
    }

    fn add_operations(&mut self, program: &Program, catalog: &Catalog) {
        for Operation { framework, result } in &program.operations {
            match result {
                OperationResult::Worked => {}
                OperationResult::CpuOnly => {
                    self.warnings.push(format!("{framework} is a build for the CPU alone"))
                }
                OperationResult::Slow => self.warnings.push(format!(
                    "time ran out while {framework} started, so whether it runs is unknown"
                )),
                OperationResult::Failed(output) => {
                    let fault = explain_failed_operation(output, catalog);
                    let message = format!("{framework} cannot use the GPU: {}", fault.message);
                    self.fail(fault.cause, message, &fault.fix);
                }
            }
        }
    }

    /// These test the host, and run here because torch is installed only now.
    fn add_torch_tests(&mut self, program: &Program) {
        for (test, result) in &program.torch_tests {
            let name = torch_test_name(*test);
            let (cause, problem) = match (test, result) {
                (_, TorchResult::Right) => continue,
                (_, TorchResult::NotRun(why)) => {
                    self.warnings.push(format!("{name} could not be tested: {why}"));
                    continue;
                }
                (TorchTest::Products, TorchResult::Wrong) => {
                    (Cause::WrongAnswer, "gave different results".into())
                }
                (TorchTest::Products, TorchResult::Hung) => {
                    (Cause::DriverHung, "never finished".into())
                }
                (_, TorchResult::Wrong) => {
                    (Cause::PeerCopyFailed, format!("gave a wrong sum; {AVOID_DIRECT_PATH}"))
                }
                (_, TorchResult::Hung) => {
                    (Cause::PeerCopyFailed, format!("never finished; {AVOID_DIRECT_PATH}"))
                }
            };
            self.fail(cause, format!("{name} {problem}"), "use another host");
        }
    }

    fn add_loads(&mut self, program: &Program) {
        for load in &program.loads {
            match &load.result {
                Some(Ok(())) => {}
                Some(Err(ProbeFailure::Cuda { code: NO_BINARY_FOR_GPU, .. }))
                    if may_be_refused(load, program) => {}
                Some(Err(failure)) => {
                    let mut fault = Fault::from(failure);
                    if failure.is(&[NOT_FOUND]) {
                        fault.cause = Cause::InvalidImage;
                        fault.fix = "it uses a symbol that it does not define; link its device code with `nvcc -dlink`".into();
                    }
                    let message =
                        format!("the driver refused a module of {}: {}", load.path, fault.message);
                    self.fail(fault.cause, message, &fault.fix);
                }
                None => self.warnings.push(format!(
                    "time ran out while the driver compiled {}, so whether it loads is unknown",
                    load.path
                )),
            }
        }
    }
}

/// Whether the program can still work when the driver finds no code for the GPU in this module.
fn may_be_refused(load: &Load, program: &Program) -> bool {
    let files = program.binaries.iter().filter(|binary| binary.path == load.path);
    files.flat_map(|binary| &binary.modules).any(|module| {
        // The CUDA runtime can link relocatable code again, although a direct call to the driver cannot.
        let can_relink = module.place == Place::Relocatable;
        // The verdict on the code has already decided whether the program needs a variant for another chip.
        can_relink || module.offset == load.offset && module.is_chip_variant()
    })
}

fn summary(mut summary: String, program: &Program, host: &Host) -> String {
    let loaded = program.loads.iter().filter(|load| load.result == Some(Ok(()))).count();
    if loaded > 0 {
        summary += &format!("; {} loaded", text::plural(loaded, "module"));
    }
    let worked = program.operations.iter().filter(|tried| tried.result == OperationResult::Worked);
    let frameworks: Vec<&String> = worked.map(|tried| &tried.framework).collect();
    if !frameworks.is_empty() {
        let place = if host.simulated { "CPU, since the GPU is simulated" } else { "GPU" };
        summary += &format!(
            "; {} multiplied two matrices on the {place}",
            text::join(frameworks, " and ")
        );
    }
    for (test, _) in program.torch_tests.iter().filter(|(_, result)| *result == TorchResult::Right)
    {
        summary += &format!("; {} was right", torch_test_name(*test));
    }
    summary
}

fn torch_test_name(test: TorchTest) -> &'static str {
    match test {
        TorchTest::Products => "a repeated matrix product in torch",
        TorchTest::AllReduce => "an all-reduce in torch",
    }
}

/// The newest glibc version in the loader's errors, such as "version `GLIBC_2.38' not found".
fn newest_glibc_named(errors: &[String]) -> Option<Version> {
    let named = |error: &String| error.split_once("`GLIBC_")?.1.split('\'').next()?.parse().ok();
    errors.iter().filter_map(named).max()
}

fn explain_failed_operation(output: &str, catalog: &Catalog) -> Fault {
    const GPU_SETUP_CAUSES: [Cause; 6] = [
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
    match found.filter(|found| GPU_SETUP_CAUSES.contains(&found.cause)) {
        Some(found) => Fault { cause: found.cause, message: found.line, fix: found.fix },
        None => Fault {
            cause: Cause::FrameworkFailed,
            message: text::excerpt(output.trim().lines().last().unwrap_or_default()),
            fix: "fix the installation, or pass --force if the job does not use it".into(),
        },
    }
}

/// The pod's first GPU.
pub fn device_of(host: &Host, toolkits: &Toolkits) -> Device {
    let gpu = host.gpus.first().cloned().unwrap_or_default();
    // CUDA has started here, so the driver supports the card, whatever the catalog says.
    Device {
        name: gpu.name,
        first_driver: None,
        last_branch: None,
        cpu: Some(if host.is_arm { "aarch64" } else { "x86_64" }),
        ..Device::with_capability(gpu.capability, toolkits)
    }
}

fn judge_code(program: &Program, host: &Host, catalog: &Catalog) -> Verdict {
    let toolkits = &catalog.toolkits;
    let device = device_of(host, toolkits);
    // Judge by the libcuda that was loaded. It may be a newer one, from the forward-compatibility package.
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
