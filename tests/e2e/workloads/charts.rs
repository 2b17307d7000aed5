//! Charts from a chart repository and from an OCI registry, both on loopback and behind a login.

use std::path::PathBuf;

use axum::http::{HeaderMap, StatusCode, Uri};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_testkit::artifacts::{Registry, Server};
use orbiter_testkit::proxy::Proxy;

use super::helm::write_chart;
use super::*;

const PASSWORD: &str = Registry::PASSWORD;

fn packaged_chart(orb: &Orb) -> PathBuf {
    write_chart(orb, "1.2.3");
    orb.file("chart/crds/widgets.yaml", WIDGETS);
    orb.set_secret("password", format!("\u{feff}{PASSWORD}\r\n"));
    let folder = orb.scratch("charts");
    orb.by_hand(&format!("helm package {} --destination {}", orb.dir().join("chart").display(), folder.display()));
    folder
}

/// Installs the chart, and shows that the source is needed no more once a bundle is made and `stop` has ended it.
fn install_from(orb: &Orb, source: &str, stop: impl FnOnce()) {
    let commit = |login: &str, color: &str| {
        let chart = format!("{{{source}, name: shop, version: 1.2.3, {login}}}");
        let spec = format!("{{namespace: NS, values: {{color: {color}}}, chart: {chart}}}");
        orb.workloads(&[&format!("shop: {{kind: HelmRelease, spec: {spec}}}")]);
    };
    let login = "login: {username: reader, password: {secret: password}}";
    commit("", "blue");
    orb.plan().exits(1).says("cannot fetch shop 1.2.3");
    commit(login, "blue");
    orb.plan().exits(0).says("install the release");
    assert!(!orb.cache_dir().join("charts").exists());
    orb.converge();
    let cached = orb.cache_dir().join("charts").read_dir().expect("a cache").flatten().next().expect("a chart").path();
    let whole = std::fs::read(&cached).expect("a file");
    std::fs::write(&cached, &whole[..whole.len() - 9]).expect("a file");
    let bundle = orb.scratch("bundle.tar").display().to_string();
    orb.run(&["bundle", &bundle]).exits(0).says("chart shop 1.2.3");
    assert_eq!(std::fs::read(&cached).expect("a file"), whole, "a damaged copy is fetched again");
    stop();
    std::fs::remove_file(cached).expect("a file");
    orb.by_hand("kubectl delete configmap/shop");
    orb.takeoff().exits(3).says("the chart's CRDs are unchecked");
    assert_eq!(orb.get("configmap/shop")["data"]["color"], "blue", "a repair needs no chart");
    orb.run(&["bundle", "--load", &bundle]).exits(0);
    commit(login, "green");
    orb.run(&["validate"]).exits(0).never_says("unchecked");
    orb.converge();
    assert_eq!(orb.get("configmap/shop")["data"]["color"], "green");
}

#[test]
fn installs_from_a_chart_repository() {
    let orb = Orb::new();
    let folder = packaged_chart(&orb);
    orb.by_hand(&format!("helm repo index {}", folder.display()));
    let serve = move |uri: Uri, headers: HeaderMap| async move {
        let expected = format!("Basic {}", BASE64_STANDARD.encode(format!("reader:{PASSWORD}")));
        if headers.get("authorization").is_none_or(|given| *given != expected) {
            return Err(StatusCode::UNAUTHORIZED);
        }
        std::fs::read(folder.join(uri.path().rsplit('/').next().unwrap())).map_err(|_| StatusCode::NOT_FOUND)
    };
    let server = Server::start(axum::Router::new().fallback(serve));
    install_from(&orb, &format!("repository: '{}/'", server.url), || drop(server));
}

#[test]
fn installs_from_an_oci_registry() {
    let orb = Orb::new();
    let archive = packaged_chart(&orb).join("shop-1.2.3.tgz");
    let storage = Registry::start();
    let registry = storage.with_login();
    let host = registry.url().trim_start_matches("http://").to_owned();
    let login = format!("--username reader --password {PASSWORD}");
    orb.by_hand(&format!("helm push {} oci://{host}/charts --plain-http {login}", archive.display()));
    install_from(&orb, &format!("repository: 'oci://{host}/charts', plainHttp: true"), || drop(registry));
}

#[test]
fn fetches_through_the_orbs_proxy() {
    let orb = Orb::new();
    let folder = packaged_chart(&orb);
    orb.by_hand(&format!("helm repo index {}", folder.display()));
    let serve = async move |uri: Uri| std::fs::read(folder.join(&uri.path()[1..])).map_err(|_| StatusCode::NOT_FOUND);
    let server = Server::start(axum::Router::new().fallback(serve));
    let proxy = Proxy::start([127, 0, 0, 1].into(), &[("charts", &server.url)]);
    let chart = format!("{{repository: '{}', name: shop, version: 1.2.3}}", proxy.url_of("charts"));
    orb.workloads(&[&format!("shop: {{kind: HelmRelease, spec: {{namespace: NS, chart: {chart}}}}}")]);
    orb.write("orb.yml", orb.read("orb.yml") + &crate::egress::spec(&proxy));
    orb.plan().exits(0).says("install the release");
}
