use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use orbiter_engine::kind::{ProviderInput, ProviderView};
use orbiter_engine::model::{Demand, Facts, FileFacts, Fleet, Host, Opening, PoolNeed, ServiceFacts, Sight, Wishes};
use orbiter_engine::names::{Name, NodePath};
use orbiter_engine::plan::{Goal, Plan};
use orbiter_engine::shell::{Command, Output, Shell, Stream};

use super::{assert_mistakes, env, name, view};

const API: &str = "{address: 203.0.113.10, hostedOn: cp, port: 8443, backend: {pools: [cp], port: 6443}}";
const HAPROXY: &str = "/etc/orbiter/balancer/haproxy.cfg";

/// The pool `cp` has the first `machines` of a, b and c. Their node addresses are known only from their probes.
fn provider(machines: usize, endpoints: &str) -> String {
    let listed = ["a", "b", "c"].map(|name| format!("{{name: {name}, address: {name}}}"))[..machines].join(", ");
    format!(
        "kind: StaticProvider
spec:
  nodeNetwork: 203.0.113.0/24
  firewall: {{}}
  pools: {{cp: {{machines: [{listed}]}}, other: {{machines: [{{name: z, address: 203.0.113.99}}]}}}}
loadBalancer: {{kind: LoadBalancer, spec: {{endpoints: {{{endpoints}}}}}}}"
    )
}

struct NoShell;

#[async_trait]
impl Shell for NoShell {
    async fn exec(&self, _: Command) -> anyhow::Result<Output> {
        anyhow::bail!("a planner runs nothing")
    }

    async fn open_tcp(&self, _: &str, _: u16) -> anyhow::Result<Box<dyn Stream>> {
        anyhow::bail!("a planner opens nothing")
    }
}

/// Hosts that take on whatever they are wished.
pub struct World {
    view: Arc<dyn ProviderView>,
    pub hosts: BTreeMap<Name, Wishes>,
    /// The name of each host's second interface.
    pub interface: String,
    dead: Vec<&'static str>,
    /// Hosts on which a reload is due.
    stale: Vec<&'static str>,
    demand: Demand,
}

impl World {
    pub fn of(view: Arc<dyn ProviderView>) -> Self {
        let interface = "eth1".to_owned();
        Self { view, hosts: BTreeMap::new(), interface, dead: vec![], stale: vec![], demand: Demand::Free }
    }

    fn settled(machines: usize) -> Self {
        let mut world = Self::of(view(&provider(machines, &format!("api: {API}"))));
        world.settle();
        world
    }

    fn facts(&self, machine: &Name) -> Facts {
        let address = format!("203.0.113.{}/24", machine.as_str().as_bytes()[0] % 32);
        let mut facts = Facts { addresses: vec![address.parse().unwrap()], systemd: true, ..Facts::default() };
        let second = &self.interface;
        let listing =
            format!("2: eth0    inet {address} scope global\n3: {second}    inet 198.51.100.1/24\neth0\n{second}");
        facts.scripts.insert("interfaces".to_owned(), listing);
        facts.scripts.insert("firewall".to_owned(), String::new());
        facts.packages.insert("nftables".to_owned(), Some("1".to_owned()));
        let has = self.hosts.get(machine).cloned().unwrap_or_default();
        for (path, file) in has.files {
            let content = String::from_utf8(file.content.expose().to_vec()).ok();
            facts.files.insert(path, Some(FileFacts { content, ..FileFacts::default() }));
        }
        for (unit, wish) in has.services {
            let is_stale = self.stale.contains(&machine.as_str());
            facts.services.insert(unit, Some(ServiceFacts { enabled: wish.enabled, running: wish.running, is_stale }));
        }
        facts
    }

    fn fleet(&self) -> Fleet {
        let inventory = self.view.inventory();
        let hosts = inventory.machines.iter().map(|machine| {
            let is_dead = self.dead.contains(&machine.name.as_str());
            let sight = if is_dead { Sight::Unreachable } else { Sight::Seen(Arc::new(self.facts(&machine.name))) };
            let (machine, shell) = (machine.clone(), Arc::new(NoShell));
            (machine.name.clone(), Host { machine, sight, shell, goal: Goal::Present, busy: false, paused: false })
        });
        Fleet { hosts: hosts.collect(), inventories: [(name("dc"), inventory)].into() }
    }

    pub fn decide(&self) -> (BTreeMap<Name, Wishes>, Plan) {
        let demands = [(name("cp"), self.demand.clone())].into();
        let input = ProviderInput { env: &env(), goal: Goal::Present, fleet: &self.fleet(), demands: &demands };
        let wishes = self.view.wishes(&input).remove(&NodePath::provider(&name("dc")).child("loadBalancer"));
        (wishes.unwrap(), self.view.plan(&input))
    }

