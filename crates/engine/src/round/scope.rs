//! Narrows a plan to what `destroy NODE`, or a command such as `backup`, may touch.

use super::Intent;
use crate::job::Mode;
use crate::model::Fleet;
use crate::names::NodePath;
use crate::plan::{Outlook, Plan, Remark, Target, Waiting};

pub fn narrow(intent: &Intent<'_>, fleet: &Fleet, plan: &mut Plan) {
    narrow_to_scope(intent, fleet, plan);
    narrow_to_errand(intent, plan);
}

/// `destroy NODE` touches that node alone, and for a cluster, the machines that it gives back.
fn narrow_to_scope(intent: &Intent<'_>, fleet: &Fleet, plan: &mut Plan) {
    let Mode::Destroy(scope) = &intent.job.mode else { return };
    let cluster = intent.orb().clusters.iter().find(|(_, entry)| entry.path == *scope);
    let pools = cluster.map(|(name, _)| intent.pools_of(name)).unwrap_or_default();
    let is_inside = |node: &NodePath, target: &Target| {
        let is_its_machine = |name| fleet.hosts.get(name).is_some_and(|host| pools.contains(&host.machine.pool));
        scope.contains(node) || matches!(target, Target::Machine(name) if is_its_machine(name))
    };
    plan.steps.retain(|step| is_inside(&step.node, &step.target));
    // A parent or a provider that is late or broken keeps the scope from being seen at all.
    let supplies = |node: &NodePath| pools.iter().any(|pool| NodePath::provider(&pool.provider) == *node);
    let concerns = |Remark { node, target, .. }: &Remark| {
        is_inside(node, target) || node.contains(scope) || (supplies(node) && *target == Target::whole())
    };
    plan.waiting.retain(|waiting| concerns(&waiting.remark));
    plan.errors.retain(concerns);
    plan.notices.retain(concerns);
}

/// The cluster says which machines it misses, so one that is dead, or waits for the cluster, fails no errand.
fn narrow_to_errand(intent: &Intent<'_>, plan: &mut Plan) {
    let Mode::Errand { cluster, providers } = &intent.job.mode else { return };
    let supplies = |node: &NodePath| providers.iter().any(|provider| provider.contains(node));
    let pools = intent.orb().clusters.get(cluster.name()).map(|entry| entry.node.pools()).unwrap_or_default();
    let is_used = |node: &NodePath| pools.iter().any(|pool| NodePath::provider(&pool.provider) == *node);
    plan.steps.retain(|step| step.node == *cluster || supplies(&step.node));
    plan.waiting.retain(|Waiting { remark, outlook, .. }| {
        remark.node == *cluster || (is_used(&remark.node) && *outlook == Outlook::Soon)
    });
    plan.errors.retain(|remark| remark.node == *cluster || (is_used(&remark.node) && remark.target == Target::whole()));
    plan.notices.retain(|remark| remark.node == *cluster);
}
