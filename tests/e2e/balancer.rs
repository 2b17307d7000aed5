//! `LoadBalancer`, with real keepalived and HAProxy on local machines.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use orbiter_testkit::Machines;
use orbiter_testkit::project::{Project, holds_within};
use serde_json::json;

const LIMIT: Duration = Duration::from_mins(1);
/// Longer than keepalived waits for an advertisement before it takes an address.
const TAKEOVER: Duration = Duration::from_secs(5);
const HOSTS: [&str; 2] = ["lab-edge-1", "lab-edge-2"];
const CONFIG: &str = "/etc/orbiter/balancer/haproxy.cfg";

/// The back ends: port 9000 says its machine's name, and 9001 the client's address from a PROXY header.
const APP: &str = include_str!("fixtures/balancer-app.cfg");

fn tree(machines: &Machines, hosts: usize, apps: usize, endpoints: &[&str]) -> String {
    let (name, network, address) = (machines.orb_name(), machines.network(), machines.unused_address(0));
    let endpoint = |text: &&str| text.replacen('{', &format!("{{address: {address}, hostedOn: edge, "), 1);
    let endpoints = endpoints.iter().map(endpoint).collect::<Vec<_>>().join(", ");
    let balancer = format!("loadBalancer: {{kind: LoadBalancer, spec: {{endpoints: {{{endpoints}}}}}}}");
    let tree =
        include_str!("fixtures/balancer-tree.yml").replace("$NAME", name).replace("$NETWORK", &network.to_string());
    let tree = tree.replace("$HOSTS", &hosts.to_string()).replace("$APPS", &apps.to_string());
    tree.replace("$BALANCER", if endpoints.is_empty() { "" } else { &balancer })
}

fn get(address: impl Into<SocketAddr>) -> Option<String> {
    let mut stream = TcpStream::connect_timeout(&address.into(), Duration::from_secs(1)).ok()?;
    stream.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).ok()?;
    Some(reply.split_once("\r\n\r\n")?.1.to_owned())
}

/// Waits until a run of requests is answered by exactly these machines, and none fails.
#[track_caller]
fn assert_served_by(machines: &Machines, port: u16, expected: &[&str]) {
    let address = (machines.unused_address(0), port);
    let answers = || (0..4).map(|_| get(address)).collect::<BTreeSet<_>>();
    let expected = expected.iter().map(|name| Some((*name).to_owned())).collect();
    assert!(holds_within(LIMIT, || answers() == expected), "{:?}", answers());
}

fn holders(machines: &Machines) -> Vec<String> {
    let holds = format!("ip -o address | grep -F ' {}/32 '", machines.unused_address(0));
    machines.names().into_iter().filter(|name| machines.is_running(name) && machines.succeeds(name, &holds)).collect()
}

const WEB: &str = "web: {port: 80, backend: {pools: [app], port: 9000}, healthCheck: {path: /healthz}}";
const BOTH: [&str; 2] = ["lab-app-1", "lab-app-2"];

fn project(machines: &Machines, tree: &str) -> Project {
    let project = Project::new(tree);
    project.write("app.cfg", APP);
    project.commit("Add the app");
    project.takeoff().exits(0);
    assert_eq!(holders(machines).len(), 1, "a takeoff ends once the address is taken");
    project
}

#[test]
fn traffic_follows_health_and_outlives_the_holder_of_the_address() {
    let machines = Machines::for_orb();
    let endpoints = [
        WEB,
        "proxied: {port: 81, backend: {pools: [app], port: 9001}, proxyProtocol: true}",
        "closed: {port: 82, backend: {pools: [app], port: 9000}, allow: [203.0.113.0/24]}",
    ];
    let project = project(&machines, &tree(&machines, 1, 2, &endpoints));
    let (address, bastion) = (machines.unused_address(0), machines.bastion_address());
    assert_served_by(&machines, 80, &BOTH);
    assert_eq!(get((address, 81)), Some(bastion.to_string()));
    assert_eq!(get((address, 82)), None);
    assert!(machines.run("lab-app-1", &format!("curl -sS -m 5 {address}:82")).starts_with("lab-app-"));
    assert_eq!(get((machines.address("lab-app-1"), 9000)), None, "the firewall admits the balancer alone");

    // A back end counts as sick for as long as this connection is open.
    let connection = TcpStream::connect((machines.address("lab-app-1"), 9002)).unwrap();
    assert_served_by(&machines, 80, &["lab-app-2"]);
    drop(connection);
    assert_served_by(&machines, 80, &BOTH);

    project.apply_tree(&tree(&machines, 2, 2, &endpoints)).exits(0);
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(project.takeoff().exits(0).steps(), [""; 0]));
        assert!(!holds_within(TAKEOVER, || holders(&machines) != [HOSTS[0]]), "a new host takes nothing");
    });
    machines.kill(HOSTS[0]);
    assert_served_by(&machines, 80, &BOTH);
    project.takeoff().exits(0);
    assert_eq!(holders(&machines), [HOSTS[1]]);

    machines.run(HOSTS[1], "systemctl stop orbiter-haproxy");
    assert!(holds_within(LIMIT, || holders(&machines) == [HOSTS[0]]), "the address leaves a host without HAProxy");
    project.takeoff().exits(0).says("start orbiter-haproxy");
}

