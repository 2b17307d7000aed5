//! Checks and changes etcd's members. Each step lists them again, and acts only on the membership that was planned for.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, ensure};
use backon::{ConstantBuilder, Retryable};
use serde_json::json;

use super::machine::TargetMachine;
use crate::kubeadm::plan::EtcdRemoval;
use crate::kubeadm::probe::etcd_members;
use crate::kubeadm::state::EtcdMember;

const CHANGED: &str = "etcd's members have changed since the plan was made; run again";

async fn members(peer: &TargetMachine) -> anyhow::Result<Vec<EtcdMember>> {
    let reply = peer.etcd("cluster/member/list", &json!({})).await?;
    etcd_members(&reply).context("etcd's list of members cannot be read")
}

pub async fn check_no_member(peer: &TargetMachine, address: IpAddr) -> anyhow::Result<()> {
    ensure!(members(peer).await?.iter().all(|member| member.address != Some(address)), CHANGED);
    Ok(())
}

pub async fn remove(peer: &TargetMachine, leaver: Option<&TargetMachine>, removal: &EtcdRemoval) -> anyhow::Result<()> {
    // Only a failed removal is tried again. A failed check is the inner error, which ends the tries.
    let attempt = || async {
        match prepare_removal(peer, leaver, removal).await {
            Ok(true) => {
                peer.etcd("cluster/member/remove", &json!({"ID": removal.id.to_string()})).await.map(|_| Ok(()))
            }
            checked => Ok(checked.map(drop)),
        }
    };
    // etcd refuses a change until its members have been connected for five seconds.
    let backoff = ConstantBuilder::new().with_delay(Duration::from_secs(1)).with_max_times(8);
    attempt.retry(backoff).sleep(tokio::time::sleep).await?
}

/// Checks the members and moves the leadership away. Returns whether the member is still to be removed.
async fn prepare_removal(
    peer: &TargetMachine,
    leaver: Option<&TargetMachine>,
    removal: &EtcdRemoval,
) -> anyhow::Result<bool> {
    let members = members(peer).await?;
    if members.iter().all(|member| member.id != removal.id) {
        return Ok(false);
    }
    let is_as_planned = members.iter().map(|member| &member.id).eq(&removal.members);
    ensure!(is_as_planned, CHANGED);
    let successor = members.iter().find(|member| member.address == Some(removal.through_address));
    if let Some((leaver, successor)) = leaver.zip(successor) {
        // Only the leader accepts this request. It only spares the others an election, so a failure is ignored.
        let body = json!({"targetID": successor.id.to_string()});
        let _ = leaver.etcd("maintenance/transfer-leadership", &body).await;
    }
    Ok(true)
}
