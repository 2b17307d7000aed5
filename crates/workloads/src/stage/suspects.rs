//! Picks the objects of a workload whose diagnosis may say why it is not ready.

use super::observed::ObservedObjects;
use crate::diagnosis::{MOST_OBJECTS, Suspect};
use crate::object::health::{ObjectHealth, health};
use crate::object::{Object, ObjectKey, ObjectRole};

pub fn suspects(observed: &ObservedObjects, workload: &str) -> Vec<Suspect> {
    let unready = |key: &ObjectKey| {
        let live = observed.live.peek(key).filter(|live| health(&key.kind, live) != ObjectHealth::Ready)?;
        Some(Suspect::Unready(key.clone(), live.into_owned()))
    };
    let Some(Ok(state)) = observed.compared.get(workload) else { return Vec::new() };
    let installed = state.release.as_ref().and_then(|release| observed.releases.get(&release.id)?.as_ref().ok());
    let has_failed = installed.and_then(|it| it.progress.attempt.as_ref()).is_some_and(|it| it.failure.is_some());
    let suspect = |object: &Object| {
        if object.role != ObjectRole::Hook {
            return unready(&object.key);
        }
        let has_run = has_failed && (object.runs_on("install") || object.runs_on("upgrade"));
        let address = observed.live.address(&object.key);
        let address = address.filter(|_| has_run && matches!(object.key.kind.as_str(), "Job.batch" | "Pod"))?;
        Some(Suspect::Hook(object.key.clone(), address))
    };
    // A strategy retains objects that it no longer applies, such as the Job of a failed check.
    let retained = state.decision.iter().flat_map(|decision| &decision.retained);
    let retained = retained.filter(|key| state.objects().all(|object| object.key != **key)).filter_map(unready);
    state.objects().filter_map(suspect).chain(retained).take(MOST_OBJECTS).collect()
}
