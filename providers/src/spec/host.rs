//! `host`: what machines should have. Levels merge entry by entry; the narrowest wins, and `null` drops an entry.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use orbiter_engine::mistake::{Mistake, Place};
use orbiter_engine::model::{DesiredFile, DesiredHost, DesiredService, InheritedAttributes};
use orbiter_engine::names::Name;
use orbiter_engine::secret::{Content, SecretRef};
use orbiter_engine::shell::STATE_FOLDER;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany, ScalarOr, YamlNode, YamlValue};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;

use super::repository::{RepositoryFiles, RepositorySpec};
use super::scalars::{Account, FilePath, Login, Mode, Package, PackageVersion, SysctlKey, SysctlValue, Unit};
use super::user::UserSpec;

/// The version that pins nothing, for the map form of `packages`.
const ANY_VERSION: &str = "any";

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct HostSpec {
    /// A list of `name` or `name=version`, or a map of names to a version, `any` or `null`.
    packages: Option<PackagesSpec>,
    /// By absolute path.
    files: BTreeMap<At<FilePath>, Option<FileSpec>>,
    /// By systemd unit; `.service` may be left out.
    services: BTreeMap<At<Unit>, Option<ServiceSpec>>,
    /// Kernel settings, by name.
    sysctl: BTreeMap<At<SysctlKey>, Option<SysctlValue>>,
    /// Accounts and their SSH keys, by name.
    users: BTreeMap<At<Login>, Option<UserSpec>>,
    /// Sources of packages, by a name of your choice.
    repositories: BTreeMap<At<Name>, Option<RepositorySpec>>,
}

#[derive(Clone, Debug, Deserialize)]
struct PackagesSpec(YamlNode);

