//! A cluster's life, one behaviour per test. In `running()`, the members are cp1 to cp3, w6 and w7.

use std::time::Duration;

use orbiter_artifacts::NodeRole;
use orbiter_engine::plan::{Goal, Target};

use super::simulator::kinds::Work;
use super::simulator::{Setting, Simulator, YEAR};
use super::{name, pool};
use crate::kubeadm::plan::{ClusterTask, ClusterWait, Recheck, decide};
use crate::kubeadm::state::*;

fn running() -> Simulator {
    Simulator::running(3, 2, false)
}

/// The steps of these kinds, as `target: Kind`.
fn only(steps: &[String], kinds: &[&str]) -> Vec<String> {
    let heads = steps.iter().map(|step| step.split(['(', '{']).next().unwrap().trim());
    heads.filter(|head| kinds.iter().any(|kind| head.ends_with(kind))).map(str::to_owned).collect()
}

fn tied(name: &str, node: &str, tie: Tie) -> TiedPod {
    TiedPod { name: name.to_owned(), uid: String::new(), node: node.to_owned(), tie }
}

/// A cluster that grows from one control plane to three, with its first join just admitted.
fn joining() -> (Simulator, Target, ClusterTask) {
    let mut sim = Simulator::running(1, 0, false);
    sim.config.pools[0].nodes = 3;
    let join = (0..150).find_map(|_| {
        sim.round(0.0);
        let join = sim.tasks().find(|(_, task)| matches!(task, ClusterTask::Join { .. }));
        join.map(|(target, task)| (target.clone(), task.clone()))
    });
    let (target, task) = join.unwrap();
    (sim, target, task)
}

#[track_caller]
fn assert_blocked(sim: &mut Simulator, reason: &str) {
    let (steps, waiting) = sim.stall();
    assert!(waiting.contains(reason), "{waiting}");
    assert_eq!(only(&steps, &["Init", "Join", "Update", "Drain", "Remove", "Reset"]), [""; 0]);
}

#[test]
fn prepares_the_control_planes_first_and_leaves_spares_alone() {
    let mut sim = Simulator::new(0, 3, 2, false);
    sim.round(0.0);
    assert_eq!(only(&sim.log, &["Deliver"]), ["cp1: Deliver", "cp2: Deliver", "cp3: Deliver"]);
    let steps = only(&sim.converge(), &["Init", "Deliver", "Publish"]);
    assert_eq!(steps, ["cp1: Init", "w6: Deliver", "w7: Deliver", "cp1: Publish"]);
    assert!(sim.machine("cp4").host.claimed.is_none());
    assert!(sim.decide().pools[&pool(NodeRole::ControlPlane)].withdrawn.contains("cp4"));
}

#[test]
fn a_machine_of_another_cluster_is_passed_over_and_never_reset() {
    let mut sim = Simulator::new(0, 1, 0, false);
    for machine in &mut sim.machines {
        machine.host.unfit = Some(Unfit::Foreign("/etc/kubernetes/kubelet.conf".to_owned()));
    }
    assert_blocked(&mut sim, "cp1: cannot be a node: it belongs to a cluster that Orbiter did not make");
    sim.machine("cp2").host.unfit = None;
    assert_eq!(only(&sim.converge(), &["Init"]), ["cp2: Init"]);
    sim.goal = Goal::Absent;
    assert_eq!(only(&sim.converge(), &["Reset", "ForgetCluster"]), ["cp2: Reset", ": ForgetCluster"]);
}

#[test]
fn a_cluster_that_once_existed_is_not_made_again() {
    let mut sim = running();
    ["cp1", "cp2", "cp3"].into_iter().for_each(|name| sim.wipe(name));
    assert_blocked(&mut sim, "the cluster once existed");
}

#[test]
fn a_wiped_member_leaves_etcd_before_it_joins_again() {
    let mut sim = running();
    sim.wipe("cp1");
    assert_eq!(only(&sim.converge(), &["Init", "Remove", "Join"]), ["cp2: Remove", "cp1: Join"]);
}

