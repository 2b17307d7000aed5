//! What a change to the tree means, from two versions of the repository alone: no identity, no network, no state.
//!
//! The review assumes that machines and clusters match the base commit, so it shows no drift.

mod fields;
mod hosts;
mod meaning;
mod secrets;
mod specs;
#[cfg(test)]
mod tests;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use orbiter_engine::code::Code;
use orbiter_engine::files::{FileError, Files};
use orbiter_engine::model::Flags;
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{Action, Impact, Loss, MissingConsent};
use orbiter_engine::report::{EntryLine, MessageLine, Report, State, StepLine, WaitingLine};
use orbiter_engine::tree::{self, Entry, Orb};
use orbiter_repo::Commit;

use crate::bastion::{Bastion, LoadedTree};
use crate::error::CommandResult;
use crate::kinds;

const ORPHANED: &str = "leaves the tree, and is left running as an orphan; `destroy: true` would remove it";

struct Review<'a> {
    /// `None` if the base has no tree that loads.
    old: Option<&'a Orb>,
    new: &'a Orb,
    /// The names of the secrets whose files differ.
    changed_secrets: BTreeSet<String>,
    report: Report,
}

/// `loaded` is the tree in `files`.
pub async fn compare(bastion: &Bastion, base: &Commit, files: &dyn Files, loaded: &LoadedTree) -> Result<Report> {
    let (dir, root) = (bastion.repository.dir(), TreePath::root());
    let old = kinds::load(&bastion.source(&base.files, None), &Default::default());
    let (old, old_workloads) = (old.as_ref().map(|(orb, _)| orb), old.as_ref().ok().map(|(_, it)| &**it));
    let mut review = Review::new(old.ok(), &loaded.orb);
    review.report.commit.clone_from(&base.id);
    let is_absent =
        |name: &&str| matches!(dir.join(name).and_then(|it| base.files.read(&it)), Err(FileError::Missing(_)));
    match &old {
        Ok(old) if old.name != loaded.orb.name => {
            review.block(&root, format!("an orb that has taken off cannot be renamed; keep the name {}", old.name));
        }
        Ok(_) => {}
        Err(_) if tree::FILE_NAMES.iter().all(is_absent) => review.notice(&root, "", "the orb is new"),
        Err(error) => {
            review.notice(&root, "", format!("all shows as new, since the base is not valid:\n{error}"));
            review.step(&root, "", Action::new(Impact::Destructive, "remove what is left out, which cannot be shown"));
        }
    }
    review.secrets(&*base.files, files, dir)?;
    review.spec(&root, review.old.is_some());
    review.entries();
    review.hosts();
    review.workloads(&bastion.workload_stage, old_workloads, &loaded.workloads, &bastion.cache_dir).await;
    loaded.notices.iter().for_each(|notice| review.notice(&root, "", notice));
    Ok(review.finish())
}

/// What the commit asks for that `base` did not. No workload is rendered, so each that differs is one step.
pub fn requests(bastion: &Bastion, base: &Commit, commit: &Commit) -> CommandResult<Vec<StepLine>> {
    let load = |commit: &Commit| kinds::load(&bastion.source(&commit.files, None), &Default::default());
    let ((old, old_workloads), (new, new_workloads)) = (load(base)?, load(commit)?);
    let mut review = Review::new(Some(&old), &new);
    review.secrets(&*base.files, &*commit.files, bastion.repository.dir())?;
    review.spec(&TreePath::root(), true);
    review.entries();
    review.hosts();
    review.workload_inputs(&old_workloads, &new_workloads);
    Ok(review.report.steps)
}

impl<'a> Review<'a> {
    fn new(old: Option<&'a Orb>, new: &'a Orb) -> Self {
        Self { old, new, changed_secrets: BTreeSet::new(), report: Report::default() }
    }

    fn step(&mut self, path: &TreePath, target: &str, Action { text, impact, diff, losses, .. }: Action) {
        if let Some(reason) = self.missing_consent(path, losses) {
            let line = WaitingLine::new(path.clone(), target, reason.as_ref(), format!("{text}: {reason}"), true);
            return self.report.waiting.push(line);
        }
        let (path, target, diff) = (path.clone(), target.to_owned(), diff.map(Into::into));
        self.report.steps.push(StepLine { path, target, action: text, impact, diff, note: None });
    }

