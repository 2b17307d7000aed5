//! `LocalProvider`: machines in Linux namespaces on the bastion. `lab` runs them, and the other files are the provider.

mod ensure;
pub mod lab;
mod observe;
mod plan;
mod review;
mod spec;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ipnet::Ipv4Net;
use orbiter_engine::egress::SharedEgress;
use orbiter_engine::kind::Provider;
use orbiter_engine::model::{Flags, ProviderOffer};
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::tree::Adapt;

pub use spec::LocalSpec;

use crate::pools::Pool;
use crate::traffic::Traffic;

/// The checked spec.
struct Local {
    name: Name,
    path: TreePath,
    flags: Flags,
    discards: BTreeSet<String>,
    network: Option<Ipv4Net>,
    image: lab::LocalImage,
    pools: BTreeMap<Name, Pool>,
    offer: ProviderOffer,
    traffic: Traffic,
    egress: SharedEgress,
}

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<dyn Provider>> {
    Some(Arc::new(observe::LocalProvider(Arc::new(spec::read(adapt)?))))
}
