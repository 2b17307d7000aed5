//! Turns probes and the API's objects into the planner's [`ClusterState`]. It changes nothing.

pub mod api;
pub mod local_data;
mod removed;

use std::collections::{BTreeMap, BTreeSet};

use orbiter_artifacts::{Artifact, ArtifactCache, EtcdVersion, NodeRole, Program, Version};
use orbiter_engine::kind::Env;
use orbiter_engine::model::{self, Facts, Fleet, MachineHealth};
use orbiter_engine::names::{Name, PoolRef};
use orbiter_engine::plan::Goal;
use sha2::{Digest, Sha256};

use super::changes::{SettingsChanges, SettingsGroup, SettingsGroups};
use super::checks::JoinCandidate;
use super::cluster_record::{ClusterRecord, ImmutableSettings};
use super::config::{API_PORT, ApiEndpoint, ClusterConfig};
use super::pki::{ClusterKeys, Validity, authority_id};
use super::probe::{NodeProbe, architecture};
use super::render::NodeRenderer;
use super::state::{
    ClusterState, HostProbe, Install, MemberIdentity, ObservedApi, ObservedMachine, ProbedHost, Routes, Unfit,
};

const SETTLED_AFTER_SECONDS: i64 = 60;

/// What one round knows before it asks the API.
#[derive(Clone, Copy)]
pub struct RoundContext<'a> {
    pub config: &'a ClusterConfig,
    pub env: &'a Env,
    pub fleet: &'a Fleet,
    pub keys: Option<&'a ClusterKeys>,
    pub record: Option<&'a ClusterRecord>,
}

impl<'a> RoundContext<'a> {
    pub fn state(&self, api: Result<ObservedApi, String>) -> ClusterState {
        let pools: BTreeMap<_, _> =
            self.pools().into_iter().map(|pool| (pool.clone(), self.fleet.pool(pool))).collect();
        let fixed = self.fixed();
        let api_port = fixed.as_ref().map_or(API_PORT, |fixed| fixed.api_port);
        let changes = SettingsChanges::new(self.config, &self.env.stored, self.env.now);
        let last_good = changes.rolled_back(self.config, &changes.unproven());
        let machine = |host: &&model::Host| self.machine(host, api_port, &last_good);
        ClusterState {
            now: self.env.now,
            has_keys: self.keys.is_some(),
            record: self.record.cloned(),
            fixed,
            machines: pools.values().flatten().flatten().map(machine).collect(),
            pools: pools.into_iter().map(|(pool, hosts)| (pool, hosts.is_some())).collect(),
            orphans: self.fleet.inventories.values().flat_map(|it| it.orphans.iter().copied()).collect(),
            api,
            changes,
            missing_version: None,
        }
    }

