//! `access`: who may do what in the cluster.
//!
//! A person is a ServiceAccount, because Kubernetes can revoke a token and cannot revoke a certificate. The account's
//! name includes a digest of the time at which the person's line was first seen. So a name that comes back gets
//! another account, and neither a cached login nor a restored backup revives an old kubeconfig.

mod admission;
mod kubeconfig;
mod objects;
pub mod oidc;
mod steps;

pub use admission::{AccessWait, admit, target_of};
pub use kubeconfig::user_kubeconfig;
pub use objects::{ObservedAccess, unmark};
pub use steps::plan;
