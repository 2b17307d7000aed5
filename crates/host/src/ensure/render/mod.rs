//! Renders a batch as calls of `apply.sh`, in an order that leaves the host recoverable wherever it is cut off.

mod files;

use std::collections::BTreeSet;

use jiff::Timestamp;
use orbiter_engine::names::MachineId;
use orbiter_engine::rollback::{self, RevertTimer, UndoOrder};
use orbiter_engine::secret::Content;
use orbiter_engine::shell::ShellCommand;

use super::script::{command_with_contents, library, own_functions};
use super::undo::EarlierRecords;
use super::{HostJob, save};
use crate::applied::HostResource;
use crate::plan::{Batch, Operation, ServiceVerb, UserEdit};
use crate::records::{self, HostInventory, MarkRecord, key};
use crate::script_text::call;
use crate::{login, resource};

pub fn batch(
    batch: &Batch,
    job: &HostJob,
    attempt: Option<&str>,
    timer: Option<&RevertTimer>,
) -> anyhow::Result<ShellCommand> {
    let saves = attempt.is_some() || timer.is_some();
    let text = if saves { rollback::library("host", &own_functions()) } else { library() };
    let earlier_records = attempt.map(|_| earlier_records(batch)).transpose()?;
    let mut script =
        BatchScript { contents: Vec::new(), text, inventory: batch.inventory.clone(), batch, saves, earlier_records };
    if batch.operations.iter().any(|operation| matches!(operation, Operation::Mark)) {
        let mark = MarkRecord { owner: job.owner.clone(), machine: MachineId::random(), since: Timestamp::now() };
        script.call("set_mark", [serde_json::to_string(&mark)?]);
    }
    let mut whole = std::mem::take(&mut script.text) + &job.expect_mark();
    if let Some(timer) = timer {
        // No other step runs while the timer is armed, so its journal can hold the inventory whole.
        script.text += &(timer.arm() + &rollback::save_files(&[records::INVENTORY]));
    }
    script.text += &rollback::use_journal(attempt);
    script.files(resource::configures_packages)?;
    script.packages();
    script.users()?;
    // New files go before checked ones, which may include them. No service reads a new file before it restarts.
    let is_checked = |it: &&Operation| matches!(it, Operation::File { path, edit, .. } if edit.has_check(path));
    let checked: BTreeSet<_> = batch.operations.iter().filter(is_checked).flat_map(Operation::alters).collect();
    let goes_first = |path: &str| {
        let awaits_folder = resource::folders_of(path).any(|folder| batch.inventory.files.contains_key(folder));
        let is_free = batch.new_files.contains(path) && !awaits_folder;
        !checked.is_empty() && is_free && !checked.contains(&HostResource::of_file(path))
    };
    script.files(|path| !resource::configures_packages(path) && goes_first(path))?;
    script.files(|path| !resource::configures_packages(path) && !goes_first(path))?;
    script.system()?;
    if let Some(timer) = timer {
        script.text += &timer.finish();
    }
    if !script.contents.is_empty() {
        let sizes = script.contents.iter().map(|(name, content)| [name.clone(), content.expose().len().to_string()]);
        whole += &call("receive", sizes.flatten());
    }
    let contents = script.contents.into_iter().map(|(_, content)| content).collect();
    Ok(command_with_contents(whole + &script.text, contents))
}

/// The line that adds the batch's [`EarlierRecords`] to the journal.
fn earlier_records(batch: &Batch) -> anyhow::Result<String> {
    let resources: BTreeSet<_> = batch.operations.iter().filter_map(|it| it.resources().into_iter().next()).collect();
    let mut inventory = HostInventory::default();
    resources.iter().for_each(|resource| inventory.copy_entry(resource, &batch.inventory));
    let line = serde_json::to_string(&EarlierRecords { resources: resources.into_iter().collect(), inventory })?;
    Ok(rollback::save(UndoOrder::Stop, &line, &call("save_records", [&line]), ":"))
}

struct BatchScript<'a> {
    batch: &'a Batch,
    /// The contents that follow the script, each with its name in the stage folder.
    contents: Vec<(String, Content)>,
    text: String,
    /// The host's inventory at this point of the script.
    inventory: HostInventory,
    /// The script keeps a journal, for an attempt or for the revert timer.
    saves: bool,
    /// A line that precedes the first save. A batch that is refused before that leaves nothing to undo.
    earlier_records: Option<String>,
}

