//! The stored records of runs and validations, and the sums and reports that are made from them.

pub mod advice;
pub mod budget;
pub mod costs;
mod database;
mod record;
pub mod report;
pub mod validation;

pub use budget::Caps;
pub use database::{Evidence, Ledger};
pub use record::{Attempt, Run, Series, State};
