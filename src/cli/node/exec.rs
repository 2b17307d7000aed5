//! `orbiter node exec`

use std::io::{Write, stderr, stdout};

use anyhow::Context;
use console::style;
use futures::{StreamExt, stream};
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::model::Host;
use orbiter_engine::secret::scrub;
use orbiter_engine::shell::{ShellCommand, quote};
use orbiter_engine::words::{count, list};
use serde_json::{Value, json};
use tracing::error;

use super::output::{self, LineWriter};
use super::select::Machines;
use crate::bastion::Bastion;
use crate::cli::Exit;
use crate::cli::run::read_within;
use crate::error::CommandResult;
use crate::output::{print_json, printable};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("machines").required(true)))]
pub struct Args {
    /// The machine. Orbiter exits with the command's status
    #[arg(group = "machines")]
    name: Option<String>,
    /// Run it on each machine of this pool, given as NAME or PROVIDER/NAME
    #[arg(long, group = "machines", value_name = "NAME")]
    pool: Option<String>,
    /// Run it on each machine of the orb
    #[arg(long, group = "machines")]
    all: bool,
    /// How many machines run it at a time
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..))]
    parallel: u16,
    /// Give a machine up after this long
    #[arg(long, value_name = "D", default_value = "10m")]
    timeout: HumanDuration,
    /// A program and its arguments, or one line for sh
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

pub async fn run(args: &Args, bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    let (mut engine, request) = read_within(bastion, args.timeout, Box::pin(bastion.in_force())).await?;
    let machines = Machines::list(&mut engine, request).await;
    drop(engine);
    let hosts = match &args.name {
        Some(name) => vec![machines.named(name)?],
        None => machines.of_pool(args.pool.as_deref())?,
    };
    let line = match args.command.as_slice() {
        [line] => line.clone(),
        words => words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" "),
    };
    machines.record_access(bastion, &format!("run {}", program(&line)), &hosts).await;
    let command = ShellCommand::new(r#"exec sh -c "$line""#).var("line", line).timeout(args.timeout.0);
    match (hosts.as_slice(), &args.name) {
        ([host], Some(name)) => Ok(on_one(host, command, json).await.with_context(|| name.clone())?),
        _ => Ok(on_many(&hosts, &command, args.parallel.into(), json).await?),
    }
}

/// Arguments and variables may hold passwords that Orbiter does not know, so the trail gets only the program's name.
fn program(line: &str) -> &str {
    let is_plain =
        |word: &&str| word.len() <= 64 && word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    line.split_whitespace().next().filter(is_plain).unwrap_or("a line of sh")
}

async fn on_one(host: &Host, command: ShellCommand, json: bool) -> anyhow::Result<Exit> {
    let status = if json {
        let (status, object) = collect(host, command).await?;
        print_json(&object)?;
        status
    } else {
        output::stream(host, command, stdout(), stderr()).await?
    };
    Ok(Exit::Remote(status))
}

async fn collect(host: &Host, command: ShellCommand) -> anyhow::Result<(i32, Value)> {
    let output = host.shell.exec(command).await?;
    let text = |bytes: &[u8]| scrub(&String::from_utf8_lossy(bytes));
    Ok((
        output.status,
        json!({"status": output.status, "stdout": text(&output.stdout), "stderr": text(&output.stderr)}),
    ))
}

async fn on_many(hosts: &[&Host], command: &ShellCommand, parallel: usize, json: bool) -> anyhow::Result<Exit> {
    let width = hosts.iter().map(|host| host.name().as_str().len() + 1).max().unwrap_or(0);
    let run = async |host: &Host| {
        let (name, command) = (host.name().clone(), command.clone());
        let prefix = style(format!("{:width$}", format!("{name}:"))).bold();
        let ended = if json {
            collect(host, command).await
        } else {
            let to_stdout = LineWriter::new(|line| writeln!(stdout(), "{prefix} {}", printable(line)));
            let to_stderr = LineWriter::new(|line| writeln!(stderr(), "{name}: {}", printable(line)));
            output::stream(host, command, to_stdout, to_stderr).await.map(|status| (status, json!({})))
        };
        let (failure, mut object) = match ended {
            Ok((status, object)) => ((status != 0).then(|| format!("exit status {status}")), object),
            Err(error) => (Some(format!("{error:#}")), json!({"error": scrub(&format!("{error:#}"))})),
        };
        object["name"] = json!(name);
        let has_failed = failure.inspect(|failure| error!("{name}: {failure}")).is_some();
        (name, has_failed, object)
    };
    let mut results: Vec<_> = stream::iter(hosts).map(|host| run(host)).buffer_unordered(parallel).collect().await;
    results.sort_by(|one, other| one.0.cmp(&other.0));
    let failed: Vec<_> = results.iter().filter(|(_, has_failed, _)| *has_failed).map(|(name, ..)| name).collect();
    if json {
        print_json(&json!({"machines": Vec::from_iter(results.iter().map(|(.., object)| object))}))?;
    }
    if failed.is_empty() {
        return Ok(Exit::Done);
    }
    error!("error: it failed on {} of {}: {}", failed.len(), count(hosts.len(), "machine"), list(&failed));
    Ok(Exit::Failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trail_gets_no_argument_and_no_variable() {
        assert_eq!(program("/usr/bin/mysql -phunter2"), "/usr/bin/mysql");
        assert_eq!(program("PASSWORD='hunter2 too' mysql"), "a line of sh");
    }
}
