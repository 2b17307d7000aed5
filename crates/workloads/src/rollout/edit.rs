//! The edits that a rollout makes to live objects, as plain data.

use serde_json::Value;

use super::route::Split;
use crate::object::ObjectKey;

#[derive(Debug, PartialEq)]
pub enum RolloutEdit {
    Route(ObjectKey, Option<Split>),
    /// The track that the app's Service selects.
    Service(&'static str),
    /// A merge patch of an autoscaler or of the stable Deployment's size.
    Patch {
        key: ObjectKey,
        text: String,
        patch: Value,
    },
}
