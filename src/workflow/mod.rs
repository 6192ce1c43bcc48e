//! Workflows: several runs with one purpose.

pub mod choose;
pub mod migration;
pub mod selftest;
pub mod sweep;

use tokio::sync::watch;

use crate::run::Interrupts;
use crate::util::Result;

/// The two ways in which the user controls a workflow: agreeing to rent, and interrupting it.
pub struct UserControls<'a> {
    /// Called before the first pod is rented. If it fails, nothing is rented.
    pub confirm: Box<dyn Fn() -> Result<()> + 'a>,
    /// Starts to catch Ctrl-C. It is called after `confirm`, so that Ctrl-C at the question exits at once.
    pub listen_for_interrupts: fn() -> watch::Sender<Interrupts>,
}
