//! Hosts that change hands. Until they have, and after they have left, no other planner sees them.

use super::Wait;
use super::fleet::Refusal;
use crate::kind::{Handover, HostInput, HostView};
use crate::model::Demand;
use crate::plan::{Goal, Plan};

/// `None` for a host that is neither detached nor adopted.
pub fn plan(view: &dyn HostView, input: &HostInput<'_>, refusal: Option<&Refusal>) -> Option<Plan> {
    let (node, host, flags) = (input.node, input.host, input.host.machine.flags);
    let mut plan = Plan::default();
    match (refusal, &view.facts().mark) {
        (Some(Refusal::Twin(_)), _) => return None,
        _ if flags.detach && *input.demand != Demand::Free => plan.wait(node, host.name(), &Wait::InCluster),
        (None, Some(_)) if flags.detach => plan = view.hand_over(input, Handover::Detach),
        _ if flags.detach => plan.notice(node, host.name(), "is detached; remove it from the tree"),
        (Some(Refusal::Foreign(mark)), _) if flags.adopt && !host.machine.disposable && host.goal == Goal::Present => {
            // Or two orbs that both say `adopt` would take it from each other for ever.
            if input.env.memory.ledger.machines.contains_key(&mark.machine) {
                plan.wait(node, host.name(), &Wait::AdoptedAway(mark.owner.name.to_string()));
            } else {
                plan = view.hand_over(input, Handover::Adopt);
            }
        }
        _ => return None,
    }
    if !plan.steps.is_empty() && view.facts().locked {
        plan.wait(node, host.name(), &Wait::Locked(view.facts().lock_holder.clone()));
    }
    Some(plan)
}
