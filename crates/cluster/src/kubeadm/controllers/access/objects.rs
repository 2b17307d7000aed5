//! The ServiceAccounts and bindings that carry `access`: as they should be, and as the API has them.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use orbiter_kube::{ApiConnection, Detail, Json, ObjectAddress, ServedResource};
use serde_json::{Value, json};

use super::admission::AdmittedGrant;
use crate::kubeadm::config::access::{AccessConfig, GROUP, NAMESPACE};
use crate::kubeadm::config::oidc::PREFIX;
use crate::kubeadm::controllers::{MANAGER, address, resource};
use crate::kubeadm::digest::short_digest;

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
const RBAC: &str = "rbac.authorization.k8s.io/v1";
/// The label of the objects that Orbiter made, and the annotation that says for whom.
const MARK: &str = "orbiter/access";

/// A ServiceAccount, a RoleBinding or a ClusterRoleBinding.
#[derive(Clone, Debug)]
pub struct AccessObject {
    pub address: ObjectAddress,
    pub body: Value,
}

impl AccessObject {
    pub fn account(person: &str, grant: &AdmittedGrant) -> Self {
        let body = json!({"apiVersion": "v1", "kind": "ServiceAccount", "automountServiceAccountToken": false});
        Self::marked(address(accounts(), NAMESPACE, &grant.account_of(person)), person, body)
    }

    /// `namespace` is empty for the whole cluster.
    pub fn binding(subject: &str, grant: &AdmittedGrant, namespace: &str) -> Self {
        let bound = match subject.strip_prefix(GROUP) {
            Some(group) => json!({"apiGroup": RBAC_GROUP, "kind": "Group", "name": format!("{PREFIX}{group}")}),
            None => json!({"kind": "ServiceAccount", "namespace": NAMESPACE, "name": grant.account_of(subject)}),
        };
        let role = json!({"apiGroup": RBAC_GROUP, "kind": "ClusterRole", "name": grant.role});
        let kind = if namespace.is_empty() { "ClusterRoleBinding" } else { "RoleBinding" };
        // A binding's role cannot change, and a group's name may hold what an object's name may not.
        let readable: String = subject.chars().filter(char::is_ascii_alphanumeric).take(40).collect();
        let name = format!("orbiter:{readable}:{}", short_digest(&format!("{subject}\n{}", grant.role)));
        let body = json!({"apiVersion": RBAC, "kind": kind, "roleRef": role, "subjects": [bound]});
        Self::marked(address(bindings(!namespace.is_empty()), namespace, &name), subject, body)
    }

    fn marked(address: ObjectAddress, subject: &str, mut body: Value) -> Self {
        body["metadata"] = json!({"name": address.name, "labels": {MARK: "true"}, "annotations": {MARK: subject}});
        Self { address, body }
    }

    /// The person or group that the object was made for.
    pub fn subject(&self) -> &str {
        self.body.annotation(MARK).unwrap_or(&self.address.name)
    }

    pub fn is_account(&self) -> bool {
        self.address.resource == accounts()
    }

    /// Two objects with the same key give the same rights.
    pub fn key(&self) -> String {
        let Self { address, body } = self;
        let subjects = body["subjects"].items().iter().map(|it| [&it["kind"], &it["namespace"], &it["name"]]);
        let rights = (&body["roleRef"]["kind"], &body["roleRef"]["name"], subjects.collect::<Vec<_>>());
        json!([address.resource.plural, address.namespace, address.name, rights]).to_string()
    }
}

pub(super) fn accounts() -> ServedResource {
    ServedResource::core("serviceaccounts")
}

pub(super) fn namespaces() -> ServedResource {
    resource("v1", "namespaces", false)
}

fn bindings(namespaced: bool) -> ServedResource {
    resource(RBAC, if namespaced { "rolebindings" } else { "clusterrolebindings" }, namespaced)
}

#[derive(Clone, Default)]
pub struct ObservedAccess {
    /// The bindings come first, so that they are also deleted first.
    pub objects: Vec<AccessObject>,
    /// Those of the spec's roles that exist.
    pub roles: BTreeSet<String>,
    /// The UID of each namespace that is not being deleted.
    pub namespaces: BTreeMap<String, String>,
}

impl ObservedAccess {
    pub async fn read(connection: &ApiConnection, config: &AccessConfig) -> anyhow::Result<Self> {
        let wanted: BTreeSet<_> = config.grants.values().map(|grant| &grant.role).collect();
        let roles: Vec<_> =
            wanted.into_iter().map(|it| address(resource(RBAC, "clusterroles", false), "", it)).collect();
        let roles: Vec<_> = roles.iter().map(|role| connection.get(role)).collect();
        let kind = namespaces();
        let (objects, roles, namespaces) = tokio::try_join!(
            marked_objects(connection),
            try_join_all(roles),
            connection.list(&kind, "", "", Detail::Metadata)
        )?;
        let field = |object: &Value, key: &str| object["metadata"][key].text().to_owned();
        let namespaces = namespaces.iter().filter(|it| it["metadata"]["deletionTimestamp"].is_null());
        Ok(Self {
            objects,
            roles: roles.iter().flatten().map(|role| field(role, "name")).collect(),
            namespaces: namespaces.map(|it| (field(it, "name"), field(it, "uid"))).collect(),
        })
    }
}

async fn marked_objects(connection: &ApiConnection) -> anyhow::Result<Vec<AccessObject>> {
    let (of_cluster, of_namespaces, accounts) = tokio::try_join!(
        list_marked(connection, bindings(false), ""),
        list_marked(connection, bindings(true), ""),
        list_marked(connection, accounts(), NAMESPACE)
    )?;
    Ok([of_cluster, of_namespaces, accounts].concat())
}

async fn list_marked(
    connection: &ApiConnection,
    resource: ServedResource,
    namespace: &str,
) -> anyhow::Result<Vec<AccessObject>> {
    let listed = connection.list(&resource, namespace, MARK, Detail::Whole).await?;
    let object = |body: Value| {
        let address = address(resource.clone(), body["metadata"]["namespace"].text(), body["metadata"]["name"].text());
        AccessObject { address, body }
    };
    Ok(listed.into_iter().map(object).collect())
}

pub async fn unmark(connection: &ApiConnection) -> anyhow::Result<()> {
    for object in marked_objects(connection).await? {
        connection.patch(&object.address, MANAGER, &json!({"metadata": {"labels": {MARK: null}}})).await?;
    }
    Ok(())
}
