//! Resolves a job's packages, chooses its kind of image, and refuses a job that is certain to lack something.

use super::Environment;
use super::base::{Base, PYTORCH_LAYER, image_python, packages_of_layer};
use super::check::{self, PodPython, Problem};
use super::image_choice::{ImageChoice, compiled_on_pod};
use super::install_plan::{plan_project, plan_python};
use super::packages::Installed;
use crate::catalog::{Catalog, Image};
use crate::checks::setup::may_replace_torch;
use crate::cuda::{Binary, Version};
use crate::inspect::python::project::allows;
use crate::inspect::python::source::Certainty;
use crate::inspect::requirements::{Kind, Requirements};
use crate::job::Job;
use crate::job::prepare::Prepared;
use crate::job::software::{SeenImage, Survey};
use crate::resolve::Package;
use crate::util::{Failure, Result};

/// The Python, packages and image that were chosen for a job.
struct Choices<'a> {
    job: Environment,
    base: Base<'a>,
    /// The version that the `python` setting asks for.
    asked: Option<Version>,
    installed: Installed,
    /// The catalog image. `None` on the user's own image or machine, and if no image is suitable.
    image: Option<&'a Image>,
    /// True if the job's Python is the image's own, and so can import the image's packages.
    sees_image: bool,
    image_packages: Vec<Package>,
}

impl<'a> Survey<'a> {
    /// Resolves the job's packages, and records in `prepared` what its image must have and what is to be installed.
    pub(in crate::job) async fn complete_environment(
        &self,
        prepared: &mut Prepared,
        named_image: Option<&SeenImage>,
    ) -> Result<()> {
        let catalog = self.catalog;
        let force = prepared.job.wanted.force;
        let job = std::mem::take(&mut prepared.environment);
        let base = Base::of(named_image, !prepared.job.capabilities().runs_image, catalog);
        let asked = prepared.job.on_pod.install.pythons.first().copied();
        self.report(Vec::from_iter(python_conflict(&job, asked)), force)?;

        let installed = self.choose_packages(&job, asked, base, force).await?;
        let sees_image = !job.is_isolated()
            && (matches!(base, Base::Unknown(_)) || installed.python == image_python(catalog));
        let image = match base {
            Base::Default => self.choose_image(prepared, &job, &installed, sees_image),
            Base::Catalog(image) => Some(image),
            Base::Unknown(_) => None,
        };
        let layers: &[String] = image.filter(|_| sees_image).map_or(&[], |image| &image.layers);
        let image_packages: Vec<Package> =
            layers.iter().flat_map(|layer| packages_of_layer(layer, catalog)).collect();

        let mut pod_python = self.pod_python(&job, &installed, layers, &image_packages).await;
        pod_python.is_complete &= image.is_some()
            && !prepared.job.on_pod.install.apt.iter().any(|name| name.starts_with("python3-"));
        pod_python.python = pod_python.python.filter(|_| image.is_some() || asked.is_some());

        let choices = Choices { job, base, asked, installed, image, sees_image, image_packages };
        let problems = choices.plan_and_check(&mut prepared.job, &pod_python, catalog);
        self.report(problems, force)?;
        self.add_gpu_code(prepared, &choices, named_image).await
    }

