//! Walks orb.yml and hands each entry to its kind.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::adapt::LoadContext;
use super::{Adapt, Adapter, Entry, Orb, Registry, TreeSource, handover};
use crate::egress::Egress;
use crate::files::FileError;
use crate::kind::Workloads;
use crate::mistake::{Mistake, Place};
use crate::model::Flags;
use crate::names::{Name, TreePath};
use crate::secret::scrub;
use crate::yaml::{self, At, YamlNode};

pub const FILE_NAMES: [&str; 2] = ["orb.yml", "orb.yaml"];

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{}", .0.iter().map(Mistake::to_string).collect::<Vec<_>>().join("\n"))]
    Invalid(Vec<Mistake>),
    /// Why each secret could not be decrypted. This error hides the mistakes, which may only follow from it.
    #[error("{}", .0.join("\n"))]
    Sealed(Vec<String>),
}

/// The adapted workloads of each cluster.
pub type WorkloadSpecs<W> = BTreeMap<Name, Vec<Entry<Arc<W>>>>;

type Adapters<T> = BTreeMap<&'static str, Adapter<T>>;

/// Adapts a tree that has no workloads, or reports all that is wrong with it.
pub fn load(registry: &Registry, source: &TreeSource) -> Result<Orb, LoadError> {
    Ok(adapt_tree(registry, &Adapters::<String>::new(), source)?.0)
}

/// Adapts the whole tree, or reports all that is wrong with it. `stage` gets the workloads, each of which displays as
/// its spec in a few words.
pub fn load_with_workloads<W: fmt::Display, S: Workloads + 'static>(
    registry: &Registry,
    kinds: &Adapters<W>,
    source: &TreeSource,
    stage: impl FnOnce(WorkloadSpecs<W>) -> S,
) -> Result<(Orb, Arc<S>), LoadError> {
    let (orb, specs) = adapt_tree(registry, kinds, source)?;
    let stage = Arc::new(stage(specs));
    Ok((Orb { workload_stage: Some(stage.clone()), ..orb }, stage))
}

fn adapt_tree<W: fmt::Display>(
    registry: &Registry,
    kinds: &Adapters<W>,
    source: &TreeSource,
) -> Result<(Orb, WorkloadSpecs<W>), LoadError> {
    let mut context = LoadContext { source: source.clone(), ..LoadContext::default() };
    let orb = read_root(source, &mut context.mistakes).and_then(|root| adapt_orb(registry, kinds, &mut context, &root));
    match orb {
        Some(orb) if context.mistakes.is_empty() && context.sealed.is_empty() => Ok(orb),
        _ if !context.sealed.is_empty() => Err(LoadError::Sealed(context.sealed.into_iter().collect())),
        _ => Err(invalid(context.mistakes)),
    }
}

/// The orb's name alone, for commands that must work while the rest of the tree is broken.
pub fn orb_name(source: &TreeSource) -> Result<Name, LoadError> {
    let mut mistakes = Vec::new();
    let name = read_root(source, &mut mistakes).and_then(|root| match root.get("name") {
        Some(name) => yaml::decode(name, &mut mistakes).value,
        None => {
            mistakes.push(Mistake::new(&root.place, "`name` is missing", "add it"));
            None
        }
    });
    name.ok_or_else(|| invalid(mistakes))
}

/// Only the orb's proxy and CAs, for the fetch that comes before any load. `None` if they cannot be read.
pub fn egress(source: &TreeSource) -> Option<Egress> {
    let mut context = LoadContext { source: source.clone(), ..LoadContext::default() };
    let root = read_root(source, &mut context.mistakes)?;
    let mut orb = Adapt::open(&mut context, TreePath::root(), &root, Flags::default())?;
    orb.context.orb_spec = orb.spec()?;
    let egress = Egress::adapt(&mut orb);
    (context.mistakes.is_empty() && context.sealed.is_empty()).then_some(egress)
}

fn invalid(mistakes: Vec<Mistake>) -> LoadError {
    let scrubbed = mistakes.into_iter().map(|mistake| Mistake {
        message: scrub(&mistake.message),
        suggestion: scrub(&mistake.suggestion),
        ..mistake
    });
    LoadError::Invalid(scrubbed.collect::<BTreeSet<_>>().into_iter().collect())
}

fn read_root(source: &TreeSource, mistakes: &mut Vec<Mistake>) -> Option<YamlNode> {
    let read = |name| source.dir.join(name).and_then(|path| Ok((source.files.read(&path)?, path)));
    let place = Place::start_of(source.dir.join(FILE_NAMES[0]).unwrap_or_default().as_str());
    let mistake = match FILE_NAMES.map(read) {
        [Ok(_), Ok(_)] => Mistake::new(&place, "there is also an orb.yaml", "keep only one of them"),
        [Ok((bytes, path)), _] | [Err(FileError::Missing(_)), Ok((bytes, path))] => {
            return yaml::parse(path.as_str(), &bytes, mistakes);
        }
        [Err(FileError::Missing(_)), Err(FileError::Missing(_))] => {
            let suggestion = "run `orbiter init`, commit the file, or name its folder with --dir";
            Mistake::new(&place, "the file does not exist", suggestion)
        }
        [Err(FileError::Missing(_)), Err(error)] | [Err(error), _] => Mistake::from_error(&place, error),
    };
    mistakes.push(mistake);
    None
}

