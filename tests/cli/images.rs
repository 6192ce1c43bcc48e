//! The bootstrap in images that have little.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

fn in_image_with(tools: &[&str], mut scenario: serde_json::Value) -> World {
    let world = World::offline();
    scenario["hosts"][0]["env"]["PATH"] = json!(only_tools(&world, tools));
    world.with_runpod(scenario)
}

fn execs(world: &World) -> usize {
    world
        .journal()
        .iter()
        .filter(|call| {
            call["path"].as_str().unwrap().ends_with("/exec")
                && call["request"]["env"]["P0"].is_string()
        })
        .count()
}

#[test]
fn the_agent_arrives_by_perl_or_else_by_exec() {
    each([(&["perl"][..], false), (&[], true)], |(tools, uses_exec)| {
        let world = in_image_with(tools, json!({ "hosts": [{}], "proxy_body_limit": 1_000_000 }));
        world.job("echo the job ran", &[]).exits(0).says("the job ran");
        assert_eq!(execs(&world) > 0, uses_exec);
    });
}

#[test]
fn an_image_that_can_never_start_the_agent_says_why() {
    let world = in_image_with(&["perl"], json!({ "hosts": [{}] }));
    fs::remove_file(world.outside("bin/gzip")).unwrap();
    assert_eq!(
        world.job("true", &[]).exits(2).says("it has no gzip").json()["cause"],
        "image-unusable"
    );
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs Debian's python3, curl and wget"]
fn the_timer_ends_a_pod_with_no_agent_by_whatever_the_image_has() {
    let cases = ["curl", "wget", "python3"]
        .into_iter()
        .flat_map(|tool| [(tool, "deletes"), (tool, "only-stops")]);
    each(cases, |(tool, pod_key)| {
        let world = in_image_with(
            &[tool],
            json!({ "pod_key": pod_key, "no_exec": true, "hosts": [{ "route_ms": 600_000 }] }),
        );
        let mut run = world.start_job("true", &["--boot-timeout", "5s"]);
        run.wait_for("\nrent ");
        world.kill_guardian();
        run.signal(Signal::KILL);
        let pod = &world.wait_until_nothing_bills()[0];
        assert_eq!(
            (&pod["ended_by"], &pod["is_deleted"]),
            (&json!("pod"), &json!(pod_key == "deletes")),
            "{tool}"
        );
    });
}

#[test]
fn an_old_runpodctl_that_appears_late_is_the_last_resort() {
    each([0, 600_000], |route_ms| {
        let world = World::offline();
        let (runpodctl, called) = (world.outside("runpodctl"), world.outside("called"));
        let env =
            json!({ "PATH": only_tools(&world, &["perl"]), "SIMULATED_RUNPODCTL": runpodctl });
        let world = world.with_runpod(json!({ "pod_key": "refused", "no_exec": true, "hosts": [{ "route_ms": route_ms, "env": env }] }));
        let mut run = world.start_job("sleep 600", &["--max-time", "12s"]);
        run.wait_for(if route_ms == 0 { "\nboot " } else { "\nrent " });
        world.kill_guardian();
        run.signal(Signal::KILL);
        fs::write(
            &runpodctl,
            format!("#!/bin/sh\n[ \"$1 $2\" = 'remove pod' ] && echo $3 >{called}\n"),
        )
        .unwrap();
        fs::set_permissions(&runpodctl, fs::Permissions::from_mode(0o755)).unwrap();
        let said = eventually("a call in the old syntax", || {
            fs::read_to_string(&called).ok().filter(|id| !id.is_empty())
        });
        assert_eq!(said.trim(), world.pods()[0]["id"]);
    });
}

#[test]
#[ignore = "needs Debian's python3"]
fn the_agent_arrives_by_python() {
    let world = in_image_with(&["python3"], json!({ "hosts": [{}], "no_exec": true }));
    world.job("echo the job ran", &[]).exits(0).says("the job ran");
}

#[test]
fn both_receivers_survive_probes_refuse_strangers_and_take_chunked_parts() {
    each([("perl", "receiver.pl"), ("python3", "receiver.py")], |(interpreter, script)| {
        let (folder, port) = (
            tempfile::tempdir().unwrap(),
            std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port(),
        );
        let mut command = Command::new(interpreter);
        command.arg(repository("src/provider/bootstrap").join(script)).current_dir(&folder);
        command
            .env("GPUDEPLOY_BIND", "127.0.0.1")
            .env("GPUDEPLOY_PORT", port.to_string())
            .env("GPUDEPLOY_AGENT_SIZE", "10");
        let mut receiver = Started::new(command.env(
            "GPUDEPLOY_TOKEN_SHA256",
            hex::encode(<sha2::Sha256 as sha2::Digest>::digest("t")),
        ));
        let connect = || {
            eventually("the receiver", || std::net::TcpStream::connect(("127.0.0.1", port)).ok())
        };
        let send = |request: &str| {
            let (mut peer, mut reply) = (connect(), String::new());
            let _ = peer
                .write_all(request.as_bytes())
                .and_then(|()| peer.shutdown(std::net::Shutdown::Write))
                .and_then(|()| peer.read_to_string(&mut reply));
            reply.split(' ').nth(1).unwrap_or("nothing").to_owned()
        };
        let part = |token: &str, offset: u32, rest: &str| {
            send(&format!(
                "POST /call HTTP/1.1\r\nX-Gpudeploy-Token: {token}\r\nx-gpudeploy-offset: {offset}\r\n{rest}"
            ))
        };
        let _silent = connect();
        ["", "GET / HTTP/1.1\r\n\r\n", "\x16\x03\x01garbage\n\n"]
            .iter()
            .for_each(|probe| assert_ne!(send(probe), "200"));
        assert_eq!(part("wrong", 0, "content-length: 0\r\n\r\n"), "401", "{script}");
        assert_eq!(part("t", 8, "content-length: 5\r\n\r\nlarge"), "400", "{script}");
        assert_eq!(part("t", 0, "content-length: 5\r\n\r\ncut"), "nothing", "{script}");
        assert_eq!(part("t", 0, "content-length: 4\r\n\r\n0123"), "200", "{script}");
        assert_eq!(
            part("t", 4, "Transfer-Encoding: chunked\r\n\r\n2\r\n45\r\n4;x=1\r\n6789\r\n0\r\n\r\n"),
            "200",
            "{script}"
        );
        receiver.finish().exits(0);
        assert_eq!(fs::read_to_string(folder.path().join("bundle")).unwrap(), "0123456789");
    });
}

#[test]
#[ignore = "needs bubblewrap, busybox and a glibc 2.28 sysroot"]
fn a_plain_build_runs_its_job_in_a_root_with_glibc_2_28_and_no_ca_files() {
    let world = World::offline();
    let root = Path::new(&world.outside("root")).to_owned();
    fs::create_dir_all(root.join("bin")).unwrap();
    fs::copy("/bin/busybox", root.join("bin/busybox")).unwrap();
    for name in "sh date sleep mkdir chmod rm mv cat tar gzip sha256sum base64 env ls".split(' ') {
        symlink("busybox", root.join("bin").join(name)).unwrap();
    }
    // The stand-in driver is loaded too, by the loader that the agent brought.
    let mounts = json!({ "/lib64": tool("glibc/x86_64-conda-linux-gnu/sysroot/lib64"), "/driver": crate::driver::stand_ins() });
    let host = json!({ "root": root, "mounts": mounts, "uses_driver": true, "env": { "PATH": "/bin", "LD_LIBRARY_PATH": "/driver", "STAND_IN_NO_PTXAS": "1" } });
    let world = world.with_runpod(json!({ "sandbox": true, "hosts": [host] }));
    let ran = world.job("/lib64/libc.so.6; ls /etc || echo no /etc; ../gpudeploy --version; echo path=$LD_LIBRARY_PATH", &[]).exits(0);
    let ran = ran
        .says("release version 2.28")
        .says("no /etc")
        .says("../gpudeploy: ")
        .says("path=/driver\n");
    assert_eq!(
        (stages(&ran.json()).starts_with("host=passed smoke=passed"), &world.pods()[0]["ended_by"]),
        (true, &json!("pod"))
    );
}

#[test]
#[ignore = "needs bubblewrap"]
fn what_an_ngc_entrypoint_sets_up_reaches_the_job_without_its_banner() {
    let world = World::offline();
    let script = world.outside("nvidia/nvidia_entrypoint.sh");
    fs::create_dir(world.outside("nvidia")).unwrap();
    fs::write(&script, "#!/bin/sh\necho BANNER\nexport SET_UP='by the\nentrypoint'\nexec \"$@\"\n")
        .unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    let scenario =
        json!({ "sandbox": true, "hosts": [{ "mounts": { "/opt": world.outside("") } }] });
    let world = world.with_runpod(scenario);
    assert_eq!(
        world.run(&["--gpu-type", "L4", "--command", "echo \"$SET_UP\""]).exits(0).stdout,
        "by the\nentrypoint\n"
    );
}

#[test]
#[ignore = "needs bubblewrap"]
fn the_reference_trainer_is_inspected_on_its_volume_and_a_rehearsal_writes_nowhere_else() {
    let world = World::offline();
    world
        .write("volume/binaries/train_dqn", fs::read(fixture("cuda12.9-sm90a-sass-only")).unwrap());
    let flags = ["--rehearse", "--volume", "v1", "--rehearse-volume", "volume"];
    let ran = world
        .job("/runpod-volume/binaries/train_dqn --epochs 1", &flags)
        .exits(3)
        .says("/runpod-volume/binaries/train_dqn has no code for NVIDIA L40S");
    assert!(stages(&ran.says("in a sandbox").json()).contains("program=failed"));
    // The reason varies: the sandbox hides a checkout under /tmp, and makes any other read-only.
    let escaped = world.outside("escaped");
    world.job(&format!("touch {escaped}"), &flags).exits(1).says("cannot touch");
    assert!(!fs::exists(escaped).unwrap());
}
