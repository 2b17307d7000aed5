//! The reasons for which the engine itself holds something back.

use std::time::Duration;

use crate::names::{Name, TreePath};
use crate::plan::{WaitKind, WaitReason, WaitSubject};

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum EngineWait {
    #[error("no answer yet")]
    Late,
    #[error("boots")]
    Booting,
    #[error("reboots, and does not answer yet")]
    Rebooting,
    #[error("{}", describe_lock(.0.as_ref()))]
    Locked(Option<(String, Duration)>),
    #[error("is looked at again after its last step")]
    Stale,
    #[error("waits for the cluster's API: {0}")]
    NoApi(String),
    #[error("waits for its workloads")]
    WorkloadsFirst,
    #[error("waits for its cluster to release it")]
    NotReleased,
    #[error("waits for the step before it")]
    EarlierStep,
    #[error(
        "bears the mark of the orb {name} ({id}); if that is this orb, restore its state branch, else detach or destroy the machine there, or set `adopt: true` on it here"
    )]
    ForeignMark { name: String, id: String },
    #[error(
        "was this orb's until the orb {0} adopted it; remove it from this tree, or detach it there to give it back"
    )]
    AdoptedAway(String),
    #[error("cannot be detached while a cluster has its pool; detach or destroy that cluster first")]
    InCluster,
    #[error(
        "the hosts bear this orb's marks, but its state branch is missing; push a copy of it back, or recover a cluster with `orbiter import cluster`"
    )]
    StateLost,
    #[error(
        "the state branch is missing, though this bastion has seen it; push a copy of it back, recover a cluster with `orbiter import cluster`, or start a new orb with `orbiter state adopt`"
    )]
    StateDeleted,
    #[error(
        "objects in {0} bear an orb's id, and there is no state branch; if they are this orb's, push a copy of it back, else set `adopt: true` or take them out of the tree"
    )]
    MarkedObjects(TreePath),
    #[error(
        "waits until {0} answers, since only that tells a first run from a lost state branch; bring it up, or take it out of the tree for now"
    )]
    Unanswered(Name),
    #[error(
        "{0} has machines of an orb of this name, but the state branch is missing; push a copy of it back, or if they are another orb's, give this one another name"
    )]
    Namesake(TreePath),
    #[error("waits until {0} can be listed, since only that tells a first run from a lost state branch")]
    #[strum(serialize = "provider-unlisted")]
    Unlisted(TreePath),
    #[error("{0}")]
    Paused(String),
    #[error("{0} was destroyed at this commit; push a new one, or run `orbiter takeoff`")]
    Destroyed(TreePath),
    #[error("waits for the lease, which {0} holds")]
    LeaseTaken(String),
    #[error("{0}: waits for the lease")]
    NoLease(String),
}

/// The age is in whole minutes, so that the same wait reads the same in successive rounds.
fn describe_lock(holder: Option<&(String, Duration)>) -> String {
    match holder.map(|(holder, age)| (holder, age.as_secs() / 60)) {
        Some((holder, 0)) => format!("{holder} still holds the machine's lock, taken less than a minute ago"),
        Some((holder, minutes)) => format!("{holder} still holds the machine's lock, taken {minutes}m ago"),
        None => "a command of this or an earlier run still holds the machine's lock".to_owned(),
    }
}

impl WaitReason for EngineWait {
    fn wait_kind(&self) -> WaitKind {
        match self {
            Self::Late | Self::Booting | Self::Rebooting | Self::Locked(_) | Self::Stale | Self::LeaseTaken(_) => {
                WaitKind::Soon
            }
            Self::NoApi(_) | Self::WorkloadsFirst | Self::NotReleased | Self::EarlierStep | Self::NoLease(_) => {
                WaitKind::AfterOthers
            }
            Self::ForeignMark { .. } | Self::AdoptedAway(_) | Self::InCluster => WaitKind::Blocked,
            Self::StateLost | Self::MarkedObjects(_) | Self::Namesake(_) | Self::Unlisted(_) => WaitKind::Blocked,
            Self::StateDeleted | Self::Unanswered(_) | Self::Paused(_) | Self::Destroyed(_) => WaitKind::Blocked,
        }
    }

    fn waits_on(&self) -> Vec<WaitSubject> {
        match self {
            Self::Namesake(path) | Self::Unlisted(path) => vec![WaitSubject::Entry(path.clone())],
            Self::Unanswered(name) => {
                vec![WaitSubject::Machine(name.clone()), WaitSubject::Entry(TreePath::cluster(name))]
            }
            _ => Vec::new(),
        }
    }
}