#[test]
fn the_first_control_plane_is_not_special() {
    let mut sim = running();
    sim.machines.remove(0);
    sim.add(NodeRole::ControlPlane);
    sim.machines.rotate_right(1);
    let newcomer = format!("{}: Join", sim.machines[0].name);
    assert_eq!(only(&sim.converge(), &["Init", "Remove", "Join"]), ["cp2: Remove", &newcomer]);
}

#[test]
fn renaming_and_reordering_removes_no_member_even_one_that_is_off() {
    let mut sim = running();
    sim.machine("cp1").is_on = false;
    sim.machines.reverse();
    for machine in &mut sim.machines {
        machine.name = name(&format!("new-{}", machine.name));
    }
    assert_eq!(sim.stall().0, [""; 0]);
}

#[test]
fn a_healthy_member_leaves_after_its_replacement_and_not_without_one() {
    let mut sim = running();
    sim.machines.retain(|machine| !["cp4", "cp5"].contains(&machine.name.as_str()));
    sim.machine("cp1").destroy = true;
    assert_blocked(&mut sim, "dc/cp is 1 short of usable spare machines");
    sim.add(NodeRole::ControlPlane);
    let steps = only(&sim.converge(), &["Join", "Drain", "Remove"]);
    assert!(steps[0].ends_with("Join") && steps[1..] == ["cp1: Drain", "cp1: Remove"], "{steps:?}");
}

#[test]
fn scaling_down_takes_the_dead_member_first() {
    let mut sim = running();
    sim.machine("cp1").is_on = false;
    sim.stall();
    sim.config.pools[0].nodes = 1;
    assert_eq!(only(&sim.stall().0, &["Remove"])[0], "cp1: Remove");
}

#[test]
fn all_stopped_control_planes_are_started_in_one_round() {
    let mut sim = running();
    sim.machines.iter_mut().flat_map(|machine| &mut machine.host.install).for_each(|install| install.stopped = true);
    let start = sim.log.len();
    sim.round(0.0);
    assert_eq!(only(&sim.log[start..], &["Repair"]).len(), 5);
}

#[test]
fn an_upgrade_goes_through_each_minor_with_control_planes_first() {
    let mut sim = running();
    sim.config.version = "1.34.3".parse().unwrap();
    let steps = sim.converge();
    let stop = ["cp1: Update", "cp2: Update", "cp3: Update", "cp1: Publish", "w6: Update", "w7: Update"];
    let mut done = only(&steps, &["Update", "Publish"]);
    done.chunks_mut(6).for_each(|stop| [0..3, 4..6].into_iter().for_each(|role| stop[role].sort()));
    assert_eq!(done, [stop, stop].concat());
    assert_eq!(steps.iter().filter(|step| step.contains("snapshot: true")).count(), 6);
    sim.config.version = "1.33.4".parse().unwrap();
    assert_blocked(&mut sim, "cannot go back a minor");
}

#[test]
fn trouble_is_named_before_anything_is_disturbed() {
    let mut sim = running();
    sim.machine("cp3").is_on = false;
    sim.change(Setting::Kubeadm, None);
    assert_blocked(&mut sim, "cp1: Update: etcd would lose quorum: 1 members would be healthy and 2 are needed");

    let mut sim = running();
    sim.api.stuck_budgets = [("w7".to_owned(), "shop/db".to_owned())].into();
    sim.config.pools[1].nodes = 1;
    assert_blocked(&mut sim, "w7: the drain will block: budget shop/db");

    let mut sim = running();
    sim.api.removed_apis =
        vec![RemovedApi { object: "Thing old".to_owned(), api_version: "x/v1beta1", removed_in: 33 }];
    sim.config.version = "1.33.4".parse().unwrap();
    assert_blocked(&mut sim, "Thing old is written as x/v1beta1, which 1.33 removes");

    let mut sim = running();
    sim.config.pod_cidr = "10.1.0.0/16".parse().unwrap();
    assert_blocked(&mut sim, "`podCidr` cannot change in a running cluster; set it back to 10.244.0.0/16");
}

