//! Hostile names and values, from the tree and from hosts, on their way into config files.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::Command;

use ipnet::IpNet;
use orbiter_engine::model::{DesiredFile, DesiredHost};
use orbiter_testkit::hostile::{for_all, near};
use orbiter_testkit::project::finish;
use parking_lot::Mutex;
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::balancer::{HAPROXY, KEEPALIVED, Simulation};
use super::{load, machines, name};

/// A placeholder, and a valid value for it.
type Slot = (&'static str, &'static str);

/// What HAProxy, keepalived or nft reads as more than a part of a word.
const SYNTAX: &[char] = &['"', '\'', '\\', '#', '!', '$', '@', '{', '}', ';', '*'];

/// Each `<slot>` with a value that is right there.
const SLOTS: [(&str, &str); 8] = [
    ("<endpoint>", "api"),
    ("<machine>", "bee"),
    ("<path>", "/healthz"),
    ("<interface>", "eth1"),
    ("<address>", "203.0.113.10"),
    ("<allow>", "192.0.2.0/24"),
    ("<ports>", "8000-8100/udp"),
    ("<from>", "2001:db8::/32"),
];
const PROVIDER: &str = include_str!("fixtures/text-provider.yml");

fn filled(template: &str, slots: &[(&str, &str)], slot: &str, value: &Value) -> String {
    let others = slots.iter().filter(|(other, _)| *other != slot);
    let rest = others.fold(template.to_owned(), |text, (other, valid)| text.replace(other, &json!(valid).to_string()));
    rest.replace(slot, &value.to_string())
}

/// Calls `check` with each provider that is accepted, of many with a hostile value in `slot`.
fn for_all_accepted(template: &str, slots: &[Slot], (slot, valid): Slot, check: impl Fn(&str, &str)) {
    let (accepted, refused) = (Cell::new(0), Cell::new(0));
    for_all(96, prop_oneof![1 => Just(valid.to_owned()), 20 => near(valid)], |value| {
        let provider = filled(template, slots, slot, &json!(value));
        if load(&provider).is_ok() {
            check(&provider, &value);
            accepted.set(accepted.get() + 1);
        } else {
            refused.set(refused.get() + 1);
        }
    });
    assert!(accepted.get() > 0 && refused.get() > 0, "{slot} tests nothing");
}

fn text(file: &DesiredFile) -> String {
    String::from_utf8(file.content.expose().to_vec()).unwrap()
}

/// The configs of HAProxy, keepalived and nft on the machine `a`, whose interfaces are `eth0` and `interface`.
fn configs(provider: &str, interface: &str) -> [String; 3] {
    let mut sim = Simulation::new(provider);
    sim.interface = interface.to_owned();
    sim.settle();
    let plan = sim.decide().1;
    let diff = plan.steps.iter().find(|step| step.target.to_string() == "a").unwrap().actions[0].diff.clone().unwrap();
    let rules = diff.lines().map(|line| format!("{}\n", &line[1..])).collect();
    [sim.file("a", HAPROXY), sim.file("a", KEEPALIVED), rules]
}

/// For each line, its number of words and its signs of syntax. Sorted, as some lines are.
fn shape(config: &str) -> Vec<(usize, String)> {
    let is_syntax = |c: char| SYNTAX.contains(&c) || !(c == ' ' || c.is_ascii_graphic());
    let of_line = |line: &str| (line.split_whitespace().count(), line.matches(is_syntax).collect());
    let mut lines: Vec<_> = config.split('\n').map(of_line).collect();
    lines.sort();
    lines
}

