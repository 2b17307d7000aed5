//! What a rollout's note means for the cluster: its objects, the edits of its routes, and what people are told. No I/O.

use std::time::Duration;

use jiff::Timestamp;

use super::check::Probe;
use super::note::{Attempt, Note, Phase};
use super::objects::{job_of, service_of};
use super::plan::{Next, Planner, position, unwind};
use super::reason::Reason;
use super::route::Traffic;
use super::routing::{Edit, Routing};
use super::strategy::Task;
use crate::object::{Object, secrets_used};
use crate::pilot::{Course, Wait};

impl Planner<'_> {
    /// The course lacks the app's Secrets, and its moves are the edits.
    pub fn course(&self, mut note: Note) -> (Course, Vec<Edit>) {
        let (app, routing, track) = (self.app, &self.seen.routing, self.strategy.style.track());
        note.app = Some(app.deployment.key.clone());
        let next = self.next(&mut note);
        let mut course = told(&next, &note);
        let traffic = note.attempt.as_ref().map_or(Traffic::NONE, |attempt| self.traffic(attempt));
        let (target, promoted) = (app.revision(), note.attempt.as_ref().filter(|it| it.phase == Phase::Promoting));
        let stable = promoted.map(|attempt| &attempt.revision).or(note.stable.as_ref()).unwrap_or(&target);
        course.objects = vec![app.stable(stable), app.service(routing.track(&traffic))];

        let running = note.stable.iter().chain(note.attempt.as_ref().map(|attempt| &attempt.revision));
        course
            .spared
            .extend(running.map(|revision| app.stable(revision)).flat_map(|it| secrets_used(&it.key, &it.body)));
        course.spared.extend(note.failure.as_ref().and_then(|failure| failure.job.clone()));
        let copies = |replicas| [app.copy(track, replicas), app.copy_service(track)];
        match &note.attempt {
            Some(attempt) => {
                if let Phase::Trial(_) = attempt.phase {
                    course.objects.extend(copies(attempt.replicas).into_iter().chain(self.job(attempt)));
                }
                course.progress = Some(format!("{}, {}", self.stage(&note, attempt), routing.current()));
            }
            None if next == Next::Start => {
                let first = self.strategy.replicas(0, self.full());
                course.objects.extend(copies(first));
                let whole = app.copy(track, first.max(self.full()));
                course.later = vec![vec![whole.clone()], vec![whole, app.stable(&target)]];
                course.progress = Some(format!("revision {} is next, {}", target.id, routing.current()));
            }
            None if next == Next::Rest => {
                course.notices.extend(self.obstacle().map(|cause| format!("no rollout could start: {cause}")));
            }
            None if stable.id != target.id => {
                course.progress = Some(format!("still at revision {}, {}", stable.id, routing.current()));
            }
            None => {}
        }
        (course, routing.edits(&traffic))
    }

    fn job(&self, attempt: &Attempt) -> Option<Object> {
        let Phase::Trial(trial) = &attempt.phase else { return None };
        let Task::Check(check) = &self.strategy.steps[position(self.strategy, trial)?].task else { return None };
        let Probe::Job(pod) = &check.probe else { return None };
        (!trial.is_down).then(|| self.app.job(job_of(attempt), pod, check.failures))
    }

    fn stage(&self, note: &Note, attempt: &Attempt) -> String {
        let id = &attempt.revision.id;
        let stage = match &attempt.phase {
            Phase::Trial(trial) => {
                let step = &self.strategy.steps[position(self.strategy, trial).unwrap_or_default()];
                format!("at {}", self.strategy.name_of(step))
            }
            Phase::Promoting => "is being promoted".to_owned(),
            _ if note.stable.as_ref().is_some_and(|stable| stable.id == *id) => "is promoted".to_owned(),
            _ if note.failure.is_some() => "has failed".to_owned(),
            _ => "is withdrawn".to_owned(),
        };
        format!("revision {id} {stage}")
    }
}

/// For an attempt whose app has no `rollout` any more, or has another name. The course lacks the workload's objects.
pub fn abandon(mut note: Note, routing: &Routing, deadline: Duration, now: Timestamp) -> (Course, Vec<Edit>) {
    let next = unwind(&mut note, routing, deadline, now);
    (told(&next, &note), routing.edits(&Traffic::NONE))
}

/// For an app that is about to go. Its objects stay while there is an edit or a wait.
pub fn leave(routing: &Routing) -> (Vec<Edit>, Option<Wait>) {
    let edits = routing.edits(&Traffic::NONE);
    let paused = routing.unwritten(&Traffic::NONE).filter(|_| edits.is_empty());
    (edits, paused.map(|cause| Wait::of(&Reason::Paused(cause))))
}

fn told(next: &Next, note: &Note) -> Course {
    let mut course = Course { note: serde_json::to_value(note).unwrap_or_default(), ..Course::default() };
    course.spared.extend(note.attempt.iter().flat_map(|it| [it.copy.clone(), service_of(&it.copy)]));
    match next {
        Next::Noted(news) => course.news = Some(news.clone()),
        Next::Wait(reason) => course.wait = Some(Wait::of(reason)),
        Next::Rest | Next::Start => {}
    }
    course
}