#[test]
fn a_change_that_breaks_one_control_plane_does_not_reach_the_next() {
    let mut sim = Simulator::running(5, 0, false);
    sim.change(Setting::Kubeadm, None);
    while sim.machine("cp1").warm_up == 0 {
        sim.round(0.0);
    }
    sim.machine("cp1").warm_up = u32::MAX;
    assert_blocked(&mut sim, "cp2: does not get kubeadm's settings, which failed on cp1");
}

#[test]
fn a_lone_control_plane_without_an_endpoint_cannot_be_joined() {
    let mut sim = Simulator::new(0, 1, 0, false);
    sim.config.endpoint = None;
    sim.converge();
    sim.machine("cp1").destroy = true;
    assert_blocked(&mut sim, "no other can join");
}

#[test]
fn a_dead_machine_is_replaced_only_on_request_and_only_if_few_are_dead() {
    let mut sim = running();
    sim.machine("w6").is_on = false;
    assert_eq!(sim.stall().0, [""; 0]);
    sim.config.replace_unhealthy_after = Some(Duration::from_mins(5));
    assert_eq!(only(&sim.converge(), &["Remove", "Join"]), ["w6: Remove", "w8: Join"]);
    ["cp1", "w7", "w8"].into_iter().for_each(|name| sim.machine(name).is_on = false);
    assert_blocked(&mut sim, "3 of 5 nodes look dead");
}

#[test]
fn certificates_renew_early_and_also_once_they_have_expired() {
    let mut sim = running();
    for age in [YEAR / 2, YEAR / 4, YEAR * 2] {
        sim.now += age;
        let renewed = sim.converge().iter().filter(|step| step.contains("cause: Certificates, drain: false")).count();
        assert_eq!(renewed, if age == YEAR / 2 { 0 } else { 3 });
    }
}

#[test]
fn nodes_are_drained_and_rebooted_one_at_a_time_with_control_planes_first() {
    let mut sim = running();
    let nodes = ["cp1", "cp2", "cp3", "w6", "w7"];
    nodes.into_iter().for_each(|name| sim.machine(name).host.maintenance_due = true);
    let steps = only(&sim.converge(), &["Drain", "Reboot", "Uncordon"]);
    for pool in [&nodes[..3], &nodes[3..]] {
        let own: Vec<_> = steps.iter().filter(|step| step[..1] == pool[0][..1]).cloned().collect();
        let tasks = pool.iter().flat_map(|name| ["Drain", "Reboot", "Uncordon"].map(|kind| format!("{name}: {kind}")));
        assert_eq!(own, tasks.collect::<Vec<_>>());
    }
    let position = |step: &str| steps.iter().position(|found| found == step).unwrap();
    assert!(position("cp3: Reboot") < position("w6: Drain"));
}

#[test]
fn the_plan_describes_the_whole_upgrade() {
    let mut sim = Simulator::running(1, 2, false);
    sim.api.local_data =
        Some(LocalData { pods: vec![tied("shop/db-0", "w5", Tie::LocalVolume)], ..Default::default() });
    sim.config.version = "1.33.4".parse().unwrap();
    sim.round(0.0);
    let told = format!("{:?}", sim.report);
    for text in [
        "nodes are drained in this order: cp1, w4, w5",
        "the API goes down while cp1",
        "these pods cannot move, as their volumes are on this node: shop/db-0",
        r#"change: "the control plane's version", state: Planned, machine: "cp1""#,
        "it cannot be undone, as etcd and the API server cannot go back",
    ] {
        assert!(told.contains(text), "no {text:?} in {:#?}", sim.report);
    }
}

