//! Waits for the controller manager and the scheduler to have leaders.
//!
//! After a restart of the leader, both pass their health checks but do nothing until its Lease has expired. Pods that
//! are evicted meanwhile are not replaced.

use std::time::Duration;

use futures::FutureExt;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use orbiter_engine::plan::StepContext;
use tokio::time::{Instant, sleep};

use crate::kubeadm::observe::api::SYSTEM;

/// By default, a leader renews its Lease every 2 seconds, and another takes it over after 15.
const FRESH: SignedDuration = SignedDuration::from_secs(3);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(500);

/// Returns after [`LONGEST_WAIT`] at the latest, since the change that follows may be what repairs them.
/// A component without a Lease runs without an election.
pub async fn await_leaders(client: &Client, context: &StepContext) -> anyhow::Result<()> {
    let (leases, deadline) = (Api::<Lease>::namespaced(client.clone(), SYSTEM), Instant::now() + LONGEST_WAIT);
    for component in ["kube-controller-manager", "kube-scheduler"] {
        let mut first = None;
        while let Ok(lease) = leases.get(component).await {
            let renewed = renewed_by_holder(&lease);
            if is_led(*first.get_or_insert(renewed), renewed, Timestamp::now()) || Instant::now() >= deadline {
                break;
            }
            context.progress(format!("waiting for {component} to elect a leader"));
            context.wait_for(sleep(POLL).map(Ok)).await?;
        }
    }
    Ok(())
}

fn renewed_by_holder(lease: &Lease) -> Option<Timestamp> {
    let spec = lease.spec.as_ref().filter(|spec| spec.holder_identity.as_ref().is_some_and(|it| !it.is_empty()))?;
    Some(spec.renew_time.as_ref()?.0)
}

/// A renewal since the `first` reading shows a leader even if its clock differs from the bastion's.
fn is_led(first: Option<Timestamp>, renewed: Option<Timestamp>, now: Timestamp) -> bool {
    renewed.is_some_and(|at| renewed != first || now.duration_since(at).abs() < FRESH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fresh_lease_or_one_that_is_being_renewed_has_a_leader() {
        let at = |second| Some(Timestamp::from_second(second).unwrap());
        let cases = [
            (at(99), at(99), true),
            (at(90), at(90), false),
            (at(40), at(42), true),
            (at(160), at(160), false),
            (None, None, false),
            (at(90), None, false),
            (None, at(40), true),
        ];
        for (first, renewed, expected) in cases {
            assert_eq!(is_led(first, renewed, at(100).unwrap()), expected, "{first:?} {renewed:?}");
        }
    }
}
