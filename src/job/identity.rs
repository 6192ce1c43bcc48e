//! Digests of what a job runs, by which a measurement is known to be of the same job.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Job, programs};
use crate::protocol::Install;
use crate::util::{OrFail, Result};

const CODE_ENDINGS: [&str; 9] = ["py", "sh", "so", "ptx", "cubin", "fatbin", "whl", "jl", "pl"];
/// Data beyond these is known by its size and time, since reading a whole dataset would hold up every run.
const LARGEST_READ: u64 = 16 << 20;
const MOST_READ: (u64, usize) = (256 << 20, 2000);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    pub program: String,
    /// As the user named it, with its digest; empty where it is chosen for each GPU.
    pub image: String,
    /// The command, its variables, its volume and the uploads that are not code.
    pub inputs: String,
}

fn hash_file(digest: &mut blake3::Hasher, path: &Path) -> Result<()> {
    std::fs::File::open(path)
        .and_then(|file| digest.update_reader(file).map(drop))
        .or_fail(path.display(), "check its permissions")
}

impl Identity {
    /// The job file is left out, since `adopt` changes it and all that it says is here already.
    pub fn of(job: &Job) -> Result<Self> {
        let (files, on_pod) = (programs::reader(&job.uploads), &job.on_pod);
        let mut entries = files
            .list_now(&job.upload_names())
            .or_fail("the uploads cannot be listed", "check the paths")?
            .entries;
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        entries.dedup_by(|a, b| a.path == b.path);
        let (mut program, mut inputs, mut read) =
            (blake3::Hasher::new(), blake3::Hasher::new(), (0, 0));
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
                || on_pod.requirements.as_ref() == Some(&entry.path)
                || Path::new(&entry.path)
                    .extension()
                    .is_some_and(|ending| CODE_ENDINGS.iter().any(|code| ending == *code));
            let digest = if is_code { &mut program } else { &mut inputs };
            digest.update(format!("{}\0{}\0", entry.path, entry.size).as_bytes());
            if is_code || entry.size <= LARGEST_READ && read.0 < MOST_READ.0 && read.1 < MOST_READ.1
            {
                read = (read.0 + entry.size, read.1 + 1);
                hash_file(digest, &source)?;
            } else {
                digest.update(&entry.modified_ns.to_le_bytes());
            }
        }
        for (_, source) in job.inspect.iter().filter(|(place, _)| place.starts_with('/')) {
            hash_file(&mut program, source)?;
        }
        on_pod.programs.iter().for_each(|path| _ = program.update(path.path.as_bytes()));
        // A command that brings no code is its own program.
        if program.count() == 0 {
            program.update(on_pod.command.as_deref().unwrap_or_default().as_bytes());
        }
        inputs.update(
            serde_json::json!([on_pod.command, on_pod.env, job.mount]).to_string().as_bytes(),
        );
        // Only where set, so that the digests of jobs without them stay as they were recorded.
        let Install { apt, packages, setup, .. } = &on_pod.install;
        if !apt.is_empty() || !packages.is_empty() || setup.is_some() {
            program.update(serde_json::json!([apt, packages, setup]).to_string().as_bytes());
        }
        let short = |digest: blake3::Hasher| digest.finalize().to_hex()[..16].to_owned();
        Ok(Self {
            program: short(program),
            image: job.wanted.image.as_ref().map(|image| image.name.clone()).unwrap_or_default(),
            inputs: short(inputs),
        })
    }

    pub fn has_same_code(&self, other: &Self) -> bool {
        (&self.program, &self.image) == (&other.program, &other.image)
    }
}
