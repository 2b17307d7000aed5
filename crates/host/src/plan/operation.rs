//! The single operations that a host can need, what they touch, and how they read in a plan.

use std::collections::BTreeSet;
use std::iter::once;

use orbiter_engine::disruption::Disruption;
use orbiter_engine::model::DesiredFile;
use orbiter_engine::plan::{Action, Impact, Loss};
use orbiter_engine::secret::Content;

use super::UserEdit;
use crate::applied::{AppliedValue, HostResource};
use crate::observe::{HostObservation, LARGEST_DIFF, PathEntry};
use crate::records::{FileEntry, HostInventory, OriginalService, ServiceEntry, UserEntry, set_entry};
use crate::{checks, login, resource};

/// An `entry` is what the inventory holds for the resource afterwards.
#[derive(Clone, Debug)]
pub enum Operation {
    /// Marks the machine as this orb's.
    Mark,
    /// `from` is the installed version, if there is one. `removes` are the packages that the install is known to
    /// remove. The engine holds the step until the tree discards them.
    Install { package: String, version: Option<String>, from: Option<String>, removes: Vec<String> },
    /// Keeps `apt autoremove` from taking a listed package that came as a dependency.
    MarkManual(String),
    /// Stops and disables a service whose unit file leaves.
    Retire { unit: String, graceful: bool },
    /// Writes, tracks or puts back a file.
    File { path: String, edit: FileEdit, entry: Option<FileEntry> },
    /// Makes one edit to an account.
    User { name: String, edit: UserEdit, entry: Option<UserEntry> },
    /// Sets the running value. The file that sets it at boot has an operation of its own.
    Sysctl { key: String, value: String },
    /// Finishes a `systemctl daemon-reload` that an earlier batch left due.
    DaemonReload,
    /// Enables or disables a service.
    Enable { unit: String, enabled: bool },
    /// Starts, stops, restarts or reloads a service. `files` are the changed files that call for it.
    Service { unit: String, verb: ServiceVerb, disrupts: Disruption, files: BTreeSet<String> },
    /// Records a service's state before the tree first changes it.
    SaveService { unit: String, original: OriginalService },
    /// Puts a service that has left the tree back as it was.
    RestoreService { unit: String, original: OriginalService },
    /// Changes only the inventory.
    TrackService { unit: String, entry: Option<ServiceEntry> },
    /// Records the value that is in force once the batch has run. `copy` is a file's content, which the host keeps.
    Record { resource: HostResource, value: Option<AppliedValue>, copy: Option<Content> },
    /// Removes the machine's mark and Orbiter's records.
    Unmark,
}

#[derive(Clone, Debug)]
pub enum FileEdit {
    /// Writes content and attributes.
    Write(DesiredFile),
    /// Like `Write`, but the content is the host's copy of the last good one, which has this digest.
    WriteCopy(DesiredFile, String),
    /// The content is right, so nothing needs a restart.
    Attributes(DesiredFile),
    /// The file is right, and only the inventory changes.
    Track { secret: bool },
    /// Puts the original back, or removes the file if there was none.
    RestoreOriginal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceVerb {
    Start,
    Stop,
    Restart,
    Reload,
    /// Restarts a service that is no longer managed, if it runs. A failure is ignored.
    TryRestart,
}

impl ServiceVerb {
    pub fn word(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Stop => "stop",
            Self::Restart | Self::TryRestart => "restart",
            Self::Reload => "reload",
        }
    }

    pub fn leaves_running(self) -> bool {
        matches!(self, Self::Start | Self::Restart | Self::Reload)
    }
}

impl Operation {
    /// What the operation disrupts by itself, whether or not it carries a change.
    pub fn disrupts(&self) -> Disruption {
        match self {
            Self::Install { from: Some(_), .. } | Self::Retire { graceful: false, .. } => Disruption::Restart,
            Self::Install { removes, .. } if !removes.is_empty() => Disruption::Restart,
            Self::RestoreService { original, .. } if !original.running => Disruption::Restart,
            Self::Retire { graceful: true, .. } => Disruption::Reload,
            Self::Service { disrupts, .. } => disrupts.clone(),
            _ => Disruption::None,
        }
    }

