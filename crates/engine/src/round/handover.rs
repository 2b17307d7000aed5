//! Plans the adoption and detachment of hosts. No other planner sees a host before the one or after the other.

use super::EngineWait;
use super::fleet::HostRefusal;
use crate::kind::{Handover, HostInput, ObservedHost};
use crate::model::PoolDemand;
use crate::plan::{Goal, Plan};

/// `None` for a host that is neither detached nor adopted.
pub fn plan(probed: &dyn ObservedHost, input: &HostInput<'_>, refusal: Option<&HostRefusal>) -> Option<Plan> {
    let (path, host, flags) = (input.path, input.host, input.host.machine.flags);
    let mut plan = Plan::default();
    match (refusal, &probed.facts().mark) {
        (Some(HostRefusal::Duplicate(_)), _) => return None,
        _ if flags.detach && *input.demand != PoolDemand::Free => plan.wait(path, host.name(), &EngineWait::InCluster),
        (None, Some(_)) if flags.detach => plan = probed.hand_over(input, Handover::Detach),
        _ if flags.detach => plan.notice(path, host.name(), "is detached; remove it from the tree"),
        (Some(HostRefusal::OtherOrb(mark)), _)
            if flags.adopt && !host.machine.disposable && host.goal == Goal::Present =>
        {
            // Without this check, two orbs that both say `adopt` would take the host from each other for ever.
            if input.env.stored.known_resources.machines.contains_key(&mark.machine) {
                plan.wait(path, host.name(), &EngineWait::AdoptedAway(mark.owner.name.to_string()));
            } else {
                plan = probed.hand_over(input, Handover::Adopt);
            }
        }
        _ => return None,
    }
    if !plan.steps.is_empty() && probed.facts().locked {
        plan.wait(path, host.name(), &EngineWait::Locked(probed.facts().lock_holder.clone()));
    }
    Some(plan)
}
