//! Asks uv which packages a project would install on a pod. It reads their metadata, and builds nothing.

use std::path::Path;
use std::process::Stdio;

use toml::{Table, Value};

use super::requirement_line::{Line, Role};
use super::requirements::{Kind, Requirements};
use crate::catalog::Catalog;
use crate::cuda::{Binary, Version};
use crate::resolve::Package;
use crate::util::time::secs;
use crate::util::{env_var, os, text};

const PLATFORM: &str = "x86_64-manylinux_2_39";
const MAX_FROM_SOURCE: usize = 32;
/// pip looks for a package in every index, and uv by default only in the first that has its name. With this, uv goes on
/// to the next index when no version in the first one fits. A private package still wins over a public one of
/// the same name.
pub const INDEX_STRATEGY: &str = "unsafe-first-match";

/// Why uv could not resolve the requirements.
#[derive(Debug, thiserror::Error)]
pub enum Unresolved {
    /// They would not install on the pod either.
    #[error("{0}")]
    Impossible(String),
    /// They may resolve with another version of Python.
    #[error("{0}")]
    NotForThisPython(String),
    #[error("{0} has no wheel")]
    NoWheel(String),
    /// They cannot be resolved on this machine, but may install on the pod.
    #[error("{0}")]
    NotHere(String),
}

impl From<std::io::Error> for Unresolved {
    fn from(error: std::io::Error) -> Self {
        Self::NotHere(error.to_string())
    }
}

/// The packages that uv would install on the pod.
pub struct Resolved {
    pub packages: Vec<Package>,
    /// Packages with no wheel, which the pod builds and which nothing here can judge.
    pub from_source: Vec<String>,
    /// Each package's name, and the URL or path of one of its wheels.
    pub wheels: Vec<(String, String)>,
    /// Some folder or repository is installed too, whose modules are not known.
    pub has_unknown_sources: bool,
    lock: Table,
}

/// The settings for running uv on a job's requirements.
pub struct Uv<'a> {
    /// The job's requirements file, its `packages`, or both.
    pub lists: &'a [&'a Requirements],
    pub python: Version,
    pub offline: bool,
    pub cache: &'a Path,
    pub catalog: &'a Catalog,
}

fn string_at<'a>(row: &'a Value, key: &str) -> &'a str {
    row.get(key).and_then(Value::as_str).unwrap_or_default()
}

fn take_rows(lock: &mut Table) -> Vec<Value> {
    match lock.remove("packages") {
        Some(Value::Array(rows)) => rows,
        _ => Vec::new(),
    }
}

fn read_lock(path: &Path) -> Result<Table, Unresolved> {
    let mut lock: Table = std::fs::read_to_string(path)?.parse().map_err(std::io::Error::other)?;
    // uv would check this against the local Python, and not against the pod's.
    lock.remove("requires-python");
    Ok(lock)
}

/// A lock file with these packages. uv prefers the versions that it finds in the file that it is about to write.
fn lock_of(packages: &[Package]) -> String {
    let rows = packages.iter().map(|package| {
        format!("{{ name = {:?}, version = {:?} }}", package.name, package.release())
    });
    format!(
        "lock-version = '1.0'\ncreated-by = 'gpudeploy'\npackages = [{}]",
        text::join(rows, ", ")
    )
}

impl Resolved {
    fn of(mut lock: Table, mut from_source: Vec<String>, folder: &Path) -> Self {
        let (rows, built): (Vec<_>, Vec<_>) = take_rows(&mut lock)
            .into_iter()
            .partition(|row| row.get("wheels").or(row.get("archive")).is_some());
        let (folders, built): (Vec<_>, Vec<_>) =
            built.iter().partition(|row| row.get("directory").is_some());
        from_source.extend(built.iter().map(|row| string_at(row, "name").to_owned()));
        let wheel = |row: &Value| {
            let file = row.get("archive").or_else(|| row.get("wheels")?.get(0))?;
            let url = file.get("url").and_then(Value::as_str).map(String::from);
            Some((
                string_at(row, "name").to_owned(),
                url.unwrap_or_else(|| os::slashed(&folder.join(string_at(file, "path")))),
            ))
        };
        let packages = rows
            .iter()
            .map(|row| Package::new(string_at(row, "name"), string_at(row, "version")))
            .collect();
        let wheels = rows.iter().filter_map(wheel).collect();
        lock.insert("packages".into(), rows.into());
        Self { packages, from_source, wheels, has_unknown_sources: !folders.is_empty(), lock }
    }

