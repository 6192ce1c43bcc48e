//! `--port` and `bench`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

fn free_ports() -> [u16; 2] {
    [(); 2]
        .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
        .each_ref()
        .map(|listener| listener.local_addr().unwrap().port())
}

/// Greets each connection, and then sends back whatever comes.
const ECHO: &str = "import socketserver, sys
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(b'hello')
        while data := self.request.recv(65536):
            self.request.sendall(data)
server = socketserver.ThreadingTCPServer(('127.0.0.1', int(sys.argv[1])), Echo)
print('listening')
server.serve_forever()";

#[test]
fn a_port_streams_both_ways_through_lost_replies_and_traffic_holds_off_the_idle_limit() {
    let (world, [local, remote]) = (World::new(json!({})), free_ports());
    world.write("echo.py", ECHO);
    let (command, ports) =
        (format!("{}; python3 echo.py {remote}", world.gate()), format!("{local}:{remote}"));
    let taken = TcpListener::bind(("127.0.0.1", local)).unwrap();
    world.job(&command, &["--port", &ports]).exits(2).says("another local port");
    drop(taken);
    world
        .job(&command, &["--port", &ports, "--upload", "echo.py", "--idle-limit", "8s", "--detach"])
        .exits(0)
        .says("while `gpudeploy attach` runs");
    let mut attached = world.start(&["attach", "--json"]);
    attached.wait_for("The job's port is at");
    assert_eq!(client().get(format!("http://127.0.0.1:{local}")).send().unwrap().status(), 502);
    world.open_gate();
    attached.wait_for("listening");

    world.control(json!({ "set": { "faults": [{ "on": "POST /proxy", "effect": "lose-reply", "every": 4, "times": 20 }] } }));
    let mut connection = TcpStream::connect(("127.0.0.1", local)).unwrap();
    let (mut greeting, mut random) = ([0; 5], fastrand::Rng::with_seed(1));
    connection.read_exact(&mut greeting).unwrap();
    // Each answer arrives while the connection stays open, over longer than the idle limit.
    for _ in 0..11 {
        let (sent, mut back): (Vec<u8>, _) =
            ((0..100_000).map(|_| random.u8(..)).collect(), vec![0; 100_000]);
        connection.write_all(&sent).and_then(|()| connection.read_exact(&mut back)).unwrap();
        assert!(sent == back);
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
    connection.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!((&greeting, connection.read(&mut [0]).unwrap()), (b"hello", 0));
    assert_eq!(attached.finish().exits(5).json()["cause"], "idle");
    assert_eq!(
        (
            world.control(json!("state"))["faults"][0]["times"].as_u64() < Some(15),
            world.creates()[0]["ports"].as_array().unwrap().len()
        ),
        (true, 1)
    );
    world.wait_until_nothing_bills();
}

#[test]
fn the_serving_examples_can_be_planned() {
    for example in ["examples/ollama", "examples/vllm"] {
        World::offline()
            .run(&["plan", "--offline", repository(example).to_str().unwrap()])
            .exits(0);
    }
}

#[test]
#[ignore = "needs llama.cpp and a small model"]
fn bench_measures_a_real_llama_cpp_server_through_a_forwarded_port() {
    let (mut world, [local, remote]) = (World::new(json!({})), free_ports());
    world.set("SERVER_KEY", "key-of-the-server");
    let (server, model) = (tool("llama/bin/llama-server"), tool("models/q8_0.gguf"));
    let command = format!(
        "$SERVER -m '{}' --port {remote} -np 2 -c 1024 -t 1 --api-key $SERVER_KEY",
        model.display()
    );
    let (mut job, url) = (
        world.start_job(
            &command,
            &[
                "--port",
                &format!("{local}:{remote}"),
                "--secret",
                "SERVER_KEY",
                "--env",
                &format!("SERVER={}", server.display()),
            ],
        ),
        format!("http://127.0.0.1:{local}"),
    );
    eventually("the model's loading", || {
        client().get(format!("{url}/health")).send().ok()?.error_for_status().ok()
    });

    let load = [
        "bench",
        &url,
        "--json",
        "--concurrency",
        "1,2",
        "--requests",
        "4",
        "--max-tokens",
        "16",
        "--run",
        "last",
    ];
    world.run(&load).exits(1).says("401");
    let found = world.run(&[&load[..], &["--secret", "SERVER_KEY"]].concat()).exits(0).json();
    println!("{found}");
    assert_eq!((&found["simulated"], found["levels"].as_array().unwrap().len()), (&json!(true), 2));
    for level in found["levels"].as_array().unwrap() {
        assert!(
            level["tokens_are_counted"] == true
                && (4..=64).contains(&level["tokens"].as_u64().unwrap()),
            "{level}"
        );
        assert!(
            level["first_token_seconds"]["p50"].as_f64() < level["latency_seconds"]["p50"].as_f64(),
            "{level}"
        );
        let dollars = found["usd_per_hour"].as_f64().unwrap()
            / 3600.0
            / level["tokens_per_second"].as_f64().unwrap()
            * 1e6;
        assert!((level["usd_per_million_tokens"].as_f64().unwrap() - dollars).abs() < 1e-5);
    }
    job.signal(Signal::INT).finish().exits(130);
    world.assert_no_pod_is_left();
    world.run(&["bench", &url]).exits(1).says("cannot be measured");
}

#[test]
fn bench_says_that_a_server_is_not_listening_yet_and_waits_for_one_that_is_loading() {
    let world = World::offline();
    let refused = world.run(&["bench", NOWHERE]).exits(1).says("not listening yet");
    assert!(!refused.stderr.contains("Waiting"));
    let loading = crate::http::serve(|_| ("503 Loading".into(), Vec::new()));
    world
        .run(&["bench", &loading, "--wait", "2s"])
        .exits(1)
        .says("Waiting for up to")
        .says("not listening yet after");
}

#[test]
fn bench_says_that_a_detached_runs_port_needs_attach() {
    let world = World::new(json!({}));
    world.job("sleep 600", &["--port", "0:8000", "--detach"]).exits(0);
    world.run(&["bench", NOWHERE, "--run", "last"]).exits(1).says("gpudeploy attach");
    world.run(&["down", "last"]).exits(0);
}
