//! What a round knows of a cluster that may have to be taken over.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use orbiter_engine::model::{Facts, Host};
use orbiter_engine::names::Name;
use serde_json::Value;

use super::found::{Found, Shape};
use super::inspect::ControlPlane;
use super::plan::Scene;
use crate::kubeadm::observe::Observer;
use crate::kubeadm::pki::common_name;
use crate::kubeadm::probe::Probe;
use crate::kubeadm::spec::Network;
use crate::kubeadm::world::{Machine, Phase, World};

const SCRIPT_NAME: &str = "kubernetes-stranger";

pub fn script() -> (String, String) {
    (SCRIPT_NAME.to_owned(), include_str!("../scripts/stranger.sh").to_owned())
}

/// A node that no cluster of Orbiter's has claimed.
struct Stranger {
    authority: String,
    node: String,
}

impl Stranger {
    fn of(facts: &Facts) -> Option<Self> {
        let output = facts.scripts.get(SCRIPT_NAME)?;
        let text =
            |key| output.lines().filter_map(|line| line.strip_prefix(key)).flat_map(|line| [line, "\n"]).collect();
        let (authority, kubelet): (String, String) = (text("authority:"), text("kubelet:"));
        Some(Self { authority, node: common_name(kubelet.as_bytes())?.strip_prefix("system:node:")?.to_owned() })
    }

    fn trusts(&self, authority: &str) -> bool {
        self.authority.split_whitespace().eq(authority.split_whitespace())
    }
}

fn hosts<'a>(seen: &Observer<'a>) -> impl Iterator<Item = &'a Host> {
    let fleet = seen.fleet;
    seen.config.pools.iter().filter_map(move |pool| fleet.pool(&pool.reference)).flatten()
}

/// The CA of the cluster that is to be adopted: the recorded one, else that of the first control plane.
fn authority(seen: &Observer<'_>) -> Option<String> {
    let stored = seen.birth.and(seen.keys).map(|keys| keys.authority().to_owned());
    let first = || hosts(seen).filter(|host| runs_api(seen, host)).find_map(|host| Stranger::of(host.facts()?));
    stored.or_else(|| Some(first()?.authority))
}

fn runs_api(seen: &Observer<'_>, host: &Host) -> bool {
    let has_manifest =
        |probe: Probe<'_>| probe.lines("foreign").iter().any(|path| path.ends_with("/kube-apiserver.yaml"));
    host.machine.pool == seen.config.control_plane().reference
        && host.facts().and_then(Probe::of).is_some_and(has_manifest)
}

fn kin(seen: &Observer<'_>) -> BTreeMap<Name, String> {
    let Some(authority) = authority(seen).filter(|_| seen.config.adopt) else { return BTreeMap::new() };
    let strangers = hosts(seen).filter_map(|host| Some((host.name().clone(), Stranger::of(host.facts()?)?)));
    strangers.filter(|(_, it)| it.trusts(&authority)).map(|(name, it)| (name, it.node)).collect()
}

/// `None` unless there is a machine to take over, and a control plane to ask.
#[derive(Default)]
pub struct View(pub(super) Option<Result<(Arc<ControlPlane>, Found), String>>);

impl View {
    pub async fn query(seen: &Observer<'_>) -> Self {
        let kin = kin(seen);
        let own = seen.control_planes().into_iter().map(|(host, _)| host).filter(|_| !kin.is_empty());
        let foreign = hosts(seen).filter(|host| kin.contains_key(host.name()) && runs_api(seen, host));
        let candidates: Vec<_> = foreign.chain(own).collect();
        let mut first_error = None;
        for host in candidates {
            let read = async {
                let control_plane = ControlPlane::read(host.shell.clone()).await?;
                let found = control_plane.survey().await?;
                anyhow::Ok((Arc::new(control_plane), found))
            };
            match read.await {
                Ok(reading) => return Self(Some(Ok(reading))),
                Err(error) => first_error = first_error.or(Some(format!("{}: {error:#}", host.name()))),
            }
        }
        Self(first_error.map(Err))
    }

    pub(super) fn scene<'a>(&'a self, seen: &Observer<'a>, world: &'a World) -> Scene<'a> {
        let probe = |machine: &Machine| Probe::of(seen.fleet.hosts.get(&machine.name)?.facts()?);
        let claimed = world.machines.iter().filter(|machine| machine.is_claimed());
        let inherited = claimed.clone().filter(|machine| probe(machine).is_some_and(|probe| probe.is_inherited()));
        let mut trusted = claimed.filter(|machine| seen.birth.is_none() && machine.check_authority().is_ok());
        Scene {
            config: seen.config,
            world,
            found: self.0.as_ref().map(|it| it.as_ref().map(|(_, found)| found).map_err(String::as_str)),
            kin: kin(seen),
            inherited: inherited.map(|machine| machine.name.clone()).collect(),
            witness: trusted.find_map(|machine| recorded_shape(&probe(machine)?)).filter(|_| world.has_keys),
        }
    }
}

/// From what Orbiter has left on a control plane, so that it needs no API.
fn recorded_shape(probe: &Probe<'_>) -> Option<Shape> {
    let cluster: Value = serde_saphyr::from_str(&probe.text("/var/lib/orbiter/kubernetes/cluster.yaml")).ok()?;
    let has_joined = probe.phase() == Phase::Joined && probe.is_present("/etc/kubernetes/pki/ca.crt");
    let api = SocketAddr::new(probe.member()?.address, probe.variable("member", "API_PORT")?.parse().ok()?);
    let network = if probe.state("network.sh").is_some() { Network::Bridge } else { Network::None };
    Shape::of(&cluster, api, network).ok().filter(|_| has_joined && cluster.is_object())
}
