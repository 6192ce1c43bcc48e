//! The simulator's `PATCH /v2/pods/ID`, and its `stopAt`.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::cloud::Cloud;
use super::create::Refusal;
use super::scenario::StopTime;
use crate::util::{Time, lock};

impl Cloud {
    pub(super) fn update(self: &Arc<Self>, id: &str, body: &Value) -> Result<(), Refusal> {
        let behaviour = lock(&self.account).scenario.stop_time;
        let stop_at =
            self.read_stop_time(body, behaviour)?.filter(|_| behaviour != StopTime::Fixed);
        for pod in lock(&self.fleet.pods).iter_mut().filter(|pod| pod.id == id) {
            pod.name = body["name"].as_str().unwrap_or(&pod.name).into();
            pod.stop_at = stop_at.or(pod.stop_at);
        }
        self.stop_when_due(id.into(), stop_at);
        let restarts = |field: &String| {
            field != "name" && (field != "stopAt" || behaviour == StopTime::RestartsWhenMoved)
        };
        if body.as_object().is_some_and(|fields| fields.keys().any(restarts)) {
            self.fleet.restart(id, true);
        }
        Ok(())
    }

    pub(super) fn read_stop_time(
        &self,
        body: &Value,
        behaviour: StopTime,
    ) -> Result<Option<Time>, Refusal> {
        let Some(text) = body["stopAt"].as_str() else { return Ok(None) };
        match Time::parse(text) {
            _ if behaviour == StopTime::Refused => Err((422, "unknown field: stopAt".into())),
            None => Err((422, "stopAt must be an RFC 3339 time with an offset".into())),
            Some(at) if at <= self.fleet.clock.now() => {
                Err((400, "stopAt must be in the future".into()))
            }
            at => Ok(at),
        }
    }

    /// Stops the pod at that time, unless its stop time has been moved by then.
    pub(super) fn stop_when_due(self: &Arc<Self>, id: String, stop_at: Option<Time>) {
        let scenario = &lock(&self.account).scenario;
        let Some(at) = stop_at.filter(|_| scenario.stop_time != StopTime::Ignored) else { return };
        let wait = at.since(self.fleet.clock.now()) + Duration::from_millis(scenario.stop_delay_ms);
        let cloud = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(wait).await;
            if cloud
                .fleet
                .find(&id)
                .is_some_and(|pod| pod.stop_at == stop_at && pod.ended_at.is_none())
            {
                cloud.fleet.end(&id, "stop-time", false);
            }
        });
    }
}
