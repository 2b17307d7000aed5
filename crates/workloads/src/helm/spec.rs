//! The keys of a HelmRelease, and the chart and values that they lead to.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use orbiter_engine::duration::HumanDuration;
use orbiter_engine::mistake::Mistake;
use orbiter_engine::moment::Moment;
use orbiter_engine::secret::{Content, Secret, SecretRef};
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{self, At, ScalarOr, YamlNode, YamlValue as Yaml};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::schema;
use crate::blueprint::{Chart, Generator, HelmRelease, RemoteChart};
use crate::common::{DnsLabel, content, own_name, workload_spec};
use crate::declared::{Workload, workload};
use crate::object::read;

const LONGEST_NAME: usize = 53;

workload_spec! {
    #[schemars(rename = "HelmReleaseSpec")]
    pub struct Spec {
        /// The path of a chart's folder or archive, or where to fetch one.
        pub chart: At<ScalarOr<String, ChartSpec>>,
        /// Default: the workload's name. A release of this name that exists already is taken over, and rolled back when it leaves the tree.
        pub release_name: Option<DnsLabel>,
        /// Paths of values files, or secrets that each hold one. Later ones win.
        #[serde(default)]
        pub values_files: Vec<ScalarOr<At<String>, SecretRef>>,
        /// These win over the files. Any value may be `{secret: NAME}`.
        pub values: Option<YamlNode>,
        /// How long a hook may run, and how long an upgrade has to become ready. Default: 5m.
        pub timeout: Option<HumanDuration>,
        /// From this time on, a failed revision is tried once more.
        pub retry_after: Option<Moment>,
        /// It is the cluster's pod network: it goes first, and only `destroy: true` uninstalls it.
        #[serde(default)]
        pub network: bool,
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ChartSpec {
    /// A chart repository (`https://...`) or an OCI registry with the chart's parent path (`oci://...`).
    pub repository: At<String>,
    /// The chart's name.
    pub name: At<String>,
    /// An exact version.
    pub version: At<String>,
    /// Talk to an OCI registry without TLS.
    #[serde(default)]
    pub plain_http: bool,
    /// For a repository or registry that asks for one.
    pub login: Option<RepositoryLogin>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "Login")]
pub struct RepositoryLogin {
    /// The user's name.
    pub username: String,
    /// The password or token.
    pub password: SecretRef,
}

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<Workload>> {
    let spec: Spec = adapt.spec()?;
    let mut blueprint = spec.blueprint(adapt);
    let (values, secret_texts) = values(adapt, &spec);
    let name = own_name(adapt, spec.release_name.as_ref(), "releaseName");
    if name.as_ref().is_some_and(|name| name.len() > LONGEST_NAME) {
        let message = format!("Helm allows a release's name {LONGEST_NAME} characters");
        adapt.mistake(&adapt.place(), message, "set a shorter `releaseName`");
    }
    let (summary, chart) = match &spec.chart.value {
        ScalarOr::Scalar(path) => {
            (format!("chart {path}"), local_chart(adapt, &At { value: path.clone(), place: spec.chart.place.clone() })?)
        }
        ScalarOr::Full(chart) => (format!("chart {} {}", chart.name, chart.version), remote_chart(adapt, chart)?),
    };
    let timeout = spec.timeout.map_or(Duration::from_mins(5), |span| span.0);
    let release = HelmRelease {
        name: name?,
        chart,
        values,
        secret_texts,
        timeout,
        retry_after: spec.retry_after.map(|moment| moment.0),
    };
    blueprint.network = spec.network;
    blueprint.generator = Some(Generator::Helm(Arc::new(release)));
    Some(workload(summary, blueprint))
}

fn local_chart(adapt: &mut Adapt<'_>, named: &At<String>) -> Option<Chart> {
    if named.contains("://") {
        let suggestion = "write {repository: URL, name: NAME, version: X.Y.Z}";
        adapt.mistake(&named.place, "a chart from elsewhere needs three keys", suggestion);
        return None;
    }
    if named.ends_with(".tgz") || named.ends_with(".tar.gz") {
        let archive = adapt.read(named)?.1;
        check(adapt, named, "chart.tgz", &archive);
        return Some(Chart::Archive(archive.into()));
    }
    let folder = adapt.resolve(named)?;
    let mut files = BTreeMap::new();
    for file in adapt.found(&named.place, adapt.files().list(&folder))? {
        let bytes = adapt.found(&named.place, adapt.files().read(&file))?;
        files.extend(file.below(&folder).map(|name| (name.to_owned(), bytes)));
    }
    files.iter().for_each(|(name, bytes)| check(adapt, named, name, bytes));
    if !files.contains_key("Chart.yaml") {
        adapt.mistake(&named.place, format!("{folder} has no Chart.yaml"), "name a chart's folder or its .tgz archive");
    }
    Some(Chart::Folder(Arc::new(files)))
}

fn check(adapt: &mut Adapt<'_>, chart: &At<String>, name: &str, bytes: &[u8]) {
    if let Err(error) = schema::check(name, bytes) {
        adapt.report(Mistake::from_error(&chart.place, error));
    }
}

fn remote_chart(adapt: &mut Adapt<'_>, spec: &ChartSpec) -> Option<Chart> {
    let ChartSpec { repository, name, version, plain_http, login } = spec;
    match repository.split_once("://") {
        Some((_, rest)) if rest.split('/').next().is_some_and(|host| host.contains('@')) => {
            adapt.mistake(&repository.place, "the URL holds credentials", "move them to `login`");
        }
        Some(("http" | "https", rest)) if !rest.is_empty() && *plain_http => {
            adapt.mistake(&repository.place, "`plainHttp` is for oci:// only", "remove it");
        }
        Some(("http" | "https" | "oci", rest)) if !rest.is_empty() => {}
        _ => adapt.mistake(&repository.place, "not a repository's URL", "start it with https:// or oci://"),
    }
    let is_word = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._+".contains(&b))
    };
    if !is_word(name) {
        adapt.mistake(&name.place, "not a chart's name", "give the name alone, and any path in `repository`");
    }
    let numbers: Vec<_> =
        version.trim_start_matches('v').split(['-', '+']).next().unwrap_or_default().split('.').collect();
    if !is_word(version) || numbers.len() != 3 || numbers.iter().any(|number| number.parse::<u64>().is_err()) {
        let suggestion = "write one such as 1.4.2, so that a commit means one chart";
        adapt.mistake(&version.place, "not an exact version", suggestion);
    }
    let login = match login {
        Some(login) => Some((login.username.clone(), adapt.secret(&login.password)?.decoded())),
        None => None,
    };
    let [repository, name, version] = [repository.trim_end_matches('/'), name, version].map(str::to_owned);
    Some(Chart::Remote(RemoteChart {
        repository,
        name,
        version,
        plain_http: *plain_http,
        login,
        egress: adapt.bastion_egress(),
    }))
}

