//! The binary makes a cluster on a cloud, replaces its control plane, and destroys it.
//!
//! The cloud is the fake GCE, whose instances are local machines, or the real account that `CLOUD_TREE` describes.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use orbiter_testkit::Machines;
use orbiter_testkit::cluster::{Cluster, spec};
use orbiter_testkit::project::Project;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::fake::{CLOUDSCALE, Fake, GCE, ServerLogin};

/// Gives each new server a blank machine, and does for it what cloud-init and the cloud's network would. The
/// machine of a deleted server is powered off.
async fn boot_servers(fakes: &[&Fake], machines: &Machines) {
    let (mut blank, mut running) = (machines.names().into_iter(), Vec::<(String, String)>::new());
    loop {
        let servers: Vec<_> = fakes.iter().map(|fake| fake.machines()).collect();
        for (_, machine) in running.extract_if(.., |(id, _)| servers.iter().flatten().all(|server| server.id != *id)) {
            machines.kill(&machine);
        }
        for (fake, servers) in fakes.iter().zip(servers) {
            for server in servers.into_iter().filter(|server| server.host_key.is_none()) {
                let (machine, ServerLogin { user, key }) = (blank.next().expect("a blank machine"), server.login);
                machines.run(&machine, &format!("useradd --create-home --password '*' {user}"));
                machines.write(&machine, &format!("/home/{user}/.ssh/authorized_keys"), key);
                machines.write(&machine, "/etc/sudoers.d/cloud", format!("{user} ALL=(ALL) NOPASSWD:ALL\n"));
                let (address, host_key) = (machines.address(&machine), machines.host_key(&machine));
                let check =
                    format!("type filter hook postrouting priority 500; oifname eth0 ip saddr != {address} drop");
                machines.run(&machine, &format!("nft 'table ip cloud {{ chain sources {{ {check}; }}; }}'"));
                fake.control::<()>("boot", json!({"machine": server.id, "address": address, "host_key": host_key}));
                running.push((server.id, machine));
            }
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
}

/// Passes the bastion's connections on to the listener's members. Nodes are refused, so they need the private network.
async fn balance(fake: &Fake, socket: TcpListener) -> std::io::Result<()> {
    socket.set_nonblocking(true)?;
    let (own, socket) = (socket.local_addr()?, tokio::net::TcpListener::from_std(socket)?);
    loop {
        let (mut client, source) = socket.accept().await?;
        let Some(listener) = fake.listeners().remove(&own.port()).filter(|_| source.ip() == own.ip()) else { continue };
        tokio::spawn(async move {
            for backend in listener.backends {
                let Ok(mut backend) = TcpStream::connect(backend).await else { continue };
                return drop(tokio::io::copy_bidirectional(&mut client, &mut backend).await);
            }
        });
    }
}

/// A checkout whose commands get these variables.
fn project(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Project {
    let mut project = Project::blank().with_shared_artifacts();
    project.run(&["init"]).exits(0);
    project.variables.extend(variables);
    project
}

/// Destroys what a failed test has made in a real account.
struct Cleanup<'a>(&'a Cluster);

impl Drop for Cleanup<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.0.is_in_lab {
            eprintln!("{}", self.0.project.run(&["destroy", "--yes", "--timeout", "30m"]).output());
        }
    }
}

/// The provider `cloud` has the pools `masters` and `workers`, and the endpoint `kubeapi`. `also` checks the new cluster.
fn live_and_die(cluster: &Cluster, providers: Value, also: impl Fn()) {
    let mut tree = cluster.tree("1.34.3", 1, 1);
    tree["providers"] = providers;
    spec(&mut tree)["controlPlane"] =
        json!({"provider": "cloud", "pool": "masters", "nodes": 1, "endpoint": "kubeapi"});
    spec(&mut tree)["workers"] = json!([{"provider": "cloud", "pool": "workers", "nodes": 1}]);
    let _cleanup = Cleanup(cluster);
    cluster.change("a cluster on a cloud", &tree);
    for node in cluster.list("nodes") {
        let labels =
            ["topology.kubernetes.io/region", "topology.kubernetes.io/zone", "node.kubernetes.io/instance-type"];
        let is_labelled = labels.iter().all(|label| node["metadata"]["labels"][label].is_string());
        assert!(is_labelled && node["spec"]["providerID"].is_string(), "{node}");
    }
    let nodes = cluster.ready_nodes();
    cluster.assert_pods_reach(&nodes[0], &nodes[1]);
    cluster.kubectl("delete deployment client server");
    let rules =
        cluster.project.run(&["node", "exec", "cloud-workers-1", "--", "iptables", "-t", "mangle", "-S", "FORWARD"]);
    rules.exits(0).says("-d 169.254.169.254/32 -p tcp -m tcp ! --dport 53 -j DROP");
    also();
    cluster.assert_settled();

    tree["providers"]["cloud"]["spec"]["pools"]["masters"]["diskGb"] = 41.into();
    cluster.change("a control plane with another disk", &tree);
    let nodes = cluster.ready_nodes();
    assert!(nodes.len() == 2 && nodes[0].ends_with("cloud-masters-2"), "{nodes:?}");
    cluster.project.run(&["destroy", "--yes", "--timeout", cluster.timeout()]).exits(0);
}

