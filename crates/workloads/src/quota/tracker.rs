//! Whether a change fits the quota of its namespace, beside what really runs there.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::Amounts;
use super::check::{NamespaceRules, QuotaPolicies, UNSET_ADVICE, add, desired_policies, sum};
use super::pod::PodDefaults;
use crate::object::health::has_pod_ended;
use crate::object::{Json, Object, ObjectKey, ObjectRole};

/// What the cluster holds that bears on quotas.
#[derive(Default)]
pub struct QuotaState {
    /// ResourceQuotas, LimitRanges and RuntimeClasses.
    pub policies: BTreeMap<ObjectKey, Value>,
    /// By namespace, where there is a quota.
    pub pods: BTreeMap<String, Vec<Value>>,
    pub nodes: Vec<Value>,
}

/// One object of the tree.
#[derive(Clone)]
pub struct QuotaClaim<'a> {
    pub workload: &'a str,
    pub object: &'a Object,
    pub live: Option<&'a Value>,
    /// Whether it is yet to be applied.
    pub changes: bool,
    /// Whether applying it replaces its pods.
    pub replaces_pods: bool,
}

/// Admits workloads one by one and reserves their demand, so that those of one round cannot overrun a quota together.
#[derive(Clone)]
pub struct QuotaTracker<'a> {
    state: &'a QuotaState,
    claims: Vec<QuotaClaim<'a>>,
    policies: QuotaPolicies<'a>,
    admitted: BTreeSet<&'a str>,
}

/// What a workload takes in one namespace.
#[derive(Default)]
struct Totals {
    /// The demand of the live specs.
    before: Amounts,
    after: Amounts,
    peak: Amounts,
}

impl<'a> QuotaTracker<'a> {
    pub fn new(state: &'a QuotaState, claims: Vec<QuotaClaim<'a>>) -> Self {
        let mut policies: QuotaPolicies<'a> = state.policies.iter().collect();
        policies.extend(desired_policies(claims.iter().filter(|claim| claim.changes).map(|claim| claim.object)));
        Self { state, claims, policies, admitted: BTreeSet::new() }
    }

    /// The error says what does not fit, and what to do.
    pub fn check(&self, workload: &str) -> Result<(), String> {
        let changing = || self.claims.iter().filter(|claim| claim.workload == workload && claim.changes);
        for namespace in changing().map(|claim| claim.object.key.namespace.as_str()).collect::<BTreeSet<_>>() {
            let Some(rules) = NamespaceRules::of(namespace, &self.policies, &self.state.nodes) else { continue };
            let new_pods = changing().filter(|claim| {
                claim.object.key.namespace == namespace && (claim.replaces_pods || claim.live.is_none())
            });
            if let Some(cause) = new_pods.filter_map(|claim| rules.refusal(claim.object)).next() {
                return Err(format!("{cause}; {UNSET_ADVICE}"));
            }
            if let Some(table) = self.overrun(workload, namespace, &rules) {
                let advice = "ask for less, raise the quota, or lower the rollout's surge";
                return Err(format!("it does not fit the quota of the namespace {namespace}; {advice}\n{table}"));
            }
        }
        Ok(())
    }

    /// The tracker as it would be if `objects` were applied in place of those that have their keys.
    pub fn supposing(&self, objects: &'a [Object]) -> Self {
        let mut this = self.clone();
        for claim in &mut this.claims {
            if let Some(object) = objects.iter().find(|object| object.key == claim.object.key) {
                let has_other_pods = object.body["spec"]["template"] != claim.object.body["spec"]["template"];
                claim.replaces_pods |= has_other_pods && claim.live.is_some();
                (claim.object, claim.changes) = (object, true);
            }
        }
        this
    }

    pub fn reserve(&mut self, workload: &'a str) {
        self.admitted.insert(workload);
    }

