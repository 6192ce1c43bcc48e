//! What every command starts from, and how it reaches Runpod and a run.

use std::sync::Arc;

use super::ui::terminal::{Shown, Terminal};
use crate::catalog::Catalog;
use crate::cuda::Binary;
use crate::inspect;
use crate::job::identity::Identity;
use crate::job::libraries;
use crate::job::prepare::Prepared;
use crate::job::software::Survey;
use crate::ledger::{Ledger, Run};
use crate::provider::runpod::simulator::ToRehearsal;
use crate::provider::runpod::{
    Account, Endpoint, RateLimited, Runpod, SharedRateLimiter, URL_VARIABLE,
};
use crate::provider::self_hosted::Own;
use crate::provider::{Pod, Provider};
use crate::run::teardown::gc;
use crate::run::{RunHandle, Workspace};
use crate::util::http::{Http, Network};
use crate::util::{Clock, Failure, Home, Result};
use crate::workflow::migration::evidence;

#[derive(Clone)]
pub struct Context {
    pub home: Home,
    pub catalog: Arc<Catalog>,
    pub terminal: Arc<Terminal>,
    /// Of calls to Runpod, within a sweep.
    pub rate_limiter: Option<SharedRateLimiter>,
}

/// A run, ready to be acted on.
pub struct Opened {
    pub handle: RunHandle,
    pub workspace: Arc<Workspace>,
    pub has_key: bool,
}

impl Context {
    /// A broken catalog override must not stand in the way of the commands that end pods.
    pub fn new(json: bool, needs_catalog: bool) -> Result<Self> {
        let home = Home::find()?;
        let catalog = Catalog::load(Some(&home.catalog))
            .or_else(|failure| if needs_catalog { Err(failure) } else { Catalog::load(None) })?;
        Ok(Self {
            home,
            catalog: Arc::new(catalog),
            terminal: Arc::new(Terminal::new(json, Shown::All)),
            rate_limiter: None,
        })
    }

    /// The files, and after them the libraries that would go to a pod with them.
    pub fn inspect(&self, paths: &[std::path::PathBuf]) -> Result<Vec<Binary>> {
        let files = paths.iter().map(|path| inspect::all(path, Some(&self.home.cache)));
        let mut files = files.collect::<Result<Vec<_>>>()?.concat();
        let (libraries, warnings) = libraries::of_files(&files, &self.catalog)?;
        warnings.iter().for_each(|warning| self.terminal.warn(warning));
        files.extend(libraries);
        Ok(files)
    }

    pub async fn survey<T>(
        &self,
        deep: bool,
        offline: bool,
        work: impl AsyncFnOnce(Survey) -> T,
    ) -> T {
        let (note, warn) = (
            |text: &str| self.terminal.line(&format!("note: {text}")),
            |text: &str| self.terminal.warn(text),
        );
        work(Survey {
            home: &self.home,
            catalog: &self.catalog,
            deep,
            offline,
            note: &note,
            warn: &warn,
        })
        .await
    }

    pub fn ledger(&self) -> Result<Arc<Ledger>> {
        Ledger::open(&self.home).map(Arc::new)
    }

    pub fn runpod(&self, account: Account, is_rehearsal: bool) -> Result<Arc<Runpod>> {
        let http: Arc<dyn Http> = if is_rehearsal {
            Arc::new(ToRehearsal(Network::loopback()?))
        } else {
            Arc::new(Network::new()?)
        };
        let http = self
            .rate_limiter
            .clone()
            .map_or(http.clone(), |rate_limiter| Arc::new(RateLimited(http, rate_limiter)));
        Ok(Arc::new(Runpod::new(http, account, Clock::system())))
    }

    /// Returns the account's pods, if they could be listed.
    pub async fn warn_of_strays(&self, provider: &dyn Provider) -> Option<Vec<Pod>> {
        let pods = provider.pods().await.ok()?;
        for (pod, overdue) in gc::strays(provider, &pods).await {
            let rate =
                pod.usd_per_hour.map(|rate| format!(", billing {rate}/h")).unwrap_or_default();
            self.terminal.warn(&format!(
                "pod {} is a stray{rate}: {}. `gpudeploy gc` ends it",
                pod.id,
                overdue.words()
            ));
        }
        Some(pods)
    }

    pub fn find(&self, wanted: &str) -> Result<Opened> {
        let ledger = self.ledger()?;
        self.open(ledger.find(wanted)?, ledger)
    }

