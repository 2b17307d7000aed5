//! Adopts a running kubeadm cluster that has `adopt: true`, or whose state branch was lost.
//!
//! A machine is claimed only as the Node that it is. The cluster's CA and its kubelet's certificate prove which.

mod draft;
mod found;
mod inherited;
mod inspect;
mod manifests;
mod observe;
mod plan;
mod settings;
mod steps;
#[cfg(test)]
mod tests;

pub use draft::SpecDraft;
pub use found::FoundCluster;
pub(super) use inherited::{adjust_inherited, drop_unneeded_packages};
pub use inspect::ControlPlaneFiles;
pub(super) use observe::{ObservedAdoption, script};
pub(super) use plan::AdoptionPlan;
