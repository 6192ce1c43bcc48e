//! Kubernetes' nodes, by the labels of NVIDIA's feature discovery, GKE and CoreWeave.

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

/// Init containers run one after another, and before the rest.
fn asked_by(pod: &Value, resource: &str) -> u32 {
    let each = |kind: &str| {
        items(&pod["spec"][kind])
            .map(|container| count(&container["resources"]["limits"][resource]))
            .collect::<Vec<_>>()
    };
    each("initContainers")
        .into_iter()
        .fold(each("containers").into_iter().fold(0, u32::saturating_add), u32::max)
}

/// `pods` is `None` for a user who may not list them.
pub fn node_gpus(nodes: &Value, pods: Option<&Value>) -> Vec<NodeGpus> {
    let mut on_node: HashMap<&str, Vec<&Value>> = HashMap::new();
    let running = pods
        .into_iter()
        .flat_map(|pods| items(&pods["items"]))
        .filter(|pod| !matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed")));
    running.for_each(|pod| {
        on_node.entry(pod["spec"]["nodeName"].as_str().unwrap_or_default()).or_default().push(pod)
    });
    let mut holdings = Vec::new();
    for node in items(&nodes["items"]) {
        let (name, status) =
            (node["metadata"]["name"].as_str().unwrap_or_default(), &node["status"]);
        let label = |key: &str| node["metadata"]["labels"][key].as_str();
        let dotted = |keys: &[&str]| {
            keys.iter()
                .map_while(|key| label(key).filter(|part| !part.is_empty()))
                .collect::<Vec<_>>()
                .join(".")
        };
        let drivers = label("nvidia.com/cuda.driver-version.full")
            .map(String::from)
            .into_iter()
            .chain(DRIVER_PARTS.map(|parts| dotted(&parts)));
        let driver = drivers.into_iter().find_map(|driver| Driver::parse_installed(&driver).ok());
        let is_unready = items(&status["conditions"])
            .any(|condition| condition["type"] == "Ready" && condition["status"] != "True");
        let state = if node["spec"]["unschedulable"] == true {
            "cordoned"
        } else if is_unready {
            "not ready"
        } else {
            "ready"
        };
        let product = PRODUCT.into_iter().find_map(label).unwrap_or_default();
        for (resource, capacity) in status["capacity"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, capacity)| count(capacity) > 0)
        {
            let (label_of_type, memory) = match resource.strip_prefix("nvidia.com/mig-") {
                Some(profile) => {
                    (format!("{product}-MIG-{profile}"), label(&format!("{resource}.memory")))
                }
                None if resource.trim_end_matches(".shared") == RESOURCE => {
                    (product.to_owned(), label(MEMORY))
                }
                None => continue,
            };
            let used = on_node
                .get(name)
                .into_iter()
                .flatten()
                .fold(0_u32, |sum, pod| sum.saturating_add(asked_by(pod, resource)));
            holdings.push(NodeGpus {
                node: name.into(),
                state: state.into(),
                label: label_of_type,
                total: count(capacity),
                free: if state == "ready" {
                    pods.map(|_| {
                        count(status["allocatable"].get(resource).unwrap_or(capacity))
                            .saturating_sub(used)
                    })
                } else {
                    Some(0)
                },
                capability: dotted(&[COMPUTE_MAJOR, COMPUTE_MINOR]).parse().ok(),
                memory_mib: memory.and_then(|mib| mib.parse().ok()),
                driver,
                partitions: Vec::new(),
            });
        }
    }
    holdings
}
