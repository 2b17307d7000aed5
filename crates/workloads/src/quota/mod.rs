//! What objects will be charged by a ResourceQuota, worked out as the API server does, and whether that fits.

mod amounts;
mod check;
mod demand;
mod nodes;
mod pod;
#[cfg(test)]
mod tests;
mod tracker;

pub use amounts::{Amounts, COMPUTE, canonical};
pub use check::{LimitUsage, POLICY_KINDS, check_offline, usage};
pub use demand::faults;
pub use nodes::is_eligible;
pub use pod::PodDefaults;
pub use tracker::{QuotaClaim, QuotaState, QuotaTracker};

pub const GPU: &str = "nvidia.com/gpu";
/// A count of MiB.
pub const GPU_MEMORY: &str = "nvidia.com/gpumem";
