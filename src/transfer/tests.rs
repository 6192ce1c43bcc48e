//! Tests of copying and listing.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Mutex;

use proptest::collection::vec;
use proptest::proptest;
use proptest::sample::select;
use proptest::test_runner::Config;

use super::memory::Memory;

use super::*;
use crate::util::{lock, text};

fn write(root: &Path, files: &[(&str, &str)]) {
    for (name, content) in files {
        fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        fs::write(root.join(name), content).unwrap();
    }
}

fn listed(disk: &Disk, patterns: &[&str]) -> String {
    let listing = disk
        .list_now(&patterns.iter().map(|pattern| pattern.to_string()).collect::<Vec<_>>())
        .unwrap();
    text::join(listing.entries.iter().filter(|entry| !entry.is_dir).map(|entry| &entry.path), " ")
}

/// What happens to one write on a bad connection.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    LosesRequest,
    LosesReply,
}

/// Refuses large pieces, and applies the next of its faults to each other write until they run out.
struct BadRoute(Memory, Mutex<Vec<Fault>>);

#[async_trait]
impl Tree for BadRoute {
    async fn read(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        self.0.read(pieces).await
    }

    async fn write(&self, pieces: &[Piece], data: Bytes) -> TransferResult<()> {
        if data.len() > 100_000 {
            return Err(TransferError::TooLarge);
        }
        let fault = lock(&self.1).pop().unwrap_or(Fault::None);
        if fault != Fault::LosesRequest {
            self.0.write(pieces, data).await?;
        }
        if fault == Fault::None { Ok(()) } else { Err(TransferError::Unreachable("cut".into())) }
    }

    async fn commit(&self, entries: &[Entry]) -> TransferResult<()> {
        self.0.commit(entries).await
    }
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn check_copy_over_bad_route(sizes: Vec<usize>, faults: Vec<Fault>) {
    let from = Memory::default();
    let names: Vec<String> = (0..sizes.len()).map(|index| index.to_string()).collect();
    for (name, size) in names.iter().zip(sizes) {
        let mut data = vec![0; size];
        blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut data);
        from.set(name, data);
    }
    let entries = from.list(&names).await.unwrap().entries;
    from.set("5", "changed after the listing");
    let to = BadRoute(Memory::default(), Mutex::new(faults));
    let unsaved = copy(&entries, &from, &to, &|_| {}).await;
    assert_eq!(unsaved.iter().map(|unsaved| unsaved.path.as_str()).collect::<Vec<_>>(), ["5"]);
    for name in names.iter().filter(|name| *name != "5") {
        assert!(to.0.content(name) == from.content(name), "file {name}");
    }
}

proptest! {
    #![proptest_config(Config { cases: 20, ..crate::util::property_config() })]

    #[test]
    fn every_file_arrives_whole_over_a_bad_route_and_a_changed_one_is_reported(
        first_size in select(vec![0_usize, 1, 65_536, 300_001, 5 << 20]),
        other_sizes in vec(select(vec![0_usize, 1, 65_536, 300_001]), 11),
        faults in vec(select(vec![Fault::None, Fault::LosesRequest, Fault::LosesReply]), 0..300),
    ) {
        check_copy_over_bad_route([vec![first_size], other_sizes].concat(), faults);
    }
}

#[tokio::test]
async fn no_name_writes_outside_the_folder() {
    let scratch = tempfile::tempdir().unwrap();
    let into = scratch.path().join("into");
    let outside = scratch.path().join("outside");
    write(&outside, &[("kept", "mine")]);
    write(&into, &[("x", "")]);
    symlink(&outside, into.join("folder-link")).unwrap();
    symlink(outside.join("kept"), into.join("file-link")).unwrap();
    let disk = Disk::new(&into, Durability::AtCommit);
    let absolute = outside.join("new").display().to_string();
    for name in [
        "../outside/new",
        "a/../../outside/new",
        &absolute,
        "folder-link/new",
        "folder-link/deep/new",
        "",
        ".",
    ] {
        assert!(store::Store::put(&disk, name, "theirs".into()).await.is_err(), "{name}");
    }
    store::Store::put(&disk, "file-link", "theirs".into()).await.unwrap();
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(outside.join("kept")).unwrap(), "mine");
}

