//! Which hosts get new rules, and which lose theirs.

use std::collections::BTreeMap;
use std::fmt;

use orbiter_engine::model::{Demand, Facts, Host};
use orbiter_engine::names::NodePath;
use orbiter_engine::plan::{Action, Goal, Outlook, Plan, Reason};
use sha2::{Digest, Sha256};

use super::ensure::{self, Trial};
use super::observe::{self, Seen};
use super::rules::PoolRules;
use super::{Firewall, PACKAGE};
use crate::balancer::Balancer;
use crate::site::Site;

/// More than one, since a try may also go unconfirmed because Orbiter was stopped.
const MOST_TRIES: u32 = 2;

#[derive(strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum Waiting {
    NoPackage,
    NoSystemd,
    Reverted,
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoPackage => write!(f, "the firewall is set up once {PACKAGE} is installed"),
            Self::NoSystemd => f.write_str("the firewall needs systemd; list this machine under another provider"),
            Self::Reverted => write!(
                f,
                "no new SSH connection confirmed these firewall rules in {MOST_TRIES} tries, so the host reverted \
                 them; change `firewall`, or remove /etc/orbiter/firewall/tries on the host to try again"
            ),
        }
    }
}

impl Reason for Waiting {
    fn outlook(&self) -> Outlook {
        if matches!(self, Self::NoPackage) { Outlook::AfterOthers } else { Outlook::Blocked }
    }
}

pub fn plan(node: &NodePath, wanted: Option<&Firewall>, balancer: Option<&Balancer>, site: &Site<'_>, plan: &mut Plan) {
    let mut by_pool = BTreeMap::new();
    for (host, facts) in site.hosts.iter().filter_map(|host| Some((*host, host.facts()?))) {
        let Some(seen) = Seen::of(facts) else { continue };
        let (pool, demand) = (&host.machine.pool.pool, site.demand(&host.machine.pool.pool));
        let is_leaving = site.is_leaving(host);
        if host.machine.flags.detach || (is_leaving && host.machine.disposable) {
            continue;
        }
        match wanted.filter(|_| !is_leaving) {
            // Without the cluster's needs, new rules would shut the cluster out.
            Some(_) if *demand == Demand::Frozen || site.input.goal == Goal::Absent => {}
            Some(firewall) => {
                let rules = by_pool.entry(pool).or_insert_with(|| PoolRules::new(firewall, balancer, site, pool));
                let table = rules.table(firewall, observe::ssh_ports(facts).into_iter().chain(host.machine.ssh.port));
                match next_trial(firewall, facts, &seen, table) {
                    Ok(None) => {}
                    Ok(Some(trial)) => add_trial(plan, node, host, &seen, trial),
                    Err(reason) => plan.wait(node, host.name(), &reason),
                }
            }
            None if seen.is_installed => {
                let shell = host.shell.clone();
                let action = Action::safe("remove the firewall");
                plan.step(node, host.name(), [action], async move |_| ensure::remove(&*shell).await);
            }
            None => {}
        }
    }
}

fn next_trial(firewall: &Firewall, facts: &Facts, seen: &Seen<'_>, table: String) -> Result<Option<Trial>, Waiting> {
    if seen.is_intact && seen.confirmed.trim_end() == table.trim_end() {
        return Ok(None);
    }
    let digest = hex::encode(Sha256::digest(&table));
    let tries = seen.tries.filter(|(tried, _)| *tried == digest).map_or(0, |(_, count)| count);
    match (facts.systemd, facts.packages.get(PACKAGE)) {
        (false, _) => Err(Waiting::NoSystemd),
        (_, None | Some(None)) => Err(Waiting::NoPackage),
        _ if tries >= MOST_TRIES => Err(Waiting::Reverted),
        _ => Ok(Some(Trial { table, digest, count: tries + 1, length: firewall.revert_after })),
    }
}

/// Safe, so that it does not wait at the gate for a control plane that cannot join until a port is open.
fn add_trial(plan: &mut Plan, node: &NodePath, host: &Host, seen: &Seen<'_>, trial: Trial) {
    let action = Action::safe("load the firewall's rules").with_diff(seen.confirmed, &trial.table);
    let shell = host.shell.clone();
    plan.step(node, host.name(), [action], async move |context| trial.run(&*shell, &context).await);
}
