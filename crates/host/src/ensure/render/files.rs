//! Renders the file operations of a batch: stage and check the new contents, save the old ones, then replace them.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::model::{DesiredFile, InheritedAttributes};
use orbiter_engine::secret::Content;

use super::BatchScript;
use crate::ensure::save;
use crate::plan::{FileEdit, Operation, ServiceVerb};
use crate::records::{self, key};
use crate::script_text::call_in_parts;
use crate::{checks, resource};

/// Larger contents follow the script as they are, so that all hosts share one copy in memory.
const LARGEST_INLINED: usize = 4096;
/// `add_files` starts eight programs and saves one for each file.
const FEWEST_ADDED_TOGETHER: usize = 9;
const LONGEST_NAME: usize = 255;

type Written<'a> = (&'a str, &'a DesiredFile, &'a FileEdit);

impl BatchScript<'_> {
    pub(super) fn files(&mut self, is_selected: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        let (mut kept, mut undone, mut written, mut changed) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for operation in &self.batch.operations {
            let Operation::File { path, edit, .. } = operation else { continue };
            if !is_selected(path) {
                continue;
            }
            if let FileEdit::Write(file) | FileEdit::WriteCopy(file, _) | FileEdit::Attributes(file) = edit {
                written.push((path.as_str(), file, edit));
            }
            if matches!(edit, FileEdit::Write(_) | FileEdit::WriteCopy(..) | FileEdit::RestoreOriginal) {
                changed.push(path.as_str());
            }
            if matches!(edit, FileEdit::RestoreOriginal) {
                undone.push((path.as_str(), edit, operation));
            } else {
                kept.push((path.as_str(), edit, operation));
            }
        }
        // All that can be refused comes before the first change.
        let together = self.added_together(&written);
        self.stage(&written, &together);
        let notes = self.follow_up_notes(&changed);
        for (path, ..) in undone.iter().chain(&kept) {
            self.save(|| save::file(path));
        }
        for note in &notes {
            self.save(|| if note == "daemon-reload" { save::systemd() } else { save::note(note) });
        }
        if !written.is_empty() {
            self.save(|| save::folders(&folders(written.iter().map(|it| it.0)).into_iter().rev().collect::<Vec<_>>()));
        }
        self.call_if_any("note", notes);
        self.save_for_swaps(&written, &undone);
        self.undo(&undone)?;
        for (path, ..) in &written {
            if self.batch.replaced_folders.contains(*path) {
                self.save(|| save::replaced_folder(path));
            }
        }
        for (path, edit, _) in &kept {
            if !self.inventory.files.contains_key(*path) {
                self.call("save_original", [&key(path), *path]);
                if let Some(setting) = resource::sysctl_set_by(path) {
                    self.call("save_original_sysctl", [key(path), resource::sysctl_path(&setting)]);
                }
            }
            if matches!(edit, FileEdit::Track { secret: true }) {
                self.call("note", [format!("secret.{}", key(path))]);
            }
        }
        self.record(kept.iter().map(|(_, _, operation)| *operation))?;
        self.replace(&written, &together);
        Ok(())
    }

    pub(super) fn keep_copy(&mut self, path: &str, content: &Content) {
        if let Some(text) = inlined(content) {
            self.call("copy_text", [key(path).as_str(), text]);
        } else {
            self.contents.push((format!("copy.{}", key(path)), content.clone()));
            self.call("copy_received", [key(path)]);
        }
    }

    /// The plain new files that one `mv` per folder puts in place.
    ///
    /// One file of each folder is left out, and is written after the others. So a batch that is killed is followed by
    /// another for that folder, which removes the private subfolder.
    fn added_together<'f>(&self, files: &[Written<'f>]) -> BTreeSet<&'f str> {
        // A package may bring a file that was not there at the probe.
        if self.batch.operations.iter().any(Operation::is_install) {
            return BTreeSet::new();
        }
        let mut by_folder: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for &(path, file, edit) in files {
            let (folder, name) = split(path);
            let is_new = self.batch.new_files.contains(path) && matches!(edit, FileEdit::Write(_));
            let is_plain = !file.content.is_secret() && inlined(&file.content).is_some() && !edit.has_check(path);
            if is_new && is_plain && name.len() <= LONGEST_NAME && !name.starts_with(".orbiter-") {
                by_folder.entry(folder).or_default().push(path);
            }
        }
        let many = by_folder.into_values().filter(|paths| paths.len() > FEWEST_ADDED_TOGETHER);
        many.flat_map(|paths| paths.into_iter().skip(1)).collect()
    }

    /// Saves what an undo needs where a file becomes a folder, or a folder a file.
    fn save_for_swaps(&mut self, written: &[Written<'_>], undone: &[(&str, &FileEdit, &Operation)]) {
        let undone: BTreeSet<_> = undone.iter().map(|it| it.0).collect();
        let mut inside: Vec<_> = written.iter().map(|it| it.0).collect();
        inside.retain(|path| resource::folders_of(path).any(|folder| undone.contains(folder)));
        if !inside.is_empty() {
            let folders: Vec<_> = folders(inside.iter().copied()).into_iter().rev().collect();
            self.save(|| save::in_place_of_file(&inside, &folders));
        }
        let replaced = &self.batch.replaced_folders;
        let is_replaced = |path: &&str| resource::folders_of(path).any(|folder| replaced.contains(folder));
        for folder in folders(undone.iter().copied().filter(is_replaced)) {
            self.save(|| save::note(&format!("folder.{}", key(folder))));
        }
    }

    fn stage(&mut self, files: &[Written<'_>], together: &BTreeSet<&str>) {
        let staged_folders: BTreeSet<_> = together.iter().map(|path| staged_folder(split(path).0)).collect();
        if !staged_folders.is_empty() {
            self.text += &call_in_parts("stage_folders", &[], staged_folders);
        }
        let mut by_attributes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (path, file, edit) in files {
            let (folder, name) = split(path);
            let staged =
                if together.contains(path) { format!("{}/{name}", staged_folder(folder)) } else { staged_name(path) };
            match (edit, inlined(&file.content)) {
                (FileEdit::WriteCopy(_, sha256), _) => self.call("stage_copy", [&key(path), *path, sha256]),
                (_, Some(text)) => self.call("stage_text", [staged.as_str(), text]),
                (_, None) => self.contents.push((staged.clone(), file.content.clone())),
            }
            let attributes = [format!("{}:{}", file.owner, file.group), format!("{:04o}", file.mode)];
            by_attributes.entry(attributes).or_default().push(staged);
        }
        for ([owner, mode], names) in by_attributes {
            self.text += &call_in_parts("set_attributes", &[&owner, &mode], names);
        }
        let installs = self.batch.operations.iter().any(Operation::is_install);
        for (path, file, _) in files.iter().filter(|(path, ..)| installs && self.batch.new_files.contains(*path)) {
            let InheritedAttributes { owner, group, mode } = file.inherits;
            let inherited = [("owner", owner), ("group", group), ("mode", mode)];
            let names = inherited.into_iter().filter(|(_, inherits)| *inherits).map(|(name, _)| name);
            self.call("inherit_attributes", [&key(path), *path].into_iter().chain(names));
        }
        let mut of_sshd = Vec::new();
        for (path, file, _) in files.iter().filter(|(path, _, edit)| edit.has_check(path)) {
            match (&file.check, checks::built_in(path)) {
                (Some(check), _) => self.call("check_staged", [&key(path), *path, check]),
                (None, Some(function)) => self.call(function, [&key(path), *path]),
                (None, None) => of_sshd.extend([key(path), (*path).to_owned()]),
            }
        }
        self.call_if_any("check_sshd", of_sshd);
    }

    /// The notes that mark what must follow once these files have changed.
    fn follow_up_notes(&self, paths: &[&str]) -> Vec<String> {
        let due = self.batch.operations.iter().filter_map(|operation| match operation {
            Operation::Service { unit, verb, files, .. } if paths.iter().any(|path| files.contains(*path)) => {
                Some(format!("{}.{unit}", if *verb == ServiceVerb::Reload { "reload" } else { "restart" }))
            }
            _ => None,
        });
        let mut notes: Vec<_> = due.collect();
        if paths.iter().any(|path| resource::configures_systemd(path)) {
            notes.push("daemon-reload".to_owned());
        }
        if paths.iter().any(|path| resource::configures_packages(path)) {
            notes.push("apt-update".to_owned());
        }
        notes
    }

    fn undo(&mut self, files: &[(&str, &FileEdit, &Operation)]) -> anyhow::Result<()> {
        let paths = || files.iter().map(|(path, ..)| *path);
        for unit in paths().filter_map(resource::unit_defined_by) {
            let retires = |it: &Operation| matches!(it, Operation::Retire { .. }) && it.unit() == Some(unit);
            if self.batch.operations.iter().any(retires) {
                self.save(|| save::service(unit, Some(ServiceVerb::Stop)));
                self.call("retire", [unit]);
            }
        }
        for path in paths() {
            if let Some(setting) = resource::sysctl_set_by(path) {
                self.save(|| save::sysctl(&setting));
                self.call("undo_sysctl", [&key(path), &resource::sysctl_path(&setting), path]);
            }
            self.call("undo", [&key(path), path]);
        }
        for folder in folders(paths()).into_iter().rev() {
            self.call("drop_folder", [&key(folder), folder]);
        }
        // The inventory changes before the originals are dropped, or a missing original could read as "there was none".
        self.record(files.iter().map(|(_, _, operation)| *operation))?;
        let notes = paths().map(key).flat_map(|key| records::FILE_NOTES.map(|note| format!("{note}.{key}")));
        self.drop_notes(notes);
        Ok(())
    }

    fn replace(&mut self, files: &[Written<'_>], together: &BTreeSet<&str>) {
        let secret_notes = |secret: bool| {
            let matching = files.iter().filter(move |(_, file, _)| file.content.is_secret() == secret);
            matching.map(|(path, ..)| format!("secret.{}", key(path)))
        };
        self.call_if_any("note", secret_notes(true));
        for folder in folders(files.iter().map(|(path, ..)| *path)) {
            self.call("make_folder", [&key(folder), folder]);
        }
        let mut by_folder: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let singly = || files.iter().filter(|(path, ..)| !together.contains(path));
        let targets: BTreeSet<_> = singly().flat_map(|(path, ..)| [split(path).0, *path]).collect();
        if !targets.is_empty() {
            self.text += &call_in_parts("look_for_acls", &[], targets);
        }
        for (path, file, _) in singly() {
            let kind = if file.content.is_secret() { "secret" } else { "plain" };
            self.call("fit_to_target", [&key(path), *path, kind]);
            by_folder.entry((kind, split(path).0)).or_default().push(staged_name(path));
        }
        for ((kind, folder), names) in by_folder {
            self.text += &call_in_parts("deliver", &[kind, folder], names);
        }
        let mut added: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (folder, name) in together.iter().map(|path| split(path)) {
            added.entry(folder).or_default().push(name);
        }
        for (folder, names) in added {
            self.text += &call_in_parts("add_files", &[folder, &staged_folder(folder)], names);
        }
        for (path, ..) in singly() {
            self.call("replace", [&key(path), *path]);
        }
        self.drop_notes(secret_notes(false));
    }

    fn drop_notes(&mut self, notes: impl Iterator<Item = String>) {
        let notes: Vec<_> = notes.collect();
        if !notes.is_empty() {
            self.text += &call_in_parts("drop_notes", &[], notes);
        }
    }
}

/// The content as text, if it can be part of the script.
fn inlined(content: &Content) -> Option<&str> {
    let bytes = Some(content.expose()).filter(|bytes| bytes.len() <= LARGEST_INLINED && !bytes.contains(&0))?;
    str::from_utf8(bytes).ok()
}

/// The file's folder, which ends with a slash, and its name.
fn split(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}

fn staged_folder(folder: &str) -> String {
    format!("new.{}", key(folder))
}

fn staged_name(path: &str) -> String {
    format!(".orbiter-{}", key(path))
}

/// Every folder above these files but the root, parents first.
fn folders<'a>(paths: impl Iterator<Item = &'a str>) -> BTreeSet<&'a str> {
    paths.flat_map(resource::folders_of).collect()
}
