//! What `plan --offline` asks of a provider or a cluster: the effect of an edit of its spec, from two trees alone.

use serde_json::Value;

use super::Orb;
use crate::plan::{Impact, Plan};

pub trait Reviewable {
    /// The values that a takeoff of `orb` would put in force, and against which a later edit is checked.
    fn baseline(&self, _orb: &Orb) -> Value {
        Value::Null
    }

    /// Adds to `review` what a takeoff of `orb` would refuse or lose if it found `baseline` in force. The baseline
    /// is that of the same kind. An implementation calls the checks of its live planner, so that the two agree.
    fn check_edit(&self, _orb: &Orb, _baseline: &Value, _review: &mut Plan) {}

    /// What the changed key does to what runs. It is `None` for a key that [`Self::check_edit`] judges by its value.
    fn effect_of(&self, _key: &ChangedKey<'_>) -> Option<EditEffect> {
        Some(EditEffect::MAY_DISRUPT)
    }
}

/// A key of a spec that has another value in the new tree.
pub struct ChangedKey<'a> {
    /// An item of a list is named by its `name` or its `pool`.
    pub path: Vec<&'a str>,
    pub old: Option<&'a str>,
    pub new: Option<&'a str>,
    /// How many of the first keys of the path exist in both trees.
    pub shared_depth: usize,
}

impl ChangedKey<'_> {
    /// Whether the part that the first `depth` keys name is in only one of the trees.
    pub fn adds_or_removes(&self, depth: usize) -> bool {
        self.shared_depth < depth
    }

    /// Whether both trees give a number, and the new one is not lower.
    pub fn grows(&self) -> bool {
        let number = |text: Option<&str>| text?.parse::<u64>().ok();
        number(self.old).zip(number(self.new)).is_some_and(|(old, new)| new >= old)
    }

    /// The effect of a changed number of machines.
    pub fn as_resize(&self) -> EditEffect {
        if self.grows() { EditEffect::ADDS_MACHINES } else { EditEffect::REMOVES_MACHINES }
    }
}

/// Keys with the same effect are shown as one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EditEffect(pub Impact, pub &'static str);

impl EditEffect {
    pub const HARMLESS: Self = Self(Impact::Safe, "change settings");
    pub const MAY_DISRUPT: Self = Self(Impact::Disruptive, "change settings, which may disrupt");
    pub const ADDS_MACHINES: Self = Self(Impact::Safe, "add machines");
    pub const REMOVES_MACHINES: Self = Self(Impact::Destructive, "resize, which may remove machines");
    pub const REPLACES_MACHINES: Self = Self(Impact::Destructive, "replace machines");
}
