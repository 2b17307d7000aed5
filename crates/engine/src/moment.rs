//! A point in time as people write it in the tree.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

/// A date and a time with its offset, such as 2027-01-10T02:00:00Z.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Moment(#[schemars(with = "String")] pub Timestamp);

impl TryFrom<String> for Moment {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let advice = "write it as 2027-01-10T02:00:00Z or 2027-01-10T03:00:00+01:00";
        text.parse().map(Self).map_err(|_| format!("{text:?} is not a date and time with an offset; {advice}"))
    }
}
