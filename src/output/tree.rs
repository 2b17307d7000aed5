//! A report as a tree of entries and their targets. Targets with equal lines are shown together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use console::{Style, measure_text_width, pad_str};
use orbiter_engine::evidence::Finding;
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::Impact;
use orbiter_engine::report::{EntryLine, Report, State, StepLine, TrialLine, TrialState};
use orbiter_engine::words::{count, list};

use super::{group_targets, printable};

const WIDEST_TARGETS: usize = 24;
const LONGEST_JOINED: usize = 72;
const MOST_DIFF_LINES: usize = 60;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowSymbol {
    Step(Impact),
    /// With the spinner's frame.
    Running(char),
    Done,
    Waiting,
    Blocked,
    Error,
    Notice,
    /// A line that belongs to the one above, such as part of a diff.
    Detail,
}

impl RowSymbol {
    fn sign_and_style(self, text: &str) -> (char, Style) {
        let style = Style::new();
        match self {
            Self::Step(Impact::Safe) => ('~', style.cyan()),
            Self::Step(Impact::Disruptive) => ('!', style.yellow()),
            Self::Step(Impact::Destructive) => ('-', style.red()),
            Self::Running(frame) => (frame, style.cyan()),
            Self::Done => ('✓', style.green()),
            Self::Waiting => ('…', style.dim()),
            Self::Blocked => ('✗', style.yellow()),
            Self::Error => ('✗', style.red()),
            Self::Notice => ('i', style.blue()),
            Self::Detail if text.starts_with('+') => (' ', style.green()),
            Self::Detail if text.starts_with('-') => (' ', style.red()),
            Self::Detail => (' ', style.dim()),
        }
    }
}

type Rows = Vec<(RowSymbol, String)>;

#[derive(Default)]
pub struct TreePrinter {
    entries: Vec<EntryLine>,
    /// Targets with the same steps share their rows.
    rows: BTreeMap<TreePath, BTreeMap<String, Arc<Rows>>>,
}

impl TreePrinter {
    pub fn new(report: &Report) -> Self {
        Self { entries: report.entries.clone(), rows: BTreeMap::new() }
    }

    fn rows_of(&mut self, path: &TreePath, target: &str) -> &mut Arc<Rows> {
        self.rows.entry(path.clone()).or_default().entry(printable(target)).or_default()
    }

    pub fn add(&mut self, path: &TreePath, target: &str, symbol: RowSymbol, text: &str) {
        push(Arc::make_mut(self.rows_of(path, target)), symbol, text);
    }

    pub fn add_steps(&mut self, steps: &[StepLine], symbol: impl Fn(&StepLine) -> RowSymbol, with_diffs: bool) {
        let is_alike = |(a, b): (&StepLine, &StepLine)| {
            a.action == b.action && a.diff == b.diff && a.note == b.note && symbol(a) == symbol(b)
        };
        let (mut last_steps, mut last_rows) = (&steps[..0], Arc::<Rows>::default());
        for own in steps.chunk_by(|a, b| a.path == b.path && a.target == b.target) {
            let rows = self.rows_of(&own[0].path, &own[0].target);
            let is_new = rows.is_empty();
            if is_new && own.len() == last_steps.len() && own.iter().zip(last_steps).all(is_alike) {
                *rows = Arc::clone(&last_rows);
                continue;
            }
            for step in own {
                push_step(Arc::make_mut(rows), step, symbol(step), with_diffs);
            }
            if is_new {
                (last_steps, last_rows) = (own, Arc::clone(rows));
            }
        }
    }

