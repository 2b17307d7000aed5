//! A bucket of an S3-compatible store. Every request is signed with the hash of its body, and follows no redirect.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail, ensure};
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use orbiter_engine::egress::{SharedEgress, read_reply};
use orbiter_engine::secret::Secret;
use reqwest::header::CONTENT_LENGTH;
use reqwest::redirect::Policy;
use reqwest::{Method, RequestBuilder, Response};
use roxmltree::{Document, Node};
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;
use url::Url;

const CONNECT: Duration = Duration::from_secs(10);
const ANSWER: Duration = Duration::from_secs(30);
const TRANSFER: Duration = Duration::from_hours(1);
const MOST_PAGES: usize = 1000;
const NOT_S3: &str = "its answer is not a whole listing; check `backup.s3.endpoint` and `pathStyle`";

#[derive(Clone)]
pub struct Bucket {
    /// The URL ends with a slash.
    pub url: Url,
    /// The prefix is empty or ends with a slash, and needs no escaping.
    pub prefix: String,
    pub region: String,
    pub access_key: Secret,
    pub secret_key: Secret,
    pub egress: SharedEgress,
}

impl Bucket {
    /// The files whose names begin with `start`.
    pub async fn list(&self, start: &str) -> anyhow::Result<Vec<(String, u64)>> {
        let (mut files, mut token) = (Vec::new(), None::<String>);
        for _ in 0..MOST_PAGES {
            let mut url = self.url.clone();
            url.query_pairs_mut()
                .extend_pairs([("list-type", "2"), ("prefix", &format!("{}{start}", self.prefix))])
                .extend_pairs(token.map(|token| ("continuation-token", token)));
            let reply = read_text(send(self.request(Method::GET, url, None)?).await?).await?;
            let document = Document::parse(&reply).ok().context(NOT_S3)?;
            let page = document.root_element();
            ensure!(page.has_tag_name("ListBucketResult"), NOT_S3);
            files.extend(page.children().filter(|child| child.has_tag_name("Contents")).filter_map(|file| {
                Some((text(file, "Key")?.strip_prefix(&self.prefix)?.to_owned(), text(file, "Size")?.parse().ok()?))
            }));
            if text(page, "IsTruncated") != Some("true") {
                return Ok(files);
            }
            token = Some(text(page, "NextContinuationToken").context(NOT_S3)?.to_owned());
        }
        bail!(NOT_S3)
    }

    pub async fn put(&self, name: &str, file: File) -> anyhow::Result<()> {
        let (file, hash) = tokio::task::spawn_blocking(move || hashed(file)).await??;
        let request = self.request(Method::PUT, self.object(name)?, Some(hash))?.timeout(TRANSFER);
        let request = request.header(CONTENT_LENGTH, file.metadata()?.len());
        send(request.body(tokio::fs::File::from_std(file))).await.map(drop)
    }

    pub async fn get(&self, name: &str, into: File) -> anyhow::Result<File> {
        let mut reply = send(self.request(Method::GET, self.object(name)?, None)?.timeout(TRANSFER)).await?;
        let mut file = tokio::fs::File::from_std(into);
        while let Some(chunk) = reply.chunk().await.map_err(explain)? {
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        Ok(file.into_std().await)
    }

    pub async fn delete(&self, name: &str) -> anyhow::Result<()> {
        send(self.request(Method::DELETE, self.object(name)?, None)?).await.map(drop)
    }

    fn object(&self, name: &str) -> anyhow::Result<Url> {
        Ok(self.url.join(&format!("{}{name}", self.prefix))?)
    }

    /// `hash` is that of the body, if there will be one.
    fn request(&self, method: Method, url: Url, hash: Option<String>) -> anyhow::Result<RequestBuilder> {
        let (id, key) = (self.access_key.expose_text()?, self.secret_key.expose_text()?);
        ensure!(id.bytes().all(|byte| byte.is_ascii_graphic()), "`accessKey` is not one word; set its secret again");
        let identity = Credentials::new(id, key, None, None, "spec").into();
        let mut settings = SigningSettings::default();
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        let parameters = SigningParams::builder().identity(&identity).region(&self.region).name("s3");
        let parameters = parameters.time(SystemTime::now()).settings(settings).build()?.into();
        let body = hash.map_or(SignableBody::Bytes(&[]), SignableBody::Precomputed);
        let signable = SignableRequest::new(method.as_str(), url.as_str(), std::iter::empty(), body)?;
        let (signature, _) = sign(signable, &parameters)?.into_parts();

        let client = self.egress.get().client().connect_timeout(CONNECT).timeout(ANSWER).redirect(Policy::none());
        let request = client.build().map_err(explain)?.request(method, url);
        Ok(signature.headers().fold(request, |request, (name, value)| request.header(name, value)))
    }
}

async fn send(request: RequestBuilder) -> anyhow::Result<Response> {
    let reply = request.send().await.map_err(explain)?;
    let status = reply.status();
    if status.is_success() {
        return Ok(reply);
    }
    // Only the code is shown. The rest of the body may quote the request, and differs each time.
    let body = read_text(reply).await.unwrap_or_default();
    let document = Document::parse(&body).ok();
    let code = document.as_ref().and_then(|document| text(document.root_element(), "Code"));
    let code = code.filter(|code| code.len() < 64).map(|code| format!(" ({code})")).unwrap_or_default();
    bail!("the store answers {status}{code}; check the bucket, the region and the keys in `backup.s3`")
}

async fn read_text(reply: Response) -> anyhow::Result<String> {
    Ok(String::from_utf8_lossy(&read_reply(reply).await.map_err(advise)?).into_owned())
}

fn explain(error: reqwest::Error) -> anyhow::Error {
    advise(error.without_url().into())
}

fn advise(error: anyhow::Error) -> anyhow::Error {
    anyhow!("{}; check the store and `backup.s3.endpoint`", error.root_cause())
}

fn text<'a>(parent: Node<'a, '_>, tag: &str) -> Option<&'a str> {
    parent.children().find(|child| child.has_tag_name(tag))?.text()
}

fn hashed(file: File) -> anyhow::Result<(File, String)> {
    let (mut reader, mut hasher) = (BufReader::new(file), Sha256::new());
    while let Some(block) = Some(reader.fill_buf()?).filter(|block| !block.is_empty()) {
        hasher.update(block);
        let count = block.len();
        reader.consume(count);
    }
    reader.rewind()?;
    Ok((reader.into_inner(), hex::encode(hasher.finalize())))
}
