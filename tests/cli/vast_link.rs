//! What a stranger can learn of a run on Vast: on the way to its port, at its old address, or from inside the job.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::harness::*;
use crate::vast::{job, start, world};

const SECRET: &str = "s3cret-7Qz-of-the-job";

fn token_of_last_run(world: &World) -> String {
    let run = std::fs::read_dir(world.home().join("runs")).unwrap().next().unwrap().unwrap();
    std::fs::read_to_string(run.path().join("token")).unwrap()
}

fn holds(bytes: &[u8], part: impl AsRef<[u8]>) -> bool {
    memchr::memmem::find(bytes, part.as_ref()).is_some()
}

#[test]
fn a_capture_of_the_port_holds_no_token_secret_or_file() {
    let mut world = world(json!({}));
    let capture = world.outside("capture");
    world.control(json!({ "set": { "capture": capture } }));
    // Noise is not compressed, so only encryption can hide it.
    let data = noise(200_000);
    world.set("TOKEN", SECRET).write("data", &data);
    job(
        &world,
        "test -n \"$TOKEN\" && cp data model",
        &["--upload", "data", "--output", "model", "--secret", "TOKEN"],
    )
    .exits(0);
    assert_eq!(std::fs::read(world.path("out/model")).unwrap(), data);
    let captured = std::fs::read(capture).unwrap();
    assert!(
        holds(&captured, "x-gpudeploy-offset") && captured.len() > 2 * data.len(),
        "nothing was captured"
    );
    for hidden in [
        token_of_last_run(&world).as_bytes(),
        SECRET.as_bytes(),
        &data[1000..1032],
        b"x-gpudeploy-agent:",
    ] {
        assert!(!holds(&captured, hidden), "{}", String::from_utf8_lossy(hidden));
    }
    world.assert_nowhere(SECRET);
}

/// What a stranger has been sent, and how many clients have connected to it.
type Seen = Arc<Mutex<(Vec<u8>, usize)>>;

/// A server that speaks TLS with a certificate of its own, and keeps what it can read.
fn stranger() -> (SocketAddr, Seen) {
    let made = rcgen::generate_simple_self_signed(["gpudeploy".to_owned()]).unwrap();
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let config = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_no_client_auth()
    .with_single_cert(vec![made.cert.der().clone()], key.into());
    let config = Arc::new(config.unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, seen) = (listener.local_addr().unwrap(), Seen::default());
    let kept = seen.clone();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let mut tls = rustls::StreamOwned::new(
                rustls::ServerConnection::new(config.clone()).unwrap(),
                socket,
            );
            let mut request = [0; 4096];
            let read = tls.read(&mut request).unwrap_or(0);
            let _ = tls.write_all(b"HTTP/1.1 500 No\r\ncontent-length: 0\r\n\r\n");
            let mut kept = kept.lock().unwrap();
            kept.0.extend(&request[..read]);
            kept.1 += 1;
        }
    });
    (address, seen)
}

#[test]
fn a_stranger_at_the_pods_old_address_gets_nothing_and_the_run_follows_the_pod() {
    let world = world(json!({}));
    let mut run = start(
        &world,
        &format!("echo started; {}; echo done >model", world.gate()),
        &["--output", "model"],
    );
    run.wait_for("started\n");
    let (address, seen) = stranger();
    world.control(json!({ "move": { "pod": world.pods()[0]["id"], "stranger": address } }));
    // A new process starts from the address in the ledger.
    assert_eq!(world.on_pod("echo here"), "here\n");
    world.open_gate();
    assert_eq!(run.finish().exits(0).json()["pods"].as_array().unwrap().len(), 1);
    assert_eq!(world.read("out/model"), "done\n");
    let (received, connections) = &*seen.lock().unwrap();
    assert!(
        *connections > 0 && received.is_empty(),
        "{connections}: {}",
        String::from_utf8_lossy(received)
    );

    // The same server does read a client that trusts it.
    let (address, seen) = stranger();
    let trusting = reqwest::blocking::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .tls_danger_accept_invalid_certs(true);
    let _ = trusting.build().unwrap().get(format!("https://{address}/{SECRET}")).send();
    eventually("its request", || holds(&seen.lock().unwrap().0, SECRET).then_some(()));
}

#[test]
fn the_pods_key_is_in_no_environment_that_the_job_can_read() {
    let world = world(json!({}));
    let of_ancestors = r#"env; pid=$$; while tr '\0' '\n' </proc/$pid/environ 2>/dev/null | grep -q ^CONTAINER_ID=; do
        tr '\0' '\n' </proc/$pid/environ; echo ancestor; pid=$(awk '/^PPid/ { print $2 }' /proc/$pid/status); done"#;
    job(&world, &format!("({of_ancestors}) >seen"), &["--output", "seen"]).exits(0);
    let seen = world.read("out/seen");
    let key = crate::vast::calls(&world, "PUT /api/v0/asks/")[0]["response"]["instance_api_key"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(seen.contains("ancestor") && !seen.contains(&key), "{seen}");
    for file in files_under(&world.home()) {
        assert!(!holds(&std::fs::read(&file).unwrap_or_default(), &key), "{}", file.display());
    }
    // The agent has the key all the same.
    assert_eq!(world.pods()[0]["ended_by"], "pod");
}

#[test]
fn secrets_go_to_a_community_host_only_if_that_was_chosen_and_the_user_is_told() {
    let mut world =
        world(json!({ "offers": [{ "is_datacenter": false }], "ignores_filters": true }));
    world.set("TOKEN", SECRET);
    job(&world, "true", &["--secret", "TOKEN"]).exits(3).says("--cloud");
    assert!(world.pods().is_empty());
    let ran =
        job(&world, "false", &["--secret", "TOKEN", "--cloud", "any", "--keep", "1m"]).exits(1);
    assert!(
        ran.stderr.find("can read the job's files and its secrets").unwrap()
            < ran.stderr.find("pod 5").unwrap()
    );
    job(&world, "true", &["--secret", "TOKEN", "--reuse"]).exits(2).says("not a data centre");
    world.run(&["down", "--all"]).exits(0);
}

#[test]
fn a_private_images_login_comes_from_a_variable_and_is_not_recorded() {
    let mut world = world(json!({}));
    let flags = ["--image", "127.0.0.1:9/team/app:1", "--registry-auth", "PULL_LOGIN"];
    job(&world, "true", &flags).exits(2).says("USER:TOKEN");
    world.set("PULL_LOGIN", format!("me:{SECRET}"));
    job(&world, "true", &flags).exits(0);
    assert_eq!(world.pods()[0]["order"]["image_login"], format!("-u me -p {SECRET} 127.0.0.1:9"));
    assert!(
        !files_under(&world.home())
            .iter()
            .any(|file| holds(&std::fs::read(file).unwrap_or_default(), SECRET))
    );
}
