//! Dev pods, their idle limit, and what reaches a live pod without a terminal.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;
use crate::line::Shape;

const ECHO_SERVER: &str = "import socket
server = socket.create_server(('127.0.0.1', 0))
open('port', 'w').write(str(server.getsockname()[1]))
while True:
    peer = server.accept()[0]
    while data := peer.recv(1 << 16):
        peer.sendall(data)
    peer.close()";

/// Starts a server on the pod that sends back what it gets, and returns its port.
pub fn start_echo_server(world: &World) -> String {
    let start = "setsid python3 -c \"$1\" >/dev/null 2>&1 & until [ -s port ]; do sleep 0.05; done; cat port";
    world.run(&["exec", "last", "--", "sh", "-c", start, "sh", ECHO_SERVER]).exits(0).stdout
}

/// Returns the command, and the local address.
pub fn forward(world: &World, port: &str) -> (Started, String) {
    let mut forwarding = world.start(&["forward", "last", &format!("0:{port}")]);
    let printed = forwarding.wait_for("Ctrl-C stops").printed().concat();
    (forwarding, printed.split("http://").nth(1).unwrap().lines().next().unwrap().into())
}

pub fn assert_echoes(address: &str, size: usize) {
    let mut connection = TcpStream::connect(address).unwrap();
    let (mut sender, mut echoed) = (connection.try_clone().unwrap(), Vec::new());
    std::thread::spawn(move || {
        sender.write_all(&noise(size)).and_then(|()| sender.shutdown(std::net::Shutdown::Write))
    });
    connection.read_to_end(&mut echoed).unwrap();
    assert!(echoed == noise(size), "{} bytes", echoed.len());
}

#[test]
fn dev_sets_up_the_job_without_running_it_and_returns_to_the_same_pod() {
    let mut world = World::new(json!({}));
    world.write("train.sh", "touch ran");
    world.write("gpudeploy.toml", "command = 'sh train.sh'\ntrial = 'touch tried'\nsetup = 'touch built'\noutput = 'model'\nsecrets = 'TOKEN'\nenv = { A = 'b' }");
    let first = world.set("TOKEN", "SECRETVALUE1").dev(&[]);
    assert!(
        stages(&first).starts_with("host=simulated smoke=simulated") && first["state"] == "running",
        "{first}"
    );
    let typed = "ls built train.sh; ls ran tried 2>/dev/null; echo $A $TOKEN TYPED$((6 * 7)); echo weights >model";
    let ran = world
        .sh(&format!("echo '{typed}' | $GPUDEPLOY dev"))
        .exits(0)
        .says("Returning to")
        .says("ends after 30m");
    assert_eq!(ran.stdout, "built\ntrain.sh\nb SECRETVALUE1 TYPED42\n");
    assert_eq!((world.dev(&[])["run"].clone(), world.creates().len()), (first["run"].clone(), 1));
    world.sh("mkdir other; cd other; $GPUDEPLOY dev --detach --gpu-type L40S").exits(0);
    assert_eq!(world.creates().len(), 2);

    world.run(&["down", "--all"]).exits(0);
    assert_eq!(world.read("out/model"), "weights\n");
    world.assert_no_pod_is_left();
    ["SECRETVALUE1", "TYPED"].iter().for_each(|text| world.assert_nowhere(text));
    world.run(&["shell"]).exits(4).says("has no pod to work on");
}

#[test]
fn a_silent_connection_does_not_keep_a_dev_pod_and_work_does() {
    each(["silent", "laptop off", "cpu", "traffic"], |case| {
        let world = World::new(json!({}));
        let outputs: &[&str] = if case == "laptop off" { &[] } else { &["--output", "model"] };
        world.dev(&[&["--idle-limit", "10s"], outputs].concat());
        let (forwarding, address) = forward(&world, &start_echo_server(&world));
        let mut connection = TcpStream::connect(address).unwrap();
        let is_up = || world.pods()[0]["ended_at"].is_null();
        match case {
            "laptop off" => {
                drop(forwarding);
                world.kill_guardian();
                assert_eq!(world.wait_until_nothing_bills()[0]["ended_by"], "pod");
            }
            "cpu" => {
                // The pod must outlast its limit for this to finish.
                world.on_pod("timeout 16 sh -c 'while :; do :; done'; echo saved >model");
            }
            "traffic" => {
                for _ in 0..16 {
                    connection.write_all(b"x").and_then(|()| connection.read_exact(&mut [0])).unwrap();
                    std::thread::sleep(Duration::from_secs(1));
                }
                assert!(is_up());
            }
            _ => drop(world.on_pod("setsid sh -c 'trap \"\" HUP; exec python3 -c \"$0\"' \"import signal, time\nsignal.signal(15, lambda *_: exit(open('model', 'w').write('saved\\n')))\ntime.sleep(999)\" >/dev/null 2>&1 & sleep 1")),
        }
        world.wait_until_nothing_bills();
        let report = world.run(&["attach", "--json"]).exits(5).json();
        assert_eq!((&report["cause"], world.creates().len()), (&json!("idle"), 1), "{case}");
        if ["silent", "cpu"].contains(&case) {
            assert_eq!(world.read("out/model"), "saved\n");
        }
    });
}

