//! Chooses an image that has what the program needs.

use std::collections::{BTreeMap, BTreeSet};

use crate::catalog::{Catalog, Image};
use crate::cuda::{Binary, Runtime, Version, library_stem};

/// The CUDA release to assume for a program that cannot be inspected.
const USUAL_CUDA: Version = Version::new(12, 9);
/// Very few hosts have an older CUDA, so an older image would not start on more hosts.
pub(super) const OLDEST_USUAL_HOST: Version = Version::new(12, 2);
const COMPILER: &str = "nvcc";

/// Whether an image has a library, with the symbol versions and functions that `user` needs of it.
pub fn has_library(image: &Image, name: &str, user: &Binary, catalog: &Catalog) -> bool {
    let images = &catalog.images;
    images.provides(image, name)
        && user.versions_of(name).iter().all(|version| images.has_version(image, name, version))
        && (library_stem(name) != "libcudart"
            || catalog.toolkits.runtime_needed_by(user) <= Some(image.cuda))
}

/// What a program needs from its image.
#[derive(Debug)]
pub struct Needs<'a> {
    program: &'a [Binary],
    tools: &'a [String],
    /// The CUDA libraries that it may open at run time: each name without a version, and the sonames that it tries.
    optional: BTreeMap<&'a str, BTreeSet<&'a str>>,
    /// The release that it was built with.
    cuda: Option<Version>,
}

/// How the program would start in one image.
#[derive(Default)]
pub(super) struct Startup<'a> {
    /// The newest glibc that a loaded file needs.
    pub glibc: Option<Version>,
    /// Libraries that the image supplies.
    from_image: BTreeSet<&'a str>,
    /// Libraries that this image lacks or has too old, that other images have, and that we do not upload.
    pub lacking: BTreeSet<&'a str>,
    /// Libraries of the image that are too old, and for which our copy is used.
    replaced: BTreeSet<&'a str>,
}

/// A suitable image, with the facts that it is ranked by.
pub(super) struct Choice<'a> {
    pub image: &'a Image,
    /// How many libraries the program would not find in it: the number of NVIDIA's, and the total.
    lacking: (usize, usize),
    /// The number of optional libraries that it lacks, and the number of its libraries that are too old.
    shortfall: (usize, usize),
    /// The job uses the image's compiler or CUDA libraries, so their release matters.
    uses_toolkit: bool,
    size: usize,
}

impl<'a> Needs<'a> {
    /// `tools` are the programs that the command starts by name. `is_opaque` means that the code which uses
    /// the GPU cannot be inspected.
    pub fn of(
        program: &'a [Binary],
        tools: &'a [String],
        is_opaque: bool,
        catalog: &Catalog,
    ) -> Self {
        let toolkits = &catalog.toolkits;
        let release = |binary: &Binary| match (toolkits.built_with(binary), binary.runtime) {
            (None, Runtime::Shared(major)) => Some(Version::new(major, u32::MAX)),
            (release, _) => release,
        };
        let mut needs = Self {
            program,
            tools,
            optional: BTreeMap::new(),
            cuda: program.iter().filter_map(release).max(),
        };
        for binary in needs.files().filter(|binary| !toolkits.is_nvidia_library(binary.name())) {
            let needed_later = binary.needs.iter().filter(|_| binary.is_opened_only());
            for name in binary.may_open.iter().chain(&binary.opens).chain(needed_later) {
                let stem = library_stem(name);
                let is_brought = needs.files().any(|file| library_stem(file.name()) == stem);
                if is_toolkit_library(name, catalog) && !is_brought {
                    let sonames = needs.optional.entry(stem).or_default();
                    sonames.extend(catalog.images.any_provides(name).then_some(name.as_str()));
                }
            }
        }
        if is_opaque {
            for stem in ["libcublas", "libcudnn"] {
                needs.optional.entry(stem).or_default();
            }
            needs.cuda.get_or_insert(USUAL_CUDA);
        }
        needs
    }

    /// The files outside packages. A package has its own libraries, which other files do not use.
    fn files(&self) -> impl Iterator<Item = &'a Binary> + use<'a> {
        self.program.iter().filter(|binary| !binary.is_packaged)
    }

    pub(super) fn compiles(&self) -> bool {
        self.tools.iter().any(|tool| tool == COMPILER)
    }

