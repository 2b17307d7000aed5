//! `validate` names the upgrade steps of a tree that release 0.1.0 has applied. The tree is never planned.

use orbiter_testkit::git::Origin;
use orbiter_testkit::project::Project;
use orbiter_testkit::states;
use serde_json::json;

const TREE: &str = "kind: Orb
name: prod
providers:
  dc:
    kind: StaticProvider
    spec:
      pools: {cp: {machines: [{name: cp1, address: 203.0.113.11, host: {users: {ana: {keys: null}}}}]}}
clusters:
  main:
    kind: KubernetesCluster
    spec:
      version: 1.34.3
      controlPlane: {provider: dc, pool: cp}
";

#[test]
fn validate_names_the_steps_that_apply_until_the_state_has_the_new_format() {
    let project = Project::new(TREE);
    let validate = || project.run(&["validate"]).exits(0).says("prod is valid");
    let fetch_state = |format: u64| {
        let origin = Origin::empty();
        states::push(&origin, format);
        project.git(&["fetch", "--quiet", origin.bare().to_str().unwrap(), "+refs/heads/*:refs/remotes/origin/*"]);
    };
    validate().never_says("0.1.0");

    fetch_state(1);
    let run = validate().says("providers/dc: A user's `keys:` with no entry").says("Remove that line");
    run.says("clusters/main: Clusters that Orbiter made get the hardening:").never_says("NodePorts");

    let decided = "      hardening: false\n      backup: false\n      localStorage: false\n      \
                   artifacts: {source: conda-forge}\n";
    project.write("orb.yml", TREE.replace("keys: null", "keys: []") + decided);
    assert_eq!(project.run(&["validate", "--json"]).exits(0).json()["upgradeSteps"], json!([]));
    validate().says("CHANGELOG.md");

    project.write("orb.yml", TREE);
    fetch_state(2);
    validate().never_says("0.1.0").never_says("hardening");
}
