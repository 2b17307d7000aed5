//! The tasks of `detach: true`.

use super::simulator::Simulator;
use crate::kubeadm::detach::{DetachTask, DetachWait, decide};
use crate::kubeadm::state::{Absence, ClusterState, HostProbe};

fn tasks(state: &ClusterState) -> Vec<String> {
    decide(state, true).unwrap().iter().map(|(target, next)| format!("{target}: {next:?}")).collect()
}

#[test]
fn the_start_is_recorded_first_and_the_cas_go_last() {
    let mut state = Simulator::running(1, 1, false).state();
    assert_eq!(tasks(&state), [": Begin"]);
    state.record.as_mut().unwrap().detaching = true;
    assert_eq!(decide(&state, false).unwrap_err().1, DetachWait::Begun);
    assert_eq!(decide(&state, true).unwrap()[0].1, DetachTask::UnmarkNodes(vec!["cp1".into(), "w4".into()]));
    let api = state.api.as_mut().unwrap();
    api.published = None;
    api.nodes.iter_mut().for_each(|node| (node.machine, node.notes) = Default::default());
    for name in ["w4", "cp1"] {
        assert_eq!(tasks(&state), [format!("{name}: Unclaim")]);
        let host = state.machines.iter_mut().find(|machine| machine.name.as_str() == name).unwrap().host_mut();
        (host.claimed, host.install) = (None, None);
    }
    state.api = Err("not asked".to_owned());
    assert_eq!(tasks(&state), [": Forget"]);
    (state.record, state.has_keys) = (None, false);
    assert_eq!(tasks(&state), [""; 0]);
}

#[test]
fn nothing_begins_while_a_machine_is_unknown_or_a_node_is_drained() {
    let sim = Simulator::running(1, 1, false);
    let reason = |change: fn(&mut ClusterState)| {
        let mut state = sim.state();
        change(&mut state);
        decide(&state, true).unwrap_err().1
    };
    assert_eq!(reason(|state| state.machines[0].probe_result = HostProbe::Lost), DetachWait::Lost);
    assert_eq!(reason(|state| state.machines[0].disposable = true), DetachWait::Unfinished);
    assert_eq!(reason(|state| state.machines[0].destroy = true), DetachWait::Unfinished);
    assert_eq!(reason(|state| state.pools.values_mut().for_each(|is_listed| *is_listed = false)), DetachWait::Unseen);
    assert_eq!(reason(|state| state.api = Err("down".to_owned())), DetachWait::NoApi("down".to_owned()));
    let drain = |state: &mut ClusterState| state.api.as_mut().unwrap().nodes[1].absence = Some(Absence::Drained);
    assert_eq!(reason(drain), DetachWait::Unfinished);
}
