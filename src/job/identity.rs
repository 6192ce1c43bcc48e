//! Digests of what a job runs. They show whether two measurements are of the same job.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Job, programs};
use crate::protocol::Install;
use crate::util::{OrFail, Result};

const CODE_ENDINGS: [&str; 9] = ["py", "sh", "so", "ptx", "cubin", "fatbin", "whl", "jl", "pl"];
/// Data files beyond these limits are identified by size and modification time, because reading a whole dataset
/// would delay every run.
const MAX_HASHED_FILE_BYTES: u64 = 16 << 20;
const MAX_HASHED_TOTAL_BYTES: u64 = 256 << 20;
const MAX_HASHED_FILES: usize = 2000;

/// The digests that identify a job: its code, its image and its inputs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    /// A digest of the job's code, and of what it installs.
    pub program: String,
    /// The image as the user named it, with its digest. Empty if an image is chosen for each GPU.
    pub image: String,
    /// A digest of the command, its variables, its volume and the uploads that are not code.
    pub inputs: String,
}

fn hash_file(digest: &mut blake3::Hasher, path: &Path) -> Result<()> {
    std::fs::File::open(path)
        .and_then(|file| digest.update_reader(file).map(drop))
        .or_fail(path.display(), "check its permissions")
}

/// Adds each uploaded file to one of the two digests, depending on whether it is code.
fn hash_uploads(
    job: &Job,
    program: &mut blake3::Hasher,
    inputs: &mut blake3::Hasher,
) -> Result<()> {
    let files = programs::reader(&job.uploads);
    let mut entries = files
        .list_now(&job.upload_names())
        .or_fail("the uploads cannot be listed", "check the paths")?
        .entries;
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    entries.dedup_by(|a, b| a.path == b.path);
    let mut hashed_bytes = 0;
    let mut hashed_files = 0;
    for entry in
        entries.iter().filter(|entry| !entry.is_dir && !entry.path.contains("__pycache__/"))
    {
        let source = files.source_of(&entry.path).or_fail(&entry.path, "rename the file")?;
        if job.file.as_ref().is_some_and(|file| {
            file.file_name() == source.file_name()
                && source.canonicalize().is_ok_and(|source| source == *file)
        }) {
            continue;
        }
        let is_code = job.inspect.iter().any(|(place, _)| *place == entry.path)
            || job.on_pod.requirements.as_ref() == Some(&entry.path)
            || Path::new(&entry.path)
                .extension()
                .is_some_and(|ending| CODE_ENDINGS.iter().any(|code| ending == *code));
        let digest = if is_code { &mut *program } else { &mut *inputs };
        digest.update(format!("{}\0{}\0", entry.path, entry.size).as_bytes());
        let is_within_limits = entry.size <= MAX_HASHED_FILE_BYTES
            && hashed_bytes < MAX_HASHED_TOTAL_BYTES
            && hashed_files < MAX_HASHED_FILES;
        if is_code || is_within_limits {
            hashed_bytes += entry.size;
            hashed_files += 1;
            hash_file(digest, &source)?;
        } else {
            digest.update(&entry.modified_ns.to_le_bytes());
        }
    }
    Ok(())
}

impl Identity {
    /// The job file is left out, because `adopt` changes it, and its settings are hashed anyway.
    pub fn of(job: &Job) -> Result<Self> {
        let on_pod = &job.on_pod;
        let mut program = blake3::Hasher::new();
        let mut inputs = blake3::Hasher::new();
        hash_uploads(job, &mut program, &mut inputs)?;
        for (_, source) in job.inspect.iter().filter(|(place, _)| place.starts_with('/')) {
            hash_file(&mut program, source)?;
        }
        for started in &on_pod.programs {
            program.update(started.path.as_bytes());
        }
        // If no code is uploaded, the command itself is the program.
        if program.count() == 0 {
            program.update(on_pod.command.as_deref().unwrap_or_default().as_bytes());
        }
        inputs.update(
            serde_json::json!([on_pod.command, on_pod.env, job.mount]).to_string().as_bytes(),
        );
        // Hashed only if set, so that jobs without them keep the digests that are already stored.
        let Install { apt, packages, setup, .. } = &on_pod.install;
        if !apt.is_empty() || !packages.is_empty() || setup.is_some() {
            program.update(serde_json::json!([apt, packages, setup]).to_string().as_bytes());
        }
        for input in &on_pod.inputs {
            inputs.update(
                serde_json::json!([input.path, input.url, input.fingerprint])
                    .to_string()
                    .as_bytes(),
            );
        }
        let short = |digest: blake3::Hasher| digest.finalize().to_hex()[..16].to_owned();
        Ok(Self {
            program: short(program),
            image: job.wanted.image.as_ref().map(|image| image.name.clone()).unwrap_or_default(),
            inputs: short(inputs),
        })
    }

    /// The identity of the same files with another command, other variables or other inputs.
    pub fn varied(&self, from: &Job, to: &Job) -> Self {
        let settings = |Job { on_pod, mount, .. }: &Job| {
            let inputs: Vec<_> = on_pod
                .inputs
                .iter()
                .map(|input| (&input.path, &input.url, &input.fingerprint))
                .collect();
            serde_json::json!([
                on_pod.command,
                on_pod.env,
                mount,
                on_pod.install.apt,
                on_pod.install.setup,
                inputs
            ])
            .to_string()
        };
        let changed = || {
            blake3::hash((self.inputs.clone() + &settings(to)).as_bytes()).to_hex()[..16].to_owned()
        };
        Self {
            program: self.program.clone(),
            image: to.wanted.image.as_ref().map(|image| image.name.clone()).unwrap_or_default(),
            inputs: if settings(from) == settings(to) { self.inputs.clone() } else { changed() },
        }
    }

    pub fn has_same_code(&self, other: &Self) -> bool {
        (&self.program, &self.image) == (&other.program, &other.image)
    }
}
