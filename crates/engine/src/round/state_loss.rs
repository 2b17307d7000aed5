//! Tells a first run from a lost state branch.

use super::fleet::HostRefusal;
use super::{EngineWait, Observation, Planner};
use crate::model::{Host, ProbeResult};
use crate::names::{Name, TreePath};

impl Planner<'_> {
    /// With a blank state, only the cache, the machines and the clusters can tell a first run from a lost state branch.
    /// Returns why no step may start, unless this is a first run or there is a state.
    pub(super) fn check_for_state_loss(&self, was_deleted: bool) -> Option<EngineWait> {
        let Self { input, observed, fleet, .. } = *self;
        let env = input.env;
        if !env.stored.is_blank() {
            return None;
        }
        if let Some((provider, _)) =
            observed.inventories.iter().find(|(_, inventory)| inventory.has_other_orb_of_same_name)
        {
            return Some(EngineWait::Namesake(TreePath::provider(provider)));
        }
        if let Some((provider, _)) = observed.providers.iter().find(|(_, answer)| answer.outcome.is_err()) {
            return Some(EngineWait::Unlisted(TreePath::provider(provider)));
        }
        let has_our_name =
            |refusal: &HostRefusal| matches!(refusal, HostRefusal::OtherOrb(mark) if mark.owner.name == env.owner.name);
        // Without a cluster, the old state held nothing but the hosts, which the tree says to adopt.
        let is_adopted = |name: &Name| {
            input.orb().clusters.is_empty() && fleet.hosts.get(name).is_some_and(|host| host.machine.flags.adopt)
        };
        if observed.refusals(env).iter().any(|(name, refusal)| has_our_name(refusal) && !is_adopted(name)) {
            return Some(EngineWait::StateLost);
        }
        if was_deleted && (fleet.hosts.is_empty() || !fleet.hosts.keys().all(is_adopted)) {
            return Some(EngineWait::StateDeleted);
        }
        let workloads = || observed.workloads.iter().filter_map(|(name, answer)| Some((name, answer.ok()?)));
        if let Some((cluster, _)) = workloads().find(|(_, workloads)| workloads.meets_another_orb()) {
            return Some(EngineWait::MarkedObjects(TreePath::cluster(cluster)));
        }
        // One unmarked host or cluster is enough evidence of a first run, unless a cluster could be created twice.
        let creates_cluster = input.orb().clusters.values().any(|entry| !entry.adapted.pools().is_empty());
        if !creates_cluster && (fleet.hosts.values().any(|host| host.facts().is_some()) || workloads().next().is_some())
        {
            return None;
        }
        if observed.providers.len() < input.orb().providers.len() || fleet.hosts.values().any(Host::is_awaited) {
            return Some(EngineWait::Late);
        }
        // The provider has already checked the owner of the machines that it created, by their tags.
        let is_unreachable =
            |host: &&Host| !host.machine.disposable && matches!(host.probe_result, ProbeResult::Unreachable);
        if let Some(host) = fleet.hosts.values().find(is_unreachable) {
            return Some(EngineWait::Unanswered(host.name().clone()));
        }
        if creates_cluster {
            return None;
        }
        input.orb().clusters.keys().next().map(|name| why_unobserved(observed, name))
    }
}

/// Why the objects in a cluster have not been observed.
fn why_unobserved(observed: &Observation, name: &Name) -> EngineWait {
    let is_late = match observed.clusters.get(name).map(|answer| &answer.outcome) {
        None => true,
        Some(Ok(cluster)) => cluster.api().is_some() && !observed.workloads.contains_key(name),
        Some(Err(_)) => false,
    };
    if is_late { EngineWait::Late } else { EngineWait::Unanswered(name.clone()) }
}
