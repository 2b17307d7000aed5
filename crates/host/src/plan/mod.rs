//! Decides what a host needs, as at most two batches: the safe changes, then those that must pass the gate.
//!
//! A file and the services that it triggers are always in the same batch, so a held restart holds its file too.

mod change;
#[cfg(test)]
mod tests;
pub mod upkeep;
mod users;
mod wanted;

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::model::{FileWish, Health, ServiceWish, Wishes};
use orbiter_engine::names::{Name, NodePath};
use orbiter_engine::plan::{Action, Goal, Impact, Outlook, Reason};

pub use self::change::{Change, Edit, Verb};
pub use self::users::UserEdit;
use self::users::{Lockout, Upshot, User};
use self::wanted::{Problem, Wanted};
use crate::observe::{Occupant, Seen, Unit, sha256};
use crate::records::{FileEntry, Inventory, ServiceEntry};
use crate::resource;

pub struct Request<'a> {
    /// The machine's provider.
    pub node: &'a NodePath,
    pub goal: Goal,
    pub wishes: &'a BTreeMap<&'a NodePath, &'a Wishes>,
}

pub struct Decision {
    pub batches: Vec<Batch>,
    pub problems: Vec<Problem>,
    pub waiting: Option<Waiting>,
    pub lockouts: Vec<Lockout>,
    pub health: Health,
}

pub struct Batch {
    pub changes: Vec<Change>,
    pub actions: Vec<Action>,
    /// As it is when the batch starts.
    pub inventory: Inventory,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Waiting {
    #[error("waiting to install packages: {0}")]
    PackageLock(String),
    #[error("the pool's check fails here, which holds up rollouts; run it on the host to see why")]
    CheckFails,
    #[error("is a node of a cluster of the orb {0}, so it cannot change hands; detach that cluster there first")]
    Clustered(Name),
}

impl Reason for Waiting {
    fn outlook(&self) -> Outlook {
        match self {
            Self::PackageLock(_) => Outlook::Soon,
            Self::CheckFails | Self::Clustered(_) => Outlook::Blocked,
        }
    }
}

pub fn decide(seen: &Seen, request: &Request<'_>, disposable: bool) -> Decision {
    let is_marked = seen.facts.mark.is_some();
    if request.goal == Goal::Absent {
        let planner = Planner { seen, request, wanted: &Wanted::default() };
        let changes = (is_marked && !disposable).then(|| planner.changes().into_iter().chain([Change::Unmark]));
        let batches = batches(seen, [changes.into_iter().flatten().collect()]);
        return Decision {
            batches,
            problems: Vec::new(),
            waiting: None,
            lockouts: Vec::new(),
            health: Health::Healthy,
        };
    }
    let mut wanted = Wanted::merge(request.wishes);
    wanted.confront(seen);
    let planner = Planner { seen, request, wanted: &wanted };
    // Resources depend on each other in ways that we cannot see, so one that is stuck holds the rest.
    let mut changes = if wanted.problems.is_empty() { planner.changes() } else { Vec::new() };
    let installs = changes.iter().any(|change| matches!(change, Change::Install { .. }));
    let mut waiting = seen.package_lock.clone().filter(|_| installs).map(Waiting::PackageLock);
    if waiting.is_some() {
        changes.clear();
    }
    if !is_marked {
        changes.insert(0, Change::Mark);
    }
    let check_fails = seen.check.as_ref().is_some_and(|check| !check.passes);
    if check_fails && changes.is_empty() {
        waiting.get_or_insert(Waiting::CheckFails);
    }
    let health = if check_fails || planner.has_broken_service() { Health::Down } else { Health::Healthy };
    let lockouts = planner.kept_users().flat_map(|(_, upshot)| upshot.lockouts).collect();
    Decision { batches: batches(seen, split(changes)), waiting, lockouts, health, problems: wanted.problems }
}

/// The safe changes, and the disruptive ones with all that is tied to them.
fn split(changes: Vec<Change>) -> [Vec<Change>; 2] {
    let disruptive = changes.iter().filter(|change| change.impact() != Impact::Safe);
    let mut units: BTreeSet<String> = disruptive.filter_map(Change::unit).map(str::to_owned).collect();
    let mut held_files = BTreeSet::new();
    loop {
        let before = (units.len(), held_files.len());
        for change in &changes {
            match change {
                Change::Service { unit, files, .. } if units.contains(unit) || !files.is_disjoint(&held_files) => {
                    units.insert(unit.clone());
                    held_files.extend(files.iter().cloned());
                }
                Change::File { path, entry: None, .. }
                    if resource::unit_defined_by(path).is_some_and(|unit| units.contains(unit)) =>
                {
                    held_files.insert(path.clone());
                }
                _ => {}
            }
        }
        if before == (units.len(), held_files.len()) {
            break;
        }
    }
    let is_safe = |change: &Change| match change {
        Change::File { path, .. } => !held_files.contains(path),
        other => other.impact() == Impact::Safe && other.unit().is_none_or(|unit| !units.contains(unit)),
    };
    <[_; 2]>::from(changes.into_iter().partition::<Vec<_>, _>(is_safe))
}

fn batches(seen: &Seen, groups: impl IntoIterator<Item = Vec<Change>>) -> Vec<Batch> {
    let mut inventory = None;
    let batch = |changes: Vec<Change>| {
        let inventory = inventory.get_or_insert_with(|| Inventory::clone(&seen.inventory));
        let before = inventory.clone();
        changes.iter().for_each(|change| change.record(inventory));
        let told = changes.iter().filter(|change| !change.is_implied_by(&changes));
        Batch { actions: told.map(|change| change.action(seen)).collect(), changes, inventory: before }
    };
    groups.into_iter().filter(|changes| !changes.is_empty()).map(batch).collect()
}

struct Planner<'a> {
    seen: &'a Seen,
    request: &'a Request<'a>,
    wanted: &'a Wanted,
}

