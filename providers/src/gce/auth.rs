//! Access tokens: for a service account's key, from gcloud, or from the metadata service if the spec opts in.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use orbiter_engine::egress::{SharedEgress, is_loopback, is_private_channel};
use orbiter_engine::process::{self, ProgramError};
use orbiter_engine::secret::Secret;
use reqwest::StatusCode;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use url::Url;

use crate::cloud::Credentials;
use crate::cloud::http::{CloudErrorKind, CloudHttp, CloudResult, RetryPolicy, garbled};

const METADATA: &str = "http://metadata.google.internal/computeMetadata/v1/instance/service-accounts/default/token";
const REFRESH_MARGIN: Duration = Duration::from_mins(5);
/// gcloud may print a token from its cache that has under four minutes left.
const GCLOUD_TOKEN_TTL: Duration = Duration::from_mins(2);
const NOT_A_KEY: &str = "the credentials are not a service account's key; use the JSON file that Google made, \
    or name a file of another type in GOOGLE_APPLICATION_CREDENTIALS";

pub struct Tokens {
    credentials: Credentials,
    egress: SharedEgress,
    /// The token, and the time at which to refresh it.
    current: Mutex<Option<(Secret, Instant)>>,
}

#[derive(Deserialize)]
struct AccountKey {
    client_email: String,
    private_key: String,
    token_uri: Url,
}

#[derive(Deserialize)]
struct TokenGrant {
    access_token: String,
    expires_in: u32,
}

impl Tokens {
    pub fn new(credentials: Credentials, egress: SharedEgress) -> Self {
        Self { credentials, egress, current: Mutex::default() }
    }

    pub async fn get(&self) -> CloudResult<Secret> {
        let mut current = self.current.lock().await;
        if let Some((token, _)) = current.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(token.clone());
        }
        let (token, reuse) = match (&self.credentials, self.credentials.given()?) {
            (Credentials::Metadata, _) => {
                let request = |client: &reqwest::Client| Ok(client.get(METADATA).header("Metadata-Flavor", "Google"));
                granted(&CloudHttp::new(parse_error, &self.egress, true).send(RetryPolicy::Idempotent, request).await?)?
            }
            // Other types of credentials name files and programs, which a commit must not be able to choose.
            (_, Some(file)) => self.for_key(&AccountKey::of(&file).context(NOT_A_KEY)?).await?,
            (_, None) => {
                let path = Credentials::variable("GOOGLE_APPLICATION_CREDENTIALS").ok();
                let file = path.as_ref().map(|path| Credentials::File(path.into()).given()).transpose()?.flatten();
                match file.as_ref().and_then(AccountKey::of) {
                    Some(key) => self.for_key(&key).await?,
                    None => (self.ask_gcloud(path).await?, GCLOUD_TOKEN_TTL),
                }
            }
        };
        Ok(current.insert((token, Instant::now() + reuse)).0.clone())
    }

    /// A token for the credentials in the file, or else for gcloud's own login.
    async fn ask_gcloud(&self, file: Option<String>) -> anyhow::Result<Secret> {
        let mut command = process::command("gcloud");
        command.args(["auth", "print-access-token", "--quiet"]);
        command.env("CLOUDSDK_CORE_CHECK_GCE_METADATA", "false");
        command.env("CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK", "true");
        command.envs(file.map(|file| ("CLOUDSDK_AUTH_CREDENTIAL_FILE_OVERRIDE", file)));
        Credentials::from_program(command, &self.egress).await.map_err(|error| {
            let cause = match error {
                // gcloud ends every such error with the same seven lines of advice.
                ProgramError::Failed { .. } => "`gcloud auth print-access-token` fails".to_owned(),
                _ => format!("{error:#}"),
            };
            anyhow!("there are no credentials, as {cause}; log in with gcloud, or set `credentials`")
        })
    }

    async fn for_key(&self, key: &AccountKey) -> CloudResult<(Secret, Duration)> {
        if !is_private_channel(&key.token_uri) {
            return Err(anyhow!("the key's token_uri is not https; use the key as Google made it").into());
        }
        let assertion = Secret::new(sign(key)?);
        let assertion = assertion.expose_text().map_err(anyhow::Error::from)?;
        let form = [("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", assertion)];
        let http = CloudHttp::new(parse_error, &self.egress, is_loopback(&key.token_uri));
        granted(&http.send(RetryPolicy::Idempotent, |client| Ok(client.post(key.token_uri.clone()).form(&form))).await?)
    }
}

impl AccountKey {
    /// serde's message is dropped, as it could quote the key.
    fn of(file: &Secret) -> Option<Self> {
        serde_json::from_slice(file.expose()).ok()
    }
}

/// The token in a reply, and how long to use it.
fn granted(reply: &str) -> CloudResult<(Secret, Duration)> {
    let grant: TokenGrant = serde_json::from_str(reply).map_err(|_| garbled("an access token"))?;
    Ok((Secret::new(grant.access_token), Duration::from_secs(grant.expires_in.into()).saturating_sub(REFRESH_MARGIN)))
}

/// A JSON Web Token that asks for access to Compute Engine.
fn sign(key: &AccountKey) -> anyhow::Result<String> {
    let now = jiff::Timestamp::now().as_second();
    let claims = json!({
        "iss": key.client_email,
        "aud": key.token_uri,
        "scope": "https://www.googleapis.com/auth/compute",
        "iat": now,
        "exp": now + 3600,
    });
    let encode = |value: Value| URL_SAFE_NO_PAD.encode(value.to_string());
    let message = format!("{}.{}", encode(json!({"alg": "RS256", "typ": "JWT"})), encode(claims));
    let unusable = || anyhow!("the service account's private key is not a usable RSA key; make a new key");
    let der = PrivatePkcs8KeyDer::from_pem_slice(key.private_key.as_bytes()).map_err(|_| unusable())?;
    let pair = RsaKeyPair::from_pkcs8(der.secret_pkcs8_der()).map_err(|_| unusable())?;
    let (mut signature, random) = (vec![0; pair.public().modulus_len()], ring::rand::SystemRandom::new());
    pair.sign(&RSA_PKCS1_SHA256, &random, message.as_bytes(), &mut signature).map_err(|_| unusable())?;
    Ok(format!("{message}.{}", URL_SAFE_NO_PAD.encode(signature)))
}

fn parse_error(status: StatusCode, body: &str) -> Option<(CloudErrorKind, String)> {
    let reply: Value = serde_json::from_str(body).ok()?;
    let kind = if status == StatusCode::NOT_FOUND { CloudErrorKind::Refused } else { status.into() };
    Some((kind, format!("Google grants no token: {}", reply["error_description"].as_str()?)))
}
