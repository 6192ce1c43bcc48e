//! The message that `--notify` sends. The pod sends it if it can, and otherwise this machine does.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use serde::{Deserialize, Serialize};

use super::{End, Ending};
use crate::util::http::{Http, Network, request};
use crate::util::{Time, Usd};

/// What the agent must know to write the notice.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NoticeFacts {
    pub name: Option<String>,
    pub simulated: bool,
    /// The run had cost this much at that time, and costs `rate` an hour since.
    pub cost: Usd,
    pub at: Time,
    pub rate: Usd,
}

/// The body of the POST. Slack and its like show `text`.
#[derive(Serialize)]
pub struct Notice {
    pub run: String,
    pub name: Option<String>,
    pub state: &'static str,
    pub exit_code: Option<i32>,
    pub cost_usd: Usd,
    pub simulated: bool,
    pub text: String,
}

impl Notice {
    /// `None` if the job may go on on another pod.
    pub fn of_job(run: &str, facts: &NoticeFacts, end: End) -> Option<Self> {
        let state = Some(end.state()).filter(|_| end.why != Ending::Restarted)?;
        let cost_usd = facts.cost + facts.rate.over(end.at.since(facts.at));
        let NoticeFacts { name, simulated, .. } = facts.clone();
        let detail = end
            .exit_code
            .filter(|_| state == "failed")
            .map(|code| format!("the job exited with code {code}"));
        Some(
            Self {
                run: run.into(),
                name,
                state,
                exit_code: end.exit_code,
                cost_usd,
                simulated,
                text: String::new(),
            }
            .described("run", detail),
        )
    }

    /// Fills in `text`. `kind` is `run`, `sweep` or the like.
    pub fn described(self, kind: &str, detail: Option<String>) -> Self {
        let name = self.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let detail = detail.map(|detail| format!(": {detail}")).unwrap_or_default();
        let (mark, verb) =
            if self.simulated { ("SIMULATED ", "would have cost") } else { ("", "has cost") };
        let text = format!(
            "{mark}gpudeploy {kind} {}{name} {}{detail}. It {verb} {}.",
            self.run, self.state, self.cost_usd
        );
        // In a chat, `<!channel>` in a name would call everyone.
        Self { text: text.replace('<', "‹").replace('>', "›"), ..self }
    }

    /// Tries up to three times within `limit`. The error does not name the address.
    pub async fn send(&self, url: &str, limit: Duration) -> Result<(), String> {
        let network = Network::new().map_err(|failure| failure.message)?;
        let post = || async {
            let headers = [("content-type", "application/json")];
            let post = request("POST", url, &headers, serde_json::json!(self).to_string())
                .map_err(|error| error.to_string())?;
            let status =
                network.send(post, limit).await.map_err(|error| error.to_string())?.status();
            if status.is_success() { Ok(()) } else { Err(format!("the server answered {status}")) }
        };
        let tries = post.retry(ConstantBuilder::new().with_delay(limit / 10).with_max_times(2));
        tokio::time::timeout(limit, tries)
            .await
            .unwrap_or_else(|_| Err("the server did not answer in time".into()))
    }
}
