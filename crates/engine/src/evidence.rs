//! What is found out about a wait or an error: the end of a log, and the causes behind it.
//!
//! None of this is read for what is healthy, and none of it goes to the state branch.

use serde::{Deserialize, Serialize};

use crate::code::Code;
use crate::secret::scrub;

const MOST_LINES: usize = 12;
const LONGEST_LINE: usize = 400;

/// Where to look for the evidence of a wait or an error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EvidenceSource {
    /// An `sh` script that changes nothing and prints a log. It runs on the target, or else on the first machine that
    /// the target waits on. That machine's disks are checked too.
    Script(String),
    /// The script of the machine's first `Problem` that has one.
    Problem,
    /// The workload's objects, pods and events. See `ObservedWorkloads::diagnose`.
    Workload,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Diagnosis {
    pub evidence: Option<String>,
    pub because: Vec<Finding>,
}

/// A cause that no planner sees, such as a missing Secret or a full disk. All text in it is scrubbed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub code: String,
    /// What is at fault, such as `Secret shop/db`. In one cluster, findings with equal codes and subjects are one cause.
    pub subject: String,
    /// "cause; next step". It may go into a commit status, so it must quote no log.
    pub message: String,
    /// The machines whose own faults may explain this one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub on: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub because: Vec<Finding>,
}

impl Finding {
    pub fn new(code: Code, subject: impl ToString, message: impl AsRef<str>) -> Self {
        let message = scrub(message.as_ref()).split_whitespace().collect::<Vec<_>>().join(" ");
        let (code, subject) = (code.as_ref().to_owned(), scrub(&subject.to_string()));
        Self { code, subject, message, on: Vec::new(), evidence: None, because: Vec::new() }
    }

    pub fn with_evidence(self, log: &str) -> Self {
        Self { evidence: excerpt(log), ..self }
    }

    pub fn because(self, because: Vec<Self>) -> Self {
        Self { because, ..self }
    }
}

/// The last lines of a log. It is scrubbed before it is cut, because the scrubber would not know half a secret.
pub(crate) fn excerpt(log: &str) -> Option<String> {
    let log = scrub(log);
    let mut lines: Vec<_> = log.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
    // Many programs answer a wrong flag with one line and then their usage, which would push that line out.
    if let Some(start) = lines
        .iter()
        .rposition(|line| line.starts_with("Usage:") || line.starts_with("Usage of "))
        .filter(|start| *start > 0)
    {
        let indented = lines[start + 1..].iter().take_while(|line| line.starts_with([' ', '\t'])).count();
        lines.drain(start..=start + indented);
    }
    lines.dedup();
    let shorten = |line: &&str| match line.char_indices().nth(LONGEST_LINE) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => (*line).to_owned(),
    };
    let last: Vec<_> = lines[lines.len().saturating_sub(MOST_LINES)..].iter().map(shorten).collect();
    (!last.is_empty()).then(|| last.join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secret::Secret;

    #[test]
    fn a_secret_across_the_end_of_a_long_line_is_scrubbed_whole() {
        let _secret = Secret::new("a-password-across-the-cut");
        let long = format!("{}a-password-across-the-cut and more", "é".repeat(LONGEST_LINE - 12));
        let log: String = (0..30).map(|number| format!("line {number}\n\n")).chain([long]).collect();
        let shown = excerpt(&log).unwrap();
        assert!(shown.starts_with("line 19\n") && shown.ends_with("<secret> and…"), "{shown}");
        assert_eq!(excerpt(" \n"), None);
    }

    #[test]
    fn a_usage_text_gives_way_to_the_error_before_it() {
        let usage = format!("Usage:\n{}", "\n  etcd [flags]\n    Start it.\n".repeat(6));
        let shown = excerpt(&format!("flag provided but not defined: -x\n{usage}exited with 2"));
        assert_eq!(shown.as_deref(), Some("flag provided but not defined: -x\nexited with 2"));
        assert_eq!(excerpt("Usage:\n  app FILE").as_deref(), Some("Usage:\n  app FILE"));
    }
}
