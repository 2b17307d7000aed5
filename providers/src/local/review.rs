//! What an edit of a local provider's spec does, for `plan --offline`.

use orbiter_engine::kind::{ChangedKey, EditEffect, Reviewable};
use orbiter_engine::plan::Plan;
use orbiter_engine::tree::Orb;
use serde::Deserialize;
use serde_json::{Value, json};

use super::observe::LocalProvider;
use crate::pools::CountedPools;

impl LocalProvider {
    fn counted_pools(&self, orb: &Orb) -> CountedPools {
        CountedPools::of(&self.0.name, &self.0.pools, &self.0.discards, orb)
    }
}

impl Reviewable for LocalProvider {
    fn baseline(&self, orb: &Orb) -> Value {
        json!({"traffic": self.0.traffic.baseline(), "counted": self.counted_pools(orb)})
    }

    fn check_edit(&self, orb: &Orb, baseline: &Value, review: &mut Plan) {
        self.0.traffic.check_edit(orb, &baseline["traffic"], review);
        if let Ok(old) = CountedPools::deserialize(&baseline["counted"]) {
            self.counted_pools(orb).check_edit(&self.0.name, &old, review);
        }
    }

    fn effect_of(&self, changed: &ChangedKey<'_>) -> Option<EditEffect> {
        crate::review::effect_of(changed, |_| None)
    }
}
