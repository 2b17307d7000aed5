//! `orbiter plan`

use std::collections::BTreeMap;
use std::sync::Arc;

use orbiter_engine::names::{PoolRef, TreePath};
use orbiter_engine::report::{MessageLine, Report, State};
use orbiter_engine::run::RunMode;
use orbiter_engine::state::StateStore;
use orbiter_engine::tree::Orb;

use super::Exit;
use super::validate::load_audited;
use crate::bastion::Bastion;
use crate::error::{CommandError, CommandResult, Usage, ensure};
use crate::output::page::{Heading, compared, planned};
use crate::output::{markdown, print, print_result};
use crate::{kinds, review};

#[derive(clap::Args)]
pub struct Args {
    /// Exit with 3 unless all has converged; with --offline, if anything differs
    #[arg(long)]
    check: bool,

    /// Compare the work tree with a commit instead of the machines and clusters; needs no identity and no network
    #[arg(long)]
    offline: bool,

    /// The commit to compare with, as git names it [default: HEAD]
    #[arg(long, value_name = "REV", requires = "offline")]
    base: Option<String>,

    /// Print a comment for a pull request
    #[arg(long)]
    markdown: bool,
}

pub async fn run(args: &Args, bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    ensure!(!(json && args.markdown), Usage("--markdown and --json are two forms of output; keep one".to_owned()));
    let outcome = if args.offline { compare(args, bastion).await } else { preview(args, bastion).await };
    if let Err(CommandError::InvalidTree(mistakes)) = &outcome
        && args.markdown
    {
        print(markdown::mistakes(mistakes))?;
    }
    let (report, text) = outcome?;
    print_result(json, &report, text)?;
    Ok(if args.check || report.state == State::Failed { report.state.into() } else { Exit::Done })
}

async fn preview(args: &Args, bastion: &Bastion) -> CommandResult<(Report, String)> {
    let repository = &bastion.repository;
    let loaded = bastion.load(&bastion.working_files().await?).await?;
    let tip = repository.fetch().await?;
    let state = bastion.open_state(&loaded).await?;
    // Run only the checks that are in force: a check runs as root, and the work tree may be anyone's branch.
    let wanted = checks(&loaded.orb);
    let applied = if wanted.is_empty() { None } else { state.stored().applied.clone() };
    let in_force = checks_of_commit(bastion, applied.as_deref()).await;
    let (trusted, new): (BTreeMap<_, _>, _) =
        wanted.into_iter().partition(|(pool, check)| in_force.get(pool) == Some(check));
    let mut engine = bastion.engine(&state, Arc::new(drop));
    engine.restrict_checks(trusted);
    bastion.workload_stage.enable_dry_runs();
    let (round, _) = engine.preview(&loaded.request(&tip, RunMode::Takeoff)).await;
    let (name, mut report) = (&loaded.orb.name, round.report);
    report.notices.extend(new.keys().map(|PoolRef { provider, pool }| {
        let message = format!("the check of the pool {pool} was not run, since no takeoff has put it in force");
        MessageLine::new(TreePath::provider(provider), "", message)
    }));
    let text = if args.markdown {
        // A comment has more readers than a host or a cluster, whose present text may hold anyone's password.
        report.steps.iter_mut().for_each(|step| step.diff = None);
        markdown::report(&format!("Plan for {name} at {:.7}", tip.id), &report)
    } else {
        let is_edited = repository.is_head_away_from(&tip).await || !repository.uncommitted().await?.is_empty();
        planned(&Heading { name, commit: &tip, is_edited }, &report)
    };
    Ok((report, text))
}

/// Each pool's `rollout.check`.
fn checks(orb: &Orb) -> BTreeMap<PoolRef, String> {
    let mut checks = BTreeMap::new();
    for (provider, entry) in &orb.providers {
        for (pool, offer) in entry.adapted.offer().pools {
            if let Some(check) = offer.rollout.check {
                checks.insert(PoolRef { provider: provider.clone(), pool }, check);
            }
        }
    }
    checks
}

/// A commit that is gone or no longer loads has no checks.
async fn checks_of_commit(bastion: &Bastion, id: Option<&str>) -> BTreeMap<PoolRef, String> {
    let Some(id) = id else { return BTreeMap::new() };
    let Ok(commit) = bastion.repository.commit(id).await else { return BTreeMap::new() };
    kinds::load(&bastion.source(&commit.files, None), &Arc::default()).map(|(orb, _)| checks(&orb)).unwrap_or_default()
}

async fn compare(args: &Args, bastion: &Bastion) -> CommandResult<(Report, String)> {
    let base = bastion.repository.revision(args.base.as_deref().unwrap_or("HEAD"));
    let base = base.map_err(|error| Usage(error.to_string()))?;
    let files = bastion.working_files().await?;
    let loaded = load_audited(bastion, &files).await?;
    let report = review::compare(bastion, &base, &*files, &loaded).await?;
    let name = &loaded.orb.name;
    let text = if args.markdown {
        markdown::report(&format!("Changes to {name} since {:.7}", base.id), &report)
    } else {
        compared(name, &base, &report)
    };
    Ok((report, text))
}
