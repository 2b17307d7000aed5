//! Adds the steps of backups and restores to a cluster's plan.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use orbiter_artifacts::{NodeRole, Program};
use orbiter_engine::disruption::Disruption;
use orbiter_engine::kind::ClusterPlan;
use orbiter_engine::model::Power;
use orbiter_engine::names::Name;
use orbiter_engine::plan::{Action, Impact, Target};

use super::archive::Contents;
use super::ensure::{self, BackupRun};
use super::observe::{old_control_planes, survivors};
use super::plan::{RestoreInput, RestoreTask, source};
use super::reason::BackupWait;
use super::task::{BackupTask, Restore};
use crate::kubeadm::backup_store::name::BackupName;
use crate::kubeadm::backup_store::policy::BackupPolicy;
use crate::kubeadm::desired_host;
use crate::kubeadm::ensure::StepBuilder;
use crate::kubeadm::observe::RoundContext;
use crate::kubeadm::probe::architecture;
use crate::kubeadm::state::ClusterState;

pub struct BackupSteps<'a> {
    pub round: RoundContext<'a>,
    pub state: &'a ClusterState,
    /// A plan that has the cluster's needs and status already.
    pub planned: &'a mut ClusterPlan,
}

/// A restore gives up the old quorum on purpose, so admission has nothing to protect.
fn restore_action(text: &str) -> Action {
    Action::new(Impact::Destructive, text).disrupting(Disruption::Repair)
}

/// Backups have a queue of their own, so that a failing store holds up no machine.
pub(super) fn queue() -> Target {
    Target::part("backup")
}