    /// The resources whose values the operation puts in force. For a restart, those are the service's files.
    pub fn alters(&self) -> Vec<HostResource> {
        match self {
            Self::File { edit: FileEdit::Track { .. }, .. }
            | Self::User { edit: UserEdit::Track | UserEdit::UntrackLoginUser, .. }
            | Self::TrackService { .. }
            | Self::SaveService { .. }
            | Self::Record { .. } => Vec::new(),
            Self::Service {
                verb: ServiceVerb::Restart | ServiceVerb::Reload | ServiceVerb::TryRestart, files, ..
            } => files.iter().map(|path| HostResource::of_file(path)).collect(),
            Self::File { path, .. } => vec![HostResource::of_file(path)],
            _ => self.resources(),
        }
    }

    /// All resources that the operation touches or depends on. Its own resource comes first.
    pub fn resources(&self) -> Vec<HostResource> {
        let service = |unit: &str| HostResource::Service(unit.to_owned());
        match self {
            Self::Install { package, .. } => vec![HostResource::Package(package.clone())],
            Self::File { path, .. } => {
                once(HostResource::of_file(path)).chain(resource::unit_configured_by(path).map(service)).collect()
            }
            Self::User { name, .. } => vec![HostResource::User(name.clone())],
            Self::Sysctl { key, .. } => vec![HostResource::Sysctl(key.clone())],
            Self::Service { unit, files, .. } => {
                once(service(unit)).chain(files.iter().map(|path| HostResource::of_file(path))).collect()
            }
            Self::Retire { unit, .. } | Self::Enable { unit, .. } | Self::TrackService { unit, .. } => {
                vec![service(unit)]
            }
            Self::SaveService { unit, .. } | Self::RestoreService { unit, .. } => vec![service(unit)],
            Self::Record { resource, .. } => vec![resource.clone()],
            Self::Mark | Self::MarkManual(_) | Self::DaemonReload | Self::Unmark => Vec::new(),
        }
    }

    /// Whether Orbiter, which logs in as `user`, may be unable to log in afterwards.
    pub fn can_cut_off(&self, user: &str) -> bool {
        match self {
            Self::Install { package, from: Some(_), .. } => login::depends_on_package(package),
            Self::File { edit: FileEdit::Track { .. }, .. }
            | Self::User { edit: UserEdit::Track | UserEdit::UntrackLoginUser, .. }
            | Self::TrackService { .. } => false,
            Self::File { path, edit, .. } => match resource::sysctl_set_by(path) {
                Some(key) => matches!(edit, FileEdit::RestoreOriginal) && login::depends_on_sysctl(&key),
                None => login::depends_on_file(path),
            },
            Self::User { name, .. } => name == user,
            Self::Sysctl { key, .. } => login::depends_on_sysctl(key),
            Self::Service { unit, files, .. } => {
                login::depends_on_service(unit) || files.iter().any(|path| login::depends_on_file(path))
            }
            other => other.unit().is_some_and(login::depends_on_service),
        }
    }

    pub fn is_install(&self) -> bool {
        matches!(self, Self::Install { .. })
    }

    pub fn path(&self) -> Option<&str> {
        if let Self::File { path, .. } = self { Some(path) } else { None }
    }

    pub fn unit(&self) -> Option<&str> {
        match self {
            Self::Retire { unit, .. } | Self::Enable { unit, .. } => Some(unit),
            Self::Service { unit, .. } | Self::TrackService { unit, .. } => Some(unit),
            Self::SaveService { unit, .. } | Self::RestoreService { unit, .. } => Some(unit),
            _ => None,
        }
    }

