//! API discovery: the kinds that a server serves, read in two requests however many groups there are.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use http::Method;
use serde_json::Value;

use crate::client::JSON;
use crate::{ApiConnection, Json};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json";

/// One kind in one version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServedResource {
    pub api_version: String,
    pub plural: String,
    pub namespaced: bool,
}

impl ServedResource {
    /// A namespaced kind of the core group, which every server has.
    pub fn core(plural: &str) -> Self {
        Self { api_version: "v1".to_owned(), plural: plural.to_owned(), namespaced: true }
    }
}

/// A kind with its group and without its version: `Deployment.apps`, `Secret`.
pub fn qualified_kind(api_version: &str, kind: &str) -> String {
    api_version.split_once('/').map_or_else(|| kind.to_owned(), |(group, _)| format!("{kind}.{group}"))
}

#[derive(Clone, Debug, Default)]
pub struct Discovery {
    /// The versions of each qualified kind, the preferred one first.
    kinds: BTreeMap<String, Vec<ServedResource>>,
    /// Groups whose own server does not answer, so that their kinds are unknown.
    stale: BTreeSet<String>,
    namespaced: BTreeSet<String>,
}

impl Discovery {
    pub fn versions(&self, kind: &str) -> &[ServedResource] {
        self.kinds.get(kind).map_or(&[], Vec::as_slice)
    }

    pub fn resource(&self, kind: &str, api_version: &str) -> Option<&ServedResource> {
        self.versions(kind).iter().find(|resource| resource.api_version == api_version)
    }

    /// The kinds whose objects are deleted with their namespace.
    pub fn namespaced_kinds(&self) -> &BTreeSet<String> {
        &self.namespaced
    }

    pub fn is_stale(&self, kind: &str) -> bool {
        kind.split_once('.').is_some_and(|(_, group)| self.stale.contains(group))
    }

    /// Every `group/version` and `group/version/Kind`.
    pub fn capabilities(&self) -> BTreeSet<String> {
        let mut all = BTreeSet::new();
        for (kind, versions) in &self.kinds {
            let kind = kind.split('.').next().unwrap_or_default();
            all.extend(versions.iter().flat_map(|it| [it.api_version.clone(), format!("{}/{kind}", it.api_version)]));
        }
        all
    }

    fn add(&mut self, group: &Value) {
        let name = group["metadata"]["name"].text();
        for version in group["versions"].items() {
            if version["freshness"] == "Stale" {
                self.stale.insert(name.to_owned());
            }
            let api_version = format!("{name}/{}", version["version"].text()).trim_start_matches('/').to_owned();
            for resource in version["resources"].items() {
                let kind = qualified_kind(&api_version, resource["responseKind"]["kind"].text());
                let allows = |verb: &str| resource["verbs"].items().iter().any(|it| it == verb);
                if resource["scope"] == "Namespaced" && allows("list") && allows("delete") {
                    self.namespaced.insert(kind.clone());
                }
                self.kinds.entry(kind).or_default().push(ServedResource {
                    api_version: api_version.clone(),
                    plural: resource["resource"].text().to_owned(),
                    namespaced: resource["scope"] == "Namespaced",
                });
            }
        }
    }
}

impl ApiConnection {
    pub async fn catalog(&self) -> anyhow::Result<Discovery> {
        let read = |path| self.call(Method::GET, path, ("accept", AGGREGATED), None);
        let lists = futures::try_join!(read("/api"), read("/apis")).map_err(crate::explain)?;
        let mut discovery = Discovery::default();
        for list in <[Value; 2]>::from(lists) {
            let is_aggregated = list["kind"] == "APIGroupDiscoveryList";
            ensure!(is_aggregated, "the server has no aggregated discovery; use Kubernetes 1.30 or later");
            list["items"].items().iter().for_each(|group| discovery.add(group));
        }
        Ok(discovery)
    }

    /// The server's `gitVersion`, such as `v1.34.3`.
    pub async fn server_version(&self) -> anyhow::Result<String> {
        let reply = self.call::<Value>(Method::GET, "/version", ("accept", JSON), None).await;
        let version = reply.map_err(crate::explain)?["gitVersion"].as_str().map(str::to_owned);
        version.context("the reply is not that of a Kubernetes API server")
    }
}
