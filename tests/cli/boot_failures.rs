//! Containers in which the agent can never start: each is given up at once, with advice that fits.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

/// Longer than the harness waits, so a run that sat out this time would fail its test.
const PATIENT: [&str; 4] = ["--boot-timeout", "20m", "--attempts", "1"];

fn in_image_with(tools: &[&str], mut scenario: Value) -> World {
    let world = World::offline();
    scenario["hosts"] = json!([{ "env": { "PATH": only_tools(&world, tools) } }]);
    world.with_runpod(scenario)
}

#[test]
fn with_no_perl_no_python_and_no_exec_the_run_says_so() {
    let forbidden = json!([{ "on": "POST /v2/pods/", "effect": { "status": 403 }, "times": 100 }]);
    let cases = [
        (json!({ "no_exec": true }), 4, "this host does not support it"),
        (json!({ "faults": forbidden }), 2, "this API key may not use it"),
    ];
    each(cases, |(scenario, code, why)| {
        let world = in_image_with(&[], scenario);
        let ran = world.job("true", &PATIENT).exits(code).says(why).says("add perl or python3");
        assert_eq!(ran.json()["cause"], "image-unusable");
        world.assert_no_pod_is_left();
    });
}

#[test]
fn exec_that_is_refused_only_for_a_moment_still_brings_the_agent() {
    let faults = json!([{ "on": "POST /v2/pods/", "effect": { "status": 503 }, "times": 2 }]);
    in_image_with(&[], json!({ "faults": faults })).job("true", &PATIENT).exits(0);
}

#[test]
fn an_image_that_lacks_what_exec_needs_is_told_which_program() {
    let world = in_image_with(&[], json!({}));
    std::fs::remove_file(world.outside("bin/base64")).unwrap();
    world.job("true", &PATIENT).exits(2).says("base64: not found");
    world.assert_no_pod_is_left();
}

/// A real file system in memory, unmounted on drop.
struct Tmpfs(PathBuf);

impl Tmpfs {
    fn mount(folder: PathBuf, options: &str) -> Self {
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", options, "tmpfs"]).arg(&folder);
        Started::new(&mut mount).finish().exits(0);
        Self(folder)
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs the right to mount, and Debian's python3"]
fn a_disk_that_fills_while_the_agent_arrives_is_called_full_on_every_route() {
    each([&["perl"][..], &["python3"], &[]], |tools| {
        let world = in_image_with(tools, json!({}));
        // The simulator keeps each pod's disk in this folder.
        let _disk = Tmpfs::mount(world.home().with_file_name("pods"), "size=1m");
        let ran = world.job("true", &PATIENT).exits(2).says("raise --disk");
        assert_eq!(ran.json()["cause"], "disk-full", "{tools:?}");
        world.assert_no_pod_is_left();
    });
}

#[test]
fn an_image_with_no_folder_for_the_agent_is_told_why() {
    let cases = [
        ("Read-only file system", "image-unusable", "set GPUDEPLOY_DIR"),
        ("No space left on device", "disk-full", "raise --disk"),
    ];
    each(cases, |(error, cause, advice)| {
        let world = in_image_with(&["perl"], json!({}));
        let mkdir = world.outside("bin/mkdir");
        std::fs::remove_file(&mkdir).unwrap();
        let script =
            format!("#!/bin/sh\necho \"mkdir: cannot create directory '$2': {error}\" >&2; exit 1");
        std::fs::write(&mkdir, script).unwrap();
        std::fs::set_permissions(&mkdir, std::fs::Permissions::from_mode(0o755)).unwrap();
        let ran = world.job("true", &PATIENT).exits(2).says(&format!("/var/tmp ({error})"));
        assert_eq!(ran.says(advice).json()["cause"], cause);
        world.assert_no_pod_is_left();
    });
}
