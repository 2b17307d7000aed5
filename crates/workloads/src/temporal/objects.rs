//! A build's id and its Deployment. The id covers the pods and Temporal's namespace, but not the connection.

use serde_json::{Value, json};

use super::connection::{self, TemporalConnection};
use super::state::BuildId;
use crate::memo::digest;
use crate::object::marks::{NAME_LABEL, TRACK_LABEL};
use crate::object::{Json, marks};

pub const WORKER_LABEL: &str = "temporal.io/deployment-name";
pub const BUILD_LABEL: &str = "temporal.io/build-id";
/// An annotation with the workload's path, by which its builds are found after a change of name or namespace.
pub const WORKLOAD: &str = "orbiter/worker";

const NAMESPACE: &str = "TEMPORAL_NAMESPACE";
const DEPLOYMENT_NAME: &str = "TEMPORAL_DEPLOYMENT_NAME";
const BUILD_ID: &str = "TEMPORAL_WORKER_BUILD_ID";

const HASH_LENGTH: usize = 10;
/// Leaves room for a dash and the hash in 63 characters.
const LONGEST_STEM: usize = 52;

pub struct WorkerNames {
    pub worker: String,
    /// `NAMESPACE_WORKER`: Temporal's HTTP API cannot address a name with a slash, and its workers refuse a dot.
    pub in_temporal: String,
    pub workload: String,
}

pub fn is_set_by_orbiter(variable: &str) -> bool {
    [NAMESPACE, DEPLOYMENT_NAME, BUILD_ID].contains(&variable) || connection::VARIABLES.contains(&variable)
}

/// `body` is the Deployment that an App of the same spec would have.
pub fn build(
    mut body: Value,
    names: &WorkerNames,
    connection: &TemporalConnection,
    given: Option<&BuildId>,
) -> (BuildId, Value) {
    body.take_at(&["spec", "template", "metadata", "labels", TRACK_LABEL]);
    body.sort_all_objects();
    let template = &body["spec"]["template"];
    let content = given.map_or_else(|| template.to_string(), BuildId::to_string);
    let hash = &digest([&names.worker, &connection.namespace, &content])[..HASH_LENGTH];
    let label = given.map_or_else(|| image_label(template["spec"]["containers"][0]["image"].text()), |id| &id.0);
    let id = given.cloned().unwrap_or_else(|| BuildId(hashed(label, "._", hash)));
    let name = hashed(&format!("{}-{label}", names.worker).to_lowercase(), "", hash);

    body.put(&["metadata", "name"], name);
    body.put(&["metadata", "annotations", WORKLOAD], &*names.workload);
    body.put(&["spec", "selector", "matchLabels"], json!({NAME_LABEL: names.worker, BUILD_LABEL: id}));
    for (label, value) in [(WORKER_LABEL, &names.worker), (BUILD_LABEL, &id.0)] {
        body.put(&["metadata", "labels", label], &**value);
        body.put(&["spec", "template", "metadata", "labels", label], &**value);
    }
    let own = [(NAMESPACE, &connection.namespace), (DEPLOYMENT_NAME, &names.in_temporal), (BUILD_ID, &id.0)];
    let own = own.map(|(name, value)| json!({"name": name, "value": value}));
    prepend_variables(&mut body, &names.worker, own.into(), &[]);
    (id, with_connection(body, names, connection))
}

/// Gives any build's Deployment the current connection, and the annotation of `guard`.
pub fn with_connection(mut body: Value, names: &WorkerNames, connection: &TemporalConnection) -> Value {
    guard(&mut body);
    prepend_variables(&mut body, &names.worker, connection.variables(&names.worker), &connection::VARIABLES);
    body
}

/// Annotates an object so that it stays if its workload leaves the tree without `destroy`.
pub fn guard(body: &mut Value) {
    body.put(&["metadata", "annotations", marks::NEEDS_DESTROY], "open workflows may need it");
}

/// The Temporal namespace in which a Deployment works.
pub fn temporal_namespace(body: &Value) -> Option<&str> {
    variable(&body["spec"]["template"], NAMESPACE)
}

/// The address at which a pod, or the pods of a template, look for Temporal.
pub fn temporal_address(pod: &Value) -> Option<&str> {
    variable(pod, connection::ADDRESS)
}

fn variable<'a>(pod: &'a Value, name: &str) -> Option<&'a str> {
    let containers = pod["spec"]["containers"].items().iter();
    containers.flat_map(|container| container["env"].items()).find(|it| it["name"] == name)?["value"].as_str()
}

/// The variables go first, so that the user's variables can refer to them.
fn prepend_variables(body: &mut Value, container: &str, mut variables: Vec<Value>, replaced: &[&str]) {
    let containers = body.pointer_mut("/spec/template/spec/containers").and_then(Value::as_array_mut);
    if let Some(container) = containers.into_iter().flatten().find(|it| it["name"] == container) {
        variables.extend(container["env"].items().iter().filter(|it| !replaced.contains(&it["name"].text())).cloned());
        container["env"] = variables.into();
    }
}

/// The tag, else the start of the digest, else the last part of the repository.
fn image_label(image: &str) -> &str {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    let last = name.rsplit('/').next().unwrap_or_default();
    let short_digest = digest.split_once(':').map(|(_, hex)| hex.get(..12).unwrap_or(hex));
    last.split_once(':').map(|(_, tag)| tag).or(short_digest).unwrap_or(last)
}

/// At most 63 letters, digits, dashes and characters of `allowed`.
fn hashed(stem: &str, allowed: &str, hash: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || allowed.contains(c) { c } else { '-' };
    let stem: String = stem.chars().map(plain).take(LONGEST_STEM).collect();
    format!("{stem}-{hash}").trim_start_matches(['-', '.', '_']).to_owned()
}
