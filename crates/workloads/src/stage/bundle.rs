//! What a cluster's workloads take from outside the repository, for `orbiter bundle`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Context;
use orbiter_engine::names::TreePath;

use super::render::release_of;
use super::{WorkloadStage, order};
use crate::blueprint::Chart;
use crate::declared::AdaptedWorkloads;
use crate::object::{Json, pod_spec};

#[derive(Default)]
pub struct ChartFetches {
    /// Each remote chart's name, and its file in the cache.
    pub charts: Vec<(String, PathBuf)>,
    /// Each image, with the workload that uses it.
    pub images: BTreeSet<(TreePath, String)>,
    pub notices: Vec<String>,
}

impl WorkloadStage {
    /// Puts the remote charts into the cache.
    pub async fn fetch_charts(&self, set: &AdaptedWorkloads, cache_dir: &Path) -> anyhow::Result<ChartFetches> {
        let mut found = ChartFetches::default();
        let managed = order::managed(set);
        for entry in &managed {
            let Some((_, release)) = release_of(&entry.adapted.blueprint) else { continue };
            let Chart::Remote(remote) = &release.chart else { continue };
            let file = self.renderer.helm.cache(remote, cache_dir).await.with_context(|| entry.path.clone())?;
            found.charts.push((format!("chart {} {}", remote.name, remote.version), file));
        }
        let rendered = self.render_offline(&managed, cache_dir).await;
        for entry in managed {
            match &rendered[entry.path.name()] {
                Ok(objects) => {
                    let pods = objects.iter().filter_map(|object| pod_spec(&object.key.kind, &object.body));
                    let containers = pods.flat_map(|pod| [&pod["initContainers"], &pod["containers"]]);
                    let images = containers.flat_map(Json::items).filter_map(|container| container["image"].as_str());
                    found.images.extend(images.map(|image| (entry.path.clone(), image.to_owned())));
                }
                Err(cause) => found.notices.push(format!("the images of {} are unknown: {cause}", entry.path)),
            }
        }
        Ok(found)
    }
}
