//! ORBOS's Orb: the root of its tree, and advice on the keys that nothing below has read.

use orbiter_engine::names::Name;
use orbiter_engine::yaml::YamlNode;
use serde_json::{Value, json};

use super::envelope::MasterKey;
use super::field::{Field, FieldTracker};
use super::translation::{Translation, kind_of};
use super::{cluster, providers};
use crate::error::{CommandError, CommandResult, ensure};

/// What to do about a key that nothing reads, by its name.
const ADVICE: [(&str, &str); 15] = [
    ("bootstrapkeypublic", "a public key is not needed"),
    ("customimageregistry", "set `artifacts.mirrors` on the cluster"),
    ("externalinterfaces", "an endpoint's address goes on the interface that has its network"),
    ("hostname", "ORBOS never used it: a machine is named by its id"),
    ("leaveosrepositories", "Orbiter adds no package repositories"),
    ("localssds", "machines get a boot disk only"),
    ("maintenancekeypublic", "a public key is not needed"),
    ("orbiter", "Orbiter runs on a bastion, not in the cluster"),
    ("pprof", "there is no profiler"),
    ("privateinterface", "set `nodeNetwork` if cluster traffic should not use the machines' `address`"),
    ("rebootrequired", "use `rebootAfter`"),
    ("replacementrequired", "use `replaceAfter`"),
    ("sshkey", "the new machines get a generated key"),
    ("updatesdisabled", "use `paused: true`, or the pool's `maintenance` window"),
    ("verbose", "run Orbiter with -v"),
];

fn advice(field: &Field<'_>) -> Option<&'static str> {
    ADVICE.iter().find(|(key, _)| field.path.rsplit('.').next() == Some(key)).map(|(_, advice)| *advice)
}

pub fn translate(source: &YamlNode, name: &Name, key: Option<MasterKey>) -> CommandResult<(Value, Translation)> {
    let tracker = FieldTracker::default();
    let root = Field::root(&tracker, source);
    let mut translation = Translation::new(key);
    let mut tree = json!({"kind": "Orb", "name": name, "paused": true});
    if kind_of(&root) == "Orb" {
        tree["providers"] = translation.named(&root.at("providers"), providers::translate);
        let providers = tree["providers"].clone();
        tree["clusters"] = translation.named(&root.at("clusters"), |translation, name, entry| {
            cluster::translate(translation, name, entry, &providers)
        });
    } else {
        root.at("kind").mistake("this is not an orbiter.caos.ch/Orb", "name the orbiter.yml of an ORBOS repository");
    }
    for field in root.unread(|field| advice(field).is_some()) {
        translation.note(&field, format!("not carried over; {}", advice(&field).unwrap_or("Orbiter has no such key")));
    }
    let mistakes = tracker.mistakes.take();
    ensure!(mistakes.is_empty(), CommandError::InvalidTree(mistakes));
    Ok((tree, translation))
}
