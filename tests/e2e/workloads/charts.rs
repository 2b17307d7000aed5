//! Charts from a chart repository and from an OCI registry, both on loopback and behind a login.

use std::path::PathBuf;

use axum::http::{HeaderMap, StatusCode, Uri};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_testkit::artifacts::{Registry, Server};
use orbiter_testkit::proxy::Proxy;

use super::helm::write_chart;
use super::*;

const PASSWORD: &str = Registry::PASSWORD;

fn packaged_chart(site: &Site) -> PathBuf {
    write_chart(site, "1.2.3");
    site.set_secret("password", PASSWORD);
    let folder = site.scratch("charts");
    site.by_hand(&format!("helm package {} --destination {}", site.dir().join("chart").display(), folder.display()));
    folder
}

/// Installs the chart, and shows that the source is needed no more once a bundle is made and `stop` has ended it.
fn install_from(site: &Site, source: &str, stop: impl FnOnce()) {
    let commit = |login: &str, color: &str| {
        let chart = format!("{{{source}, name: shop, version: 1.2.3, {login}}}");
        site.workloads(&[&format!(
            "shop: {{kind: HelmRelease, spec: {{namespace: NS, values: {{color: {color}}}, chart: {chart}}}}}"
        )]);
    };
    let login = "login: {username: reader, password: {secret: password}}";
    commit("", "blue");
    site.plan().exits(1).says("cannot fetch shop 1.2.3");
    commit(login, "blue");
    site.plan().exits(0).says("install the release");
    assert!(!site.cache_dir().join("charts").exists());
    site.converge();
    let cached = site.cache_dir().join("charts").read_dir().expect("a cache").flatten().next().expect("a chart").path();
    let whole = std::fs::read(&cached).expect("a file");
    std::fs::write(&cached, &whole[..whole.len() - 9]).expect("a file");
    let bundle = site.scratch("bundle.tar").display().to_string();
    site.run(&["bundle", &bundle]).exits(0).says("chart shop 1.2.3");
    assert_eq!(std::fs::read(&cached).expect("a file"), whole, "a damaged copy is fetched again");
    stop();
    std::fs::remove_file(cached).expect("a file");
    site.run(&["bundle", "--load", &bundle]).exits(0);
    commit(login, "green");
    assert!(!site.run(&["validate"]).exits(0).output().contains("unchecked"));
    site.converge();
    assert_eq!(site.get("configmap/shop")["data"]["color"], "green");
}

#[test]
fn installs_from_a_chart_repository() {
    let site = Site::new();
    let folder = packaged_chart(&site);
    site.by_hand(&format!("helm repo index {}", folder.display()));
    let serve = move |uri: Uri, headers: HeaderMap| async move {
        let expected = format!("Basic {}", BASE64_STANDARD.encode(format!("reader:{PASSWORD}")));
        if headers.get("authorization").is_none_or(|given| *given != expected) {
            return Err(StatusCode::UNAUTHORIZED);
        }
        std::fs::read(folder.join(uri.path().rsplit('/').next().unwrap())).map_err(|_| StatusCode::NOT_FOUND)
    };
    let server = Server::start(axum::Router::new().fallback(serve));
    install_from(&site, &format!("repository: '{}/'", server.url), || drop(server));
}

#[test]
fn installs_from_an_oci_registry() {
    let site = Site::new();
    let archive = packaged_chart(&site).join("shop-1.2.3.tgz");
    let storage = Registry::start();
    let registry = storage.with_login();
    let host = registry.url().trim_start_matches("http://").to_owned();
    let login = format!("--username reader --password {PASSWORD}");
    site.by_hand(&format!("helm push {} oci://{host}/charts --plain-http {login}", archive.display()));
    install_from(&site, &format!("repository: 'oci://{host}/charts', plainHttp: true"), || drop(registry));
}

#[test]
fn fetches_through_the_orbs_proxy() {
    let site = Site::new();
    let folder = packaged_chart(&site);
    site.by_hand(&format!("helm repo index {}", folder.display()));
    let serve = async move |uri: Uri| std::fs::read(folder.join(&uri.path()[1..])).map_err(|_| StatusCode::NOT_FOUND);
    let server = Server::start(axum::Router::new().fallback(serve));
    let proxy = Proxy::start([127, 0, 0, 1].into(), &[("charts", &server.url)]);
    let chart = format!("{{repository: '{}', name: shop, version: 1.2.3}}", proxy.url_of("charts"));
    site.workloads(&[&format!("shop: {{kind: HelmRelease, spec: {{namespace: NS, chart: {chart}}}}}")]);
    site.write("orb.yml", site.read("orb.yml") + &crate::egress::spec(&proxy));
    site.plan().exits(0).says("install the release");
}
