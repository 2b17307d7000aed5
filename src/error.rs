//! How a command fails: by bad usage, by an invalid tree, or for any other reason.
//!
//! A function that can fail in one of the first two ways returns a [`CommandError`] or a [`Usage`]. Neither implements
//! `std::error::Error`, so `?` cannot lose the kind in an `anyhow::Error`.

use std::fmt;

use orbiter_engine::mistake::{Mistake, suggest};
use orbiter_engine::tree::LoadError;

pub type CommandResult<T> = Result<T, CommandError>;

#[derive(Debug)]
pub enum CommandError {
    Usage(Usage),
    InvalidTree(Vec<Mistake>),
    Other(anyhow::Error),
}

/// A mistake in how a command is used that clap cannot see, such as an unknown name. It exits with 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl Usage {
    pub fn unknown(what: &str, word: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self(format!("there is no {what} `{word}`; {}", suggest(word, known)))
    }
}

impl CommandError {
    /// Convert a `LoadError` with this where the engine returns it, since `?` would make it an `Other`.
    pub fn from_load(error: LoadError) -> Self {
        match error {
            LoadError::Invalid(mistakes) => Self::InvalidTree(mistakes),
            LoadError::Sealed(_) => Self::Other(error.into()),
        }
    }
}

impl From<Usage> for CommandError {
    fn from(usage: Usage) -> Self {
        Self::Usage(usage)
    }
}

impl<E: Into<anyhow::Error>> From<E> for CommandError {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

/// Shows the whole chain of causes, or each mistake on a line of its own.
impl fmt::Display for CommandError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Usage(Usage(text)) => f.write_str(text),
            Self::InvalidTree(all) => f.write_str(&all.iter().map(Mistake::to_string).collect::<Vec<_>>().join("\n")),
            Self::Other(error) => write!(f, "{error:#}"),
        }
    }
}

/// Like `anyhow::bail!`, but it converts the error as `?` does, so that a function may return a [`CommandError`].
macro_rules! bail {
    ($format:literal $($arguments:tt)*) => {
        return Err(anyhow::anyhow!($format $($arguments)*).into())
    };
    ($error:expr) => {
        return Err($error.into())
    };
}

/// Calls [`bail!`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure};
