//! The only code that says whose turn it is.

mod change;
mod trial;

pub use change::{Change, ChangeFailed, Disruption, Problem, Severity};
pub use trial::Trials;
