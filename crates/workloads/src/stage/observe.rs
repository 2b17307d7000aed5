//! One look at a cluster: the inventory, Helm's histories, the objects, and all else that a plan can need. Only reads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use anyhow::bail;
use futures::future::join_all;
use orbiter_engine::kind::Env;
use orbiter_kube::{ApiConnection, Detail, Discovery};
use serde_json::Value;

use super::assess::assess;
use super::compare::{Comparer, WorkloadState};
use super::dependents::{Dependents, claims_scaled_away, why_it_stays};
use super::inventory::{Records, WorkloadInventory};
use super::live::{LiveObjects, ObjectLookup};
use super::observed::ObservedObjects;
use super::render::{self, GeneratedWorkload, RenderTarget, RenderedObjects, release_of};
use super::secret_versions::{self, SecretVersions};
use super::strategies::StrategyObserver;
use super::{WorkloadStage, autoscalers, classes, dry_run, old_pods, order};
use crate::declared::{AdaptedWorkloads, WorkloadEntry};
use crate::error::WorkloadError;
use crate::helm::observe::{InstalledRelease, Releases, revisions};
use crate::helm::program::{ReleaseTarget, inputs};
use crate::object::{Json, Object, ObjectKey, ObjectRole};
use crate::quota::{POLICY_KINDS, QuotaState};

/// The workloads that have not failed, each with the objects that it declares.
type Declared<'a> = Vec<(&'a WorkloadEntry, Vec<&'a Object>)>;

impl WorkloadStage {
    pub(super) async fn observe(
        &self,
        env: &Env,
        cluster: &ApiConnection,
        inventory: &WorkloadInventory,
        set: &AdaptedWorkloads,
    ) -> anyhow::Result<ObservedObjects> {
        let (records, managed) = (inventory.read(cluster).await?, order::managed(set));
        let is_unused = managed.is_empty() && records.is_empty();
        let catalog = if is_unused { Discovery::default() } else { cluster.catalog().await? };
        let mut releases = self.releases(cluster, &catalog, &managed, &records).await?;
        self.find_flux_releases(env, cluster, &catalog, &managed, &mut releases).await;
        let renders: Vec<_> = managed.iter().map(|it| self.generate(env, cluster, &catalog, &releases, it)).collect();
        let mut rendered = render::objects(join_all(renders).await, &catalog);
        let (orb, mut live) = (&env.owner.id, LiveObjects::new(catalog));
        live.read(cluster, orb, &lookups(&rendered, &releases, &records)).await;

        // Which objects an App or a worker should have depends on what is live, and those are read in turn.
        let versions = choose_secret_versions(env, cluster, &mut live, set, &records, &mut rendered).await;
        let strategies = StrategyObserver { env, cluster, catalog: &live.catalog, set, records: &records };
        let (mut decisions, teardowns) = futures::join!(strategies.decide(&mut rendered), strategies.teardowns());
        let mut notices = BTreeMap::new();
        for (name, versions) in versions {
            let Some(Ok(objects)) = rendered.get_mut(&name) else { continue };
            let retained = decisions.get(&name).map(|it| it.retained.clone()).unwrap_or_default();
            notices.insert(name, versions.complete(objects, &live, &retained));
        }
        let all: Vec<_> = rendered.values().flatten().flatten().collect();
        let unread = all.iter().filter(|it| it.role == ObjectRole::Own && !live.has(&it.key));
        let unread: Vec<_> = unread.map(|it| ObjectLookup::of(it)).collect();
        live.read(cluster, orb, &unread).await;
        (live.autoscaled, live.unserved) =
            futures::join!(autoscalers::targets(cluster, &live, &all), classes::unserved(cluster, &live, &all));
        // The plan of any workload may depend on these two kinds.
        if let Some((kind, cause)) = ["Secret", "Namespace"].iter().find_map(|kind| live.unknown.get_key_value(*kind)) {
            bail!("cannot list {kind}s: {cause}; check the cluster and the kubeconfig's rights");
        }

        // Quotas and dependents are costly to read, and the comparison shows whether a plan can need them.
        let (comparer, mut compared) = (Comparer { env, live: &live, releases: &releases }, BTreeMap::new());
        for entry in managed {
            if let Some((name, objects)) = rendered.remove_entry(entry.path.name()) {
                let mut state = objects.and_then(|objects| comparer.compare(entry, objects));
                if let Ok(state) = &mut state {
                    state.decision = decisions.remove(&name);
                    state.notices.extend(notices.remove(&name).unwrap_or_default());
                }
                compared.insert(name, state);
            }
        }
        let workloads: Vec<&WorkloadState> = compared.values().flatten().collect();
        let declared: Declared<'_> = workloads.iter().map(|it| (&it.entry, it.objects().collect())).collect();
        let outdated: Vec<&Object> = workloads.iter().flat_map(|it| it.outdated()).collect();
        let quota = read_quota(cluster, &live.catalog, &declared, &outdated).await.map_err(WorkloadError::from);
        let nodes = if announces_node_port(&declared) {
            list(cluster, &live.catalog, "Node", "").await.unwrap_or_default()
        } else {
            Vec::new()
        };
        let mut at_risk = objects_at_risk(&live, &records, set, &workloads);
        let old_pods = old_pods::read(cluster, &live, &workloads, &at_risk).await;
        at_risk.extend(shrinking(&live, outdated).chain(release_objects_at_risk(&live, &releases, &declared)));
        let dependents = Dependents::read(cluster, &live, at_risk).await.map_err(WorkloadError::from);
        let mut observed = ObservedObjects {
            env: env.clone(),
            live,
            records,
            releases,
            compared,
            teardowns,
            quota,
            dependents,
            old_pods,
            nodes,
            refusals: BTreeMap::new(),
        };
        if self.makes_dry_runs.load(Ordering::Relaxed) {
            // The objects of a chart get their changes only with the decision on its release.
            let assessed: Vec<_> = assess(&observed).into_values().flatten().collect();
            observed.refusals = dry_run::refusals(cluster, &observed.live, orb, &assessed).await;
        }
        Ok(observed)
    }

