//! Keeps members whole and current: repairs, upgrades, new settings and new certificates.
//!
//! Control planes go first, one at a time. Then the cluster's stored settings and add-ons follow, and then workers.

use orbiter_artifacts::Version;
use orbiter_engine::model::Health;
use orbiter_engine::plan::Target;

use super::lineup::Lineup;
use super::roster::Seat;
use super::{Cause, Planner, Refresh, Task, Wait};
use crate::kubeadm::world::{Install, Phase, RemovedApi};

impl<'a> Planner<'a> {
    /// The members that can be worked on, with their version.
    fn installed(&self) -> Vec<(&'a Seat<'a>, &'a Install, Version)> {
        let parts = |seat: &'a Seat<'a>| {
            let install = seat.machine.host().filter(|host| host.unfit.is_none())?.install.as_ref()?;
            (!install.lost_etcd_data).then_some((seat, install, install.version?))
        };
        self.roster.members().filter_map(parts).collect()
    }

    fn needs_kubelet_credentials(&self, install: &Install) -> bool {
        install.kubelet_certificate.is_none_or(|certificate| certificate.until <= self.world.now)
            || install.missing.iter().any(|path| path.ends_with("/kubelet.conf"))
    }

    /// Needs neither the API nor quorum, so that a cluster whose control planes have all stopped comes back.
    pub(super) fn repair(&mut self, lineup: Option<&Lineup<'a>>) {
        for (seat, install, version) in self.installed() {
            // A repair that keeps failing must not hold a removal up.
            if lineup.is_some_and(|lineup| self.is_withdrawn(seat, lineup)) {
                continue;
            }
            let kubelet_credentials = self.needs_kubelet_credentials(install);
            let is_unregistered = self.api().is_some() && seat.node.is_none() && install.settled;
            let what = match install.missing.first() {
                Some(path) => format!("restore {path}"),
                None if kubelet_credentials => "renew the kubelet's certificate".to_owned(),
                None if install.stopped => "start containerd and the kubelet".to_owned(),
                None if is_unregistered => "register the Node".to_owned(),
                None => continue,
            };
            self.change(seat, Task::Repair { member: install.member.clone(), version, what, kubelet_credentials });
        }
    }

    /// The version that the cluster goes to next, which is never more than one minor from any node.
    fn next_stop(&mut self) -> Option<Version> {
        let wanted = self.config.version;
        let versions: Vec<_> = self.roster.members().filter_map(Seat::version).chain(self.published()).collect();
        let newest = *versions.iter().max()?;
        if wanted.minor() < newest.minor() {
            self.wait(Target::whole(), Wait::Downgrade { running: newest, wanted });
            return None;
        }
        if wanted.minor() == newest.minor() {
            return Some(wanted);
        }
        let strangers = self.roster.remnants.iter().filter_map(|remnant| remnant.node?.version);
        let is_level = versions.into_iter().chain(strangers).all(|version| version.minor() == newest.minor());
        // Without the API, a member that does not answer could be of any version.
        let Some(api) = self.api().filter(|_| is_level) else { return Some(newest) };
        for RemovedApi { object, api_version, removed_in } in &api.removed_apis {
            self.wait(Target::whole(), Wait::RemovedApi { object: object.clone(), api_version, minor: *removed_in });
        }
        self.config.artifacts.stops(newest, wanted).first().copied().filter(|_| api.removed_apis.is_empty())
    }

    pub(super) fn roll_out(&mut self, lineup: Option<&Lineup<'a>>) {
        let stop = self.next_stop();
        let mut due = Vec::new();
        for (seat, install, from) in self.installed() {
            if lineup.is_some_and(|lineup| lineup.leaves(seat)) {
                continue;
            }
            let is_patch = |stop: &Version| stop.minor() == from.minor() && install.is_control_plane();
            let to = stop.filter(|stop| self.api().is_some() || is_patch(stop)).unwrap_or(from);
            self.deliver(seat, to, install.member.role);
            due.extend(self.refresh(seat, install, from, to).map(|refresh| (seat, refresh)));
        }
        // The ailing go first: the change may be their cure, and the healthy must wait for them anyway.
        due.sort_by_key(|(seat, _)| {
            (
                !seat.is_control_plane(),
                seat.machine.paused,
                seat.etcd_health() != Health::Down,
                seat.health != Health::Down,
            )
        });
        let control_plane = due.first().map(|(seat, _)| *seat).filter(|seat| seat.is_control_plane());
        if let Err(reason) = self.publish(stop, control_plane) {
            self.wait(Target::whole(), reason);
        }
        for (seat, refresh) in due {
            let drain = if refresh.drain { self.may_drain(seat) } else { Ok(()) };
            let turn = if seat.is_control_plane() {
                self.may_restart(seat)
            } else {
                self.may_follow(seat, &refresh, control_plane)
            };
            match drain.and(turn) {
                Err(reason) => self.wait(seat.name(), reason),
                Ok(()) if self.tasks_of(seat).next().is_none() => self.change(seat, Task::Refresh(refresh)),
                // Its programs are on their way. Another control plane would overtake it for no gain.
                Ok(()) => {
                    self.control_plane_turn = self.control_plane_turn.or(seat.is_control_plane().then_some(seat.name()))
                }
            }
        }
        if let Some(stop) = stop.filter(|stop| *stop != self.config.version) {
            self.wait(Target::whole(), Wait::Stop { stop, wanted: self.config.version });
        }
    }

