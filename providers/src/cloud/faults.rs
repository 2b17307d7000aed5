//! Resources that the cloud accepts and then fails to create. After three tries, each waits for `retryAfter`.

use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{Action, Plan, Target};

use super::ResourceKey;
use super::failures::{FailedResource, LONGEST_REASON};
use super::launches::{LaunchWait, MAX_LAUNCHES};
use super::observed::ObservedCloud;

impl ObservedCloud {
    /// Records a new failure of a resource that is to be created, or reports that it has failed too often. Returns
    /// whether the creation has to wait.
    pub(super) fn hold_failed(&self, path: &TreePath, key: &ResourceKey, plan: &mut Plan) -> bool {
        let (subject, now) = (key.to_string(), self.executor.now());
        let target = Target::part(subject.as_str());
        let noted = self.journal.failed_resources.get(&subject).map(Vec::as_slice).unwrap_or_default();
        if let Some(fault) = self.listing.faults.get(key).filter(|fault| noted.iter().all(|it| it.id != fault.id)) {
            let failure =
                FailedResource { reason: fault.reason.chars().take(LONGEST_REASON).collect(), ..fault.clone() };
            let (executor, action) = (self.executor.clone(), format!("note that it has failed: {}", failure.reason));
            let note = async move |context| executor.note_failed_resource(&context, subject, failure).await;
            plan.step(path, target, [Action::safe(action)], note);
            return true;
        }
        let retry_after = self.cloud().pools.values().filter_map(|pool| pool.requests.retry_after(now)).max();
        let failures: Vec<_> = noted.iter().filter(|it| retry_after.is_none_or(|retry| retry < it.at)).collect();
        let Some(last) = failures.last().filter(|_| failures.len() >= MAX_LAUNCHES) else { return false };
        let reason = LaunchWait::KeepsDying(last.reason.clone(), "set the provider's `retryAfter`");
        plan.wait(path, target, &reason);
        true
    }

    /// Forgets the failures of each resource that has been created since.
    pub(super) fn forget_failures(&self, plan: &mut Plan) {
        let ready = self.listing.resources.values().filter(|it| !it.is_changing).map(|it| it.key.to_string());
        for subject in ready.filter(|subject| self.journal.failed_resources.contains_key(subject)) {
            let (executor, target) = (self.executor.clone(), Target::part(subject.as_str()));
            let forget = async move |context| executor.forget_failed_resource(&context, subject).await;
            plan.step(&self.cloud().path, target, [Action::safe("forget its failures")], forget);
        }
    }
}
