//! The failed launches and the failed resources that the journal keeps.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{CreateRequest, Server};

pub const LONGEST_REASON: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailedLaunch {
    /// `None` if the cloud did not answer the request. That counts against the zone, and not against the machine.
    pub id: Option<String>,
    pub zone: String,
    /// The digest of the machine's shape.
    pub shape: String,
    pub reason: String,
    pub at: Timestamp,
}

impl FailedLaunch {
    pub fn of(server: &Server, at: Timestamp) -> Self {
        let reason = server.fault.as_deref().unwrap_or("it stopped before it published a host key");
        let (id, reason) = (Some(server.id.clone()), reason.chars().take(LONGEST_REASON).collect());
        Self { id, zone: server.zone.clone(), shape: server.tags.shape.clone(), reason, at }
    }

    pub fn unanswered(request: &CreateRequest, at: Timestamp) -> Self {
        Self { id: None, zone: request.zone.clone(), shape: request.tags.shape.clone(), reason: String::new(), at }
    }

    /// Keeps one unanswered request for each zone, as those are repeated for as long as an outage lasts.
    pub fn add_to(&self, failures: &mut Vec<Self>) {
        failures.retain(|it| it != self && (it.id.is_some() || it.zone != self.zone));
        failures.push(self.clone());
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailedResource {
    pub id: String,
    pub reason: String,
    /// When Orbiter saw that it had failed.
    pub at: Timestamp,
}
