//! Starts the simulator for `--rehearse` and `--rehearse-image`, and tells the user what is simulated.

use std::path::{Path, PathBuf};

use crate::job::Job;
use crate::ledger::Run;
use crate::provider::Site;
use crate::provider::rehearsal::{
    ContainerPlan, DownloadSettings, Engine, Hidden, HostPlan, Rehearsal, RehearsalSpec, Simulator,
    full_name, is_local_name,
};
use crate::resolve::Plan;
use crate::run::Client;
use crate::util::os::create_private_dir;
use crate::util::{Cause, Exit, Failure, OrFail, Result, random_hex, text};

/// The value of `--rehearse-image`: absent, given alone for the planned image, or the name of an image.
#[derive(Clone, Default)]
pub struct RehearsalImage(pub Option<Option<String>>);

impl RehearsalImage {
    /// `None` without the flag.
    pub async fn container(&self) -> Result<Option<Container>> {
        let Some(image) = self.0.clone() else { return Ok(None) };
        Ok(Some(Container { engine: Engine::find(image.as_deref()).await?, image }))
    }

    /// A kept pod's image cannot change, so it must already be the one that the flag asks for.
    pub fn check_kept_pod(&self, old: &Run) -> Result<()> {
        let problem = match (&self.0, &old.rehearsal_image) {
            (Some(_), None) => "is not a container".into(),
            (Some(Some(asked)), Some(has)) if full_name(asked) != full_name(has) => {
                format!("runs {has}, and not {asked}")
            }
            _ => return Ok(()),
        };
        Err(Failure::input(
            format!("the pod kept by run {} {problem}", old.id),
            format!("terminate it with `gpudeploy down {}`, and run without --reuse", old.id),
        ))
    }
}

/// The engine that a rehearsal runs in, and the image if the user named one.
pub struct Container {
    engine: Engine,
    image: Option<String>,
}

impl Container {
    /// Pulls the image if necessary, and returns its name. The run has not started, so no cap counts this time.
    pub async fn prepare_image(
        &self,
        client: &Client,
        plan: &Plan,
        is_quiet: bool,
    ) -> Result<String> {
        let planned = plan.candidates.first().map(|candidate| full_name(&candidate.image));
        let image = self.image.clone().or(planned.clone()).ok_or_else(|| plan.refusal())?;
        let engine = self.engine.name();
        let is_here = self.engine.has(&image).await;
        if !is_here && is_local_name(&image) {
            return Err(Failure::new(
                Exit::BadInput,
                Cause::ImagePullFailed,
                format!("{engine} has no image called {image}"),
                format!("build it, or choose one from `{engine} images`"),
            ));
        }
        if !is_here {
            client.say(&format!("Pulling {image} with {engine}. A CUDA image can be 10 GB or more; it is pulled only once, and Ctrl-C stops it."));
            self.engine.pull(&image).await?;
        }
        if !is_here || !is_quiet {
            self.engine.try_image(&image).await?;
        }
        if let Some(planned) = planned.filter(|planned| !is_quiet && *planned != full_name(&image))
        {
            client.say(&format!("note: a real run would use {planned}, not {image}"));
        }
        Ok(image)
    }

    fn host(&self) -> HostPlan {
        let settings = DownloadSettings::of_this_process().for_container(Path::exists);
        let files = settings.config_files();
        let DownloadSettings { variables, mounts, copies } = settings;
        let container = ContainerPlan {
            engine: self.engine.program.clone(),
            image: self.image.clone(),
            copies,
            files,
            ..ContainerPlan::default()
        };
        HostPlan { env: variables, mounts, container: Some(container), ..HostPlan::default() }
    }

    fn announce(&self, client: &Client, notice: &str) {
        let engine = self.engine.name();
        let image = self.image.as_deref().unwrap_or("the planned image");
        client.say(&format!(
            "{notice} The command really runs here, in a {engine} container of {image}."
        ));
        if !self.engine.shares_network {
            client.warn(&format!("the container must share this machine's network, and this {engine} may not allow that; if the pod never answers, use podman on this machine"));
        }
    }
}