    /// The user whose account the operation edits, or whose value it records.
    pub fn user(&self) -> Option<&str> {
        match self {
            Self::User { name, .. } | Self::Record { resource: HostResource::User(name), .. } => Some(name),
            _ => None,
        }
    }

    /// Whether a plan leaves the operation out, because another one of the batch on the same resource implies it.
    /// `touched` is the batch's [`Self::touched_by`].
    pub fn is_implied_by(&self, batch: &[Self], touched: &BTreeSet<HostResource>) -> bool {
        let mut same_unit = batch.iter().filter(|other| other.unit() == self.unit());
        match self {
            Self::SaveService { .. } => true,
            Self::TrackService { .. } => same_unit.any(|other| !matches!(other, Self::TrackService { .. })),
            Self::Record { resource, .. } => touched.contains(resource),
            Self::Service { .. } | Self::RestoreService { .. } => {
                same_unit.any(|other| matches!(other, Self::Retire { .. }))
            }
            _ => false,
        }
    }

    /// The resources for which the batch does more than record a value.
    pub fn touched_by(batch: &[Self]) -> BTreeSet<HostResource> {
        let others = batch.iter().filter(|it| !matches!(it, Self::Record { .. }));
        others.flat_map(|it| it.resources().into_iter().take(1).chain(it.alters())).collect()
    }

    pub fn record(&self, inventory: &mut HostInventory) {
        match self {
            Self::File { path, entry, .. } => set_entry(&mut inventory.files, path, entry.as_ref()),
            Self::User { name, entry, .. } => set_entry(&mut inventory.users, name, entry.as_ref()),
            Self::TrackService { unit, entry } => set_entry(&mut inventory.services, unit, entry.as_ref()),
            Self::SaveService { unit, original } => set_entry(&mut inventory.original_services, unit, Some(original)),
            Self::RestoreService { unit, .. } => set_entry(&mut inventory.original_services, unit, None),
            Self::Record { resource, value, .. } => set_entry(&mut inventory.applied, resource, value.as_ref()),
            _ => {}
        }
    }

    pub fn action(&self, observed: &HostObservation) -> Action {
        self.describe(observed).differing_in(self.differing_field(observed))
    }

    /// What differs between the host and the tree, for the operations that can repair drift.
    fn differing_field(&self, observed: &HostObservation) -> Option<&'static str> {
        let is_file = |path: &str| matches!(observed.files.get(path), Some(PathEntry::File(_)));
        Some(match self {
            Self::File { path, edit: FileEdit::Write(_) | FileEdit::WriteCopy(..), .. } => {
                if is_file(path) {
                    "content"
                } else {
                    "missing"
                }
            }
            Self::File { edit: FileEdit::Attributes(_), .. } => "mode or owner",
            Self::Install { from: None, .. } | Self::User { edit: UserEdit::Create { .. }, .. } => "missing",
            Self::Install { .. } => "version",
            Self::Sysctl { .. } => "value",
            Self::Enable { .. } => "enabled",
            Self::Service { verb: ServiceVerb::Start | ServiceVerb::Stop, .. } => "running",
            Self::User { edit: UserEdit::Keys { .. }, .. } => "keys",
            Self::User { edit: UserEdit::Shell { .. }, .. } => "shell",
            Self::User { edit: UserEdit::Join(_) | UserEdit::Leave(_), .. } => "groups",
            Self::User { edit: UserEdit::Sudo(_), .. } => "sudo",
            _ => return None,
        })
    }

    fn describe(&self, observed: &HostObservation) -> Action {
        let text = match self {
            Self::Mark => "mark the machine".to_owned(),
            Self::Install { package, version: None, .. } => format!("install {package}"),
            Self::Install { package, version: Some(version), from: None, .. } => format!("install {package} {version}"),
            Self::Install { package, version: Some(version), from: Some(from), .. } => {
                format!("change {package} from {from} to {version}")
            }
            Self::MarkManual(package) => format!("mark {package} as manually installed"),
            Self::Retire { unit, .. } => format!("stop and disable {unit}"),
            Self::File { path, edit, .. } => return edit.action(path, observed),
            Self::User { name, edit, .. } => return edit.action(name),
            Self::Sysctl { key, value } => {
                let old = observed.facts.sysctl.get(key).cloned().flatten().unwrap_or_default();
                return Action::safe(format!("set {key}")).with_diff(&old, value);
            }
            Self::DaemonReload => "reload systemd's units".to_owned(),
            Self::Enable { unit, enabled: true } => format!("enable {unit}"),
            Self::Enable { unit, enabled: false } => format!("disable {unit}"),
            Self::Service { unit, verb, .. } => format!("{} {unit}", verb.word()),
            Self::RestoreService { unit, .. } => format!("put {unit} back as it was before Orbiter"),
            Self::TrackService { unit, entry: Some(_) } | Self::SaveService { unit, .. } => format!("track {unit}"),
            Self::TrackService { unit, entry: None } => format!("stop tracking {unit}"),
            Self::Record { resource, value: Some(_), .. } => format!("track {resource}"),
            Self::Record { resource, value: None, .. } => format!("forget the last value of {resource}"),
            Self::Unmark => "remove the machine's mark".to_owned(),
        };
        let impact = if self.disrupts() == Disruption::Restart { Impact::Disruptive } else { Impact::Safe };
        let removes = if let Self::Install { removes, .. } = self { &removes[..] } else { &[] };
        let text = if removes.is_empty() { text } else { format!("{text}, which removes {}", removes.join(", ")) };
        let losses = removes.iter().map(|name| Loss { name: format!("package {name}"), id: name.clone() });
        Action::new(impact, text).disrupting(self.disrupts()).losing(losses)
    }
}