    /// Adds the report's waits, errors, trials and notices.
    pub fn add_messages(&mut self, report: &Report) {
        for line in &report.waiting {
            let symbol = match line.state() {
                State::Degraded => RowSymbol::Error,
                State::Blocked => RowSymbol::Blocked,
                _ => RowSymbol::Waiting,
            };
            self.add(&line.path, &line.target, symbol, &line.reason);
            self.add_evidence(&line.path, &line.target, line.evidence.as_deref(), &line.because);
        }
        for line in &report.errors {
            self.add(&line.path, &line.target, RowSymbol::Error, &line.message);
            self.add_evidence(&line.path, &line.target, line.evidence.as_deref(), &line.because);
        }
        // A failed trial is among the errors.
        for TrialLine { path, change, state, machine, then, detail } in &report.trials {
            let verb = match state {
                TrialState::Planned => "will be tried",
                TrialState::Trying => "being tried",
                TrialState::Proven => "proven",
                TrialState::Failed => continue,
            };
            let then = if then.is_empty() { String::new() } else { format!("; then come {}", list(then)) };
            self.add(path, "", RowSymbol::Notice, &format!("{change}: {verb} on {machine}{then}\n{detail}"));
        }
        report.notices.iter().for_each(|line| self.add(&line.path, &line.target, RowSymbol::Notice, &line.message));
    }

