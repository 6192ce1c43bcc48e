//! Works out which local files a job uploads, and which of them decide the GPU.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use super::command::{Started, started};
use super::install::place_beside;
use crate::cuda::Binary;
use crate::inspect;
use crate::inspect::requirements::{Kind, Requirements};
use crate::protocol::{Libraries, ProgramPath};
use crate::transfer::{Disk, Durability, Listing, place_of};
use crate::util::os::slashed;
use crate::util::{Cause, Exit, Failure, OrFail, Result, text};

/// A file under these folders comes from the image, even if this machine has a file at the same path.
const SYSTEM_FOLDERS: [&str; 8] =
    ["/bin", "/sbin", "/usr", "/lib", "/lib64", "/etc", "/dev", "/proc"];

const PYTHON_LAUNCHERS: [&str; 5] = ["torchrun", "accelerate", "deepspeed", "vllm", "pytest"];

/// Build tools, each with the file that names what it builds.
const BUILD_FILES: [(&str, &str); 5] = [
    ("make", "Makefile"),
    ("make", "makefile"),
    ("cmake", "CMakeLists.txt"),
    ("cargo", "Cargo.toml"),
    ("meson", "meson.build"),
];

fn outside_job(list: &str, path: &Path) -> Failure {
    let message =
        format!("{list} names {}, which is outside the job's folder or missing", path.display());
    Failure::input(message, "run the job from a folder that holds both")
}

/// The files that a job uploads and the programs that it starts. It is filled in as the settings are read.
#[derive(Default)]
pub struct UploadPlan {
    /// Where the network volume is mounted on the pod.
    pub volume: Option<PathBuf>,
    /// True if the job runs on the user's own image or machine, whose files we do not know.
    pub has_own_image: bool,
    /// True if the job runs on this machine or shares its disk. An absolute path is then read in place, and not uploaded.
    pub shares_disk: bool,
    /// The job's `setup` script, which runs before its command.
    pub setup: Option<String>,
    /// Each upload's place on the pod, and its source.
    pub uploads: Vec<(String, PathBuf)>,
    /// The place and source of each file that has been inspected.
    pub inspect: Vec<(String, PathBuf)>,
    /// What was found in each file of `inspect`, in the same order.
    pub binaries: Vec<Binary>,
    /// Wheels and folders, which decide the plan and are not uploaded.
    pub packages: Vec<PathBuf>,
    /// The programs that are checked on the pod before the job starts.
    pub programs: Vec<ProgramPath>,
    /// The names of the programs that the job starts. They decide which images are suitable.
    pub tools: Vec<String>,
    pub libraries: Libraries,
    /// The last listing, and how many uploads there were then. Uploads are only ever added.
    pub listed: Option<(usize, Listing)>,
    /// The place of each program from outside the job's folder, by the word that names it.
    pub moved: BTreeMap<String, String>,
    /// The places that the pod fills by itself.
    pub inputs: Vec<String>,
    pub warnings: Vec<String>,
}

/// Resolves `.` and `..` in a path, without looking at the disk.
pub fn normalize(path: &Path) -> PathBuf {
    let mut normalize = PathBuf::new();
    for part in path.components().filter(|part| *part != Component::CurDir) {
        if part == Component::ParentDir && normalize.file_name().is_some() {
            _ = normalize.pop()
        } else {
            normalize.push(part)
        }
    }
    normalize
}

/// A view of the uploads by their places, which leaves out what .gitignore matches.
pub fn reader(uploads: &[(String, PathBuf)]) -> Disk {
    Disk::new(Path::new("/nonexistent"), Durability::None)
        .reading_from(uploads.iter().cloned())
        .obeying_gitignore()
}

