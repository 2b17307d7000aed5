//! A provider's `firewall`.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use ipnet::IpNet;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::model::{OpenPort, ProviderOffer};
use orbiter_engine::names::Name;
use orbiter_engine::rollback::RevertTimer;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany, ScalarOr};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::spec::{IpNetwork, Port, keep_null, known_pools, sources};

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct FirewallSpec {
    /// What to let in beside SSH and what clusters and the load balancer need. NodePorts and host ports belong here.
    ports: Vec<ScalarOr<Ports, RuleSpec>>,
    /// The networks that may reach SSH. Default: all.
    #[serde(default, deserialize_with = "keep_null")]
    ssh_from: Option<At<OneOrMany<IpNetwork>>>,
    /// How long a host waits for a new SSH connection before it reverts a change. Default: 30s.
    pub revert_after: Option<At<HumanDuration>>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct RuleSpec {
    /// As in the short form: `443`, `53/udp`, `8000-8100`.
    port: Ports,
    /// The networks that may connect. Default: all.
    #[serde(default, deserialize_with = "keep_null")]
    from: Option<At<OneOrMany<IpNetwork>>>,
    /// The pools on which it is open. Default: all.
    #[serde(default, deserialize_with = "keep_null")]
    pools: Option<OneOrMany<At<Name>>>,
}

/// `443`, `53/udp` or `8000-8100/tcp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "ScalarOr<u16, String>")]
pub struct Ports {
    pub protocol: IpProtocol,
    pub first: u16,
    pub last: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum IpProtocol {
    Tcp,
    Udp,
}

impl Ports {
    pub fn tcp(port: u16) -> Self {
        Self { protocol: IpProtocol::Tcp, first: port, last: port }
    }

    /// Whether a cluster opens any of these ports to everyone.
    pub fn overlaps_any<'a>(self, openings: impl IntoIterator<Item = &'a OpenPort>) -> bool {
        let mut openings = openings.into_iter();
        self.protocol == IpProtocol::Tcp
            && openings
                .any(|it| matches!(*it, OpenPort::Ports { first, last } if first <= self.last && self.first <= last))
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol, first, last } = self;
        if first == last { write!(f, "{first}/{protocol}") } else { write!(f, "{first}-{last}/{protocol}") }
    }
}

impl Serialize for Ports {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl TryFrom<String> for Ports {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = || {
            let (range, protocol) = match text.split_once('/').unwrap_or((&text, "tcp")) {
                (range, "tcp") => (range, IpProtocol::Tcp),
                (range, "udp") => (range, IpProtocol::Udp),
                _ => return None,
            };
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (Port(first), Port(last)) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then_some(Self { protocol, first, last })
        };
        parse().ok_or_else(|| format!("{text:?} is not a port or a range; write it as 443, 53/udp or 8000-8100"))
    }
}

/// The checked spec. A list that is `None` stands for all.
pub struct Firewall {
    pub rules: Vec<FirewallRule>,
    pub ssh_from: Option<Vec<IpNet>>,
    /// The networks that may reach every TCP and UDP port.
    pub(super) trusted: Vec<IpNet>,
    pub(super) revert_after: Duration,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct FirewallRule {
    pub ports: Ports,
    pub from: Option<Vec<IpNet>>,
    pub pools: Option<BTreeSet<Name>>,
}

impl Firewall {
    /// Also lets in every TCP and UDP port from `network`.
    pub fn trusting(mut self, network: IpNet) -> Self {
        self.trusted.push(network);
        self
    }
}

impl FirewallSpec {
    pub fn check(self, adapt: &mut Adapt<'_>, offer: &ProviderOffer) -> Firewall {
        let sensible = Duration::from_secs(5)..=Duration::from_mins(10);
        if let Some(span) = self.revert_after.as_ref().filter(|span| !sensible.contains(&span.0)) {
            adapt.mistake(&span.place, format!("{span} is out of range"), "use 5s to 10m");
        }
        let offer = adapt.is_whole().then_some(offer);
        let rule = |rule| match rule {
            ScalarOr::Scalar(ports) => FirewallRule { ports, from: None, pools: None },
            ScalarOr::Full(RuleSpec { port, from, pools }) => FirewallRule {
                ports: port,
                from: sources(adapt, from),
                pools: pools.map(|pools| known_pools(adapt, offer, &pools.0)),
            },
        };
        Firewall {
            rules: self.ports.into_iter().map(rule).collect(),
            ssh_from: sources(adapt, self.ssh_from),
            trusted: Vec::new(),
            revert_after: self.revert_after.map_or(RevertTimer::DEFAULT_LENGTH, |span| span.0),
        }
    }
}
