//! Keeps autoscalers from shrinking the stable Deployment while the copy has its traffic. No I/O.
//!
//! Scaling it up again would not be enough, since an autoscaler removes idle pods faster than many apps start.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::edit::RolloutEdit;
use crate::object::{Json, ObjectKey, marks};

pub const KIND: &str = "HorizontalPodAutoscaler.autoscaling";
/// The field manager of the autoscalers' policy and of the restored size, which no manifest of the app sets.
pub const MANAGER: &str = "orbiter-rollout";
/// On an autoscaler that may not scale down: the `selectPolicy` that it had, or nothing if it had no `behavior`.
const MARK: &str = "orbiter/scale-down";
const POLICY: [&str; 4] = ["spec", "behavior", "scaleDown", "selectPolicy"];

/// The HorizontalPodAutoscalers of an app's stable Deployment.
#[derive(Default)]
pub struct Autoscalers(BTreeMap<ObjectKey, Value>);

impl Autoscalers {
    pub fn of(app: &str, listed: Vec<Value>) -> Self {
        let targets_app = |it: &Value| {
            let target = &it["spec"]["scaleTargetRef"];
            target["kind"] == "Deployment" && target["name"] == app
        };
        Self(listed.into_iter().filter(targets_app).map(|it| (ObjectKey::listed(KIND, &it), it)).collect())
    }

    /// The most pods that they allow.
    pub fn most_replicas(&self) -> u64 {
        self.0.values().filter_map(|it| it["spec"]["maxReplicas"].as_u64()).min().unwrap_or(u64::MAX)
    }

    /// The edits that stop them from scaling down.
    pub fn suspend(&self) -> Vec<RolloutEdit> {
        let edit = |(key, live): (&ObjectKey, &Value)| {
            let policy = POLICY.iter().fold(live, |value, key| &value[key]).text();
            let mut patch = json!({"metadata": {"annotations": {MARK: policy}}});
            patch.put(&POLICY, "Disabled");
            let text = format!("stop {key} from scaling down");
            (policy != "Disabled" && !marks::is_paused(live)).then(|| RolloutEdit::Patch {
                key: key.clone(),
                text,
                patch,
            })
        };
        self.0.iter().filter_map(edit).collect()
    }

    /// The edits that undo `suspend`.
    pub fn resume(&self) -> Vec<RolloutEdit> {
        let edit = |(key, live): (&ObjectKey, &Value)| {
            let mut patch = json!({"metadata": {"annotations": {MARK: null}}});
            let sets_behavior =
                |it: &Value| it["manager"] != MANAGER && it["fieldsV1"]["f:spec"]["f:behavior"].is_object();
            match live.annotation(MARK)? {
                "" if !live["metadata"]["managedFields"].items().iter().any(sets_behavior) => {
                    patch.put(&POLICY[..2], Value::Null);
                }
                "" => patch.put(&POLICY, Value::Null),
                policy => patch.put(&POLICY, policy),
            }
            Some(RolloutEdit::Patch { key: key.clone(), text: format!("let {key} scale down again"), patch })
        };
        self.0.iter().filter_map(edit).collect()
    }
}
