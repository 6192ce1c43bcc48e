//! Results that outlive the pod, against a real S3 server.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::sync::Mutex;

use serde_json::json;

use crate::harness::*;
use crate::http::{relay, reply};

pub const SECRET: &str = "test-secret-key";

/// `.ci/run` starts the server and names it.
pub fn endpoint() -> String {
    std::env::var("GPUDEPLOY_TEST_S3").expect("run this test through .ci/run")
}

pub fn with_bucket() -> World {
    let mut world = World::new(json!({}));
    use_bucket(&mut world);
    world
}

pub fn use_bucket(world: &mut World) {
    world
        .set("AWS_ENDPOINT_URL", endpoint())
        .set("AWS_ACCESS_KEY_ID", "test")
        .set("AWS_SECRET_ACCESS_KEY", SECRET);
}

/// Runs rclone in the project's folder. The server is `:s3:`.
#[track_caller]
pub fn rclone(world: &World, args: &[&str]) -> String {
    let (endpoint, secret) =
        (format!("--s3-endpoint={}", endpoint()), format!("--s3-secret-access-key={SECRET}"));
    let login = [
        "--config=/dev/null",
        "--s3-provider=Other",
        "--s3-access-key-id=test",
        &endpoint,
        &secret,
    ];
    Started::new(&mut world.program("rclone", &[&login, args].concat())).finish().exits(0).stdout
}

fn s3_error(status: &str, code: &str, message: &str) -> Vec<u8> {
    let body = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
    reply(status, body.as_bytes())
}

fn is_not_found(reply: &[u8]) -> bool {
    reply.starts_with(b"HTTP/1.1 404")
}

/// The server, with the differences that users have reported of Runpod's S3 API.
fn like_runpod() -> String {
    let date = regex::bytes::Regex::new("(?i)(last-modified: [^\r]*)GMT").unwrap();
    relay(&endpoint(), move |head, pass_on| match pass_on() {
        _ if head.starts_with("HEAD") => reply("403 Forbidden", b""),
        real if is_not_found(&real) => {
            s3_error("400 Bad Request", "InvalidArgument", "object not found")
        }
        real => date.replace(&real, b"${1}UTC").into_owned(),
    })
}

/// Checks that the pod saves `model` in the bucket with this machine away, and that `pull` gets it from there.
#[track_caller]
fn assert_saved_and_pulled(world: &World, command: &str, more: &[&str]) -> Ran {
    let job = format!("{}; {command}; echo done >>model", world.gate());
    let flags = [&["--detach", "--store", "s3://results", "--output", "model"], more].concat();
    let started = world.job(&job, &flags).exits(0);
    world.kill_guardian();
    world.open_gate();
    assert_eq!(world.wait_until_nothing_bills()[0]["ended_by"], "pod");
    assert_eq!(world.run(&["pull", "--json"]).exits(0).json()["from"], "store");
    assert!(world.read("out/model").ends_with("done\n"));
    started
}

#[test]
#[ignore = "needs an S3 server"]
fn with_the_laptop_shut_a_failed_jobs_results_go_to_the_bucket_and_the_pod_ends_itself() {
    let world = with_bucket();
    let big: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(35 << 20).collect();
    world.write("res/big", &big);
    world.write("res/a b/100% #1?+é", "odd");
    world.write("res/empty", "");
    let job =
        format!("{}; env; cat /proc/$PPID/environ ../state.json; echo bye; exit 3", world.gate());
    world
        .job(
            &job,
            &["--detach", "--store", "s3://results/team a/", "--upload", "res", "--output", "res"],
        )
        .exits(0);
    world.kill_guardian();
    world.open_gate();
    assert_eq!(world.wait_until_nothing_bills()[0]["ended_by"], "pod");

    assert_eq!(world.run(&["pull", "--into", "pulled", "--json"]).exits(0).json()["from"], "store");
    assert!(std::fs::read(world.path("pulled/res/big")).unwrap() == big);
    assert_eq!(
        (world.read("pulled/res/a b/100% #1?+é").as_str(), world.read("pulled/res/empty").as_str()),
        ("odd", "")
    );
    let ran = world.run(&["attach", "--json"]).exits(1).says("bye\n");
    assert!(
        ran.json()["exit_code"] == 3
            && !ran.stderr.contains("AWS_")
            && !ran.stderr.contains(SECRET)
    );
    assert!(!json!(world.journal()).to_string().contains(SECRET) && world.pods().len() == 1);
}

