//! A user's checkout in a temp folder, with its own home, identity and cache, and the `orbiter` binary to run in it.

mod process;
mod waiting;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use orbiter_engine::yaml;
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

pub use self::process::{Background, Process, Run, finish};
pub use self::waiting::{eventually, holds_within};

pub struct Project {
    temp: TempDir,
    /// More variables for `orbiter`.
    pub variables: Vec<(std::ffi::OsString, std::ffi::OsString)>,
}

impl Project {
    pub const EMPTY: &str = "kind: Orb\nname: demo\n";

    /// Nothing but a home and an empty folder for the checkout.
    pub fn blank() -> Self {
        let project = Self { temp: TempDir::new().expect("a temp folder"), variables: Vec::new() };
        for folder in [project.home(), project.dir()] {
            fs::create_dir(folder).expect("a new folder");
        }
        project
    }

    /// `orbiter init`, then `tree` committed as orb.yml on the branch `main`. The checkout is its own remote.
    pub fn new(tree: &str) -> Self {
        let project = Self::blank();
        project.run(&["init", "--provider", "static"]).exits(0);
        project.commit_tree(tree);
        project
    }

    /// Like [`Self::new`] with [`Self::EMPTY`], and much cheaper. All are copies of one, and share its identity.
    pub fn empty() -> Self {
        static ARCHIVE: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let (original, mut archive) = (Project::new(Project::EMPTY), tar::Builder::new(Vec::new()));
            archive.append_dir_all(".", original.temp.path()).expect("a readable project");
            archive.into_inner().expect("enough memory")
        });
        let project = Self::blank();
        tar::Archive::new(ARCHIVE.as_slice()).unpack(project.temp.path()).expect("a writable folder");
        project
    }

    #[track_caller]
    pub fn converged(tree: &str) -> Self {
        let project = Self::new(tree);
        project.takeoff().exits(0);
        project
    }

    /// Makes takeoffs use the artifacts that earlier tests fetched.
    pub fn with_shared_artifacts(self) -> Self {
        crate::cache::share_cache(&self.cache_dir()).expect("a link to the shared cache");
        self
    }

    /// The checkout.
    pub fn dir(&self) -> PathBuf {
        self.scratch("demo")
    }

    pub fn home(&self) -> PathBuf {
        self.scratch("home")
    }

    pub fn cache_dir(&self) -> PathBuf {
        self.home().join(".cache/orbiter")
    }

    pub fn identity_file(&self) -> PathBuf {
        self.scratch("identity.txt")
    }

    /// A path outside the checkout.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.temp.path().join(name)
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.dir().join(path);
        fs::create_dir_all(path.parent().expect("a file has a folder")).expect("a new folder");
        fs::write(path, content).expect("a writable checkout");
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.dir().join(path)).expect("a file of the checkout")
    }

    /// The checkout's orb.yml as plain data.
    pub fn read_tree(&self) -> Value {
        let node = yaml::parse("orb.yml", self.read("orb.yml").as_bytes(), &mut Vec::new()).expect("YAML");
        yaml::decode(&node, &mut Vec::new()).value.expect("plain data")
    }

    /// Commits the whole work tree and returns the commit's id.
    pub fn commit(&self, subject: &str) -> String {
        self.git(&["add", "--all"]);
        self.git(&["commit", "--quiet", "--allow-empty", "--message", subject]);
        self.git(&["rev-parse", "HEAD"])
    }

    pub fn commit_tree(&self, tree: &str) -> String {
        self.write("orb.yml", tree);
        self.commit("Change the tree")
    }

    /// Encrypts a secret into the work tree, without a commit.
    pub fn set_secret(&self, name: &str, value: impl AsRef<[u8]>) {
        self.run_with_input(&["secret", "set", name], value.as_ref()).exits(0);
    }

    /// The real git, in the checkout. Returns its trimmed output.
    #[track_caller]
    pub fn git(&self, arguments: &[&str]) -> String {
        let mut git = self.isolated("git");
        git.args(["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "maintenance.auto=false"]);
        git.args(arguments);
        finish(&mut git, b"").exits(0).stdout.trim().to_owned()
    }

    /// Every ref with its commit, to show that none moved.
    pub fn refs(&self) -> String {
        self.git(&["for-each-ref"])
    }

    /// `orbiter` in the checkout, for a test that sets more before it calls [`finish`] or [`Self::start`].
    pub fn command(&self, arguments: &[&str]) -> Command {
        let tests = std::env::current_exe().expect("the test binary has a path");
        self.command_of(&tests.ancestors().nth(2).expect("it is in target/*/deps").join("orbiter"), arguments)
    }

    /// Like [`Self::command`], with another build of `orbiter`.
    pub fn command_of(&self, binary: &Path, arguments: &[&str]) -> Command {
        let mut command = self.isolated(binary);
        command.args(arguments).env("ORBITER_IDENTITY", self.identity_file()).envs(self.variables.clone());
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Run {
        self.run_with_input(arguments, b"")
    }

    pub fn run_with_input(&self, arguments: &[&str], input: &[u8]) -> Run {
        finish(&mut self.command(arguments), input)
    }

    /// `takeoff --json`, with a time limit that ends a stuck test.
    pub fn takeoff(&self) -> Run {
        self.run(&["takeoff", "--json", "--timeout", "4m"])
    }

    /// Commits `tree` and takes off.
    pub fn apply_tree(&self, tree: &str) -> Run {
        self.commit_tree(tree);
        self.takeoff()
    }

    /// Makes `main` track the same branch at `url`, without contacting it.
    pub fn set_upstream(&self, url: &str) {
        self.git(&["remote", "add", "origin", url]);
        self.git(&["config", "branch.main.remote", "origin"]);
        self.git(&["config", "branch.main.merge", "refs/heads/main"]);
    }

    pub fn start(&self, command: &mut Command) -> Background {
        let (file, log) = NamedTempFile::new_in(self.temp.path()).expect("a log").keep().expect("a log");
        command.stdin(Stdio::null()).stdout(file.try_clone().expect("a descriptor")).stderr(file);
        Background { child: Process(command.spawn().expect("the program starts")), log }
    }

    /// A command that sees none of the developer's own git, SSH, cloud or Orbiter settings.
    fn isolated(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        let prefixes = ["ORBITER_", "GIT_", "SSH_", "XDG_", "KUBE", "AWS_", "GOOGLE_", "CLOUDSCALE_"];
        for (name, _) in std::env::vars_os() {
            if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        command.env("HOME", self.home()).env("GIT_CONFIG_NOSYSTEM", "1").current_dir(self.dir());
        command
    }
}
