//! The simulated Vast account.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::documents::error;
use super::scenario::{Quirk, Scenario, SimOffer, listed_offers};
use crate::provider::rehearsal::{Fleet, SimPod, SimulatedApi, json_reply};
use crate::util::http::{Request, Response};
use crate::util::{Time, lock};

pub const FIRST_OFFER: u64 = 1001;

/// Opens a new public port.
pub type OpenPort = Box<dyn Fn(&Arc<Cloud>) -> Option<SocketAddr> + Send + Sync>;

/// What Vast knows of a pod, besides what every simulator does.
#[derive(Clone)]
pub struct Rental {
    pub offer_id: u64,
    pub offer: SimOffer,
    pub is_bid: bool,
    pub socket: Option<SocketAddr>,
}

/// The state of the simulated account, besides its pods.
#[derive(Default)]
pub struct Account {
    pub scenario: Scenario,
    pub rentals: HashMap<String, Rental>,
    /// The times of the latest calls, for each key and kind of call.
    pub(super) calls: HashMap<(String, usize), VecDeque<Time>>,
    /// Each copy of a log that was asked for: when it is ready, its pod, and its text.
    pub(super) logs: Vec<(Time, String, String)>,
}

/// The simulated Vast: its API and its hosts.
pub struct Cloud {
    pub fleet: Arc<Fleet>,
    pub account: Mutex<Account>,
    pub(super) api: String,
    open_port: OpenPort,
}

#[async_trait]
impl SimulatedApi for Cloud {
    fn fleet(&self) -> &Arc<Fleet> {
        &self.fleet
    }

    async fn route(self: Arc<Self>, request: Request) -> Response {
        self.answer(&request)
    }

    fn problem(&self, status: u16, detail: &str) -> Response {
        error(status, "simulated", detail)
    }

    fn unproven_refusal(&self) -> Response {
        json_reply(
            200,
            &serde_json::json!({ "success": false, "msg": "the instance could not be scheduled" }),
        )
    }

    fn is_journaled(&self, _: &Request) -> bool {
        lock(&self.account).scenario.journal
    }
}

impl Cloud {
    /// `api` is its own address.
    pub fn new(
        mut scenario: Scenario,
        fleet: Arc<Fleet>,
        api: &str,
        open_port: OpenPort,
    ) -> Arc<Self> {
        scenario.offers.get_or_insert_with(|| listed_offers(1, None));
        let account = Mutex::new(Account { scenario, ..Account::default() });
        Arc::new(Self { fleet, account, api: api.into(), open_port })
    }

    /// The offers that nobody is renting, with their ids.
    pub(super) fn free_offers(&self) -> Vec<(u64, SimOffer)> {
        let account = lock(&self.account);
        let pods = lock(&self.fleet.pods);
        let in_use = pods.iter().filter(|pod| !pod.is_deleted && !pod.is_parked);
        let rented: Vec<u64> =
            in_use.filter_map(|pod| Some(account.rentals.get(&pod.id)?.offer_id)).collect();
        let all = (FIRST_OFFER..).zip(account.scenario.offers.iter().flatten().cloned());
        all.filter(|(id, _)| !rented.contains(id)).collect()
    }

    /// The pods that the API shows, oldest first.
    pub(super) fn visible_pods(&self) -> Vec<(SimPod, Rental)> {
        let account = lock(&self.account);
        let shown_before = Time(self.fleet.clock.now().0 - account.scenario.hidden_ms as i64);
        let pods = lock(&self.fleet.pods);
        let visible = pods.iter().filter(|pod| !pod.is_deleted && pod.created_at <= shown_before);
        visible
            .filter_map(|pod| Some((pod.clone(), account.rentals.get(&pod.id)?.clone())))
            .collect()
    }

    /// Gives a pod a new public port. The old one then leads nowhere, or to a stranger.
    pub fn change_address(self: &Arc<Self>, id: &str) {
        let socket = (self.open_port)(self);
        if let Some(rental) = lock(&self.account).rentals.get_mut(id) {
            rental.socket = socket;
        }
    }

    /// The pod to which this public port now leads.
    pub fn pod_at(&self, socket: SocketAddr) -> Option<String> {
        let is_open = |rental: &Rental| {
            rental.socket == Some(socket) && rental.offer.quirk != Quirk::ClosedPort
        };
        lock(&self.account)
            .rentals
            .iter()
            .find(|(_, rental)| is_open(rental))
            .map(|(id, _)| id.clone())
    }
}
