//! Reads an object's `managedFields`, and edits them where server-side apply alone would do the wrong thing.
//!
//! An apply removes a field that left the manifest only if the applier was its one owner. So a field stays if
//! `kubectl apply` once set it too, a default stays although it no longer fits, and `replicas` falls back to 1.

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::{DEPLOYMENT, Json, Object, marks, stateful_set};

pub fn entries_of(live: &Value) -> &[Value] {
    live["metadata"]["managedFields"].items()
}

pub fn is_apply_of(entry: &Value, manager: &str) -> bool {
    entry["manager"] == manager && entry["operation"] == "Apply"
}

/// The entries, with the fields that `from` has applied in place of those of `to`. `None` if `from` has applied none.
pub fn transferred(live: &Value, from: &str, to: &str) -> Option<Vec<Value>> {
    let mut entries = entries_of(live).to_vec();
    if !entries.iter().any(|entry| is_apply_of(entry, from)) {
        return None;
    }
    entries.retain(|entry| !is_apply_of(entry, to));
    for entry in entries.iter_mut().filter(|entry| is_apply_of(entry, from)) {
        entry.put(&["manager"], to);
    }
    Some(entries)
}

/// Whether a list item has this key of `fieldsV1`. A part of it, such as a port's protocol, may be left to its default.
pub fn has_key(item: &Value, key: &Value) -> bool {
    key.pairs().all(|(name, value)| item.get(name).is_none_or(|own| own == value))
}

/// The merge patch that must precede the apply of `object`, if one is needed.
pub fn preparation(object: &Object, live: &Value, is_autoscaled: bool) -> Option<Value> {
    let manager = object.manager();
    let before = entries_of(live);
    let mut entries = before.to_vec();
    let mut ours = match entries.iter().position(|it| is_apply_of(it, manager)) {
        Some(index) => entries.remove(index),
        None => json!({
            "manager": manager, "operation": "Apply", "apiVersion": object.api_version(), "fieldsType": "FieldsV1",
        }),
    };
    if is_autoscaled && object.body["spec"]["replicas"].is_null() {
        ours.take_at(&["fieldsV1", "f:spec", "f:replicas"]);
    }
    if let Some(strategy) = strategy_with_stale_defaults(object, live) {
        ours.put(&["fieldsV1", "f:spec", &format!("f:{strategy}"), "f:rollingUpdate"], json!({}));
    }
    for entry in entries.iter_mut().filter(|entry| is_earlier_applier(entry)) {
        if let Some(theirs) = entry.get_mut("fieldsV1").and_then(Value::as_object_mut) {
            release_dropped(theirs, &ours["fieldsV1"], &object.body);
        }
    }
    if !ours["fieldsV1"].is_null() {
        entries.push(ours);
    }
    let has_changed = entries.iter().any(|entry| !before.contains(entry));
    has_changed.then(|| json!({"metadata": {"managedFields": entries}}))
}

/// Whether the live object has `replicas` from an earlier apply of `object`, whose manifest no longer sets it.
pub fn drops_replicas(object: &Object, live: &Value) -> bool {
    let owns_replicas =
        |entry: &Value| entry["manager"] == object.manager() && !entry["fieldsV1"]["f:spec"]["f:replicas"].is_null();
    object.body["spec"]["replicas"].is_null() && entries_of(live).iter().any(owns_replicas)
}

/// The name of the strategy field, if it gets a type that forbids the `rollingUpdate` which the server has filled in.
fn strategy_with_stale_defaults(object: &Object, live: &Value) -> Option<&'static str> {
    let field = match object.key.kind.as_str() {
        DEPLOYMENT => "strategy",
        stateful_set::KIND | "DaemonSet.apps" => "updateStrategy",
        _ => return None,
    };
    let wanted = &object.body["spec"][field];
    let forbids = matches!(wanted["type"].text(), "Recreate" | "OnDelete") && wanted["rollingUpdate"].is_null();
    (forbids && !live["spec"][field]["rollingUpdate"].is_null()).then_some(field)
}

/// Whether the entry is that of a program with which people apply manifests, rather than that of a controller.
fn is_earlier_applier(entry: &Value) -> bool {
    let manager = entry["manager"].text();
    let is_known = manager.starts_with("kubectl") || ["helm", "before-first-apply", marks::MANAGER].contains(&manager);
    is_known && entry["subresource"].is_null()
}

/// The entries of `managedFields` of an autoscaler, and of each controller that wrote no later than `until`.
pub fn controllers(live: &Value, until: Option<Timestamp>) -> Vec<&Value> {
    let counts = |entry: &&Value| match entry["subresource"].text() {
        "scale" => entry["manager"] == "kube-controller-manager",
        "" => {
            !is_earlier_applier(entry) && entry["time"].text().parse().is_ok_and(|time: Timestamp| Some(time) <= until)
        }
        _ => false,
    };
    entries_of(live).iter().filter(counts).collect()
}

/// Takes out of `theirs` what is also in `ours` and not in `manifest`, together with the defaults inside it.
fn release_dropped(theirs: &mut Map<String, Value>, ours: &Value, manifest: &Value) {
    for (name, our_part) in ours.pairs().filter(|(name, _)| *name != ".") {
        let Some(Value::Object(their_part)) = theirs.get_mut(name) else { continue };
        let wanted = part_of(manifest, name);
        // Other items of a list are not ours to remove, even if all of ours have left it.
        let is_list = our_part.pairs().any(|(name, _)| name.starts_with("k:") || name.starts_with("v:"));
        let is_released = if wanted.is_null() && !is_list {
            overlap(their_part, our_part)
        } else {
            let had_parts = !their_part.is_empty();
            release_dropped(their_part, our_part, wanted);
            had_parts && their_part.is_empty()
        };
        if is_released {
            theirs.remove(name);
        }
    }
}

fn overlap(theirs: &Map<String, Value>, ours: &Value) -> bool {
    let is_shared = |(name, ours): (&String, &Value)| {
        name != "." && theirs.get(name).and_then(Value::as_object).is_some_and(|theirs| overlap(theirs, ours))
    };
    theirs.is_empty() || ours.pairs().next().is_none() || ours.pairs().any(is_shared)
}

/// The field or list item of `value` that a key of `fieldsV1` names, or null.
fn part_of<'a>(value: &'a Value, name: &str) -> &'a Value {
    let (sort, text) = name.split_once(':').unwrap_or_default();
    if sort == "f" {
        return &value[text];
    }
    let key: Value = serde_json::from_str(text).unwrap_or_default();
    let is_it = |item: &&Value| if sort == "k" { has_key(item, &key) } else { **item == key };
    value.items().iter().find(is_it).unwrap_or(&Value::Null)
}
