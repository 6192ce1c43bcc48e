//! From a prepared job to a run in the ledger. `run`, `validate` and `sweep` all rent through here.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use tokio::sync::watch;

use super::{Interrupts, Local, Role, RunHandle, Workspace, preflight, reuse, storage, supervise};
use crate::cli::Context;
use crate::cli::commands::plan::pin_to_volume;
use crate::cli::rehearsal::{self, Container, ImageFlag};
use crate::cli::ui::conclusion::RUNS_FOLDER;
use crate::job::prepare::Prepared;
use crate::ledger::{Attempt, Ledger, Run, Series};
use crate::protocol::StoreKind;
use crate::provider::runpod::simulator::Rehearsal;
use crate::provider::runpod::{Account, Endpoint};
use crate::provider::self_hosted::{Own, Site, Terms};
use crate::provider::{PodName, Provider};
use crate::resolve::Plan;
use crate::util::Cause;
use crate::util::os::IS_LIKE_A_POD;
use crate::util::{Exit, Failure, OrFail, Result, Usd, random_hex};

#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("rehearsal").args(["rehearse", "rehearse_image"]).multiple(true)))]
pub struct LaunchArgs {
    /// Run against a simulator on this machine, for free. The command really runs here
    #[arg(
        long,
        default_value_if("rehearse_image", clap::builder::ArgPredicate::IsPresent, "true")
    )]
    pub rehearse: bool,
    #[command(flatten)]
    pub image: ImageFlag,
    /// The folder that stands in for --volume in a rehearsal [default: an empty one]
    #[arg(long, value_name = "DIR", requires = "rehearsal")]
    rehearse_volume: Option<PathBuf>,
    /// Do not ask before renting
    #[arg(long, short)]
    yes: bool,
}

/// What a run has to do with those before it.
#[derive(Default)]
pub struct PreviousRun {
    /// The pod to take over, and the run that has it.
    pub kept: Option<(Run, Attempt)>,
    pub series: Option<Series>,
    /// An earlier run of the series has checked the account, and said all that there is to say.
    pub is_later: bool,
}

/// A run that has passed every free check. Nothing is recorded or rented yet.
pub struct Draft {
    pub run: Run,
    pub plan: Plan,
    pub ledger: Arc<Ledger>,
    provider: Arc<dyn Provider>,
    key: SecretString,
    kept: Option<(Run, Attempt)>,
    simulator: Option<Rehearsal>,
}

/// A recorded run, which this process has the right to supervise.
pub struct Launched {
    pub handle: RunHandle,
    plan: Result<Plan>,
    _lock: std::fs::File,
    _simulator: Option<Rehearsal>,
}

/// Where a run's pods come from.
struct Venue {
    provider: Arc<dyn Provider>,
    account: Account,
    simulator: Option<Rehearsal>,
    rehearsal_volume: Option<PathBuf>,
    /// For a new pod of a rehearsal in a container.
    container: Option<Container>,
    /// Empty for a run of a series that takes over a pod.
    plan: Plan,
    balance: Option<Usd>,
}

impl LaunchArgs {
    pub fn new(rehearse: bool, image: ImageFlag, yes: bool) -> Self {
        Self { rehearse, image, rehearse_volume: None, yes }
    }

