//! The logins with which Orbiter uses a machine as the jump host of others.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use orbiter_engine::model::DesiredHost;

use super::hop::{Hop, LastLogin};
use super::login::SshLogin;
use super::remote::RemoteShell;

#[derive(Clone, Debug, Default)]
pub struct JumpLogins {
    pub known: Vec<SshLogin>,
    /// Users of earlier jump logins, which machines that are not listed yet may still need.
    pub unconfirmed: BTreeSet<String>,
}

impl JumpLogins {
    /// The logins to `host` on the way to any of `machines`. A jump may name the host by another address, so its host
    /// key identifies it too.
    pub async fn find(host: &RemoteShell, machines: &[Arc<RemoteShell>], desired: &DesiredHost) -> Self {
        let Some(own) = host.hop.last_login() else { return Self::default() };
        let mut attempts = Vec::new();
        for machine in machines {
            if !machine.hop.tried_jumps.initialized() {
                attempts.push(machine.hop.try_jumps());
            }
        }
        join_all(attempts).await;
        let mut known = Vec::new();
        for jump in distinct_jumps(machines) {
            let Some(LastLogin { route, host_key, login }) = jump.last_login() else { continue };
            if route != own.route && host_key != own.host_key {
                continue;
            }
            known.push(if login.may_lose_key(desired) { jump.reconnect().await.unwrap_or(login) } else { login });
        }
        Self { known, unconfirmed: host.hop.context.unconfirmed_jump_users(&own) }
    }
}

fn distinct_jumps(machines: &[Arc<RemoteShell>]) -> Vec<Arc<Hop>> {
    let mut jumps: Vec<_> = machines.iter().flat_map(|machine| machine.hop.jumps()).collect();
    jumps.sort_by_key(Arc::as_ptr);
    jumps.dedup_by(|one, other| Arc::ptr_eq(one, other));
    jumps
}