    async fn releases(
        &self,
        cluster: &ApiConnection,
        catalog: &Discovery,
        managed: &[&WorkloadEntry],
        records: &Records,
    ) -> anyhow::Result<Releases> {
        let owners: BTreeMap<_, _> =
            managed.iter().filter_map(|it| Some((release_of(&it.adapted.blueprint)?.0, it.path.name()))).collect();
        let ids = owners.keys().chain(records.values().flat_map(|record| record.releases.keys())).cloned().collect();
        let mut loads = Vec::new();
        for (id, history) in revisions(cluster, &ids).await? {
            // A renamed workload carries on from the record of its former name.
            let own = owners.get(&id).and_then(|name| records.get(*name));
            let progress = own.into_iter().chain(records.values()).find_map(|it| it.releases.get(&id)).cloned();
            loads.push(async move {
                let installed =
                    self.histories.load(cluster, catalog, &id, &id, history, progress.unwrap_or_default()).await;
                (id, installed)
            });
        }
        Ok(join_all(loads).await.into_iter().collect())
    }

    async fn generate<'a>(
        &self,
        env: &Env,
        cluster: &ApiConnection,
        catalog: &Discovery,
        releases: &Releases,
        entry: &'a WorkloadEntry,
    ) -> GeneratedWorkload<'a> {
        let Some((id, release)) = release_of(&entry.adapted.blueprint) else {
            return (entry, self.renderer.kustomize(&entry.adapted.blueprint).await);
        };
        let target = ReleaseTarget { id: &id, release, cache_dir: &env.cache_dir };
        let generated = match &releases[&id] {
            Err(error) => Err(error.clone()),
            Ok(installed) if installed.progress.runs(&inputs(release), &installed.history) => {
                self.renderer.stored(&target, installed).await
            }
            Ok(InstalledRelease { history, .. }) => {
                self.renderer.chart(&target, Some(RenderTarget { cluster, catalog, history })).await
            }
        };
        (entry, generated)
    }
}

/// By App, the versions of its Secrets, to which its Deployment in `rendered` then refers.
async fn choose_secret_versions(
    env: &Env,
    cluster: &ApiConnection,
    live: &mut LiveObjects,
    set: &AdaptedWorkloads,
    records: &Records,
    rendered: &mut RenderedObjects,
) -> Vec<(String, SecretVersions)> {
    let (mut apps, mut running) = (Vec::new(), Vec::new());
    for (name, objects) in rendered {
        if let Ok(objects) = objects
            && order::entry(set, name).is_some_and(|entry| entry.adapted.blueprint.versions_secrets)
        {
            running.extend(secret_versions::running(objects, live).into_iter().map(ObjectLookup::own));
            apps.push((name, objects));
        }
    }
    live.read(cluster, &env.owner.id, &running).await;
    let (mut chosen, nothing) = (Vec::new(), BTreeSet::new());
    for (name, objects) in apps {
        let recorded = records.get(name).map_or(&nothing, |record| &record.objects);
        chosen.extend(SecretVersions::choose(objects, live, recorded).map(|versions| (name.clone(), versions)));
    }
    chosen
}

/// Every object that the tree declares, or that a plan could delete or wait for.
fn lookups<'a>(rendered: &'a RenderedObjects, releases: &'a Releases, records: &Records) -> Vec<ObjectLookup<'a>> {
    let declared = rendered.values().flatten().flatten();
    let installed = releases.values().flatten().flat_map(|release| release.objects.values().flatten());
    let namespaces: BTreeSet<_> =
        declared.clone().map(|it| &it.key.namespace).chain(releases.keys().map(|id| &id.namespace)).collect();
    let namespaces = namespaces.into_iter().filter(|it| !it.is_empty()).map(|it| ObjectKey::new("Namespace", "", it));
    let recorded = records.values().flat_map(|record| record.objects.iter().cloned());
    let objects = declared.chain(installed).filter(|it| it.role != ObjectRole::Hook || it.key.holds_data());
    objects.map(ObjectLookup::of).chain(recorded.chain(namespaces).map(ObjectLookup::own)).collect()
}