    /// Adds packages that are installed over these.
    fn extend(&mut self, mut later: Self) {
        let is_replaced = |name: &str| later.packages.iter().any(|package| package.name == name);
        let mut rows = take_rows(&mut self.lock);
        rows.retain(|row| !is_replaced(string_at(row, "name")));
        self.packages.retain(|package| !is_replaced(&package.name));
        rows.extend(take_rows(&mut later.lock));
        self.lock.insert("packages".into(), rows.into());
        self.packages.extend(later.packages);
        self.from_source.extend(later.from_source);
        self.wheels.extend(later.wheels);
        self.has_unknown_sources |= later.has_unknown_sources;
    }
}

impl Uv<'_> {
    /// Resolves the requirements. As on the pod, the `installed` versions are kept if the requirements allow them.
    pub async fn resolve(&self, installed: &[Package]) -> Result<Resolved, Unresolved> {
        match self.lists {
            [lock] if lock.kind == Kind::Lock => self.export().await,
            [lock, rest @ ..] if lock.kind == Kind::Lock => {
                let mut locked = self.export().await?;
                locked.extend(self.compile(rest, &locked.packages).await?);
                Ok(locked)
            }
            lists => self.compile(lists, installed).await,
        }
    }

    async fn export(&self) -> Result<Resolved, Unresolved> {
        let scratch = self.scratch()?;
        let file = scratch.path().join("pylock.toml");
        self.run("export --frozen --no-dev --no-emit-local --format pylock.toml -o", &[&file])
            .await?;
        let mut resolved = Resolved::of(read_lock(&file)?, Vec::new(), self.folder());
        resolved.has_unknown_sources = !self.lists[0].local_packages.is_empty();
        // A lock holds every platform's packages, and only uv can tell which are Linux's.
        let listed = self.install(&resolved.lock, "--dry-run", scratch.path()).await?;
        resolved.packages.retain(|package| {
            listed
                .lines()
                .any(|line| line.trim() == format!("+ {}=={}", package.name, package.version))
        });
        Ok(resolved)
    }

    /// Runs `uv pip compile`. Each time that a package would have to be built, it is excluded and uv runs again.
    async fn compile(
        &self,
        lists: &[&Requirements],
        installed: &[Package],
    ) -> Result<Resolved, Unresolved> {
        let scratch = self.scratch()?;
        let [lock_file, excluded_file, lines_file] =
            ["pylock.toml", "excluded.txt", "lines.txt"].map(|name| scratch.path().join(name));
        let preferred = lock_of(installed);
        let sources: Vec<&Line> = lists.iter().flat_map(|list| list.sources()).collect();
        let is_first_match = lists.iter().any(|list| list.has_extra_index())
            && env_var("UV_INDEX_STRATEGY").is_none();
        let strategy = if is_first_match {
            format!("--index-strategy {INDEX_STRATEGY}")
        } else {
            String::new()
        };
        let mut from_source: Vec<String> = Vec::new();
        let mut skips_sources = false;
        loop {
            let mut arguments = vec![&*lock_file];
            // An older uv lacks this option, and can still resolve a list of wheels.
            if !from_source.is_empty() {
                arguments.extend([Path::new("--excludes"), &excluded_file]);
            }
            arguments.extend([Path::new("--"), &lines_file]);
            let projects = lists.iter().filter(|list| list.kind == Kind::Project);
            arguments.extend(projects.map(|_| Path::new("pyproject.toml")));
            let lines = self.requirement_lines(lists, &from_source, skips_sources)?;
            std::fs::write(&lock_file, &preferred)?;
            std::fs::write(&excluded_file, from_source.join("\n"))?;
            std::fs::write(&lines_file, lines.join("\n"))?;
            match self
                .run(&self.for_pod("pip compile", &format!("{strategy} -o")), &arguments)
                .await
            {
                Ok(_) => {
                    let mut resolved =
                        Resolved::of(read_lock(&lock_file)?, from_source, scratch.path());
                    resolved.has_unknown_sources |= !sources.is_empty();
                    return Ok(resolved);
                }
                Err(Unresolved::NoWheel(name))
                    if from_source.len() < MAX_FROM_SOURCE && !from_source.contains(&name) =>
                {
                    from_source.push(name)
                }
                Err(Unresolved::NotHere(_)) if !skips_sources && !sources.is_empty() => {
                    skips_sources = true;
                    from_source.extend(sources.iter().filter_map(|line| line.name.clone()));
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    /// The lines of the text lists, and the known dependencies of the packages that are built from source.
    fn requirement_lines(
        &self,
        lists: &[&Requirements],
        from_source: &[String],
        skips_sources: bool,
    ) -> std::io::Result<Vec<String>> {
        let mut lines = Vec::new();
        for list in lists.iter().filter(|list| list.kind != Kind::Project) {
            let folder = std::path::absolute(list.folder())?;
            let kept = list.lines.iter().filter(|line| !skips_sources || line.role != Role::Source);
            lines.extend(kept.map(|line| line.written(&folder)));
        }
        let known = from_source.iter().filter_map(|name| self.catalog.python.from_source.get(name));
        lines.extend(known.flat_map(|dependencies| dependencies.iter().map(String::from)));
        Ok(lines)
    }

    fn folder(&self) -> &Path {
        self.lists[0].folder()
    }

    /// Downloads the wheels and inspects their code. NVIDIA's wheels are skipped, since they never change the verdict.
    pub async fn download(
        &self,
        resolved: &Resolved,
        except: Option<&str>,
    ) -> Result<Vec<Binary>, Unresolved> {
        let scratch = self.scratch()?;
        let mut lock = resolved.lock.clone();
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

    /// A temporary folder in our cache. /tmp may be too small for a framework.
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
        let file = scratch.join("pylock.chosen.toml");
        let site = scratch.join("site");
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

    /// Runs uv, and returns its stderr.
    async fn run(&self, words: &str, paths: &[&Path]) -> Result<String, Unresolved> {
        let mut command = tokio::process::Command::new("uv");
        command
            .args(["--no-python-downloads", "--color=never", "--no-progress"])
            .args(self.offline.then_some("--offline"));
        command.args(words.split_whitespace()).args(paths).current_dir(self.folder());
        command.env("UV_NO_WRAP", "1").stdin(Stdio::null()).kill_on_drop(true);
        let limit = secs(if words.contains("install") { 3600 } else { 180 });
        let output = match tokio::time::timeout(limit, command.output()).await {
            Ok(Err(error)) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(Unresolved::NotHere("uv is not installed".into()));
            }
            Err(_) => return Err(Unresolved::NotHere("uv did not finish in time".into())),
            Ok(output) => output?,
        };
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        if output.status.success() {
            return Ok(stderr);
        }
        Err(classify(&stderr))
    }
}

fn classify(stderr: &str) -> Unresolved {
    let error = stderr.find("error:").or(stderr.find('×')).map_or(stderr, |start| &stderr[start..]);
    let words = text::excerpt(error.trim_start_matches("error: "));
    let has = |phrases: &[&str]| phrases.iter().any(|phrase| error.contains(phrase));
    let unbuilt =
        error.split_once("Wheels are required for `").and_then(|(_, rest)| rest.split('`').next());
    if let Some(name) = unbuilt {
        Unresolved::NoWheel(name.into())
    // These may not happen on the pod, which has a network, may have a login, and can build packages.
    } else if has(&[
        "network was disabled",
        "could not be queried",
        "building from source is disabled",
        "Failed to build",
    ]) {
        Unresolved::NotHere(words)
    } else if has(&["Python version", "ABI tag"]) {
        Unresolved::NotForThisPython(words)
    } else if has(&["No solution found", "Couldn't parse", "Failed to parse"]) {
        Unresolved::Impossible(words)
    } else {
        Unresolved::NotHere(words)
    }
}
