//! `orbiter takeoff`

use orbiter_engine::run::RunMode;

use super::run::{PreparedRun, RunArgs};
use super::{Exit, Global};
use crate::bastion::Bastion;

pub async fn run(args: &RunArgs, bastion: &Bastion, global: &Global) -> anyhow::Result<Exit> {
    let prepared = PreparedRun::prepare(bastion, args).await?;
    prepared.execute(&prepared.request(RunMode::Takeoff), args, global).await
}
