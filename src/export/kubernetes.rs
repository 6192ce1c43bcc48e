//! A Job or a Deployment, bound to the nodes whose GPU and driver the program runs on.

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

/// Labels compare only as whole numbers, so "this driver or later" is one alternative for each part of its number.
fn from_driver(driver: Driver, keys: [&str; 3]) -> Vec<Vec<Value>> {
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

/// The terms of a node affinity, of which a node must meet one. Empty if the program runs on nothing.
pub fn affinity(program: &[Binary], wanted: &PodRequirements, catalog: &Catalog) -> Vec<Value> {
    let is_named = |gpu: &&Gpu| wanted.gpus.is_empty() || wanted.gpus.contains(&gpu.name);
    // Sites spell models in many ways, so a named one is known by its chip and its memory.
    let kinds: BTreeMap<(Version, Option<(u64, u64)>), Device> = catalog
        .gpus
        .all()
        .filter(is_named)
        .filter_map(|gpu| {
            let Range { start, end } = gpu.reported_mib();
            Some((
                (gpu.capability?, (!wanted.gpus.is_empty()).then_some((start, end))),
                Device::with_capability(gpu.capability?, &catalog.toolkits),
            ))
        })
        .collect();
    let judged: Vec<_> = kinds
        .iter()
        .map(|(kind, device)| {
            (kind, device, judge(program, device, Host::default(), &catalog.toolkits))
        })
        .collect();
    // Where nothing can be seen to run, `doctor` decides on the node.
    let worst = if wanted.force {
        Outcome::Fails
    } else if judged.iter().any(|(.., verdict)| verdict.outcome == Outcome::Runs) {
        Outcome::Runs
    } else {
        Outcome::Unknown
    };
    let mut groups: BTreeMap<_, Vec<u32>> = BTreeMap::new();
    for (&(chip, memory), device, verdict) in
        judged.into_iter().filter(|(.., verdict)| verdict.outcome <= worst)
    {
        groups
            .entry((chip.major, memory, verdict.min_driver, device.last_branch))
            .or_default()
            .push(chip.minor);
    }
    let mut terms = Vec::new();
    for ((major, memory, least, last_branch), minors) in groups {
        let mut common =
            vec![rule(COMPUTE_MAJOR, "In", [major]), rule(COMPUTE_MINOR, "In", minors)];
        common.extend(
            memory
                .into_iter()
                .flat_map(|(from, to)| [rule(MEMORY, "Gt", [from]), rule(MEMORY, "Lt", [to])]),
        );
        common.extend(
            (wanted.min_vram_gb > 0)
                .then(|| rule(MEMORY, "Gt", [Gpu::least_reported_mib(wanted.min_vram_gb)])),
        );
        for keys in DRIVER_PARTS {
            for drivers in least.map_or(vec![Vec::new()], |least| from_driver(least, keys)) {
                let rules: Vec<Value> = common
                    .iter()
                    .cloned()
                    .chain(drivers)
                    .chain(last_branch.map(|last| rule(keys[0], "Lt", [last + 1])))
                    .collect();
                terms.push(json!({ "matchExpressions": rules }));
            }
        }
    }
    terms.dedup();
    terms
}

/// Kubernetes expands `$(NAME)` in commands and values, and reads `$$` as `$`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

/// With `replicas`, a Deployment; otherwise a Job, indexed and with a Service if it has several nodes.
pub fn manifests(
    exported: &Exported,
    terms: &[Value],
    mount: Option<&Mount>,
    replicas: Option<u32>,
) -> Vec<Value> {
    let (job, name, labels) = (exported.job, exported.name, json!({ "app": exported.name }));
    let is_spread = exported.nodes > 1 && replicas.is_none();
    let mut env: Vec<Value> = Vec::new();
    if is_spread {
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
        job.env.iter().map(|(name, value)| json!({ "name": name, "value": literal(value) })),
    );
    env.extend(exported.secrets.iter().map(
        |key| json!({ "name": key, "valueFrom": { "secretKeyRef": { "name": name, "key": key } } }),
    ));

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
        "name": "job", "image": exported.tag, "command": ["sh", "-c", literal(&exported.gated_command())], "env": env, "volumeMounts": mounts,
        "resources": { "limits": { RESOURCE: exported.gpu_count } },
    });
    job.port.inspect(|port| container["ports"] = json!([{ "containerPort": port }]));
    let mut pod = json!({
        "containers": [container], "volumes": volumes,
        "tolerations": [{ "key": RESOURCE, "operator": "Exists", "effect": "NoSchedule" }],
        "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } } },
    });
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
    if !is_spread {
        return vec![object("batch/v1", "Job", spec)];
    }
    (spec["completionMode"], spec["completions"], spec["parallelism"]) =
        (json!("Indexed"), json!(exported.nodes), json!(exported.nodes));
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
