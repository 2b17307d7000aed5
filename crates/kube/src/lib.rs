//! The Kubernetes client, which reaches an API server directly or through a machine's SSH connection.
//!
//! Read `kubeconfig`, `route` and `client` first, which make a connection. `discovery`, `objects`, `watch`, `evidence`
//! and `proxy` are the requests on it. `forward` and `json` are helpers.

mod client;
mod discovery;
mod evidence;
mod forward;
mod json;
mod kubeconfig;
mod objects;
mod proxy;
mod route;
mod watch;

pub use client::{ApiConnection, connect, explain};
pub use discovery::{Discovery, ServedResource, qualified_kind};
pub use json::Json;
pub use kubeconfig::Kubeconfig;
pub use objects::{Detail, ObjectAddress};
pub use proxy::ServicePort;
pub use watch::WatchedList;
