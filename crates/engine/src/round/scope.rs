//! Narrows a plan to what `destroy NODE`, or a command such as `backup`, may touch.

use super::Planner;
use crate::names::TreePath;
use crate::plan::{Plan, Target, Wait, WaitKind};
use crate::request::RunMode;

impl Planner<'_> {
    pub(super) fn narrow_to_scope(&self, plan: &mut Plan) {
        match &self.input.request.mode {
            RunMode::Destroy(scope) => self.narrow_to_destroy(scope, plan),
            RunMode::Command { cluster, providers } => self.narrow_to_command(cluster, providers, plan),
            RunMode::Takeoff | RunMode::Daemon => {}
        }
    }

    /// `destroy NODE` touches only that entry and, for a cluster, the machines that it releases.
    fn narrow_to_destroy(&self, scope: &TreePath, plan: &mut Plan) {
        let cluster = self.input.orb().clusters.iter().find(|(_, entry)| entry.path == *scope);
        let pools = cluster.map(|(name, _)| self.input.pools_of(name)).unwrap_or_default();
        let is_inside = |path: &TreePath, target: &Target| {
            let host = target.machine().and_then(|name| self.fleet.hosts.get(name));
            scope.contains(path) || host.is_some_and(|host| pools.contains(&host.machine.pool))
        };
        plan.steps.retain(|step| is_inside(&step.path, &step.target));
        // The messages of parents and providers stay: one that is late or broken keeps the scope from being observed.
        let supplies = |path: &TreePath| pools.iter().any(|pool| TreePath::provider(&pool.provider) == *path);
        let concerns = |path: &TreePath, target: &Target| {
            is_inside(path, target) || path.contains(scope) || (supplies(path) && *target == Target::whole())
        };
        plan.waiting.retain(|wait| concerns(&wait.message.path, &wait.message.target));
        plan.errors.retain(|error| concerns(&error.path, &error.target));
        plan.notices.retain(|notice| concerns(&notice.path, &notice.target));
    }

    /// The cluster itself reports the machines that it needs, so a host that is down does not fail the command.
    fn narrow_to_command(&self, cluster: &TreePath, providers: &[TreePath], plan: &mut Plan) {
        let pools =
            self.input.orb().clusters.get(cluster.name()).map(|entry| entry.adapted.pools()).unwrap_or_default();
        let is_used = |path: &TreePath| pools.iter().any(|pool| TreePath::provider(&pool.provider) == *path);
        plan.steps.retain(|step| step.path == *cluster || providers.iter().any(|path| path.contains(&step.path)));
        plan.waiting.retain(|Wait { message: wait, wait_kind, .. }| {
            wait.path == *cluster || (is_used(&wait.path) && *wait_kind == WaitKind::Soon)
        });
        plan.errors.retain(|error| error.path == *cluster || (is_used(&error.path) && error.target == Target::whole()));
        plan.notices.retain(|notice| notice.path == *cluster);
    }
}
