//! Runs steps on a driver, and records their requests in the journal.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use async_trait::async_trait;
use futures::future::BoxFuture;
use jiff::{SignedDuration, Timestamp};
use orbiter_engine::names::Name;
use orbiter_engine::plan::StepContext;
use orbiter_engine::secret::Secret;
use orbiter_engine::state::StoredState;
use serde_json::Value;

use super::failures::{FailedLaunch, FailedResource};
use super::http::{CloudError, CloudErrorKind, CloudResult, if_found};
use super::journal::{self, Journal, RequestVerb};
use super::listing::{CloudListing, ListingCache};
use super::spec::Cloud;
use super::{
    CloudResource, CreateRequest, MachineShape, MachineTags, ResourceKey, Server, ServerState, TagChange, TagScope,
    Tagged,
};
use crate::keys::{KeyPair, store_login_key};
use crate::pools::PoolDriver;

type DriverCall<'a> = BoxFuture<'a, CloudResult<()>>;

#[derive(Clone)]
pub struct CloudExecutor {
    pub cloud: Arc<Cloud>,
    pub scope: TagScope,
    pub cache: Arc<ListingCache>,
    /// How far the engine's clock is ahead of the system's, as in a simulation.
    pub skew: SignedDuration,
}

impl CloudExecutor {
    pub fn now(&self) -> Timestamp {
        Timestamp::now() + self.skew
    }

    async fn edit<F>(&self, context: &StepContext, why: &str, change: F) -> anyhow::Result<()>
    where
        F: Fn(&mut Journal) + Send + Sync + 'static,
    {
        let path = self.cloud.path.clone();
        context.update_state(why, move |state| Journal::edit(state, &path, &change)).await
    }

    async fn record(&self, context: &StepContext, subject: String, verb: RequestVerb) -> anyhow::Result<()> {
        let now = self.now();
        self.edit(context, &format!("{verb:?} the {subject}"), move |journal| journal.record(&subject, verb, now)).await
    }

    async fn call(&self, call: DriverCall<'_>) -> CloudResult<()> {
        self.cache.invalidate();
        let outcome = call.await;
        self.cache.invalidate();
        outcome
    }

    /// Records a creation before the call. The entry is dropped only if the cloud certainly created nothing.
    async fn call_create(&self, context: &StepContext, subject: String, call: DriverCall<'_>) -> CloudResult<()> {
        self.record(context, subject.clone(), RequestVerb::Create).await?;
        let began = std::time::Instant::now();
        let outcome = self.call(call).await;
        if outcome.as_ref().is_err_and(|error| error.kind() != Some(CloudErrorKind::Unsure)) {
            let why = format!("Note that the {subject} was refused");
            self.edit(context, &why, move |journal| journal.asked.retain(|asked, _| *asked != subject)).await?;
        } else if began.elapsed() > self.cloud.lag / 4 {
            // After a slow call, the listing's lag counts from the call's end.
            self.record(context, subject, RequestVerb::Create).await?;
        }
        outcome
    }

    async fn call_delete(&self, context: &StepContext, subject: String, call: DriverCall<'_>) -> anyhow::Result<()> {
        if_found(self.call(call).await)?;
        self.record(context, subject, RequestVerb::Delete).await
    }

    pub async fn create(&self, context: &StepContext, key: &ResourceKey, body: &Value) -> anyhow::Result<()> {
        Ok(self.call_create(context, key.to_string(), self.cloud.driver.create(&self.scope, key, body)).await?)
    }

    pub async fn update(&self, resource: &CloudResource, body: &Value) -> anyhow::Result<()> {
        Ok(self.call(self.cloud.driver.update(resource, body)).await?)
    }

    pub async fn delete(&self, context: &StepContext, resource: &CloudResource) -> anyhow::Result<()> {
        self.call_delete(context, resource.key.to_string(), self.cloud.driver.delete(resource)).await
    }

    pub async fn set_up(&self, context: &StepContext) -> anyhow::Result<()> {
        let (path, place, key) = (self.cloud.path.clone(), self.cloud.region.place(), KeyPair::generate()?.private);
        let store = move |state: &mut StoredState| {
            store_login_key(state, &path, &key);
            Journal::edit(state, &path, |journal| journal.place = Some(place.clone()));
        };
        context.update_state(&format!("Store the SSH key of {}", self.cloud.path), store).await
    }

