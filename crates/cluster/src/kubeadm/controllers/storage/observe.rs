//! Reads the StorageClasses, the claims that wait for a folder, and the volumes whose claims are gone.

use std::sync::Arc;

use orbiter_kube::{ApiConnection, Detail, Json, ServedResource, WatchedList};
use serde_json::Value;
use tokio::sync::Notify;

use super::{CLASS, IS_DEFAULT, NODE, PROVISIONER, SELECTED_NODE};
use crate::kubeadm::controllers::resource;
use crate::kubeadm::observe::api::STORAGE_LABEL;

#[derive(Clone, Debug, Default)]
pub struct ObservedStorage {
    pub classes: Vec<StorageClass>,
    pub claims: Vec<PendingClaim>,
    pub volumes: Vec<LocalVolume>,
    /// A volume without a class. It is looked for only while Orbiter's class may become the default.
    pub classless_volume: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StorageClass {
    pub name: String,
    pub is_default: bool,
    /// Orbiter made the class. Others may make more with its provisioner.
    pub is_ours: bool,
    pub has_our_provisioner: bool,
}

/// A claim of our provisioner for which the scheduler has picked a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PendingClaim {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub node: String,
    pub spec: Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalVolume {
    pub name: String,
    pub uid: String,
    pub node: String,
    /// `NAMESPACE/NAME`.
    pub claim: String,
    pub is_released: bool,
}

pub(super) fn classes() -> ServedResource {
    resource("storage.k8s.io/v1", "storageclasses", false)
}

pub(super) fn volumes() -> ServedResource {
    resource("v1", "persistentvolumes", false)
}

pub(super) fn claims() -> ServedResource {
    ServedResource::core("persistentvolumeclaims")
}

pub struct StorageWatches {
    classes: WatchedList<StorageClass>,
    claims: WatchedList<PendingClaim>,
    volumes: WatchedList<LocalVolume>,
}

impl StorageWatches {
    pub fn new(changed: &Arc<Notify>) -> Self {
        Self {
            classes: WatchedList::new(&classes(), "", StorageClass::of, changed),
            claims: WatchedList::new(&claims(), "", PendingClaim::of, changed),
            volumes: WatchedList::new(&volumes(), &format!("labelSelector={STORAGE_LABEL}"), LocalVolume::of, changed),
        }
    }

    pub async fn read(&self, connection: &ApiConnection, wants_class: bool) -> anyhow::Result<ObservedStorage> {
        let (classes, own) = tokio::try_join!(self.classes.read(connection), self.volumes.read(connection))?;
        let mut observed = ObservedStorage { volumes: own, ..ObservedStorage::default() };
        if classes.iter().any(|class| class.has_our_provisioner) {
            observed.claims = self.claims.read(connection).await?;
        }
        let has_class = wants_class || classes.iter().any(|class| class.is_ours);
        if has_class && !classes.iter().any(|class| class.is_default) {
            let all = connection.list(&volumes(), "", "", Detail::Whole).await?;
            let classless = all.iter().find(|volume| volume["spec"]["storageClassName"].text().is_empty());
            observed.classless_volume = classless.map(|volume| metadata(volume, "name"));
        }
        Ok(ObservedStorage { classes, ..observed })
    }
}

fn metadata(object: &Value, key: &str) -> String {
    object["metadata"][key].text().to_owned()
}

impl StorageClass {
    pub(super) fn of(class: &Value) -> Option<Self> {
        let (name, flags) = (metadata(class, "name"), [IS_DEFAULT, "storageclass.beta.kubernetes.io/is-default-class"]);
        Some(Self {
            is_default: flags.iter().any(|flag| class.annotation(flag) == Some("true")),
            is_ours: name == CLASS && class.label(STORAGE_LABEL).is_some(),
            has_our_provisioner: class["provisioner"] == PROVISIONER,
            name,
        })
    }
}

impl PendingClaim {
    fn of(claim: &Value) -> Option<Self> {
        let node = claim.annotation(SELECTED_NODE)?.to_owned();
        let is_pending = claim.annotation("volume.kubernetes.io/storage-provisioner") == Some(PROVISIONER)
            && claim["spec"]["volumeName"].text().is_empty()
            && claim["metadata"]["deletionTimestamp"].is_null();
        let [namespace, name, uid] = ["namespace", "name", "uid"].map(|key| metadata(claim, key));
        is_pending.then(|| Self { namespace, name, uid, node, spec: claim["spec"].clone() })
    }

    pub fn volume_name(&self) -> String {
        format!("pvc-{}", self.uid)
    }

    /// What the claim asks for that a folder cannot give.
    pub fn unsupported(&self) -> Option<&'static str> {
        let spec = &self.spec;
        let is_of_one_node = |mode: &Value| mode.text().starts_with("ReadWriteOnce");
        let causes = [
            (spec["volumeMode"] == "Block", "a block device"),
            (!spec["accessModes"].items().iter().all(is_of_one_node), "access from several nodes"),
            (!spec["dataSource"].is_null() || !spec["dataSourceRef"].is_null(), "a copy of other data"),
            (!spec["selector"].is_null(), "a volume with certain labels"),
        ];
        causes.into_iter().find(|(applies, _)| *applies).map(|(_, what)| what)
    }
}

impl LocalVolume {
    pub(super) fn of(volume: &Value) -> Option<Self> {
        let claim = &volume["spec"]["claimRef"];
        Some(Self {
            name: metadata(volume, "name"),
            uid: metadata(volume, "uid"),
            node: volume.annotation(NODE)?.to_owned(),
            claim: format!("{}/{}", claim["namespace"].text(), claim["name"].text()),
            // The phase follows a moment after someone has cleared the claim's UID in order to use the volume again.
            is_released: volume["status"]["phase"] == "Released" && !claim["uid"].text().is_empty(),
        })
    }
}
