//! What a kind is given to read its tree entry, and to report what is wrong with it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::inputs::RecordingFiles;
use super::source::{SecretError, TreeSource};
use super::template::TemplateRenderer;
use super::{Entry, OrbSpec};
use crate::egress::{Egress, SharedEgress};
use crate::files::{FileError, Files, RepoPath};
use crate::mistake::{Mistake, Place};
use crate::model::{Flags, PoolOffer, ProviderOffer};
use crate::names::{Name, PoolRef, TreePath};
use crate::secret::{Content, Secret, SecretRef};
use crate::text;
use crate::yaml::{self, At, OneOrMany, YamlNode, YamlValue};

const VERSIONS: [&str; 1] = ["v1"];
const MAX_INCLUDE_DEPTH: usize = 16;

/// What all entries of one tree share while it is loaded.
#[derive(Default)]
pub(super) struct LoadContext {
    pub source: TreeSource,
    pub orb_spec: OrbSpec,
    pub egress: Egress,
    pub bastion_egress: SharedEgress,
    pub mistakes: Vec<Mistake>,
    /// Secrets that exist but could not be decrypted.
    pub sealed: BTreeSet<String>,
    pub outline: Vec<Entry<()>>,
    pub specs: BTreeMap<TreePath, YamlNode>,
    pub inputs: BTreeMap<TreePath, BTreeSet<RepoPath>>,
    pub discards: BTreeMap<TreePath, BTreeSet<String>>,
    /// `None` for a provider whose spec could not be read in full.
    pub offers: BTreeMap<Name, Option<ProviderOffer>>,
    pub machines: BTreeMap<Name, Place>,
    pub pools: BTreeMap<PoolRef, Place>,
    /// Keeps the secrets inside templates known to the scrubber.
    pub secrets: Vec<Secret>,
    pub renderer: TemplateRenderer,
}

/// One tree entry, while its kind adapts it. A method that returns `None` has reported why.
pub struct Adapt<'a> {
    pub(super) context: &'a mut LoadContext,
    pub(super) entry: Entry<()>,
    /// False once part of the spec had to be left out.
    pub(super) whole: bool,
    node: YamlNode,
    /// The keys that something has asked for. Any other is unknown.
    keys: BTreeSet<&'static str>,
    files: Arc<RecordingFiles>,
}

impl<'a> Adapt<'a> {
    /// Follows includes and reads what every entry has: kind, version and flags.
    pub(super) fn open(context: &'a mut LoadContext, path: TreePath, node: &YamlNode, flags: Flags) -> Option<Self> {
        let entry = Entry { path, kind: String::new(), place: node.place.clone(), flags, adapted: () };
        let files = RecordingFiles::new(&context.source.files);
        let mut this = Self { context, entry, whole: true, node: node.clone(), keys: BTreeSet::new(), files };
        this.follow_includes()?;
        // An included file may also hold other entries, and its part in this one is in the spec.
        this.files.take();
        if !matches!(this.node.value, YamlValue::Map(_)) {
            let message = format!("expected a node, found {}", this.node.shape());
            this.mistake(&this.node.place.clone(), message, "write a map with `kind` and `spec`");
            return None;
        }
        if let Some(version) = this.optional::<At<String>>("version").filter(|version| !VERSIONS.contains(&&***version))
        {
            let message = format!("this Orbiter does not know version `{version}` of the kind");
            this.mistake(&version.place, message, "use v1 or upgrade Orbiter (a Kubernetes version goes under `spec`)");
            return None;
        }
        let mut flag = |key| this.optional(key).unwrap_or(false);
        let own =
            Flags { paused: flag("paused"), destroy: flag("destroy"), detach: flag("detach"), adopt: flag("adopt") };
        this.entry.flags = this.narrow_flags(&this.node.place.clone(), own);
        this.read_discards();
        this.keys.extend(["spec", "include"]);
        let kind = this.required::<At<String>>("kind")?;
        (this.entry.kind, this.entry.place) = (kind.value, kind.place);
        Some(this)
    }