#[tokio::test]
async fn odd_names_modes_and_links_survive_and_only_changes_are_sent_again() {
    let from = tempfile::tempdir().unwrap();
    let to = tempfile::tempdir().unwrap();
    let long = "n".repeat(255);
    write(from.path(), &[("a b/$(x)\n'q'", "1"), (&long, "2"), ("\u{f7ff}", "3"), ("empty", "")]);
    let not_utf8 = Path::new(std::ffi::OsStr::from_bytes(b"caf\xe9"));
    fs::write(from.path().join(not_utf8), "4").unwrap();
    symlink("a b", from.path().join("folder-link")).unwrap();
    symlink(&long, from.path().join("latest")).unwrap();
    let source = Disk::new(from.path(), Durability::None);
    let target = Disk::new(to.path(), Durability::AtCommit);
    let send = async || {
        let sent = Mutex::new(0);
        let count = |step: Step| {
            *lock(&sent) += usize::from(matches!(step, Step::Saved(entry) if !entry.is_dir))
        };
        let unsent =
            copy_changed(&source.list_now(&["".into()]).unwrap().entries, &source, &target, &count)
                .await;
        (*lock(&sent), unsent)
    };
    assert_eq!(send().await, (6, vec![]));
    for (name, content) in [
        (Path::new("a b/$(x)\n'q'"), "1"),
        (Path::new("latest"), "2"),
        (Path::new("\u{f7ff}"), "3"),
        (not_utf8, "4"),
    ] {
        assert_eq!(fs::read_to_string(to.path().join(name)).unwrap(), content);
    }
    assert_eq!(source.list_now(&["".into()]).unwrap().skipped[0].path, "folder-link");
    write(from.path(), &[("empty", "now full")]);
    assert_eq!(send().await, (1, vec![]));
}

fn large_file(root: &Path, name: &str, fill: u8) -> Entry {
    fs::write(root.join(name), vec![fill; 1 << 20]).unwrap();
    fs::File::options()
        .write(true)
        .open(root.join(name))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    let entry =
        Disk::new(root, Durability::None).list_now(&[name.into()]).unwrap().entries.remove(0);
    Entry { digest: Some(Digest::of(&vec![fill; 1 << 20])), ..entry }
}

async fn write_half(to: &Disk, entry: &Entry, half: u64) {
    let len = entry.size / 2;
    to.write(
        &[Piece { entry: entry.clone(), offset: half * len, len }],
        vec![7; len as usize].into(),
    )
    .await
    .unwrap();
}

fn names_in(folder: &Path) -> Vec<String> {
    fs::read_dir(folder)
        .unwrap()
        .map(|item| item.unwrap().file_name().into_string().unwrap())
        .collect()
}

#[tokio::test]
async fn two_writers_of_one_file_never_share_a_part_and_a_hole_is_never_committed() {
    let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let entry = large_file(from.path(), "model", 7);
    let entries = std::slice::from_ref(&entry);
    let [first, second] = [(); 2].map(|()| Disk::new(to.path(), Durability::None));
    write_half(&first, &entry, 0).await;
    write_half(&second, &entry, 1).await;
    assert_eq!(second.commit(entries).await, Err(TransferError::Failed(DAMAGED.into())));
    assert!(!to.path().join("model").exists());

    write_half(&second, &entry, 0).await;
    write_half(&first, &entry, 1).await;
    first.commit(entries).await.unwrap();
    first.commit(&[]).await.unwrap();
    assert_eq!(names_in(to.path()), ["model"], "the other writer may be stopped for good");
    write_half(&second, &entry, 1).await;
    second.commit(entries).await.unwrap();
    assert!(entry.digest.unwrap().is_of(&to.path().join("model")));
}

#[tokio::test]
async fn no_part_outlasts_its_writer() {
    let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let entry = large_file(from.path(), "model", 7);
    write(to.path(), &[(".gpudeploy-part-of-a-killed-writer", "data")]);
    let disk = Disk::new(to.path(), Durability::None);
    write_half(&disk, &entry, 0).await;
    assert_eq!(names_in(to.path()).len(), 1);
    drop(disk);
    assert_eq!(names_in(to.path()), [""; 0]);
}

