//! What the clouds share: one spec, one planner, one journal and one HTTP client, over a thin [`CloudDriver`] each.
//!
//! Only resources with the orb's and the provider's tags are listed or changed. A listing is partial only in an outage of
//! a zone, and then says so.

mod account;
mod ensure;
mod failures;
mod faults;
mod health;
pub mod http;
mod ingress;
mod journal;
mod launches;
mod listing;
mod needs;
mod nodes;
mod observe;
mod observed;
mod plan;
mod refusal;
mod resources;
mod review;
mod scope;
mod spec;
mod tags;
mod template;
#[cfg(test)]
mod tests;
mod withdrawal;
mod zones;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use async_trait::async_trait;
use orbiter_engine::kind::Provider;
use orbiter_engine::model::CloudInstance;
use orbiter_engine::names::Name;
use orbiter_engine::tree::Adapt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::http::CloudResult;

pub use needs::{CloudNeeds, Listener};
pub use resources::{
    CloudResource, CloudResources, Layout, MAIN, References, ResourceKey, ResourceKind, TargetHealth, Tier,
};
pub use scope::{TagChange, TagScope, Tagged, Tags, digest};
pub use spec::{CloudBalancerSpec, CloudProfile, CloudSpec, Credentials, MachineShape, Region, TagRules};
pub use tags::made_for;

pub fn adapt(adapt: &mut Adapt<'_>, profile: &CloudProfile) -> Option<Arc<dyn Provider>> {
    Some(Arc::new(observe::CloudProvider::new(spec::read(adapt, profile)?)))
}

/// The calls to one cloud's API. All decisions are the planner's.
#[async_trait]
pub trait CloudDriver: Send + Sync {
    /// Adds the resources that meet the needs to `layout`, without I/O.
    fn lay_out(&self, scope: &TagScope, needs: &CloudNeeds, layout: &mut Layout<'_>);

    /// `known` has the zone of each machine that is known to have existed, by its id.
    async fn servers(&self, scope: &TagScope, known: &BTreeMap<String, String>) -> CloudResult<Listed<Server>>;

    /// The machine's `providerID`, and its Node's name if the cloud's controllers need a certain one.
    fn instance(&self, server: &Server) -> CloudInstance;

    /// The public host keys that the machine has published so far, one on a line.
    async fn host_keys(&self, server: &Server) -> CloudResult<String>;

    /// Returns the new machine's id, if [`Self::servers`] needs it to find the machine during an outage.
    async fn launch(
        &self,
        scope: &TagScope,
        request: &CreateRequest,
        found: &CloudResources,
    ) -> CloudResult<Option<String>>;

    async fn start(&self, server: &Server) -> CloudResult<()>;

    async fn terminate(&self, server: &Server) -> CloudResult<()>;

    async fn resources(&self, scope: &TagScope) -> CloudResult<Listed<CloudResource>>;

    async fn create(&self, scope: &TagScope, key: &ResourceKey, body: &Value) -> CloudResult<()>;

    /// Sets the kind's `watched` fields to their values in `body`.
    async fn update(&self, resource: &CloudResource, body: &Value) -> CloudResult<()>;

    async fn delete(&self, resource: &CloudResource) -> CloudResult<()>;

    /// The tags that the cloud's controllers look for on a resource, or on a machine if `key` is `None`.
    fn controller_tags(&self, _scope: &TagScope, _key: Option<&ResourceKey>, _present: &Tags) -> Tags {
        Tags::new()
    }

    async fn retag(&self, tagged: &Tagged, change: &TagChange) -> CloudResult<()>;

    /// Names the volumes, load balancers and rules that a cluster's controllers have made and left behind.
    async fn leftovers(&self, scope: &TagScope) -> CloudResult<Vec<String>>;
}

pub struct Listed<T> {
    pub items: Vec<T>,
    /// `None` if the list is whole. Otherwise, the provider's zones that did not answer.
    pub outage: Option<BTreeSet<String>>,
}

impl<T> Listed<T> {
    pub fn whole(items: Vec<T>) -> Self {
        Self { items, outage: None }
    }
}

/// A virtual machine with this provider's tags. The journal keeps it in this form, for when its zone does not answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Server {
    pub tags: MachineTags,
    /// Unique even among earlier machines of the same name.
    pub id: String,
    /// The name or id by which API calls and load balancers refer to the machine.
    pub handle: String,
    pub zone: String,
    pub size: String,
    #[serde(skip)]
    pub state: ServerState,
    /// The cloud's reason why the machine does not run, unless someone has stopped it or it was preempted.
    #[serde(skip)]
    pub fault: Option<String>,
    pub private_address: Option<Ipv4Addr>,
    pub public_address: Option<Ipv4Addr>,
    #[serde(skip)]
    pub tagged: Option<Tagged>,
}

impl Server {
    /// The machine as it is read back from the journal.
    fn as_recorded(&self) -> Self {
        Self { state: ServerState::default(), fault: None, tagged: None, ..self.clone() }
    }

    /// Whether `key` is a load balancer member that sends traffic to this machine.
    fn is_target_of(&self, key: &ResourceKey) -> bool {
        let (Tier::Member, Some((_, target))) = (key.kind.tier, key.name.split_once('/')) else { return false };
        self.handle == target || self.private_address.is_some_and(|ip| ip.to_string() == target)
    }

    fn is_routed(&self, resources: &CloudResources) -> bool {
        resources.keys().any(|key| self.is_target_of(key))
    }
}

/// The values of a machine's tags.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineTags {
    pub name: Name,
    pub pool: Name,
    /// The digest of the [`MachineShape`] that it was made with.
    pub shape: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ServerState {
    #[default]
    Running,
    /// Starting or stopping.
    Changing,
    Stopped,
    Deleting,
    /// The machine is gone, and is listed only for its `fault`.
    Terminated,
}

pub struct CreateRequest {
    pub tags: MachineTags,
    pub zone: String,
    /// How many machines of the same pool are requested before this one in the same round.
    pub position: usize,
    pub shape: MachineShape,
    pub user: String,
    /// The key that `user` accepts, in OpenSSH's one-line form.
    pub public_key: String,
}

impl CreateRequest {
    /// The cloud-init config, as JSON. It must hold no secret, as the cloud and the machine can both read it back.
    pub fn user_data(&self) -> String {
        let user = serde_json::json!({
            "name": self.user,
            "shell": "/bin/bash",
            "sudo": "ALL=(ALL) NOPASSWD:ALL",
            "ssh_authorized_keys": [self.public_key],
        });
        format!("#cloud-config\n{:#}\n", serde_json::json!({"users": ["default", user]}))
    }
}
