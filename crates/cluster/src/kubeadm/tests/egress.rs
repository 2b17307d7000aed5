//! The scripts that bring the proxy and CAs to containerd, run in a folder that stands for a node.

use orbiter_engine::shell::quote;
use orbiter_testkit::hostile::{SHELLS, run_script};

use crate::kubeadm::ensure::machine::LIBRARY;

#[test]
fn containerd_gets_a_new_proxy_only_in_its_turn_and_the_old_one_by_an_undo_or_from_a_member() {
    let folder = tempfile::tempdir().unwrap();
    let rooted = |text: &str| {
        let folders = ["/etc/", "/opt/", "/run/", "/var/lib/"];
        folders.iter().fold(text.to_owned(), |text, folder| text.replace(folder, &format!("$root{folder}")))
    };
    let drop_in = include_str!("../files/containerd-egress.conf");
    let before_start = rooted(drop_in.lines().find_map(|line| line.strip_prefix("ExecStartPre=-")).unwrap());
    let (root, before_start) = (quote(folder.path().to_str().unwrap()), quote(&before_start));
    let variables = format!("set -eu\nexport root={root}\nbefore_start={before_start}\n");
    let script = [variables.as_str(), &rooted(LIBRARY), include_str!("egress.sh")].concat();
    let expected = [
        "adopted: https_proxy=old old-ca",
        "current",
        "rebooted: https_proxy=old old-ca",
        "renewed: https_proxy=old old-ca",
        "changed, restart of containerd: https_proxy=new new-ca",
        "undone: https_proxy=old old-ca",
        "joined: https_proxy=old old-ca",
    ];
    let output = run_script(SHELLS[0], &script, b"");
    assert_eq!(output.stdout.lines().collect::<Vec<_>>(), expected, "{}", output.stderr);
}
