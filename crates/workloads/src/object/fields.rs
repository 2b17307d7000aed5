//! Compares a manifest with the live object, with no help from the server.
//!
//! The server records which manager set each field, and takes a field from us when another changes it. So a field that
//! is still ours needs no comparing, however defaults, normalisation or webhooks have made it look.

use orbiter_engine::plan::Action;
use serde_json::{Map, Value};

use self::PathSegment::{Item, Key};
use super::managers::{entries_of, has_key, is_apply_of};
use super::{Json, Quantity, marks};

/// Defaults inside values that are owned as a whole, which would otherwise read as fields to remove.
const DEFAULTED: [&str; 8] =
    ["apiVersion", "apiGroup", "creationTimestamp", "kind", "protocol", "scope", "status", "volumeMode"];

#[derive(Clone, Copy)]
enum PathSegment<'a> {
    Key(&'a str),
    Item(usize, &'a Value),
}

/// The part of a value that one manager owns, from its `fieldsV1`.
#[derive(Clone, Copy)]
enum OwnedFields<'a> {
    Nothing,
    Whole,
    Parts(&'a Map<String, Value>),
}

impl<'a> OwnedFields<'a> {
    fn of(fields: Option<&'a Value>) -> Self {
        match fields.and_then(Value::as_object) {
            None => Self::Nothing,
            Some(parts) if parts.is_empty() => Self::Whole,
            Some(parts) => Self::Parts(parts),
        }
    }

    fn by(manager: &str, live: &'a Value) -> Self {
        Self::of(entries_of(live).iter().find(|entry| is_apply_of(entry, manager)).map(|entry| &entry["fieldsV1"]))
    }

    /// The fields of one entry of `managedFields`. An entry without fields owns nothing.
    fn of_entry(entry: &'a Value) -> Self {
        Self::of(Some(&entry["fieldsV1"]).filter(|fields| fields.pairs().next().is_some()))
    }

    fn step(self, step: PathSegment<'_>) -> Self {
        let Self::Parts(parts) = self else { return self };
        Self::of(match step {
            Key(key) => parts.get(&format!("f:{key}")),
            Item(_, item) if !item.is_object() => parts.get(&format!("v:{item}")),
            Item(_, item) => parts.get(&format!("k:{{\"name\":{}}}", item["name"])).or_else(|| {
                let fits = |key: Value| has_key(item, &key);
                let key = |text: &str| serde_json::from_str(text.strip_prefix("k:")?).ok();
                parts.iter().find(|(text, _)| key(text).is_some_and(fits)).map(|(_, fields)| fields)
            }),
        })
    }
}

/// Whether the server rewrites the value at `key`, below `parent`, into a quantity's normal form.
pub fn is_quantity(parent: &str, key: &str) -> bool {
    matches!(key, "sizeLimit" | "divisor" | "averageValue")
        || matches!(parent, "requests" | "limits" | "hard" | "capacity" | "overhead" | "podFixed")
        || matches!(parent, "default" | "defaultRequest" | "max" | "min")
}

struct FieldComparison<'a> {
    path: Vec<PathSegment<'a>>,
    live: &'a Value,
}

impl<'a> FieldComparison<'a> {
    fn below<T>(&mut self, step: PathSegment<'a>, visit: impl FnOnce(&mut Self) -> T) -> T {
        self.path.push(step);
        let outcome = visit(self);
        self.path.pop();
        outcome
    }

    /// Whether the field names the object, rather than being a part of it.
    fn is_identity(&self) -> bool {
        matches!(self.path[..], [Key("apiVersion" | "kind")] | [Key("metadata"), Key("name" | "namespace")])
    }