impl JsonSchema for PackagesSpec {
    fn schema_name() -> Cow<'static, str> {
        "Packages".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        ScalarOr::<Vec<String>, BTreeMap<String, Option<String>>>::json_schema(generator)
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct FileSpec {
    /// Text, or `{secret: NAME}`.
    content: Option<ScalarOr<String, SecretRef>>,
    /// A file of the repository, copied as it is.
    file: Option<At<String>>,
    /// A Jinja template in the repository, rendered with the Orb's `vars`.
    template: Option<At<String>>,
    /// In octal. Default: 0600 for a file with a secret, else that of the file that was there, else 0644.
    mode: Option<Mode>,
    /// Default: that of the file that was there, else root.
    owner: Option<Account>,
    /// Default: that of the file that was there, else root.
    group: Option<Account>,
    /// A command that must accept the new content before it is written. `%s` stands for a file that holds it.
    check: Option<At<String>>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct ServiceSpec {
    /// Whether it starts at boot. Default: as `running`.
    enabled: Option<bool>,
    /// Default: true.
    running: Option<bool>,
    /// Managed files whose change restarts it.
    #[serde(default)]
    restart_on: OneOrMany<At<String>>,
    /// Managed files whose change reloads it.
    #[serde(default)]
    reload_on: OneOrMany<At<String>>,
}

/// The `host` in force at one level. Machines that add nothing share their pool's.
#[derive(Clone, Default)]
pub struct HostLayer {
    desired: Arc<DesiredHost>,
    /// By service, the files in its `restartOn` and `reloadOn`.
    triggers: Arc<BTreeMap<String, Vec<At<String>>>>,
    /// The place of each file's entry, even if its source could not be read.
    files: Arc<BTreeMap<String, Place>>,
    /// `None` for a repository that could not be read.
    repositories: Arc<BTreeMap<String, Option<RepositoryFiles>>>,
}

impl HostLayer {
    /// Checks the merged entries, and returns the desired state of a machine for which this is the narrowest level.
    pub fn finish(&self, adapt: &mut Adapt<'_>) -> Arc<DesiredHost> {
        for trigger in self.triggers.values().flatten().filter(|path| !self.files.contains_key(&path.value)) {
            if adapt.is_whole() {
                let message = format!("{trigger} is not a managed file of every machine that has this service");
                adapt.mistake(&trigger.place, message, "add it under `files`, or take it off this list");
            }
        }
        for (path, place) in self.files.iter() {
            let mut folders = path.match_indices('/').map(|(end, _)| &path[..end]);
            if let Some(file) = folders.find(|folder| self.files.contains_key(*folder)) {
                adapt.mistake(place, format!("{file} is a managed file, so it holds no other"), "drop one of the two");
            }
        }
        let mut desired = self.desired.clone();
        for (path, file) in self.repositories.values().flatten().flatten() {
            if let Some(place) = self.files.get(path) {
                adapt.mistake(place, "an entry of `repositories` writes this file", "choose another path");
            }
            Arc::make_mut(&mut desired).files.insert(path.clone(), file.clone());
        }
        desired
    }
}

/// Reads each file and renders each template once, however many machines name it.
#[derive(Default)]
pub struct HostReader {
    files: BTreeMap<String, Option<Content>>,
    templates: BTreeMap<String, Option<Content>>,
}

impl HostReader {
    pub fn narrow(&mut self, adapt: &mut Adapt<'_>, inherited: &HostLayer, spec: Option<HostSpec>) -> HostLayer {
        let mut layer = inherited.clone();
        let Some(spec) = spec else { return layer };
        let desired = Arc::make_mut(&mut layer.desired);
        for (name, version) in spec.packages.map(|packages| read_packages(adapt, &packages.0)).unwrap_or_default() {
            merge(adapt, &mut desired.packages, name, version, "any");
        }
        for (path, file) in spec.files {
            let path = At { value: path.value.0, place: path.place };
            if let Some(read) = file.as_ref().and_then(|file| self.read_file(adapt, &path, file)) {
                desired.files.insert(path.value.clone(), read);
            } else if file.is_none() {
                desired.files.remove(&path.value);
            }
            let place = file.map(|_| path.place.clone());
            merge(adapt, Arc::make_mut(&mut layer.files), path, place, "{content: ...}");
        }
        let mut units = BTreeSet::new();
        for (unit, service) in spec.services {
            let unit = At { value: unit.0.strip_suffix(".service").unwrap_or(&unit.0).to_owned(), place: unit.place };
            if !units.insert(unit.value.clone()) {
                adapt.mistake(&unit.place, format!("{unit} is listed twice"), "keep one of the two");
            }
            let triggers = service.iter().flat_map(|service| service.restart_on.0.iter().chain(&service.reload_on.0));
            Arc::make_mut(&mut layer.triggers).insert(unit.value.clone(), triggers.cloned().collect());
            merge(adapt, &mut desired.services, unit, service.map(ServiceSpec::into_desired), "{}");
        }
        for (key, value) in spec.sysctl {
            let key = At { value: key.value.0, place: key.place };
            merge(adapt, &mut desired.sysctl, key, value.map(|value| value.0), "a value");
        }
        for (name, user) in spec.users {
            let name = At { value: name.value.0, place: name.place };
            merge(adapt, &mut desired.users, name, user.map(Into::into), "{}");
        }
        for (name, repository) in spec.repositories {
            let files = repository.map(|repository| repository.files(adapt, &name));
            let name = At { value: name.to_string(), place: name.place };
            merge(adapt, Arc::make_mut(&mut layer.repositories), name, files, "{apt: URL, key: FILE}");
        }
        layer
    }

    fn read_file(&mut self, adapt: &mut Adapt<'_>, path: &At<String>, spec: &FileSpec) -> Option<DesiredFile> {
        if std::path::Path::new(&path.value).starts_with(STATE_FOLDER) {
            adapt.mistake(&path.place, format!("{STATE_FOLDER} holds Orbiter's own marks"), "choose another path");
        }
        let content = match (&spec.content, &spec.file, &spec.template) {
            (Some(ScalarOr::Scalar(text)), None, None) => Content::plain(text),
            (Some(ScalarOr::Full(secret)), None, None) => Content::Secret(adapt.secret(secret)?),
            (None, Some(file), None) => {
                let read = || adapt.read(file).map(|(_, bytes)| Content::plain(bytes));
                self.files.entry(file.value.clone()).or_insert_with(read).clone()?
            }
            (None, None, Some(template)) => {
                self.templates.entry(template.value.clone()).or_insert_with(|| adapt.template(template)).clone()?
            }
            (None, None, None) if !adapt.is_whole() => return None,
            _ => {
                let suggestion = "give it one of `content`, `file` and `template`";
                adapt.mistake(&path.place, "a file needs exactly one source", suggestion);
                return None;
            }
        };
        let mut file = DesiredFile::new(content);
        file.mode = spec.mode.map_or(file.mode, |mode| mode.0);
        file.owner = spec.owner.clone().map_or(file.owner, |owner| owner.0);
        file.group = spec.group.clone().map_or(file.group, |group| group.0);
        let mode = spec.mode.is_none() && !file.content.is_secret();
        file.inherits = InheritedAttributes { mode, owner: spec.owner.is_none(), group: spec.group.is_none() };
        if let Some(check) = &spec.check {
            file.check = check_script(check);
            if file.check.is_none() {
                let suggestion = "put %s where the file's path goes, as in `nginx -t -c %s`";
                adapt.mistake(&check.place, "this check would not look at the new content", suggestion);
            }
        }
        Some(file)
    }
}

impl ServiceSpec {
    fn into_desired(self) -> DesiredService {
        let paths = |list: OneOrMany<At<String>>| list.0.into_iter().map(|path| path.value).collect();
        let mut service = DesiredService::default();
        service.running = self.running.unwrap_or(true);
        service.enabled = self.enabled.unwrap_or(service.running);
        (service.restart_on, service.reload_on) = (paths(self.restart_on), paths(self.reload_on));
        service
    }
}

/// Puts `$1` for each `%s`, so that the path is one word inside and outside of quotes. `None` if there is no `%s`.
fn check_script(command: &str) -> Option<String> {
    let (mut script, mut quote, mut chars) = (String::new(), None, command.chars().peekable());
    let mut has_path = false;
    while let Some(c) = chars.next() {
        if c == '%' && chars.next_if_eq(&'s').is_some() {
            has_path = true;
            script += match quote {
                None => r#""$1""#,
                Some('"') => "${1}",
                Some(_) => r#"'"$1"'"#,
            };
            continue;
        }
        script.push(c);
        match (quote, c) {
            (None | Some('"'), '\\') => script.extend(chars.next()),
            (None, '"' | '\'') => quote = Some(c),
            (Some(open), _) if open == c => quote = None,
            _ => {}
        }
    }
    has_path.then_some(script)
}

/// Sets or drops one entry. A `null` that drops nothing is a misspelling, or a value that was forgotten.
fn merge<T>(adapt: &mut Adapt<'_>, entries: &mut BTreeMap<String, T>, key: At<String>, entry: Option<T>, hint: &str) {
    match entry {
        Some(entry) => drop(entries.insert(key.value, entry)),
        None if entries.remove(&key.value).is_none() && adapt.is_whole() => {
            let message = format!("an empty value drops an inherited entry, and there is no {key} to drop");
            adapt.mistake(&key.place, message, format!("remove the line, or write {hint} to have it managed"));
        }
        None => {}
    }
}

/// Returns each package with its pinned version, if any. An outer `None` drops an inherited package.
fn read_packages(adapt: &mut Adapt<'_>, node: &YamlNode) -> Vec<(At<String>, Option<Option<String>>)> {
    let written: Vec<(At<String>, Option<String>)> = if matches!(node.value, YamlValue::Map(_)) {
        adapt.decode::<BTreeMap<_, _>>(node).unwrap_or_default().into_iter().collect()
    } else {
        let split = |item: At<String>| {
            let (name, version) = item.split_once('=').unwrap_or((&item, ANY_VERSION));
            (At { value: name.to_owned(), place: item.place.clone() }, Some(version.to_owned()))
        };
        adapt.decode::<Vec<_>>(node).unwrap_or_default().into_iter().map(split).collect()
    };
    let mut versions = BTreeMap::new();
    for (name, version) in &written {
        let pin = version.clone().filter(|version| version != ANY_VERSION);
        let errors = [Package::try_from(name.value.clone()).err(), pin.and_then(|v| PackageVersion::try_from(v).err())];
        for error in errors.into_iter().flatten() {
            adapt.report(Mistake::from_error(&name.place, error));
        }
        if versions.insert(&name.value, version).is_some_and(|first| first != version) {
            adapt.mistake(&name.place, format!("{name} is listed twice, with different versions"), "keep one");
        }
    }
    let pin = |version: String| (version != ANY_VERSION).then_some(version);
    written.into_iter().map(|(name, version)| (name, version.map(pin))).collect()
}
