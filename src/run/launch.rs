//! From a prepared job to a run in the ledger. Every command that rents goes through here.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::join_all;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::watch;

use super::outputs::RUNS_FOLDER;
use super::planning::{accounts_of, avoiding_bad_hosts, pin_to_volume};
use super::rehearsal::{self, Container, RehearsalImage};
use super::{
    Client, Interrupts, Local, Role, RunHandle, Workspace, inputs, preflight, reuse, storage,
    supervise, uploads,
};
use crate::cuda::Binary;
use crate::job::Job;
use crate::job::prepare::Prepared;
use crate::ledger::{Attempt, Ledger, Run, Series, StoredAccount};
use crate::protocol::StoreKind;
use crate::provider::rehearsal::Rehearsal;
use crate::provider::{Account, Member, PodName, Providers, Site};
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
    providers: Providers,
    key: SecretString,
    binaries: Vec<Binary>,
    kept: Option<(Run, Attempt)>,
    simulators: Vec<Rehearsal>,
}

/// A recorded run, which this process has the right to supervise.
pub struct Launched {
    pub handle: RunHandle,
    /// `None` if a new plan is needed.
    plan: Result<Option<Plan>>,
    _lock: std::fs::File,
    _simulators: Vec<Rehearsal>,
}

/// The accounts that a run's pods come from: real ones, or ones on simulators.
struct ProviderConnection {
    providers: Providers,
    /// The key of the first account. A rehearsal has one key for all its simulators.
    key: SecretString,
    simulators: Vec<Rehearsal>,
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
        let ProviderConnection { providers, key, simulators, rehearsal_volume, container } =
            self.connect(client, &id, &prepared, &previous).await?;
        let (mut plan, balances) =
            self.ask_providers(client, &providers, &mut prepared, &previous).await?;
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
            rehearsal_volume,
            rehearsal_image: kept.as_ref().and_then(|(old, _)| old.rehearsal_image.clone()),
            series,
            ..new_run(client, id, prepared, &providers)?
        };
        let workspace = client.workspace(&run);
        workspace.mask_secrets();
        let mut warnings = preflight::check(&run, &workspace, &plan.candidates, &balances).await?;
        warnings.extend(self.fix_uploads(client, &mut run.job, is_later).await?);
        if !is_later {
            plan.notes.iter().for_each(|note| client.note(note));
            plan.warnings.iter().chain(&warnings).for_each(|warning| client.warn(warning));
        }
        // Last, so that nobody waits for a pull and is then refused.
        if let Some(container) = container {
            run.rehearsal_image = Some(container.prepare_image(client, &plan, is_later).await?);
        }
        Ok(Draft { run, plan, ledger, providers, key, binaries, kept, simulators })
    }

    /// Fixes the job's uploads, or checks those that were fixed earlier. Returns warnings of the keys in them.
    async fn fix_uploads(
        &self,
        client: &Client,
        job: &mut Job,
        is_later: bool,
    ) -> Result<Vec<String>> {
        let was_fixed = job.upload_manifest.is_some();
        // A rehearsal's pod is on this machine.
        let keys = if self.rehearse { Vec::new() } else { job.target.guarded_keys() };
        uploads::freeze(client, job, &keys)?;
        if was_fixed {
            uploads::of_job(&client.home, job)?;
        }
        if self.rehearse || is_later {
            return Ok(Vec::new());
        }
        if was_fixed {
            uploads::keys::refuse_in_frozen(&client.home, job).await?;
        }
        uploads::keys::warnings(&client.home, job).await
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
        let mut simulators = Vec::new();
        let sites = job.target.sites().cloned();
        let accounts: Vec<(Site, Account)> = match old {
            _ if !self.rehearse => accounts_of(&job.target)?,
            Some(old) => {
                let key: SecretString = client.workspace(old).simulator_key().into();
                let account = |site: &Site| Account {
                    endpoint: old.account_at(site).endpoint,
                    key: key.clone(),
                };
                sites.map(|site| (site.clone(), account(&site))).collect()
            }
            None => {
                let stand_in =
                    |_| rehearsal::stand_in_volume(client, id, self.rehearse_volume.clone());
                rehearsal_volume = job.mount.as_ref().map(stand_in).transpose()?;
                container = self.image.container().await?;
                simulators = rehearsal::start(
                    client,
                    id,
                    job,
                    rehearsal_volume.clone(),
                    container.as_ref(),
                    previous.is_later,
                )?;
                sites.zip(simulators.iter().map(|simulator| simulator.account.clone())).collect()
            }
        };
        let key = accounts[0].1.key.clone();
        let providers = client.connect(&job.target, accounts, self.rehearse)?;
        Ok(ProviderConnection { providers, key, simulators, rehearsal_volume, container })
    }

    /// Returns the plan, and the credit of each account that shows it. The plan is empty for a run of a series that
    /// takes over a rented pod.
    async fn ask_providers(
        &self,
        client: &Client,
        providers: &Providers,
        prepared: &mut Prepared,
        previous: &PreviousRun,
    ) -> Result<(Plan, Vec<(Site, Usd)>)> {
        let job = &mut prepared.job;
        let is_rented = job.capabilities().is_rented;
        // The earlier run has already asked the provider all of this, and the series shares one rate limit.
        if let Some((old, _)) =
            previous.kept.as_ref().filter(|_| is_rented && previous.series.is_some())
        {
            job.wanted.data_center.clone_from(&old.job.wanted.data_center);
            job.registry.clone_from(&old.job.registry);
            job.other_registries.clone_from(&old.job.other_registries);
            if let Some(offset) = old.clock_offset_ms {
                providers.clock().trust(offset);
            }
            return Ok(Default::default());
        }
        pin_to_volume(job, providers.first()).await?;
        if let Some(login) = prepared.registry_auth.as_ref().filter(|_| !self.rehearse) {
            find_logins(job, login, providers).await?;
        }
        let check_accounts = async {
            if previous.is_later || !is_rented {
                return Vec::new();
            }
            let balance = async |Member { site, provider, .. }: &Member| {
                Some((site.clone(), provider.billing()?.balance().await?))
            };
            let balances = join_all(providers.members().iter().map(balance));
            tokio::join!(balances, client.check_accounts(providers))
                .0
                .into_iter()
                .flatten()
                .collect()
        };
        let wanted = avoiding_bad_hosts(&job.wanted, providers, client.ledger().ok().as_deref());
        let warn = |message: &str| client.warn(message);
        let (plan, balances) = tokio::join!(
            providers.plan(&wanted, &prepared.binaries, &client.catalog, &warn),
            check_accounts
        );
        Ok((plan?, balances))
    }
}

