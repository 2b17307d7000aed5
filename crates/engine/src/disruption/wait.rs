//! Why admission holds a step back.

use crate::names::{Name, TreePath};
use crate::plan::{WaitKind, WaitReason, WaitSubject};
use crate::words::list;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum DisruptionWait {
    #[error("one control plane at a time: {0} goes first")]
    OneControlPlaneAtATime(Name),
    #[error("waits for {0}: control planes change before the workers")]
    ControlPlanesFirst(Name),
    #[error(
        "etcd would lose quorum: {healthy} members would be healthy and {needed} are needed; repair the others first"
    )]
    WouldLoseQuorum { healthy: usize, needed: usize, unhealthy: Vec<String> },
    #[error("its etcd has only just read as down, and may be electing a leader")]
    Electing,
    #[error("the etcd member {0} is not healthy, and none is added until it is; repair it, or give it `destroy: true`")]
    UnhealthyMember(String),
    #[error("waits for {}: maxUnavailable is {allowed}", list(.busy))]
    WaitsItsTurn { busy: Vec<Name>, allowed: usize },
    #[error("maxUnavailable is {allowed}, and used up by {}; repair that first", list(.unhealthy))]
    BudgetSpent { unhealthy: Vec<Name>, allowed: usize },
    #[error("one host at a time: {0} goes first")]
    OneHostAtATime(Name),
    #[error("waits for the pool's maintenance window")]
    WindowClosed,
    #[error("the state of {0}, which uses this machine, is unknown")]
    ClusterUnknown(TreePath),
    #[error("waits for the trial on {0}")]
    TrialElsewhere(Name),
    #[error("waits until the machine is healthy with its last change")]
    LastChangeUnconfirmed,
    #[error("waits until the failed change is undone")]
    Undoing,
    #[error("waits for {machine}, which has {subject} and is not healthy ({problem}); repair that, or revert")]
    RecipientUnhealthy { subject: String, machine: Name, problem: String },
    #[error("is planned again, as a change that it carries has just failed")]
    JustFailed,
    #[error("waits for the key that hides secret values in the record of trials")]
    NoDigestKey,
}

impl WaitReason for DisruptionWait {
    fn wait_kind(&self) -> WaitKind {
        use DisruptionWait::*;
        match self {
            Electing | JustFailed => WaitKind::Soon,
            OneControlPlaneAtATime(_) | ControlPlanesFirst(_) | WaitsItsTurn { .. } => WaitKind::AfterOthers,
            OneHostAtATime(_) | ClusterUnknown(_) | NoDigestKey => WaitKind::AfterOthers,
            TrialElsewhere(_) | LastChangeUnconfirmed | Undoing => WaitKind::AfterOthers,
            WouldLoseQuorum { .. } | UnhealthyMember(_) | BudgetSpent { .. } => WaitKind::Blocked,
            WindowClosed | RecipientUnhealthy { .. } => WaitKind::Blocked,
        }
    }

    fn waits_on(&self) -> Vec<WaitSubject> {
        use DisruptionWait::*;
        let machines = match self {
            OneControlPlaneAtATime(machine) | ControlPlanesFirst(machine) | OneHostAtATime(machine) => {
                vec![machine.clone()]
            }
            TrialElsewhere(machine) | RecipientUnhealthy { machine, .. } => vec![machine.clone()],
            WaitsItsTurn { busy: machines, .. } | BudgetSpent { unhealthy: machines, .. } => machines.clone(),
            WouldLoseQuorum { unhealthy, .. } => unhealthy.iter().filter_map(|member| member.parse().ok()).collect(),
            UnhealthyMember(member) => member.parse().into_iter().collect(),
            ClusterUnknown(cluster) => return vec![WaitSubject::Entry(cluster.clone())],
            Electing | WindowClosed | LastChangeUnconfirmed | Undoing | JustFailed | NoDigestKey => Vec::new(),
        };
        machines.into_iter().map(WaitSubject::Machine).collect()
    }
}
