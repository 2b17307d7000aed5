//! How a daemon copes with force-pushes, refusals and outages of its git server, over SSH and over HTTPS.

use orbiter_testkit::git::{HttpsServer, SshServer};

use super::support::{Daemon, Repo, SLOW, app, has, motd, tree};

pub enum Server {
    Ssh(SshServer),
    Https(HttpsServer),
}

impl Server {
    fn ssh(repo: &Repo) -> Self {
        Self::Ssh(SshServer::serve(&repo.origin.bare()))
    }

    pub fn https(repo: &Repo) -> Self {
        Self::Https(HttpsServer::serve(&repo.origin.bare()))
    }

    pub fn prepare(&self, repo: &Repo) -> std::process::Command {
        let mut command = repo.prepare("behind a server");
        match self {
            Self::Ssh(server) => command
                .env("ORBITER_REPO", server.url())
                .env("ORBITER_GIT_KEY", server.key_file())
                .env("ORBITER_GIT_KNOWN_HOSTS", server.known_hosts()),
            Self::Https(server) => command
                .env("ORBITER_REPO", server.url())
                .env("ORBITER_GIT_TOKEN", HttpsServer::TOKEN)
                .env("ORBITER_GIT_CA_FILE", server.ca_file()),
        };
        command
    }

    fn daemon(&self, repo: &Repo) -> Daemon {
        repo.launch(&mut self.prepare(repo))
    }

    pub fn set_running(&self, is_running: bool) {
        match (self, is_running) {
            (Self::Ssh(server), true) => server.start(),
            (Self::Ssh(server), false) => server.stop(),
            (Self::Https(server), true) => server.start(),
            (Self::Https(server), false) => server.stop(),
        }
    }

    fn allow_us(&self, is_allowed: bool) {
        match self {
            Self::Ssh(server) => server.allow_key(is_allowed),
            Self::Https(server) => server.allow_token(is_allowed),
        }
    }
}

fn follows_a_force_push_and_outlasts_every_refusal(serve: fn(&Repo) -> Server) {
    let (machines, repo) = Repo::on_machines(1, motd("first"));
    let server = serve(&repo);
    let mut daemon = server.daemon(&repo);
    daemon.wait_for_state("converged", &repo.push());

    repo.write("orb.yml", tree(&machines, motd("amended")));
    repo.git(&["commit", "--quiet", "--all", "--amend", "--no-edit"]);
    let amended = repo.push();
    daemon.wait_for_state("converged", &amended);
    assert!(has(&machines, "m1", "/etc/motd", "amended"));

    match &server {
        Server::Ssh(ssh) => {
            ssh.change_host_key();
            assert_eq!(daemon.wait_for_words("errors", "has changed")["commit"], amended);
            ssh.publish_host_key();
        }
        Server::Https(_) => {
            // With another CA file, the daemon does not trust the server's certificate.
            let other = HttpsServer::serve(&repo.origin.bare());
            daemon.stop();
            daemon = repo.launch(server.prepare(&repo).env("ORBITER_GIT_CA_FILE", other.ca_file()));
            assert_eq!(daemon.wait_for_words("errors", "is not trusted")["commit"], amended);
            daemon.stop();
            daemon = server.daemon(&repo);
        }
    }
    server.allow_us(false);
    assert_eq!(daemon.wait_for_words("errors", "give it read and write access")["commit"], amended);
    server.allow_us(true);

    server.set_running(false);
    assert!(!daemon.stop().contains(HttpsServer::TOKEN));
    machines.write("m1", "/etc/motd", "drift");
    let daemon = server.daemon(&repo);
    let status = daemon.wait_for_words("waiting", "write /etc/motd");
    assert!(status["commit"] == amended && status["errors"].to_string().contains("cannot reach"), "{status}");
    daemon.pass_rounds(2);
    assert!(has(&machines, "m1", "/etc/motd", "drift"));

    server.set_running(true);
    daemon.wait_for_state("converged", &amended);
    assert!(has(&machines, "m1", "/etc/motd", "amended"));
}

fn a_fix_takes_over_from_a_commit_that_never_becomes_ready(serve: fn(&Repo) -> Server) {
    let (machines, repo) = Repo::on_machines(2, app("true"));
    let server = serve(&repo);
    let daemon = repo.launch(server.prepare(&repo).envs(SLOW));
    daemon.wait_for_state("converged", &repo.push());

    repo.push_tree(&tree(&machines, app("touch /run/sick")));
    daemon.wait_until_it_says("is not healthy with it yet");
    let status = daemon.wait_for_words("waiting", "waits for the trial on m");
    // The trial goes to whichever machine is free first.
    let spared = if status["waiting"].to_string().contains("waits for the trial on m1") { "m2" } else { "m1" };
    let fix = repo.push_tree(&tree(&machines, app("rm -f /run/sick")));
    daemon.wait_for_state("converged", &fix);
    assert!(has(&machines, "m1", "/etc/app.sh", "rm -f") && has(&machines, "m2", "/etc/app.sh", "rm -f"));
    let log = daemon.process.log();
    let starts = log.matches(&format!("{spared}: watching that app stays up")).count();
    assert_eq!(starts, 2, "{spared} got the bad commit:\n{log}");
}

#[test]
fn over_ssh_it_follows_a_force_push_and_outlasts_every_refusal() {
    follows_a_force_push_and_outlasts_every_refusal(Server::ssh);
}

#[test]
fn over_https_it_follows_a_force_push_and_outlasts_every_refusal() {
    follows_a_force_push_and_outlasts_every_refusal(Server::https);
}

#[test]
fn over_ssh_a_fix_takes_over_from_a_commit_that_never_becomes_ready() {
    a_fix_takes_over_from_a_commit_that_never_becomes_ready(Server::ssh);
}

#[test]
fn over_https_a_fix_takes_over_from_a_commit_that_never_becomes_ready() {
    a_fix_takes_over_from_a_commit_that_never_becomes_ready(Server::https);
}
