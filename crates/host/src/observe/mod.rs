//! The probe: everything about a host in one round trip, and a second only for the diffs of files that differ.

mod listings;
mod output;
#[cfg(test)]
mod tests;
mod users;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Context;
use orbiter_engine::model::{DesiredHost, Facts, FactsRequest, FileFacts, Machine, OwnerMark, ServiceFacts};
use orbiter_engine::names::Name;
use orbiter_engine::shell::last_lines;
use orbiter_engine::{rollback, stored};
use serde::de::DeserializeOwned;

pub use self::listings::PackageListings;
use self::output::{ProbeError, ProbeOutput};
pub use self::users::Account;
use crate::digests::sha256;
use crate::records::{self, HostInventory, MarkRecord, NoteNames, SavedJournals};
use crate::resource;
use crate::script_text::{call, call_in_parts, call_in_parts_of, compact};
use crate::ssh::{JumpLogins, RemoteShell, SshLogin};

/// Larger files get no diff.
pub const LARGEST_DIFF: usize = 256 * 1024;
/// Each call of `read_files` starts two programs, so it takes many paths.
const PATHS_PER_CALL: usize = 1000;
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const OS_RELEASE: [&str; 2] = ["/etc/os-release", "/usr/lib/os-release"];

/// In `files` and `units`, a key that is missing was not looked for.
#[derive(Clone, Debug, Default)]
pub struct HostObservation {
    pub facts: Arc<Facts>,
    pub inventory: Arc<HostInventory>,
    pub notes: NoteNames,
    pub saved: SavedJournals,
    pub files: Arc<ObservedFiles>,
    pub units: BTreeMap<String, ObservedUnit>,
    /// `None` for a desired user who has no account.
    pub accounts: BTreeMap<String, Option<Account>>,
    pub login: SshLogin,
    /// Only looked for on a host with managed users.
    pub jumps: JumpLogins,
    /// The host has apt or dnf.
    pub has_packager: bool,
    /// A cluster has claimed the host.
    pub is_clustered: bool,
    /// Who holds a lock of dpkg or apt. Only looked for if a package is missing.
    pub package_lock: Option<String>,
    /// The installed packages that `apt autoremove` may take.
    pub automatic: BTreeSet<String>,
    /// Each missing package with one that installing it would remove.
    pub removals: Vec<(String, String)>,
    pub check: Option<ObservedCheck>,
}

pub type ObservedFiles = BTreeMap<String, PathEntry>;

/// What exists at a path.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PathEntry {
    Nothing,
    File(ObservedFile),
    /// A symbolic link to anything but a folder, with the file that it leads to.
    Link(Option<ObservedFile>),
    /// `entries` counts all that lies below the folder, at any depth.
    Folder {
        entries: usize,
    },
    /// A link to a folder, a device or the like, or a folder that is too large to count.
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ObservedFile {
    pub facts: FileFacts,
    pub size: usize,
    pub uid: String,
    pub gid: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObservedUnit {
    pub exists: bool,
    pub masked: bool,
    /// `None` for a unit that can be neither enabled nor disabled.
    pub enabled: Option<bool>,
    pub running: bool,
    /// The unit is neither running nor starting.
    pub idle: bool,
    /// How often systemd has restarted the unit by itself.
    pub restarts: u32,
    /// systemd has restarted the unit several times, most recently a moment ago.
    pub keeps_dying: bool,
}

#[derive(Clone, Debug)]
pub struct ObservedCheck {
    pub script: String,
    pub passes: bool,
}

impl PathEntry {
    fn file(&self) -> Option<&ObservedFile> {
        match self {
            Self::File(file) | Self::Link(Some(file)) => Some(file),
            _ => None,
        }
    }
}

/// What to look for. Invalid names are left out, and the planner reports them.
struct ProbeRequest<'a> {
    packages: BTreeMap<&'a str, &'a str>,
    files: BTreeSet<String>,
    /// The tree gives no file another owner or group than root.
    expects_root: bool,
    shown: Vec<&'a String>,
    services: BTreeSet<&'a String>,
    sysctl: BTreeSet<&'a String>,
    users: Vec<&'a String>,
    addresses: bool,
    scripts: &'a BTreeMap<String, String>,
    check: Option<&'a str>,
}

