//! Turns a Flux HelmRelease into the spec of ours, under the name and in the namespace in which Flux installed it.

use orbiter_workloads::Json;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::discovery::FluxRepository;
use super::document::other_keys;
use super::masks::has_tokens;
use super::resource::Resource;
use super::translation::FluxTranslation;
use crate::error::{CommandResult, ensure};

/// The keys that are carried over, and those whose job Orbiter always does in its own way.
const KNOWN_KEYS: &str = "chart chartRef releaseName targetNamespace storageNamespace dependsOn timeout suspend values \
    valuesFrom postRenderers postRenderStrategy interval maxHistory persistentClient waitStrategy driftDetection.mode rollback \
    install.createNamespace install.crds install.disableWait install.remediation install.replace install.serverSideApply \
    install.strategy install.timeout upgrade.cleanupOnFail upgrade.crds upgrade.disableWait upgrade.preserveValues \
    upgrade.remediation upgrade.serverSideApply upgrade.strategy upgrade.timeout uninstall.timeout test.timeout";
const POD_NETWORKS: [&str; 4] = ["calico", "cilium", "flannel", "tigera-operator"];

pub struct ReleaseImport<'a> {
    pub flux: &'a mut FluxRepository,
    pub translation: &'a mut FluxTranslation,
    pub release: &'a Resource,
    pub release_name: String,
    pub storage_namespace: String,
    /// The workload's folder.
    pub folder: String,
    pub values_files: Vec<Value>,
    pub is_paused: bool,
}

/// Returns the workload's spec, and whether it must be paused.
pub async fn translate(
    flux: &mut FluxRepository,
    translation: &mut FluxTranslation,
    release: &Resource,
    workload: &str,
) -> CommandResult<(Value, bool)> {
    let spec = release.spec();
    ensure!(spec["kubeConfig"].is_null(), "it is for another cluster; add it to that cluster's workloads");
    let mut import = ReleaseImport {
        folder: translation.folder_of(workload),
        flux,
        translation,
        release,
        release_name: release_name(&release.masked),
        storage_namespace: spec["storageNamespace"].as_str().unwrap_or(&release.key.namespace).to_owned(),
        values_files: Vec::new(),
        is_paused: false,
    };
    let chart = import.chart().await?;
    import.add_values().await?;
    import.note_the_rest();
    let timeout = [&spec["upgrade"]["timeout"], &spec["install"]["timeout"], &spec["timeout"]]
        .into_iter()
        .find(|it| it.is_string());
    let skips_wait = ["install", "upgrade"].iter().any(|verb| spec[verb]["disableWait"] == true);
    let own = json!({
        "namespace": target_namespace(release),
        "releaseName": Some(&import.release_name).filter(|name| *name != workload),
        "network": POD_NETWORKS.contains(&chart["name"].text()).then_some(true),
        "chart": chart,
        "valuesFiles": Some(&import.values_files).filter(|files| !files.is_empty()),
        "timeout": timeout,
        "wait": skips_wait.then_some(false),
    });
    ensure!(!has_tokens(&own.to_string()), "its name, namespace or chart holds a secret; write them out");
    Ok((own, import.is_paused))
}

pub fn target_namespace(release: &Resource) -> &str {
    release.spec()["targetNamespace"].as_str().unwrap_or(release.masked["metadata"]["namespace"].text())
}

/// Helm allows 53 characters, and Flux shortens a longer name in this way.
fn release_name(release: &Value) -> String {
    let (spec, own) = (&release["spec"], release["metadata"]["name"].text());
    let name = match (spec["releaseName"].as_str(), spec["targetNamespace"].as_str()) {
        (Some(name), _) => name.to_owned(),
        (None, Some(namespace)) => format!("{namespace}-{own}"),
        (None, None) => own.to_owned(),
    };
    match name.get(..40).filter(|_| name.len() > 53 && !has_tokens(&name)) {
        Some(start) => format!("{start}-{}", &hex::encode(Sha256::digest(&name))[..12]),
        None => name,
    }
}

impl ReleaseImport<'_> {
    /// Pauses the workload, because its next upgrade would lose something that the release has under Flux.
    pub fn pause(&mut self, cause: &str) {
        self.flux.note(self.release, format!("is paused, since {cause}"));
        self.is_paused = true;
    }

    fn note_the_rest(&mut self) {
        let spec = self.release.spec();
        if spec["suspend"] == true {
            self.pause("it is suspended");
        }
        if !spec["postRenderers"].items().is_empty() {
            self.pause("`postRenderers` are not carried over; make their changes by values, or in a copy of the chart");
        }
        if spec["upgrade"]["preserveValues"] == true {
            self.pause("`preserveValues` is not carried over; add what `helm get values` shows to its values");
        }
        if ["install", "upgrade"].iter().any(|verb| spec[verb]["crds"] == "Skip") {
            self.flux
                .note(self.release, "`crds: Skip` is not carried over: CRDs that no other workload has are applied");
        }
        for key in other_keys(spec, KNOWN_KEYS) {
            self.flux.note(self.release, format!("`{key}` is not carried over"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_keeps_the_name_that_flux_gave_it() {
        let name = |own: &str, spec: Value| release_name(&json!({"metadata": {"name": own}, "spec": spec}));
        assert_eq!(name("web", json!({})), "web");
        assert_eq!(name("web", json!({"targetNamespace": "shop"})), "shop-web");
        assert_eq!(name("web", json!({"targetNamespace": "shop", "releaseName": "own"})), "own");
        assert_eq!(name(&"a".repeat(54), json!({})), format!("{}-a3f01b693925", "a".repeat(40)));
    }
}
