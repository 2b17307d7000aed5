//! Clusters in company networks: two networks, a proxy, a registry with a login, IPv6, and no kube-proxy.

use std::process::Command;
use std::time::Duration;

use orbiter_testkit::Machines;
use orbiter_testkit::artifacts::{Registry, Upstream};
use orbiter_testkit::cluster::{Cluster, orb, spec, targets};
use orbiter_testkit::project::{Project, finish, holds_within};
use orbiter_testkit::proxy::Proxy;
use serde_json::{Value, json};

const NODES: [&str; 2] = ["m1", "m2"];
const NODE_NETWORK: &str = "198.19.128.0/24";
const TIMEOUT: Duration = Duration::from_secs(90);

/// Runs a script on the bastion, with the lab's link in `$link`. Settings on that link vanish with the lab.
fn on_bastion(machines: &Machines, script: &str) {
    finish(Command::new("sh").args(["-ec", script]).env("link", machines.labs()[0].link()), b"").exits(0);
}

fn tree(machines: &Machines, address: impl Fn(&str) -> String) -> Value {
    let pool = |name: &str| json!({"machines": [{"name": name, "address": address(name)}]});
    let provider = machines.static_provider(json!({"masters": pool("m1"), "workers": pool("m2")}));
    let cluster = json!({
        "version": "1.34.3",
        "controlPlane": {"provider": "dc", "pool": "masters", "taints": []},
        "workers": [{"provider": "dc", "pool": "workers"}],
    });
    let mut tree = orb("prod", provider, cluster);
    crate::shorten_trials(&mut tree);
    tree
}

/// The pod `client` must get an answer from the pod `server` on m2.
#[track_caller]
fn assert_answers(cluster: &Cluster, address: &Value) {
    let address = address.as_str().unwrap();
    let host = if address.contains(':') { format!("[{address}]") } else { address.to_owned() };
    let fetch = || cluster.try_kubectl(&format!("exec deployment/client -- wget -qO- -T 3 http://{host}:8080"), "");
    assert!(holds_within(TIMEOUT, || fetch().stdout.trim() == "m2"), "{address}: {}", fetch().output());
}

fn server_addresses(cluster: &Cluster) -> Vec<Value> {
    let pod = cluster.list("pods -l app=server --field-selector=status.phase=Running").remove(0);
    pod["status"]["podIPs"].as_array().unwrap().iter().map(|it| it["ip"].clone()).collect()
}

/// A takeoff does not wait for a CoreDNS pod that it has replaced, so pods that are ending are left out.
fn containers(cluster: &Cluster) -> Vec<Value> {
    let ids = |pod: &Value| json!([pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["containerID"]]);
    cluster.list("pods -A").iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).map(ids).collect()
}

/// Gives each machine a second interface, and drops and counts what the first gets from anyone but the bastion.
fn wire(machines: &Machines) {
    machines.connect(NODES, "eth1");
    for (name, host) in NODES.iter().zip(1..) {
        let script = format!(
            "ip address add 198.19.128.{host}/24 dev eth1; ip address add fd77::{host}/64 dev eth1 nodad; ip link set eth1 up
            iptables -t raw -A PREROUTING -i eth0 ! -s {} -j DROP; ip6tables -t raw -A PREROUTING -i eth0 -s fd00::/8 -j DROP",
            machines.bastion_address()
        );
        machines.run(name, &script);
    }
    on_bastion(machines, &format!("ip route add {NODE_NETWORK} dev $link"));
}

fn assert_pulls_need_the_login(cluster: &Cluster, proxy: &Proxy) {
    for (name, wanted) in [("private", "Succeeded"), ("anonymous", "no basic auth credentials")] {
        let image = format!("{}/tools:1", proxy.host(name));
        let options = "--image-pull-policy=Always --restart=Never";
        cluster.kubectl(&format!("run {name} --image={image} {options} --command -- true"));
        let status = || cluster.kubectl(&format!("get pod {name} -o jsonpath={{.status}}"));
        assert!(holds_within(TIMEOUT, || status().contains(wanted)), "{}", status());
        cluster.kubectl(&format!("delete pod {name} --now"));
    }
}

