//! The Orb's `proxy` and `trustedCas`, with servers that can be reached in no other way.

use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, Uri};
use orbiter_testkit::artifacts::Server;
use orbiter_testkit::git::{HttpsServer, Origin, git};
use orbiter_testkit::ports::closed_port;
use orbiter_testkit::project::{Project, finish};
use orbiter_testkit::proxy::Proxy;
use parking_lot::Mutex;
use serde_json::json;

use crate::hosts::tree;

/// The Orb's `spec`, as a line of its tree.
pub fn spec(proxy: &Proxy) -> String {
    format!("spec: {}\n", json!({"proxy": {"url": proxy.url}, "trustedCas": proxy.ca}))
}

#[test]
fn git_takes_the_proxy_and_a_wrong_one_does_not_lock_the_next_commit_out() {
    let origin = Origin::empty();
    let server = HttpsServer::serve(&origin.bare());
    let proxy = Proxy::start(Ipv4Addr::LOCALHOST, &[("git", &server.url())]);
    let project = Project::new(&format!("kind: Orb\nname: demo\n{}", spec(&proxy)));
    let push = || project.git(&["push", "--quiet", &origin.bare().to_string_lossy(), "main"]);
    push();
    project.set_upstream(&format!("{}/infra.git", proxy.url_of("git")));
    let takeoff = |variables: &[(&str, &str)]| {
        let mut command = project.command(&["takeoff"]);
        finish(command.env("ORBITER_GIT_TOKEN", HttpsServer::TOKEN).envs(variables.iter().copied()), b"")
    };
    let applied = || git(&origin.bare(), &["show", "orbiter/state/demo:applied.json"]);
    let is_applied = || applied().contains(&project.git(&["rev-parse", "HEAD"]));
    takeoff(&[]).exits(0);
    assert!(is_applied());

    let (_socket, closed) = closed_port();
    project.commit_tree(&project.read("orb.yml").replace(&proxy.url, &format!("http://127.0.0.1:{closed}")));
    push();
    takeoff(&[("https_proxy", &proxy.url)]).exits(0);
    assert!(is_applied());
}

#[test]
fn a_clouds_api_is_asked_through_the_proxy_and_only_with_the_ca() {
    let asked = Arc::<Mutex<Vec<String>>>::default();
    let log = asked.clone();
    let server = Server::start(Router::new().fallback(async move |uri: Uri| {
        log.lock().push(uri.path().to_owned());
        (StatusCode::FORBIDDEN, r#"{"detail": "the cloud has heard"}"#)
    }));
    let proxy = Proxy::start(Ipv4Addr::LOCALHOST, &[("cloud", &server.url)]);
    let spec = json!({
        "zones": "lpg1", "api": {"url": proxy.url_of("cloud")}, "credentials": {"secret": "token"},
        "firewall": {"sshFrom": "198.51.100.7"}, "pools": {"a": {"size": "flex-8-4", "image": "debian-12", "count": 1}},
    });
    let providers = json!({"cloud": {"kind": "CloudscaleProvider", "spec": spec}});
    let mut tree =
        json!({"kind": "Orb", "name": "demo", "spec": {"proxy": {"url": {"secret": "proxy"}}}, "providers": providers});
    let project = Project::new(&tree.to_string());
    project.set_secret("token", "a-token");
    project.set_secret("proxy", proxy.url.replace("//", "//user:pass-of-the-proxy@") + "\n");
    project.run(&["plan"]).exits(1).says("certificate").never_says("pass-of-the-proxy");
    assert_eq!(asked.lock().len(), 0);

    project.commit("Add the secrets");
    tree["spec"]["trustedCas"] = json!(["ca.pem"]);
    project.write("ca.pem", proxy.ca.replace('\n', "\r\n"));
    project.write("orb.yml", tree.to_string());
    project.run(&["plan"]).exits(1).says("the cloud has heard");
    project.run(&["plan", "--offline"]).exits(0).says("change the proxy or the CAs");
}

#[test]
fn apt_and_dnf_take_the_proxy_and_the_ca_and_the_host_keeps_no_trace() {
    let (machines, project) = crate::repositories::set_up();
    let files = project.scratch("served");
    std::fs::create_dir(&files).unwrap();
    let archive = machines.exec("m1", "tar -c -C /srv deb rpm", &[]).stdout;
    finish(std::process::Command::new("tar").arg("-xC").arg(&files), &archive).exits(0);
    let serve = async move |uri: Uri| std::fs::read(files.join(&uri.path()[1..])).map_err(|_| StatusCode::NOT_FOUND);
    let server = Server::start(Router::new().fallback(serve));
    let proxy = Proxy::start(machines.bastion_address(), &[("packages", &server.url)]);
    let install = |package: &str, repository: serde_json::Value| {
        let host = json!({"packages": [package], "repositories": {"own": repository}});
        project.apply_tree(&(tree(&machines, &host.to_string()) + &spec(&proxy))).exits(0);
    };
    let url = |folder: &str| format!("{}/{folder}", proxy.url_of("packages"));
    install("demo", json!({"apt": url("deb"), "suite": "stable", "key": "right.asc"}));
    assert!(machines.read("m1", "/etc/orbiter/proxy.env").unwrap().contains(&machines.address("m1").to_string()));
    machines.run("m1", "dpkg-query -W demo; rm /usr/bin/apt-get");
    install("other", json!({"dnf": url("rpm"), "key": "right.asc"}));
    machines.run("m1", "HOME=/root rpm -q other");

    project.apply_tree(&tree(&machines, "{}")).exits(0);
    assert!(!machines.succeeds("m1", "test -e /etc/orbiter"));
}

#[test]
fn what_cannot_be_a_proxy_a_ca_a_registry_or_a_range_is_a_mistake() {
    let project = Project::new(include_str!("fixtures/egress-mistakes.yml"));
    let run = project.run(&["validate"]).exits(2).says("would be no secret").says("\"a b\" is no domain");
    let run = run.says("missing.pem").says("not a certificate in PEM").says("is not the host of a registry");
    run.says("differ in their families").says("up to a /48").never_says("hunter22");
}
