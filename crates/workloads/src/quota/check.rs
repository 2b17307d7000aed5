//! The quota rules of a namespace, and whether the workloads of a tree fit them, judged from the tree alone.

use std::collections::BTreeMap;

use orbiter_engine::mistake::Mistake;
use orbiter_engine::words::table;
use serde_json::Value;

use super::Amounts;
use super::demand::DemandContext;
use super::pod::PodDefaults;
use crate::object::{HOOK, Json, Object, ObjectKey, ObjectRole, Quantity, pod_spec};

const RUNTIME_CLASS: &str = "RuntimeClass.node.k8s.io";
/// The kinds that bear on a quota.
pub const POLICY_KINDS: [&str; 3] = ["ResourceQuota", "LimitRange", RUNTIME_CLASS];
pub(super) const UNSET_ADVICE: &str = "set it, or give the Workspace `defaultRequests`";

/// The rules of one namespace.
pub(super) struct NamespaceRules<'a> {
    pub(super) hard: Amounts,
    pub(super) demand: DemandContext<'a>,
}

pub(super) type QuotaPolicies<'a> = BTreeMap<&'a ObjectKey, &'a Value>;

fn of_kind<'a>(policies: &QuotaPolicies<'a>, kind: &str, namespace: &str) -> impl Iterator<Item = &'a Value> {
    let found = policies.iter().filter(move |(key, _)| key.kind == kind && key.namespace == namespace);
    // A quota with scopes covers only some pods.
    let is_unscoped = |it: &&Value| it["spec"]["scopes"].items().is_empty() && it["spec"]["scopeSelector"].is_null();
    found.map(|(_, body)| *body).filter(is_unscoped)
}

impl<'a> NamespaceRules<'a> {
    pub(super) fn of(namespace: &str, policies: &QuotaPolicies<'_>, nodes: &'a [Value]) -> Option<Self> {
        let limits =
            of_kind(policies, "ResourceQuota", namespace).map(|quota| Amounts::read_quota(&quota["spec"]["hard"]));
        let hard = limits.reduce(|all, one| all.merged(&one, Ord::min))?;
        let defaults =
            PodDefaults::new(of_kind(policies, "LimitRange", namespace), of_kind(policies, RUNTIME_CLASS, ""));
        Some(Self { hard, demand: DemandContext { defaults, nodes } })
    }

    pub(super) fn refusal(&self, object: &Object) -> Option<String> {
        let cause = self.demand.defaults.refusal(pod_spec(&object.key.kind, &object.body)?, &self.hard)?;
        Some(format!("the quota would refuse the pods of {}: {cause}", object.key))
    }

    /// A row for each resource that `is_over`. `shares` are what each workload asks for.
    pub(super) fn table(
        &self,
        used: &Amounts,
        needed: &Amounts,
        shares: &BTreeMap<&str, Amounts>,
        is_over: impl Fn(&str) -> bool,
    ) -> Option<String> {
        let mut rows = vec![["resource", "used", "needed", "limit", "largest"].map(str::to_owned)];
        for (name, hard) in self.hard.0.iter().filter(|(name, hard)| needed.get(name) > **hard && is_over(name)) {
            let mut askers: Vec<_> = shares.iter().map(|(workload, share)| (share.get(name), workload)).collect();
            askers.retain(|(amount, _)| *amount > Quantity::ZERO);
            askers.sort_by_key(|(amount, _)| std::cmp::Reverse(*amount));
            let largest: Vec<_> =
                askers.iter().take(3).map(|(amount, who)| format!("{who} {}", amount.show(name))).collect();
            let used = used.0.get(name).map_or("-".to_owned(), |used| used.show(name));
            rows.push([name.clone(), used, needed.get(name).show(name), hard.show(name), largest.join(", ")]);
        }
        (rows.len() > 1).then(|| table("  ", &rows))
    }
}

pub(super) fn desired_policies<'a>(objects: impl Iterator<Item = &'a Object>) -> QuotaPolicies<'a> {
    let policies = objects.filter(|object| POLICY_KINDS.contains(&object.key.kind.as_str()));
    policies.map(|object| (&object.key, &*object.body)).collect()
}