fn announces_node_port(declared: &Declared<'_>) -> bool {
    let mut objects = declared.iter().filter(|(entry, _)| entry.adapted.blueprint.announce).flat_map(|(_, it)| it);
    objects.any(|it| it.key.kind == "Service" && matches!(it.body["spec"]["type"].text(), "NodePort" | "LoadBalancer"))
}

/// The recorded objects that a plan could prune.
fn objects_at_risk(
    live: &LiveObjects,
    records: &Records,
    set: &AdaptedWorkloads,
    workloads: &[&WorkloadState],
) -> BTreeSet<ObjectKey> {
    let retained = workloads.iter().flat_map(|it| &it.decision).flat_map(|decision| &decision.retained);
    let safe: BTreeSet<_> = workloads.iter().flat_map(|it| it.objects()).map(|it| &it.key).chain(retained).collect();
    let mut keys = BTreeSet::new();
    for (name, record) in records {
        let entry = order::entry(set, name);
        let goes =
            |key: &&ObjectKey| live.get(key).is_some_and(|it| why_it_stays(key, it, record.network, entry).is_none());
        keys.extend(record.objects.iter().filter(|key| !safe.contains(key)).filter(goes).cloned());
    }
    keys
}

/// The objects that an upgrade, a rollback or an uninstall could delete, and those that a rollback could shrink.
fn release_objects_at_risk(live: &LiveObjects, releases: &Releases, declared: &Declared<'_>) -> Vec<ObjectKey> {
    let mut keys = Vec::new();
    for (id, installed) in releases {
        let Ok(installed) = installed else { continue };
        let owner =
            declared.iter().find(|(it, _)| release_of(&it.adapted.blueprint).is_some_and(|(own, _)| own == *id));
        keys.extend(installed.dropped_by(owner.map(|(_, objects)| &objects[..]).unwrap_or_default()));
        let failed = installed.progress.attempt.as_ref().filter(|attempt| attempt.failure.is_some());
        if let Some(objects) = failed.and_then(|attempt| installed.objects.get(&attempt.fallback?)) {
            let objects: Vec<_> = objects.iter().collect();
            keys.extend(installed.dropped_by(&objects));
            keys.extend(shrinking(live, objects));
        }
    }
    keys.retain(|key| live.has(key));
    keys
}

fn shrinking(live: &LiveObjects, objects: Vec<&Object>) -> impl Iterator<Item = ObjectKey> {
    objects.into_iter().filter(move |it| !claims_scaled_away(it, live).is_empty()).map(|it| it.key.clone())
}

async fn list(cluster: &ApiConnection, catalog: &Discovery, kind: &str, namespace: &str) -> anyhow::Result<Vec<Value>> {
    let Some(resource) = catalog.versions(kind).first() else { return Ok(Vec::new()) };
    cluster.list(resource, namespace, "", Detail::Whole).await
}

async fn read_quota(
    cluster: &ApiConnection,
    catalog: &Discovery,
    declared: &Declared<'_>,
    outdated: &[&Object],
) -> anyhow::Result<QuotaState> {
    let mut state = QuotaState::default();
    if outdated.is_empty() {
        return Ok(state);
    }
    let [quotas, ranges, classes] = POLICY_KINDS.map(|kind| list(cluster, catalog, kind, ""));
    let lists: [_; 3] = futures::try_join!(quotas, ranges, classes)?.into();
    for (kind, listed) in POLICY_KINDS.into_iter().zip(lists) {
        state.policies.extend(listed.into_iter().map(|policy| (ObjectKey::listed(kind, &policy), policy)));
    }
    let changing: Vec<&ObjectKey> = outdated.iter().map(|object| &object.key).collect();
    let quotas = state.policies.keys().chain(changing.iter().copied()).filter(|key| key.kind == "ResourceQuota");
    let affected = quotas.filter(|quota| changing.iter().any(|key| key.namespace == quota.namespace));
    let namespaces: BTreeSet<String> = affected.map(|quota| quota.namespace.clone()).collect();
    let has_daemons = declared.iter().flat_map(|(_, it)| it).any(|object| object.key.kind == "DaemonSet.apps");
    if has_daemons && !namespaces.is_empty() {
        state.nodes = list(cluster, catalog, "Node", "").await?;
    }
    for namespace in namespaces {
        let pods = list(cluster, catalog, "Pod", &namespace).await?;
        state.pods.insert(namespace, pods);
    }
    Ok(state)
}
