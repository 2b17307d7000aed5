//! The answer of `why` as text: first one line for each cause, then each cause with its chain and its evidence.

use console::{Style, style};
use orbiter_engine::causes::{Fault, RootCause};
use orbiter_engine::report::State;
use orbiter_engine::words::{count, list};

use super::last_change::LastChange;
use super::{Answer, ExplainedCause};
use crate::output::{printable, shorten};

const LONGEST_HEADLINE: usize = 240;
const LABEL_WIDTH: usize = 9;

pub fn answer(about: &str, Answer { commit, state, causes }: &Answer) -> String {
    let at = if commit.is_empty() { String::new() } else { format!(" @ {commit:.7}") };
    let tally =
        if causes.is_empty() { "nothing is wrong, and nothing waits".to_owned() } else { count(causes.len(), "cause") };
    let mut lines = vec![format!("{}{at}  {} · {tally}", style(printable(about)).bold(), state.as_str())];
    if causes.len() > 1 {
        lines.extend(causes.iter().map(|explained| headline(&explained.cause)));
    }
    for explained in causes {
        lines.extend([String::new(), headline(&explained.cause)]);
        lines.extend(details(explained));
    }
    lines.join("\n")
}

fn headline(RootCause { fault, state, .. }: &RootCause) -> String {
    let (sign, colour) = match state {
        State::Failed | State::Degraded => ('✗', Style::new().red()),
        State::Blocked => ('✗', Style::new().yellow()),
        State::Pending | State::Converged => ('…', Style::new().cyan()),
    };
    let first_line = sentence(fault).lines().next().unwrap_or_default().to_owned();
    let text = colour.bold().apply_to(format!("{sign} {}", shorten(&first_line, LONGEST_HEADLINE)));
    format!("{text}  {}", style(format!("[{}]", printable(&fault.code))).dim())
}

fn sentence(fault: &Fault) -> String {
    format!("{}: {}", fault.subject, fault.message)
}

fn details(ExplainedCause { cause, last_change }: &ExplainedCause) -> Vec<String> {
    let (RootCause { fault, chain, affects, .. }, mut lines) = (cause, Vec::new());
    let mut row = |label: &str, text: &str, colour: Style| {
        for (line, label) in printable(text).lines().zip(std::iter::once(label).chain(std::iter::repeat(""))) {
            lines.push(format!("  {}{}", style(format!("{label:LABEL_WIDTH$}")).dim(), colour.apply_to(line)));
        }
    };
    for (index, link) in chain.iter().enumerate() {
        row(if index == 0 { "symptom" } else { "because" }, &sentence(link), Style::new());
    }
    let whole = sentence(fault);
    if !chain.is_empty() || whole.contains('\n') || whole.chars().count() > LONGEST_HEADLINE {
        row(if chain.is_empty() { "in full" } else { "because" }, &whole, Style::new().bold());
    }
    // A cause such as a full disk has no log of its own, so the log of its nearest symptom is shown.
    if let Some(evidence) = chain.iter().chain([fault]).rev().find_map(|link| link.evidence.as_deref()) {
        row("evidence", evidence, Style::new().dim());
    }
    if affects.len() > 1 {
        let places = affects.iter().map(|place| format!("{} {}", place.path, place.target).trim_end().to_owned());
        row("affects", &list(&places.collect::<Vec<_>>()), Style::new());
    }
    if let Some(LastChange { commit, subject, author, time, or_earlier }) = last_change {
        let what = match (fault.path.is_root(), or_earlier) {
            (true, _) => String::new(),
            (false, true) => format!("{} has not changed since ", fault.path),
            (false, false) => format!("{} last changed in ", fault.path),
        };
        row("commit", &format!("{what}{commit:.7} \"{subject}\" by {author}, {time:.0}"), Style::new());
    }
    row("next", fault.next_step.as_deref().unwrap_or_default(), Style::new().green());
    lines
}
