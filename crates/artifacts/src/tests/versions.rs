//! The images of each version: etcd's pin, the program that restores a backup, and minors that Orbiter does not know.

use std::fs::File;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use orbiter_engine::yaml;
use orbiter_testkit::artifacts::{Mirror, Server};

use super::{binaries_at, catalog, check, empty_cache, failure, image};
use crate::artifact::Recipe;
use crate::{Architecture, ArtifactsSpec, EtcdVersion, Program, Version};

fn version(text: &str) -> Version {
    text.parse().unwrap()
}

#[test]
fn a_pin_must_fit_the_version_and_the_source() {
    let is_refused = |text: &str, kubernetes: &str| {
        let node = yaml::parse("orb.yml", text.as_bytes(), &mut Vec::new()).unwrap();
        let spec = yaml::decode::<ArtifactsSpec>(&node, &mut Vec::new()).value.unwrap();
        spec.check_etcd(&check(text).0, version(kubernetes)).is_some()
    };
    for (pin, fitting) in [("3.4.40", 0..=0), ("3.5.33", 32..=36), ("3.6.14", 34..=38), ("3.7.1", 37..=38)] {
        for minor in 32..=38 {
            let is_fitting = !is_refused(&format!("etcd: {pin}"), &format!("1.{minor}.0"));
            assert_eq!(is_fitting, fitting.contains(&minor), "{pin} with 1.{minor}");
        }
    }
    assert!(is_refused("{source: conda-forge, etcd: 3.5.32}", "1.33.4"));
    assert_eq!(check("etcd: 3.6").1.len(), 1);
}

#[test]
fn etcdutl_comes_from_an_image_of_the_same_minor_that_has_it() {
    for (running, source) in
        [("3.5.16", "3.5.32-0"), ("3.5.24", "3.5.24-0"), ("3.6.4", "3.6.11-0"), ("3.6.5", "3.6.5-0")]
    {
        let etcdutl = catalog("{}", "1.34.3").with_etcd(EtcdVersion::observed(running)).binary(Program::Etcdutl);
        let Recipe::InImage(image) = etcdutl.recipe else { panic!("{etcdutl:?}") };
        assert_eq!(image.pin.to_string(), source);
    }
}

#[test]
fn a_bundle_for_an_upgrade_has_each_etcd_on_the_way() {
    let all = check("{}").0.all(Some(version("1.33.4")), version("1.37.3"), &[Architecture::Amd64]);
    let mut tags: Vec<_> = all.iter().filter_map(|it| it.name().strip_prefix("registry.k8s.io/etcd:")).collect();
    tags.sort_unstable();
    tags.dedup();
    assert_eq!(tags, ["3.5.32-0", "3.6.11-0", "3.7.0-0"]);
}

#[tokio::test]
async fn the_images_of_an_unknown_minor_are_those_that_its_kubeadm_lists() {
    let (mirror, (_folder, cache)) = (Mirror::start(), empty_cache());
    let kubeadm = "#!/bin/sh
[ \"$*\" = 'config images list --kubernetes-version v1.38.1' ] || exit 0
printf 'registry.k8s.io/%s\\n' kube-proxy:v1.38.1 coredns/coredns:v1.15.0 pause:3.11 etcd:3.7.2-0";
    for release in ["1.38.1", "1.38.2"] {
        mirror.release(release, "kubeadm", kubeadm.as_bytes());
    }
    let (mut artifacts, unknown) = (check(&binaries_at(mirror.url())).0, version("1.38.1"));
    artifacts.read_image_tags(&cache, unknown);
    assert!(artifacts.needs_asking(unknown) && !artifacts.needs_asking(version("1.37.9")));

    // The program is open for writing at first, as it is if another thread forks during its download.
    let program = catalog(&binaries_at(mirror.url()), "1.38.1").binary(Program::Kubeadm);
    let writer = File::options().append(true).open(cache.fetch(&program, &drop).await.unwrap().path).unwrap();
    let close_later = async move {
        tokio::time::sleep(Duration::from_millis(300)).await;
        drop(writer);
    };
    let list = artifacts.image_list(unknown);
    tokio::join!(cache.fetch(&list, &drop), close_later).0.unwrap();
    artifacts.read_image_tags(&cache, unknown);
    let catalog = artifacts.catalog(unknown, Architecture::Arm64);
    let names = ["etcd", "coredns", "pause"].map(|name| image(&catalog, name).name().replace("registry.k8s.io/", ""));
    assert_eq!(names, ["etcd:3.7.2-0", "coredns/coredns:v1.15.0", "pause:3.11"]);
    assert!(artifacts.all(None, unknown, &[Architecture::Arm64]).contains(&artifacts.image_list(unknown)));

    let refusal = failure(&cache, &artifacts.image_list(version("1.38.2"))).await;
    assert!(refusal.contains("does not name a release of etcd"), "{refusal}");
}

#[tokio::test]
async fn the_newest_patches_include_minors_that_came_out_after_orbiter() {
    let stable = |router: Router, (minor, text): (u16, &'static str)| {
        router.route(&format!("/release/stable-1.{minor}.txt"), get(async move || text))
    };
    let files = [(34, "v1.34.12"), (35, "<html>"), (37, "v1.37.4\n"), (38, "v1.38.1")];
    let server = Server::start(files.into_iter().fold(Router::new(), stable));
    let artifacts = check(&binaries_at(&server.url)).0;
    let newest = artifacts.newest_patches(34, Architecture::Amd64, &Default::default()).await.unwrap();
    assert_eq!(newest, ["1.34.12", "1.37.4", "1.38.1"].map(version));
}
