//! `orbiter node reboot` and `replace`: write the present time on one machine in the work tree.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use orbiter_engine::files::{Files, RepoPath};
use orbiter_engine::names::{Name, PoolRef};
use orbiter_engine::tree::Orb;
use orbiter_engine::yaml::{self, YamlNode, YamlValue};
use serde_json::json;

use super::edit::{self, Segment};
use crate::bastion::Bastion;
use crate::cli::Exit;
use crate::error::{CommandError, CommandResult, Usage, bail, ensure};
use crate::output::print_result;

pub const REBOOT: &str = "rebootAfter";
pub const REPLACE: &str = "replaceAfter";

pub async fn run(bastion: &Bastion, name: &str, key: &str, json: bool) -> CommandResult<Exit> {
    let repository = &bastion.repository;
    let no_tree = || Usage(format!("{} has no work tree to edit; clone it and run this there", repository.address()));
    let work_tree = repository.work_tree().ok_or_else(no_tree)?;
    let files: Arc<dyn Files> = Arc::new(work_tree.clone());
    let orb = bastion.load_sealed(&files).await?.orb;
    let tree = WrittenTree { files: &*files, dir: repository.dir() };

    // Round up, so that the time is later than any past event. The sleep below keeps it from being in the future.
    let time = Timestamp::from_second(Timestamp::now().as_second() + 1)?;
    let by_hand = |cause: String| Usage(format!("{cause}; set `{key}: {time}` for {name} by hand"));
    let mut location = if orb.machines.iter().any(|listed| listed.as_str() == name) {
        let (pool, location) = tree.listed(&orb, name).map_err(by_hand)?;
        let is_used = orb.clusters.values().any(|cluster| cluster.adapted.pools().contains(&pool));
        let refusal = format!("{name} is a listed machine in no cluster, so nothing can take its place; reinstall it");
        ensure!(key != REPLACE || is_used, Usage(refusal));
        location
    } else {
        let mut location = tree.pool(&pool_of_unlisted(bastion, &orb, name).await?).map_err(by_hand)?;
        location.path.extend(["perMachine".into(), name.into()]);
        location
    };
    location.path.push(key.into());
    let edited = edit::set(&files.read(&location.file)?, &location.path, &time.to_string());
    let edited = edited.map_err(|refusal| by_hand(format!("cannot edit {}: {refusal}", location.file)))?;
    work_tree.write(&location.file, edited.as_bytes())?;
    tokio::time::sleep(Duration::try_from(time.duration_since(Timestamp::now())).unwrap_or_default()).await;

    let object = json!({"machine": name, "file": location.file.as_str(), "key": key, "value": time});
    print_result(json, &object, format!("set `{key}: {time}` for {name} in {}; commit it", location.file))?;
    Ok(Exit::Done)
}

/// The pool of a machine that the tree does not list. Only its provider knows that it exists.
async fn pool_of_unlisted(bastion: &Bastion, orb: &Orb, name: &str) -> CommandResult<PoolRef> {
    let (mut engine, request) = bastion.in_force().await.map_err(|error| match error {
        CommandError::Other(error) => error.context(format!("the tree does not list {name}")).into(),
        // The mistakes of an invalid tree are listed without a context.
        error => error,
    })?;
    let (fleet, errors) = engine.machines(&request).await;
    let made = || fleet.hosts.values().filter(|host| host.machine.disposable);
    match (made().find(|host| host.name().as_str() == name), errors.first()) {
        (Some(host), _) => Ok(host.machine.pool.clone()),
        (None, Some(error)) => bail!("{error}"),
        (None, None) => {
            let known = orb.machines.iter().chain(made().map(|host| host.name()));
            bail!(Usage::unknown("machine", name, known.map(Name::as_str)))
        }
    }
}

/// A YAML value, with its file and its path inside that file.
#[derive(Clone)]
struct LocatedValue {
    file: RepoPath,
    path: Vec<Segment>,
    node: YamlNode,
}

impl LocatedValue {
    fn below(&self, segment: Segment, node: &YamlNode) -> Self {
        let path = self.path.iter().cloned().chain([segment]).collect();
        Self { file: self.file.clone(), path, node: node.clone() }
    }

    fn at(&self, key: &str) -> Result<Self, String> {
        let node = self.node.get(key).ok_or_else(|| format!("{} has no `{key}`", self.node.place))?;
        Ok(self.below(key.into(), node))
    }

    fn machine(&self, name: &str) -> Option<Self> {
        let list = self.at("machines").ok()?;
        let YamlValue::List(machines) = &list.node.value else { return None };
        let index = machines.iter().position(|machine| machine.get("name").and_then(YamlNode::text) == Some(name))?;
        Some(list.below(Segment::Item(index), &machines[index]))
    }
}

/// The YAML files of a valid tree. An error is a cause, to which the caller adds the next step.
struct WrittenTree<'a> {
    files: &'a dyn Files,
    dir: &'a RepoPath,
}

impl WrittenTree<'_> {
    fn open(&self, name: &str) -> Result<LocatedValue, String> {
        let file = self.dir.join(name).map_err(|error| error.to_string())?;
        if name.ends_with(".j2") {
            return Err(format!("cannot edit {file}: it is a template"));
        }
        let bytes = self.files.read(&file).map_err(|error| error.to_string())?;
        let node = yaml::parse(file.as_str(), &bytes, &mut Vec::new()).ok_or_else(|| format!("cannot read {file}"))?;
        Ok(LocatedValue { file, path: Vec::new(), node })
    }

    /// The value of an entry's key, which may be in a file that the entry includes.
    fn key(&self, entry: &LocatedValue, key: &str) -> Result<LocatedValue, String> {
        match entry.node.get("include").and_then(YamlNode::text) {
            Some(included) if entry.node.get(key).is_none() => self.key(&self.open(included)?, key),
            _ => entry.at(key),
        }
    }

    fn pool(&self, pool: &PoolRef) -> Result<LocatedValue, String> {
        let root = self.open("orb.yml").or_else(|_| self.open("orb.yaml"))?;
        let provider = self.key(&root, "providers")?.at(pool.provider.as_str())?;
        self.key(&provider, "spec")?.at("pools")?.at(pool.pool.as_str())
    }

    fn listed(&self, orb: &Orb, name: &str) -> Result<(PoolRef, LocatedValue), String> {
        let mut cause = format!("cannot find where {name} is listed");
        for (provider, entry) in &orb.providers {
            for pool in entry.adapted.offer().pools.into_keys().map(|pool| PoolRef { provider: provider.clone(), pool })
            {
                match self.pool(&pool).map(|location| location.machine(name)) {
                    Ok(Some(location)) => return Ok((pool, location)),
                    Ok(None) => {}
                    Err(unread) => cause = unread,
                }
            }
        }
        Err(cause)
    }
}
