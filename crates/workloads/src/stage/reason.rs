//! Why a workload waits.

use orbiter_engine::duration::HumanDuration;
use orbiter_engine::evidence::EvidenceSource;
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{WaitKind, WaitReason, WaitSubject};

use crate::helm::plan::{BETWEEN_REPAIRS, ReleaseId};
use crate::object::ObjectKey;
use crate::strategy::StrategyWait;

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum WorkloadWait {
    #[error("it has not been compared with the cluster yet")]
    NotObserved,
    #[error("it depends on {}, which is not ready", .0.name())]
    #[strum(serialize = "awaits-dependency")]
    Dependency(TreePath),
    #[error("it depends on {}, which is destroyed; remove it from `dependsOn`", .0.name())]
    DependencyDestroyed(TreePath),
    #[error("the pod network, {}, goes first", .0.name())]
    #[strum(serialize = "awaits-pod-network")]
    Network(TreePath),
    #[error(
        "the bridge network would not enforce {0}; remove it, use a network plugin, or set `ignoreNetworkPolicies: true` \
         on the cluster"
    )]
    UnenforcedPolicy(ObjectKey),
    #[error("it needs {of} from {}", .workload.name())]
    #[strum(serialize = "awaits-object")]
    Provider { workload: TreePath, of: ObjectKey },
    #[error("{key} belongs to {tool}; stop that from syncing and pruning it, then set `adopt: true`")]
    #[strum(serialize = "object-foreign")]
    Foreign { key: ObjectKey, tool: &'static str },
    #[error("another orb has adopted {0}; remove it from this tree")]
    AdoptedAway(String),
    #[error("its rollout is under way, and nobody would end it; take `detach` off until it has ended")]
    DetachedMidRollout,
    #[error("the namespace {0} does not exist; add a Workspace for it")]
    NoNamespace(String),
    #[error("the namespace {namespace} is missing, and nothing is known yet of {unknown}")]
    NamespaceInDoubt { namespace: String, unknown: String },
    #[error("the cluster serves no {kind} in {api_version}; check the spelling, or add its definition")]
    NotServed { kind: String, api_version: String, wait_kind: WaitKind },
    #[error("{0}")]
    OverQuota(String),
    #[error("{cause}")]
    #[strum(serialize = "workload-unready")]
    Unready { cause: String },
    #[error("{0}; look at its pods and events, and commit a fix")]
    #[strum(serialize = "workload-failed")]
    Failed(String),
    #[error("it was ready, and now {cause}; look at its pods and events")]
    #[strum(serialize = "workload-down")]
    Down { cause: String, wait_kind: WaitKind },
    #[error("{}", .0.text)]
    #[strum(transparent)]
    Strategy(StrategyWait),
    #[error("{0} is still being deleted")]
    Terminating(ObjectKey),
    #[error("nothing is removed while {0} is unknown")]
    Uncertain(String),
    #[error("it is unknown what would go with {key}: {cause}; check the cluster and the kubeconfig's rights")]
    DependentsUnknown { key: ObjectKey, cause: String },
    #[error("{0} is paused, and so is what it had; run `orbiter resume {0}`")]
    PausedAsBefore(TreePath),
    #[error(
        "the new name would replace the release {0}, with new passwords and volumes; set `releaseName: {name}` to keep it",
        name = .0.name
    )]
    ReleaseRenamed(ReleaseId),
    #[error("it is removed once the other workloads are applied")]
    AppliesFirst,
    #[error("{}", still_needed(.what, .by, .is_leaving))]
    StillNeeded { what: String, by: String, is_leaving: bool },
    #[error("{key} stays until {successor} is ready")]
    SuccessorUnready { key: ObjectKey, successor: String },
    #[error("{0} is paused; remove its orbiter/paused annotation")]
    PausedObject(ObjectKey),
    #[error("{0} is paused, and differs from its manifest; remove its orbiter/paused annotation")]
    HeldBack(ObjectKey),
    #[error(
        "the chart's CRDs are unchecked, since it is neither cached nor reachable; check its repository, or load a bundle"
    )]
    DefinitionsUnknown,
    #[error("another helm is at work on revision {0}")]
    ReleaseBusy(u64),
    #[error("{0}; change the chart or its values, or set `retryAfter`")]
    RevisionFailed(String),
    #[error(
        "{0} within {gap} of the last repair; stop what changes it, or take the field out of the chart",
        gap = HumanDuration(BETWEEN_REPAIRS)
    )]
    DriftedAgain(String),
    #[error("helm would delete {0}, a hook that holds data; make it no hook, or delete it by hand")]
    HookHoldsData(ObjectKey),
    #[error("{0} first moves to the workload that has it now")]
    Moving(ObjectKey),
    #[error("{key} is still part of the release {id}")]
    StillInRelease { id: ReleaseId, key: ObjectKey },
}

fn still_needed(what: &str, by: &str, is_leaving: &bool) -> String {
    if *is_leaving {
        format!("{what} goes after {by}")
    } else {
        format!("{what} is still needed by {by}; remove or destroy that first")
    }
}

impl WaitReason for WorkloadWait {
    fn wait_kind(&self) -> WaitKind {
        match self {
            Self::NotObserved | Self::Unready { .. } | Self::Terminating(_) | Self::ReleaseBusy(_) => WaitKind::Soon,
            Self::Dependency(_)
            | Self::NamespaceInDoubt { .. }
            | Self::Network(_)
            | Self::Provider { .. }
            | Self::Uncertain(_)
            | Self::AppliesFirst
            | Self::Moving(_)
            | Self::SuccessorUnready { .. }
            | Self::StillInRelease { .. }
            | Self::StillNeeded { is_leaving: true, .. } => WaitKind::AfterOthers,
            Self::NotServed { wait_kind, .. }
            | Self::Down { wait_kind, .. }
            | Self::Strategy(StrategyWait { wait_kind, .. }) => *wait_kind,
            _ => WaitKind::Blocked,
        }
    }

    fn waits_on(&self) -> Vec<WaitSubject> {
        match self {
            Self::Dependency(path)
            | Self::DependencyDestroyed(path)
            | Self::Network(path)
            | Self::Provider { workload: path, .. } => vec![WaitSubject::Entry(path.clone())],
            _ => Vec::new(),
        }
    }

    fn is_outage(&self) -> bool {
        matches!(self, Self::Down { .. } | Self::Strategy(StrategyWait { is_outage: true, .. }))
    }

    fn evidence(&self) -> Option<EvidenceSource> {
        use WorkloadWait::*;
        let is_unhealthy = matches!(self, Unready { .. } | Failed(_) | Down { .. } | Strategy(_) | RevisionFailed(_));
        is_unhealthy.then_some(EvidenceSource::Workload)
    }
}
