//! `orbiter destroy`

use std::sync::Arc;

use orbiter_engine::names::TreePath;
use orbiter_engine::run::RunMode;
use orbiter_engine::tree::Orb;

use super::run::{PreparedRun, RunArgs};
use super::{Exit, Global};
use crate::bastion::Bastion;
use crate::error::{CommandResult, Usage, ensure};

#[derive(clap::Args)]
pub struct Args {
    /// A path in the tree, such as clusters/main [default: the whole orb]
    #[arg(id = "node", value_name = "NODE")]
    path: Option<String>,

    /// Do not ask for the orb's name
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    run: RunArgs,
}

pub async fn run(args: &Args, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    let prepared = PreparedRun::prepare(bastion, &args.run).await?;
    let orb = &prepared.loaded.orb;
    let scope = args.path.as_deref().map_or_else(|| Ok(TreePath::root()), |path| find_entry(orb, path))?;
    let request = prepared.request(RunMode::Destroy(scope.clone()));

    if !args.yes {
        let (round, _) = bastion.engine(&prepared.state, Arc::new(drop)).preview(&request).await;
        let what = if scope.is_root() { "the whole orb".to_owned() } else { scope.to_string() };
        let question = format!("This destroys {what}, with all data in it. To go on, type the orb's name");
        let refusal = "that is not the orb's name, so nothing was destroyed; type it, or pass --yes";
        ensure!(prepared.confirm(&round.report, &question, orb.name.as_str())?, "{refusal}");
    }
    Ok(prepared.execute(&request, &args.run, global).await?)
}

fn find_entry(orb: &Orb, path: &str) -> Result<TreePath, Usage> {
    let paths = || orb.outline.iter().map(|entry| &entry.path);
    let found = paths().find(|known| known.as_str() == path.trim_end_matches('/'));
    let is_part_of = |provider: &TreePath| found.is_some_and(|found| found != provider && provider.contains(found));
    if orb.providers.values().any(|entry| is_part_of(&entry.path)) {
        return Err(Usage(format!("{path} is part of its provider; set `destroy: true` on it and commit")));
    }
    found.cloned().ok_or_else(|| Usage::unknown("node", path, paths().map(TreePath::as_str)))
}
