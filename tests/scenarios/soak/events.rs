//! What happens to the orb. Each event checks its own outcome, and leaves a tree on which the orb must converge.

use std::collections::BTreeSet;

use orbiter_testkit::cluster::spec;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::deck::Deck;
use super::orb::{LEDGER, Orb};
use crate::recovery::{PLUG_IN, UNPLUG};
use crate::trials::{BAD_CHANGES, BadChange, NODES, SETTINGS, machines_changed};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    ControlPlane,
    Worker,
}

#[derive(Clone, Copy, Debug)]
pub enum SoakEvent {
    NewFile,
    NewRelease,
    /// This drains the workers, and so the app.
    NewKubeletSetting,
    /// The daemon is killed while it restarts a control plane for a new flag.
    KilledDaemon,
    /// The commit is valid, and breaks the machine that gets it.
    BadCommit,
    InvalidCommit,
    KilledMachine(Role),
    CutLink(Role),
}

pub const EVENTS: [SoakEvent; 11] = [
    SoakEvent::NewFile,
    SoakEvent::NewRelease,
    SoakEvent::NewKubeletSetting,
    SoakEvent::KilledDaemon,
    SoakEvent::BadCommit,
    SoakEvent::BadCommit,
    SoakEvent::InvalidCommit,
    SoakEvent::KilledMachine(Role::ControlPlane),
    SoakEvent::KilledMachine(Role::Worker),
    SoakEvent::CutLink(Role::ControlPlane),
    SoakEvent::CutLink(Role::Worker),
];

impl Role {
    fn machines(self) -> &'static [&'static str] {
        if self == Self::ControlPlane { &NODES[..3] } else { &NODES[3..] }
    }
}

pub struct Events {
    bad_changes: Deck<BadChange>,
}

impl Events {
    pub fn new() -> Self {
        Self { bad_changes: Deck::of(&BAD_CHANGES) }
    }

    /// `number` makes the value of each good commit a new one.
    pub fn play(&mut self, event: SoakEvent, number: usize, orb: &mut Orb, random: &mut StdRng) {
        match event {
            SoakEvent::NewFile => change_file(orb, number),
            SoakEvent::NewRelease => release_app(orb, number),
            SoakEvent::NewKubeletSetting => change_kubelets(orb, number),
            SoakEvent::KilledDaemon => kill_daemon(orb, number),
            SoakEvent::BadCommit => commit_bad_change(orb, self.bad_changes.draw(random)),
            SoakEvent::InvalidCommit => commit_invalid_tree(orb),
            SoakEvent::KilledMachine(role) => kill_machine(orb, role.machines().choose(random).unwrap()),
            SoakEvent::CutLink(role) => cut_link(orb, role.machines().choose(random).unwrap()),
        }
    }
}

fn machines_with(orb: &Orb, trace: &str) -> Vec<&'static str> {
    let has_it = |name: &&str| orb.cluster.machines.try_run(name, SETTINGS).is_some_and(|text| text.contains(trace));
    NODES.into_iter().filter(has_it).collect()
}

fn motd(orb: &mut Orb) -> &mut Value {
    &mut orb.tree["providers"]["lab"]["spec"]["host"]["files"]["/etc/motd"]["content"]
}

fn wait_for_motd(orb: &Orb, text: &str) {
    orb.wait_for("/etc/motd on every machine", || orb.cluster.machines.on_all("cat /etc/motd") == [text; 5]);
}

fn revert(orb: &Orb) {
    orb.cluster.project.git(&["revert", "--no-edit", "HEAD"]);
    orb.cluster.note("reverted");
}

fn change_file(orb: &mut Orb, number: usize) {
    let text = format!("event {number}");
    *motd(orb) = json!(text);
    orb.commit();
    wait_for_motd(orb, &text);
}

fn release_app(orb: &Orb, number: usize) {
    let release = format!("event-{number}");
    orb.cluster.project.write("ledger.yml", LEDGER.replace("release: first", &format!("release: {release}")));
    orb.commit();
    let list = format!("get pods -l release={release} -o name");
    orb.wait_for("the app's new pod", || orb.cluster.try_kubectl(&list, "").stdout == "pod/ledger-0\n");
}

fn change_kubelets(orb: &mut Orb, number: usize) {
    let size = format!("{}Ki", 20_000 + number);
    spec(&mut orb.tree)["workers"][0]["kubelet"] = json!({"containerLogMaxSize": size});
    orb.commit();
    orb.wait_until_converged();
    assert_eq!(machines_with(orb, &size), Role::Worker.machines());
}