#[test]
#[ignore = "needs an S3 server"]
fn a_new_pod_resumes_from_the_checkpoint_in_the_bucket() {
    let world = with_bucket();
    let job =
        "if [ -e step ]; then echo \"resumed from $(cat step)\"; else echo 41 >step; sleep 600; fi";
    world
        .job(
            job,
            &[
                "--detach",
                "--store",
                "s3://results",
                "--checkpoint",
                "step",
                "--checkpoint-every",
                "1s",
            ],
        )
        .exits(0);
    // With the proxy shut, a pull can only come from the bucket.
    world.control(json!({ "set": { "faults": [{ "on": "POST /proxy", "effect": { "html": 502 }, "times": 100_000 }] } }));
    eventually("a saved checkpoint", || {
        (world.run(&["pull", "--into", "peek"]).code == 0).then_some(())
    });
    world.control(json!({ "remove": world.pods()[0]["id"] }));
    world.control(json!({ "set": { "faults": [] } }));
    assert_eq!(world.run(&["attach"]).exits(0).stdout, "resumed from 41\n");
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs an S3 server"]
fn credentials_that_are_wrong_or_expire_too_soon_rent_nothing() {
    let mut world = with_bucket();
    let store = ["--store", "s3://results"];
    world.set("AWS_SECRET_ACCESS_KEY", "wrong-secret");
    assert!(
        !world
            .job("true", &store)
            .exits(2)
            .says("the bucket cannot be written")
            .stderr
            .contains("wrong-secret")
    );
    world.set("AWS_SECRET_ACCESS_KEY", SECRET).set(
        "AWS_CREDENTIAL_EXPIRATION",
        jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1),
    );
    world.job("true", &store).exits(2).says("credentials expire at");
    assert!(world.creates().is_empty());

    world
        .set("AWS_ACCESS_KEY_ID", "")
        .set("AWS_PROFILE", "work")
        .set("AWS_SHARED_CREDENTIALS_FILE", "credentials");
    world.write("credentials", format!("\u{feff}[default]\r\naws_access_key_id=other\r\n\r\n[work]\r\naws_access_key_id = test\r\naws_secret_access_key = {SECRET}\r\n"));
    world.job("true", &store).exits(0);
}

#[test]
#[ignore = "needs an S3 server, and rclone to play Runpod's own S3 API"]
fn results_on_a_volume_are_pulled_through_runpods_s3_api() {
    let mut world = World::offline();
    let volume = world.outside("volume");
    std::fs::create_dir(&volume).unwrap();
    world = world.with_runpod(
        json!({ "volumes": [{ "id": "results", "data_center": "EU-RO-1", "folder": volume }] }),
    );
    let (mount, job) = (format!("results:{volume}"), format!("{}; echo done >model", world.gate()));
    world
        .job(&job, &["--detach", "--volume", &mount, "--output", "model"])
        .exits(0)
        .says("Runpod's separate S3 key");
    world.kill_guardian();
    world.open_gate();
    assert_eq!(world.wait_until_nothing_bills()[0]["ended_by"], "pod");
    let mut rclone = std::process::Command::new("rclone");
    rclone.args([
        "copy",
        "--config=/dev/null",
        "--s3-provider=Other",
        "--s3-access-key-id=test",
        "--s3-secret-access-key",
        SECRET,
        "--s3-endpoint",
        &endpoint(),
    ]);
    Started::new(rclone.args([&volume, ":s3:results"]).env_remove("AWS_CA_BUNDLE"))
        .finish()
        .exits(0);

    world.set("GPUDEPLOY_RUNPOD_S3_URL", like_runpod());
    world.run(&["pull"]).exits(2).says("RUNPOD_S3_ACCESS_KEY_ID");
    world.set("RUNPOD_S3_ACCESS_KEY_ID", "test").set("RUNPOD_S3_SECRET_ACCESS_KEY", SECRET);
    world.run(&["pull"]).exits(0);
    assert_eq!(world.read("out/model"), "done\n");
}

