//! Decides which hosts get new rules, and which lose theirs.

use std::collections::BTreeMap;

use orbiter_engine::disruption::Disruption;
use orbiter_engine::model::{OpenPort, PoolDemand};
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::{Action, Goal, Loss, Plan, Target, WaitKind, WaitReason};
use orbiter_engine::rollback::RevertTimer;
use serde_json::json;

use super::observe::{self, ObservedFirewall};
use super::policy::{FirewallPolicy, SUBJECT};
use super::rules::PoolRules;
use super::{Firewall, PACKAGE, ensure};
use crate::balancer::Balancer;
use crate::site::Site;

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum FirewallWait {
    #[error("the firewall is set up once {PACKAGE} is installed")]
    NoPackage,
    #[error("the firewall needs systemd; list this machine under another provider")]
    NoSystemd,
    #[error("the firewall keeps its rules, as {0}")]
    WidensAccess(String),
}

impl WaitReason for FirewallWait {
    fn wait_kind(&self) -> WaitKind {
        if matches!(self, Self::NoPackage) { WaitKind::AfterOthers } else { WaitKind::Blocked }
    }
}

/// `balancer` has the endpoints in force. `is_balancer_destroyed` consents to opening their back-end ports.
pub fn plan(
    path: &TreePath,
    firewall: Option<&Firewall>,
    balancer: &Balancer,
    is_balancer_destroyed: bool,
    site: &Site<'_>,
    plan: &mut Plan,
) {
    let trials = &site.input.env.stored.trials;
    let last_good: Option<FirewallPolicy> = trials.last_good(path, SUBJECT);
    let policy = &policy_in_force(path, FirewallPolicy::new(firewall, Some(balancer)), last_good.as_ref(), site, plan);
    let revert_after = firewall.map_or(RevertTimer::DEFAULT_LENGTH, |firewall| firewall.revert_after);
    let uncovers = !is_balancer_destroyed && last_good.as_ref().is_some_and(|old| policy.uncovers(old));
    let mut by_pool = BTreeMap::new();
    let (mut any_has_it, mut any_lacks_it, mut is_installed) = (false, false, false);
    for (host, facts) in site.hosts.iter().filter_map(|host| Some((*host, host.facts()?))) {
        let Some(observed) = ObservedFirewall::of(facts) else { continue };
        is_installed |= observed.is_installed;
        let (pool, demand) = (&host.machine.pool.pool, site.demand(&host.machine.pool.pool));
        let is_leaving = site.is_leaving(host);
        if host.machine.flags.detach || (is_leaving && host.machine.disposable) {
            continue;
        }
        let opens_ports = policy.is_partial && observed.is_installed && (uncovers || !observed.is_partial());
        let loss = (opens_ports && !is_leaving).then(|| loss(&host.machine.pool.provider));
        if is_leaving || !policy.filters(pool) {
            if observed.is_installed {
                any_lacks_it |= loss.is_some();
                let shell = host.shell.clone();
                plan.step(path, host.name(), [removal(loss)], async move |_| ensure::remove(&*shell).await);
            }
            continue;
        }
        if site.input.goal == Goal::Absent {
            continue;
        }
        let change = (observed.policy() != Some(&policy.digest())).then(|| policy.change(observed.policy()));
        // A host that cannot be given the policy must not keep it from becoming the last good one.
        let can_get_it = !host.paused && *demand != PoolDemand::Frozen && facts.systemd;
        any_has_it |= change.is_none();
        any_lacks_it |= can_get_it && change.is_some();
        if let Some(change) = &change {
            plan.lacks(path, host.name(), change.clone());
        }
        // Without the cluster's needs, new rules would shut the cluster out.
        if *demand == PoolDemand::Frozen {
            continue;
        }
        let has_failed = change.as_ref().is_some_and(|change| trials.has_failed(change));
        let (policy, change) = if has_failed { (last_good.as_ref(), None) } else { (Some(policy), change) };
        let Some(policy) = policy else { continue };
        let rules = by_pool.entry((pool, has_failed)).or_insert_with(|| PoolRules::new(policy, site, pool));
        let table = rules.table(policy, observe::ssh_ports(facts).into_iter().chain(host.machine.ssh.port));
        if observed.is_intact && observed.table.trim_end() == table.trim_end() {
            continue;
        }
        match (facts.systemd, facts.packages.get(PACKAGE)) {
            (false, _) => plan.wait(path, host.name(), &FirewallWait::NoSystemd),
            (_, None | Some(None)) => plan.wait(path, host.name(), &FirewallWait::NoPackage),
            _ => {
                let (shell, action) = (host.shell.clone(), loading(&observed, &table).carrying(change).losing(loss));
                let load = async move |context| ensure::load(&*shell, &table, revert_after, &context).await;
                plan.change_step(path, host.name(), [action], load);
            }
        }
    }
    if any_has_it && !any_lacks_it {
        plan.last_good(path, SUBJECT, json!(policy));
    } else if policy.is_partial && last_good.is_some() && !is_installed && !any_lacks_it {
        plan.last_good(path, SUBJECT, json!(null));
    }
}

