//! The endpoints and firewall rules in force: the tree's, or the earlier ones while an edit of them is refused.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use orbiter_engine::kind::ProviderInput;
use orbiter_engine::model::Endpoint;
use orbiter_engine::names::Name;
use orbiter_engine::plan::{Plan, Target};
use orbiter_engine::state::StoredState;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::refusal::RefusedLayout;
use super::spec::{Cloud, CloudFrontend};
use super::{CloudResources, Tier};
use crate::balancer::{RefusedEdit, api_endpoints};
use crate::firewall::Ports;
use crate::firewall::widening::{DroppedKey, dropped_key};
use crate::site::has_frozen_pool;
use crate::spec::limits;

const SUBJECT: &str = "the endpoints and firewall rules";

/// What the tree lets reach a provider's machines. The state branch keeps the last accepted one in this form.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ingress {
    pub frontends: BTreeMap<Name, CloudFrontend>,
    /// `None` admits all.
    pub ssh_from: Option<Vec<IpNet>>,
    pub ports: Vec<OpenPorts>,
    is_private: bool,
    /// The address, port and back-end port of each cluster's API, kept for when a cluster is paused or unknown.
    apis: BTreeSet<(String, u16, u16)>,
}

/// A list that is `None` stands for all.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OpenPorts {
    pub protocol: String,
    pub first: u16,
    pub last: u16,
    pub from: Option<Vec<IpNet>>,
    pub pools: Option<BTreeSet<Name>>,
}

impl Ingress {
    pub fn of_tree(cloud: &Cloud) -> Self {
        let ports = cloud.firewall.iter().flat_map(|firewall| &firewall.rules).map(|rule| {
            let Ports { protocol, first, last } = rule.ports;
            let (protocol, from, pools) = (protocol.to_string(), rule.from.clone(), rule.pools.clone());
            OpenPorts { protocol, first, last, from, pools }
        });
        Self {
            frontends: cloud.frontends.clone(),
            ssh_from: cloud.firewall.as_ref().and_then(|firewall| firewall.ssh_from.clone()),
            ports: ports.collect(),
            is_private: cloud.region.is_private,
            apis: BTreeSet::new(),
        }
    }

    /// A provider without resources has been destroyed, so its record is ignored.
    pub fn accepted(cloud: &Cloud, state: &StoredState, resources: &CloudResources) -> Option<Self> {
        if resources.is_empty() { None } else { state.trials.last_good(&cloud.path, SUBJECT) }
    }

    /// The whole layout depends on `network.private`, so there is nothing to fall back to when that key is deleted.
    pub fn check_privacy(&self, cloud: &Cloud) -> Result<(), RefusedLayout> {
        if self.is_private && !cloud.says_whether_private { Err(RefusedLayout::PrivacyDropped) } else { Ok(()) }
    }

    /// Returns `None` if the tree is refused and nothing earlier is known. Then no resource may change.
    pub fn in_force(
        cloud: &Cloud,
        accepted: Option<&Self>,
        resources: &CloudResources,
        input: &ProviderInput<'_>,
        plan: &mut Plan,
    ) -> Option<Self> {
        let mut tree = Self::of_tree(cloud);
        tree.apis.extend(api_endpoints(input.demands).map(|api| (api.address.clone(), api.port, api.backend_port)));
        if has_frozen_pool(input) {
            tree.apis.extend(accepted.iter().flat_map(|accepted| accepted.apis.clone()));
        }
        if let Some(refusal) = tree.moved_api(resources).or_else(|| tree.widened(accepted?)) {
            plan.wait(&cloud.path, Target::whole(), &refusal);
            return accepted.cloned();
        }
        // Before there are resources, the state may be one that is not written, and the engine would retry without end.
        if !resources.is_empty() {
            plan.last_good(&cloud.path, SUBJECT, json!(tree));
        }
        Some(tree)
    }

    fn moved_api(&self, resources: &CloudResources) -> Option<RefusedEdit> {
        self.apis.iter().cloned().find_map(|(address, port, backend_port)| {
            let mut addresses = resources.values().filter(|resource| resource.key.kind.tier == Tier::Address);
            let name = &addresses.find(|it| it.address.as_ref() == Some(&address))?.key.name;
            let mut on_address = self.frontends.values().filter(|it| it.address.as_str() == name);
            let is_kept = on_address.any(|it| (it.port, it.backend_port) == (port, backend_port));
            let api = Endpoint { address, port, backend_port, backend_pools: BTreeSet::new() };
            (!is_kept).then_some(RefusedEdit::ApiEndpointMoved(api))
        })
    }

    /// Finds a key that limited access in `old` and is gone.
    pub fn widened(&self, old: &Self) -> Option<RefusedEdit> {
        for (name, new) in self.frontends.iter().filter(|(_, new)| new.allow.is_none()) {
            let mut limited = old.frontends.iter().filter(|(_, old)| limits(&old.allow));
            if limited.any(|(old_name, old)| old_name == name || (old.address == new.address && old.port == new.port)) {
                return Some(RefusedEdit::allow_dropped(name));
            }
        }
        if limits(&old.ssh_from) && self.ssh_from.is_none() {
            let key = "`firewall.sshFrom`".to_owned();
            return Some(RefusedEdit::AccessWidened { key, consent: "sshFrom: 0.0.0.0/0" });
        }
        self.ports.iter().find_map(|new| {
            let is_same_port =
                |it: &&OpenPorts| (it.first, it.last, &it.protocol) == (new.first, new.last, &new.protocol);
            let before: Vec<_> = old.ports.iter().filter(is_same_port).map(|it| (&it.from, &it.pools)).collect();
            let (key, consent) = match dropped_key(&before, &[(&new.from, &new.pools)])? {
                DroppedKey::From => ("from", "from: 0.0.0.0/0"),
                DroppedKey::Pools => ("pools", "pools: [EVERY, POOL]"),
            };
            let key = format!("`{key}` of the firewall's port {}", new.first);
            Some(RefusedEdit::AccessWidened { key, consent })
        })
    }
}
