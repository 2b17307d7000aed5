//! Decides what a host needs: the operations that bring it to its desired state, and the changes that they carry.

mod batch;
mod files;
mod health;
pub mod maintenance;
mod merge;
mod operation;
mod services;
#[cfg(test)]
mod tests;
mod users;
mod values;

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::disruption::{Change, Problem};
use orbiter_engine::evidence::EvidenceSource;
use orbiter_engine::model::{DesiredHost, DesiredUser};
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::{Goal, WaitKind, WaitReason};
use orbiter_engine::state::StoredState;

pub use self::batch::Batch;
pub use self::health::service_log;
use self::merge::{MergedHost, MergedResource, Obstacle};
pub use self::operation::{FileEdit, Operation, ServiceVerb};
pub use self::users::UserEdit;
use self::users::{Lockout, UserOutcome, UserPlan};
use self::values::NewValues;
use crate::applied::{AppliedValue, HostResource};
use crate::last_good::PoolPeer;
use crate::observe::HostObservation;
use crate::resource;

pub struct HostPlanInput<'a> {
    pub provider: &'a TreePath,
    pub machine: &'a Name,
    pub state: &'a StoredState,
    pub goal: Goal,
    pub desired: &'a BTreeMap<&'a TreePath, &'a DesiredHost>,
    pub peers: &'a [PoolPeer<'a>],
}

#[derive(Default)]
pub struct HostDecision {
    pub batches: Vec<Batch>,
    /// The changes that the tree asks for and the host does not have, failed ones too.
    pub lacking: Vec<Change>,
    /// For each file that the batches write from a peer's copy, that peer.
    pub from_peers: BTreeMap<String, Name>,
    pub obstacles: Vec<Obstacle>,
    pub waiting: Vec<HostWait>,
    pub lockouts: Vec<Lockout>,
    pub problems: Vec<Problem>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum HostWait {
    #[error("waiting to install packages: {0}")]
    PackageLock(String),
    #[error("the pool's check fails here, which holds up rollouts; run it on the host to see why")]
    CheckFails { is_new_host: bool },
    #[error("{0} does not stay running; read `journalctl -u {0}` on the host")]
    ServiceDies(String),
    #[error(
        "`mode` of {path} is gone, which would open the file to more users; put it back, or write `mode: \"{mode:04o}\"`"
    )]
    ModeDropped { path: String, mode: u32 },
    #[error("the user {0} has served jump logins, so it changes only once every provider has listed its machines")]
    JumpUser(String),
    #[error("keeps its old secrets until the change is proven")]
    KeepsOldSecrets,
    #[error("is a node of a cluster of the orb {0}, so it cannot change hands; detach that cluster there first")]
    Clustered(Name),
}

impl HostWait {
    /// The refusal, if a file would go from the mode `old` to a wider default `mode`.
    pub fn mode_dropped(path: &str, old: u32, mode: u32) -> Option<Self> {
        (mode & !old & 0o077 != 0).then(|| Self::ModeDropped { path: path.to_owned(), mode })
    }
}

impl WaitReason for HostWait {
    fn wait_kind(&self) -> WaitKind {
        match self {
            Self::PackageLock(_) | Self::KeepsOldSecrets | Self::JumpUser(_) => WaitKind::Soon,
            Self::ServiceDies(_) => WaitKind::AfterOthers,
            Self::CheckFails { .. } | Self::Clustered(_) | Self::ModeDropped { .. } => WaitKind::Blocked,
        }
    }

    fn is_outage(&self) -> bool {
        matches!(self, Self::CheckFails { is_new_host: false } | Self::ServiceDies(_))
    }

    fn service(&self) -> Option<&str> {
        if let Self::ServiceDies(unit) = self { Some(unit) } else { None }
    }

    fn evidence(&self) -> Option<EvidenceSource> {
        match self {
            Self::ServiceDies(unit) => Some(EvidenceSource::Script(service_log(unit))),
            Self::CheckFails { .. } => Some(EvidenceSource::Problem),
            _ => None,
        }
    }
}