    fn shown(&self) -> String {
        let step = |step: &PathSegment<'_>| match step {
            Key(key) => format!(".{key}"),
            Item(index, item) => item["name"].as_str().map_or(format!("[{index}]"), |name| format!("[{name}]")),
        };
        self.path.iter().map(step).collect::<String>().trim_start_matches('.').to_owned()
    }

    /// The server omits many values that are false, 0 or empty.
    fn is_same_scalar(&self, want: &Value, have: &Value) -> bool {
        let is_quantity = matches!(self.path[..], [.., Key(parent), Key(key)] if is_quantity(parent, key))
            || matches!(self.path[..], [.., Key(key)] if is_quantity("", key));
        want == have
            || have.is_null() && (want == false || want == 0 || want == "")
            || is_quantity && Quantity::from_json(want).is_ok_and(|want| Quantity::from_json(have) == Ok(want))
    }

    /// Whether `have` is `want`, apart from keys that `want` leaves out.
    fn holds(&mut self, want: &'a Value, have: &'a Value) -> bool {
        match want {
            Value::Null => true,
            Value::Object(entries) => {
                entries.iter().all(|(key, want)| self.below(Key(key), |walk| walk.holds(want, &have[key])))
            }
            Value::Array(items) => {
                items.len() == have.items().len() && items.iter().zip(have.items()).all(|(a, b)| self.holds(a, b))
            }
            _ => self.is_same_scalar(want, have),
        }
    }

    fn is_owned_whole_by_anyone(&self) -> bool {
        let owned = |entry| self.path.iter().fold(OwnedFields::of(Some(entry)), |owned, step| owned.step(*step));
        let managers = entries_of(self.live).iter();
        managers.map(|entry| owned(&entry["fieldsV1"])).any(|owned| matches!(owned, OwnedFields::Whole))
    }

    fn drift(&mut self, want: &'a Value, have: &'a Value, owned: OwnedFields<'a>) -> Vec<String> {
        let is_kept = match (want, owned) {
            _ if want.is_null() || self.is_identity() => true,
            // The server turns `stringData` into `data` and records no owner for that.
            (Value::Object(data), _)
                if matches!(self.path[..], [Key("data")]) && data.values().all(|it| it.is_string() || it.is_null()) =>
            {
                let changed = data.iter().filter(|(key, want)| !want.is_null() && **want != have[*key]);
                return changed.map(|(key, _)| format!("data.{key}")).collect();
            }
            (Value::Object(entries), _)
                if matches!(owned, OwnedFields::Parts(_)) || self.path.len() < 2 && !entries.is_empty() =>
            {
                let drifted = entries.iter().flat_map(|(key, want)| {
                    self.below(Key(key), |walk| walk.drift(want, &have[key], owned.step(Key(key))))
                });
                return drifted.collect();
            }
            (Value::Array(items), OwnedFields::Parts(_)) => {
                let drifted = pair(items, have.items()).into_iter().enumerate().flat_map(|(index, partner)| {
                    let (step, have) = (Item(index, &items[index]), partner.map_or(&Value::Null, |it| &have[it]));
                    self.below(step, |walk| walk.drift(&items[index], have, owned.step(step)))
                });
                return drifted.collect();
            }
            // Without a schema, a map whose every key was taken from us looks like one that we own whole.
            (Value::Object(_), OwnedFields::Whole) => self.holds(want, have),
            (_, OwnedFields::Whole | OwnedFields::Parts(_)) => true,
            // Nobody owns an empty list that merges by key, and others may add to it.
            (Value::Array(items), OwnedFields::Nothing) if items.is_empty() => {
                have.items().is_empty() || !self.is_owned_whole_by_anyone()
            }
            (Value::Object(entries), OwnedFields::Nothing) => {
                let has_more = have.pairs().any(|(key, _)| !entries.contains_key(key));
                !have.is_null() && self.holds(want, have) && !(has_more && self.is_owned_whole_by_anyone())
                    || have.is_null() && entries.values().all(Value::is_null)
            }
            (_, OwnedFields::Nothing) => !have.is_null() && self.holds(want, have),
        };
        if is_kept { Vec::new() } else { vec![self.shown()] }
    }

    fn differences(
        &mut self,
        want: &'a Value,
        have: &'a Value,
        owned: OwnedFields<'a>,
        found: &mut Vec<Difference<'a>>,
    ) {
        let mut child = |walk: &mut Self, step, want, have| {
            walk.below(step, |walk| walk.differences(want, have, owned.step(step), found));
        };
        match (want, have) {
            _ if self.is_identity() => {}
            (Value::Null, _) if matches!(owned, OwnedFields::Nothing) => {}
            (Value::Object(_), Value::Object(_) | Value::Null) | (Value::Null, Value::Object(_)) => {
                want.pairs().for_each(|(key, want)| child(self, Key(key), want, &have[key]));
                let is_empty = want.as_object().is_some_and(Map::is_empty);
                let is_default =
                    |key: &str| matches!(owned, OwnedFields::Whole) && (is_empty || DEFAULTED.contains(&key));
                let left = have.pairs().filter(|(key, _)| want.get(key).is_none() && !is_default(key));
                let left = left.filter(|(key, _)| !key.starts_with("orbiter/"));
                left.for_each(|(key, have)| child(self, Key(key), &Value::Null, have));
            }
            (Value::Array(_), Value::Array(_) | Value::Null) | (Value::Null, Value::Array(_)) => {
                let partners = pair(want.items(), have.items());
                for (index, (item, partner)) in want.items().iter().zip(&partners).enumerate() {
                    child(self, Item(index, item), item, partner.map_or(&Value::Null, |it| &have[it]));
                }
                let left = have.items().iter().enumerate().filter(|(index, _)| !partners.contains(&Some(*index)));
                left.for_each(|(index, item)| child(self, Item(index, item), &Value::Null, item));
            }
            _ if self.is_same_scalar(want, have) => {}
            _ => found.push(Difference { path: self.shown(), old: have, new: want }),
        }
    }
}