    pub async fn draft(
        &self,
        context: &Context,
        mut prepared: Prepared,
        previous: PreviousRun,
    ) -> Result<Draft> {
        let is_here = prepared.job.own.as_ref().is_some_and(Terms::is_here);
        if (self.rehearse || is_here) && !IS_LIKE_A_POD {
            return Err(Failure::input(
                "--rehearse, --on local and --on slurm run the pod's agent on this machine, which must be Linux on x86-64",
                "use `gpudeploy plan`, or --on ssh://HOST with such a machine, or WSL",
            ));
        }
        let (id, ledger) = (PodName::new_run_id(), context.ledger()?);
        if !previous.is_later {
            ledger.check()?;
        }
        let venue = match &prepared.job.own {
            Some(terms) => self.own_machine(context, terms, &prepared).await?,
            None => self.runpod(context, &id, &mut prepared, &previous).await?,
        };
        let (
            PreviousRun { kept, series, is_later },
            Venue { provider, account, simulator, rehearsal_volume, container, mut plan, balance },
        ) = (previous, venue);
        if let Some((old, pod)) = &kept {
            reuse::check_fit(old, pod, &prepared.job)?;
            self.image.check_kept_pod(old)?;
            plan.candidates = vec![pod.candidate.clone()];
        } else if plan.candidates.is_empty()
            && !(prepared.job.wait_for_stock.is_some() && plan.waits_on_stock())
        {
            return Err(plan.refusal());
        }

        let mut run = Run {
            is_rehearsal: self.rehearse,
            simulated: self.rehearse,
            endpoint: account.endpoint,
            rehearsal_volume,
            rehearsal_image: kept.as_ref().and_then(|(old, _)| old.rehearsal_image.clone()),
            series,
            ..new_run(context, id, prepared, &*provider)?
        };
        let workspace =
            Workspace::open(&context.home, &run, &context.catalog.prices.s3_data_centers);
        let warnings = preflight::check(
            &run,
            &workspace,
            account.key.expose_secret(),
            &plan.candidates,
            balance,
        )
        .await?;
        if !is_later {
            plan.notes.iter().for_each(|note| context.terminal.line(&format!("note: {note}")));
            plan.warnings
                .iter()
                .chain(&warnings)
                .for_each(|warning| context.terminal.warn(warning));
        }
        // Last, so that nobody waits for a pull and is then refused.
        if let Some(container) = container {
            run.rehearsal_image = Some(container.prepare_image(context, &plan, is_later).await?);
        }
        Ok(Draft { run, plan, ledger, provider, key: account.key, kept, simulator })
    }

    async fn own_machine(
        &self,
        context: &Context,
        terms: &Terms,
        prepared: &Prepared,
    ) -> Result<Venue> {
        if self.rehearse {
            return Err(Failure::input(
                format!("--rehearse simulates Runpod, and not {}", terms.site),
                "leave it out; --force-cpu runs without a GPU",
            ));
        }
        let provider = Arc::new(Own::new(terms, &context.home));
        let plan =
            provider.plan(&prepared.job.wanted, &prepared.binaries, &context.catalog).await?;
        let account = Account {
            endpoint: Endpoint { api: terms.site.to_string(), ..Endpoint::default() },
            key: SecretString::default(),
        };
        Ok(Venue {
            provider,
            account,
            simulator: None,
            rehearsal_volume: None,
            container: None,
            plan,
            balance: None,
        })
    }

    async fn runpod(
        &self,
        context: &Context,
        id: &str,
        prepared: &mut Prepared,
        previous: &PreviousRun,
    ) -> Result<Venue> {
        let old = previous.kept.as_ref().map(|(old, _)| old);
        let mut rehearsal_volume = old.and_then(|old| old.rehearsal_volume.clone());
        let mut container = None;
        let (account, simulator) = match old {
            _ if !self.rehearse => (Account::require()?, None),
            Some(old) => {
                let key = Workspace::open(&context.home, old, &[]).simulator_key().into();
                (Account { endpoint: old.endpoint.clone(), key }, None)
            }
            None => {
                let stand_in =
                    |_| rehearsal::stand_in_volume(context, id, self.rehearse_volume.clone());
                rehearsal_volume = prepared.job.mount.as_ref().map(stand_in).transpose()?;
                container = self.image.container().await?;
                let simulator = rehearsal::start(
                    context,
                    id,
                    &prepared.job,
                    rehearsal_volume.clone(),
                    container.as_ref(),
                    previous.is_later,
                )?;
                (simulator.account.clone(), Some(simulator))
            }
        };
        let runpod = context.runpod(account.clone(), self.rehearse)?;
        let venue = Venue {
            provider: runpod.clone(),
            account,
            simulator,
            rehearsal_volume,
            container,
            plan: Plan::default(),
            balance: None,
        };
        // Within a series, all that Runpod could tell is known, and its calls are rationed.
        if let Some(old) = old.filter(|_| previous.series.is_some()) {
            (prepared.job.wanted.data_center, prepared.job.registry) =
                (old.job.wanted.data_center.clone(), old.job.registry.clone());
            old.clock_offset_ms.inspect(|offset| runpod.clock().trust(*offset));
            return Ok(venue);
        }
        pin_to_volume(prepared, &runpod).await?;
        if let Some(login) = prepared.registry_auth.as_ref().filter(|_| !self.rehearse) {
            prepared.job.registry = Some(runpod.find_registry(login).await?);
        }
        let check_account = async {
            if previous.is_later {
                None
            } else {
                tokio::join!(runpod.balance(), context.warn_of_strays(&*runpod)).0
            }
        };
        let (plan, balance) = tokio::join!(
            runpod.plan(&prepared.job.wanted, &prepared.binaries, &context.catalog),
            check_account
        );
        Ok(Venue { plan: plan?, balance, ..venue })
    }