#[tokio::test]
async fn a_file_of_the_same_size_and_time_is_sent_if_its_content_differs() {
    let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let new = large_file(from.path(), "model", 1);
    large_file(to.path(), "model", 2);
    let [source, target] = [&from, &to].map(|folder| Disk::new(folder.path(), Durability::None));
    assert_eq!(
        copy_changed(&[Entry { digest: None, ..new.clone() }], &source, &target, &|_| {}).await,
        []
    );
    assert!(new.digest.unwrap().is_of(&to.path().join("model")));
}

#[tokio::test]
async fn a_file_that_was_damaged_in_a_store_is_refused_whatever_its_size() {
    let store = Memory::default();
    let here = Memory::default();
    for (name, size) in [("small", 10), ("large", 1 << 20)] {
        store.set(name, vec![1; size]);
    }
    let mut entries = store.list(&["".into()]).await.unwrap().entries;
    for entry in &mut entries {
        entry.digest = Some(Digest::of(&vec![2; entry.size as usize]));
    }
    assert_eq!(
        copy(&entries, &store, &here, &|_| {}).await,
        ["large", "small"].map(|name| Unsaved::new(name, DAMAGED))
    );
    assert!(here.all().is_empty());
}

#[tokio::test]
async fn a_snapshot_keeps_a_file_readable_after_it_is_overwritten() {
    let pod = tempfile::tempdir().unwrap();
    let job = pod.path().join("job");
    write(&job, &[("ck", "first")]);
    let disk = Disk::new(&job, Durability::None);
    let entries = disk.list_now(&["ck".into()]).unwrap().entries;
    disk.snapshot(&entries).await;
    write(&job, &[("ck", "the second")]);
    let here = Memory::default();
    assert_eq!(copy(&entries, &disk, &here, &|_| {}).await, []);
    assert_eq!(here.content("ck").unwrap(), "first");
    disk.snapshot(&[]).await;
    assert_eq!(names_in(pod.path()), ["job"]);
}

#[tokio::test]
async fn a_file_that_is_open_for_writing_is_unfinished_unless_it_is_a_log() {
    let job = tempfile::tempdir().unwrap();
    write(job.path(), &[("read", "")]);
    let _open =
        ["weights.pt", "train.log"].map(|name| fs::File::create(job.path().join(name)).unwrap());
    let _read = fs::File::open(job.path().join("read")).unwrap();
    assert_eq!(
        Disk::new(job.path(), Durability::None).being_written(&["".into()]).await,
        ["weights.pt"]
    );
}

#[test]
fn uploads_obey_gitignore_unless_named_and_globs_match() {
    let root = tempfile::tempdir().unwrap();
    let files =
        [".git/HEAD", "src/a.py", "src/a.log", "data/rows", "key.log", "gpudeploy-runs/1/x"]
            .map(|name| (name, ""));
    write(root.path(), &files);
    write(root.path(), &[(".gitignore", "*.log\r\ndata/*\r\n")]);
    let disk = Disk::new(root.path(), Durability::None).obeying_gitignore();
    assert_eq!(listed(&disk, &[""]), ".gitignore src/a.py");
    assert_eq!(listed(&disk, &["src", "key.log", "data"]), "data/rows key.log src/a.py");
    assert_eq!(listed(&disk, &["*.log"]), "key.log");
    assert_eq!(listed(&disk, &["**/a.*"]), "src/a.log src/a.py");
    assert_eq!(
        ["./a/b/", ".", "..", "../x/y", "/v/model.pt", "/v/runs/*/m.pt", "../*.pt"].map(place_of),
        ["a/b", "", "", "y", "model.pt", "runs/*/m.pt", "*.pt"]
    );
}

#[tokio::test]
async fn a_store_that_rounds_times_still_gives_its_files_back() {
    let root = tempfile::tempdir().unwrap();
    let back = Memory::default();
    write(root.path(), &[("outputs/model", "1")]);
    let entry =
        Entry { path: "model".into(), size: 1, mode: 0o644, modified_ns: 7, ..Entry::default() };
    let folder = store::Store::folder(&Disk::new(root.path(), Durability::None), "outputs");
    assert_eq!(copy(&[entry], &*folder, &back, &|_| {}).await, []);
    assert_eq!(back.content("model").unwrap(), "1");
}
