//! Reads the lab's folder and cgroups. It needs no root, and starts no program.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use ipnet::Ipv4Net;
use orbiter_engine::kind::{Env, ObservedProvider, Provider};
use orbiter_engine::model::{DesiredHost, FactsRequest, MaintenanceRequests, Power, ProviderOffer};
use orbiter_engine::names::Name;
use orbiter_engine::secret::Secret;

use super::Local;
use super::lab::{self, Lab};
use crate::keys::LOGIN_KEY;
use crate::pools::{Instance, PoolsRecord};

pub(super) struct LocalProvider(pub Arc<Local>);

pub(super) struct ObservedLab {
    pub spec: Arc<Local>,
    pub lab: Lab,
    /// Oldest first.
    pub machines: Vec<Instance<lab::LabMachine>>,
    /// By machine.
    pub requests: BTreeMap<Name, MaintenanceRequests>,
    pub key: Option<Secret>,
    pub has_base: bool,
    /// The lab's folder exists.
    pub exists: bool,
    pub network: Option<Ipv4Net>,
    pub is_up: bool,
    pub has_other_orb_of_same_name: bool,
}

#[async_trait]
impl Provider for LocalProvider {
    fn offer(&self) -> ProviderOffer {
        self.0.offer.clone()
    }

    fn desired_by_pool(&self) -> BTreeMap<Name, Arc<DesiredHost>> {
        self.0.pools.iter().map(|(name, pool)| (name.clone(), pool.desired.clone())).collect()
    }

    fn facts_request(&self) -> FactsRequest {
        self.0.traffic.facts_request()
    }

    async fn query(&self, env: &Env) -> anyhow::Result<Arc<dyn ObservedProvider>> {
        let lab = Lab::new(&env.owner, &self.0.name);
        let key = env.stored.secret(&self.0.path, LOGIN_KEY).cloned();
        let (exists, is_up, network) = (lab.exists(), lab.is_up()?, lab.record()?.map(|record| record.network));
        let mut machines = instances(&lab, is_up)?;
        machines.sort_by_key(Instance::serial);
        let record = env.stored.record::<PoolsRecord>(&self.0.path)?.unwrap_or_default();
        let mut requests = BTreeMap::new();
        for machine in &mut machines {
            let own = self.0.pools.get(&machine.pool).map(|pool| pool.requests.of(&machine.name, &record, env.now));
            machine.outdated = own.as_ref().is_some_and(|own| own.outdated);
            requests.insert(machine.name.clone(), own.unwrap_or_default());
        }
        let (spec, has_base) = (self.0.clone(), lab::has_base(self.0.image));
        let has_other_orb_of_same_name = env.stored.is_blank() && Lab::any_has_machines_of(&env.owner.name)?;
        Ok(Arc::new(ObservedLab {
            spec,
            lab,
            machines,
            requests,
            key,
            has_base,
            exists,
            network,
            is_up,
            has_other_orb_of_same_name,
        }))
    }
}

fn instances(lab: &Lab, is_up: bool) -> anyhow::Result<Vec<Instance<lab::LabMachine>>> {
    let instance = |machine: lab::LabMachine| {
        // Without the switch a machine is unreachable, and it is killed when the switch starts again.
        let power = if is_up { lab.power(&machine.name)? } else { Power::Off };
        Ok(Instance { name: machine.name.clone(), pool: machine.pool.clone(), power, outdated: false, detail: machine })
    };
    lab.machines()?.into_iter().map(instance).collect()
}