/// Names each program from outside the job's folder by its place on the pod.
pub fn rename_programs(command: &str, moved: &BTreeMap<String, String>) -> Result<String> {
    let mut rewritten = command.to_owned();
    // How far earlier replacements have moved the rest of the text.
    let mut shift = 0_isize;
    for found in started(command) {
        let Some(place) = moved.get(&found.word.text) else { continue };
        let up = "../".repeat(normalize(&found.folder).components().count());
        let word = shlex::try_quote(&format!("./{up}{place}"))
            .or_fail(place, "rename the file")?
            .into_owned();
        let span = found.word.span.start.saturating_add_signed(shift)
            ..found.word.span.end.saturating_add_signed(shift);
        shift += word.len() as isize - span.len() as isize;
        rewritten.replace_range(span, &word);
    }
    Ok(rewritten)
}

impl UploadPlan {
    /// Adds a path as the user wrote it. Returns its place on the pod.
    pub fn upload(&mut self, path: &str, base: &Path) -> Result<String> {
        let written = normalize(Path::new(path));
        let source = normalize(&base.join(path));
        // A path that exists is not a glob, even if a folder's name has brackets in it.
        let is_elsewhere = (written.has_root() || written.starts_with("..")) && source.exists();
        let name =
            written.file_name().filter(|_| is_elsewhere).map_or(written.as_path(), Path::new);
        self.add_upload(place_of(&name.to_string_lossy()), source)
    }

    /// Adds an upload at a given place. Fails if another file already has that place.
    pub fn add_upload(&mut self, place: String, source: PathBuf) -> Result<String> {
        match self.uploads.iter().find(|(other, _)| *other == place) {
            Some((_, other)) if *other != source => {
                let message = format!(
                    "{} and {} would both be `{place}` on the pod",
                    other.display(),
                    source.display()
                );
                return Err(Failure::input(message, "upload a folder that holds both"));
            }
            Some(_) => {}
            None => self.uploads.push((place.clone(), source)),
        }
        Ok(place)
    }

    pub fn add_program(&mut self, place: &str, source: &Path) -> Result<()> {
        if self.inspect_file(place, source)? {
            self.programs.push(ProgramPath { path: format!("./{place}"), required: true });
        }
        Ok(())
    }

    /// Inspects a file. Returns false if it was already inspected.
    pub fn inspect_file(&mut self, place: &str, source: &Path) -> Result<bool> {
        if self.inspect.iter().any(|(known, _)| known == place) {
            return Ok(false);
        }
        let data = inspect::map(source)?;
        if data.starts_with(b"#!")
            && data.split(|&byte| byte == b'\n').next().is_some_and(|line| line.ends_with(b"\r"))
        {
            return Err(Failure::input(
                format!("{place} has Windows line endings, so the pod cannot start it"),
                "save it with LF line endings",
            ));
        }
        if let Some(line) =
            data.strip_prefix(b"#!").and_then(|rest| rest.split(|&byte| byte == b'\n').next())
        {
            self.tools.extend(String::from_utf8_lossy(line).split([' ', '/']).map(String::from));
        }
        self.binaries.push(inspect::bytes(place, &data)?);
        self.inspect.push((place.to_owned(), source.to_owned()));
        Ok(true)
    }

    /// Whether the pod reads this path without an upload: from its volume, or from a disk that it shares with us.
    fn is_on_volume(&self, path: &Path) -> bool {
        self.volume.as_ref().is_some_and(|volume| path.starts_with(volume))
            || self.shares_disk && path.has_root()
    }

    fn inspect_in_place(&mut self, path: &Path) -> Result<()> {
        if self.shares_disk && path.has_root() && path.is_file() {
            self.inspect_file(&path.to_string_lossy(), path)?;
        }
        Ok(())
    }

    /// Adds a path that was given with `--binary`.
    pub fn add_binary(&mut self, path: &str, base: &Path) -> Result<()> {
        let is_in_image = self.has_own_image && path.starts_with('/') && !Path::new(path).exists();
        let is_package = inspect::is_package(&base.join(path));
        if self.is_on_volume(Path::new(path)) && !(self.shares_disk && is_package) || is_in_image {
            self.programs.push(ProgramPath { path: path.into(), required: true });
            return self.inspect_in_place(Path::new(path));
        }
        if is_package {
            self.packages.push(normalize(&base.join(path)));
            return Ok(());
        }
        let place = self.upload(path, base)?;
        self.add_program(&place, &normalize(&base.join(path)))
    }

