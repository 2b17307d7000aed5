//! The waits, errors and findings of a report, with an edge from each to what explains it.

use std::collections::{BTreeMap, BTreeSet};

use crate::code::Code;
use crate::evidence::Finding;
use crate::names::TreePath;
use crate::report::{Report, State};
use crate::wait::EngineWait;

pub struct Vertex<'a> {
    pub path: &'a TreePath,
    /// The target of a wait or an error, or the subject of a finding.
    pub target: &'a str,
    pub code: &'a str,
    /// The message, without the summary of a step that is held.
    pub text: &'a str,
    pub evidence: Option<&'a str>,
    pub state: State,
    /// It is a wait or an error, and not a finding.
    pub is_line: bool,
    is_held_step: bool,
    /// The service that does not stay running.
    service: Option<&'a str>,
    on: &'a [String],
    causes: Vec<usize>,
}

impl<'a> Vertex<'a> {
    pub fn subject(&self) -> &'a str {
        if self.target.is_empty() { self.path.as_str() } else { self.target }
    }

    /// A machine that does not answer explains everything else about it.
    fn says_machine_is_down(&self) -> bool {
        [Code::HostUnreachable.as_ref(), EngineWait::Booting.as_ref(), EngineWait::Rebooting.as_ref()]
            .contains(&self.code)
    }

    fn is_broken(&self) -> bool {
        self.state >= State::Degraded
    }
}

/// How one vertex leads to a root.
pub struct PathToRoot {
    pub vertex: usize,
    /// The position of the next vertex's own path in the same list. It is `None` for the root.
    pub towards_root: Option<usize>,
}

#[derive(Default)]
pub struct CauseGraph<'a> {
    pub vertices: Vec<Vertex<'a>>,
    /// The waits and errors, by target and by tree entry.
    by_target: BTreeMap<&'a str, Vec<usize>>,
    by_entry: BTreeMap<&'a str, Vec<usize>>,
    /// The findings, by cluster, code and subject.
    findings: BTreeMap<(&'a str, &'a str, &'a str), usize>,
}

impl<'a> CauseGraph<'a> {
    pub fn of(report: &'a Report) -> Self {
        let mut graph = Self::default();
        for line in &report.errors {
            let vertex = Vertex {
                path: &line.path,
                target: &line.target,
                code: &line.code,
                text: &line.message,
                evidence: line.evidence.as_deref(),
                state: State::Failed,
                is_line: true,
                is_held_step: false,
                service: line.service.as_deref(),
                on: &[],
                causes: Vec::new(),
            };
            graph.add_line(vertex, &line.because);
        }
        for line in &report.waiting {
            let without_step = line.step.as_deref().and_then(|step| line.reason.strip_prefix(step)?.strip_prefix(": "));
            let vertex = Vertex {
                path: &line.path,
                target: &line.target,
                code: &line.code,
                text: without_step.unwrap_or(&line.reason),
                evidence: line.evidence.as_deref(),
                state: line.state(),
                is_line: true,
                is_held_step: line.step.is_some(),
                service: line.service.as_deref(),
                on: &line.on,
                causes: Vec::new(),
            };
            graph.add_line(vertex, &line.because);
        }
        for index in 0..graph.vertices.len() {
            if graph.vertices[index].causes.is_empty() {
                graph.vertices[index].causes = graph.explain(index);
            }
        }
        graph
    }

    fn add_line(&mut self, mut vertex: Vertex<'a>, because: &'a [Finding]) {
        vertex.causes = because.iter().map(|finding| self.add_finding(vertex.path, finding)).collect();
        self.by_target.entry(vertex.target).or_default().push(self.vertices.len());
        self.by_entry.entry(vertex.path.as_str()).or_default().push(self.vertices.len());
        self.vertices.push(vertex);
    }

    fn add_finding(&mut self, path: &'a TreePath, finding: &'a Finding) -> usize {
        // The names of objects are unique only within a cluster, and those of machines in the whole orb.
        let cluster = path.as_str().split_once("/workloads/").map_or("", |(cluster, _)| cluster);
        let key = (cluster, finding.code.as_str(), finding.subject.as_str());
        if let Some(known) = self.findings.get(&key) {
            return *known;
        }
        let causes = finding.because.iter().map(|cause| self.add_finding(path, cause)).collect();
        self.findings.insert(key, self.vertices.len());
        self.vertices.push(Vertex {
            path,
            target: &finding.subject,
            code: &finding.code,
            text: &finding.message,
            evidence: finding.evidence.as_deref(),
            state: State::Pending,
            is_line: false,
            is_held_step: false,
            service: None,
            on: &finding.on,
            causes,
        });
        self.vertices.len() - 1
    }