impl<'a> ProbeRequest<'a> {
    fn new(desired: &'a DesiredHost, facts_request: &'a FactsRequest, check: Option<&'a str>) -> Self {
        let pinned = desired.packages.iter().map(|(name, pin)| (name.as_str(), pin.as_deref().unwrap_or_default()));
        let packages = facts_request.packages.iter().map(|name| (name.as_str(), "")).chain(pinned);
        let sysctl = desired.sysctl.keys().chain(&facts_request.sysctl).filter(|key| resource::is_sysctl(key));
        let files = desired.files.keys().chain(&facts_request.files).chain(&facts_request.unread_files);
        let files = files.filter(|path| resource::is_file(path)).cloned();
        let services = desired.services.keys().chain(&facts_request.services);
        let is_secret = |path: &str| desired.files.get(path).is_some_and(|file| file.content.is_secret());
        Self {
            packages: packages.filter(|(name, _)| resource::is_package(name)).collect(),
            files: files.chain(sysctl.clone().map(|key| resource::sysctl_file(key))).collect(),
            expects_root: desired.files.values().all(|file| file.owner == "root" && file.group == "root"),
            shown: facts_request.files.iter().filter(|path| resource::is_file(path) && !is_secret(path)).collect(),
            services: services.filter(|name| resource::is_service(name)).collect(),
            sysctl: sysctl.collect(),
            users: desired.users.keys().filter(|name| resource::is_account(name)).collect(),
            addresses: facts_request.addresses,
            scripts: &facts_request.scripts,
            check,
        }
    }

    fn texts(&self) -> Vec<String> {
        let fixed = [BOOT_ID, records::MARK, records::INVENTORY, records::MAINTENANCE].into_iter().chain(OS_RELEASE);
        fixed.map(str::to_owned).chain(self.sysctl.iter().map(|key| resource::sysctl_path(key))).collect()
    }

    fn package_arguments(&self) -> Vec<String> {
        self.packages.iter().map(|(name, pin)| format!("{name}={pin}")).collect()
    }

    /// `package_stamp` is that of the listing which Orbiter has already, or empty.
    fn calls(&self, package_stamp: &str) -> String {
        let mut calls = vec!["read_basics\n".to_owned(), call("read_texts", self.texts())];
        if self.addresses {
            calls.push("read_addresses\n".to_owned());
        }
        if self.expects_root {
            calls.push("expects_root=yes\n".to_owned());
        }
        calls.push(call_in_parts_of(PATHS_PER_CALL, "read_files", &[], &self.files));
        calls.push(read_contents("read_contents", &self.shown));
        if !self.packages.is_empty() {
            calls.push(call(
                "read_changed_packages",
                [package_stamp.to_owned()].into_iter().chain(self.package_arguments()),
            ));
        }
        if !self.services.is_empty() {
            calls.push(call("read_services", &self.services));
        }
        calls.extend(self.users.iter().map(|name| call("read_user", [*name, &resource::sudo_file(name)])));
        let scripts = self.scripts.values().enumerate();
        calls.extend(scripts.map(|(index, script)| call("run_script", [&format!("script-{index}"), script])));
        calls.extend(self.check.map(|check| call("run_check", [check])));
        calls.concat()
    }
}

fn read_contents(function: &str, paths: &[&String]) -> String {
    call_in_parts(function, &[], paths.iter().map(|path| format!("{}:{path}", records::key(path))))
}