fn values(adapt: &mut Adapt<'_>, spec: &Spec) -> (Content, Vec<Secret>) {
    let (mut merged, mut is_secret, mut mistakes) = (json!({}), false, Vec::new());
    let (mut layers, mut secret_texts) = (Vec::new(), Vec::new());
    for source in &spec.values_files {
        let (name, content) = match source {
            ScalarOr::Scalar(path) => (path.value.clone(), content(adapt, path)),
            ScalarOr::Full(it) => (format!("secret {}", it.secret), adapt.secret(it).map(Content::Secret)),
        };
        is_secret |= content.as_ref().is_some_and(Content::is_secret);
        // Offline, a secret is a placeholder that holds no YAML.
        if adapt.is_offline() && matches!(source, ScalarOr::Full(_)) {
            continue;
        }
        let Some(root) = content.and_then(|it| yaml::parse_as_kubernetes(&name, it.expose(), &mut mistakes)) else {
            continue;
        };
        if matches!(source, ScalarOr::Full(_)) {
            let texts = read::texts(&root).into_iter().filter_map(YamlNode::text);
            secret_texts.extend(texts.filter(|text| !matches!(*text, "true" | "false")).map(Secret::new));
        }
        layers.push((read::json(&root, &mut mistakes), root.place));
    }
    if let Some(inline) = &spec.values {
        let opened = open_secrets(adapt, inline, &mut is_secret);
        layers.push((read::json(&opened, &mut mistakes), opened.place));
    }
    for (layer, place) in layers {
        match layer {
            Value::Object(_) => merge(&mut merged, layer),
            Value::Null => {}
            _ => adapt.mistake(&place, "values must be a map", "write `key: value` pairs"),
        }
    }
    mistakes.into_iter().for_each(|mistake| adapt.report(mistake));
    let text = yaml::escaped_json(&merged);
    (if is_secret { Content::Secret(Secret::derived(text)) } else { Content::plain(text) }, secret_texts)
}

/// Puts each secret's text in the place of its `{secret: NAME}`.
fn open_secrets(adapt: &mut Adapt<'_>, values: &YamlNode, found: &mut bool) -> YamlNode {
    let value = match &values.value {
        Yaml::Map(entries) if entries.len() == 1 && values.get("secret").is_some_and(|name| name.text().is_some()) => {
            *found = true;
            let secret = adapt.decode(values).and_then(|reference| adapt.secret(&reference));
            let text = secret.as_ref().map_or(Ok(""), Secret::expose_text).unwrap_or_else(|error| {
                adapt.mistake(&values.place, error.to_string(), "store it in base64, or put it under `secrets`");
                ""
            });
            Yaml::Scalar { text: text.into(), plain: false }
        }
        Yaml::Map(entries) => {
            Yaml::Map(entries.iter().map(|(key, it)| (key.clone(), open_secrets(adapt, it, found))).collect())
        }
        Yaml::List(items) => Yaml::List(items.iter().map(|item| open_secrets(adapt, item, found)).collect()),
        scalar => scalar.clone(),
    };
    YamlNode { place: values.place.clone(), value }
}

/// Merges as Helm does: maps by key, and all else as a whole. A null stays, to remove the default of the chart.
pub fn merge(base: &mut Value, layer: Value) {
    match (base, layer) {
        (Value::Object(base), Value::Object(layer)) => {
            layer.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value));
        }
        (base, layer) => *base = layer,
    }
}
