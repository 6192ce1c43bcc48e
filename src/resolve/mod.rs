//! Decides whether a program runs on a GPU and driver, and which offers to try. This module does no I/O.

mod binary;
pub mod builds;
mod candidate;
mod compatibility;
mod device;
mod fit;
mod image;
mod image_facts;
mod package;
mod pick;
mod plan;
#[cfg(test)]
mod plan_tests;
mod planner;
mod reason;
#[cfg(test)]
mod tests;
mod verdict;

pub use builds::{Package, judge_and_advise};
pub use candidate::{Candidate, ExpectedUse};
pub use compatibility::Compatibility;
pub use device::{Device, Host};
pub use image::{Needs, glibc_advice, has_library};
pub use image_facts::ImageFacts;
pub use pick::{Measured, Pick};
pub use plan::{Plan, PodRequirements, Rejected, plan};
pub use verdict::{Outcome, Verdict, judge};
