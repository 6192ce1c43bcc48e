//! What `choose` measured, for `plan` and `run` to order GPUs by.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::speeds::ANY_API;
use super::{Evidence, Ledger};
use crate::job::identity::Identity;
use crate::util::{Result, Time};

/// The latest result of `choose` for one program. Stored as JSON, so a field may be added but never renamed or removed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Choice {
    pub created_at: Time,
    pub simulated: bool,
    pub identity: Identity,
    pub gpu_count: u32,
    /// The trial was measured, and not the command.
    pub is_of_trial: bool,
    pub seconds: BTreeMap<String, f64>,
    /// The GPUs on which the job failed, though it worked on another.
    pub failed: Vec<String>,
}

fn key(identity: &Identity, gpu_count: u32, simulated: bool) -> String {
    format!("{} {} {gpu_count} {simulated}", identity.program, identity.image)
}

impl Ledger {
    pub fn put_choice(&self, choice: &Choice) -> Result<()> {
        let key = key(&choice.identity, choice.gpu_count, choice.simulated);
        self.note(
            ANY_API,
            Evidence::Choice(&key),
            &serde_json::json!(choice).to_string(),
            choice.created_at,
        )
    }

    /// A simulated one counts only for a rehearsal, and only if there is no real one.
    pub fn choice(
        &self,
        identity: &Identity,
        gpu_count: u32,
        is_rehearsal: bool,
    ) -> Option<Choice> {
        let stored = |simulated| {
            let (json, _) =
                self.recall(ANY_API, Evidence::Choice(&key(identity, gpu_count, simulated)))?;
            serde_json::from_str(&json).ok()
        };
        stored(false).or_else(|| stored(true).filter(|_| is_rehearsal))
    }
}