    /// Looks for each library in the same order as the pod: the job's own files, then the image's, then our copies.
    pub(super) fn startup_in(&self, image: &Image, catalog: &Catalog) -> Startup<'a> {
        let mut startup = Startup::default();
        let mut loaded: Vec<&Binary> =
            self.files().filter(|binary| !binary.is_copy() && !binary.is_opened_only()).collect();
        let mut next = 0;
        while let Some(&user) = loaded.get(next) {
            next += 1;
            for name in &user.needs {
                let serves = |file: &&Binary| {
                    (file.name() == name || file.file_name() == name)
                        && file.has_versions(user.versions_of(name))
                };
                if loaded.iter().any(serves) {
                    continue;
                }
                if has_library(image, name, user, catalog) {
                    startup.from_image.insert(name);
                } else if let Some(copy) = self.files().find(serves) {
                    startup
                        .replaced
                        .extend(catalog.images.provides(image, name).then_some(name.as_str()));
                    loaded.push(copy);
                } else if catalog.images.any_provides(name) {
                    startup.lacking.insert(name);
                }
            }
        }
        let packaged = self.program.iter().filter(|binary| binary.is_packaged);
        startup.glibc = loaded.into_iter().chain(packaged).filter_map(|binary| binary.glibc).max();
        startup
    }

    /// The suitable images, best first, for when the GPU is not known.
    /// There are none if no image has both the tools and the program's CUDA libraries.
    pub fn suitable<'c>(&self, catalog: &'c Catalog) -> Vec<&'c Image> {
        let with_any_tools = Self { tools: &[], optional: BTreeMap::new(), ..*self };
        let least = with_any_tools.choices(catalog).first().map(|choice| choice.lacking.0);
        let mut choices = self.choices(catalog);
        choices.retain(|choice| Some(choice.lacking.0) <= least);
        self.rank(&choices, OLDEST_USUAL_HOST, |_| true)
    }

    /// The images that have the tools and the glibc, and of those the ones that lack the fewest libraries.
    /// Whether the job can run without a library is decided later, with the uploads, where `apt` and `setup` are known.
    pub(super) fn choices<'c>(&self, catalog: &'c Catalog) -> Vec<Choice<'c>> {
        let lack = |startup: &Startup| {
            let large =
                startup.lacking.iter().filter(|name| catalog.toolkits.is_nvidia_library(name));
            (large.count(), startup.lacking.len())
        };
        let startups: Vec<(&Image, Startup)> = (catalog.images.with_tools(self.tools))
            .map(|image| (image, self.startup_in(image, catalog)))
            .filter(|(image, startup)| startup.glibc <= Some(image.glibc))
            .collect();
        let least = startups.iter().map(|(_, startup)| lack(startup)).min();
        let choice = |(image, startup): (&'c Image, Startup)| {
            let mut used =
                startup.from_image.iter().copied().chain(self.tools.iter().map(String::as_str));
            Choice {
                image,
                lacking: lack(&startup),
                shortfall: (self.optional_lacking_in(image, catalog), startup.replaced.len()),
                uses_toolkit: self.compiles()
                    || !self.optional.is_empty()
                    || used.any(|name| is_toolkit_library(name, catalog)),
                size: catalog.images.contents(image).count(),
            }
        };
        startups
            .into_iter()
            .filter(|(_, startup)| Some(lack(startup)) == least)
            .map(choice)
            .collect()
    }

    fn optional_lacking_in(&self, image: &Image, catalog: &Catalog) -> usize {
        let has = |stem: &str, sonames: &BTreeSet<&str>| {
            catalog.images.contents(image).any(|name| match sonames.is_empty() {
                true => library_stem(name) == stem,
                false => sonames.contains(name.as_str()),
            })
        };
        let too_new =
            self.files().filter(|file| file.is_opened_only() && file.glibc > Some(image.glibc));
        self.optional.iter().filter(|(stem, sonames)| !has(stem, sonames)).count() + too_new.count()
    }

    /// Sorts images, best first. Hosts older than `oldest_host` cannot be used with any image.
    /// `knows_gpu` says whether a CUDA release has code for the GPU.
    pub(super) fn rank<'c>(
        &self,
        choices: &[Choice<'c>],
        oldest_host: Version,
        knows_gpu: impl Fn(Version) -> bool,
    ) -> Vec<&'c Image> {
        let mut ranked: Vec<&Choice> = choices.iter().collect();
        // If every image has development tools, the CUDA release that matters comes with the job's packages.
        let has_tools = choices.iter().all(|choice| choice.image.has_development_tools());
        ranked.sort_by_cached_key(|choice| {
            let cuda = choice.image.cuda;
            // The nearest release that is no older than the build, else the nearest older one.
            let distance = match self.cuda {
                Some(built) if choice.uses_toolkit || !has_tools => (
                    cuda.major.abs_diff(built.major),
                    cuda < built,
                    cuda.minor.abs_diff(built.minor),
                ),
                None if !choice.uses_toolkit && !has_tools => {
                    (u32::MAX - cuda.major, false, u32::MAX - cuda.minor)
                }
                _ => (cuda.major, false, cuda.minor),
            };
            // If the program needs only the runtime, avoid a newer image, since fewer hosts can start it.
            let lost_hosts = (!choice.uses_toolkit).then(|| cuda.max(oldest_host));
            let is_wrong_release = choice.uses_toolkit && !knows_gpu(cuda);
            (
                choice.image.last_resort,
                is_wrong_release,
                choice.shortfall,
                lost_hosts,
                distance,
                choice.size,
            )
        });
        ranked.into_iter().map(|choice| choice.image).collect()
    }
}

/// One of the large CUDA libraries that a runtime image has and a base image lacks.
fn is_toolkit_library(name: &str, catalog: &Catalog) -> bool {
    (catalog.toolkits.is_self_selecting(name) || catalog.toolkits.is_runtime_compiler(name))
        && catalog.images.any_provides_a_version_of(name)
}

/// What to do about a program that needs a newer glibc than its image has.
pub fn glibc_advice(needed: Version, catalog: &Catalog) -> String {
    let systems = catalog.images.systems();
    let examples = systems
        .iter()
        .filter(|system| system.glibc >= needed)
        .filter_map(|system| Some(format!("{} ({})", system.example.as_ref()?, system.name)));
    let examples: Vec<String> = examples.take(2).collect();
    let image = match examples.is_empty() {
        true => "of the Linux release that it was built on".to_owned(),
        false => format!("such as {}", examples.join(" or ")),
    };
    format!(
        "name an --image with glibc {needed} or later, {image}; or build the program on an older system"
    )
}