    pub async fn pin_account(&self, context: &StepContext, anchor: String) -> anyhow::Result<()> {
        let (why, id) = (format!("Pin the account of {}", self.cloud.path), hex::encode(rand::random::<[u8; 4]>()));
        self.edit(context, &why, move |journal| {
            (journal.account, journal.anchor) = (Some(id.clone()), Some(anchor.clone()))
        })
        .await
    }

    pub async fn forget_anchor(&self, context: &StepContext) -> anyhow::Result<()> {
        let why = format!("Forget the resource that proves the account of {}", self.cloud.path);
        self.edit(context, &why, |journal| journal.anchor = None).await
    }

    pub async fn unpin_account(&self, context: &StepContext) -> anyhow::Result<()> {
        let why = format!("Unpin the account of {}", self.cloud.path);
        self.edit(context, &why, |journal| (journal.account, journal.anchor, journal.host_keys) = Default::default())
            .await
    }

    /// Stores the new host keys of the listing, and records every machine that has a key.
    pub async fn store_machines(&self, context: &StepContext, listing: Arc<CloudListing>) -> anyhow::Result<()> {
        let store = move |journal: &mut Journal| {
            journal.host_keys.extend(listing.new_host_keys.clone());
            let known = listing.servers.iter().filter(|server| journal.host_keys.contains_key(&server.id));
            journal.servers = known.map(|server| (server.id.clone(), server.as_recorded())).collect();
            journal.launched.retain(|id, _| listing.outage.is_some() && !journal.servers.contains_key(id));
            for server in listing.servers.iter().filter(|server| listing.new_host_keys.contains_key(&server.id)) {
                journal.failed_launches.remove(&server.tags.name);
            }
        };
        self.edit(context, &format!("Store host keys for {}", self.cloud.path), store).await
    }

    pub async fn note_failure(
        &self,
        context: &StepContext,
        machine: &Name,
        failure: FailedLaunch,
    ) -> anyhow::Result<()> {
        let (why, machine) = (format!("Note that {machine} did not start"), machine.clone());
        self.edit(context, &why, move |journal| {
            failure.add_to(journal.failed_launches.entry(machine.clone()).or_default())
        })
        .await
    }

    pub async fn note_failed_resource(
        &self,
        context: &StepContext,
        subject: String,
        failure: FailedResource,
    ) -> anyhow::Result<()> {
        let why = format!("Note that the {subject} has failed");
        let note = move |journal: &mut Journal| {
            let failures = journal.failed_resources.entry(subject.clone()).or_default();
            failures.retain(|it| it.id != failure.id);
            failures.push(failure.clone());
        };
        self.edit(context, &why, note).await
    }

    pub async fn forget_failed_resource(&self, context: &StepContext, subject: String) -> anyhow::Result<()> {
        let why = format!("Forget the failures of the {subject}");
        self.edit(context, &why, move |journal| journal.failed_resources.retain(|key, _| *key != subject)).await
    }

    /// `subject` stands for this change in the journal.
    pub async fn retag(
        &self,
        context: &StepContext,
        subject: String,
        changes: &[(Tagged, TagChange)],
    ) -> anyhow::Result<()> {
        for (tagged, change) in changes {
            if_found(self.call(self.cloud.driver.retag(tagged, change)).await)?;
        }
        self.record(context, subject, RequestVerb::Update).await
    }

    pub async fn forget(&self, context: &StepContext) -> anyhow::Result<()> {
        let path = self.cloud.path.clone();
        let forget = move |state: &mut StoredState| {
            state.records.remove(&path);
            state.records.remove(&journal::record_path(&path));
            state.secrets.remove(&path);
        };
        context.update_state(&format!("Forget {}", self.cloud.path), forget).await
    }
}

/// The cloud as the pool planner's driver, for one round.
pub struct CloudPoolDriver {
    pub executor: CloudExecutor,
    pub listing: Arc<CloudListing>,
    pub key: Option<Secret>,
    /// The shape of each pool's new machines.
    pub shapes: BTreeMap<Name, MachineShape>,
    /// The zones to try for each new machine, in order.
    pub zones: BTreeMap<Name, Vec<String>>,
    /// The ids of the machines that have a host key.
    pub offered: BTreeSet<String>,
    /// The new machines of each pool.
    pub new_machines: BTreeMap<Name, Vec<Name>>,
}

