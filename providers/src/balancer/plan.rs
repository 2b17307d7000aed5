//! Whose turn it is. A host whose turn it is not is wished the very files that it has.
//!
//! Hosts that serve change one at a time, and not while one that has changed is broken. New hosts come last: one that
//! the holder of an address does not know as a peer would hear nothing, and take the address too.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use orbiter_engine::model::{Demand, Host, Sight, Wishes};
use orbiter_engine::names::Name;
use orbiter_engine::plan::{Goal, Outlook, Plan, Reason, Target};

use super::config::{self, PoolConfig, is_withdrawn};
use super::observe::{self, Files, service};
use super::{Balancer, Frontend, HAPROXY, KEEPALIVED};
use crate::site::Site;

#[derive(Default)]
pub struct Decision {
    pub wishes: BTreeMap<Name, Wishes>,
    pub plan: Plan,
}

#[derive(strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum Waiting<'a> {
    Turn(&'a Name),
    UnknownToPeer(&'a Name),
    NoHolder(Ipv4Addr),
    SeveralHolders(Ipv4Addr),
}

impl fmt::Display for Waiting<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Turn(first) => write!(f, "the balancer changes one host at a time: {first} goes first"),
            Self::UnknownToPeer(peer) => write!(f, "joins the balancer once {peer} knows it as a peer"),
            Self::NoHolder(address) => write!(f, "no host has taken {address} yet"),
            Self::SeveralHolders(address) => {
                write!(f, "several hosts have {address}; if that lasts, let VRRP (IP protocol 112) pass between them")
            }
        }
    }
}

impl Reason for Waiting<'_> {
    fn outlook(&self) -> Outlook {
        match self {
            Self::Turn(_) | Self::UnknownToPeer(_) => Outlook::AfterOthers,
            Self::NoHolder(_) | Self::SeveralHolders(_) => Outlook::Soon,
        }
    }
}

/// A machine of a hosting pool that answered.
struct Member<'a> {
    host: &'a Host,
    has: Files,
    wants: Files,
}

impl Member<'_> {
    fn is_current(&self) -> bool {
        self.has == self.wants
    }

    fn serves(&self) -> bool {
        [HAPROXY, KEEPALIVED].iter().all(|name| service(self.host, name).running)
    }

    /// It serves, and with the files that it has.
    fn is_sound(&self) -> bool {
        self.serves() && [HAPROXY, KEEPALIVED].iter().all(|name| !service(self.host, name).is_stale)
    }
}

/// What a host is wished unless its turn comes: to stay as it is if it `keeps` the balancer, else to wind it down.
fn standing_wishes(host: &Host, keeps: bool) -> Option<Wishes> {
    let has = host.facts().map(observe::files).filter(|has| !has.is_empty())?;
    let [haproxy, keepalived] =
        [HAPROXY, KEEPALIVED].map(|name| service(host, name)).map(|it| it.running || it.enabled);
    if keeps {
        return Some(config::wishes(&has, true, keepalived));
    }
    // First it lets go of its addresses, then HAProxy stops, and then the files go.
    (haproxy || keepalived).then(|| config::wishes(&has, keepalived, false))
}

impl Balancer {
    pub fn decide(&self, site: &Site<'_>) -> Decision {
        let mut decision = Decision::default();
        let mut pools: BTreeMap<&Name, Vec<(&Name, &Frontend)>> = BTreeMap::new();
        for (name, frontend) in self.frontends.iter().filter(|_| !self.destroy) {
            pools.entry(&frontend.hosted_on).or_default().push((name, frontend));
        }
        let addresses = pools.values().flatten().map(|(name, it)| format!("{name} {}:{}", it.address, it.port));
        decision.plan.summary(&self.node, addresses.collect::<Vec<_>>().join(", "));

        for host in &site.hosts {
            let pool = &host.machine.pool.pool;
            let keeps =
                site.input.goal == Goal::Absent || pools.contains_key(pool) || *site.demand(pool) == Demand::Frozen;
            decision.wishes.extend(standing_wishes(host, keeps).map(|wishes| (host.name().clone(), wishes)));
        }
        for (pool, frontends) in pools.iter().filter(|_| site.input.goal == Goal::Present) {
            let mut involved = frontends.iter().flat_map(|(_, it)| &it.backend_pools).chain([*pool]);
            if let Some(frozen) = involved.find(|pool| *site.demand(pool) == Demand::Frozen) {
                let notice = format!("left as it is while the cluster on the pool {frozen} is paused or unknown");
                decision.plan.notice(&self.node, Target::part(pool.as_str()), notice);
                continue;
            }
            match PoolConfig::new(site, pool, frontends) {
                Ok(config) => self.roll_out(site, pool, &config, &mut decision),
                Err(error) => decision.plan.error(&self.node, Target::part(pool.as_str()), error),
            }
        }
        decision
    }

    fn roll_out(&self, site: &Site<'_>, pool: &Name, config: &PoolConfig, decision: &mut Decision) {
        let mut members = Vec::new();
        for (host, facts) in site.pool(pool).filter_map(|host| Some((host, host.facts()?))) {
            match config.files_of(host, facts) {
                _ if site.is_leaving(host) => {}
                Ok(wants) => members.push(Member { host, has: observe::files(facts), wants }),
                Err(error) => decision.plan.error(&self.node, host.name(), error),
            }
        }
        let stays = |member: &&Member<'_>| !is_withdrawn(site, member.host);
        let has_cover = members.iter().filter(stays).any(Member::serves);
        let active = || members.iter().filter(|member| !member.host.paused);
        let broken = active().filter(stays).find(|member| member.is_current() && !member.is_sound());
        let next = active().find(|member| member.serves() && !member.is_current());
        let first = broken.or(next).map(|member| member.host);
        let stale = members.iter().find(|member| service(member.host, KEEPALIVED).running && !member.is_current());
        let unheard = site.pool(pool).find(|host| matches!(host.sight, Sight::Awaited));

        // A host that does not answer may be the holder, and one that is broken reports for itself.
        if members.len() == site.pool(pool).count() && has_cover && first.is_none() {
            self.await_holders(&members, config, &mut decision.plan);
        }

        for member in &members {
            let host = member.host;
            let waiting = if member.is_current() {
                None
            } else if member.serves() {
                first.filter(|first| first.name() != host.name()).map(|first| Waiting::Turn(first.name()))
            } else if member.has.is_empty() {
                stale.map(|peer| peer.host).or(unheard).map(|peer| Waiting::UnknownToPeer(peer.name()))
            } else {
                None
            };
            match waiting {
                Some(reason) => decision.plan.wait(&self.node, host.name(), &reason),
                None => {
                    // A withdrawn host hands its addresses over, if there is anyone to take them.
                    let stands_by = has_cover && is_withdrawn(site, host);
                    decision.wishes.insert(host.name().clone(), config::wishes(&member.wants, true, !stands_by));
                }
            }
        }
    }

    fn await_holders(&self, members: &[Member<'_>], config: &PoolConfig, plan: &mut Plan) {
        for address in config.virtual_addresses.keys().copied() {
            let facts = members.iter().filter_map(|member| member.host.facts());
            let reason = match facts.filter(|facts| facts.addresses.iter().any(|own| own.addr() == address)).count() {
                0 => Waiting::NoHolder(address),
                1 => continue,
                _ => Waiting::SeveralHolders(address),
            };
            plan.wait(&self.node, Target::whole(), &reason);
        }
    }
}
