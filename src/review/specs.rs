//! The changed keys of providers and clusters, and what each kind of key does to what runs.

use std::collections::BTreeMap;

use orbiter_engine::plan::{Action, Impact};
use orbiter_engine::tree::{Entry, Orb};

use super::Review;
use super::fields::{self, Difference, Fields};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    /// A cluster that exists refuses it.
    Fixed,
    /// A cluster that exists cannot go back to an earlier minor version.
    Downgrade,
    Change(Impact, &'static str),
}

const SETTINGS: Effect = Effect::Change(Impact::Safe, "change settings");
const REPLACES: Effect = Effect::Change(Impact::Destructive, "replace machines");
/// For any key that is not known to be harmless.
const UNSURE: Effect = Effect::Change(Impact::Disruptive, "change settings, which may disrupt");
const FIXED_AT_BIRTH: &str = "is fixed once the cluster exists; keep the old value, or make a new cluster";

/// What a `KubernetesCluster` takes for the keys that are fixed once it exists, if they are left out.
const FIXED_DEFAULTS: [(&str, &str); 4] = [
    ("podCidr", "10.244.0.0/16"),
    ("serviceCidr", "10.96.0.0/12"),
    ("dnsDomain", "cluster.local"),
    ("network", "bridge"),
];

impl Review<'_> {
    pub(super) fn spec(&mut self, entry: &Entry<()>, existed: bool) {
        let fields = |orb: &Orb| {
            let written = orb.specs.get(&entry.path).map(fields::of_yaml).unwrap_or_default();
            if existed && entry.kind == "KubernetesCluster" { with_defaults(written) } else { written }
        };
        let (old, new) = (self.old.filter(|_| existed).map(fields).unwrap_or_default(), fields(self.new));
        let mut by_effect: BTreeMap<_, Vec<_>> = BTreeMap::new();
        // The rest of the Orb's spec shows in what is rendered from it.
        let is_own = |path: &[String]| match keys(path)[..] {
            _ if !entry.path.is_root() => !is_shown_by_host(path),
            ["proxy" | "trustedCas", ..] => true,
            _ => false,
        };
        for difference in fields::differences(&old, &new).into_iter().filter(|it| is_own(it.path)) {
            let effect = if existed { effect(&entry.kind, &difference, &old, &new) } else { SETTINGS };
            by_effect.entry(effect).or_default().push(difference);
        }
        for (effect, differences) in by_effect {
            match effect {
                Effect::Change(impact, text) => {
                    self.step(
                        &entry.path,
                        "",
                        Action { diff: fields::diff(&differences), ..Action::new(impact, text) },
                    );
                }
                Effect::Downgrade => {
                    for Difference { old, new, .. } in differences {
                        let (running, wanted) = (old.unwrap_or_default(), new.unwrap_or_default());
                        let cause = format!("Kubernetes cannot go back a minor, from {running} to {wanted}");
                        self.block(&entry.path, format!("{cause}; if the cluster runs {running} already, keep that"));
                    }
                }
                Effect::Fixed => {
                    for difference in differences {
                        self.block(&entry.path, format!("`{}` {FIXED_AT_BIRTH}", difference.path.join(".")));
                    }
                }
            }
        }
    }
}

/// A default that is spelt out is no change, and neither is a list of one range in place of that range.
fn with_defaults(mut fields: Fields) -> Fields {
    for (key, default) in FIXED_DEFAULTS {
        let value = fields.entry(vec![key.to_owned()]).or_insert_with(|| default.to_owned());
        if value == "null" {
            default.clone_into(value);
        } else if let Ok([only]) = serde_json::from_str::<[String; 1]>(value) {
            *value = only;
        }
    }
    fields
}

fn minor(version: Option<&str>) -> Option<u16> {
    version?.split('.').nth(1)?.parse().ok()
}

fn keys(path: &[String]) -> Vec<&str> {
    path.iter().map(String::as_str).collect()
}