#[test]
fn neither_a_bare_pod_nor_a_local_volume_is_lost_without_consent() {
    let mut sim = Simulator::running(1, 1, true);
    let node = sim.members(NodeRole::Worker)[0].to_owned();
    let pod = tied("shop/debug", &node, Tie::NoController);
    let claim = LocalClaim { name: "shop/db".into(), uid: String::new(), node };
    sim.api.local_data = Some(LocalData { pods: vec![pod], claims: vec![claim], released: Vec::new() });
    sim.config.pools[1].nodes = 0;
    assert_blocked(&mut sim, "add to clusters/main: discard: [PersistentVolumeClaim shop/db, Pod shop/debug]");
}

#[test]
fn an_upgrade_that_is_cut_short_at_any_step_drains_no_finished_node_again() {
    let start = running();
    for seed in 0..30 {
        let mut sim = start.fork(seed);
        sim.config.version = "1.33.4".parse().unwrap();
        let is_converged = |_| {
            let (logged, is_over) = (sim.log.len(), sim.round(0.6));
            for step in sim.log[logged..].to_vec().iter().filter(|step| step.contains("drain: true")) {
                let install = sim.machine(step.split(':').next().unwrap()).host.install.clone().unwrap();
                assert_ne!(install.version, Some(sim.config.version), "{step}");
            }
            is_over
        };
        assert!((0..1500).any(is_converged));
    }
}

#[test]
fn control_planes_that_are_added_with_an_upgrade_do_not_join_at_the_old_minor() {
    let mut sim = Simulator::running(1, 0, false);
    sim.config.version = "1.33.4".parse().unwrap();
    while sim.versions(NodeRole::ControlPlane).last() != Some(&sim.config.version) {
        sim.round(0.0);
    }
    sim.config.pools[0].nodes = 3;
    assert_eq!(only(&sim.converge(), &["Publish", "Join"])[0], "cp1: Publish");
}

#[test]
fn a_node_that_is_starting_or_rebooting_is_not_taken_for_dead() {
    let mut sim = running();
    sim.machine("w6").warm_up = u32::MAX;
    sim.stall();
    sim.config.replace_unhealthy_after = Some(Duration::from_secs(1));
    let tasks = |state: &ClusterState| decide(&sim.config, state, Goal::Present).tasks.len();
    let (mut starting, mut rebooting) = (sim.state(), sim.state());
    starting.machines[5].host_mut().install.as_mut().unwrap().settled = false;
    rebooting.machines[5].rebooting = true;
    assert_eq!([&sim.state(), &starting, &rebooting].map(tasks), [1, 0, 0]);
}

#[test]
fn a_ready_node_stays_when_its_provider_drops_its_pool() {
    let mut sim = Simulator::running(3, 2, true);
    let mut state = sim.state();
    sim.config.pools.pop();
    let workers = state.machines.extract_if(.., |machine| machine.pool == pool(NodeRole::Worker));
    let addresses: Vec<_> = workers.filter_map(|machine| machine.address).collect();
    let removals = |state: &ClusterState| {
        let tasks = decide(&sim.config, state, Goal::Present).tasks;
        tasks.iter().filter(|(_, task)| matches!(task, ClusterTask::Remove(_))).count()
    };
    assert_eq!(removals(&state), 2, "the Nodes of deleted machines go at once");
    state.orphans = addresses;
    assert_eq!(removals(&state), 0);
}

#[test]
fn what_is_unknown_is_neither_removed_nor_released() {
    let mut sim = Simulator::running(3, 2, true);
    let mut unlisted = sim.state();
    unlisted.pools.insert(pool(NodeRole::Worker), false);
    unlisted.machines.retain(|machine| machine.pool != pool(NodeRole::Worker));
    let mut without_api = sim.state();
    without_api.api = Err("no route".to_owned());
    sim.config.pools[1].nodes = 0;
    for state in [unlisted, without_api] {
        let decisions = decide(&sim.config, &state, Goal::Present);
        assert!(decisions.tasks.is_empty() && !decisions.waiting.is_empty(), "{decisions:?}");
        assert!(decisions.pools.values().all(|need| need.released.is_empty()));
    }
}

