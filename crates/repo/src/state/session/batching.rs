//! Writes the changes that arrive together in one push, so that a slow remote is not paid for once per step.

use std::cell::Cell;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use orbiter_engine::state::{StateUpdate, StoredState};

use super::StateSession;
use crate::state::lease::{Lease, LeaseChange, LocalTime};

const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub(super) struct QueuedChange {
    why: String,
    change: StateUpdate,
    /// The number of the lease under which the change was made, if any.
    lease: Option<u64>,
    outcome: mpsc::Sender<Result<(), String>>,
}

impl StateSession {
    /// The caller that finds the queue empty writes for all who join it before the remote is free.
    pub fn change(&self, why: String, change: StateUpdate, lease: Option<u64>) -> anyhow::Result<()> {
        let (outcome, written) = mpsc::channel();
        let is_first = {
            let mut queue = self.queue.lock();
            queue.push(QueuedChange { why, change, lease, outcome });
            queue.len() == 1
        };
        if !is_first {
            return written.recv().context("the state was not written; run this again")?.map_err(anyhow::Error::msg);
        }
        // Steps that start together arrive within moments. Waiting for them costs a tenth of a push at most.
        let pause = self.sync.lock().last_push / 10;
        std::thread::sleep(pause.min(LONGEST_PAUSE));
        let batch = std::mem::take(&mut *self.queue.lock());
        let why = self.message_of(&batch);
        let leases: Vec<_> = batch.iter().filter_map(|queued| queued.lease).collect();
        let (changes, outcomes): (Vec<_>, Vec<_>) = batch.into_iter().map(|it| (it.change, it.outcome)).unzip();
        let all: StateUpdate = Box::new(move |state| changes.iter().for_each(|change| change(state)));
        let result = self.write_and_renew(&why, &all, &leases);
        for outcome in outcomes {
            let _ = outcome.send(result.as_ref().copied().map_err(|error| format!("{error:#}")));
        }
        result
    }

    /// The first message, with the others at the top of its body. A change without effect is not mentioned.
    fn message_of(&self, batch: &[QueuedChange]) -> String {
        let mut effective = Vec::new();
        if batch.len() > 1 {
            let mut state = StoredState::clone(&self.current().state.stored);
            for queued in batch {
                let before = state.clone();
                (queued.change)(&mut state);
                if state != before {
                    effective.push(queued.why.as_str());
                }
            }
        }
        // A message with a body goes first, so that its trailers stay at the end.
        effective.sort_by_key(|why| !why.contains('\n'));
        match effective.as_slice() {
            [] => batch.first().map(|queued| queued.why.clone()).unwrap_or_default(),
            [only] => (*only).to_owned(),
            [first, others @ ..] => {
                let (subject, body) = first.split_once('\n').unwrap_or((first, ""));
                format!("{subject}\n\n{}\n{body}", others.join("\n"))
            }
        }
    }

    /// A push also renews our lease, since a renewal of its own would have to wait behind the changes.
    fn write_and_renew(&self, why: &str, change: &StateUpdate, leases: &[u64]) -> anyhow::Result<()> {
        let renewal = Cell::new(None);
        self.write(why, &|state| {
            renewal.set(None);
            if let Some(cause) = self.loss() {
                bail!(cause);
            }
            let mut files = self.next_files(change, LeaseChange::Keep)?;
            let held = self.lease_status.borrow().number();
            // The thread of a step that was aborted runs on, and the release of the lease may have overtaken it.
            let is_held = |lease: &u64| held == Some(*lease);
            ensure!(leases.iter().all(is_held), "the lease was given up before the state was written; run this again");
            if let Some(number) = held
                && self.is_ours(state)
                && files != state.files
            {
                files.set_lease(Some(Lease::new(&self.writer, self.term())))?;
                renewal.set(Some((number, LocalTime::now())));
            }
            Ok(files)
        })?;
        if let Some((number, started)) = renewal.get() {
            self.note_renewal(number, started);
        }
        Ok(())
    }
}
