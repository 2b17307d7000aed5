//! Decides what a host needs: the operations that close the gap to its wishes, and the changes that they carry.

mod batch;
mod health;
mod operation;
#[cfg(test)]
mod tests;
pub mod upkeep;
mod users;
mod values;
mod wanted;

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::disruption::{Change, Disruption, Problem};
use orbiter_engine::memory::Memory;
use orbiter_engine::model::{FileWish, ServiceWish, Wishes};
use orbiter_engine::names::{Name, NodePath};
use orbiter_engine::plan::{Goal, Outlook, Reason};

pub use self::batch::Batch;
pub use self::health::service_log;
pub use self::operation::{Edit, Operation, Verb};
pub use self::users::UserEdit;
use self::users::{Lockout, Upshot, User};
use self::values::NewValues;
use self::wanted::{Obstacle, Wanted};
use crate::applied::{Resource, Value};
use crate::last_good::Peer;
use crate::observe::{File, Occupant, Seen, Unit};
use crate::records::{Attributes, FileEntry, ServiceEntry};
use crate::resource;

pub struct Request<'a> {
    /// The machine's provider.
    pub node: &'a NodePath,
    pub machine: &'a Name,
    pub memory: &'a Memory,
    pub goal: Goal,
    pub wishes: &'a BTreeMap<&'a NodePath, &'a Wishes>,
    pub peers: &'a [Peer<'a>],
}

#[derive(Default)]
pub struct Decision {
    pub batches: Vec<Batch>,
    /// The changes that the tree asks for and the host does not have, failed ones too.
    pub lacking: Vec<Change>,
    /// By path, the peer that keeps the content of a file which the batches write from a copy.
    pub from_peers: BTreeMap<String, Name>,
    pub obstacles: Vec<Obstacle>,
    pub waiting: Vec<Waiting>,
    pub lockouts: Vec<Lockout>,
    pub problems: Vec<Problem>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Waiting {
    #[error("waiting to install packages: {0}")]
    PackageLock(String),
    #[error("the pool's check fails here, which holds up rollouts; run it on the host to see why")]
    CheckFails { is_new_host: bool },
    #[error("{0} does not stay running; read `journalctl -u {0}` on the host")]
    ServiceDies(String),
    #[error("keeps its old secrets until the change is proven")]
    KeepsOldSecrets,
    #[error("is a node of a cluster of the orb {0}, so it cannot change hands; detach that cluster there first")]
    Clustered(Name),
}

impl Reason for Waiting {
    fn outlook(&self) -> Outlook {
        match self {
            Self::PackageLock(_) | Self::KeepsOldSecrets => Outlook::Soon,
            Self::ServiceDies(_) => Outlook::AfterOthers,
            Self::CheckFails { .. } | Self::Clustered(_) => Outlook::Blocked,
        }
    }

