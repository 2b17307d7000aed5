//! The I/O of a cluster's query, and what is cached from one query to the next.

use std::time::Duration;

use jiff::Timestamp;
use orbiter_artifacts::ArtifactAvailability;
use orbiter_engine::model::{ApiAccess, Host, MachineHealth, Power};
use orbiter_engine::plan::Goal;
use orbiter_engine::secret::Secret;
use orbiter_kube::ApiConnection;
use parking_lot::Mutex;

use super::backup::observe::why_api_is_stale;
use super::backup::task::BackupTask;
use super::controllers::{ControllerCaches, ControllerObjects};
use super::observation::KubeadmObservation;
use super::observe::api::{self, ApiAnswer};
use super::observe::{RoundContext, local_data};
use super::pki::ClusterKeys;
use super::plan::decide;
use super::probe::architecture;
use super::state::{ClusterState, LocalData};

const KUBECONFIG_LIFETIME: Duration = Duration::from_hours(24);
/// The list of pods may be this old, because a drain evicts no pod without a controller that the plan has not listed.
const LOCAL_DATA_LIFETIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct ClusterCaches {
    pub controllers: ControllerCaches,
    issued: Mutex<Option<IssuedKubeconfig>>,
    local_data: Mutex<Option<(Timestamp, LocalData)>>,
}

/// Orbiter's own kubeconfig. Reusing it lets the client reuse its connections.
struct IssuedKubeconfig {
    keys: ClusterKeys,
    server: String,
    at: Timestamp,
    kubeconfig: Secret,
}

impl ClusterCaches {
    /// The inner error says why the API does not answer, or why it was not asked. The controllers then get no objects.
    pub async fn read_api(
        &self,
        round: &RoundContext<'_>,
        command: Option<&BackupTask>,
    ) -> anyhow::Result<(Result<ApiAnswer, String>, ControllerObjects)> {
        let access = match why_api_is_stale(round, command).map_or(self.access(round)?, Err) {
            Ok(access) => access,
            Err(why) => return Ok((Err(why), ControllerObjects::default())),
        };
        let connection = orbiter_kube::connect(&access)?;
        let (reading, controllers) = tokio::join!(
            api::read(connection.client(), round.config.version),
            self.controllers.read(round, &connection)
        );
        Ok(match reading {
            Ok(reading) => (Ok((access, reading)), controllers),
            Err(error) => (Err(orbiter_kube::explain(error).to_string()), ControllerObjects::default()),
        })
    }

    pub fn connect(&self, round: &RoundContext<'_>) -> anyhow::Result<ApiConnection> {
        let access = self.access(round)?.map_err(|why| anyhow::anyhow!("{why}; see `orbiter status`"))?;
        orbiter_kube::connect(&access)
    }

    fn access(&self, round: &RoundContext<'_>) -> anyhow::Result<Result<ApiAccess, String>> {
        let (Some(keys), Some(record)) = (round.keys, round.record.filter(|record| record.complete)) else {
            return Ok(Err("the cluster is not made yet".to_owned()));
        };
        let mut control_planes = round.control_planes();
        control_planes.sort_by_key(|(_, probe)| probe.health("kube-apiserver"));
        // If all control planes are off, their address may lead to some other server.
        let pool = round.fleet.pool(&round.config.control_plane().reference);
        let is_known = |host: &&Host| host.facts().is_some() || host.machine.power != Power::On;
        let are_down = control_planes.iter().all(|(_, probe)| probe.health("kube-apiserver") == MachineHealth::Down);
        if are_down && pool.is_some_and(|hosts| hosts.iter().all(is_known)) {
            return Ok(Err("no API server is ready".to_owned()));
        }
        let tunnels = control_planes.iter().map(|(host, _)| host.shell.clone()).collect();
        Ok(Ok(ApiAccess { kubeconfig: self.kubeconfig(round, keys, record.server())?, tunnels }))
    }

    fn kubeconfig(&self, round: &RoundContext<'_>, keys: &ClusterKeys, server: String) -> anyhow::Result<Secret> {
        let (mut issued, now) = (self.issued.lock(), round.env.now);
        let is_fresh = |old: &IssuedKubeconfig| now.duration_since(old.at).unsigned_abs() < KUBECONFIG_LIFETIME / 2;
        if let Some(old) = issued.as_ref().filter(|old| old.keys == *keys && old.server == server && is_fresh(old)) {
            return Ok(old.kubeconfig.clone());
        }
        let client = keys.issue("orbiter", "system:masters", KUBECONFIG_LIFETIME)?;
        let kubeconfig = keys.kubeconfig(round.config.path.name(), &server, &client.kubeconfig_user())?;
        *issued = Some(IssuedKubeconfig { keys: keys.clone(), server, at: now, kubeconfig: kubeconfig.clone() });
        Ok(kubeconfig)
    }

    /// Reads what only an upgrade or a drain needs, so that a converged round does not pay for it.
    pub async fn read_on_demand(&self, round: &RoundContext<'_>, into: &mut KubeadmObservation) -> anyhow::Result<()> {
        let (mut state, now) = (into.state(round), round.env.now);
        into.missing_version = missing_version(round, &state).await;
        state.missing_version.clone_from(&into.missing_version);
        let Ok((access, reading)) = &mut into.answer else { return Ok(()) };
        if decide(round.config, &state, Goal::Present).needs_local_data {
            let mut cached = self.local_data.lock().clone();
            if cached.as_ref().is_none_or(|(at, _)| now.duration_since(*at).unsigned_abs() >= LOCAL_DATA_LIFETIME) {
                cached = local_data::read(orbiter_kube::connect(access)?.client()).await.ok().map(|data| (now, data));
            }
            reading.api.local_data = cached.as_ref().map(|(_, data)| data.clone());
            *self.local_data.lock() = cached;
        }
        Ok(())
    }
}

/// Why a version that the cluster has yet to reach is not available. A source that does not answer does not count.
async fn missing_version(round: &RoundContext<'_>, state: &ClusterState) -> Option<String> {
    let (artifacts, wanted) = (&round.config.artifacts, round.config.version);
    let newest = state.machines.iter().filter_map(|machine| machine.install()?.version).max();
    let newest = newest.filter(|newest| *newest != wanted && newest.minor() <= wanted.minor())?;
    let stops = if newest.minor() == wanted.minor() { vec![wanted] } else { artifacts.upgrade_path(newest, wanted) };
    let architecture = architecture(round.control_planes().first()?.0.facts()?);
    let cache = round.artifact_cache();
    for version in stops {
        match artifacts.availability(&cache, version, architecture).await {
            ArtifactAvailability::Available => {}
            ArtifactAvailability::Missing(why) => return Some(why),
            ArtifactAvailability::Unknown => return None,
        }
    }
    None
}