    fn missing_consent(&self, path: &TreePath, losses: Vec<Loss>) -> Option<MissingConsent> {
        let above = || self.new.outline.iter().filter(|entry| entry.path.contains(path));
        if losses.is_empty() || self.new.flags.destroy || above().any(|entry| entry.flags.destroy) {
            return None;
        }
        let discards = || self.new.discards.iter().filter(|(owner, _)| owner.contains(path));
        let names = losses.into_iter().map(|loss| loss.name);
        let entries: Vec<_> = names.filter(|name| !discards().any(|(_, entries)| entries.contains(name))).collect();
        // If the entry has left the tree, `discard` belongs on its nearest remaining ancestor.
        let path = above().next_back().map_or_else(TreePath::root, |entry| entry.path.clone());
        if entries.is_empty() { None } else { Some(MissingConsent::NoConsent { entries, path }) }
    }

    fn block(&mut self, path: &TreePath, reason: String) {
        self.report.waiting.push(WaitingLine::new(path.clone(), "", Code::EditRefused.as_ref(), reason, true));
    }

    fn notice(&mut self, path: &TreePath, target: &str, message: impl Into<String>) {
        self.report.notices.push(MessageLine::new(path.clone(), target, message));
    }

    fn entries(&mut self) {
        let outline = |orb: &'a Orb| orb.outline.iter().map(|entry| (&entry.path, entry)).collect::<BTreeMap<_, _>>();
        let (old, new) = (self.old.map(outline).unwrap_or_default(), outline(self.new));
        for (path, old, new) in pairs(&old, &new) {
            match (old, new) {
                (Some(old), None) => self.step(path, "", removal(old)),
                (_, Some(new)) => {
                    let old = old.filter(|old| old.kind == new.kind);
                    if old.is_none() {
                        self.step(path, "", Action::safe(format!("add the {}", new.kind)));
                    }
                    self.flag_changes(path, "", old.map(|old| old.flags).unwrap_or_default(), new.flags);
                    if !is_workload(path) {
                        self.spec(path, old.is_some());
                    }
                    if old.is_some() && depth(path) == 2 && !is_leaving(new.flags) {
                        self.check_edit(path);
                    }
                }
                (None, None) => {}
            }
        }
    }

    fn flag_changes(&mut self, path: &TreePath, target: &str, old: Flags, new: Flags) {
        let (pause, resume) =
            ("pause it, which holds its changes back", "end its pause, which lets held changes through");
        let flags = [
            (old.paused, new.paused, pause, resume),
            (old.detach, new.detach, "detach it, and leave it running", "manage it again"),
            (old.adopt, new.adopt, "adopt what another owner has marked", "stop adopting"),
        ];
        for (_, is_on, on, off) in flags.into_iter().filter(|(was_on, is_on, ..)| was_on != is_on) {
            self.step(path, target, Action::safe(if is_on { on } else { off }));
        }
        match (old.destroy, new.destroy) {
            (false, true) => self.step(path, target, Action::new(Impact::Destructive, "destroy it")),
            (true, false) => self.step(path, target, Action::safe("make it anew")),
            _ => {}
        }
    }

    fn finish(mut self) -> Report {
        let report = &mut self.report;
        let mut states = BTreeMap::<&TreePath, State>::new();
        states.extend(report.steps.iter().map(|line| (&line.path, State::Pending)));
        states.extend(report.waiting.iter().map(|line| (&line.path, State::Blocked)));
        let line = |entry: &Entry<()>| {
            let state = *states.get(&entry.path)?;
            Some(EntryLine { path: entry.path.clone(), kind: entry.kind.clone(), state, summary: String::new() })
        };
        report.entries = self.new.outline.iter().filter_map(line).collect();
        report.state = states.into_values().max().unwrap_or(State::Converged);
        self.report
    }
}

/// A provider or a cluster is at depth 2, a load balancer at 3 and a workload at 4.
fn depth(path: &TreePath) -> usize {
    path.as_str().split('/').count()
}

fn is_workload(path: &TreePath) -> bool {
    depth(path) == 4
}

fn is_leaving(flags: Flags) -> bool {
    flags.destroy || flags.detach
}

fn removal(old: &Entry<()>) -> Action {
    match depth(&old.path) {
        _ if is_leaving(old.flags) || is_workload(&old.path) => Action::safe("leaves the tree"),
        3 => Action::new(Impact::Disruptive, "stop serving its endpoints"),
        _ => Action::safe(ORPHANED),
    }
}

/// A key with its old and its new value.
type Pair<'a, K, V> = (&'a K, Option<&'a V>, Option<&'a V>);

/// A pair for every key of either map.
fn pairs<'a, K: Ord, V>(old: &'a BTreeMap<K, V>, new: &'a BTreeMap<K, V>) -> impl Iterator<Item = Pair<'a, K, V>> {
    old.keys().chain(new.keys()).collect::<BTreeSet<_>>().into_iter().map(|key| (key, old.get(key), new.get(key)))
}

/// The pairs whose values differ.
fn changed<'a, K: Ord, V: PartialEq>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = Pair<'a, K, V>> {
    pairs(old, new).filter(|(_, old, new)| old != new)
}
