//! `orbiter takeoff`

use orbiter_engine::run::RunMode;

use super::run::{PreparedRun, RunArgs};
use super::{Exit, Global};
use crate::bastion::Bastion;
use crate::error::CommandResult;

pub async fn run(args: &RunArgs, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    let prepared = PreparedRun::prepare(bastion, args).await?;
    Ok(prepared.execute(&prepared.request(RunMode::Takeoff), args, global).await?)
}