    /// Chooses a catalog image, and records the tools by which each pod's image will be chosen.
    fn choose_image(
        &self,
        prepared: &mut Prepared,
        job: &Environment,
        installed: &Installed,
        sees_image: bool,
    ) -> Option<&'a Image> {
        let mut choice =
            ImageChoice::new(&prepared.job.wanted.tools, &prepared.binaries, self.catalog);
        choice.add_needs(job, &prepared.job.on_pod.install, installed, sees_image);
        for warning in &choice.warnings {
            (self.warn)(warning);
        }
        let image = choice.image();
        prepared.job.wanted.tools = choice.tools;
        image
    }

    /// Adds the GPU code of the image, of the packages and of builds on the pod to the code that decides the plan.
    async fn add_gpu_code(
        &self,
        prepared: &mut Prepared,
        choices: &Choices<'_>,
        named_image: Option<&SeenImage>,
    ) -> Result<()> {
        let Choices { job, installed, image_packages, .. } = choices;
        let uses_image = choices.uses_code_of_image(prepared, named_image);
        let torch = named_image
            .and_then(|image| image.facts.torch.as_ref())
            .or(image_packages.iter().find(|package| package.name == "torch"));
        let image_code = named_image.and_then(|image| image.code.clone()).filter(|_| uses_image);
        let mut code =
            self.code_of(installed, &job.lists(), torch.filter(|_| uses_image), image_code).await?;
        code.extend(compiled_on_pod(job, self.catalog));
        prepared.job.software = code.into_iter().map(Binary::condensed).collect();
        prepared.binaries.extend(prepared.job.software.clone());
        Ok(())
    }

    /// Chooses the job's Python version, and resolves its packages for that version.
    async fn choose_packages(
        &self,
        job: &Environment,
        asked: Option<Version>,
        base: Base<'_>,
        force: bool,
    ) -> Result<Installed> {
        let lists = job.lists();
        let pythons = job.pythons(asked, base);
        let usual = image_python(self.catalog);
        let kept = packages_to_keep(job, base, pythons[0], self.catalog);
        let is_guessed = match base {
            Base::Unknown(image) => {
                asked.is_none()
                    && !job.is_isolated()
                    && image.is_none_or(|image| image.facts.python.is_none())
            }
            _ => false,
        };
        let installed = self.resolve(&lists, &pythons, is_guessed || force, &kept).await?;
        let is_only_in_image = |module: &str| {
            let import = job.imports.external.get(module);
            import.is_some_and(|import| import.certainty == Certainty::Certain)
                && !check::is_provided_by(module, &installed.names, self.catalog)
        };
        let mut incidental =
            self.catalog.python.layers.values().flat_map(|layer| layer.incidental.iter());
        let relies_on_image = !matches!(base, Base::Unknown(_))
            && !job.is_isolated()
            && (job.needs_torch() && !installed.names.contains("torch")
                || job.pinned_python.is_some() && incidental.any(is_only_in_image));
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
                    "the job gets Python {usual} with the image's packages, and not the {pinned} of .python-version; to use {pinned}, list all that it imports under `packages`"
                ));
            }
            self.describe(&with_usual, &lists, usual);
            return Ok(with_usual);
        }
        self.describe(&installed, &lists, pythons[0]);
        Ok(installed)
    }

    /// Works out which modules the pod's Python will have.
    async fn pod_python(
        &self,
        job: &Environment,
        installed: &Installed,
        layers: &[String],
        image_packages: &[Package],
    ) -> PodPython {
        let layers = || layers.iter().filter_map(|layer| self.catalog.python.layers.get(layer));
        let is_known = |name: &String| self.catalog.python.from_source.contains_key(name);
        let is_conda = job.is_conda();
        let mut pod_python = PodPython {
            has_unread_packages: installed.resolved.as_ref().is_some_and(|resolved| {
                resolved.has_unknown_sources || !resolved.from_source.iter().all(is_known)
            }),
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
            is_complete: are_all_packages_known(job, installed, self.catalog),
        };
        for list in job.lists() {
            pod_python.modules.extend(modules_of_local_packages(list));
        }
        let seems_to_lack_a_module = check::unmet(job, &pod_python, self.catalog)
            .iter()
            .any(|import| import.certainty == Certainty::Certain);
        if let Some(resolved) = installed
            .resolved
            .as_ref()
            .filter(|_| seems_to_lack_a_module && !job.trace.has_own_environment)
        {
            let (modules, is_complete) = self.modules_of(resolved).await;
            pod_python.modules.extend(modules);
            pod_python.is_complete &= is_complete;
        }
        pod_python
    }

    /// Fails with the first problem that is certain, and warns of the others. With `force`, it only warns.
    fn report(&self, mut problems: Vec<Problem>, force: bool) -> Result<()> {
        let refusal = problems
            .iter()
            .position(|problem| problem.is_certain && !force)
            .map(|at| problems.remove(at));
        for Problem { failure, .. } in problems {
            (self.warn)(&format!("{}; {}", failure.message, failure.next));
        }
        refusal.map_or(Ok(()), |problem| Err(problem.failure))
    }
}

