//! Turns what a job starts and installs into the tools and libraries by which its image is chosen.

use super::Environment;
use super::base::{PYTORCH_LAYER, TORCH_PACKAGES, packages_of_layer};
use super::packages::Installed;
use crate::catalog::{Catalog, Image};
use crate::cuda::{Binary, Runtime};
use crate::protocol::Install;
use crate::resolve::builds::{describe, library_needs, of_packages};
use crate::resolve::{Needs, Package};
use crate::util::text;

/// Asking for this tool is how a job gets an image with PyTorch.
pub const PYTORCH_TOOL: &str = "torchrun";

/// The tools and libraries that a job asks its image to have, collected one need at a time.
pub struct ImageChoice<'a, 'p> {
    pub tools: Vec<String>,
    pub warnings: Vec<String>,
    programs: &'p [Binary],
    catalog: &'a Catalog,
}

fn best_image<'a>(
    tools: &[String],
    programs: &[Binary],
    catalog: &'a Catalog,
) -> Option<&'a Image> {
    Needs::of(programs, tools, false, catalog).suitable(catalog).first().copied()
}

impl<'a, 'p> ImageChoice<'a, 'p> {
    /// `tools` are those that the command itself names.
    pub fn new(tools: &[String], programs: &'p [Binary], catalog: &'a Catalog) -> Self {
        let tools = tools.iter().filter(|tool| *tool != PYTORCH_TOOL).cloned().collect();
        Self { tools, warnings: Vec::new(), programs, catalog }
    }

    /// Adds what the job starts and installs. `sees_image` is true if the job's Python is the image's own.
    pub fn add_needs(
        &mut self,
        job: &Environment,
        install: &Install,
        installed: &Installed,
        sees_image: bool,
    ) {
        let started = || job.trace.tools.keys().map(String::as_str);
        if job.starts_python()
            || !install.pythons.is_empty()
            || started().any(|tool| self.catalog.tools.python.contains_key(tool))
        {
            self.prefer(["python3"]);
        }
        self.prefer(started().filter(|tool| *tool != PYTORCH_TOOL));
        if install.setup.is_some() {
            self.prefer(["nvcc"]);
        }
        self.add_libraries_of_packages(installed);
        if sees_image && uses_torch_of_image(job, installed, self.catalog) {
            self.prefer([PYTORCH_TOOL]);
        }
        if !job.is_conda() {
            self.match_nvcc_to_torch(job, install, installed);
        }
    }

    pub fn image(&self) -> Option<&'a Image> {
        best_image(&self.tools, self.programs, self.catalog)
    }

    /// Asks for an image with `names`, unless no image would then suit the job. Returns whether it did.
    fn prefer<'b>(&mut self, names: impl IntoIterator<Item = &'b str>) -> bool {
        let is_new = |name: &&str| {
            self.catalog.images.any_provides(name) && !self.tools.iter().any(|tool| tool == name)
        };
        let new: Vec<String> = names.into_iter().filter(is_new).map(String::from).collect();
        let is_possible = new.is_empty()
            || best_image(&[&self.tools[..], &new].concat(), self.programs, self.catalog).is_some();
        if is_possible {
            self.tools.extend(new);
        }
        is_possible
    }

    fn add_libraries_of_packages(&mut self, installed: &Installed) {
        for (package, needs) in library_needs(&installed.packages, self.catalog) {
            let is_runtime = |other: &Package| {
                other.name.starts_with("nvidia-cuda-runtime")
                    && other.version.starts_with(&format!("{}.", needs.cuda.major))
            };
            if self.prefer(needs.libraries.iter()) || installed.packages.iter().any(is_runtime) {
                continue;
            }
            let libraries: Vec<String> = needs.libraries.iter().map(String::from).collect();
            let image = best_image(&libraries, &[], self.catalog)
                .map(|image| format!(", or --image {}", image.name));
            self.warnings.push(format!(
                "{} {} needs {}, which no default Python image has, so it would not use the GPU; use a newer release{}",
                package.name,
                package.release(),
                text::join(&libraries, " and "),
                image.unwrap_or_default()
            ));
        }
    }

    /// torch refuses to build an extension with an nvcc of another major release than its own.
    fn match_nvcc_to_torch(&mut self, job: &Environment, install: &Install, installed: &Installed) {
        let builds_packages = job.lists().iter().any(|list| list.sources().next().is_some())
            || installed.resolved.as_ref().is_some_and(|resolved| !resolved.from_source.is_empty());
        if !builds_packages && install.setup.is_none() && job.project.is_none() {
            return;
        }
        let code = of_packages(&installed.packages, self.catalog);
        let torch = code.iter().find(|binary| binary.path.starts_with("torch "));
        if let Some(cuda) = torch.and_then(|binary| self.catalog.toolkits.built_with(binary)) {
            let runtime = if cuda.major == 11 {
                "libcudart.so.11.0".into()
            } else {
                format!("libcudart.so.{}", cuda.major)
            };
            if !self.prefer([&*runtime]) && builds_packages {
                self.warnings.push(format!(
                    "torch is built with CUDA {cuda}, and no default image has that nvcc, so a package with CUDA source would not build; for one, name a CUDA {} `devel` image with --image",
                    cuda.major
                ));
            }
        }
    }
}

/// True if the job needs torch and does not install it, or if its `packages` accept the image's version.
fn uses_torch_of_image(job: &Environment, installed: &Installed, catalog: &Catalog) -> bool {
    if !TORCH_PACKAGES.iter().any(|name| installed.names.contains(*name)) {
        return job.needs_torch();
    } else if job.list.is_some() || job.trace.installs_torch() {
        return false;
    }
    let lists = job.lists();
    match installed.resolved {
        Some(_) => packages_of_layer(PYTORCH_LAYER, catalog)
            .iter()
            .any(|package| package.name == "torch" && installed.keeps(package, &lists)),
        None => lists.iter().flat_map(|list| &list.lines).all(|line| {
            line.is_any_version()
                || line.name.as_ref().is_some_and(|name| !TORCH_PACKAGES.contains(&name.as_str()))
        }),
    }
}

/// The program that nvcc will build on the pod, where the job names its targets.
pub fn compiled_on_pod(job: &Environment, catalog: &Catalog) -> Option<Binary> {
    let targets = job.trace.nvcc_targets.iter().map(String::as_str);
    let oldest_nvcc = catalog
        .images
        .images
        .iter()
        .filter(|image| !image.last_resort && catalog.images.provides(image, "nvcc"))
        .map(|image| image.cuda)
        .min()?;
    let binary = describe("what nvcc is told to build", oldest_nvcc, targets, catalog).ok()?;
    (!binary.modules.is_empty()).then_some(Binary { runtime: Runtime::None, ..binary })
}
