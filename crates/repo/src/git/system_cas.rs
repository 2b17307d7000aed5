//! Puts off the parsing of the system's CAs, which libgit2 does at its start and which takes most of a short command.

use std::env;
use std::path::PathBuf;

use openssl_probe::ENV_CERT_FILE;
use parking_lot::Mutex;

/// The file of CAs that libgit2 has not loaded yet.
static DEFERRED: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Starts libgit2 without the system's file of CAs. Call `load_system_cas` before any use of TLS.
///
/// # Safety
///
/// This changes the environment, so no other thread may run.
pub unsafe fn prepare_without_system_cas() {
    // git2 makes the same call, so the same file is trusted and child processes get the same variables.
    // SAFETY: no other thread runs.
    unsafe { openssl_probe::init_openssl_env_vars() };
    let Some(file) = env::var_os(ENV_CERT_FILE) else { return super::prepare() };
    // SAFETY: no other thread runs.
    unsafe { env::set_var(ENV_CERT_FILE, "/dev/null") };
    super::prepare();
    // SAFETY: no other thread runs, since libgit2's start-up starts none.
    unsafe { env::set_var(ENV_CERT_FILE, &file) };
    *DEFERRED.lock() = Some(file.into());
}

/// Later calls only wait for the first. As at libgit2's start, a file that cannot be read adds no CA and is no error.
pub fn load_system_cas() {
    let mut deferred = DEFERRED.lock();
    if let Some(file) = deferred.take() {
        // SAFETY: this adds to OpenSSL's certificate store, which has a lock of its own.
        let _ = unsafe { git2::opts::set_ssl_cert_file(file) };
    }
}
