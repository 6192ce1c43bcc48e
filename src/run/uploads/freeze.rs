//! Fixes a job's uploads: takes the digest of each file, and copies those that are small enough to keep.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use secrecy::SecretString;

use super::copies::{Copies, size_limit};
use super::keys;
use crate::job::job_file::read_job_file;
use crate::job::{Commit, Job, addresses, programs};
use crate::run::Client;
use crate::transfer::packed::{InPack, Stored, UploadManifest, blob};
use crate::transfer::{Digest, Disk, Entry};
use crate::util::threads::in_parallel;
use crate::util::{OrFail, Result, text};

pub(super) const LARGEST_PACKED: u64 = 128 << 10;
const USUAL_PACK: u64 = 1 << 20;
const LARGEST_PACK: usize = 4 << 20;
/// A larger file is recorded by its digest alone.
const LARGEST_COPIED: u64 = 512 << 20;
const FILES_READ_AT_ONCE: usize = 256;
const IF_UNREADABLE: &str = "check its permissions, and that nothing is writing it";

type Content = (Vec<u8>, Digest);

/// Builds a manifest, one file at a time.
struct Freezer<'a> {
    copies: &'a Copies,
    /// How many more bytes may be copied.
    room: u64,
    files: Vec<Stored>,
    pack: Vec<u8>,
    /// The index in `files` of each file in the unfinished pack, and its offset there.
    in_pack: Vec<(usize, u64)>,
    offsets: HashMap<Digest, u64>,
}

/// Packs end after files that are chosen by name, so that an edit changes one pack and not all that follow.
fn ends_pack(entry: &Entry) -> bool {
    let hash = blake3::hash(entry.path.as_bytes());
    let draw = u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"));
    draw % USUAL_PACK < entry.size.next_power_of_two().max(256)
}

impl Freezer<'_> {
    /// `small` is the content of a file that goes into a pack, with its digest.
    fn add(&mut self, mut entry: Entry, source: &Path, small: Option<Content>) -> io::Result<()> {
        let may_end_pack = (1..=LARGEST_PACKED).contains(&entry.size) && ends_pack(&entry);
        if entry.size > LARGEST_PACKED {
            self.finish_pack();
            entry.digest = Some(self.copy(source, entry.size)?);
        } else if let Some((content, digest)) = small {
            (entry.digest, entry.size) = (Some(digest), content.len() as u64);
            let offset = *self.offsets.entry(digest).or_insert_with(|| {
                self.pack.extend(&content);
                (self.pack.len() - content.len()) as u64
            });
            self.in_pack.extend((entry.size > 0).then_some((self.files.len(), offset)));
        }
        self.files.push(Stored { entry, pack: None });
        if may_end_pack || self.pack.len() >= LARGEST_PACK {
            self.finish_pack();
        }
        Ok(())
    }

    fn copy(&mut self, source: &Path, size: u64) -> io::Result<Digest> {
        let mut file = File::open(source)?;
        let stamp = |file: &File| file.metadata().and_then(|now| Ok((now.len(), now.modified()?)));
        let before = (size, stamp(&file)?.1);
        let check = |file: &File| match stamp(file)? == before {
            true => Ok(()),
            false => Err(io::Error::other("it changed while it was being read")),
        };
        let digest = Digest::of_file(&file)?;
        if size <= LARGEST_COPIED.min(self.room) {
            self.room -= size;
            // With no room on the disk, the digest alone still shows whether the file has changed.
            let _ = self.copies.put(&blob(digest, size), |copy| {
                io::Seek::rewind(&mut file)?;
                io::copy(&mut file, copy).and_then(|_| check(&file))
            });
        }
        check(&file).map(|()| digest)
    }

    fn finish_pack(&mut self) {
        let (digest, size) = (Digest::of(&self.pack), self.pack.len() as u64);
        if (1..=self.room).contains(&size)
            && self.copies.put(&blob(digest, size), |copy| copy.write_all(&self.pack)).is_ok()
        {
            self.room -= size;
            for (index, offset) in &self.in_pack {
                self.files[*index].pack = Some(InPack { digest, size, offset: *offset });
            }
        }
        self.pack.clear();
        self.in_pack.clear();
        self.offsets.clear();
    }
}

fn could_not_read(entry: &Entry) -> impl Display {
    fmt::from_fn(|f| write!(f, "could not read {}", text::excerpt(&entry.path)))
}

/// Searches a file for the keys. Returns where it is, and its content if it goes into a pack.
fn read_one(
    sources: &Disk,
    entry: &Entry,
    keys: &[SecretString],
) -> Result<(PathBuf, Option<Content>)> {
    let source =
        sources.source_of(&entry.path).or_fail(could_not_read(entry), "rename the file")?;
    let is_packed = entry.size <= LARGEST_PACKED;
    if entry.is_dir || !is_packed && keys.is_empty() {
        return Ok((source, None));
    }
    let content = fs::read(&source).or_fail(could_not_read(entry), IF_UNREADABLE)?;
    keys::refuse(keys, entry, &content)?;
    let digest = is_packed.then(|| Digest::of(&content));
    Ok((source, digest.map(|digest| (content, digest))))
}

