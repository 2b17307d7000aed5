//! The changes that are running or due, as the status page shows them. Targets that get the same change share a line.

use std::collections::BTreeMap;

use orbiter_engine::names::TreePath;
use orbiter_engine::report::{Impact, StepLine};
use serde::Serialize;

const MOST_CHANGES: usize = 200;
const MOST_DIFF_LINES: usize = 100;
const LONGEST_DIFF_LINE: usize = 400;

#[derive(Default, Serialize)]
pub struct PendingChanges {
    changes: Vec<PendingChange>,
    /// How many more there are.
    omitted: usize,
}

#[derive(Serialize)]
struct PendingChange {
    #[serde(rename = "node")]
    path: TreePath,
    targets: Vec<String>,
    action: String,
    impact: Impact,
    diff: Option<String>,
}

impl PendingChanges {
    pub fn of<'a>(steps: impl Iterator<Item = &'a StepLine>) -> Self {
        let (mut changes, mut indexes) = (Vec::new(), BTreeMap::new());
        for StepLine { path, target, action, impact, diff, .. } in steps {
            let next = indexes.len();
            let index = *indexes.entry((path, action, diff)).or_insert(next);
            if index == next && index < MOST_CHANGES {
                let (path, action, diff) = (path.clone(), action.clone(), diff.as_deref().map(abridge));
                changes.push(PendingChange { path, targets: Vec::new(), action, impact: *impact, diff });
            }
            if let Some(change) = changes.get_mut(index).filter(|_| !target.is_empty()) {
                change.targets.push(target.clone());
            }
        }
        changes.iter_mut().for_each(|change| change.targets.sort());
        Self { omitted: indexes.len() - changes.len(), changes }
    }
}

fn abridge(diff: &str) -> String {
    let cut = |line: &str| line.chars().take(LONGEST_DIFF_LINE).collect::<String>();
    let omitted = diff.lines().count().saturating_sub(MOST_DIFF_LINES);
    let rest = (omitted > 0).then(|| format!("  and {omitted} more lines; run `orbiter plan --json`"));
    diff.lines().take(MOST_DIFF_LINES).map(cut).chain(rest).collect::<Vec<_>>().join("\n")
}
