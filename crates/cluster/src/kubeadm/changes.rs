//! The groups of settings that go through trials, and the last good value of each.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use orbiter_artifacts::{EtcdVersion, NodeRole, Version};
use orbiter_engine::disruption::{Change, Trials};
use orbiter_engine::names::PoolRef;
use orbiter_engine::state::StoredState;
use serde::Deserialize;
use serde_json::{Value, json};

use super::config::ClusterConfig;
use super::hardening::ControlPlaneHardening;
use super::hardening::api_server::{self, KUBELET_CA_FLAG};
use super::settings::{Settings, merge};

/// The key under which a group's value has Orbiter's defaults, beside the spec's settings.
const HARDENING: &str = "hardening";
/// The key under which the kubelet's value has the settings of single pools.
const POOLS: &str = "pools";

/// Settings that are tried, proven and undone on their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SettingsGroup {
    Containerd,
    Kubelet,
    Kubeadm,
    KubeProxy,
    /// The orb's proxy and CAs. The hosts stage writes their files, and a node copies those in its turn.
    Egress,
}

pub type SettingsGroups = BTreeSet<SettingsGroup>;

impl SettingsGroup {
    pub const ALL: [Self; 5] = [Self::Containerd, Self::Kubelet, Self::Kubeadm, Self::KubeProxy, Self::Egress];
    /// The groups that have settings which limit access.
    pub const GUARDED: [Self; 3] = [Self::Kubelet, Self::Kubeadm, Self::KubeProxy];

    /// The group's name in messages and in the record of trials.
    pub fn subject(self) -> &'static str {
        match self {
            Self::Containerd => "containerd's settings",
            Self::Kubelet => "the kubelet's settings",
            Self::Kubeadm => "kubeadm's settings",
            Self::KubeProxy => "kube-proxy's settings",
            Self::Egress => "containerd's proxy and CAs",
        }
    }

    /// Whether a change of the group restarts the kubelet or containerd, so that the node is drained first.
    pub fn moves_pods(self) -> bool {
        matches!(self, Self::Containerd | Self::Kubelet | Self::Egress)
    }

    /// The group's value for storing. `None` for the proxy, whose URL may hold a password.
    pub fn value(self, config: &ClusterConfig) -> Option<Value> {
        let with_hardening = |settings: &Settings, hardening: Option<Value>| {
            settings.clone().into_iter().chain(hardening.map(|value| (HARDENING.to_owned(), value))).collect()
        };
        Some(match self {
            Self::Containerd => json!({"settings": config.containerd, "registries": config.has_registries}),
            Self::Kubelet => {
                let mut value: Value =
                    with_hardening(&config.kubelet, config.hardening.kubelet.then_some(Value::Bool(true)));
                if !config.pool_kubelets.is_empty() {
                    value[POOLS] = json!(config.pool_kubelets);
                }
                value
            }
            Self::Kubeadm => with_hardening(&config.kubeadm, config.hardening.control_plane.value()),
            Self::KubeProxy => json!(config.kube_proxy),
            Self::Egress => return None,
        })
    }

    /// A setting that limits access, and that the group's `old` value has and `config` lacks.
    pub fn dropped_guard(self, old: &Value, config: &ClusterConfig) -> Option<&'static str> {
        let new = self.value(config)?;
        if self == Self::Kubelet {
            let is_dropped = config.pools.iter().any(|pool| {
                let [old, new] = [old, &new].map(|value| of_pool(value, Some(&pool.reference)));
                old["seccompDefault"] == true && new["seccompDefault"].is_null()
            });
            return is_dropped.then_some("kubelet.seccompDefault");
        }
        dropped_guard(old, &new).or_else(|| config.controllers.access.oidc.as_ref()?.dropped_claim(old.as_object()?))
    }

    fn set(self, config: &mut ClusterConfig, value: &Value) {
        let settings = |value: &Value| value.as_object().cloned().unwrap_or_default();
        match self {
            Self::Containerd => {
                config.containerd = settings(&value["settings"]);
                config.has_registries = value["registries"] == true;
            }
            Self::Kubelet => {
                config.kubelet = settings(value);
                let pools = config.kubelet.remove(POOLS).and_then(|pools| serde_json::from_value(pools).ok());
                config.pool_kubelets = pools.unwrap_or_default();
                config.hardening.kubelet = config.kubelet.remove(HARDENING).is_some();
            }
            Self::Kubeadm => {
                config.kubeadm = settings(value);
                let hardening =
                    config.kubeadm.remove(HARDENING).and_then(|it| ControlPlaneHardening::deserialize(it).ok());
                config.hardening.set_control_plane(hardening.unwrap_or_default());
            }
            Self::KubeProxy => config.kube_proxy = settings(value),
            Self::Egress => {}
        }
    }
}

