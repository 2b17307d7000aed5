//! Turns the planner's choices for a worker into objects, actions and waits for the stage. No I/O.

use std::collections::BTreeSet;

use orbiter_kube::Discovery;
use serde_json::Value;

use super::ensure::TemporalExecutor;
use super::objects;
use super::observe::WorkerObservation;
use super::plan::{self, Size, TemporalChange, WorkerPlanner, WorkerWait};
use super::state::{BuildId, ObservedWorker};
use super::transport::TemporalError;
use crate::object::health::has_stopped;
use crate::object::references::configuration_of;
use crate::object::{DEPLOYMENT, Json, Object, ObjectKey, fields, marks, uid};
use crate::strategy::{ObservedStrategy, ObservedTeardown, StrategyAction, StrategyDecision, StrategyWait};
use crate::strategy::{Teardown, address};

impl ObservedStrategy for WorkerObservation {
    fn decide(&self, declared: Vec<Object>, catalog: &Discovery) -> anyhow::Result<StrategyDecision> {
        let notices = self.strays.iter().map(|live| WorkerWait::Stray(key_of(live)).to_string()).collect();
        let mut decision = StrategyDecision { retained: self.retained_objects(), notices, ..Default::default() };
        let observed = match &self.state {
            Ok(observed) => observed,
            // A wrong address or key would stop every build, so no build is changed until Temporal answers.
            Err(error) => {
                decision.retained.extend(declared.iter().map(|object| object.key.clone()));
                decision.objects = if self.builds.is_empty() { declared } else { Vec::new() };
                decision.wait = Some(StrategyWait { is_outage: !self.builds.is_empty(), ..unreadable(error) });
                return Ok(decision);
            }
        };
        let planner = WorkerPlanner { policy: &self.worker.policy, observed, identity: &self.identity, now: self.now };
        let planned = planner.plan();
        decision.progress = planner.progress();
        decision.notices.extend(planned.notices);
        match planned.wait {
            Some(reason) if reason.is_progress() && !self.worker.waits => decision.notices.push(reason.to_string()),
            reason => decision.wait = reason.as_ref().map(StrategyWait::of),
        }
        let current = observed.deployment.as_ref().and_then(|it| self.builds.get_key_value(it.current.as_ref()?));
        if let Some((build, live)) = current
            && has_stopped(DEPLOYMENT, live, 1, self.now)
        {
            decision.wait =
                Some(StrategyWait { is_outage: true, ..StrategyWait::of(&WorkerWait::Down(build.clone())) });
        }
        for object in declared {
            if object.key.kind == DEPLOYMENT {
                for (id, size) in &planned.sizes {
                    decision.objects.push(self.sized(&object, id, *size, planned.keep_connection.contains(id)));
                }
            } else {
                decision.objects.push(object);
            }
        }
        decision.actions = self.actions(observed, planned.changes, catalog)?;
        Ok(decision)
    }
}

impl ObservedTeardown for WorkerObservation {
    fn decide(&self, catalog: &Discovery) -> anyhow::Result<Teardown> {
        let wait = match &self.state {
            Err(error) => unreadable(error),
            Ok(observed) => match plan::tear_down(observed, &self.identity) {
                Ok(changes) => {
                    let actions = self.actions(observed, changes, catalog)?;
                    return Ok(Teardown { holds_objects: !actions.is_empty(), actions, wait: None });
                }
                Err(reason) => StrategyWait::of(&reason),
            },
        };
        Ok(Teardown { holds_objects: true, actions: Vec::new(), wait: Some(wait) })
    }
}

impl WorkerObservation {
    /// An old build needs its Secrets and ConfigMaps even after they have left the tree.
    fn retained_objects(&self) -> BTreeSet<ObjectKey> {
        let needs = |live: &Value| {
            let key = key_of(live);
            configuration_of(&live["spec"]["template"], &key.namespace).into_iter().chain([key])
        };
        self.builds.values().chain(&self.strays).flat_map(needs).collect()
    }

    /// The tree has only the target's manifest. An old build's manifest is what was applied for it.
    fn sized(&self, target: &Object, id: &BuildId, size: Size, keeps_connection: bool) -> Object {
        let mut body = match self.builds.get(id) {
            Some(live) if *id != self.worker.policy.target => {
                let mut applied = fields::as_applied(live, "apps/v1", "Deployment", marks::MANAGER);
                if keeps_connection {
                    objects::guard(&mut applied);
                    applied
                } else {
                    objects::with_connection(applied, &self.worker.names, &self.worker.transport.connection)
                }
            }
            _ => Value::clone(&target.body),
        };
        if let Size::Exactly(replicas) = size {
            body.put(&["spec", "replicas"], replicas);
        }
        target.with_body(body)
    }

    fn actions(
        &self,
        observed: &ObservedWorker,
        changes: Vec<TemporalChange>,
        catalog: &Discovery,
    ) -> anyhow::Result<Vec<StrategyAction>> {
        let locate = |(id, live): (&BuildId, &Value)| {
            anyhow::Ok((id.clone(), (address(&key_of(live), catalog)?, uid(live).to_owned())))
        };
        let executor = TemporalExecutor {
            worker: self.worker.clone(),
            identity: self.identity.clone(),
            deployment: observed.deployment.clone().unwrap_or_default(),
            builds: self.builds.iter().map(locate).collect::<Result<_, _>>()?,
            gate_input: self.gate_input.clone(),
            now: self.now,
        };
        Ok(executor.actions(changes))
    }
}

fn key_of(deployment: &Value) -> ObjectKey {
    ObjectKey::listed(DEPLOYMENT, deployment)
}

fn unreadable(error: &TemporalError) -> StrategyWait {
    StrategyWait::of(&WorkerWait::Unknown { cause: error.to_string(), is_final: error.is_final() })
}
