//! What a cluster's nodes run because they are on a cloud: a rule that keeps pods from the metadata service, and a
//! proxy that takes their traffic to the API over the private network.
//!
//! The API keeps its one public endpoint in every certificate and kubeconfig. Each node redirects its own connections
//! to that endpoint to an HAProxy on loopback, which knows the control planes' private addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use minijinja::value::Serde;
use orbiter_engine::kind::ProviderInput;
use orbiter_engine::model::{
    BALANCER_MEMBERS, DesiredFile, DesiredHost, DesiredService, FactsRequest, OpenPort, PoolDemand, PoolNeed,
};
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::secret::Content;
use serde::Serialize;
use serde_json::json;

use super::observed::ObservedCloud;

const METADATA_SERVICE: &str = "orbiter-metadata";
const METADATA_UNIT: &str = "/etc/systemd/system/orbiter-metadata.service";
const PROXY_SERVICE: &str = "orbiter-api-proxy";
const PROXY_UNIT: &str = "/etc/systemd/system/orbiter-api-proxy.service";
const PROXY_CONFIG: &str = "/etc/orbiter/api-proxy/haproxy.cfg";
const REDIRECT_SCRIPT: &str = "/etc/orbiter/api-proxy/redirect.sh";
const REDIRECTS: &str = "/etc/orbiter/api-proxy/redirects";
const FIRST_PROXY_PORT: u16 = 16443;
const IPTABLES: &str = "iptables";
const HAPROXY: &str = "haproxy";

/// One cluster's API.
#[derive(Serialize)]
struct ApiRedirect {
    /// An IP address, or a DNS name.
    host: String,
    is_name: bool,
    port: u16,
    proxy_port: u16,
    backend_port: u16,
    control_planes: BTreeMap<Name, Ipv4Addr>,
}

pub fn facts_request() -> FactsRequest {
    FactsRequest {
        packages: [IPTABLES, HAPROXY].map(str::to_owned).into(),
        files: [BALANCER_MEMBERS.to_owned()].into(),
        unread_files: [METADATA_UNIT, PROXY_UNIT, PROXY_CONFIG, REDIRECT_SCRIPT, REDIRECTS].map(str::to_owned).into(),
        services: [METADATA_SERVICE, PROXY_SERVICE].map(str::to_owned).into(),
        ..FactsRequest::default()
    }
}

/// The port of the API servers, if the pool is that of a control plane.
pub fn api_port(need: &PoolNeed) -> Option<u16> {
    need.openings.iter().find_map(|it| if let OpenPort::Ports { first, .. } = it { Some(*first) } else { None })
}

impl ObservedCloud {
    pub(super) fn desired_on_nodes(
        &self,
        input: &ProviderInput<'_>,
    ) -> BTreeMap<TreePath, BTreeMap<Name, DesiredHost>> {
        let is_clustered = |pool| input.demands.get(pool).is_some_and(|demand| *demand != PoolDemand::Free);
        let nodes: Vec<_> = self.live().filter(|it| is_clustered(&it.tags.pool)).map(|it| &it.tags.name).collect();
        let on_all = |desired: DesiredHost| nodes.iter().map(|&name| (name.clone(), desired.clone())).collect();
        let mut by_child = BTreeMap::from([(self.cloud().path.child("metadata"), on_all(metadata_rule()))]);
        if let Some(proxy) = self.api_routes(input).and_then(|routes| api_proxy(&routes)) {
            by_child.insert(self.cloud().path.child("apiProxy"), on_all(proxy));
        }
        by_child
    }

