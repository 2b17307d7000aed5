//! Reading and writing objects of any kind as JSON.

use http::{Method, Request};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::client::JSON;
use crate::{ApiConnection, ServedResource, explain};

const MERGE_PATCH: (&str, &str) = ("content-type", "application/merge-patch+json");
const APPLY_PATCH: (&str, &str) = ("content-type", "application/apply-patch+yaml");
const PAGE: usize = 1000;
/// No object has this resourceVersion, and an apply that creates one ignores it. So it means "only if absent".
const VERSION_OF_NO_OBJECT: &str = "1";
/// A controller that writes an object's status may come between our read and our write.
const MOST_CONFLICTS: usize = 20;

/// Where one object is. The namespace is empty for a kind that has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObjectAddress {
    pub resource: ServedResource,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Copy)]
pub enum Detail {
    Whole,
    Metadata,
}

#[derive(Deserialize)]
#[serde(bound = "T: DeserializeOwned")]
struct Page<T> {
    /// It may be null, but a reply without it is no list.
    #[serde(deserialize_with = "Option::deserialize")]
    items: Option<Vec<T>>,
    #[serde(default)]
    metadata: Value,
}

impl ObjectAddress {
    fn path(&self) -> String {
        format!("{}/{}", collection(&self.resource, &self.namespace), escape(&self.name))
    }
}

pub(crate) fn collection(resource: &ServedResource, namespace: &str) -> String {
    let root = if resource.api_version.contains('/') { "apis" } else { "api" };
    let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{}", escape(namespace)) };
    format!("/{root}/{}{scope}/{}", resource.api_version, resource.plural)
}

fn list_query(resource: &ServedResource, namespace: &str, selector: &str) -> String {
    format!("{}?labelSelector={}", collection(resource, namespace), escape(selector))
}

