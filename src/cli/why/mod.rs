//! `orbiter why`: observes the orb as a round would, and prints the root causes of what is wrong or waits.

mod last_change;
mod print;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use orbiter_engine::causes::{RootCause, root_causes};
use orbiter_engine::code::Code;
use orbiter_engine::names::{PoolRef, TreePath};
use orbiter_engine::plan::TargetError;
use orbiter_engine::report::{MessageLine, Report, State, WaitingLine};
use orbiter_engine::run::{MachineLine, RunMode};
use orbiter_engine::state::StateStore;
use orbiter_engine::tree::Orb;
use orbiter_engine::words::list;
use orbiter_repo::{Commit, StateBranch};
use serde::Serialize;

use self::last_change::{ChangeFinder, LastChange};
use super::Exit;
use super::status::report_silence;
use crate::advice::add_next_steps;
use crate::bastion::{Bastion, LoadedTree, Predecessors};
use crate::daemon::{refusal_error, repository_error, state_error};
use crate::error::{CommandResult, Usage};
use crate::output::print_result;

#[derive(clap::Args)]
pub struct Args {
    /// An entry of the tree, by its path or its name, or a machine [default: the whole orb]
    #[arg(value_name = "NODE|MACHINE")]
    target: Option<String>,
}

#[derive(Serialize)]
struct Answer {
    /// The commit that the orb was compared with. It is empty if none can be used.
    commit: String,
    state: State,
    causes: Vec<ExplainedCause>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ExplainedCause {
    #[serde(flatten)]
    cause: RootCause,
    last_change: Option<LastChange>,
}

/// What was read from git. Like the daemon, `why` falls back on the cache and on the last commit applied.
#[derive(Default)]
struct Sources {
    tip: Option<Commit>,
    in_force: Option<(Commit, LoadedTree, StateBranch)>,
    errors: Vec<TargetError>,
}

pub async fn run(args: &Args, bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    let Sources { tip, in_force, errors } = Sources::read(bastion).await?;
    let (report, scope) = match &in_force {
        None => (Report { errors: errors.iter().map(MessageLine::from).collect(), ..Report::default() }, Scope::Orb),
        Some((commit, loaded, state)) => {
            let mut engine = bastion.engine(state, Arc::new(drop));
            engine.set_caller_errors(errors);
            let mut round = engine.explain(&loaded.request(commit, RunMode::Takeoff)).await;
            report_due_steps(&mut round.report, state.holder());
            if let Some(last) = state.heartbeat().filter(|last| last.is_silent(&state.stored().orb_id)) {
                report_silence(&mut round.report, &last.host, last.at);
            }
            let scope = Scope::of(args.target.as_deref(), &loaded.orb, &round.machines, &round.report)?;
            (round.report, scope)
        }
    };
    let mut causes = root_causes(&report, |path, target| scope.covers(path, target));
    add_next_steps(&mut causes);

    let (mut finder, mut explained) = (ChangeFinder::new(bastion), Vec::new());
    for cause in causes {
        let last_change = match &in_force {
            _ if cause.fault.code == Code::CommitRefused.as_ref() => tip.as_ref().map(LastChange::from),
            Some((commit, ..)) if !cause.fault.path.is_root() => finder.last_change(commit, &cause.fault.path).await,
            _ => None,
        };
        explained.push(ExplainedCause { cause, last_change });
    }
    let state = explained.iter().map(|it| it.cause.state).max().unwrap_or(State::Converged);
    let answer = Answer { commit: report.commit, state, causes: explained };
    let name = in_force.as_ref().map_or("orb", |(_, loaded, _)| loaded.orb.name.as_str());
    print_result(json, &answer, print::answer(args.target.as_deref().unwrap_or(name), &answer))?;
    Ok(Exit::Done)
}

impl Sources {
    async fn read(bastion: &Bastion) -> CommandResult<Self> {
        let (repository, options, mut errors) = (&bastion.repository, bastion.state_options()?, Vec::new());
        let tip = repository.fetch().await.map_err(|error| errors.push(repository_error(error))).ok();
        let name = match &tip {
            Some(tip) => bastion.orb_name(tip).await.map_err(|error| errors.push(refusal_error(tip, &error))).ok(),
            None => bastion.recorded_orb().await,
        };
        let Some(name) = name else { return Ok(Self { tip, errors, in_force: None }) };
        let mut state = None;
        if tip.is_some() {
            let opened = StateBranch::open(repository, &name, options.clone()).await;
            state = opened.map_err(|error| errors.push(state_error(error))).ok();
        }
        if state.is_none() {
            state = StateBranch::open_cached(repository, &name, options).await.ok();
        }
        let Some(state) = state else { return Ok(Self { tip, errors, in_force: None }) };

        let (applied, mut usable) = (state.stored().applied.clone(), None);
        if let Some(tip) = &tip {
            let load = async {
                let loaded =
                    bastion.load_commit(tip, Predecessors { applied: applied.clone(), ..Default::default() }).await?;
                bastion.refuse_new_name(&loaded.orb.name).await?;
                CommandResult::Ok((tip.clone(), loaded))
            };
            usable = load.await.map_err(|error| errors.push(refusal_error(tip, &error))).ok();
        }
        if let (None, Some(applied)) = (&usable, &applied) {
            // If that commit does not load either, the fault is this computer's, as with a missing identity.
            usable = Some(bastion.load_last_applied(applied).await?);
        }
        if let Some((_, loaded)) = &usable {
            bastion.activate(&state, loaded)?;
        }
        Ok(Self { tip, errors, in_force: usable.map(|(commit, loaded)| (commit, loaded, state)) })
    }
}

/// A step that has not failed and that nothing holds back waits only for a run.
fn report_due_steps(report: &mut Report, holder: Option<String>) {
    let mut due = BTreeMap::<_, Vec<_>>::new();
    for step in &report.steps {
        due.entry((&step.path, &step.target)).or_default().push(&step.action);
    }
    for line in &report.errors {
        due.remove(&(&line.path, &line.target));
    }
    let next_step = match holder {
        Some(holder) => format!("wait for {holder}, which holds the lease"),
        None => "wait for the daemon, or run `orbiter takeoff`".to_owned(),
    };
    for ((path, target), actions) in due {
        let reason = format!("due now: {}; {next_step}", list(&actions));
        let line = WaitingLine::new(path.clone(), target, Code::StepsDue.as_ref(), reason, false);
        report.waiting.push(WaitingLine { step: Some(list(&actions)), ..line });
    }
}

enum Scope {
    Orb,
    /// A tree entry with all below it. A cluster also has the machines of its pools.
    Entry(TreePath, BTreeSet<String>),
    Machine(String),
}

impl Scope {
    fn of(word: Option<&str>, orb: &Orb, machines: &[MachineLine], report: &Report) -> Result<Self, Usage> {
        let Some(word) = word.filter(|word| *word != TreePath::root().as_str()) else { return Ok(Self::Orb) };
        let names = || machines.iter().map(|machine| &machine.name).chain(&orb.machines).map(ToString::to_string);
        if names().any(|name| name == word) {
            return Ok(Self::Machine(word.to_owned()));
        }
        let paths = || orb.outline.iter().map(|entry| &entry.path);
        let path = match paths().filter(|path| path.as_str() == word || path.name() == word).collect::<Vec<_>>()[..] {
            [path] => path,
            // The machines of a provider that cannot be listed are unknown, and this may be one of them.
            [] if report.errors.iter().any(|line| line.code == Code::ProviderFailed.as_ref()) => return Ok(Self::Orb),
            [] => {
                let known = paths().flat_map(|path| [path.to_string(), path.name().to_owned()]).chain(names());
                return Err(Usage::unknown("node or machine", word, BTreeSet::from_iter(known)));
            }
            ref several => return Err(Usage(format!("`{word}` names {}; give the whole path", list(several)))),
        };
        let pools =
            orb.clusters.values().find(|entry| entry.path == *path).map(|it| it.adapted.pools()).unwrap_or_default();
        let is_used =
            |it: &&MachineLine| pools.contains(&PoolRef { provider: it.provider.clone(), pool: it.pool.clone() });
        Ok(Self::Entry(path.clone(), machines.iter().filter(is_used).map(|it| it.name.to_string()).collect()))
    }

    /// The faults of the orb itself, such as a refused commit, hold up every part of it.
    fn covers(&self, path: &TreePath, target: &str) -> bool {
        match self {
            _ if path.is_root() => true,
            Self::Orb => true,
            Self::Entry(own, machines) => own.contains(path) || machines.contains(target),
            Self::Machine(name) => name == target,
        }
    }
}