    fn read_discards(&mut self) {
        for entry in self.optional::<OneOrMany<At<String>>>("discard").unwrap_or_default().0 {
            let words: Vec<_> = entry.split_whitespace().collect();
            if words.len() < 2 {
                let suggestion = "copy the entry from the blocked line of `orbiter plan`, such as `machine w3`";
                self.mistake(&entry.place, format!("{:?} does not name one thing to discard", entry.value), suggestion);
            }
            self.context.discards.entry(self.entry.path.clone()).or_default().insert(words.join(" "));
        }
    }

    /// Keys written beside `include` win over those in the file.
    fn follow_includes(&mut self) -> Option<()> {
        let mut chain = Vec::new();
        while let Some(include) = self.node.get("include").cloned() {
            let named: At<String> = self.decode(&include)?;
            let (path, mut bytes) = self.read(&named)?;
            if chain.contains(&path) {
                self.mistake(&named.place, format!("{path} includes itself"), "break the chain");
                return None;
            }
            if chain.len() == MAX_INCLUDE_DEPTH {
                self.mistake(&named.place, format!("includes go over {MAX_INCLUDE_DEPTH} deep"), "shorten the chain");
                return None;
            }
            if path.as_str().ends_with(".j2") {
                bytes = self.render(&path, &bytes, false)?.expose().to_vec();
            }
            let included = yaml::parse(path.as_str(), &bytes, &mut self.context.mistakes)?;
            chain.push(path);
            if !matches!(included.value, YamlValue::Map(_)) {
                self.node = included;
                break;
            }
            let beside: BTreeSet<_> = self.node.entries().iter().map(|(key, _)| key.text()).collect();
            let is_own = |key: &YamlNode| key.text() != Some("include") && beside.contains(&key.text());
            let own = self.node.entries().iter().filter(|(key, _)| is_own(key));
            let entries = own.chain(included.entries().iter().filter(|(key, _)| !is_own(key))).cloned().collect();
            self.node = YamlNode { place: included.place, value: YamlValue::Map(entries) };
        }
        Some(())
    }

    pub(super) fn optional<T: DeserializeOwned>(&mut self, key: &'static str) -> Option<T> {
        self.keys.insert(key);
        let node = self.node.get(key).filter(|node| !node.is_null())?.clone();
        self.decode(&node)
    }

    pub(super) fn required<T: DeserializeOwned>(&mut self, key: &'static str) -> Option<T> {
        if self.node.get(key).is_none_or(YamlNode::is_null) {
            self.mistake(&self.node.place.clone(), format!("`{key}` is missing"), "add it");
        }
        self.optional(key)
    }

    /// Reports the keys that nothing asked for.
    pub(super) fn close(self) -> Entry<()> {
        let unknown =
            self.node.entries().iter().map(|(key, _)| &key.place).filter(|key| !self.keys.contains(&*key.key));
        self.context.mistakes.extend(unknown.map(|key| Mistake::unknown(key, "key", &key.key, &self.keys)));
        self.context.specs.extend(self.node.get("spec").map(|spec| (self.entry.path.clone(), spec.clone())));
        self.context.inputs.insert(self.entry.path.clone(), self.files.take());
        self.entry
    }

    pub fn path(&self) -> &TreePath {
        &self.entry.path
    }

    /// The last segment of the path.
    pub fn name(&self) -> Option<Name> {
        self.entry.path.name().parse().ok()
    }

    pub fn place(&self) -> Place {
        self.entry.place.clone()
    }

    pub fn flags(&self) -> Flags {
        self.entry.flags
    }

    /// The items of `discard` on this entry and on those above it.
    pub fn discards(&self) -> BTreeSet<String> {
        let above = self.context.discards.iter().filter(|(path, _)| path.contains(&self.entry.path));
        above.flat_map(|(_, names)| names).cloned().collect()
    }

