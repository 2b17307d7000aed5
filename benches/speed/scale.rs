//! `validate` and a round of planning for 5,000 simulated machines and 10,000 real objects, against a tenth of each.
//!
//! The machines are simulated: each is one cached probe of the same converged host, under an id of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use async_trait::async_trait;
use orbiter_engine::kind::{Env, HostInput, HostPlan, Hosts, ObservedHost, Probed};
use orbiter_engine::model::{Facts, FactsRequest, Machine, SshAccess};
use orbiter_engine::names::{MachineId, Name};
use orbiter_engine::report::State;
use orbiter_engine::run::{Engine, EngineParts, RunMode, RunRequest};
use orbiter_engine::shell::Shell;
use orbiter_engine::tree::{self, Registry, TreeSource};
use orbiter_host::SshHosts;
use orbiter_repo::{Identity, Repository, RepositoryOptions, StateBranch, StateOptions};
use orbiter_testkit::project::Project;
use tokio::sync::Mutex;

use crate::figures::{Figure, FigureTarget, medians, seconds, timed, with_peak_memory};
use crate::fleet::{BenchFleet, files};
use crate::hosts::takeoff;

/// Names a checkout. The benchmark then only plans it, in a process whose memory holds nothing else.
pub const PLANNER: &str = "PLAN_SIMULATED";

pub fn run() -> Vec<Figure> {
    let fleet = BenchFleet::start(2);
    let (small, large) = (prepare(&fleet, 0, 500), prepare(&fleet, 1, 5000));
    let validate = |project: &Project| timed(&mut project.command(&["validate"])).0;
    let [validate_small, validate_large] = medians(7, |_| [validate(&small), validate(&large)]);
    let (validate_memory, _) = with_peak_memory(&large.command(&["validate"]));
    let [(_, plan_small), (plan_memory, plan_large)] = [small, large].map(|project| {
        let mut planner = Command::new(std::env::current_exe().expect("we have a path"));
        let (memory, run) = with_peak_memory(planner.env(PLANNER, project.dir()).current_dir(project.scratch("")));
        (memory, run.stdout.trim().parse().expect("a time"))
    });
    vec![
        Figure::ratio("validate / a tenth", validate_large, validate_small, FigureTarget::AtMost(12.0)),
        Figure::plain("its peak memory in MB", validate_memory, FigureTarget::AtMost(250.0)),
        Figure::ratio("a round of planning / a tenth", plan_large, plan_small, FigureTarget::AtMost(12.0)),
        Figure::plain("its peak memory in MB", plan_memory, FigureTarget::AtMost(250.0)),
    ]
}

/// Converges one host and the objects for real, then lists the other machines, at addresses that are never called.
fn prepare(fleet: &BenchFleet, host: usize, machines: u32) -> Project {
    let (real, files) = (fleet.hosts[host], files(20, 0));
    let project =
        crate::objects::project(&fleet.tree(&[real], &files), &format!("scale-{host}"), 2 * machines as usize);
    takeoff(&project);
    let others = (1..machines).map(|number| SocketAddr::from((Ipv4Addr::from_bits(0x7f01_0000 + number), 9)));
    let mut tree = fleet.tree(&[real].into_iter().chain(others).collect::<Vec<_>>(), &files);
    let converged: serde_json::Value = serde_json::from_str(&project.read("orb.yml")).expect("we wrote it as JSON");
    tree["clusters"] = converged["clusters"].clone();
    project.commit_tree(&format!("{tree:#}"));
    project
}

/// Prints the median time of a round. The current folder is the project's.
pub fn plan(checkout: &Path) {
    let runtime = &crate::daemon::RUNTIME;
    let (mut engine, request) = runtime.block_on(load(checkout)).expect("a valid tree");
    let mut round = || {
        let (outcome, _) = runtime.block_on(engine.preview(&request));
        let report = &outcome.report;
        assert!(report.state == State::Converged && outcome.is_complete, "{:.2000}", format!("{report:?}"));
    };
    round();
    let [median] = medians(5, |_| [seconds(&mut round)]);
    println!("{median}");
}

async fn load(checkout: &Path) -> anyhow::Result<(Engine, RunRequest)> {
    #[allow(deprecated, reason = "ring is the one TLS provider of the workspace")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let (repo, cache_dir) = (Some(checkout.display().to_string()), std::path::absolute("cache")?);
    let repository =
        Repository::open(RepositoryOptions { repo, cache_dir: cache_dir.clone(), ..RepositoryOptions::default() })?;
    let (tip, identity) = (repository.fetch().await?, Identity::load(Path::new("identity.txt"))?);
    let registry = Registry::default()
        .provider("StaticProvider", orbiter_providers::static_provider::adapt)
        .cluster("ExternalCluster", orbiter_cluster::external::adapt);
    let kinds = [("Manifests", orbiter_workloads::manifests::adapt as tree::Adapter<_>)].into();
    let stage = |specs| orbiter_workloads::TreeWorkloads::new(&Arc::default(), specs);
    let source =
        TreeSource { files: tip.files, dir: repository.dir().clone(), vault: Some(Arc::new(identity.clone())) };
    let orb = Arc::new(tree::load_with_workloads(&registry, &kinds, &source, stage)?.0);
    let options = StateOptions { identity: Some(identity), ..StateOptions::default() };
    let store = Arc::new(StateBranch::open(&repository, &orb.name, options).await?);
    let listed = orb.providers.values().find_map(|provider| provider.adapted.listed()).expect("a static provider");
    let hosts =
        Arc::new(Simulated { real: SshHosts::new(None), access: listed[0].ssh.clone(), cache: Mutex::default() });
    let engine = Engine::new(EngineParts { hosts, store, cache_dir, observer: Arc::new(drop) });
    Ok((engine, RunRequest { orb, commit: tip.id, mode: RunMode::Takeoff }))
}

struct Simulated {
    real: SshHosts,
    access: SshAccess,
    cache: Mutex<BTreeMap<Name, Arc<dyn ObservedHost>>>,
}

#[async_trait]
impl Hosts for Simulated {
    fn shell(&self, env: &Env, machine: &Machine) -> Arc<dyn Shell> {
        self.real.shell(env, machine)
    }

    fn retain(&self, _: &BTreeSet<Name>) {}

    async fn probe(&self, env: &Env, machine: &Machine, request: &FactsRequest, check: Option<&str>) -> Probed {
        let mut cache = self.cache.lock().await;
        if !cache.contains_key(&machine.name) {
            let stand_in = Machine { name: "h0".parse().expect("a name"), ssh: self.access.clone(), ..machine.clone() };
            let observed = Box::pin(self.real.probe(env, &stand_in, request, check)).await?;
            // The engine needs only the mark from the facts. The host planner reads the real probe.
            let mut facts = Facts { mark: observed.facts().mark.clone(), ..Facts::default() };
            facts.mark.as_mut().expect("the host is converged").machine = MachineId::random();
            cache.insert(machine.name.clone(), Arc::new(Renamed { observed, facts: Arc::new(facts) }));
        }
        Ok(cache[&machine.name].clone())
    }
}

struct Renamed {
    observed: Arc<dyn ObservedHost>,
    facts: Arc<Facts>,
}

impl ObservedHost for Renamed {
    fn facts(&self) -> Arc<Facts> {
        self.facts.clone()
    }

    fn plan(&self, input: &HostInput<'_>) -> HostPlan {
        self.observed.plan(input)
    }
}
