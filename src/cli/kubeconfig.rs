//! `orbiter kubeconfig`

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::kind::Cluster;
use orbiter_engine::names::Name;
use orbiter_engine::tree::{Entry, Orb};

use super::{Exit, trail};
use crate::bastion::Bastion;
use crate::error::{CommandResult, Usage, ensure};
use crate::output::secret::print_secret;

const DEFAULT_LIFETIME: Duration = Duration::from_hours(12);

#[derive(clap::Args)]
pub struct Args {
    /// The cluster's name or path [default: the only one]
    cluster: Option<String>,

    /// How long the credentials are valid; not for an external cluster [default: 12h]
    #[arg(long = "for", value_name = "D")]
    lifetime: Option<HumanDuration>,

    /// A person or a `group:NAME` in the cluster's `access` [default: an administrator]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

pub async fn run(args: &Args, bastion: &Bastion) -> CommandResult<Exit> {
    let (mut engine, request) = bastion.in_force().await?;
    let cluster = find_cluster(&request.orb, args.cluster.as_deref())?;
    let refusal = "Orbiter issues no credentials for an external cluster, and the stored ones may last longer; \
        leave `--for` out, or use `kubectl create token`";
    ensure!(args.lifetime.is_none() || !cluster.adapted.pools().is_empty(), Usage(refusal.to_owned()));
    let lifetime = args.lifetime.map_or(DEFAULT_LIFETIME, |span| span.0);
    let (_, fleet) = engine.preview(&request).await;
    let env = engine.env(&request);
    let kubeconfig = match &args.user {
        Some(user) => cluster.adapted.user_kubeconfig(&env, &fleet, user, lifetime).await,
        None => cluster.adapted.kubeconfig(&env, &fleet, lifetime),
    };
    let kubeconfig = kubeconfig.with_context(|| cluster.path.clone())?;
    let action = match &args.user {
        Some(user) => format!("issue a kubeconfig to {user} for {}", HumanDuration(lifetime)),
        None if cluster.adapted.pools().is_empty() => "print the stored kubeconfig".to_owned(),
        None => format!("issue an admin's kubeconfig for {}", HumanDuration(lifetime)),
    };
    trail::record(bastion, &request.orb.name, &action, [(cluster.path.clone(), None)]).await;
    print_secret(kubeconfig.expose())?;
    Ok(Exit::Done)
}

pub fn find_cluster<'a>(orb: &'a Orb, name: Option<&str>) -> Result<&'a Entry<Arc<dyn Cluster>>, Usage> {
    let clusters = &orb.clusters;
    let names = || clusters.keys().map(Name::as_str);
    match (name, clusters.len()) {
        (Some(name), _) => {
            clusters.get(name.trim_start_matches("clusters/")).ok_or_else(|| Usage::unknown("cluster", name, names()))
        }
        (None, 0 | 1) => clusters.values().next().ok_or_else(|| Usage("the tree has no cluster; add one".to_owned())),
        (None, _) => {
            Err(Usage(format!("the tree has several clusters; name one of {}", names().collect::<Vec<_>>().join(", "))))
        }
    }
}
