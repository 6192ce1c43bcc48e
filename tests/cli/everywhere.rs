//! One suite for the lifecycle, on the simulated Runpod, also over a bad link, on the simulated Vast, and on this machine, real OpenSSH and real Slurm.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::driver::{host, stand_ins};
use crate::harness::*;
use crate::line::Shape;

pub const AWKWARD: &str = "it's a \"$(touch pwned)\" `id` ${HOME} \\ %j $$ é\nsecond line";

pub struct Target {
    pub world: World,
    on: &'static str,
}

impl Target {
    /// Each has the stand-in driver of an L40S, with these settings.
    pub fn new(on: &'static str, settings: Value) -> Self {
        let mut host = host(settings);
        if on.starts_with("runpod") {
            let mut world = World::new(json!({ "hosts": [host] }));
            if on == "runpod over a bad link" {
                world.slow_down(Shape::with_resets());
            }
            return Self { world, on: "runpod" };
        }
        if on == "vast" {
            return Self { world: World::offline().with_vast(json!({ "host": host })), on };
        }
        let mut world = World::offline();
        for (name, value) in host["env"].take().as_object().unwrap() {
            world.set(name, value.as_str().unwrap());
        }
        let far = world.outside("far away");
        world
            .set("GPUDEPLOY_DIR", far)
            .set("SLURM_CONF", std::env::var("SLURM_CONF").expect("run this test through .ci/run"));
        Self { world, on }
    }

    fn is_rented(&self) -> bool {
        ["runpod", "vast"].contains(&self.on)
    }

    pub fn start(&self, command: &str, more: &[&str]) -> Started {
        self.world.start_job(command, &[&["--on", self.on], more].concat())
    }

    pub fn job(&self, command: &str, more: &[&str]) -> Ran {
        self.start(command, more).finish()
    }

    /// No pod, no process that works in the test's folders, and no job in Slurm's queue.
    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        if self.is_rented() {
            return self.world.assert_no_pod_is_left();
        }
        let root = self.world.home().parent().unwrap().to_owned();
        let is_ours = |process: std::io::Result<std::fs::DirEntry>| {
            std::fs::read_link(process.unwrap().path().join("cwd"))
                .is_ok_and(|folder| folder.starts_with(&root))
        };
        eventually("the end of its processes", || {
            (!std::fs::read_dir("/proc").unwrap().any(is_ours)).then_some(())
        });
        let queue = || {
            Started::new(Command::new("squeue").args(["-h", "-o", "%Z"])).finish().exits(0).stdout
        };
        eventually("an empty queue", || (!queue().contains(root.to_str().unwrap())).then_some(()));
    }
}

fn a_job_passes_the_stages_and_its_outputs_come_home(on: &'static str) {
    let target = Target::new(on, json!({}));
    target.world.write("data/in", "given\n");
    let job = "cat data/in >model; test -s \"$GPU_CONFIG\" || test -s gpu_config.json; setsid sleep 600 >/dev/null 2>&1 & echo trained";
    let report = target
        .job(job, &["--upload", "data", "--output", "model"])
        .exits(0)
        .says("trained\n")
        .json();
    assert!(stages(&report).starts_with("host=passed smoke=passed"), "{report}");
    assert_eq!((&report["gpu"], &report["pods"][0]["terminated"]), (&json!("L40S"), &json!(true)));
    assert_eq!(target.world.read("out/model"), "given\n");
    target.assert_nothing_is_left();
}

fn a_failed_job_keeps_its_exit_code_and_its_outputs(on: &'static str) {
    let target = Target::new(on, json!({}));
    let report = target
        .job(
            "echo half >model; echo 'RuntimeError: CUDA out of memory.' >&2; exit 7",
            &["--output", "model"],
        )
        .exits(1)
        .json();
    assert_eq!(
        (&report["exit_code"], &report["cause"], report["pods"].as_array().unwrap().len()),
        (&json!(7), &json!("gpu-out-of-memory"), 1)
    );
    assert_eq!(target.world.read("out/model"), "half\n");
    target.assert_nothing_is_left();
}

fn a_gpu_that_fails_its_smoke_stage_never_gets_the_job(on: &'static str) {
    let target = Target::new(on, json!({ "FAULT": "wrong-answer" }));
    let ran = target
        .job(&format!("touch {}", target.world.outside("ran")), &["--attempts", "1"])
        .exits(4);
    assert!(
        ran.json()["cause"] == "wrong-answer"
            && !std::fs::exists(target.world.outside("ran")).unwrap(),
        "{ran:?}"
    );
    target.assert_nothing_is_left();
}

