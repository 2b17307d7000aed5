//! `orbiter restore`

use std::sync::Arc;

use anyhow::Context;
use orbiter_engine::kind::RestoreRequest;
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::run::RunMode;
use orbiter_engine::state::StateStore;
use tracing::info;

use super::backup::find_backups;
use super::run::{PreparedRun, RunArgs, command_run};
use super::{Exit, Global};
use crate::bastion::Bastion;
use crate::error::{CommandResult, Usage, bail, ensure};

#[derive(clap::Args)]
pub struct Args {
    /// The cluster's name or path [default: the only one]
    cluster: Option<String>,

    /// A backup's name, or a file's path with a slash in it [default: the cluster's newest]
    #[arg(long, value_name = "BACKUP")]
    from: Option<String>,

    /// A control plane that does not answer, and that you know to be off. Repeat it for each
    #[arg(long, value_name = "MACHINE")]
    gone: Vec<Name>,

    /// Do not ask for the cluster's name
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    run: RunArgs,
}

pub async fn run(args: &Args, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    let prepared = PreparedRun::prepare(bastion, &args.run).await?;
    let takeoff = prepared.request(RunMode::Takeoff);
    let (cluster, backups) = find_backups(&takeoff.orb, args.cluster.as_deref())?;
    let (path, mut engine) = (&cluster.path, bastion.engine(&prepared.state, Arc::new(drop)));
    let env = engine.env(&takeoff);

    let gone = args.gone.iter().cloned().collect();
    let restore = RestoreRequest { from: args.from.clone(), gone, cipher: prepared.state.cipher()? };
    let (backup, replacement) = backups.restoring(&env, restore).await.with_context(|| path.clone())?;
    let providers = cluster.adapted.pools().iter().map(|pool| TreePath::provider(&pool.provider)).collect();
    let request = command_run(&takeoff, path, replacement, providers);

    let (round, fleet) = engine.preview(&request).await;
    drop(engine);
    let machines = || fleet.hosts.keys().chain(env.stored.known_resources.machines.values().map(|known| &known.name));
    if let Some(name) = args.gone.iter().find(|name| !machines().any(|known| known == *name)) {
        bail!(Usage::unknown("machine", name.as_str(), machines().map(Name::as_str)));
    }
    let blocked = round.report.waiting.iter().filter(|line| line.blocked).map(|line| (&line.target, &line.reason));
    let obstacles = round.report.errors.iter().map(|line| (&line.target, &line.message)).chain(blocked);
    let obstacles: Vec<_> = obstacles.map(|(target, text)| format!("{target}: {text}")).collect();
    let obstacles: Vec<_> = obstacles.iter().map(|line| line.trim_start_matches(": ")).collect();
    ensure!(obstacles.is_empty(), "{path} cannot be restored, and nothing was changed:\n  {}", obstacles.join("\n  "));

    if !args.yes {
        let question = format!(
            "This stops every control plane of {path} and takes it back to {backup}.\n\
             All that was written since is lost. To go on, type the cluster's name"
        );
        let refusal = "that is not the cluster's name, so nothing was changed; type it, or pass --yes";
        ensure!(prepared.confirm(&round.report, &question, path.name())?, "{refusal}");
    }
    let exit = prepared.execute(&request, &args.run, global).await?;
    if exit == Exit::Done {
        info!("{path} is restored on one machine. The daemon, or `orbiter takeoff`, now brings the others back.");
    }
    Ok(exit)
}
