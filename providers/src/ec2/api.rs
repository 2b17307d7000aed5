//! AWS's query protocol: requests are signed forms, and replies are XML. The rest of the driver sees both as JSON.

use std::sync::Arc;
use std::time::SystemTime;

use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::StatusCode;
use serde_json::Value;

use super::auth::{AccessKeys, Keyring};
use crate::cloud::http::{CloudErrorKind, CloudHttp, CloudResult, RetryPolicy, garbled, paged};
use crate::cloud::{Credentials, Region};

const FORM: &str = "application/x-www-form-urlencoded; charset=utf-8";
/// Another zone may take the launch. Some have the status 500, although nothing was created. The last is for a type
/// that the zone lacks.
const ZONE_IS_FULL: [&str; 6] = [
    "InsufficientInstanceCapacity",
    "InsufficientVolumeCapacity",
    "InsufficientFreeAddressesInSubnet",
    "SpotMaxPriceTooLow",
    "UnfulfillableCapacity",
    "Unsupported",
];

type Headers = Vec<(String, String)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AwsService {
    Ec2,
    Balancing,
    /// Only a cloud controller makes these load balancers.
    ClassicBalancing,
}

pub struct Ec2Api {
    region: Arc<Region>,
    http: CloudHttp,
    keyring: Keyring,
}

impl Ec2Api {
    pub fn new(region: Arc<Region>, credentials: Credentials) -> Self {
        let http = CloudHttp::for_api(parse_error, &region);
        Self { keyring: Keyring::new(credentials, region.clone()), region, http }
    }

    pub async fn call(&self, service: AwsService, action: &str, parameters: &Value) -> CloudResult<Value> {
        let (name, version) = match service {
            AwsService::Ec2 => ("ec2", "2016-11-15"),
            AwsService::Balancing => ("elasticloadbalancing", "2015-12-01"),
            AwsService::ClassicBalancing => ("elasticloadbalancing", "2012-06-01"),
        };
        let mut pairs = vec![("Action".to_owned(), action.to_owned()), ("Version".to_owned(), version.to_owned())];
        flatten(service, "", parameters, &mut pairs);
        let form = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let region = &self.region.name;
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let default_url = || format!("https://{name}.{region}.{domain}/");
        let url = self.region.api_url.as_ref().map_or_else(default_url, |url| url.to_string());

        let creates = (action.starts_with("Create") && action != "CreateTags") || action.starts_with("Allocate");
        let is_idempotent = !creates || !parameters["ClientToken"].is_null();
        let policy = if is_idempotent { RetryPolicy::Idempotent } else { RetryPolicy::Never };
        let keys = self.keyring.get().await?;
        let request = |client: &reqwest::Client| {
            let request = client.post(&url).header("content-type", FORM).body(form.clone());
            let headers = sign_form(&keys, region, name, &url, &form)?;
            Ok(headers.into_iter().fold(request, |request, (name, value)| request.header(name, value)))
        };
        let (root, mut reply) = parse(&self.http.send(policy, request).await?).ok_or_else(|| garbled(action))?;
        if root != format!("{action}Response") {
            return Err(garbled(action));
        }
        Ok(reply.get_mut(format!("{action}Result")).map(Value::take).unwrap_or(reply))
    }

    /// The items of the list `field`, over all pages.
    pub async fn list(
        &self,
        service: AwsService,
        action: &str,
        parameters: Value,
        field: &str,
    ) -> CloudResult<Vec<Value>> {
        let (request_token, reply_token) =
            if service == AwsService::Ec2 { ("NextToken", "nextToken") } else { ("Marker", "NextMarker") };
        let parameters = &parameters;
        paged(|token| async move {
            let mut parameters = parameters.clone();
            parameters[request_token] = token.into();
            let page = self.call(service, action, &parameters).await?;
            Ok((items(&page[field]).to_vec(), page[reply_token].as_str().map(str::to_owned)))
        })
        .await
    }
}

/// The items of a list. An empty list is an empty XML element, which is parsed as text.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map(Vec::as_slice).unwrap_or_default()
}

