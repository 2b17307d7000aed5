//! AWS keys: from a credentials file, the usual variables, the AWS CLI's login, or the metadata service if the spec opts in.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use orbiter_engine::process;
use orbiter_engine::secret::Secret;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::cloud::http::{CloudError, CloudHttp, CloudResult, RetryPolicy, garbled};
use crate::cloud::{Credentials, Region};

const METADATA: &str = "http://169.254.169.254/latest";
/// A role's keys are replaced at least five minutes before they expire.
const ROLE_KEYS_TTL: Duration = Duration::from_mins(1);
const LOGIN_TTL: Duration = Duration::from_mins(10);
/// A profile with one of these keys does not use its own access key as it is.
const LOGIN_KEYS: [&str; 3] = ["role_arn", "sso_session", "sso_start_url"];
/// The variables by which the AWS CLI logs in without a file of its own.
const LOGIN_VARIABLES: [&str; 3] =
    ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"];

#[derive(Clone)]
pub struct AccessKeys {
    pub id: String,
    pub secret: Secret,
    pub session: Option<Secret>,
}

pub struct Keyring {
    credentials: Credentials,
    region: Arc<Region>,
    /// Keys that expire, and the time at which to fetch new ones.
    temporary: Mutex<Option<(AccessKeys, Instant)>>,
}

impl Keyring {
    pub fn new(credentials: Credentials, region: Arc<Region>) -> Self {
        Self { credentials, region, temporary: Mutex::default() }
    }

    pub async fn get(&self) -> CloudResult<AccessKeys> {
        if let Some(file) = self.credentials.given()? {
            return Ok(from_file(file.expose_text().map_err(anyhow::Error::from)?, "default")?);
        }
        let mut temporary = self.temporary.lock().await;
        if let Some((keys, _)) = temporary.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(keys.clone());
        }
        let profile = match &self.credentials {
            Credentials::Metadata => {
                return Ok(temporary.insert((from_metadata().await?, Instant::now() + ROLE_KEYS_TTL)).0.clone());
            }
            Credentials::Profile(name) => Some(name.clone()),
            _ if Credentials::variable("AWS_ACCESS_KEY_ID").is_ok() => return Ok(from_variables()?),
            _ => Credentials::variable("AWS_PROFILE").ok(),
        };
        match from_shared_files(profile.as_deref().unwrap_or("default"))? {
            Some(keys) => Ok(keys),
            None => Ok(temporary.insert(from_cli(profile.as_deref(), &self.region).await?).0.clone()),
        }
    }
}

fn from_variables() -> anyhow::Result<AccessKeys> {
    let variable = Credentials::variable;
    let (id, session) = (variable("AWS_ACCESS_KEY_ID")?, variable("AWS_SESSION_TOKEN").ok().map(Secret::new));
    Ok(AccessKeys { id, secret: Secret::new(variable("AWS_SECRET_ACCESS_KEY")?), session })
}

/// The keys of a profile that has its own. `None` if the AWS CLI is needed to log in.
fn from_shared_files(profile: &str) -> anyhow::Result<Option<AccessKeys>> {
    let read = |variable, name| {
        let usual = |_| std::env::home_dir().unwrap_or_default().join(".aws").join(name);
        let path: PathBuf = Credentials::variable(variable).map_or_else(usual, Into::into);
        if path.exists() { Credentials::File(path).given() } else { Ok(None) }
    };
    let (keys, config) = (read("AWS_SHARED_CREDENTIALS_FILE", "credentials")?, read("AWS_CONFIG_FILE", "config")?);
    if keys.is_none() && config.is_none() && LOGIN_VARIABLES.iter().all(|name| Credentials::variable(name).is_err()) {
        return from_variables().map(Some);
    }
    let [keys, config] = [&keys, &config].map(|file| file.as_ref().map_or(Ok(""), Secret::expose_text));
    let (keys, config, heading) = (keys?, config?, format!("profile {profile}"));
    let sections = [(keys, profile), (config, profile), (config, heading.as_str())];
    let logs_in = sections.iter().any(|(text, name)| LOGIN_KEYS.iter().any(|key| value_of(text, name, key).is_some()));
    Ok(if logs_in { None } else { from_file(keys, profile).ok() })
}

