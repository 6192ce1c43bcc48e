//! The GPUs of Kubernetes nodes, read from the labels that NVIDIA's feature discovery, GKE and CoreWeave set.

use std::collections::HashMap;

use serde_json::Value;

use super::NodeGpus;
use crate::cuda::Driver;

pub const RESOURCE: &str = "nvidia.com/gpu";
pub const COMPUTE_MAJOR: &str = "nvidia.com/gpu.compute.major";
pub const COMPUTE_MINOR: &str = "nvidia.com/gpu.compute.minor";
pub const MEMORY: &str = "nvidia.com/gpu.memory";
/// The three parts of the driver's number, as newer and older releases label them.
pub const DRIVER_PARTS: [[&str; 3]; 2] = [
    [
        "nvidia.com/cuda.driver-version.major",
        "nvidia.com/cuda.driver-version.minor",
        "nvidia.com/cuda.driver-version.revision",
    ],
    ["nvidia.com/cuda.driver.major", "nvidia.com/cuda.driver.minor", "nvidia.com/cuda.driver.rev"],
];
const PRODUCT: [&str; 3] =
    ["nvidia.com/gpu.product", "gpu.nvidia.com/class", "cloud.google.com/gke-accelerator"];

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn count(quantity: &Value) -> u32 {
    quantity.as_str().and_then(|count| count.parse().ok()).unwrap_or(0)
}

/// How much of a resource a pod uses. Init containers run one at a time and before the rest, so they do not add up.
fn requested_by(pod: &Value, resource: &str) -> u32 {
    let each = |kind: &str| {
        items(&pod["spec"][kind])
            .map(|container| count(&container["resources"]["limits"][resource]))
            .collect::<Vec<_>>()
    };
    each("initContainers")
        .into_iter()
        .fold(each("containers").into_iter().fold(0, u32::saturating_add), u32::max)
}

/// The GPUs of each node. `pods` is `None` for a user who may not list Kubernetes pods.
pub fn node_gpus(nodes: &Value, pods: Option<&Value>) -> Vec<NodeGpus> {
    let running = pods.map(running_pods_by_node);
    let mut found = Vec::new();
    for node in items(&nodes["items"]) {
        let name = node["metadata"]["name"].as_str().unwrap_or_default();
        let status = &node["status"];
        let state = state_of(node);
        for (resource, capacity) in status["capacity"].as_object().into_iter().flatten() {
            let Some((label, memory_label)) =
                gpu_type(node, resource).filter(|_| count(capacity) > 0)
            else {
                continue;
            };
            let allocatable = count(status["allocatable"].get(resource).unwrap_or(capacity));
            let free = running.as_ref().map(|running| {
                let on_node = running.get(name).into_iter().flatten();
                let used =
                    on_node.map(|pod| requested_by(pod, resource)).fold(0, u32::saturating_add);
                allocatable.saturating_sub(used)
            });
            found.push(NodeGpus {
                node: name.into(),
                state: state.into(),
                label,
                total: count(capacity),
                free: if state == "ready" { free } else { Some(0) },
                capability: dotted_labels(node, &[COMPUTE_MAJOR, COMPUTE_MINOR]).parse().ok(),
                memory_mib: label_of(node, &memory_label).and_then(|mib| mib.parse().ok()),
                driver: driver_of(node),
                partitions: Vec::new(),
            });
        }
    }
    found
}

fn running_pods_by_node(pods: &Value) -> HashMap<&str, Vec<&Value>> {
    let mut by_node: HashMap<&str, Vec<&Value>> = HashMap::new();
    for pod in items(&pods["items"]) {
        if !matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed")) {
            by_node
                .entry(pod["spec"]["nodeName"].as_str().unwrap_or_default())
                .or_default()
                .push(pod);
        }
    }
    by_node
}

fn label_of<'a>(node: &'a Value, key: &str) -> Option<&'a str> {
    node["metadata"]["labels"][key].as_str()
}

/// Joins the labels' values with dots, up to the first that is missing or empty.
fn dotted_labels(node: &Value, keys: &[&str]) -> String {
    let parts = keys.iter().map_while(|key| label_of(node, key).filter(|part| !part.is_empty()));
    parts.collect::<Vec<_>>().join(".")
}

fn driver_of(node: &Value) -> Option<Driver> {
    let full = label_of(node, "nvidia.com/cuda.driver-version.full").map(String::from);
    let from_parts = DRIVER_PARTS.map(|parts| dotted_labels(node, &parts));
    full.into_iter().chain(from_parts).find_map(|driver| Driver::parse_installed(&driver).ok())
}

fn state_of(node: &Value) -> &'static str {
    let is_unready = items(&node["status"]["conditions"])
        .any(|condition| condition["type"] == "Ready" && condition["status"] != "True");
    if node["spec"]["unschedulable"] == true {
        "cordoned"
    } else if is_unready {
        "not ready"
    } else {
        "ready"
    }
}

/// The GPU type of a resource, and the key of the label that has its memory. `None` if it is not an NVIDIA GPU.
fn gpu_type(node: &Value, resource: &str) -> Option<(String, String)> {
    let product = PRODUCT.into_iter().find_map(|key| label_of(node, key)).unwrap_or_default();
    match resource.strip_prefix("nvidia.com/mig-") {
        Some(profile) => Some((format!("{product}-MIG-{profile}"), format!("{resource}.memory"))),
        None if resource.trim_end_matches(".shared") == RESOURCE => {
            Some((product.into(), MEMORY.into()))
        }
        None => None,
    }
}
