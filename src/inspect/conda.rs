//! Reads conda's environment.yml.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::cuda::Version;
use crate::resolve::Package;
use crate::util::{Failure, Result, text};

/// Packages whose version is that of CUDA.
const CUDA_PACKAGES: [&str; 6] =
    ["pytorch-cuda", "cuda-version", "cudatoolkit", "cuda-toolkit", "cuda", "cuda-runtime"];
const TORCH_PACKAGES: [&str; 3] = ["pytorch", "pytorch-gpu", "pytorch-cpu"];

#[derive(Deserialize)]
struct File {
    channels: Option<Vec<String>>,
    dependencies: Vec<Option<Dependency>>,
    variables: Option<BTreeMap<String, Value>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Dependency {
    Conda(String),
    Pip { pip: Option<Vec<String>> },
}

/// A conda environment file.
#[derive(Clone, Debug, Default)]
pub struct Conda {
    channels: Vec<String>,
    specs: Vec<String>,
    pub pip: Vec<String>,
    pub variables: BTreeMap<String, String>,
}

/// The parts of `channel::name=version=build`. A range gives no version.
struct Spec {
    name: String,
    version: Option<String>,
    build: String,
}

impl Spec {
    fn parse(text: &str) -> Self {
        let text = text.rsplit("::").next().unwrap_or_default().trim();
        let (name, rest) =
            text.split_at(text.find([' ', '=', '<', '>', '!', '~', '[']).unwrap_or(text.len()));
        let mut parts = rest.split([' ', '=']).filter(|part| !part.is_empty());
        let version = parts.next().map(|version| version.trim_end_matches(['*', '.']));
        let is_exact = |version: &&str| {
            version.contains('.') && version.chars().all(|c| c.is_ascii_digit() || c == '.')
        };
        Self {
            name: name.to_lowercase(),
            version: version.filter(is_exact).map(String::from),
            build: rest
                .split_once("build=")
                .map(|(_, build)| build)
                .or(parts.next())
                .unwrap_or_default()
                .into(),
        }
    }

    /// From a build string such as `py3.7_cuda11.6_cudnn8` or `cuda126_mkl`.
    fn built_with(&self) -> Option<Version> {
        let digits: String = self
            .build
            .split_once("cuda")?
            .1
            .chars()
            .filter(|c| *c != '.')
            .take_while(char::is_ascii_digit)
            .collect();
        format!("{}.{}", digits.get(..2)?, digits.get(2..3)?).parse().ok()
    }
}

/// With no CUDA pin, conda takes a release's newest build. For these releases, PyPI has only an older one.
fn newest_build_of_old_torch(version: &str) -> &'static str {
    match version.split('.').collect::<Vec<_>>()[..] {
        ["1", "7", ..] => "+cu110",
        ["1", "8" | "9", ..] => "+cu111",
        ["1", "10" | "11", ..] => "+cu113",
        ["1", "12", ..] => "+cu116",
        _ => "",
    }
}

impl Conda {
    pub fn parse(written: &str, path: &Path) -> Result<Self> {
        let file: File = serde_saphyr::from_str(written).map_err(|error| {
            let problem = text::excerpt(error.to_string().lines().next().unwrap_or_default());
            Failure::input(
                format!("{} is not a conda environment file: {problem}", path.display()),
                "list its packages under `dependencies`, as `conda env export` does",
            )
        })?;
        let text_of = |value: Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let mut conda = Self {
            channels: file.channels.unwrap_or_default(),
            variables: file
                .variables
                .into_iter()
                .flatten()
                .map(|(name, value)| (name, text_of(value)))
                .collect(),
            ..Self::default()
        };
        for dependency in file.dependencies.into_iter().flatten() {
            match dependency {
                Dependency::Conda(spec) => conda.specs.push(spec),
                Dependency::Pip { pip } => conda.pip.extend(pip.into_iter().flatten()),
            }
        }
        Ok(conda)
    }

    fn parsed(&self) -> impl Iterator<Item = Spec> {
        self.specs.iter().map(|spec| Spec::parse(spec))
    }

    /// The names of its conda packages. The PyPI name is used where we know that it differs.
    pub fn names(&self) -> Vec<String> {
        let name = |spec: Spec| {
            if TORCH_PACKAGES.contains(&&*spec.name) {
                "torch".into()
            } else {
                Package::new(&spec.name, "").name
            }
        };
        self.parsed().map(name).collect()
    }