impl<'a> BackupSteps<'a> {
    fn steps<'t>(&self, target: &'t Target) -> StepBuilder<'t>
    where
        'a: 't,
    {
        StepBuilder { round: self.round, answer: None, target, etcd: None }
    }

    pub(super) fn wait(&mut self, target: Target, reason: &BackupWait) -> anyhow::Result<()> {
        self.planned.plan.wait(&self.round.config.path, target, reason);
        Ok(())
    }

    pub fn run(&mut self, command: &BackupTask) -> anyhow::Result<()> {
        let survivors = survivors(&self.round, self.state);
        match (command, &self.round.config.backup) {
            (BackupTask::Restore(restore), _) => self.restore(restore),
            _ if !survivors.is_empty() => self.stop(&survivors),
            (BackupTask::BackUp { name, is_done }, Some(policy)) if !is_done.load(Ordering::SeqCst) => {
                self.back_up(policy, name.clone(), format!("save {name}"), is_done.clone())
            }
            (BackupTask::BackUp { .. }, _) => Ok(()),
        }
    }

    pub(super) fn back_up(
        &mut self,
        policy: &Arc<BackupPolicy>,
        name: BackupName,
        text: String,
        is_done: Arc<AtomicBool>,
    ) -> anyhow::Result<()> {
        let backup = match self.prepare(policy, name, None)? {
            Ok(backup) => backup,
            Err(reason) => return self.wait(queue(), &reason),
        };
        self.planned.plan.step(&self.round.config.path, queue(), [Action::safe(text)], |context| async move {
            backup.run(&context).await?;
            is_done.store(true, Ordering::SeqCst);
            Ok(())
        });
        Ok(())
    }

    /// The inner error says why no backup can be taken now.
    pub(super) fn prepare(
        &self,
        policy: &Arc<BackupPolicy>,
        name: BackupName,
        before: Option<String>,
    ) -> anyhow::Result<Result<BackupRun, BackupWait>> {
        let (target, version) = match source(self.state) {
            Ok((machine, version)) => (Target::from(machine), version),
            Err(reason) => return Ok(Err(reason)),
        };
        let (steps, config) = (self.steps(&target), self.round.config);
        let contents = Contents {
            taken: name.taken,
            version,
            etcd: self.state.hosts().filter_map(|host| host.install.as_ref()?.etcd_version).max(),
            record: steps.record()?.clone(),
            keys: steps.keys()?.clone(),
            encryption: config.hardening.encryption.clone(),
        };
        let catalog = config.artifacts.catalog(version, architecture(steps.host()?.1));
        Ok(Ok(BackupRun {
            machine: steps.machine()?,
            etcdutl: catalog.with_etcd(Some(contents.etcd_to_restore(&config.artifacts))).binary(Program::Etcdutl),
            cluster: config.path.clone(),
            name,
            before,
            contents,
            policy: policy.clone(),
            cache_dir: self.round.env.cache_dir.clone(),
        }))
    }

    fn release(&mut self, control_planes: Vec<Name>) {
        let status = &mut self.planned.status;
        status.quorum.0.retain(|member, _| !control_planes.iter().any(|name| name.as_str() == member));
        status.control_planes.retain(|name| !control_planes.contains(name));
        let pool = self.round.config.control_plane().reference.clone();
        self.planned.needs.get_or_insert_default().pools.entry(pool).or_default().released.extend(control_planes);
    }

    /// Nothing else may be planned with these steps, since members cannot be told apart while two clusters answer.
    pub fn stop(&mut self, survivors: &[Name]) -> anyhow::Result<()> {
        for name in survivors {
            let machine = self.steps(&name.into()).machine()?;
            let action = restore_action("stop the control plane from before the restore");
            let work = |_| async move { ensure::stop(&machine).await };
            self.planned.plan.step(&self.round.config.path, name, [action], work);
        }
        Ok(())
    }

    fn restore(&mut self, restore: &Arc<Restore>) -> anyhow::Result<()> {
        let RoundContext { config, env, fleet, keys, .. } = self.round;
        let (path, control_plane, version) = (&config.path, &config.control_plane().reference, restore.params.version);
        let known = env.stored.known_resources.machines.values().filter(|known| known.pool == *control_plane);
        let workers = config.pools.iter().filter(|pool| pool.role == NodeRole::Worker);
        let old = old_control_planes(&self.round);
        let input =
            RestoreInput {
                state: self.state,
                version: config.version,
                control_plane,
                workers: workers.map(|pool| &pool.reference).collect(),
                old: &old,
                orphans: known.map(|known| &known.name).filter(|name| !fleet.hosts.contains_key(*name)).collect(),
                is_own: self.round.record.zip(keys).is_some_and(|(record, keys)| {
                    record.id(keys) == restore.contents.record.id(&restore.contents.keys)
                }),
                has_other_key: restore.contents.encryption.as_ref().is_some_and(|needed| {
                    config.hardening.encryption.as_ref().is_none_or(|stored| !stored.contains(needed))
                }),
            };
        let (restore, own_path) = (restore.clone(), path.clone());
        let etcd = Some(restore.contents.etcd_to_restore(&config.artifacts));
        let next_task = input.next_task(&restore.params);
        // The provider would start machines that are declared gone again, with the old data. So they are released
        // even while the restore waits for another machine.
        let is_transient = |(_, reason): &(Target, BackupWait)| matches!(reason, BackupWait::Unseen | BackupWait::Busy);
        if next_task.as_ref().err().into_iter().flatten().all(is_transient) {
            let named = restore.params.gone.iter().filter_map(|name| fleet.hosts.get(name)).map(|host| &host.machine);
            let off = named.filter(|it| it.disposable && it.power == Power::Off && it.pool == *control_plane);
            self.release(off.map(|machine| machine.name.clone()).collect());
        }
        let state = self.state;
        let machine_of = |node: &str| match state.machines.iter().find(|machine| machine.node_name() == node) {
            Some(machine) => Ok(machine.name.clone()),
            None => node.parse::<Name>(),
        };
        match next_task {
            Err(waits) => return waits.into_iter().try_for_each(|(target, reason)| self.wait(target, &reason)),
            Ok(RestoreTask::Done) => {}
            Ok(RestoreTask::Stop(survivors)) => return self.stop(&survivors),
            Ok(RestoreTask::StoreRecord) => {
                let action = Action::safe("store the backup's keys");
                let work = |context| async move { ensure::store_record(&restore.contents, own_path, &context).await };
                self.planned.plan.step(path, Target::whole(), [action], work);
            }
            Ok(RestoreTask::Release(dead)) => {
                self.release(dead);
                return self.wait(Target::whole(), &BackupWait::NoMachine(control_plane.clone()));
            }
            Ok(RestoreTask::Stage(identity)) => {
                let name = machine_of(&identity.node)?;
                let target = Target::from(&name);
                let steps = StepBuilder { etcd, ..self.steps(&target) };
                let catalog = config.artifacts.catalog(version, architecture(steps.host()?.1)).with_etcd(etcd);
                let staging = ensure::Staging {
                    machine: steps.machine()?,
                    artifacts: steps.artifacts(version, NodeRole::ControlPlane)?,
                    etcdutl: catalog.binary(Program::Etcdutl),
                    cluster: own_path,
                    upload: steps.member_upload(&identity, version, false)?,
                    identity,
                };
                let machine = self.state.machines.iter().find(|machine| machine.name == name);
                let desired =
                    machine.and_then(|it| Some((name, desired_host::of(&self.round, self.state, it, it.host()?))));
                self.planned.needs.get_or_insert_default().desired.extend(desired);
                let action = Action::safe(format!("send {}", restore.name));
                let work = |context| async move { staging.run(restore, &context).await };
                self.planned.plan.change_step(path, target, [action], work);
            }
            Ok(RestoreTask::Start(identity)) => {
                let target = Target::Machine(machine_of(&identity.node)?);
                let config = config.for_pool(&self.steps(&target).host()?.0.machine.pool);
                let round = RoundContext { config: &config, ..self.round };
                let steps = StepBuilder { round, etcd, ..self.steps(&target) };
                let (machine, upload) = (steps.machine()?, steps.member_upload(&identity, version, true)?);
                let action = restore_action("start the control plane from the backup");
                let keys = steps.keys()?.clone();
                let work = |_| async move { ensure::start(&machine, &restore, &keys, upload).await };
                self.planned.plan.change_step(path, target, [action], work);
            }
        }
        Ok(())
    }
}
