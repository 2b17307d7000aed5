//! Turns a round into what people and programs read.

use std::collections::BTreeMap;

use crate::disruption::trial::TrialReport;
use crate::names::TreePath;
use crate::plan::{Goal, Plan, Target, TargetMessage, Wait, WaitKind};
use crate::report::{EntryLine, MessageLine, Report, State, StepLine, WaitingLine};
use crate::round::RoundInput;
use crate::secret::scrub;

/// `running` are the steps under way; they are listed before those of `plan`.
pub fn report(
    input: &RoundInput<'_>,
    plan: &Plan,
    trials: &TrialReport,
    running: Vec<StepLine>,
    is_active: bool,
) -> Report {
    let steps: Vec<_> = running.into_iter().chain(plan.steps.iter().flat_map(StepLine::all_of)).collect();
    let is_active = is_active || !steps.is_empty();
    let waiting = plan.waiting.iter().map(
        |Wait { message, code, wait_kind, on, is_outage, service, step, diagnosis, .. }| WaitingLine {
            path: message.path.clone(),
            target: message.target.to_string(),
            reason: scrub(&message.text),
            // If nothing is active, a wait for other work will never end.
            blocked: *wait_kind == WaitKind::Blocked || !is_active,
            code: code.clone(),
            on: on.iter().map(ToString::to_string).collect(),
            degraded: *is_outage,
            service: service.as_deref().map(scrub),
            step: step.as_deref().map(scrub),
            evidence: diagnosis.evidence.clone(),
            because: diagnosis.because.clone(),
        },
    );
    let mut report = Report {
        commit: input.request.commit.clone(),
        steps,
        waiting: waiting.collect(),
        errors: plan.errors.iter().map(MessageLine::from).chain(trials.errors.iter().cloned()).collect(),
        trials: trials.lines.clone(),
        notices: plan.notices.iter().map(MessageLine::from).chain(pauses(input)).collect(),
        ..Report::default()
    };

    let mut states: BTreeMap<&TreePath, State> = BTreeMap::new();
    let lines = (report.steps.iter().map(|line| (&line.path, State::Pending)))
        .chain(report.waiting.iter().map(|line| (&line.path, line.state())))
        .chain(report.errors.iter().map(|line| (&line.path, State::Failed)));
    for (path, state) in lines {
        states.entry(path).and_modify(|worst| *worst = state.max(*worst)).or_insert(state);
    }
    let summaries: BTreeMap<_, _> = plan.summaries.iter().map(|(path, text)| (path, text)).collect();
    let entries = input.orb().outline.iter().map(|entry| {
        let state = states.get(&entry.path).copied().unwrap_or(State::Converged);
        let summary = match (input.goal(&entry.path), state) {
            (Goal::Absent, State::Converged) => "destroyed".to_owned(),
            (_, State::Converged) if entry.flags.detach => "detached".to_owned(),
            _ => summaries.get(&entry.path).map(|text| scrub(text)).unwrap_or_default(),
        };
        EntryLine { path: entry.path.clone(), kind: entry.kind.clone(), state, summary }
    });
    let least = if is_active { State::Pending } else { State::Converged };
    (report.entries, report.state) = (entries.collect(), states.values().copied().fold(least, State::max));
    report.find_causes();
    report
}

/// A pause shows even while it holds nothing back.
fn pauses(input: &RoundInput<'_>) -> impl Iterator<Item = MessageLine> {
    let in_tree = input.orb().outline.iter().filter(|entry| entry.flags.paused);
    let in_tree = in_tree.map(|entry| (&TargetMessage::new(&entry.path, Target::whole(), "paused in the tree")).into());
    in_tree.chain(input.state().pause_notices(input.env.now))
}
