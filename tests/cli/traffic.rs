//! How much crosses this machine's link, and what `plan` says of it.

use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::harness::*;
use crate::line::Shape;

#[test]
fn text_is_compressed_holes_are_skipped_and_no_file_travels_twice() {
    let mut world = World::new(json!({}));
    let line =
        world.slow_down(Shape { round_trip: Default::default(), up_mbit: 1e4, ..Shape::down(1e4) });
    world.job("true", &[]).exits(0);
    let for_agent = line.uploaded();
    assert!(
        for_agent < std::fs::metadata(env!("CARGO_BIN_EXE_gpudeploy-agent")).unwrap().len() / 2
    );

    let text: String = (0..100_000)
        .map(|row| {
            format!("{{\"id\": {row}, \"label\": \"class {}\", \"split\": \"train\"}}\n", row % 7)
        })
        .collect();
    world.write("d/text", &text);
    ["a", "b", "c"].iter().for_each(|name| world.write(&format!("d/{name}"), noise(2 << 20)));
    std::fs::File::create(world.path("d/sparse")).unwrap().set_len(64 << 20).unwrap();
    world.job("true", &["--upload", "d", "--output", "d"]).exits(0);
    for moved in [line.uploaded() - 2 * for_agent, line.downloaded()] {
        assert!((2 << 20..3 << 20).contains(&moved), "{moved}");
    }
    Started::new(&mut world.program("diff", &["-r", "d", "out/d"])).finish().exits(0);
    assert!(std::fs::metadata(world.path("out/d/sparse")).unwrap().blocks() < 2000);
}

#[test]
fn plan_and_the_question_say_how_long_the_gpu_would_wait_and_the_cheaper_way() {
    let world = World::new(json!({}));
    world.write("weights", noise(25_000_000));
    std::fs::File::create(world.path("zeros")).unwrap().set_len(1 << 30).unwrap();
    let plan = |more: &[&str]| {
        world.run(&[&["plan", "--gpu-type", "L40S", "--command", "true"], more].concat()).exits(0)
    };
    let forecast = |more: &[&str]| plan(&[more, &["--json"]].concat()).json()["transfer"].take();

    let direct = forecast(&["--upload", "weights"]);
    assert_eq!(direct["idle_seconds"], 20.0);
    assert!((0.003..0.008).contains(&direct["idle_cost_usd"].as_f64().unwrap()), "{direct}");
    assert!(forecast(&["--upload", "zeros"])["idle_seconds"].as_f64().unwrap() < 2.0);
    assert!(
        plan(&["--upload", "weights"])
            .stdout
            .contains("at an assumed 10 Mbit/s. That is avoidable: with --store")
    );
    plan(&["--upload", "weights", "--max-cost", "0.002"])
        .says("the cap comes before the uploads have arrived");

    let stored = ["--upload", "weights", "--store", "s3://b/p"];
    assert_eq!(forecast(&stored)["idle_seconds"], 0.0);
    let text = plan(&stored).stdout;
    assert!(
        text.contains("go to s3://b/p/uploads/ before renting")
            && text.contains("may bill for storage and traffic"),
        "{text}"
    );
    assert_eq!(forecast(&[&stored[..], &["--direct"]].concat())["idle_seconds"], 20.0);
    world.job("true", &["--upload", "weights"]).exits(0).says("Idle GPU: about 20");
}
