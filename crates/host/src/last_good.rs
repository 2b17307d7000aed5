//! Finds the last good value of a resource whose change has failed: on the host itself, or else in its pool.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use orbiter_engine::kind::HostInput;
use orbiter_engine::names::Name;

use crate::applied::{AppliedValue, HostResource};
use crate::observe::HostObservation;

/// The last good value of each resource on one host, with whether it is a file that holds a secret.
type LastGoodValues = BTreeMap<HostResource, (AppliedValue, bool)>;

/// Another host of the same pool.
pub type PoolPeer<'a> = (&'a Name, LastGoodValues);

pub struct LastGood<'a> {
    pub value: AppliedValue,
    pub is_secret: bool,
    /// The host that has the value, and for a file a copy of the content, if that is another host.
    pub peer: Option<&'a Name>,
}

pub fn values_on(host: &HostObservation) -> LastGoodValues {
    let resources = host.inventory.applied.keys();
    resources.filter_map(|resource| Some((resource.clone(), value_on(host, resource)?))).collect()
}

/// A file's value counts only if the host has kept a copy of its content.
fn value_on(host: &HostObservation, resource: &HostResource) -> Option<(AppliedValue, bool)> {
    let value = host.inventory.applied.get(resource)?.clone();
    match resource {
        HostResource::File(path) => host.notes.has_copy(path).then(|| (value, host.notes.holds_secret(path))),
        _ => Some((value, false)),
    }
}

/// The hosts that a new host may copy from: those of its pool that answer and have no attempt.
/// All their values are proven.
pub fn peers<'a>(input: &'a HostInput<'a>) -> Vec<PoolPeer<'a>> {
    let (own, trials) = (input.host, &input.env.stored.trials);
    let is_new = trials.is_new(own.name()) || own.facts().is_some_and(|facts| facts.mark.is_none());
    if !is_new || !trials.has_failures() {
        return Vec::new();
    }
    let of_pool = input.probed.iter().filter(|(host, _)| {
        host.machine.pool == own.machine.pool && host.name() != own.name() && !trials.has_attempt(host.name())
    });
    of_pool
        .filter_map(|(host, observed)| Some((host.name(), serde_json::from_value(observed.last_good()).ok()?)))
        .collect()
}

/// A host that has never had the resource takes the value that most of its peers have.
pub fn find<'a>(resource: &HostResource, own: &HostObservation, peers: &[PoolPeer<'a>]) -> Option<LastGood<'a>> {
    let is_managed = resource.path().is_some_and(|path| own.inventory.files.contains_key(&path));
    if is_managed || own.inventory.applied.contains_key(resource) {
        return value_on(own, resource).map(|(value, is_secret)| LastGood { value, is_secret, peer: None });
    }
    let offers = || peers.iter().filter_map(|(name, values)| Some((*name, values.get(resource)?)));
    let count = |value: &AppliedValue| offers().filter(|(_, (other, _))| other == value).count();
    let (name, (value, is_secret)) = offers().min_by_key(|(_, (value, _))| Reverse(count(value)))?;
    Some(LastGood { value: value.clone(), is_secret: *is_secret, peer: Some(name) })
}
