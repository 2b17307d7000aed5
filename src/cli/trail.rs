//! Notes on the state branch that a person was given access: a secret, a kubeconfig, or root on machines.

use std::time::Duration;

use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::process;
use tracing::warn;

use crate::bastion::Bastion;

const DEADLINE: Duration = Duration::from_secs(10);

/// Adds an event that `orbiter history` shows, for each tree path and optional machine in `places`.
///
/// A failure is only a warning. Whoever can run the command holds the keys anyway, and may need them most while git is
/// down.
pub async fn record(
    bastion: &Bastion,
    orb: &Name,
    action: &str,
    places: impl IntoIterator<Item = (TreePath, Option<Name>)>,
) {
    let (user, action) = (process::user(), action.replace(char::is_control, " "));
    let line = |(path, machine): (TreePath, Option<Name>)| match machine {
        Some(machine) => format!("accessed: {path} {machine}: {action}\n"),
        None => format!("accessed: {path}: {action}\n"),
    };
    let lines: String = places.into_iter().map(line).collect();
    let message = format!("Note an access by {user}\n\n{lines}By {user}.");
    let cause = match tokio::time::timeout(DEADLINE, bastion.repository.add_state_note(orb, message)).await {
        Ok(Ok(())) => return,
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the git server does not answer; check it".to_owned(),
    };
    warn!("this access is missing from `orbiter history`: {cause}");
}
