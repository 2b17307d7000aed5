//! `spec.registries`: mirrors, CAs and logins, as files that containerd and the kubelet read at each pull.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_artifacts::Mirror;
use orbiter_engine::model::DesiredFile;
use orbiter_engine::secret::{Content, Secret, SecretRef};
use orbiter_engine::tree::{Adapt, read_cas};
use orbiter_engine::yaml::{At, OneOrMany};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, json};

use super::dns::is_dns_name;

pub const FOLDER: &str = "/etc/containerd/certs.d";
const LOGINS: &str = "/var/lib/kubelet/config.json";

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RegistrySpec {
    /// Asked in order, before the registry itself. A path goes before the image's own.
    #[serde(default)]
    mirrors: OneOrMany<Mirror>,
    /// The CA of the registry and its mirrors: a file of the repository, or a certificate in PEM.
    ca: Option<At<String>>,
    /// The login for the registry and its mirrors.
    auth: Option<RegistryLogin>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct RegistryLogin {
    /// The user's name.
    username: At<String>,
    /// The password or token.
    password: SecretRef,
}

/// The files for every node, by path.
pub fn files(adapt: &mut Adapt<'_>, registries: &BTreeMap<At<String>, RegistrySpec>) -> BTreeMap<String, DesiredFile> {
    let (mut files, mut logins) = (BTreeMap::new(), Map::new());
    for (host, spec) in registries {
        let (name, port) = host.split_once(':').unwrap_or((host, "443"));
        if !is_dns_name(name) || port.parse::<u16>().is_err() {
            let suggestion = "write it as an image's name starts, such as docker.io or registry.example.org:5000";
            adapt.mistake(&host.place, format!("{:?} is not the host of a registry", host.value), suggestion);
            continue;
        }
        let ca =
            spec.ca.as_ref().and_then(|ca| read_cas(adapt, ca)).map(|pem| (format!("{FOLDER}/{host}/ca.crt"), pem));
        let hosts = hosts_toml(host, &spec.mirrors.0, ca.as_ref().map(|(path, _)| path.as_str()));
        let own = ca.into_iter().chain([(format!("{FOLDER}/{host}/hosts.toml"), hosts)]);
        files.extend(own.map(|(path, text)| (path, DesiredFile::new(Content::plain(text)))));
        if let Some(login) = &spec.auth {
            if spec.mirrors.0.iter().any(|mirror| mirror.0.scheme() != "https") {
                let message = "the login would go to a mirror in clear";
                adapt.mistake(&host.place, message, "give the mirror an https:// URL");
            }
            logins.extend(encode(adapt, login).map(|auth| (host.value.clone(), json!({"auth": auth}))));
        }
    }
    if !logins.is_empty() {
        let content = Content::Secret(Secret::derived(json!({"auths": logins}).to_string()));
        files.insert(LOGINS.to_owned(), DesiredFile::new(content));
    }
    files
}

fn encode(adapt: &mut Adapt<'_>, RegistryLogin { username, password }: &RegistryLogin) -> Option<String> {
    if username.contains(':') {
        adapt.mistake(&username.place, "a user's name cannot hold a colon", "put the password in `password`");
    }
    Some(basic_auth(username, &adapt.secret(password)?))
}

fn basic_auth(username: &str, password: &Secret) -> String {
    BASE64_STANDARD.encode([username.as_bytes(), b":", password.decoded().expose().trim_ascii()].concat())
}

/// The order of the tables matters, so this writes them by hand. An older containerd refuses a file without a table.
fn hosts_toml(host: &str, mirrors: &[Mirror], ca: Option<&str>) -> String {
    let quoted = |text: &str| toml::Value::from(text).to_string();
    let ca = ca.map(|path| format!("ca = {}\n", quoted(path))).unwrap_or_default();
    let server = format!("https://{}", if host == "docker.io" { "registry-1.docker.io" } else { host });
    let of_mirror =
        |Mirror(url): &Mirror| format!("{}/v2{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'));
    let roots = if mirrors.is_empty() { vec![format!("{server}/v2")] } else { mirrors.iter().map(of_mirror).collect() };
    let table = |root: String| {
        format!("\n[host.{}]\ncapabilities = [\"pull\", \"resolve\"]\noverride_path = true\n{ca}", quoted(&root))
    };
    format!("server = {}\n{ca}{}", quoted(&server), roots.into_iter().map(table).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mirrors_keep_their_order_and_a_path_goes_before_the_images_own() {
        let mirrors = ["z.example.org/hub/", "http://a.example.org:5000"].map(|url| url.to_owned().try_into().unwrap());
        let text = hosts_toml("docker.io", &mirrors, Some("/ca.crt"));
        let tables: Vec<_> = text.lines().filter(|line| line.starts_with('[')).collect();
        assert_eq!(tables, [r#"[host."https://z.example.org/v2/hub"]"#, r#"[host."http://a.example.org:5000/v2"]"#]);
        assert!(text.starts_with("server = \"https://registry-1.docker.io\"\nca = \"/ca.crt\"\n"), "{text}");
    }

    #[test]
    fn a_password_is_the_same_however_it_was_saved() {
        let marked = "\u{feff}pässword\r\n";
        let wide: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [marked.as_bytes(), &wide[..]] {
            assert_eq!(basic_auth("zoe", &Secret::new(saved)), BASE64_STANDARD.encode("zoe:pässword"));
        }
    }
}
