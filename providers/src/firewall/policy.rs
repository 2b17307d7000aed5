//! All that the tree says about the firewall. A new policy needs a trial, and a new member of a cluster does not.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::IpNet;
use orbiter_engine::disruption::{Change, Trials};
use orbiter_engine::model::Opening;
use orbiter_engine::names::{Name, NodePath};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Firewall;
use super::spec::Rule;
use crate::balancer::{Balancer, Frontend};

pub(super) const SUBJECT: &str = "the firewall";

/// The state branch keeps the last good one in this form.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Policy {
    pub rules: Vec<Rule>,
    pub ssh_from: Option<Vec<IpNet>>,
    pub trusted: Vec<IpNet>,
    pub endpoints: BTreeSet<Endpoint>,
}

/// What the firewall must know of one of the load balancer's endpoints.
#[derive(Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "camelCase")]
pub(super) struct Endpoint {
    pub address: Ipv4Addr,
    pub port: u16,
    pub hosted_on: Name,
    pub backend_pools: BTreeSet<Name>,
    pub backend_port: u16,
    pub allow: Option<Vec<IpNet>>,
}

impl From<&Frontend> for Endpoint {
    fn from(frontend: &Frontend) -> Self {
        Self {
            address: frontend.address.value,
            port: frontend.port,
            hosted_on: frontend.hosted_on.clone(),
            backend_pools: frontend.backend_pools.clone(),
            backend_port: frontend.backend_port,
            allow: frontend.allow.clone(),
        }
    }
}

/// Whether the policy that all of the provider's hosts have lets these endpoints work. With no policy, all work.
pub fn admits<'a>(trials: &Trials, provider: &NodePath, mut frontends: impl Iterator<Item = &'a Frontend>) -> bool {
    let in_force: Option<Policy> = trials.last_good(provider, SUBJECT);
    in_force.is_none_or(|policy| frontends.all(|frontend| policy.endpoints.contains(&frontend.into())))
}

impl Policy {
    pub fn new(firewall: &Firewall, balancer: Option<&Balancer>) -> Self {
        let frontends = balancer.iter().filter(|it| !it.destroy).flat_map(|balancer| balancer.frontends.values());
        Self {
            rules: firewall.rules.clone(),
            ssh_from: firewall.ssh_from.clone(),
            trusted: firewall.trusted.clone(),
            endpoints: frontends.map(Endpoint::from).collect(),
        }
    }

    /// Says how this policy admits more than `old` only because a key is missing. `openings` are those of clusters.
    pub fn widened_by_deletion(&self, old: &Self, openings: &[&Opening]) -> Option<String> {
        let limits = |sources: &Option<Vec<IpNet>>| {
            sources.as_ref().is_some_and(|sources| sources.iter().all(|network| network.prefix_len() > 0))
        };
        if self.ssh_from.is_none() && limits(&old.ssh_from) {
            return Some(
                "`sshFrom` is gone, which would open SSH to everyone; put it back, or write 0.0.0.0/0".to_owned(),
            );
        }
        old.rules.iter().find_map(|rule| {
            let ports = rule.ports;
            let [before, now] =
                [old, self].map(|it| it.rules.iter().filter(|it| it.ports == ports).collect::<Vec<_>>());
            let is_open_by_default = openings.iter().any(|opening| {
                matches!(opening, Opening::Ports { first, last } if *first <= ports.last && ports.first <= *last)
            });
            let is_open = now.iter().any(|it| it.from.is_none()) || (now.is_empty() && is_open_by_default);
            if is_open && before.iter().all(|it| limits(&it.from)) {
                Some(format!(
                    "`from` of {ports} is gone, which would open it to everyone; put it back, or write 0.0.0.0/0"
                ))
            } else if now.iter().any(|it| it.pools.is_none()) && before.iter().all(|it| it.pools.is_some()) {
                Some(format!("`pools` of {ports} is gone, which would open it on every pool; list the pools"))
            } else {
                None
            }
        })
    }

    pub fn to_json(&self) -> serde_json::Value {
        serde_json::to_value(self).unwrap_or_default()
    }

    /// A host's rules name the policy that they were made from by this digest.
    pub fn digest(&self) -> String {
        hex::encode(&Sha256::digest(self.to_json().to_string())[..8])
    }

    /// `old` is the digest of the policy that the host has.
    pub fn change(&self, old: Option<&str>) -> Change {
        Change::new(SUBJECT, self.digest()).replacing(old.unwrap_or_default())
    }
}