impl Planner<'_> {
    /// In the order in which they are carried out.
    fn changes(&self) -> Vec<Change> {
        let files = self.files();
        let retired = self.retirements(&files);
        let services = self.services(&files, &retired);
        let daemon_reload = self.seen.notes.daemon_reload_due().then_some(Change::DaemonReload);
        let system = self.sysctl().chain(daemon_reload);
        let first = self.packages().chain(self.users());
        first.chain(retired).chain(files).chain(system).chain(services).chain(self.watches()).collect()
    }

    fn user<'u>(&'u self, name: &'u str) -> User<'u> {
        let account = self.seen.accounts.get(name).and_then(Option::as_ref);
        User { name, account, recorded: self.seen.inventory.users.get(name), login: &self.seen.login }
    }

    fn kept_users(&self) -> impl Iterator<Item = (&String, Upshot)> {
        self.wanted.users.iter().map(|(name, wanted)| {
            let user = self.user(name);
            (name, user.keep(&wanted.wish, self.owners(&wanted.nodes, user.recorded.map(|entry| &entry.nodes))))
        })
    }

    fn users(&self) -> impl Iterator<Item = Change> {
        let left = self.seen.inventory.users.iter().filter(|(name, entry)| {
            !self.wanted.users.contains_key(*name)
                && resource::is_account(name)
                && self.unheard(&entry.nodes).is_empty()
        });
        let closed = left.map(|(name, entry)| Change::User {
            name: name.clone(),
            edit: self.user(name).leave(entry),
            entry: None,
        });
        closed.chain(self.kept_users().flat_map(|(name, Upshot { edits, entry, .. })| {
            edits.into_iter().map(move |edit| Change::User { name: name.clone(), edit, entry: Some(entry.clone()) })
        }))
    }

    /// Of the nodes that once wished for something, those that may still.
    fn unheard(&self, nodes: &BTreeSet<NodePath>) -> BTreeSet<NodePath> {
        let is_unheard =
            |node: &&NodePath| self.request.goal == Goal::Present && !self.request.wishes.contains_key(node);
        nodes.iter().filter(is_unheard).cloned().collect()
    }

    /// The nodes to record for something that `wishing` want now. A machine's former provider hands it over.
    fn owners(&self, wishing: &BTreeSet<NodePath>, recorded: Option<&BTreeSet<NodePath>>) -> BTreeSet<NodePath> {
        let is_former = |node: &NodePath| node.as_str().starts_with("providers/") && !self.request.node.contains(node);
        let unheard = recorded.into_iter().flat_map(|nodes| self.unheard(nodes)).filter(|node| !is_former(node));
        wishing.iter().cloned().chain(unheard).collect()
    }

    fn packages(&self) -> impl Iterator<Item = Change> {
        self.wanted.packages.iter().filter_map(|(package, pin)| {
            let from = self.seen.facts.packages.get(package)?;
            let differs = from.is_none() || (pin.wish.is_some() && pin.wish != *from);
            differs.then(|| Change::Install { package: package.clone(), version: pin.wish.clone(), from: from.clone() })
        })
    }

    fn sysctl(&self) -> impl Iterator<Item = Change> {
        let live = |key: &String| self.seen.facts.sysctl.get(key)?.as_ref();
        let differing = self.wanted.sysctl.iter().filter(move |(key, value)| live(key) != Some(&value.wish));
        differing.map(|(key, value)| Change::Sysctl { key: key.clone(), value: value.wish.clone() })
    }

    fn files(&self) -> Vec<Change> {
        let recorded = &self.seen.inventory.files;
        let left = recorded.iter().filter(|(path, entry)| {
            !self.wanted.files.contains_key(*path) && resource::is_file(path) && self.unheard(&entry.nodes).is_empty()
        });
        let undone = left.map(|(path, _)| Change::File { path: path.clone(), edit: Edit::Undo, entry: None });
        let edited = self.wanted.files.iter().filter_map(|(path, file)| {
            let reads = |wish: &ServiceWish| wish.restart_on.contains(path) || wish.reload_on.contains(path);
            let readers = self.wanted.services.iter().filter(|(_, it)| reads(&it.wish)).map(|(unit, _)| unit.clone());
            let nodes = self.owners(&file.nodes, recorded.get(path).map(|entry| &entry.nodes));
            let entry = FileEntry { nodes, readers: readers.collect() };
            let secret = file.wish.content.is_secret();
            let is_recorded = recorded.get(path) == Some(&entry) && (!secret || self.seen.notes.holds_secret(path));
            let edit = self.edit(path, &file.wish).or((!is_recorded).then_some(Edit::Track { secret }))?;
            Some(Change::File { path: path.clone(), edit, entry: Some(entry) })
        });
        undone.chain(edited).collect()
    }

    fn edit(&self, path: &str, wish: &FileWish) -> Option<Edit> {
        match self.seen.files.get(path) {
            Some(Occupant::File(file)) if file.facts.sha256 == sha256(wish.content.expose()) => {
                let is_right = file.facts.mode == wish.mode
                    && [&file.facts.owner, &file.uid].contains(&&wish.owner)
                    && [&file.facts.group, &file.gid].contains(&&wish.group);
                (!is_right).then(|| Edit::Attributes(wish.clone()))
            }
            _ => Some(Edit::Write(wish.clone())),
        }
    }

    /// Without its unit file a service could run on, and never be stopped by name again.
    fn retirements(&self, files: &[Change]) -> Vec<Change> {
        let retire = |change: &Change| {
            let Change::File { path, edit: Edit::Undo, .. } = change else { return None };
            let unit = resource::unit_defined_by(path).filter(|_| !self.seen.notes.has_original(path))?;
            let entry = self.seen.inventory.services.get(unit).filter(|_| !self.wanted.services.contains_key(unit))?;
            Some(Change::Retire { unit: unit.to_owned(), graceful: entry.graceful })
        };
        files.iter().filter_map(retire).collect()
    }

    fn services(&self, files: &[Change], retired: &[Change]) -> Vec<Change> {
        let (notes, inventory) = (&self.seen.notes, &self.seen.inventory);
        let mut triggers: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
        for change in files {
            let (path, entry) = match change {
                Change::File { path, edit: Edit::Write(_), entry } => (path, entry.as_ref()),
                Change::File { path, edit: Edit::Undo, .. } => (path, inventory.files.get(path)),
                _ => continue,
            };
            for reader in entry.iter().flat_map(|entry| &entry.readers) {
                triggers.entry(reader).or_default().insert(path.clone());
            }
        }
        let is_unheard =
            |unit: &str| inventory.services.get(unit).is_some_and(|it| !self.unheard(&it.nodes).is_empty());
        for unit in notes.restarts_due().chain(notes.reloads_due()).filter(|unit| !is_unheard(unit)) {
            triggers.entry(unit).or_default();
        }
        let mut changes = Vec::new();
        for (unit, service) in &self.wanted.services {
            if let Some(state) = self.seen.units.get(unit) {
                changes.extend(self.service(unit, &service.wish, *state, triggers.remove(unit.as_str())));
            }
        }
        for (unit, files) in triggers.into_iter().filter(|(unit, _)| resource::is_service(unit)) {
            let is_retired = retired.iter().any(|change| change.unit() == Some(unit));
            let is_idle = self.seen.units.get(unit).is_some_and(|state| state.idle);
            let is_graceful = inventory.services.get(unit).is_some_and(|entry| entry.graceful);
            let impact = if is_retired || is_idle || is_graceful { Impact::Safe } else { Impact::Disruptive };
            changes.push(Change::Service { unit: unit.to_owned(), verb: Verb::Refresh, impact, files });
        }
        changes
    }

    /// `changed` is `Some` if files of the service change now, or have changed without its knowing.
    fn service(&self, unit: &str, wish: &ServiceWish, state: Unit, changed: Option<BTreeSet<String>>) -> Vec<Change> {
        let only_reloads = |path: &String| wish.reload_on.contains(path) && !wish.restart_on.contains(path);
        let restart_due = self.seen.notes.restarts_due().any(|due| due == unit);
        let verb = match &changed {
            _ if wish.running && !state.running => Some(Verb::Start),
            _ if !wish.running && !state.idle => Some(Verb::Stop),
            None => None,
            Some(files) if !wish.running => files.is_empty().then_some(Verb::Stop),
            Some(files) if !restart_due && files.iter().all(only_reloads) => Some(Verb::Reload),
            Some(_) => Some(Verb::Restart),
        };
        let enable = (state.enabled == Some(!wish.enabled))
            .then(|| Change::Enable { unit: unit.to_owned(), enabled: wish.enabled });
        let run = verb.map(|verb| {
            let disrupts = state.running && (verb == Verb::Restart || !wish.graceful);
            let impact = if disrupts { Impact::Disruptive } else { Impact::Safe };
            Change::Service { unit: unit.to_owned(), verb, impact, files: changed.unwrap_or_default() }
        });
        enable.into_iter().chain(run).collect()
    }

    fn watches(&self) -> impl Iterator<Item = Change> {
        let recorded = &self.seen.inventory.services;
        let units: BTreeSet<_> = recorded.keys().chain(self.wanted.services.keys()).collect();
        units.into_iter().filter_map(move |unit| {
            let old = recorded.get(unit);
            let entry = match self.wanted.services.get(unit) {
                Some(service) => service.wish.running.then(|| ServiceEntry {
                    nodes: self.owners(&service.nodes, old.map(|entry| &entry.nodes)),
                    graceful: service.wish.graceful,
                }),
                None => old.filter(|entry| !self.unheard(&entry.nodes).is_empty()).cloned(),
            };
            (entry.as_ref() != old).then(|| Change::Watch { unit: unit.clone(), entry })
        })
    }

    /// One that we had running and is not, or one whose restart or reload failed or was cut off.
    fn has_broken_service(&self) -> bool {
        let seen = self.seen;
        self.wanted.services.iter().filter(|(_, service)| service.wish.running).any(|(unit, _)| {
            let has_stopped = seen.units.get(unit).is_some_and(|state| !state.running);
            (has_stopped && seen.inventory.services.contains_key(unit))
                || seen.notes.restarts_due().chain(seen.notes.reloads_due()).any(|due| due == unit)
        })
    }
}
