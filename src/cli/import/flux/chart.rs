//! Finds the chart of a Flux HelmRelease, through its source.

use std::sync::Arc;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_engine::files::RepoPath;
use orbiter_engine::secret::Secret;
use orbiter_workloads::Json;
use orbiter_workloads::helm::is_same_version;
use serde_json::{Value, json};

use super::document::other_keys;
use super::release::ReleaseImport;
use super::resource::Resource;
use crate::error::{CommandResult, bail, ensure};

/// No repository has this version, so nothing is upgraded or downgraded until a person has set the right one.
const UNKNOWN_VERSION: &str = "0.0.0-unknown";
const SOURCE_KEYS: &str =
    "url type interval timeout insecure secretRef ref.tag ref.semver ref.semverFilter layerSelector suspend";

impl ReleaseImport<'_> {
    /// The value of `chart`. The files of a local chart are copied.
    pub async fn chart(&mut self) -> CommandResult<Value> {
        let (release, reference) = (self.release, &self.release.spec()["chartRef"]);
        match reference["kind"].text() {
            "" => self.chart_of_spec(release, &release.spec()["chart"]["spec"]).await,
            "HelmChart" => {
                let chart = self.declared(release, reference)?;
                self.chart_of_spec(&chart, chart.spec()).await
            }
            "OCIRepository" => self.oci_chart(&*self.declared(release, reference)?).await,
            _ => self.local_chart(release, &json!({"sourceRef": reference})),
        }
    }

    fn declared(&self, user: &Resource, reference: &Value) -> anyhow::Result<Arc<Resource>> {
        let key = user.source(reference);
        self.flux.known.get(&key).cloned().with_context(|| format!("{key} is not in the repository; add it"))
    }

    async fn chart_of_spec(&mut self, user: &Resource, spec: &Value) -> CommandResult<Value> {
        ensure!(spec["sourceRef"].is_object(), "it names no chart; correct it");
        if !spec["verify"].is_null() {
            self.flux.note(self.release, "the chart's signature is not verified");
        }
        if spec["sourceRef"]["kind"] != "HelmRepository" {
            return self.local_chart(user, spec);
        }
        if !spec["valuesFiles"].items().is_empty() {
            self.pause("the `valuesFiles` inside its chart are not carried over; copy them into the tree");
        }
        let repository = self.declared(user, &spec["sourceRef"])?;
        let version = match spec["version"].as_str().unwrap_or("*") {
            exact if is_exact(exact) => exact.to_owned(),
            range => self.running_version(range).await?,
        };
        let url = format!("{}/{}", repository.spec()["url"].text().trim_end_matches('/'), spec["chart"].text());
        self.remote_chart(&repository, &url, &version).await
    }

    async fn oci_chart(&mut self, repository: &Resource) -> CommandResult<Value> {
        let reference = &repository.spec()["ref"];
        let mut tag = reference["tag"].as_str().unwrap_or("latest").replace('_', "+");
        if reference["semver"].is_string() || !is_exact(&tag) {
            let running = self.running_version(reference["semver"].as_str().unwrap_or(&tag)).await?;
            // The release has lost the tag's `v` and build metadata. The source still has them, unless Flux is gone.
            let live = self.flux.cluster.get(&repository.key).await.unwrap_or_default();
            let fetched = live["status"]["artifact"]["revision"].text().split('@').next().unwrap_or_default();
            tag = match fetched.replace('_', "+") {
                fetched if is_same_version(&fetched, &running) => fetched,
                _ => running.split('+').next().unwrap_or_default().to_owned(),
            };
        }
        self.remote_chart(repository, repository.spec()["url"].text().trim_end_matches('/'), &tag).await
    }

    async fn running_version(&mut self, range: &str) -> CommandResult<String> {
        let running = self.flux.cluster.running_version(&self.storage_namespace, &self.release_name).await?;
        let note = match (&running, self.flux.cluster.is_known()) {
            (Some(_), _) => format!("`{range}` is now the version that runs, and no longer follows new ones"),
            (None, true) => format!("`{range}` is no exact version, and the release does not run; set `chart.version`"),
            (None, false) => format!("`{range}` is no exact version; pass --kubeconfig, or set `chart.version`"),
        };
        self.flux.note(self.release, note);
        Ok(running.unwrap_or_else(|| UNKNOWN_VERSION.to_owned()))
    }

    /// `url` ends with the chart's name.
    async fn remote_chart(&mut self, source: &Resource, url: &str, version: &str) -> CommandResult<Value> {
        let (repository, name) = url.rsplit_once('/').unwrap_or_default();
        let host = repository.split('/').nth(2).unwrap_or_default();
        ensure!(!host.contains('@'), "the URL of {source} holds credentials; move them to a `secretRef`");
        let spec = source.spec();
        for key in other_keys(spec, SOURCE_KEYS).iter().filter(|key| *key != "provider" || spec[key] != "generic") {
            self.flux.note(source, format!("`{key}` is not carried over"));
        }
        let plain_http = (spec["insecure"] == true && url.starts_with("oci://")).then_some(true);
        let login = self.login(source, host).await?;
        Ok(json!({"repository": repository, "name": name, "version": version, "plainHttp": plain_http, "login": login}))
    }

    async fn login(&mut self, source: &Resource, host: &str) -> CommandResult<Value> {
        let reference = &source.real["spec"]["secretRef"];
        if reference.is_null() {
            return Ok(Value::Null);
        }
        let Some(secret) = self.flux.input(source, "Secret", reference).await? else { return Ok(Value::Null) };
        let data = secret.data()?;
        let text = |key: &str| data.get(key).map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        let from_docker = || docker_login(&serde_json::from_slice(data.get(".dockerconfigjson")?).ok()?, host);
        let Some((username, password)) = text("username").zip(text("password")).or_else(from_docker) else {
            self.flux.note(source, format!("{secret} has no password for {host}, and is not carried over"));
            return Ok(Value::Null);
        };
        let key = secret.shown_key();
        let name =
            self.translation.add_secret(&format!("{}.{}.password", key.namespace, key.name), &Secret::new(password));
        Ok(json!({"username": username, "password": {"secret": name}}))
    }

    fn local_chart(&mut self, user: &Resource, spec: &Value) -> CommandResult<Value> {
        let (source, root) = (self.flux.source(&user.source(&spec["sourceRef"]))?, RepoPath::default());
        for file in spec["valuesFiles"].items() {
            match source.files.get(&root.join(file.text())?) {
                Some(bytes) => self.add_values_text(file.text(), bytes)?,
                None if spec["ignoreMissingValuesFiles"] == true => {}
                None => bail!("its source has no {}; correct `valuesFiles`", file.text()),
            }
        }
        let (path, copy) = (root.join(spec["chart"].text())?, format!("{}/chart", self.folder));
        if let Some(archive) = source.files.get(&path) {
            return Ok(self.translation.add_file(&copy, ".tgz", archive.to_vec()).into());
        }
        ensure!(source.files.contains_key(&path.join("Chart.yaml")?), "its source has no chart in {path}; correct it");
        self.translation
            .files
            .extend(source.below(&path).map(|(name, bytes)| (format!("{copy}/{name}"), bytes.to_vec())));
        Ok(copy.into())
    }
}

