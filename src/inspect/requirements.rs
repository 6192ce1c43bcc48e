//! A Python project's list of packages, as far as it can be read without resolving it.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::conda::Conda;
use super::python::project::{is_installable, lookup};
use super::requirement_line::{Line, Role};
use crate::resolve::Package;
use crate::util::{Failure, OrFail, Result, text};

const MAX_FILES: usize = 64;

/// The format of a requirements file: requirements.txt, pyproject.toml, uv.lock or environment.yml.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
    Text,
    Project,
    Lock,
    Conda,
}

impl Kind {
    pub fn of(path: &Path) -> Self {
        match path.extension().map(|ending| ending.to_string_lossy().to_lowercase()).as_deref() {
            Some("lock") => Self::Lock,
            Some("toml") => Self::Project,
            Some("yml" | "yaml") => Self::Conda,
            _ => Self::Text,
        }
    }
}

/// A file that lists Python packages, with the files that it includes.
#[derive(Clone, Debug, Default)]
pub struct Requirements {
    pub path: PathBuf,
    pub kind: Kind,
    /// The other files that installing it reads, relative to its folder.
    pub companions: Vec<PathBuf>,
    /// Its lines and those of the lists that it includes. A conda file has those of its pip section.
    pub lines: Vec<Line>,
    /// The packages that it names with an exact version.
    pub pins: Vec<Package>,
    /// Its `requires-python`.
    pub python: Option<pep440_rs::VersionSpecifiers>,
    pub conda: Option<Conda>,
    /// Some of `lines` differ from the file's, so the file itself cannot be installed.
    pub has_moved_paths: bool,
    /// The packages that a pyproject.toml or a lock takes from other folders, relative to its own.
    pub local_packages: Vec<(String, PathBuf)>,
}

fn items(value: Option<&Value>) -> impl Iterator<Item = &Value> {
    value.and_then(Value::as_array).into_iter().flatten()
}

impl Requirements {
    pub fn read(path: &Path) -> Result<Self> {
        let mut found = Self { path: path.into(), kind: Kind::of(path), ..Self::default() };
        let written = text::read(path)?;
        let name = path.file_name().unwrap_or_default();
        match found.kind {
            Kind::Text => found.read_lines(&written)?,
            Kind::Conda => {
                let conda = Conda::parse(&written, path)?;
                found.read_lines(&conda.pip.join("\n"))?;
                found.pins.extend(conda.pins());
                found.conda = Some(conda);
            }
            Kind::Lock if name == "uv.lock" => {
                found.read_lock(&text::parse_toml(&written, path)?)?
            }
            Kind::Project if name == "pyproject.toml" => {
                found.read_project(&text::parse_toml(&written, path)?)?
            }
            _ => {
                let next = "name a requirements.txt, pyproject.toml, uv.lock or environment.yml; `poetry export` writes the first";
                return Err(Failure::input(
                    format!("{} is not a list of packages that uv installs", path.display()),
                    next,
                ));
            }
        }
        if matches!(found.kind, Kind::Lock | Kind::Project) {
            let beside = [".python-version", "uv.toml"].map(PathBuf::from);
            let present: Vec<PathBuf> =
                beside.into_iter().filter(|name| found.folder().join(name).is_file()).collect();
            found.companions.extend(present);
        }
        Ok(found)
    }

    /// The job's `packages`, as a list in `folder`.
    pub fn of_packages(specs: &[String], folder: &Path) -> Self {
        let lines: Vec<Line> =
            specs.iter().filter_map(|spec| Line::parse(spec, Path::new(""))).collect();
        Self {
            path: folder.join("packages"),
            companions: lines.iter().filter_map(|line| line.path.clone()).collect(),
            pins: lines.iter().filter_map(Line::pin).collect(),
            lines,
            ..Self::default()
        }
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
    }

    /// The packages that it names itself.
    pub fn names(&self) -> Vec<String> {
        let lines = self.lines.iter().filter_map(|line| line.name.clone());
        let pins = self.pins.iter().map(|pin| pin.name.clone());
        let local = self.local_packages.iter().map(|(name, _)| name.clone());
        lines.chain(pins).chain(local).chain(self.conda.iter().flat_map(Conda::names)).collect()
    }

    pub fn sources(&self) -> impl Iterator<Item = &Line> {
        self.lines.iter().filter(|line| line.role == Role::Source)
    }

    pub fn has_extra_index(&self) -> bool {
        self.lines.iter().any(|line| line.role == Role::ExtraIndex)
    }