    fn is_outage(&self) -> bool {
        matches!(self, Self::CheckFails { is_new_host: false } | Self::ServiceDies(_))
    }
}

pub fn decide(seen: &Seen, request: &Request<'_>, disposable: bool) -> Decision {
    let is_marked = seen.facts.mark.is_some();
    if request.goal == Goal::Absent {
        let planner = Planner { seen, request, wanted: &Wanted::default() };
        let all = || planner.last_batch(planner.operations().into_iter().chain([Operation::Unmark]).collect());
        return Decision { batches: (is_marked && !disposable).then(all).into_iter().collect(), ..Decision::default() };
    }
    let mut wanted = Wanted::merge(request.wishes);
    wanted.confront(seen);
    let (mut operations, mut values, mut carried) = Planner { seen, request, wanted: &wanted }.gap();
    let lacking = carried.values().cloned().collect();
    let failed = carried.iter().filter(|(_, change)| request.memory.trials.has_failed(change));
    if failed.map(|(resource, _)| wanted.fall_back(resource, seen, request.peers)).count() > 0 {
        (operations, values, carried) = Planner { seen, request, wanted: &wanted }.gap();
    }
    let planner = Planner { seen, request, wanted: &wanted };
    operations.extend(planner.records(values, &operations));

    // A service that has crashed with the change on trial is about to get its old files back.
    operations.retain(|operation| match operation {
        Operation::Service { unit, verb: Verb::Start, files, .. } => !files.is_empty() || !planner.has_crashed(unit),
        _ => true,
    });
    let installs = operations.iter().any(|operation| matches!(operation, Operation::Install { .. }));
    let mut waiting: Vec<_> =
        seen.package_lock.iter().filter(|_| installs).cloned().map(Waiting::PackageLock).collect();
    // Resources depend on each other in ways that we cannot see, so one that is stuck holds the rest.
    if !waiting.is_empty() || !wanted.obstacles.is_empty() {
        operations.clear();
    }
    if !is_marked {
        operations.insert(0, Operation::Mark);
    }
    if seen.check.as_ref().is_some_and(|check| !check.passes) && operations.is_empty() && waiting.is_empty() {
        waiting.push(Waiting::CheckFails { is_new_host: request.memory.trials.is_new(request.machine) });
    }
    waiting.extend(operations.iter().filter_map(|operation| match operation {
        Operation::Service { unit, disrupts: Disruption::Repair, .. } if seen.notes.has_failed_to_start(unit) => {
            Some(Waiting::ServiceDies(unit.clone()))
        }
        _ => None,
    }));
    let lockouts = planner.kept_users().flat_map(|(_, upshot)| upshot.lockouts).collect();
    let (batches, problems) = (planner.batches(operations, &carried), planner.problems());
    Decision {
        batches,
        lacking,
        waiting,
        lockouts,
        problems,
        from_peers: wanted.from_peers,
        obstacles: wanted.obstacles,
    }
}

struct Planner<'a> {
    seen: &'a Seen,
    request: &'a Request<'a>,
    wanted: &'a Wanted,
}

