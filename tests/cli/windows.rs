//! The Windows client under Wine, with this build as its agent.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

/// The release's layout: the client, and the agent beside it if `has_agent`.
fn installed(has_agent: bool) -> World {
    let mut world = World::new(json!({}));
    let client = std::env::var("GPUDEPLOY_TEST_WINDOWS").expect("run this test through .ci/run");
    std::fs::copy(client, world.outside("gpudeploy.exe")).unwrap();
    if has_agent {
        std::fs::copy(BINARY, world.outside("gpudeploy-linux-x86_64")).unwrap();
    }
    world.set("WINEPREFIX", tool("wine").display()).set("WINEDEBUG", "-all").set("LANG", "C.UTF-8");
    world.set("GPUDEPLOY_HOME", world.outside("home"));
    world
}

fn start(world: &World, args: &[&str]) -> Started {
    Started::new(world.program("wine", &[&world.outside("gpudeploy.exe")]).args(args))
}

#[test]
#[ignore = "needs Wine and a Windows build"]
fn a_job_runs_and_its_outputs_come_back_under_names_that_windows_allows() {
    let world = installed(true);
    world.write("bin/train", std::fs::read(fixture("cuda13.0-sm75-to-sm120")).unwrap());
    world.write("tools/go", "#!/bin/sh\nmkdir res; cp data/big res; echo 1 >res/12:30; echo 2 >'res/..\\..\\up'; /bin/echo done");
    let big: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(9 << 20).collect();
    world.write("data/big", &big);
    let job = [
        "--json",
        "--command",
        "./tools/go",
        "--binary",
        r"bin\train",
        "--upload",
        r"data\*",
        "--output",
        "res",
        "--into",
        "out",
    ];
    start(&world, &job).finish().exits(0).says("done\n");
    assert_eq!(world.creates()[0]["gpu"]["minCudaVersion"], "13.0");
    assert!(std::fs::read(world.path("out/res/big")).unwrap() == big);
    assert_eq!(
        world.read("out/res/12\u{f03a}30") + &world.read("out/res/..\u{f05c}..\u{f05c}up"),
        "1\n2\n"
    );
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs Wine and a Windows build"]
fn the_guardian_sees_a_detached_job_through_and_ctrl_c_ends_a_pod() {
    let world = installed(true);
    let job = format!("{}; echo 1 >model", world.gate());
    start(&world, &["--detach", "--command", &job, "--output", "model", "--into", "out"])
        .finish()
        .exits(0);
    assert_eq!(
        start(&world, &["ps", "--json"]).finish().exits(0).json()["runs"][0]["state"],
        "running"
    );
    world.open_gate();
    world.wait_until_nothing_bills();
    assert_eq!(world.read("out/model"), "1\n");
    start(&world, &["--command", "echo started; sleep 600"])
        .wait_for("started\n")
        .signal(Signal::INT)
        .finish()
        .exits(130);
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs Wine and a Windows build"]
fn what_needs_linux_is_refused_before_anything_is_rented() {
    let world = installed(false);
    start(&world, &["--command", "true"]).finish().exits(2).says("no Linux build");
    start(&world, &["--command", "true", "--rehearse"]).finish().exits(2).says("must be Linux");
    assert!(world.creates().is_empty());
}
