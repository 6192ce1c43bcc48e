//! Tests of copying, listing and checkpoints.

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
use super::store::{restore_checkpoint, save_checkpoint};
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
        copy_changed(&source.list_now(&["".into()]).unwrap().entries, &source, &target, &|_| {})
            .await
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

#[tokio::test(start_paused = true)]
async fn a_checkpoint_that_is_being_written_never_replaces_the_last_whole_one() {
    let pod = Memory::default();
    let store = Memory::default();
    let patterns = ["weights".to_owned(), "step".to_owned()];
    let restored = async || {
        let fresh = Memory::default();
        restore_checkpoint(&store, &fresh).await.unwrap();
        (fresh.content("weights").unwrap(), fresh.content("step").unwrap())
    };
    for step in ["1", "2", "3"] {
        pod.set("weights", step);
        pod.set("step", step);
        assert_eq!(save_checkpoint(&pod, &patterns, &store).await, Ok(None));
        assert_eq!(restored().await, (step.into(), step.into()));
    }
    pod.set("weights", "4");
    let finish_writing = async {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        pod.set("step", "4");
    };
    assert_eq!(
        tokio::join!(save_checkpoint(&pod, &patterns, &store), finish_writing).0,
        Ok(Some("step".into()))
    );
    assert_eq!(restored().await, ("3".into(), "3".into()));
}

#[tokio::test(start_paused = true)]
async fn a_checkpoint_that_keeps_changing_gives_a_warning_that_names_the_file() {
    let pod = Memory::default();
    let store = Memory::default();
    let warnings = Mutex::new(Vec::new());
    let append = async {
        for second in 0..100 {
            pod.set("train.log", "x".repeat(second));
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    };
    let patterns = ["train.log".to_owned()];
    let every = std::time::Duration::from_secs(10);
    tokio::select! {
        () = append => {}
        never = store::keep_checkpoints(&pod, &patterns, &store, every, |warning| lock(&warnings).push(warning)) => match never {},
    }
    assert!(
        matches!(&lock(&warnings)[..], [only] if only.contains("train.log never stops changing"))
    );
}

#[tokio::test]
async fn a_store_that_rounds_times_still_gives_its_files_back() {
    let root = tempfile::tempdir().unwrap();
    let back = Memory::default();
    write(root.path(), &[("outputs/model", "1")]);
    let entry = Entry { path: "model".into(), size: 1, mode: 0o644, modified_ns: 7, is_dir: false };
    let folder = store::Store::folder(&Disk::new(root.path(), Durability::None), "outputs");
    assert_eq!(copy(&[entry], &*folder, &back, &|_| {}).await, []);
    assert_eq!(back.content("model").unwrap(), "1");
}
