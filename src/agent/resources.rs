//! Measures what a job gets of the machine besides its GPUs: CPU cores, RAM, shared memory and disk.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::checks::gate::Resources;
use crate::util::{env_var, os};

const MIB: u64 = 1 << 20;
const DISK_TEST_BYTES: u64 = 256 * MIB;
const DISK_TEST_TIME: Duration = Duration::from_secs(1);
/// The first and the largest amount that is written between two syncs.
const DISK_STEPS: (u64, u64) = (4 * MIB, 64 * MIB);

/// The cores that this process may use: the least of its affinity, its cgroup's quota, and what Runpod sold.
pub fn cpus() -> u32 {
    cpus_sold().map_or(allowed_cpus(), |sold| sold.clamp(1, allowed_cpus()))
}

fn allowed_cpus() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

fn cpus_sold() -> Option<u32> {
    env_var("RUNPOD_CPU_COUNT")?.parse().ok()
}

/// It blocks while it tests the disk of `folder`.
pub(super) fn measure(folder: &Path) -> Resources {
    let ram_sold_gb = env_var("RUNPOD_MEM_GB").and_then(|gb| gb.parse::<u64>().ok());
    Resources {
        cpus: Some(cpus()),
        cpus_sold: cpus_sold(),
        ram_mib: ram_bytes(Path::new("/")).map(|bytes| bytes / MIB),
        ram_sold_mib: ram_sold_gb.map(|gb| gb.saturating_mul(1_000_000_000) / MIB),
        shm_mib: os::free_bytes(Path::new("/dev/shm")).map(|bytes| bytes / MIB),
        disk_mb_s: disk_mb_s(folder),
    }
}

/// The least of the machine's RAM and the limits of this process's cgroups. A container sees the whole machine's.
fn ram_bytes(root: &Path) -> Option<u64> {
    let read = |path: &Path| std::fs::read_to_string(root.join(path)).unwrap_or_default();
    let meminfo = read("proc/meminfo".as_ref());
    let total = meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    let mut least = total.split_whitespace().next()?.parse::<u64>().ok()? * 1024;
    for line in read("proc/self/cgroup".as_ref()).lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let limit = read(&Path::new(mount).join(group).join(file));
            least = least.min(limit.trim().parse().unwrap_or(u64::MAX));
        }
    }
    Some(least)
}

/// Writes and syncs in growing steps, so that a slow disk is not given more than it can write in time.
fn disk_mb_s(folder: &Path) -> Option<f64> {
    let most = DISK_TEST_BYTES.min(os::free_bytes(folder)? / 10);
    let mut file = tempfile::tempfile_in(folder).ok()?;
    // Random, since a file system may compress it.
    let mut data = vec![0; MIB as usize];
    fastrand::fill(&mut data);
    let started = Instant::now();
    let mut written = 0;
    let mut step = DISK_STEPS.0;
    // The next step takes about as long as all those before it.
    while written + step <= most && started.elapsed() < DISK_TEST_TIME / 2 {
        (0..step / MIB).try_for_each(|_| file.write_all(&data)).ok()?;
        file.sync_data().ok()?;
        written += step;
        step = written.min(DISK_STEPS.1);
    }
    (written > 0).then(|| (written as f64 / 1e6 / started.elapsed().as_secs_f64()).round())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ram_is_the_tightest_limit_of_either_kind_of_cgroup() {
        let cases: [(_, &[_], u64); 4] = [
            ("0::/", &[("memory.max", "max\n")], 8192),
            ("0::/", &[("memory.max", "4096\n")], 4096),
            ("0::/job/step", &[("job/memory.max", "2048"), ("job/step/memory.max", "max")], 2048),
            ("5:cpu:/\n4:memory:/docker/a", &[("memory/memory.limit_in_bytes", "1024")], 1024),
        ];
        for (groups, limits, expected) in cases {
            let root = tempfile::tempdir().unwrap();
            let limits = limits.iter().map(|(path, text)| (format!("sys/fs/cgroup/{path}"), *text));
            let others = [
                ("proc/meminfo".into(), "MemTotal:   8 kB\n"),
                ("proc/self/cgroup".into(), groups),
            ];
            for (path, text) in limits.chain(others) {
                let path = root.path().join(path);
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, text).unwrap();
            }
            assert_eq!(ram_bytes(root.path()), Some(expected), "{groups}");
        }
    }
}
