//! The ports of an app's Service while `runtime.port` changes. No I/O.
//!
//! Each port leads to the container's port by name, so old and new pods both answer on all of them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::object::Json;

pub const PORT_NAME: &str = "http";

/// The ports of the live Service that Orbiter gave it and that `declared` lacks.
pub fn former(declared: &Value, live: &Value) -> BTreeSet<u64> {
    let number = |port: &Value| port["port"].as_u64().filter(|number| port["name"] == name_of(*number, port));
    let ours = live["spec"]["ports"].items().iter().filter(|port| port["targetPort"] == PORT_NAME).filter_map(number);
    ours.filter(|number| declared["spec"]["ports"][0]["port"] != *number).collect()
}

/// The name that Orbiter would have given this port.
fn name_of(number: u64, port: &Value) -> String {
    if port["name"] == PORT_NAME { PORT_NAME.to_owned() } else { format!("{PORT_NAME}-{number}") }
}

/// `declared` with the `kept` ports of the live Service beside its own.
///
/// Proxies find a port's endpoints by its name, so the live port `http` keeps that name, and its node port with it.
/// The declared port gets both once that one goes.
pub fn with_kept(declared: &Value, live: &Value, kept: &BTreeSet<u64>) -> Value {
    let (mut own, live_ports) = (declared["spec"]["ports"][0].clone(), live["spec"]["ports"].items());
    let is_kept = |port: &&Value| port["port"].as_u64().is_some_and(|number| kept.contains(&number));
    let applied =
        |it: &Value| json!({"name": it["name"], "port": it["port"], "targetPort": PORT_NAME, "protocol": "TCP"});
    let mut ports: Vec<_> = live_ports.iter().filter(is_kept).map(applied).collect();
    if let Some(named) = ports.iter_mut().find(|port| port["name"] == PORT_NAME) {
        own["name"] = format!("{PORT_NAME}-{}", own["port"]).into();
        if let Some(node_port) = own.take_at(&["nodePort"]) {
            named["nodePort"] = node_port;
        }
    } else if let Some(named) = live_ports.iter().find(|it| it["name"] == PORT_NAME && it["port"] != own["port"])
        && declared["spec"]["type"] != "ClusterIP"
        && own["nodePort"].is_null()
        && named["nodePort"].is_u64()
    {
        own["nodePort"] = named["nodePort"].clone();
    }
    ports.push(own);
    let mut body = declared.clone();
    body.put(&["spec", "ports"], ports);
    body
}