#[test]
fn exec_and_forward_carry_any_bytes_both_ways_over_a_link_that_resets() {
    let mut world = World::new(json!({}));
    world.write("data", noise(12 << 20));
    let line = world.slow_down(Shape {
        round_trip: Duration::from_millis(10),
        down_mbit: 400.0,
        ..Shape::with_resets()
    });
    world.dev(&[]);
    let before = line.resets.load(Ordering::Relaxed);
    world
        .sh("$GPUDEPLOY exec -i last -- sh -c 'cat; echo to stderr >&2' <data | cmp - data")
        .exits(0)
        .says("to stderr");
    assert_eq!(world.sh("echo unread | $GPUDEPLOY exec last -- wc -c").stdout, "0\n");
    assert_eq!(
        world.sh("$GPUDEPLOY exec -i last --json -- sh -c 'exit 7' </dev/zero").exits(1).json()["exit_code"],
        7
    );

    let (mut forwarding, address) = forward(&world, &start_echo_server(&world));
    assert!(address.starts_with("127.0.0.1:"));
    assert_echoes(&address, 12 << 20);
    assert!(line.resets.load(Ordering::Relaxed) > before);
    world
        .run(&["forward", "last", &format!("{}:1", &address[10..])])
        .exits(2)
        .says("use another local port");
    world.run(&["down", "last"]).exits(0);
    forwarding.finish().exits(0);
}

#[test]
fn without_the_runs_token_nothing_reaches_the_pod() {
    let world = World::new(json!({}));
    world.write("file", "old");
    let run = world.dev(&["--upload", "file"])["run"].take();
    let port = start_echo_server(&world);
    let token = world.home().join(format!("runs/{}/token", run.as_str().unwrap()));
    let right = std::fs::read(&token).unwrap();
    std::fs::write(&token, "0".repeat(64)).unwrap();
    world.write("file", "new");
    for line in [
        "echo touch pwned | $GPUDEPLOY shell",
        "$GPUDEPLOY exec -i last -- touch pwned",
        "$GPUDEPLOY sync",
    ] {
        world.sh(line).exits(4).says("the token is wrong");
    }
    world.run(&["pull", "last", "file"]).exits(4);
    let (mut forwarding, address) = forward(&world, &port);
    assert_eq!(TcpStream::connect(address).unwrap().read(&mut [0]).unwrap_or(0), 0);
    forwarding.wait_for("the token is wrong");
    std::fs::write(&token, right).unwrap();
    assert_eq!(world.on_pod("cat file; ls pwned 2>/dev/null; true"), "old");
}

#[test]
fn keep_holds_the_pod_after_a_success_for_reuse_and_for_any_path() {
    let world = World::new(json!({}));
    world.write("job.sh", "mkdir -p logs; echo one | tee model >logs/a");
    let flags = ["--keep", "10m", "--output", "model"];
    world.job("sh job.sh", &flags).exits(0).says("The pod is kept");
    let pulled: Value =
        world.run(&["pull", "last", "./logs/", "--into", "more", "--json"]).exits(0).json();
    assert_eq!((&pulled["files"], world.read("more/logs/a").as_str()), (&json!(1), "one\n"));
    world.run(&["pull", "last", "nothing"]).exits(4).says("has no such file");
    world.run(&["pull", "last", "../state.json"]).exits(2).says("not inside the job's folder");

    world.write("job.sh", "echo two >model");
    world.job("sh job.sh", &["--reuse", "--output", "model"]).exits(0);
    assert_eq!((world.read("out/model").as_str(), world.creates().len()), ("two\n", 1));
    world.assert_no_pod_is_left();
    world.run(&["pull", "last", "logs"]).exits(4).says("not among its outputs");
    world.run(&["pull", "last", "model", "--into", "again"]).exits(0);
}

#[test]
fn what_was_edited_on_a_kept_pod_survives_reuse_and_down() {
    let world = World::new(json!({}));
    ["edited", "gone", "same"].iter().for_each(|name| world.write(&format!("src/{name}"), "first"));
    let flags = ["--keep", "10m", "--upload", "src", "--output", "model"];
    world.job("echo one >model", &flags).exits(0);
    world.on_pod("echo theirs >src/edited");
    std::fs::remove_file(world.path("src/gone")).unwrap();
    world
        .job("true", &[&flags[..], &["--reuse"]].concat())
        .exits(0)
        .says("kept there as NAME.pod-");
    assert_eq!(world.on_pod("cat src/*"), "firsttheirs\nfirst");

    world.on_pod("sleep 0.1; echo better >model; echo again >src/same");
    let run =
        world.run(&["down", "last", "--json"]).exits(0).says("edited on the pod").json()["runs"][0]
            ["run"]
            .clone();
    assert_eq!(world.read("out/model"), "better\n");
    assert_eq!(
        world.read(&format!("out/edited-on-pod-{}/src/same", run.as_str().unwrap())),
        "again\n"
    );
}

#[test]
fn at_the_end_of_a_dev_pod_scripts_can_save_and_edits_come_home() {
    let world = World::new(json!({}));
    world.write(
        "src/loop.sh",
        "trap 'echo saved >res/last; exit' TERM; mkdir res; while :; do sleep 1; done",
    );
    world.write("src/same", "first");
    let run = world.dev(&["--upload", "src", "--output", "res", "--name", "work"])["run"].clone();
    world.sh("mkdir other; cd other; $GPUDEPLOY dev -d --name work").exits(2).says("has that name");
    world.on_pod("rm src/same");
    assert_eq!(
        world.run(&["sync", "--force", "--json"]).exits(0).json()["sent"],
        json!(["src/same"])
    );
    world.on_pod("setsid sh src/loop.sh >/dev/null 2>&1 & until [ -d res ]; do sleep 0.1; done; echo mine >src/notes.py");
    world.run(&["down", "work"]).exits(0);
    assert_eq!(world.read("out/res/last"), "saved\n");
    assert_eq!(
        names_under(&world.path(&format!("out/edited-on-pod-{}", run.as_str().unwrap()))),
        ["src/notes.py"]
    );
    world.run(&["pull", "work", "res/never", "--into", "again"]).exits(4).says("no such file");
}
