//! Keeps backups in a folder and in a local S3 server.

use std::io::{Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;

use orbiter_engine::secret::Secret;
use orbiter_testkit::ports::closed_port;
use orbiter_testkit::s3::S3;
use tempfile::TempDir;

use super::{DAILY, day, own};
use crate::kubeadm::backup_store::listings::Listings;
use crate::kubeadm::backup_store::name::{BackupName, Series};
use crate::kubeadm::backup_store::policy::BackupPolicy;
use crate::kubeadm::backup_store::{BackupStore, Bucket};

async fn put(store: &BackupStore, name: &BackupName) {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(name.to_string().repeat(5000).as_bytes()).unwrap();
    store.put(name, file).await.unwrap();
}

async fn keeps_and_prunes(store: BackupStore) {
    let (namesake, neighbour) =
        (Series::new("main", "another CA").at(day(1)), Series::new("main-2", "our CA").at(day(1)));
    assert!(store.list("main").await.unwrap().is_empty());
    for name in [2, 3, 4].map(|number| own().at(day(number))).iter().chain([&namesake, &neighbour]) {
        put(&store, name).await;
    }
    let policy = BackupPolicy::new(DAILY, store.clone());
    policy.prune(&own(), day(5)).await.unwrap();
    let listing = store.list("main").await.unwrap();
    assert_eq!(listing.keys().collect::<Vec<_>>(), [&namesake, &own().at(day(3)), &own().at(day(4))]);
    assert_eq!(store.list("main-2").await.unwrap().len(), 1);

    let (cache, mut text) = (TempDir::new().unwrap(), String::new());
    let mut file = store.get(&namesake, cache.path()).await.unwrap();
    file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
    assert!(text == namesake.to_string().repeat(5000) && listing[&namesake] == text.len() as u64);
    assert!(store.get(&own().at(day(2)), cache.path()).await.is_err());
}

#[tokio::test]
async fn a_folder_keeps_backups_private_and_leaves_other_files_alone() {
    let folder = TempDir::new().unwrap();
    let copy = folder.path().join(format!("{}.copy", own().at(day(1))));
    std::fs::write(&copy, "").unwrap();
    keeps_and_prunes(BackupStore::Folder(folder.path().into())).await;
    assert!(copy.exists());
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 5);
    let written = folder.path().join(own().at(day(4)).to_string());
    assert_eq!(written.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn a_bucket_keeps_backups_among_more_than_a_page_of_other_files() {
    let s3 = S3::start();
    assert!(s3.add("prod/main-0-[1000-2004]"));
    let bucket = Bucket {
        url: format!("{}/{}/", s3.endpoint, S3::BUCKET).parse().unwrap(),
        prefix: "prod/".to_owned(),
        region: "eu-west-1".to_owned(),
        access_key: Secret::new(S3::ACCESS_KEY),
        secret_key: Secret::new(S3::SECRET_KEY),
        egress: Default::default(),
    };
    keeps_and_prunes(BackupStore::Bucket(bucket.clone())).await;
    assert!(s3.has("prod/main-0-1000") && s3.has(&format!("prod/{}", own().at(day(4)))));

    let failure = async |bucket| format!("{:#}", BackupStore::Bucket(bucket).list("main").await.unwrap_err());
    let wrong_key = failure(Bucket { secret_key: Secret::new("another key"), ..bucket.clone() }).await;
    assert!(wrong_key.contains("403 Forbidden (SignatureDoesNotMatch)"), "{wrong_key}");
    let no_bucket = failure(Bucket { url: bucket.url.join("/missing/").unwrap(), ..bucket.clone() }).await;
    assert!(no_bucket.contains("NoSuchBucket"), "{no_bucket}");
    let (_socket, port) = closed_port();
    let url = format!("http://127.0.0.1:{port}/").parse().unwrap();
    assert!(failure(Bucket { url, ..bucket }).await.contains("Connection refused"));
}

#[tokio::test]
async fn rounds_share_one_listing_until_the_store_is_changed() {
    let (folder, listings) = (TempDir::new().unwrap(), Listings::default());
    let store = BackupStore::Folder(folder.path().join("not made yet"));
    let count = async || listings.of(&store, "main").await.unwrap().unwrap().len();
    assert_eq!(count().await, 0);
    put(&store, &own().at(day(1))).await;
    assert_eq!(count().await, 0);
    listings.forget();
    assert_eq!(count().await, 1);
}
