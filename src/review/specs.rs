//! The changed keys of the orb, its providers and its clusters. Each kind says what its own keys do.

use std::collections::BTreeMap;

use orbiter_engine::kind::{ChangedKey, EditEffect, Reviewable};
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{Action, Impact, Plan, TargetMessage};
use orbiter_engine::report::WaitingLine;
use orbiter_engine::tree::Orb;

use super::Review;
use super::fields::{self, FieldDifference, Fields, SpecFields};

const CHANGES_EGRESS: EditEffect =
    EditEffect(Impact::Disruptive, "change the proxy or the CAs, and drain and restart the nodes of clusters");

impl Review<'_> {
    pub(super) fn spec(&mut self, path: &TreePath, existed: bool) {
        let (old, new) = (SpecFields::of(self.old.filter(|_| existed), path), SpecFields::of(Some(self.new), path));
        let mut by_effect: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for difference in fields::differences(&old.values, &new.values) {
            let key = changed_key(&difference, &old.values, &new.values);
            let effect = match kind_of(self.new, path) {
                Some(kind) => kind.effect_of(&key),
                // The rest of the Orb's spec shows in what is rendered from it.
                None => matches!(key.path[..], ["proxy" | "trustedCas", ..]).then_some(CHANGES_EGRESS),
            };
            if let Some(effect) = effect {
                by_effect.entry(if existed { effect } else { EditEffect::HARMLESS }).or_default().push(difference);
            }
        }
        for (EditEffect(impact, text), differences) in by_effect {
            self.step(path, "", Action { diff: old.diff(&new, &differences), ..Action::new(impact, text) });
        }
    }

    /// Shows what a takeoff would refuse or lose, for a provider or cluster that has the same kind in both trees.
    pub(super) fn check_edit(&mut self, path: &TreePath) {
        let (Some(old), Some(kind)) = (self.old, kind_of(self.new, path)) else { return };
        let Some(baseline) = kind_of(old, path).map(|kind| kind.baseline(old)) else { return };
        let mut found = Plan::default();
        kind.check_edit(self.new, &baseline, &mut found);
        for wait in found.waiting {
            let TargetMessage { path, target, text } = wait.message;
            self.report.waiting.push(WaitingLine::new(path, target.to_string(), &wait.code, text, true));
        }
        for step in found.steps {
            for action in step.actions {
                self.step(&step.path, &step.target.to_string(), action);
            }
        }
    }
}

/// The provider or cluster that is this entry or contains it.
fn kind_of<'a>(orb: &'a Orb, path: &TreePath) -> Option<&'a dyn Reviewable> {
    let provider = orb.providers.values().find(|entry| entry.path.contains(path));
    let cluster = || orb.clusters.values().find(|entry| entry.path.contains(path));
    provider.map(|entry| &*entry.adapted as &dyn Reviewable).or_else(|| Some(&*cluster()?.adapted))
}

fn changed_key<'a>(difference: &FieldDifference<'a>, old: &Fields, new: &Fields) -> ChangedKey<'a> {
    let FieldDifference { path, .. } = *difference;
    let has = |fields: &Fields, start: &[String]| {
        fields.range(start.to_vec()..).next().is_some_and(|(other, _)| other.starts_with(start))
    };
    let is_set = |value: &&str| *value != "null";
    let shared_depth =
        (1..=path.len()).take_while(|depth| has(old, &path[..*depth]) && has(new, &path[..*depth])).count();
    ChangedKey {
        path: path.iter().map(String::as_str).collect(),
        old: difference.old.filter(is_set),
        new: difference.new.filter(is_set),
        shared_depth,
    }
}
