//! The real packages, through micromamba and mmdebstrap. Images are unpacked, and their programs run inside them.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use orbiter_testkit::artifacts::{read_image, sha256};
use orbiter_testkit::project::finish;
use serde_json::Value;
use tempfile::TempDir;

use super::{catalog, empty_cache, failure, image, shared};
use crate::{Artifact, NodeRole, Program};

const SOURCE: &str = "source: conda-forge";

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

struct Container {
    root: TempDir,
    config: Value,
}

impl Container {
    async fn of(image: &Artifact) -> Self {
        let (config, layer) = read_image(&shared().fetch(image, &drop).await.unwrap().path).unwrap();
        let root = tempfile::tempdir().unwrap();
        // If this process wrote the programs, another test's child could inherit one open, and so keep it from running.
        finish(Command::new("tar").args(["-xf", "-", "-C"]).arg(root.path()), &layer).exits(0);
        Self { root, config }
    }

    /// Runs the entrypoint with these arguments, where it sees no file but the image's.
    fn run(&self, arguments: &[&str]) -> String {
        let words = |key: &str| serde_json::from_value::<Vec<String>>(self.config[key].clone()).unwrap();
        let mut command = Command::new("/usr/bin/unshare");
        command.args(["--map-root-user", "--net", "--root"]).arg(self.root.path());
        command.env_clear().envs(words("Env").iter().filter_map(|pair| pair.split_once('=')));
        output(command.args(words("Entrypoint")).args(arguments))
    }
}

#[tokio::test]
async fn every_image_of_a_control_plane_runs_and_is_the_version_of_its_tag() {
    let catalog = catalog(SOURCE, "1.34.3");
    for (name, argument, expected) in [
        ("kube-apiserver", "--version", "v1.34.3"),
        ("kube-controller-manager", "--version", "v1.34.3"),
        ("kube-scheduler", "--version", "v1.34.3"),
        ("kube-proxy", "--version", "v1.34.3"),
        ("coredns", "-version", &catalog.coredns_tag()[1..]),
        ("etcd", "--version", catalog.etcd_tag().trim_end_matches("-0")),
    ] {
        let version = Container::of(&image(&catalog, name)).await.run(&[argument]);
        assert!(version.contains(expected), "{name}: {version}");
    }
    assert_eq!(Container::of(&image(&catalog, "pause")).await.run(&["-v"]), "");
}

#[tokio::test]
async fn the_images_are_those_that_kubeadm_asks_for() {
    let kubeadm = shared().fetch(&catalog(SOURCE, "1.34.3").binary(Program::Kubeadm), &drop).await.unwrap();
    let asked = output(Command::new(kubeadm.path).args(["config", "images", "list", "--kubernetes-version=1.34.3"]));
    let listed = catalog("source: upstream", "1.34.3").images(NodeRole::ControlPlane);
    // etcd is of kubeadm's minor, at the patch that etcd's upgrade path needs.
    let asked = asked.replace("etcd:3.6.5-0", "etcd:3.6.11-0");
    assert_eq!(listed.iter().map(Artifact::name).collect::<BTreeSet<_>>(), asked.lines().collect());
}

#[tokio::test]
async fn the_binaries_run_on_the_host() {
    for (program, arguments, expected) in
        [(Program::Kubelet, &["--version"][..], "v1.34.3"), (Program::Etcdutl, &["version"], "3.5.16")]
    {
        let binary = shared().fetch(&catalog(SOURCE, "1.34.3").binary(program), &drop).await.unwrap();
        assert!(output(Command::new(binary.path).args(arguments)).contains(expected), "{program:?}");
    }
}

#[tokio::test]
async fn busybox_and_curl_make_a_shell_a_server_and_a_client() {
    let tools = image(&catalog("images: [{name: example.org/tools:1, packages: [busybox, curl]}]", "1.34.3"), "tools");
    let script = "ip link set lo up; echo hello >/tmp/index.html; timeout 60 httpd -f -p 8080 -h /tmp >/tmp/log 2>&1 &
        curl -s --retry 20 --retry-connrefused --retry-delay 1 http://127.0.0.1:8080; wget -qO- http://127.0.0.1:8080
        kill $!";
    let container = Container::of(&tools).await;
    // The shell opens /dev/null for a command in the background.
    fs::create_dir(container.root.path().join("dev")).unwrap();
    fs::write(container.root.path().join("dev/null"), "").unwrap();
    assert_eq!(container.run(&["/bin/sh", "-c", script]), "hello\nhello\n");
}

#[tokio::test]
async fn an_image_of_conda_packages_gets_their_libraries() {
    let spec = "images: [{name: localhost/zstd:1, from: conda-forge, packages: [zstd]}]";
    let zstd = image(&catalog(spec, "1.34.3"), "zstd");
    assert!(Container::of(&zstd).await.run(&["zstd", "--version"]).contains("Zstandard"));
}

#[tokio::test]
async fn the_same_packages_give_the_same_image() {
    let pause = image(&catalog(SOURCE, "1.34.3"), "pause");
    let (folder, cache) = empty_cache();
    let first = cache.fetch(&pause, &drop).await.unwrap();
    fs::remove_dir_all(first.path.parent().unwrap()).unwrap();

    // A second download would differ from the first only in the times of its files.
    let entries = fs::read_dir(folder.path().join("artifacts")).unwrap().map(|entry| entry.unwrap().path());
    let [packages] = &entries.collect::<Vec<_>>()[..] else { panic!("the image has one set of packages") };
    let mut later = tar::Builder::new(Vec::new());
    let mut archive = tar::Archive::new(fs::File::open(packages.join("file")).unwrap());
    for entry in archive.entries().unwrap().raw(true) {
        let entry = entry.unwrap();
        let mut header = entry.header().clone();
        header.set_mtime(header.mtime().unwrap() + 60);
        header.set_cksum();
        later.append(&header, entry).unwrap();
    }
    let later = later.into_inner().unwrap();
    fs::write(packages.join("sha256"), sha256(&later)).unwrap();
    fs::write(packages.join("file"), &later).unwrap();

    assert_eq!(cache.fetch(&pause, &drop).await.unwrap().sha256, first.sha256);
    assert!(fs::read(packages.join("file")).unwrap() == later, "the packages were downloaded again");
}

#[tokio::test]
async fn says_what_the_packages_lack() {
    let (_folder, cache) = empty_cache();
    let message = failure(&cache, &catalog(SOURCE, "1.34.999").binary(Program::Kubeadm)).await;
    assert!(message.contains("1.34.999") && message.contains("conda-forge lacks this package or version"), "{message}");
    let extra = |keys: &str| image(&catalog(&format!("images: [{{name: localhost/x:1, {keys}}}]"), "1.34.3"), "/x:");
    let message = failure(&cache, &extra("packages: [busybox=0.0]")).await;
    assert!(message.contains("Debian lacks one of these versions"), "{message}");
    let message = failure(&shared(), &extra("packages: [busybox, curl], programs: [vim]")).await;
    assert!(message.contains("the packages have no program vim"), "{message}");
}
