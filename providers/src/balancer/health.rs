//! Whether a pool's balancer works: each address has one holder, and each endpoint has a healthy back end.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use orbiter_engine::disruption::{Problem, Severity};
use orbiter_engine::evidence::EvidenceSource;
use orbiter_engine::model::PoolDemand;
use orbiter_engine::names::Name;
use orbiter_engine::plan::{Plan, Target, WaitKind, WaitReason, WaitSubject};
use serde_json::json;

use super::observe::{self, Backend, service};
use super::pool::{BalancerHost, HostingPool};
use super::revision::Endpoints;
use super::spec::API_PORT;
use super::{Frontend, HAPROXY, KEEPALIVED};

/// For this many seconds after its last change of state, a back end that is down may be starting.
const STARTUP_SECONDS: u64 = 300;
/// The host of a trial may hold the address, so an endpoint that stays unserved for this long ends the trial.
const LONGEST_GAP_SECONDS: u64 = 10;

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum HealthWait {
    #[error("{}", no_holder(.address, .was_up))]
    NoHolder { address: Ipv4Addr, was_up: bool, hosts: Vec<Name>, unit: &'static str },
    #[error("several hosts have {address}; if that lasts, let VRRP (IP protocol 112) pass between them")]
    SeveralHolders { address: Ipv4Addr, hosts: Vec<Name> },
    #[error("no back end is healthy; start what is to listen on port {port}, or correct `healthCheck`")]
    NoHealthyBackend { port: u16, was_up: bool, may_be_starting: bool, backends: Vec<Name> },
}

fn no_holder(address: &Ipv4Addr, was_up: &bool) -> String {
    if *was_up {
        format!("no host has {address} any more; read `journalctl -u {KEEPALIVED}` on the hosts")
    } else {
        format!("no host has taken {address} yet")
    }
}

impl WaitReason for HealthWait {
    fn wait_kind(&self) -> WaitKind {
        match self {
            Self::NoHealthyBackend { may_be_starting: false, .. } => WaitKind::Blocked,
            _ => WaitKind::Soon,
        }
    }

    fn waits_on(&self) -> Vec<WaitSubject> {
        let (Self::NoHolder { hosts: machines, .. }
        | Self::SeveralHolders { hosts: machines, .. }
        | Self::NoHealthyBackend { backends: machines, .. }) = self;
        machines.iter().cloned().map(WaitSubject::Machine).collect()
    }

    fn is_outage(&self) -> bool {
        matches!(self, Self::NoHolder { was_up: true, .. } | Self::NoHealthyBackend { was_up: true, .. })
    }

    fn evidence(&self) -> Option<EvidenceSource> {
        if let Self::NoHolder { unit, .. } = self { Some(EvidenceSource::Script(log_of(unit))) } else { None }
    }
}

/// The hosts of one pool that run the balancer.
pub(super) struct PoolHealth<'a> {
    pub pool: &'a HostingPool<'a>,
    pub members: &'a [BalancerHost<'a>],
}

