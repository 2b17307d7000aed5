//! The spec of a cloud provider. The clouds share its keys, and a [`CloudProfile`] says which of them one lacks.

mod balancer;
mod credentials;
mod pool;
mod region;
mod tags;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ipnet::{IpNet, Ipv4Net};
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::mistake::Place;
use orbiter_engine::model::{Flags, MaintenanceRequests, ProviderOffer, SshAccess};
use orbiter_engine::moment::Moment;
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany};
use schemars::JsonSchema;
use serde::Deserialize;

pub use balancer::{CloudBalancerSpec, CloudFrontend};
pub use credentials::Credentials;
pub use pool::MachineShape;
pub use region::Region;
pub use tags::TagRules;

use super::journal::LONGEST_LAG;
use super::{CloudDriver, ResourceKind};
use crate::firewall::{Firewall, FirewallSpec};
use crate::pools::{self, Pool};
use crate::spec::{Address, HostSpec, SshLayer, SshSpec, add_requests};
use crate::traffic::Traffic;

const DEFAULT_LAG: Duration = Duration::from_mins(2);
const DEFAULT_USER: &str = "orbiter";

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CloudSpec {
    /// Default: the cloud's usual environment variables, or the login of its command-line program.
    credentials: Option<At<credentials::CredentialsSpec>>,
    /// GCE only: the id of the project.
    project: Option<At<String>>,
    /// The zones that machines are spread over, all in one region.
    zones: At<OneOrMany<At<Name>>>,
    /// Default: a new network, 10.10.0.0/16, and a public address for each machine.
    #[serde(default)]
    network: region::NetworkSpec,
    /// Tags for what the provider creates. On GCE, they are the labels of instances and disks.
    #[serde(default)]
    tags: BTreeMap<At<String>, String>,
    /// How to log in. Default: as the user orbiter, with a generated key.
    #[serde(default)]
    ssh: SshSpec,
    /// What may reach the machines beside SSH and what clusters and the load balancer need.
    firewall: Option<At<FirewallSpec>>,
    /// What every machine should have.
    host: Option<HostSpec>,
    /// Reboots every machine once, after this time.
    reboot_after: Option<Moment>,
    /// Upgrades the OS packages of every machine once, after this time.
    upgrade_after: Option<Moment>,
    /// Replaces every machine once, after this time.
    replace_after: Option<Moment>,
    /// Tries a change that has failed on any machine once more, after this time.
    retry_after: Option<Moment>,
    /// By name.
    pools: BTreeMap<At<Name>, pool::CloudPoolSpec>,
    /// How to reach the cloud's API.
    #[serde(default)]
    api: ApiSpec,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct ApiSpec {
    /// Replaces the cloud's own address. Plain http is for a loopback address only.
    url: Option<At<String>>,
    /// How long a list may lag. What was asked for is not asked for again sooner. Default: 2m.
    lag: Option<At<HumanDuration>>,
}

/// How one cloud differs from the others.
pub struct CloudProfile {
    pub name: &'static str,
    /// The spec's keys that this cloud does not support.
    pub lacks: &'static [&'static str],
    /// Returns the region of a zone, or `None` if the text is not a zone's name.
    pub region_of: fn(&str) -> Option<&str>,
    /// Returns a region's name as the cloud's controller labels Nodes with it.
    pub region_label: fn(&str) -> &str,
    pub example_zone: &'static str,
    pub tags: TagRules,
    /// The kind of a load balancer's members, if the cloud does not list them while they drain.
    pub unreported_drain: Option<&'static ResourceKind>,
    /// The cloud has no firewall, so the hosts run their own.
    pub filters_on_hosts: bool,
    /// See [`ProviderOffer::drops_foreign_sources`].
    pub drops_foreign_sources: bool,
    pub driver: fn(Arc<Region>, Credentials) -> Arc<dyn CloudDriver>,
}

impl CloudProfile {
    fn has(&self, key: &str) -> bool {
        !self.lacks.contains(&key)
    }

    /// Returns the value of a key, and reports a mistake if this cloud does not support the key.
    fn optional<T>(&self, adapt: &mut Adapt<'_>, key: &str, given: Option<At<T>>) -> Option<T> {
        let given = given?;
        if !self.has(key) {
            adapt.mistake(&given.place, format!("`{key}` is not available on {}", self.name), "remove it");
        }
        Some(given.value)
    }
}

