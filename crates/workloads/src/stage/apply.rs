//! The next step of one managed workload, or the reason why it waits. A workload is applied whole or not at all.

use std::net::{IpAddr, SocketAddr};

use orbiter_engine::code::Code;
use orbiter_engine::plan::{Action, Impact, Target, WaitKind};
use serde_json::{Value, json};

use super::compare::{READY, WorkloadState};
use super::inventory::WorkloadRecord;
use super::plan::{NextStep, WorkloadPlanner};
use super::reason::WorkloadWait;
use super::step::{WorkloadStep, WorkloadTask};
use super::{drift, original, restart};
use crate::error::WorkloadError;
use crate::object::health::{ObjectHealth, condition};
use crate::object::{Json, ObjectRole, managers, marks, uid};
use crate::quota::QuotaTracker;

type Quota<'a> = Result<QuotaTracker<'a>, &'a WorkloadError>;

impl<'a> WorkloadPlanner<'a> {
    /// Returns whether the workload got a step.
    pub fn apply(&mut self, workload: &'a WorkloadState, quota: &mut Quota<'a>) -> bool {
        let path = &workload.entry.path;
        for key in &workload.held {
            self.plan.wait(path, Target::part(key.to_string()), &WorkloadWait::HeldBack(key.clone()));
        }
        let notices = workload.decision.iter().flat_map(|decision| &decision.notices);
        for notice in workload.entry.adapted.blueprint.warnings.iter().chain(&workload.notices).chain(notices) {
            self.plan.notice(path, Target::whole(), notice);
        }
        for field in workload.release.iter().flat_map(|release| &release.ceded) {
            self.plan.notice(path, Target::whole(), format!("{field} by a controller, and is left to it"));
        }
        for notice in workload.release.iter().flat_map(|release| &release.notices) {
            self.plan.notice(path, Target::whole(), notice);
        }
        if workload.release.as_ref().is_some_and(|release| release.lacks_definitions) {
            self.plan.wait(path, Target::part("crds"), &WorkloadWait::DefinitionsUnknown);
        }
        if let Some(cause) = &workload.unreadable {
            self.plan.error(path, Target::part("objects"), Code::ObjectsUnreadable, cause);
        }
        self.report_outage(workload);
        let next = self.next_step(workload, quota);
        let has_step = matches!(next, Ok(Some(_)));
        match next {
            Ok(Some(step)) => {
                for refusal in workload.objects().filter_map(|object| self.observed.refusals.get(&object.key)) {
                    self.plan.error(path, Target::whole(), Code::ObjectRefused, refusal);
                }
                if !self.is_paused(workload.name()) {
                    let created = self.new_definitions(workload);
                    self.defining.extend(created.into_iter().map(|key| (key, workload.name())));
                }
                self.step(path, Target::whole(), step);
            }
            Ok(None) => self.report_health(workload),
            Err(reason) => self.wait(path, &reason),
        }
        has_step
    }

    fn next_step(&self, workload: &'a WorkloadState, quota: &mut Quota<'a>) -> NextStep {
        if let Some(step) = self.rename_step(workload)? {
            return Ok(Some(step));
        }
        if let Some(step) = self.adoption_step(workload)? {
            return Ok(Some(step));
        }
        if let Some(step) = self.move_step(workload)? {
            return Ok(Some(step));
        }
        if let Some(step) = self.exemption_step(workload) {
            return Ok(Some(step));
        }
        let changes = self.change_step(workload, quota);
        let may_restart = match &changes {
            Ok(changes) => changes.actions.is_empty(),
            Err(reason) => matches!(
                reason,
                WorkloadWait::RevisionFailed(_) | WorkloadWait::DriftedAgain(_) | WorkloadWait::UnenforcedPolicy(_)
            ),
        };
        if may_restart && let Some(step) = self.restart_step(workload) {
            return Ok(Some(step));
        }
        let mut step = self.strategy_step(workload, changes.is_ok());
        match changes {
            Ok(changes) => {
                step.record = changes.record;
                step.actions.extend(changes.actions);
                step.tasks.extend(changes.tasks);
            }
            Err(reason) if step.actions.is_empty() => return Err(reason),
            // A strategy's rollback must not wait for a quota or for another workload.
            Err(_) => {}
        }
        if self.records.get(workload.name()).map_or(!step.record.is_empty(), |stored| *stored != step.record) {
            step.tasks.insert(0, WorkloadTask::Record);
            if step.actions.is_empty() {
                step.actions.push(Action::safe("update the inventory"));
            }
        }
        Ok(step.unless_empty())
    }

