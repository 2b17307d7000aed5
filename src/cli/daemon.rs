//! The options of `orbiter daemon`. Credentials come from files or variables, as any user can read a command line.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use orbiter_engine::duration::HumanDuration;
use orbiter_engine::secret::Secret;
use url::Url;

use super::Exit;
use crate::bastion::Bastion;
use crate::daemon::{self, DaemonSettings, Forge, ForgeKind, Slack};
use crate::error::{CommandResult, Usage};

const NOTIFY: &str = "Notifications";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The longest time between two fetches
    #[arg(long, env = "ORBITER_INTERVAL", value_name = "D", default_value = "30s", value_parser = interval)]
    interval: HumanDuration,

    /// Where to serve the status page, the metrics and the webhook
    #[arg(long, env = "ORBITER_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:8470", value_parser = address)]
    listen: SocketAddr,

    /// The token for the page and /status; or set ORBITER_STATUS_TOKEN to the token itself
    #[arg(long, env = "ORBITER_STATUS_TOKEN_FILE", value_name = "FILE")]
    status_token_file: Option<PathBuf>,

    /// The secret of POST /webhook; or set ORBITER_WEBHOOK_SECRET to the secret itself
    #[arg(long, env = "ORBITER_WEBHOOK_SECRET_FILE", value_name = "FILE")]
    webhook_secret_file: Option<PathBuf>,

    /// The URL of a Slack-compatible webhook; or set ORBITER_SLACK_URL to the URL itself
    #[arg(long, env = "ORBITER_SLACK_URL_FILE", value_name = "FILE", help_heading = NOTIFY)]
    slack_url_file: Option<PathBuf>,

    /// Set commit statuses on this kind of server
    #[arg(long, env = "ORBITER_FORGE", value_name = "KIND", help_heading = NOTIFY)]
    forge: Option<ForgeKind>,

    /// The token for commit statuses; or set ORBITER_FORGE_TOKEN to the token itself
    #[arg(long, env = "ORBITER_FORGE_TOKEN_FILE", value_name = "FILE", requires = "forge", help_heading = NOTIFY)]
    forge_token_file: Option<PathBuf>,

    /// The root of the server's API [default: from the repository's address]
    #[arg(long, env = "ORBITER_FORGE_API", value_name = "URL", requires = "forge", help_heading = NOTIFY)]
    forge_api: Option<Url>,

    /// The repository's name there [default: from the repository's address]
    #[arg(long, env = "ORBITER_FORGE_PROJECT", value_name = "OWNER/NAME", requires = "forge", help_heading = NOTIFY)]
    forge_project: Option<String>,

    /// Where people reach the status page, for links in notifications
    #[arg(long, env = "ORBITER_PAGE_URL", value_name = "URL", help_heading = NOTIFY)]
    page_url: Option<Url>,
}

pub async fn run(args: Args, bastion: &Bastion) -> CommandResult<Exit> {
    let settings = args.settings(bastion)?;
    // Fail at the start on a bad identity or signers file, since no later commit can fix those.
    bastion.state_options()?;
    daemon::run(bastion, settings).await?;
    Ok(Exit::Done)
}

impl Args {
    fn settings(self, bastion: &Bastion) -> Result<DaemonSettings, Usage> {
        let status_token = credential("ORBITER_STATUS_TOKEN", self.status_token_file.as_deref())?;
        if status_token.is_none() && !self.listen.ip().to_canonical().is_loopback() {
            return Err(Usage(format!(
                "other machines can reach {}, and there is no token for the status page; \
                 set ORBITER_STATUS_TOKEN or --status-token-file, or listen on 127.0.0.1",
                self.listen
            )));
        }
        let usage = |error: anyhow::Error| Usage(format!("{error:#}"));
        let slack_url = credential("ORBITER_SLACK_URL", self.slack_url_file.as_deref())?;
        let forge = match (self.forge, credential("ORBITER_FORGE_TOKEN", self.forge_token_file.as_deref())?) {
            (None, None) => None,
            (Some(kind), Some(token)) => {
                let repository = bastion.repository.address();
                Some(Forge::new(kind, token, self.forge_api, self.forge_project, &repository).map_err(usage)?)
            }
            (Some(_), None) => {
                return Err(Usage("--forge has no token; set ORBITER_FORGE_TOKEN or --forge-token-file".into()));
            }
            (None, Some(_)) => {
                return Err(Usage("ORBITER_FORGE_TOKEN is set, but no --forge; say github, gitlab or gitea".into()));
            }
        };
        Ok(DaemonSettings {
            interval: self.interval.0,
            listen: self.listen,
            status_token,
            webhook_secret: credential("ORBITER_WEBHOOK_SECRET", self.webhook_secret_file.as_deref())?,
            slack: slack_url.map(Slack::new).transpose().map_err(usage)?,
            forge,
            page_url: self.page_url,
        })
    }
}

/// The file wins. An empty variable is an unset one, but an empty file is a mistake.
fn credential(variable: &str, file: Option<&Path>) -> Result<Option<Secret>, Usage> {
    let Some(file) = file else {
        let value = std::env::var_os(variable).unwrap_or_default();
        let value = value.as_encoded_bytes().trim_ascii();
        return Ok((!value.is_empty()).then(|| Secret::new(value)));
    };
    // The path is left out: it may be the credential itself, given by mistake.
    let flag = variable.trim_start_matches("ORBITER_").to_lowercase().replace('_', "-");
    let unusable = |cause: &dyn std::fmt::Display| {
        Usage(format!("cannot use --{flag}-file: {cause}; name a file that holds the value, or set {variable}"))
    };
    let saved = Secret::derived(std::fs::read(file).map_err(|error| unusable(&error))?);
    match saved.decoded().expose().trim_ascii() {
        [] => Err(unusable(&"the file is empty")),
        value => Ok(Some(Secret::new(value))),
    }
}

fn interval(text: &str) -> anyhow::Result<HumanDuration> {
    let interval: HumanDuration = text.parse()?;
    anyhow::ensure!(!interval.0.is_zero(), "use a time above zero, such as 30s");
    Ok(interval)
}

fn address(text: &str) -> anyhow::Result<SocketAddr> {
    let numeric = text.strip_prefix("localhost:").map_or_else(|| text.to_owned(), |port| format!("127.0.0.1:{port}"));
    numeric.parse().map_err(|_| anyhow::anyhow!("write an IP address and a port, such as 127.0.0.1:8470 or [::]:8470"))
}
