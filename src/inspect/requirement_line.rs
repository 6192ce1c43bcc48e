//! One line of a pip requirements file.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use crate::resolve::Package;
use crate::util::os::slashed;

const ARCHIVES: [&str; 4] = [".whl", ".tar.gz", ".zip", ".tgz"];

/// What a line of a requirements file does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// A package from an index, or a wheel.
    Package,
    /// A folder, repository or archive that must be built.
    Source,
    /// `-r`.
    Include,
    /// `-c`.
    Constraints,
    ExtraIndex,
    OtherOption,
}

/// One parsed line of a requirements file.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    pub role: Role,
    /// The normalised package name. For a source with no name, it is guessed from the address.
    pub name: Option<String>,
    /// The whole line, or the part before `path`.
    before: String,
    /// A file or folder that it names, relative to the folder of the first list.
    pub path: Option<PathBuf>,
    after: String,
}

fn is_relative_path(word: &str) -> bool {
    !word.is_empty()
        && !word.contains("://")
        && !word.contains("${")
        && !word.starts_with("git+")
        && !word.starts_with('/')
}

/// Guesses the package's name from the address of a wheel, folder or repository.
fn name_in(address: &str) -> Option<String> {
    let last = match address.split_once("egg=") {
        Some((_, egg)) => egg.split(['&', '[']).next()?,
        None => address
            .split(['#', '?'])
            .next()?
            .trim_end_matches('/')
            .rsplit('/')
            .next()?
            .split('@')
            .next()?,
    };
    let is_archive = ARCHIVES.iter().any(|ending| last.ends_with(ending));
    let name = if is_archive { last.split('-').next()? } else { last.trim_end_matches(".git") };
    name.starts_with(|c: char| c.is_ascii_alphanumeric()).then(|| Package::new(name, "").name)
}

impl Line {
    /// Parses a line of a file that is in `folder`. `None` for a blank line or a comment.
    pub fn parse(written: &str, folder: &Path) -> Option<Self> {
        let spaced = format!(" {}", written.replace('\t', " "));
        let text = spaced.split(" #").next()?.split(" --hash").next()?.trim();
        if text.is_empty() {
            return None;
        }
        let (option, value) = match text.strip_prefix('-') {
            Some(rest) if rest.starts_with('-') => {
                text.split_once([' ', '=']).unwrap_or((text, ""))
            }
            Some(_) => text.split_at_checked(2).unwrap_or((text, "")),
            None => ("", text),
        };
        let value = value.trim();
        let whole = Self {
            role: Role::OtherOption,
            name: None,
            before: text.into(),
            path: None,
            after: String::new(),
        };
        let (role, folder) = match option {
            "" | "-e" | "--editable" => return Some(Self::requirement(whole, option, value)),
            "-r" | "--requirement" => (Role::Include, folder),
            "-c" | "--constraint" => (Role::Constraints, folder),
            "-f" | "--find-links" => (Role::OtherOption, folder),
            "-i" | "--index-url" => (Role::OtherOption, Path::new("")),
            "--extra-index-url" => (Role::ExtraIndex, Path::new("")),
            _ => return Some(whole),
        };
        let value = value.trim_matches(['"', '\'']);
        let is_list = matches!(role, Role::Include | Role::Constraints);
        Some(if is_relative_path(value) || is_list && value.starts_with('/') {
            Self { role, before: format!("{option} "), path: Some(folder.join(value)), ..whole }
        } else {
            Self { role, ..whole }
        })
    }

