//! The workflow that a new build must complete: its input, and the ids by which its runs are found again.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use jiff::Timestamp;
use orbiter_engine::secret::{Content, Secret};
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::At;
use serde_json::Value;

use super::spec::{self, InputFrom, KeyRef};
use super::state::BuildId;
use crate::memo::digest;
use crate::object::{ObjectKey, read};

pub struct GateWorkflow {
    pub workflow: String,
    pub input: GateInput,
    pub retry_after: Option<Timestamp>,
}

pub enum GateInput {
    None,
    Given(Value),
    From { object: ObjectKey, key: String },
}

impl GateWorkflow {
    pub fn adapt(adapt: &mut Adapt<'_>, spec: &At<spec::Gate>, namespace: &str) -> Self {
        if spec.workflow.is_empty() {
            adapt.mistake(&spec.workflow.place, "the gate names no workflow", "write the workflow's type");
        }
        let from = |kind, it: &KeyRef| GateInput::From {
            object: ObjectKey::new(kind, namespace, it.name.as_str()),
            key: it.key.clone(),
        };
        let mut mistakes = Vec::new();
        let input = match (&spec.input, &spec.input_from) {
            (None, None) => GateInput::None,
            (Some(given), None) => GateInput::Given(read::json(given, &mut mistakes)),
            (None, Some(InputFrom { config_map_key_ref: Some(it), secret_key_ref: None })) => from("ConfigMap", it),
            (None, Some(InputFrom { config_map_key_ref: None, secret_key_ref: Some(it) })) => from("Secret", it),
            _ if !adapt.is_whole() => GateInput::None,
            _ => {
                let choices = "set just one of `input`, `inputFrom.configMapKeyRef` and `inputFrom.secretKeyRef`";
                adapt.mistake(&spec.place, "the gate's input needs one source", choices);
                GateInput::None
            }
        };
        mistakes.into_iter().for_each(|mistake| adapt.report(mistake));
        Self { workflow: spec.workflow.value.clone(), input, retry_after: spec.retry_after.map(|moment| moment.0) }
    }

    /// A changed gate, or a `retryAfter` that has come, gives another id and thereby a new run.
    pub fn run_id(&self, deployment: &str, build: &BuildId, queue: &str, now: Timestamp) -> String {
        let input = match &self.input {
            GateInput::None => String::new(),
            GateInput::Given(value) => value.to_string(),
            GateInput::From { object, key } => format!("{object} {key}"),
        };
        let retry = self.retry_after.filter(|time| *time <= now).map(|time| time.to_string()).unwrap_or_default();
        // The HTTP API cannot address an id with a slash.
        let plain: String = queue.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).take(40).collect();
        format!("test-{deployment}:{build}-{plain}-{}", &digest([queue, &self.workflow, &input, &retry])[..8])
    }
}

impl GateInput {
    pub fn source(&self) -> Option<&ObjectKey> {
        match self {
            Self::From { object, .. } => Some(object),
            _ => None,
        }
    }

    /// The argument as JSON text, given the live `source`; or what is wrong with that.
    pub fn resolve(&self, source: Option<&Value>) -> Result<Option<Content>, String> {
        let (object, key) = match self {
            Self::None => return Ok(None),
            Self::Given(value) => return Ok(Some(Content::plain(value.to_string()))),
            Self::From { object, key } => (object, key),
        };
        let data = &source.ok_or_else(|| format!("there is no {object}"))?["data"];
        let text = data[key].as_str().ok_or_else(|| format!("{object} has no key {key}"))?;
        let content = match object.kind.as_str() {
            "Secret" => Content::Secret(Secret::new(BASE64_STANDARD.decode(text).unwrap_or_default())),
            _ => Content::plain(text),
        };
        match serde_json::from_slice::<Value>(content.expose()) {
            Ok(_) => Ok(Some(content)),
            Err(_) => Err(format!("the key {key} of {object} is not JSON")),
        }
    }
}