pub(super) fn add<'a>(shares: &mut BTreeMap<&'a str, Amounts>, workload: &'a str, amounts: &Amounts) {
    let share = shares.entry(workload).or_default();
    *share = std::mem::take(share).plus(amounts);
}

pub(super) fn sum<'a>(amounts: impl Iterator<Item = &'a Amounts>) -> Amounts {
    amounts.fold(Amounts::default(), Amounts::plus)
}

/// Holds the steady demand of `objects`, each with its workload, against the quotas among them.
pub fn check_offline(objects: &[(&str, &Object)], mistakes: &mut Vec<Mistake>, notices: &mut Vec<String>) {
    let policies = desired_policies(objects.iter().map(|(_, object)| *object));
    let quotas = objects.iter().filter(|(_, object)| object.key.kind == "ResourceQuota");
    let places: BTreeMap<_, _> = quotas.map(|(_, quota)| (quota.key.namespace.as_str(), &quota.place)).collect();
    for (namespace, place) in places {
        let Some(rules) = NamespaceRules::of(namespace, &policies, &[]) else { continue };
        let mut shares = BTreeMap::new();
        for (workload, object) in objects.iter().filter(|(_, object)| object.key.namespace == namespace) {
            if object.role == ObjectRole::Hook && !object.runs_on("install") && !object.runs_on("upgrade") {
                continue;
            }
            mistakes.extend(rules.refusal(object).map(|cause| Mistake::new(&object.place, cause, UNSET_ADVICE)));
            let unchecked = uncounted(object, &rules.demand.defaults);
            notices.extend(unchecked.map(|why| format!("the quota is unchecked for {}: {why}", object.key)));
            if object.role != ObjectRole::Hook {
                add(&mut shares, workload, &rules.demand.steady(&object.key.kind, &object.body, None));
            }
        }
        if let Some(table) = rules.table(&Amounts::default(), &sum(shares.values()), &shares, |_| true) {
            let message = format!("the workloads in the namespace {namespace} ask for more than its quota");
            mistakes.push(Mistake::new(place, message, format!("ask for less, or raise the quota\n{table}")));
        }
    }
}

/// What the objects of a namespace ask of one resource, and what its quota allows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LimitUsage {
    pub needed: String,
    pub limit: String,
}

/// The steady demand of rendered objects, by namespace and resource, wherever a quota among them sets a limit.
pub fn usage(objects: &BTreeMap<&ObjectKey, &Value>) -> BTreeMap<(String, String), LimitUsage> {
    let mut usage = BTreeMap::new();
    for namespace in objects.keys().filter(|key| key.kind == "ResourceQuota").map(|key| &key.namespace) {
        let Some(rules) = NamespaceRules::of(namespace, objects, &[]) else { continue };
        let inside =
            objects.iter().filter(|(key, body)| key.namespace == *namespace && body.annotation(HOOK).is_none());
        let needed =
            inside.fold(Amounts::default(), |all, (key, body)| all.plus(&rules.demand.steady(&key.kind, body, None)));
        usage.extend(rules.hard.0.iter().map(|(name, hard)| {
            (
                (namespace.clone(), name.clone()),
                LimitUsage { needed: needed.get(name).show(name), limit: hard.show(name) },
            )
        }));
    }
    usage
}

fn uncounted(object: &Object, defaults: &PodDefaults) -> Option<&'static str> {
    let may_run_pods =
        || ["replicas", "instances", "template", "resources"].iter().any(|key| object.body["spec"].get(key).is_some());
    match pod_spec(&object.key.kind, &object.body) {
        Some(_) if object.key.kind == "DaemonSet.apps" => Some("its pods depend on the cluster's nodes"),
        Some(spec) => (!defaults.knows_overhead(spec)).then_some("the overhead of its RuntimeClass is not in the tree"),
        None => (object.key.is_custom() && may_run_pods()).then_some("its controller may make pods"),
    }
}
