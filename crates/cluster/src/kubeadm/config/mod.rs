//! The spec once it is checked against itself and against what the providers offer.

pub mod access;
mod backup;
pub mod controllers;
pub mod oidc;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use orbiter_artifacts::{Artifacts, NodeRole, Version};
use orbiter_engine::egress::{Egress, SharedEgress};
use orbiter_engine::mistake::Mistake;
use orbiter_engine::model::DesiredFile;
use orbiter_engine::names::{Name, PoolRef, TreePath};
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, ScalarOr};
use serde_json::{Value, json};

use self::controllers::ControllersConfig;
use super::backup_store::policy::BackupPolicy;
use super::dns::is_host;
use super::hardening::api_server::{ENCRYPTION_FLAG, add_flag, flag};
use super::hardening::encryption::EncryptionKeys;
use super::hardening::kubelet::has_own_certificate;
use super::hardening::{ControlPlaneHardening, HardenedSince, Hardening};
use super::ranges::{self, Ranges};
use super::registries;
use super::settings::{Settings, merged};
use super::spec::backup::BackupSpec;
use super::spec::{ControlPlaneSpec, Effect, LabelKey, LabelValue, Network, OutsideEndpointSpec, Spec, Taint};

pub const API_PORT: u16 = 6443;
pub const CONTROL_PLANE_ROLE: &str = "node-role.kubernetes.io/control-plane";
const RESERVED_OF_KUBELET: &[&str] =
    &["/clusterDomain", "/staticPodPath", "/healthzPort", "/healthzBindAddress", "/cgroupDriver"];
pub const POOL_LABEL: &str = "orbiter/pool";

#[derive(Clone)]
pub struct ClusterConfig {
    pub path: TreePath,
    pub adopt: bool,
    pub detach: bool,
    pub version: Version,
    /// The control plane's pool comes first.
    pub pools: Vec<NodePool>,
    pub endpoint: Option<ApiEndpoint>,
    /// The endpoint's load balancer listens on the control planes, and on the API server's own port.
    pub shares_api_port: bool,
    pub pod_cidr: Ranges,
    pub service_cidr: Ranges,
    pub dns_domain: String,
    pub network: Network,
    pub ignore_network_policies: bool,
    pub hardening: Hardening,
    pub kubeadm: Settings,
    pub kubelet: Settings,
    /// By `PROVIDER/POOL`, what a pool adds to `kubelet`. See [`Self::for_pool`].
    pub pool_kubelets: BTreeMap<String, Settings>,
    pub kube_proxy: Settings,
    pub containerd: Settings,
    /// The files that `registries` puts on every node, by path.
    pub registry_files: BTreeMap<String, DesiredFile>,
    /// Whether containerd's settings name the folder of the registry files.
    pub has_registries: bool,
    pub egress: Egress,
    pub bastion_egress: SharedEgress,
    /// The networks that the providers name, without single addresses.
    pub networks: Vec<IpNet>,
    pub replace_unhealthy_after: Option<Duration>,
    pub drain_timeout: Duration,
    /// The machine that `orbiter node drain` names. The cluster then plans nothing else.
    pub requested_drain: Option<Name>,
    pub retry_after: Option<jiff::Timestamp>,
    pub rotate_after: Option<jiff::Timestamp>,
    pub artifacts: Artifacts,
    pub backup: Option<Arc<BackupPolicy>>,
    pub controllers: Arc<ControllersConfig>,
}

