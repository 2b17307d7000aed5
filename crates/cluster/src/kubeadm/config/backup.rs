//! Checks `spec.backup` into a policy.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use orbiter_engine::duration::HumanDuration;
use orbiter_engine::mistake::Place;
use orbiter_engine::secret::Secret;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, ScalarOr};
use sha2::{Digest, Sha256};
use url::Url;

use crate::kubeadm::backup_store::policy::{BackupPolicy, KEPT, Schedule};
use crate::kubeadm::backup_store::{BackupStore, Bucket};
use crate::kubeadm::dns::is_dns_name;
use crate::kubeadm::spec::backup::{BackupSpec, S3Spec};

/// Backups are limited to this rate, because each makes two commits on the state branch.
const SHORTEST_PERIOD: HumanDuration = HumanDuration(Duration::from_mins(15));
const DAILY: Duration = Duration::from_hours(24);

impl BackupSpec {
    /// `None` for `backup: false`, and after a mistake.
    pub fn adapt(given: Option<&At<ScalarOr<bool, Self>>>, adapt: &mut Adapt<'_>) -> Option<Arc<BackupPolicy>> {
        let place = given.map_or_else(|| adapt.place(), |given| given.place.clone());
        match given.map(|given| &given.value) {
            Some(ScalarOr::Scalar(false)) => None,
            Some(ScalarOr::Full(spec)) => spec.check(&place, adapt),
            Some(ScalarOr::Scalar(true)) | None => Self::default().check(&place, adapt),
        }
    }

    fn check(&self, place: &Place, adapt: &mut Adapt<'_>) -> Option<Arc<BackupPolicy>> {
        if let Some(every) = self.every.as_ref().filter(|every| every.value < SHORTEST_PERIOD) {
            adapt.mistake(&every.place, "backups cannot be taken this often", format!("use {SHORTEST_PERIOD} or more"));
        }
        let store = match (&self.directory, &self.s3) {
            (Some(directory), None) if directory.starts_with('/') => BackupStore::Folder(PathBuf::from(&**directory)),
            (Some(directory), None) => {
                adapt.mistake(&directory.place, "the path is not absolute", "write one such as /var/backups/orbiter");
                return None;
            }
            (None, Some(s3)) => BackupStore::Bucket(s3.check(adapt)?),
            (None, None) => BackupStore::Folder(default_folder()),
            (Some(_), Some(_)) => {
                adapt.mistake(place, "backups can have only one store", "set either `directory` or `s3`");
                return None;
            }
        };
        let (every, keep) =
            (self.every.as_ref().map_or(DAILY, |every| every.0), self.keep.map_or(KEPT, NonZeroUsize::get));
        let schedule = Schedule { every, keep, is_keep_default: self.keep.is_none() };
        let file = adapt.resolve(&At { value: "secrets/recipients.txt".to_owned(), place: place.clone() })?;
        let text = String::from_utf8_lossy(&adapt.files().read(&file).unwrap_or_default()).into_owned();
        let keys: BTreeSet<_> = text.lines().map(str::trim).filter(|line| !line.starts_with('#')).collect();
        let recipients = hex::encode(Sha256::digest(String::from_iter(keys)));
        let is_default_store = self.directory.is_none() && self.s3.is_none();
        let place = is_default_store.then(|| format!("{}:{store}", orbiter_engine::process::host_name()));
        Some(Arc::new(BackupPolicy {
            place,
            discards: adapt.discards(),
            recipients,
            ..BackupPolicy::new(schedule, store)
        }))
    }
}

/// The cache may be deleted at any time, so backups are not kept there.
fn default_folder() -> PathBuf {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    state.map_or_else(|| "/var/backups/orbiter".into(), |state| state.join("orbiter/backups"))
}

impl S3Spec {
    fn check(&self, adapt: &mut Adapt<'_>) -> Option<Bucket> {
        let region = self.region.as_ref().map_or("us-east-1", |region| region.as_str()).to_owned();
        let mut key = |reference| adapt.secret(reference).map(|key| Secret::new(key.decoded().expose().trim_ascii()));
        let (access_key, secret_key) = (key(&self.access_key), key(&self.secret_key));
        let (url, prefix) = (self.url(adapt, &region), self.prefix(adapt));
        let egress = adapt.bastion_egress();
        Some(Bucket { url: url?, prefix: prefix?, region, access_key: access_key?, secret_key: secret_key?, egress })
    }

    fn url(&self, adapt: &mut Adapt<'_>, region: &str) -> Option<Url> {
        let amazon = format!("https://s3.{region}.amazonaws.com");
        let is_bare = |url: &Url| {
            ["http", "https"].contains(&url.scheme()) && url.as_str() == url.origin().ascii_serialization() + "/"
        };
        let url = Url::parse(self.endpoint.as_ref().map_or(&amazon, |given| given)).ok().filter(is_bare);
        let place = self.endpoint.as_ref().map_or(&self.bucket.place, |given| &given.place);
        if url.is_none() {
            let suggestion = "write a scheme and a host, as in https://s3.example.org";
            adapt.mistake(place, "this is not a store's URL", suggestion);
        }
        if !is_dns_name(&self.bucket) {
            adapt.mistake(&self.bucket.place, "this is not a bucket's name", "use a-z, digits, `-` and `.`");
            return None;
        }
        let mut url = url?;
        if self.path_style.unwrap_or(self.endpoint.is_some()) {
            url.set_path(&format!("{}/", self.bucket));
        } else if let Some(host) = url.domain().map(|domain| format!("{}.{domain}", self.bucket)) {
            url.set_host(Some(&host)).ok()?;
        } else {
            adapt.mistake(place, "an IP address cannot hold the bucket's name", "set `pathStyle: true`");
        }
        Some(url)
    }

    fn prefix(&self, adapt: &mut Adapt<'_>) -> Option<String> {
        let Some(prefix) = &self.prefix else { return Some(String::new()) };
        let is_plain = |part: &str| {
            !["", ".", ".."].contains(&part) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let folder = prefix.trim_matches('/');
        if !folder.split('/').all(is_plain) {
            adapt.mistake(&prefix.place, "this is not a plain folder", "use letters, digits, `-`, `_`, `.` and `/`");
            return None;
        }
        Some(format!("{folder}/"))
    }
}
