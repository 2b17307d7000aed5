//! The addresses of pods and of Services: one range, or one of each family.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use orbiter_engine::mistake::{Mistake, Place};
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany};
use serde::{Deserialize, Serialize};

/// The default range for IPv4, and that for IPv6.
type DefaultRanges = [IpNet; 2];

const PODS: DefaultRanges = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(10, 244, 0, 0)), 16),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfd00, 0x10, 0x244, 0, 0, 0, 0, 0)), 56),
];
const SERVICES: DefaultRanges = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(10, 96, 0, 0)), 12),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfd00, 0x10, 0x96, 0, 0, 0, 0, 0)), 112),
];

/// The API, etcd and each node's own address use the family of `first`. The text form is kubeadm's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Ranges {
    pub first: IpNet,
    pub second: Option<IpNet>,
}

impl Ranges {
    pub fn all(self) -> impl Iterator<Item = IpNet> + Clone {
        [self.first].into_iter().chain(self.second)
    }

    pub fn has_ipv6(self) -> bool {
        self.all().any(|range| range.addr().is_ipv6())
    }

    fn in_same_families(self, defaults: DefaultRanges) -> Self {
        let default = |range: IpNet| defaults[usize::from(range.addr().is_ipv6())];
        Self { first: default(self.first), second: self.second.map(default) }
    }
}

impl FromStr for Ranges {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = |text: &str| match text.trim().parse::<IpNet>() {
            Ok(range) if range == range.trunc() => Ok(range),
            Ok(range) => Err(format!("{text} is not the start of a range; write {}", range.trunc())),
            Err(_) => Err(format!("{text:?} is not a range; write one such as 10.244.0.0/16")),
        };
        match text.split(',').map(range).collect::<Result<Vec<_>, _>>()?[..] {
            [first] => Ok(Self { first, second: None }),
            [first, second] if first.addr().is_ipv4() != second.addr().is_ipv4() => {
                Ok(Self { first, second: Some(second) })
            }
            _ => Err("these are too many ranges; give one, or one for IPv4 and one for IPv6".to_owned()),
        }
    }
}

impl TryFrom<String> for Ranges {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Ranges> for String {
    fn from(ranges: Ranges) -> Self {
        ranges.to_string()
    }
}

impl fmt::Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        self.second.map_or(Ok(()), |second| write!(f, ",{second}"))
    }
}

pub fn overlap(one: IpNet, other: IpNet) -> bool {
    one.contains(&other.network()) || other.contains(&one.network())
}

/// The address in the form that a URL needs.
pub fn bracketed(host: impl fmt::Display) -> String {
    let host = host.to_string();
    if host.contains(':') { format!("[{host}]") } else { host }
}

/// The host of `HOST:PORT`, without the brackets of an IPv6 address.
pub fn host_of(server: &str) -> &str {
    server.rsplit_once(':').map_or(server, |(host, _)| host).trim_matches(['[', ']'])
}

pub type RangeSpec = Option<At<OneOrMany<String>>>;

/// `podCidr` and `serviceCidr`, checked against each other, the number of nodes and the machines' networks.
pub fn check(adapt: &mut Adapt<'_>, written: [&RangeSpec; 2], nodes: usize, networks: &[IpNet]) -> (Ranges, Ranges) {
    let [pods, services] = written.map(|written| {
        let written = written.as_ref()?;
        let parsed = written.0.join(",").parse::<Ranges>();
        let ranges = parsed.map_err(|error| adapt.report(Mistake::from_error(&written.place, error))).ok()?;
        Some((ranges, written.place.clone()))
    });
    let given = pods.clone().or(services.clone()).unwrap_or((Ranges { first: PODS[0], second: None }, adapt.place()));
    let or_default = |own: Option<(Ranges, Place)>, defaults| {
        own.unwrap_or_else(|| (given.0.in_same_families(defaults), given.1.clone()))
    };
    let ((pods, of_pods), (services, of_services)) = (or_default(pods, PODS), or_default(services, SERVICES));
    if pods.in_same_families(PODS) != services.in_same_families(PODS) {
        let message = "podCidr and serviceCidr differ in their families";
        adapt.mistake(&of_services, message, "give both the same ones, in the same order");
    }
    for range in pods.all() {
        if let Some(other) = services.all().find(|other| overlap(range, *other)) {
            adapt.mistake(&of_pods, format!("podCidr {range} overlaps serviceCidr {other}"), "move one of them");
        }
        let (widest, of_node): (u8, u8) = if range.addr().is_ipv4() { (8, 24) } else { (48, 64) };
        let room = of_node.checked_sub(range.prefix_len()).map_or(0, |bits| 2_usize.saturating_pow(bits.into()));
        if room < nodes || range.prefix_len() < widest {
            let message = format!("podCidr {range} has a /{of_node} for {room} nodes, and {nodes} are wanted");
            adapt.mistake(&of_pods, message, format!("use a range that has room for all, up to a /{widest}"));
        }
    }
    for range in services.all() {
        let (widest, narrowest) = (range.max_prefix_len() - 20, range.max_prefix_len() - 4);
        if !(widest..=narrowest).contains(&range.prefix_len()) {
            let message = format!("serviceCidr {range} has an unusable size");
            adapt.mistake(&of_services, message, format!("use a /{widest} to a /{narrowest}"));
        }
    }
    for (key, ranges, place) in [("podCidr", pods, &of_pods), ("serviceCidr", services, &of_services)] {
        for range in ranges.all() {
            if let Some(network) = networks.iter().find(|network| overlap(**network, range)) {
                let message = format!("{key} {range} overlaps {network}, where machines are");
                adapt.mistake(place, message, format!("set `{key}` to a free range"));
            }
        }
    }
    (pods, services)
}