    pub fn facts(&self, machine: &Name) -> Option<&'a Facts> {
        self.fleet.hosts.get(machine)?.facts()
    }

    pub fn artifact_cache(&self) -> ArtifactCache {
        ArtifactCache::new(&self.env.cache_dir).through(self.config.bastion_egress.get())
    }

    fn pools(&self) -> BTreeSet<&'a PoolRef> {
        let used = self.env.stored.known_resources.clusters.get(self.config.path.name()).into_iter().flatten();
        self.config.pools.iter().map(|pool| &pool.reference).chain(used).collect()
    }

    /// The machines that have become control planes of this cluster.
    pub fn control_planes(&self) -> Vec<(&'a model::Host, NodeProbe<'a>)> {
        let pools = self.pools();
        let hosts = self.fleet.hosts.values().filter(|host| pools.contains(&host.machine.pool));
        let is_member = |probe: &NodeProbe<'_>| {
            probe.claimant() == Some(self.config.path.name())
                && probe.identity().is_some_and(|identity| identity.role == NodeRole::ControlPlane)
        };
        hosts.filter_map(|host| Some((host, NodeProbe::of(host.facts()?).filter(is_member)?))).collect()
    }

    fn fixed(&self) -> Option<ImmutableSettings> {
        let inventory = self.fleet.inventories.get(&self.config.control_plane().reference.provider);
        ImmutableSettings::of(self.config, |name| inventory?.endpoints.get(name).cloned())
    }

    fn machine(&self, host: &model::Host, api_port: u16, last_good: &ClusterConfig) -> ObservedMachine {
        let machine = &host.machine;
        let probe_result = match (&host.probe_result, host.facts().and_then(NodeProbe::of)) {
            (model::ProbeResult::Observed(facts), Some(probe)) => {
                HostProbe::Answered(Box::new(self.host(host, facts, &probe, api_port, last_good)))
            }
            (model::ProbeResult::Observed(_) | model::ProbeResult::Awaited, _) => HostProbe::Awaited,
            (model::ProbeResult::Unreachable | model::ProbeResult::Refused, _) => HostProbe::Lost,
        };
        let last_known =
            || self.env.stored.known_resources.machines.iter().find(|(_, known)| known.name == machine.name);
        let is_balanced = matches!(self.config.endpoint, Some(ApiEndpoint::Provided(_)))
            && machine.pool == self.config.control_plane().reference;
        let is_routed = self.fleet.routes_to(&machine.name);
        ObservedMachine {
            name: machine.name.clone(),
            pool: machine.pool.clone(),
            id: match host.facts() {
                Some(facts) => facts.mark.as_ref().map(|mark| mark.machine.clone()),
                None => last_known().map(|(id, _)| id.clone()),
            },
            address: host.node_address(),
            probe_result,
            busy: host.busy,
            rebooting: self.env.stored.awaits_reboot(machine, self.env.now),
            paused: host.paused,
            destroy: host.goal == Goal::Absent,
            disposable: machine.disposable,
            replace_after: machine.requests.replace_after.latest(self.env.now),
            outdated: machine.requests.outdated,
            routed: if is_balanced || is_routed { Some(is_routed) } else { None },
            instance: machine.instance.clone(),
        }
    }

    fn host(
        &self,
        host: &model::Host,
        facts: &Facts,
        probe: &NodeProbe<'_>,
        api_port: u16,
        last_good: &ClusterConfig,
    ) -> ProbedHost {
        let is_ours = probe.claimant() == Some(self.config.path.name());
        let identity = probe.identity().filter(|_| is_ours);
        let wanted_role = self.config.pool(&host.machine.pool).map_or(NodeRole::Worker, |pool| pool.role);
        let role = identity.as_ref().map_or(wanted_role, |identity| identity.role);
        let authority = probe.text("/etc/kubernetes/pki/ca.crt");
        let was_stored = |record: &ClusterRecord| record.credentials.authorities.contains(&authority_id(&authority));
        let is_own = self.keys.is_some_and(|keys| keys.is_in(&authority) || self.record.is_some_and(was_stored));
        let candidate = JoinCandidate { address: host.node_address(), facts, probe, role };
        let unfit = match &identity {
            Some(_) if !authority.is_empty() && !is_own => Some(Unfit::OtherAuthority),
            Some(_) if self.config.hardening.lacks_key_of(probe.hardening()) => Some(Unfit::OtherEncryptionKey),
            Some(_) => None,
            None => candidate.check(&self.config.for_pool(&host.machine.pool), api_port, self.env.now).err(),
        };
        let is_whole = |(version, id): &(Version, &str)| {
            let required = RequiredArtifacts::new(self.config, *version, probe.delivered_etcd(*version), facts, role);
            required.id() == *id && (required.runtime.is_empty() || probe.has_runtime(*version))
        };
        let with_etcd = |(version, _): (Version, &str)| Some((version, probe.delivered_etcd(version)?));
        let since = || probe.variable("claim", "SINCE").and_then(|since| since.parse().ok()).unwrap_or_default();
        let found = || probe.second_address(host.node_address()?).filter(|_| self.config.pod_cidr.second.is_some());
        ProbedHost {
            boot_id: facts.boot_id.clone(),
            user_namespace: probe.user_namespace(),
            has_resolver: probe.has_resolver(),
            has_cgroup_v1: probe.first("cgroup-v1").is_some(),
            containerd: probe.containerd(),
            system_id: probe.first("/etc/machine-id").map(str::to_owned),
            networks: facts.addresses.clone(),
            link_mtu: probe.number("mtu").and_then(|mtu| mtu.try_into().ok()),
            second_address: identity.as_ref().map_or_else(found, |identity| identity.second_address),
            unfit,
            claimed: is_ours.then(since),
            delivered: probe.deliveries().filter(is_whole).map(|(version, _)| version).collect(),
            delivered_etcd: probe.deliveries().filter_map(with_etcd).collect(),
            maintenance_due: host.must_go_down(self.env.now),
            install: identity.map(|identity| self.install(&host.machine.pool, facts, probe, identity, last_good)),
        }
    }

    fn install(
        &self,
        pool: &PoolRef,
        facts: &Facts,
        probe: &NodeProbe<'_>,
        identity: MemberIdentity,
        last_good: &ClusterConfig,
    ) -> Install {
        let version = probe.state("version").and_then(Version::observed);
        let is_control_plane = identity.role == NodeRole::ControlPlane;
        // The planner decides when etcd's version changes, so that is no difference in the settings.
        let written_etcd = if is_control_plane { probe.etcd_in_settings() } else { None };
        let differing = |config: &ClusterConfig, mut groups: SettingsGroups| {
            let Some((record, version)) = self.record.zip(version) else { return SettingsGroups::new() };
            let config = config.for_pool(pool);
            let renderer = NodeRenderer::new(&config, record, version, facts).with_etcd(written_etcd);
            groups.retain(|group| renderer.files_of(*group, identity.role).iter().any(|file| file.differs_on(probe)));
            groups
        };
        let with_files = [SettingsGroup::Containerd, SettingsGroup::Kubelet, SettingsGroup::Kubeadm];
        let mut differs = differing(self.config, with_files.into());
        let has_last_good = |group: &SettingsGroup| group.value(last_good) != group.value(self.config);
        let differs_from_last_good = differing(last_good, differs.iter().copied().filter(has_last_good).collect());
        if probe.first("stale-egress").is_some() {
            differs.insert(SettingsGroup::Egress);
        }
        let unhealthy = probe.unhealthy(identity.role);
        let is_in_place = |routes: &Routes| {
            self.record
                .is_some_and(|record| !routes.files(record.fixed.pod_cidr).iter().any(|file| file.differs_on(probe)))
        };
        // With expired certificates, etcd still reports itself as healthy but accepts no new connection.
        let certificates = probe.certificates();
        let has_expired = certificates.iter().any(|(name, it)| name.starts_with("etcd/") && it.until <= self.env.now);
        let runtime = version.map(|version| probe.missing_runtime(version, &self.config.artifacts));
        let settled = probe.seconds_untouched().is_none_or(|seconds| !(0..SETTLED_AFTER_SECONDS).contains(&seconds));
        let proxy_rules = probe.missing_proxy_rules(settled).filter(|_| !self.config.disables("proxy"));
        Install {
            phase: probe.phase(),
            version,
            etcd_version: if is_control_plane { probe.etcd_version() } else { None },
            generation: probe.state("generation").and_then(|number| number.parse().ok()).unwrap_or(0),
            unfinished: probe.state("unfinished").is_some(),
            differs,
            differs_from_last_good,
            saved_attempt: probe.state("previous/attempt").map(str::to_owned),
            missing: [probe.missing(identity.role), runtime.unwrap_or_default(), Vec::from_iter(proxy_rules)].concat(),
            stopped: probe.first("stopped").is_some(),
            lost_etcd_data: is_control_plane && probe.first("etcd-data").is_none(),
            settled,
            certificates,
            kubelet_certificate: Validity::of(probe.text("kubelet-certificate").as_bytes()),
            unhealthy,
            is_crash_looping: unhealthy.is_some_and(|(program, _)| probe.is_crash_looping(program)),
            serves_api: probe.health("kube-apiserver") == MachineHealth::Healthy,
            etcd: if has_expired { MachineHealth::Down } else { probe.health("etcd") },
            etcd_members: probe.etcd_members(),
            routes: Routes::observed(probe).filter(is_in_place),
            identity,
        }
    }
}

/// What a machine needs in order to run one version.
pub struct RequiredArtifacts {
    pub version: Version,
    pub programs: Vec<Artifact>,
    pub images: Vec<Artifact>,
    /// Empty if the machine keeps the system's. It is not part of the id, so a running version keeps the one it has.
    pub runtime: Vec<Artifact>,
}

impl RequiredArtifacts {
    pub fn new(
        config: &ClusterConfig,
        version: Version,
        etcd: Option<EtcdVersion>,
        facts: &Facts,
        role: NodeRole,
    ) -> Self {
        let catalog = config.artifacts.catalog(version, architecture(facts)).with_etcd(etcd);
        let programs = [Program::Kubeadm, Program::Kubelet].map(|program| catalog.binary(program)).into();
        let keeps = NodeProbe::of(facts).is_some_and(|probe| probe.keeps_system_runtime(version, &config.artifacts));
        let runtime = if keeps { Vec::new() } else { catalog.runtime() };
        Self { version, programs, images: catalog.images(role), runtime }
    }

    pub fn id(&self) -> String {
        hex::encode(Sha256::digest(self.programs.iter().chain(&self.images).map(Artifact::id).collect::<String>()))
    }
}
