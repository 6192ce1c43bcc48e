//! The public ports of simulated pods: plain TCP relays on loopback, which count and can capture what they carry.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};

use super::cloud::Cloud;
use crate::catalog::Traffic;
use crate::provider::rehearsal::Containers;
use crate::util::lock;

/// All the relays of one simulator.
pub struct Ports {
    pub containers: Arc<Containers>,
    /// For each port that a pod has lost: the server that has it now.
    pub strangers: Mutex<HashMap<SocketAddr, SocketAddr>>,
}

impl Ports {
    pub fn open(self: &Arc<Self>, cloud: &Arc<Cloud>) -> io::Result<SocketAddr> {
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let socket = listener.local_addr()?;
        let listener = TcpListener::from_std(listener)?;
        let (ports, cloud) = (self.clone(), cloud.clone());
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(ports.clone().relay(cloud.clone(), socket, near));
            }
        });
        Ok(socket)
    }

    async fn relay(
        self: Arc<Self>,
        cloud: Arc<Cloud>,
        socket: SocketAddr,
        mut near: TcpStream,
    ) -> io::Result<()> {
        let pod = cloud.pod_at(socket);
        let container = pod.as_ref().and_then(|pod| self.containers.address(pod));
        let target = container.or_else(|| lock(&self.strangers).get(&socket).copied());
        let mut far = TcpStream::connect(target.ok_or(io::ErrorKind::ConnectionRefused)?).await?;
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
        let lose_port = async {
            while cloud.pod_at(socket) == pod {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        let pod = pod.as_deref().unwrap_or_default();
        let both_ways = async {
            tokio::try_join!(
                carry(&cloud, pod, near_in, far_out, Traffic::inward),
                carry(&cloud, pod, far_in, near_out, Traffic::outward)
            )
        };
        tokio::select! {
            done = both_ways => done.map(drop),
            () = lose_port => Ok(()),
        }
    }

    /// Shows each running pod its traffic. Never returns.
    pub async fn write_counters(&self, cloud: &Cloud) {
        loop {
            let running: Vec<_> = lock(&cloud.fleet.pods)
                .iter()
                .filter(|pod| pod.is_running())
                .map(|pod| (pod.id.clone(), pod.metering.traffic))
                .collect();
            running.iter().for_each(|(pod, traffic)| self.show(pod, *traffic));
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    fn show(&self, pod: &str, Traffic { bytes_in, bytes_out }: Traffic) {
        let file = self.containers.traffic_file(pod);
        let new = file.with_extension("new");
        let _ = std::fs::write(
            &new,
            format!("eth0: {bytes_in} 0 0 0 0 0 0 0 {bytes_out} 0 0 0 0 0 0 0\n"),
        )
        .and_then(|()| std::fs::rename(new, file));
    }
}

async fn carry(
    cloud: &Cloud,
    pod: &str,
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    count: fn(u64) -> Traffic,
) -> io::Result<()> {
    let capture = lock(&cloud.account).scenario.capture.clone();
    let mut capture = capture
        .map(|path| std::fs::File::options().create(true).append(true).open(path))
        .transpose()?;
    let mut buffer = vec![0; 256 << 10];
    while let read @ 1.. = from.read(&mut buffer).await? {
        cloud.fleet.add_traffic(pod, count(read as u64));
        capture.iter_mut().try_for_each(|file| file.write_all(&buffer[..read]))?;
        to.write_all(&buffer[..read]).await?;
    }
    to.shutdown().await
}
