//! Programs that Orbiter runs on the bastion. They have a deadline and a bound on their output, and they die with Orbiter.

use std::ffi::OsStr;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, set_parent_process_death_signal, setrlimit};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use crate::duration::HumanDuration;
use crate::shell::last_lines;

const MAX_OUTPUT: u64 = 256 << 20;
const MAX_MEMORY: u64 = 4 << 30;

#[derive(Debug, thiserror::Error)]
pub enum ProgramError {
    #[error("the program {0} is not on PATH; install it")]
    Missing(String),
    #[error("{program} failed ({status}): {output}")]
    Failed { program: String, status: ExitStatus, output: String },
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

/// Names this process for people, as the holder of a lease or a lock.
pub fn identity() -> String {
    format!("process {} on {}", std::process::id(), host_name())
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Names the person who runs this process, as `USER@HOST`.
pub fn user() -> String {
    let user = ["SUDO_USER", "USER", "LOGNAME"].iter().find_map(|name| std::env::var(name).ok());
    let user = user.unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()));
    format!("{user}@{}", host_name()).replace(char::is_control, " ")
}

/// A command whose process is killed when its handle is dropped or Orbiter dies.
///
/// The kernel ties the child to the thread that starts it, so start it from async code, never in `spawn_blocking`.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.kill_on_drop(true).stdin(Stdio::null());
    // SAFETY: the closure makes one system call and allocates nothing, which is safe between fork and exec.
    unsafe {
        command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?));
    }
    command
}

/// A [`command`] with a bound on its memory, for a program that expands the repository's templates or aliases.
pub fn renderer(program: impl AsRef<OsStr>) -> Command {
    let mut command = command(program);
    // SAFETY: the closure makes two system calls and allocates nothing, which is safe between fork and exec.
    unsafe {
        command.pre_exec(|| limit_memory(MAX_MEMORY));
    }
    command
}

/// Limits the memory of the calling process. A lower limit stays.
pub(crate) fn limit_memory(limit: u64) -> std::io::Result<()> {
    let inherited = getrlimit(Resource::Data);
    let current = Some(inherited.current.map_or(limit, |current| current.min(limit)));
    Ok(setrlimit(Resource::Data, Rlimit { current, ..inherited })?)
}

/// Runs `command` with `input` and returns its standard output. Any exit status but 0 is an error.
pub async fn run(command: &mut Command, input: &[u8], timeout: Duration) -> Result<Vec<u8>, ProgramError> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => ProgramError::Missing(program.clone()),
        _ => ProgramError::Other(anyhow!("cannot start {program}: {error}")),
    })?;
    let stdin = child.stdin.take();
    let feed = async move {
        if let Some(mut stdin) = stdin {
            // A program may exit without reading its input; its status says whether that is a failure.
            let _ = stdin.write_all(input).await;
        }
        anyhow::Ok(())
    };
    let (stdout, stderr) = (collect(&program, child.stdout.take()), collect(&program, child.stderr.take()));
    let exit = async { child.wait().await.with_context(|| format!("cannot wait for {program}")) };
    let finished = tokio::time::timeout(timeout, async { tokio::try_join!(feed, stdout, stderr, exit) }).await;
    let ((), stdout, stderr, status) =
        finished.map_err(|_| anyhow!("{program} did not finish within {}", HumanDuration(timeout)))??;
    if status.success() {
        return Ok(stdout);
    }
    // Go follows these words with pages of stack traces.
    let is_out_of_memory = |line: &str| {
        line.starts_with("fatal error: ") && (line.contains("out of memory") || line.contains("cannot allocate memory"))
    };
    if String::from_utf8_lossy(&stderr).lines().any(is_out_of_memory) {
        return Err(anyhow!("{program} ran out of memory; shorten the loops and aliases in its input").into());
    }
    Err(ProgramError::Failed { program, status, output: last_lines(&stderr) })
}

async fn collect(program: &str, pipe: Option<impl AsyncRead + Unpin>) -> anyhow::Result<Vec<u8>> {
    let mut output = Vec::new();
    let Some(pipe) = pipe else { return Ok(output) };
    let read = pipe.take(MAX_OUTPUT + 1).read_to_end(&mut output).await;
    let size = read.with_context(|| format!("cannot read the output of {program}"))? as u64;
    ensure!(size <= MAX_OUTPUT, "{program} printed over {} MiB; shorten the loops in its input", MAX_OUTPUT >> 20);
    Ok(output)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_mins(1);

    #[tokio::test]
    async fn output_past_256_mib_ends_the_program() {
        let largest = run(command("head").args(["-c", "256M", "/dev/zero"]), b"", TIMEOUT).await.unwrap();
        assert_eq!(largest.len(), 256 << 20);
        for script in ["exec head -c 268435457 /dev/zero", "exec cat /dev/zero >&2"] {
            let error = run(command("sh").args(["-c", script]), b"", TIMEOUT).await.unwrap_err();
            assert!(error.to_string().starts_with("sh printed over 256 MiB"), "{error}");
        }
    }

    #[tokio::test]
    async fn a_renderer_has_a_bound_on_its_memory() {
        let kibibytes = run(renderer("sh").args(["-c", "ulimit -d"]), b"", TIMEOUT).await.unwrap();
        assert_eq!(kibibytes, b"4194304\n");
    }
}
