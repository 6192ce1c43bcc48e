//! The simulator as a process of its own, so that a rehearsed pod outlives its client as a real one does.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::cloud::Cloud;
use super::container::Containers;
use super::rehearsal::Ready;
use super::scenario::Scenario;
use super::server::answer;
use crate::provider::Endpoint;
use crate::util::{Clock, lock, server};

/// How many polls in a row, at four a second, must find no pod before a simulator whose parent is gone exits.
const IDLE_POLLS: u32 = 12;

/// Reads a scenario as one line of stdin. Runs until SIGTERM, or until stdin has closed and no pod is left.
pub async fn run() -> io::Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let scenario: Scenario = serde_json::from_str(&line)?;
    std::fs::create_dir_all(scenario.scratch.parent().unwrap_or(&scenario.scratch))?;
    // It is removed at the end, so it must be ours alone.
    std::fs::create_dir(&scenario.scratch)?;
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let api = format!("http://{}", listener.local_addr()?);
    let containers = Arc::new(Containers::new(&scenario, &api)?);
    let ready = Ready {
        endpoint: Endpoint { proxy: format!("{api}/proxy/{{pod}}/{{port}}"), api },
        is_sandboxed: containers.is_sandboxed,
    };
    let clock = Clock::system();
    let scratch = scenario.scratch.clone();
    clock.set_offset_ms(scenario.clock_skew_s * 1000);
    let cloud = Cloud::new(scenario, clock, containers);
    writeln!(io::stdout(), "{}", serde_json::to_string(&ready)?)?;

    let parent = std::thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink()));
    let abandoned = async {
        let mut idle_polls = 0;
        while idle_polls < IDLE_POLLS {
            tokio::time::sleep(Duration::from_millis(250)).await;
            idle_polls = if parent.is_finished()
                && lock(&cloud.account).pods.iter().all(|pod| pod.ended_at.is_some())
            {
                idle_polls + 1
            } else {
                0
            };
        }
    };
    let serving = cloud.clone();
    tokio::select! {
        () = server::serve(listener, move |request| answer(serving.clone(), request)) => {}
        () = abandoned => {}
        _ = terminate.recv() => {}
    }
    let pods: Vec<String> = lock(&cloud.account).pods.iter().map(|pod| pod.id.clone()).collect();
    for pod in &pods {
        cloud.end(pod, "elsewhere", true);
    }
    std::fs::remove_dir_all(scratch)
}
