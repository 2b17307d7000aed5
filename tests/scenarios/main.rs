//! Long scenarios, most on real clusters. `scripts/test NAME` runs one; CI only compiles them.

#![allow(clippy::unwrap_used, reason = "clippy.toml allows it in tests, but does not know their helpers")]

mod adopt;
mod aggregated;
mod canary;
mod clouds;
mod crashes;
mod guest;
mod ha;
mod inside;
mod install;
mod limits;
mod maintenance;
mod previous;
mod production;
mod recovery;
mod renovate;
mod site;
mod soak;
mod r#static;
mod subnets;
mod temporal;
mod trials;
mod upgrade;
mod why;

use serde_json::{Value, json};

/// Makes the trials of every pool end as soon as their machine is healthy.
fn shorten_trials(tree: &mut Value) {
    for provider in tree["providers"].as_object_mut().unwrap().values_mut() {
        for pool in provider["spec"]["pools"].as_object_mut().unwrap().values_mut() {
            pool["rollout"] = json!({"settleTime": "1s"});
        }
    }
}
