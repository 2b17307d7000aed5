//! Turns the decisions about storage into steps.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use orbiter_engine::disruption::Disruption;
use orbiter_engine::names::Name;
use orbiter_engine::plan::{Action, Impact, Loss, Plan};
use orbiter_engine::shell::{Shell, ShellCommand};
use orbiter_kube::ApiConnection;
use serde_json::{Value, json};

use super::decide::{StorageTask, decide, discard_entry, storage_target};
use super::observe::{LocalVolume, ObservedStorage, PendingClaim, StorageClass, claims, classes, volumes};
use super::{CLASS, FOLDER, IS_DEFAULT, NODE, PROVISIONER, SELECTED_NODE};
use crate::kubeadm::controllers::{MANAGER, address};
use crate::kubeadm::observe::RoundContext;
use crate::kubeadm::observe::api::STORAGE_LABEL;
use crate::kubeadm::state::ClusterState;

const DELETION_TIMEOUT: Duration = Duration::from_mins(30);

pub fn plan(
    round: &RoundContext<'_>,
    state: &ClusterState,
    observed: &ObservedStorage,
    connection: &ApiConnection,
    plan: &mut Plan,
) {
    let (config, path) = (&round.config.controllers.storage, &round.config.path);
    let decisions = decide(config, config.wants_class(round), state, observed);
    decisions.waiting.into_iter().for_each(|(target, reason)| plan.wait(path, target, &reason));
    decisions.notices.into_iter().for_each(|text| plan.notice(path, storage_target(), text));
    let shell_of = |machine: &Name| round.fleet.hosts.get(machine).map(|host| host.shell.clone());
    for (target, task) in decisions.tasks {
        let shell = task.machine().and_then(shell_of);
        let (action, connection) = (task.action(), connection.clone());
        plan.step(path, target, [action], move |_| async move { task.run(&connection, shell).await });
    }
}

impl StorageTask {
    fn machine(&self) -> Option<&Name> {
        match self {
            Self::Provision { machine, .. } => Some(machine),
            Self::Delete { machine, .. } => machine.as_ref(),
            Self::SetClass { .. } | Self::DeleteClass | Self::Reschedule(_) => None,
        }
    }

    fn action(&self) -> Action {
        match self {
            Self::SetClass { is_default: true } => Action::safe(format!("offer {CLASS} as the default StorageClass")),
            Self::SetClass { is_default: false } => Action::safe(format!("offer {CLASS}, but not as the default")),
            Self::DeleteClass => Action::safe(format!("delete the StorageClass {CLASS}, and keep its volumes")),
            Self::Provision { machine, .. } => Action::safe(format!("make a volume on {machine}")),
            Self::Reschedule(claim) => Action::safe(format!("ask for another node, as {} is gone", claim.node)),
            Self::Delete { volume, machine } => {
                let text = match machine {
                    Some(machine) => format!("delete the data of {} on {machine}", volume.claim),
                    None => format!("forget the volume of {}, whose node {} is gone", volume.claim, volume.node),
                };
                let loss = Loss { name: discard_entry(volume), id: volume.uid.clone() };
                Action::new(Impact::Destructive, text).disrupting(Disruption::None).losing([loss])
            }
        }
    }

    async fn run(self, connection: &ApiConnection, shell: Option<Arc<dyn Shell>>) -> anyhow::Result<()> {
        match self {
            Self::SetClass { is_default } => {
                connection.apply(&address(classes(), "", CLASS), MANAGER, &class(is_default)).await.map(drop)
            }
            Self::DeleteClass => delete_class(connection).await,
            Self::Provision { claim, hostname, .. } => {
                let (shell, name) = (shell.context("the machine is not listed")?, claim.volume_name());
                shell.run(on_folder(include_str!("create.sh"), &name)?).await.context("cannot make the folder")?;
                connection.apply(&address(volumes(), "", &name), MANAGER, &volume(&claim, &hostname)).await.map(drop)
            }
            Self::Reschedule(claim) => {
                let patch = json!({"metadata": {"uid": claim.uid, "annotations": {SELECTED_NODE: null}}});
                connection.patch(&address(claims(), &claim.namespace, &claim.name), MANAGER, &patch).await
            }
            Self::Delete { volume, .. } => delete_volume(connection, &volume, shell).await,
        }
    }
}

fn class(is_default: bool) -> Value {
    json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {
            "name": CLASS,
            "labels": {STORAGE_LABEL: "local"},
            "annotations": {IS_DEFAULT: is_default.to_string()},
        },
        "provisioner": PROVISIONER,
        "reclaimPolicy": "Retain",
        "volumeBindingMode": "WaitForFirstConsumer",
    })
}

/// The volume is `local` and not `hostPath`, so the kubelet applies `fsGroup`, and refuses it if the folder is gone.
fn volume(claim: &PendingClaim, hostname: &str) -> Value {
    let name = claim.volume_name();
    let on_node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [hostname]});
    let annotations = json!({NODE: claim.node, "pv.kubernetes.io/provisioned-by": PROVISIONER});
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name, "labels": {STORAGE_LABEL: "local"}, "annotations": annotations},
        "spec": {
            "storageClassName": claim.spec["storageClassName"],
            "accessModes": claim.spec["accessModes"],
            "capacity": {"storage": claim.spec["resources"]["requests"]["storage"]},
            "persistentVolumeReclaimPolicy": "Retain",
            "local": {"path": format!("{FOLDER}/{name}")},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
            "claimRef": {
                "apiVersion": "v1", "kind": "PersistentVolumeClaim",
                "namespace": claim.namespace, "name": claim.name, "uid": claim.uid,
            },
        },
    })
}

/// The folder follows from the volume's name, and never from the path that the object holds.
fn on_folder(script: &str, volume: &str) -> anyhow::Result<ShellCommand> {
    let is_uid = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    ensure!(volume.strip_prefix("pvc-").is_some_and(is_uid), "Orbiter did not make {volume}; delete it by hand");
    Ok(ShellCommand::new(script).var("volumes", FOLDER).var("name", volume))
}

/// The object goes last, so that a deletion which is cut short is planned again.
async fn delete_volume(
    connection: &ApiConnection,
    volume: &LocalVolume,
    shell: Option<Arc<dyn Shell>>,
) -> anyhow::Result<()> {
    let object = address(volumes(), "", &volume.name);
    let Some(live) = connection.get(&object).await? else { return Ok(()) };
    if LocalVolume::of(&live).as_ref() != Some(volume) {
        // The volume has been given to a claim again since the plan was made.
        return Ok(());
    }
    if let Some(shell) = shell {
        let command = on_folder(include_str!("delete.sh"), &volume.name)?.timeout(DELETION_TIMEOUT);
        shell.run(command).await.context("cannot delete the folder")?;
    }
    connection.delete(&object, Some(&volume.uid)).await
}

pub async fn delete_class(connection: &ApiConnection) -> anyhow::Result<()> {
    let object = address(classes(), "", CLASS);
    let live = connection.get(&object).await?.filter(|live| StorageClass::of(live).is_some_and(|class| class.is_ours));
    let Some(live) = live else { return Ok(()) };
    connection.delete(&object, live["metadata"]["uid"].as_str()).await
}
