//! Reboots, a patch and a replacement on a real cluster.

use jiff::Timestamp;
use orbiter_testkit::cluster::{Cluster, spec, targets};
use orbiter_testkit::poller::Poller;
use serde_json::json;

const NODES: [&str; 5] = ["lab-cp-1", "lab-cp-2", "lab-cp-3", "lab-w-1", "lab-w-2"];
/// Installs version 1 of a package, and offers version 2, which asks for a reboot. Both of apt's locks are taken.
const PATCH: &str = include_str!("fixtures/maintenance-patch.sh");

#[test]
fn nodes_are_drained_rebooted_and_let_back_in_and_a_worker_is_replaced() {
    let cluster = Cluster::local();
    let (project, machines) = (&cluster.project, &cluster.machines);
    let mut tree = cluster.tree("1.34.3", 3, 2);
    spec(&mut tree)["drainTimeout"] = json!("1m");
    cluster.change("five nodes", &tree);
    let boot_ids = || NODES.map(|name| machines.run(name, "cat /proc/sys/kernel/random/boot_id"));
    let before = boot_ids();

    tree["providers"]["lab"]["spec"]["rebootAfter"] = json!(Timestamp::now());
    tree["clusters"]["main"]["paused"] = json!(true);
    assert_eq!(cluster.try_change(&tree).exits(3).says("so nothing drains it").steps(), [""; 0]);

    tree["clusters"]["main"]["paused"] = json!(false);
    let api = Poller::of_api(&cluster.endpoint());
    let steps = cluster.change("all rebooted", &tree);
    cluster.note(&format!("longest API gap: {:.1?}", api.longest_gap()));
    let is_disruptive = |step: &&String| [": drain", ": reboot", ": uncordon"].iter().any(|verb| step.contains(verb));
    let of_workers = steps.iter().filter(is_disruptive).filter_map(|step| step.strip_prefix("lab-w-"));
    let actions: Vec<_> = of_workers.map(|step| step.split(' ').take(2).collect::<String>()).collect();
    assert_eq!(actions, ["1:drain", "1:reboot", "1:uncordon", "2:drain", "2:reboot", "2:uncordon"]);
    // The control planes may go in any order, as a briefly unhealthy one goes first, but never two at a time.
    let mut rebooted = targets(&steps, "reboot");
    let turns =
        rebooted[..3].iter().flat_map(|name| ["drain", "reboot", "uncordon"].map(|verb| format!("{name}: {verb}")));
    let of_control_planes = steps.iter().filter(is_disruptive).filter(|step| step.starts_with("lab-cp-")).cloned();
    assert_eq!(of_control_planes.collect::<Vec<_>>(), turns.collect::<Vec<_>>());
    rebooted[..3].sort_unstable();
    assert_eq!(rebooted, NODES);
    assert!(boot_ids().iter().all(|id| !before.contains(id)));
    assert_eq!(cluster.ready_nodes(), NODES);

    machines.run("lab-w-2", PATCH);
    tree["providers"]["lab"]["spec"]["pools"]["w"]["perMachine"] =
        json!({"lab-w-2": {"upgradeAfter": Timestamp::now()}});
    let actions = ["drain", "upgrade the OS packages", "reboot", "record that it is back", "uncordon"];
    let mut steps = cluster.change("a worker patched", &tree);
    // The drain may move a pod of CoreDNS, and kube-proxy 1.34 may leave a chain empty when an endpoint comes back.
    steps.retain(|step| !step.starts_with("coredns: ") && !step.contains("restore kube-proxy's rules"));
    assert_eq!(steps, actions.map(|action| format!("lab-w-2: {action}")));
    assert_eq!(machines.run("lab-w-2", "dpkg-query -W -f '${Version} ' fix; wc -l </holders-ended"), "2 2\n");

    project.run(&["node", "replace", "lab-w-1"]).exits(0);
    project.commit("Replace a worker");
    let steps = cluster.converge("a worker replaced");
    let position = |start: &str| steps.iter().position(|step| step.starts_with(start)).expect(start);
    assert!(position("lab-w-3: join") < position("lab-w-1: drain"), "{steps:?}");
    assert_eq!(targets(&steps, "reboot"), [""; 0]);
    assert_eq!(cluster.ready_nodes(), ["lab-cp-1", "lab-cp-2", "lab-cp-3", "lab-w-2", "lab-w-3"]);
    assert_eq!(machines.names(), ["lab-cp-1", "lab-cp-2", "lab-cp-3", "lab-w-2", "lab-w-3"]);
    cluster.assert_settled();
}