/// The headers that sign a request.
fn sign_form(keys: &AccessKeys, region: &str, service: &str, url: &str, form: &str) -> anyhow::Result<Headers> {
    let session = keys.session.as_ref().map(|token| token.expose_text().map(str::to_owned)).transpose()?;
    let identity =
        aws_credential_types::Credentials::new(&keys.id, keys.secret.expose_text()?, session, None, "spec").into();
    let parameters = SigningParams::builder().identity(&identity).region(region).name(service);
    let parameters = parameters.time(SystemTime::now()).settings(SigningSettings::default()).build()?.into();
    let request =
        SignableRequest::new("POST", url, [("content-type", FORM)].into_iter(), SignableBody::Bytes(form.as_bytes()))?;
    let (instructions, _) = sign(request, &parameters)?.into_parts();
    Ok(instructions.headers().map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}

fn flatten(service: AwsService, name: &str, value: &Value, pairs: &mut Vec<(String, String)>) {
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            let start = if name.is_empty() { String::new() } else { format!("{name}.") };
            for (field, value) in fields {
                flatten(service, &format!("{start}{field}"), value, pairs);
            }
        }
        Value::Array(items) => {
            let start = if service == AwsService::Ec2 { name.to_owned() } else { format!("{name}.member") };
            for (index, item) in (1..).zip(items) {
                flatten(service, &format!("{start}.{index}"), item, pairs);
            }
        }
        Value::String(text) => pairs.push((name.to_owned(), text.clone())),
        other => pairs.push((name.to_owned(), other.to_string())),
    }
}

/// The name and the content of a document's root.
fn parse(text: &str) -> Option<(String, Value)> {
    fn read(node: roxmltree::Node<'_, '_>) -> Value {
        let children = || node.children().filter(roxmltree::Node::is_element);
        match children().next().map(|first| first.tag_name().name()) {
            None => node.text().unwrap_or_default().trim().into(),
            Some("item" | "member") => children().map(read).collect(),
            Some(_) => children().map(|child| (child.tag_name().name(), read(child))).collect(),
        }
    }
    let document = roxmltree::Document::parse(text.trim_start()).ok()?;
    Some((document.root_element().tag_name().name().to_owned(), read(document.root_element())))
}

fn parse_error(status: StatusCode, body: &str) -> Option<(CloudErrorKind, String)> {
    let (_, reply) = parse(body)?;
    let error = reply.get("Error").unwrap_or(&reply["Errors"]["Error"]);
    let code = error["Code"].as_str()?;
    let kind = match code {
        "RequestLimitExceeded" | "Throttling" | "ThrottlingException" => CloudErrorKind::Busy,
        // The interfaces of a load balancer outlast it by a minute or so.
        "DependencyViolation" | "ResourceInUse" => CloudErrorKind::Busy,
        "InvalidPermission.Duplicate" => CloudErrorKind::Duplicate,
        _ if ZONE_IS_FULL.contains(&code) => CloudErrorKind::NoCapacity,
        _ if code.ends_with("NotFound") || code == "Gateway.NotAttached" => CloudErrorKind::Missing,
        _ if status == StatusCode::NOT_FOUND => CloudErrorKind::Refused,
        _ => status.into(),
    };
    Some((kind, format!("AWS: {code}: {}", error["Message"].as_str().unwrap_or_default())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zones_lack_of_spot_capacity_is_told_from_the_accounts_quota() {
        let kind = |code: &str| {
            let body = format!("<Response><Errors><Error><Code>{code}</Code></Error></Errors></Response>");
            parse_error(StatusCode::BAD_REQUEST, &body).unwrap().0
        };
        assert_eq!(["SpotMaxPriceTooLow", "UnfulfillableCapacity"].map(kind), [CloudErrorKind::NoCapacity; 2]);
        assert_eq!(kind("MaxSpotInstanceCountExceeded"), CloudErrorKind::Refused);
    }

    #[test]
    fn a_rule_that_exists_is_told_from_other_refusals() {
        let body = "<Response><Errors><Error><Code>InvalidPermission.Duplicate</Code></Error></Errors></Response>";
        assert_eq!(parse_error(StatusCode::BAD_REQUEST, body).unwrap().0, CloudErrorKind::Duplicate);
    }
}
