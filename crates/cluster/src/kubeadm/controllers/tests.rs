//! Rounds of the controllers against a real API server. The machines are simulated.

use std::sync::Arc;
use std::time::Duration;

use orbiter_artifacts::NodeRole;
use orbiter_engine::kind::{ClusterPlan, Env};
use orbiter_engine::model::{ApiAccess, Fleet, Needs, PoolNeed};
use orbiter_engine::names::{OrbId, Owner};
use orbiter_engine::secret::Secret;
use orbiter_engine::state::StoredState;
use orbiter_kube::{ApiConnection, Json};
use orbiter_testkit::control_plane::ControlPlane;
use orbiter_testkit::project::eventually;
use orbiter_testkit::steps;
use serde_json::{Value, json};

use super::ControllerCaches;
use super::access::user_kubeconfig;
use crate::kubeadm::config::ClusterConfig;
use crate::kubeadm::config::access::{Grant, GrantScope};
use crate::kubeadm::config::controllers::ControllersConfig;
use crate::kubeadm::observe::RoundContext;
use crate::kubeadm::state::ClusterState;
use crate::kubeadm::tests::simulator::Simulator;
use crate::kubeadm::tests::{name, pool};

struct Rig {
    plane: &'static ControlPlane,
    /// Also the name of the test's namespace.
    user: String,
    connection: ApiConnection,
    config: ClusterConfig,
    state: ClusterState,
    env: Env,
    fleet: Fleet,
    caches: ControllerCaches,
    last: ClusterPlan,
}

impl Rig {
    fn new() -> Self {
        // The simulator has a runtime of its own, which cannot run on the test's thread.
        let simulate = || {
            let simulator = Simulator::running(1, 1, false);
            (simulator.config.clone(), simulator.state())
        };
        let (plane, (config, state)) = (ControlPlane::shared(), std::thread::spawn(simulate).join().unwrap());
        let (user, id) = (plane.new_user(), OrbId::random());
        plane.run("kubectl", &["create", "namespace", &user], "").exits(0);
        let kubeconfig = Secret::derived(plane.kubeconfig(&user).to_string());
        let connection = orbiter_kube::connect(&ApiAccess { kubeconfig, tunnels: Vec::new() }).unwrap();
        let (owner, stored) = (Owner { id: id.clone(), name: name("test") }, Arc::new(StoredState::new(id)));
        let env = Env { owner, stored, cache_dir: "/nonexistent".into(), now: jiff::Timestamp::UNIX_EPOCH };
        let (fleet, caches, last) = Default::default();
        Self { plane, user, connection, config, state, env, fleet, caches, last }
    }

    fn context(&self) -> RoundContext<'_> {
        RoundContext { config: &self.config, env: &self.env, fleet: &self.fleet, keys: None, record: None }
    }

    fn configure(&mut self, edit: impl FnOnce(&mut ControllersConfig)) {
        let mut config = ControllersConfig::default();
        edit(&mut config);
        self.config.controllers = Arc::new(config);
    }

    /// Runs the steps of one round, and returns their actions and the codes of the waits.
    async fn round(&mut self) -> Vec<String> {
        let pools = [(pool(NodeRole::Worker), PoolNeed::default())].into();
        let mut planned = ClusterPlan { needs: Some(Needs { pools, ..Needs::default() }), ..ClusterPlan::default() };
        self.caches.read(&self.context(), &self.connection).await.plan(&self.context(), &self.state, &mut planned);
        let mut trials = json!(self.env.stored.trials);
        for (path, subject, value) in &planned.plan.last_good {
            trials.put(&["lastGood", path.as_str(), subject.as_str()], value.clone());
        }
        Arc::make_mut(&mut self.env.stored).trials = serde_json::from_value(trials).unwrap();
        self.env.now += Duration::from_secs(1);
        let mut said: Vec<_> = planned.plan.waiting.iter().map(|wait| wait.code.clone()).collect();
        for step in std::mem::take(&mut planned.plan.steps) {
            said.push(step.summary());
            (step.work)(steps::context()).await.unwrap();
        }
        self.last = planned;
        said
    }

    async fn grant(&mut self, line: Option<(&str, GrantScope)>) -> Vec<String> {
        let grant = line.map(|(role, scope)| ("ben".to_owned(), Grant { role: role.to_owned(), scope }));
        self.configure(|config| config.access.grants.extend(grant));
        self.round().await
    }

    async fn token(&self) -> anyhow::Result<Value> {
        user_kubeconfig(&self.context(), Ok(self.connection.clone()), "ben", Duration::from_hours(1)).await
    }

    async fn may_read(&self, user: &Value, namespace: &str) -> bool {
        let mut kubeconfig = self.plane.kubeconfig(&self.user);
        kubeconfig["users"][0]["user"] = user.clone();
        let access = ApiAccess { kubeconfig: Secret::derived(kubeconfig.to_string()), tunnels: Vec::new() };
        let maps = orbiter_kube::ServedResource::core("configmaps");
        orbiter_kube::connect(&access).unwrap().list(&maps, namespace, "", orbiter_kube::Detail::Metadata).await.is_ok()
    }

    async fn await_change(&self) {
        tokio::time::timeout(Duration::from_mins(1), self.caches.changed()).await.unwrap();
    }
}

