//! The GPU code of Python packages, known from their names and versions, and which build to suggest instead.

use pep440_rs::Version as Release;
use serde::{Deserialize, Serialize};

use super::{Device, Host, Outcome, Verdict, judge};
use crate::catalog::{Build, Catalog, LibraryNeeds};
use crate::cuda::{Binary, Entry, Format, Kind, Module, Place, Runtime, Version};
use crate::util::Cause;

const CPU_ONLY: &str = " (CPU only)";

/// One release of a Python package. The name is normalised, and the version may end in `+cu118`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Package {
    pub name: String,
    pub version: String,
}

impl Package {
    pub fn new(name: &str, version: &str) -> Self {
        Self { name: name.to_lowercase().replace(['_', '.'], "-"), version: version.into() }
    }

    /// Without the `+cu118`.
    pub fn release(&self) -> &str {
        self.version.split('+').next().unwrap_or_default()
    }

    fn variant(&self) -> Option<&str> {
        self.version.split_once('+').map(|(_, variant)| variant)
    }
}

/// Reads `cu118` or `cu1281`, as PyTorch's indexes and Runpod's tags write a CUDA release.
pub fn cuda_of_tag(tag: &str) -> Option<Version> {
    let digits = tag.strip_prefix("cu")?;
    format!("{}.{}", digits.get(..2)?, digits.get(2..3)?).parse().ok()
}

/// Describes a program by its targets, such as `sm_86` and `compute_86`. An empty list means that they are unknown.
/// The error is the first word that is not a target.
pub fn describe<'a>(
    name: &str,
    cuda: Version,
    targets: impl IntoIterator<Item = &'a str>,
    catalog: &Catalog,
) -> Result<Binary, &'a str> {
    let isa = catalog.toolkits.release(cuda).map(|toolkit| toolkit.ptx_isa);
    let entry = |word: &str| match word.trim().to_lowercase().split_once('_')? {
        ("sm", target) => Some(Entry::plain(Kind::Sass, target.parse().ok()?, None)),
        ("compute", target) => Some(Entry::plain(Kind::Ptx, target.parse().ok()?, isa)),
        _ => None,
    };
    let entries: Vec<Entry> =
        targets.into_iter().map(|word| entry(word).ok_or(word)).collect::<Result<_, _>>()?;
    let module = Module { place: Place::Linked, offset: 0, size: 0, has_kernels: true, entries };
    Ok(Binary {
        path: name.into(),
        format: Format::Described,
        runtime: Runtime::Static(cuda),
        modules: Some(module).filter(|module| !module.entries.is_empty()).into_iter().collect(),
        ..Binary::default()
    })
}

/// The GPU code in these packages, as far as the catalog and their versions show it.
pub fn of_packages(packages: &[Package], catalog: &Catalog) -> Vec<Binary> {
    // The CUDA runtime that is installed with a package is better evidence than the catalog.
    let runtimes: Vec<Version> = packages.iter().filter_map(cuda_runtime_version).collect();
    let known = |package: &Package| {
        let release: Release = package.release().parse().ok()?;
        catalog.builds.of(&package.name).next()?;
        let usual = catalog.builds.usual_cuda(&package.name, &release);
        let cuda = match (package.variant(), runtimes.as_slice()) {
            (Some(variant), _) => cuda_of_tag(variant)?,
            (None, &[runtime]) if package.name == "torch" => runtime,
            (None, _) => usual?,
        };
        // A nightly, or NVIDIA's own build, has other targets than the release.
        let build = catalog
            .builds
            .find(&package.name, &release, cuda)
            .filter(|_| !release.any_prerelease());
        Some(describe_build(
            &format!("{} {} (CUDA {cuda})", package.name, package.release()),
            &package.name,
            cuda,
            build,
            catalog,
        ))
    };
    let mut binaries: Vec<Binary> = packages.iter().filter_map(known).collect();
    let newest = binaries.iter().filter_map(|binary| catalog.toolkits.built_with(binary)).max();
    if let Some(&cuda) =
        runtimes.iter().max().filter(|cuda| Some(cuda.major) > newest.map(|newest| newest.major))
    {
        binaries.push(describe_build(
            &format!("a package that brings CUDA {cuda}"),
            "",
            cuda,
            None,
            catalog,
        ));
    }
    let has_triton =
        packages.iter().any(|package| package.name == "triton" || package.name.contains("nvrtc"));
    if has_triton {
        for binary in &mut binaries {
            binary.may_open.push("libnvrtc".into());
        }
    }
    for (package, needs) in library_needs(packages, catalog) {
        if !binaries.iter().any(|binary| binary.path.starts_with(&format!("{} ", package.name))) {
            let name = format!("{} {} (CUDA {})", package.name, package.release(), needs.cuda);
            binaries.push(describe_build(&name, "", needs.cuda, None, catalog));
        }
    }
    binaries.extend(packages.iter().filter_map(|package| describe_source_build(package, catalog)));
    // What they need of the image is found by `library_needs`.
    binaries.into_iter().map(|binary| Binary { is_packaged: true, ..binary }).collect()
}

