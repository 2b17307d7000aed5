//! The script that stops static pods, run in a folder that stands for containerd.

use orbiter_engine::shell::quote;
use orbiter_testkit::hostile::{SHELLS, run_script};

use crate::kubeadm::ensure::machine::LIBRARY;

#[test]
fn a_busy_machine_gives_a_container_no_longer_to_end() {
    for shell in SHELLS {
        let folder = tempfile::tempdir().unwrap();
        let root = format!("set -eu\ncd {}\n", quote(folder.path().to_str().unwrap()));
        let output = run_script(shell, &[root.as_str(), LIBRARY, include_str!("stopping.sh")].concat(), b"");
        let expected = "TERM kube-scheduler at 102\nTERM kube-apiserver at 102\nKILL kube-apiserver at 110\netcd\n";
        assert_eq!(output.stdout, expected, "{}", output.stderr);
    }
}
