//! `orbiter pause` and `orbiter resume`. Pauses are stored on the state branch, so they work while the tree is broken.

use std::collections::BTreeSet;

use jiff::Timestamp;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::names::TreePath;
use orbiter_engine::process;
use orbiter_engine::state::{PauseRecord, StateStore, StoredState, machine_pause_key};
use orbiter_repo::{Commit, StateBranch, StateOptions};
use serde_json::json;

use super::Exit;
use crate::bastion::{Bastion, LoadedTree};
use crate::error::{CommandResult, Usage};
use crate::output::{print_result, printable};

#[derive(clap::Args)]
pub struct PauseArgs {
    #[command(flatten)]
    what: ResumeArgs,

    /// Resume by itself after this long
    #[arg(long = "for", value_name = "D")]
    length: Option<HumanDuration>,
}

#[derive(clap::Args)]
pub struct ResumeArgs {
    /// A path in the tree, or a machine's name [default: the whole orb]
    #[arg(value_name = "NODE|MACHINE")]
    target: Option<String>,
}

impl ResumeArgs {
    fn word(&self) -> Option<&str> {
        self.target.as_deref().map(|target| target.trim_end_matches('/'))
    }

    /// The word `orb` means the machine of that name if there is one, since the whole orb needs no word.
    async fn key(&self, bastion: &Bastion, tip: &Commit, state: &StateBranch) -> String {
        let key = match self.word() {
            Some(word @ TreePath::ROOT) if is_listed(word, bastion, tip, state).await => machine_pause_key(word),
            word => word.unwrap_or(TreePath::ROOT),
        };
        key.to_owned()
    }
}

/// Whether the state or the tree has a listed machine of this name.
async fn is_listed(name: &str, bastion: &Bastion, tip: &Commit, state: &StateBranch) -> bool {
    let stored = state.stored();
    stored.pauses.contains_key(machine_pause_key(name))
        || stored.known_resources.machines.values().any(|known| known.name.as_str() == name)
        || trusted_tree(bastion, tip)
            .await
            .is_some_and(|loaded| loaded.orb.machines.iter().any(|it| it.as_str() == name))
}

async fn trusted_tree(bastion: &Bastion, tip: &Commit) -> Option<LoadedTree> {
    bastion.verify(tip, None).await.ok()?;
    bastion.load_sealed(&tip.files).await.ok()
}

pub async fn pause(args: PauseArgs, bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    let (tip, _, state) = bastion.fetch_with_state(StateOptions::default()).await?;
    if let Some(word) = args.what.word() {
        check_exists(word, bastion, &tip, &state).await?;
    }
    let key = args.what.key(bastion, &tip, &state).await;
    let now = Timestamp::now();
    let pause =
        PauseRecord { by: process::user(), until: args.length.map(|length| now.checked_add(length.0)).transpose()? };
    let why = format!("Pause {key}\n\nBy {}.", pause.by);
    let change = move |stored: &mut StoredState| {
        stored.pauses.retain(|_, pause| pause.until.is_none_or(|end| now < end));
        stored.pauses.insert(key.clone(), pause.clone());
    };
    state.change(&why, Box::new(change)).await?;
    Ok(show(&state, json)?)
}

pub async fn resume(args: ResumeArgs, bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    let (tip, _, state) = bastion.fetch_with_state(StateOptions::default()).await?;
    let (key, stored) = (args.key(bastion, &tip, &state).await, state.stored());
    if args.target.is_some() && !stored.pauses.is_empty() && !stored.pauses.contains_key(&key) {
        if args.word() == Some(TreePath::ROOT) && stored.pauses.contains_key(TreePath::ROOT) {
            let text = "the machine orb has no pause of its own; to resume the whole orb, run `orbiter resume`";
            return Err(Usage(text.to_owned()).into());
        }
        return Err(Usage::unknown("pause of", &key, stored.pauses.keys()).into());
    }
    let why = format!("Resume {key}\n\nBy {}.", process::user());
    state.change(&why, Box::new(move |stored| drop(stored.pauses.remove(&key)))).await?;
    Ok(show(&state, json)?)
}

/// Refuses an unknown name, because a misspelt pause would stop nothing. The cheapest sources are checked first.
async fn check_exists(key: &str, bastion: &Bastion, tip: &Commit, state: &StateBranch) -> Result<(), Usage> {
    let stored = state.stored();
    let recorded = stored.status.iter().flat_map(|status| &status.report.entries).map(|line| line.path.to_string());
    let mut known: BTreeSet<_> =
        recorded.chain(stored.known_resources.machines.values().map(|known| known.name.to_string())).collect();
    if !known.contains(key)
        && let Some(loaded) = trusted_tree(bastion, tip).await
    {
        known.extend(loaded.orb.outline.iter().map(|entry| entry.path.to_string()));
        known.extend(loaded.orb.machines.iter().map(ToString::to_string));
    }
    if !known.contains(key)
        && let Ok((mut engine, request)) = bastion.in_force().await
    {
        known.extend(engine.machines(&request).await.0.hosts.keys().map(ToString::to_string));
    }
    if known.contains(key) { Ok(()) } else { Err(Usage::unknown("node or machine", key, known)) }
}

fn show(state: &StateBranch, json: bool) -> anyhow::Result<Exit> {
    let stored = state.stored();
    let lines: Vec<_> = stored.pause_notices(Timestamp::now()).map(|line| printable(&line.message)).collect();
    let text = if lines.is_empty() { "nothing is paused now".to_owned() } else { lines.join("\n") };
    print_result(json, &json!({"holds": stored.pauses}), text)?;
    Ok(Exit::Done)
}