    /// A step without actions, whose record lists all that the workload is about to apply.
    pub(super) fn empty_step(&self, workload: &WorkloadState) -> WorkloadStep {
        let mut record = self.records.get(workload.name()).cloned().unwrap_or_default();
        record.objects.extend(workload.objects().filter(|it| it.role == ObjectRole::Own).map(|it| it.key.clone()));
        record.network = workload.entry.adapted.blueprint.network;
        record.has_strategy = workload.decision.is_some();
        record.strategy_state = workload.decision.as_ref().map(|decision| decision.state.clone()).unwrap_or_default();
        WorkloadStep::new(workload.name(), record)
    }

    /// The strategy's own actions. A workload that cannot be applied yet gets no first record for its state alone.
    fn strategy_step(&self, workload: &WorkloadState, can_apply: bool) -> WorkloadStep {
        let mut step = self.empty_step(workload);
        if let Some(decision) = &workload.decision {
            if self.records.get(workload.name()).map_or(can_apply, |stored| stored.strategy_state != decision.state) {
                step.actions.extend(decision.state_change.clone().map(Action::safe));
            }
            step.push_strategy(&decision.actions);
        }
        step
    }

    /// The changes to the workload's objects and to its release.
    fn change_step(&self, workload: &'a WorkloadState, quota: &mut Quota<'a>) -> Result<WorkloadStep, WorkloadWait> {
        let (name, mut step) = (workload.name(), self.empty_step(workload));
        self.plan_release(workload, &mut step)?;
        // A release is still recovered and rolled back.
        if workload.upgrades() || step.actions.is_empty() {
            self.check_network_policies(workload)?;
        }
        // Any action on a release other than an upgrade is a step of its own.
        if !workload.has_changes() || !workload.upgrades() && !step.actions.is_empty() {
            return Ok(step);
        }
        // The quota comes first, so that a plan shows an overrun even while the workload waits for another.
        let unread = |cause| format!("cannot check the quota: {cause}; check the kubeconfig's rights");
        let quota = quota.as_mut().map_err(|cause| WorkloadWait::OverQuota(unread(cause)))?;
        for objects in workload.decision.iter().flat_map(|decision| &decision.later_stages) {
            quota.supposing(objects).check(name).map_err(WorkloadWait::OverQuota)?;
        }
        quota.check(name).map_err(WorkloadWait::OverQuota)?;
        self.obstacle(workload).map_or(Ok(()), Err)?;
        let mut tasks = Vec::new();
        for (object, change) in workload.changes() {
            let in_the_way = self.objects_in_the_way(object, change.replaces_pods);
            // Nothing is deleted before the server has accepted every successor.
            if let Some(dry_run) = self.dry_run_of_successor(object, &in_the_way) {
                tasks.insert(0, dry_run);
            }
            for (key, live) in in_the_way {
                step.actions.push(Action::new(Impact::Destructive, format!("delete {key}, which is in the way")));
                tasks.extend(self.live.address(key).map(|it| WorkloadTask::Delete(vec![(it, uid(live).to_owned())])));
            }
        }
        step.actions.extend(self.actions_of(workload)?);
        quota.reserve(name);
        // The workload's own Secrets go before its chart, whose hooks may need them.
        step.tasks = tasks.into_iter().chain(self.apply_tasks(workload)).chain(step.tasks).collect();
        Ok(step)
    }

    /// The tasks that apply the workload's own objects. An object that someone else made is saved first.
    fn apply_tasks(&self, workload: &WorkloadState) -> Vec<WorkloadTask> {
        let (orb, mut tasks, mut bodies) = (&self.env.owner.id, Vec::new(), Vec::new());
        for (object, _) in workload.changes().filter(|(object, _)| object.role == ObjectRole::Own) {
            let (key, live) = (&object.key, self.live.get(&object.key));
            let mut body = drift::body_to_apply(object, live, orb, self.env.now);
            let is_taken_over = live.is_some_and(|it| marks::is_new_to(it, orb)) && !workload.entry.flags.adopt;
            if is_taken_over
                && original::is_restorable(key)
                && let Some(address) = self.live.address(key)
            {
                body.put(&["metadata", "annotations", marks::FOUND], marks::SAVED);
                tasks.push(WorkloadTask::SaveOriginal(key.clone(), address));
            }
            bodies.push((object.clone(), body));
        }
        for object in workload.outdated().filter(|it| it.role != ObjectRole::Hook && !workload.held.contains(&it.key)) {
            let is_autoscaled = self.live.autoscaled.contains(&object.key);
            if self.live.get(&object.key).is_some_and(|it| managers::preparation(object, it, is_autoscaled).is_some())
                && let Some(address) = self.live.address(&object.key)
            {
                tasks.push(WorkloadTask::PrepareManagers { object: object.clone(), address, is_autoscaled });
            }
        }
        tasks.push(WorkloadTask::Apply(bodies, self.live.catalog.clone()));
        tasks
    }

