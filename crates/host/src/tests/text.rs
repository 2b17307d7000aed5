//! Hostile names and contents through real batches, in a temp folder.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use async_trait::async_trait;
use orbiter_engine::shell::{STATE_FOLDER, ShellInput, ShellOutput, ShellStream};
use orbiter_testkit::hostile::{self, SHELLS, for_all, names_in, run_script};
use proptest::collection::btree_map;
use proptest::prelude::*;

use super::*;
use crate::ensure::HostJob;
use crate::plan::{Batch, FileEdit, Operation};
use crate::records::{FileEntry, HostInventory};

/// A shell of this computer, with Orbiter's records moved to a temp folder.
struct LocalShell {
    program: &'static str,
    records: PathBuf,
}

#[async_trait]
impl Shell for LocalShell {
    async fn exec(&self, command: ShellCommand) -> anyhow::Result<ShellOutput> {
        let moved = |text: &str| text.replace(STATE_FOLDER, self.records.to_str().unwrap());
        let (script, mut parts): (_, Vec<_>) = match &command.input {
            ShellInput::Script(script) => (r#"eval "$(cat)""#, vec![script.expose()]),
            ShellInput::Parts(parts) => (command.script.as_str(), parts.iter().map(Content::expose).collect()),
            _ => panic!("a batch travels as input"),
        };
        let batch = moved(str::from_utf8(parts[0]).unwrap());
        let [size, moved_size] = [parts[0].len(), batch.len()].map(|size| format!("size={size}\n"));
        parts[0] = batch.as_bytes();
        let input = parts.concat();
        let run = run_script(self.program, &script.replace(&size, &moved_size), &input);
        Ok(ShellOutput { status: 0, stdout: run.stdout.into(), stderr: run.stderr.into() })
    }

    async fn open_tcp(&self, _: &str, _: u16) -> anyhow::Result<Box<dyn ShellStream>> {
        unreachable!()
    }
}

fn apply(shell: &Arc<LocalShell>, inventory: &mut HostInventory, operations: Vec<Operation>) {
    let is_new = |path: &&str| fs::symlink_metadata(path).is_err();
    let new_files = operations.iter().filter_map(Operation::path).filter(is_new).map(str::to_owned).collect();
    let batch = Batch { operations, inventory: inventory.clone(), new_files, ..Batch::default() };
    batch.operations.iter().for_each(|operation| operation.record(inventory));
    let owner = Owner { id: "0a".parse().unwrap(), name: "test".parse().unwrap() };
    let job = HostJob { shell: shell.clone(), owner, machine: None, check: None };
    futures::executor::block_on(job.apply(batch, steps::context())).unwrap();
    let stored = fs::read(shell.records.join("host/inventory")).unwrap();
    assert_eq!(serde_json::from_slice::<HostInventory>(&stored).unwrap(), *inventory);
}

#[test]
fn files_of_any_name_and_content_are_written_and_undone() {
    let content = prop_oneof![hostile::text().prop_map(String::into_bytes), hostile::mutated("binary\0")];
    let few = btree_map(file_name(), (content, proptest::option::of(hostile::text())), 1..6);
    // So many new files of one folder are put in place together.
    let many = btree_map(file_name(), (hostile::text().prop_map(String::into_bytes), Just(None::<String>)), 12..16);
    let files = prop_oneof![2 => few, 1 => many];
    for_all(16, (proptest::sample::select(&SHELLS[..]), file_name(), files), |(program, folder, files)| {
        let root = tempfile::tempdir().unwrap();
        let shell = Arc::new(LocalShell { program, records: root.path().join("records") });
        let folder = root.path().join("files").join(folder);
        let (own, mut inventory) = (root.path().metadata().unwrap(), HostInventory::default());
        let change =
            |name: &str, edit, entry| Operation::File { path: folder.join(name).display().to_string(), edit, entry };
        let found = || -> BTreeMap<_, _> {
            let names = if folder.exists() { names_in(&folder) } else { Vec::new() };
            names.into_iter().map(|name| (name.clone(), fs::read(folder.join(name)).unwrap())).collect()
        };
        let mut writes = vec![Operation::Mark];
        for (name, (content, original)) in &files {
            if let Some(original) = original {
                fs::create_dir_all(&folder).unwrap();
                fs::write(folder.join(name), original).unwrap();
            }
            let (owner, group) = (own.uid().to_string(), own.gid().to_string());
            let file = DesiredFile { owner, group, ..plain_file(content) };
            writes.push(change(name, FileEdit::Write(file), Some(FileEntry::default())));
        }
        let originals = found();

        apply(&shell, &mut inventory, writes);
        assert_eq!(found(), files.iter().map(|(name, (content, _))| (name.clone(), content.clone())).collect());
        apply(&shell, &mut inventory, files.keys().map(|name| change(name, FileEdit::RestoreOriginal, None)).collect());
        assert_eq!(found(), originals);
    });
}