pub(crate) fn escape(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

/// `None` if the server refuses with this `reason`. The status code would not do: a proxy's 404, or one for a path that
/// is not served, does not prove that an object is absent.
fn unless(reason: &str, reply: kube::Result<Value>) -> anyhow::Result<Option<Value>> {
    match reply {
        Err(kube::Error::Api(status)) if status.reason == reason => Ok(None),
        reply => reply.map(Some).map_err(explain),
    }
}

fn unless_forbidden<T>(reply: kube::Result<T>) -> anyhow::Result<Option<T>> {
    match reply {
        Err(kube::Error::Api(status)) if status.code == 403 => Ok(None),
        reply => reply.map(Some).map_err(explain),
    }
}

impl ApiConnection {
    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        (header, media_type): (&str, &str),
        body: Option<&Value>,
    ) -> kube::Result<T> {
        let body = body.map(Value::to_string).unwrap_or_default().into_bytes();
        let request = Request::builder().method(method).uri(path).header(header, media_type).body(body);
        // `Client::request` is avoided because it logs a reply that it cannot parse.
        let reply = self.client().request_text(request.map_err(kube::Error::HttpError)?).await?;
        serde_json::from_str(&reply).map_err(kube::Error::SerdeError)
    }

    /// Lists all namespaces if `namespace` is empty, and all objects if the label `selector` is empty.
    pub async fn list(
        &self,
        resource: &ServedResource,
        namespace: &str,
        selector: &str,
        detail: Detail,
    ) -> anyhow::Result<Vec<Value>> {
        self.list_as(resource, namespace, selector, detail).await
    }

    /// Like `list`, for a caller that keeps the objects in a form of its own.
    pub async fn list_as<T: DeserializeOwned>(
        &self,
        resource: &ServedResource,
        namespace: &str,
        selector: &str,
        detail: Detail,
    ) -> anyhow::Result<Vec<T>> {
        let accept = match detail {
            Detail::Whole => JSON,
            Detail::Metadata => "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
        };
        Ok(self.list_pages(&list_query(resource, namespace, selector), accept).await.map_err(explain)?.0)
    }

    /// All objects of the kind in the namespace, or `None` if the account may not list them.
    pub async fn list_if_allowed(
        &self,
        resource: &ServedResource,
        namespace: &str,
    ) -> anyhow::Result<Option<Vec<Value>>> {
        let listed = self.list_pages(&list_query(resource, namespace, ""), JSON).await;
        Ok(unless_forbidden(listed)?.map(|(items, _)| items))
    }

    /// The items, and the resourceVersion of the list.
    pub(crate) async fn list_pages<T: DeserializeOwned>(
        &self,
        query: &str,
        accept: &str,
    ) -> kube::Result<(Vec<T>, String)> {
        let first = format!("{query}&limit={PAGE}");
        let (mut all, mut path) = (Vec::new(), first.clone());
        loop {
            let page: Page<T> = self.call(Method::GET, &path, ("accept", accept), None).await?;
            all.extend(page.items.into_iter().flatten());
            match page.metadata["continue"].as_str().filter(|token| !token.is_empty()) {
                Some(token) => path = format!("{first}&continue={}", escape(token)),
                None => return Ok((all, page.metadata["resourceVersion"].as_str().unwrap_or_default().to_owned())),
            }
        }
    }

    pub async fn get(&self, address: &ObjectAddress) -> anyhow::Result<Option<Value>> {
        unless("NotFound", self.call(Method::GET, &address.path(), ("accept", JSON), None).await)
    }

    /// Server-side apply. It takes fields over from other managers, and refuses unknown ones.
    ///
    /// The write holds only for the version that was read just before. So a request that is delayed past our lease, as
    /// when the bastion is suspended, cannot overwrite what the next holder has written.
    pub async fn apply(&self, address: &ObjectAddress, manager: &str, body: &Value) -> anyhow::Result<Value> {
        for _ in 0..MOST_CONFLICTS {
            let (observed, mut body) = (self.get(address).await?, body.clone());
            let observed = observed.unwrap_or_else(|| json!({"metadata": {"resourceVersion": VERSION_OF_NO_OBJECT}}));
            // Without the uid, an object that has been deleted since would be created again.
            if let Some(uid) = observed["metadata"].get("uid") {
                body["metadata"]["uid"] = uid.clone();
            }
            if let Some(applied) = self.apply_unchanged(address, manager, &observed, body).await? {
                return Ok(applied);
            }
        }
        anyhow::bail!("it changed {MOST_CONFLICTS} times while it was being applied; look for what keeps writing to it")
    }

    /// Like `apply`, but only on the version of the object that is in `observed`. `None` if it has changed since.
    pub async fn apply_unchanged(
        &self,
        address: &ObjectAddress,
        manager: &str,
        observed: &Value,
        mut body: Value,
    ) -> anyhow::Result<Option<Value>> {
        body["metadata"]["resourceVersion"] = observed["metadata"]["resourceVersion"].clone();
        let path = format!("{}?fieldManager={manager}&force=true&fieldValidation=Strict", address.path());
        unless("Conflict", self.call(Method::PATCH, &path, APPLY_PATCH, Some(&body)).await)
    }

    /// Why the server would refuse `apply`, by its schema, validation or admission. There is no answer if the namespace
    /// is missing, the account may not write, or the server or a webhook cannot be asked.
    pub async fn dry_run_refusal(&self, address: &ObjectAddress, manager: &str, body: &Value) -> Option<anyhow::Error> {
        let path = format!("{}?fieldManager={manager}&force=true&fieldValidation=Strict&dryRun=All", address.path());
        let error = self.call::<Value>(Method::PATCH, &path, APPLY_PATCH, Some(body)).await.err()?;
        let kube::Error::Api(status) = &error else { return None };
        // The server reports a field that its schema lacks with the status 500, and a webhook may choose any status.
        let is_refusal = status.reason == "Invalid"
            || ["failed to create typed patch object", "denied the request", "denied request", "strict decoding error"]
                .iter()
                .any(|words| status.message.contains(words));
        is_refusal.then(|| explain(error))
    }

    /// For an object that server-side apply refuses. It fails if the object exists.
    pub async fn create(&self, address: &ObjectAddress, manager: &str, body: &Value) -> anyhow::Result<()> {
        let collection = collection(&address.resource, &address.namespace);
        let path = format!("{collection}?fieldManager={manager}&fieldValidation=Strict");
        self.call::<Value>(Method::POST, &path, ("content-type", JSON), Some(body)).await.map(drop).map_err(explain)
    }

    /// A JSON merge patch, which never creates the object.
    pub async fn patch(&self, address: &ObjectAddress, manager: &str, patch: &Value) -> anyhow::Result<()> {
        let path = format!("{}?fieldManager={manager}", address.path());
        unless("NotFound", self.call(Method::PATCH, &path, MERGE_PATCH, Some(patch)).await).map(drop)
    }

    /// A merge patch, only on the version of the object that is in `observed`. False if it has changed since.
    pub async fn patch_unchanged(
        &self,
        address: &ObjectAddress,
        manager: &str,
        observed: &Value,
        mut patch: Value,
    ) -> anyhow::Result<bool> {
        patch["metadata"]["resourceVersion"] = observed["metadata"]["resourceVersion"].clone();
        let path = format!("{}?fieldManager={manager}&fieldValidation=Strict", address.path());
        Ok(unless("Conflict", self.call(Method::PATCH, &path, MERGE_PATCH, Some(&patch)).await)?.is_some())
    }

    /// A merge patch of the status, only on this version of the object. It does nothing if the object has changed since.
    pub async fn patch_status(
        &self,
        address: &ObjectAddress,
        manager: &str,
        version: &str,
        status: &Value,
    ) -> anyhow::Result<()> {
        let patch = json!({"metadata": {"resourceVersion": version}, "status": status});
        let path = format!("{}/status?fieldManager={manager}", address.path());
        match self.call(Method::PATCH, &path, MERGE_PATCH, Some(&patch)).await {
            Err(kube::Error::Api(status)) if status.reason == "Conflict" => Ok(()),
            reply => unless("NotFound", reply).map(drop),
        }
    }

    /// Returns the reply, or `None` if the object does not exist.
    pub async fn post_subresource(
        &self,
        address: &ObjectAddress,
        subresource: &str,
        body: &Value,
    ) -> anyhow::Result<Option<Value>> {
        let path = format!("{}/{subresource}", address.path());
        unless("NotFound", self.call(Method::POST, &path, ("content-type", JSON), Some(body)).await)
    }

    /// With a `uid`, another object of the same name is left alone. An object that is already gone is no error.
    pub async fn delete(&self, address: &ObjectAddress, uid: Option<&str>) -> anyhow::Result<()> {
        let options = json!({"propagationPolicy": "Background", "preconditions": {"uid": uid}});
        let reply = self.call(Method::DELETE, &address.path(), ("content-type", JSON), Some(&options)).await;
        unless("NotFound", reply).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_decides_what_is_forbidden() {
        let outcome = |code: u16, message: &str| {
            let status = serde_json::from_value(json!({"code": code, "message": message})).unwrap();
            unless_forbidden::<()>(Err(kube::Error::Api(status)))
        };
        assert!(outcome(403, "denied").unwrap().is_none());
        assert_eq!(outcome(500, "it is forbidden").unwrap_err().to_string(), "the API server says: it is forbidden");
    }
}
