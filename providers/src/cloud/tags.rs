//! Keeps the tree's `tags`, and those that the cloud's controllers look for, on what exists already.

use std::collections::BTreeSet;

use orbiter_engine::kind::ProviderInput;
use orbiter_engine::plan::{Action, Plan, Target, WaitKind, WaitReason};
use serde_json::json;

use super::observed::ObservedCloud;
use super::resources::ResourceChanges;
use super::{TagChange, digest, journal};

/// The subject under which the state keeps the tag keys that the tree has set. No other tag is ever removed.
const SUBJECT: &str = "the keys of the tags";

/// The claim or the Service for which a cloud's controller has made a resource. `tag` looks up one of its tags.
pub fn made_for<'a>(tag: impl Fn(&str) -> Option<&'a str>) -> Option<String> {
    let of_claim = |part: &str| tag(&format!("kubernetes.io/created-for/pvc/{part}"));
    match of_claim("namespace").zip(of_claim("name")) {
        Some((namespace, name)) => Some(format!("the claim {namespace}/{name}")),
        None => tag("kubernetes.io/service-name").map(|service| format!("the Service {service}")),
    }
}

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum TagWait {
    #[error("were changed, and the cloud does not list that yet")]
    TagsNotListed,
}

impl WaitReason for TagWait {
    fn wait_kind(&self) -> WaitKind {
        WaitKind::Soon
    }
}

impl ObservedCloud {
    /// Resources that have a change in `changing` get their tags afterwards.
    pub(super) fn plan_tags(&self, changing: &ResourceChanges, input: &ProviderInput<'_>, plan: &mut Plan) {
        let (cloud, own) = (self.cloud(), &self.cloud().region.tags);
        let recorded: BTreeSet<String> = input.env.stored.trials.last_good(&cloud.path, SUBJECT).unwrap_or_default();
        let machines = self.live().map(|server| (journal::machine(&server.tags.name), None, &server.tagged));
        let resources = self.listing.resources.values().filter(|it| !changing.contains_key(&it.key));
        let resources = resources.map(|it| (it.key.to_string(), Some(&it.key), &it.tagged));
        let (mut actions, mut changes) = (Vec::new(), Vec::new());
        for (name, key, tagged) in machines.chain(resources) {
            let Some(tagged) = tagged else { continue };
            let is_dropped = |key: &&String| !own.contains_key(*key) && tagged.tags.contains_key(*key);
            let mut change =
                TagChange { set: own.clone(), remove: recorded.iter().filter(is_dropped).cloned().collect() };
            let present = change.applied_to(&tagged.tags);
            change.set.extend(cloud.driver.controller_tags(&self.executor.scope, key, &present));
            change.remove.retain(|key| !change.set.contains_key(key));
            if change.applied_to(&tagged.tags) != tagged.tags {
                actions.push(Action::safe(format!("tag the {name}")));
                changes.push((tagged.clone(), change));
            }
        }
        let is_done = changes.is_empty() && changing.is_empty() && self.listing.outage.is_none();
        let keys: BTreeSet<_> = own.keys().chain(recorded.iter().filter(|_| !is_done)).cloned().collect();
        if keys != recorded && !self.listing.resources.is_empty() {
            plan.last_good(&cloud.path, SUBJECT, json!(keys));
        }
        if changes.is_empty() {
            return;
        }
        let subject = format!(
            "tags {}",
            digest(
                &json!([own, recorded.iter().filter(|key| !own.contains_key(*key)).collect::<Vec<_>>()]).to_string()
            )
        );
        if self.recent.contains_key(&subject) {
            return plan.wait(&cloud.path, Target::part("tags"), &TagWait::TagsNotListed);
        }
        let executor = self.executor.clone();
        let retag = async move |context| executor.retag(&context, subject, &changes).await;
        plan.step(&cloud.path, Target::part("tags"), actions, retag);
    }
}