    /// Uploads a requirements file, and the files that it refers to. Returns its place on the pod, and its content.
    pub fn add_requirements(&mut self, path: &str, base: &Path) -> Result<(String, Requirements)> {
        let list = Requirements::read(&normalize(&base.join(path)))?;
        let place = self.upload(path, base)?;
        self.upload_included_files(&list, &place)?;
        for (name, folder) in &list.local_packages {
            let source = normalize(&list.folder().join(folder));
            match place_beside(&place, folder).filter(|_| source.exists()) {
                Some(beside) => _ = self.add_upload(slashed(&beside), source)?,
                // The other packages of a lock file can be installed without it.
                None if list.kind == Kind::Lock => self.warnings.push(format!(
                    "{name} is not installed, since {} is not inside the job's folder",
                    folder.display()
                )),
                None => return Err(outside_job(path, folder)),
            }
        }
        if let Some(package) = list.conda.as_ref().and_then(|conda| conda.foreign_package()) {
            return Err(Failure::new(
                Exit::BadInput,
                Cause::BadRequirements,
                format!(
                    "{path} was exported on Windows or macOS: it lists {package}, which Linux does not have"
                ),
                "export it again with `conda env export --from-history`",
            ));
        }
        Ok((place, list))
    }

    /// Uploads the files that a requirements file reads, and asks for an image that can install it.
    pub fn upload_included_files(&mut self, list: &Requirements, place: &str) -> Result<()> {
        for companion in &list.companions {
            let beside =
                place_beside(place, companion).ok_or_else(|| outside_job(place, companion))?;
            self.add_upload(slashed(&beside), normalize(&list.folder().join(companion)))?;
        }
        self.tools.push("uv".into());
        Ok(())
    }

    /// Whether `setup` builds this program. A local copy is then an old build, perhaps for another GPU.
    pub fn is_built_by_setup(&self, place: &str, base: &Path) -> bool {
        let Some(setup) = &self.setup else { return false };
        let name = place.rsplit('/').next().unwrap_or_default();
        let is_word_in = |text: &str, word: &str| {
            text.split(|c: char| !c.is_alphanumeric() && !"_-.+".contains(c))
                .any(|other| other == word)
        };
        let recipes = BUILD_FILES.iter().filter(|(tool, _)| is_word_in(setup, tool));
        let mut recipes = recipes.filter_map(|(_, file)| text::read(&base.join(file)).ok());
        let is_compiled =
            inspect::map(&base.join(place)).is_ok_and(|data| !data.starts_with(b"#!"));
        let outputs: Vec<&str> = setup.split_whitespace().collect();
        let is_output = outputs.windows(2).any(|pair| pair[0] == "-o" && is_word_in(pair[1], name));
        is_compiled && (is_output || recipes.any(|recipe| is_word_in(&recipe, name)))
    }

    pub fn starts_python(&self) -> bool {
        self.tools
            .iter()
            .any(|tool| tool.starts_with("python") || PYTHON_LAUNCHERS.contains(&tool.as_str()))
    }

    /// Inspects the uploaded TensorRT engines. An engine looks like data, but loads on only one GPU architecture.
    pub fn add_engines(&mut self, uploads: &Listing) -> Result<()> {
        let is_engine = |path: &&String| {
            [".engine", ".plan", ".trt"].iter().any(|ending| path.ends_with(ending))
        };
        for place in uploads
            .entries
            .iter()
            .filter(|entry| !entry.is_dir)
            .map(|entry| &entry.path)
            .filter(is_engine)
        {
            self.inspect_file(
                place,
                &reader(&self.uploads).source_of(place).or_fail(place, "rename the file")?,
            )?;
        }
        Ok(())
    }