    /// Returns `None` while a cluster or its address is unknown. The proxies then stay as they are.
    fn api_routes(&self, input: &ProviderInput<'_>) -> Option<Vec<ApiRedirect>> {
        let (mut routes, endpoints) = (Vec::new(), self.endpoints());
        for (pool, demand) in input.demands {
            let need = match demand {
                PoolDemand::Cluster(need) => need,
                PoolDemand::Frozen => return None,
                PoolDemand::Free => continue,
            };
            let Some(backend_port) = api_port(need) else { continue };
            let mut own =
                endpoints.values().filter(|it| it.backend_pools.contains(pool) && it.backend_port == backend_port);
            // The tree may have moved the endpoint that the cluster was made with, which is refused.
            let is_own =
                |address: &String| self.listing.resources.values().any(|it| it.address.as_ref() == Some(address));
            let endpoint = match &need.api_endpoint {
                Some(recorded) => Some(recorded).filter(|recorded| is_own(&recorded.address)),
                None => own.next(),
            };
            let Some(endpoint) = endpoint else { continue };
            let serving = self.live().filter(|it| it.tags.pool == *pool && self.is_offered(it));
            let serving =
                serving.filter(|it| !need.withdrawn.contains(&it.tags.name) && !need.released.contains(&it.tags.name));
            routes.push(ApiRedirect {
                host: endpoint.address.clone(),
                is_name: endpoint.address.parse::<Ipv4Addr>().is_err(),
                port: endpoint.port,
                proxy_port: FIRST_PROXY_PORT + u16::try_from(routes.len()).ok()?,
                backend_port,
                control_planes: serving.filter_map(|it| Some((it.tags.name.clone(), it.private_address?))).collect(),
            });
        }
        // The address comes from the cloud's reply, and goes into files that root reads.
        let is_plain = |host: &str| host.chars().all(|c| c.is_ascii_alphanumeric() || c == '.' || c == '-');
        routes.iter().all(|route| is_plain(&route.host)).then_some(routes)
    }
}

fn file(path: &str, text: &str) -> (String, DesiredFile) {
    (path.to_owned(), DesiredFile::new(Content::plain(text)))
}

fn metadata_rule() -> DesiredHost {
    DesiredHost {
        packages: [(IPTABLES.to_owned(), None)].into(),
        files: [file(METADATA_UNIT, include_str!("metadata.service"))].into(),
        services: [(METADATA_SERVICE.to_owned(), DesiredService::default())].into(),
        ..DesiredHost::default()
    }
}

fn api_proxy(routes: &[ApiRedirect]) -> Option<DesiredHost> {
    if routes.is_empty() {
        return Some(DesiredHost::default());
    }
    let values = json!({"routes": routes});
    let config = minijinja::Environment::new().render_str(include_str!("haproxy.cfg.j2"), Serde(&values)).ok()?;
    // A name gets a loopback address of its own in /etc/hosts, since its real addresses change.
    let redirect = |route: &ApiRedirect| {
        let ApiRedirect { host, port, proxy_port, .. } = route;
        let number = routes.iter().position(|other| other.host == *host).unwrap_or(0) + 1;
        if route.is_name {
            format!("127.0.64.{number} {port} {proxy_port} {host}\n")
        } else {
            format!("{host} {port} {proxy_port}\n")
        }
    };
    // A cluster removes a control plane only once no host lists it here.
    let backends = routes.iter().flat_map(|route| &route.control_planes);
    let members: BTreeSet<_> = backends.map(|(name, address)| format!("backend {name} {address}\n")).collect();
    let files = [
        file(PROXY_UNIT, include_str!("api-proxy.service")),
        file(PROXY_CONFIG, &config),
        file(REDIRECT_SCRIPT, include_str!("redirect.sh")),
        file(REDIRECTS, &routes.iter().map(redirect).collect::<String>()),
        file(BALANCER_MEMBERS, &members.into_iter().collect::<String>()),
    ];
    let reload_on = [PROXY_CONFIG, REDIRECT_SCRIPT, REDIRECTS, BALANCER_MEMBERS].map(str::to_owned).into();
    let service = DesiredService { reload_on, graceful: true, ..DesiredService::default() };
    Some(DesiredHost {
        packages: [IPTABLES, HAPROXY].map(|name| (name.to_owned(), None)).into(),
        files: files.into(),
        services: [(PROXY_SERVICE.to_owned(), service)].into(),
        ..DesiredHost::default()
    })
}
