//! What earlier releases promised: their flags still exist, and what they stored still gives the same answers.

use std::process::Command;

use serde_json::Value;

use crate::harness::*;

const RELEASES: [&str; 1] = ["3e7c902"];

#[test]
fn every_released_flag_is_still_in_the_help() {
    let world = World::offline();
    for release in RELEASES {
        let flags = std::fs::read(fixture(&format!("released/{release}/flags.json"))).unwrap();
        for (command, flags) in
            serde_json::from_slice::<Value>(&flags).unwrap().as_object().unwrap()
        {
            let help = world.run(&[command, "--help"]).exits(0).stdout;
            let words: Vec<&str> = help.split([' ', ',', '\n', ']', '.', '[']).collect();
            for flag in flags.as_array().unwrap() {
                assert!(words.contains(&flag.as_str().unwrap()), "{command} {flag}");
            }
        }
    }
}

/// Keys, numbers and single words must stay. Sentences may change, and keys may be added.
fn assert_kept(released: &Value, now: &Value, place: &str) {
    match released {
        Value::Object(fields) => {
            for (key, value) in fields {
                let kept = now.get(key).unwrap_or_else(|| panic!("{place}.{key} is gone"));
                assert_kept(value, kept, &format!("{place}.{key}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(Some(items.len()), now.as_array().map(Vec::len), "{place}");
            for (index, item) in items.iter().enumerate() {
                assert_kept(item, &now[index], &format!("{place}[{index}]"));
            }
        }
        Value::String(text) if text.contains(' ') => assert!(now.is_string(), "{place}"),
        _ => assert_eq!(released, now, "{place}"),
    }
}

#[test]
fn a_released_ledger_gives_the_answers_that_it_gave() {
    for release in RELEASES {
        let mut world = World::offline();
        let (samples, user) =
            (repository(&format!("tests/fixtures/released/{release}")), world.outside("user"));
        let mut copy = Command::new("cp");
        copy.args(["-r", "--no-preserve=mode"]).arg(samples.join("user")).arg(&user);
        Started::new(&mut copy).finish().exits(0);
        let moved = |name: &str| {
            std::fs::read_to_string(samples.join(name)).unwrap().replace("/home/user", &user)
        };
        let ledger = rusqlite::Connection::open(format!("{user}/state/ledger.sqlite")).unwrap();
        ledger.execute_batch(&moved("ledger.sql")).unwrap();
        world.set("GPUDEPLOY_HOME", format!("{user}/state"));

        for answer in serde_json::from_str::<Vec<Value>>(&moved("answers.json")).unwrap() {
            let words =
                answer["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
            let arguments: Vec<&str> = words.chain(["--json"]).collect();
            let ran =
                Started::new(world.command(&arguments).current_dir(format!("{user}/job"))).finish();
            assert_kept(
                &answer["json"],
                &ran.exits(answer["exit"].as_i64().unwrap() as i32).json(),
                arguments[0],
            );
        }
    }
}
