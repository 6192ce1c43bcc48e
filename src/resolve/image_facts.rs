//! Reads the CUDA, Python and torch versions of an image from its name and configuration.

use std::collections::BTreeMap;

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::builds::{Package, cuda_of_tag};
use crate::cuda::Version;

/// What is known about an image that the user named.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageFacts {
    pub name: String,
    /// The lowest CUDA version that a host needs to start the image.
    pub cuda: Option<Version>,
    pub python: Option<Version>,
    pub torch: Option<Package>,
    /// The bytes that a pull downloads, if the registry was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull_bytes: Option<u64>,
}

fn capture(pattern: &str, text: &str) -> Option<Vec<String>> {
    let found =
        Regex::new(&format!("(?-u){pattern}")).expect("the patterns are fixed").captures(text)?;
    Some(found.iter().skip(1).flatten().map(|part| part.as_str().to_owned()).collect())
}

impl ImageFacts {
    /// Reads tags such as `nvidia/cuda:12.4.1-…`, `pytorch:2.1.0-py3.10-cuda11.8-…` and `…-cu1281-torch280-…`.
    pub fn from_name(name: &str) -> Self {
        let tagged = name.split('@').next().unwrap_or_default();
        let dotted = |pattern| capture(pattern, tagged).map(|parts| parts.join("."));
        let version = |pattern| dotted(pattern)?.parse::<Version>().ok();
        let cuda = version(r"(?:cuda[:_-]?|[:_-]cu)(1[0-9])(?:\.([0-9]+)|([0-9]))");
        let torch =
            dotted(r"[:_-](?:py)?torch-?([12])(?:\.([0-9]+)(?:\.([0-9]))?|([0-9]+)([0-9]))")
                .or_else(|| dotted(r"pytorch:([12])\.([0-9]+)(?:\.([0-9]))?(?:-|$)"));
        let facts = Self {
            name: name.to_owned(),
            cuda,
            python: version(r"[:_-]py(?:thon)?-?(3)\.?([0-9]{1,2})"),
            ..Self::default()
        };
        facts.with_torch(torch.as_deref(), cuda)
    }

    /// Adds the facts in the image's configuration, which override its tag. `history` is the commands that built it.
    pub fn with_config(mut self, env: &BTreeMap<String, String>, history: &str) -> Self {
        let leading = |text: &str| capture(r"^([0-9]+\.[0-9]+)", text)?[0].parse::<Version>().ok();
        let toolkit = env.get("CUDA_VERSION").and_then(|version| leading(version));
        let demanded =
            env.get("NVIDIA_REQUIRE_CUDA").and_then(|rule| leading(rule.split_once("cuda>=")?.1));
        // NGC images declare `cuda>=9.0`, but really need the CUDA release that they contain.
        self.cuda = demanded.max(toolkit).or(self.cuda);
        self.python =
            env.get("PYTHON_VERSION").and_then(|version| leading(version)).or(self.python);
        let last_install =
            history.lines().rfind(|line| line.contains("torch==")).unwrap_or_default();
        let pinned =
            capture(r"\btorch==([0-9][0-9a-z.+]*)", last_install).map(|mut parts| parts.remove(0));
        let index =
            capture(r"/whl/(cu[0-9]+)", last_install).and_then(|parts| cuda_of_tag(&parts[0]));
        match (pinned, env.get("PYTORCH_VERSION")) {
            (Some(pinned), _) => self.with_torch(Some(&pinned), index),
            (None, Some(version)) => {
                let release = version.split('+').next();
                let cuda = self.cuda;
                self.with_torch(release, cuda)
            }
            (None, None) => self,
        }
    }

    fn with_torch(self, version: Option<&str>, cuda: Option<Version>) -> Self {
        let torch = version.map(|version| match cuda.filter(|_| !version.contains('+')) {
            Some(cuda) => {
                Package::new("torch", &format!("{version}+cu{}{}", cuda.major, cuda.minor))
            }
            None => Package::new("torch", version),
        });
        Self { torch, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(facts: ImageFacts) -> String {
        let word =
            |version: Option<Version>| version.map_or("-".into(), |version| version.to_string());
        format!(
            "{} {} {}",
            word(facts.cuda),
            word(facts.python),
            facts.torch.map_or("-".into(), |torch| torch.version)
        )
    }

    #[test]
    fn a_tag_gives_cuda_python_and_torch() {
        let cases = [
            ("nvidia/cuda:12.4.1-base-ubuntu22.04", "12.4 - -"),
            ("pytorch/pytorch:2.0.1-cuda11.7-cudnn8-runtime", "11.7 - 2.0.1+cu117"),
            ("runpod/pytorch:2.1.0-py3.10-cuda11.8.0-devel-ubuntu22.04", "11.8 3.10 2.1.0+cu118"),
            ("runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404", "12.8 - 2.8.0+cu128"),
            ("runpod/pytorch:1.0.3-cu1300-torch2100-ubuntu2404", "13.0 - 2.10.0+cu130"),
            ("nvidia/pytorch:24.01-py3", "- - -"),
            ("me/plain:1@sha256:cuda12", "- - -"),
        ];
        for (name, expected) in cases {
            assert_eq!(shown(ImageFacts::from_name(name)), expected, "{name}");
        }
    }

    #[test]
    fn the_configuration_outweighs_the_tag() {
        let cases: [(&[_], &str, &str); 4] = [
            (&[("NVIDIA_REQUIRE_CUDA", "cuda>=13.0 brand=tesla,driver>=535")], "", "13.0 - -"),
            (
                &[
                    ("NVIDIA_REQUIRE_CUDA", "cuda>=9.0"),
                    ("CUDA_VERSION", "12.9.1.010"),
                    ("PYTORCH_VERSION", "2.8.0a0+5228986"),
                ],
                "",
                "12.9 - 2.8.0a0+cu129",
            ),
            (
                &[("PYTHON_VERSION", "3.11.9")],
                "RUN pip install torch==2.4.0 --index-url https://x/whl/cu118",
                "12.4 3.11 2.4.0+cu118",
            ),
            (&[], "RUN pip install torch==2.1.0\nRUN pip install torch==2.16.0", "12.4 - 2.16.0"),
        ];
        for (env, history, expected) in cases {
            let env =
                env.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
            assert_eq!(
                shown(ImageFacts::from_name("me/x:cuda12.4").with_config(&env, history)),
                expected
            );
        }
    }
}
