//! The manual's pages: their links hold, and the generated ones are current. `examples` validates their YAML.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use orbiter_testkit::project::{Project, finish};

/// The root of Orbiter's own repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The files at any depth of a folder whose names have this ending.
pub fn files_below(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).expect("a folder").flatten().map(|entry| entry.path());
    let files = paths.flat_map(|path| if path.is_dir() { files_below(&path, ending) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|found| found == ending)).collect()
}

fn pages() -> Vec<PathBuf> {
    let top = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(|name| root().join(name));
    top.into_iter().chain(files_below(&root().join("docs"), "md")).collect()
}

fn read(page: &Path) -> String {
    fs::read_to_string(page).expect("a page is text")
}

/// Each YAML block of the docs with its `PAGE:LINE`, and without the indent that it has in a list.
pub fn yaml_blocks() -> Vec<(String, String)> {
    let mut blocks = Vec::new();
    for page in pages() {
        let text = read(&page);
        let mut lines = text.lines().zip(1..);
        while let Some((fence, number)) = lines.find(|(line, _)| ["```yaml", "```yml"].contains(&line.trim())) {
            let indent = fence.len() - fence.trim_start().len();
            let inside = lines.by_ref().take_while(|(line, _)| line.trim() != "```");
            let block = inside.flat_map(|(line, _)| [line.get(indent..).unwrap_or_default(), "\n"]).collect();
            blocks.push((format!("{}:{number}", page.display()), block));
        }
    }
    assert!(!blocks.is_empty());
    blocks
}

/// The anchors that GitHub makes of a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let text = read(page).to_lowercase();
    let headings = text.lines().filter_map(|line| line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' '));
    let is_dropped = |c: char| !c.is_alphanumeric() && !"-_ ".contains(c);
    headings.map(|heading| heading.replace(is_dropped, "").replace(' ', "-")).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        let text = read(&page);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let holds = target.exists() && (anchor.is_empty() || anchors(&target).iter().any(|it| it == anchor));
            if !holds {
                broken.push(format!("{} links to {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

/// The text of each file, by its name.
fn files_in(folder: &Path) -> BTreeMap<String, String> {
    let entries = fs::read_dir(folder).expect("a folder of pages").flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), read(&entry.path()))).collect()
}

#[test]
fn the_reference_is_what_the_schema_gives() {
    let project = Project::blank();
    let schema = project.run(&["schema"]).exits(0).stdout;
    let folder = project.scratch("keys");
    finish(Command::new(root().join("scripts/reference.py")).arg(&folder), schema.as_bytes()).exits(0);

    let made = files_in(&folder);
    let committed = files_in(&root().join("docs/reference/keys"));
    let stale = made.keys().chain(committed.keys()).find(|name| made.get(*name) != committed.get(*name));
    assert_eq!(stale, None, "out of date; run `cargo run -- schema | scripts/reference.py docs/reference/keys`");
}