#[test]
fn a_control_plane_that_an_earlier_run_is_joining_is_not_taken_for_a_leftover() {
    let sim = Simulator::running(3, 0, true);
    let is_removed = |state: &ClusterState| {
        let tasks = decide(&sim.config, state, Goal::Present).tasks;
        tasks.iter().any(|(_, task)| {
            matches!(task, ClusterTask::Remove(_) | ClusterTask::Drain { .. } | ClusterTask::Reset { .. })
        })
    };
    // The others answered a moment before the third became a member.
    let mut joined = sim.state();
    for (number, machine) in joined.machines.iter_mut().enumerate() {
        let install = machine.host_mut().install.as_mut().unwrap();
        (install.etcd_members, install.settled) = ((number < 2).then(|| sim.etcd[..2].to_vec()), number < 2);
    }
    assert!(!is_removed(&joined));

    let mut lost = joined;
    lost.machines[2].probe_result = HostProbe::Lost;
    let node = &mut lost.api.as_mut().unwrap().nodes[2];
    (node.labels, node.notes) = Default::default();
    for not_ready in [None, Some((sim.now, "no network".to_owned()))] {
        lost.api.as_mut().unwrap().nodes[2].not_ready = not_ready;
        assert!(!is_removed(&lost));
    }
    lost.now += Duration::from_mins(16);
    assert!(is_removed(&lost), "a machine that died in its join is cleared");
    lost.machines.iter_mut().for_each(|machine| machine.probe_result = HostProbe::Lost);
    assert!(!is_removed(&lost), "nobody can say that it is no voter");
}

#[test]
fn a_control_plane_that_is_joining_is_not_said_to_wait_for_itself() {
    // After these many parts of its join, the machine is not in etcd yet, a learner, and a voter.
    for parts in [0, 2, 3] {
        let (mut sim, joiner, task) = joining();
        sim.carry_out(&joiner, Work::Cluster(Box::new(task)), None, parts).unwrap();
        let waiting = sim.decide().waiting.into_iter().filter(|(target, _)| *target == joiner);
        let reasons: Vec<_> = waiting.map(|(_, reason)| reason).collect();
        assert!(parts != 2 || reasons.contains(&ClusterWait::OwnWork), "{reasons:?}");
        assert!(!reasons.iter().any(|reason| reason.to_string().contains(&joiner.to_string())), "{reasons:?}");
    }
}

#[test]
fn etcd_is_asked_again_before_a_half_joined_control_plane_is_wiped() {
    let (mut sim, joiner, first) = joining();
    let ClusterTask::Join { identity, recheck: None, .. } = first.clone() else {
        panic!("a blank machine is rechecked")
    };
    sim.running.clear();
    sim.carry_out(&joiner, Work::Cluster(Box::new(first)), None, 1).unwrap();

    let init_machine = sim.machines.iter().find(|machine| sim.is_voter(machine)).unwrap().name.clone();
    let expected = Some(Recheck { through: init_machine, address: identity.address });
    let next = |sim: &Simulator| sim.decide().tasks.into_iter().find(|(target, _)| *target == joiner).unwrap().1;
    assert!(matches!(next(&sim), ClusterTask::Join { recheck, .. } if recheck == expected), "{:?}", next(&sim));
    sim.config.pools[0].nodes = 1;
    assert!(matches!(next(&sim), ClusterTask::Reset { recheck, .. } if recheck == expected), "{:?}", next(&sim));
}