fn is_exact(version: &str) -> bool {
    let numbers: Vec<_> =
        version.trim_start_matches('v').split(['-', '+']).next().unwrap_or_default().split('.').collect();
    numbers.len() == 3
        && numbers.iter().all(|number| number.parse::<u64>().is_ok())
        && !version.contains([' ', '|', ','])
}

fn docker_login(config: &Value, host: &str) -> Option<(String, String)> {
    let is_docker_hub = |host: &str| host == "docker.io" || host.ends_with(".docker.io");
    let is_for_host = |url: &str| {
        let own = url.split_once("://").map_or(url, |(_, rest)| rest).split('/').next().unwrap_or_default();
        own == host || (is_docker_hub(own) && is_docker_hub(host))
    };
    let (_, entry) = config["auths"].pairs().find(|(url, _)| is_for_host(url))?;
    let pair = String::from_utf8(BASE64_STANDARD.decode(entry["auth"].text()).ok()?).ok()?;
    let (username, password) = pair.split_once(':').or(entry["username"].as_str().zip(entry["password"].as_str()))?;
    Some((username.to_owned(), password.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_exact_versions_from_ranges() {
        assert!(["1.2.3", "v1.2.3", "1.2.3-rc.1", "103.0.0+up2.1"].into_iter().all(is_exact));
        assert!(
            !["*", "1.x", "1.2", "1.2.x", ">=1.0.0", "~1.2.3", "1.2.3-0 || 2.0.0", "latest"].into_iter().any(is_exact)
        );
    }

    #[test]
    fn finds_the_login_of_a_registry_in_either_form() {
        let auths =
            json!({"https://index.docker.io/v1/": {"auth": "YTpiOmM="}, "ghcr.io": {"username": "d", "password": "e"}});
        let login =
            |host| docker_login(&json!({"auths": auths}), host).map(|(user, password)| format!("{user} {password}"));
        assert_eq!(["docker.io", "ghcr.io", "quay.io"].map(login), [Some("a b:c".into()), Some("d e".into()), None]);
        assert_eq!(login("mydocker.io"), None);
    }
}