pub fn decide(observed: &HostObservation, input: &HostPlanInput<'_>, disposable: bool) -> HostDecision {
    let is_marked = observed.facts.mark.is_some();
    if input.goal == Goal::Absent {
        let planner = HostPlanner { observed, input, desired: &MergedHost::default() };
        let batches = if is_marked && !disposable { vec![planner.removal_batch()] } else { Vec::new() };
        let mut operations = batches.iter().flat_map(|batch| &batch.operations);
        if let Some(user) = operations.find_map(|operation| unconfirmed_jump_user(observed, operation)) {
            return HostDecision { waiting: vec![HostWait::JumpUser(user.clone())], ..HostDecision::default() };
        }
        return HostDecision { batches, ..HostDecision::default() };
    }
    let mut desired = MergedHost::merge(input.desired);
    desired.validate(observed);
    desired.users.extend(HostPlanner { observed, input, desired: &desired }.removed_login_users());
    let dropped_modes = desired.keep_dropped_modes(observed);
    let (mut operations, mut values, mut changes) = HostPlanner { observed, input, desired: &desired }.diff();
    let lacking: Vec<_> = changes.values().cloned().collect();
    let failed: Vec<_> = changes.iter().filter(|(_, change)| input.state.trials.has_failed(change)).collect();
    if !failed.is_empty() {
        for (resource, _) in failed {
            desired.fall_back(resource, observed, input.peers);
        }
        (operations, values, changes) = HostPlanner { observed, input, desired: &desired }.diff();
    }
    let planner = HostPlanner { observed, input, desired: &desired };
    operations.extend(planner.records(values, &operations));

    // A service that has crashed with the change on trial is about to get its old files back, so it is not started.
    operations.retain(|operation| match operation {
        Operation::Service { unit, verb: ServiceVerb::Start, files, .. } => {
            !files.is_empty() || !planner.has_crashed(unit)
        }
        _ => true,
    });
    let mut waiting = Vec::new();
    if operations.iter().any(Operation::is_install) {
        waiting.extend(observed.package_lock.clone().map(HostWait::PackageLock));
    }
    // Resources depend on each other in unknown ways, so one that is stuck holds back all but the removal of users.
    if !waiting.is_empty() || !desired.obstacles.is_empty() {
        operations.retain(|operation| operation.user().is_some_and(|name| !desired.users.contains_key(name)));
    }
    let jump_user = operations.iter().find_map(|operation| unconfirmed_jump_user(observed, operation));
    waiting.extend(jump_user.cloned().map(HostWait::JumpUser));
    operations.retain(|operation| unconfirmed_jump_user(observed, operation).is_none());
    if !is_marked {
        operations.insert(0, Operation::Mark);
    }
    // Steps that run at once may mend a failing check. A change that awaits its turn must not hide the failure.
    let is_new_host = input.state.trials.is_new(input.machine);
    let awaits_turn = !lacking.is_empty() && !is_new_host && !input.state.trials.has_attempt(input.machine);
    let fails_check = observed.check.as_ref().is_some_and(|check| !check.passes);
    if fails_check && (operations.is_empty() || awaits_turn) && waiting.is_empty() {
        waiting.push(HostWait::CheckFails { is_new_host });
    }
    waiting.extend(planner.dying_services(&operations).into_iter().map(HostWait::ServiceDies).chain(dropped_modes));
    let lockouts = planner.kept_users().flat_map(|(_, outcome)| outcome.lockouts).collect();
    let (batches, problems) = (planner.batches(operations, &changes), planner.problems());
    let MergedHost { from_peers, obstacles, .. } = desired;
    HostDecision { batches, lacking, waiting, lockouts, problems, from_peers, obstacles }
}

/// The user that the operation is about, if machines that are not listed yet may be reached through its login.
fn unconfirmed_jump_user<'a>(observed: &'a HostObservation, operation: &Operation) -> Option<&'a String> {
    observed.jumps.unconfirmed.get(operation.user()?)
}

struct HostPlanner<'a> {
    observed: &'a HostObservation,
    input: &'a HostPlanInput<'a>,
    desired: &'a MergedHost,
}