    /// The waits and errors that explain a vertex. A tree entry that it waits on counts only if no machine explains it.
    fn explain(&self, index: usize) -> Vec<usize> {
        let waiter = &self.vertices[index];
        if waiter.says_machine_is_down() {
            return Vec::new();
        }
        let own_machine = self.by_target.get(waiter.target).filter(|_| waiter.is_line && !waiter.target.is_empty());
        // If a service keeps dying, its wait explains the error of the step that starts it.
        let is_its_service = |it: &Vertex<'_>| {
            waiter.code == Code::StepFailed.as_ref() && it.service.is_some() && it.service == waiter.service
        };
        let mut causes = self.first_match(waiter, own_machine, &[&|it| it.says_machine_is_down(), &is_its_service]);
        if causes.is_empty() {
            causes = waiter.on.iter().flat_map(|machine| self.faults_of_machine(waiter, machine)).collect();
        }
        if causes.is_empty() {
            causes = waiter.on.iter().flat_map(|entry| self.faults_of_entry(waiter, entry)).collect();
        }
        causes
    }

    /// A broken service of the host holds up the steps of its pool, but is no reason why a pod or an API is down.
    fn faults_of_machine(&self, waiter: &Vertex<'_>, machine: &str) -> Vec<usize> {
        // What listens behind a load balancer may belong to the provider or to a cluster, so neither is preferred.
        let is_for_balancer = !waiter.is_held_step && waiter.path.as_str().ends_with("/loadBalancer");
        let is_own = |it: &Vertex<'_>| !is_for_balancer && it.path.contains(waiter.path);
        let any_fault_counts = waiter.is_held_step || waiter.path.as_str().starts_with("providers/");
        let preferences: [Preference<'_>; 4] = [
            &|it| it.says_machine_is_down(),
            &|it| is_own(it) && !it.is_held_step,
            &|it| any_fault_counts && !it.is_held_step,
            &|it| it.is_held_step && (waiter.is_held_step || waiter.path == it.path && waiter.state < State::Degraded),
        ];
        self.first_match(waiter, self.by_target.get(machine), &preferences)
    }

    fn faults_of_entry(&self, waiter: &Vertex<'_>, entry: &str) -> Vec<usize> {
        let preferences: [Preference<'_>; 3] = [&|it| it.target.is_empty(), &|it| it.is_broken(), &|_| true];
        self.first_match(waiter, self.by_entry.get(entry), &preferences)
    }

    /// Tries the preferences in order, and returns the candidates of the first that accepts any. A candidate with the
    /// waiter's own entry, target and code is left out.
    fn first_match(
        &self,
        waiter: &Vertex<'_>,
        candidates: Option<&Vec<usize>>,
        preferences: &[Preference<'_>],
    ) -> Vec<usize> {
        let accepted_by = |accepts: &Preference<'_>| {
            let is_accepted = |index: &usize| {
                let it = &self.vertices[*index];
                (it.path, it.target, it.code) != (waiter.path, waiter.target, waiter.code) && accepts(it)
            };
            candidates.into_iter().flatten().copied().filter(is_accepted).collect::<Vec<_>>()
        };
        preferences.iter().map(accepted_by).find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// Each root, with the shortest path to it from every vertex that leads there, in the order of their length.
    /// Of vertices that wait only on each other, one counts as the root.
    pub fn roots(&self) -> Vec<(usize, Vec<PathToRoot>)> {
        let mut effects = vec![Vec::new(); self.vertices.len()];
        for (index, vertex) in self.vertices.iter().enumerate() {
            vertex.causes.iter().for_each(|cause| effects[*cause].push(index));
        }
        let (mut roots, mut is_explained) = (Vec::new(), vec![false; self.vertices.len()]);
        let (ends, others): (Vec<_>, Vec<_>) = (0..effects.len()).partition(|it| self.vertices[*it].causes.is_empty());
        for start in ends.into_iter().chain(others) {
            if is_explained[start] {
                continue;
            }
            let (mut root, mut passed) = (start, BTreeSet::new());
            while let Some(cause) = self.vertices[root].causes.first().filter(|_| passed.insert(root)) {
                root = *cause;
            }
            let (mut paths, mut reached) =
                (vec![PathToRoot { vertex: root, towards_root: None }], BTreeSet::from([root]));
            let mut position = 0;
            while let Some(vertex) = paths.get(position).map(|path| path.vertex) {
                is_explained[vertex] = true;
                let new = effects[vertex].iter().filter(|effect| reached.insert(**effect));
                paths.extend(new.map(|effect| PathToRoot { vertex: *effect, towards_root: Some(position) }));
                position += 1;
            }
            roots.push((root, paths));
        }
        roots
    }
}

type Preference<'p> = &'p dyn Fn(&Vertex<'_>) -> bool;
