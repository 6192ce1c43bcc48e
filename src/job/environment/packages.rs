//! Resolves a job's Python packages on this machine, and finds the GPU code and the modules that they contain.

use std::collections::BTreeSet;

use futures_util::StreamExt;

use crate::cuda::{Binary, Version};
use crate::inspect;
use crate::inspect::python::modules;
use crate::inspect::python::project::{allows, pinned_python};
use crate::inspect::requirements::{Kind, Requirements};
use crate::inspect::uv::{Resolved, Unresolved, Uv};
use crate::job::software::{SeenImage, Survey};
use crate::resolve::Package;
use crate::resolve::builds::{conflicts, cpu_only_builds, explain_cpu_only, of_packages};
use crate::util::http::Network;
use crate::util::{Cause, Exit, Failure, Result, text};

/// Minor versions of Python 3, in the order to try them. The first is the version in the catalog's images.
const PYTHONS: [u32; 9] = [12, 11, 13, 10, 9, 14, 8, 7, 15];
/// An older Python is worth using only where a package exists for no other.
const OLDEST_TO_AVOID_A_BUILD: Version = Version::new(3, 9);

/// What the job's lists will install.
pub struct Installed {
    pub python: Version,
    /// The packages with their versions. If `resolved` is `None`, only those that a list pins exactly.
    pub packages: Vec<Package>,
    /// Every package that is known to be installed, with or without a version.
    pub names: BTreeSet<String>,
    /// uv's result. `None` if there was nothing to resolve, or if it could not be resolved here.
    pub resolved: Option<Resolved>,
}

pub fn pythons_allowed_by(specifiers: Option<&pep440_rs::VersionSpecifiers>) -> Vec<Version> {
    let all = PYTHONS.map(|minor| Version::new(3, minor));
    let allowed: Vec<Version> = all
        .into_iter()
        .filter(|python| specifiers.is_none_or(|specifiers| allows(specifiers, *python)))
        .collect();
    if allowed.is_empty() { all[..1].into() } else { allowed }
}

impl Installed {
    /// Whether the image's torch stays installed. It does if the lists allow its version.
    pub fn keeps(&self, torch: &Package, lists: &[&Requirements]) -> bool {
        let release = |package: &Package| package.release().parse::<pep440_rs::Version>().ok();
        let names_a_build = lists
            .iter()
            .flat_map(|list| &list.pins)
            .any(|pin| pin.name == "torch" && pin.version.contains('+'));
        self.packages.iter().find(|package| package.name == "torch").is_some_and(|wanted| {
            release(torch) == release(wanted) && (torch.version == wanted.version || !names_a_build)
        })
    }
}

