//! The cases drawn from public reports, which are not ours to keep in this repository.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
#[ignore = "needs ../shared"]
fn shared_check_agrees_with_every_reported_case() {
    let (world, cases) = (World::offline(), shared("cases/compat.json"));
    let agreed: Vec<&Value> = cases
        .as_array()
        .unwrap()
        .iter()
        .filter(|case| !case["note"].as_str().unwrap().contains("DISPUTED"))
        .collect();
    assert!(agreed.len() > 30);
    for case in agreed {
        let text = |key: &str| case[key].as_str();
        let archs: Vec<String> = serde_json::from_value(case["archs"].clone()).unwrap();
        let mut args = vec!["check", "--json", "--cuda", text("cuda").unwrap(), "--arch"];
        let archs = archs.join(",");
        args.extend([
            &archs,
            "--gpu-type",
            text("gpu").unwrap(),
            "--compute-capability",
            text("compute_capability").unwrap(),
        ]);
        args.extend(text("driver").into_iter().flat_map(|driver| ["--driver", driver]));
        args.extend(text("compression").into_iter().flat_map(|method| ["--compression", method]));
        args.extend((case["forward_compat"] == true).then_some("--forward-compat"));
        let said = world.run(&args).json();
        let expected = if case["runs"] == true {
            (json!("runs"), Value::Null)
        } else {
            (json!("fails"), case["cause"].clone())
        };
        assert_eq!(
            (said["verdict"].clone(), said["cause"].clone()),
            expected,
            "{}: {said}",
            case["id"]
        );
    }
}

#[test]
#[ignore = "needs ../shared"]
fn shared_every_reported_spelling_finds_its_gpu_and_no_other_model() {
    let (world, mut wrong) = (World::offline(), Vec::new());
    // The name alone does not say which tool wrote these, so the whole family is the answer.
    let is_open = |case: &Value| {
        case["vram_gb"].is_null()
            || case["note"]
                .as_str()
                .is_some_and(|note| note.contains("Runpod") || note.contains("SkyPilot"))
    };
    for case in shared("cases/gpu-names.json").as_array().unwrap() {
        let ran = world.run(&["gpus", "--json", case["typed"].as_str().unwrap()]);
        if case["note"].as_str().is_some_and(|note| note.contains("refusing it is reasonable")) {
            ran.exits(2);
            continue;
        }
        let found = ran.json()["gpus"].as_array().cloned().unwrap_or_default();
        let has_capability = |gpu: &Value| {
            case["compute_capability"].is_null()
                || gpu["compute_capability"] == case["compute_capability"]
        };
        let has_memory =
            |gpu: &Value| case["vram_gb"].is_null() || gpu["vram_gb"] == case["vram_gb"];
        let is_family = is_open(case) || case["means"].is_array();
        let is_named = |name: &Value| {
            world.run(&["gpus", "--json", name.as_str().unwrap()]).json()["gpus"]
                .as_array()
                .is_none_or(|meant| meant.iter().any(|gpu| gpu["name"] == found[0]["name"]))
        };
        let holds = found.iter().all(has_capability)
            && found.iter().any(has_memory)
            && (is_family || found.len() == 1 && is_named(&case["means"]));
        if !holds {
            wrong.push(format!(
                "{} means {}, found {:?}",
                case["typed"],
                case["means"],
                found.iter().map(|gpu| gpu["name"].as_str()).collect::<Vec<_>>()
            ));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
#[ignore = "needs ../shared"]
fn shared_every_gpu_that_runpod_lists_is_in_the_catalog() {
    let world = World::offline();
    for listed in shared("runpod/gpus.json")["gpus"].as_array().unwrap() {
        let by_id = world.run(&["gpus", "--json", listed["id"].as_str().unwrap()]).exits(0).json()
            ["gpus"]
            .take();
        let (ours, theirs) =
            (by_id[0]["vram_gb"].as_f64().unwrap(), listed["vram_gb"].as_f64().unwrap());
        assert!(
            by_id.as_array().unwrap().len() == 1 && (ours / theirs - 1.0).abs() < 0.03,
            "{}: {by_id}",
            listed["id"]
        );
        let by_name =
            world.run(&["gpus", "--json", listed["name"].as_str().unwrap()]).exits(0).json();
        assert!(by_name["gpus"].as_array().unwrap().contains(&by_id[0]), "{}", listed["name"]);
    }
}