/// For each item of `want`, the index of its live counterpart: by name if names tell items apart, else by position.
fn pair(want: &[Value], have: &[Value]) -> Vec<Option<usize>> {
    let place = |list: &[Value], item: &Value| list.iter().position(|other| other["name"] == item["name"]);
    let by_name = want.iter().enumerate().all(|(index, it)| it["name"].is_string() && place(want, it) == Some(index));
    let partner = |(index, item)| if by_name { place(have, item) } else { (index < have.len()).then_some(index) };
    want.iter().enumerate().map(partner).collect()
}

/// The fields of `want` that someone other than `manager` has changed or removed.
pub fn drifted(want: &Value, live: &Value, manager: &str) -> Vec<String> {
    FieldComparison { path: Vec::new(), live }.drift(want, live, OwnedFields::by(manager, live))
}

/// The live object cut down to what `manager` applied, without the marks that the stage adds to a manifest.
pub fn as_applied(live: &Value, api_version: &str, kind: &str, manager: &str) -> Value {
    let mut body = owned_part(live, OwnedFields::by(manager, live)).unwrap_or_default();
    marks::strip(&mut body);
    body.put(&["apiVersion"], api_version);
    body.put(&["kind"], kind);
    body.put(&["metadata", "name"], live["metadata"]["name"].clone());
    body
}

/// What `manager` must apply to undo its changes to `live`: the `original` values of the fields that it has set or
/// removed. What it added is left out, so the server removes that. What others have changed since is not touched.
pub fn undoing(original: &Value, live: &Value, manager: &str) -> Value {
    let mut body = changed_part(original, live, OwnedFields::by(manager, live)).unwrap_or_default();
    for path in [&["apiVersion"][..], &["kind"], &["metadata", "name"]] {
        body.put(path, path.iter().fold(original, |value, key| &value[key]).clone());
    }
    body
}

fn changed_part(original: &Value, live: &Value, owned: OwnedFields<'_>) -> Option<Value> {
    match (original, owned) {
        _ if live.is_null() => Some(original.clone()),
        (Value::Object(entries), OwnedFields::Parts(_) | OwnedFields::Nothing) => {
            let part = |(key, value): (&String, _)| {
                Some((key.clone(), changed_part(value, &live[key], owned.step(Key(key)))?))
            };
            let parts: Map<_, _> = entries.iter().filter_map(part).collect();
            (!parts.is_empty()).then_some(Value::Object(parts))
        }
        _ => owned_part(original, owned),
    }
}