    fn add_evidence(&mut self, path: &TreePath, target: &str, evidence: Option<&str>, because: &[Finding]) {
        for log in evidence.into_iter().flat_map(str::lines) {
            self.add(path, target, RowSymbol::Detail, &format!("| {log}"));
        }
        for finding in because {
            self.add(path, target, RowSymbol::Detail, &format!("because {}: {}", finding.subject, finding.message));
            self.add_evidence(path, target, finding.evidence.as_deref(), &finding.because);
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let listed = self.entries.iter().map(|line| (&line.path, line.summary.as_str()));
        let known: BTreeSet<_> = self.entries.iter().map(|line| &line.path).collect();
        let unlisted = self.rows.keys().filter(|path| !known.contains(path));
        let entries: Vec<_> = listed.chain(unlisted.map(|path| (path, ""))).collect();
        let path_width = entries.iter().map(|(path, _)| path.as_str().len()).max().unwrap_or(0);
        let mut lines = Vec::new();
        for (index, (path, summary)) in entries.iter().enumerate() {
            let (branch, trunk) = connectors(index + 1 == entries.len());
            let name = Style::new().bold().apply_to(format!("{path:path_width$}"));
            let summary = Style::new().dim().apply_to(printable(summary));
            lines.push(format!("{branch}{name}  {summary}").trim_end().to_owned());
            let below = self.rows.get(*path).map(target_lines).unwrap_or_default();
            lines.extend(below.iter().map(|line| format!("{trunk}{line}")));
        }
        lines
    }
}

fn push(rows: &mut Rows, symbol: RowSymbol, text: &str) {
    let symbols = std::iter::once(symbol).chain(std::iter::repeat(RowSymbol::Detail));
    rows.extend(symbols.zip(printable(text).lines().map(str::to_owned)));
}

/// Consecutive short steps with the same symbol share a line.
fn push_step(rows: &mut Rows, step: &StepLine, symbol: RowSymbol, with_diff: bool) {
    match rows.last_mut() {
        Some((last, text)) if *last == symbol && text.len() + step.action.len() < LONGEST_JOINED => {
            *text = format!("{text}, {}", printable(&step.action).replace('\n', " "));
        }
        _ => push(rows, symbol, &step.action),
    }
    let diff = if with_diff { step.diff.as_deref().unwrap_or_default() } else { "" };
    let cut = diff.lines().count().saturating_sub(MOST_DIFF_LINES);
    let more = (cut > 0).then(|| format!("and {}; --json has all", count(cut, "more line")));
    let details = diff.lines().take(MOST_DIFF_LINES).chain(more.as_deref()).chain(step.note.as_deref());
    details.for_each(|line| push(rows, RowSymbol::Detail, line));
}

fn connectors(is_last: bool) -> (&'static str, &'static str) {
    if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") }
}

fn target_lines(targets: &BTreeMap<String, Arc<Rows>>) -> Vec<String> {
    let groups = group_targets(targets);
    let widths = groups.iter().map(|(targets, _)| measure_text_width(targets));
    let width = widths.filter(|width| *width <= WIDEST_TARGETS).max().unwrap_or(0);

    let mut lines = Vec::new();
    for (index, (targets, rows)) in groups.iter().enumerate() {
        let (branch, trunk) = connectors(index + 1 == groups.len());
        // Lines about the entry as a whole need no column of targets.
        let width = if targets.is_empty() { 0 } else { width };
        let gap = if width > 0 { " " } else { "" };
        let column = |text: &str| format!("{}{gap}", pad_str(text, width, console::Alignment::Left, None));
        let mut lead = format!("{branch}{}", column(targets));
        if measure_text_width(targets) > width {
            lines.push(format!("{branch}{targets}"));
            lead = format!("{trunk}{}", column(""));
        }
        for (symbol, text) in rows.iter() {
            let (sign, style) = symbol.sign_and_style(text);
            lines.push(format!("{lead}{}", style.apply_to(format!("{sign} {text}"))));
            lead = format!("{trunk}{}", column(""));
        }
    }
    lines
}

/// `4 steps, 1 disruptive · 2 waiting · 1 blocked`, without the counts that are zero.
pub fn totals(report: &Report) -> Vec<String> {
    let tally = |number: usize, word: &str| (number > 0).then(|| format!("{number} {word}"));
    let with_impact = |impact| report.steps.iter().filter(|step| step.impact == impact).count();
    let steps = [
        Some(count(report.steps.len(), "step")),
        tally(with_impact(Impact::Disruptive), "disruptive"),
        tally(with_impact(Impact::Destructive), "destructive"),
    ];
    let blocked = report.waiting.iter().filter(|line| line.blocked).count();
    let parts = [
        (!report.steps.is_empty()).then(|| steps.into_iter().flatten().collect::<Vec<_>>().join(", ")),
        tally(report.waiting.len() - blocked, "waiting"),
        tally(blocked, "blocked"),
        (!report.errors.is_empty()).then(|| count(report.errors.len(), "error")),
    ];
    parts.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_target_that_shared_its_steps_keeps_its_later_lines_to_itself() {
        console::set_colors_enabled(false);
        let step =
            |target, action| json!({"node": "providers/dc", "target": target, "action": action, "impact": "safe"});
        let steps = [step("w1", "a"), step("w2", "a"), step("w3", "a"), step("w1", "b"), step("w4", "b")];
        let report: Report = serde_json::from_value(json!({"steps": steps})).unwrap();
        let mut tree = TreePrinter::new(&report);
        tree.add_steps(&report.steps, |step| RowSymbol::Step(step.impact), true);
        assert_eq!(tree.lines()[1..], ["   ├─ w1     ~ a, b", "   ├─ w2, w3 ~ a", "   └─ w4     ~ b"]);
    }

    #[test]
    fn groups_like_targets_and_keeps_escape_codes_off_the_terminal() {
        console::set_colors_enabled(false);
        let write = |target| json!({"node": "providers/dc", "target": target, "action": "write /etc/motd", "impact": "safe", "diff": "- old\n+ new"});
        let report: Report = serde_json::from_value(json!({
            "nodes": [
                {"node": "providers/dc", "kind": "StaticProvider", "state": "pending", "summary": "5 machines"},
                {"node": "clusters/main", "kind": "KubernetesCluster", "state": "blocked", "summary": "1.34.3"},
            ],
            "steps": [write("w1"), write("w2"), {"node": "clusters/main", "target": "cp1", "action": "upgrade", "impact": "disruptive"}],
            "waiting": [{"node": "clusters/main", "target": "w1", "reason": "\u{1b}[2Jstuck", "blocked": true}],
        }))
        .unwrap();
        let mut tree = TreePrinter::new(&report);
        tree.add_steps(&report.steps, |step| RowSymbol::Step(step.impact), true);
        tree.add_messages(&report);
        let expected = [
            "├─ providers/dc   5 machines",
            "│  └─ w1, w2 ~ write /etc/motd",
            "│              - old",
            "│              + new",
            "└─ clusters/main  1.34.3",
            "   ├─ cp1 ! upgrade",
            "   └─ w1  ✗ \u{fffd}[2Jstuck",
        ];
        assert_eq!(tree.lines(), expected);
        assert_eq!(totals(&report), ["3 steps, 1 disruptive", "1 blocked"]);
    }
}
