//! Follows each wait and error of a report down to its root causes. It reads nothing but the report.

mod graph;
#[cfg(test)]
mod tests;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use self::graph::{CauseGraph, Vertex};
use crate::names::TreePath;
use crate::report::{AffectedPlace, Report};
pub use crate::report::{Fault, RootCause};
use crate::words::list;

impl Report {
    /// Call this after any change to the waits or the errors.
    pub fn find_causes(&mut self) {
        self.causes = root_causes(self, |_, _| true);
    }
}

/// The roots that have the same code and say the same, as when a service dies on twenty machines.
struct RootGroup<'a> {
    cause: RootCause,
    subjects: BTreeSet<&'a str>,
}

/// The root causes of the waits and errors at the places that `is_wanted` accepts, worst and widest first.
pub fn root_causes(report: &Report, is_wanted: impl Fn(&TreePath, &str) -> bool) -> Vec<RootCause> {
    let graph = CauseGraph::of(report);
    let mut groups = BTreeMap::new();
    for (root, paths) in graph.roots() {
        let vertex = |index: usize| &graph.vertices[index];
        let lines = || paths.iter().map(|path| vertex(path.vertex)).filter(|it| it.is_line);
        // The paths are in the order of their length.
        let is_wanted = |it: &Vertex<'_>| it.is_line && is_wanted(it.path, it.target);
        let Some(outermost) = paths.iter().rposition(|path| is_wanted(vertex(path.vertex))) else { continue };
        let inwards = || std::iter::successors(Some(outermost), |index| paths[*index].towards_root);
        let mut chain: Vec<_> = inwards().map(|index| fault(vertex(paths[index].vertex))).collect();
        // A finding that several entries share is filed under the one whose chain this is.
        let mut tree_path = vertex(paths[outermost].vertex).path;
        for (link, index) in chain.iter_mut().zip(inwards()) {
            let vertex = vertex(paths[index].vertex);
            tree_path = if vertex.is_line { vertex.path } else { tree_path };
            link.path = tree_path.clone();
        }
        let Some(fault) = chain.pop() else { continue };
        let cause = RootCause {
            fault,
            state: lines().map(|it| it.state).max().unwrap_or_default(),
            chain,
            affects: lines().map(|it| AffectedPlace { path: it.path.clone(), target: it.target.to_owned() }).collect(),
        };
        let root_key = if vertex(root).is_line { None } else { Some(root) };
        let group = match groups.entry((vertex(root).code, vertex(root).text, root_key)) {
            Entry::Vacant(entry) => entry.insert(RootGroup { cause, subjects: BTreeSet::new() }),
            Entry::Occupied(entry) => {
                let group = entry.into_mut();
                group.cause.state = group.cause.state.max(cause.state);
                group.cause.affects.extend(cause.affects);
                if cause.chain.len() > group.cause.chain.len() {
                    (group.cause.fault, group.cause.chain) = (cause.fault, cause.chain);
                }
                group
            }
        };
        group.subjects.insert(vertex(root).subject());
    }
    let finish = |RootGroup { mut cause, subjects }: RootGroup<'_>| {
        cause.fault.subject = list(&Vec::from_iter(subjects));
        cause.affects.sort();
        cause.affects.dedup();
        cause
    };
    let mut causes: Vec<_> = groups.into_values().map(finish).collect();
    causes.sort_by_key(|cause| std::cmp::Reverse((cause.state, cause.affects.len())));
    causes
}

/// Messages read "cause; next step". One of several lines is left whole.
fn fault(vertex: &Vertex<'_>) -> Fault {
    let parts = vertex.text.rsplit_once("; ").filter(|_| !vertex.text.contains('\n'));
    Fault {
        path: vertex.path.clone(),
        subject: vertex.subject().to_owned(),
        code: vertex.code.to_owned(),
        message: parts.map_or(vertex.text, |(cause, _)| cause).to_owned(),
        next_step: parts.map(|(_, next_step)| next_step.to_owned()),
        evidence: vertex.evidence.map(str::to_owned),
    }
}
