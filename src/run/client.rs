//! The client: opens the ledger, connects to providers, and opens runs.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::join_all;

use super::teardown::gc;
use super::{Event, Reporter, Role, RunHandle, Workspace, supervise};
use crate::catalog::Catalog;
use crate::cuda::Binary;
use crate::inspect;
use crate::job::libraries;
use crate::job::software::Survey;
use crate::ledger::{Attempt, Ledger, Run, State};
use crate::provider::{Account, Connection, Member, Pod, Provider, Providers, Site, Target};
use crate::util::time::secs;
use crate::util::{Clock, Failure, Home, Result};

/// The starting point of every command and workflow. It prints nothing itself: messages go to `reporter`.
#[derive(Clone)]
pub struct Client {
    pub home: Home,
    pub catalog: Arc<Catalog>,
    pub reporter: Arc<dyn Reporter>,
    /// Within a sweep, the file through which its processes share the provider's rate limit.
    pub shared_rate_limit: Option<PathBuf>,
    /// The clouds whose accounts this command has failed to look at, with only a warning.
    pub unchecked: Arc<std::sync::Mutex<Vec<Site>>>,
}

/// A run from the ledger, ready to be acted on.
pub struct Opened {
    pub handle: RunHandle,
    pub workspace: Arc<Workspace>,
    /// The run's cloud, if this shell has no key for it.
    lacks_key_of: Option<Site>,
}

impl Client {
    pub fn say(&self, message: &str) {
        self.reporter.report(Event::Message(message));
    }

    pub fn note(&self, message: &str) {
        self.say(&format!("note: {message}"));
    }

    pub fn warn(&self, message: &str) {
        self.reporter.log_and_warn(message);
    }

    /// Inspects the files, and then the libraries that would be uploaded with them.
    pub fn inspect(&self, paths: &[PathBuf]) -> Result<Vec<Binary>> {
        let files = paths.iter().map(|path| inspect::all(path, Some(&self.home.cache)));
        let mut files = files.collect::<Result<Vec<_>>>()?.concat();
        let (libraries, warnings) = libraries::of_files(&files, &self.catalog)?;
        warnings.iter().for_each(|warning| self.warn(warning));
        files.extend(libraries);
        Ok(files)
    }

    /// Runs `work` with a [`Survey`], which can look into images and package indexes.
    pub async fn survey<T>(
        &self,
        deep: bool,
        offline: bool,
        work: impl AsyncFnOnce(Survey) -> T,
    ) -> T {
        let note = &|text: &str| self.note(text);
        let warn = &|text: &str| self.warn(text);
        work(Survey { home: &self.home, catalog: &self.catalog, deep, offline, note, warn }).await
    }

    pub fn ledger(&self) -> Result<Arc<Ledger>> {
        Ledger::open(&self.home).map(Arc::new)
    }

    pub fn workspace(&self, run: &Run) -> Workspace {
        Workspace::open(&self.home, run, self.catalog.clone())
    }

    /// Connects to each of these sites of the target, with its account.
    pub fn connect(
        &self,
        target: &Target,
        accounts: Vec<(Site, Account)>,
        is_rehearsal: bool,
    ) -> Result<Providers> {
        let clock = Clock::system();
        let connect = |(site, account): (Site, Account)| {
            let endpoint = account.endpoint.clone();
            let provider = site.connect(Connection {
                target,
                account,
                home: &self.home,
                clock: clock.clone(),
                is_rehearsal,
                shared_rate_limit: self.shared_rate_limit.as_deref(),
            })?;
            Ok(Member { site, endpoint, provider })
        };
        accounts.into_iter().map(connect).collect::<Result<_>>().map(Providers::new)
    }

    /// Warns of our overdue pods on each of these accounts. A cloud that is slow to list them holds nothing up for long.
    pub async fn check_accounts(&self, providers: &Providers) {
        let check = |member| tokio::time::timeout(secs(5), self.warn_of_overdue_pods(member));
        join_all(providers.members().iter().map(|member| check(&*member.provider))).await;
    }

    /// Warns of our overdue pods on this account. Returns all its pods.
    pub async fn warn_of_overdue_pods(&self, provider: &dyn Provider) -> Result<Vec<Pod>> {
        let pods = provider.list().await?;
        for (pod, overdue) in gc::overdue_pods(provider, &pods).await {
            let rate =
                pod.usd_per_hour.map(|rate| format!(", billing {rate}/h")).unwrap_or_default();
            self.warn(&format!(
                "pod {} is overdue{rate}: {}. `gpudeploy gc` terminates it",
                pod.id,
                overdue.words()
            ));
        }
        Ok(pods)
    }

