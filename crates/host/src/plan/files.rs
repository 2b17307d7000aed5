//! Decides which files to write, to record and to put back.

use orbiter_engine::model::{DesiredFile, InheritedAttributes};

use super::merge::{MergedHost, MergedResource};
use super::{FileEdit, HostPlanner, HostWait, Operation};
use crate::applied::HostResource;
use crate::observe::{HostObservation, ObservedFile, PathEntry};
use crate::records::{Attributes, FileEntry};
use crate::resource;

impl HostPlanner<'_> {
    pub(super) fn files(&self) -> Vec<Operation> {
        let recorded = &self.observed.inventory.files;
        let left = recorded.iter().filter(|(path, entry)| {
            !self.desired.files.contains_key(*path)
                && !self.desired.withheld.contains(&HostResource::of_file(path))
                && resource::is_file(path)
                && self.all_known(&entry.tree_paths)
        });
        let undone =
            left.map(|(path, _)| Operation::File { path: path.clone(), edit: FileEdit::RestoreOriginal, entry: None });
        let edited = self.desired.files.iter().filter_map(|(path, MergedResource { value: file, tree_paths })| {
            let old = recorded.get(path);
            let original = self.original(path, file);
            let lacks_original = original.is_none() && file.inherits != InheritedAttributes::default();
            let entry = FileEntry {
                tree_paths: self.paths_to_record(tree_paths, old.map(|old| &old.tree_paths)),
                readers: self.desired.readers(path).cloned().collect(),
                original,
                was_absent: lacks_original && old.is_none_or(|old| old.was_absent),
                had_default_mode: file.inherits.mode || old.is_some_and(|old| old.had_default_mode),
            };
            let secret = file.content.is_secret();
            let edit = match self.edit(path, inherit(file, entry.original.as_ref())) {
                Some(edit) => edit,
                None if old == Some(&entry) && (!secret || self.observed.notes.holds_secret(path)) => return None,
                None => FileEdit::Track { secret },
            };
            Some(Operation::File { path: path.clone(), edit, entry: Some(entry) })
        });
        undone.chain(edited).collect()
    }

    fn original(&self, path: &str, file: &DesiredFile) -> Option<Attributes> {
        // A package may have brought the original in the step that replaced it. The live file then has its attributes.
        // An entry of release 0.1.0 has inherited nothing, so its file keeps the defaults whatever it has drifted to.
        let has_inherited = file.inherits != InheritedAttributes::default() && self.observed.notes.has_original(path);
        match (self.observed.inventory.files.get(path), self.observed.files.get(path)?) {
            (Some(entry), _) if entry.original.is_some() || !entry.was_absent || !has_inherited => {
                entry.original.clone()
            }
            (_, PathEntry::File(ObservedFile { facts, .. }) | PathEntry::Link(Some(ObservedFile { facts, .. }))) => {
                Some(Attributes { mode: facts.mode, owner: facts.owner.clone(), group: facts.group.clone() })
            }
            _ => None,
        }
    }

    fn edit(&self, path: &str, file: DesiredFile) -> Option<FileEdit> {
        let sha256 = self.desired.value_of(path, &file).sha256;
        let same_content = match self.observed.files.get(path) {
            Some(PathEntry::File(live)) if live.facts.sha256 == sha256 => Some(live),
            _ => None,
        };
        let has_attributes = |live: &ObservedFile| {
            live.facts.mode == file.mode
                && [&live.facts.owner, &live.uid].contains(&&file.owner)
                && [&live.facts.group, &live.gid].contains(&&file.group)
        };
        match same_content.map(has_attributes) {
            Some(true) => None,
            _ if self.desired.from_copy.contains_key(path) => Some(FileEdit::WriteCopy(file, sha256)),
            Some(false) => Some(FileEdit::Attributes(file)),
            None => Some(FileEdit::Write(file)),
        }
    }
}

impl MergedHost {
    /// Keeps the mode of each file that more users could read only because its `mode` was deleted.
    pub(super) fn keep_dropped_modes(&mut self, observed: &HostObservation) -> Vec<HostWait> {
        let mut refusals = Vec::new();
        for (path, file) in self.files.iter_mut().filter(|(_, file)| file.value.inherits.mode) {
            let (entry, live) = (observed.inventory.files.get(path), observed.files.get(path));
            let (Some(entry), Some(PathEntry::File(live))) = (entry, live) else { continue };
            if entry.had_default_mode || observed.notes.holds_secret(path) {
                continue;
            }
            let mode = inherit(&file.value, entry.original.as_ref()).mode;
            if let Some(refusal) = HostWait::mode_dropped(path, live.facts.mode, mode) {
                (file.value.mode, file.value.inherits.mode) = (live.facts.mode, false);
                refusals.push(refusal);
            }
        }
        refusals
    }
}

/// The desired file, with the attributes that it inherits from the file that was there before.
fn inherit(file: &DesiredFile, original: Option<&Attributes>) -> DesiredFile {
    let mut file = file.clone();
    let Some(original) = original else { return file };
    if file.inherits.mode {
        file.mode = original.mode;
    }
    if file.inherits.owner {
        file.owner.clone_from(&original.owner);
    }
    if file.inherits.group {
        file.group.clone_from(&original.group);
    }
    file
}
