//! Slurm sites with rules of their own: each test starts a real controller and one node of 32 CPUs and 4 GPUs.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::json;

use crate::everywhere::Target;
use crate::harness::*;

/// The cluster of `.ci/with-services` has the ports below this.
static NEXT_PORT: AtomicU16 = AtomicU16::new(6900);

const REFUSES_LISTS: &str = r#"if job.partition:find(",") then
    slurm.log_user("Multiple partition job request not supported") return slurm.ERROR end"#;

struct Site {
    target: Target,
    _daemons: [Started; 2],
}

impl Site {
    /// `settings` are lines of slurm.conf, and `rule` is Lua that sees each submitted `job`.
    fn start(settings: &[&str], rule: &str) -> Self {
        let mut target = Target::new("slurm", json!({}));
        let shared = fs::read_to_string(target.world.get("SLURM_CONF")).unwrap();
        let devices = Path::new(target.world.get("SLURM_CONF")).with_file_name("gpu[0-3]");
        let folder = target.world.outside("slurm");
        let port = NEXT_PORT.fetch_add(2, Ordering::Relaxed);
        let is_replaced = |line: &&str| {
            let names = "NodeName PartitionName StateSave SlurmdSpool SlurmctldPid SlurmdPid SelectTypeParameters";
            names.split(' ').any(|name| line.starts_with(name))
        };
        let config = format!(
            "{}\nSlurmctldPort={port}\nStateSaveLocation={folder}\nSlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid\nSlurmdPidFile={folder}/node.pid
SelectTypeParameters=CR_CPU_Memory\nJobSubmitPlugins=lua
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={} CPUs=32 RealMemory=200000 Gres=gpu:l40s:4\n{}\n",
            shared.lines().filter(|line| !is_replaced(line)).collect::<Vec<_>>().join("\n"),
            port + 1,
            settings.join("\n"),
        );
        let plugin = format!(
            "function slurm_job_submit(job) {rule} return slurm.SUCCESS end
function slurm_job_modify() return slurm.SUCCESS end"
        );
        let gres = format!("NodeName=n1 Name=gpu Type=l40s File={}\n", devices.display());
        fs::create_dir(&folder).unwrap();
        for (name, text) in
            [("slurm.conf", config), ("job_submit.lua", plugin), ("gres.conf", gres)]
        {
            fs::write(format!("{folder}/{name}"), text).unwrap();
        }
        let config = format!("{folder}/slurm.conf");
        target.world.set("SLURM_CONF", &config);
        let daemons =
            [("slurmctld", &["-D"][..]), ("slurmd", &["-D", "-N", "n1"])].map(|(name, args)| {
                Started::new(Command::new(name).args(args).env("SLURM_CONF", &config))
            });
        let site = Self { target, _daemons: daemons };
        eventually("an idle node", || {
            site.slurm("sinfo", &["-h", "-o", "%T"]).stdout.starts_with("idle\n").then_some(())
        });
        site
    }

    fn slurm(&self, program: &str, args: &[&str]) -> Ran {
        Started::new(&mut self.target.world.program(program, args)).finish()
    }

    /// Runs a job, and returns the partition, CPUs and memory that it had, with what the run said.
    #[track_caller]
    fn allocation(&self, more: &[&str]) -> (String, Ran) {
        let job = "squeue -h -j $SLURM_JOB_ID -o '%P %C %m' >seen";
        let flags = [&["--output", "seen", "--attempts", "1"], more].concat();
        let ran = self.target.job(job, &flags).exits(0);
        eventually("the job's end", || {
            (!self.slurm("squeue", &["-h", "-o", "%j"]).stdout.contains("gpudeploy")).then_some(())
        });
        (self.target.world.read("out/seen").trim().into(), ran)
    }
}

