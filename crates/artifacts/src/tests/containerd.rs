//! Both sources' archives in a real containerd.

use std::fs;

use orbiter_testkit::Machines;
use orbiter_testkit::artifacts::Upstream;

use super::{catalog, empty_cache, image, shared};
use crate::{Artifact, NodeRole, Program};

#[tokio::test]
async fn containerd_imports_the_images_under_their_names_and_runs_them() {
    let not_run = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];
    let upstream = Upstream::with_empty_images("1.34.3", &not_run).await.unwrap();
    let (_folder, cache) = empty_cache();
    let official = catalog(&format!("mirrors: {}", upstream.mirrors()), "1.34.3");
    let assembled = catalog("source: conda-forge", "1.34.3");
    let machines = Machines::boot(1);
    machines.run("m1", "systemctl start containerd");

    let pulled = official.images(NodeRole::ControlPlane).into_iter().map(|image| (cache.clone(), image));
    for (cache, image) in pulled.chain([(shared(), image(&assembled, "etcd"))]) {
        let archive = fs::read(cache.fetch(&image, &drop).await.unwrap().path).unwrap();
        let import = machines.exec("m1", "ctr images import - && ctr images list --quiet", &archive);
        assert!(String::from_utf8_lossy(&import.stdout).lines().any(|name| name == image.name()), "{import:?}");
    }
    let run =
        |image: Artifact, command: &str| machines.run("m1", &format!("ctr run --rm {} c {command}", image.name()));
    assert!(run(image(&assembled, "etcd"), "etcd --version").contains("etcd Version: 3.5"));
    let newer_flags = "--feature-gates=InitialCorruptCheck=true --watch-progress-notify-interval=5s";
    assert!(run(image(&official, "etcd"), &format!("etcd {newer_flags} --version")).contains("etcd Version: 3.5"));
    assert!(run(image(&official, "kube-proxy"), "nft --version").contains("nftables v"));

    machines.write("m1", "/etc/dns/Corefile", ".:53 {\n  cache 30 {\n    disable success cluster.local\n  }\n}\n");
    let (pause, coredns) = (official.pause_image(), image(&official, "coredns"));
    let names = format!("pause={pause} coredns={}", coredns.name());
    machines.run("m1", &format!("{names}\n{}", include_str!("stay_up.sh")));

    for program in [Program::Kubeadm, Program::Etcdutl] {
        let fetched = cache.fetch(&official.binary(program), &drop).await.unwrap();
        assert_eq!(fetched.sha256, shared().fetch(&assembled.binary(program), &drop).await.unwrap().sha256);
    }
}
