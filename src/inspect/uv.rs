//! Asks uv which packages a project would install on a pod. It reads their metadata, and builds nothing.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use toml::{Table, Value};

use super::requirements::{Kind, Requirements};
use crate::basics::time::secs;
use crate::basics::{os, text};
use crate::cuda::{Binary, Version};
use crate::resolve::Package;

const PLATFORM: &str = "x86_64-manylinux_2_39";
const MOST_FROM_SOURCE: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum Unresolved {
    /// They would not install on the pod either.
    #[error("{0}")]
    Impossible(String),
    #[error("{0}")]
    NotHere(String),
}

impl From<std::io::Error> for Unresolved {
    fn from(error: std::io::Error) -> Self {
        Self::NotHere(error.to_string())
    }
}

pub struct Resolved {
    pub packages: Vec<Package>,
    /// Packages with no wheel, which the pod builds and which nothing here can judge.
    pub from_source: Vec<String>,
    lock: Table,
}

pub struct Uv<'a> {
    pub requirements: &'a Requirements,
    pub python: Version,
    pub offline: bool,
    pub cache: &'a Path,
}

impl Uv<'_> {
    /// `installed` is kept where the requirements allow it, as it would be on the pod.
    pub async fn resolve(&self, installed: Option<&Package>) -> Result<Resolved, Unresolved> {
        let scratch = self.scratch()?;
        let (lock_file, excluded) =
            (scratch.path().join("pylock.toml"), scratch.path().join("excluded.txt"));
        let (path, mut from_source) = (&self.requirements.path, Vec::new());
        if Kind::of(path) == Kind::Lock {
            self.run(
                "export --frozen --no-dev --no-emit-local --format pylock.toml -o",
                &[&lock_file],
            )
            .await?;
        }
        while Kind::of(path) != Kind::Lock {
            let preferred = installed.map(|package| {
                format!("{{ name = {:?}, version = {:?} }}", package.name, package.release())
            });
            std::fs::write(
                &lock_file,
                format!(
                    "lock-version = '1.0'\ncreated-by = 'gpudeploy'\npackages = [{}]",
                    preferred.unwrap_or_default()
                ),
            )?;
            std::fs::write(&excluded, from_source.join("\n"))?;
            let paths = [
                &lock_file,
                Path::new("--excludes"),
                &excluded,
                Path::new("--"),
                Path::new(path.file_name().unwrap_or_default()),
            ];
            let Err(failure) = self.run(&self.for_pod("pip compile", "-o"), &paths).await else {
                break;
            };
            let words = failure.to_string();
            match words
                .split_once("Wheels are required for `")
                .and_then(|(_, rest)| rest.split('`').next())
            {
                Some(name) if from_source.len() < MOST_FROM_SOURCE => {
                    from_source.push(name.to_owned())
                }
                _ => return Err(failure),
            }
        }
        let mut lock: Table =
            std::fs::read_to_string(&lock_file)?.parse().map_err(std::io::Error::other)?;
        let word = |row: &Value, key: &str| {
            row.get(key).and_then(Value::as_str).unwrap_or_default().to_owned()
        };
        let rows =
            lock.remove("packages").and_then(|rows| rows.as_array().cloned()).unwrap_or_default();
        let (rows, built): (Vec<_>, Vec<_>) =
            rows.into_iter().partition(|row| row.get("wheels").or(row.get("archive")).is_some());
        from_source.extend(
            built.iter().filter(|row| row.get("directory").is_none()).map(|row| word(row, "name")),
        );
        let mut packages: Vec<Package> = rows
            .iter()
            .map(|row| Package::new(&word(row, "name"), &word(row, "version")))
            .collect();
        lock.insert("packages".into(), rows.into());
        // uv would hold this machine's Python to it, and not the pod's.
        lock.remove("requires-python");
        if Kind::of(path) == Kind::Lock {
            // A lock holds every platform's packages, and only uv can tell which are Linux's.
            let listed = self.install(&lock, "--dry-run", scratch.path()).await?;
            packages.retain(|package| {
                listed
                    .lines()
                    .any(|line| line.trim() == format!("+ {}=={}", package.name, package.version))
            });
        }
        Ok(Resolved { packages, from_source, lock })
    }

    /// Downloads the wheels and reads their real code. NVIDIA's own are left out, since they never decide.
    pub async fn download(
        &self,
        resolved: &Resolved,
        except: Option<&str>,
    ) -> Result<Vec<Binary>, Unresolved> {
        let (scratch, mut lock) = (self.scratch()?, resolved.lock.clone());
        if let Some(rows) = lock.get_mut("packages").and_then(Value::as_array_mut) {
            rows.retain(|row| {
                row.get("name")
                    .and_then(Value::as_str)
                    .is_some_and(|name| !name.starts_with("nvidia-") && Some(name) != except)
            });
        }
        self.install(&lock, "", scratch.path()).await?;
        let site = scratch.path().join("site");
        let found =
            super::all(&site, None).map_err(|failure| Unresolved::Impossible(failure.message))?;
        let relative = |binary: Binary| {
            let path = Path::new(&binary.path)
                .strip_prefix(&site)
                .map_or(binary.path.clone(), os::slashed);
            Binary { path, ..binary }
        };
        Ok(found.into_iter().map(relative).collect())
    }

    /// Beside our cache and not in /tmp, which may be too small for a framework.
    fn scratch(&self) -> std::io::Result<tempfile::TempDir> {
        os::create_private_dir(self.cache)?;
        tempfile::tempdir_in(self.cache)
    }

    async fn install(
        &self,
        lock: &Table,
        flag: &str,
        scratch: &Path,
    ) -> Result<String, Unresolved> {
        let (file, site): (PathBuf, PathBuf) =
            (scratch.join("pylock.chosen.toml"), scratch.join("site"));
        std::fs::write(&file, lock.to_string())?;
        std::fs::create_dir_all(&site)?;
        self.run(
            &self.for_pod("pip install", &format!("{flag} -r")),
            &[&file, Path::new("--target"), &site],
        )
        .await
    }

    fn for_pod(&self, command: &str, rest: &str) -> String {
        format!(
            "{command} --no-build --python-platform {PLATFORM} --python-version {} {rest}",
            self.python
        )
    }

    /// Returns what uv said on stderr.
    async fn run(&self, words: &str, paths: &[&Path]) -> Result<String, Unresolved> {
        let mut command = tokio::process::Command::new("uv");
        command
            .args(["--no-python-downloads", "--color=never", "--no-progress"])
            .args(self.offline.then_some("--offline"));
        command.args(words.split_whitespace()).args(paths).current_dir(self.requirements.folder());
        command.env("UV_NO_WRAP", "1").stdin(Stdio::null()).kill_on_drop(true);
        let limit = secs(if words.contains("install") { 3600 } else { 180 });
        let output = match tokio::time::timeout(limit, command.output()).await {
            Ok(Err(error)) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(Unresolved::NotHere("uv is not installed".into()));
            }
            Err(_) => return Err(Unresolved::NotHere("uv did not finish in time".into())),
            Ok(output) => output?,
        };
        let said = String::from_utf8_lossy(&output.stderr).into_owned();
        if output.status.success() {
            return Ok(said);
        }
        let complaint =
            said.find("error:").or(said.find('×')).map_or(&*said, |start| &said[start..]);
        let hint = complaint.lines().find(|line| line.contains("Wheels are required"));
        let words = text::excerpt(hint.unwrap_or(complaint).trim_start_matches("error: "));
        let has = |phrases: &[&str]| phrases.iter().any(|phrase| complaint.contains(phrase));
        // The pod has the network, may have a login or another Python, and can build.
        let is_ours = has(&[
            "network was disabled",
            "could not be queried",
            "building from source is disabled",
            "Python version",
            "ABI tag",
        ]);
        Err(if has(&["No solution found", "Couldn't parse", "Failed to parse"]) && !is_ours {
            Unresolved::Impossible(words)
        } else {
            Unresolved::NotHere(words)
        })
    }
}