/// Sorts by size, but the files that go into packs keep their order.
pub(super) fn sort_small_first(entries: &mut [Entry]) {
    entries.sort_by_key(|entry| if entry.size > LARGEST_PACKED { entry.size } else { 0 });
}

/// Reads the files, and keeps their copies. Fails at a file that holds one of the keys, before it is copied.
pub(super) fn read(
    client: &Client,
    sources: &Disk,
    mut entries: Vec<Entry>,
    keys: &[SecretString],
) -> Result<Vec<Stored>> {
    let copies = Copies::new(&client.home);
    let mut freezer = Freezer {
        copies: &copies,
        room: size_limit()?,
        files: Vec::new(),
        pack: Vec::new(),
        in_pack: Vec::new(),
        offsets: HashMap::new(),
    };
    // Code is what gets edited, so the small files get their room first.
    sort_small_first(&mut entries);
    let (searched, others) = keys::split_searched(&entries);
    for (entries, keys) in [(searched, keys), (others, &[])] {
        for batch in entries.chunks(FILES_READ_AT_ONCE) {
            let read = in_parallel(batch, |entry| read_one(sources, entry, keys));
            for (entry, read) in batch.iter().zip(read) {
                let (source, small) = read?;
                let added = freezer.add(entry.clone(), &source, small);
                added.or_fail(could_not_read(entry), IF_UNREADABLE)?;
            }
        }
    }
    freezer.finish_pack();
    Ok(freezer.files)
}

/// Stores the manifest, and makes room for its copies.
pub(super) fn keep(client: &Client, mut manifest: UploadManifest) -> Result<Digest> {
    let copies = Copies::new(&client.home);
    manifest.files.sort_by(|a, b| a.entry.path.cmp(&b.entry.path));
    let digest = copies.put_manifest(manifest)?;
    copies.clear(size_limit()?, || {
        let open = client.ledger().and_then(|ledger| ledger.runs(true)).unwrap_or_default();
        let of_open = open
            .into_iter()
            .flat_map(|run| run.job.upload_manifest.into_iter().chain(run.job.syncs));
        of_open.chain([digest]).collect()
    });
    Ok(digest)
}

fn list(sources: &Disk, names: &[String]) -> Result<Vec<Entry>> {
    Ok(sources.list_now(names).or_fail("the uploads cannot be listed", "check the paths")?.entries)
}

/// Fixes the job's uploads and records its commit, unless that has been done. Fails if they hold one of the keys.
pub fn freeze(client: &Client, job: &mut Job, keys: &[SecretString]) -> Result<()> {
    if job.uploads.is_empty() {
        job.upload_manifest = None;
    }
    if job.upload_manifest.is_some() {
        return Ok(());
    }
    let folder = job.folder.as_deref().unwrap_or(Path::new("."));
    job.commit = job.commit.take().or_else(|| Commit::of(folder));
    if job.uploads.is_empty() {
        return Ok(());
    }
    let sources = programs::reader(&job.uploads);
    let files = read(client, &sources, list_for_pod(&sources, job)?, keys)?;
    job.upload_manifest = Some(keep(client, UploadManifest { files, removed: Vec::new() })?);
    Ok(())
}

/// The job's uploads as they are now. A job file that holds a secret address is neither kept nor sent.
pub(super) fn list_for_pod(sources: &Disk, job: &Job) -> Result<Vec<Entry>> {
    let mut entries = list(sources, &job.upload_names())?;
    if let Some(file) = job
        .file
        .as_deref()
        .filter(|file| read_job_file(file).is_ok_and(|settings| addresses::has_secret(&settings)))
    {
        let is_it = |source: PathBuf| {
            source.file_name() == file.file_name()
                && source.canonicalize().is_ok_and(|source| source == file)
        };
        entries.retain(|entry| !sources.source_of(&entry.path).is_ok_and(is_it));
    }
    job.on_pod.mark_programs(&mut entries);
    Ok(entries)
}

/// Adds files to uploads that are already fixed, in place of those of the same names.
pub fn add(client: &Client, job: &mut Job, files: &[(String, PathBuf)]) -> Result<()> {
    let Some(digest) = job.upload_manifest else { return Ok(()) };
    let names: Vec<String> = files.iter().map(|(place, _)| place.clone()).collect();
    let sources = programs::reader(files);
    let added = UploadManifest {
        files: read(client, &sources, list(&sources, &names)?, &[])?,
        removed: Vec::new(),
    };
    job.upload_manifest =
        Some(keep(client, Copies::new(&client.home).manifest(digest)?.with(vec![added]))?);
    Ok(())
}