#[test]
#[ignore = "needs Slurm and NVIDIA's headers"]
fn a_job_gets_its_gpus_share_of_cpus_and_memory_unless_the_user_or_the_site_decided() {
    let site = Site::start(
        &[
            "DefMemPerCPU=1000",
            "PartitionName=gpu Nodes=n1 Default=YES",
            "PartitionName=set Nodes=n1 DefCpuPerGPU=3 DefMemPerGPU=7000",
            "PartitionName=capped Nodes=n1 MaxCPUsPerNode=4 MaxMemPerNode=5000",
        ],
        "",
    );
    let cases = [
        (&["--partition", "gpu"][..], "gpu 8 45000M"),
        (
            &["--partition", "gpu", "--sbatch=--cpus-per-gpu=2", "--sbatch=--mem-per-cpu=50"],
            "gpu 2 50M",
        ),
        (&["--sbatch=--partition=capped"], "capped 4 5000M"),
    ];
    for (flags, expected) in cases {
        assert_eq!(site.allocation(flags).0, expected, "{flags:?}");
    }
    assert!(site.allocation(&["--partition", "set"]).0.starts_with("set 3 "));

    // With most CPUs taken, the job takes fewer and does not wait.
    let hog = ["--cpus-per-task=29", "--time=100", "--output=/dev/null", "--wrap=sleep 600"];
    site.slurm("sbatch", &hog).exits(0);
    eventually("its start", || {
        site.slurm("squeue", &["-h", "-o", "%T"]).stdout.contains("RUNNING").then_some(())
    });
    assert_eq!(site.allocation(&["--partition", "gpu"]).0, "gpu 2 11250M");
    site.slurm("scancel", &["--name=wrap"]).exits(0);
}

#[test]
#[ignore = "needs Slurm and NVIDIA's headers"]
fn a_site_that_refuses_lists_and_memory_requests_still_gets_the_job() {
    let rule = format!(
        r#"{REFUSES_LISTS}
        if job.partition == "a" then return slurm.ESLURM_INVALID_ACCOUNT end
        if job.min_mem_per_node then return slurm.ERROR end
        if job.comment == "never" then slurm.log_user("no such project") return slurm.ERROR end"#
    );
    let site = Site::start(
        &["DefMemPerCPU=1000", "PartitionName=a Nodes=n1", "PartitionName=b Nodes=n1"],
        &rule,
    );
    assert_eq!(site.allocation(&[]).0, "b 8 1000M");
    assert_eq!(site.allocation(&["--partition", "a,b"]).0, "b 8 1000M");
    let export = ["export", "slurm", "--gpu-type", "L40S", "--command", "true"];
    let script = site.target.world.run(&export).exits(0).stdout;
    assert!(script.contains("--partition=b") && script.contains("--cpus-per-task=8"), "{script}");
    site.target.world.write("job.sbatch", script);
    site.slurm("sbatch", &["--test-only", "job.sbatch"]).exits(0);
    site.target
        .job("true", &["--partition", "b", "--sbatch=--comment=never"])
        .exits(4)
        .says("no such project");
}

#[test]
#[ignore = "needs Slurm and NVIDIA's headers"]
fn a_preemptible_partition_is_used_only_when_named_or_when_no_other_will_do() {
    let site = Site::start(
        &[
            "PreemptType=preempt/partition_prio",
            "PreemptMode=CANCEL",
            "PartitionName=any Nodes=n1 PriorityTier=1",
            "PartitionName=lab Nodes=n1 PriorityTier=5 MaxTime=120",
        ],
        "",
    );
    let plan = site.target.world.run(&["plan", "--json", "--on", "slurm"]).exits(0).json();
    assert_eq!(plan["candidates"][0]["data_centers"], json!(["lab"]));
    let uses = |flags: &[&str], partition: &str, warns: bool| {
        let (had, ran) = site.allocation(flags);
        assert!(had.starts_with(partition), "{flags:?}: {had}");
        assert_eq!(ran.stderr.contains("can be preempted"), warns, "{}", ran.stderr);
    };
    uses(&["--max-time", "1h"], "lab", false);
    uses(&["--max-time", "1h", "--partition", "any"], "any", false);
    uses(&["--max-time", "3h"], "any", true);
    // Slurm accepts this job, and then holds it in the queue for ever.
    site.slurm("scontrol", &["update", "PartitionName=lab", "MinNodes=2"]).exits(0);
    uses(&["--max-time", "1h"], "any", true);
}
