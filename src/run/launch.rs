//! From a prepared job to a run in the ledger. Every command that rents goes through here.

use std::path::PathBuf;
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use tokio::sync::watch;

use super::outputs::RUNS_FOLDER;
use super::planning::pin_to_volume;
use super::rehearsal::{self, Container, RehearsalImage};
use super::{
    Client, Interrupts, Local, Role, RunHandle, Workspace, inputs, preflight, reuse, storage,
    supervise, uploads,
};
use crate::cuda::Binary;
use crate::job::Job;
use crate::job::prepare::Prepared;
use crate::ledger::{Attempt, Ledger, Run, Series};
use crate::protocol::StoreKind;
use crate::provider::rehearsal::Rehearsal;
use crate::provider::{Account, PodName, Provider};
use crate::resolve::Plan;
use crate::util::os::IS_LIKE_A_POD;
use crate::util::{Cause, Failure, OrFail, Result, Usd, random_hex};

/// Whether a run is real or rehearsed, and how.
#[derive(Clone, Default)]
pub struct LaunchOptions {
    pub rehearse: bool,
    pub image: RehearsalImage,
    /// The folder that stands in for the job's volume.
    pub rehearse_volume: Option<PathBuf>,
}

/// What a new run inherits from earlier runs.
#[derive(Default)]
pub struct PreviousRun {
    /// The pod to take over, and the run that has it.
    pub kept: Option<(Run, Attempt)>,
    pub series: Option<Series>,
    /// An earlier run of the series has already checked the account and shown the notes and warnings.
    pub is_later: bool,
}

/// A run that has passed every free check. Nothing is recorded or rented yet.
pub struct Draft {
    pub run: Run,
    pub plan: Plan,
    pub ledger: Arc<Ledger>,
    provider: Arc<dyn Provider>,
    key: SecretString,
    binaries: Vec<Binary>,
    kept: Option<(Run, Attempt)>,
    simulator: Option<Rehearsal>,
}

/// A recorded run, which this process has the right to supervise.
pub struct Launched {
    pub handle: RunHandle,
    /// `None` if a new plan is needed.
    plan: Result<Option<Plan>>,
    _lock: std::fs::File,
    _simulator: Option<Rehearsal>,
}

/// The account that a run's pods come from: a real one, or one on a simulator.
struct ProviderConnection {
    provider: Arc<dyn Provider>,
    account: Account,
    simulator: Option<Rehearsal>,
    rehearsal_volume: Option<PathBuf>,
    /// For a new pod of a rehearsal in a container.
    container: Option<Container>,
}

impl LaunchOptions {
    /// Makes every check that costs nothing.
    pub async fn draft(
        &self,
        client: &Client,
        mut prepared: Prepared,
        previous: PreviousRun,
    ) -> Result<Draft> {
        self.check_this_machine(&prepared.job)?;
        inputs::check(client, &mut prepared).await?;
        let id = PodName::new_run_id();
        let ledger = client.ledger()?;
        if !previous.is_later {
            ledger.check()?;
        }
        let ProviderConnection { provider, account, simulator, rehearsal_volume, container } =
            self.connect(client, &id, &prepared, &previous).await?;
        let (mut plan, balance) =
            self.ask_provider(client, &*provider, &mut prepared, &previous).await?;
        let PreviousRun { kept, series, is_later } = previous;
        if let Some((old, pod)) = &kept {
            reuse::check_fit(old, pod, &prepared.job)?;
            self.image.check_kept_pod(old)?;
            plan.candidates = vec![pod.candidate.clone()];
        } else if plan.candidates.is_empty()
            && !(prepared.job.wait_for_stock.is_some() && plan.is_out_of_stock())
        {
            return Err(plan.refusal());
        }

        let binaries = std::mem::take(&mut prepared.binaries);
        let mut run = Run {
            is_rehearsal: self.rehearse,
            simulated: self.rehearse,
            endpoint: account.endpoint,
            rehearsal_volume,
            rehearsal_image: kept.as_ref().and_then(|(old, _)| old.rehearsal_image.clone()),
            series,
            ..new_run(client, id, prepared, &*provider)?
        };
        let key = account.key;
        let workspace = client.workspace(&run);
        workspace.mask_secrets();
        let warnings =
            preflight::check(&run, &workspace, key.expose_secret(), &plan.candidates, balance)
                .await?;
        // After the search for the account's key, which must not be copied.
        uploads::freeze(client, &mut run.job)?;
        uploads::of_job(&client.home, &run.job)?;
        if !is_later {
            plan.notes.iter().for_each(|note| client.note(note));
            plan.warnings.iter().chain(&warnings).for_each(|warning| client.warn(warning));
        }
        // Last, so that nobody waits for a pull and is then refused.
        if let Some(container) = container {
            run.rehearsal_image = Some(container.prepare_image(client, &plan, is_later).await?);
        }
        Ok(Draft { run, plan, ledger, provider, key, binaries, kept, simulator })
    }

