//! The script that begins a delivery, run in a folder that stands for a node.

use orbiter_engine::shell::quote;
use orbiter_testkit::hostile::{SHELLS, run_script};

use crate::kubeadm::ensure::machine::LIBRARY;

#[test]
fn a_new_version_shares_the_programs_of_the_runtime_that_have_not_changed() {
    let folder = tempfile::tempdir().unwrap();
    let root = format!("set -eu\ncd {}\n", quote(folder.path().to_str().unwrap()));
    let script = [root.as_str(), LIBRARY, include_str!("delivery.sh"), include_str!("../scripts/claim.sh")].concat();
    let output = run_script(SHELLS[0], &script, b"");
    assert_eq!(output.stdout, "cni/bridge\n", "{}", output.stderr);
    let read = |path: &str| std::fs::read_to_string(folder.path().join(path)).unwrap();
    assert_eq!([read("v1.34.3/cni/bridge"), read("ids/same")], ["bridge\n", "v1.34.3/cni/bridge\n"]);
    assert!(!folder.path().join("ids/stale").exists());
}
