//! `ssh`: how to log in. A narrower level overrides a wider one key by key.

use std::path::PathBuf;
use std::sync::Arc;

use orbiter_engine::model::SshAccess;
use orbiter_engine::secret::{Secret, SecretRef};
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany, ScalarOr};
use schemars::JsonSchema;
use serde::Deserialize;
use ssh_key::PublicKey;

use super::keep_null;
use super::scalars::{Account, Address, HostKey, Port};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct SshSpec {
    /// Who logs in. sudo is used when this is not root. Default: as ssh_config says.
    #[serde(deserialize_with = "keep_null")]
    user: Option<Option<Account>>,
    /// Default: as ssh_config says, else 22.
    #[serde(deserialize_with = "keep_null")]
    port: Option<Option<Port>>,
    /// A private key, or a list that is tried in order. With no key and no keyFile, the agent and ssh_config are used.
    #[serde(deserialize_with = "keep_null")]
    key: Option<Option<OneOrMany<SecretRef>>>,
    /// A private key's path on the bastion: absolute, or from `~/`.
    #[serde(deserialize_with = "keep_null")]
    key_file: Option<Option<At<String>>>,
    /// The user's password, if sudo asks for it.
    #[serde(deserialize_with = "keep_null")]
    sudo_password: Option<Option<SecretRef>>,
    /// The host to connect through: `[user@]host[:port]`, or a map.
    #[serde(deserialize_with = "keep_null")]
    jump: Option<Option<Jump>>,
}

type Jump = ScalarOr<ShortJump, Box<JumpSpec>>;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct JumpSpec {
    /// An IP address, a host name or an ssh_config alias.
    #[serde(alias = "host")]
    address: Address,
    /// Default: the user of the machine behind it.
    user: Option<Account>,
    /// Default: as ssh_config says, else 22.
    port: Option<Port>,
    /// Default: the keys of the machine behind it.
    key: Option<OneOrMany<SecretRef>>,
    /// A private key's path on the bastion.
    key_file: Option<At<String>>,
    /// Its public host key. Default: pinned on first contact.
    host_key: Option<HostKey>,
    /// The hop before this one.
    jump: Option<Jump>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
struct ShortJump(Box<JumpSpec>);

impl TryFrom<String> for ShortJump {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = || {
            let (user, rest) = text.rsplit_once('@').map_or((None, &*text), |(user, rest)| (Some(user), rest));
            let (host, port) = match rest.rsplit_once(':') {
                Some((host, port)) if !host.contains(':') || host.ends_with(']') => (host, Some(port)),
                _ => (rest, None),
            };
            let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
            Ok::<_, String>(JumpSpec {
                address: host.to_owned().try_into()?,
                user: user.map(|user| user.to_owned().try_into()).transpose()?,
                port: port.map(str::parse).transpose()?,
                key: None,
                key_file: None,
                host_key: None,
                jump: None,
            })
        };
        let complaint = |_| format!("{text:?} is not a jump host; write [user@]host[:port], or a map with `address`");
        parse().map(|jump| Self(Box::new(jump))).map_err(complaint)
    }
}

/// The `ssh` in force at one level.
#[derive(Clone, Default)]
pub struct SshLayer(SshAccess);

impl SshLayer {
    pub fn narrowed(&self, adapt: &mut Adapt<'_>, spec: SshSpec) -> Self {
        let mut access = self.0.clone();
        if let Some(user) = spec.user {
            access.user = user.map(|user| user.0);
        }
        if let Some(port) = spec.port {
            access.port = port.map(|port| port.0);
        }
        // `key` and `keyFile` both say which key to use, so a new value of either replaces both.
        if matches!(spec.key, Some(Some(_))) || matches!(spec.key_file, Some(Some(_))) {
            (access.keys, access.key_file) = (Vec::new(), None);
        }
        if let Some(key) = spec.key {
            access.keys = read_keys(adapt, key, matches!(spec.key_file, Some(Some(_))));
        }
        if let Some(file) = spec.key_file {
            access.key_file = file.and_then(|file| key_path(adapt, &file));
        }
        if let Some(password) = spec.sudo_password {
            access.sudo_password = password.and_then(|password| read_password(adapt, &password));
        }
        if let Some(jump) = spec.jump {
            access.jump = jump.map(|jump| read_jump(adapt, jump));
        }
        Self(access)
    }

