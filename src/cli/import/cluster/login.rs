//! Logs in to the one control plane that an import reads.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use orbiter_engine::kind::{Env, Hosts};
use orbiter_engine::model::{Facts, FactsRequest, Machine, SshAccess};
use orbiter_engine::names::{Name, OrbId, Owner, PoolRef};
use orbiter_engine::shell::Shell;
use orbiter_engine::state::{StoredState, machine_pin};
use orbiter_engine::tree::Orb;
use orbiter_host::SshHosts;

use crate::bastion::Bastion;
use crate::cli::Global;

/// The name under which the control plane is probed.
const MACHINE: &str = "import";

/// `[USER@]HOST[:PORT]`
#[derive(Clone, Debug)]
pub struct SshDestination {
    pub user: Option<String>,
    pub host: String,
    pub port: Option<u16>,
}

impl FromStr for SshDestination {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        const FORM: &str = "write it as USER@HOST or USER@HOST:PORT";
        let (user, rest) = text.rsplit_once('@').map_or((None, text), |(user, rest)| (Some(user), rest));
        let (host, port) = match rest.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => (host, Some(port)),
            _ => (rest, None),
        };
        let port = port.map(|port| port.parse().ok().filter(|port| *port != 0).context(FORM)).transpose()?;
        let host = host.trim_matches(['[', ']']);
        let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_graphic() && c != '/');
        ensure!(is_word(host) && user.is_none_or(is_word), FORM);
        Ok(Self { user: user.map(str::to_owned), host: host.to_owned(), port })
    }
}

/// Logs in as the present tree would, if that lists the host. The command line overrides the tree.
pub async fn connect(
    to: &SshDestination,
    key_file: Option<PathBuf>,
    tree: Option<&Orb>,
    bastion: &Bastion,
    global: &Global,
) -> anyhow::Result<(Arc<dyn Shell>, Arc<Facts>)> {
    let (id, name): (_, Name) = (OrbId::random(), MACHINE.parse()?);
    let env = Env {
        stored: Arc::new(StoredState::new(id.clone())),
        owner: Owner { id, name: name.clone() },
        cache_dir: bastion.cache_dir.clone(),
        now: jiff::Timestamp::now(),
    };
    let mut ssh = SshAccess { address: to.host.clone(), ..SshAccess::default() };
    for provider in tree.iter().flat_map(|orb| orb.providers.values()).filter(|it| it.kind == "StaticProvider") {
        let machines = provider.adapted.query(&env).await?.inventory().machines;
        let has_port = |it: &SshAccess| to.port.is_none_or(|port| it.port.unwrap_or(22) == port);
        let mut listed = machines.iter().map(|machine| &machine.ssh);
        ssh = listed.find(|it| it.address == to.host && has_port(it)).cloned().unwrap_or(ssh);
    }
    (ssh.user, ssh.port) = (to.user.clone().or(ssh.user), to.port.or(ssh.port));
    if key_file.is_some() {
        (ssh.keys, ssh.key_file) = (Vec::new(), key_file);
    }
    let machine = Machine::new(name.clone(), PoolRef { provider: name.clone(), pool: name }, ssh);
    let hosts = SshHosts::new(global.ssh_config.clone());
    let facts = hosts.probe(&env, &machine, &FactsRequest::default(), None).await?.facts();
    Ok((hosts.shell(&env, &machine), facts))
}

/// The control plane's own key, as opposed to the keys of jump hosts that [`connect`] also saw.
pub fn host_key(facts: &Facts) -> Option<&String> {
    facts.new_host_keys.get(&machine_pin(&MACHINE.parse().ok()?))
}
