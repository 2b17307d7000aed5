//! Compares commits with their parents as `plan --offline` would, and keeps the results on disk.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use orbiter_repo::CommitSummary;
use sha2::{Digest, Sha256};

use super::Query;
use super::blame::{Candidate, Commits, Request};
use crate::bastion::Bastion;
use crate::review;

/// How many commits are compared for one action, or in search of a last change.
const MOST_CANDIDATES: usize = 30;
/// How many results the cache keeps, for all orbs together.
const MOST_CACHED: usize = 1000;

/// Compares commits with their parents. Its calls block.
pub struct CommitComparer<'a> {
    bastion: &'a Bastion,
    candidates: BTreeMap<(Option<String>, String), Vec<Candidate>>,
    requests: BTreeMap<String, Option<Arc<Vec<Request>>>>,
}

impl<'a> CommitComparer<'a> {
    pub fn new(bastion: &'a Bastion) -> Self {
        Self { bastion, candidates: BTreeMap::new(), requests: BTreeMap::new() }
    }

    /// The newest commit up to `head` that asks something of the query's subject, or that is `last_with_steps`.
    pub fn last_change(
        &mut self,
        head: &str,
        query: &Query,
        last_with_steps: Option<&CommitSummary>,
    ) -> anyhow::Result<Option<CommitSummary>> {
        let subject = query.subject.as_deref().unwrap_or_default();
        let concerns = |request: &Request| query.concerns(&request.path, "") || request.is_for_machine(subject);
        for commit in self.bastion.repository.commits_since(None, head, MOST_CANDIDATES)? {
            let has_steps = last_with_steps.is_some_and(|last| last.id == commit.id);
            let mut asks = || self.compare(commit.clone()).requests.is_some_and(|all| all.iter().any(concerns));
            if has_steps || (commit.parents.len() == 1 && asks()) {
                return Ok(Some(commit));
            }
        }
        Ok(last_with_steps.cloned())
    }

    fn compare(&mut self, commit: CommitSummary) -> Candidate {
        let bastion = self.bastion;
        let requests =
            self.requests.entry(commit.id.clone()).or_insert_with(|| requests(bastion, &commit).map(Arc::new));
        Candidate { requests: requests.clone(), commit }
    }
}

impl Commits for CommitComparer<'_> {
    fn candidates(&mut self, settled_at: Option<&str>, in_force: &str) -> anyhow::Result<Vec<Candidate>> {
        let range = (settled_at.map(str::to_owned), in_force.to_owned());
        if let Some(known) = self.candidates.get(&range) {
            return Ok(known.clone());
        }
        let commits = self.bastion.repository.commits_since(settled_at, in_force, MOST_CANDIDATES)?;
        let mut found: Vec<_> = commits.into_iter().map(|commit| self.compare(commit)).collect();
        // A merge repeats what the commits that it brings in ask for, so they take precedence.
        found.sort_by_key(|candidate| candidate.commit.parents.len() > 1);
        // A force-push has put an older commit in force, or has removed the commit from the repository.
        if found.is_empty() && settled_at != Some(in_force) {
            found.push(Candidate { commit: self.summary(in_force), requests: None });
        }
        self.candidates.insert(range, found.clone());
        Ok(found)
    }

    fn summary(&self, id: &str) -> CommitSummary {
        let found = self.bastion.repository.summary(id);
        found.unwrap_or_else(|| CommitSummary { id: id.to_owned(), ..CommitSummary::default() })
    }
}

/// Loading a large tree takes a while, so each result is kept in the cache. It holds no secret.
fn requests(bastion: &Bastion, commit: &CommitSummary) -> Option<Vec<Request>> {
    let file = cache_file(bastion, commit);
    if let Some(cached) = std::fs::read(&file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
        return Some(cached);
    }
    let runtime = tokio::runtime::Handle::current();
    // Loading renders a commit's templates, so a commit that must be signed and is not stays unread.
    let trusted = |id: &str| {
        let commit = runtime.block_on(bastion.repository.commit(id)).ok()?;
        runtime.block_on(bastion.verify(&commit, None)).ok().map(|()| commit)
    };
    let steps = review::requests(bastion, &trusted(commit.parents.first()?)?, &trusted(&commit.id)?).ok()?;
    let requests: Vec<_> = steps
        .into_iter()
        .map(|it| Request { path: it.path.to_string(), target: it.target, action: it.action })
        .collect();
    // A file that is written only in part does not parse, and is written again.
    let folder = file.parent()?;
    let saved = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&file, serde_json::to_vec(&requests)?));
    prune(folder, MOST_CACHED);
    if let Err(error) = saved {
        tracing::debug!("cannot write {}: {error}", file.display());
    }
    Some(requests)
}

/// Deletes all but the `keep` newest files. A result that is needed again is computed again.
fn prune(folder: &Path, keep: usize) {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.filter_map(|it| Some((it.metadata().ok()?.modified().ok()?, it.path()))).collect();
    files.sort();
    for (_, file) in files.iter().rev().skip(keep) {
        let _ = std::fs::remove_file(file);
    }
}

/// Another version of Orbiter may find other requests in the same commit.
fn cache_file(bastion: &Bastion, commit: &CommitSummary) -> PathBuf {
    let key = Sha256::digest(format!("{} {} {}", env!("CARGO_PKG_VERSION"), commit.id, bastion.repository.dir()));
    bastion.cache_dir.join("history").join(hex::encode(&key[..16]))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn the_cache_keeps_its_newest_results() {
        let folder = tempfile::tempdir().unwrap();
        for (name, age) in [("a", 1), ("b", 4), ("c", 2), ("d", 3)] {
            let file = std::fs::File::create(folder.path().join(name)).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_hours(age)).unwrap();
        }
        prune(folder.path(), 2);
        assert_eq!(["a", "b", "c", "d"].map(|name| folder.path().join(name).exists()), [true, false, true, false]);
    }
}
