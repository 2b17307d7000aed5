//! `orbiter takeoff`

use orbiter_engine::run::Mode;

use super::flight::{Args, Flight};
use super::{Exit, Global};
use crate::bastion::Bastion;

pub async fn run(mut args: Args, bastion: &Bastion, global: &Global) -> anyhow::Result<Exit> {
    let flight = Flight::prepare_within(bastion, &mut args).await?;
    flight.fly(&flight.loaded.job(&flight.tip, Mode::Takeoff), &args, global).await
}
