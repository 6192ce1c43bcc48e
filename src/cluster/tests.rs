use serde_json::json;

use super::*;

fn shown(holdings: &[NodeGpus]) -> Vec<String> {
    let line = |pool: Pool| {
        format!(
            "{} {:?}/{}",
            pool.name(),
            free_gpus(pool.holdings.clone()),
            total_gpus(pool.holdings.clone())
        )
    };
    pools(holdings, Catalog::built_in()).into_iter().map(line).collect()
}

#[test]
fn every_shape_of_gres_is_counted_once_and_only_working_nodes_are_free() {
    let listing = "a1 short mixed gpu:a100:4(S:0-1) gpu:a100:3(IDX:0,2-3) up
a1 long* mixed gpu:a100:4(S:0-1) gpu:a100:3(IDX:0,2-3) up
a2 long idle gpu:a100:2(S:0),gpu:a100:2(S:1) gpu:0 up
h1 long idle~ gpu:h100:8,shard:h100:2 gpu:h100:0(IDX:N/A) up
h2 long drained* gpu:h100:8 gpu:h100:0(IDX:N/A) up
h3 long draining gpu:h100:8 gpu:h100:1(IDX:0) up
h4 long idle* gpu:h100:8 gpu:h100:0(IDX:N/A) up
h5 closed idle gpu:h100:8 gpu:h100:0(IDX:N/A) down
u1 long mixed gpu:8(S:0-1) gpu:(null):2(IDX:0-1) up
m1 long mixed gpu:l40s:2,gpu:A40:2 gpu:l40s:0(IDX:N/A),gpu:A40:1(IDX:3) up
g1 long idle gpu:nvidia_a100_1g.5gb:14(S:0) gpu:nvidia_a100_1g.5gb:0(IDX:N/A) up
c1 long idle (null) (null) up
r1 long allocated gpu:3090:3,nsight:no_consume:1,tmp:500G gpu:3090:3(IDX:0-2),mps:0 up
t1 long idle gpu:tesla:8 gpu:tesla:0 up";
    let holdings = slurm::node_gpus(listing);
    let expected = [
        "GPU Some(6)/8",
        "RTX 3090 Some(0)/3",
        "A40 Some(1)/2",
        "A100 Some(5)/8",
        "H100 Some(8)/40",
        "L40S Some(2)/2",
        "A100 40GB MIG 1g.5gb Some(14)/14",
        "tesla Some(8)/8",
    ];
    assert_eq!(shown(&holdings), expected);
    assert_eq!(holdings[0].partitions, ["short", "long"]);
}

#[test]
fn nodes_are_read_by_any_vendors_labels_and_finished_pods_hold_nothing() {
    let node = |name: &str, labels, resource: &str| json!({ "metadata": { "name": name, "labels": labels }, "status": { "capacity": { resource: "4", "cpu": "9" } } });
    let discovered = json!({ "nvidia.com/gpu.product": "NVIDIA-L40-SHARED", "nvidia.com/cuda.driver.major": "570", "nvidia.com/cuda.driver.minor": "26", "nvidia.com/cuda.driver.rev": "" });
    let mut nodes = json!({ "items": [
        node("a", discovered, "nvidia.com/gpu"),
        node("b", json!({ "cloud.google.com/gke-accelerator": "nvidia-h100-mega-80gb" }), "nvidia.com/gpu"),
        node("c", json!({ "nvidia.com/gpu.product": "A100-SXM4-40GB" }), "nvidia.com/mig-1g.5gb"),
        node("d", json!({}), "amd.com/gpu"),
    ] });
    nodes["items"][1]["spec"]["unschedulable"] = json!(true);
    let pod = |phase: &str| {
        let asking =
            |count: &str| json!({ "resources": { "limits": { "nvidia.com/gpu": count } } });
        json!({ "status": { "phase": phase }, "spec": { "nodeName": "a", "initContainers": [asking("2")], "containers": [asking("1"), asking("2")] } })
    };
    let holdings = kubernetes::node_gpus(
        &nodes,
        Some(&json!({ "items": [pod("Running"), pod("Succeeded")] })),
    );
    assert_eq!(
        shown(&holdings),
        ["A100 40GB MIG 1g.5gb Some(4)/4", "L40 Some(1)/4", "H100 SXM Some(0)/4"]
    );
    assert_eq!(holdings[0].driver.unwrap().to_string(), "570.26");
    assert_eq!(kubernetes::node_gpus(&nodes, None)[0].free, None);
}