fn kill_daemon(orb: &mut Orb, number: usize) {
    let (value, known) = (format!("{}m", 1000 + number), orb.daemon.process.log().len());
    spec(&mut orb.tree)["kubeadm"] = json!({"apiServer": {"extraArgs": [{"name": "event-ttl", "value": value}]}});
    // The standby is suspended for a moment, so that the other daemon gets the lease.
    orb.standby.process.signal(Signal::STOP);
    orb.commit();
    orb.daemon.process.signal(Signal::HUP);
    orb.wait_for("the daemon's first restart", || orb.daemon.process.log()[known..].contains(": restarting"));
    orb.standby.process.signal(Signal::CONT);
    orb.kill_daemon();
    orb.cluster.note("the daemon is killed");

    let flag = format!("--event-ttl={value}");
    orb.wait_for("the standby to carry on", || machines_with(orb, &flag).len() > 1);
    orb.restart_daemon();
    orb.wait_until_converged();
    assert_eq!(machines_with(orb, &flag), Role::ControlPlane.machines());
}

fn commit_bad_change(orb: &Orb, BadChange { what, edit, trace, cause, .. }: &BadChange) {
    let (cluster, mut tree) = (&orb.cluster, orb.tree.clone());
    let branch = format!("orbiter/state/{}", cluster.machines.orb_name());
    let before = cluster.project.git(&["rev-parse", &branch]);
    cluster.note(what);
    edit(&mut tree);
    cluster.project.commit_tree(&tree.to_string());

    // The machines are watched too, so that the count does not rest on Orbiter's own account.
    let mut reached = BTreeSet::new();
    orb.wait_for_lasting("both daemons to report the failure and its undo", || {
        reached.extend(machines_with(orb, trace).into_iter().map(str::to_owned));
        assert!(reached.len() <= 1, "{what} has reached {reached:?}");
        orb.statuses().iter().all(|status| {
            let errors = status["errors"].to_string();
            status["state"] == "failed" && errors.contains(cause) && errors.contains("is healthy again")
        })
    });
    reached.extend(machines_changed(cluster, &branch, &before));
    assert_eq!(reached.len(), 1, "{what} has reached {reached:?}");
    assert_eq!(machines_with(orb, trace), [""; 0], "{what} has stayed");
    cluster.note(&format!("it stopped at {reached:?}"));
    revert(orb);
}

fn commit_invalid_tree(orb: &mut Orb) {
    let (text, mut tree) = (motd(orb).as_str().unwrap().to_owned(), orb.tree.clone());
    tree["providres"] = json!({});
    orb.cluster.project.commit_tree(&tree.to_string());
    let is_refused = |status: &Value| status["errors"].to_string().contains("providres");
    orb.wait_for("both daemons to refuse the commit", || orb.statuses().iter().all(is_refused));
    orb.cluster.machines.write(NODES[0], "/etc/motd", "drift");
    wait_for_motd(orb, &text);
    revert(orb);
}

fn kill_machine(orb: &Orb, name: &str) {
    const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";
    let (cluster, old) = (&orb.cluster, orb.cluster.machines.run(name, BOOT_ID));
    cluster.machines.kill(name);
    cluster.note(&format!("{name} is killed"));
    let read = format!("get node {name} -o jsonpath={{.status.nodeInfo.bootID}}");
    orb.wait_for("its Node to report a new boot", || {
        let run = cluster.try_kubectl(&read, "");
        run.code == Some(0) && run.stdout != old.trim()
    });
}

fn cut_link(orb: &Orb, name: &str) {
    let cluster = &orb.cluster;
    cluster.machines.run(name, UNPLUG);
    cluster.note(&format!("{name} is cut off"));
    let read = format!(r#"get node {name} -o jsonpath={{.status.conditions[?(@.type=="Ready")].status}}"#);
    orb.wait_for("its Node to count as lost", || cluster.try_kubectl(&read, "").stdout == "Unknown");
    let names_it = |status: &Value| status["state"] != "converged" && status["causes"].to_string().contains(name);
    orb.wait_for("both daemons to name it as a cause", || orb.statuses().iter().all(names_it));
    orb.wait_for("the API to take records without it", || orb.records.are_written()[1]);
    cluster.machines.run(name, PLUG_IN);
    cluster.note(&format!("{name} is plugged in"));
}
