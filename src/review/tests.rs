//! Makes a typo in each line of every example: the line is deleted, its value is emptied, or its key is renamed.
//!
//! The trees are only loaded and compared, since their addresses may belong to real hosts.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use orbiter_engine::files::{MemoryFiles, RepoPath};
use orbiter_engine::kind::EditEffect;
use orbiter_engine::names::PoolRef;
use orbiter_engine::tree::TreeSource;
use orbiter_workloads::WorkloadStage;

use super::*;
use crate::spelling::as_spelt;

/// The keys whose absence admits more.
const LIMITS: [&str; 7] = ["allow", "sshFrom", "from", "private", "firewall", "namespaces", "podSecurity"];

/// The files below `folder`, by their paths from `root`.
fn read_all(root: &Path, folder: &Path, files: &mut BTreeMap<String, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            read_all(root, &path, files);
        } else {
            files.insert(path.strip_prefix(root).unwrap().display().to_string(), fs::read_to_string(&path).unwrap());
        }
    }
}

/// A description of each typo, and the text with that typo.
fn typos(text: &str) -> Vec<(String, String)> {
    let lines: Vec<_> = text.lines().collect();
    let mut found = Vec::new();
    for (index, line) in lines.iter().enumerate().filter(|(_, it)| it.trim().starts_with(|c: char| c != '#')) {
        let mut variants = vec![("deleted", String::new())];
        if let Some((key, value)) = line.split_once(':') {
            variants.extend([("emptied", format!("{key}:")), ("renamed", format!("{key}x:{value}"))]);
        }
        for (how, changed) in variants.into_iter().filter(|(_, changed)| changed != line) {
            let text = [&lines[..index], &[changed.as_str()], &lines[index + 1..]].concat().join("\n");
            found.push((format!("{}: `{}` {how}", index + 1, line.trim()), text));
        }
    }
    found
}

type Tree = (Orb, Arc<orbiter_workloads::TreeWorkloads>);

/// Whether the step replaces only nodes of clusters. Their drains ask for consent to each volume and each lone pod.
fn replaces_only_nodes(orb: &Orb, step: &StepLine) -> bool {
    let used: BTreeSet<PoolRef> = orb.clusters.values().flat_map(|entry| entry.adapted.pools()).collect();
    let Some((name, provider)) = orb.providers.iter().find(|(_, entry)| entry.path == step.path) else { return false };
    let mut pools = provider.adapted.offer().pools.into_keys().map(|pool| PoolRef { provider: name.clone(), pool });
    step.action == EditEffect::REPLACES_MACHINES.1 && pools.all(|pool| used.contains(&pool))
}

/// What the change from `old` to `new` would do that needs consent and is not blocked for the lack of it.
async fn harms(old: &Tree, new: &Tree, stage: &WorkloadStage, cache_dir: &Path) -> Vec<String> {
    let ((old, old_workloads), (new, new_workloads)) = (old, new);
    let mut review = Review::new(Some(old), new);
    review.entries();
    review.hosts();
    review.workloads(stage, Some(old_workloads), new_workloads, cache_dir).await;
    let is_blocked = |path: &TreePath| {
        review.report.waiting.iter().any(|line| line.path.contains(path) || path.contains(&line.path))
    };
    // Objects without data come back with a revert.
    let loses = |step: &&StepLine| {
        let deletes_data =
            ["Namespace", "PersistentVolume", "CustomResource"].iter().any(|it| step.action.contains(it));
        step.impact == Impact::Destructive
            && !replaces_only_nodes(new, step)
            && if is_workload(&step.path) { deletes_data } else { !is_blocked(&step.path) }
    };
    let mut harms: Vec<_> = review.report.steps.iter().filter(loses).map(|step| step.action.clone()).collect();
    for (tree_path, spec) in old.specs.iter().filter(|(tree_path, _)| !is_workload(tree_path) && !is_blocked(tree_path))
    {
        let Some(after) = new.specs.get(tree_path).map(|spec| fields::of_json(&as_spelt(spec))) else { continue };
        let has = |start: &[String]| after.iter().any(|(path, value)| path.starts_with(start) && value != "null");
        for path in fields::of_json(&as_spelt(spec)).into_keys() {
            let limits = (0..path.len()).filter(|index| LIMITS.contains(&path[*index].as_str()));
            let dropped = limits.filter(|index| has(&path[..*index]) && !has(&path[..=*index]));
            harms.extend(dropped.map(|index| format!("{} is dropped", path[..=index].join("."))));
        }
    }
    harms
}

