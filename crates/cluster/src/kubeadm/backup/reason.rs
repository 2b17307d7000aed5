//! Why a backup or a restore does not go on.

use std::net::IpAddr;

use orbiter_artifacts::Version;
use orbiter_engine::names::PoolRef;
use orbiter_engine::plan::{WaitKind, WaitReason};

use crate::kubeadm::state::Unfit;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case", prefix = "backup-")]
pub enum BackupWait {
    #[error("waits for the store's list of backups")]
    Listing,
    #[error("is taken once the cluster's API answers")]
    NoCluster,
    #[error("is taken once a control plane with a healthy etcd is free")]
    NoSource,
    #[error("there are more backups than the default of `keep`, and none is deleted; set `backup.keep`")]
    KeepOmitted,
    #[error(
        "the store has backups of an earlier cluster of this name; run `orbiter restore --from {backup}`, or for an \
         empty cluster add `discard: [{entry}]`"
    )]
    LostCluster { backup: String, entry: String },
    #[error("waits for the machines of {0} to be listed")]
    Unlisted(PoolRef),
    #[error("waits for the machine to answer")]
    Unseen,
    #[error("waits for the work on it to end")]
    Busy,
    #[error(
        "it does not answer, and may still run the old control plane; bring it back, or switch it off and pass --gone"
    )]
    MayRun,
    #[error(
        "it left the tree, and may still run the old control plane; list it again, or switch it off and pass --gone"
    )]
    Orphan,
    #[error("it or the orb is paused, so its old control plane cannot be stopped; end that pause")]
    Paused,
    #[error("cannot take part: {0}")]
    Unfit(Unfit),
    #[error("waits for a usable machine in {0}")]
    NoMachine(PoolRef),
    #[error("the cluster has no endpoint, so it can come back only at {0}; give a control plane that address")]
    Address(IpAddr),
    #[error("the machine that holds the snapshot is lost; run `orbiter restore` again")]
    InitMachineLost,
    #[error("waits for the load balancer to be set up")]
    Endpoint,
    #[error("the backup's cluster had `{key}` {was}, which cannot change; set it so")]
    Differs { key: &'static str, was: String },
    #[error("it is a backup of another cluster, and this one exists; use one of its own, or destroy it first")]
    OtherCluster,
    #[error("the backup is of Kubernetes {0}, which cannot go back a minor; set `version` to that or later")]
    Newer(Version),
    #[error("it runs a later minor than can follow the backup's {0}; use a newer backup, or reinstall the machine")]
    Ahead(Version),
}

impl WaitReason for BackupWait {
    fn wait_kind(&self) -> WaitKind {
        use BackupWait::*;
        match self {
            Listing | Unseen => WaitKind::Soon,
            NoCluster | NoSource | Unlisted(_) | Busy | NoMachine(_) | Endpoint => WaitKind::AfterOthers,
            MayRun | Orphan | Paused | Unfit(_) | Address(_) | InitMachineLost | Differs { .. } => WaitKind::Blocked,
            KeepOmitted | LostCluster { .. } | OtherCluster | Newer(_) | Ahead(_) => WaitKind::Blocked,
        }
    }
}
