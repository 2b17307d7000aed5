//! Bundles of binaries and images. `workloads/charts.rs` has those of charts, and the scenario `inside` a takeoff.

use std::fs;
use std::process::Command;

use orbiter_testkit::artifacts::{Upstream, sha256};
use orbiter_testkit::project::{Project, finish};

fn tree(mirrors: &str) -> String {
    include_str!("fixtures/bundle-tree.yml").replace("$MIRRORS", mirrors)
}

#[tokio::test]
async fn a_bundle_stands_in_for_every_server() {
    // The images of etcd and pause stand for all that have content.
    let empty = ["coredns/coredns", "kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler"];
    let upstream = Upstream::with_empty_images("1.34.3", &empty).await.unwrap();
    let [online, offline] = [(); 2].map(|()| Project::new(&tree(&upstream.mirrors())));
    let [first, second] = ["first.tar", "second.tar"].map(|name| online.scratch(name).display().to_string());
    let made = online.run(&["bundle", &first, "--json"]).exits(0).json();
    assert_eq!(made["items"].as_array().unwrap().len(), 18, "eleven programs and seven images: {made:#}");
    assert_eq!(made["sha256"], sha256(&fs::read(&first).unwrap()));
    let notice =
        "clusters/main/workloads/shop runs example.org/shop:1, which is left out; list it in `artifacts.images`";
    assert_eq!(made["notices"], serde_json::json!([notice]));

    drop(upstream);
    offline.run(&["bundle", "--load", &first]).exits(0).says("kubelet v1.34.3");
    assert_eq!(offline.run(&["bundle", &second, "--json"]).exits(0).json()["sha256"], made["sha256"]);
}

#[test]
fn a_bad_bundle_is_refused_and_leaves_nothing_in_the_cache() {
    let project = Project::blank();
    let load = |format: u8, second: &str, content: &str, keep: usize| {
        let item = |path| serde_json::json!({"name": "x", "path": path, "size": 4, "digest": format!("sha256:{}", sha256(b"good"))});
        let items = [item("charts/a.tgz"), item(second)];
        project.write("bundle.json", serde_json::json!({"format": format, "items": items}).to_string());
        project.write("charts/a.tgz", "good");
        project.write("artifacts/b/file", content);
        let mut tar = Command::new("tar");
        tar.args(["-c", "bundle.json", "charts/a.tgz", "artifacts/b/file"]).current_dir(project.dir());
        let archive = tar.output().unwrap().stdout;
        project.write("a.tar", &archive[..keep.min(archive.len())]);
        project.run(&["bundle", "--load", "a.tar"])
    };
    for (run, cause) in [
        (load(1, "artifacts/b/file", "evil", usize::MAX), "its x is damaged; copy it again"),
        (load(1, "artifacts/b/file", "good", 2048), "it lacks x"),
        (load(1, "artifacts/b/file", "good", 100), "it is not a bundle"),
        (load(1, "artifacts/../file", "good", usize::MAX), "its list of files is damaged"),
        (load(2, "artifacts/b/file", "good", usize::MAX), "upgrade Orbiter"),
        (project.run(&["bundle", "--load", "none.tar"]), "cannot load none.tar"),
    ] {
        run.exits(1).says(cause);
    }
    assert_eq!(finish(Command::new("find").arg(project.home()).args(["-type", "f"]), b"").exits(0).stdout, "");
    load(1, "artifacts/b/file", "good", usize::MAX).exits(0);
    assert_eq!(fs::read_to_string(project.cache_dir().join("artifacts/b/file")).unwrap(), "good");
}
