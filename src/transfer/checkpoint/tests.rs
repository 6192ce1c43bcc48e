//! Tests of saving checkpoints, on a virtual clock.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::sleep;

use super::*;
use crate::transfer::memory::{Memory, Quirks};
use crate::util::lock;
use crate::util::time::secs;

/// Saves `ck` every two seconds while `job` runs, to a store that takes a megabyte in about five. Returns the
/// checkpoint that can be restored, the store and the warnings.
async fn save_during(job: impl AsyncFnOnce(&Memory)) -> (Memory, Memory, Vec<String>) {
    let pod = Memory::default();
    let store =
        Memory::with(Quirks { delay_per_kb: Duration::from_millis(20), ..Quirks::default() });
    let warnings = Mutex::new(Vec::new());
    let saver = Saver {
        from: &pod,
        patterns: &["ck".into()],
        store: &store,
        every: secs(2),
        warn: &|warning| lock(&warnings).push(warning),
    };
    tokio::select! {
        () = job(&pod) => {}
        never = saver.keep_saving() => match never {},
    }
    let restored = Memory::default();
    SavedCheckpoint::restore_all(&store, &restored).await.unwrap();
    let warnings = lock(&warnings).clone();
    (restored, store, warnings)
}

#[tokio::test(start_paused = true)]
async fn a_job_that_adds_files_faster_than_they_are_saved_still_gets_a_checkpoint() {
    let (restored, store, warnings) = save_during(async |pod| {
        for step in 1..=12 {
            pod.set(&format!("ck/step-{step}"), vec![step; 1_500_000]);
            sleep(secs(6)).await;
        }
    })
    .await;
    assert!(restored.all().len() >= 2);
    assert!(store.within("checkpoint-1").all().is_empty(), "no file is saved twice");
    assert!(matches!(&warnings[..], [only] if only.contains("cannot keep up")), "{warnings:?}");
}

