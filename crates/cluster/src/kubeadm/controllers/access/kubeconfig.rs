//! `orbiter kubeconfig --user`: the `user` entry of a kubeconfig for one line of `access`.

use std::time::Duration;

use anyhow::{Context, ensure};
use orbiter_engine::words;
use orbiter_kube::{ApiConnection, Json};
use serde_json::{Value, json};

use super::admission::recorded;
use super::objects::accounts;
use crate::kubeadm::config::access::{GROUP, NAMESPACE};
use crate::kubeadm::controllers::address;
use crate::kubeadm::observe::RoundContext;

/// The API server issues no token for less.
const SHORTEST_LIFETIME: Duration = Duration::from_mins(10);

/// `connection` is used only for a person. A group's kubeconfig holds no credentials, and starts the company login.
pub async fn user_kubeconfig(
    round: &RoundContext<'_>,
    connection: anyhow::Result<ApiConnection>,
    subject: &str,
    lifetime: Duration,
) -> anyhow::Result<Value> {
    let config = &round.config.controllers.access;
    let listed: Vec<_> = config.grants.keys().collect();
    let listed = if listed.is_empty() { "nobody".to_owned() } else { words::list(&listed) };
    ensure!(config.grants.contains_key(subject), "{subject:?} is not in `access`, which lists {listed}; add a line");
    if let Some(oidc) = config.oidc.as_ref().filter(|_| subject.starts_with(GROUP)) {
        return Ok(oidc.kubeconfig_user());
    }
    ensure!(lifetime >= SHORTEST_LIFETIME, "a person's kubeconfig lasts at least 10m; raise `--for`");
    let not_yet = || format!("{subject} has no account yet; run `orbiter takeoff`");
    let grant = recorded(&round.env.stored, &round.config.path).and_then(|mut grants| grants.remove(subject));
    let account = address(accounts(), NAMESPACE, &grant.with_context(not_yet)?.account_of(subject));
    let spec = json!({"expirationSeconds": lifetime.as_secs()});
    let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec});
    let reply = connection?.post_subresource(&account, "token", &request).await?.with_context(not_yet)?;
    Ok(json!({"token": reply["status"]["token"].text()}))
}