/// The checked spec.
pub struct Cloud {
    pub name: Name,
    pub path: TreePath,
    pub flags: Flags,
    pub discards: BTreeSet<String>,
    pub region: Arc<Region>,
    pub region_label: fn(&str) -> &str,
    pub unreported_drain: Option<&'static ResourceKind>,
    pub lag: Duration,
    /// The SSH settings of all machines. The user is set, and the address is empty.
    pub login: SshAccess,
    pub pools: BTreeMap<Name, Pool>,
    pub shapes: BTreeMap<Name, MachineShape>,
    /// The rules that the cloud enforces.
    pub firewall: Option<Firewall>,
    /// The rules that the hosts enforce, if the cloud has no firewall.
    pub host_firewall: Option<Traffic>,
    pub frontends: BTreeMap<Name, CloudFrontend>,
    /// The balancer has `destroy: true`, which consents to the loss of its addresses.
    pub destroys_balancer: bool,
    /// The tree has the key `network.private`.
    pub says_whether_private: bool,
    pub offer: ProviderOffer,
    pub driver: Arc<dyn CloudDriver>,
}

pub(super) fn read(adapt: &mut Adapt<'_>, profile: &CloudProfile) -> Option<Cloud> {
    let spec: CloudSpec = adapt.spec()?;
    let credentials = Credentials::read(adapt, profile, spec.credentials);
    let (name, zones) = region::read_zones(adapt, profile, &spec.zones);
    let (cidr, existing) = region::read_network(adapt, &spec.network, &zones);
    let project = region::read_project(adapt, profile, spec.project);
    let says_whether_private = spec.network.private.is_some();
    let is_private = profile.optional(adapt, "private", spec.network.private).unwrap_or(false);
    let api_url = spec.api.url.and_then(|url| region::read_url(adapt, &url));
    let egress = adapt.bastion_egress();
    let tags = tags::read(adapt, profile, spec.tags);
    let region = Arc::new(Region { project, name, zones, cidr, existing, is_private, tags, api_url, egress });
    if let Some(lag) = spec.api.lag.as_ref().filter(|lag| lag.0 > LONGEST_LAG) {
        adapt.mistake(&lag.place, format!("{lag} is too long"), "use up to 1h");
    }

    let times = [spec.reboot_after, spec.upgrade_after, spec.replace_after, spec.retry_after];
    let requests = add_requests(&MaintenanceRequests::default(), times);
    let (pools, shapes) = pool::read(adapt, profile, &region, spec.host, &requests, spec.pools);
    let mut offer =
        ProviderOffer { drops_foreign_sources: profile.drops_foreign_sources, ..pools::offer(&pools, cidr) };
    let mut firewall = spec.firewall.map(|firewall| read_firewall(adapt, profile, firewall, &offer));
    let (frontends, destroys_balancer) = balancer::read(adapt, profile, &offer);
    // The cloud has not allocated the addresses yet, so their names stand in for them.
    offer.endpoints.extend(frontends.iter().map(|(name, it)| (name.clone(), it.at(it.address.to_string()))));

    let mut login = SshLayer::default().narrowed(adapt, spec.ssh).access(Address(String::new()), None);
    login.user.get_or_insert_with(|| DEFAULT_USER.to_owned());
    let name = adapt.name()?;
    let mut host_firewall = None;
    if profile.filters_on_hosts {
        // The cloud's load balancer connects from the private network.
        let firewall = firewall.take().unwrap_or_else(|| FirewallSpec::default().check(adapt, &offer));
        host_firewall = Some(Traffic::firewall_only(name.clone(), Some(firewall.trusting(cidr.into()))));
    }
    Some(Cloud {
        name,
        path: adapt.path().clone(),
        flags: adapt.flags(),
        discards: adapt.discards(),
        region_label: profile.region_label,
        unreported_drain: profile.unreported_drain,
        lag: spec.api.lag.map_or(DEFAULT_LAG, |lag| lag.0),
        driver: (profile.driver)(region.clone(), credentials?),
        region,
        login,
        pools,
        shapes,
        firewall,
        host_firewall,
        frontends,
        destroys_balancer,
        says_whether_private,
        offer,
    })
}

fn read_firewall(
    adapt: &mut Adapt<'_>,
    profile: &CloudProfile,
    spec: At<FirewallSpec>,
    offer: &ProviderOffer,
) -> Firewall {
    if !profile.filters_on_hosts {
        profile.optional(adapt, "revertAfter", spec.revert_after.clone());
    }
    let firewall = spec.value.check(adapt, offer);
    let sources = firewall.rules.iter().map(|rule| &rule.from).chain([&firewall.ssh_from]);
    ipv4_only(adapt, &spec.place, &sources.flatten().flatten().copied().collect::<Vec<_>>());
    firewall
}

fn ipv4_only(adapt: &mut Adapt<'_>, place: &Place, networks: &[IpNet]) -> Vec<Ipv4Net> {
    let narrow = |network: &IpNet| match network {
        IpNet::V4(network) => Some(*network),
        IpNet::V6(_) => {
            adapt.mistake(place, format!("{network} is IPv6, which the machines do not have"), "remove it");
            None
        }
    };
    networks.iter().filter_map(narrow).collect()
}