    /// The flags of a part of this entry, such as a listed machine, that has `own` written on it.
    pub fn narrow_flags(&mut self, place: &Place, own: Flags) -> Flags {
        if own.detach && (own.destroy || own.adopt) {
            let other = if own.destroy { "destroy" } else { "adopt" };
            self.mistake(place, format!("`detach` and `{other}` contradict each other"), "keep one of them");
        }
        self.entry.flags.or(own)
    }

    pub fn orb_spec(&self) -> &OrbSpec {
        &self.context.orb_spec
    }

    /// The settings of the Orb's spec, without the bypasses for the tree's own addresses.
    pub fn egress(&self) -> &Egress {
        &self.context.egress
    }

    /// For the bastion's own requests. Its value is set once the whole tree, and so every bypass, is known.
    pub fn bastion_egress(&self) -> SharedEgress {
        self.context.bastion_egress.clone()
    }

    /// The entry's `spec`. Values with a mistake are left out, so that the rest can still be checked.
    pub fn spec<T: DeserializeOwned>(&mut self) -> Option<T> {
        let absent = || YamlNode::null(&Place { key: "spec".into(), ..self.place() });
        let spec = self.node.get("spec").cloned().unwrap_or_else(absent);
        self.decode(&spec)
    }

    pub fn decode<T: DeserializeOwned>(&mut self, node: &YamlNode) -> Option<T> {
        let decoded = yaml::decode(node, &mut self.context.mistakes);
        self.whole &= decoded.whole;
        decoded.value
    }

    /// False if part of the spec had to be left out. Then do not complain that something is missing.
    pub fn is_whole(&self) -> bool {
        self.whole
    }