/// The CUDA release of NVIDIA's runtime wheel. `None` for any other package.
fn cuda_runtime_version(package: &Package) -> Option<Version> {
    if !package.name.starts_with("nvidia-cuda-runtime") {
        return None;
    }
    package.version.splitn(3, '.').take(2).collect::<Vec<_>>().join(".").parse().ok()
}

/// The packages that use CUDA's libraries without depending on NVIDIA's wheels.
pub fn library_needs<'a>(
    packages: &'a [Package],
    catalog: &'a Catalog,
) -> Vec<(&'a Package, &'a LibraryNeeds)> {
    let needs_of = |package: &'a Package| {
        let release: Release = package.release().parse().ok()?;
        let is_it =
            |row: &&LibraryNeeds| row.package == package.name && row.versions.contains(&release);
        Some((package, catalog.builds.needs.iter().find(is_it)?))
    };
    packages.iter().filter_map(needs_of).collect()
}

/// A warning for each pair of these packages that is known not to work together.
pub fn conflicts(packages: &[Package], catalog: &Catalog) -> Vec<String> {
    let find = |name: &str, versions: &pep440_rs::VersionSpecifiers| {
        packages.iter().find(|package| {
            package.name == name
                && package.release().parse().is_ok_and(|release| versions.contains(&release))
        })
    };
    let warnings = catalog.builds.conflicts.iter().filter_map(|row| {
        let one = find(&row.package, &row.versions)?;
        let other = find(&row.other, &row.other_versions)?;
        Some(format!(
            "{} {} cannot use {} {}, which would be installed with it; require `{}`",
            one.name, one.version, other.name, other.version, row.fix
        ))
    });
    warnings.collect()
}

/// A package that is compiled on the pod has code for every GPU that it supports. No version means the newest.
fn describe_source_build(package: &Package, catalog: &Catalog) -> Option<Binary> {
    let release = package.release().parse::<Release>().ok();
    let floor = catalog.builds.floors.iter().find(|floor| {
        floor.names.has(&package.name)
            && release.as_ref().is_none_or(|release| floor.versions.contains(release))
    })?;
    let capabilities: std::collections::BTreeSet<Version> =
        catalog.gpus.all().filter_map(|gpu| gpu.capability).collect();
    let targets: Vec<String> =
        capabilities.range(floor.capability..).map(|gpu| format!("sm_{}", gpu.arch())).collect();
    let binary =
        describe(&package.name, Version::default(), targets.iter().map(String::as_str), catalog)
            .ok()?;
    Some(Binary { runtime: Runtime::None, ..binary })
}

