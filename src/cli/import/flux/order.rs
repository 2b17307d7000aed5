//! Turns `dependsOn` between Kustomizations and between HelmReleases into `dependsOn` between workloads.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_workloads::{Json, ObjectKey};

use super::discovery::BuiltKustomization;
use super::resource::{HELM_RELEASE, KUSTOMIZATION, Resource};

type WorkloadNames<'a> = BTreeSet<&'a str>;

pub struct Order<'a> {
    kustomizations: &'a [BuiltKustomization],
    indices: BTreeMap<&'a ObjectKey, usize>,
    /// The workload of each HelmRelease and Kustomization that has one.
    names: &'a BTreeMap<ObjectKey, String>,
}

impl<'a> Order<'a> {
    pub fn new(kustomizations: &'a [BuiltKustomization], names: &'a BTreeMap<ObjectKey, String>) -> Self {
        let indices = kustomizations.iter().enumerate().map(|(index, it)| (&it.resource.key, index)).collect();
        Self { kustomizations, indices, names }
    }

    /// By workload, the workloads that Flux would have waited for.
    pub fn dependencies(&self) -> BTreeMap<&'a str, WorkloadNames<'a>> {
        let mut all = BTreeMap::new();
        for (index, BuiltKustomization { resource, objects, .. }) in self.kustomizations.iter().enumerate() {
            let earlier = self.before(index, &mut BTreeSet::new());
            all.extend(self.name(&resource.key).map(|name| (name, earlier.clone())));
            for release in objects.iter().filter(|it| it.key.kind == HELM_RELEASE) {
                let own = depends_on(release).filter_map(|key| self.name(&key));
                all.extend(self.name(&release.key).map(|name| (name, own.chain(earlier.iter().copied()).collect())));
            }
        }
        for (name, others) in &mut all {
            others.remove(name);
        }
        all
    }

    fn name(&self, key: &ObjectKey) -> Option<&'a str> {
        self.names.get(key).map(String::as_str)
    }

    /// What is ready before a Kustomization is applied. It exists only once its parent has been applied.
    fn before(&self, index: usize, visited: &mut BTreeSet<usize>) -> WorkloadNames<'a> {
        let BuiltKustomization { resource, parent, .. } = &self.kustomizations[index];
        if !visited.insert(index) {
            return WorkloadNames::new();
        }
        let mut names = parent.map(|parent| self.before(parent, visited)).unwrap_or_default();
        for other in depends_on(resource).filter_map(|key| self.indices.get(&key).copied()) {
            let ready = self.ready_with(other);
            // Without a workload to stand for the other Kustomization, those that it waits for take its place.
            names.extend(if ready.is_empty() { self.before(other, visited) } else { ready });
        }
        names
    }

    /// What is ready once a Kustomization is: its manifests, and the releases and Kustomizations that it waits for.
    fn ready_with(&self, index: usize) -> WorkloadNames<'a> {
        let BuiltKustomization { resource, objects, .. } = &self.kustomizations[index];
        let spec = &resource.real["spec"];
        let is_checked = |key: &ObjectKey| {
            let mut checks = spec["healthChecks"].items().iter();
            spec["wait"] == true || checks.any(|it| it["name"] == key.name)
        };
        let mut names: WorkloadNames<'a> = self.name(&resource.key).into_iter().collect();
        for key in objects.iter().map(|it| &it.key).filter(|key| is_checked(key)) {
            match self.indices.get(key) {
                Some(&child) if key.kind == KUSTOMIZATION && child > index => names.extend(self.ready_with(child)),
                _ => names.extend(self.name(key)),
            }
        }
        names
    }
}

fn depends_on(resource: &Resource) -> impl Iterator<Item = ObjectKey> {
    resource.real["spec"]["dependsOn"].items().iter().map(|other| resource.refers_to(&resource.key.kind, other))
}