    pub fn confirm(&self) -> Result<()> {
        if self.yes || self.rehearse { Ok(()) } else { ask() }
    }
}

impl Draft {
    pub fn account(&self) -> Account {
        Account { endpoint: self.run.endpoint.clone(), key: self.key.clone() }
    }

    pub async fn launch(
        self,
        context: &Context,
        interrupts: &watch::Sender<Interrupts>,
    ) -> Result<Launched> {
        let Self { run, plan, ledger, provider, key, kept, simulator } = self;
        let token = kept.as_ref().map_or_else(
            || random_hex(32),
            |(old, _)| Workspace::open(&context.home, old, &[]).token().to_owned(),
        );
        Workspace::create(
            &context.home,
            &run.id,
            &token,
            run.is_rehearsal.then(|| key.expose_secret()),
        )?;
        let workspace =
            Arc::new(Workspace::open(&context.home, &run, &context.catalog.prices.s3_data_centers));
        let lock = workspace
            .try_lock()
            .ok_or("its file system has no locks")
            .or_fail("the run's folder cannot be locked", "set GPUDEPLOY_HOME to a local disk")?;
        ledger.put(&run)?;
        let mut handle = RunHandle::new(
            run,
            provider,
            ledger,
            context.catalog.clone(),
            workspace,
            context.terminal.clone(),
        );
        handle.interrupts = interrupts.clone();
        let taken = match &kept {
            Some((old, pod)) => reuse::take_over(&handle, old, pod).await,
            None => Ok(()),
        };
        Ok(Launched { handle, plan: taken.map(|()| plan), _lock: lock, _simulator: simulator })
    }
}

impl Launched {
    /// Takes the run to its end, or until it is detached.
    pub async fn supervise(&self, detach: bool) {
        match self.plan.clone() {
            Ok(plan) => supervise(&self.handle, Role::Start { plan: Some(plan), detach }).await,
            Err(failure) => self.handle.finish(Some(failure)).await,
        }
    }
}

fn new_run(
    context: &Context,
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
        // With its results on a disk that this machine sees, a finished job need not hold its node.
        (None, None) => job.own.as_ref().filter(|terms| terms.site == Site::Slurm).map(|terms| {
            StoreKind::Volume(
                terms
                    .folder(&context.home)
                    .join(storage::folder_of_results(&id))
                    .to_string_lossy()
                    .into_owned(),
            )
        }),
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

fn ask() -> Result<()> {
    if !(std::io::stdin().is_terminal() && std::io::stderr().is_terminal()) {
        return Ok(());
    }
    let mut answer = String::new();
    let _ = console::Term::stderr()
        .write_str("Rent it? [y/N] ")
        .and_then(|()| std::io::stdin().read_line(&mut answer));
    let declined = || {
        Failure::new(
            Exit::Interrupted,
            Cause::Declined,
            "nothing was rented",
            "answer y, or pass --yes",
        )
    };
    ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()).then_some(()).ok_or_else(declined)
}
