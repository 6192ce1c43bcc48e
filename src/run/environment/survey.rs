//! Chooses a job's Python and its kind of image, and refuses a job whose needs are certain not to be met.

use super::Environment;
use super::check::{self, Gap, Supply};
use super::packages::{Installed, pythons_allowed_by};
use crate::agent::protocol::{ImagePython, Install, OwnProject};
use crate::basics::{Exit, Failure, Result, text};
use crate::catalog::{Catalog, Image};
use crate::cuda::{Binary, Version};
use crate::inspect::python::project::allows;
use crate::inspect::python::source::Certainty;
use crate::inspect::requirements::Kind;
use crate::resolve::builds::{describe, library_needs};
use crate::resolve::{Needs, Package};
use crate::run::prepare::Prepared;
use crate::run::software::{SeenImage, Survey};

const PYTORCH_LAYER: &str = "pytorch";
/// Asking for this tool is how a job gets an image with that layer.
pub const PYTORCH_TOOL: &str = "torchrun";

/// Where a job runs, as far as we know what is installed there.
#[derive(Clone, Copy)]
enum Base<'a> {
    /// A catalog image that is still to be chosen.
    Open,
    Catalog(&'a Image),
    /// The user's own image or machine.
    Unknown(Option<&'a SeenImage>),
}

/// The packages that a layer of the catalog's images has.
fn packages_of_layer(layer: &str, catalog: &Catalog) -> Vec<Package> {
    let pins = catalog.python.layers.get(layer).into_iter().flat_map(|layer| layer.packages.iter());
    pins.filter_map(|pin| pin.split_once("=="))
        .map(|(name, version)| Package::new(name, version))
        .collect()
}

fn image_python(catalog: &Catalog) -> Version {
    catalog.python.layers.values().find_map(|layer| layer.python).unwrap_or(Version::new(3, 12))
}

/// The catalog images that have these tools and what the programs need, the best first.
fn suitable<'a>(tools: &[String], programs: &[Binary], catalog: &'a Catalog) -> Vec<&'a Image> {
    Needs::of(programs, tools, false, catalog).suitable(catalog)
}

/// Asks for an image with `names`, unless no image would then suit the job. Returns whether it did.
fn prefer<'a>(
    prepared: &mut Prepared,
    names: impl IntoIterator<Item = &'a str>,
    catalog: &Catalog,
) -> bool {
    let mut tools = prepared.job.wanted.tools.clone();
    let new = names.into_iter().filter(|name| {
        catalog.images.any_provides(name)
            && !prepared.job.wanted.tools.iter().any(|tool| tool == name)
    });
    tools.extend(new.map(String::from));
    let is_possible = tools.len() == prepared.job.wanted.tools.len()
        || !suitable(&tools, &prepared.binaries, catalog).is_empty();
    if is_possible {
        prepared.job.wanted.tools = tools;
    }
    is_possible
}

impl Environment {
    fn requires_python(&self) -> Option<&pep440_rs::VersionSpecifiers> {
        let of_project =
            self.project.as_ref().and_then(|project| project.facts.requires_python.as_ref());
        self.list
            .as_ref()
            .and_then(|list| list.python.as_ref())
            .or(of_project.filter(|_| self.starts_python()))
    }

    fn starts_python(&self) -> bool {
        !self.trace.python.is_empty()
            || self
                .trace
                .tools
                .keys()
                .any(|tool| tool.starts_with("python") || tool.starts_with("pip"))
    }

    /// The versions that the job could run with, the preferred one first.
    fn pythons(&self, asked: Option<Version>, base: Base) -> Vec<Version> {
        let implied = match (self.list.as_ref().and_then(|list| list.conda.as_ref()), base) {
            (Some(conda), _) => conda.python(),
            (None, Base::Unknown(image)) if !self.is_isolated() => {
                image.and_then(|image| image.facts.python)
            }
            _ => self.pinned_python,
        };
        let mut allowed = pythons_allowed_by(self.requires_python());
        if matches!(base, Base::Unknown(_)) && !self.is_isolated() {
            // Another Python would not see the packages that are there.
            allowed.truncate(1);
        }
        asked.or(implied).map_or(allowed, |python| vec![python])
    }

