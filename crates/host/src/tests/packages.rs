//! Packages, with the host's real apt and a repository of its own.

use orbiter_engine::plan::{Impact, WaitKind};

use super::*;

/// Versions 1 and 2 of `demo` in a repository that apt does not know yet. While /hold exists, installing one hangs.
const REPOSITORY: &str = r#"
mkdir -p /repo /deb/DEBIAN /deb/etc; cd /repo
install -m 640 -g adm /dev/null /deb/etc/demo.conf
printf '#!/bin/sh\necho $PPID >/dpkg-pid\nwhile [ -e /hold ]; do sleep 0.05; done\n' >/deb/DEBIAN/postinst
chmod 755 /deb/DEBIAN /deb/DEBIAN/postinst
for version in 1 2; do
  printf 'Package: demo\nVersion: %s\nArchitecture: all\nMaintainer: none\nProvides: alias\nDescription: demo\n' \
    $version >/deb/DEBIAN/control
  dpkg-deb -b /deb demo$version.deb
  cat /deb/DEBIAN/control >>Packages
  printf 'Filename: ./demo%s.deb\nSize: %s\nSHA256: %s\n\n' $version "$(stat -c %s demo$version.deb)" \
    "$(sha256sum demo$version.deb | cut -c-64)" >>Packages
done
rm -f /etc/apt/sources.list /etc/apt/sources.list.d/*
"#;
const VERSION: &str = "dpkg-query -W -f '${db:Status-Status} ${Version}' demo";

pub fn boot() -> Rig {
    let rig = Rig::boot(1);
    rig.run(REPOSITORY);
    rig
}

pub fn package(name: &str, version: Option<&str>) -> DesiredHost {
    let source = with_files(&[("/etc/apt/sources.list.d/demo.list", "deb [trusted=yes] file:/repo ./\n")]);
    DesiredHost { packages: [(name.to_owned(), version.map(str::to_owned))].into(), ..source }
}

#[tokio::test]
async fn a_file_keeps_the_attributes_of_the_one_that_its_package_brings_in_the_same_step() {
    let (rig, mut desired) = (boot(), package("demo", None));
    let inherits = orbiter_engine::model::InheritedAttributes { mode: true, owner: true, group: true };
    desired.files.insert("/etc/demo.conf".to_owned(), DesiredFile { inherits, ..plain_file("ours") });
    rig.apply(&desired).await.unwrap();
    assert_eq!(rig.converge(&desired).await, ["track /etc/demo.conf"]);
    assert_eq!(rig.run("stat -c '%a %G %s' /etc/demo.conf"), "640 adm 4\n");
}

#[tokio::test]
async fn a_package_is_installed_from_a_managed_source_pinned_and_left_behind() {
    let rig = boot();
    rig.converge(&package("demo", None)).await;
    assert_eq!(rig.run(VERSION), "installed 2");
    assert_eq!(rig.plan(&package("demo", Some("1"))).await.plan.steps[0].impact(), Impact::Disruptive);
    assert_eq!(rig.converge(&package("demo", Some("1"))).await, ["change demo from 2 to 1"]);
    assert_fails(rig.apply(&package("demo", Some("3"))).await, "apt cannot install demo=3");
    assert_fails(rig.apply(&package("dem.", None)).await, "apt cannot install dem.");
    rig.converge(&DesiredHost::default()).await;
    assert_eq!(rig.run(VERSION), "installed 1");
    assert_fails(rig.apply(&package("alias", None)).await, "only a name that other packages provide");
}

#[tokio::test]
async fn an_install_names_what_it_would_remove_and_a_listed_package_is_safe_from_autoremove() {
    let rig = boot();
    rig.run("cd /deb; sed -i '/^Provides/d; s/^Package: demo/Package: rival\\nConflicts: demo/' DEBIAN/control");
    rig.run("dpkg-deb -b /deb /rival.deb; dpkg -i /rival.deb; apt-mark auto rival");
    assert!(rig.converge(&package("rival", None)).await.contains(&"mark rival as manually installed".into()));
    assert_eq!(rig.run("apt-mark showauto rival"), "");

    let desired = package("demo", None);
    assert_fails(rig.apply(&desired).await, "apt would remove other packages");
    let step = rig.plan(&desired).await.plan.steps.remove(0);
    assert_eq!(step.losses().map(|loss| loss.name.as_str()).collect::<Vec<_>>(), ["package rival"]);
    assert!(rig.succeeds("dpkg -s rival"));
    assert_eq!(rig.converge(&desired).await, ["install demo, which removes rival"]);
}

#[tokio::test]
async fn the_holder_of_a_package_lock_is_named_and_waited_for() {
    let rig = boot();
    let desired = package("demo", None);
    for lock in ["/var/lib/apt/lists/lock", "/var/lib/dpkg/lock-frontend"] {
        let early = rig.plan(&desired).await.plan.steps.pop().unwrap();
        rig.run(&format!("touch {lock}; systemd-run -q -u holder socat -u EXEC:'sleep 1d' OPEN:{lock},setlk"));
        eventually("the lock shows", async || !rig.plan(&desired).await.plan.waiting.is_empty()).await;
        let wait = rig.plan(&desired).await.plan.waiting.remove(0);
        let text = &wait.message.text;
        assert!(text.contains("socat") && text.contains(lock) && wait.wait_kind == WaitKind::Soon, "{text}");

        // A step that was planned before the lock was taken waits too.
        let mut work = (early.work)(steps::context());
        assert!(tokio::time::timeout(Duration::from_secs(3), &mut work).await.is_err());
        rig.run("systemctl is-active holder; systemctl stop holder; systemctl reset-failed");
        work.await.unwrap();
        assert_eq!(rig.run(VERSION), "installed 2");
        rig.run("dpkg -P demo");
    }
}

#[tokio::test]
async fn an_interrupted_dpkg_is_finished() {
    let rig = boot();
    rig.run("touch /hold; systemd-run -q -u doomed dpkg -i /repo/demo2.deb");
    rig.wait_until("test -s /dpkg-pid").await;
    rig.run("kill -s KILL $(cat /dpkg-pid); rm /hold; while test -e /proc/$(cat /dpkg-pid); do sleep 0.05; done");
    assert_eq!(rig.run(VERSION), "half-configured 2");
    rig.converge(&package("demo", None)).await;
    assert_eq!(rig.run(VERSION), "installed 2");
}

#[tokio::test]
async fn dpkg_is_asked_again_only_once_its_records_or_apts_have_changed() {
    let (rig, desired) = (boot(), package("demo", None));
    rig.converge(&desired).await;
    rig.run("printf '#!/bin/sh\\necho >>/asked; exec /usr/bin/dpkg-query \"$@\"' >/usr/local/bin/dpkg-query");
    rig.run("chmod 755 /usr/local/bin/dpkg-query");
    assert_eq!(rig.converge(&desired).await, [""; 0]);
    assert_eq!(rig.machines.read("m1", "/asked"), None);

    rig.run("apt-mark auto demo");
    assert_eq!(rig.converge(&desired).await.len(), 1);
    assert!(rig.machines.read("m1", "/asked").is_some());
    rig.run("dpkg --remove demo");
    rig.converge(&desired).await;
    assert_eq!(rig.run(VERSION), "installed 2");
}