/// The frameworks among these packages that cannot use a GPU, each as a program with no GPU code.
pub fn cpu_only_builds(packages: &[Package]) -> Vec<Binary> {
    let has_cuda_plugin = packages.iter().any(|package| {
        package.name.starts_with("jax-cuda")
            || package.name == "jaxlib" && package.version.contains("+cu")
    });
    let is_for_cpu = |package: &&Package| match package.name.as_str() {
        "torch" => package.variant().is_some_and(|variant| variant.starts_with("cpu")),
        "jax" => !has_cuda_plugin,
        "onnxruntime" => {
            !packages.iter().any(|other| other.name == "onnxruntime-gpu" || other.name == "torch")
        }
        name => name == "tensorflow-cpu",
    };
    let program = |package: &Package| Binary {
        path: format!("{} {}{CPU_ONLY}", package.name, package.release()),
        format: Format::Described,
        is_packaged: true,
        ..Binary::default()
    };
    packages.iter().filter(is_for_cpu).map(program).collect()
}

/// For a program of [`cpu_only_builds`]: what is wrong with it, and the fix.
pub fn explain_cpu_only(binary: &Binary) -> Option<(String, &'static str)> {
    let build =
        binary.path.strip_suffix(CPU_ONLY).filter(|_| binary.format == Format::Described)?;
    let fix = match build.split(' ').next()? {
        "jax" => "require `jax[cuda12]`",
        "onnxruntime" => "require `onnxruntime-gpu`",
        "torch" => "install torch from PyPI, or from one of PyTorch's CUDA indexes",
        _ => "require `tensorflow[and-cuda]`",
    };
    Some((format!("the requirements install a {build} for the CPU alone"), fix))
}

fn describe_build(
    name: &str,
    package: &str,
    cuda: Version,
    build: Option<&Build>,
    catalog: &Catalog,
) -> Binary {
    let targets = build.into_iter().flat_map(|build| build.targets.split(','));
    let binary =
        describe(name, cuda, targets, catalog).or_else(|_| describe(name, cuda, [], catalog));
    Binary { soname: catalog.builds.libraries.get(package).cloned(), ..binary.unwrap_or_default() }
}

