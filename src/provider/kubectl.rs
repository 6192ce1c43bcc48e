//! Lists the GPUs of a Kubernetes cluster, through the user's own `kubectl`. Jobs are exported for it, and not run.

use serde_json::Value;

use super::OnMessage;
use super::self_hosted::Shell;
use crate::cluster::{self, NodeGpus};

/// Returns the GPUs of each node, or the error that `kubectl` printed.
pub async fn node_gpus(warn: OnMessage<'_>) -> Result<Vec<NodeGpus>, String> {
    let get = async |what: &str| {
        let listed = Shell::Here
            .run(&format!("kubectl get {what} -o json"), &[])
            .await
            .map_err(|error| error.to_string())?;
        serde_json::from_str::<Value>(&listed).map_err(|error| error.to_string())
    };
    let (nodes, pods) = tokio::join!(
        get("nodes"),
        get("pods --all-namespaces --field-selector=status.phase!=Succeeded,status.phase!=Failed")
    );
    let nodes = nodes?;
    if let Err(why) = &pods {
        warn(&format!(
            "could not list the cluster's pods, so the number of free GPUs is unknown: {why}"
        ));
    }
    Ok(cluster::kubernetes::node_gpus(&nodes, pods.ok().as_ref()))
}