/// The folder that replaces the job's volume: the one that the user named, or a new empty one.
pub fn stand_in_volume(client: &Client, run: &str, named: Option<PathBuf>) -> Result<PathBuf> {
    let empty = client.home.run_dir(run).join("volume");
    let folder = named.map_or_else(|| create_private_dir(&empty).map(|()| empty), Ok);
    folder
        .and_then(|folder| folder.canonicalize())
        .or_fail("the rehearsal's volume", "give --rehearse-volume a folder that exists")
}

/// Fails for a site that cannot be rehearsed.
pub fn simulator_of(site: &Site) -> Result<&dyn Simulator> {
    site.backend.simulator().ok_or_else(|| {
        Failure::input(
            format!("--rehearse simulates a cloud, and not {site}"),
            "leave it out; --force-cpu runs without a GPU",
        )
    })
}

/// Starts the simulator of each of the job's clouds, and says what is simulated unless `is_quiet`.
pub fn start(
    client: &Client,
    run: &str,
    job: &Job,
    volume_folder: Option<PathBuf>,
    container: Option<&Container>,
    is_quiet: bool,
) -> Result<Vec<Rehearsal>> {
    let mounted = job.mount.as_ref().zip(volume_folder);
    let needs_sandbox =
        mounted.as_ref().is_some_and(|(mount, folder)| folder != Path::new(&mount.path));
    let volume = mounted.map(|(mount, folder)| (mount.volume.clone(), folder));
    let (host, lost) =
        container.map_or_else(plain_host, |container| (container.host(), Vec::new()));
    let key = random_hex(24);
    let start = |site: &Site| {
        simulator_of(site)?.start(RehearsalSpec {
            key: key.clone(),
            gpu_count: job.wanted.count,
            scratch: client.home.cache.join("rehearsals").join(format!("{run}-{site}")),
            data_center: job.wanted.data_center.clone(),
            volume: volume.clone(),
            host: host.clone(),
        })
    };
    let simulators: Vec<Rehearsal> = job.target.sites().map(start).collect::<Result<_>>()?;
    let is_sandboxed = simulators.iter().all(|simulator| simulator.is_sandboxed);
    if needs_sandbox && container.is_none() && !is_sandboxed {
        return Err(Failure::input(
            "a volume can be rehearsed only in a sandbox or a container",
            "install bubblewrap, use --rehearse-image, or rehearse without --volume",
        ));
    }
    let notice = &format!(
        "SIMULATED: {} and the GPU are simulated, and nothing is billed.",
        text::join(job.target.sites().map(Site::title), ", ")
    );
    match container {
        _ if is_quiet => {}
        Some(container) => container.announce(client, notice),
        None => announce_plain(client, notice, is_sandboxed, &lost),
    }
    Ok(simulators)
}

/// A simulated host that has this machine's programs, and the programs that it cannot have.
fn plain_host() -> (HostPlan, Vec<PathBuf>) {
    let settings = DownloadSettings::of_this_process();
    let mut hidden = Hidden::on_path(&std::env::var_os("PATH").unwrap_or_default());
    for path in settings.paths() {
        hidden.show(path);
    }
    let host = HostPlan { env: settings.variables, mounts: hidden.mounts, ..HostPlan::default() };
    (host, hidden.lost)
}

fn announce_plain(client: &Client, notice: &str, is_sandboxed: bool, lost: &[PathBuf]) {
    let sandbox = if is_sandboxed {
        "in a sandbox that can write nowhere else"
    } else {
        "NOT sandboxed, since bubblewrap does not work here"
    };
    client.say(&format!("{notice} The command really runs here, in a scratch folder, {sandbox}."));
    for program in lost.iter().filter(|program| is_sandboxed || program.is_relative()) {
        client.warn(&format!(
            "{} is on your PATH, but the rehearsal has its own working folder and /tmp, so another python3 may run; put its full path on the PATH, in a folder other than /tmp itself",
            program.display()
        ));
    }
}
