//! The marks of other tools that manage objects, and the patches that adopt and detach an object.

use orbiter_engine::names::OrbId;
use serde_json::{Value, json};

use super::managers::{entries_of, transferred};
use super::{Json, marks};

const HELM_CONTROLLER: &str = "helm-controller";

struct OtherTool {
    name: &'static str,
    labels: &'static [&'static str],
    annotations: &'static [&'static str],
    managers: &'static [&'static str],
    /// Whether its field manager alone identifies the tool. That is needed if its label is one that every chart sets.
    is_known_by_manager: bool,
}

const TOOLS: [OtherTool; 2] = [
    OtherTool {
        name: "Flux",
        labels: &[
            "kustomize.toolkit.fluxcd.io/name",
            "kustomize.toolkit.fluxcd.io/namespace",
            "helm.toolkit.fluxcd.io/name",
            "helm.toolkit.fluxcd.io/namespace",
        ],
        annotations: &[],
        managers: &["kustomize-controller", HELM_CONTROLLER],
        is_known_by_manager: false,
    },
    OtherTool {
        name: "Argo CD",
        labels: &["argocd.argoproj.io/instance"],
        annotations: &["argocd.argoproj.io/tracking-id"],
        managers: &["argocd-controller", "argocd-application-controller"],
        is_known_by_manager: true,
    },
];

impl OtherTool {
    /// The paths of the tool's marks on `live`. Marks that the manifest itself sets say nothing about the owner.
    fn marks(&self, live: &Value, manifest: &Value) -> Vec<[&'static str; 3]> {
        let places =
            |map: &'static str, names: &'static [&'static str]| names.iter().map(move |name| ["metadata", map, *name]);
        let has = |body: &Value, [metadata, map, name]: [&str; 3]| !body[metadata][map][name].is_null();
        let all = places("labels", self.labels).chain(places("annotations", self.annotations));
        all.filter(|place| has(live, *place) && !has(manifest, *place)).collect()
    }

    /// A tool's controller also writes the status and the finalizers of its own kinds, such as an Application.
    fn has_applied(&self, entry: &Value) -> bool {
        let fields = &entry["fieldsV1"]["f:metadata"];
        let is_apply = entry["operation"] == "Apply" || !fields["f:labels"].is_null();
        self.managers.contains(&entry["manager"].text()) && entry["subresource"].is_null() && is_apply
    }
}

/// The tool that manages the object, if one does.
pub fn tool(live: &Value, manifest: &Value) -> Option<&'static str> {
    let keeps = |tool: &&OtherTool| {
        let is_manager = tool.is_known_by_manager && entries_of(live).iter().any(|entry| tool.has_applied(entry));
        is_manager || !tool.marks(live, manifest).is_empty()
    };
    TOOLS.iter().find(keeps).map(|tool| tool.name)
}

/// A merge patch that takes the marks of other tools off, and moves another orb's to us.
pub fn adoption(live: &Value, manifest: &Value, orb: &OrbId) -> Value {
    let mut patch = Value::Null;
    TOOLS.iter().flat_map(|tool| tool.marks(live, manifest)).for_each(|place| patch.put(&place, Value::Null));
    if marks::other_owner(live, orb).is_some() {
        patch.put(&["metadata", "labels", marks::ORB], orb.as_str());
    }
    // A field that another tool's manager shares with us would outlast its removal from the manifest.
    let others = entries_of(live).iter().filter(|entry| !TOOLS.iter().any(|tool| tool.has_applied(entry)));
    set_managers(&mut patch, others.cloned().collect());
    patch
}

/// Makes an [`adoption`] give the fields of Flux's helm-controller to the helm program, whose next upgrade then
/// removes those that the chart no longer has.
pub fn pass_fields_to_helm(patch: &mut Value, live: &Value) {
    let mut entries: Vec<_> = entries_of(patch).iter().filter(|entry| entry["manager"].is_string()).cloned().collect();
    for entry in entries_of(live).iter().filter(|it| it["manager"] == HELM_CONTROLLER && it["subresource"].is_null()) {
        let is_replaced = |it: &Value| it["manager"] == "helm" && it["operation"] == entry["operation"];
        entries.retain(|it| it != entry && !is_replaced(it));
        let mut renamed = entry.clone();
        renamed.put(&["manager"], "helm");
        entries.push(renamed);
    }
    set_managers(patch, entries);
}

/// A merge patch that takes our marks off, and hands our fields to kubectl, so that its apply meets no conflict.
pub fn detachment(live: &Value) -> Value {
    let mut patch = json!({"metadata": {"labels": {marks::ORB: null}}});
    for (name, _) in live["metadata"]["annotations"].pairs().filter(|(name, _)| name.starts_with("orbiter/")) {
        patch.put(&["metadata", "annotations", name], Value::Null);
    }
    let mut entries = transferred(live, marks::MANAGER, "kubectl").unwrap_or_else(|| entries_of(live).to_vec());
    entries.retain(|entry| entry["manager"] != marks::MANAGER);
    set_managers(&mut patch, entries);
    patch
}

/// The server takes an empty list to mean "no change", and one empty entry to mean "none".
fn set_managers(patch: &mut Value, entries: Vec<Value>) {
    patch.put(&["metadata", "managedFields"], if entries.is_empty() { vec![json!({})] } else { entries });
}
