//! Explaining a failure, from a log or a run.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
#[ignore = "needs ../shared"]
fn shared_every_reported_log_gets_its_cause_and_a_healthy_one_none() {
    let cases = shared("cases/logs.json");
    assert!(cases.as_array().unwrap().len() > 30);
    each(cases.as_array().unwrap(), |case| {
        let log = repository("../shared/cases").join(case["file"].as_str().unwrap());
        let is_healthy = case["cause"] == "none";
        let said = World::offline()
            .run(&["diagnose", "--json", log.to_str().unwrap()])
            .exits(i32::from(!is_healthy))
            .json();
        assert!(
            said["cause"] == case["cause"] && (is_healthy || said["fault_of"] == case["fault_of"]),
            "{}: {said}",
            case["file"]
        );
    });
}

#[test]
#[ignore = "needs ../shared"]
fn shared_every_ordinary_failure_gets_its_cause() {
    let all = shared("cases/reports/cases.json");
    let is_log = |case: &&Value| case["args"][0] == "diagnose";
    let cases: Vec<&Value> = all.as_array().unwrap().iter().filter(is_log).collect();
    assert!(cases.len() > 20);
    let world = World::offline();
    for case in cases {
        let log = repository("../shared/cases/reports").join(case["args"][1].as_str().unwrap());
        let said = world.run(&["diagnose", "--json", log.to_str().unwrap()]).json();
        for (key, wanted) in case["expect"].as_object().unwrap() {
            let holds = match wanted["not"].as_array() {
                Some(wrong) => !wrong.contains(&said[key]),
                None => said[key] == *wanted,
            };
            assert!(holds, "{}: {said}", case["id"]);
        }
    }
}

#[test]
fn a_failed_job_is_explained_unasked_and_one_on_the_cpu_is_flagged() {
    let world = World::new(json!({}));
    let ran = world
        .job("echo 'torch.OutOfMemoryError: CUDA out of memory.' >&2; exit 1", &[])
        .exits(1)
        .says("halve the batch")
        .says("A100 PCIe 80GB");
    assert_eq!(ran.json()["cause"], "gpu-out-of-memory");
    assert_eq!(world.run(&["diagnose", "last", "--json"]).exits(1).json()["fault_of"], "job");
    world
        .job("echo 'No GPU/TPU found, falling back to CPU'", &[])
        .exits(0)
        .says("may not have used the GPU");
}

#[test]
fn a_log_saved_by_powershell_reads_like_a_clean_one() {
    let world = World::offline();
    world.write(
        "log",
        "\u{feff}step 1\r\nOSError: Disk quota exceeded\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>(),
    );
    let said = world.run(&["diagnose", "log", "--json"]).exits(1).json();
    assert_eq!((&said["cause"], &said["line_number"]), (&json!("disk-full"), &json!(2)));
    world.run(&["diagnose", "absent.log"]).exits(2).says("no such file");
}
