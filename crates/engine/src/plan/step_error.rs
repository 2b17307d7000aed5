//! How a step fails: through the fault of the change that it carries, or for any other reason.

use std::fmt;

use crate::change::ChangeFailed;

pub type StepResult = Result<(), StepError>;

/// It does not implement `std::error::Error`, so that `?` cannot lose a [`ChangeFailed`] in an `anyhow::Error`.
#[derive(Debug)]
pub enum StepError {
    ChangeFailed(ChangeFailed),
    Other(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for StepError {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

impl fmt::Display for StepError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ChangeFailed(failed) => f.write_str(&failed.cause),
            Self::Other(error) => write!(f, "{error:#}"),
        }
    }
}