/// A group's value as it applies in that pool, or in one without settings of its own.
fn of_pool(value: &Value, pool: Option<&PoolRef>) -> Value {
    let mut value = value.clone();
    let pools = value.as_object_mut().and_then(|value| value.remove(POOLS));
    if let Some(own) = pool.and_then(|pool| pools.as_ref()?.get(pool.to_string())) {
        merge(&mut value, own);
    }
    value
}

/// A setting of kubeadm or kube-proxy that limits access, and that `old` has and `new` lacks.
pub fn dropped_guard(old: &Value, new: &Value) -> Option<&'static str> {
    const NODE_PORT_ADDRESSES: &str = "nodePortAddresses";
    const GUARDS: [&str; 7] = [
        "admission-control-config-file",
        "anonymous-auth",
        "authentication-config",
        "authorization-config",
        "enable-admission-plugins",
        "encryption-provider-config",
        "oidc-required-claim",
    ];
    let count = |settings: &Value, flag: &str| {
        let arguments = settings["apiServer"]["extraArgs"].as_array().into_iter().flatten();
        arguments.filter(|argument| argument["name"] == flag).count()
    };
    let limits_node_ports = |settings: &Value| !settings[NODE_PORT_ADDRESSES][0].is_null();
    if limits_node_ports(old) && !limits_node_ports(new) {
        return Some(NODE_PORT_ADDRESSES);
    }
    let [old_level, new_level] = [old, new].map(|settings| &settings[HARDENING]["podSecurity"]);
    if new_level.is_null() && old_level.as_str().is_some_and(|level| level != "privileged") {
        return Some("podSecurity");
    }
    // An empty value of this flag switches the verification off.
    let old_ca = old.as_object().and_then(|old| api_server::flag(old, KUBELET_CA_FLAG)?.as_str());
    let verifies_by_default = new[HARDENING]["verifiesKubelets"] == true;
    if old_ca.is_some_and(|file| !file.is_empty()) && count(new, KUBELET_CA_FLAG) == 0 && !verifies_by_default {
        return Some(KUBELET_CA_FLAG);
    }
    GUARDS.into_iter().find(|flag| count(new, flag) < count(old, flag))
}

/// The settings of the spec, compared with the record of trials.
#[derive(Clone, Debug, Default)]
pub struct SettingsChanges {
    pub trials: Trials,
    /// Leaves out each group that has its last good value. A machine that differs in such a group has drifted.
    by_group: BTreeMap<SettingsGroup, Change>,
    /// For each pool that has or had kubelet settings of its own, their change. Each pool has its own trial.
    by_pool: BTreeMap<PoolRef, Option<Change>>,
    last_good: BTreeMap<SettingsGroup, Value>,
    /// See [`SettingsGroup::dropped_guard`]. The last good settings of these groups stay in force.
    pub dropped_guards: Vec<(SettingsGroup, &'static str)>,
    cluster: String,
    retry_after: Option<Timestamp>,
}

impl SettingsChanges {
    pub fn new(config: &ClusterConfig, stored: &StoredState, now: Timestamp) -> Self {
        let (trials, cluster) = (stored.trials.clone(), config.path.to_string());
        let proven = |group: SettingsGroup| Some((group, trials.last_good(&config.path, group.subject())?));
        let last_good: BTreeMap<SettingsGroup, Value> = SettingsGroup::ALL.into_iter().filter_map(proven).collect();
        let retry_after = config.retry_after.filter(|time| *time <= now);
        let dropped = |group: SettingsGroup| Some((group, group.dropped_guard(last_good.get(&group)?, config)?));
        let dropped_guards = SettingsGroup::GUARDED.into_iter().filter_map(dropped).collect();
        let mut this = Self {
            trials,
            by_group: BTreeMap::new(),
            by_pool: BTreeMap::new(),
            last_good,
            dropped_guards,
            cluster,
            retry_after,
        };
        for group in SettingsGroup::ALL {
            let old = this.last_good.get(&group).map(|old| of_pool(old, None));
            let change = match (group.value(config).map(|value| of_pool(&value, None)), old) {
                (Some(value), Some(old)) if value == old => continue,
                (Some(value), old) => this.change(group.subject(), &value, old.as_ref()),
                (None, _) => {
                    let files = config.egress.desired().files.into_values();
                    let bytes: Vec<_> = files.flat_map(|file| file.content.expose().to_vec()).collect();
                    let change = Change { retry_after, ..Change::new(group.subject(), bytes) };
                    let has_password = config.egress.proxy_file().is_some_and(|file| file.content.is_secret());
                    if has_password { change.of_secret(stored) } else { change }
                }
            };
            this.by_group.insert(group, change);
        }
        let (new, old) = (SettingsGroup::Kubelet.value(config), this.last_good.get(&SettingsGroup::Kubelet));
        for pool in config.pools.iter().map(|pool| &pool.reference) {
            if new.iter().chain(old).any(|value| !value[POOLS][pool.to_string()].is_null()) {
                let [new, old] = [new.as_ref(), old].map(|value| value.map(|value| of_pool(value, Some(pool))));
                let subject = format!("{} in {pool}", SettingsGroup::Kubelet.subject());
                let change =
                    new.filter(|new| Some(new) != old.as_ref()).map(|new| this.change(&subject, &new, old.as_ref()));
                this.by_pool.insert(pool.clone(), change);
            }
        }
        this
    }

