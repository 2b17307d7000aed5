//! Runs the scripts that Orbiter is compared with, on the same artifacts and kubeadm patches that Orbiter sends.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use orbiter_artifacts::{
    Architecture, Artifact, ArtifactCache, ArtifactCatalog, ArtifactSource, Artifacts, NodeRole, Program,
};
use orbiter_testkit::cluster::Cluster;

use crate::daemon::RUNTIME;
use crate::figures::timed;

const STARTUP_PROBE: &str = include_str!("../../../crates/cluster/src/kubeadm/files/startup-probe.yaml");
const COREDNS_PATCH: &str = include_str!("../../../crates/cluster/src/kubeadm/hardening/coredns-patch.yaml");

pub fn catalog(version: &str) -> ArtifactCatalog {
    let architecture = Architecture::from_uname(std::env::consts::ARCH).expect("a known architecture");
    Artifacts::from(ArtifactSource::CondaForge).catalog(version.parse().expect("a version"), architecture)
}

/// Fills the cache with all that a cluster of this version needs, so that no timed run downloads anything.
pub fn fetch_all(cluster: &Cluster, version: &str) {
    let catalog = catalog(version);
    let programs = [Program::Kubeadm, Program::Kubelet, Program::Etcdutl].map(|program| catalog.binary(program));
    for artifact in programs.into_iter().chain(catalog.runtime()).chain(catalog.images(NodeRole::ControlPlane)) {
        fetch(cluster, &artifact);
    }
}

fn fetch(cluster: &Cluster, artifact: &Artifact) -> PathBuf {
    let cache = ArtifactCache::new(&cluster.project.cache_dir());
    RUNTIME.block_on(cache.fetch(artifact, &drop)).expect("an artifact").path
}

/// A path in the script's folder, whose parents exist.
fn place(cluster: &Cluster, name: &str) -> PathBuf {
    let path = cluster.project.scratch(name);
    fs::create_dir_all(path.parent().expect("it is in a folder")).expect("a new folder");
    path
}

pub fn write(cluster: &Cluster, name: &str, content: &str) {
    fs::write(place(cluster, name), content).expect("a new file");
}

/// Lays out the folder that lib.sh describes, and returns the seconds that the script takes in it.
pub fn time(cluster: &Cluster, script: &str, version: &str, arguments: &[String]) -> f64 {
    let catalog = catalog(version);
    let offer = |name: String, artifact: &Artifact| {
        symlink(fetch(cluster, artifact), place(cluster, &name)).expect("a new link");
    };
    for program in [Program::Kubeadm, Program::Kubelet] {
        offer(format!("programs/{}", program.name()), &catalog.binary(program));
    }
    for program in catalog.runtime() {
        offer(format!("runtime/{}", program.name()), &program);
    }
    for (folder, role) in [("control-plane", NodeRole::ControlPlane), ("worker", NodeRole::Worker)] {
        for (number, image) in catalog.images(role).iter().enumerate() {
            offer(format!("{folder}/{number}"), image);
        }
    }
    for pod in ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
        write(cluster, &format!("settings/patches/{pod}.yaml"), &STARTUP_PROBE.replace("$POD", pod));
    }
    write(cluster, "settings/patches/corednsdeployment.yaml", COREDNS_PATCH);
    let ssh_config = format!(
        "User root\nIdentityFile {}\nUserKnownHostsFile known_hosts\nStrictHostKeyChecking accept-new\n\
         Ciphers aes128-gcm@openssh.com\nKexAlgorithms curve25519-sha256\n",
        cluster.machines.key_file().display()
    );
    write(cluster, "ssh_config", &ssh_config);
    let mut bash = Command::new("bash");
    bash.args(["-c", &[include_str!("lib.sh"), script].concat(), "script"]).args(arguments);
    bash.env("PAUSE", catalog.pause_image()).env("VERSION", version).env("HOME", cluster.project.home());
    let (seconds, run) = timed(bash.current_dir(cluster.project.scratch("")));
    let is_note = |line: &&str| line.split_once(" s: ").is_some_and(|(time, _)| time.parse::<u32>().is_ok());
    run.stderr.lines().filter(is_note).for_each(|line| eprintln!("    {line}"));
    eprintln!("by script: {seconds:.1} s");
    seconds
}