#[tokio::test]
async fn no_typo_in_one_line_of_an_example_loses_data_or_widens_access() {
    let (stage, cache) = (Arc::new(WorkloadStage::default()), tempfile::tempdir().unwrap());
    let (mut failures, mut accepted, mut refused) = (Vec::new(), 0, 0);
    for example in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples")).unwrap() {
        let (root, mut texts) = (example.unwrap().path(), BTreeMap::new());
        read_all(&root, &root, &mut texts);
        for dir in texts.keys().filter_map(|path| path.strip_suffix("orb.yml")) {
            let references = texts.values().flat_map(|text| text.split("{secret: ").skip(1));
            let named = references.filter_map(|rest| rest.split('}').next());
            let files =
                named.fold(MemoryFiles::default(), |files, name| files.with(&format!("{dir}secrets/{name}.age"), ""));
            let files = texts.iter().fold(files, |files, (path, text)| files.with(path, text.as_str()));
            let load = |files: MemoryFiles| {
                let dir = RepoPath::default().join(dir).unwrap();
                kinds::load(&TreeSource { files: Arc::new(files), dir, vault: None }, &stage)
            };
            let old = load(files.clone()).unwrap_or_else(|error| panic!("{}: {error}", root.display()));
            // The tree is orb.yml and its includes. Manifests and charts are Kubernetes' own formats.
            for (path, text) in texts.iter().filter(|(_, text)| text.contains("kind: ") && !text.contains("apiVersion"))
            {
                for (typo, changed) in typos(text) {
                    let Ok(new) = load(files.clone().with(path, changed)) else {
                        refused += 1;
                        continue;
                    };
                    accepted += 1;
                    let harms = harms(&old, &new, &stage, cache.path()).await;
                    failures.extend(harms.iter().map(|harm| format!("{}:{typo}: {harm}", root.join(path).display())));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(accepted > 100 && refused > 100, "{accepted} accepted, {refused} refused");
}

#[test]
fn each_machine_gets_the_steps_of_its_own_settings() {
    let load = |text: &str| {
        let files = format!("{{files: {{/etc/motd: {{content: {text}}}}}}}");
        let own = "{name: b, address: b.invalid, host: {files: {/etc/motd: {content: own}}}}";
        let machines = format!("[{{name: a, address: a.invalid}}, {own}, {{name: c, address: c.invalid}}]");
        let spec = format!("{{ssh: {{user: root}}, host: {files}, pools: {{all: {{machines: {machines}}}}}}}");
        let tree = format!("{{kind: Orb, name: test, providers: {{dc: {{kind: StaticProvider, spec: {spec}}}}}}}");
        let files = Arc::new(MemoryFiles::default().with("orb.yml", tree));
        kinds::load(&TreeSource { files, ..TreeSource::default() }, &Arc::default()).unwrap().0
    };
    let (old, new) = (load("old"), load("new"));
    let mut review = Review::new(Some(&old), &new);
    review.hosts();
    let steps: Vec<_> = review.report.steps.iter().map(|step| (step.target.as_str(), step.diff.as_deref())).collect();
    assert_eq!(steps, [("a", Some("- old\n+ new")), ("c", Some("- old\n+ new"))]);
}

#[test]
fn specs_are_compared_by_their_values_and_shown_as_they_are_spelt() {
    const TREE: &str = include_str!("spellings.yml");
    let load = |tree: &str| {
        let files = Arc::new(MemoryFiles::default().with("orb.yml", tree));
        kinds::load(&TreeSource { files, ..TreeSource::default() }, &Arc::default()).unwrap().0
    };
    let old = load(TREE);
    for (before, after, diff) in [
        ("02:00:00Z", "03:00:00+01:00", ""),
        ("04:00:00Z", "04:00:00+00:00", ""),
        ("hardening: true", "hardening: TRUE", ""),
        ("hardening: true", "hardening: 'true'\n      ignoreNetworkPolicies: false\n      containerd: {}", ""),
        ("1.34.3", "v1.34.3", ""),
        ("7d", "168h", ""),
        ("nodes: 1", "nodes: 0x1", ""),
        ("failSwapOn: false", "failSwapOn: False", ""),
        ("203.0.113.7", "[203.0.113.7/32]", ""),
        ("7d", "8d", "- replaceUnhealthyAfter: 7d\n+ replaceUnhealthyAfter: 8d"),
        (
            "02:00:00Z",
            "02:00:00+01:00",
            "- rotateAfter: 2027-01-10T02:00:00Z\n+ rotateAfter: 2027-01-10T02:00:00+01:00",
        ),
        ("ssd: true", "ssd: TRUE", "- controlPlane.labels.ssd: true\n+ controlPlane.labels.ssd: TRUE"),
        ("failSwapOn: false", "failSwapOn: 'false'", "- kubelet.failSwapOn: false\n+ kubelet.failSwapOn: \"false\""),
    ] {
        assert!(TREE.contains(before), "{before}");
        let new = load(&TREE.replace(before, after));
        let mut review = Review::new(Some(&old), &new);
        review.entries();
        let shown: Vec<_> = review.report.steps.iter().map(|step| step.diff.as_deref().unwrap_or("no diff")).collect();
        assert_eq!(shown.join("\n"), diff, "{after}");
    }
}