fn owned_part(value: &Value, owned: OwnedFields<'_>) -> Option<Value> {
    match (value, owned) {
        (_, OwnedFields::Nothing) => None,
        (Value::Object(entries), OwnedFields::Parts(_)) => {
            let part = |(key, value): (&String, _)| Some((key.clone(), owned_part(value, owned.step(Key(key)))?));
            Some(Value::Object(entries.iter().filter_map(part).collect()))
        }
        (Value::Array(items), OwnedFields::Parts(_)) => {
            let part = |(index, item)| owned_part(item, owned.step(Item(index, item)));
            Some(items.iter().enumerate().filter_map(part).collect())
        }
        _ => Some(value.clone()),
    }
}

/// `manifest` without the fields that an entry of `managedFields` owns.
pub fn without_fields_of(manifest: &Value, entry: &Value) -> Value {
    fn rest(value: &Value, owned: OwnedFields<'_>) -> Value {
        match (value, owned) {
            (_, OwnedFields::Whole) => Value::Null,
            (Value::Object(entries), OwnedFields::Parts(_)) => {
                entries.iter().map(|(key, value)| (key.clone(), rest(value, owned.step(Key(key))))).collect()
            }
            (Value::Array(items), OwnedFields::Parts(_)) => {
                items.iter().enumerate().map(|(index, item)| rest(item, owned.step(Item(index, item)))).collect()
            }
            _ => value.clone(),
        }
    }
    rest(manifest, OwnedFields::of_entry(entry))
}

/// What to send in place of `manifest`, so that the fields of an entry of `managedFields` stay as they are. An apply
/// leaves them out, or it would come to own them. A merge patch replaces whole lists, so it carries their live values.
pub fn sparing_fields_of(manifest: &Value, live: &Value, entry: &Value, is_patch: bool) -> Value {
    fn part(want: &Value, have: &Value, owned: OwnedFields<'_>, is_patch: bool) -> Option<Value> {
        match (want, owned) {
            _ if want == have => Some(want.clone()),
            (_, OwnedFields::Whole) => is_patch.then(|| have.clone()),
            (Value::Object(entries), OwnedFields::Parts(_)) => {
                let child = |(key, want): (&String, _)| {
                    Some((key.clone(), part(want, &have[key], owned.step(Key(key)), is_patch)?))
                };
                let rest: Map<_, _> = entries.iter().filter_map(child).collect();
                (!rest.is_empty() || entries.is_empty()).then_some(Value::Object(rest))
            }
            (Value::Array(items), OwnedFields::Parts(_)) => {
                let partners = pair(items, have.items());
                let child = |(index, item): (usize, _)| {
                    let have = partners[index].map_or(&Value::Null, |it| &have[it]);
                    // An item that is left out, or lacks its key, would be removed or refused.
                    let rest = part(item, have, owned.step(Item(index, item)), is_patch);
                    rest.filter(|_| !have.is_null()).unwrap_or_else(|| item.clone())
                };
                Some(items.iter().enumerate().map(child).collect())
            }
            _ => Some(want.clone()),
        }
    }
    let owned = OwnedFields::of_entry(entry);
    part(manifest, live, owned, is_patch).unwrap_or_default()
}

pub struct Difference<'a> {
    pub path: String,
    pub old: &'a Value,
    pub new: &'a Value,
}

/// What applying `want` as `manager` would set or remove.
pub fn differences<'a>(want: &'a Value, live: &'a Value, manager: &str) -> Vec<Difference<'a>> {
    let mut found = Vec::new();
    FieldComparison { path: Vec::new(), live }.differences(want, live, OwnedFields::by(manager, live), &mut found);
    found
}

/// The differences as lines for the plan.
pub fn diff(differences: &[Difference<'_>], hide_values: bool) -> Option<String> {
    let mut lines = Vec::new();
    for Difference { path, old, new } in differences {
        if !hide_values && (old.text().contains('\n') || new.text().contains('\n')) {
            lines.push(format!("  {path}:"));
            lines.extend(Action::safe("").with_diff(old.text(), new.text()).diff);
            continue;
        }
        for (sign, value) in [('-', old), ('+', new)].into_iter().filter(|(_, value)| !value.is_null()) {
            let value = if hide_values { "<secret>".to_owned() } else { value.to_string() };
            lines.push(format!("{sign} {path}: {value}"));
        }
    }
    (!lines.is_empty()).then(|| lines.join("\n"))
}