    /// The job uses one of the modules of a PyTorch image, and does not install torch by itself.
    fn needs_torch(&self) -> bool {
        let least =
            if self.lists().is_empty() { Certainty::Optional } else { Certainty::Conditional };
        let is_imported = |module: &&str| {
            self.imports.external.get(*module).is_some_and(|import| import.certainty >= least)
        };
        let is_used = ["torch", "torchvision", "torchaudio"].iter().any(is_imported)
            || self.trace.tools.contains_key(PYTORCH_TOOL);
        is_used
            && !self.trace.has_own_environment
            && !self.trace.installs_torch()
            && !self.is_isolated()
    }
}

impl Survey<'_> {
    /// Resolves the job's packages, and records in `prepared` what its image must have and what is to be installed.
    pub(in crate::run) async fn complete_environment(
        &self,
        prepared: &mut Prepared,
        image: Option<&SeenImage>,
    ) -> Result<()> {
        let catalog = self.catalog;
        let job = std::mem::take(&mut prepared.environment);
        let in_catalog = |seen: &SeenImage| {
            catalog
                .images
                .images
                .iter()
                .find(|image| Some(&*image.name) == seen.facts.name.split('@').next())
        };
        let base = match image {
            Some(seen) => in_catalog(seen).map_or(Base::Unknown(image), Base::Catalog),
            None if prepared.job.own.is_some() => Base::Unknown(None),
            None => Base::Open,
        };
        let asked = prepared.job.on_pod.install.pythons.first().copied();
        if let Some((asked, required)) =
            asked.zip(job.requires_python()).filter(|(asked, required)| !allows(required, *asked))
        {
            let failure = Failure::input(
                format!("the project requires Python {required}, and the job asks for {asked}"),
                "change `python`, or leave it out",
            );
            self.report(
                vec![Gap { failure, is_certain: job.project.is_some() && job.list.is_some() }],
                prepared.job.wanted.force,
            )?;
        }

        let installed = self.choose_packages(&job, asked, base, prepared.job.wanted.force).await?;
        let sees_image = !job.is_isolated()
            && (matches!(base, Base::Unknown(_)) || installed.python == image_python(catalog));
        let chosen = match base {
            Base::Open => {
                self.ask_for_image(prepared, &job, &installed, sees_image);
                suitable(&prepared.job.wanted.tools, &prepared.binaries, catalog).first().copied()
            }
            Base::Catalog(image) => Some(image),
            Base::Unknown(_) => None,
        };
        let layers: &[String] = chosen.filter(|_| sees_image).map_or(&[], |image| &image.layers);
        let image_packages: Vec<Package> =
            layers.iter().flat_map(|layer| packages_of_layer(layer, catalog)).collect();

        let mut supply = self.supply(&job, &installed, layers, &image_packages).await;
        supply.is_complete &= chosen.is_some()
            && !prepared.job.on_pod.install.apt.iter().any(|name| name.starts_with("python3-"));
        supply.python = supply.python.filter(|_| chosen.is_some() || asked.is_some());
        let install = &mut prepared.job.on_pod.install;
        let mut gaps = Vec::new();
        if chosen.is_some()
            || job.list.as_ref().is_some_and(|list| matches!(list.kind, Kind::Project | Kind::Lock))
        {
            gaps.extend(plan_project(&job, install, &supply, catalog));
        }
        if let Some(image) = chosen {
            plan_python(&job, install, &installed, &supply, &image_packages, catalog);
            gaps.extend(check::tools(&job, install, image, &supply, catalog));
            gaps.extend(check::imports(&job, install, &supply, catalog));
        } else if job.is_isolated()
            && asked.is_none()
            && installed.python != job.pythons(None, base)[0]
        {
            install.pythons = vec![installed.python];
        }
        gaps.extend(
            check::own_files(&job, install)
                .into_iter()
                .map(|gap| Gap { is_certain: gap.is_certain && prepared.job.own.is_none(), ..gap }),
        );
        self.report(gaps, prepared.job.wanted.force)?;

        // A program that brings its own kernels does not use whatever else the image has.
        let is_self_contained =
            !prepared.job.on_pod.uses_python && prepared.binaries.iter().any(Binary::uses_cuda);
        let is_replaced = prepared
            .job
            .on_pod
            .command
            .as_deref()
            .is_some_and(crate::validate::setup::may_replace_torch)
            && !matches!(base, Base::Open)
            || job.trace.installs_torch();
        let is_unsure =
            matches!(base, Base::Open) && installed.resolved.is_none() && job.list.is_some();
        let uses_image = sees_image
            && !is_self_contained
            && !is_replaced
            && !is_unsure
            && (asked.is_none()
                || chosen.is_some()
                || image.and_then(|image| image.facts.python) == asked);
        let torch = image
            .and_then(|image| image.facts.torch.as_ref())
            .or(image_packages.iter().find(|package| package.name == "torch"));
        let image_code = image.and_then(|image| image.code.clone()).filter(|_| uses_image);
        let mut code = self
            .code_of(&installed, &job.lists(), torch.filter(|_| uses_image), image_code)
            .await?;
        code.extend(compiled_on_pod(&job, catalog));
        prepared.job.software = code.into_iter().map(Binary::condensed).collect();
        prepared.binaries.extend(prepared.job.software.clone());
        Ok(())
    }

    async fn choose_packages(
        &self,
        job: &Environment,
        asked: Option<Version>,
        base: Base<'_>,
        force: bool,
    ) -> Result<Installed> {
        let (lists, pythons) = (job.lists(), job.pythons(asked, base));
        let usual = image_python(self.catalog);
        let kept = match base {
            _ if job.is_isolated() => Vec::new(),
            // A list gets the torch that pip would give it, and `packages` take the image's where they can.
            Base::Open if job.list.is_none() && pythons[0] == usual => {
                packages_of_layer(PYTORCH_LAYER, self.catalog)
            }
            Base::Open => Vec::new(),
            Base::Catalog(image) => image
                .layers
                .iter()
                .flat_map(|layer| packages_of_layer(layer, self.catalog))
                .collect(),
            Base::Unknown(image) => {
                image.and_then(|image| image.facts.torch.clone()).into_iter().collect()
            }
        };
        let is_guessed = match base {
            Base::Unknown(image) => {
                asked.is_none()
                    && !job.is_isolated()
                    && image.is_none_or(|image| image.facts.python.is_none())
            }
            _ => false,
        };
        let installed = self.resolve(&lists, &pythons, is_guessed || force, &kept).await?;
        let relies_on_image = !matches!(base, Base::Unknown(_))
            && job.needs_torch()
            && !installed.names.contains("torch");
        let may_use_usual =
            asked.is_none() && job.requires_python().is_none_or(|required| allows(required, usual));
        if relies_on_image
            && may_use_usual
            && installed.python != usual
            && (installed.resolved.is_some() || lists.is_empty())
            && let Ok(with_usual) = self.resolve(&lists, &[usual], false, &kept).await
        {
            if let Some(pinned) = job.pinned_python {
                (self.warn)(&format!(
                    "the job gets Python {usual} with the image's torch, and not the {pinned} of .python-version; add torch to `packages` to use {pinned}"
                ));
            }
            self.describe(&with_usual, &lists, usual);
            return Ok(with_usual);
        }
        self.describe(&installed, &lists, pythons[0]);
        Ok(installed)
    }

    /// Adds to the tools and libraries by which the image is chosen.
    fn ask_for_image(
        &self,
        prepared: &mut Prepared,
        job: &Environment,
        installed: &Installed,
        sees_image: bool,
    ) {
        let catalog = self.catalog;
        let tools = &mut prepared.job.wanted.tools;
        tools.retain(|tool| tool != PYTORCH_TOOL);
        let is_python_tool = |tool: &String| catalog.tools.python.contains_key(tool);
        let uses_python = job.starts_python()
            || job.trace.tools.keys().any(is_python_tool)
            || !prepared.job.on_pod.install.pythons.is_empty();
        prefer(prepared, uses_python.then_some("python3"), catalog);
        prefer(
            prepared,
            job.trace.tools.keys().map(String::as_str).filter(|tool| *tool != PYTORCH_TOOL),
            catalog,
        );
        prefer(prepared, prepared.job.on_pod.install.setup.as_ref().map(|_| "nvcc"), catalog);

        for (package, needs) in library_needs(&installed.packages, catalog) {
            let is_runtime = |other: &Package| {
                other.name.starts_with("nvidia-cuda-runtime")
                    && other.version.starts_with(&format!("{}.", needs.cuda.major))
            };
            if !prefer(prepared, needs.libraries.iter(), catalog)
                && !installed.packages.iter().any(is_runtime)
            {
                let libraries: Vec<String> = needs.libraries.iter().map(String::from).collect();
                let image = suitable(&libraries, &[], catalog)
                    .first()
                    .map(|image| format!(", or --image {}", image.name));
                (self.warn)(&format!(
                    "{} {} needs {}, which no image with Python has, so it would not use the GPU; use a newer release{}",
                    package.name,
                    package.release(),
                    text::join(needs.libraries.iter(), " and "),
                    image.unwrap_or_default()
                ));
            }
        }

        let torch = packages_of_layer(PYTORCH_LAYER, catalog)
            .into_iter()
            .find(|package| package.name == "torch");
        let takes_any_torch = job.packages.iter().flat_map(|list| &list.lines).all(|line| {
            line.is_any_version()
                || line.name.as_ref().is_some_and(|name| !name.starts_with("torch"))
        });
        let is_kept = job.list.is_none()
            && !job.trace.installs_torch()
            && match installed.resolved {
                Some(_) => torch.is_some_and(|torch| installed.keeps(&torch, &job.lists())),
                None => takes_any_torch && installed.names.contains("torch"),
            };
        let brings_torch = ["torch", "torchvision", "torchaudio"]
            .iter()
            .any(|name| installed.names.contains(*name));
        if sees_image && (is_kept || job.needs_torch() && !brings_torch) {
            prefer(prepared, [PYTORCH_TOOL], catalog);
        }

        // torch refuses to build an extension with an nvcc of another major release than its own.
        let builds = prepared.job.on_pod.install.setup.is_some()
            || job.project.is_some()
            || job.lists().iter().any(|list| list.sources().next().is_some())
            || installed.resolved.as_ref().is_some_and(|resolved| !resolved.from_source.is_empty());
        let code = crate::resolve::builds::of_packages(&installed.packages, catalog);
        let of_torch = code
            .iter()
            .find(|binary| binary.path.starts_with("torch "))
            .and_then(|binary| catalog.toolkits.built_with(binary));
        if let Some(cuda) =
            of_torch.filter(|_| builds && job.list.as_ref().is_none_or(|list| list.conda.is_none()))
        {
            prefer(prepared, [&*format!("libcudart.so.{}", cuda.major)], catalog);
        }
    }

    async fn supply(
        &self,
        job: &Environment,
        installed: &Installed,
        layers: &[String],
        image_packages: &[Package],
    ) -> Supply {
        let layers = || layers.iter().filter_map(|layer| self.catalog.python.layers.get(layer));
        let is_known = |name: &String| self.catalog.python.from_source.contains_key(name);
        let is_conda = job.list.as_ref().is_some_and(|list| list.conda.is_some());
        let mut supply = Supply {
            python: Some(installed.python).filter(|_| !is_conda),
            packages: installed
                .names
                .iter()
                .cloned()
                .chain(image_packages.iter().map(|package| package.name.clone()))
                .collect(),
            modules: layers().flat_map(|layer| layer.modules.iter()).map(String::from).collect(),
            incidental: layers()
                .flat_map(|layer| layer.incidental.iter())
                .map(String::from)
                .collect(),
            is_complete: !is_conda
                && match &installed.resolved {
                    Some(resolved) => {
                        !resolved.has_unknown_sources && resolved.from_source.iter().all(is_known)
                    }
                    None => {
                        installed.names.is_empty()
                            && job.lists().iter().all(|list| {
                                list.kind == Kind::Text && list.sources().next().is_none()
                            })
                    }
                },
        };
        for list in job.lists() {
            let paths = list
                .sources()
                .filter_map(|line| line.path.as_ref())
                .chain(list.local_packages.iter().map(|(_, path)| path));
            let folders = paths
                .map(|path| list.folder().join(path))
                .flat_map(|folder| [folder.join("src"), folder]);
            let entries = folders
                .flat_map(|folder| std::fs::read_dir(folder).into_iter().flatten().flatten());
            supply.modules.extend(entries.map(|entry| {
                entry.file_name().to_string_lossy().trim_end_matches(".py").to_owned()
            }));
        }
        let has_doubt = check::unmet(job, &supply, self.catalog)
            .iter()
            .any(|import| import.certainty == Certainty::Certain);
        if let Some(resolved) =
            installed.resolved.as_ref().filter(|_| has_doubt && !job.trace.has_own_environment)
        {
            let (modules, is_complete) = self.modules_of(resolved).await;
            supply.modules.extend(modules);
            supply.is_complete &= is_complete;
        }
        supply
    }

    /// Refuses for the first gap that is certain, and warns of the others.
    fn report(&self, mut gaps: Vec<Gap>, force: bool) -> Result<()> {
        let refusal =
            gaps.iter().position(|gap| gap.is_certain && !force).map(|at| gaps.remove(at));
        for Gap { failure, .. } in gaps {
            (self.warn)(&format!("{}; {}", failure.message, failure.next));
        }
        refusal.map_or(Ok(()), |gap| Err(Failure { exit: Exit::BadInput, ..gap.failure }))
    }
}