fn a_detached_job_can_be_listed_read_entered_pulled_and_attached_to(on: &'static str) {
    let target = Target::new(on, json!({}));
    let world = &target.world;
    target
        .job(
            &format!("echo early >model; echo one; {}; echo two; echo late >model", world.gate()),
            &["--detach", "--output", "model"],
        )
        .exits(0);
    assert_eq!(world.run(&["ps", "--json"]).exits(0).json()["runs"][0]["state"], "running");
    let mut follower = world.start(&["logs", "-f", "last"]);
    follower.wait_for("one\n");
    assert_eq!(world.run(&["exec", "last", "--", "cat", "model"]).exits(0).stdout, "early\n");
    world.run(&["pull", "last", "--into", "peek"]).exits(0);
    let mut attached = world.start(&["attach", "last"]);
    attached.wait_for("one\n");
    world.open_gate();
    attached.finish().exits(0);
    assert_eq!(
        [follower.finish().exits(0).stdout, world.read("peek/model"), world.read("out/model")],
        ["one\ntwo\n", "early\n", "late\n"]
    );
    target.assert_nothing_is_left();
}

const SAVES_WHEN_TOLD: &str =
    "trap 'sleep 1; echo saved >model; exit' TERM; echo started; sleep 600 & wait";

fn down_and_ctrl_c_let_the_job_save_and_then_end_it(on: &'static str) {
    let target = Target::new(on, json!({}));
    target.job(SAVES_WHEN_TOLD, &["--detach", "--output", "model"]).exits(0);
    target.world.start(&["logs", "-f", "last"]).wait_for("started\n");
    target.world.run(&["down", "last"]).exits(0);
    assert_eq!(target.world.read("out/model"), "saved\n");
    target.assert_nothing_is_left();

    std::fs::remove_dir_all(target.world.path("out")).unwrap();
    target
        .start(SAVES_WHEN_TOLD, &["--output", "model"])
        .wait_for("started\n")
        .signal(Signal::INT)
        .finish()
        .exits(130);
    assert_eq!(target.world.read("out/model"), "saved\n");
    target.assert_nothing_is_left();
}

fn the_cap_ends_the_job_with_everything_here_dead(on: &'static str) {
    let target = Target::new(on, json!({}));
    let job = format!("trap 'touch {}; exit' TERM; sleep 600 & wait", target.world.outside("told"));
    target.job(&job, &["--detach", "--max-time", "45s"]).exits(0);
    target.world.kill_guardian();
    if target.is_rented() {
        target.world.wait_until_nothing_bills();
    }
    target.assert_nothing_is_left();
    assert!(std::fs::exists(target.world.outside("told")).unwrap());
}

fn awkward_names_and_values_arrive_unchanged(on: &'static str) {
    let mut target = Target::new(on, json!({}));
    let (name, home) = (AWKWARD.replace('\\', ""), target.world.outside("a home's $(id) \"%j\""));
    std::fs::create_dir(&home).unwrap();
    std::os::unix::fs::symlink(target.world.home().join("cache"), format!("{home}/cache")).unwrap();
    target.world.set("TOKEN", format!("secret {AWKWARD}")).set("GPUDEPLOY_HOME", home);
    target.world.write(&format!("in/{name}"), "content");
    let (value, output) = (format!("VALUE={AWKWARD}"), format!("out {name}"));
    let job = format!(
        r#"for file in in/*; do printf '%s|' "$file" "$(cat "$file")" "$VALUE" "$TOKEN" {} >"out ${{file#in/}}"; done"#,
        shlex::try_quote(AWKWARD).unwrap()
    );
    target
        .job(
            &job,
            &[
                "--upload",
                &format!("in/{name}"),
                "--env",
                &value,
                "--secret",
                "TOKEN",
                "--output",
                &output,
                "--name",
                "it's $(mine)",
            ],
        )
        .exits(0);
    assert_eq!(
        target.world.read(&format!("out/{output}")),
        format!("in/{name}|content|{AWKWARD}|secret {AWKWARD}|{AWKWARD}|")
    );
    assert!(
        !files_under(target.world.home().parent().unwrap())
            .iter()
            .any(|file| file.ends_with("pwned"))
    );
    target.assert_nothing_is_left();
}

fn a_dev_pod_has_a_shell_ssh_ports_and_sync(on: &'static str) {
    let target = Target::new(on, json!({}));
    let world = &target.world;
    world.write("given", "one");
    world.dev(&["--on", target.on, "--upload", "given", "--output", "model"]);
    world.write("given", "two");
    world.run(&["sync"]).exits(0);
    assert_eq!(
        world.sh("echo 'cat given; cp given model' | $GPUDEPLOY shell").exits(0).stdout,
        "two"
    );
    crate::ssh::with_ssh(
        world,
        "ssh -tt $host 'test -t 0' </dev/null; scp $host:model copy; cmp copy given",
    )
    .exits(0);
    let (mut forwarding, address) =
        crate::dev::forward(world, &crate::dev::start_echo_server(world));
    crate::dev::assert_echoes(&address, 1 << 20);
    world.run(&["down", "last"]).exits(0);
    forwarding.finish().exits(0);
    assert_eq!(world.read("out/model"), "two");
    target.assert_nothing_is_left();
}

