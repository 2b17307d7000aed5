//! Which nodes get a tunnel between them, and with which MTU.

use ipnet::IpNet;

use super::facts;
use super::simulator::Simulator;
use crate::kubeadm::probe::NodeProbe;
use crate::kubeadm::state::Routes;

const NODES: [&str; 3] = ["cp1", "w4", "w5"];

fn on_one_subnet() -> Simulator {
    let mut sim = Simulator::running(1, 2, false);
    NODES.into_iter().for_each(|name| set_prefix(&mut sim, name, 24));
    sim
}

fn set_prefix(sim: &mut Simulator, name: &str, prefix: u8) {
    let machine = sim.machine(name);
    machine.host.networks = vec![IpNet::new_assert(machine.address, prefix)];
}

/// For each node: how many direct routes and tunnels it has, and its MTU.
fn converged(sim: &mut Simulator) -> [(usize, usize, u32); 3] {
    sim.converge();
    let routes = NODES.map(|name| sim.machine(name).install().routes.clone().unwrap());
    routes.map(|routes| (routes.direct.len(), routes.tunnels.len(), routes.mtu))
}

#[test]
fn only_pairs_of_which_one_needs_a_router_get_a_tunnel() {
    let mut sim = on_one_subnet();
    assert_eq!(converged(&mut sim), [(2, 0, 1500); 3]);
    set_prefix(&mut sim, "w5", 32);
    assert_eq!(converged(&mut sim), [(1, 1, 1450), (1, 1, 1450), (0, 2, 1450)]);

    sim.machine("w5").has_ssh = false;
    assert_eq!(sim.decide().tasks, []);
    sim.machine("w5").has_ssh = true;
    set_prefix(&mut sim, "w5", 24);
    assert_eq!(converged(&mut sim), [(2, 0, 1500); 3]);
}

#[test]
fn a_network_that_drops_foreign_sources_gets_tunnels_that_fit_each_link() {
    let mut sim = on_one_subnet();
    sim.config.pools[1].drops_foreign_sources = true;
    (sim.machine("w4").host.link_mtu, sim.machine("w5").host.link_mtu) = (Some(1460), Some(9001));
    assert_eq!(converged(&mut sim), [(0, 2, 1450), (0, 2, 1410), (0, 2, 1450)]);
}

#[test]
fn routes_are_read_back_only_while_the_kernel_has_all_of_them() {
    let route = |range: &str, node: &str| (range.parse().unwrap(), node.parse().unwrap());
    let routes = Routes {
        address: "192.0.2.1".parse().unwrap(),
        own: vec!["10.244.0.0/24".parse().unwrap()],
        direct: [route("10.244.1.0/24", "192.0.2.2")].into(),
        tunnels: [route("10.244.2.0/24", "203.0.113.3")].into(),
        mtu: 1450,
    };
    let [script, _] = routes.files("10.244.0.0/16".parse().unwrap());
    let stored = script.text.lines().map(|line| format!("{}:{line}", script.path)).collect::<Vec<_>>().join("\n");
    let observed = |live: &str| {
        let facts = facts(&format!("{stored}\n{live}\nclock:1"));
        Routes::observed(&NodeProbe::of(&facts).unwrap())
    };
    assert_eq!(observed("route:10.244.1.0/24"), None);
    assert_eq!(observed("route:10.244.1.0/24\nroute:10.244.2.0/24\nno-pod-rules:yes"), None);
    assert_eq!(observed("route:10.244.1.0/24\nroute:10.244.2.0/24"), Some(routes));
}