    /// Restarts the pods of a chart whose Secrets have changed.
    fn restart_step(&self, workload: &WorkloadState) -> Option<WorkloadStep> {
        let mut step = WorkloadStep::new(workload.name(), WorkloadRecord::default());
        for object in workload.objects() {
            if let Some(stamp) = restart::missing_stamp(object, self.live)
                && let Some(address) = self.live.address(&object.key)
            {
                let mut patch = Value::Null;
                patch.put(&restart::STAMP, stamp);
                step.push(Action::safe(format!("restart {}", object.key)), WorkloadTask::Patch(address, patch));
            }
        }
        step.unless_empty()
    }

    /// An outage is reported whatever else the workload does or waits for.
    fn report_outage(&mut self, workload: &WorkloadState) {
        let path = &workload.entry.path;
        if workload.is_applied() && !workload.baselines.is_empty() {
            self.plan.last_good(path, READY, json!(workload.baselines));
        }
        let (cause, wait_kind) = match &workload.outage {
            Some(ObjectHealth::Failed(cause)) if !self.is_on_trial(workload) => (cause, WaitKind::Blocked),
            Some(ObjectHealth::Failed(cause) | ObjectHealth::Progressing(cause)) => (cause, WaitKind::Soon),
            _ => return,
        };
        let reason = WorkloadWait::Down { cause: cause.clone(), wait_kind };
        self.wait(path, &reason);
    }

    /// For a workload with nothing to do: what it still waits for, or else where it can be reached.
    fn report_health(&mut self, workload: &WorkloadState) {
        let entry = &workload.entry;
        let reason = match (workload.decision.as_ref().and_then(|it| it.wait.clone()), workload.health.clone()) {
            (Some(wait), _) => WorkloadWait::Strategy(wait),
            _ if workload.outage.is_some() => return,
            (_, ObjectHealth::Failed(cause)) if !self.is_on_trial(workload) => WorkloadWait::Failed(cause),
            (_, ObjectHealth::Failed(cause) | ObjectHealth::Progressing(cause)) => WorkloadWait::Unready { cause },
            (_, ObjectHealth::Ready) if entry.adapted.blueprint.announce => return self.announce(workload),
            (_, ObjectHealth::Ready) => return,
        };
        self.wait(&entry.path, &reason);
    }

    fn announce(&mut self, workload: &WorkloadState) {
        let (live, nodes) = (self.live, &self.observed.nodes);
        let services = workload.objects().filter(|object| object.key.kind == "Service");
        for address in services.filter_map(|service| address(live.get(&service.key)?, nodes)) {
            self.plan.notice(&workload.entry.path, Target::whole(), format!("serves http://{address}"));
        }
    }
}

/// Where a Service can be reached from outside the cluster.
fn address(service: &Value, nodes: &[Value]) -> Option<String> {
    let (port, ingress) = (&service["spec"]["ports"][0], &service["status"]["loadBalancer"]["ingress"][0]);
    let ready = nodes.iter().filter(|node| condition(node, "Ready", "True").is_some());
    let addresses = || ready.clone().flat_map(|node| node["status"]["addresses"].items());
    let on_node =
        ["ExternalIP", "InternalIP"].iter().find_map(|kind| addresses().find(|address| address["type"] == *kind));
    let (host, port) = match ingress["ip"].as_str().or(ingress["hostname"].as_str()) {
        Some(host) => (host, &port["port"]),
        None => (on_node?["address"].text(), &port["nodePort"]),
    };
    let port = u16::try_from(port.as_u64()?).ok()?;
    Some(host.parse::<IpAddr>().map_or(format!("{host}:{port}"), |ip| SocketAddr::new(ip, port).to_string()))
}
