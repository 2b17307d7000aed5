//! What an edit of a cloud provider's spec does, for `plan --offline`.

use std::collections::BTreeSet;

use orbiter_engine::kind::{ChangedKey, EditEffect, Reviewable};
use orbiter_engine::plan::{Action, Impact, Plan, Target};
use orbiter_engine::tree::Orb;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ingress::Ingress;
use super::observe::CloudProvider;
use super::plan::address_loss;
use super::spec::Cloud;
use crate::balancer;
use crate::pools::CountedPools;

#[derive(Serialize, Deserialize)]
struct CloudBaseline {
    place: String,
    ingress: Ingress,
    host_firewall: Value,
    counted: CountedPools,
}

fn counted_pools(cloud: &Cloud, orb: &Orb) -> CountedPools {
    let mut counted = CountedPools::of(&cloud.name, &cloud.pools, &cloud.discards, orb);
    for (pool, shape) in &cloud.shapes {
        counted.set_shape(pool, shape.digest(), shape.zones.clone());
    }
    counted
}

impl Reviewable for CloudProvider {
    fn baseline(&self, orb: &Orb) -> Value {
        let cloud = &self.cloud;
        let host_firewall = cloud.host_firewall.as_ref().map(|firewall| firewall.baseline()).unwrap_or_default();
        let counted = counted_pools(cloud, orb);
        json!(CloudBaseline { place: cloud.region.place(), ingress: Ingress::of_tree(cloud), host_firewall, counted })
    }

    fn check_edit(&self, orb: &Orb, baseline: &Value, review: &mut Plan) {
        let (cloud, Ok(old)) = (&self.cloud, CloudBaseline::deserialize(baseline)) else { return };
        if let Err(refusal) = cloud.region.check_place(&old.place).and_then(|()| old.ingress.check_privacy(cloud)) {
            review.wait(&cloud.path, Target::whole(), &refusal);
        }
        if !cloud.flags.destroy
            && let Some(refusal) = Ingress::of_tree(cloud).widened(&old.ingress)
        {
            review.wait(&cloud.path, Target::whole(), &refusal);
        }
        if let Some(firewall) = &cloud.host_firewall {
            firewall.check_edit(orb, &old.host_firewall, review);
        }
        counted_pools(cloud, orb).check_edit(&cloud.name, &old.counted, review);
        let addresses: BTreeSet<_> = old.ingress.frontends.values().map(|frontend| &frontend.address).collect();
        for address in addresses.into_iter().filter(|old| cloud.frontends.values().all(|new| new.address != **old)) {
            let action = Action::new(Impact::Destructive, format!("release the address {address}"));
            let loss = address_loss(address.as_str(), String::new());
            review.describe(&cloud.path.child(balancer::KEY), action.losing([loss]));
        }
    }

    fn effect_of(&self, changed: &ChangedKey<'_>) -> Option<EditEffect> {
        crate::review::effect_of(changed, |key| match key {
            "size" | "image" | "diskGb" | "diskType" | "spot" | "serviceAccount" | "instanceProfile" => {
                Some(EditEffect::REPLACES_MACHINES)
            }
            "zones" | "network" => Some(EditEffect(Impact::Destructive, "change settings, which may replace machines")),
            "credentials" | "api" | "tags" => Some(EditEffect::HARMLESS),
            _ => None,
        })
    }
}