impl Planner<'_> {
    /// What is to be done, the values that are new to the host's record, and the changes among those.
    fn gap(&self) -> (Vec<Operation>, NewValues, BTreeMap<Resource, Change>) {
        let operations = self.operations();
        let values = self.new_values(&operations);
        let lacking = self.lacking(&operations, &values);
        (operations, values, lacking)
    }

    /// A user who is spared a lockout does not have the new value yet.
    fn records(&self, mut values: NewValues, operations: &[Operation]) -> Vec<Operation> {
        for (name, _) in self.kept_users().filter(|(_, upshot)| !upshot.lockouts.is_empty()) {
            let user = Resource::User(name.clone());
            if !operations.iter().any(|operation| operation.alters().contains(&user)) {
                values.remove(&user);
            }
        }
        let record = |(resource, value): (Resource, Option<Value>)| {
            let file = resource.path().filter(|_| matches!(value, Some(Value::File(_))));
            let copy = file.and_then(|path| Some(self.wanted.files.get(&path)?.wish.content.clone()));
            Operation::Record { resource, value, copy }
        };
        values.into_iter().map(record).collect()
    }

    /// In the order in which they are carried out.
    fn operations(&self) -> Vec<Operation> {
        let files = self.files();
        let retired = self.retirements(&files);
        let services = self.services(&files, &retired);
        let daemon_reload = self.seen.notes.daemon_reload_due().then_some(Operation::DaemonReload);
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

    fn users(&self) -> impl Iterator<Item = Operation> {
        let left = self.seen.inventory.users.iter().filter(|(name, entry)| {
            !self.wanted.users.contains_key(*name)
                && !self.wanted.withheld.contains(&Resource::User((*name).clone()))
                && resource::is_account(name)
                && self.unheard(&entry.nodes).is_empty()
        });
        let closed = left.map(|(name, entry)| Operation::User {
            name: name.clone(),
            edit: self.user(name).leave(entry),
            entry: None,
        });
        closed.chain(self.kept_users().flat_map(|(name, Upshot { edits, entry, .. })| {
            edits.into_iter().map(move |edit| Operation::User { name: name.clone(), edit, entry: Some(entry.clone()) })
        }))
    }

    /// Of the nodes that once wished for something, those that may still. A machine's provider succeeds its former one.
    fn unheard(&self, nodes: &BTreeSet<NodePath>) -> BTreeSet<NodePath> {
        let successor = |node: &NodePath| match node.as_str().strip_prefix("providers/") {
            Some(rest) => rest.split('/').skip(1).fold(self.request.node.clone(), |path, key| path.child(key)),
            None => node.clone(),
        };
        let is_unheard =
            |node: &NodePath| self.request.goal == Goal::Present && !self.request.wishes.contains_key(node);
        nodes.iter().map(successor).filter(is_unheard).collect()
    }

    /// The nodes to record for something that `wishing` want now.
    fn owners(&self, wishing: &BTreeSet<NodePath>, recorded: Option<&BTreeSet<NodePath>>) -> BTreeSet<NodePath> {
        wishing.iter().cloned().chain(recorded.into_iter().flat_map(|nodes| self.unheard(nodes))).collect()
    }

    fn packages(&self) -> impl Iterator<Item = Operation> {
        self.wanted.packages.iter().filter_map(|(package, pin)| {
            let from = self.seen.facts.packages.get(package)?;
            if from.is_some() && (pin.wish.is_none() || pin.wish == *from) {
                return self.seen.automatic.contains(package).then(|| Operation::MarkManual(package.clone()));
            }
            let removes = self.seen.removals.iter().filter(|(missing, _)| missing == package);
            let removes = removes.map(|(_, removed)| removed.clone()).collect();
            Some(Operation::Install {
                package: package.clone(),
                version: pin.wish.clone(),
                from: from.clone(),
                removes,
            })
        })
    }

    fn sysctl(&self) -> impl Iterator<Item = Operation> {
        let live = |key: &String| self.seen.facts.sysctl.get(key)?.as_ref();
        let differing = self.wanted.sysctl.iter().filter(move |(key, value)| live(key) != Some(&value.wish));
        differing.map(|(key, value)| Operation::Sysctl { key: key.clone(), value: value.wish.clone() })
    }

    fn files(&self) -> Vec<Operation> {
        let recorded = &self.seen.inventory.files;
        let left = recorded.iter().filter(|(path, entry)| {
            !self.wanted.files.contains_key(*path)
                && !self.wanted.withheld.contains(&Resource::of_file(path))
                && resource::is_file(path)
                && self.unheard(&entry.nodes).is_empty()
        });
        let undone = left.map(|(path, _)| Operation::File { path: path.clone(), edit: Edit::Undo, entry: None });
        let edited = self.wanted.files.iter().filter_map(|(path, file)| {
            let nodes = self.owners(&file.nodes, recorded.get(path).map(|entry| &entry.nodes));
            let entry = FileEntry {
                nodes,
                readers: self.wanted.readers(path).cloned().collect(),
                original: self.original(path),
            };
            let secret = file.wish.content.is_secret();
            let is_recorded = recorded.get(path) == Some(&entry) && (!secret || self.seen.notes.holds_secret(path));
            let edit = self
                .edit(path, &inherit(&file.wish, entry.original.as_ref()))
                .or((!is_recorded).then_some(Edit::Track { secret }))?;
            Some(Operation::File { path: path.clone(), edit, entry: Some(entry) })
        });
        undone.chain(edited).collect()
    }

    fn original(&self, path: &str) -> Option<Attributes> {
        match (self.seen.inventory.files.get(path), self.seen.files.get(path)?) {
            (Some(entry), _) => entry.original.clone(),
            (None, Occupant::File(File { facts, .. }) | Occupant::Link(Some(File { facts, .. }))) => {
                Some(Attributes { mode: facts.mode, owner: facts.owner.clone(), group: facts.group.clone() })
            }
            (None, _) => None,
        }
    }

    fn edit(&self, path: &str, wish: &FileWish) -> Option<Edit> {
        let sha256 = self.wanted.value_of(path, wish).sha256;
        let from_copy = self.wanted.from_copy.contains_key(path).then(|| Edit::WriteCopy(wish.clone(), sha256.clone()));
        match self.seen.files.get(path) {
            Some(Occupant::File(file)) if file.facts.sha256 == sha256 => {
                let is_right = file.facts.mode == wish.mode
                    && [&file.facts.owner, &file.uid].contains(&&wish.owner)
                    && [&file.facts.group, &file.gid].contains(&&wish.group);
                (!is_right).then(|| from_copy.unwrap_or_else(|| Edit::Attributes(wish.clone())))
            }
            _ => Some(from_copy.unwrap_or_else(|| Edit::Write(wish.clone()))),
        }
    }

    /// Without its unit file a service could run on, and never be stopped by name again.
    fn retirements(&self, files: &[Operation]) -> Vec<Operation> {
        let retire = |operation: &Operation| {
            let Operation::File { path, edit: Edit::Undo, .. } = operation else { return None };
            let unit = resource::unit_defined_by(path).filter(|_| !self.seen.notes.has_original(path))?;
            let entry = self.seen.inventory.services.get(unit).filter(|_| !self.wanted.services.contains_key(unit))?;
            Some(Operation::Retire { unit: unit.to_owned(), graceful: entry.graceful })
        };
        files.iter().filter_map(retire).collect()
    }

    fn services(&self, files: &[Operation], retired: &[Operation]) -> Vec<Operation> {
        let (notes, inventory) = (&self.seen.notes, &self.seen.inventory);
        let mut triggers: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
        for operation in files {
            let (path, entry) = match operation {
                Operation::File { path, edit: Edit::Write(_) | Edit::WriteCopy(..), entry } => (path, entry.as_ref()),
                Operation::File { path, edit: Edit::Undo, .. } => (path, inventory.files.get(path)),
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
        let mut operations = Vec::new();
        for (unit, service) in &self.wanted.services {
            if let Some(state) = self.seen.units.get(unit) {
                operations.extend(self.service(unit, &service.wish, *state, triggers.remove(unit.as_str())));
            }
        }
        for (unit, files) in triggers.into_iter().filter(|(unit, _)| resource::is_service(unit)) {
            let is_retired = retired.iter().any(|operation| operation.unit() == Some(unit));
            let is_idle = self.seen.units.get(unit).is_some_and(|state| state.idle);
            let is_graceful = inventory.services.get(unit).is_some_and(|entry| entry.graceful);
            let disrupts = match (is_retired || is_idle, is_graceful) {
                (true, _) => Disruption::None,
                (false, true) => Disruption::Reload,
                (false, false) => Disruption::Restart,
            };
            operations.push(Operation::Service { unit: unit.to_owned(), verb: Verb::Refresh, disrupts, files });
        }
        operations
    }

    /// `changed` is `Some` if files of the service change now, or have changed without its knowing.
    fn service(
        &self,
        unit: &str,
        wish: &ServiceWish,
        state: Unit,
        changed: Option<BTreeSet<String>>,
    ) -> Vec<Operation> {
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
            .then(|| Operation::Enable { unit: unit.to_owned(), enabled: wish.enabled });
        let run = verb.map(|verb| {
            let disrupts = match verb {
                Verb::Start if self.seen.inventory.services.contains_key(unit) => Disruption::Repair,
                _ if !state.running => Disruption::None,
                Verb::Reload | Verb::Stop if wish.graceful => Disruption::Reload,
                _ => Disruption::Restart,
            };
            let mut files = changed.unwrap_or_default();
            if self.seen.notes.is_stale(unit) {
                // An earlier batch was cut off after it wrote the files, so their changes are still to come into force.
                files.extend(wish.restart_on.iter().chain(&wish.reload_on).cloned());
            }
            Operation::Service { unit: unit.to_owned(), verb, disrupts, files }
        });
        enable.into_iter().chain(run).collect()
    }

    fn watches(&self) -> impl Iterator<Item = Operation> {
        let recorded = &self.seen.inventory.services;
        let units: BTreeSet<_> = recorded.keys().chain(self.wanted.services.keys()).collect();
        units.into_iter().filter_map(move |unit| {
            let old = recorded.get(unit);
            let entry = match self.wanted.services.get(unit) {
                Some(service) => service.wish.running.then(|| ServiceEntry {
                    nodes: self.owners(&service.nodes, old.map(|entry| &entry.nodes)),
                    graceful: service.wish.graceful,
                }),
                None if self.wanted.withheld.contains(&Resource::Service(unit.clone())) => old.cloned(),
                None => old.filter(|entry| !self.unheard(&entry.nodes).is_empty()).cloned(),
            };
            (entry.as_ref() != old).then(|| Operation::Watch { unit: unit.clone(), entry })
        })
    }
}

/// The wish with the attributes that it leaves to the file that was there before.
fn inherit(wish: &FileWish, original: Option<&Attributes>) -> FileWish {
    let mut wish = wish.clone();
    let Some(original) = original else { return wish };
    if wish.inherits.mode {
        wish.mode = original.mode;
    }
    if wish.inherits.owner {
        wish.owner.clone_from(&original.owner);
    }
    if wish.inherits.group {
        wish.group.clone_from(&original.group);
    }
    wish
}