#[test]
fn a_bad_change_is_undone_or_reaches_no_host_and_a_removal_leaves_nothing() {
    let machines = Machines::for_orb();
    let tree = |endpoints: &[&str]| tree(&machines, 2, 1, endpoints);
    let project = project(&machines, &tree(&[WEB]));
    assert_served_by(&machines, 80, &["lab-app-1"]);
    let configs = || HOSTS.map(|host| machines.read(host, CONFIG));
    let before = configs();

    let unserved = project.apply_tree(&tree(&[&WEB.replace("9000", "9999")]));
    let steps = unserved.exits(1).says("the endpoint web has no healthy back end").steps();
    // The trial goes to whichever host is free first.
    let reloads_of = |host: &str| format!("{host}: reload orbiter-haproxy");
    assert_eq!(HOSTS.iter().filter(|host| steps.contains(&reloads_of(host))).count(), 1, "{steps:?}");
    assert_eq!(configs(), before);
    assert_served_by(&machines, 80, &["lab-app-1"]);
    project.apply_tree(&tree(&[WEB])).exits(0);

    for host in HOSTS {
        machines.run(host, "systemd-run --unit squatter socat TCP-LISTEN:81,fork PIPE");
        assert!(holds_within(LIMIT, || machines.succeeds(host, "ss -Hltn 'sport = :81' | grep -q .")));
    }
    let more = tree(&[WEB, "more: {port: 81, backend: {pools: [app], port: 9000}}"]);
    project.apply_tree(&more).exits(1).says("another program listens on port 81");
    assert_eq!(configs(), before);

    for host in HOSTS {
        machines.run(host, "systemctl stop squatter");
    }
    project.commit_tree(&more.replace("      firewall:", "      retryAfter: 2020-01-01T00:00:00Z\n      firewall:"));
    let steps = project.takeoff().exits(0).steps();
    let mut reloads: Vec<_> = steps.iter().filter(|step| step.contains("reload orbiter-haproxy")).collect();
    reloads.sort();
    assert_eq!(reloads, HOSTS.map(reloads_of).each_ref());
    assert_served_by(&machines, 81, &["lab-app-1"]);
    project.apply_tree(&tree(&[WEB])).exits(0);
    assert!(!machines.run(HOSTS[0], "nft list ruleset").contains("dport 81 "), "one takeoff closes the old endpoint");

    project.apply_tree(&tree(&[])).exits(0);
    assert_eq!((configs(), holders(&machines)), ([None, None], vec![]));
    assert!(!machines.succeeds(HOSTS[0], "pgrep 'haproxy|keepalived'"));
}

#[test]
fn a_host_whose_line_is_deleted_gives_the_address_up() {
    let machines = Machines::boot(3);
    let tree = |hosts: [&str; 2]| {
        let pools = json!({"edge": {"machines": machines.listed(&hosts), "rollout": {"settleTime": "2s"}}});
        let (mut provider, backend) = (machines.static_provider(pools), json!({"pools": "edge", "port": 22}));
        let ssh = json!({"address": machines.unused_address(0), "hostedOn": "edge", "port": 2222, "backend": backend});
        provider["loadBalancer"] = json!({"kind": "LoadBalancer", "spec": {"endpoints": {"ssh": ssh}}});
        json!({"kind": "Orb", "name": "listed", "providers": {"dc": provider}}).to_string()
    };
    let project = Project::converged(&tree(["m1", "m2"]));
    let [orphan, other] = if holders(&machines) == ["m1"] { ["m1", "m2"] } else { ["m2", "m1"] };

    project.apply_tree(&tree([other, "m3"])).exits(0);
    let has_one_listed_holder = || matches!(&holders(&machines)[..], [holder] if holder != orphan);
    assert!(holds_within(LIMIT, has_one_listed_holder), "{:?}", holders(&machines));
    assert!(machines.succeeds(orphan, "systemctl is-active orbiter-keepalived"));
    assert!(!holds_within(TAKEOVER, || !has_one_listed_holder()), "{:?}", holders(&machines));
}
