//! `orbiter takeoff`

use orbiter_engine::run::Mode;

use super::flight::{Args, Flight};
use super::{Exit, Global};
use crate::bastion::Bastion;

pub async fn run(args: &Args, bastion: &Bastion, global: &Global) -> anyhow::Result<Exit> {
    let flight = Flight::prepare(bastion).await?;
    flight.fly(&flight.loaded.job(&flight.tip, Mode::Takeoff), args, global).await
}
