//! `App`: a Deployment and a Service from a template, a runtime and overrides.

mod check;
mod merge;
mod objects;
mod spec;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use merge::{AppTemplates, LayerValue, LayerValues};
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{self, At, YamlNode};
use serde::de::DeserializeOwned;
pub use spec::*;

use crate::blueprint::{Blueprint, SettingOrigin};
use crate::common::{manifest, own_name};
use crate::declared::{Workload, with_strategy, workload};
use crate::object::Json;
use crate::rollout::{self, RolloutConfig};

pub(crate) struct CheckedApp {
    pub image: String,
    pub blueprint: Blueprint,
    pub rollout: Option<Arc<RolloutConfig>>,
}

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<Workload>> {
    let CheckedApp { image, blueprint, rollout } = read(adapt)?;
    Some(match rollout {
        Some(rollout) => with_strategy(image, blueprint, rollout),
        None => workload(image, blueprint),
    })
}

pub(crate) fn read(adapt: &mut Adapt<'_>) -> Option<CheckedApp> {
    let layer: YamlNode = adapt.spec()?;
    let spec: Spec = adapt.decode(&layer)?;
    let mut blueprint = spec.blueprint(adapt);
    let name = own_name(adapt, spec.name.as_ref(), "name")?;
    let pods = pods(adapt, &layer, spec.template.as_ref(), &Spec::OWN_KEYS, &mut blueprint)?;

    let service = objects::service(&name, &spec.service.as_deref().cloned().unwrap_or_default(), &pods.settings);
    match &spec.service {
        Some(given) if service.is_none() => {
            adapt.mistake(&given.place, "there is no port to offer", "set `runtime.port`")
        }
        Some(given) if given.node_port.is_some() && given.r#type == ServiceType::ClusterIp => {
            adapt.mistake(&given.place, "a ClusterIP Service has no `nodePort`", "set `type: NodePort`");
        }
        _ if service.is_some() && name.starts_with(|c: char| c.is_ascii_digit()) => {
            adapt.mistake(&adapt.place(), "a Service's name must start with a letter", "rename the app, or set `name`");
        }
        _ => {}
    }
    let rollout = match spec.rollout.as_ref().zip(layer.get("rollout")) {
        Some((rollout, written)) => Some(rollout::strategy(adapt, rollout, written, service.as_ref())?),
        None => None,
    };
    let mut deployment = pods.deployment(&name, spec.replicas);
    if rollout.is_none() {
        objects::keep_old_pods(&mut deployment);
    }
    let bodies = [deployment].into_iter().chain(service);
    blueprint.manifests.extend(bodies.map(|body| manifest(body, &adapt.place())));
    (blueprint.announce, blueprint.versions_secrets) = (true, true);
    Some(CheckedApp { image: pods.image().to_owned(), blueprint, rollout })
}

/// A spec merged over its template and runtime.
pub(crate) struct MergedPodSpec {
    settings: LayerValues,
}

impl MergedPodSpec {
    pub(crate) fn image(&self) -> &str {
        self.settings.get(&["runtime", "image"]).map_or("", |image| image.value.text())
    }

    pub(crate) fn deployment(&self, name: &str, replicas: Option<u16>) -> serde_json::Value {
        objects::deployment(name, replicas, &self.settings)
    }
}

/// `layer` is the workload's whole spec, and `own_keys` are those of its kind that say nothing about pods.
pub(crate) fn pods(
    adapt: &mut Adapt<'_>,
    layer: &YamlNode,
    template: Option<&At<String>>,
    own_keys: &[&str],
    blueprint: &mut Blueprint,
) -> Option<MergedPodSpec> {
    let catalog = catalog(adapt);
    let template = template.filter(|template| !template.is_empty()).cloned();
    let template = template.unwrap_or_else(|| At { value: "default".to_owned(), place: adapt.place() });
    if !adapt.is_whole() {
        return None;
    }
    let mut mistakes = Vec::new();
    let settings = merge::resolve(&catalog, &template, layer, own_keys, &mut mistakes);
    mistakes.extend(settings.iter().flat_map(check::mistakes));
    mistakes.into_iter().for_each(|mistake| adapt.report(mistake));
    let settings = settings?;
    if settings.get(&["runtime", "image"]).is_none() {
        adapt.mistake(&layer.place, "no layer names an image", "set `runtime.image`, or name a runtime that has one");
        return None;
    }
    blueprint.warnings.extend(check::warnings(&settings));
    blueprint.origins = settings.0.iter().map(origin).collect();
    Some(MergedPodSpec { settings })
}

fn origin(setting: &LayerValue) -> SettingOrigin {
    let of_variable = ["value", "valueFrom"].iter().find_map(|key| setting.value.get(key)).unwrap_or(&setting.value);
    let value = if setting.is_variable() { of_variable } else { &setting.value }.to_string();
    SettingOrigin { setting: setting.path.join("."), value, layer: setting.layer.clone(), place: setting.place.clone() }
}

/// The built-in entries and the Orb's, all of which are checked whether or not this app uses them.
fn catalog(adapt: &mut Adapt<'_>) -> AppTemplates {
    let built_in = yaml::parse("built-in", include_bytes!("builtin.yml"), &mut Vec::new()).unwrap_or_default();
    let orb = adapt.orb_spec().clone();
    for (name, runtime) in &orb.runtimes {
        if let Some(own) = runtime.get("name").filter(|own| own.text() != Some(name)) {
            adapt.mistake(&own.place, "a runtime cannot start from another", "remove `name`");
        }
    }
    AppTemplates {
        runtimes: entries::<Runtime>(adapt, built_in.get("runtimes"), orb.runtimes),
        templates: entries::<Template>(adapt, built_in.get("templates"), orb.templates),
    }
}

fn entries<Shape: DeserializeOwned>(
    adapt: &mut Adapt<'_>,
    built_in: Option<&YamlNode>,
    mut given: BTreeMap<String, YamlNode>,
) -> BTreeMap<String, YamlNode> {
    given.values().for_each(|entry| drop(adapt.decode::<Shape>(entry)));
    for (key, entry) in built_in.into_iter().flat_map(YamlNode::entries) {
        if let Some(clash) = given.insert(key.place.key.to_string(), entry.clone()) {
            adapt.mistake(&clash.place, format!("`{}` is built in", key.place.key), "choose another name");
        }
    }
    given
}
