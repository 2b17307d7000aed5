//! The `orbiter` binary: the commands, the daemon, and the wiring of the crates into one engine.
//!
//! A command gets from its arguments to the engine in four steps, which are also the order in which to read the code:
//!
//! 1. `cli` parses the arguments, of which `global` has those of every command, and calls the command's module.
//! 2. `bastion` opens the repository. `Bastion::load_commit` checks the signature of a fetched commit, and then loads
//!    its tree with the kinds that `kinds` registers. If that fails, `Bastion::load_last_applied` is the fallback.
//! 3. `Bastion::engine` builds the engine from SSH and the state branch. A `RunRequest` gives it
//!    the tree, the commit and the mode.
//! 4. `cli::run` runs rounds until the tree has converged, `daemon` runs them for ever, and `cli::plan` runs one round
//!    without its steps. `output` prints the report.
//!
//! `review` compares two trees for `plan --offline`, and needs no engine. `history` reads the state branch's log.
//! `error` has the three ways in which a command fails, from which `cli::exit` takes the exit code.

mod advice;
mod bastion;
mod cli;
mod daemon;
mod error;
mod global;
mod history;
mod kinds;
mod memory;
mod output;
mod review;
mod schema;
mod signals;
mod spelling;
mod validated;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    orbiter_engine::tree::isolate_templates();
    // SAFETY: no other thread runs yet.
    unsafe { orbiter_repo::prepare_without_system_cas() };
    raise_descriptor_limit();
    #[allow(deprecated, reason = "ring is the one TLS provider of this program")]
    let _ = rustls::crypto::ring::default_provider().install_default();

    let args = cli::Args::parse();
    memory::configure(args.is_daemon());
    output::log::start(args.global.verbose, args.global.log_format);
    let json = args.global.json;
    let outcome = tokio::runtime::Runtime::new().map_err(error::CommandError::from).and_then(|runtime| {
        let outcome = runtime.block_on(cli::run(args));
        // A git call or a name lookup that hangs must not keep the process alive.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| cli::report_error(&error, json)).into()
}

/// Orbiter keeps a connection to each machine, and the usual soft limit is only 1024 descriptors.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    const ENOUGH: u64 = 65_536;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.map_or(ENOUGH, |maximum| maximum.min(ENOUGH));
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}