/// Removing the firewall from a machine that stays opens its ports, so it counts as a loss and needs consent.
fn loss(provider: &Name) -> Loss {
    Loss { name: format!("firewall {provider}"), id: SUBJECT.to_owned() }
}

fn removal(loss: Option<Loss>) -> Action {
    Action::safe("remove the firewall").losing(loss)
}

/// What [`plan`] would refuse or lose if the hosts had the policy `old`.
pub fn check_edit(
    provider: &Name,
    [old, new]: [&FirewallPolicy; 2],
    is_balancer_destroyed: bool,
    openings: &[&OpenPort],
    review: &mut Plan,
) {
    let path = TreePath::provider(provider);
    if new.uncovers(old) && !(old.is_partial && is_balancer_destroyed) {
        review.describe(&path, removal(Some(loss(provider))));
    } else if let Some(how) = new.widened_by_deletion(old, openings).filter(|_| !new.is_partial) {
        review.wait(&path, Target::part("firewall"), &FirewallWait::WidensAccess(how));
    }
}

/// The tree's policy, unless it admits more than the last good one only because a line was deleted.
fn policy_in_force(
    path: &TreePath,
    policy: FirewallPolicy,
    last_good: Option<&FirewallPolicy>,
    site: &Site<'_>,
    plan: &mut Plan,
) -> FirewallPolicy {
    // A paused or unknown cluster may turn out to have its API on any port.
    let any_port = OpenPort::Ports { first: 1, last: u16::MAX };
    let openings = site.input.demands.values().flat_map(|demand| match demand {
        PoolDemand::Cluster(need) => need.openings.iter().collect(),
        PoolDemand::Frozen => vec![&any_port],
        PoolDemand::Free => Vec::new(),
    });
    let openings: Vec<_> = openings.collect();
    let (Some(old), Goal::Present, false) = (last_good, site.input.goal, policy.is_partial) else { return policy };
    let Some(how) = policy.widened_by_deletion(old, &openings) else { return policy };
    plan.wait(path, Target::part("firewall"), &FirewallWait::WidensAccess(how));
    let endpoints = policy.endpoints.iter().chain(policy.exposed_backends(old, &openings)).cloned().collect();
    FirewallPolicy { rules: old.rules.clone(), ssh_from: old.ssh_from.clone(), endpoints, ..policy }
}

/// Loading the table that the host's file already has is a repair.
fn loading(observed: &ObservedFirewall<'_>, table: &str) -> Action {
    let disrupts = if observed.table.trim_end() == table.trim_end() { Disruption::Repair } else { Disruption::InPlace };
    Action::safe("load the firewall's rules").with_diff(observed.table, table).disrupting(disrupts)
}