    fn read_lock(&mut self, file: &Table) -> Result<()> {
        self.python = file.get("requires-python").and_then(|python| python.as_str()?.parse().ok());
        self.folder()
            .join("pyproject.toml")
            .metadata()
            .or_fail("uv.lock needs the pyproject.toml beside it", "put it there")?;
        self.companions.push("pyproject.toml".into());
        let word = |value: Option<&Value>| value.and_then(Value::as_str).map(String::from);
        let mut all = Vec::new();
        for row in items(file.get("package")) {
            let Some(name) = word(row.get("name")) else { continue };
            let source = |key: &str| word(row.get("source")?.get(key));
            match ["editable", "directory", "path", "virtual"].into_iter().find_map(source) {
                Some(path) if path == "." => {}
                Some(path) => self.local_packages.push((name, path.into())),
                None => all
                    .extend(word(row.get("version")).map(|version| Package::new(&name, &version))),
            }
        }
        // If the lock has several versions of a package, only uv can tell which applies.
        let is_only =
            |one: &&Package| all.iter().filter(|other| other.name == one.name).count() == 1;
        self.pins = all.iter().filter(is_only).cloned().collect();
        Ok(())
    }

    fn read_project(&mut self, file: &Table) -> Result<()> {
        if !file.contains_key("project") {
            let next = "list the packages under [project], or name a requirements.txt";
            return Err(Failure::input(
                format!("{} has no [project] table", self.path.display()),
                next,
            ));
        }
        self.python = lookup(file, &["project", "requires-python"])
            .and_then(|python| python.as_str()?.parse().ok());
        let sources = lookup(file, &["tool", "uv", "sources"]).and_then(Value::as_table);
        let source_of = |line: &Line| {
            let is_it =
                |(name, _): &(&String, &Value)| Some(Package::new(name, "").name) == line.name;
            sources?.iter().find(is_it).map(|(_, source)| source)
        };
        for text in items(lookup(file, &["project", "dependencies"])).filter_map(Value::as_str) {
            let Some(mut line) = Line::parse(text, Path::new("")) else { continue };
            match source_of(&line) {
                // If the package has its own source, its version does not show which build it is.
                Some(source) => {
                    let path = source.get("path").and_then(Value::as_str).map(PathBuf::from);
                    if ["path", "git", "workspace"].iter().any(|key| source.get(key).is_some()) {
                        line.role = Role::Source;
                    }
                    self.local_packages.extend(line.name.clone().zip(path));
                }
                None => self.pins.extend(line.pin()),
            }
            self.lines.push(line);
        }
        // A dynamic list of dependencies is usually read from a file.
        let listed = lookup(file, &["tool", "setuptools", "dynamic", "dependencies", "file"]);
        let files: Vec<PathBuf> =
            items(listed).chain(listed).filter_map(Value::as_str).map(PathBuf::from).collect();
        self.companions.extend(files);
        Ok(())
    }

    /// pip reads a package's path from the current folder, which for requirements/base.txt is the one above.
    fn find_from_project_folder(&mut self, line: &mut Line) {
        let Some(path) =
            line.path.as_mut().filter(|_| matches!(line.role, Role::Source | Role::Package))
        else {
            return;
        };
        let above = Path::new("..").join(&*path);
        if !is_installable(&self.folder().join(&*path))
            && is_installable(&self.folder().join(&above))
        {
            *path = above;
            self.has_moved_paths = true;
        }
    }

    fn read_lines(&mut self, first: &str) -> Result<()> {
        let mut queue = vec![(PathBuf::new(), first.to_owned(), false)];
        while let Some((folder, written, is_constraint)) = queue.pop() {
            for mut line in
                written.replace("\\\n", " ").lines().filter_map(|line| Line::parse(line, &folder))
            {
                self.find_from_project_folder(&mut line);
                self.pins.extend(line.pin());
                if let Some(path) =
                    line.path.as_ref().filter(|path| !self.companions.contains(path))
                {
                    if self.companions.len() >= MAX_FILES {
                        let message = format!(
                            "{} includes more than the limit of {MAX_FILES} files",
                            self.path.display()
                        );
                        return Err(Failure::input(
                            message,
                            "check for a file that includes itself",
                        ));
                    }
                    if matches!(line.role, Role::Include | Role::Constraints) {
                        queue.push((
                            path.parent().unwrap_or(&folder).into(),
                            text::read(&self.folder().join(path))?,
                            is_constraint || line.role == Role::Constraints,
                        ));
                    }
                    self.companions.push(path.clone());
                }
                if !is_constraint && (line.role != Role::Include || line.path.is_none()) {
                    self.lines.push(line);
                }
            }
        }
        let index = self.lines.iter().rev().find_map(Line::index_tag);
        let torch =
            self.pins.iter_mut().find(|pin| pin.name == "torch" && !pin.version.contains('+'));
        if let Some((torch, tag)) = torch.zip(index) {
            torch.version += &format!("+{tag}");
        }
        Ok(())
    }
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
