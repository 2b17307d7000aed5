//! Something that was found broken, such as a host that does not answer.

use std::fmt;

use super::{Target, TargetMessage};
use crate::code::Code;
use crate::evidence::{Diagnosis, EvidenceSource};
use crate::names::TreePath;
use crate::report::MessageLine;
use crate::secret::scrub;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TargetError {
    pub path: TreePath,
    pub target: Target,
    pub code: Code,
    pub text: String,
    /// See [`MessageLine::service`].
    pub service: Option<String>,
    pub source: Option<EvidenceSource>,
    /// The engine fills this in from `source`, once the round is planned.
    pub diagnosis: Diagnosis,
}

impl TargetError {
    pub fn new(path: &TreePath, target: impl Into<Target>, code: Code, text: impl fmt::Display) -> Self {
        let TargetMessage { path, target, text } = TargetMessage::new(path, target, text);
        Self { path, target, code, text, service: None, source: None, diagnosis: Diagnosis::default() }
    }

    /// The failure of a step. `log` is a script that prints the log which explains it.
    pub(crate) fn of_step(
        TargetMessage { path, target, text }: TargetMessage,
        code: Code,
        log: Option<String>,
    ) -> Self {
        let source = match target {
            Target::Machine(_) => Some(EvidenceSource::Script(log.unwrap_or_default())),
            Target::Part(_) => None,
        };
        Self { path, target, code, text, service: None, source, diagnosis: Diagnosis::default() }
    }
}

impl From<&TargetError> for MessageLine {
    fn from(error: &TargetError) -> Self {
        let Diagnosis { evidence, because } = error.diagnosis.clone();
        let line = Self::error(error.path.clone(), error.target.to_string(), error.code, scrub(&error.text));
        Self { service: error.service.as_deref().map(scrub), evidence, because, ..line }
    }
}