/// Detaches all of the orb, and has another take the cluster over. No container restarts.
fn change_hands(cluster: Cluster, mut old: Value) {
    let before = containers(&cluster);
    old["detach"] = json!(true);
    assert_eq!(targets(&cluster.try_change(&old).exits(0).steps(), "detach the node"), ["m2", "m1"]);
    cluster.project.run(&["destroy", "--yes"]).exits(0);
    for name in NODES {
        let script =
            "test ! -e /var/lib/orbiter/mark -a ! -e /var/lib/orbiter/kubernetes/claim; ls /etc/sysctl.d/zz-orb*";
        cluster.machines.run(name, script);
    }
    let marks = cluster.kubectl("get nodes,configmaps -A -o jsonpath={..metadata.labels}{..metadata.name}");
    assert!(!marks.contains("orbiter"), "{marks}");
    assert_eq!(containers(&cluster), before);
    cluster.note("detached");

    let Cluster { project, machines, .. } = &cluster;
    project.git(&["branch", "-D", "orbiter/state/prod"]);
    // The bastion's cache remembers the deleted branch, so a new orb of the same name must be asked for.
    project.run(&["state", "adopt"]).exits(0);
    let (login, key) = (format!("root@{}", machines.address("m1")), machines.key_file());
    project.run(&["import", "cluster", &login, "--key-file", key.to_str().unwrap(), "--force"]).exits(0);
    let mut new = project.read_tree();
    (new["spec"], spec(&mut new)["artifacts"]) = (old["spec"].take(), spec(&mut old)["artifacts"].take());
    assert_eq!(targets(&cluster.change("adopted", &new), "take the node over").len(), 2);
    assert_eq!(containers(&cluster), before);
}

