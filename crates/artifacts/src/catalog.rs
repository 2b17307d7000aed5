//! Which binaries and images a cluster needs. This does no I/O, so planners can use it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;
use url::Url;

use crate::artifact::{Architecture, Artifact, ImageRecipe, Packages, Recipe, strings};
use crate::etcd::EtcdVersion;
use crate::image_tags::ImageTags;
use crate::reference::ImageReference;
use crate::runtime::{self, ContainerdVersion, RUNTIME_PROGRAMS};
use crate::version::Version;

const CONTROL_PLANE: [&str; 3] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];
/// kubeadm picks etcd's flags by the tag, so it must be the true version: that of Debian 13.
const DEBIAN_ETCD: EtcdVersion = EtcdVersion::new(5, 16);
const DEBIAN_CONTAINERD: ContainerdVersion = ContainerdVersion([1, 7, 24]);
const CONDA_COREDNS: &str = "1.8.4";
/// Before an upgrade kubeadm runs the pause image with `-v`, and waits for it to succeed.
const PAUSE: [&str; 4] = ["dash", "-c", "[ $# != 0 ] || exec catatonit -P", "pause"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ArtifactSource {
    /// The official release binaries and images, or mirrors of them.
    #[default]
    Upstream,
    /// conda-forge's binaries, and images that are assembled from them on the bastion.
    CondaForge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    Kubeadm,
    Kubelet,
    Etcdutl,
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kubeadm => "kubeadm",
            Self::Kubelet => "kubelet",
            Self::Etcdutl => "etcdutl",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeRole {
    ControlPlane,
    Worker,
}

/// Where a source's images differ from the official ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ImageDifferences {
    /// The kube-proxy image has no iptables.
    pub nftables_only: bool,
    /// CoreDNS does not start while its Corefile has a line that begins with one of these words.
    pub rejected_corefile_directives: &'static [&'static str],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ArtifactAvailability {
    Available,
    /// The source says that it has no such version. The text reads "cause; next step".
    Missing(String),
    /// The source gave no clear answer in time.
    Unknown,
}

/// What the source has answered, and when. Clones of an [`Artifacts`] share it.
pub(crate) type AvailabilityCache = Arc<Mutex<BTreeMap<(Version, Architecture), (Instant, ArtifactAvailability)>>>;

/// A checked `artifacts` key.
#[derive(Clone, Debug, Default)]
pub struct Artifacts {
    pub(crate) source: ArtifactSource,
    pub(crate) binary_mirror: Option<Url>,
    pub(crate) runtime_mirror: Option<Url>,
    pub(crate) registry_mirrors: BTreeMap<String, Url>,
    /// An image without a recipe is pulled.
    pub(crate) extra_images: BTreeMap<ImageReference, Option<ImageRecipe>>,
    pub(crate) answers: AvailabilityCache,
    /// The version of etcd that the spec asks for.
    pub pinned_etcd: Option<EtcdVersion>,
    /// What the kubeadm of each release has answered. An answer stays in force after Orbiter has learnt the minor,
    /// so that a newer Orbiter restarts nothing.
    pub asked_tags: BTreeMap<Version, ImageTags>,
}

impl From<ArtifactSource> for Artifacts {
    fn from(source: ArtifactSource) -> Self {
        Self { source, ..Self::default() }
    }
}

impl Artifacts {
    pub fn image_differences(&self) -> ImageDifferences {
        match self.source {
            ArtifactSource::Upstream => ImageDifferences::default(),
            ArtifactSource::CondaForge => {
                ImageDifferences { nftables_only: true, rejected_corefile_directives: &["disable"] }
            }
        }
    }

    /// The versions that an upgrade goes through: one in each minor between the two, and then `to`.
    pub fn upgrade_path(&self, from: Version, to: Version) -> Vec<Version> {
        let between = (from.minor()..to.minor()).skip(1).map(Version::stop_in);
        if from < to { between.chain([to]).collect() } else { Vec::new() }
    }

    /// Whether the release's kubeadm has yet to be asked for its images. Until then, its catalog is only a guess.
    pub fn needs_asking(&self, version: Version) -> bool {
        version.is_unknown() && !self.asked_tags.contains_key(&version)
    }

    /// The file that holds the answer of the release's kubeadm. It is the same for all architectures.
    pub fn image_list(&self, version: Version) -> Artifact {
        let kubeadm = self.catalog(version, Architecture::Amd64).binary(Program::Kubeadm);
        let recipe = Recipe::ImageList { tag: version.tag(), kubeadm: Box::new(kubeadm.recipe) };
        Artifact { name: "kubeadm's list of images".to_owned(), recipe, ..kubeadm }
    }

    /// The containerd that a node gets along with this version of Kubernetes.
    pub fn containerd_for(&self, version: Version) -> ContainerdVersion {
        match self.source {
            ArtifactSource::Upstream => version.release().containerd,
            ArtifactSource::CondaForge => DEBIAN_CONTAINERD,
        }
    }

    /// The only version of etcd that the source has, if it offers no choice.
    pub fn only_etcd(&self) -> Option<EtcdVersion> {
        (self.source == ArtifactSource::CondaForge).then_some(DEBIAN_ETCD)
    }

    /// The version of etcd for this version of Kubernetes if the spec pins none.
    pub fn default_etcd(&self, version: Version) -> EtcdVersion {
        let known = EtcdVersion::current(version.release().etcd_minor);
        let asked = self.asked_tags.get(&version).map(|tags| tags.etcd);
        self.only_etcd().unwrap_or(known.max(asked.unwrap_or(known)))
    }

    /// The version of etcd for a new cluster, and the goal of an upgrade. A pin does not apply to the earlier stops of
    /// an upgrade whose kubeadm cannot run its minor yet.
    pub fn etcd_for(&self, version: Version) -> EtcdVersion {
        let default = self.default_etcd(version);
        self.pinned_etcd.filter(|pin| pin.minor() <= default.minor() || version.is_unknown()).unwrap_or(default)
    }

    /// The etcd that a control plane gets if it is to run `wanted`, or with `None` that of a new cluster.
    pub fn etcd_to_send(&self, version: Version, wanted: Option<EtcdVersion>) -> EtcdVersion {
        self.only_etcd().or(wanted).unwrap_or_else(|| self.etcd_for(version))
    }

    /// The versions that a cluster at `version` needs. With `from`, also those of the upgrade.
    pub fn versions(&self, from: Option<Version>, version: Version) -> Vec<Version> {
        let path = from.map(|from| self.upgrade_path(from, version)).unwrap_or_default();
        if path.is_empty() { vec![version] } else { path }
    }

    /// Every artifact that a cluster at `version` can need, for a restore too. With `from`, also those of the upgrade.
    pub fn all(&self, from: Option<Version>, version: Version, architectures: &[Architecture]) -> Vec<Artifact> {
        let versions = self.versions(from, version);
        let mut all: Vec<_> = versions.iter().filter(|it| it.is_unknown()).map(|it| self.image_list(*it)).collect();
        for catalog in versions.iter().flat_map(|version| architectures.iter().map(|it| self.catalog(*version, *it))) {
            all.extend([Program::Kubeadm, Program::Kubelet, Program::Etcdutl].map(|program| catalog.binary(program)));
            all.extend(catalog.runtime());
            all.extend(catalog.images(NodeRole::ControlPlane));
        }
        // The etcd that runs may have to get a later patch before it leaves its minor.
        if let Some(from) = from.filter(|from| self.default_etcd(*from).minor() < self.etcd_for(version).minor()) {
            let catalog = |it: &Architecture| self.catalog(from, *it).with_etcd(Some(self.default_etcd(from)));
            all.extend(architectures.iter().map(|architecture| catalog(architecture).etcd_image()));
        }
        all
    }

    pub fn catalog(&self, version: Version, architecture: Architecture) -> ArtifactCatalog {
        let (etcd, known) = (self.etcd_for(version), version.release());
        let tags = match self.asked_tags.get(&version) {
            Some(asked) => ImageTags { etcd, ..asked.clone() },
            None => ImageTags { etcd, coredns: known.coredns.to_owned(), pause: known.pause.to_owned() },
        };
        ArtifactCatalog { artifacts: self.clone(), version, architecture, tags }
    }
}

/// The artifacts of one Kubernetes version, for one architecture.
#[derive(Clone, Debug)]
pub struct ArtifactCatalog {
    artifacts: Artifacts,
    version: Version,
    architecture: Architecture,
    tags: ImageTags,
}

impl ArtifactCatalog {
    /// With this version of etcd in place of a new cluster's, if there is one and the source has it.
    pub fn with_etcd(mut self, etcd: Option<EtcdVersion>) -> Self {
        self.tags.etcd = self.artifacts.etcd_to_send(self.version, etcd);
        self
    }

    pub fn binary(&self, program: Program) -> Artifact {
        let is_etcd = program == Program::Etcdutl;
        let recipe = match (self.artifacts.source, is_etcd) {
            (ArtifactSource::Upstream, false) => Recipe::Release(self.version.tag()),
            (ArtifactSource::Upstream, true) => {
                Recipe::InImage(ImageReference::kubernetes("etcd", &self.tags.etcd.with_etcdutl().tag()))
            }
            (ArtifactSource::CondaForge, false) => Recipe::InPackages(self.conda_kubernetes()),
            (ArtifactSource::CondaForge, true) => Recipe::InPackages(Packages::system()),
        };
        self.artifact(program.name(), recipe)
    }

    /// The programs of the container runtime.
    pub fn runtime(&self) -> Vec<Artifact> {
        let containerd = self.artifacts.containerd_for(self.version);
        let recipe = |program: &str| match self.artifacts.source {
            ArtifactSource::Upstream => runtime::official(program, containerd, self.architecture),
            ArtifactSource::CondaForge => runtime::of_debian(program),
        };
        RUNTIME_PROGRAMS.map(|program| self.artifact(program, recipe(program))).into()
    }

    /// All images that a node of the role needs, the spec's extra ones included.
    pub fn images(&self, role: NodeRole) -> Vec<Artifact> {
        let tag = self.version.tag();
        let kubernetes = || Some(self.conda_kubernetes());
        let coredns = Packages::conda([format!("coredns={CONDA_COREDNS}")], ["coredns"]);
        let mut images = vec![
            self.image("pause", &self.tags.pause, None, &["dash", "catatonit"], &PAUSE),
            self.image("kube-proxy", &tag, kubernetes(), &["kube-proxy", "nft"], &["kube-proxy"]),
            self.image("coredns/coredns", &self.coredns_tag(), Some(coredns), &["coredns"], &["coredns"]),
        ];
        if role == NodeRole::ControlPlane {
            images.push(self.etcd_image());
            images.extend(CONTROL_PLANE.map(|name| self.image(name, &tag, kubernetes(), &[name], &[name])));
        }
        for (reference, image_recipe) in &self.artifacts.extra_images {
            let recipe = image_recipe.clone().map_or_else(|| Recipe::Pull(reference.clone()), Recipe::Assemble);
            let extra = self.artifact(reference, recipe);
            // Two images of one name would replace each other for ever.
            if images.iter().all(|image| image.name != extra.name) {
                images.push(extra);
            }
        }
        images
    }

    /// For kubeadm's `etcd.local.imageTag`.
    pub fn etcd_tag(&self) -> String {
        self.tags.etcd.tag()
    }

    /// For kubeadm's `dns.imageTag`.
    pub fn coredns_tag(&self) -> String {
        match self.artifacts.source {
            ArtifactSource::Upstream => self.tags.coredns.clone(),
            ArtifactSource::CondaForge => format!("v{CONDA_COREDNS}"),
        }
    }

    /// The full reference, for containerd's sandbox image. It is the one that this version's kubeadm looks for.
    pub fn pause_image(&self) -> String {
        ImageReference::kubernetes("pause", &self.tags.pause).to_string()
    }

    fn etcd_image(&self) -> Artifact {
        self.image("etcd", &self.etcd_tag(), None, &["etcd", "etcdctl", "etcdutl"], &["etcd"])
    }

    fn conda_kubernetes(&self) -> Packages {
        let specs = ["client", "node", "server"].map(|part| format!("kubernetes-{part}=={}", self.version));
        Packages::conda(specs, CONTROL_PLANE.iter().chain(&["kube-proxy", "kubeadm", "kubectl", "kubelet"]))
    }

    /// `conda`, `programs` and `entry` say how the image is assembled when the source is conda-forge.
    fn image(&self, name: &str, tag: &str, conda: Option<Packages>, programs: &[&str], entry: &[&str]) -> Artifact {
        let reference = ImageReference::kubernetes(name, tag);
        // Debian 13's nft makes sets that crash an older nft on the host. The official image has Debian 12's too.
        let old_nft = programs.contains(&"nft").then(|| Packages::OldDebian(strings(["netbase", "nftables"])));
        let recipe = match self.artifacts.source {
            ArtifactSource::Upstream => Recipe::Pull(reference.clone()),
            ArtifactSource::CondaForge => Recipe::Assemble(ImageRecipe {
                packages: conda.into_iter().chain([old_nft.unwrap_or_else(Packages::system)]).collect(),
                programs: strings(programs),
                entrypoint: strings(entry),
                command: Vec::new(),
            }),
        };
        self.artifact(reference, recipe)
    }

    fn artifact(&self, name: impl ToString, recipe: Recipe) -> Artifact {
        let mirror = match &recipe {
            Recipe::Release(_) => self.artifacts.binary_mirror.as_ref(),
            Recipe::Download { .. } | Recipe::InArchive { .. } => self.artifacts.runtime_mirror.as_ref(),
            Recipe::Pull(image) | Recipe::InImage(image) => self.artifacts.registry_mirrors.get(&image.registry),
            _ => None,
        };
        Artifact { mirror: mirror.cloned(), ..Artifact::new(name, self.architecture, recipe) }
    }
}
