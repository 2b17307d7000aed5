//! Pins new host keys, and finds the pins of machines that have left, so that their names and addresses can be reused.

use std::collections::{BTreeMap, BTreeSet};

use super::Planner;
use crate::model::Host;
use crate::names::{Name, TreePath};
use crate::plan::{Action, Goal, Plan, Target};
use crate::state::{KnownResources, StoredState, pinned_machine};

impl Planner<'_> {
    /// An orphan keeps its pin, and a machine that is destroyed or detached keeps it until its mark is gone.
    pub(super) fn obsolete_pins(&self, known: &KnownResources) -> BTreeMap<String, String> {
        let Self { input, observed, fleet, .. } = *self;
        if !self.are_all_providers_listed() {
            return BTreeMap::new();
        }
        let is_gone = |name: &Name| match fleet.hosts.get(name) {
            None => known.id_of(name).is_none(),
            Some(host) => {
                let is_released = host.goal == Goal::Absent || (host.machine.flags.detach && host.facts().is_none());
                is_released && observed.facts(name).is_some_and(|facts| facts.mark.is_none())
            }
        };
        let pins = &input.state().host_keys;
        let by_name = pins.iter().filter_map(|(pin, key)| Some((pinned_machine(pin)?, (pin, key))));
        let (gone, kept): (Vec<_>, Vec<_>) = by_name.partition(|(name, _)| is_gone(name));
        let [gone, kept] = [gone, kept].map(|list| list.into_iter().map(|(_, pin)| pin).collect::<BTreeMap<_, _>>());

        // A renamed machine's key is in use before it is stored under the new name.
        let staying = fleet.hosts.values().filter(|host| host.goal == Goal::Present).filter_map(|host| host.facts());
        let unstored = staying.flat_map(|facts| facts.new_host_keys.values());
        let in_use: BTreeSet<_> = unstored.chain(kept.into_values()).collect();
        let unused: BTreeSet<_> = gone.values().filter(|key| !in_use.contains(**key)).copied().collect();
        let obsolete = pins.iter().filter(|(pin, key)| gone.contains_key(pin) || unused.contains(key));
        obsolete.map(|(pin, key)| (pin.clone(), key.clone())).collect()
    }
}

/// Adds one step for all of a provider's hosts, so that the first contact with many hosts makes one commit.
pub fn pin_host_keys(state: &StoredState, path: &TreePath, hosts: &[&Host], plan: &mut Plan) {
    let (mut pins, mut actions) = (BTreeMap::new(), Vec::new());
    for host in hosts.iter().filter(|host| host.goal == Goal::Present) {
        let Some(facts) = host.facts() else { continue };
        let before = pins.len();
        let is_new = |(route, key): &(String, String)| state.host_keys.get(route) != Some(key);
        pins.extend(facts.new_host_keys.clone().into_iter().filter(is_new));
        if pins.len() > before {
            actions.push(Action::safe(format!("pin the host key of {}", host.name())));
        }
    }
    if pins.is_empty() {
        return;
    }
    let why = format!("Pin host keys for {path}");
    plan.step(path, Target::part("host keys"), actions, |context| async move {
        context.update_state(&why, move |state| state.host_keys.extend(pins.clone())).await
    });
}