impl BatchScript<'_> {
    fn call(&mut self, function: &str, arguments: impl IntoIterator<Item = impl AsRef<str>>) {
        self.text += &call(function, arguments);
    }

    fn call_if_any(&mut self, function: &str, arguments: impl IntoIterator<Item = String>) {
        let arguments: Vec<_> = arguments.into_iter().collect();
        if !arguments.is_empty() {
            self.call(function, arguments);
        }
    }

    fn save(&mut self, lines: impl FnOnce() -> String) {
        if self.saves {
            self.text.extend(self.earlier_records.take().into_iter().chain([lines()]));
        }
    }

    fn record<'c>(&mut self, operations: impl IntoIterator<Item = &'c Operation>) -> anyhow::Result<()> {
        let before = self.inventory.clone();
        operations.into_iter().for_each(|operation| operation.record(&mut self.inventory));
        if self.inventory != before {
            self.save(String::new);
            self.call("set_inventory", [serde_json::to_string(&self.inventory)?]);
        }
        Ok(())
    }

    fn packages(&mut self) {
        for operation in &self.batch.operations {
            match operation {
                Operation::MarkManual(package) => self.call("mark_manual", [package]),
                Operation::Install { removes, .. } => self.call_if_any("allow_removal", removes.iter().cloned()),
                _ => {}
            }
            if let Operation::Install { package, version: Some(_), .. } = operation {
                self.save(|| save::package(package));
            }
        }
        let packages = self.batch.operations.iter().filter_map(|operation| match operation {
            Operation::Install { package, version: Some(version), .. } => Some(format!("{package}={version}")),
            Operation::Install { package, .. } => Some(package.clone()),
            _ => None,
        });
        self.call_if_any("install_packages", packages);
    }

    fn users(&mut self) -> anyhow::Result<()> {
        let operations = &self.batch.operations;
        self.record(operations.iter().filter(|operation| matches!(operation, Operation::User { entry: Some(_), .. })))?;
        for operation in operations {
            if let Operation::User { name, edit, .. } = operation {
                if !operation.alters().is_empty() {
                    self.save(|| save::user(name, &groups_of(name, operations)));
                }
                self.user(name, edit);
            }
        }
        self.record(operations.iter().filter(|operation| matches!(operation, Operation::User { entry: None, .. })))
    }

    fn user(&mut self, name: &str, edit: &UserEdit) {
        match edit {
            UserEdit::Create { shell } => self.call("create_user", [name, shell.as_deref().unwrap_or_default()]),
            UserEdit::Reopen => self.call("reopen_user", [name]),
            UserEdit::Shell { shell, is_our_login } => {
                self.call("set_shell", [name, shell, if *is_our_login { "ours" } else { "other" }]);
            }
            UserEdit::Join(group) => self.call("join_group", [name, group]),
            UserEdit::Leave(group) => self.call("leave_group", [name, group]),
            UserEdit::Sudo(true) => self.call("grant_sudo", [resource::sudo_file(name), resource::sudo_rule(name)]),
            UserEdit::Sudo(false) => self.call("revoke_sudo", [resource::sudo_file(name)]),
            UserEdit::Keys { new, .. } => self.call("set_keys", [name, &lines(new)]),
            UserEdit::Close(entry) => {
                self.user(name, &UserEdit::Sudo(false));
                entry.groups.iter().for_each(|group| self.call("leave_group", [name, group]));
                // The user could make the removal of the keys fail, so the account closes first.
                if entry.made {
                    self.call("close_user", [name]);
                }
                if let Some(shell) = &entry.original_shell {
                    self.call("restore_shell", [name, shell]);
                }
                if entry.keys {
                    self.call("restore_keys", [name, &lines(&entry.original_keys)]);
                }
            }
            UserEdit::UntrackLoginUser | UserEdit::Track => {}
        }
    }

    fn system(&mut self) -> anyhow::Result<()> {
        let operations = &self.batch.operations;
        // The reload precedes anything that can fail, so that systemd always knows the units that are on disk.
        self.text += "if [ -e \"$notes/daemon-reload\" ]; then reload_units; fi\n";
        self.record(operations.iter().filter(|it| matches!(it, Operation::SaveService { .. })))?;
        for operation in operations {
            match operation {
                Operation::Sysctl { key, value } => {
                    self.save(|| save::sysctl(key));
                    self.call("set_sysctl", [key, &resource::sysctl_path(key), value]);
                }
                Operation::Enable { unit, enabled } => {
                    self.save(|| save::service(unit, None));
                    self.call("set_enabled", [enable_verb(*enabled), unit]);
                }
                Operation::RestoreService { unit, original } => {
                    self.save(|| save::service(unit, Some(ServiceVerb::Restart)));
                    let verb = if original.running { "start" } else { "stop" };
                    self.call("restore_service", [unit.as_str(), original.enabled.map_or("", enable_verb), verb]);
                }
                Operation::Service { unit, verb, files, .. } => {
                    self.save(|| save::service(unit, Some(*verb)));
                    match verb {
                        ServiceVerb::TryRestart => self.call("refresh", [unit]),
                        // A package that was installed just now may have started the service with its earlier files.
                        ServiceVerb::Start if !files.is_empty() => self.call("control", ["restart", unit]),
                        _ => self.call("control", [verb.word(), unit]),
                    }
                }
                _ => {}
            }
        }
        let is_of_sshd = |it: HostResource| matches!(it, HostResource::File(path) if login::configures_sshd(&path));
        if self.batch.needs_timer && operations.iter().flat_map(Operation::alters).any(is_of_sshd) {
            self.save(save::sshd);
            self.text += "reload_sshd\n";
        }
        for operation in operations {
            let Operation::Record { resource: HostResource::File(path), copy, .. } = operation else { continue };
            self.save(|| save::file(path));
            match copy {
                Some(content) => self.keep_copy(path, content),
                None => self.call("drop_notes", [format!("copy.{}", key(path))]),
            }
        }
        self.record(operations.iter().filter(|it| {
            matches!(it, Operation::TrackService { .. } | Operation::Record { .. } | Operation::RestoreService { .. })
        }))?;
        if operations.iter().any(|operation| matches!(operation, Operation::Unmark)) {
            self.text += "remove_mark\n";
        }
        Ok(())
    }
}

/// The groups that these operations add the user to, or take the user out of.
fn groups_of<'a>(user: &str, operations: &'a [Operation]) -> Vec<&'a str> {
    let groups = operations.iter().flat_map(|operation| match operation {
        Operation::User { name, edit: UserEdit::Join(group) | UserEdit::Leave(group), .. } if name == user => {
            vec![group]
        }
        Operation::User { name, edit: UserEdit::Close(entry), .. } if name == user => entry.groups.iter().collect(),
        _ => Vec::new(),
    });
    groups.map(String::as_str).collect()
}

fn enable_verb(enabled: bool) -> &'static str {
    if enabled { "enable" } else { "disable" }
}

fn lines(lines: &[String]) -> String {
    lines.iter().map(|line| format!("{line}\n")).collect()
}
