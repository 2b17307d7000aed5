//! What planners return: steps to take, and reasons for all that is wanted but not possible yet.

mod action;
mod error;
mod step_error;
mod wait;

use std::fmt;
use std::sync::Arc;

use futures::TryFutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;

pub use self::action::{Action, Loss, MissingConsent};
pub use self::error::TargetError;
pub use self::step_error::{StepError, StepResult};
pub use self::wait::{Wait, WaitKind, WaitReason, WaitSubject};
use crate::change::{Change, Disruption, Problem, StepOutcome};
use crate::code::Code;
use crate::names::{Name, TreePath};
pub use crate::report::Impact;
use crate::report::{BackupStatus, MessageLine, StepLine};
use crate::secret::{Cipher, scrub};
use crate::state::{StateStore, StoredState};

/// Whether a tree entry or a machine should exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    Present,
    Absent,
}

/// What a step works on. Steps of one target run in order; targets run side by side.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Target {
    /// A machine is one target, whichever tree entry plans steps for it.
    #[strum(transparent)]
    Machine(Name),
    /// Anything else of one tree entry, such as a network or a set of objects. It is empty for the entry as a whole.
    #[strum(transparent)]
    Part(String),
}

impl Target {
    pub fn whole() -> Self {
        Self::Part(String::new())
    }

    pub fn part(name: impl Into<String>) -> Self {
        Self::Part(name.into())
    }

    /// The target under which the engine's caller reports that it cannot fetch the repository.
    pub fn repository() -> Self {
        Self::part("repository")
    }

    pub(crate) fn machine(&self) -> Option<&Name> {
        if let Self::Machine(name) = self { Some(name) } else { None }
    }
}

impl From<&Name> for Target {
    fn from(machine: &Name) -> Self {
        Self::Machine(machine.clone())
    }
}

/// The closure that carries a step out.
pub type StepFn = Box<dyn FnOnce(StepContext) -> BoxFuture<'static, StepResult> + Send>;

/// A description and the closure that carries it out. The closure must be safe to repeat and to drop at any point.
pub struct Step {
    pub path: TreePath,
    pub target: Target,
    /// A step has several actions if they are done in a batch.
    pub actions: Vec<Action>,
    /// A note for the reader of the plan, such as how quorum holds.
    pub note: Option<String>,
    pub work: StepFn,
}

impl Step {
    pub fn new<F>(
        path: &TreePath,
        target: impl Into<Target>,
        actions: impl IntoIterator<Item = Action>,
        work: impl FnOnce(StepContext) -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let work: StepFn = Box::new(|context| Box::pin(work(context).map_err(StepError::Other)));
        Self { path: path.clone(), target: target.into(), actions: actions.into_iter().collect(), note: None, work }
    }

    pub fn impact(&self) -> Impact {
        self.actions.iter().map(|action| action.impact).max().unwrap_or(Impact::Safe)
    }

    pub fn disrupts(&self) -> &Disruption {
        self.actions.iter().map(|action| &action.disrupts).max().unwrap_or(&Disruption::None)
    }

    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.actions.iter().flat_map(|action| &action.changes)
    }

    pub fn losses(&self) -> impl Iterator<Item = &Loss> {
        self.actions.iter().flat_map(|action| &action.losses)
    }

    /// The actions in one short phrase.
    pub fn summary(&self) -> String {
        const SHOWN: usize = 3;
        let shown: Vec<_> = self.actions.iter().take(SHOWN).map(|action| action.text.as_str()).collect();
        match self.actions.len().saturating_sub(SHOWN) {
            0 => shown.join(", "),
            more => format!("{} and {more} more", shown.join(", ")),
        }
    }
}

#[derive(Clone)]
pub struct StepContext {
    store: Arc<dyn StateStore>,
    progress: Arc<dyn Fn(String) + Send + Sync>,
    outdated: Option<watch::Receiver<()>>,
    attempt: Option<String>,
    outcome: Arc<Mutex<Option<(String, StepOutcome)>>>,
}

impl StepContext {
    pub fn new(store: Arc<dyn StateStore>, progress: impl Fn(String) + Send + Sync + 'static) -> Self {
        Self { store, progress: Arc::new(progress), outdated: None, attempt: None, outcome: Arc::default() }
    }

    pub fn for_attempt(self, attempt: Option<String>) -> Self {
        Self { attempt, ..self }
    }

    /// The id of the attempt that the step is part of. Before the step changes anything, it saves the machine's state
    /// under that id, unless an earlier step has. It is `None` for a repair, and for a machine that is being set up.
    pub fn attempt(&self) -> Option<&str> {
        self.attempt.as_deref()
    }

    /// Passes the outcome to the next round, because only a round changes the record of trials.
    pub(crate) fn report(&self, attempt: String, outcome: StepOutcome) {
        *self.outcome.lock() = Some((attempt, outcome));
    }

    pub(crate) fn take_outcome(&self) -> Option<(String, StepOutcome)> {
        self.outcome.lock().take()
    }

    pub(crate) fn outdated_by(self, outdated: watch::Receiver<()>) -> Self {
        Self { outdated: Some(outdated), ..self }
    }

    /// Runs a wait that changes nothing. A newer commit, a pause or a stop ends it early with an error.
    pub async fn wait_for<T>(&self, wait: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let Some(mut outdated) = self.outdated.clone() else { return wait.await };
        tokio::select! {
            outcome = wait => outcome,
            Ok(()) = outdated.changed() => anyhow::bail!("stopped waiting, as the plan is out of date"),
        }
    }

    /// Tells the user what the step is doing or waiting for now.
    pub fn progress(&self, text: impl Into<String>) {
        (self.progress)(text.into());
    }

    pub fn cipher(&self) -> anyhow::Result<Arc<dyn Cipher>> {
        self.store.cipher()
    }