async fn find_logins(job: &mut Job, login: &str, providers: &Providers) -> Result<()> {
    for Member { site, provider, .. } in providers.members() {
        let Some(registries) = provider.registries() else { continue };
        let id = registries.find_login(login).await?;
        match *site == job.target.site {
            true => job.registry = Some(id),
            false => drop(job.other_registries.insert(site.to_string(), id)),
        }
    }
    Ok(())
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
        let Self { run, plan, ledger, providers, key, binaries, kept, simulators } = self;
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
            providers.into(),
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
        Ok(Launched { handle, plan, _lock: lock, _simulators: simulators })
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

fn new_run(client: &Client, id: String, prepared: Prepared, providers: &Providers) -> Result<Run> {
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
    let stored = |member: &Member| StoredAccount {
        endpoint: member.endpoint.clone(),
        key_fingerprint: member.provider.key_fingerprint(),
    };
    let StoredAccount { endpoint, key_fingerprint } = stored(&providers.members()[0]);
    let others =
        providers.members()[1..].iter().map(|member| (member.site.to_string(), stored(member)));
    Ok(Run {
        outputs_dir: std::path::absolute(outputs_dir).or_fail("--into", "name a folder")?,
        store_expires: job
            .bucket
            .as_deref()
            .map(|url| storage::bucket(url, &id))
            .transpose()?
            .and_then(|(_, expiry)| expiry),
        created_at: providers.clock().now(),
        clock_offset_ms: providers.clock().is_checked().then(|| providers.clock().offset_ms()),
        endpoint,
        key_fingerprint,
        other_accounts: others.collect(),
        id,
        name,
        job,
        caps,
        ..Run::default()
    })
}
