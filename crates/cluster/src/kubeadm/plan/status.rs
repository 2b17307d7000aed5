//! What the cluster tells the engine of its members: who is healthy, who votes, and what a change is judged by.

use orbiter_engine::disruption::{ClusterStatus, MemberState, Problem, Quorum, Severity};
use orbiter_engine::model::MachineHealth;
use orbiter_engine::shell::quote;
use orbiter_engine::words;

use super::ClusterPlanner;
use super::members::Member;
use super::membership_plan::MembershipPlan;
use super::reason::log_of;
use crate::kubeadm::probe::KUBELET_LOG;
use crate::kubeadm::state::{Install, ObservedApi, ObservedNode, STATIC_PODS};

impl ClusterPlanner<'_> {
    pub(super) fn report_status(&mut self, membership: Option<&MembershipPlan<'_>>) {
        let members = self.members;
        let is_api_down = self.state.is_initialized() && self.api().is_none();
        let may_be_member = |member: &&Member<'_>| is_api_down && member.machine.host().is_none();
        let unseen = || members.all.iter().filter(may_be_member).filter(|member| self.in_control_pool(member));
        let quorum = match members.etcd {
            Some(_) => members.quorum(),
            None => {
                // While the members disagree about who is in etcd, none of them counts as healthy.
                let voter =
                    |member: &Member<'_>| (member.name().to_string(), member.etcd_health().max(MachineHealth::Unknown));
                Quorum(members.control_planes().chain(unseen()).map(voter).collect())
            }
        };
        let state = |member: &Member<'_>| MemberState {
            health: member.health,
            is_drained: member.absence().is_some(),
            problems: self.problems(member, &quorum),
            version: member.version().map(|version| version.to_string()),
        };
        let nodes = members.active().chain(members.all.iter().filter(may_be_member));
        let nodes = nodes.map(|member| (member.name().clone(), state(member))).collect();
        let control_planes =
            members.all.iter().filter(|member| self.concerns_control_plane(member, membership)).chain(unseen());
        let control_planes = control_planes.map(|member| member.name().clone()).collect();
        self.out.status = ClusterStatus { nodes, control_planes, quorum };

        let (count, wanted) = (members.active().count(), self.config.version);
        let oldest_other = members.active().filter_map(Member::version).filter(|version| *version != wanted).min();
        self.out.summary = match oldest_other {
            Some(version) => format!("{version} → {wanted}"),
            None => format!("{wanted}, {}", words::count(count, "node")),
        };
    }

    fn concerns_control_plane(&self, member: &Member<'_>, membership: Option<&MembershipPlan<'_>>) -> bool {
        let joins = membership.is_none_or(|membership| membership.joins(member));
        let may_be_joining = self.in_control_pool(member) && (member.machine.is_claimed() || member.is_lost() || joins);
        member.is_control_plane() || member.etcd.is_some() || member.was_control_plane() || may_be_joining
    }

    /// The member's problems, with causes before their effects.
    fn problems(&self, member: &Member<'_>, quorum: &Quorum) -> Vec<Problem> {
        let mut problems = member.machine.install().map(host_problems).unwrap_or_default();
        match (self.api(), member.node) {
            (None, _) => problems.push(Problem::new(Severity::Unknown, "API", "the cluster's API does not answer")),
            (Some(_), None) => problems.push(failing("Node", "its Node has not registered").with_log(KUBELET_LOG)),
            (Some(api), Some(node)) => {
                problems.extend(self.node_problems(member, api, node));
                problems.extend(self.kube_proxy_problem(member, api));
            }
        }
        for voter in quorum.unhealthy().filter(|voter| member.is_control_plane() && *voter != member.name().as_str()) {
            let text = format!("the etcd member {voter} is not healthy");
            problems.push(Problem::new(Severity::Unknown, format!("etcd member {voter}"), text));
        }
        problems
    }

    fn node_problems(&self, member: &Member<'_>, api: &ObservedApi, node: &ObservedNode) -> Vec<Problem> {
        let mut problems = Vec::new();
        if let Some((_, why)) = &node.not_ready {
            problems.push(failing("Node", format!("its Node is not Ready ({why})")).with_log(KUBELET_LOG));
        } else if !member.has_reported() {
            let text = "its Node has not reported since the restart";
            problems.push(Problem::new(Severity::Unknown, "Node status", text));
        }
        for pressure in &node.pressures {
            // Pressure makes the kubelet evict pods, so the change fails at once.
            let severity = if pressure.ends_with("Pressure") { Severity::Fatal } else { Severity::Failing };
            problems.push(Problem::new(severity, pressure, format!("its Node has {pressure}")).with_log(KUBELET_LOG));
        }
        let static_pods = STATIC_PODS.into_iter().filter(|_| member.is_control_plane());
        for component in static_pods.chain(["kube-proxy"]) {
            let pod = api.pods.iter().find(|pod| pod.component == component && pod.node.as_ref() == Some(&node.name));
            let trouble = match pod {
                Some(pod) => pod.trouble.as_deref(),
                None => (component != "kube-proxy").then_some("not listed yet"),
            };
            if let Some(trouble) = trouble {
                let text = format!("the pod {component} is not ready ({trouble})");
                problems.push(failing(format!("pod {component}"), text).with_log(log_of(component)));
            }
        }
        problems
    }

    /// A crash of any pod of the member's attempt, as kube-proxy's DaemonSet picks the first node by itself.
    fn kube_proxy_problem(&self, member: &Member<'_>, api: &ObservedApi) -> Option<Problem> {
        let attempt = self.state.changes.trials.open_attempt(member.name())?;
        let pods = api.pods.iter().filter(|pod| pod.attempt.as_deref() == Some(attempt));
        let pod = pods.filter(|pod| pod.restarts > 0).max_by_key(|pod| (pod.restarts, pod.trouble.is_some()))?;
        // kube-proxy has no readiness probe, so it reads as ready between two crashes.
        let severity = match (pod.restarts, pod.trouble.as_deref()) {
            (2.., _) | (_, Some("CrashLoopBackOff")) => Severity::Fatal,
            (_, Some(_)) => Severity::Failing,
            (_, None) => return None,
        };
        let text = format!("kube-proxy keeps crashing on {}", pod.node.as_deref().unwrap_or_default());
        let log = format!("pod={}\n{}", quote(&pod.name), include_str!("../scripts/pod-log.sh"));
        Some(Problem::new(severity, "kube-proxy", text).with_log(log))
    }
}

fn failing(check: impl Into<String>, text: impl Into<String>) -> Problem {
    Problem::new(Severity::Failing, check, text)
}

fn host_problems(install: &Install) -> Vec<Problem> {
    let mut problems = Vec::new();
    if let Some((program, health)) = install.unhealthy {
        let (severity, state) = match health {
            _ if install.is_crash_looping => (Severity::Fatal, "keeps crashing"),
            MachineHealth::Down => (Severity::Failing, "is not healthy"),
            _ => (Severity::Unknown, "does not answer its health check"),
        };
        problems.push(Problem::new(severity, program, format!("{program} {state}")).with_log(log_of(program)));
    }
    if install.unfinished {
        problems.push(failing("restart", "its restart has not finished").with_log(KUBELET_LOG));
    }
    problems
}
