//! `orbiter node drain`: an ordinary drain, after which the machine is paused.
//!
//! The pause holds the step that would uncordon the Node, so `orbiter resume` ends the drain. It is written last: if the
//! command is killed, the next round uncordons the Node.

use futures::FutureExt;
use orbiter_engine::code::Code;
use orbiter_engine::names::Name;
use orbiter_engine::plan::{Action, Plan, Step, StepContext, StepError};
use orbiter_engine::process;
use orbiter_engine::state::{PauseRecord, machine_pause_key};

use super::ensure::StepBuilder;
use super::plan::{ClusterDecisions, ClusterTask};
use super::state::{Absence, ClusterState};

pub fn plan(
    machine: &Name,
    steps: &StepBuilder<'_>,
    state: &ClusterState,
    decisions: ClusterDecisions,
    plan: &mut Plan,
) -> anyhow::Result<()> {
    let (round, path) = (steps.round, &steps.round.config.path);
    decisions.report(path, plan);
    if let Some(refusal) = decisions.drain_refusal {
        plan.error(path, machine, Code::ClusterFailed, format!("cannot be drained: {refusal}"));
    }
    let is_paused = round.fleet.hosts.get(machine).is_some_and(|host| host.paused);
    let is_drained = |name: &str| {
        let mut nodes = state.api.iter().flat_map(|api| &api.nodes);
        nodes.any(|node| node.name == name && node.absence == Some(Absence::Drained))
    };
    for (_, task) in decisions.tasks {
        if !(is_paused && matches!(&task, ClusterTask::Drain { node, .. } if is_drained(node))) {
            plan.steps.push(then_pause(steps.step(task, &state.changes)?, machine.clone()));
        }
    }
    Ok(())
}

fn then_pause(mut step: Step, machine: Name) -> Step {
    step.actions.push(Action::safe("pause"));
    let drain = step.work;
    let work = move |context: StepContext| async move {
        drain(context.clone()).await?;
        let pause = PauseRecord { by: process::user(), until: None };
        let key = machine_pause_key(machine.as_str()).to_owned();
        let why = format!("Pause {key}\n\nBy {}.", pause.by);
        context.update_state(&why, move |state| drop(state.pauses.insert(key.clone(), pause.clone()))).await?;
        Ok::<_, StepError>(())
    };
    Step { work: Box::new(|context| work(context).boxed()), ..step }
}
