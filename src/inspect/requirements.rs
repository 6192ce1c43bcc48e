//! A Python project's list of packages, as far as it can be read without resolving it.

use std::path::{Path, PathBuf};

use regex::Regex;

use crate::basics::{Failure, OrFail, Result, text};
use crate::resolve::Package;

const MOST_FILES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Text,
    Project,
    Lock,
}

impl Kind {
    pub fn of(path: &Path) -> Self {
        match path.extension().and_then(|ending| ending.to_str()) {
            Some("lock") => Self::Lock,
            Some("toml") => Self::Project,
            _ => Self::Text,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Requirements {
    pub path: PathBuf,
    /// The other files that installing it reads, relative to its folder.
    pub companions: Vec<PathBuf>,
    /// The packages that it names with an exact version.
    pub pins: Vec<Package>,
    /// Its `requires-python`.
    pub python: Option<pep440_rs::VersionSpecifiers>,
}

impl Requirements {
    pub fn read(path: &Path) -> Result<Self> {
        let mut found =
            Self { path: path.into(), companions: Vec::new(), pins: Vec::new(), python: None };
        let written = text::read(path)?;
        let name = path.file_name().unwrap_or_default();
        match Kind::of(path) {
            Kind::Text => found.read_lines(&written)?,
            _ if name == "uv.lock" || name == "pyproject.toml" => {
                found.read_toml(&text::parse_toml(&written, path)?)?
            }
            _ => {
                let next = "name a requirements.txt, pyproject.toml or uv.lock; `poetry export` writes the first";
                return Err(Failure::input(
                    format!("{} is not a list of packages that uv installs", path.display()),
                    next,
                ));
            }
        }
        Ok(found)
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
    }

    fn read_toml(&mut self, file: &toml::Table) -> Result<()> {
        let (is_lock, project) = (Kind::of(&self.path) == Kind::Lock, file.get("project"));
        let python = project
            .and_then(|project| project.get("requires-python"))
            .or(file.get("requires-python"));
        self.python = python.and_then(|python| python.as_str()?.parse().ok());
        let items = |value: Option<&toml::Value>| {
            value.and_then(toml::Value::as_array).cloned().unwrap_or_default()
        };
        if is_lock {
            self.folder()
                .join("pyproject.toml")
                .metadata()
                .or_fail("uv.lock needs the pyproject.toml beside it", "put it there")?;
            self.companions.push("pyproject.toml".into());
            let package = |row: &toml::Value| {
                Some(Package::new(row.get("name")?.as_str()?, row.get("version")?.as_str()?))
            };
            let all: Vec<Package> = items(file.get("package")).iter().filter_map(package).collect();
            // Which of several versions applies is for uv to say.
            self.pins = all
                .iter()
                .filter(|one| all.iter().filter(|other| other.name == one.name).count() == 1)
                .cloned()
                .collect();
        } else if project.is_none() {
            let next = "list the packages under [project], or name a requirements.txt";
            return Err(Failure::input(
                format!("{} has no [project] table", self.path.display()),
                next,
            ));
        } else {
            let lines = items(project.and_then(|project| project.get("dependencies")));
            // With a source of its own, a pin does not say which build it is.
            let has_source = |pin: &Package| {
                (|| file.get("tool")?.get("uv")?.get("sources")?.get(&pin.name))().is_some()
            };
            self.pins = lines
                .iter()
                .filter_map(|line| pin(line.as_str()?))
                .filter(|pin| !has_source(pin))
                .collect();
        }
        let beside = [".python-version", "uv.toml"].map(PathBuf::from);
        let present: Vec<PathBuf> =
            beside.into_iter().filter(|name| self.folder().join(name).is_file()).collect();
        self.companions.extend(present);
        Ok(())
    }

    fn read_lines(&mut self, first: &str) -> Result<()> {
        let (mut queue, mut index) = (vec![(PathBuf::new(), first.to_owned())], None);
        while let Some((folder, written)) = queue.pop() {
            for line in written.replace("\\\n", " ").lines() {
                let spaced = format!(" {}", line.replace('\t', " "));
                let line = spaced.split(" #").next().unwrap_or_default().trim();
                let (option, value) = line
                    .split_once([' ', '='])
                    .map_or((line, ""), |(option, value)| (option, value.trim()));
                let is_list = ["-r", "--requirement", "-c", "--constraint"].contains(&option);
                let local = match option {
                    _ if is_list => folder.join(value),
                    "-f" | "--find-links" => folder.join(value),
                    "-e" | "--editable" => value.split('[').next().unwrap_or_default().into(),
                    _ if line.starts_with('.') || option.ends_with(".whl") => {
                        option.split('[').next().unwrap_or_default().into()
                    }
                    _ => {
                        index = line
                            .split_once("/whl/")
                            .filter(|_| line.starts_with('-'))
                            .map(|(_, tag)| tag.trim_end_matches('/').to_owned())
                            .or(index);
                        self.pins.extend(pin(line));
                        continue;
                    }
                };
                if line.contains("://") || self.companions.contains(&local) {
                    continue;
                } else if self.companions.len() >= MOST_FILES {
                    let message = format!(
                        "{} includes more than the limit of {MOST_FILES} files",
                        self.path.display()
                    );
                    return Err(Failure::input(message, "check for a file that includes itself"));
                } else if is_list {
                    queue.push((
                        local.parent().unwrap_or(&folder).into(),
                        text::read(&self.folder().join(&local))?,
                    ));
                }
                self.companions.push(local);
            }
        }
        let from_index =
            self.pins.iter_mut().filter(|pin| pin.name == "torch" && !pin.version.contains('+'));
        from_index.zip(index).for_each(|(torch, tag)| torch.version += &format!("+{tag}"));
        Ok(())
    }
}

/// `None` for a range, and for a pin under a marker other than Linux's.
fn pin(line: &str) -> Option<Package> {
    static PIN: std::sync::LazyLock<Regex> = std::sync::LazyLock::new(|| {
        Regex::new(r#"^([\w.-]+) *(?:\[.*\])? *===? *([0-9][\w.+!]*) *(?:; *\w+ *== *['"][Ll]inux['"] *)?(?:--hash.*)?$"#).expect("the pattern is fixed")
    });
    PIN.captures(line.trim()).map(|found| Package::new(&found[1], &found[2]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pins_and_included_files_are_found_through_a_loop() {
        let folder = tempfile::tempdir().unwrap();
        let main = "\u{feff}# torch==1\r\n-r base.txt\r\n--extra-index-url https://x/whl/cu118/\r\n./w/a-1-py3-none-any.whl\r\n#-i https://x/whl/cpu\r\nb @ https://x/whl/b.zip\r\nnumpy>=2\r\nmlx==1; sys_platform == 'darwin'\r\n";
        std::fs::write(folder.path().join("r.txt"), main).unwrap();
        std::fs::write(
            folder.path().join("base.txt"),
            "-r base.txt\nTorch == 2.1.0 \\\n --hash=sha256:0\nJax_Cuda12_Plugin[x]==0.6 # why\n",
        )
        .unwrap();
        let found = Requirements::read(&folder.path().join("r.txt")).unwrap();
        assert_eq!(
            found.pins,
            [Package::new("torch", "2.1.0+cu118"), Package::new("jax-cuda12-plugin", "0.6")]
        );
        assert_eq!(found.companions, ["base.txt", "./w/a-1-py3-none-any.whl"].map(PathBuf::from));
    }
}