    pub fn python(&self) -> Option<Version> {
        self.parsed().find(|spec| spec.name == "python")?.version?.parse().ok()
    }

    /// Its torch and CUDA pins, as the pip packages that hold the same GPU code.
    pub fn pins(&self) -> Vec<Package> {
        let torch = self.parsed().find(|spec| TORCH_PACKAGES.contains(&&*spec.name));
        let pinned =
            |name: &&str| self.parsed().find(|spec| spec.name == *name)?.version?.parse().ok();
        let cuda: Option<Version> = torch
            .as_ref()
            .and_then(Spec::built_with)
            .or_else(|| CUDA_PACKAGES.iter().find_map(pinned));
        let is_for_cpu =
            self.parsed().any(|spec| ["cpuonly", "pytorch-cpu"].contains(&&*spec.name))
                || torch.as_ref().is_some_and(|torch| torch.build.contains("cpu"));
        let build = match cuda {
            _ if is_for_cpu => "+cpu".into(),
            Some(cuda) => format!("+cu{}{}", cuda.major, cuda.minor),
            None => {
                let version = torch.as_ref().and_then(|torch| torch.version.as_deref());
                version.map_or("", newest_build_of_old_torch).into()
            }
        };
        match (torch.and_then(|torch| torch.version), cuda) {
            // With no CUDA pin, conda chooses a build for the host's driver.
            (Some(version), _) if !build.is_empty() || version.starts_with("1.") => {
                vec![Package::new("torch", &format!("{version}{build}"))]
            }
            (_, Some(cuda)) if !is_for_cpu => {
                vec![Package::new("nvidia-cuda-runtime", &cuda.to_string())]
            }
            _ => Vec::new(),
        }
    }

    /// A package that exists only on Windows or macOS. `conda env export` lists such packages on those systems.
    pub fn foreign_package(&self) -> Option<String> {
        const FOREIGN: [&str; 6] =
            ["vc", "vs2015_runtime", "ucrt", "pywin32", "appnope", "wincertstore"];
        self.parsed().map(|spec| spec.name).find(|name| FOREIGN.contains(&name.as_str()))
    }

    /// The file without its pip packages, which are installed afterwards. `python` replaces the file's Python version.
    pub fn without_pip(&self, python: Option<Version>, needs_python: bool) -> String {
        let is_python = |spec: &&String| Spec::parse(spec).name == "python";
        let mut specs: Vec<String> = self
            .specs
            .iter()
            .filter(|spec| python.is_none() || !is_python(spec))
            .cloned()
            .collect();
        specs.extend(python.map(|python| format!("python={python}")));
        if needs_python && !specs.iter().any(|spec| is_python(&spec)) {
            specs.push("python".into());
        }
        let channels = if self.channels.is_empty() {
            vec!["conda-forge".into()]
        } else {
            self.channels.clone()
        };
        // JSON is also YAML.
        json!({ "channels": channels, "dependencies": specs }).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn torch_and_cuda_pins_are_read_in_every_spelling() {
        let cases = [
            ("pytorch=1.12.1, cudatoolkit=11.6", "torch 1.12.1+cu116"),
            ("'pytorch::pytorch==2.1.*', 'nvidia::pytorch-cuda 11.8'", "torch 2.1+cu118"),
            ("pytorch=1.13.0=py3.9_cuda11.7_cudnn8.5.0_0", "torch 1.13.0+cu117"),
            ("pytorch-gpu=2.6.0=cuda126_mkl*", "torch 2.6.0+cu126"),
            ("pytorch=2.2.0, cpuonly", "torch 2.2.0+cpu"),
            ("'pytorch>=2', cuda-version=13.0", "nvidia-cuda-runtime 13.0"),
            ("pytorch==1.12.1", "torch 1.12.1+cu116"),
            ("pytorch=1.4.0", "torch 1.4.0"),
            ("pytorch=2.8, {pip: [a]}", ""),
        ];
        for (dependencies, expected) in cases {
            let conda =
                Conda::parse(&format!("dependencies: [{dependencies}]"), Path::new("e.yml"))
                    .unwrap();
            let pins = conda.pins().into_iter().map(|pin| format!("{} {}", pin.name, pin.version));
            assert_eq!(text::join(pins, ","), expected, "{dependencies}");
        }
        assert!(
            Conda::parse("on: push", Path::new("e.yml"))
                .unwrap_err()
                .message
                .contains("not a conda")
        );
    }
}