#[derive(Clone)]
pub struct NodePool {
    pub reference: PoolRef,
    pub role: NodeRole,
    pub nodes: usize,
    /// `nodes` was left out, so a listed machine that is to be destroyed needs no replacement.
    pub takes_all: bool,
    /// Neither `nodes` nor the provider gives the pool's size.
    pub is_size_default: bool,
    /// The provider makes and deletes machines as the cluster asks.
    pub elastic: bool,
    /// The provider's network drops packets that come from a pod's address.
    pub drops_foreign_sources: bool,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

#[derive(Clone, Debug)]
pub enum ApiEndpoint {
    /// An endpoint of the provider. Its address may be known only once the provider has made it.
    Provided(Name),
    /// A load balancer that Orbiter does not manage.
    Outside { address: String, port: u16 },
}

impl ClusterConfig {
    pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Self> {
        let spec: Spec = adapt.spec()?;
        let control = &spec.control_plane;
        let mut pools = vec![control_plane(adapt, control, !spec.workers.is_empty())];
        for workers in &spec.workers {
            let pool = pool(adapt, NodeRole::Worker, &workers.provider, &workers.pool, workers.nodes.as_ref());
            let (labels, taints) = (labels(&workers.labels), taints(adapt, &workers.taints));
            pools.push(pool.map(|pool| NodePool { labels, taints, ..pool }));
        }
        let endpoint = control.endpoint.as_ref().and_then(|endpoint| api_endpoint(adapt, control, endpoint));
        let nodes = pools.iter().flatten().fold(0, |sum, pool| pool.nodes.saturating_add(sum));
        let providers = spec.workers.iter().map(|workers| &workers.provider).chain([&control.provider]);
        let networks: Vec<_> =
            providers.filter_map(|provider| adapt.offer(provider)).flat_map(|it| it.networks).collect();
        let (pod_cidr, service_cidr) = ranges::check(adapt, [&spec.pod_cidr, &spec.service_cidr], nodes, &networks);
        let (kube_proxy, has_kube_proxy) = match spec.kube_proxy.clone() {
            Some(At { value: ScalarOr::Full(value), place }) => (At { value, place }, true),
            other => (At::default(), other.is_none_or(|given| given.value == ScalarOr::Scalar(true))),
        };
        check_settings(adapt, &spec, &kube_proxy);
        let controllers = Arc::new(ControllersConfig::adapt(adapt, &spec));
        super::known_keys::check(adapt, spec.version, &spec.kubelet, &kube_proxy);
        let pool_kubelets = pool_kubelets(adapt, &spec);
        let artifacts = spec.artifacts.check(adapt, spec.version);
        if artifacts.image_differences().nftables_only && kube_proxy.get("mode").is_some_and(|mode| mode != "nftables")
        {
            adapt.mistake(&kube_proxy.place, "this source's kube-proxy has only the mode nftables", "remove `mode`");
        }
        let hardening = Hardening::adapt(adapt, &spec);
        let mut kubeadm = spec.kubeadm.value;
        if !has_kube_proxy {
            kubeadm.insert("proxy".to_owned(), json!({"disabled": true}));
        }
        let shares_api_port = matches!(&endpoint, Some(ApiEndpoint::Provided(name))
            if adapt.offer(&control.provider).is_some_and(|offer| offer.endpoints_sharing_port.contains(name)));
        if shares_api_port {
            permit_port_sharing(&mut kubeadm);
        }
        if let Some(oidc) = &spec.oidc {
            oidc.add_to(&mut kubeadm, adapt.egress().cas());
        }
        let registry_files = registries::files(adapt, &spec.registries);
        let backup = BackupSpec::adapt(spec.backup.as_ref(), adapt);
        Some(Self {
            path: adapt.path().clone(),
            adopt: adapt.flags().adopt,
            detach: adapt.flags().detach,
            version: spec.version,
            pools: pools.into_iter().collect::<Option<_>>()?,
            endpoint,
            shares_api_port,
            pod_cidr,
            service_cidr,
            dns_domain: spec.dns_domain.map_or_else(|| "cluster.local".to_owned(), |domain| domain.to_string()),
            network: spec.network,
            ignore_network_policies: spec.ignore_network_policies,
            hardening,
            kubeadm,
            kubelet: spec.kubelet.value,
            kube_proxy: kube_proxy.value,
            containerd: spec.containerd.value,
            has_registries: !registry_files.is_empty(),
            registry_files,
            egress: adapt.egress().clone(),
            bastion_egress: adapt.bastion_egress(),
            networks: networks.into_iter().filter(|it| it.prefix_len() < it.max_prefix_len()).collect(),
            replace_unhealthy_after: spec.replace_unhealthy_after.map(|span| span.0),
            drain_timeout: spec.drain_timeout.map_or(Duration::from_mins(5), |span| span.0),
            requested_drain: None,
            retry_after: spec.retry_after.map(|moment| moment.0),
            rotate_after: spec.rotate_after.map(|moment| moment.0),
            pool_kubelets,
            artifacts,
            backup,
            controllers,
        })
    }

    pub fn control_plane(&self) -> &NodePool {
        &self.pools[0]
    }

    pub fn pool(&self, reference: &PoolRef) -> Option<&NodePool> {
        self.pools.iter().find(|pool| pool.reference == *reference)
    }

    /// The ranges and domains inside the cluster, and the address of its API.
    pub fn addresses(&self) -> Vec<String> {
        let ranges = self.pod_cidr.all().chain(self.service_cidr.all()).map(|range| range.to_string());
        let endpoint =
            if let Some(ApiEndpoint::Outside { address, .. }) = &self.endpoint { Some(address) } else { None };
        ranges.chain([".svc".to_owned(), format!(".{}", self.dns_domain)]).chain(endpoint.cloned()).collect()
    }

    /// The config with the pool's own kubelet settings merged into `kubelet`.
    pub fn for_pool(&self, pool: &PoolRef) -> Cow<'_, Self> {
        let Some(own) = self.pool_kubelets.get(&pool.to_string()) else { return Cow::Borrowed(self) };
        let kubelet = merged(json!(self.kubelet), own).as_object().cloned().unwrap_or_default();
        Cow::Owned(Self { kubelet, ..self.clone() })
    }