impl HostPlanner<'_> {
    /// The operations that are due, the values that are new to the host's record, and the changes among those values.
    fn diff(&self) -> (Vec<Operation>, NewValues, BTreeMap<HostResource, Change>) {
        let operations = self.operations();
        let values = self.new_values(&operations);
        let lacking = self.lacking(&operations, &values);
        (operations, values, lacking)
    }

    /// The operations that record `values`. A user whose edits are all held back by a lockout keeps the old record.
    fn records(&self, mut values: NewValues, operations: &[Operation]) -> Vec<Operation> {
        for (name, _) in self.kept_users().filter(|(_, outcome)| !outcome.lockouts.is_empty()) {
            let user = HostResource::User(name.clone());
            if !operations.iter().any(|operation| operation.alters().contains(&user)) {
                values.remove(&user);
            }
        }
        let record = |(resource, value): (HostResource, Option<AppliedValue>)| {
            let path = if let Some(AppliedValue::File(_)) = value { resource.path() } else { None };
            let copy = path.and_then(|path| Some(self.desired.files.get(&path)?.value.content.clone()));
            Operation::Record { resource, value, copy }
        };
        values.into_iter().map(record).collect()
    }

    /// All operations, in the order in which they are carried out.
    fn operations(&self) -> Vec<Operation> {
        let files = self.files();
        let retired = self.retirements(&files);
        let services = self.services(&files, &retired);
        let mut operations: Vec<_> = self.packages().chain(self.users()).collect();
        operations.extend(retired.into_iter().chain(files).chain(self.sysctl()));
        if self.observed.notes.daemon_reload_due() {
            operations.push(Operation::DaemonReload);
        }
        operations.into_iter().chain(services).chain(self.service_entries()).collect()
    }

    /// A user that Orbiter logs in as keeps its groups when it leaves the tree, but not the keys of others, nor sudo if
    /// it only serves jumps. Until those are gone, it is planned as a user without `keys`.
    fn removed_login_users(&self) -> Vec<(String, MergedResource<DesiredUser>)> {
        let observed = self.observed;
        let logins = observed.jumps.known.iter().chain([&observed.login]);
        let removed = logins.map(|login| &login.user).filter_map(|name| {
            let (entry, account) = (observed.inventory.users.get(name)?, observed.accounts.get(name)?.as_ref()?);
            let sudo = account.sudo && *name == observed.login.user;
            let has_more = entry.keys || sudo != account.sudo;
            if !has_more || self.desired.users.contains_key(name) || !self.all_known(&entry.tree_paths) {
                return None;
            }
            let value = DesiredUser { groups: entry.groups.clone(), sudo, ..DesiredUser::default() };
            Some((name.clone(), MergedResource { value, tree_paths: entry.tree_paths.clone() }))
        });
        removed.collect()
    }

    fn user<'u>(&'u self, name: &'u str) -> UserPlan<'u> {
        let account = self.observed.accounts.get(name).and_then(Option::as_ref);
        let (login, jumps) = (&self.observed.login, self.observed.jumps.known.as_slice());
        UserPlan { name, account, recorded: self.observed.inventory.users.get(name), login, jumps }
    }

    fn kept_users(&self) -> impl Iterator<Item = (&String, UserOutcome)> {
        self.desired.users.iter().map(|(name, merged)| {
            let user = self.user(name);
            let tree_paths = self.paths_to_record(&merged.tree_paths, user.recorded.map(|entry| &entry.tree_paths));
            (name, user.keep(&merged.value, tree_paths))
        })
    }

    fn users(&self) -> Vec<Operation> {
        let mut operations = Vec::new();
        for (name, entry) in &self.observed.inventory.users {
            let is_withheld = self.desired.withheld.contains(&HostResource::User(name.clone()));
            let has_left = !self.desired.users.contains_key(name) && self.all_known(&entry.tree_paths);
            if has_left && !is_withheld && resource::is_account(name) {
                let edit = self.user(name).leave(entry);
                operations.push(Operation::User { name: name.clone(), edit, entry: None });
            }
        }
        for (name, UserOutcome { edits, entry, .. }) in self.kept_users() {
            let operation = |edit| Operation::User { name: name.clone(), edit, entry: Some(entry.clone()) };
            operations.extend(edits.into_iter().map(operation));
        }
        operations
    }

    /// Of the tree entries that once asked for a resource, those that still may, as their desired state is unknown.
    /// A machine's provider takes the place of its former one.
    fn unknown_paths(&self, recorded: &BTreeSet<TreePath>) -> BTreeSet<TreePath> {
        let successor = |path: &TreePath| match path.as_str().strip_prefix("providers/") {
            Some(rest) => rest.split('/').skip(1).fold(self.input.provider.clone(), |path, key| path.child(key)),
            None => path.clone(),
        };
        let is_unknown = |path: &TreePath| self.input.goal == Goal::Present && !self.input.desired.contains_key(path);
        recorded.iter().map(successor).filter(is_unknown).collect()
    }

    fn all_known(&self, recorded: &BTreeSet<TreePath>) -> bool {
        self.unknown_paths(recorded).is_empty()
    }

    /// The tree entries to record for a resource: those that ask for it now, and the unknown ones that once did.
    fn paths_to_record(&self, now: &BTreeSet<TreePath>, recorded: Option<&BTreeSet<TreePath>>) -> BTreeSet<TreePath> {
        now.iter().cloned().chain(recorded.into_iter().flat_map(|paths| self.unknown_paths(paths))).collect()
    }

    fn packages(&self) -> impl Iterator<Item = Operation> {
        self.desired.packages.iter().filter_map(|(package, pin)| {
            let from = self.observed.facts.packages.get(package)?;
            if from.is_some() && (pin.value.is_none() || pin.value == *from) {
                return self.observed.automatic.contains(package).then(|| Operation::MarkManual(package.clone()));
            }
            let removes = self.observed.removals.iter().filter(|(missing, _)| missing == package);
            let removes = removes.map(|(_, removed)| removed.clone()).collect();
            let (package, version, from) = (package.clone(), pin.value.clone(), from.clone());
            Some(Operation::Install { package, version, from, removes })
        })
    }

    fn sysctl(&self) -> impl Iterator<Item = Operation> {
        let live = |key: &String| self.observed.facts.sysctl.get(key)?.as_ref();
        let differing = self.desired.sysctl.iter().filter(move |(key, sysctl)| live(key) != Some(&sysctl.value));
        differing.map(|(key, sysctl)| Operation::Sysctl { key: key.clone(), value: sysctl.value.clone() })
    }
}
