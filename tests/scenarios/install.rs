//! The demo comes up from a clone and from the package, far from this checkout. Both take the binary of this build.

use std::fs;
use std::path::Path;
use std::process::Command;

use orbiter_testkit::Machines;
use orbiter_testkit::artifacts::shared_cache_dir;
use orbiter_testkit::cluster::Cluster;
use orbiter_testkit::project::{Project, Run, finish};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const BINARY: &str = env!("CARGO_BIN_EXE_orbiter");
const NODES: [&str; 3] = ["local-masters-1", "local-workers-1", "local-workers-2"];

/// A user with an empty home, and no name in git's settings.
fn new_user() -> Cluster {
    Cluster::new(Project::blank().with_shared_artifacts(), Machines::for_orb())
}

/// Runs lines in a new shell, up to the first that fails.
fn paste(cluster: &Cluster, lines: &str) -> Run {
    let mut shell = cluster.project.command_of(Path::new("timeout"), &[cluster.timeout(), "bash", "-ec", lines]);
    // The new home has no Rust of its own, and the scripts would download one.
    let rustup = std::env::home_dir().unwrap().join(".rustup");
    shell.env("RUSTUP_HOME", std::env::var_os("RUSTUP_HOME").unwrap_or_else(|| rustup.into()));
    let run = finish(shell.env("ORBITER_BINARY", BINARY), b"");
    cluster.note(&format!("{lines}\n{}", run.output()));
    run
}

/// The indented lines below the sentence that holds `words`.
#[track_caller]
fn lines_below(output: &str, words: &str) -> String {
    let below = output.lines().skip_while(|line| !line.contains(words)).skip(1);
    let lines: Vec<_> = below.take_while(|line| line.starts_with("  ")).collect();
    assert!(!lines.is_empty(), "no commands below {words:?} in:\n{output}");
    lines.join("\n")
}

#[test]
fn from_a_clone_the_demo_comes_up_and_stops_the_bad_change_that_it_suggests() {
    let cluster = new_user();
    let Cluster { project, machines, .. } = &cluster;
    // The tests run as root, who may not own the checkout.
    project.git(&["config", "--global", "safe.directory", "*"]);
    project.git(&["clone", "--quiet", "--depth=1", &format!("file://{ROOT}"), "orbiter"]);
    let tools = project.home().join(".cache/orbiter-tools");
    fs::create_dir(&tools).unwrap();
    std::os::unix::fs::symlink(shared_cache_dir().unwrap().join("conda"), tools.join("conda")).unwrap();

    let said = paste(&cluster, &format!("orbiter/scripts/quickstart 'my demos/{}'", machines.orb_name())).exits(0);
    let lines = |words: &str| lines_below(&said.stdout, words);
    fs::copy(tools.join("demo.kubeconfig"), project.scratch("kubeconfig")).unwrap();
    assert_eq!(cluster.ready_nodes(), NODES);
    paste(&cluster, &lines("To look around")).exits(0).says("hello-");
    let in_demo = |commands: &str| paste(&cluster, &format!("{}\n{commands}", lines("in a root shell")));
    in_demo("").exits(0);

    in_demo(&lines("commit a bad change")).exits(1).says("failed here").says("does not get");
    assert_eq!(machines.on_all("grep -r AllowUsers /etc/ssh || :"), [""; 3]);
    let log = in_demo(&format!("git log --format=%B orbiter/state/{}", machines.orb_name())).exits(0).stdout;
    let was_tried = |node: &&str| {
        log.lines().any(|line| line.starts_with("planned: ") && line.contains(&format!("{node}: write /etc/ssh/")))
    };
    assert_eq!(NODES.into_iter().filter(was_tried).count(), 1, "{log}");

    in_demo(&lines("revert it")).exits(0);
    in_demo("orbiter plan --check").exits(0);
    paste(&cluster, &lines("To remove it")).exits(0);
    assert!(machines.labs().is_empty(), "{:?} are left", machines.names());
}

/// The package is only unpacked, so that this computer stays as it is. `tests/e2e` installs it on a machine.
#[test]
fn from_the_package_the_demo_comes_up() {
    let cluster = new_user();
    let Cluster { project, machines, .. } = &cluster;
    let mut package = Command::new(format!("{ROOT}/scripts/package"));
    package.arg(project.dir()).env("ORBITER_BINARY", BINARY).env("DPKG_DEB_COMPRESSOR_LEVEL", "1");
    finish(&mut package, b"").exits(0);

    let lines = format!(
        "dpkg-deb --extract orbiter_{version}_*.deb root
        PATH=$PWD/root/usr/bin:$PATH
        orbiter init {orb}
        cd {orb}
        orbiter takeoff
        orbiter kubeconfig >../../kubeconfig",
        version = env!("CARGO_PKG_VERSION"),
        orb = machines.orb_name(),
    );
    paste(&cluster, &lines).exits(0);
    assert_eq!(cluster.ready_nodes(), NODES);
    assert_eq!(cluster.kubectl("get deployment hello -o jsonpath={.status.readyReplicas}"), "2");
}
