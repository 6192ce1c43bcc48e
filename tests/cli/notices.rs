//! `--notify`: one POST for each run, from whoever can send it.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;
use crate::http::{read_request, reply};

/// A webhook's address, and the bodies that it has received.
fn webhook() -> (String, Arc<Mutex<Vec<Value>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/hooks/HOOKSECRET123", listener.local_addr().unwrap());
    let bodies = Arc::new(Mutex::new(Vec::new()));
    let received = bodies.clone();
    std::thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            let (head, body) = read_request(&connection).unwrap();
            assert!(head.starts_with("POST /hooks/HOOKSECRET123 "));
            received.lock().unwrap().push(serde_json::from_slice(&body).unwrap());
            let _ = connection
                .write_all(&reply("200 OK", b""))
                .and_then(|()| connection.read(&mut [0]));
        }
    });
    (url, bodies)
}

#[test]
fn the_pod_sends_it_with_this_machine_off_and_nobody_sends_it_again() {
    let world = World::new(json!({}));
    let (url, bodies) = webhook();
    let job = format!("{}; env; cat ../state.json; exit 3", world.gate());
    let id = world.job(&job, &["--detach", "--notify", &url, "--name", "<!here>"]).exits(0).json()
        ["run"]
        .take();
    world.kill_guardian();
    world.open_gate();
    let notice = eventually("the notice", || bodies.lock().unwrap().pop());
    assert_eq!(
        json!([notice["run"], notice["state"], notice["exit_code"], notice["simulated"]]),
        json!([id, "failed", 3, true])
    );
    let text = notice["text"].as_str().unwrap();
    assert!(
        notice["cost_usd"].as_f64().unwrap() > 0.0
            && text.starts_with("SIMULATED")
            && !text.contains('<'),
        "{notice}"
    );
    world.run(&["attach"]).exits(1);
    assert!(bodies.lock().unwrap().is_empty());
    world.assert_nowhere("HOOKSECRET123");
}

#[test]
fn this_machine_sends_it_when_no_pod_can() {
    each(
        [
            "setup fails",
            "the pod is lost",
            "the client is killed too",
            "a sweep",
            "the job succeeds",
        ],
        |case| {
            let mut world = World::new(json!({}));
            let (url, bodies) = webhook();
            world.set("HOOK", &url);
            let waiting = format!("touch {}; sleep 600", world.outside("started"));
            match case {
                "setup fails" => {
                    drop(world.job("true", &["--setup", "false", "--notify", &url]).exits(1))
                }
                "a sweep" => drop(
                    world
                        .run(&[
                            "sweep",
                            "--command",
                            "echo loss {x}",
                            "--param",
                            "x=1,2",
                            "--notify",
                            "$HOOK",
                        ])
                        .exits(0),
                ),
                "the job succeeds" => drop(world.job("true", &["--notify", &url]).exits(0)),
                _ => {
                    let mut run = world.start_job(&waiting, &["--notify", &url]);
                    world.wait_for_mark("started");
                    if case == "the client is killed too" {
                        run.signal(Signal::KILL);
                    }
                    world.control(json!({ "remove": world.pods()[0]["id"] }));
                    run.finish();
                }
            }
            eventually("the guardian's end", || world.guardians().is_empty().then_some(()));
            let states: Vec<Value> =
                bodies.lock().unwrap().iter().map(|notice| notice["state"].clone()).collect();
            assert_eq!(
                states,
                [if ["a sweep", "the job succeeds"].contains(&case) {
                    "succeeded"
                } else {
                    "failed"
                }],
                "{case}"
            );
            world.assert_nowhere("HOOKSECRET123");
        },
    );
}

#[test]
fn a_webhook_that_is_down_does_not_fail_the_run() {
    let world = World::new(json!({}));
    let ran = world
        .job("true", &["--notify", &format!("{NOWHERE}/HOOKSECRET123")])
        .exits(0)
        .says("the notice for --notify was not sent");
    assert!(!ran.stderr.contains("HOOKSECRET123"));
    world.job("true", &["--notify", "hooks/HOOKSECRET123"]).exits(2).says("not a web address");
    world.assert_nowhere("/HOOKSECRET123");
}
