//! A cloud's pools, and the shape of their machines.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;

use orbiter_engine::mistake::Mistake;
use orbiter_engine::model::{MaintenanceRequests, Window};
use orbiter_engine::moment::Moment;
use orbiter_engine::names::Name;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CloudProfile, Region};
use crate::cloud::digest;
use crate::pools::{self, PerMachine, Pool, PoolSpec};
use crate::spec::{CloudName, HostSpec, RolloutSpec};

const DEFAULT_DISK_GB: u32 = 30;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CloudPoolSpec {
    /// The machine type, instance type or flavor.
    size: CloudName,
    /// The image, as the cloud names it.
    image: CloudName,
    /// The size of the boot disk. Default: 30.
    disk_gb: Option<NonZeroU32>,
    /// GCE and EC2: the type of the boot disk. Default: pd-balanced, or gp3.
    disk_type: Option<At<CloudName>>,
    /// GCE and EC2: cheap machines that the cloud may take back.
    spot: Option<At<bool>>,
    /// GCE only: the address of the machines' service account. Default: none.
    service_account: Option<At<CloudName>>,
    /// EC2 only: the name or ARN of the machines' instance profile. Default: none.
    instance_profile: Option<At<CloudName>>,
    /// Some of the provider's zones. Default: all.
    #[serde(default)]
    zones: OneOrMany<At<Name>>,
    /// How many machines the pool has, unless a cluster's `nodes` sizes it.
    count: Option<u32>,
    /// Merged over the provider's.
    host: Option<HostSpec>,
    /// How fast disruptive steps go through the pool.
    #[serde(default)]
    rollout: RolloutSpec,
    /// When disruptive steps may start. Default: at any time.
    #[serde(default)]
    maintenance: OneOrMany<Window>,
    /// Reboots each of its machines once, after this time.
    reboot_after: Option<Moment>,
    /// Upgrades the OS packages of each of its machines once, after this time.
    upgrade_after: Option<Moment>,
    /// Replaces each of its machines once, after this time.
    replace_after: Option<Moment>,
    /// Tries a change that has failed on any of its machines once more, after this time.
    retry_after: Option<Moment>,
    /// Reboots, upgrades, replacements and retries of single machines, by name.
    #[serde(default)]
    per_machine: PerMachine,
}

/// The immutable settings of a machine. A machine that was created with other values is replaced.
///
/// The state branch stores each pool's last good shape in this form.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachineShape {
    pub size: String,
    pub image: String,
    pub disk_gb: u32,
    pub disk_type: Option<String>,
    pub spot: bool,
    /// A service account or an instance profile.
    pub identity: Option<String>,
    pub is_private: bool,
    pub zones: BTreeSet<String>,
}

impl MachineShape {
    /// The digest leaves out the zones, since a machine may stay as long as its own zone is among them.
    pub fn digest(&self) -> String {
        let Self { size, image, disk_gb, disk_type, spot, identity, is_private, zones: _ } = self;
        digest(&serde_json::json!([size, image, disk_gb, disk_type, spot, identity, is_private]).to_string())
    }
}

pub fn read(
    adapt: &mut Adapt<'_>,
    profile: &CloudProfile,
    region: &Region,
    host: Option<HostSpec>,
    requests: &MaintenanceRequests,
    specs: BTreeMap<At<Name>, CloudPoolSpec>,
) -> (BTreeMap<Name, Pool>, BTreeMap<Name, MachineShape>) {
    let (mut common, mut shapes) = (BTreeMap::new(), BTreeMap::new());
    for (name, spec) in specs {
        for zone in spec.zones.0.iter().filter(|zone| !region.zones.contains(zone.as_str())) {
            adapt.report(Mistake::unknown(&zone.place, "zone", zone.as_str(), &region.zones));
        }
        let zones: BTreeSet<_> = spec.zones.0.iter().map(ToString::to_string).collect();
        let account = profile.optional(adapt, "serviceAccount", spec.service_account);
        let instance_profile = profile.optional(adapt, "instanceProfile", spec.instance_profile);
        let shape = MachineShape {
            size: spec.size.0,
            image: spec.image.0,
            disk_gb: spec.disk_gb.map_or(DEFAULT_DISK_GB, NonZeroU32::get),
            disk_type: profile.optional(adapt, "diskType", spec.disk_type).map(|name| name.0),
            spot: profile.optional(adapt, "spot", spec.spot).unwrap_or(false),
            identity: account.or(instance_profile).map(|name| name.0),
            is_private: region.is_private,
            zones: if zones.is_empty() { region.zones.clone() } else { zones },
        };
        shapes.insert(name.value.clone(), shape);
        let pool = PoolSpec {
            count: spec.count,
            host: spec.host,
            rollout: spec.rollout,
            maintenance: spec.maintenance,
            reboot_after: spec.reboot_after,
            upgrade_after: spec.upgrade_after,
            replace_after: spec.replace_after,
            retry_after: spec.retry_after,
            per_machine: spec.per_machine,
        };
        common.insert(name, pool);
    }
    (pools::read(adapt, host, requests, common), shapes)
}