    /// The hosts that changed, round by round.
    pub fn settle(&mut self) -> Vec<String> {
        let round = || {
            let (mut wishes, _) = self.decide();
            let mut changed = String::new();
            for machine in ["a", "b", "c"].into_iter().filter(|machine| !self.dead.contains(machine)) {
                let wish = wishes.remove(machine).unwrap_or_default();
                if self.hosts.insert(name(machine), wish.clone()).unwrap_or_default() != wish {
                    changed.push_str(machine);
                }
            }
            Some(changed).filter(|changed| !changed.is_empty())
        };
        std::iter::from_fn(round).take(10).collect()
    }

    fn haproxy(&self, machine: &str) -> String {
        String::from_utf8_lossy(self.hosts[machine].files[HAPROXY].content.expose()).into_owned()
    }

    fn runs_keepalived(&self) -> Vec<&str> {
        let runs = |wishes: &Wishes| wishes.services.get("orbiter-keepalived").is_some_and(|wish| wish.running);
        self.hosts.iter().filter(|(_, wishes)| runs(wishes)).map(|(name, _)| name.as_str()).collect()
    }
}

fn withdrawn(machines: &[&str]) -> Demand {
    let openings = [Opening::From("10.244.0.0/16".parse().unwrap()), Opening::Ports { first: 30000, last: 32767 }];
    let withdrawn = machines.iter().map(|machine| name(machine)).collect();
    Demand::Cluster(PoolNeed { withdrawn, openings: openings.into(), ..PoolNeed::default() })
}

#[test]
fn an_api_is_checked_on_readyz() {
    let config = World::settled(2).haproxy("a");
    for line in ["option httpchk GET /readyz\n", " check-ssl verify none\n", "server b 203.0.113.2:6443\n"] {
        assert!(config.contains(line), "{config}");
    }
}

#[test]
fn hosts_change_one_at_a_time_and_a_new_one_comes_last() {
    let mut world = World::settled(2);
    world.view = view(&provider(3, &format!("api: {API}")));
    assert_eq!(world.settle(), ["a", "b", "c"]);
}

#[test]
fn a_reload_that_has_not_happened_holds_up_the_other_hosts() {
    let mut world = World::settled(3);
    (world.view, world.stale) = (view(&provider(3, &format!("renamed: {API}"))), vec!["a"]);
    assert_eq!(world.settle(), ["a"]);
    assert!(world.decide().1.waiting.iter().any(|waiting| waiting.remark.text.ends_with("a goes first")));
    world.stale.clear();
    assert_eq!(world.settle(), ["b", "c"]);
}

#[test]
fn a_dead_host_keeps_its_place_and_holds_up_no_other() {
    let mut world = World::settled(3);
    world.dead = vec!["a"];
    assert_eq!(world.settle(), [""; 0]);
    world.demand = withdrawn(&["a"]);
    assert_eq!(world.settle(), ["b", "c"]);
    assert!(!world.fleet().routes_to(&name("a")));
}

#[test]
fn a_withdrawn_machine_gets_no_traffic_and_hands_the_address_over_if_another_can_take_it() {
    let mut world = World::settled(3);
    assert!(world.fleet().routes_to(&name("a")));
    world.demand = withdrawn(&["a"]);
    world.settle();
    assert!(!world.fleet().routes_to(&name("a")) && !world.haproxy("b").contains("server a "));
    assert_eq!(world.runs_keepalived(), ["b", "c"]);
    world.dead = vec!["b", "c"];
    world.settle();
    assert!(world.runs_keepalived().contains(&"a"));
}

#[test]
fn nothing_changes_while_the_cluster_is_unknown() {
    let mut world = World::settled(3);
    world.demand = withdrawn(&["c"]);
    world.settle();
    world.demand = Demand::Frozen;
    assert_eq!(world.settle(), [""; 0]);
    assert!(world.decide().1.steps.iter().all(|step| step.target.to_string() == "z"), "nor does the firewall");
}

#[test]
fn a_machine_that_is_being_detached_keeps_its_rules() {
    let mut world = World::settled(1);
    world.view = view(&provider(1, &format!("api: {API}")).replace("name: a,", "name: a, detach: true,"));
    assert!(world.decide().1.steps.iter().all(|step| step.target.to_string() == "z"));
}

#[test]
fn hosts_of_no_endpoint_let_go_of_the_address_before_they_lose_their_files() {
    let mut world = World::settled(2);
    world.view = view(&provider(2, ""));
    assert_eq!(world.settle(), ["ab", "ab", "ab"]);
    assert_eq!(world.hosts["a"], Wishes::default());
}