/// The comparison of hosts shows these, merged and rendered.
fn is_shown_by_host(path: &[String]) -> bool {
    match keys(path)[..] {
        ["host", ..] | ["pools", _, "host", ..] => true,
        ["pools", _, "machines", _, key, ..] => ["name", "host", "paused", "destroy", "detach", "adopt"].contains(&key),
        _ => false,
    }
}

fn effect(kind: &str, difference: &Difference<'_>, old: &Fields, new: &Fields) -> Effect {
    let keys = keys(difference.path);
    // Whether the part that the first keys name is only in one of the trees.
    let comes_or_goes = |depth: usize| {
        [old, new].iter().any(|fields| !fields.keys().any(|path| path.starts_with(&difference.path[..depth])))
    };
    if kind == "Orb" {
        return Effect::Change(Impact::Disruptive, "change the way out, and drain and restart the nodes of clusters");
    }
    if kind == "KubernetesCluster" {
        return match keys[..] {
            ["podCidr" | "serviceCidr" | "dnsDomain" | "network", ..] | ["controlPlane", "endpoint", ..] => {
                Effect::Fixed
            }
            ["version"] if minor(difference.new) < minor(difference.old) => Effect::Downgrade,
            ["version"] => Effect::Change(Impact::Disruptive, "drain and upgrade each node"),
            ["kubelet" | "containerd", ..] => Effect::Change(Impact::Disruptive, "drain and restart each node"),
            ["kubeadm", ..] => Effect::Change(Impact::Disruptive, "restart each control plane"),
            ["workers"] => SETTINGS,
            ["workers", _, ..] if comes_or_goes(2) => resize(difference.new.is_some()),
            ["controlPlane", "nodes"] | ["workers", _, "nodes"] => resize(grows(difference)),
            ["controlPlane", "provider" | "pool"] | ["workers", _, "provider" | "pool"] => REPLACES,
            ["controlPlane", "labels", ..] | ["workers", _, "labels", ..] => SETTINGS,
            ["backup" | "drainTimeout" | "replaceUnhealthyAfter", ..] => SETTINGS,
            _ => UNSURE,
        };
    }
    let key = match keys[..] {
        ["pools", _, ..] if comes_or_goes(2) => return SETTINGS,
        ["pools", _, "machines", _, ..] if comes_or_goes(4) => return SETTINGS,
        ["endpoints", _, ..] if difference.old.is_none() && comes_or_goes(2) => return SETTINGS,
        [] | ["pools"] | ["pools", _] | ["pools", _, "machines"] => return SETTINGS,
        ["pools", _, "machines" | "perMachine", _, key, ..] | ["pools", _, key, ..] | [key, ..] => key,
    };
    match key {
        "rebootAfter" | "upgradeAfter" | "replaceAfter" | "count" if difference.new.is_none() => SETTINGS,
        "rebootAfter" => Effect::Change(Impact::Disruptive, "reboot, once the time has come"),
        "upgradeAfter" => Effect::Change(Impact::Disruptive, "upgrade the OS packages, once the time has come"),
        "count" => resize(grows(difference)),
        "replaceAfter" | "size" | "image" | "diskGb" | "diskType" | "spot" | "serviceAccount" | "instanceProfile" => {
            REPLACES
        }
        "zones" | "network" => Effect::Change(Impact::Destructive, "change settings, which may replace machines"),
        "ssh" | "hostKey" | "rollout" | "maintenance" | "credentials" | "api" | "kubeconfig" => SETTINGS,
        _ => UNSURE,
    }
}

/// A number that is left out stands for one that only the provider knows.
fn grows(difference: &Difference<'_>) -> bool {
    let number = |text: Option<&str>| text?.parse::<u64>().ok();
    number(difference.old).zip(number(difference.new)).is_some_and(|(old, new)| new >= old)
}

fn resize(grows: bool) -> Effect {
    if grows {
        Effect::Change(Impact::Safe, "add machines")
    } else {
        Effect::Change(Impact::Destructive, "resize, which may remove machines")
    }
}
