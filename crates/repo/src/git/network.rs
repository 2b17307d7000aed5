//! Fetching from and pushing to a git server, over SSH or HTTP.

use std::cell::{Cell, RefCell};
use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use git2::{AutotagOption, Direction, ErrorClass, FetchOptions, Oid, ProxyOptions, PushOptions, Repository};
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use rustix::fs::{MemfdFlags, memfd_create};

use super::access::RemoteCall;
use super::branches::{BranchSelector, Branches, CompareAndSwap, HEADS};
use super::known_hosts::ServerKeys;
use super::system_cas::load_system_cas;
use super::{clone_files, deadline};
use crate::error::{RepoError, cause, one_line, unusable};

/// Falls back to fetching without the tree's proxy, so that a wrong proxy cannot block the commit that corrects it.
/// `call` takes whether to avoid the proxy, and the result tells whether it was avoided.
pub fn fetch<'a>(
    call: impl Fn(bool) -> RemoteCall<'a>,
    clone: &Repository,
    wanted: BranchSelector<'_>,
    limit: Duration,
) -> Result<(Branches, bool), RepoError> {
    let attempt = |call: RemoteCall<'_>| {
        Ok((deadline::within(limit, &call.server.url, || fetch_once(&call, clone, wanted))?, call.avoids_proxy))
    };
    let first = call(false);
    let is_proxied = first.server.ssh_host.is_none() && first.egress.proxy_url().is_some();
    attempt(first).or_else(|error| if is_proxied { attempt(call(true)).map_err(|_| error) } else { Err(error) })
}

fn fetch_once(call: &RemoteCall<'_>, clone: &Repository, wanted: BranchSelector<'_>) -> Result<Branches, RepoError> {
    let mut remote = clone.remote_anonymous(&call.server.url)?;
    let settings = configure(call, clone)?;
    let connected = remote.connect_auth(Direction::Fetch, Some(call.callbacks()), Some(proxy(call)));
    drop(settings);
    let mut connection = connected.map_err(|error| call.explain(&error))?;
    let branches = advertised(&connection).map_err(|error| call.explain(&error))?;
    let objects = clone.odb()?;
    let missing = branches.tips.iter().filter(|(name, tip)| wanted(&branches, name) && !objects.exists(**tip));
    let refspecs: Vec<_> = missing.map(|(name, _)| format!("{HEADS}{name}")).collect();
    if !refspecs.is_empty() {
        let (mut options, mut callbacks, mut mebibytes) = (FetchOptions::new(), call.callbacks(), 0);
        callbacks.transfer_progress(move |progress| {
            if std::mem::replace(&mut mebibytes, progress.received_bytes() >> 20) != mebibytes {
                deadline::extend();
            }
            true
        });
        options.remote_callbacks(callbacks).proxy_options(proxy(call)).download_tags(AutotagOption::None);
        connection.remote().download(&refspecs, Some(&mut options)).map_err(|error| match error.class() {
            // The disk is the likely cause. If the network is, the next connection fails before the clone is deleted.
            ErrorClass::Os => error.into(),
            _ => call.explain_transfer(error),
        })?;
    }
    Ok(branches)
}

fn advertised(connection: &git2::RemoteConnection<'_, '_, '_>) -> Result<Branches, git2::Error> {
    let branch = |name: &str| name.strip_prefix(HEADS).map(str::to_owned);
    // git2 panics at a name that is not UTF-8, and offers no other way to read one.
    let name_of = |head: &git2::RemoteHead<'_>| {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| branch(head.name()))).ok().flatten()
    };
    let tips = connection.list()?.iter().filter_map(|head| Some((name_of(head)?, head.oid()))).collect();
    let head = connection.default_branch().ok().and_then(|name| branch(name.as_str().ok()?));
    Ok(Branches { tips, head })
}

