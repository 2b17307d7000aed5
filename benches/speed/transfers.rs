//! A 16 MiB file and 500 MB of artifacts to each of 20 hosts, against OpenSSH's client.

use std::fs::{self, File};
use std::io::Read;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use orbiter_engine::kind::{Env, Hosts};
use orbiter_engine::model::{Machine, SshAccess};
use orbiter_engine::names::{OrbId, Owner, PoolRef};
use orbiter_engine::shell::{ShellCommand, ShellInput};
use orbiter_engine::state::StoredState;
use orbiter_host::SshHosts;
use orbiter_testkit::artifacts::sha256;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::daemon::{RUNTIME, Repo};
use crate::figures::{Figure, FigureTarget, medians, seconds, with_peak_memory};
use crate::fleet::{BenchFleet, FOLDER, MACHINE};

const FILE_SIZE: usize = 16 << 20;
const ARTIFACTS_SIZE: u64 = 500_000_000;

pub fn run() -> Vec<Figure> {
    let fleet = BenchFleet::start(20);
    let mut figures = file(&fleet);
    figures.push(artifacts(&fleet));
    figures
}

fn file(fleet: &BenchFleet) -> Vec<Figure> {
    let mut content = vec![0; FILE_SIZE];
    File::open("/dev/urandom").and_then(|mut random| random.read_exact(&mut content)).expect("Linux");
    let (path, digest) = (format!("{FOLDER}/tool"), sha256(&content));
    let mut tree = fleet.tree(&fleet.hosts, &[]);
    tree["providers"]["dc"]["spec"]["host"] = json!({"files": {path.as_str(): {"file": "tool"}}});
    let on_blank_hosts = |send: &mut dyn FnMut() -> f64| {
        fleet.wipe();
        let time = send();
        let found = fleet.machines.run(MACHINE, "sha256sum /opt/hosts/*/app/tool | cut -c1-64");
        assert_eq!(found, format!("{digest}\n").repeat(fleet.hosts.len()));
        time
    };
    let [cat, safe_cat, takeoff, megabytes] = medians(3, |_| {
        let repo = Repo::new(&tree.to_string());
        repo.write("tool", &content);
        repo.commit("Add the file");
        repo.push();
        let ssh = |command: &str| fleet.ssh(&fleet.hosts, command, &repo.dir().join("tool"), "");
        let cat = on_blank_hosts(&mut || ssh(&format!("cat >{path}")));
        let safely = format!("cd {FOLDER} && cat >new && sync -d new && mv new tool && sha256sum tool >/dev/null");
        let safe_cat = on_blank_hosts(&mut || ssh(&safely));
        let (command, mut megabytes) = (repo.command(&["takeoff"]), 0.0);
        let takeoff = on_blank_hosts(&mut || seconds(|| megabytes = with_peak_memory(&command).0));
        eprintln!("16 MiB: cat {cat:.2} s, with sync and hash {safe_cat:.2} s, takeoff {takeoff:.2} s");
        [cat, safe_cat, takeoff, megabytes]
    });
    vec![
        Figure::ratio("takeoff with 16 MiB on 20 hosts / ssh cat", takeoff, cat, FigureTarget::AtMost(1.3)),
        Figure::ratio("the same / ssh cat with sync, rename and hash", takeoff, safe_cat, FigureTarget::None),
        // A copy for each host would take 335 MB.
        Figure::plain("its peak memory in MB", megabytes, FigureTarget::AtMost(150.0)),
    ]
}

/// The hosts only count the bytes, since 10 GB on one disk would measure that disk.
fn artifacts(fleet: &BenchFleet) -> Figure {
    let archive = NamedTempFile::new().expect("a temp file");
    // Neither client compresses, so zeros cost as much as any bytes.
    archive.as_file().set_len(ARTIFACTS_SIZE).expect("a sparse file");
    let (command, count) = ("wc -c", format!("{ARTIFACTS_SIZE}\n"));
    let [ssh, ours] = medians(1, |_| {
        let ssh = fleet.ssh(&fleet.hosts, command, archive.path(), &count);
        let ours = seconds(|| RUNTIME.block_on(stream(fleet, command, archive.path(), &count)));
        eprintln!("500 MB: ssh {ssh:.1} s, Orbiter {ours:.1} s");
        [ssh, ours]
    });
    Figure::ratio("500 MB to each of 20 hosts / ssh", ours, ssh, FigureTarget::AtMost(1.3))
}

/// Sends the file to all hosts as a cluster sends its artifacts. Each must print `output`.
async fn stream(fleet: &BenchFleet, script: &str, input: &Path, output: &str) {
    let ssh_config = fleet.machines.key_file().with_file_name("ssh_config");
    fs::write(&ssh_config, "").expect("a writable folder");
    let hosts = SshHosts::new(Some(ssh_config));
    let owner = Owner { id: OrbId::random(), name: "test".parse().expect("a name") };
    let stored = Arc::new(StoredState::new(owner.id.clone()));
    let env = Env { owner, stored, cache_dir: "/nonexistent".into(), now: Timestamp::now() };
    let host_key = fleet.machines.host_key(MACHINE);
    let shell = |host: &SocketAddr| {
        let ssh = SshAccess {
            address: host.ip().to_string(),
            port: Some(host.port()),
            user: Some("root".to_owned()),
            key_file: Some(fleet.machines.key_file()),
            host_key: Some(host_key.clone()),
            ..SshAccess::default()
        };
        let pool = PoolRef { provider: "dc".parse().expect("a name"), pool: "all".parse().expect("a name") };
        hosts.shell(&env, &Machine::new(format!("h{}", host.port()).parse().expect("a name"), pool, ssh))
    };
    let shells: Vec<_> = fleet.hosts.iter().map(shell).collect();
    let command = ShellCommand::new(script).input(ShellInput::File(input.to_owned())).timeout(Duration::from_mins(3));
    for printed in join_all(shells.iter().map(|shell| shell.run(command.clone()))).await {
        assert_eq!(String::from_utf8_lossy(&printed.expect("the transfer succeeds")), output);
    }
}
