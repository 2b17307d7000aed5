//! The hosts stage against real machines with sshd and systemd.

mod access;
mod crashes;
mod files;
mod packages;
mod services;
mod text;
mod transport;
mod undo;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use orbiter_engine::kind::{Env, HostInput, HostPlan, Hosts, ObservedHost};
use orbiter_engine::model::{
    DesiredFile, DesiredHost, Facts, FactsRequest, Host, Machine, PoolDemand, ProbeResult, SshAccess,
};
use orbiter_engine::names::{OrbId, Owner, PoolRef, TreePath};
use orbiter_engine::plan::{Goal, StepError};
use orbiter_engine::secret::Content;
use orbiter_engine::shell::{Shell, ShellCommand};
use orbiter_engine::state::StoredState;
use orbiter_testkit::project::eventually;
use orbiter_testkit::{Machines, hostile, steps};
use proptest::strategy::Strategy;

use crate::SshHosts;

struct Rig {
    machines: Machines,
    hosts: SshHosts,
    env: Env,
    folder: tempfile::TempDir,
    check: Option<&'static str>,
    goal: Goal,
}

impl Rig {
    fn boot(count: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("ssh_config"), "").unwrap();
        let env = env(Timestamp::now());
        let hosts = SshHosts::new(Some(folder.path().join("ssh_config")));
        Self { machines: Machines::boot(count), hosts, env, folder, check: None, goal: Goal::Present }
    }

    /// Drops all connections and caches, as a restart of Orbiter would.
    fn disconnect(&mut self) {
        self.hosts = SshHosts::new(Some(self.folder.path().join("ssh_config")));
    }

    fn access(&self, name: &str) -> SshAccess {
        let (address, key_file) = (self.machines.address(name).to_string(), Some(self.machines.key_file()));
        SshAccess { address, user: Some("root".to_owned()), key_file, ..SshAccess::default() }
    }

    fn shell(&self, name: &str, ssh: SshAccess) -> Arc<dyn Shell> {
        self.hosts.shell(&self.env, &machine(name, ssh, &DesiredHost::default()))
    }

    fn root_shell(&self) -> Arc<dyn Shell> {
        self.shell("m1", self.access("m1"))
    }

    async fn probe(&self, name: &str, ssh: SshAccess) -> anyhow::Result<Arc<dyn ObservedHost>> {
        self.hosts.probe(&self.env, &machine(name, ssh, &DesiredHost::default()), &FactsRequest::default(), None).await
    }

    fn run(&self, script: &str) -> String {
        self.machines.run("m1", script)
    }

    fn succeeds(&self, script: &str) -> bool {
        self.machines.succeeds("m1", script)
    }

    async fn wait_until(&self, script: &str) {
        eventually(script, async || self.succeeds(script)).await;
    }

    /// Polls `work`, which must not end, until `script` succeeds on the machine.
    async fn poll_until(&self, script: &str, work: impl Future) {
        tokio::select! {
            _ = work => panic!("it ended before: {script}"),
            () = self.wait_until(script) => {}
        }
    }

    async fn facts(&self) -> Arc<Facts> {
        self.probe("m1", self.access("m1")).await.unwrap().facts()
    }

    async fn plan(&self, desired: &DesiredHost) -> HostPlan {
        self.plan_with_shell(desired, self.root_shell()).await
    }

    /// The plan's steps run their commands in `shell`.
    async fn plan_with_shell(&self, desired: &DesiredHost, shell: Arc<dyn Shell>) -> HostPlan {
        let machine = machine("m1", self.access("m1"), desired);
        let observed = self.hosts.probe(&self.env, &machine, &FactsRequest::default(), self.check).await.unwrap();
        plan_host(&*observed, shell, &self.env, machine, self.goal, &PoolDemand::Free)
    }

    /// Carries one plan out, and returns its actions.
    async fn apply(&self, desired: &DesiredHost) -> Result<Vec<String>, StepError> {
        let plan = self.plan(desired).await.plan;
        if let Some(error) = plan.errors.first() {
            return Err(anyhow::anyhow!("{}", error.text).into());
        }
        let mut done = Vec::new();
        for step in plan.steps {
            (step.work)(steps::context()).await?;
            done.extend(step.actions.into_iter().map(|action| action.text));
        }
        Ok(done)
    }

    /// Like `apply`, and one plan must be enough.
    async fn converge(&self, desired: &DesiredHost) -> Vec<String> {
        let done = self.apply(desired).await.unwrap();
        let rest = self.plan(desired).await.plan;
        assert!(rest.is_converged(), "after {done:?}: {:?}", rest.steps.first().map(|step| &step.actions));
        done
    }
}

pub fn env(now: Timestamp) -> Env {
    let owner = Owner { id: OrbId::random(), name: "test".parse().unwrap() };
    Env { stored: Arc::new(StoredState::new(owner.id.clone())), owner, cache_dir: "/nonexistent".into(), now }
}

pub fn plan_host(
    observed: &dyn ObservedHost,
    shell: Arc<dyn Shell>,
    env: &Env,
    machine: Machine,
    goal: Goal,
    demand: &PoolDemand,
) -> HostPlan {
    let probe_result = ProbeResult::Observed(observed.facts());
    let host = &Host { machine: Arc::new(machine), probe_result, shell, goal, busy: false, paused: false };
    let provider = &TreePath::provider(&host.machine.pool.provider);
    let (fleet, desired) = (&Default::default(), BTreeMap::from([(provider, &*host.machine.desired)]));
    observed.plan(&HostInput { env, path: provider, host, fleet, goal, demand, desired, probed: &[] })
}

pub fn machine(name: &str, ssh: SshAccess, desired: &DesiredHost) -> Machine {
    let pool = PoolRef { provider: "dc".parse().unwrap(), pool: "all".parse().unwrap() };
    Machine { desired: Arc::new(desired.clone()), ..Machine::new(name.parse().unwrap(), pool, ssh) }
}

fn plain_file(content: impl AsRef<[u8]>) -> DesiredFile {
    DesiredFile::new(Content::plain(content))
}

pub fn with_files(files: &[(&str, &str)]) -> DesiredHost {
    let files = files.iter().map(|(path, text)| (path.to_string(), plain_file(text)));
    DesiredHost { files: files.collect(), ..DesiredHost::default() }
}

pub fn file_name() -> impl Strategy<Value = String> {
    hostile::text().prop_filter("no file has this name", |name| !["", ".", ".."].contains(&name.as_str()))
}

async fn text(shell: &Arc<dyn Shell>, script: &str) -> String {
    String::from_utf8(shell.run(ShellCommand::new(script)).await.unwrap()).unwrap()
}

#[track_caller]
fn assert_fails<T>(result: Result<T, impl std::fmt::Display>, cause: &str) {
    let message = format!("{:#}", result.err().unwrap_or_else(|| panic!("no error, where {cause:?} was expected")));
    assert!(message.contains(cause), "{cause:?} is not in {message:?}");
}
