//! Starts, opens and stops runs. A run is one job, and every pod that is rented for it.

pub mod bug_report;
mod client;
mod clouds;
pub mod collector;
pub mod dev;
pub mod edits;
pub mod extend;
mod handle;
pub mod inputs;
mod kept;
pub mod launch;
mod notify;
pub mod outputs;
pub mod planning;
pub mod preflight;
pub mod rehearsal;
mod request;
pub mod rerun;
pub mod resume;
pub mod reuse;
pub mod setup;
#[cfg(test)]
mod simulation;
pub mod storage;
pub mod supervisor;
pub mod teardown;
pub mod uploads;
pub mod viewer;
mod workspace;

pub use client::{Client, Opened};
pub use clouds::CloudAccount;
pub use handle::{ConnectedPod, Event, Interrupts, Local, Reporter, RunHandle};
pub use notify::SeriesEnd;
pub use request::JobRequest;
pub use supervisor::{Role, supervise};
pub use teardown::terminate_and_confirm;
pub use workspace::Workspace;
