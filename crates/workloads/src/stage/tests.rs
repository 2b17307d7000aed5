//! The stage without the engine, for what the binary's tests cannot set up.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use async_trait::async_trait;
use orbiter_engine::files::MemoryFiles;
use orbiter_engine::kind::{Cluster, Env, ObservedCluster, Workloads};
use orbiter_engine::model::{ApiAccess, Fleet};
use orbiter_engine::names::{OrbId, Owner, TreePath};
use orbiter_engine::secret::Secret;
use orbiter_engine::shell::{Shell, ShellCommand, ShellOutput, ShellStream};
use orbiter_engine::state::StoredState;
use orbiter_engine::tree::{self, Adapter, Orb, Registry, TreeSource, WorkloadSpecs};
use orbiter_kube::ApiConnection;
use orbiter_testkit::control_plane::ControlPlane;
use orbiter_testkit::ports::closed_port;
use orbiter_testkit::steps;

use super::TreeWorkloads;
use crate::declared::{AdaptedWorkloads, Workload};

/// A cluster that only holds workloads.
struct Unused;

impl orbiter_engine::kind::Reviewable for Unused {}

#[async_trait]
impl Cluster for Unused {
    async fn query(&self, _: &Env, _: &Fleet) -> anyhow::Result<Arc<dyn ObservedCluster>> {
        unreachable!()
    }

    fn kubeconfig(&self, _: &Env, _: &Fleet, _: std::time::Duration) -> anyhow::Result<Secret> {
        unreachable!()
    }
}

/// The workloads, given in flow YAML, of a tree with this `spec`; or its mistakes.
pub fn load(spec: &str, workloads: &str, files: MemoryFiles) -> Result<AdaptedWorkloads, String> {
    Ok(load_tree(spec, workloads, files)?.1.of(&"main".parse().unwrap()))
}

/// What `adapt` makes of this spec of the App `shop`, given in flow YAML; or its mistakes.
pub fn load_app<W: Display>(spec: &str, adapt: Adapter<W>) -> Result<Arc<W>, String> {
    let source = source("{}", &format!("shop: {{kind: App, spec: {{{spec}}}}}"), MemoryFiles::default());
    let mut adapted = None;
    let stage = |specs: WorkloadSpecs<W>| {
        adapted = specs.into_values().flatten().next();
        TreeWorkloads::new(&Arc::default(), WorkloadSpecs::new())
    };
    tree::load_with_workloads(&registry(), &[("App", adapt)].into(), &source, stage).map_err(|it| it.to_string())?;
    Ok(adapted.unwrap().adapted)
}

fn load_tree(spec: &str, workloads: &str, files: MemoryFiles) -> Result<(Orb, Arc<TreeWorkloads>), String> {
    let kinds: [(_, Adapter<Workload>); 3] =
        [("App", crate::app::adapt), ("HelmRelease", crate::helm::adapt), ("TemporalWorker", crate::temporal::adapt)];
    let source = source(spec, workloads, files);
    let stage = |specs| TreeWorkloads::new(&Arc::default(), specs);
    tree::load_with_workloads(&registry(), &kinds.into(), &source, stage).map_err(|error| error.to_string())
}

fn registry() -> Registry {
    Registry::default().cluster("Unused", |_| Some(Arc::new(Unused)))
}

fn source(spec: &str, workloads: &str, files: MemoryFiles) -> TreeSource {
    let tree = format!(
        "kind: Orb\nname: test\nspec: {spec}\nclusters: {{main: {{kind: Unused, workloads: {{{workloads}}}}}}}"
    );
    TreeSource { files: Arc::new(files.with("orb.yml", tree)), dir: Default::default(), vault: None }
}

/// Connects to the shared control plane as a new user.
pub fn connect(tunnels: Vec<Arc<dyn Shell>>) -> ApiConnection {
    let plane = ControlPlane::shared();
    let kubeconfig = Secret::derived(plane.kubeconfig(&plane.new_user()).to_string());
    orbiter_kube::connect(&ApiAccess { kubeconfig, tunnels }).unwrap()
}

