//! How long a trial takes, and the clocks that measure it.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::AttemptKind;
use crate::disruption::Availability;
use crate::names::{Name, TreePath};

/// The timers are not stored. After a restart, a machine must be healthy for the whole settling time again.
#[derive(Clone, Default)]
pub struct TrialTimers {
    /// By the id of the attempt.
    pub(super) attempts: BTreeMap<String, AttemptTimers>,
    /// By cluster and etcd member.
    pub down_since: BTreeMap<(TreePath, String), Timestamp>,
}

#[derive(Clone, Default)]
pub(super) struct AttemptTimers {
    pub unhealthy_since: Option<Timestamp>,
    pub healthy_since: Option<Timestamp>,
    pub first_healthy: Option<Timestamp>,
}

pub(super) struct TrialTiming {
    pub settle_time: Duration,
    /// How long a machine may take to become healthy.
    pub deadline: Duration,
}

impl TrialTiming {
    pub fn of(availability: &Availability, machine: &Name, kind: AttemptKind) -> Self {
        let pool = availability.pool_of(machine);
        // A kubelet looks for pressure every 10 s, and reports as often. kubeadm gives a control plane four minutes.
        let is_node = pool.is_some_and(|pool| pool.cluster.is_some());
        let (settle_seconds, deadline_minutes) = if is_node { (30, 5) } else { (10, 1) };
        Self {
            settle_time: pool.and_then(|pool| pool.settle_time).unwrap_or(Duration::from_secs(settle_seconds)),
            deadline: Duration::from_mins(if kind == AttemptKind::Create { 20 } else { deadline_minutes }),
        }
    }
}
