//! Edits that the whole layout of a cloud depends on. Nothing of the provider changes until they are taken back.

use orbiter_engine::plan::{WaitKind, WaitReason};

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum RefusedLayout {
    #[error(
        "`network.private` is gone, which would give the machines public addresses; put it back, or set it to false"
    )]
    PrivacyDropped,
    /// The tree names another project, region or network than this one, in which the machines are.
    #[error(
        "the provider was set up in {0}; put that back, and move by a second provider or after destroying this one"
    )]
    PlaceChanged(String),
}

impl WaitReason for RefusedLayout {
    fn wait_kind(&self) -> WaitKind {
        WaitKind::Blocked
    }
}