#[tokio::test(start_paused = true)]
async fn a_write_that_meets_a_short_save_is_not_blamed_on_the_link() {
    let (restored, _, warnings) = save_during(async |pod| {
        let write = |step| (0..20).for_each(|file| pod.set(&format!("ck/{file}"), vec![step]));
        write(1);
        // The first save has listed the files, and is writing its index.
        sleep(Duration::from_millis(4010)).await;
        write(2);
        sleep(secs(20)).await;
    })
    .await;
    assert_eq!(restored.content("ck/0").unwrap()[..], [2]);
    assert_eq!(warnings, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_overwrites_or_rotates_its_checkpoint_gets_one_from_a_single_step() {
    for rotates in [false, true] {
        let (restored, store, warnings) = save_during(async |pod| {
            for step in 1..=20 {
                pod.retain(|_| false);
                let folder = if rotates { step } else { 0 };
                pod.set(&format!("ck/{folder}/weights"), vec![step; 3_000_000]);
                pod.set(&format!("ck/{folder}/step"), vec![step]);
                sleep(secs(6)).await;
            }
        })
        .await;
        let steps: Vec<u8> = restored.all().iter().map(|(_, data)| data[data.len() - 1]).collect();
        assert!(matches!(steps[..], [a, b] if a == b && a >= 10), "{steps:?}");
        assert!(store.all().len() <= 5, "the index, and at most two sets");
        assert_eq!(warnings.len(), 1, "{warnings:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_checkpoint_that_is_being_written_never_replaces_the_last_whole_one() {
    for is_open in [false, true] {
        let (restored, _, warnings) = save_during(async |pod| {
            pod.set("ck/weights", "whole");
            sleep(secs(10)).await;
            pod.set_open(is_open.then_some("ck/weights"));
            for size in 0..30 {
                if size == 0 || !is_open {
                    pod.set("ck/weights", "x".repeat(size));
                }
                sleep(secs(1)).await;
            }
        })
        .await;
        assert_eq!(restored.content("ck/weights").unwrap(), "whole");
        assert!(
            matches!(&warnings[..], [only] if only.contains("ck/weights never stops changing")),
            "{warnings:?}"
        );
    }
}

#[tokio::test]
async fn the_index_of_protocol_1_1_is_read_and_built_on() {
    let store = Memory::default();
    let entry = |time| format!(r#"[{{"path":"ck","size":3,"mode":420,"modified_ns":{time}}}]"#);
    store.set("checkpoint.json", format!(r#"{{"current":1,"slots":[{},{}]}}"#, entry(1), entry(2)));
    store.set_at("checkpoint-0/ck", "old", 1);
    store.set_at("checkpoint-1/ck", "new", 2);
    let pod = Memory::default();
    assert_eq!(SavedCheckpoint::restore_all(&store, &pod).await, Ok(1));
    assert_eq!(pod.content("ck").unwrap(), "new");

    pod.set("ck", "newer");
    let saver =
        Saver { from: &pod, patterns: &["ck".into()], store: &store, every: secs(2), warn: &drop };
    saver.save_final().await.unwrap();
    assert_eq!((store.content("checkpoint-0/ck").unwrap(), store.all().len()), ("newer".into(), 2));
}

#[tokio::test(start_paused = true)]
async fn the_last_checkpoint_is_judged_by_what_the_job_was_doing_to_it() {
    use Wholeness::*;
    const NOW: i64 = 100_000_000_000;
    let names = ["ck".to_owned()];
    // Its age in seconds at the stop, whether it is open or grows then, and whether the job writes it again or is killed.
    let cases = [
        (9, false, false, false, false, Whole),
        (1, false, false, false, false, Unsure),
        (1, false, true, false, false, HalfWritten),
        (9, true, false, false, false, HalfWritten),
        (9, true, false, true, false, HalfWritten),
        (1, false, false, true, false, Whole),
        (9, false, false, true, true, HalfWritten),
        (9, false, false, false, true, Whole),
    ];
    for case @ (age, is_open, grows, writes_again, is_killed, expected) in cases {
        let pod = Memory::default();
        pod.set_at("ck/weights", "1", NOW - age * 1_000_000_000);
        pod.set_at("ck/train.log", "1", NOW);
        pod.set_open(is_open.then_some("ck/weights"));
        let grow = async {
            sleep(Duration::from_millis(500)).await;
            pod.set_at("ck/train.log", "12", NOW);
            if grows {
                pod.set_at("ck/weights", "12", NOW);
            }
        };
        let (before, ()) = tokio::join!(look_before_stop(&pod, &names, NOW, secs(5)), grow);
        if writes_again {
            pod.set_at("ck/weights", "3", NOW);
        }
        assert_eq!(
            judge_after_stop(&pod, &names, NOW, &before, (Some(143), is_killed)).await,
            expected,
            "{case:?}"
        );
    }
    let pod = Memory::default();
    pod.set_at("ck", "1", NOW);
    for (code, age, expected) in
        [(0, 0, Whole), (1, 0, Unsure), (1, 30, Unsure), (1, 90, Whole), (137, 0, HalfWritten)]
    {
        assert_eq!(judge_after_exit(&pod, &names, NOW + age * 1_000_000_000, code).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_that_has_shrunk_is_saved_only_after_a_minute() {
    for (seconds, size) in [(40, 10_000), (80, 4000)] {
        let (restored, ..) = save_during(async |pod| {
            pod.set("ck/weights", vec![1; 10_000]);
            sleep(secs(10)).await;
            pod.set("ck/weights", vec![2; 4000]);
            sleep(secs(seconds)).await;
        })
        .await;
        assert_eq!(restored.content("ck/weights").unwrap().len(), size);
    }
}

#[test]
fn names_that_are_renamed_when_complete_are_known() {
    for name in [
        "ck/model.pt.tmp",
        "ck/.model.part",
        "tmp-checkpoint-500/model.bin",
        "7.orbax-checkpoint-tmp/a",
    ] {
        assert!(is_temporary(name), "{name}");
    }
    for name in ["tmp/model.pt", "part-0001.bin", "model.part.0", "temp", "template.json"] {
        assert!(!is_temporary(name), "{name}");
    }
}
