//! Finding and replacing the chains that kube-proxy leaves empty, with the real nft in a network namespace.

use orbiter_engine::shell::quote;
use orbiter_testkit::hostile::{SHELLS, run_script};

use super::facts;
use crate::kubeadm::ensure::machine::LIBRARY;
use crate::kubeadm::probe::NodeProbe;

#[test]
fn an_empty_chain_in_use_makes_way_for_a_new_one() {
    let script = quote(&[LIBRARY, include_str!("kube_proxy.sh")].concat());
    let output = run_script(SHELLS[0], &format!("unshare --map-root-user --net sh -euc {script}"), b"");
    let expected = [
        "ip endpoint-AAAA-default/kubernetes/tcp/https__192.0.2.1/6443 1",
        "ip6 endpoint-AAAA-default/kubernetes/tcp/https__192.0.2.1/6443 1",
        "tasks kill kube-proxy",
        "ip endpoint-renamed-1 1",
        "ip6 endpoint-renamed-1 1",
        "tasks kill kube-proxy",
        "mended",
    ];
    let lines: Vec<_> = output.stdout.lines().collect();
    assert_eq!(lines, [&["ip", "ip6"][..], &expected[..]].concat(), "{}", output.stderr);

    let is_due = |line: &str, is_settled| {
        let facts = facts(&format!("empty-chain:{line}\nclock:1"));
        NodeProbe::of(&facts).unwrap().missing_proxy_rules(is_settled).is_some()
    };
    assert!(is_due(expected[0], false));
    assert!(!is_due(expected[3], false));
    assert!(is_due(expected[3], true));
}
