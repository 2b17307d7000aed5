//! What an edit of a cluster's spec does, for `plan --offline`.

use std::collections::BTreeSet;

use orbiter_artifacts::{EtcdVersion, NodeRole, Version};
use orbiter_engine::kind::{ChangedKey, EditEffect, Reviewable};
use orbiter_engine::names::PoolRef;
use orbiter_engine::plan::{Action, Impact, Plan, Target};
use orbiter_engine::tree::Orb;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::changes::SettingsGroup;
use super::cluster_record::ImmutableSettings;
use super::controllers::access::{AccessWait, target_of};
use super::plan::ClusterWait;
use super::{KubernetesCluster, backup};

#[derive(Serialize, Deserialize)]
struct ClusterBaseline {
    version: String,
    pinned_etcd: Option<EtcdVersion>,
    fixed: Option<ImmutableSettings>,
    control_planes: usize,
    /// The pools that have workers.
    worker_pools: Vec<PoolRef>,
    /// The values of [`SettingsGroup::GUARDED`].
    guarded: [Value; 3],
    /// The lines of `access` that have `namespaces`.
    limited_access: BTreeSet<String>,
    kept_backups: usize,
}

impl KubernetesCluster {
    fn fixed(&self, orb: &Orb) -> Option<ImmutableSettings> {
        let config = &self.config;
        let provider = orb.providers.get(&config.control_plane().reference.provider)?;
        ImmutableSettings::of(config, |name| provider.adapted.offer().endpoints.remove(name))
    }
}

impl Reviewable for KubernetesCluster {
    fn baseline(&self, orb: &Orb) -> Value {
        let config = &self.config;
        let workers = config.pools.iter().filter(|pool| pool.role == NodeRole::Worker && pool.nodes > 0);
        json!(ClusterBaseline {
            version: config.version.to_string(),
            pinned_etcd: config.artifacts.pinned_etcd,
            fixed: self.fixed(orb),
            control_planes: config.control_plane().nodes,
            worker_pools: workers.map(|pool| pool.reference.clone()).collect(),
            guarded: SettingsGroup::GUARDED.map(|group| json!(group.value(config))),
            limited_access: config.controllers.access.limited(),
            kept_backups: config.backup.as_ref().map_or(0, |policy| policy.schedule.keep),
        })
    }

    fn check_edit(&self, orb: &Orb, baseline: &Value, review: &mut Plan) {
        let (config, Ok(old)) = (&self.config, ClusterBaseline::deserialize(baseline)) else { return };
        let running = Version::observed(&old.version);
        let mut refusals = Vec::from_iter(running.and_then(|running| ClusterWait::downgrade(running, config.version)));
        refusals.extend(old.pinned_etcd.and_then(|running| ClusterWait::lower_etcd(running, &config.artifacts)));
        if let Some((old, new)) = old.fixed.zip(self.fixed(orb)) {
            if old.endpoint != new.endpoint {
                review.describe(&config.path, Action::new(Impact::Disruptive, "move the API, and restart each node"));
            }
            refusals.extend(old.changes(&new).into_iter().map(|(key, was)| ClusterWait::Immutable { key, was }));
        }
        refusals.extend(ClusterWait::nodes_omitted(config.control_plane(), old.control_planes));
        for (group, old) in SettingsGroup::GUARDED.into_iter().zip(&old.guarded) {
            refusals.extend(group.dropped_guard(old, config).map(ClusterWait::GuardDropped));
        }
        // If the provider has dropped the pool too, its machines are orphans or are listed in another pool.
        let is_offered = |pool: &PoolRef| {
            orb.providers.get(&pool.provider).is_some_and(|entry| entry.adapted.offer().pools.contains_key(&pool.pool))
        };
        let dropped = old.worker_pools.into_iter().filter(|pool| config.pool(pool).is_none() && is_offered(pool));
        refusals.extend(dropped.map(ClusterWait::PoolDropped));
        for subject in old.limited_access.into_iter().filter(|it| config.controllers.access.is_unscoped(it)) {
            review.wait(&config.path, target_of(&subject), &AccessWait::NamespacesDropped(subject));
        }
        backup::review::check_edit(config, old.kept_backups, review);
        for refusal in &refusals {
            review.wait(&config.path, Target::whole(), refusal);
        }
    }

    fn effect_of(&self, changed: &ChangedKey<'_>) -> Option<EditEffect> {
        Some(match changed.path[..] {
            ["podCidr" | "serviceCidr" | "dnsDomain" | "network", ..] | ["controlPlane", "endpoint", ..] => {
                return None;
            }
            ["rotateAfter"] if changed.new.is_none() => EditEffect::HARMLESS,
            ["rotateAfter"] => {
                EditEffect(Impact::Disruptive, "replace all keys, restart all pods, and end all kubeconfigs")
            }
            ["controlPlane", "kubelet", ..] | ["workers", _, "kubelet", ..] => {
                EditEffect(Impact::Disruptive, "drain and restart each node of the pool")
            }
            ["version"] => EditEffect(Impact::Disruptive, "drain and upgrade each node"),
            ["kubelet" | "containerd" | "hardening", ..] => {
                EditEffect(Impact::Disruptive, "drain and restart each node")
            }
            ["kubeadm" | "podSecurity", ..] | ["artifacts", "etcd"] => {
                EditEffect(Impact::Disruptive, "restart each control plane")
            }
            ["oidc", "scopes", ..] | ["localStorage"] => EditEffect::HARMLESS,
            ["oidc", ..] => EditEffect(Impact::Disruptive, "restart each control plane"),
            ["access", ..] => EditEffect(Impact::Safe, "change who has access"),
            ["workers"] => EditEffect::HARMLESS,
            ["workers", _, ..] if changed.adds_or_removes(2) && changed.new.is_some() => EditEffect::ADDS_MACHINES,
            ["workers", _, ..] if changed.adds_or_removes(2) => EditEffect::REMOVES_MACHINES,
            ["controlPlane", "nodes"] | ["workers", _, "nodes"] => changed.as_resize(),
            ["controlPlane", "provider" | "pool"] | ["workers", _, "provider" | "pool"] => {
                EditEffect::REPLACES_MACHINES
            }
            ["controlPlane", "labels", ..] | ["workers", _, "labels", ..] => EditEffect::HARMLESS,
            ["backup", ..] => backup::review::effect_of(self.config.backup.as_deref(), changed),
            ["ignoreNetworkPolicies" | "drainTimeout" | "replaceUnhealthyAfter", ..] => EditEffect::HARMLESS,
            _ => EditEffect::MAY_DISRUPT,
        })
    }
}
