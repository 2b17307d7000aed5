//! Compares the tree's `host` settings, as they are merged and rendered for each machine.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use orbiter_engine::kind::Provider;
use orbiter_engine::model::{DesiredFile, DesiredHost, DesiredService, DesiredUser, Flags};
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{Action, Impact};
use orbiter_engine::report::WaitingLine;
use orbiter_engine::tree::Entry;
use orbiter_host::HostWait;

use super::{ORPHANED, Pair, Review, changed, is_leaving, pairs};

/// A listed machine, or all those of a pool that the provider makes.
struct HostTarget {
    desired: Arc<DesiredHost>,
    flags: Flags,
    /// Set only for a listed machine.
    pool: Option<String>,
}

fn targets(provider: &Entry<Arc<dyn Provider>>) -> BTreeMap<String, HostTarget> {
    let listed = provider.adapted.listed().into_iter().flatten().map(|machine| {
        let pool = Some(machine.pool.pool.to_string());
        (machine.name.to_string(), HostTarget { desired: machine.desired.clone(), flags: machine.flags, pool })
    });
    let of_pool = |desired| HostTarget { desired, flags: provider.flags, pool: None };
    let pools = provider.adapted.desired_by_pool().into_iter();
    listed.chain(pools.map(|(pool, desired)| (format!("pool {pool}"), of_pool(desired)))).collect()
}

impl Review<'_> {
    pub(super) fn hosts(&mut self) {
        for (name, provider) in &self.new.providers {
            let before = self.old.and_then(|orb| orb.providers.get(name));
            let (old, new) = (before.map(targets).unwrap_or_default(), targets(provider));
            let (path, inherited) = (&provider.path, before.map(|entry| entry.flags).unwrap_or_default());
            // Machines without settings of their own share those of their pool, which are compared only once.
            let mut compared = BTreeMap::<_, Range<usize>>::new();
            for (name, old, new) in pairs(&old, &new) {
                let Some(new) = new else {
                    let has_left = old.is_some_and(|old| is_leaving(old.flags));
                    self.step(path, name, Action::safe(if has_left { "leaves the tree" } else { ORPHANED }));
                    continue;
                };
                match (old, &new.pool) {
                    (None, _) => self.step(path, name, Action::safe("joins the tree")),
                    (Some(old), Some(pool)) if old.pool != new.pool => {
                        self.step(path, name, Action::new(Impact::Disruptive, format!("move to the pool {pool}")));
                    }
                    _ => {}
                }
                let old_flags = old.map_or(provider.flags, |old| old.flags);
                if (old_flags, new.flags) != (inherited, provider.flags) {
                    self.flag_changes(path, name, old_flags, new.flags);
                }
                if !is_leaving(new.flags) {
                    let settings = (old.map(|old| Arc::as_ptr(&old.desired)), Arc::as_ptr(&new.desired));
                    let old = old.map(|old| old.desired.clone()).unwrap_or_default();
                    self.dropped_modes(path, name, &old, &new.desired);
                    if let Some(steps) = compared.get(&settings) {
                        self.repeat(steps.clone(), name);
                        continue;
                    }
                    let start = self.report.steps.len();
                    self.resources(&old, &new.desired).into_iter().for_each(|action| self.step(path, name, action));
                    compared.insert(settings, start..self.report.steps.len());
                }
            }
        }
    }

    /// Gives `target` a copy of these steps of the report.
    fn repeat(&mut self, steps: Range<usize>, target: &str) {
        let start = self.report.steps.len();
        self.report.steps.extend_from_within(steps);
        self.report.steps[start..].iter_mut().for_each(|step| target.clone_into(&mut step.target));
    }

    fn dropped_modes(&mut self, tree_path: &TreePath, target: &str, old: &DesiredHost, new: &DesiredHost) {
        for (path, file) in new.files.iter().filter(|(_, file)| file.inherits.mode) {
            let named = old.files.get(path).filter(|old| !old.inherits.mode && !old.content.is_secret());
            if let Some(refusal) = named.and_then(|old| HostWait::mode_dropped(path, old.mode, file.mode)) {
                let line = WaitingLine::new(tree_path.clone(), target, refusal.as_ref(), refusal.to_string(), true);
                self.report.waiting.push(line);
            }
        }
    }

    fn resources(&self, old: &DesiredHost, new: &DesiredHost) -> Vec<Action> {
        let mut actions: Vec<_> = changed(&old.packages, &new.packages).map(package).collect();
        actions.extend(changed(&old.users, &new.users).map(user));
        let mut rewritten = BTreeSet::new();
        for (path, old, new) in pairs(&old.files, &new.files) {
            let may_change =
                new.is_some_and(|it| it.content.is_secret() && self.uses_changed_secret(it.content.expose()));
            if may_change || old.map(|old| &old.content) != new.map(|new| &new.content) {
                rewritten.insert(path.clone());
            }
            if old != new {
                actions.push(file(path, old, new));
            } else if may_change {
                actions.push(Action::safe(format!("write {path}, if its secret has a new value")));
            }
        }
        actions.extend(changed(&old.sysctl, &new.sysctl).map(|(key, old, new)| match new {
            Some(new) => Action::safe(format!("set {key}")).with_diff(old.map_or("", String::as_str), new),
            None => Action::safe(format!("put back the earlier value of {key}")),
        }));
        actions.extend(pairs(&old.services, &new.services).flat_map(|pair| service(pair, &rewritten)));
        actions
    }
}