    /// Changes the state branch. Once this returns, the change survives the loss of the bastion.
    pub async fn update_state(
        &self,
        why: &str,
        change: impl Fn(&mut StoredState) + Send + Sync + 'static,
    ) -> anyhow::Result<()> {
        self.store.change(why, Box::new(change)).await
    }
}

/// A line of text about one target of one tree entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TargetMessage {
    pub path: TreePath,
    pub target: Target,
    pub text: String,
}

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub waiting: Vec<Wait>,
    pub errors: Vec<TargetError>,
    /// Facts that do not keep the orb from converging, such as an orphan or an address.
    pub notices: Vec<TargetMessage>,
    /// A few words per tree entry: `5 machines`, `1.33.4 → 1.34.3`.
    pub summaries: Vec<(TreePath, String)>,
    /// When each certificate expires; the text names it.
    pub expiries: Vec<(TargetMessage, jiff::Timestamp)>,
    pub backups: Vec<BackupStatus>,
    /// See [`Self::lacks`].
    pub pending: Vec<(TreePath, Name, Change)>,
    /// See [`Self::problem`].
    pub problems: Vec<(Name, Problem)>,
    /// See [`Self::last_good`].
    pub last_good: Vec<(TreePath, String, serde_json::Value)>,
}

impl Plan {
    pub fn step<F>(
        &mut self,
        path: &TreePath,
        target: impl Into<Target>,
        actions: impl IntoIterator<Item = Action>,
        work: impl FnOnce(StepContext) -> F + Send + 'static,
    ) where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        self.steps.push(Step::new(path, target, actions, work));
    }

    /// Like [`Self::step`], for work that may find its change at fault.
    pub fn change_step<F>(
        &mut self,
        path: &TreePath,
        target: impl Into<Target>,
        actions: impl IntoIterator<Item = Action>,
        work: impl FnOnce(StepContext) -> F + Send + 'static,
    ) where
        F: Future<Output = StepResult> + Send + 'static,
    {
        let work: StepFn = Box::new(|context| Box::pin(work(context)));
        let (path, target, actions) = (path.clone(), target.into(), actions.into_iter().collect());
        self.steps.push(Step { path, target, actions, note: None, work });
    }

    /// Adds an action that is only shown, as in a plan that is made without the machines.
    pub fn describe(&mut self, path: &TreePath, action: Action) {
        self.step(path, Target::whole(), [action], async |_| anyhow::bail!("an offline plan cannot be carried out"));
    }

    pub fn wait(&mut self, path: &TreePath, target: impl Into<Target>, reason: &impl WaitReason) {
        self.waiting.push(Wait::new(path, target, reason));
    }

    /// Says that the tree asks for a change which the machine does not have. A planner says so in every round, whether
    /// or not a step carries the change, and also after it has failed. The engine forgets a change that no machine lacks.
    pub fn lacks(&mut self, path: &TreePath, machine: &Name, change: Change) {
        self.pending.push((path.clone(), machine.clone(), change));
    }

    /// Reports a problem that counts against a change on the machine. The machine still counts as available.
    pub fn problem(&mut self, machine: &Name, problem: Problem) {
        self.problems.push((machine.clone(), problem));
    }

    /// Says that all of the entry's machines have this value, which holds no secret. Unless one of them still has an
    /// attempt at it, the engine stores it for `Trials::last_good`.
    pub fn last_good(&mut self, path: &TreePath, subject: impl Into<String>, value: serde_json::Value) {
        self.last_good.push((path.clone(), subject.into(), value));
    }

    pub fn error(&mut self, path: &TreePath, target: impl Into<Target>, code: Code, message: impl fmt::Display) {
        self.errors.push(TargetError::new(path, target, code, message));
    }

    pub fn notice(&mut self, path: &TreePath, target: impl Into<Target>, message: impl fmt::Display) {
        self.notices.push(TargetMessage::new(path, target, message));
    }

    pub fn summary(&mut self, path: &TreePath, text: impl Into<String>) {
        self.summaries.push((path.clone(), text.into()));
    }

    pub fn extend(&mut self, other: Self) {
        self.steps.extend(other.steps);
        self.waiting.extend(other.waiting);
        self.errors.extend(other.errors);
        self.notices.extend(other.notices);
        self.summaries.extend(other.summaries);
        self.expiries.extend(other.expiries);
        self.backups.extend(other.backups);
        self.pending.extend(other.pending);
        self.problems.extend(other.problems);
        self.last_good.extend(other.last_good);
    }

    pub(crate) fn has_wait(&self, kind: WaitKind) -> bool {
        self.waiting.iter().any(|wait| wait.wait_kind == kind)
    }

    pub fn is_converged(&self) -> bool {
        self.steps.is_empty() && self.waiting.is_empty() && self.errors.is_empty()
    }
}

impl TargetMessage {
    pub fn new(path: &TreePath, target: impl Into<Target>, text: impl fmt::Display) -> Self {
        Self { path: path.clone(), target: target.into(), text: format!("{text:#}") }
    }
}

impl StepLine {
    /// Returns one line per action.
    pub(crate) fn all_of(step: &Step) -> Vec<Self> {
        let mut note = step.note.as_deref().map(scrub);
        let line = |action: &Action| Self {
            path: step.path.clone(),
            target: step.target.to_string(),
            action: scrub(&action.text),
            impact: action.impact,
            diff: action.diff.as_deref().map(|diff| scrub(diff).into()),
            note: note.take(),
        };
        step.actions.iter().map(line).collect()
    }
}

impl From<&TargetMessage> for MessageLine {
    fn from(message: &TargetMessage) -> Self {
        Self::new(message.path.clone(), message.target.to_string(), scrub(&message.text))
    }
}
