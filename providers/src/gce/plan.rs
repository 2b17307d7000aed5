//! The resources that meet the needs. An endpoint is a forwarding rule of a proxy network load balancer: a passthrough
//! one could not change the port, and would hand a back end's own connections back to it.

use super::*;
use crate::cloud::{Listener, References, digest};

/// The source ranges of Google's proxies and health checks.
const FRONT_ENDS: [&str; 2] = ["35.191.0.0/16", "130.211.0.0/22"];
const RANGES_PER_RULE: usize = 10;
const LAST_PRIORITY: i32 = i32::MAX;
/// Kubernetes watches and log streams can be idle for long.
const IDLE_SECONDS: u32 = 3600;
/// By default, the connections of a detached endpoint are cut at once.
const DRAIN_SECONDS: u32 = 60;

pub fn lay_out(gce: &Gce, scope: &TagScope, needs: &CloudNeeds, layout: &mut Layout<'_>) {
    if gce.region.existing.is_none() {
        lay_out_network(gce, layout);
    }
    let mut admit = |name: String, allowed: Value, sources: Value, tags: Vec<String>| {
        layout.add(FIREWALL.key(name), |refs| {
            let network = gce.existing_network().unwrap_or_else(|| refs.id(&NETWORK.key(MAIN)));
            json!({"network": network, "allowed": [allowed], "sourceRanges": sources, "targetTags": tags})
        });
    };
    for rule in &needs.rules {
        let allowed = rule.ports.map_or_else(|| json!({"IPProtocol": "all"}), ports);
        admit(rule.name(), allowed, json!([rule.source]), vec![pool_tag(scope, &rule.pool)]);
    }
    for Listener { backend, backend_port, backend_pools, .. } in &needs.listeners {
        let tags = backend_pools.iter().map(|pool| pool_tag(scope, pool)).collect();
        admit(backend.clone(), ports(("tcp", *backend_port, *backend_port)), json!(FRONT_ENDS), tags);
    }
    for listener in &needs.listeners {
        lay_out_listener(gce, needs, listener, layout);
    }
}

fn ports((protocol, first, last): (&str, u16, u16)) -> Value {
    json!({"IPProtocol": protocol, "ports": [if first == last { first.to_string() } else { format!("{first}-{last}") }]})
}

/// A digest of the ranges. All rules but the last one allow traffic, so their order does not matter.
fn priority_of(ranges: &Value) -> i32 {
    i32::from_str_radix(&digest(&ranges.to_string())[..7], 16).unwrap_or_default()
}

fn lay_out_network(gce: &Gce, layout: &mut Layout<'_>) {
    let network = layout.add(NETWORK.key(MAIN), |_| json!({"autoCreateSubnetworks": false}));
    layout.add(SUBNET.key(MAIN), |refs| json!({"network": refs.id(&network), "ipCidrRange": gce.region.cidr}));
    if gce.region.is_private {
        let address = layout.add(NAT_ADDRESS.key("nat"), |_| json!({}));
        layout.add(ROUTER.key("nat"), |refs| {
            let nat = json!({
                "name": "nat",
                "natIpAllocateOption": "MANUAL_ONLY",
                "natIps": [refs.id(&address)],
                "sourceSubnetworkIpRangesToNat": "ALL_SUBNETWORKS_ALL_IP_RANGES",
                // Otherwise all pods of a node share 64 connections to any one destination.
                "enableDynamicPortAllocation": true,
                "enableEndpointIndependentMapping": false,
                "minPortsPerVm": 64,
            });
            json!({"network": refs.id(&network), "nats": [nat]})
        });
    }
}

fn lay_out_listener(gce: &Gce, needs: &CloudNeeds, listener: &Listener, layout: &mut Layout<'_>) {
    let backend = &listener.backend;
    let header = if listener.proxy_protocol { "PROXY_V1" } else { "NONE" };
    let check = layout.add(CHECK.key(backend), |_| {
        let protocol = listener.check.protocol.to_string();
        let mut details = json!({"portSpecification": "USE_SERVING_PORT", "proxyHeader": header});
        if let Some(path) = listener.check.path() {
            details["requestPath"] = path.into();
        }
        json!({"type": protocol.to_uppercase(), format!("{protocol}HealthCheck"): details})
    });
    let group_in = |zone: &String| GROUP.key(format!("{backend}/{zone}"));
    for zone in &needs.zones {
        layout.add(group_in(zone), |refs| {
            let network = gce.existing_network().unwrap_or_else(|| refs.id(&NETWORK.key(MAIN)));
            let subnet = gce.existing_subnet(zone).unwrap_or_else(|| refs.id(&SUBNET.key(MAIN)));
            json!({"networkEndpointType": "GCE_VM_IP_PORT", "network": network, "subnetwork": subnet})
        });
    }
    let mut before_traffic = Vec::new();
    // The endpoints in a zone that does not answer are unknown.
    for (server, _) in listener.members.iter().filter(|(server, _)| !needs.unreachable_zones.contains(&server.zone)) {
        before_traffic.push(layout.add(MEMBER.key(format!("{backend}/{}", server.handle)), |refs| {
            let endpoint = json!({"instance": server.handle, "port": listener.backend_port});
            json!({"on": refs.id(&group_in(&server.zone)), "networkEndpoints": [endpoint]})
        }));
    }
    let service = layout.add(SERVICE.key(backend), |refs| {
        let group = |zone| json!({"group": refs.id(&group_in(zone)), "balancingMode": "CONNECTION", "maxConnectionsPerEndpoint": 100_000});
        let backends: Vec<_> = needs.zones.iter().map(group).collect();
        json!({
            "loadBalancingScheme": "EXTERNAL",
            "protocol": "TCP",
            "timeoutSec": IDLE_SECONDS,
            "connectionDraining": {"drainingTimeoutSec": DRAIN_SECONDS},
            "backends": backends,
            "healthChecks": [refs.id(&check)],
        })
    });
    if let Some(allow) = &listener.allow {
        let rule = |priority, action, ranges: Value| {
            let from = json!({"versionedExpr": "SRC_IPS_V1", "config": {"srcIpRanges": ranges}});
            json!({"priority": priority, "action": action, "match": from})
        };
        let admitted = allow.chunks(RANGES_PER_RULE).map(|it| rule(priority_of(&json!(it)), "allow", json!(it)));
        let rules: Value = admitted.chain([rule(LAST_PRIORITY, "deny(403)", json!(["*"]))]).collect();
        let policy = layout.add(POLICY.key(&listener.name), |_| json!({"rules": rules}));
        let guard = |refs: &mut References<'_>| json!({"on": refs.id(&service), "securityPolicy": refs.id(&policy)});
        before_traffic.push(layout.add(GUARD.key(backend), guard));
    }
    let proxy = layout.add(PROXY.key(backend), |refs| json!({"service": refs.id(&service), "proxyHeader": header}));
    let address = layout.add(ADDRESS.key(&listener.address), |_| json!({}));
    layout.add(FORWARD.key(&listener.name), |refs| {
        refs.after_all(&before_traffic);
        json!({
            "loadBalancingScheme": "EXTERNAL",
            "IPProtocol": "TCP",
            "IPAddress": refs.id(&address),
            "portRange": listener.port.to_string(),
            "target": refs.id(&proxy),
        })
    });
}
