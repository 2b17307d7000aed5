//! What the engine is asked to do.

use std::sync::Arc;

use crate::kind::Orb;
use crate::names::TreePath;
use crate::queue::StepFailure;
use crate::state::StoredState;

/// A tree, and what to do with it.
#[derive(Clone)]
pub struct RunRequest {
    pub orb: Arc<Orb>,
    pub commit: String,
    pub mode: RunMode,
}

impl RunRequest {
    pub(crate) fn short_commit(&self) -> &str {
        self.commit.get(..7).unwrap_or(&self.commit)
    }

    /// Whether this commit came after a `destroy` that ran at `commit`. The daemon admits no ancestor of that.
    pub(crate) fn is_newer_than(&self, commit: &str, state: &StoredState) -> bool {
        self.commit != commit && state.applied.as_ref() != Some(&self.commit)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunMode {
    /// Gives up on a target after a few failures, and rebuilds what was destroyed.
    Takeoff,
    /// Never gives up, and leaves what was destroyed alone until a newer commit.
    Daemon,
    /// Destroys this tree entry and touches nothing else.
    Destroy(TreePath),
    /// A command such as `backup` or `restore`. Takes the steps of this cluster and not of its workloads, and puts no
    /// commit in force.
    Command {
        cluster: TreePath,
        /// The steps of these providers run too, because the command needs their machines.
        providers: Vec<TreePath>,
    },
}

impl RunMode {
    pub(crate) fn retries(&self, failure: &StepFailure) -> bool {
        const MAX_ATTEMPTS: u32 = 3;
        *self == Self::Daemon || failure.attempts < MAX_ATTEMPTS
    }
}
