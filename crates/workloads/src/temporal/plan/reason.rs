//! Why a worker waits.

use jiff::Timestamp;
use orbiter_engine::plan::{WaitKind, WaitReason};

use crate::object::ObjectKey;
use crate::temporal::state::BuildId;

#[derive(Debug, PartialEq, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case", prefix = "temporal-")]
pub enum WorkerWait {
    /// `is_final` if trying again cannot help.
    #[error("the builds stay as they are, since {cause}; check `temporal` in the spec, and the server")]
    Unknown { cause: String, is_final: bool },
    #[error("{0} old builds are not yet drained and stopped; end their workflows, or raise `sunset.maxVersions`")]
    TooManyVersions(usize),
    #[error("{0} is not ready: {1}")]
    Unready(BuildId, String),
    #[error("{0} has failed: {1}; look at its pods and events, and commit a fix")]
    PodsFailed(BuildId, String),
    #[error("the current build {0} has no working pod; look at its pods and events")]
    Down(BuildId),
    #[error("no worker of {0} has polled Temporal with its TEMPORAL_DEPLOYMENT_NAME and TEMPORAL_WORKER_BUILD_ID")]
    NotRegistered(BuildId),
    #[error("the gate needs a workflow task queue, and {0} polls none yet")]
    GateHasNoQueue(BuildId),
    #[error("the old builds keep their address of Temporal until a worker of {0} has polled at the new one")]
    AddressUnproven(BuildId),
    /// Wraps one of the three reasons above once the pods have been ready for too long without a poll.
    #[error("{0}; look at the logs of its pods, and commit a fix")]
    Overdue(Box<WorkerWait>),
    #[error("the gate cannot start: {0}; correct that, or `inputFrom`")]
    GateLacksInput(String),
    #[error("the gate {0} is running")]
    GateRuns(String),
    #[error("the gate {id} {how}; commit a fix, or set the gate's `retryAfter`")]
    GateFailed { id: String, how: &'static str },
    #[error("{build} stays at {percentage}% of new workflows until {until:.0}")]
    Pause { build: BuildId, percentage: u8, until: Timestamp },
    #[error("the strategy is Manual; make {0} current with `temporal worker deployment set-current-version`")]
    Manual(BuildId),
    #[error("the routing is held by {0}; hand it back with `temporal worker deployment manager-identity unset`")]
    HeldBy(String),
    #[error("{0} is draining; wait until Temporal finds no open workflow on it, or terminate them")]
    Draining(BuildId),
    #[error("Temporal still remembers workers of {0}, for about 5 minutes")]
    StillPolled(BuildId),
    #[error("{0} is paused; remove its Deployment's orbiter/paused annotation")]
    PausedBuild(BuildId),
    #[error("{0} works under a former name or namespace, so it stays; delete it once its workflows have ended")]
    Stray(ObjectKey),
}

impl WorkerWait {
    /// Whether the rollout is merely under way, which `wait: false` does not wait for.
    pub fn is_progress(&self) -> bool {
        matches!(
            self,
            Self::Unready(..)
                | Self::NotRegistered(_)
                | Self::AddressUnproven(_)
                | Self::GateRuns(_)
                | Self::Pause { .. }
        )
    }
}

impl WaitReason for WorkerWait {
    fn wait_kind(&self) -> WaitKind {
        match self {
            _ if self.is_progress() => WaitKind::Soon,
            Self::Unknown { is_final: false, .. } => WaitKind::Soon,
            Self::Down(_) | Self::GateHasNoQueue(_) | Self::Draining(_) | Self::StillPolled(_) => WaitKind::Soon,
            _ => WaitKind::Blocked,
        }
    }
}
