//! What each pool's new machines are made from: the tree's shape, or the last good one if the tree's has failed.

use orbiter_engine::disruption::Change;
use orbiter_engine::kind::Env;
use orbiter_engine::names::Name;
use orbiter_engine::plan::Plan;
use serde_json::json;

use super::spec::Cloud;
use super::{MachineShape, Server};

pub struct ServerTemplate {
    /// The change to the tree's shape.
    change: Change,
    desired: MachineShape,
    last_good: Option<MachineShape>,
    has_failed: bool,
}

impl ServerTemplate {
    pub fn new(cloud: &Cloud, pool: &Name, desired: &MachineShape, env: &Env) -> Self {
        let (subject, trials) = (format!("the machine template of {}/{pool}", cloud.name), &env.stored.trials);
        let last_good: Option<MachineShape> = trials.last_good(&cloud.path, &subject);
        let mut change = Change::new(subject, desired.digest());
        if let Some(last_good) = &last_good {
            change = change.replacing(last_good.digest());
        }
        change.retry_after = cloud.pools.get(pool).and_then(|pool| pool.requests.retry_after(env.now));
        Self { has_failed: trials.has_failed(&change), change, desired: desired.clone(), last_good }
    }

    /// The shape of a new machine. The zones are always the tree's.
    pub fn shape(&self) -> MachineShape {
        let last_good = if self.has_failed { self.last_good.as_ref() } else { None };
        MachineShape { zones: self.desired.zones.clone(), ..last_good.unwrap_or(&self.desired).clone() }
    }

    /// Whether the shape's trial has failed, or is to be repeated, since the query.
    pub fn is_stale(&self, env: &Env) -> bool {
        self.has_failed != env.stored.trials.has_failed(&self.change)
    }

    pub fn has_desired_shape(&self, server: &Server) -> bool {
        server.tags.shape == self.desired.digest()
    }

    /// After a failure, the machines of the failed shape are the ones to be replaced, and all others stay.
    pub fn is_outdated(&self, server: &Server) -> bool {
        self.has_desired_shape(server) == self.is_rolled_back() || !self.desired.zones.contains(&server.zone)
    }

    fn is_rolled_back(&self) -> bool {
        self.has_failed && !self.is_known_good()
    }

    fn is_known_good(&self) -> bool {
        self.last_good.as_ref().is_some_and(|last_good| last_good.digest() == self.desired.digest())
    }

    /// The change that a new machine carries. `booted` are the pool's machines that have come up.
    ///
    /// After a failure with no last good shape, this is the failed change, so admission allows no new machine.
    pub fn carried(&self, booted: &[&Server]) -> Option<Change> {
        let is_trial = if self.has_failed {
            self.last_good.is_none()
        } else {
            !self.is_known_good() && booted.iter().any(|server| !self.has_desired_shape(server))
        };
        is_trial.then(|| self.change.clone())
    }

    /// Tells the engine which of the pool's machines lack the tree's shape, or that all work with it.
    pub fn report(&self, cloud: &Cloud, servers: &[&Server], works: impl Fn(&Server) -> bool, plan: &mut Plan) {
        let lacking: Vec<_> =
            servers.iter().filter(|it| self.is_rolled_back() || !self.has_desired_shape(it)).collect();
        for server in &lacking {
            plan.lacks(&cloud.path, &server.tags.name, self.change.clone());
        }
        if lacking.is_empty() && servers.iter().any(|server| works(server)) {
            plan.last_good(&cloud.path, &self.change.subject, json!(self.desired));
        }
    }
}