    /// Adds the files that a command starts. Returns the command, in which each program from outside the job's
    /// folder is named by its place on the pod.
    pub fn add_command(&mut self, command: &str, base: &Path) -> Result<String> {
        for found in started(command) {
            if let Some(place) = self.add_started(&found, base)? {
                self.moved.insert(found.word.text, place);
            }
        }
        rename_programs(command, &self.moved)
    }

    /// Adds one file that a command starts. Returns its place on the pod if the command must be changed to name it.
    fn add_started(&mut self, found: &Started, base: &Path) -> Result<Option<String>> {
        let word = &found.word.text;
        if !found.is_script {
            self.tools.push(word.rsplit('/').next().unwrap_or_default().to_owned());
        }
        let path = normalize(&found.folder.join(word));
        let text = slashed(&path);
        let is_outside = path.has_root() || path.starts_with("..");
        let is_by_name = !found.is_script && !word.contains('/');
        let is_system = SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder));
        // A file inside an uploaded folder comes from wherever that folder does.
        let uploaded = reader(&self.uploads)
            .source_of(&text)
            .ok()
            .filter(|source| !is_outside && source.is_file());
        let is_input =
            uploaded.is_none() && self.inputs.iter().any(|input| path.starts_with(input));
        let is_local = !self.is_on_volume(&path)
            && !is_input
            && !is_system
            && !found.folder.has_root()
            && (uploaded.is_some() || base.join(&path).is_file());

        let is_built = is_local && !found.is_script && self.is_built_by_setup(&text, base);
        if is_local && !is_by_name && !is_built {
            let source = uploaded.unwrap_or_else(|| normalize(&base.join(&path)));
            let place = self.add_upload(place_of(&text), source.clone())?;
            if !found.is_script {
                self.add_program(&place, &source)?;
            }
            return Ok(is_outside.then_some(place));
        }
        let could_be_on_pod = is_by_name
            || is_system
            || is_input
            || self.setup.is_some()
            || self.is_on_volume(&path)
            || path.has_root() && self.has_own_image;
        if found.must_exist && !could_be_on_pod {
            let next = if path.has_root() {
                "check the path; a file on a network volume needs --volume"
            } else {
                "check the path, or build it first"
            };
            return Err(Failure::new(
                Exit::BadInput,
                Cause::FileNotFound,
                format!("the command starts {word}, and there is no such file"),
                next,
            ));
        }
        if !is_by_name && !is_system && !found.is_script {
            self.inspect_in_place(&path)?;
        }
        if !is_by_name && !is_system || is_by_name && self.has_own_image {
            let path = if is_by_name { word.clone() } else { slashed(&Path::new(".").join(&path)) };
            self.programs.push(ProgramPath { path, required: found.must_exist && !is_by_name });
        }
        Ok(None)
    }

    /// Lists every file that will be uploaded. Fails if an upload does not exist.
    pub fn list(&mut self) -> Result<Listing> {
        let listing = match self.listed.take() {
            Some((count, listing)) if count == self.uploads.len() => listing,
            _ => self.list_anew()?,
        };
        Ok(self.listed.insert((self.uploads.len(), listing)).1.clone())
    }

    fn list_anew(&self) -> Result<Listing> {
        let names: Vec<String> = self.uploads.iter().map(|(place, _)| place.clone()).collect();
        let listing = reader(&self.uploads)
            .list_now(&names)
            .or_fail("the uploads cannot be listed", "upload fewer files")?;
        match listing
            .missing
            .first()
            .and_then(|name| self.uploads.iter().find(|(place, _)| place == name))
        {
            Some((_, source)) => Err(Failure::new(
                Exit::BadInput,
                Cause::FileNotFound,
                format!("there is no {} to upload", source.display()),
                "check the path",
            )),
            None => Ok(listing),
        }
    }
}
