//! The one YAML loader. It keeps each value's place and spelling, and reports every mistake instead of the first.
//!
//! serde-saphyr's parser turns text into [`YamlNode`]s; [`decode`] turns those into typed specs.

mod decode;
mod node;
mod parse;
mod scalar;
mod separators;
mod shapes;
#[cfg(test)]
mod tests;

pub use decode::{Decoded, decode};
pub use node::{YamlNode, YamlValue};
pub use parse::{parse, parse_all, parse_as_kubernetes, parse_leniently};
pub use separators::escaped_json;
pub use shapes::{At, OneOrMany, ScalarOr};
