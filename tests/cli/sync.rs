//! `sync`: edits reach the pod, and edits on the pod are never lost.

use serde_json::{Value, json};

use crate::harness::*;

#[track_caller]
fn sync(world: &World, more: &[&str], code: i32) -> Value {
    world.run(&[&["sync", "last", "--json"], more].concat()).exits(code).json()
}

#[test]
fn only_changed_files_are_sent_and_a_file_edited_on_the_pod_is_kept() {
    let world = World::new(json!({}));
    ["a", "b", "gone", "touched"]
        .iter()
        .for_each(|name| world.write(&format!("src/{name}"), "first"));
    world.write("src/.gitignore", "ignored");
    world.dev(&["--upload", "src"]);
    assert_eq!(sync(&world, &[], 0)["sent"], json!([]));

    world.on_pod("cd src; echo theirs | tee b >new; touch a");
    for (name, content) in [
        ("a", "second"),
        ("b", "ours"),
        ("new", "ours"),
        ("deep/it's [x]", "x"),
        ("ignored", "x"),
        ("touched", "first"),
    ] {
        world.write(&format!("src/{name}"), content);
    }
    world.write("src/large", noise(3 << 20));
    std::fs::remove_file(world.path("src/gone")).unwrap();
    let synced = sync(&world, &[], 1);
    assert_eq!(
        json!([
            synced["sent"],
            synced["conflicts"],
            synced["only_on_pod"],
            synced["error"]["cause"]
        ]),
        json!([
            ["src/a", "src/deep/it's [x]", "src/large"],
            ["src/b", "src/new"],
            ["src/gone"],
            "edited-on-pod"
        ])
    );
    assert_eq!(
        world.on_pod("cd src; cat a b new gone; wc -c <large; ls -A .. | grep -c sync; true"),
        "secondtheirs\ntheirs\nfirst3145728\n0\n"
    );

    let forced = sync(&world, &["--force", "--delete"], 0);
    assert_eq!(
        json!([forced["sent"], forced["deleted"]]),
        json!([["src/b", "src/new"], ["src/gone"]])
    );
    assert_eq!(
        world.on_pod(&format!(
            "cat src/b {}; ls src/gone 2>/dev/null; true",
            forced["set_aside"][0]
        )),
        "ourstheirs\n"
    );

    world.write("extra.py", KEY);
    world.run(&["sync", "last", "extra.py"]).exits(2).says("holds the account key");
    world.write("extra.py", "1");
    assert_eq!(sync(&world, &["extra.py"], 0)["sent"], json!(["extra.py"]));
    assert_eq!(world.run(&["show", "--json"]).json()["syncs"].as_array().unwrap().len(), 3);
}

#[test]
fn a_replacement_pod_gets_the_last_sync_and_rerun_gets_the_launch() {
    let world = World::new(json!({}));
    world.write("note", "at launch");
    let job = format!("cat note; echo; {}", world.gate());
    let mut run = world.start_job(&job, &["--upload", "note", "--checkpoint", "step"]);
    run.wait_for("at launch");
    let mut watching = world.start(&["sync", "--watch"]);
    watching.wait_for("Watching");
    world.write("note", "synced");
    watching.wait_for("sent 1 file: note").signal(rustix::process::Signal::INT).finish().exits(130);
    world.write("note", "never synced");
    world.control(json!({ "remove": world.pods()[0]["id"] }));
    run.wait_for("\nsynced\n");
    world.open_gate();
    run.finish().exits(0);
    assert_eq!(world.run(&["rerun", "last"]).exits(0).stdout, "at launch\n");
}
