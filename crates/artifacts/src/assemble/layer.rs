//! The one layer of an assembled image: its programs, the libraries that they link, and a minimal `/etc`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Context;

use super::elf::Elf;
use super::tree::FileTree;
use crate::artifact::{Architecture, ImageRecipe};
use crate::job::FetchResult;
use crate::oci::Tar;

const PROGRAMS: &str = "usr/local/bin";
/// The loader searches this folder without configuration.
const LIBRARIES: &str = "usr/lib";
const FOLDERS: [&str; 5] = ["etc", "usr", LIBRARIES, "usr/local", PROGRAMS];
/// These links make programs and loaders available under all usual paths.
const LINKS: [(&str, &str); 4] =
    [("bin", PROGRAMS), ("usr/bin", "local/bin"), ("lib", LIBRARIES), ("lib64", LIBRARIES)];
/// nft, among others, looks protocols and ports up by name.
const TABLES: [&str; 2] = ["etc/protocols", "etc/services"];

pub fn write(tree: &FileTree, recipe: &ImageRecipe, architecture: Architecture, output: &Path) -> FetchResult {
    let mut tar = Tar::create(output)?;
    FOLDERS.iter().try_for_each(|folder| tar.folder(folder, 0o755))?;
    tar.folder("tmp", 0o1777)?;
    LINKS.iter().try_for_each(|(path, target)| tar.link(path, target))?;
    tar.bytes("etc/passwd", 0o644, include_bytes!("passwd"))?;
    tar.bytes("etc/group", 0o644, include_bytes!("group"))?;
    for path in TABLES {
        tar.bytes(path, 0o644, &tree.find(path).with_context(|| format!("the packages lack /{path}"))?.read()?)?;
    }

    let programs: BTreeSet<_> = recipe.programs.iter().map(String::as_str).collect();
    let mut wanted = BTreeSet::new();
    for name in &programs {
        let missing = || format!("the packages have no program {name}; list those to take under `programs`");
        let bytes = tree.program(name).with_context(missing)?.read()?;
        let script = || format!("{name} is not a compiled program; pull an image that has it from a registry");
        let elf = Elf::parse(&bytes).with_context(script)?;
        tar.bytes(&format!("{PROGRAMS}/{name}"), 0o755, &bytes)?;
        if *name == "busybox" {
            for applet in applets(&bytes).filter(|applet| !programs.contains(applet)) {
                tar.link(&format!("{PROGRAMS}/{applet}"), name)?;
            }
        }
        wanted.extend(file_names(elf));
    }

    let system = match architecture {
        Architecture::Amd64 => "usr/lib/x86_64-linux-gnu",
        Architecture::Arm64 => "usr/lib/aarch64-linux-gnu",
    };
    let mut added = BTreeSet::new();
    while let Some(name) = wanted.pop_first() {
        // Debian 12's packages still put some libraries outside of /usr.
        let folders = ["usr/local/lib", system, system.trim_start_matches("usr/"), LIBRARIES];
        let found = folders.iter().find_map(|at| tree.find(&format!("{at}/{name}")));
        let missing = || format!("the packages lack the library {name}; add the package that has it");
        let bytes = found.with_context(missing)?.read()?;
        tar.bytes(&format!("{LIBRARIES}/{name}"), 0o755, &bytes)?;
        added.insert(name);
        wanted.extend(Elf::parse(&bytes).into_iter().flat_map(file_names).filter(|name| !added.contains(name)));
    }
    Ok(tar.finish()?)
}

/// The file names of the libraries and of the loader, which a Go program can need without linking any library.
fn file_names(elf: Elf) -> impl Iterator<Item = String> {
    elf.libraries.into_iter().chain(elf.loader).filter_map(|path| path.rsplit('/').next().map(String::from))
}

/// The commands that a busybox stands in for. It keeps their names in one sorted list, which `[` and `[[` begin.
fn applets(busybox: &[u8]) -> impl Iterator<Item = &str> {
    const FIRST: &[u8] = b"[\0[[\0";
    let start = busybox.windows(FIRST.len()).position(|window| window == FIRST).unwrap_or(busybox.len());
    let names = busybox[start..].split(|byte| *byte == 0).map_while(|name| str::from_utf8(name).ok());
    names.take_while(|name| !name.is_empty() && !name.contains('/'))
}
