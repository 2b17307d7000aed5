//! The user's git repository: its commits, its secrets, the state branch with the lease, and who may sign them.
//!
//! Read `repository` first: it opens a remote or a `checkout`, and fetches a `commit`, whose content `files` reads.
//! Then read `secrets`, `signers` and `state`. `git` holds the transports and the cached clone that they all use.
//! The only ref that this crate ever moves outside its cache is `orbiter/state/NAME`.

mod checkout;
mod commit;
mod commit_log;
mod disk;
mod error;
mod files;
mod git;
mod init;
mod repository;
mod secret_audit;
mod secret_history;
mod secrets;
mod signers;
mod state;
#[cfg(test)]
mod tests;

pub use commit::Commit;
pub use commit_log::CommitSummary;
pub use error::RepoError;
pub use files::WorkTree;
pub use git::{GitCredentials, prepare_without_system_cas, token_from_file};
pub use init::init;
pub use repository::{Repository, RepositoryOptions, default_cache_dir};
pub use secret_history::{Exposure, SecretHistory};
pub use secrets::{AgeCipher, Identity, Recipients, SecretFolder, WrittenSecret};
pub use signers::AllowedSigners;
pub use state::{StateBranch, StateCommit, StateLog, StateOptions};
