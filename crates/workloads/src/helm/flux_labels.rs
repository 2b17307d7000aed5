//! The labels that Flux's helm-controller adds to the objects of a release.

use serde_json::Value;

use crate::object::Json;

/// The start of the two labels that helm-controller adds to every object.
const LABEL_PREFIX: &str = "helm.toolkit.fluxcd.io/name";

pub fn is_by_flux(stored: &Value) -> bool {
    without_labels(stored["manifest"].text()) != stored["manifest"].text()
}

/// Takes Flux's labels off the objects and hooks of a release in Helm's JSON.
pub fn strip_labels(stored: &mut Value) {
    let strip = |part: &mut Value| part.put(&["manifest"], without_labels(part["manifest"].text()));
    strip(stored);
    stored.get_mut("hooks").and_then(Value::as_array_mut).into_iter().flatten().for_each(strip);
}

/// Flux passes every manifest through kustomize, so an object's own labels always have this indentation.
fn without_labels(manifest: &str) -> String {
    let (mut is_in_metadata, mut is_in_labels) = (false, false);
    let stays = |line: &&str| {
        if !line.starts_with(' ') {
            is_in_metadata = line.trim_end() == "metadata:";
        }
        match line.strip_prefix("    ") {
            Some(entry) => !(is_in_labels && entry.starts_with(LABEL_PREFIX)),
            None => {
                is_in_labels = is_in_metadata && line.trim_end() == "  labels:";
                true
            }
        }
    };
    manifest.split_inclusive('\n').filter(stays).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_objects_own_labels_are_taken_out() {
        let label = "    helm.toolkit.fluxcd.io/name: a\n";
        let rest = format!("  name: a\nspec:\n  labels:\n{label}data:\n  text: |\n{label}");
        let text = format!("metadata:\n  labels:\n    app: a\n{label}    helm.toolkit.fluxcd.io/namespace: b\n{rest}");
        assert_eq!(without_labels(&text), format!("metadata:\n  labels:\n    app: a\n{rest}"));
    }
}
