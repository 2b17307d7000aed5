//! The engine: the tree, the traits that kinds implement, the data that they exchange, and the loop that runs them.
//! It links no git, SSH or Kubernetes client.
//!
//! Read `tree` (orb.yml becomes entries), `kind` (the traits), `model` (their data), `plan` (steps and waits), `round`
//! (query, plan, admit), `disruption` (which step may start) and `run` (the loop, the lease and the executor).
//! `diagnosis` fetches the `evidence` of waits and errors, and `causes` follows them to their roots.
//!
//! JSON, logs, metrics and the command line call an entry of the tree a "node". In the code, a node is a Kubernetes
//! Node or a YAML node.

pub mod causes;
mod change;
pub mod code;
mod diagnosis;
pub mod disruption;
pub mod duration;
pub mod egress;
pub mod evidence;
#[cfg(test)]
mod fake;
pub mod files;
mod guard;
pub mod kind;
pub mod known_hosts;
pub mod mistake;
pub mod model;
pub mod moment;
pub mod names;
pub mod plan;
pub mod process;
mod queue;
pub mod report;
mod request;
pub mod rollback;
mod round;
pub mod run;
pub mod secret;
pub mod shell;
pub mod state;
pub mod stored;
pub mod text;
pub mod tree;
mod trials;
mod wait;
pub mod words;
pub mod yaml;
