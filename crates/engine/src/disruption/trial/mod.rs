//! Trials: a change proves itself on one machine before any other gets it.

mod record;

pub use record::Trials;
