//! `rebootAfter`, `upgradeAfter`, `replaceAfter` and `retryAfter`, which add up from provider to pool to machine.

use orbiter_engine::model::MaintenanceRequests;
use orbiter_engine::moment::Moment;

/// Adds one level's `rebootAfter`, `upgradeAfter`, `replaceAfter` and `retryAfter`, in that order, to `inherited`.
pub fn add_requests(inherited: &MaintenanceRequests, times: [Option<Moment>; 4]) -> MaintenanceRequests {
    let [reboot, upgrade, replace, retry] = times.map(|time| time.map(|moment| moment.0));
    let mut requests = inherited.clone();
    requests.reboot_after.0.extend(reboot);
    requests.upgrade_after.0.extend(upgrade);
    requests.replace_after.0.extend(replace);
    requests.retry_after.0.extend(retry);
    requests
}
