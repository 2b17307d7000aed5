//! Asking a loopback mirror and conda-forge whether they have a version.

use axum::Router;
use axum::http::StatusCode;
use orbiter_testkit::artifacts::Server;
use orbiter_testkit::project::eventually;

use super::{binaries_at, check, empty_cache, mirror_of};
use crate::ArtifactAvailability::{Available, Missing, Unknown};
use crate::{Architecture, ArtifactAvailability, ArtifactCache, Artifacts};

async fn ask(artifacts: &Artifacts, cache: &ArtifactCache, version: &str) -> ArtifactAvailability {
    let architecture = Architecture::from_uname(std::env::consts::ARCH).unwrap();
    artifacts.availability(cache, version.parse().unwrap(), architecture).await
}

#[tokio::test]
async fn a_mirror_is_asked_once_for_each_version_and_the_cache_stays_empty() {
    let ((mirror, _), (folder, cache)) = (mirror_of(b"kubeadm"), empty_cache());
    let artifacts = check(&binaries_at(mirror.url())).0;
    for artifacts in [artifacts.clone(), artifacts] {
        assert_eq!(ask(&artifacts, &cache, "1.34.3").await, Available);
        let Missing(text) = ask(&artifacts, &cache, "1.34.99").await else { panic!("it is missing") };
        assert!(text.contains("has no Kubernetes 1.34.99") && text.ends_with("add it to the mirror"), "{text}");
    }
    assert_eq!(mirror.requests(), 2);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_cached_version_needs_no_request() {
    let ((mirror, kubeadm), (_folder, cache)) = (mirror_of(b"kubeadm"), empty_cache());
    cache.fetch(&kubeadm, &drop).await.unwrap();
    let before = mirror.requests();
    assert_eq!(ask(&check(&binaries_at(mirror.url())).0, &cache, "1.34.3").await, Available);
    assert_eq!(mirror.requests(), before);
}

#[tokio::test]
async fn a_server_in_trouble_is_not_taken_for_a_missing_version() {
    for status in [StatusCode::SERVICE_UNAVAILABLE, StatusCode::FORBIDDEN] {
        let server = Server::start(Router::new().fallback(async move || status));
        assert_eq!(ask(&check(&binaries_at(&server.url)).0, &empty_cache().1, "1.34.3").await, Unknown);
    }
}

#[tokio::test]
async fn conda_forge_names_a_version_that_it_has() {
    let listed =
        crate::assemble::conda_versions("kubernetes-server", Architecture::Amd64, &Default::default()).await.unwrap();
    assert!(["1.32.3", "1.34.3"].iter().all(|version| listed.iter().any(|it| it == version)), "{listed:?}");
    let (cache, mut answer) = (empty_cache().1, Unknown);
    eventually("micromamba answers within the deadline", async || {
        let artifacts = check("source: conda-forge").0;
        answer = artifacts.availability(&cache, "1.33.99".parse().unwrap(), Architecture::Amd64).await;
        answer != Unknown
    })
    .await;
    assert!(matches!(&answer, Missing(text) if text.contains("such as 1.33.")), "{answer:?}");
}
