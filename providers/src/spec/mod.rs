//! The keys that all providers share. Each is checked once, where it is written, and then merged downwards.

mod host;
mod repository;
mod requests;
mod scalars;
mod ssh;
mod user;

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::mistake::Mistake;
use orbiter_engine::model::{Budget, ProviderOffer, RolloutPolicy, Window};
use orbiter_engine::names::Name;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

pub use host::{HostLayer, HostReader, HostSpec};
pub use requests::add_requests;
pub use scalars::{Address, CloudName, HostKey, Port, UrlPath};
pub use ssh::{SshLayer, SshSpec};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct RolloutSpec {
    /// How many of the pool's machines may be out of service at once: a number or a share. Default: 1.
    max_unavailable: Budget,
    /// An `sh` command that succeeds on a machine that does its job. A rollout stops while it fails.
    check: Option<String>,
    /// How long a machine must stay healthy with a new change before others get it. Default: 10s, or 30s in a cluster.
    settle_time: Option<HumanDuration>,
}

impl RolloutSpec {
    pub fn with(self, maintenance: OneOrMany<Window>) -> RolloutPolicy {
        let settle_time = self.settle_time.map(|span| span.0);
        let (max_unavailable, check) = (self.max_unavailable, self.check);
        RolloutPolicy { max_unavailable, check, settle_time, maintenance: maintenance.0 }
    }
}

/// A network, or one address.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(rename = "Network")]
pub struct IpNetwork(#[schemars(with = "String")] pub IpNet);

impl TryFrom<String> for IpNetwork {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            Ok(network) if network == network.trunc() => Ok(Self(network)),
            Ok(network) => Err(format!("{network} is not the start of a network; write {}", network.trunc())),
            Err(_) => Err(format!("{text:?} is not a network; write it as 203.0.113.0/24")),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Ip(#[schemars(with = "String")] pub IpAddr);

impl TryFrom<String> for Ip {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let address = text.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified() && !ip.is_multicast());
        address.map(Self).ok_or_else(|| format!("{text:?} is not a host's IP address; write it as 203.0.113.10"))
    }
}

/// Reads `key: null` as `Some`, unlike a missing key. A null drops an inherited value. It is also what remains of a
/// list whose last entry was deleted, and must not be read as the missing list, which means "all".
pub fn keep_null<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// Reads a list of allowed sources. A missing list admits all, so an empty one is reported as a likely mistake.
pub fn sources(adapt: &mut Adapt<'_>, list: Option<At<OneOrMany<IpNetwork>>>) -> Option<Vec<IpNet>> {
    let list = list?;
    if list.0.is_empty() && adapt.is_whole() {
        adapt.mistake(&list.place, "an empty list would admit nobody", "list a network, or 0.0.0.0/0 to admit all");
    }
    Some(list.0.iter().map(|network| network.0).collect())
}

/// Reports each name that is not a pool of `offer`, if that is known.
pub fn known_pools(adapt: &mut Adapt<'_>, offer: Option<&ProviderOffer>, names: &[At<Name>]) -> BTreeSet<Name> {
    if let Some(offer) = offer {
        for name in names.iter().filter(|name| !offer.pools.contains_key(&name.value)) {
            adapt.report(Mistake::unknown(&name.place, "pool", name.as_str(), offer.pools.keys().map(Name::as_str)));
        }
    }
    names.iter().map(|name| name.value.clone()).collect()
}

/// Whether a list of sources shuts anyone out. A list that is left out admits everyone.
pub fn limits<N: Copy + Into<IpNet>>(sources: &Option<Vec<N>>) -> bool {
    sources.as_ref().is_some_and(|sources| sources.iter().all(|network| (*network).into().prefix_len() > 0))
}