#[test]
fn a_volume_that_cannot_be_written_keeps_the_job_from_starting() {
    let world = World::offline();
    let volume = world.outside("");
    std::fs::write(world.outside("gpudeploy"), "a file where the folder should go").unwrap();
    let world = world.with_runpod(
        json!({ "volumes": [{ "id": "v1", "data_center": "AP-JP-1", "folder": volume }] }),
    );
    let ran = world
        .job("echo the job ran", &["--volume", &format!("v1:{volume}"), "--output", "model"])
        .exits(2)
        .says("AP-JP-1 has no S3 API");
    assert!(ran.json()["cause"] == "store-unusable" && !ran.stderr.contains("the job ran"));
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs an S3 server"]
fn runpods_s3_api_works_as_a_bucket_for_a_job_with_checkpoints() {
    let mut world = with_bucket();
    world.set("AWS_ENDPOINT_URL", like_runpod());
    assert_saved_and_pulled(&world, "echo 1 >step", &["--checkpoint", "step"]);
}

#[test]
#[ignore = "needs an S3 server"]
fn a_key_that_may_not_list_is_refused_only_for_a_job_with_checkpoints() {
    let mut world = with_bucket();
    let like_aws = relay(&endpoint(), |_, pass_on| match pass_on() {
        real if is_not_found(&real) => s3_error("403 Forbidden", "AccessDenied", "Access Denied"),
        real => real,
    });
    world.set("AWS_ENDPOINT_URL", like_aws);
    let refused = world.job("echo 1 >step", &["--store", "s3://results", "--checkpoint", "step"]);
    assert_eq!(refused.exits(2).says("lacks s3:ListBucket").json()["cause"], "store-unusable");
    assert!(world.creates().is_empty());
    assert_saved_and_pulled(&world, "true", &[]).says("lacks s3:ListBucket");
}

#[test]
#[ignore = "needs an S3 server"]
fn a_bucket_in_another_region_works_from_this_machine_and_from_the_pod() {
    let mut world = with_bucket();
    let in_ireland = relay(&endpoint(), |head, pass_on| {
        if head.contains("/eu-west-1/s3/") {
            return pass_on();
        }
        s3_error("301 Moved Permanently\r\nx-amz-bucket-region: eu-west-1", "PermanentRedirect", "")
    });
    world.set("AWS_ENDPOINT_URL", in_ireland);
    assert_saved_and_pulled(&world, "true", &[]);
}

#[test]
#[ignore = "needs an S3 server"]
fn a_large_file_outlasts_more_dropped_connections_than_one_request_retries() {
    let mut world = with_bucket();
    let tries = Mutex::new(HashMap::new());
    let dropping = relay(&endpoint(), move |head, pass_on| {
        let (method, _) = head.split_once(' ').unwrap();
        let range = head.lines().find(|line| line.starts_with("range: bytes=0-"));
        let is_hit = range.is_some() || head.contains("partNumber=2");
        let mut tries = tries.lock().unwrap();
        let count = tries.entry((method.to_owned(), is_hit)).or_insert(0);
        *count += 1;
        // Twice the five tries of one request, since a batch that fails is tried once more.
        if is_hit && *count <= 11 { Vec::new() } else { pass_on() }
    });
    world.set("AWS_ENDPOINT_URL", dropping);
    assert_saved_and_pulled(&world, "head -c 17000000 /dev/zero >model", &[]);
    assert_eq!(world.read("out/model").len(), 17_000_005);
}

/// Makes `settings` the chosen profile, and `script` the `aws` command. Its arguments are noted in `aws-calls`.
fn use_profile(world: &mut World, settings: &str, script: &str) {
    let calls = world.outside("aws-calls");
    world.write("bin/aws", format!("#!/bin/sh\necho \"$*\" >>'{calls}'\n{script}\n"));
    std::fs::set_permissions(world.path("bin/aws"), PermissionsExt::from_mode(0o755)).unwrap();
    world.write("aws-config", format!("[profile work]\n{settings}\n"));
    let path = format!("{}:{}", world.path("bin").display(), world.get("PATH"));
    let config = world.path("aws-config");
    world
        .set("PATH", path)
        .set("AWS_CONFIG_FILE", config.display())
        .set("AWS_PROFILE", "work")
        .set("AWS_ACCESS_KEY_ID", "")
        .set("AWS_SECRET_ACCESS_KEY", "");
}

/// A script that prints what `aws configure export-credentials` does.
fn print_credentials(hours: i64) -> String {
    let expiry = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(hours);
    let expiry = expiry.strftime("%FT%T+00:00").to_string();
    let printed = json!({ "Version": 1, "AccessKeyId": "test", "SecretAccessKey": SECRET, "Expiration": expiry });
    format!("echo '{printed:#}'")
}

#[test]
#[ignore = "needs an S3 server"]
fn an_sso_profile_is_exported_once_by_each_process_that_needs_it_and_never_stored() {
    let mut world = with_bucket();
    // A line for each call, with the id of the process that made it.
    let script = format!("echo $PPID >>'{}'; {}", world.outside("callers"), print_credentials(100));
    use_profile(&mut world, "sso_session = company", &script);
    let started = assert_saved_and_pulled(&world, "true", &[]);
    let read = |name: &str| std::fs::read_to_string(world.outside(name)).unwrap();
    let callers = read("callers");
    let distinct: std::collections::HashSet<&str> = callers.lines().collect();
    assert_eq!(callers.lines().count(), distinct.len(), "{callers}");
    let expected = "configure export-credentials --format process --profile=work";
    assert!(read("aws-calls").lines().all(|call| call == expected));

    for command in ["ps", "bug-report"] {
        let mut running = world.start(&[command]);
        running.finish().exits(0);
        assert!(
            !read("callers").lines().any(|id| id == running.child.id().to_string()),
            "{command}"
        );
    }
    assert!(!started.stderr.contains(SECRET));
    for file in files_under(&world.home()) {
        let content = std::fs::read(&file).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&content).contains(SECRET), "{}", file.display());
    }
}

#[test]
fn a_profile_whose_credentials_are_missing_or_expire_too_soon_rents_nothing() {
    let no_login = "echo 'Unable to retrieve credentials: Error loading SSO Token' >&2; exit 253";
    let version_1 = "echo 'aws: error: argument subcommand: Invalid choice' >&2; exit 2";
    let cases = [
        ("role_arn = r\nsource_profile = base", print_credentials(1), "credentials expire at"),
        ("sso_session = company", no_login.into(), "aws sso login --profile work"),
        ("sso_session = company", version_1.into(), "version 2 of the AWS CLI"),
        ("credential_process = p", format!("echo {SECRET} >&2; exit 1"), "get-caller-identity"),
        ("credential_process = p", format!("echo '\"{SECRET}\"'"), "did not print valid"),
    ];
    each(cases, |(settings, script, words)| {
        let mut world = World::new(json!({}));
        use_profile(&mut world, settings, &script);
        let ran = world.job("true", &["--store", "s3://results"]).exits(2).says(words);
        assert!(!format!("{ran:?}").contains(SECRET) && world.creates().is_empty());
    });
}
