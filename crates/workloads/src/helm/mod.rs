//! `HelmRelease`: a real Helm release. Orbiter reads its history and decides, and the helm program changes it.

pub(crate) mod apply_method;
pub(crate) mod cache;
pub(crate) mod edit;
pub(crate) mod flux;
mod flux_labels;
pub(crate) mod observe;
pub(crate) mod ownership;
pub(crate) mod plan;
pub(crate) mod program;
mod schema;
mod spec;
#[cfg(test)]
mod tests;

pub use flux::{chart_version, is_same_version};
pub use spec::{Spec, adapt};