impl FileEdit {
    /// Whether a program checks the file before it is written.
    pub fn has_check(&self, path: &str) -> bool {
        let (Self::Write(file) | Self::Attributes(file)) = self else { return false };
        file.check.is_some() || checks::built_in(path).is_some() || login::configures_sshd(path)
    }

    fn action(&self, path: &str, observed: &HostObservation) -> Action {
        let shown = HostResource::File(path.to_owned());
        let found = observed.files.get(path).unwrap_or(&PathEntry::Nothing);
        match self {
            Self::Write(file) => {
                let old = match found {
                    PathEntry::File(live) if observed.may_show(path, live) => live.facts.content.as_deref(),
                    PathEntry::File(_) => None,
                    PathEntry::Link(_) => Some("(a symbolic link)"),
                    PathEntry::Folder { .. } => Some("(a folder)"),
                    PathEntry::Nothing | PathEntry::Other => Some(""),
                };
                let new = match &file.content {
                    Content::Plain(bytes) if bytes.len() <= LARGEST_DIFF => str::from_utf8(bytes).ok(),
                    _ => None,
                };
                let action = Action::safe(format!("write {shown}"));
                match old.zip(new).filter(|(old, new)| !old.contains('\0') && !new.contains('\0')) {
                    Some((old, new)) => action.with_diff(old, new),
                    None => action,
                }
            }
            Self::Attributes(file) => {
                let line = |mode: u32, owner: &str, group: &str| format!("{mode:04o} {owner}:{group}");
                let old = match found {
                    PathEntry::File(live) => line(live.facts.mode, &live.facts.owner, &live.facts.group),
                    _ => String::new(),
                };
                let action = Action::safe(format!("set mode and owner of {shown}"));
                action.with_diff(&old, &line(file.mode, &file.owner, &file.group))
            }
            Self::WriteCopy(..) => Action::safe(format!("write the last good {shown}")),
            Self::Track { .. } => Action::safe(format!("track {shown}")),
            Self::RestoreOriginal if observed.notes.has_original(path) => Action::safe(format!("restore {shown}")),
            Self::RestoreOriginal => Action::safe(format!("remove {shown}")),
        }
    }
}
