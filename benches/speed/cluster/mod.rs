//! A cluster of three nodes from blank machines and cached artifacts, against a plain script of kubeadm commands.

mod script;
pub mod upgrade;

use std::fs;

use orbiter_testkit::Machines;
use orbiter_testkit::cluster::{Cluster, orb};
use orbiter_testkit::project::Project;
use serde_json::{Value, json};

use crate::figures::{Figure, FigureTarget, medians, timed};

/// As in kubeadm.yml.
const VERSION: &str = "1.33.4";
const NODES: [&str; 3] = ["m1", "m2", "m3"];
const AUDIT_POLICY: &str = include_str!("../../../crates/cluster/src/kubeadm/hardening/audit-policy.yaml");

pub fn run() -> Vec<Figure> {
    let [plain, orbiter] = medians(3, |_| {
        [by_script, by_orbiter].map(|build| {
            let cluster = blank(NODES.len());
            script::fetch_all(&cluster, VERSION);
            let seconds = build(&cluster);
            assert_eq!(cluster.ready_nodes(), NODES);
            seconds
        })
    });
    vec![Figure::ratio("a cluster of three by takeoff / by a plain script", orbiter, plain, FigureTarget::AtMost(0.8))]
}

fn blank(machines: usize) -> Cluster {
    Cluster::new(Project::new("kind: Orb\nname: test\n").with_shared_artifacts(), Machines::boot(machines))
}

/// Commits the tree, and returns the seconds of its takeoff.
fn take_off(Cluster { project, .. }: &Cluster, tree: &Value) -> f64 {
    project.commit_tree(&tree.to_string());
    let (seconds, run) = timed(&mut project.command(&["takeoff", "--timeout", "10m"]));
    eprintln!("{}by takeoff: {seconds:.1} s", run.stderr);
    fs::write(project.scratch("kubeconfig"), project.run(&["kubeconfig"]).exits(0).stdout).expect("a new file");
    seconds
}

fn by_orbiter(cluster: &Cluster) -> f64 {
    let machines = &cluster.machines;
    let pools =
        json!({"cp": {"machines": machines.listed(&NODES[..1])}, "w": {"machines": machines.listed(&NODES[1..])}});
    let spec = json!({
        "version": VERSION,
        "controlPlane": {"provider": "dc", "pool": "cp"},
        "workers": [{"provider": "dc", "pool": "w"}],
        "artifacts": {"source": "conda-forge"},
    });
    take_off(cluster, &orb("test", machines.static_provider(pools), spec))
}

fn by_script(cluster: &Cluster) -> f64 {
    script::write(cluster, "node.sh", include_str!("node.sh"));
    script::write(cluster, "settings/kubeadm.yml", include_str!("kubeadm.yml"));
    script::write(cluster, "settings/apiserver/admission.yaml", include_str!("admission.yaml"));
    script::write(cluster, "settings/apiserver/audit-policy.yaml", AUDIT_POLICY);
    let addresses = NODES.map(|name| cluster.machines.address(name).to_string());
    script::time(cluster, include_str!("plain.sh"), VERSION, &addresses)
}
