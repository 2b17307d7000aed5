//! A report as a comment for a pull request. Text from a tree is always code, so it cannot link or mention.

use std::collections::BTreeMap;

use orbiter_engine::mistake::Mistake;
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::Impact;
use orbiter_engine::report::Report;
use orbiter_engine::words::count;

use super::tree::totals;
use super::{group_targets, printable};

/// GitHub takes 65,536 characters.
const LONGEST: usize = 60_000;
const MOST_DIFF_LINES: usize = 60;
const LONGEST_LINE: usize = 400;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MarkdownItem<'a> {
    label: &'static str,
    text: &'a str,
    diff: Option<&'a str>,
}

pub fn report(title: &str, report: &Report) -> String {
    let totals = totals(report);
    let totals = if totals.is_empty() { "No changes".to_owned() } else { totals.join(" · ") };
    let head = format!("### {title}\n\n**{totals}**\n");
    let whole = blocks(report, true);
    if whole.iter().map(String::len).sum::<usize>() <= LONGEST {
        return head + &whole.concat();
    }
    // Drop the diffs before dropping any step.
    fitted(head + "\nThe diffs are too long for a comment; `--json` has them.\n", blocks(report, false))
}

pub fn mistakes(mistakes: &[Mistake]) -> String {
    let head = format!("### The tree has {}\n", count(mistakes.len(), "mistake"));
    fitted(head, mistakes.iter().map(|mistake| fenced("text", &mistake.to_string())).collect())
}

fn fitted(mut text: String, blocks: Vec<String>) -> String {
    for block in blocks {
        if text.len() + block.len() > LONGEST {
            return text + "\n**The rest is too long for a comment;** `--json` has all.\n";
        }
        text += &block;
    }
    text
}

fn blocks(report: &Report, with_diffs: bool) -> Vec<String> {
    let mut entries: BTreeMap<&TreePath, BTreeMap<&str, Vec<MarkdownItem<'_>>>> = BTreeMap::new();
    let mut add = |path, target, label, text, diff| {
        entries.entry(path).or_default().entry(target).or_default().push(MarkdownItem { label, text, diff });
    };
    for step in &report.steps {
        let label = match step.impact {
            Impact::Safe => "",
            Impact::Disruptive => "**disruptive:** ",
            Impact::Destructive => "**destructive:** ",
        };
        let diff = if with_diffs { step.diff.as_deref() } else { None };
        add(&step.path, step.target.as_str(), label, step.action.as_str(), diff);
        if let Some(note) = &step.note {
            add(&step.path, &step.target, "note: ", note, None);
        }
    }
    for line in &report.waiting {
        add(&line.path, &line.target, if line.blocked { "**blocked:** " } else { "waits: " }, &line.reason, None);
    }
    report.errors.iter().for_each(|line| add(&line.path, &line.target, "**error:** ", &line.message, None));
    report.notices.iter().for_each(|line| add(&line.path, &line.target, "note: ", &line.message, None));

    let mut blocks = Vec::new();
    for (path, targets) in &entries {
        for (targets, items) in group_targets(targets) {
            let on = if targets.is_empty() { String::new() } else { format!(": {}", code(&targets)) };
            blocks.push(format!("\n#### {}{on}\n", code(path.as_str())));
            blocks.extend(items.iter().map(MarkdownItem::text));
        }
    }
    blocks
}

impl MarkdownItem<'_> {
    fn text(&self) -> String {
        let (first, rest) = self.text.split_once('\n').map_or((self.text, None), |(first, rest)| (first, Some(rest)));
        let details = [rest.map(|rest| fenced("text", rest)), self.diff.map(|diff| fenced("diff", diff))];
        format!("\n- {}{}\n{}", self.label, code(first), details.into_iter().flatten().collect::<String>())
    }
}

/// A run of backticks that is longer than any in `text`.
fn fence(text: &str, least: usize) -> String {
    "`".repeat(text.split(|c| c != '`').map(|run| run.len() + 1).fold(least, usize::max))
}

fn code(text: &str) -> String {
    let (text, fence) = (printable(text).replace('\n', " "), fence(text, 1));
    let space = if text.contains('`') { " " } else { "" };
    format!("{fence}{space}{text}{space}{fence}")
}

fn fenced(language: &str, text: &str) -> String {
    let (text, fence) = (printable(text), fence(text, 3));
    let cut = |line: &str| match line.char_indices().nth(LONGEST_LINE) {
        Some((end, _)) => format!("{}…\n", &line[..end]),
        None => format!("{line}\n"),
    };
    let shown: String = text.lines().take(MOST_DIFF_LINES).map(cut).collect();
    let more = match text.lines().count().saturating_sub(MOST_DIFF_LINES) {
        0 => String::new(),
        more => format!("  and {}\n", count(more, "more line")),
    };
    format!("\n{fence}{language}\n{shown}{more}{fence}\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn comment(steps: usize, action: &str, diff: &str) -> String {
        let step = |number| json!({"node": "providers/dc", "target": "w1", "action": format!("{action} {number}"), "impact": "safe", "diff": diff});
        report("Plan", &serde_json::from_value(json!({"steps": (0..steps).map(step).collect::<Vec<_>>()})).unwrap())
    }

    #[test]
    fn text_cannot_leave_its_code() {
        let text = comment(1, "write `@all`", "+ ```\n+ @all");
        assert!(text.contains("- `` write `@all` 0 ``\n\n````diff\n+ ```\n+ @all\n````\n"), "{text}");
    }

    #[test]
    fn a_long_comment_loses_its_diffs_first_and_says_so() {
        let diff = "+ a line of some length\n".repeat(50);
        let text = comment(100, "write", &diff);
        assert!(text.contains("write 99") && text.contains("diffs are too long") && !text.contains("```"));
        let text = comment(10_000, "write", &diff);
        assert!(text.len() < 65_536 && text.contains("The rest is too long"));
    }
}