/// Returns the keys, and the time at which to fetch new ones.
async fn from_cli(profile: Option<&str>, region: &Region) -> anyhow::Result<(AccessKeys, Instant)> {
    let mut command = process::command("aws");
    command.args(["configure", "export-credentials", "--format=process"]).env("AWS_EC2_METADATA_DISABLED", "true");
    // Assuming a role needs a region, which a profile may leave out.
    command.env("AWS_DEFAULT_REGION", &region.name);
    command.args(profile.map(|name| format!("--profile={name}")));
    let printed = Credentials::from_program(command, &region.egress).await.map_err(|error| {
        anyhow!("there are no credentials, as {error:#}; log in with version 2 of the AWS CLI, or set `credentials`")
    })?;
    let reply: Value = serde_json::from_slice(printed.expose()).unwrap_or_default();
    let field = |name: &str| reply[name].as_str().context("aws printed no keys; install version 2 of the AWS CLI");
    let (secret, session) = (Secret::new(field("SecretAccessKey")?), field("SessionToken").ok().map(Secret::new));
    let expiry = field("Expiration").ok().and_then(|text| text.parse::<Timestamp>().ok());
    let left = expiry.map(|expiry| Duration::try_from(expiry.duration_since(Timestamp::now())).unwrap_or_default());
    let reuse = left.map_or(LOGIN_TTL, |left| (left / 2).min(LOGIN_TTL));
    Ok((AccessKeys { id: field("AccessKeyId")?.to_owned(), secret, session }, Instant::now() + reuse))
}

/// A value in one of AWS's files. Lines above the first heading count as `default`.
fn value_of<'a>(text: &'a str, heading: &str, key: &str) -> Option<&'a str> {
    let mut section = "default";
    text.lines().map(str::trim).find_map(|line| {
        section = line.strip_prefix('[').and_then(|line| line.strip_suffix(']')).map_or(section, str::trim);
        let (name, value) = line.split_once('=')?;
        (section == heading && name.trim().eq_ignore_ascii_case(key)).then(|| value.trim())
    })
}

/// Reads one profile of an AWS credentials file.
fn from_file(text: &str, profile: &str) -> anyhow::Result<AccessKeys> {
    let value = |key: &str| value_of(text, profile, key);
    let (id, secret) = value("aws_access_key_id").zip(value("aws_secret_access_key")).with_context(|| {
        format!("the credentials have no keys for [{profile}]; set aws_access_key_id and aws_secret_access_key there")
    })?;
    let session = value("aws_session_token").map(Secret::new);
    Ok(AccessKeys { id: id.to_owned(), secret: Secret::new(secret), session })
}

/// Follows IMDSv2: gets a session token, then the role's name, then the role's keys.
async fn from_metadata() -> CloudResult<AccessKeys> {
    let http = CloudHttp::new(|_, _| None, &Default::default(), true);
    let open = |client: &reqwest::Client| {
        let request = client.put(format!("{METADATA}/api/token")).header("Content-Length", 0);
        Ok(request.header("X-aws-ec2-metadata-token-ttl-seconds", 60))
    };
    let (http, session) = (&http, &http.send(RetryPolicy::Idempotent, open).await?);
    let get = |role: String| async move {
        let url = format!("{METADATA}/meta-data/iam/security-credentials/{role}");
        http.send(RetryPolicy::Idempotent, |client| Ok(client.get(&url).header("X-aws-ec2-metadata-token", session)))
            .await
    };
    let role =
        get(String::new()).await.map_err(|error| CloudError::Context("the bastion has no role", Box::new(error)))?;
    let reply: Value = serde_json::from_str(&get(role.trim().to_owned()).await?).unwrap_or_default();
    let field = |name: &str| reply[name].as_str().ok_or_else(|| garbled("the bastion's role"));
    let (secret, session) = (Secret::new(field("SecretAccessKey")?), Some(Secret::new(field("Token")?)));
    Ok(AccessKeys { id: field("AccessKeyId")?.to_owned(), secret, session })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_named_profile_and_no_other() {
        let file = "[other]\naws_access_key_id=A\naws_session_token=T\n\n[default]\r\n# aws_access_key_id=old\naws_access_key_id = B\naws_secret_access_key = s=1\n";
        let keys = from_file(file, "default").unwrap();
        assert_eq!((&*keys.id, keys.secret.expose(), keys.session), ("B", &b"s=1"[..], None));
        assert!(from_file(file, "other").err().unwrap().to_string().contains("no keys for [other]"));
    }
}
