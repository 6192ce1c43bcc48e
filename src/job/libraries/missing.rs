//! A library that a job needs and may not get, and the message that explains it.

use std::path::PathBuf;

use indicatif::HumanBytes;

use super::walk::Usage;
use crate::cuda::Version;
use crate::util::Cause;

/// A library that is not uploaded, and that the pod is not known to have.
#[derive(Clone, Debug, PartialEq)]
pub struct MissingLibrary {
    /// The file that needs it.
    pub user: String,
    pub library: String,
    pub reason: Reason,
    pub usage: Usage,
    /// True if the program cannot start without it, and no image that the job can get has it.
    pub is_fatal: bool,
}

/// The reason why we cannot supply a library.
#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    NotFound,
    /// The program has its name only among its strings, so it may be optional.
    OpenedAndNotFound,
    /// The copies in the images and on this machine all lack this symbol version or function.
    TooOld {
        lacks: String,
    },
    CopyNeedsNewerGlibc {
        copy: PathBuf,
        needed: Version,
        newest: Version,
    },
    TooLarge {
        copy: PathBuf,
        size: u64,
    },
    /// Our copy could hide the one in the same package on the pod.
    PartOfPythonPackage {
        copy: PathBuf,
    },
    /// The program names it by an absolute path, so no search path can supply it.
    FixedPath,
    /// The program's loader is not the standard one.
    OwnLoader,
}

impl MissingLibrary {
    /// Joins the libraries that one file lacks for one reason, so that they make one message.
    pub fn merge(missing_libraries: Vec<Self>) -> Vec<Self> {
        let mut merged: Vec<Self> = Vec::new();
        for missing in missing_libraries {
            match merged
                .iter_mut()
                .find(|other| (&other.user, &other.reason) == (&missing.user, &missing.reason))
            {
                Some(other) => other.library += &format!(", {}", missing.library),
                None => merged.push(missing),
            }
        }
        merged
    }

    pub fn cause(&self) -> Cause {
        match self.reason {
            Reason::TooOld { .. } => Cause::LibraryTooOld,
            _ => Cause::MissingLibrary,
        }
    }

    /// What is wrong, and what to do about it.
    pub fn explain(&self) -> (String, String) {
        let Self { user, library, .. } = self;
        let supply = "add its folder to LD_LIBRARY_PATH on this machine so that it is uploaded, \
                      or install it with --apt PACKAGE, or name an --image that has it";
        let upload =
            |copy: &PathBuf| format!("if the pod lacks it, add `--upload {}`", copy.display());
        match &self.reason {
            Reason::NotFound => (
                format!("{user} needs {library}: not found on this machine, and not known to be on the pod"),
                format!("{supply}. If the program was built on another machine, build it again here or with --setup"),
            ),
            Reason::OpenedAndNotFound => (
                format!("{user} may open {library} at run time: not found on this machine, and not known to be on the pod"),
                format!("if the job uses it, {supply}"),
            ),
            Reason::TooOld { lacks } => (
                format!("{user} needs {lacks} from {library}, and neither this machine nor the pod's image has a copy that new"),
                "add the folder of the copy that it was built with to LD_LIBRARY_PATH on this machine, or name a newer --image".into(),
            ),
            Reason::CopyNeedsNewerGlibc { copy, needed, newest } => (
                format!("{user} needs {library}, and {} cannot be uploaded: it needs glibc {needed}, and the pod's image has {newest}", copy.display()),
                format!("install it with --apt PACKAGE, or name an --image with glibc {needed} or later"),
            ),
            Reason::TooLarge { copy, size } => (
                format!("{user} uses {library}, which is not uploaded because it is large ({})", HumanBytes(*size)),
                upload(copy),
            ),
            Reason::PartOfPythonPackage { copy } => (
                format!("{user} needs {library}, which is not uploaded because it belongs to a Python package"),
                format!("install that package on the pod; {}", upload(copy)),
            ),
            Reason::FixedPath => (
                format!("{user} loads {library} by that full path, which the pod is not known to have"),
                "link it with `-L FOLDER -l NAME` in place of the path, or name an --image that has the file".into(),
            ),
            Reason::OwnLoader => (
                format!("{user} is started by the loader {library}, which the pod is not known to have"),
                "link it statically or for glibc's standard loader, or name an --image that has that loader".into(),
            ),
        }
    }
}
