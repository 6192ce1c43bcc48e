//! A client whose messages go to this process's terminal.

use std::ops::Deref;
use std::sync::Arc;

use super::ui::terminal::{Shown, Terminal};
use crate::catalog::Catalog;
use crate::run::Client;
use crate::util::{Home, Result};

/// What every command starts from: a [`Client`], and the terminal that it reports to.
#[derive(Clone)]
pub struct Context {
    client: Client,
    pub terminal: Arc<Terminal>,
}

impl Deref for Context {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Context {
    /// Without `needs_catalog`, a broken catalog override is ignored, so that it cannot block the commands that terminate pods.
    pub fn new(json: bool, needs_catalog: bool) -> Result<Self> {
        let home = Home::find()?;
        let catalog = Catalog::load(Some(&home.catalog))
            .or_else(|failure| if needs_catalog { Err(failure) } else { Catalog::load(None) })?;
        let terminal = Arc::new(Terminal::new(json, Shown::All));
        let client = Client {
            home,
            catalog: Arc::new(catalog),
            reporter: terminal.clone(),
            shared_rate_limit: None,
            unchecked: Arc::default(),
        };
        Ok(Self { client, terminal })
    }

    /// A copy that shows a run's stages, but not its job's output.
    pub fn without_job_output(&self) -> Self {
        self.showing(Shown::Steps)
    }

    /// A copy that shows this much of a run, all on stderr, so that stdout is left for the command's own result.
    pub fn showing(&self, shown: Shown) -> Self {
        let terminal = Arc::new(Terminal::new(true, shown));
        Self { client: Client { reporter: terminal.clone(), ..self.client.clone() }, terminal }
    }

    /// A copy for one of a sweep's processes, which shows only warnings and shares the sweep's rate limit.
    pub fn within_sweep(&self, sweep: &str) -> Self {
        let mut context = self.showing(Shown::Warnings);
        context.client.shared_rate_limit = Some(self.home.sweep_dir(sweep).join("calls"));
        context
    }
}