    pub fn hardened_with(&self, since: Option<HardenedSince>, encryption: Option<EncryptionKeys>) -> Self {
        let (mut config, since) = (self.clone(), since.filter(|_| self.hardening.wanted != Some(false)));
        let brings_certificate = self.pool_kubelets.values().chain([&self.kubelet]).any(has_own_certificate);
        let part = ControlPlaneHardening {
            since,
            pod_security: self.hardening.control_plane.pod_security,
            // In an older cluster, the control planes get the defaults while workers still lack their certificates.
            verifies_kubelets: since == Some(HardenedSince::Creation) && !brings_certificate,
            encryption_keys: Vec::new(),
            active_key: encryption.as_ref().and_then(EncryptionKeys::active).map(str::to_owned),
        };
        (config.hardening.kubelet, config.hardening.encryption) = (since.is_some(), encryption);
        config.hardening.set_control_plane(part);
        config
    }

    /// Whether the spec sets up encryption in etcd by itself.
    pub fn has_own_encryption(&self) -> bool {
        flag(&self.kubeadm, ENCRYPTION_FLAG).is_some()
    }

    pub fn allows_cgroup_v1(&self) -> bool {
        self.kubelet.get("failCgroupV1").is_some_and(|fail| fail == false)
    }

    /// Whether the spec switches off the add-on `dns` or `proxy`.
    pub fn disables(&self, addon: &str) -> bool {
        self.kubeadm.get(addon).is_some_and(|addon| addon["disabled"] == true)
    }
}

/// Lets the load balancer bind the API server's port. The kernel then gives it all that comes to its own address.
fn permit_port_sharing(kubeadm: &mut Settings) {
    let mut settings = Value::Object(std::mem::take(kubeadm));
    add_flag(&mut settings, "apiServer", ("permit-port-sharing", "true"));
    *kubeadm = settings.as_object().cloned().unwrap_or_default();
}

fn pool(
    adapt: &mut Adapt<'_>,
    role: NodeRole,
    provider: &At<Name>,
    name: &At<Name>,
    nodes: Option<&At<usize>>,
) -> Option<NodePool> {
    let size = adapt.claim_pool(provider, name)?.size;
    match (nodes, size) {
        (Some(nodes), Some(size)) if nodes.value > size => {
            let message = format!("{nodes} nodes are wanted, but the pool {provider}/{name} has {size} machines");
            adapt.mistake(&nodes.place, message, "add machines or lower `nodes`");
        }
        (None, None) if role == NodeRole::Worker && adapt.is_whole() => {
            adapt.mistake(&name.place, format!("the pool {provider}/{name} has no size of its own"), "set `nodes`");
        }
        _ => {}
    }
    Some(NodePool {
        reference: PoolRef { provider: provider.value.clone(), pool: name.value.clone() },
        role,
        nodes: nodes.map(|nodes| nodes.value).or(size).unwrap_or(1),
        takes_all: nodes.is_none() && role == NodeRole::Worker,
        is_size_default: nodes.is_none() && size.is_none(),
        elastic: size.is_none(),
        drops_foreign_sources: adapt.offer(provider).is_some_and(|offer| offer.drops_foreign_sources),
        labels: BTreeMap::new(),
        taints: Vec::new(),
    })
}

fn control_plane(adapt: &mut Adapt<'_>, spec: &ControlPlaneSpec, has_workers: bool) -> Option<NodePool> {
    let taints = match &spec.taints {
        Some(listed) => taints(adapt, listed),
        None if has_workers => {
            let key = LabelKey(CONTROL_PLANE_ROLE.to_owned());
            vec![Taint { key, value: LabelValue::default(), effect: Effect::NoSchedule }]
        }
        None => Vec::new(),
    };
    let pool = pool(adapt, NodeRole::ControlPlane, &spec.provider, &spec.pool, spec.nodes.as_ref())?;
    let place = spec.nodes.as_ref().map_or(&spec.pool.place, |nodes| &nodes.place);
    if ![1, 3, 5].contains(&pool.nodes) {
        adapt.mistake(place, format!("a control plane cannot have {} nodes", pool.nodes), "set `nodes` to 1, 3 or 5");
    } else if pool.nodes > 1 && spec.endpoint.is_none() && adapt.is_whole() {
        let message = format!("{} control planes need one address in front of them", pool.nodes);
        adapt.mistake(place, message, "set `endpoint`, or `nodes: 1`");
    }
    Some(NodePool { labels: labels(&spec.labels), taints, ..pool })
}

fn labels(listed: &BTreeMap<LabelKey, LabelValue>) -> BTreeMap<String, String> {
    listed.iter().map(|(key, value)| (key.0.clone(), value.0.clone())).collect()
}

