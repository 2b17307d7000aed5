//! The same work on 20 hosts by pyinfra, Ansible with Mitogen, and Ansible with pipelining alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use orbiter_testkit::artifacts::shared_cache_dir;
use orbiter_testkit::project::finish;
use serde_json::json;
use tempfile::TempDir;

use crate::daemon::Repo;
use crate::figures::{Figure, FigureTarget, medians, timed};
use crate::fleet::{BenchFleet, FOLDER, MACHINE, MODE, PACKAGES, files};
use crate::hosts::{converged_takeoff, takeoff};

pub fn pyinfra() -> Vec<Figure> {
    let fleet = BenchFleet::start(20);
    let peers = Peers::set_up(&fleet);
    let [first, again, pyinfra_first, pyinfra] = medians(3, |_| {
        let [first, again] = orbiter(&fleet);
        let [pyinfra_first, pyinfra] = first_and_again(&fleet, "pyinfra", |_| peers.pyinfra());
        [first, again, pyinfra_first, pyinfra]
    });
    vec![
        Figure::ratio("converged: pyinfra / Orbiter", pyinfra, again, FigureTarget::AtLeast(10.0)),
        Figure::ratio("first: pyinfra / Orbiter", pyinfra_first, first, FigureTarget::AtLeast(10.0)),
    ]
}

/// Also draws the chart of all peers. Each peer runs only once: Ansible takes minutes, in which noise evens out.
pub fn ansible() -> Vec<Figure> {
    let fleet = BenchFleet::start(20);
    install_python(&fleet);
    let peers = Peers::set_up(&fleet);
    let [ssh, first, again] = medians(3, |_| {
        let [first, again] = orbiter(&fleet);
        [fleet.ssh_true(&fleet.hosts), first, again]
    });
    let [_, pyinfra] = first_and_again(&fleet, "pyinfra", |_| peers.pyinfra());
    let [mitogen_first, mitogen] = first_and_again(&fleet, "Mitogen", |_| peers.ansible("mitogen_free"));
    let [ansible_first, ansible] = first_and_again(&fleet, "Ansible", |_| peers.ansible("free"));
    crate::chart::write(&[
        ("ssh HOST true", ssh),
        ("Orbiter", again),
        ("pyinfra", pyinfra),
        ("Ansible with Mitogen", mitogen),
        ("Ansible with pipelining", ansible),
    ]);
    vec![
        Figure::ratio("converged: Mitogen / Orbiter", mitogen, again, FigureTarget::AtLeast(10.0)),
        Figure::ratio("converged: Ansible / Orbiter", ansible, again, FigureTarget::AtLeast(50.0)),
        Figure::ratio("first: Mitogen / Orbiter", mitogen_first, first, FigureTarget::AtLeast(10.0)),
        Figure::ratio("first: Ansible / Orbiter", ansible_first, first, FigureTarget::AtLeast(10.0)),
    ]
}

fn orbiter(fleet: &BenchFleet) -> [f64; 2] {
    let repo = Repo::new(&fleet.tree(&fleet.hosts, &files(20, 0)).to_string());
    first_and_again(
        fleet,
        "Orbiter",
        |is_converged| if is_converged { converged_takeoff(&repo) } else { takeoff(&repo) },
    )
}

/// The times of a tool on blank hosts, and then on converged ones. Its argument says which.
fn first_and_again(fleet: &BenchFleet, name: &str, tool: impl Fn(bool) -> f64) -> [f64; 2] {
    fleet.wipe();
    let (first, written) = (tool(false), fleet.last_change());
    fleet.assert_done(20, &files(20, 0));
    let again = tool(true);
    assert_eq!(fleet.last_change(), written, "a converged run of {name} has changed a file");
    eprintln!("{name}: {first:.2} s, then {again:.2} s");
    [first, again]
}