fn on_a_real_account(tree: OsString) {
    let is_login =
        |name: &str| name == "HOME" || ["AWS_", "GOOGLE_", "CLOUDSCALE_"].iter().any(|it| name.starts_with(it));
    let project = project(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_login)));
    project.write("orb.yml", std::fs::read(tree).expect("CLOUD_TREE names a file"));
    let provider = project.read_tree()["providers"].as_object().and_then(|all| all.values().next().cloned());
    let mut cluster = Cluster::new(project, Machines::for_orb());
    cluster.is_in_lab = false;
    live_and_die(&cluster, json!({"cloud": provider.expect("the tree has a provider")}), || ());
}

fn on_fakes() {
    let (fake, edge, key) = (Fake::start(&GCE), Fake::start(&CLOUDSCALE), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&key, &fake.account.credentials).unwrap();
    let cluster = Cluster::new(project([(GCE.variable.into(), key.path().into())]), Machines::boot(4));
    let (machines, fakes) = (&cluster.machines, [&fake, &edge]);
    let (bastion, network): (Ipv4Addr, _) = (machines.bastion_address(), machines.network().to_string());
    let socket = TcpListener::bind((bastion, 0)).unwrap();
    fakes.iter().for_each(|fake| fake.set_faults(json!({"manual_boot": true, "real_time": true})));
    fake.control::<()>("float_at", json!({"address": bastion}));
    cluster.project.set_secret("cloud", &edge.account.credentials);

    let [mut provider, mut server] = fakes.map(|fake| fake.provider(1));
    (provider["spec"]["network"], server["spec"]["network"]) = (json!({"cidr": network}), json!({"cidr": network}));
    provider["spec"]["credentials"] = Value::Null;
    provider["spec"]["pools"] = json!({"masters": fake.pool(), "workers": fake.pool()});
    let api = json!({"port": socket.local_addr().unwrap().port(), "backend": {"pools": "masters", "port": 6443}});
    provider["loadBalancer"]["spec"]["endpoints"] = json!({"kubeapi": api});
    let providers = json!({"cloud": provider, "edge": {"kind": server["kind"], "spec": server["spec"]}});

    // The clouds end with the test, however that ends, and before the machines do.
    let (running, ended) = tokio::sync::oneshot::channel::<()>();
    std::thread::scope(|scope| {
        let _running = running;
        scope.spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                tokio::select! {
                    () = boot_servers(&fakes, machines) => {}
                    outcome = balance(&fake, socket) => outcome.unwrap(),
                    _ = ended => {}
                }
            });
        });
        let before = fakes.map(Fake::everything);
        live_and_die(&cluster, providers, || {
            assert!(cluster.project.run(&["kubeconfig"]).stdout.contains(&format!("https://{bastion}:")));
            for node in cluster.list("nodes") {
                let (id, name) =
                    (node["spec"]["providerID"].as_str().unwrap(), node["metadata"]["name"].as_str().unwrap());
                assert_eq!(id, format!("gce://test/europe-west6-a/{name}"));
            }
            let rules =
                cluster.project.run(&["node", "exec", "edge-web-1", "--", "nft", "list", "table", "inet", "orbiter"]);
            rules.exits(0).says("policy drop").says(&network);
        });
        assert_eq!(fakes.map(Fake::everything), before);
    });
}

#[test]
fn pods_talk_across_nodes_and_the_control_plane_is_replaced() {
    std::env::var_os("CLOUD_TREE").map_or_else(on_fakes, on_a_real_account);
}