type Children = BTreeMap<Name, YamlNode>;

fn adapt_orb<W: fmt::Display>(
    registry: &Registry,
    kinds: &Adapters<W>,
    context: &mut LoadContext,
    root: &YamlNode,
) -> Option<(Orb, WorkloadSpecs<W>)> {
    let mut orb = Adapt::open(context, TreePath::root(), root, Flags::default())?;
    if orb.entry.kind != "Orb" {
        orb.report(Mistake::unknown(&orb.entry.place, "kind", &orb.entry.kind, ["Orb"]));
    }
    let name: Option<At<Name>> = orb.required("name");
    if let Some(name) = name.as_ref().filter(|name| name.as_str().ends_with(".lock")) {
        orb.mistake(&name.place, "git allows no branch that ends in `.lock`", "choose another name");
    }
    orb.context.orb_spec = orb.spec().unwrap_or_default();
    orb.context.egress = Egress::adapt(&mut orb);
    let provider_nodes: Children = orb.optional("providers").unwrap_or_default();
    let cluster_nodes: Children = orb.optional("clusters").unwrap_or_default();
    let flags = orb.close().flags;

    let mut providers = BTreeMap::new();
    for (name, node) in provider_nodes {
        let opened = Adapt::open(context, TreePath::provider(&name), &node, flags);
        let adapted = opened.and_then(|adapt| adapt_entry(&registry.providers, adapt));
        let offer = adapted.as_ref().filter(|(_, whole)| *whole).map(|(entry, _)| entry.adapted.offer());
        context.offers.insert(name.clone(), offer);
        providers.extend(adapted.map(|(entry, _)| (name, entry)));
    }

    let (mut clusters, mut workloads) = (BTreeMap::<_, Entry<_>>::new(), WorkloadSpecs::new());
    for (name, node) in cluster_nodes {
        let path = TreePath::cluster(&name);
        let Some(mut cluster) = Adapt::open(context, path.clone(), &node, flags) else { continue };
        let workload_nodes: Children = cluster.optional("workloads").unwrap_or_default();
        let flags = cluster.flags();
        clusters.extend(adapt_entry(&registry.clusters, cluster).map(|(entry, _)| (name.clone(), entry)));
        let adapted = workload_nodes.iter().filter_map(|(name, node)| {
            Some(adapt_entry(kinds, Adapt::open(context, path.workload(name), node, flags)?)?.0)
        });
        workloads.insert(name, adapted.collect());
    }

    let networks: Vec<_> = context.offers.values().flatten().flat_map(|offer| offer.networks.clone()).collect();
    let of_clusters = clusters.values().flat_map(|entry| entry.adapted.addresses());
    let summary = |entry: &Entry<Arc<W>>| entry.with(entry.adapted.to_string());
    let orb = Orb {
        name: name?.value,
        flags,
        egress: context.egress.clone().bypassing(&networks, of_clusters),
        providers,
        clusters,
        workloads: workloads
            .iter()
            .map(|(name, entries)| (name.clone(), entries.iter().map(summary).collect()))
            .collect(),
        workload_stage: None,
        outline: std::mem::take(&mut context.outline),
        specs: std::mem::take(&mut context.specs),
        inputs: std::mem::take(&mut context.inputs),
        discards: std::mem::take(&mut context.discards),
        machines: context.machines.keys().cloned().collect(),
        _secrets: context.secrets.clone(),
    };
    context.bastion_egress.set(&orb.egress);
    context.mistakes.extend(handover::mistakes(&orb, &context.machines));
    Some((orb, workloads))
}

/// Also tells whether the whole spec could be read.
fn adapt_entry<T: ?Sized>(kinds: &Adapters<T>, mut adapt: Adapt<'_>) -> Option<(Entry<Arc<T>>, bool)> {
    let Some(adapter) = kinds.get(adapt.entry.kind.as_str()) else {
        adapt.report(Mistake::unknown(&adapt.entry.place, "kind", &adapt.entry.kind, kinds.keys()));
        return None;
    };
    adapt.context.outline.push(adapt.entry.clone());
    let adapted = adapter(&mut adapt);
    if adapted.is_none() && adapt.context.mistakes.is_empty() {
        // An entry that was dropped without a mistake would look like one that left the tree.
        adapt.mistake(&adapt.place(), format!("cannot read {}", adapt.path()), "check its spec");
    }
    let whole = adapt.whole;
    let Entry { path, kind, place, flags, adapted: () } = adapt.close();
    Some((Entry { path, kind, place, flags, adapted: adapted? }, whole))
}
