//! Recreates a lost state branch from a control plane that this orb made or took over. The tree is not touched.

use anyhow::Context;
use orbiter_cluster::kubeadm::adopt::ControlPlaneFiles;
use orbiter_engine::names::Owner;
use orbiter_engine::state::StateStore;
use orbiter_repo::StateBranch;
use serde_json::json;

use crate::bastion::{Bastion, LoadedTree};
use crate::cli::Exit;
use crate::error::{CommandResult, Usage, ensure};
use crate::output::print_result;

/// `owner` and `cluster` are as marked on the control plane.
pub async fn run(
    control_plane: &ControlPlaneFiles,
    (owner, cluster): (&Owner, &str),
    loaded: &LoadedTree,
    bastion: &Bastion,
    json: bool,
) -> CommandResult<Exit> {
    let absent = || Usage(format!("it is in the cluster {cluster}, which the tree lacks; put that back first"));
    let path = &loaded.orb.clusters.get(cluster).ok_or_else(absent)?.path;
    let branch = format!("orbiter/state/{}", owner.name);
    bastion.repository.fetch().await?;
    bastion.refuse_new_name(&owner.name).await?;
    let state =
        StateBranch::open_or_recreate(&bastion.repository, &owner.name, bastion.state_options()?, owner.id.clone())
            .await?;
    bastion.activate(&state, loaded)?;
    let (theirs, ours) = (&owner.id, state.stored().orb_id.clone());
    ensure!(
        ours == *theirs,
        "the machine bears the orb id {theirs}, and {branch} has {ours}; if that branch was begun after the loss, \
         delete it and run this again"
    );
    let before = state.stored();
    let why = format!("Recover the CAs of {path}");
    state.change(&why, Box::new(control_plane.store_keys(path))).await.context("cannot store the CAs")?;
    ensure!(
        control_plane.are_keys_stored(&state.stored(), path)?,
        "{branch} records {path} with other CAs than this machine's; name one of its control planes"
    );
    let was_whole = before.records.contains_key(path) && before.secrets == state.stored().secrets;
    let text = if was_whole {
        format!("{branch} has all of {path}, so there is nothing to import.")
    } else {
        format!("Stored the CAs of {path} on {branch}. `orbiter takeoff` reads the rest from the machines.")
    };
    print_result(json, &json!({"state": branch, "cluster": path, "recovered": !was_whole}), text)?;
    Ok(Exit::Done)
}
