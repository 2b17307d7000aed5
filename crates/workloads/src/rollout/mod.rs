//! `App.spec.rollout`: a new revision runs as a copy beside the stable Deployment, and gets its traffic step by step.
//!
//! `observe` reads, `plan` moves the `note` on, and `course` derives the objects and the edits of the routes from it.

mod adapt;
mod check;
mod course;
mod note;
mod objects;
mod observe;
mod plan;
mod reason;
pub mod route;
mod routing;
mod spec;
mod strategy;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use note::Note;
use objects::App;
use orbiter_engine::plan::Action;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::Node;
use routing::{Edit, Routing};
use serde_json::{Value, json};
pub use spec::Spec;
use strategy::Strategy;

use crate::object::marks::TRACK_LABEL;
use crate::object::{DEPLOYMENT, Object, marks};
use crate::pilot::{Course, Move, Pilot, Sight, Teardown};

/// `written` is the node that `spec` was read from, and `service` the app's.
pub fn pilot(node: &mut Adapt<'_>, spec: &Spec, written: &Node, service: Option<&Value>) -> Option<Arc<dyn Pilot>> {
    Some(Arc::new(Rollout(adapt::strategy(node, spec, written, service)?)))
}

/// The pilot of a workload that lost its `rollout`, or left the tree, in the middle of one.
pub fn heir(note: &Value) -> Option<Arc<dyn Pilot>> {
    Note::read(note).attempt.map(|_| Arc::new(Heir) as _)
}

struct Rollout(Strategy);

#[async_trait]
impl Pilot for Rollout {
    async fn steer(&self, sight: &Sight<'_>, mut declared: Vec<Object>) -> anyhow::Result<Course> {
        let mut note = Note::read(sight.note);
        if !declared.iter().any(|object| note.app.as_ref() == Some(&object.key)) {
            if note.attempt.is_some() {
                return Heir.steer(sight, declared).await;
            }
            note = Note::default();
        }
        let mut take = |kind: &str| declared.extract_if(.., |it| it.key.kind == kind).next().context("not an app");
        let app = App { deployment: take(DEPLOYMENT)?, service: take("Service")? };
        let seen = observe::observe(sight, &self.0, &app, note.attempt.as_ref()).await?;
        let planner = plan::Planner { strategy: &self.0, app: &app, seen: &seen, now: sight.now };
        let (mut course, edits) = planner.course(note);
        course.objects.extend(declared);
        Ok(Course { moves: moves(sight, &seen.routing, edits)?, ..course })
    }

    async fn tear_down(&self, sight: &Sight<'_>) -> anyhow::Result<Teardown> {
        Heir.tear_down(sight).await
    }
}

struct Heir;

#[async_trait]
impl Pilot for Heir {
    async fn steer(&self, sight: &Sight<'_>, objects: Vec<Object>) -> anyhow::Result<Course> {
        let note = Note::read(sight.note);
        let (Some(app), Some(attempt)) = (&note.app, &note.attempt) else {
            return Ok(Course { objects, ..Course::default() });
        };
        let routing = observe::routing(sight, app, &attempt.copy, Some(attempt)).await?;
        let (course, edits) = course::abandon(note, &routing, strategy::DEADLINE, sight.now);
        Ok(Course { objects, moves: moves(sight, &routing, edits)?, ..course })
    }

    /// The routes outlive the app, so they are left as their owners wrote them.
    async fn tear_down(&self, sight: &Sight<'_>) -> anyhow::Result<Teardown> {
        let note = Note::read(sight.note);
        let (Some(app), Some(attempt)) = (&note.app, &note.attempt) else { return Ok(Teardown::default()) };
        let routing = observe::routing(sight, app, &attempt.copy, Some(attempt)).await?;
        let (edits, wait) = course::leave(&routing);
        let holds_objects = !edits.is_empty() || wait.is_some();
        Ok(Teardown { holds_objects, moves: moves(sight, &routing, edits)?, wait })
    }
}

fn moves(sight: &Sight<'_>, routing: &Routing, edits: Vec<Edit>) -> anyhow::Result<Vec<Move>> {
    edits.into_iter().map(|edit| carry_out(sight, routing, edit)).collect()
}

fn carry_out(sight: &Sight<'_>, routing: &Routing, edit: Edit) -> anyhow::Result<Move> {
    let app = routing.app.clone();
    Ok(match edit {
        Edit::Route(key, split) => {
            let traffic = split.as_ref().map(|split| split.traffic.clone()).unwrap_or_default();
            let (action, address) = (Action::safe(format!("set {key} to {traffic}")), sight.address(&key)?);
            Move::new(action, move |cluster| {
                let (key, address, app, split) = (key.clone(), address.clone(), app.clone(), split.clone());
                async move { route::write::set_split(&cluster, (&key, &address), &app, split.as_ref()).await }
            })
        }
        // The Service is among the objects too, but those may be held back.
        Edit::Service(track) => {
            let address = sight.address(&app)?;
            Move::new(Action::safe(format!("switch {app} to the {track} pods")), move |cluster| {
                let (address, patch) = (address.clone(), json!({"spec": {"selector": {TRACK_LABEL: track}}}));
                async move { cluster.patch(&address, marks::MANAGER, &patch).await }
            })
        }
    })
}
