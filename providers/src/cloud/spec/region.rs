//! The keys that say where a provider's resources are: the project, the zones, the network and the API's URL.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};
use orbiter_engine::egress::{SharedEgress, is_private_channel};
use orbiter_engine::names::Name;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany};
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::CloudProfile;
use crate::cloud::Tags;
use crate::cloud::refusal::RefusedLayout;
use crate::spec::IpNetwork;

const DEFAULT_CIDR: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 10, 0, 0), 16);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct NetworkSpec {
    /// The machines' private addresses. All traffic from there is let in. Default: 10.10.0.0/16.
    cidr: Option<At<IpNetwork>>,
    /// A network of yours, which is never changed: its name on GCE, else its id.
    existing: Option<At<Name>>,
    /// With `existing`: its subnet for each zone.
    subnets: Option<At<BTreeMap<Name, Name>>>,
    /// Machines get no public address. A network that Orbiter makes gets outbound NAT.
    pub private: Option<At<bool>>,
}

type Zones = BTreeSet<String>;

/// Where a provider's resources are.
pub struct Region {
    /// Empty unless the cloud has projects.
    pub project: String,
    pub name: String,
    pub zones: Zones,
    pub cidr: Ipv4Net,
    pub existing: Option<ExistingNetwork>,
    pub is_private: bool,
    /// The user's own tags.
    pub tags: Tags,
    pub api_url: Option<Url>,
    pub egress: SharedEgress,
}

pub struct ExistingNetwork {
    pub id: String,
    /// By zone.
    pub subnets: BTreeMap<String, String>,
}

impl Region {
    /// The settings that cannot change while resources exist. With other values, the machines would seem to be gone.
    pub fn place(&self) -> String {
        let network = self.existing.as_ref().map_or_else(|| self.cidr.to_string(), |existing| existing.id.clone());
        format!("{} {}, network {network}", self.project, self.name).trim_start().to_owned()
    }

    /// The URL of the cloud's API, without a final `/`.
    pub fn api_root<'a>(&'a self, default: &'a str) -> &'a str {
        self.api_url.as_ref().map_or(default, |url| url.as_str().trim_end_matches('/'))
    }

    pub fn check_place(&self, recorded: &str) -> Result<(), RefusedLayout> {
        if recorded == self.place() { Ok(()) } else { Err(RefusedLayout::PlaceChanged(recorded.to_owned())) }
    }
}

pub fn read_project(adapt: &mut Adapt<'_>, profile: &CloudProfile, project: Option<At<String>>) -> String {
    // An old project's id starts with a domain and a colon.
    let is_id = |id: &str| id.split(':').all(|word| word.parse::<Name>().is_ok());
    match &project {
        Some(id) if !is_id(id) => {
            adapt.mistake(&id.place, "this is not a project's id", "write one such as my-project");
        }
        None if profile.has("project") && adapt.is_whole() => {
            adapt.mistake(&adapt.place(), "`project` is missing", "add the id of the project to the spec");
        }
        _ => {}
    }
    profile.optional(adapt, "project", project).unwrap_or_default()
}

/// Returns the region's name and the zones.
pub fn read_zones(adapt: &mut Adapt<'_>, profile: &CloudProfile, zones: &At<OneOrMany<At<Name>>>) -> (String, Zones) {
    let example = format!("write one such as {}", profile.example_zone);
    let mut first = None;
    for zone in &zones.0 {
        match (profile.region_of)(zone.as_str()) {
            None => adapt.mistake(&zone.place, format!("{zone} is not a zone of {}", profile.name), &example),
            Some(region) if *first.get_or_insert(region) != region => {
                adapt.mistake(&zone.place, format!("{zone} is in another region"), "use a provider for each region");
            }
            Some(_) => {}
        }
    }
    if zones.0.is_empty() && adapt.is_whole() {
        adapt.mistake(&zones.place, "there is no zone", example);
    }
    (first.unwrap_or_default().to_owned(), zones.0.iter().map(ToString::to_string).collect())
}

pub fn read_network(adapt: &mut Adapt<'_>, spec: &NetworkSpec, zones: &Zones) -> (Ipv4Net, Option<ExistingNetwork>) {
    let sizes = if spec.existing.is_some() { 8..=29 } else { 16..=24 };
    let cidr = spec.cidr.as_ref().and_then(|cidr| match cidr.0 {
        IpNet::V4(range) if sizes.contains(&range.prefix_len()) => Some(range),
        other => {
            let suggestion = format!("use an IPv4 range from /{} to /{}", sizes.start(), sizes.end());
            adapt.mistake(&cidr.place, format!("{other} does not do for a network"), suggestion);
            None
        }
    });
    let subnets = spec.subnets.iter().flat_map(|subnets| &subnets.value);
    let subnets: BTreeMap<_, _> = subnets.map(|(zone, subnet)| (zone.to_string(), subnet.to_string())).collect();
    match (&spec.existing, &spec.subnets) {
        _ if !adapt.is_whole() => {}
        (Some(existing), _) if spec.cidr.is_none() || !subnets.keys().eq(zones) => {
            let suggestion = "set `cidr` to its range, and `subnets` to one subnet for each of the provider's zones";
            adapt.mistake(&existing.place, "an existing network must be described", suggestion);
        }
        (None, Some(subnets)) => {
            adapt.mistake(&subnets.place, "Orbiter makes the subnets of its network", "set `existing`, or remove this");
        }
        _ => {}
    }
    (cidr.unwrap_or(DEFAULT_CIDR), spec.existing.as_ref().map(|id| ExistingNetwork { id: id.to_string(), subnets }))
}

pub fn read_url(adapt: &mut Adapt<'_>, text: &At<String>) -> Option<Url> {
    let url = Url::parse(text).ok().filter(|url| is_private_channel(url) && url.query().is_none());
    if url.is_none() {
        adapt.mistake(&text.place, "credentials cannot be sent there", "use an https URL, or http on 127.0.0.1");
    }
    url
}
