//! The hosts of simulated pods. A pod is a group of processes on this machine, or a real container, at an address of its own.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use super::keeper::Keeper;
use super::{Hosts, SimPod, sandbox};
use crate::device::SIMULATED_GPU;
use crate::protocol::{PORT_VARIABLE, TRAFFIC_FILE_VARIABLE};
use crate::util::http::{Http, Network, Request, Response};
use crate::util::time::secs;
use crate::util::{lock, os};

struct Container {
    session: i32,
    address: SocketAddr,
}

/// The [`Hosts`] that run simulated pods on this machine.
pub struct Containers {
    pub scratch: PathBuf,
    pub is_sandboxed: bool,
    /// A container that exits comes back with an empty disk.
    wipes_on_restart: bool,
    /// The variable that leads a pod to the simulator, and its value.
    api: (&'static str, String),
    network: Network,
    running: Arc<Mutex<HashMap<String, Container>>>,
    /// The pods that run in real containers, with their addresses.
    keepers: Mutex<HashMap<String, (Keeper, SocketAddr)>>,
}

impl Containers {
    pub fn new(
        scratch: &Path,
        api: (&'static str, String),
        sandbox: bool,
        wipes_on_restart: bool,
    ) -> io::Result<Self> {
        let network = Network::loopback().map_err(io::Error::other)?;
        let is_sandboxed = sandbox && sandbox::works();
        Ok(Self {
            scratch: scratch.into(),
            wipes_on_restart,
            is_sandboxed,
            api,
            network,
            running: Arc::default(),
            keepers: Mutex::default(),
        })
    }

    /// The file that stands in for a pod's `/proc/net/dev`, which here would count all of this machine's traffic.
    pub fn traffic_file(&self, pod: &str) -> PathBuf {
        self.disk(pod).join("net-dev")
    }

    fn disk(&self, pod: &str) -> PathBuf {
        self.scratch.join(pod)
    }

    fn log_path(&self, pod: &str) -> PathBuf {
        self.scratch.join(format!("{pod}.log"))
    }

    /// Where the pod's container listens, while it has one.
    pub fn address(&self, pod: &str) -> Option<SocketAddr> {
        let address = lock(&self.running).get(pod).map(|container| container.address);
        address.or_else(|| lock(&self.keepers).get(pod).map(|(_, address)| *address))
    }

    /// The create request's variables, the host's, and those that the cloud adds.
    fn variables(&self, pod: &SimPod, address: SocketAddr) -> BTreeMap<String, String> {
        let mut added = vec![
            (PORT_VARIABLE, address.port().to_string()),
            ("GPUDEPLOY_BIND", address.ip().to_string()),
            self.api.clone(),
            ("GPUDEPLOY_SIMULATED_POD", "1".into()),
        ];
        if pod.launch.env.contains_key(TRAFFIC_FILE_VARIABLE) {
            added.push((TRAFFIC_FILE_VARIABLE, self.traffic_file(&pod.id).display().to_string()));
        }
        if !pod.host.uses_driver {
            added.push((SIMULATED_GPU, pod.launch.gpu.clone()));
            added.push(("GPUDEPLOY_SIMULATED_CUDA", pod.cuda.to_string()));
        }
        let ordered = pod.launch.env.clone().into_iter();
        let added = added.into_iter().map(|(name, value)| (name.to_owned(), value));
        ordered
            .chain(pod.host.env.clone())
            .chain(pod.launch.injected.clone())
            .chain(added)
            .collect()
    }

    fn command(&self, pod: &SimPod, argv: &[String], address: SocketAddr) -> io::Result<Command> {
        let disk = self.disk(&pod.id);
        let volume = volume_of(pod);
        let mut argv = argv.iter().map(String::as_str);
        let mut command = if self.is_sandboxed {
            sandbox::command(&pod.host, &disk, volume)
        } else {
            if volume.is_some_and(|(folder, path)| folder != Path::new(path)) {
                return Err(io::Error::other(
                    "a simulated volume needs bubblewrap, or to be mounted at its own folder",
                ));
            }
            Command::new(argv.next().unwrap_or_default())
        };
        // Our own runpodctl comes first, so that a rehearsal can never reach for the real one.
        let path = pod
            .host
            .env
            .get("PATH")
            .cloned()
            .or_else(|| std::env::var("PATH").ok())
            .unwrap_or_default();
        command.args(argv).current_dir(&disk).env_clear().envs(self.variables(pod, address));
        command
            .env("PATH", format!("{}:{path}", disk.join("bin").display()))
            .env("HOME", disk.join("home"))
            .env("GPUDEPLOY_DIR", &disk);
        command.stdin(Stdio::null());
        Ok(command)
    }

    fn exec_command(
        &self,
        pod: &SimPod,
        argv: &[String],
        variables: &BTreeMap<String, String>,
    ) -> io::Result<Command> {
        if let Some((keeper, _)) = lock(&self.keepers).get(&pod.id) {
            let mut command = keeper.exec(variables);
            command.args(argv);
            return Ok(command);
        }
        let mut command = self.command(pod, argv, (Ipv4Addr::LOCALHOST, 0).into())?;
        command.envs(variables);
        Ok(command)
    }

    fn launch(&self, pod: &SimPod, log: &File) -> io::Result<()> {
        let disk = self.disk(&pod.id);
        let wipes = self.wipes_on_restart;
        prepare_disk(&disk)?;
        let address = free_address()?;
        if let Some(plan) = &pod.host.container {
            // After a restart that keeps the disk, the keeper is still there.
            if let Entry::Vacant(place) = lock(&self.keepers).entry(pod.id.clone()) {
                let variables = self.variables(pod, address);
                let log = self.log_path(&pod.id);
                let keeper = Keeper::start(plan, pod, variables, &disk, volume_of(pod), &log)?;
                place.insert((keeper, address));
            }
            return Ok(());
        }
        let mut command = self.command(pod, &pod.launch.argv, address)?;
        os::in_new_session(command.stdout(log.try_clone()?).stderr(log.try_clone()?));
        let mut command = tokio::process::Command::from(command);
        let mut child = command.spawn()?;
        let session_of = |child: &tokio::process::Child| child.id().unwrap_or_default() as i32;
        lock(&self.running)
            .insert(pod.id.clone(), Container { session: session_of(&child), address });
        let running = self.running.clone();
        let id = pod.id.clone();
        // A cloud starts an exited container again, and keeps billing.
        tokio::spawn(async move {
            loop {
                let session = session_of(&child);
                let _ = child.wait().await;
                tokio::time::sleep(secs(1)).await;
                let mut running = lock(&running);
                let Some(container) =
                    running.get_mut(&id).filter(|container| container.session == session)
                else {
                    return;
                };
                kill_session(session);
                if wipes {
                    let _ = fs::remove_dir_all(&disk).and_then(|()| prepare_disk(&disk));
                }
                let Ok(again) = command.spawn() else { return };
                container.session = session_of(&again);
                child = again;
            }
        });
        Ok(())
    }
}

fn volume_of(pod: &SimPod) -> Option<(&Path, &str)> {
    pod.launch.volume.as_ref().map(|(folder, path)| (folder.as_path(), path.as_str()))
}

/// Creates the files that an image would have on the pod's disk.
fn prepare_disk(disk: &Path) -> io::Result<()> {
    ["bin", "home", "tmp"].iter().try_for_each(|folder| fs::create_dir_all(disk.join(folder)))?;
    let runpodctl = disk.join("bin/runpodctl");
    fs::write(
        &runpodctl,
        "#!/bin/sh\n[ -n \"$SIMULATED_RUNPODCTL\" ] && exec \"$SIMULATED_RUNPODCTL\" \"$@\"\n",
    )?;
    fs::set_permissions(runpodctl, fs::Permissions::from_mode(0o755))
}

/// A free address on loopback. Nothing holds it until the pod listens, so it is drawn from so many that the pods of two
/// simulators do not get the same one.
fn free_address() -> io::Result<SocketAddr> {
    let draw = || {
        let host = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
        SocketAddr::from((host, fastrand::u16(12_000..32_000)))
    };
    let mut candidates = std::iter::repeat_with(draw).take(100);
    candidates
        .find(|address| TcpListener::bind(address).is_ok())
        .ok_or_else(|| io::Error::other("no port is free"))
}

/// Kills every process in a container's Unix session. The container started all of them.
fn kill_session(session: i32) {
    for _ in 0..50 {
        let members: Vec<_> = os::living().filter(|process| process.session == session).collect();
        if members.is_empty() {
            return;
        }
        for member in members {
            let _ = kill_process(member.pid, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[async_trait]
impl Hosts for Containers {
    fn start(&self, pod: &SimPod) {
        if let Ok(mut log) = File::options().create(true).append(true).open(self.log_path(&pod.id))
            && let Err(error) = self.launch(pod, &log)
        {
            let _ = io::Write::write_all(
                &mut log,
                format!("error starting container: {error}\n").as_bytes(),
            );
        }
    }

    fn kill(&self, pod: &str, wipe_disk: bool) {
        if wipe_disk {
            lock(&self.keepers).remove(pod);
        } else if let Some((keeper, _)) = lock(&self.keepers).get(pod) {
            keeper.restart();
        }
        let container = lock(&self.running).remove(pod);
        if let Some(container) = container {
            kill_session(container.session);
        }
        // Renamed now and removed in the background, since a large disk takes seconds.
        let aside = self.scratch.join(format!("wiped-{}", fastrand::u64(..)));
        if wipe_disk && fs::rename(self.disk(pod), &aside).is_ok() {
            std::thread::spawn(move || fs::remove_dir_all(aside));
        }
    }

    fn container_log(&self, pod: &str) -> Vec<String> {
        let log = fs::read_to_string(self.log_path(pod)).unwrap_or_default();
        log.split_inclusive('\n')
            .filter_map(|line| line.strip_suffix('\n'))
            .map(String::from)
            .collect()
    }

    async fn exec(&self, pod: &SimPod, request: &Value) -> Value {
        let started = std::time::Instant::now();
        let run = async {
            let argv: Vec<String> = serde_json::from_value(request["command"].clone())?;
            let variables = serde_json::from_value(request["env"].clone()).unwrap_or_default();
            let command = self.exec_command(pod, &argv, &variables)?;
            tokio::process::Command::from(command).kill_on_drop(true).output().await
        };
        let finished =
            tokio::time::timeout(secs(request["timeoutSeconds"].as_u64().unwrap_or(25)), run).await;
        let timed_out = finished.is_err();
        let output = finished.ok().and_then(Result::ok);
        let text = |pick: fn(&std::process::Output) -> &Vec<u8>| {
            output.as_ref().map(|output| String::from_utf8_lossy(pick(output))).unwrap_or_default()
        };
        json!({
            "stdout": text(|output| &output.stdout), "stderr": text(|output| &output.stderr),
            "exitCode": output.as_ref().map(|output| os::exit_code(output.status)),
            "timedOut": timed_out, "truncated": false, "durationMs": started.elapsed().as_millis() as u64,
        })
    }

    async fn forward(&self, pod: &str, mut request: Request) -> Option<Response> {
        let url = format!("http://{}{}", self.address(pod)?, request.uri().path());
        *request.uri_mut() = url.parse().ok()?;
        let mut reply = self.network.send(request, secs(200)).await.ok()?;
        for name in ["connection", "transfer-encoding"] {
            reply.headers_mut().remove(name);
        }
        Some(reply)
    }
}
