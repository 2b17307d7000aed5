//! Finds the machines that a command names, and the route to each.

use std::collections::BTreeSet;

use orbiter_engine::model::{Fleet, Host};
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::run::{Engine, RunRequest};

use crate::bastion::Bastion;
use crate::cli::trail;
use crate::error::{CommandResult, Usage, bail};

pub struct Machines {
    fleet: Fleet,
    /// The error of each provider that could not be listed.
    errors: Vec<String>,
    /// The tree's secrets are masked for as long as it lives.
    request: RunRequest,
}

impl Machines {
    pub async fn in_force(bastion: &Bastion) -> CommandResult<Self> {
        let (mut engine, request) = bastion.in_force().await?;
        Ok(Self::list(&mut engine, request).await)
    }

    pub async fn list(engine: &mut Engine, request: RunRequest) -> Self {
        let (fleet, errors) = engine.machines(&request).await;
        Self { fleet, errors, request }
    }

    pub fn named(&self, name: &str) -> CommandResult<&Host> {
        match (self.fleet.hosts.get(name), self.errors.first()) {
            (Some(host), _) => Ok(host),
            (None, Some(error)) => bail!("{error}"),
            (None, None) => bail!(Usage::unknown("machine", name, self.fleet.hosts.keys().map(Name::as_str))),
        }
    }

    /// The machines of `pool`, which is NAME or PROVIDER/NAME, or else all. Detached ones are no longer Orbiter's.
    pub fn of_pool(&self, pool: Option<&str>) -> CommandResult<Vec<&Host>> {
        let mut hosts: Vec<_> = self.fleet.hosts.values().filter(|host| !host.machine.flags.detach).collect();
        let pools_of = |hosts: &[&Host]| hosts.iter().map(|it| it.machine.pool.to_string()).collect::<BTreeSet<_>>();
        let known = pools_of(&hosts);
        if let Some(pool) = pool {
            hosts.retain(|host| host.machine.pool.pool.as_str() == pool || host.machine.pool.to_string() == pool);
        }
        let found = Vec::from_iter(pools_of(&hosts));
        match (pool, found.len(), self.errors.first()) {
            (None, _, Some(error)) | (_, 0, Some(error)) => bail!("{error}"),
            (None, 0, None) => bail!(Usage("the orb has no machines; add some".to_owned())),
            (Some(pool), 0, None) => bail!(Usage::unknown("pool with machines", pool, known)),
            (Some(pool), 2.., _) => {
                bail!(Usage(format!("several pools are called {pool}; name one of {}", found.join(", "))))
            }
            _ => Ok(hosts),
        }
    }

    pub async fn record_access(&self, bastion: &Bastion, action: &str, hosts: &[&Host]) {
        let places = hosts.iter().map(|it| (TreePath::provider(&it.machine.pool.provider), Some(it.name().clone())));
        trail::record(bastion, &self.request.orb.name, action, places).await;
    }
}