impl PoolHealth<'_> {
    pub(super) fn report(&self, endpoints: &Endpoints, is_changing: bool, plan: &mut Plan) {
        let Self { pool, members } = *self;
        let earlier_problems = plan.problems.len();
        let subject = pool.revisions.health_subject();
        let recorded: BTreeSet<String> = pool.trials().last_good(pool.provider, &subject).unwrap_or_default();
        let mut has_worked = BTreeSet::new();
        for address in endpoints.values().map(|frontend| frontend.address.value).collect::<BTreeSet<_>>() {
            let was_up = recorded.contains(&address.to_string());
            if self.check_address(address, was_up, plan) || was_up {
                has_worked.insert(address.to_string());
            }
        }
        for (name, frontend) in endpoints {
            let was_up = recorded.contains(name.as_str()) || members.iter().any(|it| it.serves_unmeasured(name));
            if self.check_endpoint(name, frontend, was_up, plan) || was_up {
                has_worked.insert(name.to_string());
            }
        }
        // These problems only judge the balancer's own changes. A back end that restarts must not fail another trial.
        if !is_changing {
            plan.problems.truncate(earlier_problems);
        }
        if has_worked != recorded && members.iter().all(BalancerHost::is_current) {
            plan.last_good(pool.provider, subject, json!(has_worked));
        }
    }

    /// Returns whether a host has the address.
    fn check_address(&self, address: Ipv4Addr, was_up: bool, plan: &mut Plan) -> bool {
        let Self { pool, members } = *self;
        let holds = |member: &&BalancerHost<'_>| observe::holds(member.facts, address);
        let holders: Vec<_> = members.iter().filter(holds).map(|member| member.host.name().clone()).collect();
        let is_candidate = |member: &&BalancerHost<'_>| member.is_current() && service(member.host, KEEPALIVED).running;
        let candidates: Vec<_> = members.iter().filter(is_candidate).map(|member| member.host.name().clone()).collect();
        // A host that does not answer may be the holder.
        let all_answer = pool.site.pool(pool.name).all(|host| host.facts().is_some());
        let is_held = !holders.is_empty();
        if holders.len() > 1 && members.iter().all(BalancerHost::is_current) {
            plan.wait(pool.path, Target::whole(), &HealthWait::SeveralHolders { address, hosts: holders });
        } else if !is_held && all_answer && !candidates.is_empty() {
            let problem =
                Problem::new(Severity::Failing, format!("address {address}"), format!("no host has {address}"));
            for host in &candidates {
                plan.problem(host, problem.clone().with_log(log_of(KEEPALIVED)));
            }
            plan.wait(
                pool.path,
                Target::whole(),
                &HealthWait::NoHolder { address, was_up, hosts: candidates, unit: KEEPALIVED },
            );
        }
        is_held
    }

    /// Returns whether a host sees a healthy back end.
    fn check_endpoint(&self, name: &Name, frontend: &Frontend, was_up: bool, plan: &mut Plan) -> bool {
        let Self { pool, members } = *self;
        let mut all: Vec<Backend> = Vec::new();
        for member in members {
            let backends = observe::backends(member.facts, name);
            // A new endpoint may come before its back ends do, so only one that has worked can fail a trial.
            if was_up && !backends.is_empty() && !backends.iter().any(|backend| backend.is_healthy) {
                let text = format!("the endpoint {name} has no healthy back end");
                let has_lasted = backends.iter().all(|backend| backend.seconds_in_state >= LONGEST_GAP_SECONDS);
                let severity = if has_lasted { Severity::Fatal } else { Severity::Failing };
                let problem = Problem::new(severity, format!("endpoint {name}"), text);
                plan.problem(member.host.name(), problem.with_log(log_of(HAPROXY)));
            }
            all.extend(backends);
        }
        if all.iter().any(|backend| backend.is_healthy) {
            return true;
        }
        // A cluster reports for itself until its API is up.
        let is_in_cluster = |backend_pool| *pool.site.demand(backend_pool) != PoolDemand::Free;
        let is_new_api =
            !was_up && frontend.backend_port == API_PORT && frontend.backend_pools.iter().any(is_in_cluster);
        // An HAProxy that runs and lists no back end either has none or hangs.
        let should_answer = |member: &BalancerHost<'_>| member.is_current() && service(member.host, HAPROXY).running;
        let is_measured = members.iter().any(should_answer) && !members.iter().any(|it| it.serves_unmeasured(name));
        if (is_measured || !all.is_empty()) && !is_new_api {
            let may_be_starting = all.iter().any(|backend| backend.seconds_in_state < STARTUP_SECONDS);
            let backends =
                all.into_iter().map(|backend| backend.machine).collect::<BTreeSet<_>>().into_iter().collect();
            let reason =
                HealthWait::NoHealthyBackend { port: frontend.backend_port, was_up, may_be_starting, backends };
            plan.wait(pool.path, Target::part(name.as_str()), &reason);
        }
        false
    }
}

fn log_of(unit: &str) -> String {
    format!("journalctl --no-pager --output cat --lines 20 --unit {unit}")
}
