//! The Deployment and the Service that merged settings stand for.

use serde_json::{Value, json};

use super::merge::LayerValues;
use super::spec::Service;
use crate::object::Json;
use crate::object::marks::{NAME_LABEL, STABLE, TRACK_LABEL};
use crate::rollout::PORT_NAME;

pub fn deployment(name: &str, replicas: Option<u16>, settings: &LayerValues) -> Value {
    let mut pod = json!({});
    for setting in &settings.0 {
        let is_cleared = setting.value == json!([]) || setting.value == json!({});
        if !is_cleared && !setting.is_variable() {
            pod.put(&setting.path.iter().map(String::as_str).collect::<Vec<_>>(), setting.value.clone());
        }
    }
    let mut container = pod.take_at(&["runtime"]).unwrap_or_default();
    container["name"] = name.into();
    if let Some(extra) = container.take_at(&["extraArgs"]) {
        container["args"] = [container["args"].items(), extra.items()].concat().into();
    }
    if let Some(port) = container.take_at(&["port"]) {
        container["ports"] = json!([{"name": PORT_NAME, "containerPort": port, "protocol": "TCP"}]);
        if settings.get(&["runtime", "readinessProbe"]).is_none() {
            container["readinessProbe"] = json!({"tcpSocket": {"port": PORT_NAME}, "periodSeconds": 2});
        }
    }
    let env: Vec<_> = settings.below(&["runtime", "env"]).map(|variable| variable.value.clone()).collect();
    set_given(&mut container, "env", (!env.is_empty()).then(|| env.into()));
    set_given(&mut container, "resources", pod.take_at(&["resources"]));
    pod["containers"] = json!([container]);
    pod.take_at(&["metadata"]);

    let mut pod_metadata = metadata(name, settings);
    pod_metadata.take_at(&["name"]);
    pod_metadata["labels"][TRACK_LABEL] = STABLE.into();
    let mut spec = json!({"selector": {"matchLabels": {NAME_LABEL: name, TRACK_LABEL: STABLE}}});
    set_given(&mut spec, "replicas", replicas.map(Value::from));
    set_given(&mut spec, "strategy", pod.take_at(&["strategy"]));
    spec["template"] = json!({"metadata": pod_metadata, "spec": pod});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata(name, settings), "spec": spec})
}

/// Kubernetes' default stops a quarter of the old pods before any new one is ready.
pub fn keep_old_pods(deployment: &mut Value) {
    if deployment["spec"]["strategy"].is_null() {
        deployment.put(&["spec", "strategy"], json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0}}));
    }
}

pub fn service(name: &str, service: &Service, settings: &LayerValues) -> Option<Value> {
    let served = &settings.get(&["runtime", "port"])?.value;
    let number = service.port.map_or(served.clone(), |port| port.get().into());
    let mut port = json!({"name": PORT_NAME, "port": number, "targetPort": PORT_NAME, "protocol": "TCP"});
    set_given(&mut port, "nodePort", service.node_port.map(|port| port.get().into()));
    let spec = json!({"type": service.r#type, "selector": {NAME_LABEL: name, TRACK_LABEL: STABLE}, "ports": [port]});
    Some(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata(name, settings), "spec": spec}))
}

fn metadata(name: &str, settings: &LayerValues) -> Value {
    let mut metadata = json!({"name": name, "labels": {NAME_LABEL: name}});
    for setting in settings.below(&["metadata"]) {
        metadata.put(&setting.path[1..].iter().map(String::as_str).collect::<Vec<_>>(), setting.value.clone());
    }
    metadata
}

fn set_given(map: &mut Value, key: &str, value: Option<Value>) {
    if let Some(value) = value {
        map[key] = value;
    }
}