/// Decides whether the job's own project is installed.
fn plan_project(
    job: &Environment,
    install: &mut Install,
    supply: &Supply,
    catalog: &Catalog,
) -> Option<Gap> {
    let project = job.project.as_ref()?;
    let is_this_folder = |path: &std::path::PathBuf| {
        path.components().all(|part| part == std::path::Component::CurDir)
    };
    let is_listed = job
        .lists()
        .iter()
        .flat_map(|list| list.sources())
        .filter_map(|line| line.path.as_ref())
        .any(is_this_folder);
    if is_listed
        || job.trace.has_own_environment
        || job.trace.installed.iter().any(|word| word == "." || word.starts_with(".["))
    {
        return None;
    }
    let is_needed = match check::project(job, supply, catalog) {
        Ok(is_needed) => is_needed,
        Err(gap) => return Some(gap),
    };
    let is_the_list =
        job.list.as_ref().is_some_and(|list| matches!(list.kind, Kind::Project | Kind::Lock));
    if is_needed || is_the_list && project.is_uploaded && project.facts.is_package {
        install.project = Some(OwnProject { folder: project.folder.clone(), is_needed });
    }
    None
}

/// Records which Python a catalog image must supply, and what a rehearsal may take from this machine in its place.
fn plan_python(
    job: &Environment,
    install: &mut Install,
    installed: &Installed,
    supply: &Supply,
    image_packages: &[Package],
    catalog: &Catalog,
) {
    let is_conda = job.list.as_ref().is_some_and(|list| list.conda.is_some());
    let uses_python =
        job.starts_python() && !job.trace.has_own_environment || !job.lists().is_empty();
    if is_conda || !uses_python && install.pythons.is_empty() {
        return;
    }
    if installed.python != image_python(catalog) || job.pinned_python == Some(installed.python) {
        install.pythons = vec![installed.python];
    } else if install.pythons.is_empty() && job.requires_python().is_some() {
        install.pythons = pythons_allowed_by(job.requires_python());
    }
    let imported = |module: &&String| {
        job.imports
            .external
            .get(*module)
            .is_some_and(|import| import.certainty > Certainty::Optional)
    };
    let of_layers = catalog.python.layers.values().flat_map(|layer| layer.modules.iter());
    let modules: Vec<String> = of_layers
        .filter(|module| supply.modules.contains(*module))
        .map(String::from)
        .chain(supply.incidental.iter().filter(imported).cloned())
        .collect();
    let requirement = |module: &String| {
        let name = catalog.python.requirement_for(module);
        let pin = image_packages.iter().find(|package| package.name == name);
        (module.clone(), pin.map_or(name, |pin| format!("{}=={}", pin.name, pin.release())))
    };
    let is_needed = |module: &&String| {
        (imported(module) || *module == "torch" && job.trace.tools.contains_key(PYTORCH_TOOL))
            && !check::is_provided_by(module, &installed.names, catalog)
    };
    install.image = Some(ImagePython {
        needed: modules.iter().filter(is_needed).map(requirement).collect(),
        modules,
    });
}

/// The program that nvcc will build on the pod, where the job names its targets.
fn compiled_on_pod(job: &Environment, catalog: &Catalog) -> Option<Binary> {
    let targets = job.trace.nvcc_targets.iter().map(String::as_str);
    let oldest_nvcc = catalog
        .images
        .images
        .iter()
        .filter(|image| !image.last_resort && catalog.images.provides(image, "nvcc"))
        .map(|image| image.cuda)
        .min()?;
    let binary = describe("what nvcc is told to build", oldest_nvcc, targets, catalog).ok()?;
    (!binary.modules.is_empty()).then_some(Binary { runtime: crate::cuda::Runtime::None, ..binary })
}