macro_rules! on_each_target {
    ($($test:ident),*) => {$(
        mod $test {
            on_each_target!(@ $test: runpod "runpod", bad_link "runpod over a bad link", vast "vast", local "local", ssh "ssh://workstation", slurm "slurm");
        }
    )*};
    (@ $test:ident: $($name:ident $on:literal),*) => {$(
        #[test]
        #[ignore = "needs OpenSSH, Slurm and NVIDIA's headers"]
        fn $name() {
            super::$test($on);
        }
    )*};
}

on_each_target!(
    a_job_passes_the_stages_and_its_outputs_come_home,
    a_failed_job_keeps_its_exit_code_and_its_outputs,
    a_gpu_that_fails_its_smoke_stage_never_gets_the_job,
    a_detached_job_can_be_listed_read_entered_pulled_and_attached_to,
    down_and_ctrl_c_let_the_job_save_and_then_end_it,
    the_cap_ends_the_job_with_everything_here_dead,
    awkward_names_and_values_arrive_unchanged,
    a_dev_pod_has_a_shell_ssh_ports_and_sync
);

#[test]
fn with_no_gpu_a_local_job_stops_clearly_or_runs_on_the_cpu_when_told_to() {
    let mut world = World::offline();
    world.set("CUDA_VISIBLE_DEVICES", "-1");
    let job = [
        "--json",
        "--on",
        "local",
        "--command",
        "echo done >model",
        "--output",
        "model",
        "--into",
        "out",
    ];
    world.run(&job).exits(3).says("--force-cpu");
    let report = world.run(&[&job[..], &["--force-cpu"]].concat()).exits(0).json();
    assert!(stages(&report).starts_with("host=skipped smoke=skipped"), "{report}");
    assert_eq!(
        (world.read("out/model").as_str(), &report["cost_usd"], &report["simulated"]),
        ("done\n", &json!(0.0), &json!(false))
    );
}

#[test]
#[ignore = "needs OpenSSH"]
fn over_ssh_the_agent_listens_only_on_loopback_and_a_host_that_is_down_is_named() {
    let target = Target::new("ssh://workstation", json!({ "GPUS": 0 }));
    let listeners = r#"for fd in /proc/$(cat "$GPUDEPLOY_DIR/$GPUDEPLOY_POD/pid")/fd/*; do
        socket=$(readlink "$fd" | sed -n 's/socket:.\(.*\)./\1/p'); awk -v socket="$socket" '$4 == "0A" && $10 == socket { print substr($2, 1, 9) }' /proc/net/tcp /proc/net/tcp6; done >ports"#;
    target.job(listeners, &["--force-cpu", "--output", "ports"]).exits(0);
    assert_eq!(target.world.read("out/ports"), "0100007F:\n");
    target
        .world
        .run(&["--on", "ssh://127.0.0.1:9", "--command", "true"])
        .exits(4)
        .says("Connection refused");
    assert_eq!(target.world.run(&["ps", "--json"]).json()["usd_per_hour"], 0.0);
}

#[test]
#[ignore = "needs OpenSSH and NVIDIA's headers"]
fn a_migration_is_validated_from_an_own_machine_to_a_rented_one() {
    let mut world = World::new(json!({}));
    let far = world.outside("far");
    world
        .set("GPUDEPLOY_DIR", far)
        .set("LD_LIBRARY_PATH", stand_ins().display())
        .set("STAND_IN_NAME", "NVIDIA RTX A6000")
        .set("STAND_IN_ARCH", 86);
    let validate = [
        "validate",
        "--json",
        "--command",
        "echo loss=0.5",
        "--metric",
        "loss:lower",
        "--from-on",
        "ssh://workstation",
        "--to",
        "L40S",
    ];
    // The rented side is simulated here, which is no evidence beside a run that was not.
    let report = world.run(&validate).exits(6).json();
    assert!(
        report["notes"].to_string().contains("--baseline-price")
            && report["baseline"]["gpu"] == "RTX A6000"
            && world.pods().len() == 1,
        "{report}"
    );
    world.pretend_all_was_real();
    let [office, rented] = ["baseline", "candidate"]
        .map(|side| report[side]["sources"][0].as_str().unwrap().replace("run ", ""));
    let prices = ["--baseline-price", "1.20", "--candidate-price", "0.89"];
    let compared = world
        .run(
            &[
                &[
                    "compare",
                    "--baseline",
                    &office,
                    "--candidate",
                    &rented,
                    "--json",
                    "--metric",
                    "loss:lower",
                ],
                &prices[..],
            ]
            .concat(),
        )
        .exits(0)
        .json();
    let at_home = world.run(&[&validate[..], &prices, &["--on", "local"]].concat()).exits(0).json();
    for report in [compared, at_home] {
        assert_eq!(
            (&report["verdict"], report["hourly_saving_pct"].as_f64().unwrap().round()),
            (&json!("pass"), 26.0)
        );
    }
}
