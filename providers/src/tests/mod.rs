//! The providers, from YAML to plans. Nothing here starts a machine.

mod balancer;
mod pools;
mod requests;
mod services;
mod spec;
mod text;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use orbiter_engine::disruption::Change;
use orbiter_engine::files::{MemoryFiles, RepoPath};
use orbiter_engine::kind::{Env, ObservedProvider, Provider};
use orbiter_engine::model::{Host, Machine, ProbeResult};
use orbiter_engine::names::{Name, OrbId, Owner};
use orbiter_engine::plan::{Goal, Plan};
use orbiter_engine::shell::{Shell, ShellCommand, ShellOutput, ShellStream};
use orbiter_engine::state::StoredState;
use orbiter_engine::tree::{self, Adapter, LoadError, Orb, Registry, TreeSource};
use serde_json::{Value, json};

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn env() -> Env {
    let owner = Owner { id: OrbId::random(), name: name("test") };
    let stored = Arc::new(StoredState::new(owner.id.clone()));
    Env { owner, stored, cache_dir: "/nonexistent".into(), now: jiff::Timestamp::UNIX_EPOCH }
}

struct NoShell;

#[async_trait]
impl Shell for NoShell {
    async fn exec(&self, _: ShellCommand) -> anyhow::Result<ShellOutput> {
        anyhow::bail!("a planner runs nothing")
    }

    async fn open_tcp(&self, _: &str, _: u16) -> anyhow::Result<Box<dyn ShellStream>> {
        anyhow::bail!("a planner opens nothing")
    }
}

pub fn host(machine: Arc<Machine>, probe_result: ProbeResult) -> Host {
    Host { machine, probe_result, shell: Arc::new(NoShell), goal: Goal::Present, busy: false, paused: false }
}

/// Changes the record of trials in the form that the state branch has.
fn edit_trials(env: &mut Env, edit: impl FnOnce(&mut Value)) {
    let mut trials = json!(env.stored.trials);
    edit(&mut trials);
    Arc::make_mut(&mut env.stored).trials = serde_json::from_value(trials).unwrap();
}

/// Stores the plan's last good values, as the engine does.
pub fn update_state(env: &mut Env, plan: &Plan) {
    for (path, subject, value) in &plan.last_good {
        edit_trials(env, |trials| trials["lastGood"][path.as_str()][subject] = value.clone());
    }
}

pub fn fail(env: &mut Env, change: &Change) {
    let attempt = json!({"id": "1", "node": "providers/dc", "machine": "a", "changes": [change], "cause": "", "commit": "", "at": env.now});
    edit_trials(env, |trials| trials["failed"] = json!([attempt]));
}

/// Loads an orb with this one provider, `dc`.
fn load(provider: &str) -> Result<Arc<dyn Provider>, LoadError> {
    load_with(provider, crate::local::adapt)
}

/// `probe` adapts the kind `Probe`.
pub fn load_with(provider: &str, probe: Adapter<dyn Provider>) -> Result<Arc<dyn Provider>, LoadError> {
    Ok(load_orb(provider, probe)?.providers["dc"].adapted.clone())
}

fn load_orb(provider: &str, probe: Adapter<dyn Provider>) -> Result<Orb, LoadError> {
    let orb = "{kind: Orb, name: test, spec: {vars: {zone: a}}, providers: {dc: {include: dc.yml}}}";
    let files = MemoryFiles::default().with("orb.yml", orb).with("dc.yml", provider);
    let files = files.with("motd.j2", "zone {{ zone }}\n").with("logo.bin", [0, 255]);
    let files = files.with("key.asc", "-----BEGIN PGP PUBLIC KEY BLOCK-----\n");
    let files = Arc::new(files.with("secrets/one.age", "").with("secrets/two.age", ""));
    let registry = Registry::default().provider("StaticProvider", crate::static_provider::adapt);
    let registry = registry.provider("LocalProvider", crate::local::adapt).provider("Probe", probe);
    let registry = registry.provider("GceProvider", crate::gce::adapt);
    let registry = registry.provider("CloudscaleProvider", crate::cloudscale::adapt);
    tree::load(&registry, &TreeSource { files, dir: RepoPath::default(), vault: None })
}

fn observe(provider: &str) -> Arc<dyn ObservedProvider> {
    let provider = load(provider).unwrap_or_else(|error| panic!("{error}"));
    futures::executor::block_on(provider.query(&env())).unwrap()
}

fn machines(provider: &str) -> BTreeMap<Name, Arc<Machine>> {
    observe(provider).inventory().machines.into_iter().map(|machine| (machine.name.clone(), machine)).collect()
}

/// Asserts that the provider has exactly these mistakes, each known by a part of its text.
#[track_caller]
pub fn assert_mistakes(provider: &str, expected: &[&str]) {
    let found = load(provider).err().map(|error| error.to_string()).unwrap_or_default();
    for part in expected {
        assert!(found.contains(part), "{part:?} is not in:\n{found}");
    }
    assert_eq!(found.lines().count(), expected.len(), "{found}");
}