/// The push names the tip that the server advertised, and the server moves the branch only from there.
pub fn swap(call: &RemoteCall<'_>, clone: &Repository, swap: &CompareAndSwap<'_>) -> Result<bool, RepoError> {
    let server = call.server;
    let (moved, rejection, output) = (Cell::new(false), Cell::new(None), RefCell::new(Vec::new()));
    let mut callbacks = call.callbacks();
    callbacks.push_negotiation(|updates| {
        moved.set(updates.iter().any(|update| update.src() != swap.expected.unwrap_or(Oid::ZERO_SHA1)));
        if moved.get() { Err(git2::Error::from_str("the branch has moved")) } else { Ok(()) }
    });
    callbacks.push_update_reference(|_, status| {
        rejection.set(status.map(str::to_owned));
        Ok(())
    });
    callbacks.sideband_progress(|text| {
        const MAX_QUOTED: usize = 400;
        let mut output = output.borrow_mut();
        let room = MAX_QUOTED - output.len();
        output.extend(text.iter().take(room));
        true
    });
    let mut options = PushOptions::new();
    options.remote_callbacks(callbacks).proxy_options(proxy(call));
    let refspec = format!("+{}:{HEADS}{}", swap.new, swap.branch);
    let _settings = configure(call, clone)?;
    let pushed = clone.remote_anonymous(&server.url)?.push(&[refspec], Some(&mut options));
    match (pushed, rejection.take()) {
        _ if moved.get() => Ok(false),
        (Err(error), _) => Err(call.explain_transfer(error)),
        (Ok(()), None) => Ok(true),
        (Ok(()), Some(status)) => {
            let cause = one_line(&format!("{status}. {}", String::from_utf8_lossy(&output.borrow())));
            Err(RepoError::Rejected { remote: server.url.clone(), branch: swap.branch.into(), cause })
        }
    }
}

fn proxy(call: &RemoteCall<'_>) -> ProxyOptions<'static> {
    let (mut options, server, egress) = (ProxyOptions::new(), call.server, &call.egress);
    let url = if call.avoids_proxy || server.ssh_host.is_some() { None } else { egress.proxy_url() };
    match url {
        Some(url) if egress.is_proxied(&server.url) => _ = options.url(url),
        Some(_) => {}
        // Plain HTTP to this machine may carry a token, so it must not go through `http_proxy`.
        None if server.url.starts_with("http://") && !server.is_cleartext => {}
        None => _ = options.auto(),
    }
    options
}

/// libgit2's home folder. Connections hold this for reading, so that none sees it change.
static HOME: RwLock<Option<PathBuf>> = RwLock::new(None);
type HomeGuard = RwLockReadGuard<'static, Option<PathBuf>>;

/// Applies the settings that libgit2 only has globally. They stay in force while the returned guard lives.
fn configure(call: &RemoteCall<'_>, clone: &Repository) -> Result<Option<HomeGuard>, RepoError> {
    let (server, credentials) = (call.server, call.credentials);
    let Some(host) = &server.ssh_host else {
        // Plain HTTP may meet TLS too, at a proxy or after a redirect.
        load_system_cas();
        if let Some(path) = &credentials.ca_file {
            once_for(path.as_os_str().as_bytes(), || load_cas(path))?;
        }
        if let Some(pem) = call.egress.cas() {
            trust_cas_of_tree(pem)?;
        }
        return Ok(None);
    };
    // A server has keys of several types, and libgit2 asks for a type that it finds in ~/.ssh/known_hosts. So libgit2
    // gets a home folder with the known keys. `RemoteCall` does the actual check.
    let hints = ServerKeys::load(credentials, host, server.ssh_port)?.lines();
    clone_files::write_file(clone, ".ssh/known_hosts", &hints)?;
    let current = HOME.read();
    if current.as_deref() == Some(clone.path()) {
        return Ok(Some(current));
    }
    drop(current);
    let mut current = HOME.write();
    let path = CString::new(clone.path().as_os_str().as_bytes()).map_err(std::io::Error::from)?;
    // SAFETY: libgit2 is initialised, since a repository is open, and it copies the string. No connection reads it now.
    unsafe { libgit2_sys::git_libgit2_opts(libgit2_sys::GIT_OPT_SET_HOMEDIR as _, path.as_ptr()) };
    *current = Some(clone.path().to_owned());
    Ok(Some(RwLockWriteGuard::downgrade(current)))
}

fn trust_cas_of_tree(pem: &str) -> Result<(), RepoError> {
    once_for(pem.as_bytes(), || {
        let file = memfd_create("cas", MemfdFlags::CLOEXEC).map_err(std::io::Error::from)?;
        let path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        std::fs::write(&path, pem)?;
        load_cas(&path)
    })
}

fn once_for(key: &[u8], work: impl FnOnce() -> Result<(), RepoError>) -> Result<(), RepoError> {
    static DONE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
    let mut done = DONE.lock();
    if !done.iter().any(|known| known == key) {
        work()?;
        done.push(key.to_owned());
    }
    Ok(())
}

/// Trusts the CAs in `path` until the process ends.
fn load_cas(path: &Path) -> Result<(), RepoError> {
    // SAFETY: this adds to OpenSSL's certificate store, which has a lock of its own.
    unsafe { git2::opts::set_ssl_cert_file(path) }
        .map_err(|error| unusable!("cannot load {}: {}; name a file of CAs in PEM", path.display(), cause(&error)))
}