    fn check_this_machine(&self, job: &Job) -> Result<()> {
        if (self.rehearse || job.capabilities().shares_disk) && !IS_LIKE_A_POD {
            return Err(Failure::input(
                "--rehearse, --on local and --on slurm run the pod's agent on this machine, which must be Linux on x86-64",
                "use `gpudeploy plan`, or --on ssh://HOST with such a machine, or WSL",
            ));
        }
        Ok(())
    }

    /// For a rehearsal on a new pod, this starts the simulator.
    async fn connect(
        &self,
        client: &Client,
        id: &str,
        prepared: &Prepared,
        previous: &PreviousRun,
    ) -> Result<ProviderConnection> {
        let job = &prepared.job;
        if self.rehearse {
            rehearsal::simulator_of(&job.target.site)?;
        }
        let old = previous.kept.as_ref().map(|(old, _)| old);
        let mut rehearsal_volume = old.and_then(|old| old.rehearsal_volume.clone());
        let mut container = None;
        let mut simulator = None;
        let account = match old {
            _ if !self.rehearse => job.target.site.require_account()?,
            Some(old) => Account {
                endpoint: old.endpoint.clone(),
                key: client.workspace(old).simulator_key().into(),
            },
            None => {
                let stand_in =
                    |_| rehearsal::stand_in_volume(client, id, self.rehearse_volume.clone());
                rehearsal_volume = job.mount.as_ref().map(stand_in).transpose()?;
                container = self.image.container().await?;
                let started = rehearsal::start(
                    client,
                    id,
                    job,
                    rehearsal_volume.clone(),
                    container.as_ref(),
                    previous.is_later,
                )?;
                simulator.insert(started).account.clone()
            }
        };
        let provider = client.connect(&job.target, account.clone(), self.rehearse)?;
        Ok(ProviderConnection { provider, account, simulator, rehearsal_volume, container })
    }

    /// Returns the plan and the account's credit. The plan is empty for a run of a series that takes over a rented pod.
    async fn ask_provider(
        &self,
        client: &Client,
        provider: &dyn Provider,
        prepared: &mut Prepared,
        previous: &PreviousRun,
    ) -> Result<(Plan, Option<Usd>)> {
        let job = &mut prepared.job;
        if !job.capabilities().is_rented {
            return Ok((
                provider.plan(&job.wanted, &prepared.binaries, &client.catalog).await?,
                None,
            ));
        }
        // The earlier run has already asked the provider all of this, and the series shares one rate limit.
        if let Some((old, _)) = previous.kept.as_ref().filter(|_| previous.series.is_some()) {
            job.wanted.data_center.clone_from(&old.job.wanted.data_center);
            job.registry.clone_from(&old.job.registry);
            if let Some(offset) = old.clock_offset_ms {
                provider.clock().trust(offset);
            }
            return Ok((Plan::default(), None));
        }
        pin_to_volume(job, provider).await?;
        if let Some((login, registries)) =
            prepared.registry_auth.as_ref().zip(provider.registries()).filter(|_| !self.rehearse)
        {
            job.registry = Some(registries.find_login(login).await?);
        }
        let check_account = async {
            if previous.is_later {
                return None;
            }
            let balance = async { provider.billing()?.balance().await };
            tokio::join!(balance, client.warn_of_overdue_pods(provider)).0
        };
        let (plan, balance) = tokio::join!(
            provider.plan(&job.wanted, &prepared.binaries, &client.catalog),
            check_account
        );
        Ok((plan?, balance))
    }
}