fn package((name, old, new): Pair<'_, String, Option<String>>) -> Action {
    match (old, new) {
        (_, None) => Action::safe(format!("stop tracking {name}, which stays installed")),
        (None, Some(None)) => Action::safe(format!("install {name}")),
        (None, Some(Some(version))) => Action::safe(format!("install {name} {version}")),
        (Some(_), Some(None)) => Action::safe(format!("unpin {name}")),
        (Some(_), Some(Some(version))) => Action::new(Impact::Disruptive, format!("change {name} to {version}")),
    }
}

fn user((name, old, new): Pair<'_, String, DesiredUser>) -> Action {
    let text = |user: &DesiredUser| {
        let keys = user.keys.iter().flatten().map(|(key, comment)| format!("key {key} {comment}\n"));
        let none = user.keys.as_ref().filter(|keys| keys.is_empty()).map(|_| "no keys\n".to_owned());
        let groups = user.groups.iter().map(|group| format!("group {group}\n"));
        let shell = user.shell.iter().map(|shell| format!("shell {shell}\n"));
        keys.chain(none).chain(groups).chain(shell).chain(user.sudo.then(|| "sudo\n".to_owned())).collect::<String>()
    };
    let verb = match (old, new) {
        (None, _) => "add",
        (_, None) => "shut out",
        _ => "change",
    };
    let [old, new] = [old, new].map(|user| user.map(text).unwrap_or_default());
    Action::safe(format!("{verb} the user {name}")).with_diff(&old, &new)
}

/// Secrets are placeholders here, so even a file that holds one can be shown.
fn file(path: &str, old: Option<&DesiredFile>, new: Option<&DesiredFile>) -> Action {
    let Some(new) = new else { return Action::safe(format!("remove {path}, or restore what was there before")) };
    let attributes = |file: &DesiredFile| format!("({:04o} {}:{})\n", file.mode, file.owner, file.group);
    let usual = DesiredFile::new(new.content.clone());
    let text = |file: &DesiredFile| {
        let text = str::from_utf8(file.content.expose()).ok().filter(|text| !text.contains('\0'));
        let check = file.check.iter().map(|check| format!("(checked by {check})\n")).collect::<String>();
        attributes(file) + &check + text.unwrap_or("(binary)")
    };
    Action::safe(format!("write {path}")).with_diff(&old.map_or_else(|| attributes(&usual), text), &text(new))
}

fn service((unit, old, new): Pair<'_, String, DesiredService>, rewritten: &BTreeSet<String>) -> Vec<Action> {
    let disruptive = |verb: &str| Action::new(Impact::Disruptive, format!("{verb} {unit}"));
    let safe = |verb: &str| Action::safe(format!("{verb} {unit}"));
    let reads = |files: fn(&DesiredService) -> &BTreeSet<String>| {
        old.iter().chain(&new).any(|it| !files(it).is_disjoint(rewritten))
    };
    let was_running = old.is_some_and(|old| old.running);
    let run = match new {
        Some(new) if !new.running => old.is_none_or(|old| old.running).then(|| disruptive("stop")),
        Some(_) if !was_running => Some(safe("start")),
        _ if was_running && reads(|service| &service.restart_on) => Some(disruptive("restart")),
        _ if was_running && reads(|service| &service.reload_on) => Some(disruptive("reload")),
        _ => None,
    };
    let other = match (old, new) {
        (_, None) => Some(safe("put back the earlier state of")),
        (Some(old), Some(new)) if old.enabled != new.enabled => {
            Some(safe(if new.enabled { "enable" } else { "disable" }))
        }
        _ => (run.is_none() && old != new).then(|| safe("change the tracking of")),
    };
    run.into_iter().chain(other).collect()
}
