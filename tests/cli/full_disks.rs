//! Real disks that fill up: this machine's, and the pod's.

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::harness::*;

struct SmallDisk(PathBuf);

impl SmallDisk {
    fn at(folder: PathBuf, megabytes: u64) -> Self {
        let size = format!("size={megabytes}m");
        Started::new(
            Command::new("mount").args(["-t", "tmpfs", "-o", &size, "tmpfs"]).arg(&folder),
        )
        .finish()
        .exits(0);
        Self(folder)
    }

    /// A disk for the pods, with about this much room beside the agent.
    fn for_pods(world: &World, megabytes: u64) -> Self {
        let agent = std::fs::metadata(BINARY).unwrap().len() >> 20;
        Self::at(world.home().with_file_name("pods"), agent + megabytes)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
#[ignore = "mounts a small disk, as root"]
fn on_a_full_disk_the_pod_is_kept_and_a_pull_elsewhere_ends_it() {
    let mut world = World::new(json!({}));
    let disk = SmallDisk::at(world.outside("").into(), 10);
    let (home, into) = (world.outside("home"), world.outside("out"));
    std::fs::create_dir(&home).unwrap();
    std::os::unix::fs::symlink(world.home().join("cache"), format!("{home}/cache")).unwrap();
    world.set("GPUDEPLOY_HOME", home);
    let job = "head -c 20M /dev/urandom >model; echo 1 >small";
    let args = [
        "--json",
        "--gpu-type",
        "L40S",
        "--into",
        &into,
        "--output",
        "model",
        "--output",
        "small",
        "--command",
        job,
    ];
    let report = world.run(&args).exits(4).says("the disk is full").says("The pod is kept").json();
    assert_eq!(
        (unsaved(&report), names_under(&disk.0.join("out"))),
        (vec!["model"], vec!["small".to_owned()])
    );

    world.run(&["pull", "last", "--into", "other"]).exits(0).says("confirmed gone");
    assert_eq!(world.path("other/model").metadata().unwrap().len(), 20 << 20);
    world.assert_no_pod_is_left();
    assert_eq!(world.run(&["ps", "--json"]).json()["usd_per_hour"], 0.0);
}

#[test]
#[ignore = "mounts a small disk, as root"]
fn a_pod_whose_job_filled_its_disk_is_still_kept_on_failure() {
    let world = World::new(json!({}));
    let _disk = SmallDisk::for_pods(&world, 50);
    world
        .job("cat /dev/zero >filler", &["--keep-on-failure", "5m"])
        .exits(1)
        .says("The pod is kept");
    world.run(&["exec", "last", "--", "rm", "filler"]).exits(0);
    world.run(&["down", "last"]).exits(0);
}

#[test]
#[ignore = "mounts a small disk, as root"]
fn a_log_cannot_take_the_room_that_the_outputs_need() {
    let world = World::new(json!({}));
    let _disk = SmallDisk::for_pods(&world, 50);
    let job = "yes | head -c 80M; echo the end; head -c 5M /dev/zero >model";
    world
        .job(job, &["--output", "model"])
        .exits(0)
        .says("of output are left out here")
        .says("the end\n");
    assert_eq!(world.path("out/model").metadata().unwrap().len(), 5 << 20);
}
