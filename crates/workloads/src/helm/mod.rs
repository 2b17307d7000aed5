//! `HelmRelease`: a real Helm release. The helm program changes it; Orbiter decides when, and reads its history itself.

pub(crate) mod cache;
pub(crate) mod observe;
pub(crate) mod plan;
pub(crate) mod program;
mod schema;
mod spec;
#[cfg(test)]
mod tests;

pub use spec::{Spec, adapt};
