//! Why a workload could not be rendered or compared with its cluster.

pub type WorkloadResult<T> = Result<T, WorkloadError>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct WorkloadError {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    ProgramMissing,
    /// Helm or kubectl exited with a status other than 0.
    ProgramFailed,
    /// Helm parses all templates before it runs any, so neither the cluster nor a value can cause this error.
    TemplateSyntax,
    /// A remote chart is not cached, and could not be fetched.
    ChartUnavailable,
    /// An object or a release bears the id of another orb.
    OtherOrb,
    Other,
}

impl ErrorKind {
    pub fn with(self, message: impl Into<String>) -> WorkloadError {
        WorkloadError { kind: self, message: message.into() }
    }
}

/// The kind is always `Other`, so a function whose caller reads the kind must return a [`WorkloadResult`].
impl From<anyhow::Error> for WorkloadError {
    fn from(error: anyhow::Error) -> Self {
        ErrorKind::Other.with(format!("{error:#}"))
    }
}