#[tokio::test]
async fn a_person_has_what_their_line_says_and_no_earlier_kubeconfig_comes_back() {
    let mut rig = Rig::new();
    let own = rig.user.clone();
    let only = |names: &[&str]| GrantScope::Namespaces(names.iter().map(|name| (*name).to_owned()).collect());
    assert!(rig.token().await.unwrap_err().to_string().contains("is not in `access`"));
    assert_eq!(rig.grant(Some(("veiw", only(&[&own])))).await, ["access-no-role", "create the account"]);
    assert_eq!(
        rig.grant(Some(("view", only(&[&own, "absent"])))).await,
        ["access-no-namespace", &format!("grant view in {own}")]
    );
    assert_eq!(rig.grant(Some(("view", only(&[&own])))).await, [""; 0]);
    let first = rig.token().await.unwrap();
    eventually("ben may read", async || rig.may_read(&first, &own).await).await;
    assert!(!rig.may_read(&first, "default").await);

    for _ in 0..2 {
        assert_eq!(rig.grant(Some(("view", GrantScope::Unstated))).await, ["access-namespaces-dropped"]);
    }
    let widened = rig.grant(Some(("view", GrantScope::WholeCluster))).await;
    assert_eq!(widened, [format!("revoke view in {own}, grant view in the whole cluster")]);
    eventually("ben may read everywhere", async || rig.may_read(&first, "default").await).await;

    let bindings = ["get", "clusterrolebindings", "--selector=orbiter/access", "--output=json"];
    let mut backup = rig.plane.run("kubectl", &bindings, "").exits(0).json()["items"][0].take();
    assert_eq!(rig.grant(None).await, ["revoke view in the whole cluster, revoke the issued kubeconfigs"]);
    eventually("ben is shut out", async || !rig.may_read(&first, &own).await).await;
    for key in ["uid", "resourceVersion"] {
        backup.take_at(&["metadata", key]);
    }
    rig.plane.apply("default", &backup.to_string());
    assert_eq!(rig.grant(None).await, ["revoke view in the whole cluster"]);

    rig.grant(Some(("view", GrantScope::Unstated))).await;
    let second = rig.token().await.unwrap();
    eventually("ben is back", async || rig.may_read(&second, "default").await).await;
    assert!(!rig.may_read(&first, "default").await);
    super::access::unmark(&rig.connection).await.unwrap();
    assert_eq!(rig.grant(None).await, [""; 0]);
}

#[tokio::test]
async fn a_new_claim_or_service_is_noticed_and_a_round_without_one_sends_no_request() {
    let mut rig = Rig::new();
    let configure = |rig: &mut Rig, addresses: &[&str]| {
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        rig.configure(|config| {
            config.storage.is_enabled = Some(true);
            config.services.pools.insert(pool(NodeRole::Worker), addresses);
        });
    };
    configure(&mut rig, &["192.0.2.7"]);
    // Until a watch has been accepted, each round lists again.
    let come_to_rest = async |rig: &mut Rig| {
        for _ in 0..30 {
            tokio::time::sleep(Duration::from_millis(1500)).await;
            let before = rig.plane.requests(&rig.user).len();
            if rig.round().await.is_empty() && rig.plane.requests(&rig.user).len() == before {
                return;
            }
        }
        panic!("every round sends requests: {:#?}", rig.plane.requests(&rig.user));
    };
    come_to_rest(&mut rig).await;
    let class = rig.plane.get("default", "storageclass/orbiter-local");
    assert_eq!(class.annotation("storageclass.kubernetes.io/is-default-class"), Some("true"));

    let annotations = json!({
        "volume.kubernetes.io/selected-node": "gone", "volume.kubernetes.io/storage-provisioner": "orbiter/local",
    });
    let claim = json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "db", "annotations": annotations},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    });
    let service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "dns"},
        "spec": {"type": "LoadBalancer", "ports": [{"port": 53, "protocol": "UDP"}]},
    });
    let objects = [(claim, "ask for another node, as gone is gone"), (service, "give it the address 192.0.2.7")];
    for (object, step) in objects {
        rig.plane.apply(&rig.user, &object.to_string());
        loop {
            rig.await_change().await;
            if rig.round().await.iter().any(|said| said == step) {
                break;
            }
        }
    }
    come_to_rest(&mut rig).await;
    let needs = &rig.last.needs.as_ref().unwrap().pools[&pool(NodeRole::Worker)];
    assert_eq!(needs.services.as_ref().unwrap()[0].ports, [(17, 53)].into());

    configure(&mut rig, &[]);
    assert_eq!(rig.round().await, ["take the address 192.0.2.7 back"]);
    assert!(rig.plane.get(&rig.user, "service/dns")["status"]["loadBalancer"]["ingress"].is_null());
}