    /// As [`Self::find`], with a warning of strays if the run still has to do with Runpod.
    pub async fn visit(&self, wanted: &str) -> Result<Opened> {
        let opened = self.find(wanted)?;
        if opened.has_key && opened.handle.run().is_open() && opened.handle.run().job.own.is_none()
        {
            let _ = tokio::time::timeout(
                crate::util::time::secs(5),
                self.warn_of_strays(&*opened.handle.provider),
            )
            .await;
        }
        Ok(opened)
    }

    pub fn without_job_output(&self) -> Self {
        self.showing(Shown::Steps)
    }

    /// Keeps stdout for the command's own result.
    pub fn showing(&self, shown: Shown) -> Self {
        Self { terminal: Arc::new(Terminal::new(true, shown)), ..self.clone() }
    }

    pub fn within_sweep(&self, sweep: &str) -> Self {
        Self {
            rate_limiter: Some(SharedRateLimiter(self.home.sweep_dir(sweep).join("calls"))),
            ..self.showing(Shown::Warnings)
        }
    }

    /// Works out the job's identity, and adds what its validations found to what it wants.
    pub fn consult_ledger(&self, prepared: &mut Prepared, is_rehearsal: bool) -> Result<()> {
        let job = &mut prepared.job;
        job.identity = Identity::of(job)?;
        let ledger = Ledger::exists(&self.home).then(|| self.ledger()).transpose()?;
        let validations =
            ledger.as_ref().map(|ledger| ledger.validations()).transpose()?.unwrap_or_default();
        let earlier = match ledger.zip(job.file.as_ref()).filter(|_| prepared.requires_validation) {
            Some((ledger, file)) => ledger.runs_where("$.job.file", &file.to_string_lossy())?,
            None => Vec::new(),
        };
        job.wanted.measured = evidence::measured(
            job,
            &validations,
            prepared.requires_validation.then_some(&earlier),
            is_rehearsal,
        );
        Ok(())
    }

    /// Ends a pod that waits for the next run of its series, when there will be none.
    pub async fn end_spare(&self, run: &str) {
        if let Ok(opened) = self.find(run)
            && opened
                .handle
                .run()
                .attempts
                .iter()
                .any(|attempt| attempt.is_live() && attempt.spare_until.is_some())
        {
            opened.handle.end_now().await;
        }
    }

    /// Works without a key as far as it can: logs and outputs need none.
    pub fn open(&self, run: Run, ledger: Arc<Ledger>) -> Result<Opened> {
        let workspace =
            Arc::new(Workspace::open(&self.home, &run, &self.catalog.prices.s3_data_centers));
        if let Some(terms) = &run.job.own {
            let provider = Arc::new(Own::new(terms, &self.home));
            let handle = RunHandle::new(
                run,
                provider,
                ledger,
                self.catalog.clone(),
                workspace.clone(),
                self.terminal.clone(),
            );
            return Ok(Opened { handle, workspace, has_key: true });
        }
        let key = if run.is_rehearsal {
            Some(workspace.simulator_key().into())
        } else {
            // The key goes only to the address that this shell names, whatever the ledger says.
            Account::find()?
                .filter(|account| account.endpoint.api == run.endpoint.api)
                .map(|account| account.key)
        };
        let has_key = key.is_some();
        let runpod = self.runpod(
            Account { endpoint: run.endpoint.clone(), key: key.unwrap_or_default() },
            run.is_rehearsal,
        )?;
        if has_key && run.is_open() && runpod.account().fingerprint() != run.key_fingerprint {
            self.terminal.warn(&format!("run {} was started with another key; if that was another account, its pod cannot be seen from here", run.id));
        }
        let handle = RunHandle::new(
            run,
            runpod,
            ledger,
            self.catalog.clone(),
            workspace.clone(),
            self.terminal.clone(),
        );
        Ok(Opened { handle, workspace, has_key })
    }
}

impl Opened {
    pub fn require_key(&self) -> Result<()> {
        let api = self.handle.run().endpoint.api.clone();
        match self.has_key {
            true => Ok(()),
            false if Endpoint::from_env()?.api != api => Err(Failure::input(
                format!("the run was started against {api}"),
                format!("set {URL_VARIABLE} to that"),
            )),
            false => Account::require().map(drop),
        }
    }

    /// Gives a run that has lost its guardian, as after a restart of this machine, a new one.
    pub fn revive_guardian(&self) {
        if self.has_key && self.handle.run().is_open() {
            let _ = self.workspace.spawn_guardian(false);
        }
    }
}