    /// The cluster's path is part of the value, because a change that is proven in one cluster is not in another.
    fn change(&self, subject: &str, value: &Value, old: Option<&Value>) -> Change {
        let text = |value: &Value| format!("{} {value}", self.cluster);
        let change = Change { retry_after: self.retry_after, ..Change::new(subject, text(value)) };
        match old {
            Some(old) => change.replacing(text(old)),
            None => change,
        }
    }

    pub fn of(&self, group: SettingsGroup) -> Option<&Change> {
        self.by_group.get(&group)
    }

    pub fn in_pool(&self, group: SettingsGroup, pool: &PoolRef) -> Option<&Change> {
        let own = self.by_pool.get(pool).filter(|_| group == SettingsGroup::Kubelet);
        own.map_or_else(|| self.of(group), Option::as_ref)
    }

    fn all(&self) -> impl Iterator<Item = (SettingsGroup, &Change)> {
        let of_pools = self.by_pool.values().flatten().map(|change| (SettingsGroup::Kubelet, change));
        self.by_group.iter().map(|(group, change)| (*group, change)).chain(of_pools)
    }

    pub fn of_credentials(&self, generation: u64) -> Change {
        self.change("the keys and the endpoint", &json!(generation), None)
    }

    pub fn of_version(&self, role: NodeRole, from: Version, to: Version) -> Change {
        let subject = if role == NodeRole::Worker { "the workers' version" } else { "the control plane's version" };
        let change = self.change(subject, &json!(to.to_string()), Some(&json!(from.to_string())));
        if role == NodeRole::ControlPlane && from.minor() != to.minor() {
            return change.irreversible("etcd and the API server cannot go back a minor version");
        }
        change
    }

    pub fn of_etcd(&self, from: EtcdVersion, to: EtcdVersion) -> Change {
        let change = self.change("etcd's version", &json!(to), Some(&json!(from)));
        if from.minor() == to.minor() { change } else { change.irreversible("etcd cannot go back a minor version") }
    }

    pub fn has_last_good(&self, group: SettingsGroup) -> bool {
        self.last_good.contains_key(&group)
    }

    /// Whether the change has failed, or is refused without a trial.
    pub fn is_barred(&self, change: &Change) -> bool {
        // A pool's kubelet settings include the cluster's, so they are not tried once those have failed.
        let includes_failed = self.by_pool.values().flatten().any(|own| own.id == change.id)
            && self.of(SettingsGroup::Kubelet).is_some_and(|shared| self.trials.has_failed(shared));
        // The subject of a single pool's change starts with that of its group.
        self.trials.has_failed(change)
            || includes_failed
            || self.dropped_guards.iter().any(|(group, _)| change.subject.starts_with(group.subject()))
    }

    pub fn failed(&self) -> SettingsGroups {
        self.all().filter(|(_, change)| self.is_barred(change)).map(|(group, _)| group).collect()
    }

    /// The groups whose new value no trial has proven. A join or a repair uses their last good values.
    pub fn unproven(&self) -> SettingsGroups {
        let unproven = self.all().filter(|(_, change)| !self.trials.is_proven(change));
        unproven.map(|(group, _)| group).collect()
    }

    /// The config with these groups at their last good values. A group that has none stays as it is.
    pub fn rolled_back<'a>(&self, config: &'a ClusterConfig, groups: &SettingsGroups) -> Cow<'a, ClusterConfig> {
        let mut config = Cow::Borrowed(config);
        for (group, value) in groups.iter().filter_map(|group| self.last_good.get_key_value(group)) {
            group.set(config.to_mut(), value);
        }
        config
    }
}
