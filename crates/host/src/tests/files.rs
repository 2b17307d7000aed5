//! Files and sysctls: writes, diffs, refusals and the return of the originals.

use orbiter_engine::secret::Secret;

use super::*;

async fn diffs(rig: &Rig, desired: &DesiredHost) -> Vec<Option<String>> {
    let steps = rig.plan(desired).await.plan.steps;
    steps.into_iter().flat_map(|step| step.actions).map(|action| action.diff).collect()
}

#[tokio::test]
async fn what_was_there_before_us_comes_back_and_the_rest_goes() {
    let mut rig = Rig::boot(1);
    rig.run("mkdir /w; cd /w; echo old >old; chown daemon old; chmod 640 old; echo far >far; ln -s far link");
    rig.run("cd /w; ln -s nowhere dangling; echo same >same");
    let listing = "cd /w; find . -printf '%p %y %m %u %l\\n' | sort; cat old far same";
    let before = rig.run(listing);
    let paths = ["/w/dangling", "/w/link", "/w/new/deep/file", "/w/old", "/w/same"];
    let desired = with_files(&paths.map(|path| (path, "same\n")));
    let written = paths[..4].iter().map(|path| format!("write {path}"));
    let expected: Vec<_> =
        ["mark the machine".into()].into_iter().chain(written).chain(["track /w/same".into()]).collect();
    assert_eq!(rig.converge(&desired).await, expected);
    assert_eq!(rig.run("cd /w; cat far link new/deep/file; stat -c '%a %U' old"), "far\nsame\nsame\n644 root\n");

    // This drift changes neither size nor time, and its repair must not save it as the original.
    rig.run("cd /w; touch -r old /time; echo lame >old; touch -r /time old");
    assert_eq!(diffs(&rig, &desired).await, [Some("- lame\n+ same".to_owned())]);
    assert_eq!(rig.converge(&desired).await, ["write /w/old"]);

    let fewer = with_files(&[("/w/link", "same\n"), ("/w/dangling", "same\n"), ("/w/same", "same\n")]);
    assert_eq!(rig.converge(&fewer).await, ["remove /w/new/deep/file", "restore /w/old"]);
    rig.goal = Goal::Absent;
    assert_eq!(rig.converge(&fewer).await.last().unwrap(), "remove the machine's mark");
    assert_eq!(rig.run(listing), before);
    assert!(rig.succeeds("! test -e /var/lib/orbiter"));
}

#[tokio::test]
async fn mounted_files_are_written_in_place_and_acls_are_kept() {
    let rig = Rig::boot(1);
    rig.run("echo old >/source; touch /mounted; mount --bind /source /mounted; ln -s /dev/null /masked");
    let mut desired = with_files(&[("/mounted", "new\n"), ("/masked", "new\n")]);
    desired.files.get_mut("/mounted").unwrap().mode = 0o640;
    rig.converge(&desired).await;
    assert_eq!(rig.run("cat /source /masked; stat -c %a /source"), "new\nnew\n640\n");
    rig.converge(&DesiredHost::default()).await;
    assert_eq!(rig.run("cat /mounted; stat -c %a /source; readlink /masked"), "old\n644\n/dev/null\n");

    let covered = with_files(&[("/covered", "ours")]);
    rig.converge(&covered).await;
    rig.run("echo theirs >/theirs; mount --bind /theirs /covered");
    assert_fails(rig.apply(&covered).await, "another file has been mounted over /covered");
    assert_eq!(rig.run("umount /covered; cat /theirs"), "theirs\n");
    rig.converge(&DesiredHost::default()).await;

    rig.run("mount -o remount,bind,ro /mounted");
    assert_fails(rig.apply(&with_files(&[("/mounted", "new")])).await, "/mounted, which is a mount point");
    assert_eq!(rig.converge(&DesiredHost::default()).await, ["restore /mounted"]);

    // The machines have no setfacl. This is the kernel's form of an ACL that lets the user daemon read.
    let set_acl = r#"perl -e '($path, $name) = @ARGV;
        $acl = pack("V(vvV)*", 2, 1, 7, -1, 2, 5, 1, 4, 5, -1, 16, 5, -1, 32, 0, -1);
        syscall(SETXATTR, $path, $name, $acl, length $acl, 0) == 0 or die $!'"#;
    let set_acl = set_acl.replace("SETXATTR", &libc::SYS_setxattr.to_string());
    rig.run("mkdir /w; mount -t tmpfs -o mode=755 tmpfs /w; mkdir /w/shared; touch /w/own /w/own-secret");
    for (path, kind) in [("/w/shared", "default"), ("/w/own", "access"), ("/w/own-secret", "access")] {
        rig.run(&format!("{set_acl} {path} system.posix_acl_{kind}"));
    }
    let mut desired = with_files(&[("/w/own", "a"), ("/w/shared/deep/file", "a"), ("/w/shared/file", "a")]);
    for path in ["/w/own-secret", "/w/shared/secret"] {
        desired.files.insert(path.to_owned(), DesiredFile::new(Content::Secret(Secret::new("hush-hush"))));
    }
    desired.files.extend((0..10).map(|number| (format!("/w/shared/many/-{number}"), plain_file("a"))));
    desired.files.values_mut().for_each(|file| file.mode = 0o640);
    rig.converge(&desired).await;
    let readable = "chroot --userspec=daemon:daemon / find /w -type f -readable | sort; find /w -name '.*'";
    let many: String = (0..10).map(|number| format!("/w/shared/many/-{number}\n")).collect();
    assert_eq!(rig.run(readable), format!("/w/own\n/w/shared/deep/file\n/w/shared/file\n{many}"));
    rig.converge(&DesiredHost::default()).await;
    assert_eq!(rig.run(readable), "/w/own\n/w/own-secret\n");
}

