//! Adopted members. They keep containerd's settings for good, and their kubelet until they restart for another reason.

use std::time::Duration;

use orbiter_artifacts::Version;
use orbiter_engine::model::{DesiredHost, Facts};
use orbiter_engine::names::PoolRef;
use sha2::{Digest, Sha256};

use crate::kubeadm::changes::SettingsGroup;
use crate::kubeadm::cluster_record::ClusterRecord;
use crate::kubeadm::config::ClusterConfig;
use crate::kubeadm::observe::RoundContext;
use crate::kubeadm::probe::NodeProbe;
use crate::kubeadm::render::NodeRenderer;
use crate::kubeadm::state::{ClusterState, HostProbe, Install, ObservedNode};

/// The lifetime that is assumed for inherited certificates, which makes them due 30 days before they expire.
const SHORT_LIFE: Duration = Duration::from_hours(90 * 24);

/// The digest of the kubelet settings that an adopted machine is assumed to have, until it gets Orbiter's files.
pub fn settings_digest(renderer: &NodeRenderer<'_>) -> String {
    let [_containerd, kubelet, _unit] = renderer.node_files();
    hex::encode(Sha256::digest(kubelet.text))
}

/// An adoption checks only the cluster's kubelet settings, so those of a pool count as a change.
fn wanted_digest(
    config: &ClusterConfig,
    pool: &PoolRef,
    record: &ClusterRecord,
    version: Version,
    facts: &Facts,
) -> String {
    let config = config.for_pool(pool);
    settings_digest(&NodeRenderer::new(&config, record, version, facts))
}

/// Leaves out the packages that Orbiter's scripts can do without on a node that works already.
pub fn drop_unneeded_packages(facts: &Facts, desired: &mut DesiredHost) {
    if NodeProbe::of(facts).is_some_and(|probe| probe.is_inherited()) {
        desired.packages.retain(|name, _| ["curl", "diffutils", "iproute", "iproute2", "tar"].contains(&name.as_str()));
    }
}

pub fn adjust_inherited(round: &RoundContext<'_>, state: &mut ClusterState) {
    for machine in &mut state.machines {
        let (Some(facts), Some(record)) = (round.facts(&machine.name), round.record) else { continue };
        let HostProbe::Answered(host) = &mut machine.probe_result else { continue };
        let digest = NodeProbe::of(facts).and_then(|probe| probe.state("inherited/settings"));
        let (Some(digest), Some(install)) = (digest, &mut host.install) else { continue };
        let Some(version) = install.version else { continue };
        // A node that an Orbiter once managed may have the very files already.
        let is_unchanged = !install.differs.contains(&SettingsGroup::Kubelet)
            || digest == wanted_digest(round.config, &machine.pool, record, version, facts);
        let node = state.api.iter_mut().flat_map(|api| &mut api.nodes).find(|node| node.name == install.identity.node);
        adjust_install(install, node, is_unchanged);
    }
}

/// Hides the differences that must not restart a member which still runs the kubelet that it came with.
pub fn adjust_install(install: &mut Install, node: Option<&mut ObservedNode>, has_same_settings: bool) {
    install.differs.retain(|group| !group.moves_pods());
    install.differs_from_last_good.retain(|group| !group.moves_pods());
    if !has_same_settings {
        install.differs.insert(SettingsGroup::Kubelet);
    }
    install.missing.retain(|path| path.starts_with("/etc/kubernetes/"));
    for certificate in install.certificates.values_mut() {
        certificate.from = certificate.from.max(certificate.until.checked_sub(SHORT_LIFE).unwrap_or(certificate.from));
    }
    // A kubelet from packages is seldom of the very patch that kubeadm chose for the control plane.
    if let Some((own, version)) = node.and_then(|node| node.version.as_mut()).zip(install.version)
        && own.minor() == version.minor()
    {
        *own = version;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kubeadm::tests::{config, record};

    #[test]
    fn the_kubelet_settings_of_a_pool_are_a_change_for_its_adopted_members_alone() {
        let (mut config, record, facts) = (config(1, 1, false), record(), Facts::default());
        let own = json!({"maxPods": 50}).as_object().cloned().unwrap();
        config.pool_kubelets.insert(config.pools[1].reference.to_string(), own);
        let adopted_with = settings_digest(&NodeRenderer::new(&config, &record, config.version, &facts));
        let wanted = |pool: &PoolRef| wanted_digest(&config, pool, &record, config.version, &facts);
        assert_eq!(wanted(&config.pools[0].reference), adopted_with);
        assert_ne!(wanted(&config.pools[1].reference), adopted_with);
    }
}
