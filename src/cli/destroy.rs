//! `orbiter destroy`

use std::sync::Arc;

use anyhow::ensure;
use orbiter_engine::names::NodePath;
use orbiter_engine::run::Mode;
use orbiter_engine::tree::Orb;

use super::exit::Usage;
use super::flight::{self, Flight};
use super::{Exit, Global};
use crate::bastion::Bastion;

#[derive(clap::Args)]
pub struct Args {
    /// A node's path, such as clusters/main [default: the whole orb]
    node: Option<String>,

    /// Do not ask for the orb's name
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    flight: flight::Args,
}

pub async fn run(args: &Args, bastion: &Bastion, global: &Global) -> anyhow::Result<Exit> {
    let flight = Flight::prepare(bastion).await?;
    let orb = &flight.loaded.orb;
    let scope = args.node.as_deref().map_or_else(|| Ok(NodePath::root()), |node| find_node(orb, node))?;
    let job = flight.loaded.job(&flight.tip, Mode::Destroy(scope.clone()));

    if !args.yes {
        let (turn, _) = bastion.engine(&flight.state, Arc::new(drop)).preview(&job).await;
        let what = if scope.is_root() { "the whole orb".to_owned() } else { scope.to_string() };
        let question = format!("This destroys {what}, with all data in it. To go on, type the orb's name");
        let refusal = "that is not the orb's name, so nothing was destroyed; type it, or pass --yes";
        ensure!(flight.confirm(&turn.report, &question, orb.name.as_str())?, refusal);
    }
    flight.fly(&job, &args.flight, global).await
}

fn find_node(orb: &Orb, path: &str) -> Result<NodePath, Usage> {
    let paths = || orb.outline.iter().map(|entry| &entry.path);
    let found = paths().find(|known| known.as_str() == path.trim_end_matches('/'));
    let is_part_of = |provider: &NodePath| found.is_some_and(|node| node != provider && provider.contains(node));
    if orb.providers.values().any(|entry| is_part_of(&entry.path)) {
        return Err(Usage(format!("{path} is part of its provider; set `destroy: true` on it and commit")));
    }
    found.cloned().ok_or_else(|| Usage::unknown("node", path, paths().map(NodePath::as_str)))
}