    pub fn access(&self, address: Address, host_key: Option<HostKey>) -> SshAccess {
        inherit_login(SshAccess { address: address.0, host_key: host_key.map(|key| key.0), ..self.0.clone() })
    }
}

/// Gives each jump host the user and keys of the host behind it, unless it has its own.
fn inherit_login(mut access: SshAccess) -> SshAccess {
    if let Some(mut jump) = access.jump.take().map(Arc::unwrap_or_clone) {
        jump.user = jump.user.or_else(|| access.user.clone());
        if jump.keys.is_empty() && jump.key_file.is_none() {
            (jump.keys, jump.key_file) = (access.keys.clone(), access.key_file.clone());
        }
        access.jump = Some(Arc::new(inherit_login(jump)));
    }
    access
}

fn read_jump(adapt: &mut Adapt<'_>, jump: Jump) -> Arc<SshAccess> {
    let (ScalarOr::Scalar(ShortJump(spec)) | ScalarOr::Full(spec)) = jump;
    Arc::new(SshAccess {
        address: spec.address.0,
        port: spec.port.map(|port| port.0),
        user: spec.user.map(|user| user.0),
        keys: read_keys(adapt, spec.key, spec.key_file.is_some()),
        key_file: spec.key_file.and_then(|file| key_path(adapt, &file)),
        host_key: spec.host_key.map(|key| key.0),
        sudo_password: None,
        jump: spec.jump.map(|jump| read_jump(adapt, jump)),
    })
}

/// Refuses public keys only if there is no other key to try, since no login can succeed then.
fn read_keys(adapt: &mut Adapt<'_>, references: Option<OneOrMany<SecretRef>>, has_key_file: bool) -> Vec<Secret> {
    let references = references.unwrap_or_default().0;
    let keys: Vec<_> = references.iter().filter_map(|key| Some(adapt.secret(key)?.decoded())).collect();
    let is_public = |key: &&Secret| key.expose_text().is_ok_and(|text| PublicKey::from_openssh(text.trim()).is_ok());
    if !has_key_file && keys.iter().filter(is_public).count() == references.len() {
        for SecretRef { secret } in &references {
            let name = &secret.value;
            let suggestion = format!("run `orbiter secret set {name}` with the private key, the file without .pub");
            adapt.mistake(&secret.place, format!("the secret {name} holds a public key"), suggestion);
        }
    }
    keys
}

/// Strips the newline that `echo` adds. Any other would end the password, and sudo would take the rest for more tries.
fn read_password(adapt: &mut Adapt<'_>, reference: &SecretRef) -> Option<Secret> {
    let secret = adapt.secret(reference)?.decoded();
    let line = secret.expose().strip_suffix(b"\n").unwrap_or(secret.expose());
    if line.iter().any(|byte| b"\n\r\0".contains(byte)) {
        adapt.mistake(&reference.secret.place, "a password is one line of text", "set the secret again");
    }
    Some(Secret::new(line))
}

fn key_path(adapt: &mut Adapt<'_>, file: &At<String>) -> Option<PathBuf> {
    let path = match file.strip_prefix("~/") {
        Some(rest) => std::env::home_dir().map(|home| home.join(rest)),
        None => file.starts_with('/').then(|| PathBuf::from(&file.value)),
    };
    if path.is_none() {
        let suggestion = "start it with / or ~/, or keep the key in the repository as `key: {secret: NAME}`";
        adapt.mistake(&file.place, "this is not a full path on the bastion", suggestion);
    }
    path
}
