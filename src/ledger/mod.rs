//! The stored records of runs and validations, and the sums and reports that are made from them.

pub mod advice;
mod attempt;
pub mod budget;
mod charges;
mod choice;
pub mod costs;
mod database;
mod record;
pub mod report;
mod speeds;
mod spot;
pub mod validation;

pub use crate::job::Caps;
#[cfg(test)]
pub use attempt::tests::candidate;
pub use attempt::{Attempt, KeepReason, PodState};
pub use choice::Choice;
pub use database::{Evidence, Ledger};
pub use record::{PodEvent, Run, Series, State, StoredAccount};
