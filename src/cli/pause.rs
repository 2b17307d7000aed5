//! `orbiter pause` and `orbiter resume`. Pauses are stored on the state branch, so they work while the tree is broken.

use std::collections::BTreeSet;

use jiff::Timestamp;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::names::TreePath;
use orbiter_engine::process;
use orbiter_engine::state::{PauseRecord, StateStore, StoredState, machine_of_pause, machine_pause_key};
use orbiter_repo::{Commit, StateBranch, StateOptions};
use serde_json::json;

use super::Exit;
use crate::bastion::Bastion;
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
    fn key(&self) -> String {
        let Some(target) = &self.target else { return TreePath::root().to_string() };
        // A tree path is its own key. The whole orb is never named, so `orb` is a machine.
        machine_pause_key(target.trim_end_matches('/')).to_owned()
    }
}

pub async fn pause(args: PauseArgs, bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    let (tip, _, state) = bastion.fetch_with_state(StateOptions::default()).await?;
    let key = args.what.key();
    if args.what.target.is_some() {
        check_exists(machine_of_pause(&key).unwrap_or(&key), bastion, &tip, &state).await?;
    }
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
    let (.., state) = bastion.fetch_with_state(StateOptions::default()).await?;
    let (key, stored) = (args.key(), state.stored());
    if args.target.is_some() && !stored.pauses.is_empty() && !stored.pauses.contains_key(&key) {
        if machine_of_pause(&key) == Some(TreePath::ROOT) {
            let text = "no machine called orb is paused; to resume the whole orb, run `orbiter resume`";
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
        && bastion.verify(tip, None).await.is_ok()
        && let Ok(loaded) = bastion.load_sealed(&tip.files).await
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
