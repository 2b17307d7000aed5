//! The hosts stage: SSH to each machine, one probe of it, and the packages, users, files, services and sysctls on it.
//!
//! Read `steps` first. It joins `observe`, which reads a host, `plan`, which decides without I/O, and `ensure`, which
//! changes the host. `records` and `applied` are what Orbiter stores there, and `ssh` is the transport.

mod applied;
mod checks;
mod digests;
mod ensure;
mod interner;
mod last_good;
mod login;
mod observe;
mod peer_copies;
mod plan;
mod record_paths;
mod records;
mod resource;
mod script_text;
mod ssh;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use orbiter_engine::kind::{Env, Hosts, ObservedHost};
use orbiter_engine::model::{Facts, FactsRequest, Machine};
use orbiter_engine::names::Name;
use orbiter_engine::shell::Shell;
use orbiter_engine::state::{StateStore, machine_pin};
use parking_lot::Mutex;
pub use plan::HostWait;

use crate::interner::Interner;
use crate::observe::{ObservedFiles, PackageListings};
use crate::records::HostInventory;
use crate::ssh::{LeaseSource, RemoteShell, SshContext};

pub struct SshHosts {
    context: Arc<SshContext>,
    remotes: Mutex<BTreeMap<Name, Arc<RemoteShell>>>,
    files: Interner<ObservedFiles>,
    inventories: Interner<HostInventory>,
    listings: PackageListings,
}

impl SshHosts {
    /// `ssh_config` is read instead of the user's and the system's files, as with `ssh -F`.
    pub fn new(ssh_config: Option<PathBuf>) -> Self {
        let (remotes, files, inventories, listings) = Default::default();
        Self { context: SshContext::new(ssh_config), remotes, files, inventories, listings }
    }

    /// Makes every command carry the number of the lease that `store` holds at the time, if it holds one.
    pub fn fenced_by(self, store: Arc<dyn StateStore>, term: Duration) -> Self {
        *self.context.lease.lock() = Some(Arc::new(LeaseSource { store, term }));
        self
    }

    fn remote(&self, env: &Env, machine: &Machine) -> Arc<RemoteShell> {
        self.context.update_pins(env);
        let mut remotes = self.remotes.lock();
        if let Some(remote) = remotes.get(&machine.name).filter(|remote| remote.hop.access == machine.ssh) {
            return remote.clone();
        }
        let pin_name = if machine.disposable { None } else { Some(machine.name.clone()) };
        let remote = Arc::new(RemoteShell::new(&self.context, pin_name, &machine.ssh));
        remotes.insert(machine.name.clone(), remote.clone());
        remote
    }
}

#[async_trait]
impl Hosts for SshHosts {
    fn shell(&self, env: &Env, machine: &Machine) -> Arc<dyn Shell> {
        self.remote(env, machine)
    }

    fn retain(&self, machines: &BTreeSet<Name>) {
        self.context.update_machines(machines);
        self.listings.retain(machines);
        let mut remotes = self.remotes.lock();
        for (_, gone) in remotes.extract_if(.., |name, _| !machines.contains(name)) {
            gone.hop.forget_first_contact();
        }
    }

    async fn probe(
        &self,
        env: &Env,
        machine: &Machine,
        facts_request: &FactsRequest,
        check: Option<&str>,
    ) -> anyhow::Result<Arc<dyn ObservedHost>> {
        let all_machines = || self.remotes.lock().values().cloned().collect::<Vec<_>>();
        let mut observed =
            observe::probe(&self.remote(env, machine), machine, facts_request, check, &self.listings, all_machines)
                .await?;
        require_known_mark(env, machine, &observed.facts)?;
        self.files.share(&mut observed.files);
        self.inventories.share(&mut observed.inventory);
        Ok(Arc::new(observed))
    }
}

/// A pin by route does not say which machine has the key. So a name is pinned only if the host's mark matches it.
fn require_known_mark(env: &Env, machine: &Machine, facts: &Facts) -> anyhow::Result<()> {
    let (name, known) = (&machine.name, &env.stored.known_resources);
    if machine.ssh.host_key.is_some() || env.stored.host_keys.contains_key(&machine_pin(name)) {
        return Ok(());
    }
    let found = facts.mark.as_ref().and_then(|mark| known.machines.get(&mark.machine));
    if let Some(other) = found.filter(|found| found.name != *name && known.id_of(name).is_some()) {
        anyhow::bail!("{} is the machine {}; correct the address of {name}", machine.ssh.address, other.name);
    }
    Ok(())
}
