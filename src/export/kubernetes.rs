//! Exports a job as a Kubernetes Job or Deployment, limited to the nodes whose GPU and driver can run its program.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::{Value, json};

use super::Exported;
use crate::catalog::{Catalog, Gpu};
use crate::cluster::kubernetes::{COMPUTE_MAJOR, COMPUTE_MINOR, DRIVER_PARTS, MEMORY, RESOURCE};
use crate::cuda::{Binary, Driver, Version};
use crate::provider::Mount;
use crate::resolve::{Device, Host, Outcome, PodRequirements, judge};

const MASTER_PORT: u16 = 29_500;

fn rule(key: &str, operator: &str, values: impl IntoIterator<Item = impl ToString>) -> Value {
    json!({ "key": key, "operator": operator, "values": values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>() })
}

/// The alternatives that together mean "this driver or later". Labels compare only as whole numbers, so there is one
/// alternative for each part of the version.
fn driver_at_least(driver: Driver, keys: [&str; 3]) -> Vec<Vec<Value>> {
    let parts = driver.parts();
    let alternative = |place: usize| {
        let same = (0..place).flat_map(|before| {
            [rule(keys[before], "Lt", [parts[before] + 1])]
                .into_iter()
                .chain(parts[before].checked_sub(1).map(|below| rule(keys[before], "Gt", [below])))
        });
        let above =
            if place + 1 == parts.len() { parts[place].checked_sub(1) } else { Some(parts[place]) };
        same.chain(above.map(|above| rule(keys[place], "Gt", [above]))).collect()
    };
    (0..parts.len()).map(alternative).collect()
}

/// GPUs that one set of rules can select: they differ only in the minor part of their compute capability.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GpuGroup {
    compute_major: u32,
    /// The bounds of the memory that the GPU reports, if the user named its model.
    memory_mib: Option<(u64, u64)>,
    min_driver: Option<Driver>,
    /// The last driver branch that supports these GPUs.
    last_branch: Option<u32>,
}

/// The terms of a node affinity, of which a node must meet one. Empty if the program runs on nothing.
pub fn affinity(program: &[Binary], wanted: &PodRequirements, catalog: &Catalog) -> Vec<Value> {
    let mut terms = Vec::new();
    for (group, minors) in usable_gpus(program, wanted, catalog) {
        let mut common = vec![
            rule(COMPUTE_MAJOR, "In", [group.compute_major]),
            rule(COMPUTE_MINOR, "In", minors),
        ];
        if let Some((from, to)) = group.memory_mib {
            common.extend([rule(MEMORY, "Gt", [from]), rule(MEMORY, "Lt", [to])]);
        }
        if wanted.min_vram_gb > 0 {
            common.push(rule(MEMORY, "Gt", [Gpu::least_reported_mib(wanted.min_vram_gb)]));
        }
        for keys in DRIVER_PARTS {
            let alternatives =
                group.min_driver.map_or(vec![Vec::new()], |least| driver_at_least(least, keys));
            for driver_rules in alternatives {
                let mut rules = common.clone();
                rules.extend(driver_rules);
                rules.extend(group.last_branch.map(|last| rule(keys[0], "Lt", [last + 1])));
                terms.push(json!({ "matchExpressions": rules }));
            }
        }
    }
    terms.dedup();
    terms
}

/// The groups of GPUs that the program may run on, each with the minor parts of its compute capabilities.
fn usable_gpus(
    program: &[Binary],
    wanted: &PodRequirements,
    catalog: &Catalog,
) -> BTreeMap<GpuGroup, Vec<u32>> {
    let is_named = |gpu: &&Gpu| wanted.gpus.is_empty() || wanted.gpus.contains(&gpu.name);
    // Clusters spell model names in many ways, so a named model is recognised by its chip and its memory.
    let kinds: BTreeMap<(Version, Option<(u64, u64)>), Device> = catalog
        .gpus
        .all()
        .filter(is_named)
        .filter_map(|gpu| {
            let chip = gpu.capability?;
            let Range { start, end } = gpu.reported_mib();
            let memory_mib = (!wanted.gpus.is_empty()).then_some((start, end));
            Some(((chip, memory_mib), Device::with_capability(chip, &catalog.toolkits)))
        })
        .collect();
    let judged: Vec<_> = kinds
        .iter()
        .map(|(kind, device)| {
            (kind, device, judge(program, device, Host::default(), &catalog.toolkits))
        })
        .collect();
    // If no GPU is known to run the program, those that may run it are allowed, and `doctor` decides on the node.
    let worst = if wanted.force {
        Outcome::Fails
    } else if judged.iter().any(|(.., verdict)| verdict.outcome == Outcome::Runs) {
        Outcome::Runs
    } else {
        Outcome::Unknown
    };
    let mut groups: BTreeMap<GpuGroup, Vec<u32>> = BTreeMap::new();
    for (&(chip, memory_mib), device, verdict) in judged {
        if verdict.outcome <= worst {
            let group = GpuGroup {
                compute_major: chip.major,
                memory_mib,
                min_driver: verdict.min_driver,
                last_branch: device.last_branch,
            };
            groups.entry(group).or_default().push(chip.minor);
        }
    }
    groups
}

