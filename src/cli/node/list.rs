//! `orbiter node list`

use console::{StyledObject, style};
use orbiter_engine::run::MachineLine;
use serde_json::json;
use tracing::warn;

use crate::bastion::Bastion;
use crate::cli::Exit;
use crate::error::CommandResult;
use crate::output::{print_result, shorten, table};

const HEADER: [&str; 10] =
    ["NAME", "PROVIDER", "POOL", "ADDRESS", "STATE", "OS", "ROLE", "VERSION", "HEALTH", "PENDING"];
const WIDEST_CELL: usize = 48;

pub async fn run(bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    let (mut engine, request) = bastion.in_force().await?;
    let (round, _) = engine.preview(&request).await;
    round.report.errors.iter().for_each(|error| warn!("{} {}: {}", error.path, error.target, error.message));
    let rows: Vec<_> = machine_table(&round.machines).iter().map(ToString::to_string).collect();
    print_result(json, &json!({"machines": round.machines}), rows.join("\n"))?;
    Ok(Exit::Done)
}

/// A header and a row for each machine. The row is red if the machine is down or unhealthy.
fn machine_table(machines: &[MachineLine]) -> Vec<StyledObject<String>> {
    let is_down =
        |it: &MachineLine| it.health == "unhealthy" || matches!(it.state, "degraded" | "unreachable" | "refused");
    let table = table(HEADER, machines.iter().map(cells));
    let rows =
        table.lines().map(|row| style(row.to_owned())).zip(std::iter::once(false).chain(machines.iter().map(is_down)));
    rows.map(|(row, is_down)| if is_down { row.red() } else { row }).collect()
}

fn cells(machine: &MachineLine) -> [String; 10] {
    let MachineLine { name, provider, pool, address, state, os, role, version, .. } = machine;
    let health = match (first_of(&machine.problems), machine.drained) {
        (Some(problems), _) => problems,
        (None, true) => "drained".to_owned(),
        (None, false) => machine.health.to_owned(),
    };
    let (pending, os) = (first_of(&machine.pending), Some(shorten(os, WIDEST_CELL)).filter(|os| !os.is_empty()));
    let [os, role, version, pending] =
        [os.as_deref(), *role, version.as_deref(), pending.as_deref()].map(|cell| cell.unwrap_or("-"));
    [name.as_str(), provider.as_str(), pool.as_str(), address, state, os, role, version, &health, pending]
        .map(str::to_owned)
}

fn first_of(texts: &[String]) -> Option<String> {
    let (first, rest) = texts.split_first()?;
    let more = if rest.is_empty() { String::new() } else { format!(" (+{})", rest.len()) };
    Some(shorten(first, WIDEST_CELL) + &more)
}

#[cfg(test)]
mod tests {
    use orbiter_engine::names::Name;

    use super::*;

    #[test]
    fn a_degraded_machine_has_a_red_row() {
        let machine = |state| {
            let [name, provider, pool] = ["w1", "dc", "all"].map(|name| name.parse::<Name>().unwrap());
            let (address, os, cluster, role, version, problems, drained, pending) = Default::default();
            MachineLine {
                name,
                provider,
                pool,
                address,
                state,
                os,
                cluster,
                role,
                version,
                health: "healthy",
                problems,
                drained,
                pending,
            }
        };
        let is_red = |row: StyledObject<String>| row.force_styling(true).to_string().starts_with("\u{1b}[31m");
        let rows = machine_table(&["up", "degraded", "busy"].map(machine));
        assert_eq!(rows.into_iter().map(is_red).collect::<Vec<_>>(), [false, false, true, false]);
    }
}