impl Survey<'_> {
    fn uv<'a>(&'a self, lists: &'a [&'a Requirements], python: Version) -> Uv<'a> {
        Uv { lists, python, offline: self.offline, cache: &self.home.cache, catalog: self.catalog }
    }

    /// Resolves the lists for the first of `pythons` for which the pinned packages have wheels. Fails if there is none,
    /// unless `is_guessed` says that the pod's Python is only a guess. `kept` are the packages that the image has.
    pub(super) async fn resolve(
        &self,
        lists: &[&Requirements],
        pythons: &[Version],
        is_guessed: bool,
        kept: &[Package],
    ) -> Result<Installed> {
        let names = lists.iter().flat_map(|list| list.names()).collect();
        let pins: Vec<Package> = lists.iter().flat_map(|list| list.pins.clone()).collect();
        let mut installed = Installed { python: pythons[0], packages: pins, names, resolved: None };
        let conda = lists.first().and_then(|list| list.conda.as_ref());
        if lists
            .iter()
            .all(|list| list.lines.is_empty() && matches!(list.kind, Kind::Text | Kind::Conda))
        {
            return Ok(installed);
        }
        let conda_pins = conda.map(|conda| conda.pins()).unwrap_or_default();
        let kept = if conda.is_some() { &conda_pins } else { kept };
        let (python, resolved) = match self.resolve_for_best(lists, pythons, kept).await {
            Ok(found) => found,
            Err(error) => return self.unresolved(lists[0], error, is_guessed).map(|()| installed),
        };
        installed.python = python;
        let has_conda_torch =
            conda.is_some_and(|conda| conda.names().iter().any(|name| name == "torch"));
        let comes_from_conda = |package: &&Package| {
            has_conda_torch && (package.name == "torch" || package.name.starts_with("nvidia-"))
        };
        installed.packages = resolved
            .packages
            .iter()
            .filter(|package| !comes_from_conda(package))
            .cloned()
            .chain(conda_pins)
            .collect();
        if lists[0].kind == Kind::Lock {
            // A lock also pins its development group and its extras, which are not installed.
            installed.names.retain(|name| !lists[0].pins.iter().any(|pin| pin.name == *name));
        }
        installed.names.extend(resolved.packages.iter().map(|package| package.name.clone()));
        installed.names.extend(resolved.from_source.clone());
        installed.resolved = Some(resolved);
        Ok(installed)
    }

    async fn resolve_for_best(
        &self,
        lists: &[&Requirements],
        pythons: &[Version],
        kept: &[Package],
    ) -> Result<(Version, Resolved), Unresolved> {
        // A release that is older than the Python has no wheel for it, and usually does not compile for it either.
        let old_builds = |resolved: &Resolved| {
            let limited =
                lists.iter().flat_map(|list| &list.lines).filter(|line| line.has_upper_limit());
            let names = limited.filter_map(|line| line.name.as_ref());
            names
                .filter(|name| {
                    resolved.from_source.contains(name)
                        && !self.catalog.python.from_source.contains_key(*name)
                })
                .count()
        };
        let mut best =
            self.uv(lists, pythons[0]).resolve(kept).await.map(|resolved| (pythons[0], resolved));
        for &python in &pythons[1..] {
            let to_beat = match &best {
                Err(Unresolved::NotForThisPython(_)) => usize::MAX,
                Ok((chosen, resolved)) if (OLDEST_TO_AVOID_A_BUILD..*chosen).contains(&python) => {
                    old_builds(resolved)
                }
                _ => 0,
            };
            if to_beat > 0
                && let Ok(resolved) = self.uv(lists, python).resolve(&[]).await
                && old_builds(&resolved) < to_beat
            {
                best = Ok((python, resolved));
            }
        }
        best
    }

    /// Handles a list that uv could not resolve. Fails if the pod could not install it either, and otherwise warns.
    fn unresolved(
        &self,
        list: &Requirements,
        error: Unresolved,
        is_python_guessed: bool,
    ) -> Result<()> {
        let next = match error {
            // conda may provide what pip cannot.
            _ if list.conda.is_some() => None,
            Unresolved::Impossible(_) => Some("fix the requirement that the error names"),
            Unresolved::NotForThisPython(_) if !is_python_guessed => {
                Some("choose another version of the package, or another Python with --python")
            }
            _ => None,
        };
        match next {
            Some(next) => {
                let name = if list.path.exists() {
                    list.path.display().to_string()
                } else {
                    "the packages".into()
                };
                Err(Failure::new(
                    Exit::BadInput,
                    Cause::BadRequirements,
                    format!("{name} cannot be installed: {error}"),
                    next,
                ))
            }
            None => {
                (self.warn)(&format!(
                    "the requirements could not be resolved here, so only their exact pins are checked before renting: {error}"
                ));
                Ok(())
            }
        }
    }

    /// The GPU code that a job would find: the image's, with the requirements installed over it.
    pub async fn code(
        &self,
        image: Option<&SeenImage>,
        requirements: Option<&Requirements>,
    ) -> Result<Vec<Binary>> {
        let lists = Vec::from_iter(requirements);
        let image = image.filter(|_| {
            requirements.is_none_or(|list| matches!(list.kind, Kind::Text | Kind::Project))
        });
        let of_list = requirements.and_then(|list| {
            list.conda.as_ref().map_or_else(|| pinned_python(list.folder()), |conda| conda.python())
        });
        let pythons = match image.and_then(|image| image.facts.python).or(of_list) {
            Some(python) => vec![python],
            None => pythons_allowed_by(requirements.and_then(|list| list.python.as_ref())),
        };
        let torch = image.and_then(|image| image.facts.torch.clone());
        let installed = self.resolve(&lists, &pythons, false, torch.as_slice()).await?;
        self.describe(&installed, &lists, pythons[0]);
        self.code_of(&installed, &lists, torch.as_ref(), image.and_then(|image| image.code.clone()))
            .await
    }

    /// Tells the user about anything unexpected in what will be installed.
    pub(super) fn describe(
        &self,
        installed: &Installed,
        lists: &[&Requirements],
        usual_python: Version,
    ) {
        if installed.python != usual_python {
            (self.note)(&format!(
                "the job gets Python {}, since a pinned package has no wheel for {usual_python}; --python chooses another",
                installed.python
            ));
        }
        for warning in conflicts(&installed.packages, self.catalog) {
            (self.warn)(&warning);
        }
        if lists.iter().any(|list| list.has_extra_index()) {
            (self.note)(
                "with --extra-index-url, a package comes from the extra index, and from the main one when no version there fits; a public package could then replace a private one of the same name",
            );
        }
        if let Some(built) = installed
            .resolved
            .as_ref()
            .map(|resolved| &resolved.from_source)
            .filter(|built| !built.is_empty())
        {
            (self.note)(&format!(
                "built from source on the pod, and checked only there: {}",
                built.join(", ")
            ));
        }
    }

    /// The GPU code that the pod will have after installing. `image_code` is the code in the image's layers, if they were read.
    pub(super) async fn code_of(
        &self,
        installed: &Installed,
        lists: &[&Requirements],
        image_torch: Option<&Package>,
        image_code: Option<Vec<Binary>>,
    ) -> Result<Vec<Binary>> {
        let mut code = image_code
            .unwrap_or_else(|| of_packages(image_torch.cloned().as_slice(), self.catalog));
        let mut packages = installed.packages.clone();
        let is_kept = image_torch.is_some_and(|torch| installed.keeps(torch, lists));
        if is_kept {
            packages
                .retain(|package| package.name != "torch" && !package.name.starts_with("nvidia-"));
        } else if let Some((has, wanted)) =
            image_torch.zip(packages.iter().find(|package| package.name == "torch"))
        {
            (self.note)(&format!(
                "the requirements replace the image's torch {} with {}",
                has.version, wanted.version
            ));
            code.retain(|binary| {
                !binary.path.starts_with("torch ") && !binary.path.contains("/torch/")
            });
        }
        let others = unresolved_packages(installed, lists);
        match self.read_wheels(installed, lists, is_kept).await? {
            Some(read) => code.extend(read.into_iter().chain(of_packages(&others, self.catalog))),
            None => {
                code.extend(of_packages(&[&packages[..], &others].concat(), self.catalog));
                code.extend(self.code_of_local_wheels(lists)?);
            }
        }
        code.retain(Binary::uses_cuda);
        // Only a resolved list shows that no CUDA plugin comes with a package.
        let of_conda = lists.first().and_then(|list| Some(list.conda.as_ref()?.names()));
        let conda_may_add_plugin = |package: &Package| {
            of_conda.iter().flatten().any(|name| name.starts_with(&package.name))
        };
        packages.retain(|package| {
            installed.resolved.is_some() && !conda_may_add_plugin(package)
                || package.name == "torch"
        });
        let for_cpu = cpu_only_builds(&packages);
        for (problem, fix) in for_cpu.iter().filter_map(explain_cpu_only) {
            (self.warn)(&format!("{problem}; to use the GPU, {fix}"));
        }
        code.extend(for_cpu);
        Ok(code)
    }

    fn code_of_local_wheels(&self, lists: &[&Requirements]) -> Result<Vec<Binary>> {
        let mut code = Vec::new();
        for list in lists {
            for path in &list.companions {
                if path.extension().is_some_and(|ending| ending == "whl") {
                    code.extend(inspect::all(&list.folder().join(path), Some(&self.home.cache))?);
                }
            }
        }
        Ok(code)
    }

    /// With `--deep`, downloads the wheels and reads their GPU code.
    async fn read_wheels(
        &self,
        installed: &Installed,
        lists: &[&Requirements],
        keeps_torch: bool,
    ) -> Result<Option<Vec<Binary>>> {
        let Some(resolved) =
            installed.resolved.as_ref().filter(|_| self.deep && lists[0].conda.is_none())
        else {
            return Ok(None);
        };
        (self.note)("downloading the wheels");
        match self
            .uv(lists, installed.python)
            .download(resolved, keeps_torch.then_some("torch"))
            .await
        {
            Ok(code) => Ok(Some(code)),
            Err(error @ Unresolved::Impossible(_)) => {
                self.unresolved(lists[0], error, true).map(|()| None)
            }
            Err(error) => {
                (self.warn)(&format!(
                    "the wheels could not be downloaded, so they are not read: {}",
                    text::excerpt(&error.to_string())
                ));
                Ok(None)
            }
        }
    }

    /// The top-level modules of the resolved wheels, and whether all could be read.
    pub(super) async fn modules_of(&self, resolved: &Resolved) -> (BTreeSet<String>, bool) {
        let Ok(network) = Network::following_redirects() else { return (BTreeSet::new(), false) };
        let is_nvidia_library = |name: &str| {
            name.starts_with("nvidia-") && !name.starts_with("nvidia-ml") && !name.contains("dali")
        };
        let wheels = resolved.wheels.iter().filter(|(name, _)| !is_nvidia_library(name));
        let read = async |(_, place): &(String, String)| {
            if self.offline && place.starts_with("http") {
                None
            } else {
                modules::of_wheel(place, &network, &self.home.cache).await
            }
        };
        let found: Vec<Option<BTreeSet<String>>> =
            futures_util::stream::iter(wheels).map(read).buffer_unordered(16).collect().await;
        let is_complete = found.iter().all(Option::is_some);
        let nvidia = resolved
            .wheels
            .iter()
            .any(|(name, _)| is_nvidia_library(name))
            .then(|| "nvidia".to_owned());
        (found.into_iter().flatten().flatten().chain(nvidia).collect(), is_complete)
    }
}

/// The packages that will be installed but have no resolved version, each with its pinned version if it has one.
fn unresolved_packages(installed: &Installed, lists: &[&Requirements]) -> Vec<Package> {
    let pins: Vec<&Package> = lists.iter().flat_map(|list| &list.pins).collect();
    let unversioned = installed
        .names
        .iter()
        .filter(|name| !installed.packages.iter().any(|package| package.name == **name));
    unversioned
        .map(|name| {
            pins.iter()
                .find(|pin| pin.name == *name)
                .map_or_else(|| Package::new(name, ""), |pin| (*pin).clone())
        })
        .collect()
}