/// Escapes text. Kubernetes expands `$(NAME)` in commands and values, and reads `$$` as `$`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

/// With `replicas`, a Deployment. Otherwise a Job, which is indexed and has a Service if it runs on several nodes.
pub fn manifests(
    exported: &Exported,
    terms: &[Value],
    mount: Option<&Mount>,
    replicas: Option<u32>,
) -> Vec<Value> {
    let name = exported.name;
    let labels = json!({ "app": name });
    let is_multi_node = exported.nodes > 1 && replicas.is_none();
    let mut pod = pod_spec(exported, terms, mount, is_multi_node);
    let object = |version: &str, kind: &str, spec: Value| json!({ "apiVersion": version, "kind": kind, "metadata": { "name": name }, "spec": spec });
    if let Some(replicas) = replicas {
        let template = json!({ "metadata": { "labels": labels }, "spec": pod });
        return vec![object(
            "apps/v1",
            "Deployment",
            json!({ "replicas": replicas, "selector": { "matchLabels": labels }, "template": template }),
        )];
    }
    pod["restartPolicy"] = json!("Never");
    let mut spec = json!({ "backoffLimit": 0, "activeDeadlineSeconds": exported.max_time.as_secs().max(1), "template": { "metadata": { "labels": labels }, "spec": pod } });
    if !is_multi_node {
        return vec![object("batch/v1", "Job", spec)];
    }
    spec["completionMode"] = json!("Indexed");
    spec["completions"] = json!(exported.nodes);
    spec["parallelism"] = json!(exported.nodes);
    spec["template"]["spec"]["subdomain"] = json!(name);
    vec![
        object(
            "v1",
            "Service",
            json!({ "clusterIP": "None", "publishNotReadyAddresses": true, "selector": labels }),
        ),
        object("batch/v1", "Job", spec),
    ]
}

/// The container's variables. On several nodes, they include those that torchrun reads.
fn variables(exported: &Exported, is_multi_node: bool) -> Vec<Value> {
    let name = exported.name;
    let mut env: Vec<Value> = Vec::new();
    if is_multi_node {
        let index = json!({ "fieldRef": { "fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']" } });
        let fixed = [
            ("NNODES", exported.nodes.to_string()),
            ("NPROC_PER_NODE", exported.gpu_count.to_string()),
            ("MASTER_ADDR", format!("{name}-0.{name}")),
            ("MASTER_PORT", MASTER_PORT.to_string()),
        ];
        for prefix in ["", "PET_"] {
            env.extend(
                fixed.iter().map(
                    |(name, value)| json!({ "name": format!("{prefix}{name}"), "value": value }),
                ),
            );
            env.push(json!({ "name": format!("{prefix}NODE_RANK"), "valueFrom": index }));
        }
    }
    env.extend(
        exported
            .job
            .env
            .iter()
            .map(|(name, value)| json!({ "name": name, "value": literal(value) })),
    );
    env.extend(exported.secrets.iter().map(
        |key| json!({ "name": key, "valueFrom": { "secretKeyRef": { "name": name, "key": key } } }),
    ));
    env
}

fn pod_spec(
    exported: &Exported,
    terms: &[Value],
    mount: Option<&Mount>,
    is_multi_node: bool,
) -> Value {
    let env = variables(exported, is_multi_node);
    let mut volumes = vec![
        json!({ "name": "shm", "emptyDir": { "medium": "Memory", "sizeLimit": format!("{}Gi", exported.shared_memory_gb()) } }),
    ];
    let mut mounts = vec![json!({ "name": "shm", "mountPath": "/dev/shm" })];
    if let Some(mount) = mount {
        volumes.push(
            json!({ "name": "volume", "persistentVolumeClaim": { "claimName": mount.volume } }),
        );
        mounts.push(json!({ "name": "volume", "mountPath": mount.path }));
    }
    let mut container = json!({
        "name": "job", "image": exported.tag, "command": ["sh", "-c", literal(&exported.command_with_checks())], "env": env, "volumeMounts": mounts,
        "resources": { "limits": { RESOURCE: exported.gpu_count } },
    });
    if let Some(port) = exported.job.port {
        container["ports"] = json!([{ "containerPort": port }]);
    }
    json!({
        "containers": [container], "volumes": volumes,
        "tolerations": [{ "key": RESOURCE, "operator": "Exists", "effect": "NoSchedule" }],
        "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } } },
    })
}
