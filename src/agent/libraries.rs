//! Puts the shared libraries that were sent with a job on its search path.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::environment::Environment;
use super::protocol::Job;

/// What the agent is told about a job's shared libraries.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Libraries {}

/// Called once, when the job's environment is put together.
pub fn extend_path(_environment: &mut Environment, _job: &Job, _root: &Path) {}

/// Called after uploads, `apt` and `setup`, just before the `program` stage looks at the files.
pub async fn choose(_environment: &Environment, _job: &Job, _root: &Path, _work: &Path) {}
