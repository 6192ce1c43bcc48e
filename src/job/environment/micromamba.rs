//! Uploads this machine's micromamba to a pod whose image has no conda.

use std::path::{Path, PathBuf};

use crate::inspect;
use crate::job::programs::UploadPlan;
use crate::util::{Cause, Exit, Failure, Result};

/// install.sh looks for it here, after the pod's own.
const PLACE: &str = ".gpudeploy/micromamba";

/// conda and mamba need their whole installation, so only micromamba can be uploaded.
fn find(base: &Path) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = [base.into(), base.join("bin")].into_iter().chain(std::env::split_paths(&path));
    let named = std::env::var_os("MAMBA_EXE")
        .map(PathBuf::from)
        .filter(|path| path.ends_with("micromamba"));
    let runs_on_pod = |path: &PathBuf| {
        path.is_file()
            && inspect::file(path).is_ok_and(|binary| binary.cpu.as_deref() == Some("x86_64"))
    };
    folders.map(|folder| folder.join("micromamba")).chain(named).find(runs_on_pod)
}

pub fn upload(upload_plan: &mut UploadPlan, base: &Path, force: bool) -> Result<()> {
    match find(base) {
        Some(source) => upload_plan.add_upload(PLACE.into(), source).map(drop),
        // The user's own image or machine may have one.
        None if upload_plan.has_own_image || force => Ok(()),
        None => Err(Failure::new(
            Exit::BadInput,
            Cause::MissingTool,
            "a conda environment needs micromamba or conda; the image has neither, and this machine has no Linux micromamba to upload",
            "put the Linux x86-64 micromamba from https://github.com/mamba-org/micromamba-releases on your PATH or in the job's folder, or name an --image that has conda",
        )),
    }
}
