//! Files that the pod fetches by itself.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::harness::*;
use crate::http::{relay, serve};
use crate::stores::{SECRET, rclone, with_bucket};

fn header<'a>(head: &'a [String], name: &str) -> Option<&'a str> {
    head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
}

fn target(head: &[String]) -> &str {
    head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default()
}

/// The reply of a server that sends ranges.
fn ranged(head: &[String], file: &[u8]) -> (String, Vec<u8>) {
    let range =
        header(head, "range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
    let Some((first, last)) = range else { return ("200 OK".into(), file.into()) };
    let (first, last) =
        (first.parse::<usize>().unwrap(), last.parse::<usize>().unwrap().min(file.len() - 1));
    (
        format!("206 Partial\r\netag: \"1\"\r\ncontent-range: bytes {first}-{last}/{}", file.len()),
        file[first..=last].into(),
    )
}

fn sha256(data: &[u8]) -> String {
    hex::encode(Sha256::digest(data))
}

#[test]
fn a_signed_url_arrives_in_ranges_despite_failures_and_its_query_is_kept_nowhere() {
    let world = World::new(json!({}));
    let (calls, file) = (AtomicUsize::new(0), noise(3 << 20));
    let expected = sha256(&file);
    let server = serve(move |head| match target(head) {
        "/data.bin?sig=SIGNATURE123" if calls.fetch_add(1, Ordering::Relaxed) % 4 == 3 => {
            ("503 Busy".into(), vec![])
        }
        "/data.bin?sig=SIGNATURE123" => ranged(head, &file),
        "/plain.txt" => ("200 OK".into(), b"no ranges\n".into()),
        _ => ("403 Forbidden".into(), vec![]),
    });
    let inputs = format!(
        "[inputs]\n\"in/big\" = \"{server}/data.bin?sig=SIGNATURE123\"\n\"in/\" = \"{server}/plain.txt\""
    );
    world.write(
        "gpudeploy.toml",
        format!("upload = [\".\"]\nsetup = \"cp in/plain.txt copy\"\n{inputs}"),
    );
    let ran = world
        .job("sha256sum in/big; cat copy; env; cat ../state.json", &["-v"])
        .exits(0)
        .says(&expected)
        .says("no ranges");
    assert!(
        !ran.stderr.contains("SIGNATURE123")
            && !ran.stdout.contains("SIGNATURE123")
            && !ran.stderr.contains("not saved"),
        "{}",
        ran.stderr
    );
    assert_eq!(ran.json()["inputs"][1]["bytes"], 3 << 20);
    world.assert_nowhere("SIGNATURE123");
    world.run(&["rerun", "last"]).exits(2).says("give it again with --input in/big=URL");
    world
        .run(&["rerun", "last", "--input", &format!("in/big={server}/data.bin?sig=SIGNATURE123")])
        .exits(0);
}

#[test]
fn an_input_that_cannot_be_had_rents_nothing() {
    let world = World::new(json!({}));
    let server = serve(|head| match target(head) {
        "/huge" => ("206 Partial\r\ncontent-range: bytes 0-0/90000000000".into(), vec![0]),
        "/private?k=SIGNATURE123" => ("403 Forbidden".into(), vec![]),
        _ => ("404 Not Found".into(), vec![]),
    });
    for (input, more, words) in [
        (format!("d={server}/none"), "", "does not exist"),
        (format!("d={server}/private?k=SIGNATURE123"), "", "a signed one may have expired"),
        (format!("{server}/private?k=SIGNATURE123"), "", "write --input PATH=URL"),
        (format!("d={NOWHERE}/x?k=SIGNATURE123"), "", "cannot be reached"),
        (format!("d={server}/huge"), "--disk=50", "raise --disk to more than 90 GB"),
        (format!("../d={server}/huge"), "", "not inside the job's folder"),
        (format!("d={server}/huge"), "--cache", "add --volume"),
        ("d=gs://bucket/x".into(), "", "s3://BUCKET/KEY"),
    ] {
        let flags: Vec<&str> =
            ["--input", &input, more].into_iter().filter(|flag| !flag.is_empty()).collect();
        let ran = world.job("true", &flags).exits(2).says(words);
        assert!(!(ran.stderr + &ran.stdout).contains("SIGNATURE123"));
    }
    assert!(world.creates().is_empty());
    world.assert_nowhere("SIGNATURE123");
    let plan = world
        .run(&["plan", "--json", "--command", "true", "--input", &format!("d={server}/huge")])
        .exits(0)
        .json();
    assert!(plan["disk_gb"].as_u64().unwrap() > 110);
}

#[test]
fn with_a_cache_on_the_volume_the_second_run_fetches_nothing() {
    let world = World::offline();
    let sent = Arc::new(AtomicUsize::new(0));
    let (count, file) = (sent.clone(), noise(1 << 20));
    let server = serve(move |head| {
        let reply = ranged(head, &file);
        count.fetch_add(reply.1.len(), Ordering::Relaxed);
        reply
    });
    let (input, volume) = (format!("data={server}/f"), world.outside(""));
    let mount = format!("v:{}", volume.trim_end_matches('/'));
    let flags = [
        "--rehearse",
        "--volume",
        &mount,
        "--rehearse-volume",
        &volume,
        "--cache",
        "--input",
        &input,
    ];
    let job = "wc -c <data; echo $HF_HOME $UV_CACHE_DIR";
    world
        .job(job, &flags)
        .exits(0)
        .says("1048576")
        .says("gpudeploy/cache/huggingface")
        .says("gpudeploy/cache/uv");
    sent.store(0, Ordering::Relaxed);
    world.job(job, &flags).exits(0).says("1048576").says("all there already");
    assert!(sent.load(Ordering::Relaxed) < 10);
}

/// A Hugging Face with one gated model, whose branch is at the commit in `head_commit`.
fn hub(
    head_commit: Arc<Mutex<&'static str>>,
    name: &'static str,
    listed_sha256: Option<String>,
) -> String {
    serve(move |head| {
        let parts: Vec<&str> = target(head).split(['/', '?']).collect();
        let json = |value: serde_json::Value| ("200 OK".to_owned(), value.to_string().into_bytes());
        match parts[1..] {
            ["api", "models", "a", "b", "revision", "main"] => {
                json(json!({ "sha": *head_commit.lock().unwrap() }))
            }
            ["api", "models", "a", "b", "tree", commit, _] => {
                let lfs = json!({ "oid": listed_sha256.clone().unwrap_or_else(|| sha256(commit.as_bytes())) });
                json(
                    json!([{ "type": "directory", "path": "sub" }, { "type": "file", "path": name, "size": commit.len(), "oid": commit, "lfs": lfs }]),
                )
            }
            ["a", "b", "resolve", commit, ..]
                if header(head, "authorization") == Some("Bearer hf_TOKEN12345") =>
            {
                ranged(head, commit.as_bytes())
            }
            _ => ("401 Unauthorized".into(), vec![]),
        }
    })
}

#[test]
fn a_model_is_pinned_to_its_commit_and_checked_against_its_digests() {
    let mut world = World::new(json!({}));
    let commit = Arc::new(Mutex::new("first"));
    let flags = ["--input", "m=hf://a/b"];
    world.set("HF_ENDPOINT", hub(commit.clone(), "sub/weights", None));
    world.job("true", &flags).exits(2).says("set HF_TOKEN");
    world.set("HF_TOKEN", "hf_TOKEN12345");
    let ran = world
        .job("echo \"got $(cat m/sub/weights) $HF_TOKEN.\"", &flags)
        .exits(0)
        .says("got first .");
    assert_eq!(ran.json()["inputs"][0]["revision"], "first");
    *commit.lock().unwrap() = "second";
    assert_eq!(world.run(&["rerun", "last"]).exits(0).stdout, "got first .\n");
    world.assert_nowhere("hf_TOKEN12345");

    world.set("HF_ENDPOINT", hub(commit.clone(), "../../escaped", None));
    world.job("true", &flags).exits(2).says("could lead outside its folder");
    assert_eq!(world.creates().len(), 2);
    world.set("HF_ENDPOINT", hub(commit, "weights", Some(sha256(b"other"))));
    assert_eq!(
        world.job("echo started", &flags).exits(2).says("does not match its SHA-256").json()["cause"],
        "input-failed"
    );
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs an S3 server"]
fn a_prefix_and_a_key_arrive_from_a_bucket() {
    let mut world = with_bucket();
    let big = noise(20 << 20);
    for (name, content) in [("a b/100% é", &b"odd"[..]), ("empty", b""), ("big", &big)] {
        world.write(&format!("set/{name}"), content);
    }
    world.write("set-2/other", "");
    rclone(&world, &["copy", ".", ":s3:results/inputs"]);
    let flags =
        ["--input", "d=s3://results/inputs/set", "--input", "one=s3://results/inputs/set/big"];
    world
        .job("cmp one d/big && sha256sum one && find d -type f | sort | tr '\\n' ,", &flags)
        .exits(0)
        .says(&sha256(&big))
        .says("d/a b/100% é,d/big,d/empty,\n");
    world.assert_nowhere(SECRET);

    world.job("true", &["--input", "d=s3://results/inputs/se"]).exits(2).says("does not exist");
    world.job("true", &["--input", "d=s3://no-such-bucket/x"]).exits(2).says("does not exist");
    world.set("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00Z");
    world.job("true", &flags).exits(2).says("credentials expired");
    world.set("AWS_CREDENTIAL_EXPIRATION", "").set("AWS_SECRET_ACCESS_KEY", "wrong-secret");
    world.job("true", &flags).exits(2).says("may not be read");
    assert_eq!(world.creates().len(), 1);
}

#[test]
fn inputs_arrive_while_the_uploads_do() {
    let mut world = World::new(json!({}));
    let (calls, gate) = (Arc::new(AtomicUsize::new(0)), world.outside("fetched"));
    let (counted, mark) = (calls.clone(), gate.clone());
    let server = serve(move |head| {
        // The first call is this machine's check.
        if counted.fetch_add(1, Ordering::Relaxed) > 0 {
            std::fs::write(&mark, "").unwrap();
        }
        ranged(head, b"input")
    });
    // The large upload gets through only once the pod has asked for the input.
    let api = world.get("GPUDEPLOY_RUNPOD_URL").to_owned();
    let held = relay(&api, move |head, pass_on| {
        let length =
            head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        if (100_000..110_000).contains(&length.unwrap_or(0)) {
            eventually("the fetch", || std::fs::metadata(&gate).ok());
        }
        pass_on()
    });
    world.set("GPUDEPLOY_RUNPOD_PROXY", world.get("GPUDEPLOY_RUNPOD_PROXY").replace(&api, &held));
    world.write("upload", noise(100_000));
    world
        .job("cat in", &["--upload", "upload", "--input", &format!("in={server}/f")])
        .exits(0)
        .says("input");
}

#[test]
fn a_query_chooses_the_file_and_a_file_with_no_version_is_fetched_again() {
    let world = World::new(json!({}));
    let content = Arc::new(Mutex::new("one"));
    let live = content.clone();
    let server = serve(move |head| match target(head).split_once("?shard=") {
        Some((_, shard)) => ranged(head, shard.as_bytes()),
        None => ("200 OK".into(), live.lock().unwrap().as_bytes().into()),
    });
    let run = |shards: [u8; 2], more: &str| {
        let inputs = [
            format!("--input=a={server}/f?shard={}", shards[0]),
            format!("--input=b={server}/f?shard={}", shards[1]),
            format!("--input=c={server}/live"),
        ];
        world
            .job("cat a b c >all", &[&inputs[0], &inputs[1], &inputs[2], "--output=all", more])
            .exits(0);
        world.read("out/all")
    };
    assert_eq!(run([1, 2], "--keep=5m"), "12one");
    *content.lock().unwrap() = "two";
    assert_eq!(run([3, 2], "--reuse"), "32two");
}
