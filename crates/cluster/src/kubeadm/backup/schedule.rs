//! The backups that a converging cluster gets by itself: on schedule and ahead of an upgrade. Also reports their state.

use std::sync::Arc;

use orbiter_engine::code::Code;
use orbiter_engine::plan::{Action, Impact, Step};
use orbiter_engine::report::BackupStatus;

use super::reason::BackupWait;
use super::steps::{BackupSteps, queue};
use crate::kubeadm::backup_store::BackupListing;
use crate::kubeadm::backup_store::last::LastBackup;
use crate::kubeadm::backup_store::listings::ListedBackups;
use crate::kubeadm::backup_store::name::Series;
use crate::kubeadm::backup_store::policy::{BackupPolicy, RecipientsRecord};

impl<'a> BackupSteps<'a> {
    fn last_recorded(&self) -> Option<LastBackup> {
        LastBackup::recorded(&self.round.env.stored, &self.round.config.path)
    }

    /// `None` if the cluster has no backups, or is not made yet.
    fn policy_and_series(&self) -> Option<(&'a Arc<BackupPolicy>, Series)> {
        let (config, keys) = (self.round.config, self.round.keys.filter(|_| self.state.is_initialized())?);
        Some((config.backup.as_ref()?, Series::of(&config.path, self.round.record, keys)))
    }

    /// Adds the backup or the pruning that is due.
    pub fn follow_schedule(&mut self, listed: &ListedBackups) -> anyhow::Result<()> {
        let (path, now) = (&self.round.config.path, self.state.now);
        let listing = listed.as_ref().and_then(|listed| listed.as_deref().ok());
        match listed {
            None if self.round.config.backup.is_some() => self.wait(queue(), &BackupWait::Listing)?,
            Some(Err(error)) => self.planned.plan.error(path, queue(), Code::BackupStoreFailed, error),
            _ => {}
        }
        let Some((policy, series)) = self.policy_and_series() else { return Ok(()) };
        let last = policy.last(listing, self.last_recorded().as_ref(), &series, now);
        let is_overdue = policy.schedule.is_overdue(last.as_ref(), now);
        let status = BackupStatus {
            path: path.clone(),
            last: last.as_ref().map(|last| last.taken),
            is_overdue,
            is_only_on_bastion: policy.is_only_on_bastion(),
        };
        self.report(status);
        let Some(listing) = listing else { return Ok(()) };

        let recorded = self.round.env.stored.trials.last_good(path, RecipientsRecord::SUBJECT);
        let recipients = RecipientsRecord::follow(recorded, &policy.recipients, now);
        self.planned.plan.last_good(path, RecipientsRecord::SUBJECT, serde_json::json!(recipients));
        if last.as_ref().is_some_and(|last| !recipients.can_open(last)) {
            let text = "save a backup for the new recipients".to_owned();
            return self.back_up(policy, series.at(now), text, Arc::default());
        }
        if policy.schedule.is_due(last.as_ref(), now) {
            let since = last.map_or_else(|| "the first".to_owned(), |last| format!("the first since {}", last.taken));
            return self.back_up(policy, series.at(now), format!("save a backup, {since}"), Arc::default());
        }
        if policy.schedule.was_keep_deleted(listing, &series, now) {
            return self.wait(queue(), &BackupWait::KeepOmitted);
        }
        if !policy.schedule.expired(listing, &series, now).is_empty() {
            let action = Action::new(Impact::Destructive, format!("delete all but {} backups", policy.schedule.keep));
            let policy = policy.clone();
            self.planned.plan.step(path, queue(), [action], move |_| async move { policy.prune(&series, now).await });
        }
        Ok(())
    }

    fn report(&mut self, status: BackupStatus) {
        let plan = &mut self.planned.plan;
        if let Some(last) = status.last.filter(|_| status.is_overdue) {
            plan.notice(&status.path, queue(), format!("is overdue: the last was taken at {last}"));
        }
        if status.is_only_on_bastion {
            plan.notice(&status.path, queue(), "lies only on the bastion; set `backup.s3` to keep it elsewhere");
        }
        plan.backups.push(status);
    }

    /// Makes the step begin with a backup, and fail without one. `change` names what the step is a part of.
    ///
    /// All steps and tries of one change share a backup for as long as the schedule's period, so that a step which
    /// keeps failing pushes no older backups out. A cluster that is too broken for a backup gets the step without one.
    pub fn preceding(&self, mut step: Step, change: String) -> anyhow::Result<Step> {
        let (Some((policy, series)), now) = (self.policy_and_series(), self.state.now) else { return Ok(step) };
        let earlier = self.last_recorded().filter(|last| last.before.as_ref() == Some(&change));
        let earlier = earlier.and_then(|last| last.name()).filter(|name| name.series == series);
        if !policy.schedule.is_due(earlier.as_ref(), now) {
            return Ok(step);
        }
        let Ok(backup) = self.prepare(policy, series.at(now), Some(change))? else { return Ok(step) };
        step.actions.insert(0, Action::safe("save a backup"));
        let work = step.work;
        step.work = Box::new(move |context| {
            Box::pin(async move {
                backup.run(&context).await?;
                work(context).await
            })
        });
        Ok(step)
    }

    /// Why no empty cluster may be created: its store has the backups of a lost orb, which are probably to be restored.
    /// A store that cannot be listed holds nothing up, as it may be meant to run in this very cluster.
    pub fn obstacle_to_init(&self, listed: &ListedBackups) -> Option<BackupWait> {
        let policy =
            self.round.config.backup.as_ref().filter(|it| it.place.is_none() && self.state.record.is_none())?;
        let Some(listed) = listed else { return Some(BackupWait::Listing) };
        policy.lost_cluster(listed.as_deref().ok()?, self.last_recorded().as_ref())
    }
}

impl BackupPolicy {
    /// For a cluster that is not made yet: a wait, if the store's newest backup is of one that this orb never had.
    pub fn lost_cluster(&self, listing: &BackupListing, recorded: Option<&LastBackup>) -> Option<BackupWait> {
        let newest = listing.keys().next_back()?;
        let was_own = recorded.and_then(LastBackup::name).is_some_and(|own| own.series == newest.series);
        let entry = format!("cluster {}", newest.series.id);
        (!was_own && !self.discards.contains(&entry))
            .then(|| BackupWait::LostCluster { backup: newest.to_string(), entry })
    }
}