    /// Adapts the optional child at `key`, which must be of `kind`.
    pub fn child<T>(
        &mut self,
        key: &'static str,
        kind: &str,
        adapt: impl FnOnce(&mut Adapt<'_>) -> Option<T>,
    ) -> Option<T> {
        let node: YamlNode = self.optional(key)?;
        let whole = std::mem::replace(&mut self.whole, false);
        let mut child = Adapt::open(self.context, self.entry.path.child(key), &node, self.entry.flags)?;
        if child.entry.kind != kind {
            child.report(Mistake::unknown(&child.entry.place, "kind", &child.entry.kind, [kind]));
            return None;
        }
        let (own, above) = (child.entry.flags, self.entry.flags);
        if (own.detach && !above.detach) || (own.adopt && !above.adopt) {
            let message = format!("a {kind} cannot be detached or adopted on its own");
            child.mistake(&child.place(), message, "set the key on its provider");
        }
        let adapted = adapt(&mut child);
        self.whole = whole && child.whole;
        let entry = child.close();
        self.context.outline.push(entry);
        adapted
    }

    pub fn mistake(&mut self, place: &Place, message: impl Into<String>, suggestion: impl Into<String>) {
        self.report(Mistake::new(place, message, suggestion));
    }

    pub fn report(&mut self, mistake: Mistake) {
        self.context.mistakes.push(mistake);
    }

    /// Whether secrets are placeholders, whose content is not worth checking.
    pub fn is_offline(&self) -> bool {
        self.context.source.vault.is_none()
    }

    pub fn secret(&mut self, reference: &SecretRef) -> Option<Secret> {
        if let Ok(path) = self.context.source.secret_path(&reference.secret) {
            self.files.note(path);
        }
        let outcome = self.context.source.secret(&reference.secret);
        self.keep_secret(&reference.secret.place, outcome)
    }

    fn keep_secret(&mut self, place: &Place, outcome: Result<Secret, SecretError>) -> Option<Secret> {
        match &outcome {
            Ok(secret) => self.context.secrets.push(secret.clone()),
            Err(error @ SecretError::Sealed { .. }) => self.context.sealed.extend([error.to_string()]),
            Err(error) => self.report(Mistake::from_error(place, error)),
        }
        outcome.ok()
    }

    pub fn files(&self) -> Arc<dyn Files> {
        self.files.clone()
    }

    /// A path as users write it: from the orb's folder, or from the repository's root if it starts with `/`.
    pub fn resolve(&mut self, path: &At<String>) -> Option<RepoPath> {
        let resolved = self.context.source.dir.join(path);
        self.found(&path.place, resolved)
    }

    pub fn read(&mut self, path: &At<String>) -> Option<(RepoPath, Vec<u8>)> {
        let resolved = self.resolve(path)?;
        let bytes = self.found(&path.place, self.files().read(&resolved))?;
        Some((resolved, bytes))
    }

    /// Reports a file error as a mistake at `place`.
    pub fn found<T>(&mut self, place: &Place, outcome: Result<T, FileError>) -> Option<T> {
        let explain = |error: FileError| {
            let mut mistake = Mistake::from_error(place, &error);
            if let FileError::Missing(path) = error
                && let Some(meant) = path.other_spellings().find(|other| self.files().list(other).is_ok())
            {
                mistake.suggestion = format!("did you mean {meant}?");
            }
            self.report(mistake);
        };
        outcome.map_err(explain).ok()
    }

    /// Renders a template with the Orb's `vars`. The result is secret if it calls `secret("NAME")`.
    pub fn template(&mut self, path: &At<String>) -> Option<Content> {
        let (path, bytes) = self.read(path)?;
        self.render(&path, &bytes, true)
    }

    fn render(&mut self, path: &RepoPath, bytes: &[u8], may_open_secrets: bool) -> Option<Content> {
        let text = text::decode(bytes).map_err(|error| self.report(error.in_file(path.as_str()))).ok()?;
        // The files and secrets that the template reads are inputs of the entry too.
        let source = TreeSource { files: self.files(), ..self.context.source.clone() };
        let vars = &self.context.orb_spec.vars;
        let rendered = self.context.renderer.render(path, text.into(), vars, &source, may_open_secrets);
        let is_secret = !rendered.secrets.is_empty();
        for outcome in rendered.secrets {
            self.keep_secret(&Place::start_of(path.as_str()), outcome);
        }
        let text = rendered.text.map_err(|mistake| self.report(mistake)).ok()?;
        Some(if is_secret { Content::Secret(Secret::derived(text)) } else { Content::plain(text) })
    }

    /// For a provider: takes the name of a listed machine, which must be unique in the orb.
    pub fn claim_machine(&mut self, name: &At<Name>) {
        if let Some(first) = self.context.machines.insert(name.value.clone(), name.place.clone()) {
            self.mistake(&name.place, format!("the machine `{name}` is also listed at {first}"), "rename one of them");
        }
    }

    /// For a cluster: what a provider offers. If that provider has mistakes, this is `None` and reports no further one.
    pub fn offer(&mut self, provider: &At<Name>) -> Option<ProviderOffer> {
        let offers = &self.context.offers;
        offers.get(&provider.value).cloned().unwrap_or_else(|| {
            let known = offers.keys().map(Name::as_str);
            self.context.mistakes.push(Mistake::unknown(&provider.place, "provider", provider.as_str(), known));
            None
        })
    }

    /// For a cluster: takes a pool, which can serve one role in one cluster.
    pub fn claim_pool(&mut self, provider: &At<Name>, pool: &At<Name>) -> Option<PoolOffer> {
        let mut offer = self.offer(provider)?;
        let Some(found) = offer.pools.remove(&pool.value) else {
            self.report(Mistake::unknown(&pool.place, "pool", pool.as_str(), offer.pools.keys().map(Name::as_str)));
            return None;
        };
        let reference = PoolRef { provider: provider.value.clone(), pool: pool.value.clone() };
        if let Some(first) = self.context.pools.insert(reference.clone(), pool.place.clone()) {
            self.mistake(&pool.place, format!("the pool {reference} is also used at {first}"), "use another pool");
        }
        let path = TreePath::provider(provider);
        if !self.flags().destroy && self.context.outline.iter().any(|entry| entry.path == path && entry.flags.destroy) {
            let message = format!("{path} has `destroy: true`");
            self.mistake(&provider.place, message, "destroy this cluster too, or move it");
        }
        Some(found)
    }
}
