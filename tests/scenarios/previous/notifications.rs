//! Both daemons take their credentials from files, and send the same notifications.

use std::sync::Arc;
use std::time::Duration;

use axum::http::Uri;
use axum::{Json, Router};
use orbiter_testkit::artifacts::Server;
use orbiter_testkit::project::{Project, holds_within};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::EMPTY;
use super::Release::{self, Current, Previous};
use super::daemon::{Daemon, TOKEN};
use super::replies::assert_has_fields;

/// The message to Slack and the commit status that announce a converged orb.
fn announcements(release: Release, forge: &str) -> Value {
    let received = Arc::new(Mutex::new(json!({})));
    let shared = received.clone();
    let record = move |uri: Uri, Json(body): Json<Value>| async move {
        shared.lock()[if uri.path() == "/slack" { "slack" } else { "status" }] = body;
    };
    let server = Server::start(Router::new().fallback(record));
    let url = &server.url;

    let project = Project::new(EMPTY);
    project.write("../token", TOKEN);
    project.write("../slack", format!("{url}/slack"));
    let line = format!(
        "daemon --listen 127.0.0.1:0 --status-token-file ../token --webhook-secret-file ../token \
         --slack-url-file ../slack --forge {forge} --forge-token-file ../token --forge-api {url} \
         --forge-project acme/fleet --page-url {url}/page"
    );
    let daemon = Daemon::launch(&project, release.command(&project, &line).env("NO_PROXY", "127.0.0.1"));
    daemon.assert_routes_answer();
    let has_both = || {
        let received = received.lock();
        received["slack"].is_object() && received["status"]["state"] == "success"
    };
    assert!(holds_within(Duration::from_secs(30), has_both), "{release:?} sent {:#}", *received.lock());
    daemon.stop();
    let sent = received.lock().clone();
    let status = sent["status"].to_string();
    assert!(status.contains("orbiter/demo") && status.contains(&format!("{url}/page")), "{release:?}: {status}");
    sent
}

#[test]
fn slack_and_each_forge_get_the_same_fields() {
    for forge in ["github", "gitlab", "gitea"] {
        assert_has_fields(forge, &announcements(Previous, forge), &announcements(Current, forge));
    }
}
