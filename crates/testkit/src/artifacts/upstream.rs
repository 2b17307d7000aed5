//! A fake of the official servers from which a whole cluster can come up: conda-forge's artifacts under official names.
//!
//! Its etcd and CoreDNS are older than their tags, so a script in front of each adapts what kubeadm asks of them.
//! Its runtime is that of Debian. Its kube-proxy works in nftables mode only, unless [`Additions`] change that.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::Context;
use orbiter_artifacts::{
    Architecture, ArtifactCache, ArtifactCatalog, ArtifactSource, Artifacts, ArtifactsSpec, NodeRole, Program, Version,
};
use orbiter_engine::yaml;
use serde_json::{Value, json};

use super::{Format, Mirror, Registry, architecture, shared_cache_dir};

const ADAPTERS: [(&str, &str); 2] = [("coredns", include_str!("coredns.sh")), ("etcd", include_str!("etcd.sh"))];

pub struct Upstream {
    pub mirror: Mirror,
    pub registry: Registry,
}

/// What brings the fake closer to the official files, for scenarios that can afford to get it.
#[derive(Default)]
pub struct Additions {
    /// A layer with iptables for the image of kube-proxy, as a tar archive.
    pub iptables: Option<Vec<u8>>,
}

impl Upstream {
    pub async fn start(version: &str) -> anyhow::Result<Self> {
        Self::with(version, &Additions::default()).await
    }

    pub async fn with(version: &str, additions: &Additions) -> anyhow::Result<Self> {
        Self::serve(version, additions, &[]).await
    }

    /// The images of these repositories hold no files, which saves time in a test that does not run them.
    pub async fn with_empty_images(version: &str, empty: &[&str]) -> anyhow::Result<Self> {
        Self::serve(version, &Additions::default(), empty).await
    }

    async fn serve(version: &str, additions: &Additions, empty: &[&str]) -> anyhow::Result<Self> {
        let this = Self { mirror: Mirror::start(), registry: Registry::start() };
        this.publish(version, additions, empty).await?;
        Ok(this)
    }

    /// The value of `artifacts.mirrors`, on one line of YAML.
    pub fn mirrors(&self) -> String {
        json!({"binaries": self.mirror.url(), "registries": {"registry.k8s.io": self.registry.url()}}).to_string()
    }

    /// Adds the binaries and images of a version.
    async fn publish(&self, version: &str, additions: &Additions, empty: &[&str]) -> anyhow::Result<()> {
        let parsed: Version = version.parse().map_err(anyhow::Error::msg)?;
        let machine = Architecture::from_uname(architecture())?;
        let [ours, official] =
            [ArtifactSource::CondaForge, ArtifactSource::Upstream].map(|s| Artifacts::from(s).catalog(parsed, machine));
        let cache = ArtifactCache::new(&shared_cache_dir()?);
        for program in [Program::Kubeadm, Program::Kubelet] {
            let binary = cache.fetch(&ours.binary(program), &drop).await?;
            self.mirror.release(version, program.name(), &fs::read(binary.path)?);
        }
        let mut runtime = BTreeMap::new();
        for program in ours.runtime() {
            let path = cache.fetch(&program, &drop).await?.path;
            runtime.insert(program.name().to_owned(), path);
        }
        let containerd = Artifacts::default().containerd_for(parsed).to_string();
        self.mirror.release_runtime(&containerd, |name| fs::read(&runtime[name]).expect("a cached file"));
        let (shell, adapters) = (image_of(&ours, &ours.pause_image()).await?.1, adapters()?);
        for (image, named) in ours.images(NodeRole::ControlPlane).iter().zip(official.images(NodeRole::ControlPlane)) {
            let name = named.name().trim_start_matches("registry.k8s.io/");
            let (repository, tag) = name.split_once(':').context("no tag")?;
            let pushed = if empty.contains(&repository) {
                let config = json!({"Entrypoint": [repository]});
                self.registry.push(Format::Docker, repository, architecture(), config, &[&[0; 1024]])
            } else {
                let (mut config, layer) = read_image(&cache.fetch(image, &drop).await?.path)?;
                config["Env"] = json!(["PATH=/adapters:/usr/local/bin"]);
                let mut layers = vec![&shell[..], &adapters[..], &layer[..]];
                layers.extend(additions.iptables.as_deref().filter(|_| repository == "kube-proxy"));
                self.registry.push(Format::Docker, repository, architecture(), config, &layers)
            };
            self.registry.tag(Format::Docker, repository, tag, &[pushed]);
        }
        Ok(())
    }

    /// Adds `tools:1`, an image of busybox.
    pub async fn publish_tools(&self) -> anyhow::Result<()> {
        let version = "1.34.3".parse().map_err(anyhow::Error::msg)?;
        let machine = Architecture::from_uname(architecture())?;
        let (text, mistakes) = (b"images: [{name: 'localhost/tools:1', packages: [busybox]}]", &mut Vec::new());
        let spec =
            yaml::parse("spec", text, mistakes).and_then(|node| yaml::decode::<ArtifactsSpec>(&node, mistakes).value);
        let catalog = spec.context("the spec is wrong")?.checked(true, mistakes).catalog(version, machine);
        let (config, layer) = image_of(&catalog, "localhost/tools:1").await?;
        let pushed = self.registry.push(Format::Docker, "tools", architecture(), config, &[&layer]);
        self.registry.tag(Format::Docker, "tools", "1", &[pushed]);
        Ok(())
    }
}

async fn image_of(catalog: &ArtifactCatalog, name: &str) -> anyhow::Result<(Value, Vec<u8>)> {
    let image = catalog.images(NodeRole::Worker).into_iter().find(|image| image.name() == name);
    read_image(&ArtifactCache::new(&shared_cache_dir()?).fetch(&image.context("no such image")?, &drop).await?.path)
}

fn adapters() -> anyhow::Result<Vec<u8>> {
    let mut layer = tar::Builder::new(Vec::new());
    for (name, script) in ADAPTERS {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(script.len() as u64);
        layer.append_data(&mut header, format!("adapters/{name}"), script.as_bytes())?;
    }
    Ok(layer.into_inner()?)
}

/// The run-time configuration and the first layer of an image archive.
pub fn read_image(archive: &Path) -> anyhow::Result<(Value, Vec<u8>)> {
    let mut files = BTreeMap::new();
    for entry in tar::Archive::new(File::open(archive)?).entries()? {
        let (mut entry, mut bytes) = (entry?, Vec::new());
        entry.read_to_end(&mut bytes)?;
        files.insert(entry.path()?.to_string_lossy().replace("blobs/sha256/", "sha256:"), bytes);
    }
    let mut take = |name: Option<&str>| name.and_then(|name| files.remove(name)).context("the archive lacks a file");
    let index: Value = serde_json::from_slice(&take(Some("index.json"))?)?;
    let manifest: Value = serde_json::from_slice(&take(index["manifests"][0]["digest"].as_str())?)?;
    let mut config: Value = serde_json::from_slice(&take(manifest["config"]["digest"].as_str())?)?;
    Ok((config["config"].take(), take(manifest["layers"][0]["digest"].as_str())?))
}