pub async fn probe(
    remote: &RemoteShell,
    machine: &Machine,
    facts_request: &FactsRequest,
    check: Option<&str>,
    listings: &PackageListings,
    all_machines: impl FnOnce() -> Vec<Arc<RemoteShell>>,
) -> anyhow::Result<HostObservation> {
    let desired = &*machine.desired;
    let mut request = ProbeRequest::new(desired, facts_request, check);
    request.addresses |= machine.node_network.is_some();
    let mut observed = match read_host(remote, &request, listings, &machine.name).await {
        Err(ProbeError::FileChanged(_)) => read_host(remote, &request, listings, &machine.name).await?,
        other => other?,
    };
    let has_users = !desired.users.is_empty() || !observed.inventory.users.is_empty();
    let jumps = if has_users {
        let machines = all_machines();
        JumpLogins::find(remote, &machines, desired).await
    } else {
        JumpLogins::default()
    };
    let removed = removed_login_users(&observed, &jumps, desired);
    if !removed.is_empty() {
        request.users.extend(&removed);
        observed = read_host(remote, &request, listings, &machine.name).await?;
    }
    observed.jumps = jumps;
    if observed.login.may_lose_key(desired) {
        observed.login = remote.hop.reconnect().await?;
    }
    let differing: Vec<_> = desired.files.keys().filter(|path| lacks_diff(&observed, desired, path)).collect();
    if !differing.is_empty() {
        let output = run_probe(remote, &read_contents("read_public_contents", &differing)).await;
        match output.and_then(|it| it.add_contents(&differing, Arc::make_mut(&mut observed.files))) {
            Err(ProbeError::Other(error)) => return Err(error),
            // A file that changed meanwhile merely gets no diff.
            Ok(()) | Err(ProbeError::FileChanged(_)) => {}
        }
    }
    let facts = Arc::make_mut(&mut observed.facts);
    let requested = observed.files.iter().filter(|(path, _)| facts_request.files.contains(*path));
    facts.files = requested.map(|(path, it)| (path.clone(), it.file().map(|file| file.facts.clone()))).collect();
    facts.new_host_keys = remote.hop.new_host_keys();
    Ok(observed)
}

/// The users that Orbiter logs in as, that have left the tree, and that may have keys or sudo still to be revoked.
fn removed_login_users(observed: &HostObservation, jumps: &JumpLogins, desired: &DesiredHost) -> BTreeSet<String> {
    let (recorded, direct) = (&observed.inventory.users, &observed.login);
    let has_our_keys = recorded.get(&direct.user).is_some_and(|entry| entry.keys);
    let users = jumps.known.iter().chain(has_our_keys.then_some(direct)).map(|login| &login.user);
    users.filter(|user| recorded.contains_key(*user) && !desired.users.contains_key(*user)).cloned().collect()
}

fn lacks_diff(observed: &HostObservation, desired: &DesiredHost, path: &str) -> bool {
    let Some(PathEntry::File(file)) = observed.files.get(path) else { return false };
    let content = &desired.files[path].content;
    file.size.max(content.expose().len()) <= LARGEST_DIFF
        && !content.is_secret()
        && file.facts.content.is_none()
        && file.facts.sha256 != sha256(content.expose())
        && observed.may_show(path, file)
}

impl HostObservation {
    /// Whether a diff may show the file. One that is not world-readable may hold a secret, even if Orbiter manages it.
    pub fn may_show(&self, path: &str, file: &ObservedFile) -> bool {
        !self.notes.holds_secret(path) && file.facts.mode & 0o004 != 0
    }
}

/// Defines `probe_functions`, which in turn defines the probe's functions. A shell that is kept gets and parses them
/// once, and its other scripts do not see them.
static LIBRARY: LazyLock<String> = LazyLock::new(|| {
    let places = format!("notes={} cluster_folder={}\n", records::NOTES, records::CLUSTER_FOLDER);
    let functions = compact(concat!(include_str!("../common.sh"), include_str!("probe.sh")));
    format!("probe_functions() {{\n{places}rollback_folder={}\n{functions}}}\n", rollback::FOLDER)
});

fn script(marker: &str, calls: &str) -> String {
    format!("probe_functions\nmarker={marker}\n{calls}")
}

async fn run_probe(remote: &RemoteShell, calls: &str) -> Result<ProbeOutput, ProbeError> {
    let marker = hex::encode(rand::random::<[u8; 16]>());
    let output = remote.observe_with(&LIBRARY, &script(&marker, calls)).await?;
    let (status, stderr) = (output.status, &output.stderr);
    if status != 0 {
        return Err(ProbeError::FileChanged(format!("exit status {status}: {}", last_lines(stderr))));
    }
    Ok(ProbeOutput::split(&output.stdout, &marker))
}

async fn read_host(
    remote: &RemoteShell,
    request: &ProbeRequest<'_>,
    listings: &PackageListings,
    name: &Name,
) -> Result<HostObservation, ProbeError> {
    let packages = request.package_arguments();
    let known = listings.get(name, &packages);
    let mut output = run_probe(remote, &request.calls(known.as_ref().map_or("", |known| &known.stamp))).await?;
    if let Some(known) = known {
        known.complete(&mut output);
    }
    let observed = parse(&output, request)?;
    listings.keep(name, packages, &output);
    Ok(HostObservation { login: remote.login().await?, ..observed })
}

