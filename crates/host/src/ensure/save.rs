//! The lines of a batch that save a resource just before it changes. `restore.sh` has their functions.

use orbiter_engine::rollback::{self, UndoOrder};

use crate::plan::ServiceVerb;
use crate::records::{FILE_NOTES, NOTES, key};
use crate::resource;
use crate::script_text::{call, call_in_parts};

const NOTHING: &str = ":";
const BEFORE_FILES: UndoOrder = UndoOrder::Users;

pub fn package(name: &str) -> String {
    rollback::save(UndoOrder::Packages, name, &call("save_package", [name]), &call("restore_package", [name]))
}

/// `groups` are those that the user joins or leaves.
pub fn user(name: &str, groups: &[&str]) -> String {
    let restore = call("restore_user", [name].iter().chain(groups));
    rollback::save(UndoOrder::Users, name, &call("save_user", [name]), &restore)
        + &rollback::save_files(&[resource::sudo_file(name)])
}

/// Saves the file together with its notes.
pub fn file(path: &str) -> String {
    let notes = FILE_NOTES.map(|note| format!("{NOTES}/{note}.{}", key(path)));
    let mark = rollback::save(UndoOrder::Files, "secret", NOTHING, NOTHING);
    format!("if [ -e {} ]; then {mark}fi\n", notes[1])
        + &rollback::save_files(&[&[path.to_owned()][..], &notes].concat())
}

pub fn note(name: &str) -> String {
    rollback::save_files(&[format!("{NOTES}/{name}")])
}

/// Removes those of the folders that were made for the restored files. Children must come before their parents.
pub fn folders(paths: &[&str]) -> String {
    let restore: String = paths.iter().map(|path| call("drop_folder", [&key(path), *path])).collect();
    rollback::save(UndoOrder::Folders, &restore, NOTHING, &restore)
}

/// Saves an empty folder that a file is about to replace. It comes back before the files that were in it.
pub fn replaced_folder(path: &str) -> String {
    // A journal deletes no folder by itself, so the one that was kept as the original is named.
    let restore = call("restore_files", [path]) + &call("drop_notes", [format!("original.{}", key(path))]);
    rollback::save(BEFORE_FILES, &restore, &call("save_files", [path]), &restore)
}

/// Clears away the files and folders that take the place of a file, before that file comes back. Children must come
/// before their parents.
pub fn in_place_of_file(files: &[&str], folders: &[&str]) -> String {
    let mut restore = call_in_parts("rm", &["-f", "--"], files);
    restore.extend(folders.iter().map(|path| call("drop_folder", [&key(path), *path])));
    rollback::save(BEFORE_FILES, &restore, NOTHING, &restore)
}

pub fn sysctl(key: &str) -> String {
    let path = resource::sysctl_path(key);
    rollback::save(UndoOrder::Reload, &path, &call("save_sysctl", [&path]), &call("restore_sysctl", [&path]))
}

pub fn systemd() -> String {
    rollback::save(UndoOrder::Reload, "systemd", NOTHING, "reload_units")
}

pub fn sshd() -> String {
    rollback::save(UndoOrder::Start, "sshd", NOTHING, "restore_sshd")
}

/// `verb` is `None` for a service that is only enabled or disabled.
pub fn service(unit: &str, verb: Option<ServiceVerb>) -> String {
    let save = |order, what: &str, restore: String| {
        rollback::save(order, &format!("{what} {unit}"), &call("save_service", [unit]), &restore)
    };
    let restarted = format!("restarted {unit}");
    let mut lines = save(UndoOrder::Stop, "stop", call("stop_if_new", [unit]));
    lines += &save(UndoOrder::Start, "enable", call("restore_enabled", [unit]));
    if verb.is_some_and(|verb| verb != ServiceVerb::Reload) {
        lines += &rollback::save(UndoOrder::Start, &restarted, NOTHING, NOTHING);
    }
    if verb.is_some() {
        lines += &note(&format!("failed.{unit}"));
        let restore = call("restore_running", [unit, &rollback::item(UndoOrder::Start, &restarted)]);
        lines += &save(UndoOrder::Start, "run", restore);
    }
    lines
}
