//! Talking to a Kubernetes API, directly or through a machine's SSH connection.

mod catalog;
mod client;
mod forward;
mod json;
mod kubeconfig;
mod objects;
mod proxy;
mod route;

pub use catalog::{Catalog, Resource, qualified_kind};
pub use client::{Connection, connect, explain};
pub use json::Json;
pub use kubeconfig::Kubeconfig;
pub use objects::{Address, Detail};
pub use proxy::ServicePort;
