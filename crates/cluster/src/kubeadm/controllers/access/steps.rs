//! Plans one step for each person or group whose objects differ, so that a grant that fails delays no revocation.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{Action, Plan};
use orbiter_kube::{ApiConnection, Json};
use serde_json::json;

use super::admission::{AccessWait, AdmittedGrant, AdmittedGrants, target_of};
use super::objects::{AccessObject, ObservedAccess, namespaces};
use crate::kubeadm::config::access::{GROUP, NAMESPACE};
use crate::kubeadm::controllers::{MANAGER, address};

#[derive(Default)]
struct SubjectEdits {
    delete: Vec<AccessObject>,
    create: Vec<AccessObject>,
}

pub fn plan(
    admitted: &AdmittedGrants,
    observed: &ObservedAccess,
    connection: &ApiConnection,
    cluster: &TreePath,
    plan: &mut Plan,
) {
    let mut wanted = Vec::new();
    for (subject, grant) in admitted {
        let (objects, waits) = objects_of(subject, grant, observed);
        waits.iter().for_each(|reason| plan.wait(cluster, target_of(subject), reason));
        wanted.extend(objects);
    }
    let keys = |objects: &[AccessObject]| objects.iter().map(AccessObject::key).collect::<BTreeSet<_>>();
    let (wanted_keys, observed_keys) = (keys(&wanted), keys(&observed.objects));
    let mut edits: BTreeMap<String, SubjectEdits> = BTreeMap::new();
    for object in observed.objects.iter().filter(|object| !wanted_keys.contains(&object.key())) {
        edits.entry(object.subject().to_owned()).or_default().delete.push(object.clone());
    }
    for object in wanted.into_iter().filter(|object| !observed_keys.contains(&object.key())) {
        edits.entry(object.subject().to_owned()).or_default().create.push(object);
    }
    for (subject, edits) in edits {
        let (actions, connection) = (edits.actions(), connection.clone());
        plan.step(cluster, target_of(&subject), actions, move |_| async move { edits.apply(&connection).await });
    }
}

/// The objects that can be made now, and why the others cannot.
fn objects_of(subject: &str, grant: &AdmittedGrant, observed: &ObservedAccess) -> (Vec<AccessObject>, Vec<AccessWait>) {
    let mut objects = Vec::from_iter((!subject.starts_with(GROUP)).then(|| AccessObject::account(subject, grant)));
    if !observed.roles.contains(&grant.role) {
        return (objects, vec![AccessWait::NoRole(grant.role.clone())]);
    }
    if grant.namespaces.is_none() {
        objects.push(AccessObject::binding(subject, grant, ""));
    }
    let mut waits = Vec::new();
    for namespace in grant.namespaces.iter().flatten() {
        let Some(uid) = observed.namespaces.get(namespace) else {
            waits.push(AccessWait::NoNamespace(namespace.clone()));
            continue;
        };
        // An object with an owner is no loss of its own, so deleting the namespace needs no `discard` for the binding.
        let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": namespace, "uid": uid});
        let mut binding = AccessObject::binding(subject, grant, namespace);
        binding.body["metadata"]["ownerReferences"] = json!([owner]);
        objects.push(binding);
    }
    (objects, waits)
}

impl SubjectEdits {
    fn actions(&self) -> Vec<Action> {
        let action = |object: &AccessObject, verb: &str, for_account: &str| {
            let (role, namespace) = (object.body["roleRef"]["name"].text(), &object.address.namespace);
            Action::safe(match namespace.as_str() {
                _ if object.is_account() => for_account.to_owned(),
                "" => format!("{verb} {role} in the whole cluster"),
                _ => format!("{verb} {role} in {namespace}"),
            })
        };
        let revoked = self.delete.iter().map(|object| action(object, "revoke", "revoke the issued kubeconfigs"));
        revoked.chain(self.create.iter().map(|object| action(object, "grant", "create the account"))).collect()
    }

    async fn apply(&self, connection: &ApiConnection) -> anyhow::Result<()> {
        for object in &self.delete {
            connection.delete(&object.address, object.body["metadata"]["uid"].as_str()).await?;
        }
        for object in &self.create {
            if object.is_account() {
                let body = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}});
                connection.apply(&address(namespaces(), "", NAMESPACE), MANAGER, &body).await?;
            }
            connection.apply(&object.address, MANAGER, &object.body).await?;
        }
        Ok(())
    }
}