fn record<T: DeserializeOwned>(texts: &BTreeMap<String, String>, path: &str) -> anyhow::Result<Option<T>> {
    const REPAIR: &str = "restore it, or remove it to start afresh";
    texts.get(path).map(|text| stored::read(text.as_bytes(), &format!("{path} on the host"), REPAIR)).transpose()
}

fn parse(output: &ProbeOutput, request: &ProbeRequest<'_>) -> Result<HostObservation, ProbeError> {
    let flags: BTreeSet<_> = output.text("flags")?.lines().map(str::to_owned).collect();
    let texts = output.texts(&request.texts())?;
    let mark: Option<MarkRecord> = record(&texts, records::MARK)?;
    let (inventory, maintenance) = (record(&texts, records::INVENTORY)?, record(&texts, records::MAINTENANCE)?);
    let mut files = output.files(&request.files)?;
    output.add_contents(&request.shown, &mut files)?;
    let has_units = flags.contains("systemd") && !request.services.is_empty();
    let units = if has_units { output.units(&request.services)? } else { BTreeMap::new() };
    let notes = NoteNames(output.text("notes")?.lines().map(str::to_owned).collect());
    let service = |name: &str| {
        let unit = units.get(resource::unit(name)).filter(|unit| unit.exists)?;
        let is_stale = notes.is_stale(resource::unit(name));
        Some(ServiceFacts { enabled: unit.enabled.unwrap_or(true), running: unit.running, is_stale })
    };
    let sysctl = |key: &str| texts.get(&resource::sysctl_path(key)).map(|value| resource::sysctl_value(value));
    let script = |(index, name): (usize, &String)| Ok((name.clone(), output.text(&format!("script-{index}"))?.into()));
    let lock = flags.iter().find_map(|flag| flag.strip_prefix("locked "));
    let facts = Facts {
        marked_at: mark.as_ref().map(|mark| mark.since).unwrap_or_default(),
        maintenance: maintenance.unwrap_or_default(),
        mark: mark.map(|MarkRecord { owner, machine, .. }| OwnerMark { owner, machine }),
        boot_id: texts.get(BOOT_ID).context("the host has no boot id; it must run Linux, with /proc")?.trim().into(),
        os: OS_RELEASE.iter().find_map(|path| texts.get(*path)).map(|text| output::os(text)).unwrap_or_default(),
        architecture: output.text("architecture")?.trim().to_owned(),
        systemd: flags.contains("systemd"),
        locked: lock.is_some(),
        lock_holder: lock.and_then(|lock| {
            let (age, holder) = lock.split_once(' ')?;
            Some((holder.to_owned(), Duration::from_secs(age.parse().ok()?)))
        }),
        paused: flags.contains("paused"),
        ssh_address: output.text("connection")?.split(' ').nth(2).and_then(|address| address.parse().ok()),
        addresses: if request.addresses { output::addresses(&output.text("addresses")?) } else { Vec::new() },
        packages: output.packages(request.packages.keys().copied())?,
        services: request.services.iter().map(|name| (name.to_string(), service(name))).collect(),
        sysctl: request.sysctl.iter().map(|key| (key.to_string(), sysctl(key))).collect(),
        scripts: request.scripts.keys().enumerate().map(script).collect::<anyhow::Result<_>>()?,
        ..Facts::default()
    };
    let passes = request.check.is_some() && output.text("check")? == "passes\n";
    let account = |name: &&String| Ok((name.to_string(), Account::read(output, name)?));
    Ok(HostObservation {
        facts: Arc::new(facts),
        inventory: Arc::new(inventory.unwrap_or_default()),
        notes,
        saved: SavedJournals(flags.iter().filter_map(|flag| flag.strip_prefix("saved ")).map(str::to_owned).collect()),
        files: Arc::new(files),
        units,
        accounts: request.users.iter().map(account).collect::<anyhow::Result<_>>()?,
        login: SshLogin::default(),
        jumps: JumpLogins::default(),
        has_packager: flags.contains("apt") || flags.contains("dnf"),
        is_clustered: flags.contains("clustered"),
        package_lock: output.text("package-locks").ok().and_then(|text| text.lines().next().map(str::to_owned)),
        automatic: output.automatic(),
        removals: output.removals(),
        check: request.check.map(|script| ObservedCheck { script: script.into(), passes }),
    })
}
