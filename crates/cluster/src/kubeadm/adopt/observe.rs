//! What a round finds out about a cluster that may have to be adopted.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use orbiter_engine::model::{Facts, Host};
use orbiter_engine::names::Name;
use serde_json::Value;

use super::found::{FoundCluster, ImmutableFacts};
use super::inspect::ControlPlaneFiles;
use super::plan::AdoptionInput;
use crate::kubeadm::hardening::ControlPlaneHardening;
use crate::kubeadm::hardening::api_server::HARDENING_FILE;
use crate::kubeadm::observe::RoundContext;
use crate::kubeadm::pki::common_name;
use crate::kubeadm::probe::NodeProbe;
use crate::kubeadm::spec::Network;
use crate::kubeadm::state::{ClusterState, InstallPhase, ObservedMachine};

const SCRIPT_NAME: &str = "kubernetes-unclaimed";

pub fn script() -> (String, String) {
    (SCRIPT_NAME.to_owned(), include_str!("../scripts/unclaimed.sh").to_owned())
}

/// A node that no cluster of Orbiter's has claimed.
struct UnclaimedNode {
    authority: String,
    node: String,
}

impl UnclaimedNode {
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

fn hosts<'a>(round: &RoundContext<'a>) -> impl Iterator<Item = &'a Host> {
    let fleet = round.fleet;
    round.config.pools.iter().filter_map(move |pool| fleet.pool(&pool.reference)).flatten()
}

/// The CA of the cluster that is to be adopted: the recorded one, else that of the first control plane.
fn authority(round: &RoundContext<'_>) -> Option<String> {
    let stored = round.record.and(round.keys).map(|keys| keys.authority().to_owned());
    let first = || hosts(round).filter(|host| runs_api(round, host)).find_map(|host| UnclaimedNode::of(host.facts()?));
    stored.or_else(|| Some(first()?.authority))
}

fn runs_api(round: &RoundContext<'_>, host: &Host) -> bool {
    let has_manifest =
        |probe: NodeProbe<'_>| probe.lines("foreign").iter().any(|path| path.ends_with("/kube-apiserver.yaml"));
    host.machine.pool == round.config.control_plane().reference
        && host.facts().and_then(NodeProbe::of).is_some_and(has_manifest)
}

fn unclaimed(round: &RoundContext<'_>) -> BTreeMap<Name, String> {
    if !round.config.adopt {
        return BTreeMap::new();
    }
    let Some(authority) = authority(round) else { return BTreeMap::new() };
    let nodes = hosts(round).filter_map(|host| Some((host.name().clone(), UnclaimedNode::of(host.facts()?)?)));
    nodes.filter(|(_, it)| it.trusts(&authority)).map(|(name, it)| (name, it.node)).collect()
}

/// The cluster as one control plane shows it. `None` unless there is a machine to adopt and a control plane to ask.
pub struct ObservedAdoption(pub(super) Option<Result<(ControlPlaneFiles, FoundCluster), String>>);

impl ObservedAdoption {
    pub async fn query(round: &RoundContext<'_>) -> Self {
        let unclaimed = unclaimed(round);
        if unclaimed.is_empty() {
            return Self(None);
        }
        let own = round.control_planes().into_iter().map(|(host, _)| host);
        let foreign = hosts(round).filter(|host| unclaimed.contains_key(host.name()) && runs_api(round, host));
        let candidates: Vec<_> = foreign.chain(own).collect();
        let mut first_error = None;
        for host in candidates {
            let read = async {
                let control_plane = ControlPlaneFiles::read(host.shell.clone()).await?;
                let found = control_plane.read_cluster().await?;
                anyhow::Ok((control_plane, found))
            };
            match read.await {
                Ok(reading) => return Self(Some(Ok(reading))),
                Err(error) => first_error = first_error.or(Some(format!("{}: {error:#}", host.name()))),
            }
        }
        Self(first_error.map(Err))
    }

    pub fn input<'a>(&'a self, round: &RoundContext<'a>, state: &'a ClusterState) -> AdoptionInput<'a> {
        let probe = |machine: &ObservedMachine| NodeProbe::of(round.facts(&machine.name)?);
        let claimed = state.machines.iter().filter(|machine| machine.is_claimed());
        let inherited = claimed.clone().filter(|machine| probe(machine).is_some_and(|probe| probe.is_inherited()));
        let is_record_lost = round.record.is_none() && state.has_keys;
        let mut trusted = claimed.filter(|machine| is_record_lost && machine.check_authority().is_ok());
        AdoptionInput {
            config: round.config,
            state,
            found: self.0.as_ref().map(|it| it.as_ref().map(|(_, found)| found).map_err(String::as_str)),
            unclaimed: unclaimed(round),
            inherited: inherited.map(|machine| machine.name.clone()).collect(),
            from_member: trusted.find_map(|machine| facts_on_member(&probe(machine)?)),
        }
    }
}

/// Reads the immutable settings from the files that Orbiter has left on a control plane, which needs no API.
fn facts_on_member(probe: &NodeProbe<'_>) -> Option<ImmutableFacts> {
    let cluster: Value = serde_saphyr::from_str(&probe.cluster_settings()).ok()?;
    let has_joined = probe.phase() == InstallPhase::Joined && probe.is_present("/etc/kubernetes/pki/ca.crt");
    let api = SocketAddr::new(probe.identity()?.address, probe.variable("member", "API_PORT")?.parse().ok()?);
    let network = if probe.state("network.sh").is_some() { Network::Bridge } else { Network::None };
    let facts = ImmutableFacts::of(&cluster, api, network).ok().filter(|_| has_joined && cluster.is_object())?;
    Some(ImmutableFacts { hardening: ControlPlaneHardening::parse(&probe.text(HARDENING_FILE)), ..facts })
}