impl Choices<'_> {
    /// Records what the pod must install. Returns what the job would still lack.
    fn plan_and_check(
        &self,
        stored: &mut Job,
        pod_python: &PodPython,
        catalog: &Catalog,
    ) -> Vec<Problem> {
        let Self { job, installed, .. } = self;
        let capabilities = stored.capabilities();
        let install = &mut stored.on_pod.install;
        let mut problems = Vec::new();
        if self.image.is_some() || job.has_project_as_list() {
            problems.extend(plan_project(job, install, pod_python, catalog));
        }
        if let Some(image) = self.image {
            plan_python(job, install, installed, pod_python, &self.image_packages, catalog);
            problems.extend(check::against_image(
                job,
                image,
                pod_python,
                stored.mount.is_some(),
                catalog,
            ));
            problems.extend(check::tools(job, install, image, pod_python, catalog));
            problems.extend(check::imports(job, install, pod_python, catalog));
        } else if job.is_isolated()
            && self.asked.is_none()
            && installed.python != job.pythons(None, self.base)[0]
        {
            install.pythons = vec![installed.python];
        }
        let in_files = check::own_files(job, install);
        for problem in in_files.into_iter().chain(check::mistakes(job, self.image.is_some())) {
            // The user's own machine may have what seems to be missing.
            problems.push(Problem {
                is_certain: problem.is_certain && capabilities.runs_image,
                ..problem
            });
        }
        if capabilities.is_rented {
            problems.extend(check::gpus(job, stored.wanted.count));
        }
        problems
    }

    /// Whether the job is known to run the GPU code that its image has, such as the image's torch.
    fn uses_code_of_image(&self, prepared: &Prepared, named_image: Option<&SeenImage>) -> bool {
        let on_pod = &prepared.job.on_pod;
        let is_default_image = matches!(self.base, Base::Default);
        // A program that has its own kernels does not use whatever else the image has.
        let is_self_contained =
            !on_pod.uses_python && prepared.binaries.iter().any(Binary::uses_cuda);
        let is_replaced = on_pod.command.as_deref().is_some_and(may_replace_torch)
            && !is_default_image
            || self.job.trace.installs_torch();
        let is_unsure =
            is_default_image && self.installed.resolved.is_none() && self.job.list.is_some();
        let has_same_python = self.asked.is_none()
            || self.image.is_some()
            || named_image.and_then(|image| image.facts.python) == self.asked;
        self.sees_image && !is_self_contained && !is_replaced && !is_unsure && has_same_python
    }
}

/// A `python` setting that the project's requires-python does not allow.
fn python_conflict(job: &Environment, asked: Option<Version>) -> Option<Problem> {
    let asked = asked?;
    let required = job.requires_python().filter(|required| !allows(required, asked))?;
    let failure = Failure::input(
        format!("the project requires Python {required}, and the job asks for {asked}"),
        "change `python`, or leave it out",
    );
    Some(Problem { failure, is_certain: job.project.is_some() && job.list.is_some() })
}

/// The image's packages, whose versions the resolver should keep if it can.
fn packages_to_keep(
    job: &Environment,
    base: Base,
    python: Version,
    catalog: &Catalog,
) -> Vec<Package> {
    match base {
        _ if job.is_isolated() => Vec::new(),
        // A requirements file gets the torch that pip would choose. `packages` use the image's torch if they can.
        Base::Default if job.list.is_none() && python == image_python(catalog) => {
            packages_of_layer(PYTORCH_LAYER, catalog)
        }
        Base::Default => Vec::new(),
        Base::Catalog(image) => {
            image.layers.iter().flat_map(|layer| packages_of_layer(layer, catalog)).collect()
        }
        Base::Unknown(image) => {
            image.and_then(|image| image.facts.torch.clone()).into_iter().collect()
        }
    }
}

/// Whether we know every package that the job's lists will install.
fn are_all_packages_known(job: &Environment, installed: &Installed, catalog: &Catalog) -> bool {
    if job.is_conda() {
        return false;
    }
    let Some(resolved) = &installed.resolved else {
        let is_plain =
            |list: &&Requirements| list.kind == Kind::Text && list.sources().next().is_none();
        return installed.names.is_empty() && job.lists().iter().all(is_plain);
    };
    // A lock file lists the dependencies of source packages too.
    let is_only_a_lock =
        job.packages.is_none() && job.list.as_ref().is_some_and(|list| list.kind == Kind::Lock);
    let is_known = |name: &String| catalog.python.from_source.contains_key(name);
    is_only_a_lock || !resolved.has_unknown_sources && resolved.from_source.iter().all(is_known)
}

/// The names at the top of each local package that a list installs. Any of them may be a module.
fn modules_of_local_packages(list: &Requirements) -> Vec<String> {
    let paths = list
        .sources()
        .filter_map(|line| line.path.as_ref())
        .chain(list.local_packages.iter().map(|(_, path)| path));
    paths
        .map(|path| list.folder().join(path))
        .flat_map(|folder| [folder.join("src"), folder])
        .flat_map(|folder| std::fs::read_dir(folder).into_iter().flatten().flatten())
        .map(|entry| entry.file_name().to_string_lossy().trim_end_matches(".py").to_owned())
        .collect()
}
