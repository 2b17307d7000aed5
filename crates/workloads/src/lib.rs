//! Workloads: the kinds that describe Kubernetes objects, and the stage that keeps a cluster holding them.
//!
//! Each kind (`manifests`, `helm`, `app`, `temporal`, `workspace`) only adapts its spec into a blueprint. The stage
//! observes, plans and ensures for all kinds together. Read `object` first, then `stage`, and then `strategy` with its
//! two users, `rollout` and `temporal`.

pub mod app;
mod blueprint;
mod common;
mod declared;
mod diagnosis;
mod error;
pub mod helm;
pub mod manifests;
mod memo;
mod object;
mod quota;
mod request;
mod rollout;
mod stage;
mod strategy;
pub mod temporal;
mod time;
mod tools;
pub mod workspace;

pub use blueprint::{Chart, Generator};
pub use declared::{AdaptedWorkloads, Workload, WorkloadEntry};
pub use object::read::json as kubernetes_json;
pub use object::{Json, ObjectKey, kind_of, pod_spec};
pub use quota::{LimitUsage, usage};
pub use stage::{RenderedWorkload, TreeWorkloads, WorkloadStage};