    /// Opens a run by its id, a unique prefix, its name or `last`.
    pub fn find(&self, wanted: &str) -> Result<Opened> {
        let ledger = self.ledger()?;
        self.open(ledger.find(wanted)?, ledger)
    }

    /// Like [`Self::find`], and also warns of overdue pods if the run is still open on a cloud.
    pub async fn find_and_check_account(&self, wanted: &str) -> Result<Opened> {
        let opened = self.find(wanted)?;
        let run = opened.handle.run();
        if opened.has_key() && run.is_open() && run.job.capabilities().is_rented {
            self.check_accounts(&opened.handle.providers).await;
        }
        Ok(opened)
    }

    /// Terminates a pod that waits for the next run of its series, when there will be none.
    pub async fn terminate_spare_pod(&self, run: &str) {
        if let Ok(opened) = self.find(run)
            && opened.handle.run().attempts.iter().any(Attempt::is_spare)
        {
            opened.handle.teardown().terminate_now().await;
        }
    }

    /// Opens a run. This works without a key as far as it can: logs and outputs need none.
    pub fn open(&self, run: Run, ledger: Arc<Ledger>) -> Result<Opened> {
        let workspace = Arc::new(self.workspace(&run));
        let mut accounts = Vec::new();
        let mut keyless = Vec::new();
        for site in run.job.target.sites() {
            let endpoint = run.account_at(site).endpoint;
            let key = if run.is_rehearsal {
                Some(workspace.simulator_key().into())
            } else {
                // Never send the key to an address that only the ledger names, and this shell does not.
                let account =
                    site.find_account()?.filter(|account| account.endpoint.api == endpoint.api);
                account.map(|account| account.key)
            };
            keyless.extend(key.is_none().then(|| site.clone()));
            accounts.push((site.clone(), Account { endpoint, key: key.unwrap_or_default() }));
        }
        let providers = self.connect(&run.job.target, accounts, run.is_rehearsal)?;
        workspace.keep_debug_log();
        let has_other_key = |Member { site, provider, .. }: &Member| {
            !keyless.contains(site)
                && provider.key_fingerprint() != run.account_at(site).key_fingerprint
        };
        if run.is_open() && providers.members().iter().any(has_other_key) {
            self.warn(&format!("run {} was started with another key; if that was another account, its pod cannot be seen from here", run.id));
        }
        // One cloud's key is enough while the run has no pod on another.
        if keyless.len() < providers.members().len() {
            keyless.retain(|site| {
                run.attempts
                    .iter()
                    .any(|attempt| attempt.is_open() && run.site_of(attempt.number) == site)
            });
        }
        let handle = RunHandle::new(
            run,
            providers.into(),
            ledger,
            self.catalog.clone(),
            workspace.clone(),
            self.reporter.clone(),
        );
        Ok(Opened { handle, workspace, lacks_key_of: keyless.into_iter().next() })
    }
}

impl Opened {
    pub fn has_key(&self) -> bool {
        self.lacks_key_of.is_none()
    }

    pub fn require_key(&self) -> Result<()> {
        let Some(site) = &self.lacks_key_of else { return Ok(()) };
        let api = self.handle.run().account_at(site).endpoint.api;
        match site.cloud() {
            Some(cloud) if site.backend.endpoint(site)?.api != api => Err(Failure::input(
                format!("the run was started against {api}"),
                format!("set {} to that", cloud.url_variable),
            )),
            _ => site.require_account().map(drop),
        }
    }

    /// Starts a new guardian if the run has lost its own, as after a restart of this machine.
    pub fn restart_guardian(&self) {
        if self.has_key() && self.handle.run().is_open() {
            let _ = self.workspace.spawn_guardian(false);
        }
    }

    /// Returns once the run is over. If no other process supervises it, or that process dies, this one does.
    pub async fn wait_until_over(&self) {
        let handle = &self.handle;
        let _lock = tokio::select! {
            biased;
            () = handle.viewer().settled() => return,
            lock = self.workspace.lock() => lock,
        };
        self.restart_guardian();
        match handle.refresh().state {
            State::Running => supervise(handle, Role::TakeOver { may_rent: true }).await,
            _ => handle.teardown().finish(handle.run().failure.clone()).await,
        }
    }
}