    fn requirement(whole: Self, option: &str, value: &str) -> Self {
        let name_end = value
            .find(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c))
            .unwrap_or(value.len());
        let (name, rest) = value.split_at(name_end);
        let after_extras = rest
            .trim_start()
            .strip_prefix('[')
            .and_then(|rest| rest.split_once(']'))
            .map_or(rest, |(_, rest)| rest);
        let named = Some(Package::new(name, "").name);
        let is_address = !option.is_empty()
            || value.starts_with(['.', '/'])
            || rest.starts_with(['/', ':', '+'])
            || ARCHIVES.iter().any(|ending| name.ends_with(ending));
        let (name, address) = match after_extras.trim_start().strip_prefix('@') {
            Some(address) => (named, address.trim_start()),
            None if is_address => (None, value),
            None => return Self { role: Role::Package, name: named, ..whole },
        };
        let place = address.split(['[', ';']).next().unwrap_or_default().trim_end();
        let is_wheel = place.split(['#', '?']).next().is_some_and(|file| file.ends_with(".whl"));
        let line = Self {
            role: if is_wheel { Role::Package } else { Role::Source },
            name: name.or_else(|| name_in(place)),
            ..whole
        };
        let path =
            place.strip_prefix("file:").filter(|path| !path.starts_with('/')).unwrap_or(place);
        let path = path.split('#').next().unwrap_or_default();
        if !is_relative_path(path) || path.starts_with("file:") {
            return line;
        }
        Self {
            before: line.before[..line.before.len() - address.len()].into(),
            path: Some(path.into()),
            after: address[place.len()..].into(),
            ..line
        }
    }

    /// The line's text, with its relative path put under `folder`, the folder of the first requirements file.
    pub fn written(&self, folder: &Path) -> String {
        let path = self.path.as_ref().map(|path| slashed(&folder.join(path))).unwrap_or_default();
        format!("{}{path}{}", self.before, self.after)
    }

    /// It names a package and no version or address.
    pub fn is_any_version(&self) -> bool {
        self.path.is_none() && !self.before.contains(['=', '<', '>', '@', '/', ';'])
    }

    /// False for several names on one line, and for a single `=`. uv checks everything else.
    pub fn is_well_formed(&self) -> bool {
        let requirement = self.before.split(';').next().unwrap_or_default();
        if self.role != Role::Package || self.path.is_some() || requirement.contains(['@', '/']) {
            return true;
        }
        let rest = requirement
            .trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "._-".contains(c));
        let versions = rest
            .split_once(']')
            .map_or(rest, |(_, versions)| versions)
            .trim()
            .trim_matches(['(', ')']);
        rest.len() < requirement.len()
            && (versions.is_empty() || versions.parse::<pep440_rs::VersionSpecifiers>().is_ok())
    }

    /// The file or folder of this machine that a package is taken from, if the line gives its full path.
    pub fn absolute_path(&self) -> Option<&str> {
        let address = self
            .before
            .rsplit_once("file://")
            .map_or(self.before.trim_start_matches("-e "), |(_, path)| path);
        let is_package =
            matches!(self.role, Role::Package | Role::Source) && !self.before.contains("git+");
        Some(address).filter(|path| is_package && path.starts_with('/'))
    }

    pub fn has_marker(&self) -> bool {
        self.before.contains(';') || self.after.contains(';')
    }

    pub fn has_upper_limit(&self) -> bool {
        let requirement = self.before.split(';').next().unwrap_or_default();
        ["==", "<", "~="].iter().any(|operator| requirement.contains(operator))
    }

    /// The `cu118` of a PyTorch index.
    pub fn index_tag(&self) -> Option<String> {
        let text = Some(self.written(Path::new("")))
            .filter(|_| self.name.is_none() && self.before.starts_with('-'))?;
        let (_, tag) = text.split_once("/whl/")?;
        Some(tag.trim_end_matches('/').to_owned())
    }

    /// The exact version that the line requires. `None` for a range, and for a pin with a marker other than Linux.
    pub fn pin(&self) -> Option<Package> {
        static PIN: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"^([[:word:].-]+) *(?:\[.*\])? *===? *([0-9][[:word:].+!]*) *(?:; *[[:word:]]+ *== *['"][Ll]inux['"] *)?$"#)
                .expect("the pattern is fixed")
        });
        PIN.captures(&self.before).map(|found| Package::new(&found[1], &found[2]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gives_its_role_its_package_and_the_path_that_must_be_uploaded() {
        let cases = [
            (
                "Flash_Attn[x] >=2 ; os_name=='posix' # why",
                "Package flash-attn",
                "Flash_Attn[x] >=2 ; os_name=='posix'",
            ),
            ("a==1 --hash=sha256:0", "Package a", "a==1"),
            ("submodules/simple-knn", "Source simple-knn", "job/submodules/simple-knn"),
            ("-e .[dev]", "Source ", "-e job/.[dev]"),
            ("b[x] @ file:./vendor/c ; a > '1'", "Source b", "b[x] @ job/./vendor/c ; a > '1'"),
            ("git+https://x/y/CLIP.git@main", "Source clip", "git+https://x/y/CLIP.git@main"),
            ("-e git+ssh://git@x/y#egg=z", "Source z", "-e git+ssh://git@x/y#egg=z"),
            (
                "https://x/flash_attn-2.7+cu12-cp312.whl",
                "Package flash-attn",
                "https://x/flash_attn-2.7+cu12-cp312.whl",
            ),
            ("a-1-py3-none-any.whl", "Package a", "job/a-1-py3-none-any.whl"),
            ("--extra-index-url=./whl", "ExtraIndex ", "--extra-index-url job/./whl"),
            ("-rbase.txt", "Include ", "-r job/lists/base.txt"),
            ("-f /opt/wheels", "OtherOption ", "-f /opt/wheels"),
        ];
        for (text, kind, written) in cases {
            let line = Line::parse(text, Path::new("lists")).unwrap();
            assert_eq!(
                format!("{:?} {}", line.role, line.name.as_deref().unwrap_or_default()),
                kind,
                "{text}"
            );
            assert_eq!(line.written(Path::new("job")), written);
        }
    }
}
