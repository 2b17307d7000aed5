//! Decides which machine may get a change, and opens the attempt when one does.

use sha2::{Digest, Sha256};

use super::evaluate::{NOT_A_NODE, new_problems};
use crate::disruption::{Admission, CandidateStep, Change, Disruption, DisruptionWait, Severity};
use crate::names::Name;
use crate::plan::Step;
use crate::trials::{Attempt, AttemptKind, AttemptPhase};

impl Admission<'_> {
    /// Whether the step retries, corrects or reverts what the machine's open attempt began.
    pub(in crate::disruption) fn continues_attempt(&self, step: &Step, name: &Name) -> bool {
        let open = self.trials.attempt_in(name, &AttemptPhase::Applying);
        open.is_some_and(|attempt| match step.changes().next() {
            Some(_) => step.changes().any(|change| attempt.has_subject_of(change)),
            None => *step.disrupts() == Disruption::Restart && attempt.kind == AttemptKind::Restart,
        })
    }

    /// Whether the machine has a problem that it did not have before its attempt began.
    pub(in crate::disruption) fn has_new_problems(&self, name: &Name) -> bool {
        let both = self.availability.machines.get(name).zip(self.trials.attempts.get(name));
        both.is_some_and(|(machine, attempt)| new_problems(machine, &attempt.baseline).next().is_some())
    }

    pub(in crate::disruption) fn check_trials(&self, candidate: &CandidateStep<'_>) -> Result<(), DisruptionWait> {
        let (step, name) = (candidate.step, candidate.name);
        if step.changes().any(|change| change.id.is_empty()) {
            return Err(DisruptionWait::NoDigestKey);
        }
        // The effects of other work on the machine would count against the change that is being tried there.
        let is_other_work = step.changes().next().is_some()
            || matches!(candidate.disrupts, Disruption::Restart | Disruption::Maintenance);
        match self.trials.attempts.get(name).map(|attempt| &attempt.phase) {
            _ if !is_other_work || self.continues_attempt(step, name) => {}
            Some(AttemptPhase::Applying) => return Err(DisruptionWait::LastChangeUnconfirmed),
            Some(AttemptPhase::SavingLog(_) | AttemptPhase::Undoing) => return Err(DisruptionWait::Undoing),
            None => {}
        }
        if let Some(other) = self.blocking_trial(candidate) {
            return Err(DisruptionWait::TrialElsewhere(other.clone()));
        }
        step.changes().try_for_each(|change| self.check_recipients(change, name))
    }

    fn blocking_trial(&self, candidate: &CandidateStep<'_>) -> Option<&Name> {
        let (step, name) = (candidate.step, candidate.name);
        let mut trials = self.trials.open_attempts().filter(|(other, attempt)| *other != name && attempt.is_trial);
        let found = if let Some(own) = self.trials.attempts.get(name).filter(|own| own.is_trial) {
            // A corrected commit can bring a subject that another pool is trying.
            trials.find(|(_, it)| step.changes().any(|change| !own.has_subject_of(change) && it.has_subject_of(change)))
        } else if !candidate.is_unproven {
            // An old machine stays until the machine that is to replace it has proven its image and size.
            let is_removal = *candidate.disrupts == Disruption::Remove && !candidate.is_broken;
            trials.find(|(other, it)| is_removal && it.kind == AttemptKind::Create && self.share_a_pool(other, name))
        } else if self.is_needed_for_quorum(name) {
            None
        } else {
            trials.find(|(other, it)| {
                candidate.is_broken
                    || self.share_a_pool(other, name)
                    || step.changes().any(|change| it.has_subject_of(change))
            })
        };
        found.map(|(other, _)| other)
    }

    /// No member can be healthy without a quorum, so a fix for a lost quorum is tried on as many members as it takes.
    fn is_needed_for_quorum(&self, name: &Name) -> bool {
        self.availability.control_plane_of(name).is_some_and(|control_plane| {
            let members = control_plane.quorum.now();
            let trying = || self.trials.open_attempts().filter(|(other, _)| control_plane.machines.contains(*other));
            control_plane.broken_members.contains(name.as_str())
                && trying().all(|(_, attempt)| attempt.began_without_quorum)
                && (1..members.needed().saturating_sub(members.healthy)).contains(&trying().count())
        })
    }

    /// A change that breaks a machine after its settling time must spread no further.
    fn check_recipients(&self, change: &Change, own: &Name) -> Result<(), DisruptionWait> {
        let recipients = self.trials.proven.get(&change.id).into_iter().flat_map(|proof| &proof.recipients);
        for (name, baseline) in recipients.filter(|(name, _)| *name != own) {
            let Some(machine) = self.availability.machines.get(name) else { continue };
            if machine.is_drained() || self.trials.has_attempt(name) || machine.busy_with >= Disruption::Restart {
                continue;
            }
            if let Some(problem) = new_problems(machine, baseline).find(|it| it.severity > Severity::Unknown) {
                let (subject, problem) = (change.subject.clone(), problem.text.clone());
                return Err(DisruptionWait::RecipientUnhealthy { subject, machine: name.clone(), problem });
            }
        }
        Ok(())
    }

    /// Does nothing for a step without changes. A step that continues an attempt adds its changes to that one.
    pub(in crate::disruption) fn open_attempt(&mut self, candidate: &CandidateStep<'_>) {
        let (step, name) = (candidate.step, candidate.name);
        if step.changes().next().is_none() {
            return;
        }
        let machine = self.availability.machines.get(name);
        let kind = match candidate.disrupts {
            Disruption::Create => AttemptKind::Create,
            disrupts if *disrupts >= Disruption::Restart => AttemptKind::Restart,
            _ => AttemptKind::InPlace,
        };
        let problems = machine.into_iter().flat_map(|machine| machine.problems()).map(|it| it.check.clone());
        let not_a_node = machine.filter(|machine| machine.node.is_none()).map(|_| NOT_A_NODE.to_owned());
        let attempt = self.trials.attempts.entry(name.clone()).or_insert_with(|| Attempt {
            id: hex::encode(&Sha256::digest(format!("{name} {}", self.now))[..6]),
            path: step.path.clone(),
            machine_id: machine.and_then(|machine| machine.id.clone()),
            changes: Vec::new(),
            is_trial: false,
            kind,
            baseline: problems.chain(not_a_node).collect(),
            began_without_quorum: self.availability.control_plane_of(name).is_some_and(|it| !it.quorum.now().holds()),
            commit: String::new(),
            phase: AttemptPhase::Applying,
        });
        self.commit.clone_into(&mut attempt.commit);
        attempt.is_trial |= candidate.is_unproven;
        attempt.kind = attempt.kind.max(kind);
        for change in step.changes() {
            let retry_after = change.retry_after.max(machine.and_then(|machine| machine.retry_after));
            let mut change = Change { retry_after, ..change.clone() };
            if let Some(index) = attempt.changes.iter().position(|earlier| earlier.subject == change.subject) {
                change.replaces = attempt.changes.remove(index).replaces;
            }
            attempt.changes.push(change);
        }
    }
}