#[test]
fn allow_lists_and_the_firewall_admit_what_the_cluster_and_the_balancer_need() {
    let mut world = World::settled(2);
    world.view = view(&provider(2, &format!("api: {}", API.replace("port: 8443", "port: 8443, allow: 192.0.2.7"))));
    world.demand = withdrawn(&[]);
    world.settle();
    for network in ["192.0.2.7/32", "10.244.0.0/16", "203.0.113.2/32"] {
        assert!(world.haproxy("a").contains(&format!("acl allowed src {network}\n")), "{}", world.haproxy("a"));
    }
    let rules: Vec<_> = world.decide().1.steps.iter().map(|step| step.actions[0].diff.clone().unwrap()).collect();
    let peers = "ip saddr { 203.0.113.1/32, 203.0.113.2/32, 203.0.113.10/32 }";
    let own = ["ip saddr { 10.244.0.0/16 } accept", "udp dport 30000-32767", "ip daddr 203.0.113.10 tcp dport 8443"];
    for rule in own.map(str::to_owned).into_iter().chain([format!("{peers} tcp dport 6443"), format!("{peers} meta")]) {
        assert!(rules[0].contains(&rule) && !rules[2].contains(&rule), "{rule} in {rules:?}");
    }
}

#[test]
fn endpoints_that_cannot_work_are_mistakes() {
    let one = |from: &str, to: &str| provider(1, &format!("api: {}", API.replace(from, to)));
    assert_mistakes(&one("hostedOn: cp", "hostedOn: cpp"), &["unknown pool `cpp`; did you mean `cp`?"]);
    assert_mistakes(&one("[cp]", "[]"), &["no back ends"]);
    assert_mistakes(&one("8443", "6443"), &["the back end has port 6443"]);
    assert_mistakes(&one("8443", "22"), &["sshd has port 22"]);
    assert_mistakes(&one("113.10", "113.99"), &["the address of a machine"]);
    assert_mistakes(&one("203.0.113.10", "'2001:db8::1'"), &["must be IPv4"]);
    assert_mistakes(&one("8443", "8443, allow: []"), &["would admit nobody"]);
    assert_mistakes(&one("8443", "8443, healthCheck: {path: \"/a\\n  server x\"}"), &["not the path of a URL"]);
    let two = |from: &str, to: &str| provider(1, &format!("api: {API}, more: {}", API.replace(from, to)));
    assert_mistakes(&two("6443", "80"), &["this address and port too"]);
    assert_mistakes(&two("cp, port: 8443", "other, port: 80"), &["on another pool"]);
    assert_mistakes(&two("203.0.113.10", "192.0.2.10"), &["set `routerId`"]);

    let balancer = format!("loadBalancer: {{kind: LoadBalancer, spec: {{endpoints: {{api: {API}}}}}}}");
    let local = |network: &str| format!("kind: LocalProvider\nspec: {{{network} pools: {{cp: }}}}\n{balancer}");
    assert_mistakes(&local(""), &["set the provider's `network` to 203.0.113.0/24"]);
    assert_mistakes(&local("network: 198.18.0.0/24,"), &["use 198.18.0.2 to 198.18.0.99"]);
}

#[test]
fn firewall_rules_that_cannot_work_are_mistakes() {
    let firewall = "{revertAfter: 1s, ports: [0, 9-8, 53/sctp, '80 accept', {port: 80, from: anywhere}]}";
    let expected =
        ["use 5s to 10m", "\"0\" is not", "\"9-8\" is not", "\"53/sctp\" is not", "\"80 accept\"", "\"anywhere\""];
    assert_mistakes(&provider(1, "").replace("firewall: {}", &format!("firewall: {firewall}")), &expected);
    let unknown = provider(1, "").replace("firewall: {}", "firewall: {ports: [{port: 80, pools: [cq]}]}");
    assert_mistakes(&unknown, &["unknown pool `cq`"]);
}

#[test]
fn an_endpoints_interface_gets_the_address_and_must_exist() {
    let on = |interface: &str| {
        provider(1, &format!("api: {}", API.replace("8443", &format!("8443, interface: {interface}"))))
    };
    let mut world = World::settled(1);
    world.view = view(&on("eth1"));
    world.settle();
    let file = world.hosts["a"].files.iter().find(|(path, _)| path.contains("keepalived.conf")).unwrap().1;
    assert!(String::from_utf8_lossy(file.content.expose()).contains("203.0.113.10/32 dev eth1"));
    world.view = view(&on("eth2"));
    assert!(format!("{:?}", world.decide().1.errors).contains("it has no interface eth2"));
    assert_mistakes(&on("'a b'"), &["not the name of an interface"]);
}