#[tokio::test]
async fn a_dual_stack_cluster_on_a_second_network_lives_behind_a_proxy_and_changes_hands() {
    let upstream = Upstream::start("1.34.3").await.unwrap();
    upstream.publish_tools().await.unwrap();
    let (private, machines) = (upstream.registry.with_login(), Machines::boot(2));
    wire(&machines);
    let open = [("releases", upstream.mirror.url()), ("images", upstream.registry.url())];
    let guarded = ["private", "anonymous", "mirror"].map(|name| (name, private.url()));
    let proxy = Proxy::start(machines.bastion_address(), &[&open[..], &guarded].concat());

    let mut tree = tree(&machines, |name| machines.address(name).to_string());
    tree["spec"] = json!({"proxy": {"url": proxy.url}, "trustedCas": "ca.pem"});
    let backend = json!({"pools": "masters", "port": 6443});
    let api = json!({"address": "198.19.128.10", "port": 8443, "hostedOn": "masters", "backend": backend, "interface": "eth1"});
    tree["providers"]["dc"]["spec"]["nodeNetwork"] = json!(NODE_NETWORK);
    tree["providers"]["dc"]["loadBalancer"] = json!({"kind": "LoadBalancer", "spec": {"endpoints": {"api": api}}});
    let (own, auth) = (spec(&mut tree), json!({"username": Registry::USER, "password": {"secret": "registry"}}));
    own["controlPlane"]["endpoint"] = json!("api");
    own["podCidr"] = json!(["10.244.0.0/16", "fd00:10:244::/56"]);
    own["kubeProxy"] = json!({"mode": "nftables"});
    let mirrors =
        json!({"binaries": proxy.url_of("releases"), "registries": {"registry.k8s.io": proxy.url_of("images")}});
    own["artifacts"] = json!({"mirrors": mirrors});
    own["registries"] =
        json!({proxy.host("private"): {"auth": auth}, "localhost": {"mirrors": proxy.url_of("mirror"), "auth": auth}});
    let cluster = Cluster::new(Project::new("kind: Orb\nname: prod\n"), machines);
    let Cluster { project, machines, .. } = &cluster;
    project.write("ca.pem", &proxy.ca);
    project.set_secret("registry", Registry::PASSWORD);

    cluster.change("up", &tree);
    assert_eq!(cluster.ready_nodes(), NODES);
    let addresses = cluster.kubectl("get nodes -o jsonpath={..addresses[?(@.type==\"InternalIP\")].address}");
    assert_eq!(addresses, "198.19.128.1 fd77::1 198.19.128.2 fd77::2");
    cluster.assert_pods_reach("m1", "m2");
    cluster.kubectl(r#"patch service server -p {"spec":{"ipFamilyPolicy":"RequireDualStack"}}"#);
    let service = cluster.list("services --field-selector=metadata.name=server").remove(0);
    let all = [server_addresses(&cluster), service["spec"]["clusterIPs"].as_array().unwrap().clone()].concat();
    assert_eq!(all.iter().map(|it| it.to_string().contains(':')).collect::<Vec<_>>(), [false, true, false, true]);
    all.iter().for_each(|address| assert_answers(&cluster, address));
    assert_pulls_need_the_login(&cluster, &proxy);
    cluster.assert_settled();

    // These pods are bound to their nodes, so no drain would end.
    cluster.kubectl("delete deployment client server --cascade=foreground");
    tree["spec"]["proxy"]["noProxy"] = json!([".example.org"]);
    assert_eq!(targets(&cluster.change("one more bypass", &tree), "restart with new settings"), NODES);
    for name in NODES {
        let variables =
            machines.run(name, "tr '\\0' ' ' </proc/$(systemctl show --value -p MainPID containerd)/environ");
        let wanted = [".example.org", NODE_NETWORK, "fd77::/64", "10.244.0.0/16", "fd00:10:96::/112", "198.19.128.10"];
        assert!(wanted.iter().all(|bypass| variables.contains(bypass)), "{variables}");
        let dropped =
            machines.run(name, "{ iptables-save -c -t raw; ip6tables-save -c -t raw; } | grep DROP | cut -d' ' -f1");
        assert_eq!(dropped, "[0:0]\n[0:0]\n", "{name} got cluster traffic on its first interface");
    }
    let requests = proxy.requests();
    assert!(requests.iter().all(|request| request.contains(".site.test:")), "{requests:#?}");
    assert!(["releases", "images", "mirror"].iter().all(|name| requests.iter().any(|it| it.contains(name))));
    cluster.deploy_web("shop", 2, json!({}));
    change_hands(cluster, tree);
}

#[test]
fn an_ipv6_cluster_without_kube_proxy_stays_without_it_through_an_upgrade() {
    let machines = Machines::boot(2);
    on_bastion(&machines, "echo 0 >/proc/sys/net/ipv6/conf/$link/disable_ipv6");
    on_bastion(&machines, "ip address add fd78::99/64 dev $link nodad");
    let address = |name: &str| format!("fd78::{}", &name[1..]);
    for name in NODES {
        machines.run(name, &format!("ip address add {}/64 dev eth0 nodad", address(name)));
    }
    let mut tree = tree(&machines, address);
    let own = spec(&mut tree);
    (own["version"], own["podCidr"], own["kubeProxy"]) = (json!("1.33.4"), json!("fd00:10:244::/56"), json!(false));
    // Without Services, CoreDNS could not reach the API.
    own["kubeadm"] = json!({"dns": {"disabled": true}});
    own["artifacts"] =
        json!({"source": "conda-forge", "images": [{"name": "localhost/tools:1", "packages": ["busybox"]}]});
    let cluster = Cluster::new(Project::new("kind: Orb\nname: prod\n").with_shared_artifacts(), machines);

    cluster.change("1.33.4", &tree);
    assert_eq!(cluster.kubectl("get daemonsets -A -o name"), "");
    spec(&mut tree)["version"] = json!("1.34.3");
    assert_eq!(targets(&cluster.change("1.34.3", &tree), "upgrade to 1.34.3"), NODES);
    assert_eq!(cluster.ready_nodes(), NODES);
    assert_eq!(cluster.kubectl("get daemonsets -A -o name"), "");
    cluster.deploy_web("client", 1, json!({"nodeName": "m1"}));
    cluster.deploy_web("server", 1, json!({"nodeName": "m2"}));
    let [address] = &server_addresses(&cluster)[..] else { panic!("a pod has one address") };
    assert_answers(&cluster, address);
    cluster.assert_settled();
}
