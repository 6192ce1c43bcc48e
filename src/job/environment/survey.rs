//! Resolves a job's packages, chooses its kind of image, and refuses a job whose needs are certain not to be met.

use super::Environment;
use super::base::{Base, PYTORCH_LAYER, image_python, packages_of_layer};
use super::check::{self, Gap, Supply};
use super::image_choice::{ImageChoice, compiled_on_pod};
use super::install_plan::{plan_project, plan_python};
use super::packages::Installed;
use crate::checks::setup::may_replace_torch;
use crate::cuda::{Binary, Version};
use crate::inspect::python::project::allows;
use crate::inspect::python::source::Certainty;
use crate::inspect::requirements::Kind;
use crate::job::prepare::Prepared;
use crate::job::software::{SeenImage, Survey};
use crate::resolve::Package;
use crate::util::{Failure, Result};

impl Survey<'_> {
    /// Resolves the job's packages, and records in `prepared` what its image must have and what is to be installed.
    pub(in crate::job) async fn complete_environment(
        &self,
        prepared: &mut Prepared,
        image: Option<&SeenImage>,
    ) -> Result<()> {
        let catalog = self.catalog;
        let job = std::mem::take(&mut prepared.environment);
        let base = Base::of(image, !prepared.job.capabilities().runs_image, catalog);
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
                let mut choice =
                    ImageChoice::new(&prepared.job.wanted.tools, &prepared.binaries, catalog);
                choice.add_needs(&job, &prepared.job.on_pod.install, &installed, sees_image);
                choice.warnings.iter().for_each(|warning| (self.warn)(warning));
                let image = choice.image();
                prepared.job.wanted.tools = choice.tools;
                image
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
        if chosen.is_some() || job.has_project_as_list() {
            gaps.extend(plan_project(&job, install, &supply, catalog));
        }
        if let Some(image) = chosen {
            plan_python(&job, install, &installed, &supply, &image_packages, catalog);
            gaps.extend(check::against_image(
                &job,
                image,
                &supply,
                prepared.job.mount.is_some(),
                catalog,
            ));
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
                .chain(check::mistakes(&job, chosen.is_some()))
                .map(|gap| Gap {
                    is_certain: gap.is_certain && prepared.job.capabilities().runs_image,
                    ..gap
                }),
        );
        gaps.extend(
            check::gpus(&job, prepared.job.wanted.count)
                .filter(|_| prepared.job.capabilities().is_rented),
        );
        self.report(gaps, prepared.job.wanted.force)?;

        // A program that brings its own kernels does not use whatever else the image has.
        let is_self_contained =
            !prepared.job.on_pod.uses_python && prepared.binaries.iter().any(Binary::uses_cuda);
        let is_replaced = prepared.job.on_pod.command.as_deref().is_some_and(may_replace_torch)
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

    async fn supply(
        &self,
        job: &Environment,
        installed: &Installed,
        layers: &[String],
        image_packages: &[Package],
    ) -> Supply {
        let layers = || layers.iter().filter_map(|layer| self.catalog.python.layers.get(layer));
        let is_known = |name: &String| self.catalog.python.from_source.contains_key(name);
        let is_conda = job.is_conda();
        // A lock lists the dependencies of source packages too.
        let is_only_a_lock =
            job.packages.is_none() && job.list.as_ref().is_some_and(|list| list.kind == Kind::Lock);
        let mut supply = Supply {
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
            is_complete: !is_conda
                && match &installed.resolved {
                    Some(resolved) => {
                        is_only_a_lock
                            || !resolved.has_unknown_sources
                                && resolved.from_source.iter().all(is_known)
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
        refusal.map_or(Ok(()), |gap| Err(gap.failure))
    }
}
