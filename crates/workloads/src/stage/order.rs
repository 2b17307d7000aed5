//! How the workloads of a cluster depend on each other, and the mistakes in them that no live state affects.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::mistake::Mistake;

use super::render::release_of;
use crate::declared::{AdaptedWorkloads, WorkloadEntry};
use crate::object::{CRD, Object, ObjectRole, sops};
use crate::quota;

pub fn entry<'a>(set: &'a AdaptedWorkloads, name: &str) -> Option<&'a WorkloadEntry> {
    // The tree lists the workloads of a cluster in the order of their names.
    set.entries.binary_search_by(|entry| entry.path.name().cmp(name)).ok().map(|index| &set.entries[index])
}

/// Whether Orbiter is to keep the workload applied.
pub fn is_managed(entry: &WorkloadEntry) -> bool {
    !entry.flags.destroy && !entry.flags.detach
}

pub fn managed(set: &AdaptedWorkloads) -> Vec<&WorkloadEntry> {
    set.entries.iter().filter(|entry| is_managed(entry)).collect()
}

/// All that `name` depends on, directly or not.
pub fn dependencies<'a>(set: &'a AdaptedWorkloads, name: &'a str) -> BTreeSet<&'a str> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![name]);
    while let Some(name) = pending.pop() {
        let direct = entry(set, name).into_iter().flat_map(|entry| &entry.adapted.blueprint.depends_on);
        pending.extend(direct.map(|name| name.as_str()).filter(|name| found.insert(*name)));
    }
    found
}

/// Each mistake with the workload that it holds back.
pub fn mistakes<'a>(set: &'a AdaptedWorkloads, objects: &[(&'a str, &Object)]) -> Vec<(&'a str, Mistake)> {
    let mut found = Vec::new();
    let mut releases = BTreeMap::new();
    for this in &set.entries {
        let (name, blueprint) = (this.path.name(), &this.adapted.blueprint);
        for other in &blueprint.depends_on {
            if entry(set, other.as_str()).is_none() {
                let known = set.entries.iter().map(|entry| entry.path.name()).filter(|known| *known != name);
                found.push((name, Mistake::unknown(&other.place, "workload", other.as_str(), known)));
            } else if dependencies(set, other.as_str()).contains(name) {
                let message = format!("{name} depends on itself by way of {other}");
                found.push((name, Mistake::new(&other.place, message, "break the circle")));
            }
        }
        if is_managed(this) && release_of(blueprint).is_some_and(|(_, release)| sops::is_in(release.values.expose())) {
            found.push((name, Mistake::new(&this.place, "a value of the release is encrypted by SOPS", sops::ADVICE)));
        }
        if is_managed(this)
            && let Some((id, _)) = release_of(blueprint)
            && let Some(first) = releases.insert(id.clone(), name)
        {
            let message = format!("{first} and {name} are both the release {id}");
            let mistake = Mistake::new(&this.place, message, "rename one");
            found.extend([(first, mistake.clone()), (name, mistake)]);
        }
    }
    let mut owners = BTreeMap::new();
    for (name, object) in objects {
        for fault in quota::faults(&object.key.kind, &object.body) {
            found.push((*name, Mistake::from_error(&object.place, format!("{}: {fault}", object.key))));
        }
        if sops::is_in_object(object) {
            let message = format!("{} holds a value that is encrypted by SOPS", object.key);
            found.push((*name, Mistake::new(&object.place, message, sops::ADVICE)));
        }
        // Helm leaves alone a definition that exists, and people keep those of a chart in a workload of their own.
        if (object.role == ObjectRole::Own || object.role == ObjectRole::Chart && object.key.kind != CRD)
            && let Some((first, place)) = owners.insert(&object.key, (*name, &object.place))
        {
            let message = format!("{} is also in the workload {first}, at {place}", object.key);
            let mistake = Mistake::new(&object.place, message, "keep it in one place");
            found.extend([(first, mistake.clone()), (name, mistake)]);
        }
    }
    found
}