/// Like [`judge`]. If a package such as PyTorch is the problem, the fix names a build that runs, since users
/// do not rebuild it.
pub fn judge_and_advise(
    program: &[Binary],
    device: &Device,
    host: Host,
    catalog: &Catalog,
) -> Verdict {
    let mut verdict = judge(program, device, host, &catalog.toolkits);
    if verdict.cause == Some(Cause::NoGpuCode)
        && let Some((reason, fix)) = program.iter().find_map(explain_cpu_only)
    {
        return Verdict {
            cause: Some(Cause::CpuOnlyBuild),
            reason,
            fix: Some(fix.into()),
            ..verdict
        };
    }
    let is_blamed = |binary: &&Binary| {
        verdict.outcome >= Outcome::Partly && verdict.reason.contains(&binary.path)
    };
    let Some(blamed) = program.iter().find(is_blamed) else { return verdict };
    let package = catalog.builds.libraries.iter().find(|(_, library)| *library == blamed.name());
    let instead = package.and_then(|(package, _)| {
        catalog.builds.of(package).find_map(|build| {
            let (install, &cuda) = build.install.as_ref().zip(build.cuda.first())?;
            let other = describe_build(install, package, cuda, Some(build), catalog);
            let image = build
                .image
                .as_ref()
                .map(|image| format!(", or --image {image} if they pin no other"))
                .unwrap_or_default();
            (judge(&[other], device, host, &catalog.toolkits).outcome == Outcome::Runs).then(|| {
                format!("use the CUDA {cuda} build: `{install}` in the requirements{image}")
            })
        })
    });
    if instead.is_some() || blamed.format == Format::Described && blamed.is_packaged {
        let driver = verdict.min_driver.map(|driver| format!("use driver {driver} or later, or "));
        let build = instead.unwrap_or_else(|| "use another build of it, or another GPU".into());
        verdict.fix = Some(driver.unwrap_or_default() + &build);
    }
    verdict
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::Driver;

    fn verdict(packages: &str, gpu: &str, driver: u32) -> Verdict {
        let catalog = Catalog::built_in();
        let packages: Vec<_> = packages
            .split(' ')
            .map(|pin| pin.split_once("==").unwrap())
            .map(|(name, version)| Package::new(name, version))
            .collect();
        let device = Device::of(&catalog.find_gpus(gpu).unwrap().gpus[0], &catalog.toolkits);
        let host = Host { driver: Some(Driver::newest_of(driver)), forward_compat: false };
        judge_and_advise(&of_packages(&packages, catalog), &device, host, catalog)
    }

    #[test]
    fn numpy_2_conflicts_only_with_a_torch_before_2_3() {
        for (torch, numpy, count) in
            [("2.2.2+cu121", "2.0.0", 1), ("2.3.0", "2.0.0", 0), ("2.1.2", "1.26.4", 0)]
        {
            let packages = [Package::new("torch", torch), Package::new("numpy", numpy)];
            assert_eq!(conflicts(&packages, Catalog::built_in()).len(), count, "{torch} {numpy}");
        }
    }

    #[test]
    fn a_package_is_judged_by_the_build_that_would_be_installed() {
        let cases = [
            ("torch==2.1.0+cu118", "RTX 5090", 580, "fails", "`torch==2.8.0`"),
            ("torch==2.1.0+cu118", "RTX 4090", 580, "runs", ""),
            ("torch==2.0.1", "H100", 580, "fails", "`torch==2.8.0`"),
            ("torch==2.7.1", "RTX 5090", 580, "fails", "CUDA 12.8"),
            ("torch==2.7.1+cu128", "RTX 5090", 580, "runs", ""),
            ("torch==2.8.0", "P100", 580, "fails", "`torch==2.7.1`"),
            ("torch==2.16.0", "V100", 580, "fails", "`torch==2.8.0`"),
            ("torch==2.16.0", "L40S", 570, "fails", "use driver 580"),
            ("torch==2.16.0", "L40S", 580, "runs", ""),
            ("torch==2.9.0 nvidia-cuda-runtime==13.0.48", "L40S", 570, "fails", "use driver 580"),
            ("torch==2.16.0+cu126", "L40S", 580, "unknown", "--deep"),
            ("torch==2.12.0+cu128", "L40S", 580, "unknown", "--deep"),
            ("torch==2.4.0 flash_attn==2.6.3", "T4", 580, "fails", "another GPU"),
            ("torch==2.4.0 flash-attn==", "V100", 580, "fails", "another GPU"),
            ("torch==2.4.0 flash-attn==1.0.9", "T4", 580, "runs", ""),
            ("torch==2.4.0 flash-attn==", "A100", 580, "runs", ""),
            ("onnxruntime-gpu==1.32.0", "L40S", 570, "fails", "use driver 580"),
            ("torch==2.16.0+cpu", "L40S", 580, "unknown", ""),
            ("torch==2.40.0", "L40S", 580, "unknown", "--deep"),
            ("torch==2.40.0", "L40S", 570, "fails", "use driver 580"),
            ("torch==2.8.0a0+cu129", "B200", 580, "unknown", "--deep"),
            ("other==1 nvidia_cuda_runtime==13.1.2", "L40S", 570, "fails", "use driver 580"),
            ("torch==2.8.0 jax-cuda13-plugin==0.9.0", "V100", 580, "fails", "another build"),
        ];
        for (packages, gpu, driver, outcome, fix) in cases {
            let found = verdict(packages, gpu, driver);
            assert_eq!(found.outcome.word(), outcome, "{packages} on {gpu}: {found:?}");
            assert!(
                found.fix.clone().unwrap_or_default().contains(fix),
                "{packages} on {gpu}: {found:?}"
            );
        }
    }
}