#[tokio::test]
async fn many_new_files_arrive_where_a_folder_cannot_be_private() {
    let rig = Rig::boot(1);
    // The machines cannot mount FAT, whose folders all have the mode of the mount.
    let mkdir =
        r#"/usr/bin/mkdir "$@" && case $* in *.orbiter-acl) chmod 755 /w/.orbiter-acl && touch /opened ;; esac"#;
    rig.machines.write("m1", "/usr/local/bin/mkdir", format!("#!/bin/sh\n{mkdir}\n"));
    rig.run("chmod +x /usr/local/bin/mkdir");
    let mut desired = DesiredHost::default();
    desired.files.extend((0..10).map(|number| (format!("/w/{number}"), plain_file(number.to_string()))));
    rig.converge(&desired).await;
    assert_eq!(rig.run("test -e /opened; ls -A /w | wc -l; cat /w/*"), "10\n0123456789");
}

#[tokio::test]
async fn hostile_names_and_contents_stay_text() {
    let rig = Rig::boot(1);
    let names = ["$(touch pwned)", "`touch pwned`", "'; touch pwned; '", "a b\n\nc", "-rf", "*", "\\n", "é:%s", "\n/x"];
    let content = "$(touch /pwned) '\"\\n %s\r\nEND\n\n";
    let mut desired = DesiredHost::default();
    desired.files.extend(names.map(|name| (format!("/w/{name}"), plain_file(content))));
    let bytes: Vec<u8> = (0..=255).cycle().take(3_000_000).collect();
    desired.files.insert("/binary".to_owned(), plain_file(&bytes));
    // More files than one call of the shell takes.
    desired.files.extend((0..120).map(|number| (format!("/w/many/{number}"), plain_file(number.to_string()))));
    desired.files.insert("/empty".to_owned(), plain_file(""));
    rig.converge(&desired).await;
    for name in names {
        assert_eq!(rig.machines.read("m1", &format!("/w/{name}")).as_deref(), Some(content), "{name:?}");
    }
    assert!(rig.machines.exec("m1", "cat /binary", &[]).stdout == bytes);
    rig.converge(&DesiredHost::default()).await;
    assert_eq!(rig.run("find / /var/lib/orbiter -maxdepth 2 -xdev -name pwned -o -path /w -o -path /binary"), "");
}

