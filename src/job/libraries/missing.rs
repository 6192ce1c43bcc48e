//! A library that a job needs and may not get, and the words for it.

use std::path::PathBuf;

use indicatif::HumanBytes;

use super::walk::Use;
use crate::cuda::Version;
use crate::util::Cause;

/// A library that is not sent, and that the pod is not known to have.
#[derive(Clone, Debug, PartialEq)]
pub struct Gap {
    /// The file that needs it.
    pub user: String,
    pub library: String,
    pub why: Why,
    pub usage: Use,
    /// The program cannot start without it, and no image that the job can get has it.
    pub is_fatal: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Why {
    NotFound,
    /// The program names it among its strings, so it may be optional.
    OpenedAndNotFound,
    /// The images have it without this symbol version or function, and so has this machine.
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

impl Gap {
    /// Joins the libraries that one file lacks for one reason, so that they make one message.
    pub fn merge(gaps: Vec<Self>) -> Vec<Self> {
        let mut merged: Vec<Self> = Vec::new();
        for gap in gaps {
            match merged.iter_mut().find(|other| (&other.user, &other.why) == (&gap.user, &gap.why))
            {
                Some(other) => other.library += &format!(", {}", gap.library),
                None => merged.push(gap),
            }
        }
        merged
    }

    pub fn cause(&self) -> Cause {
        match self.why {
            Why::TooOld { .. } => Cause::LibraryTooOld,
            _ => Cause::MissingLibrary,
        }
    }

    /// What is wrong, and what to do about it.
    pub fn explain(&self) -> (String, String) {
        let Self { user, library, .. } = self;
        let supply = "add its folder to LD_LIBRARY_PATH on this machine so that it is sent, \
                      or install it with --apt PACKAGE, or name an --image that has it";
        let upload =
            |copy: &PathBuf| format!("if the pod lacks it, add `--upload {}`", copy.display());
        match &self.why {
            Why::NotFound => (
                format!("{user} needs {library}: not found on this machine, and not known to be on the pod"),
                supply.into(),
            ),
            Why::OpenedAndNotFound => (
                format!("{user} may open {library} at run time: not found on this machine, and not known to be on the pod"),
                format!("if the job uses it, {supply}"),
            ),
            Why::TooOld { lacks } => (
                format!("{user} needs {lacks} from {library}, and neither this machine nor the pod's image has a copy that new"),
                "add the folder of the copy that it was built with to LD_LIBRARY_PATH on this machine, or name a newer --image".into(),
            ),
            Why::CopyNeedsNewerGlibc { copy, needed, newest } => (
                format!("{user} needs {library}, and {} cannot be sent: it needs glibc {needed}, and the pod's image has {newest}", copy.display()),
                format!("install it with --apt PACKAGE, or name an --image with glibc {needed} or later"),
            ),
            Why::TooLarge { copy, size } => (
                format!("{user} uses {library}, which is not sent because it is large ({})", HumanBytes(*size)),
                upload(copy),
            ),
            Why::PartOfPythonPackage { copy } => (
                format!("{user} needs {library}, which is not sent because it belongs to a Python package"),
                format!("install that package on the pod; {}", upload(copy)),
            ),
            Why::FixedPath => (
                format!("{user} loads {library} by that full path, which the pod is not known to have"),
                "link it with `-L FOLDER -l NAME` in place of the path, or name an --image that has the file".into(),
            ),
            Why::OwnLoader => (
                format!("{user} is started by the loader {library}, which the pod is not known to have"),
                "link it statically or for glibc's standard loader, or name an --image that has that loader".into(),
            ),
        }
    }
}