impl CloudPoolDriver {
    fn server(&self, name: &Name) -> anyhow::Result<&Server> {
        let mut live = self.listing.servers.iter().filter(|server| server.state != ServerState::Deleting);
        live.find(|server| server.tags.name == *name).context("the machine is gone; run takeoff again")
    }

    /// Tries the machine's zones until one has room. `request` is left with the last zone that was tried.
    async fn launch(&self, request: &mut CreateRequest, context: &StepContext) -> CloudResult<Option<String>> {
        let CloudExecutor { cloud, scope, .. } = &self.executor;
        let mut refusal = CloudError::Other(anyhow!("no zone of the pool answers; check the cloud's status"));
        for zone in self.zones.get(&request.tags.name).into_iter().flatten() {
            request.zone.clone_from(zone);
            match cloud.driver.launch(scope, request, &self.listing.resources).await {
                Err(error) if error.kind() == Some(CloudErrorKind::NoCapacity) => refusal = error,
                outcome => return outcome,
            }
            context.progress(format!("{zone} has no room"));
        }
        Err(refusal)
    }
}

#[async_trait]
impl PoolDriver for CloudPoolDriver {
    async fn create(&self, name: &Name, pool: &Name, context: &StepContext) -> anyhow::Result<()> {
        let cloud = &self.executor.cloud;
        let request = || {
            let shape = self.shapes.get(pool)?.clone();
            Some(CreateRequest {
                tags: MachineTags { name: name.clone(), pool: pool.clone(), shape: shape.digest() },
                zone: String::new(),
                position: self.new_machines.get(pool)?.iter().position(|new| new == name)?,
                user: cloud.login.user.clone()?,
                public_key: KeyPair::from_private(self.key.clone()?).ok()?.public,
                shape,
            })
        };
        let mut request = request().context("the state has no usable SSH key for the machines; restore it")?;
        let mut id = None;
        let launch = Box::pin(async {
            id = self.launch(&mut request, context).await?;
            CloudResult::Ok(())
        });
        let outcome = self.executor.call_create(context, journal::machine(name), launch).await;
        match (&outcome, id) {
            // The machine may exist, so it is tried in another zone only after the listing's lag.
            (Err(error), _) if error.kind() == Some(CloudErrorKind::Unsure) => {
                let failure = FailedLaunch::unanswered(&request, self.executor.now());
                self.executor.note_failure(context, name, failure).await?;
            }
            (_, Some(id)) if self.listing.outage.is_some() => {
                let add = move |journal: &mut Journal| journal.launched.extend([(id.clone(), request.zone.clone())]);
                self.executor.edit(context, &format!("Note the id of {name}"), add).await?;
            }
            _ => {}
        }
        Ok(outcome?)
    }

    async fn start(&self, name: &Name, context: &StepContext) -> anyhow::Result<()> {
        let server = self.server(name)?;
        self.executor.call(self.executor.cloud.driver.start(server)).await?;
        if !self.offered.contains(&server.id) {
            self.executor.note_failure(context, name, FailedLaunch::of(server, self.executor.now())).await?;
        }
        self.executor.record(context, journal::machine(name), RequestVerb::Start).await
    }

    async fn delete(&self, name: &Name, context: &StepContext) -> anyhow::Result<()> {
        let server = self.server(name)?;
        let terminate = self.executor.cloud.driver.terminate(server);
        self.executor.call_delete(context, journal::machine(name), terminate).await?;
        let (id, machine, as_member) = (server.id.clone(), name.clone(), format!("/{}", server.handle));
        let forget = move |journal: &mut Journal| {
            journal.host_keys.remove(&id);
            journal.servers.remove(&id);
            journal.failed_launches.remove(&machine);
            // A cloud that names a back end after its machine deletes the two together.
            journal.asked.retain(|subject, _| !subject.ends_with(&as_member));
        };
        self.executor.edit(context, &format!("Forget the machine {name}"), forget).await
    }
}