#[tokio::test]
async fn a_file_that_is_or_was_secret_shows_no_diff() {
    let rig = Rig::boot(1);
    let mut desired = DesiredHost::default();
    let secret = DesiredFile { mode: 0o644, ..DesiredFile::new(Content::Secret(Secret::new("hush-hush\n"))) };
    desired.files.insert("/token".to_owned(), secret);
    assert_eq!(diffs(&rig, &desired).await, [None, None]);
    rig.converge(&desired).await;

    let files = ["/token".to_owned(), "/etc/passwd".to_owned()].into();
    let m1 = machine("m1", rig.access("m1"), &DesiredHost::default());
    let request = FactsRequest { files, ..FactsRequest::default() };
    let facts = rig.hosts.probe(&rig.env, &m1, &request, None).await.unwrap().facts();
    let contents = facts.files.values().map(|file| file.clone().unwrap().content).collect::<Vec<_>>();
    assert_eq!(contents, [rig.machines.read("m1", "/etc/passwd"), None]);

    rig.run("umask 077; echo theirs >/private");
    let plain = with_files(&[("/private", "open\n"), ("/token", "open\n")]);
    assert_eq!(diffs(&rig, &plain).await, [None, None]);
    rig.converge(&plain).await;
    rig.run("echo drift >/token");
    assert_eq!(diffs(&rig, &plain).await, [Some("- drift\n+ open".to_owned())]);

    rig.run("chmod 600 /token; mkdir -m 700 /closed; echo theirs >/closed/file");
    let mut closed = plain.clone();
    closed.files.extend(with_files(&[("/closed/file", "open\n")]).files);
    assert_eq!(diffs(&rig, &closed).await, [None, None]);
}

#[tokio::test]
async fn a_batch_that_is_refused_changes_no_file() {
    let rig = Rig::boot(1);
    rig.converge(&with_files(&[("/a", "1"), ("/b", "1")])).await;
    let with_b = |edit: fn(&mut DesiredFile)| {
        let mut desired = with_files(&[("/a", "2"), ("/b", "2")]);
        edit(desired.files.get_mut("/b").unwrap());
        desired
    };
    assert_fails(rig.apply(&with_b(|b| b.owner = "nobody-here".into())).await, "no user or group nobody-here");
    let mut checked = with_b(|b| b.check = Some(r#"grep 3 "$1""#.into()));
    checked.files.get_mut("/a").unwrap().needs_trial = true;
    assert_fails(rig.apply(&checked).await, "the new /b fails its check");
    assert_fails(rig.apply(&with_files(&[("/a", "2"), ("/etc", "2")])).await, "did not put there, stands at /etc");
    let below_a_file = with_files(&[("/a", "2"), ("/b", "1"), ("/etc/debian_version/x", "")]);
    assert_fails(rig.apply(&below_a_file).await, "is no folder");
    assert_eq!(rig.run("cat /a /b"), "11");

    let desired = with_b(|b| {
        (b.owner, b.group, b.mode, b.check) = ("daemon".into(), "4242".into(), 0o2775, Some("grep 2 $1".into()))
    });
    rig.converge(&desired).await;
    rig.run("chmod 600 /b");
    assert_eq!(rig.converge(&desired).await, ["set mode and owner of /b"]);
    assert_eq!(rig.run("stat -c '%a %U %g' /b"), "2775 daemon 4242\n");
}

#[tokio::test]
async fn a_plan_is_not_carried_out_on_another_installation() {
    let rig = Rig::boot(1);
    rig.converge(&DesiredHost::default()).await;
    let step = rig.plan(&with_files(&[("/a", "1")])).await.plan.steps.remove(0);
    rig.machines.wipe("m1");
    assert_fails((step.work)(steps::context()).await, "mark changed");
    assert_eq!(rig.machines.read("m1", "/a"), None);

    rig.machines.write("m1", crate::records::MARK, "{");
    assert_fails(rig.probe("m1", rig.access("m1")).await, "is damaged");
}

#[tokio::test]
async fn a_sysctl_is_set_now_and_at_boot() {
    let rig = Rig::boot(1);
    let sysctl =
        |key: &str, value: &str| DesiredHost { sysctl: [(key.into(), value.into())].into(), ..DesiredHost::default() };
    let desired = sysctl("net.ipv4.ip_local_port_range", "20000  30000");
    let live = "cat /proc/sys/net/ipv4/ip_local_port_range";
    let before = rig.run(live);
    rig.converge(&desired).await;
    assert_eq!(rig.run(live), "20000\t30000\n");
    rig.run("echo 21000 22000 >/proc/sys/net/ipv4/ip_local_port_range; /lib/systemd/systemd-sysctl --prefix /net/ipv4");
    assert_eq!(rig.run(live), "20000\t30000\n");
    rig.converge(&DesiredHost::default()).await;
    assert_eq!(rig.run(live), before);
    assert_fails(rig.apply(&sysctl("net.ipv4.no_such", "1")).await, "the kernel has no setting net.ipv4.no_such");
    assert_fails(rig.apply(&sysctl("net.ipv4.ip_default_ttl", "0x40")).await, "back as 64");
}