impl Draft {
    pub fn takes_over_pod(&self) -> bool {
        self.kept.is_some()
    }

    /// Records the run and takes its lock. Nothing is rented until it is supervised.
    pub async fn launch(
        self,
        client: &Client,
        interrupts: &watch::Sender<Interrupts>,
    ) -> Result<Launched> {
        let Self { run, plan, ledger, provider, key, binaries, kept, simulator } = self;
        let token = kept
            .as_ref()
            .map_or_else(|| random_hex(32), |(old, _)| client.workspace(old).token().to_owned());
        Workspace::create(
            &client.home,
            &run.id,
            &token,
            run.is_rehearsal.then(|| key.expose_secret()),
        )?;
        let workspace = Arc::new(client.workspace(&run));
        let lock = workspace
            .try_lock()
            .ok_or("its file system has no locks")
            .or_fail("the run's folder cannot be locked", "set GPUDEPLOY_HOME to a local disk")?;
        workspace.keep_program(&binaries)?;
        ledger.put(&run)?;
        workspace.keep_debug_log();
        let mut handle = RunHandle::new(
            run,
            provider,
            ledger,
            client.catalog.clone(),
            workspace,
            client.reporter.clone(),
        );
        handle.interrupts = interrupts.clone();
        let taken = match &kept {
            Some((old, pod)) => reuse::take_over(&handle, old, pod).await,
            None => Ok(()),
        };
        let plan = match (taken, &kept) {
            (Err(failure), Some((old, _))) if failure.cause == Cause::StopTimeFixed => {
                handle.warn(&format!("{}; a new pod is rented in its place", failure.message));
                client.find(&old.id)?.handle.teardown().terminate_now().await;
                Ok(None)
            }
            (taken, _) => taken.map(|()| Some(plan)),
        };
        Ok(Launched { handle, plan, _lock: lock, _simulator: simulator })
    }
}

impl Launched {
    /// Takes the run to its end, or until it is detached.
    pub async fn supervise(&self, detach: bool) {
        match self.plan.clone() {
            Ok(plan) => supervise(&self.handle, Role::Start { plan, detach }).await,
            Err(failure) => self.handle.teardown().finish(Some(failure)).await,
        }
    }
}

fn new_run(
    client: &Client,
    id: String,
    prepared: Prepared,
    provider: &dyn Provider,
) -> Result<Run> {
    let Prepared { name, mut job, caps, into, .. } = prepared;
    job.on_pod.store = match (&job.bucket, &job.mount) {
        _ if job.on_pod.command.is_none() => None,
        (Some(_), _) => Some(StoreKind::Bucket),
        (None, Some(mount)) => {
            Some(StoreKind::Volume(format!("{}/{}", mount.path, storage::folder_on_volume(&id))))
        }
        // With its results on a disk that this machine sees, a finished job can free its node at once.
        (None, None) if job.capabilities().has_queue && job.capabilities().shares_disk => {
            let pods = job.target.site.backend.pods_folder(&client.home).unwrap_or_default();
            Some(StoreKind::Volume(
                pods.join(storage::folder_of_results(&id)).to_string_lossy().into_owned(),
            ))
        }
        (None, None) => None,
    };
    let outputs_dir = into.unwrap_or_else(|| PathBuf::from(RUNS_FOLDER).join(&id));
    Ok(Run {
        outputs_dir: std::path::absolute(outputs_dir).or_fail("--into", "name a folder")?,
        store_expires: job
            .bucket
            .as_deref()
            .map(|url| storage::bucket(url, &id))
            .transpose()?
            .and_then(|(_, expiry)| expiry),
        created_at: provider.clock().now(),
        clock_offset_ms: provider.clock().is_checked().then(|| provider.clock().offset_ms()),
        key_fingerprint: provider.key_fingerprint(),
        id,
        name,
        job,
        caps,
        ..Run::default()
    })
}