    fn overrun(&self, workload: &str, namespace: &str, rules: &NamespaceRules<'_>) -> Option<String> {
        let mut held = self.held(namespace);
        let in_pods = sum(held.values());
        let is_quota = |key: &ObjectKey| key.kind == "ResourceQuota" && key.namespace == namespace;
        let used = self.state.policies.iter().filter(|(key, _)| is_quota(key)).map(|(_, it)| &it["status"]["used"]);
        let reported = used.fold(Amounts::default(), |all, used| all.max(&Amounts::read_quota(used)));
        let (mut shares, mut own, mut stored) = (BTreeMap::new(), Totals::default(), Amounts::default());
        let mut hooks = BTreeMap::new();
        for claim in self.claims.iter().filter(|claim| claim.object.key.namespace == namespace) {
            let (kind, body) = (&claim.object.key.kind, &*claim.object.body);
            let before = claim.live.map(|live| rules.demand.steady(kind, live, None)).unwrap_or_default();
            let holds = held.remove(&claim.object.key).unwrap_or_default();
            stored = stored.plus(&before);
            if !claim.changes || claim.workload != workload && !self.admitted.contains(claim.workload) {
                add(&mut shares, claim.workload, &holds.max(&before));
                continue;
            }
            let replicas = claim.live.and_then(|live| live["spec"]["replicas"].as_u64());
            let after = rules.demand.steady(kind, body, replicas);
            let peak = rules.demand.extra(kind, body, replicas, claim.replaces_pods).plus(&after);
            if claim.object.role == ObjectRole::Hook {
                // Helm runs them one at a time.
                let largest: &mut Amounts = hooks.entry(claim.workload).or_default();
                *largest = peak.max(largest);
                continue;
            }
            add(&mut shares, claim.workload, &peak);
            if claim.workload == workload {
                own.before = own.before.plus(&before);
                own.after = own.after.plus(&after);
                own.peak = own.peak.plus(&peak);
            }
        }
        hooks.iter().for_each(|(workload, largest)| add(&mut shares, workload, largest));
        own.peak = own.peak.plus(&hooks.remove(workload).unwrap_or_default());
        // Pods are counted from the list, since the quota's status lags. For other objects there is only the status.
        let mut others = sum(held.values());
        for (name, amount) in reported.0.iter().filter(|(name, _)| !is_of_pods(name)) {
            others = others.plus(&Amounts::one(name, amount.minus(stored.get(name))));
        }
        let needed = sum(shares.values()).plus(&others);
        shares.insert("(others)", others);

        let shrinks = |name: &str| own.after.get(name) < own.before.get(name);
        let grows = |name: &str| own.after.get(name) > own.before.get(name);
        let only_shrinks =
            rules.hard.0.keys().any(|name| shrinks(name)) && !rules.hard.0.keys().any(|name| grows(name));
        let is_over = |name: &str| !only_shrinks && !shrinks(name) && own.peak.get(name) > own.before.get(name);
        rules.table(&in_pods.or(&reported).or(&rules.hard.times(0)), &needed, &shares, is_over)
    }

    /// What the running pods are charged, by the object that made them.
    fn held(&self, namespace: &str) -> BTreeMap<ObjectKey, Amounts> {
        let desired: BTreeSet<_> = self.claims.iter().map(|claim| &claim.object.key).collect();
        let mut held = BTreeMap::<ObjectKey, Amounts>::new();
        for pod in self.state.pods.get(namespace).into_iter().flatten().filter(|pod| !has_pod_ended(pod)) {
            let maker = makers(pod).into_iter().find(|key| desired.contains(key));
            let amounts = held.entry(maker.unwrap_or_else(|| ObjectKey::listed("Pod", pod))).or_default();
            *amounts = PodDefaults::default().charge(&pod["spec"]).plus(amounts);
        }
        held
    }
}

fn is_of_pods(resource: &str) -> bool {
    resource == "pods"
        || resource.starts_with("limits.")
        || resource.starts_with("requests.") && resource != "requests.storage"
}

/// A pod's controller, and that one's own, whose name is the controller's up to the last `-`.
fn makers(pod: &Value) -> Vec<ObjectKey> {
    let namespace = pod["metadata"]["namespace"].text();
    let owners = pod["metadata"]["ownerReferences"].items().iter().filter(|owner| owner["controller"] == true);
    let lineage = |owner: &Value| {
        let key = ObjectKey::new(&crate::object::kind_of(owner), namespace, owner["name"].text());
        let parent = match (key.kind.as_str(), key.name.rsplit_once('-')) {
            ("ReplicaSet.apps", Some((name, _))) => Some(ObjectKey::new("Deployment.apps", namespace, name)),
            ("Job.batch", Some((name, _))) => Some(ObjectKey::new("CronJob.batch", namespace, name)),
            _ => None,
        };
        std::iter::once(key).chain(parent)
    };
    owners.flat_map(lineage).collect()
}