/// Only Ansible needs Python on the hosts.
fn install_python(fleet: &BenchFleet) {
    let python = fs::read(shared_cache_dir().expect("a cache").join("python.tar")).expect("scripts/bench fetches it");
    let install =
        "tar -x -C / --skip-old-files --keep-directory-symlink; python3 -m compileall -q -j 0 /usr/lib/python3*";
    let installed = fleet.machines.exec(MACHINE, install, &python);
    assert!(installed.status.success(), "{installed:?}");
}

/// A folder with the peers' settings and work.
struct Peers<'a> {
    folder: TempDir,
    /// The Python environment in which the peers are installed.
    environment: PathBuf,
    fleet: &'a BenchFleet,
}

impl<'a> Peers<'a> {
    fn set_up(fleet: &'a BenchFleet) -> Self {
        let folder = TempDir::new().expect("a temp folder");
        let write = |name: &str, content: &str| fs::write(folder.path().join(name), content).expect("a new file");
        fs::create_dir(folder.path().join("files")).expect("a new folder");
        let files = files(20, 0);
        files.iter().for_each(|(name, content)| write(&format!("files/{name}"), content));
        let names: Vec<_> = files.iter().map(|(name, _)| name).collect();
        write("work.json", &json!({"packages": PACKAGES, "folder": FOLDER, "mode": MODE, "names": names}).to_string());
        write("ansible.cfg", include_str!("ansible.cfg"));
        write("playbook.yml", include_str!("playbook.yml"));
        write("deploy.py", include_str!("deploy.py"));

        let (key, host_key) = (fleet.machines.key_file(), fleet.machines.host_key(MACHINE));
        let each = |line: &dyn Fn(String, u16) -> String| -> String {
            fleet.hosts.iter().map(|host| line(host.ip().to_string(), host.port()) + "\n").collect()
        };
        write("known_hosts", &each(&|address, port| format!("[{address}]:{port} {host_key}")));
        write("ssh_config", &format!("User root\nIdentityFile {}\nUserKnownHostsFile known_hosts\n", key.display()));
        write("inventory.ini", &each(&|address, port| format!("h{port} ansible_host={address} ansible_port={port}")));
        let hosts = each(&|address, port| {
            let data = json!({"ssh_hostname": address, "ssh_port": port, "ssh_user": "root", "ssh_key": key});
            format!("('h{port}', {data}),")
        });
        write("inventory.py", &format!("hosts = [\n{hosts}]\n"));
        Self { folder, environment: std::env::var_os("PEERS").expect("scripts/bench sets it").into(), fleet }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.environment.join("bin").join(program));
        command.env_clear().envs([("PATH", "/usr/bin:/bin"), ("LC_ALL", "C.UTF-8")]);
        command.env("HOME", self.folder.path()).current_dir(self.folder.path());
        command
    }

    fn pyinfra(&self) -> f64 {
        let mut pyinfra = self.command("pyinfra");
        pyinfra.args(["inventory.py", "deploy.py", "--yes", "--no-wait"]);
        pyinfra.args(["--parallel", &self.fleet.hosts.len().to_string()]);
        timed(pyinfra.args(["--data", "ssh_known_hosts_file=known_hosts"])).0
    }

    fn ansible(&self, strategy: &str) -> f64 {
        let mut ansible = self.command("ansible-playbook");
        if strategy.starts_with("mitogen") {
            let find = "import ansible_mitogen; print(ansible_mitogen.__path__[0])";
            let package = finish(self.command("python").args(["-c", find]), b"").exits(0).stdout;
            ansible.env("ANSIBLE_STRATEGY_PLUGINS", Path::new(package.trim()).join("plugins/strategy"));
        }
        timed(ansible.env("ANSIBLE_STRATEGY", strategy).arg("playbook.yml")).0
    }
}

impl Drop for Peers<'_> {
    /// Ends the connections that Ansible keeps between runs, while their hosts are still there.
    fn drop(&mut self) {
        for socket in fs::read_dir(self.folder.path().join("sockets")).into_iter().flatten().flatten() {
            let _ = Command::new("ssh").args(["-O", "exit", "-S"]).arg(socket.path()).arg("127.0.0.1").output();
        }
    }
}
