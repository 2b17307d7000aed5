//! What has to happen before a workload is applied: its dependencies, its namespaces, kinds, storage and network.

use std::collections::BTreeSet;

use orbiter_engine::plan::WaitKind;
use serde_json::Value;

use super::compare::WorkloadState;
use super::order;
use super::plan::WorkloadPlanner;
use super::reason::WorkloadWait;
use crate::object::health::ObjectHealth;
use crate::object::{CRD, Json, Object, ObjectKey, ObjectRole, defined_kind, pod_spec};

impl WorkloadPlanner<'_> {
    pub fn obstacle(&self, workload: &WorkloadState) -> Option<WorkloadWait> {
        let (name, blueprint) = (workload.name(), &workload.entry.adapted.blueprint);
        let changing: Vec<_> = workload.changes().map(|(object, _)| object).collect();
        let release = if workload.upgrades() { workload.release.as_ref().map(|it| &it.id.namespace) } else { None };
        let namespaces: BTreeSet<_> =
            changing.iter().map(|it| &it.key.namespace).chain(release).filter(|it| !it.is_empty()).collect();
        // A hook may be of a kind that the chart's own operator defines.
        let lasting = changing.iter().filter(|object| object.role != ObjectRole::Hook);
        let kinds: BTreeSet<_> = lasting.map(|object| (object.key.kind.as_str(), object.api_version())).collect();
        let runs_pods = changing.iter().any(|object| pod_spec(&object.key.kind, &object.body).is_some());
        let terminating = changing.iter().find(|object| self.live.is_terminating(&object.key));
        let dependency = blueprint.depends_on.iter().find_map(|other| self.dependency_obstacle(other.as_str()));
        dependency
            .or_else(|| terminating.map(|object| WorkloadWait::Terminating(object.key.clone())))
            .or_else(|| self.release_obstacle(&changing))
            .or_else(|| self.definition_obstacle(workload))
            .or_else(|| namespaces.iter().find_map(|namespace| self.namespace_obstacle(name, namespace, runs_pods)))
            .or_else(|| kinds.iter().find_map(|(kind, api_version)| self.kind_obstacle(name, kind, api_version)))
            .or_else(|| self.storage_obstacle(workload))
            .or_else(|| if runs_pods && !blueprint.network { self.network_obstacle(name) } else { None })
    }

    fn dependency_obstacle(&self, other: &str) -> Option<WorkloadWait> {
        let is_ready = self.workloads.get(other).is_some_and(|it| it.is_applied() && !it.holds_dependents);
        match order::entry(self.set, other) {
            Some(entry) if entry.flags.destroy => Some(WorkloadWait::DependencyDestroyed(self.path_of(other))),
            Some(entry) if entry.flags.detach => None,
            _ => (!is_ready).then(|| WorkloadWait::Dependency(self.path_of(other))),
        }
    }

    /// An object that a release still has is not applied by another workload, or the two would undo each other.
    fn release_obstacle(&self, changing: &[&Object]) -> Option<WorkloadWait> {
        self.observed.releases.iter().find_map(|(id, installed)| {
            let parts: Vec<_> = installed.as_ref().ok()?.parts().map(|part| &part.key).collect();
            let mut own = changing.iter().filter(|it| it.role == ObjectRole::Own).map(|it| &it.key);
            let key = own.find(|key| parts.contains(key) && self.live.has(key))?;
            Some(WorkloadWait::StillInRelease { id: id.clone(), key: key.clone() })
        })
    }

    /// The absent objects that the workload would create, and of which other workloads may have a copy.
    pub fn new_definitions<'w>(&self, workload: &'w WorkloadState) -> Vec<&'w ObjectKey> {
        let objects = workload.changes().map(|(object, _)| object);
        let definitions = objects.filter(|it| it.key.kind == CRD || it.role == ObjectRole::Definition);
        definitions.map(|it| &it.key).filter(|key| !self.live.has(key)).collect()
    }

    /// One workload creates a definition, and the others then find that it exists.
    fn definition_obstacle(&self, workload: &WorkloadState) -> Option<WorkloadWait> {
        let (key, first) =
            self.new_definitions(workload).into_iter().find_map(|key| Some((key, self.defining.get(key)?)))?;
        Some(WorkloadWait::Provider { workload: self.path_of(first), of: key.clone() })
    }

    fn namespace_obstacle(&self, name: &str, namespace: &str, runs_pods: bool) -> Option<WorkloadWait> {
        let key = ObjectKey::new("Namespace", "", namespace);
        let provider = self.desired.get(&key).map(|(workload, _)| *workload);
        match provider {
            _ if self.live.is_terminating(&key) => return Some(WorkloadWait::Terminating(key)),
            _ if self.live.has(&key) || provider == Some(name) => {}
            Some(provider) => return Some(WorkloadWait::Provider { workload: self.path_of(provider), of: key }),
            None => {
                let in_doubt = |unknown| WorkloadWait::NamespaceInDoubt { namespace: namespace.to_owned(), unknown };
                return Some(self.first_unknown().map_or(WorkloadWait::NoNamespace(key.name), in_doubt));
            }
        }
        // The quota check has assumed the namespace's new quota and defaults, so those must be applied first.
        let is_policy =
            |key: &ObjectKey| key.namespace == namespace && matches!(key.kind.as_str(), "ResourceQuota" | "LimitRange");
        let others = self.workloads.iter().filter(|(other, _)| runs_pods && **other != name && !self.is_paused(other));
        let mut others = others.filter(|(other, _)| !order::dependencies(self.set, other).contains(name));
        others.find_map(|(other, it)| {
            let (policy, _) = it.changes().find(|(object, _)| is_policy(&object.key))?;
            Some(WorkloadWait::Provider { workload: self.path_of(other), of: policy.key.clone() })
        })
    }

    fn kind_obstacle(&self, name: &str, kind: &str, api_version: &str) -> Option<WorkloadWait> {
        if self.live.catalog.resource(kind, api_version).is_some() {
            return None;
        }
        let version = api_version.rsplit('/').next().unwrap_or_default();
        let serves = |it: &Value| it["name"] == version && it["served"] == true;
        let defines = |Object { key, body, .. }: &Object| {
            key.kind == CRD && defined_kind(body) == kind && body["spec"]["versions"].items().iter().any(serves)
        };
        let is_starting = |it: &WorkloadState| it.name() != name && (it.upgrades() || it.health != ObjectHealth::Ready);
        let wait_kind = match self.desired.values().find(|(_, object)| defines(object)) {
            Some((workload, _)) if *workload == name => return None,
            Some((workload, it)) if self.workloads[workload].has_changes() => {
                return Some(WorkloadWait::Provider { workload: self.path_of(workload), of: it.key.clone() });
            }
            Some(_) => WaitKind::Soon,
            // An operator or a chart that is still starting may define the kind.
            None if self.workloads.values().copied().any(is_starting) => WaitKind::AfterOthers,
            None => WaitKind::Blocked,
        };
        let kind = kind.split('.').next().unwrap_or_default().to_owned();
        Some(WorkloadWait::NotServed { kind, api_version: api_version.to_owned(), wait_kind })
    }

    /// Whether `workload` depends on `provider`, or has an object in one of its namespaces.
    fn needs(&self, workload: &str, provider: &str) -> bool {
        let is_in_its_namespace = |object: &Object| {
            let namespace = ObjectKey::new("Namespace", "", &object.key.namespace);
            self.desired.get(&namespace).is_some_and(|(owner, _)| *owner == provider)
        };
        order::dependencies(self.set, workload).contains(provider)
            || self.workloads.get(workload).is_some_and(|it| it.objects().any(is_in_its_namespace))
    }

    /// A claim keeps the class that was the default when it was made, so a new default StorageClass goes first.
    fn storage_obstacle(&self, workload: &WorkloadState) -> Option<WorkloadWait> {
        let makes_claims = |object: &Object| {
            object.key.kind == "PersistentVolumeClaim" || !object.body["spec"]["volumeClaimTemplates"][0].is_null()
        };
        let is_new_default = |object: &Object| {
            object.body.annotation("storageclass.kubernetes.io/is-default-class") == Some("true")
                && !self.live.has(&object.key)
        };
        let name = workload.name();
        if !workload.changes().any(|(it, _)| makes_claims(it)) || workload.changes().any(|(it, _)| is_new_default(it)) {
            return None;
        }
        self.workloads.iter().find_map(|(other, state)| {
            let (class, _) = state.changes().find(|(object, _)| is_new_default(object))?;
            let reason = || WorkloadWait::Provider { workload: self.path_of(other), of: class.key.clone() };
            (!self.needs(other, name) && !self.is_paused(other)).then(reason)
        })
    }

    /// Only the network's first installation holds others up, and not those that the network itself needs.
    fn network_obstacle(&self, name: &str) -> Option<WorkloadWait> {
        let mut networks = order::managed(self.set).into_iter().filter(|entry| entry.adapted.blueprint.network);
        let network = networks.find(|entry| {
            let (network, state) = (entry.path.name(), self.workloads.get(entry.path.name()));
            let is_new = !self.records.contains_key(network)
                || state.is_some_and(|it| it.has_changes() && it.changes().count() == it.items.len());
            is_new && !self.needs(network, name)
        })?;
        Some(WorkloadWait::Network(self.path_of(network.path.name())))
    }
}