/// Both programs only check the config, and run in a network namespace of their own.
fn assert_real_programs_accept([haproxy, _, rules]: &[String; 3]) {
    // Most values leave one of the two files as it was.
    static ACCEPTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    for (line, config) in [("haproxy -c -f", haproxy), ("nft --check --file", rules)] {
        if ACCEPTED.lock().contains(config) {
            continue;
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        let run = finish(Command::new("unshare").arg("--net").args(line.split(' ')).arg(file.path()), b"");
        assert_eq!(run.code, Some(0), "{}\n{config}", run.output());
        ACCEPTED.lock().insert(config.clone());
    }
}

#[test]
fn a_value_is_refused_or_stays_one_word_for_haproxy_keepalived_and_nft() {
    let plain = configs(&filled(PROVIDER, &SLOTS, "<none>", &Value::Null), "eth1");
    for slot in SLOTS {
        for_all_accepted(PROVIDER, &SLOTS, slot, |provider, value| {
            let configs = configs(provider, if slot.0 == "<interface>" { value } else { "eth1" });
            assert_eq!(configs.each_ref().map(|it| shape(it)), plain.each_ref().map(|it| shape(it)));
            if configs != plain {
                assert_real_programs_accept(&configs);
            }
        });
    }
}

#[test]
fn a_hosts_own_name_for_an_interface_is_ignored_or_stays_one_word() {
    let provider = filled(PROVIDER, &SLOTS, "<interface>", &Value::Null).replace("203.0.113.10", "198.51.100.10");
    let [_, plain, _] = configs(&provider, "eth1");
    assert!(plain.contains("198.51.100.10/32 dev eth1\n"), "{plain}");
    for_all(64, near("eth1"), |interface| assert_eq!(shape(&configs(&provider, &interface)[1]), shape(&plain)));
}

fn network() -> impl Strategy<Value = IpNet> {
    let v4 = prop_oneof![Just(0), Just(u32::MAX), any::<u32>()].prop_map(Ipv4Addr::from);
    let v6 = prop_oneof![Just(0), Just(u128::MAX), any::<u128>()].prop_map(Ipv6Addr::from);
    let v6 = prop_oneof![v6, v4.clone().prop_map(|v4| v4.to_ipv6_mapped())];
    let v4 = (v4.prop_map(IpAddr::V4), prop_oneof![Just(32_u8), 0..=32_u8]);
    let v6 = (v6.prop_map(IpAddr::V6), prop_oneof![Just(128_u8), 0..=128_u8]);
    prop_oneof![v4, v6].prop_map(|(address, length)| IpNet::new(address, length).unwrap().trunc())
}

#[test]
fn any_list_of_networks_is_admitted_whole_and_alone() {
    for_all(32, vec(network(), 1..6), |listed| {
        let provider = filled(&PROVIDER.replace("<allow>", "<from>"), &SLOTS, "<from>", &json!(listed));
        let configs = configs(&provider, "eth1");
        assert_real_programs_accept(&configs);
        let networks = |config: &str, sign: &str| -> Vec<IpNet> {
            let words = config.lines().filter(|line| line.contains(sign)).flat_map(|line| line.split([' ', ',']));
            words.filter_map(|word| word.parse().ok()).collect()
        };
        let own = ["203.0.113.1/32", "203.0.113.10/32", "203.0.113.99/32"].map(|it| it.parse::<IpNet>().unwrap());
        for (admitted, wanted) in [
            (networks(&configs[0], "acl allowed"), [&listed[..], &own[..]].concat()),
            (networks(&configs[2], "dport 8000"), listed.clone()),
        ] {
            assert!(wanted.iter().all(|it| admitted.iter().any(|other| other.contains(it))), "{admitted:?}");
            for end in admitted.iter().flat_map(|it| [it.network(), it.broadcast()]) {
                assert!(wanted.iter().any(|it| it.contains(&end)), "{admitted:?}");
            }
        }
    });
}

#[test]
fn a_value_is_refused_or_stays_on_its_line_of_a_hosts_file() {
    const HOST: &str = include_str!("fixtures/text-host.yml");
    const SLOTS: [(&str, &str); 10] = [
        ("<key>", "vm.swappiness"),
        ("<value>", "10"),
        ("<name>", "debs"),
        ("<apt>", "https://example.org/deb"),
        ("<suite>", "stable"),
        ("<component>", "main"),
        ("<dnf>", "https://example.org/rpm"),
        ("<user>", "ops"),
        (
            "<login>",
            "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl the comment of a key",
        ),
        ("<shell>", "/bin/sh"),
    ];
    let breaks = |provider: &str| {
        let DesiredHost { files, sysctl, users, .. } = (*machines(provider)[&name("a")].desired).clone();
        let mut all: String = files.iter().map(|(path, file)| format!("{path}{}", text(file))).collect();
        all.extend(sysctl.into_iter().flat_map(<[String; 2]>::from));
        for (name, user) in users {
            all.extend(user.keys.unwrap().into_iter().flat_map(<[String; 2]>::from).chain(user.shell).chain([name]));
        }
        all.matches(|c: char| c.is_control() && c != '\t').count()
    };
    let plain = breaks(&filled(HOST, &SLOTS, "<none>", &Value::Null));
    for slot in SLOTS {
        for_all_accepted(HOST, &SLOTS, slot, |provider, _| assert_eq!(breaks(provider), plain));
    }
}
