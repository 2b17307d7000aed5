//! What an object asks of its namespace's quota: at rest, and while it changes.

use serde_json::Value;

use super::pod::PodDefaults;
use super::{Amounts, canonical, nodes};
use crate::object::health::{has_job_ended, has_pod_ended};
use crate::object::{CLAIM, Json, Quantity, pod_spec};

/// What the count depends on, beside the object.
pub struct DemandContext<'a> {
    pub defaults: PodDefaults,
    pub nodes: &'a [Value],
}

impl DemandContext<'_> {
    /// `replicas` stands in where the object leaves the number to an autoscaler.
    pub fn steady(&self, kind: &str, body: &Value, replicas: Option<u64>) -> Amounts {
        let count = self.pods(kind, body, replicas);
        let claims = if kind == "StatefulSet.apps" { body["spec"]["volumeClaimTemplates"].items() } else { &[] };
        let claims = claims.iter().fold(Amounts::default(), |sum, claim| sum.plus(&of_itself(CLAIM, claim)));
        let each = pod_spec(kind, body).map(|spec| self.defaults.charge(spec)).unwrap_or_default().plus(&claims);
        each.times(count).plus(&of_itself(kind, body))
    }

    /// What comes on top of `steady` for a while: the surge if the pods are replaced, and a CronJob's overlapping run.
    pub fn extra(&self, kind: &str, body: &Value, replicas: Option<u64>, replaces_pods: bool) -> Amounts {
        let (spec, count) = (&body["spec"], self.pods(kind, body, replicas));
        let more = match kind {
            "CronJob.batch" if matches!(spec["concurrencyPolicy"].text(), "" | "Allow") => count,
            "Deployment.apps" if replaces_pods && spec["strategy"]["type"] != "Recreate" => {
                surge(&spec["strategy"], count).unwrap_or(count.div_ceil(4))
            }
            "DaemonSet.apps" if replaces_pods => surge(&spec["updateStrategy"], count).unwrap_or(0),
            _ => 0,
        };
        pod_spec(kind, body).map(|spec| self.defaults.charge(spec).times(more.min(count))).unwrap_or_default()
    }

    fn pods(&self, kind: &str, body: &Value, replicas: Option<u64>) -> u64 {
        let spec = &body["spec"];
        let parallel =
            |job: &Value| job["parallelism"].as_u64().unwrap_or(1).min(job["completions"].as_u64().unwrap_or(u64::MAX));
        match kind {
            "Pod" => u64::from(!has_pod_ended(body)),
            "Job.batch" | "CronJob.batch" if spec["suspend"] == true => 0,
            "Job.batch" if has_job_ended(body) => 0,
            "Job.batch" => parallel(spec),
            "CronJob.batch" => parallel(&spec["jobTemplate"]["spec"]),
            "DaemonSet.apps" => {
                self.nodes.iter().filter(|node| nodes::is_eligible(&spec["template"]["spec"], node)).count() as u64
            }
            _ => spec["replicas"].as_u64().or(replicas).unwrap_or(1),
        }
    }
}

/// Quantities that the server would refuse or misread, each worded "cause; next step".
pub fn faults(kind: &str, body: &Value) -> Vec<String> {
    let spec = &body["spec"];
    let maps = match kind {
        "ResourceQuota" => vec![&spec["hard"]],
        "LimitRange" => spec["limits"].items().iter().flat_map(|rule| rule.pairs().map(|(_, map)| map)).collect(),
        "PersistentVolumeClaim" => vec![&spec["resources"]["requests"]],
        "StatefulSet.apps" => {
            spec["volumeClaimTemplates"].items().iter().map(|it| &it["spec"]["resources"]["requests"]).collect()
        }
        "RuntimeClass.node.k8s.io" => vec![&body["overhead"]["podFixed"]],
        _ => Vec::new(),
    };
    let entries = maps.into_iter().flat_map(Json::pairs).filter(|(_, value)| !value.is_null());
    let unread = entries.filter_map(|(name, value)| Some(format!("{name}: {}", Quantity::from_json(value).err()?)));
    unread.chain(pod_spec(kind, body).map(super::pod::faults).unwrap_or_default()).collect()
}

fn surge(strategy: &Value, pods: u64) -> Option<u64> {
    let most = &strategy["rollingUpdate"]["maxSurge"];
    most.as_u64().or_else(|| Some(pods.saturating_mul(most.text().strip_suffix('%')?.parse().ok()?).div_ceil(100)))
}

/// The object's count, and its storage or node ports.
fn of_itself(kind: &str, body: &Value) -> Amounts {
    let (spec, one) = (&body["spec"], Quantity::count(1));
    let mut charges = vec![(canonical(&format!("count/{}", plural(kind))).unwrap_or_default(), one)];
    match kind {
        "Pod" => charges.clear(),
        "PersistentVolumeClaim" => {
            let storage = Amounts::read(&spec["resources"]["requests"]).get("storage");
            charges.push(("requests.storage".to_owned(), storage));
            if let Some(class) = spec["storageClassName"].as_str() {
                let of_class =
                    |(name, amount): &(String, _)| (format!("{class}.storageclass.storage.k8s.io/{name}"), *amount);
                charges.extend(charges.iter().map(of_class).collect::<Vec<_>>());
            }
        }
        "Service" if matches!(spec["type"].text(), "NodePort" | "LoadBalancer") => {
            let has_port = |port: &&Value| spec["allocateLoadBalancerNodePorts"] != false || port["nodePort"].is_u64();
            let ports = spec["ports"].items().iter().filter(has_port).count();
            charges.push(("services.nodeports".to_owned(), Quantity::count(ports as u64)));
            if spec["type"] == "LoadBalancer" {
                charges.push(("services.loadbalancers".to_owned(), one));
            }
        }
        _ => {}
    }
    Amounts(charges.into_iter().collect())
}

/// The plural by the rule of Kubernetes' own kinds, which works offline: `networkpolicies.networking.k8s.io`.
fn plural(kind: &str) -> String {
    let (name, group) = kind.split_at(kind.find('.').unwrap_or(kind.len()));
    let name = name.to_lowercase();
    match name.strip_suffix('y').filter(|stem| !stem.ends_with(['a', 'e', 'o', 'u'])) {
        Some(stem) => format!("{stem}ies{group}"),
        None if name == "endpoints" => name + group,
        None if name.ends_with(['s', 'x']) => format!("{name}es{group}"),
        None => format!("{name}s{group}"),
    }
}