    fn refresh(&self, seat: &Seat<'_>, install: &Install, from: Version, to: Version) -> Option<Refresh> {
        let causes = [
            (from != to, Cause::Version),
            (install.node_settings_differ, Cause::NodeSettings),
            (install.unfinished || install.phase != Phase::Joined, Cause::Unfinished),
            (install.control_settings_differ, Cause::ControlSettings),
            (install.certificates.values().any(|certificate| certificate.is_due(self.world.now)), Cause::Certificates),
        ];
        let (_, cause) = causes.into_iter().find(|(applies, _)| *applies)?;
        let moves_pods = matches!(cause, Cause::Version | Cause::NodeSettings) && self.roster.members().count() > 1;
        Some(Refresh {
            member: install.member.clone(),
            to,
            cause,
            drain: moves_pods && seat.can_be_drained(),
            snapshot: cause == Cause::Version && install.etcd == Health::Healthy,
            kubelet_credentials: self.needs_kubelet_credentials(install),
        })
    }

    pub(super) fn may_restart(&self, seat: &Seat<'_>) -> Result<(), Wait> {
        if let Some(other) = self.control_plane_turn {
            return Err(Wait::Rollout(other.clone()));
        }
        self.check_no_other_reboots(seat)?;
        if seat.etcd_health() == Health::Down {
            return Ok(());
        }
        // A change that broke one control plane must not reach the next.
        let is_ailing = |seat: &Seat<'_>| seat.machine.install().is_some_and(|install| install.ailing.is_some());
        if let Some(other) = self.roster.control_planes().find(|other| is_ailing(other) && !is_ailing(seat)) {
            return Err(Wait::Rollout(other.name().clone()));
        }
        let member = seat.etcd.ok_or(Wait::Membership)?;
        if self.roster.voters().len() == 1 { Ok(()) } else { self.roster.check_quorum_without(member, false) }
    }

    /// While one control plane reboots, the others may read as down only because they elect a leader.
    pub(super) fn check_no_other_reboots(&self, seat: &Seat<'_>) -> Result<(), Wait> {
        let reboots = |other: &&Seat<'_>| other.machine.rebooting && other.name() != seat.name();
        self.roster.control_planes().find(reboots).map_or(Ok(()), |other| Err(Wait::Rollout(other.name().clone())))
    }

    fn may_follow(&self, seat: &Seat<'_>, refresh: &Refresh, control_plane: Option<&Seat<'_>>) -> Result<(), Wait> {
        if refresh.cause == Cause::Version && self.published() != Some(refresh.to) {
            return Err(Wait::Published(refresh.to));
        }
        match (seat.health, control_plane, &self.world.api) {
            (Health::Down, ..) => Ok(()),
            (_, Some(first), _) => Err(Wait::Rollout(first.name().clone())),
            (_, _, Err(why)) => Err(Wait::NoApi(why.clone())),
            _ => Ok(()),
        }
    }

    /// `outdated` is a control plane that has yet to be refreshed.
    fn publish(&mut self, stop: Option<Version>, outdated: Option<&Seat<'_>>) -> Result<(), Wait> {
        let Some(api) = self.api() else { return Ok(()) };
        let version = match api.published {
            None => self.roster.control_planes().filter_map(Seat::version).min(),
            Some(published) => {
                let version = stop.unwrap_or(published.version);
                if version == published.version && !published.settings_differ {
                    return Ok(());
                }
                let is_behind = |seat: &&Seat<'_>| match seat.is_control_plane() {
                    true => {
                        seat.version() != Some(version)
                            || seat.machine.install().is_some_and(|own| own.ailing.is_some())
                    }
                    // kube-proxy moves to the new image everywhere at once.
                    false => {
                        self.tasks_of(seat).any(|task| matches!(task, Task::Deliver { .. })) && !seat.machine.paused
                    }
                };
                let behind = outdated.or(self.roster.members().find(is_behind)).map(Seat::name);
                if let Some(name) = behind.or(self.control_plane_turn) {
                    return Err(Wait::Rollout(name.clone()));
                }
                Some(version)
            }
        };
        let helpers =
            self.installed().into_iter().filter(|(_, install, own)| install.serves_api && Some(*own) == version);
        let (seat, install, version) =
            helpers.min_by_key(|(seat, ..)| seat.machine.paused).ok_or(Wait::Ailing("kube-apiserver"))?;
        self.change(seat, Task::Publish { member: install.member.clone(), version });
        Ok(())
    }
}