#[test]
fn a_deleted_line_removes_no_node_and_weakens_no_check() {
    let mut sim = running();
    let spec = sim.config.clone();
    sim.config.pools.pop();
    assert_blocked(&mut sim, "has left `workers` and still has nodes");

    sim.config = spec.clone();
    (sim.config.pools[0].nodes, sim.config.pools[0].is_size_default) = (1, true);
    assert_blocked(&mut sim, "the cluster has 3 control planes, and `controlPlane.nodes` is not set");

    let guarded = serde_json::json!({"apiServer": {"extraArgs": [{"name": "anonymous-auth", "value": "false"}]}});
    let dropped = |new| crate::kubeadm::changes::dropped_guard(&guarded, new);
    assert_eq!((dropped(&serde_json::Value::Null), dropped(&guarded)), (Some("anonymous-auth"), None));
    let claims = |count| serde_json::json!({"apiServer": {"extraArgs": vec![serde_json::json!({"name": "oidc-required-claim"}); count]}});
    let proxy = serde_json::json!({"nodePortAddresses": ["primary"]});
    for (old, new) in [(claims(2), claims(1)), (proxy, serde_json::json!({"nodePortAddresses": []}))] {
        assert!(crate::kubeadm::changes::dropped_guard(&old, &new).is_some(), "{old}");
    }
    sim.config = spec;
    let mut state = sim.state();
    state.changes.dropped_guards = vec![(crate::kubeadm::changes::SettingsGroup::Kubeadm, "anonymous-auth")];
    let waiting = decide(&sim.config, &state, Goal::Present).waiting;
    assert!(waiting.iter().any(|(_, reason)| *reason == ClusterWait::GuardDropped("anonymous-auth")));
}

#[test]
fn a_pool_keeps_seccomp_until_the_tree_writes_false() {
    let (mut sim, workers) = (Simulator::new(0, 1, 1, false), pool(NodeRole::Worker).to_string());
    let seccomp = |is_on: bool| [("seccompDefault".to_owned(), serde_json::Value::Bool(is_on))].into_iter().collect();
    sim.config.pool_kubelets.insert(workers.clone(), seccomp(true));
    sim.converge();
    sim.config.pool_kubelets.clear();
    assert_eq!(sim.state().changes.failed(), [crate::kubeadm::changes::SettingsGroup::Kubelet].into());
    sim.config.pool_kubelets.insert(workers, seccomp(false));
    assert!(sim.state().changes.failed().is_empty());
}

#[test]
fn dns_that_is_gone_or_keeps_crashing_is_an_outage() {
    let sim = running();
    let is_outage = |edit: fn(&mut Vec<SystemPod>)| {
        let (mut state, mut plan) = (sim.state(), orbiter_engine::plan::Plan::default());
        edit(&mut state.api.as_mut().unwrap().pods);
        for install in state.machines.iter_mut().filter_map(|machine| machine.host_mut().install.as_mut()) {
            install.settled = true;
        }
        decide(&sim.config, &state, Goal::Present).report(&sim.config.path, &mut plan);
        plan.waiting.iter().any(|wait| wait.is_outage)
    };
    assert!(!is_outage(|pods| pods.last_mut().unwrap().trouble = Some("starting".to_owned())));
    assert!(is_outage(|pods| pods.last_mut().unwrap().trouble = Some("CrashLoopBackOff".to_owned())));
    assert!(is_outage(|pods| pods.retain(|pod| pod.component != "kube-dns")));
}

#[test]
fn the_last_copy_of_a_static_pod_is_a_loss() {
    let mut sim = running();
    sim.config.pools[1].nodes = 1;
    let losses = |nodes: &[&str]| {
        let pods = nodes.iter().map(|node| tied(&format!("kube-system/vip-{node}"), node, Tie::Static)).collect();
        let mut state = sim.state();
        state.api.as_mut().unwrap().local_data = Some(LocalData { pods, ..Default::default() });
        let tasks = decide(&sim.config, &state, Goal::Present).tasks;
        tasks.iter().flat_map(|(_, task)| task.action("").losses).map(|loss| loss.name).collect::<Vec<_>>()
    };
    assert_eq!(losses(&["w7"]), ["Pod kube-system/vip-w7"]);
    assert!(losses(&["w6", "w7"]).is_empty());
}