fn taints(adapt: &mut Adapt<'_>, listed: &[At<Taint>]) -> Vec<Taint> {
    let mut keys = BTreeSet::new();
    for taint in listed.iter().filter(|taint| !keys.insert((&taint.key, taint.effect))) {
        adapt.mistake(&taint.place, format!("the taint {}:{} is listed twice", taint.key.0, taint.effect), "drop one");
    }
    listed.iter().map(|taint| taint.value.clone()).collect()
}

fn api_endpoint(
    adapt: &mut Adapt<'_>,
    control: &ControlPlaneSpec,
    endpoint: &At<ScalarOr<Name, OutsideEndpointSpec>>,
) -> Option<ApiEndpoint> {
    match &endpoint.value {
        ScalarOr::Scalar(name) => {
            let offered = adapt.offer(&control.provider)?.endpoints;
            if offered.get(name).is_some_and(|found| !found.backend_pools.iter().eq([&control.pool.value])) {
                let message = format!("the endpoint `{name}` does not lead to the pool `{}` alone", control.pool);
                adapt.mistake(&endpoint.place, message, "correct its `backend.pools`");
            }
            if !offered.contains_key(name) {
                let known = offered.keys().map(Name::as_str);
                adapt.report(Mistake::unknown(&endpoint.place, "endpoint", name.as_str(), known));
            }
            Some(ApiEndpoint::Provided(name.clone()))
        }
        ScalarOr::Full(outside) => {
            let address = outside.address.to_lowercase();
            if !is_host(&address) {
                let message = format!("{address:?} is neither an address nor a DNS name");
                adapt.mistake(&outside.address.place, message, "write it without a scheme or a port");
            }
            Some(ApiEndpoint::Outside { address, port: outside.port.get() })
        }
    }
}

/// Refuses the settings that Orbiter decides, or relies on.
fn check_settings(adapt: &mut Adapt<'_>, spec: &Spec, kube_proxy: &At<Settings>) {
    const KUBEADM: &[&str] = &[
        "/kubernetesVersion",
        "/controlPlaneEndpoint",
        "/networking",
        "/certificatesDir",
        "/imageRepository",
        "/caCertificateValidityPeriod",
        "/etcd/external",
        "/etcd/local/dataDir",
        "/etcd/local/imageTag",
        "/etcd/local/imageRepository",
        "/dns/imageTag",
        "/dns/imageRepository",
    ];
    let reserved: [(&At<Settings>, &[&str]); 4] = [
        (&spec.kubeadm, KUBEADM),
        (&spec.kubelet, RESERVED_OF_KUBELET),
        (kube_proxy, &["/clusterCIDR"]),
        (&spec.containerd, &["/version", "/grpc/address"]),
    ];
    for (settings, pointers) in reserved {
        refuse_reserved(adapt, settings, pointers);
    }
    let containerd = Value::Object(spec.containerd.value.clone());
    if !spec.registries.is_empty() && containerd.pointer("/plugins/io.containerd.grpc.v1.cri/registry").is_some() {
        let message = "`registries` decides containerd's `registry`";
        adapt.mistake(&spec.containerd.place, message, "move these settings there");
    }
    if let Err(error) = super::settings::toml(&spec.containerd) {
        adapt.mistake(&spec.containerd.place, format!("this cannot be written as TOML: {error}"), "correct the value");
    }
}

fn refuse_reserved(adapt: &mut Adapt<'_>, settings: &At<Settings>, pointers: &[&str]) {
    let value = Value::Object(settings.value.clone());
    for pointer in pointers.iter().chain(&["/apiVersion", "/kind"]).filter(|pointer| value.pointer(pointer).is_some()) {
        let message = format!("`{}` is decided by Orbiter", pointer[1..].replace('/', "."));
        adapt.mistake(&settings.place, message, "remove it");
    }
}

fn pool_kubelets(adapt: &mut Adapt<'_>, spec: &Spec) -> BTreeMap<String, Settings> {
    let control = &spec.control_plane;
    let workers = spec.workers.iter().map(|workers| (&workers.provider, &workers.pool, &workers.kubelet));
    let mut by_pool = BTreeMap::new();
    for (provider, pool, settings) in workers.chain([(&control.provider, &control.pool, &control.kubelet)]) {
        refuse_reserved(adapt, settings, RESERVED_OF_KUBELET);
        super::known_keys::check(adapt, spec.version, settings, &At::default());
        if has_own_certificate(settings) {
            let message = "the API server verifies the certificates of all kubelets alike";
            adapt.mistake(
                &settings.place,
                message,
                "move the keys about serving certificates to the cluster's `kubelet`",
            );
        }
        if !settings.is_empty() {
            let reference = PoolRef { provider: provider.value.clone(), pool: pool.value.clone() };
            by_pool.insert(reference.to_string(), settings.value.clone());
        }
    }
    by_pool
}