/// A fake machine from which the API server can be reached, whatever port is asked for.
#[derive(Default)]
struct Tunnel {
    is_dead: AtomicBool,
    opened: AtomicUsize,
    pumps: parking_lot::Mutex<tokio::task::JoinSet<()>>,
}

#[async_trait]
impl Shell for Tunnel {
    async fn exec(&self, _: ShellCommand) -> anyhow::Result<ShellOutput> {
        unreachable!()
    }

    async fn open_tcp(&self, host: &str, _: u16) -> anyhow::Result<Box<dyn ShellStream>> {
        anyhow::ensure!(!self.is_dead.load(Ordering::Relaxed), "the machine is down");
        self.opened.fetch_add(1, Ordering::Relaxed);
        let mut server = tokio::net::TcpStream::connect((host, ControlPlane::shared().port)).await?;
        let (near, mut far) = tokio::io::duplex(1 << 16);
        self.pumps.lock().spawn(async move { drop(tokio::io::copy_bidirectional(&mut far, &mut server).await) });
        Ok(Box::new(near))
    }
}

#[tokio::test]
async fn objects_and_helm_go_through_a_tunnel_and_through_the_next_when_it_dies() {
    let cluster = ControlPlane::shared();
    let mut kubeconfig = cluster.kubeconfig(&cluster.new_user());
    let (_socket, port) = closed_port();
    kubeconfig["clusters"][0]["cluster"]["server"] = format!("https://localhost:{port}").into();
    let tunnels: [Arc<Tunnel>; 2] = Default::default();
    let api = ApiAccess {
        kubeconfig: Secret::new(kubeconfig.to_string()),
        tunnels: tunnels.iter().map(|tunnel| tunnel.clone() as Arc<dyn Shell>).collect(),
    };
    let (cache, id) = (tempfile::tempdir().unwrap(), OrbId::random());
    let owner = Owner { id: id.clone(), name: "test".parse().unwrap() };
    let stored = Arc::new(StoredState::new(id));
    let env = Env { owner, stored, cache_dir: cache.path().into(), now: jiff::Timestamp::now() };
    let files = MemoryFiles::default().with("chart/Chart.yaml", "{apiVersion: v2, name: a, version: 1.0.0}");
    let template = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: tunnelled}\ndata:\n  by: {{ .Values.by }}";
    let files = files.with("chart/templates/a.yaml", template);

    for (tunnel, by) in tunnels.iter().zip(["first", "second"]) {
        let workload = format!("a: {{kind: HelmRelease, spec: {{chart: chart, values: {{by: {by}}}}}}}");
        let (mut orb, stage) = load_tree("{}", &workload, files.clone()).unwrap();
        let (name, entries) = orb.workloads.pop_first().unwrap();
        let set =
            orbiter_engine::kind::WorkloadSet { cluster: TreePath::cluster(&name), entries, rules: Default::default() };
        for step in stage.query(&env, &api, &set).await.unwrap().plan(&env, &set).steps {
            (step.work)(steps::context()).await.unwrap();
        }
        assert_eq!(cluster.get("default", "configmap/tunnelled")["data"]["by"], by);
        let opened = tunnel.opened.load(Ordering::Relaxed);
        for _ in 0..5 {
            orbiter_kube::connect(&api).unwrap().server_version().await.unwrap();
        }
        assert!(opened > 0 && tunnel.opened.load(Ordering::Relaxed) == opened, "connections are kept");
        tunnel.is_dead.store(true, Ordering::Relaxed);
        let mut pumps = std::mem::take(&mut *tunnel.pumps.lock());
        pumps.shutdown().await;
        tokio::task::yield_now().await;
    }
    let error = orbiter_kube::connect(&api).unwrap().server_version().await.unwrap_err().to_string();
    assert!(error.contains("cannot connect to localhost"), "{error}");
    assert!(error.contains("through SSH: the machine is down"), "{error}");
}
