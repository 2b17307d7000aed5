//! Checks `oidc`, and makes the settings of the API server and of kubectl for that company login.

use orbiter_engine::egress::CAS_FILE;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::At;
use orbiter_kube::Json;
use serde_json::{Value, json};
use url::Url;

use crate::kubeadm::digest::short_digest;
use crate::kubeadm::hardening::api_server;
use crate::kubeadm::settings::Settings;
use crate::kubeadm::spec::access::OidcSpec;

/// Goes before every user and group of the issuer, so that none of them can be one of Kubernetes' own.
pub const PREFIX: &str = "oidc:";
/// The API server's default is RS256 alone. These are all that it supports, and all are asymmetric.
const ALGORITHMS: &str = "RS256,RS384,RS512,ES256,ES384,ES512,PS256,PS384,PS512";
pub const DISCOVERY: &str = "/.well-known/openid-configuration";

impl OidcSpec {
    pub(super) fn check(&self, adapt: &mut Adapt<'_>, kubeadm: &At<Settings>) {
        let is_usable = |url: Url| {
            url.username().is_empty() && url.password().is_none() && url.query().is_none() && url.fragment().is_none()
        };
        let is_https =
            self.issuer.starts_with("https://") && !self.issuer.contains(|c: char| c.is_whitespace() || c.is_control());
        if !is_https || !self.issuer.parse().is_ok_and(is_usable) {
            let suggestion = "write one such as https://id.example.org, without a login or a query";
            adapt.mistake(&self.issuer.place, "the issuer is not a plain https URL", suggestion);
        } else if self.issuer.ends_with(DISCOVERY) {
            let suggestion = format!("remove {DISCOVERY}");
            adapt.mistake(&self.issuer.place, "this is the URL of the issuer's discovery document", suggestion);
        }
        let words = [&self.client_id].into_iter().chain(&self.username_claim).chain(&self.groups_claim);
        for word in words.chain(self.scopes.iter().flatten()).filter(|word| !is_plain(word)) {
            adapt.mistake(&word.place, format!("{:?} is not a name", word.value), "copy it from the issuer's settings");
        }
        let own = self.flags().map(|(name, _)| name);
        let given = kubeadm.get("apiServer").map(|it| it["extraArgs"].items()).unwrap_or_default();
        for flag in given.iter().map(|argument| argument["name"].text()) {
            if own.contains(&flag) || flag == "authentication-config" {
                let message = format!("the API server's flag {flag} cannot be combined with `oidc`");
                adapt.mistake(&kubeadm.place, message, "remove one of the two");
            }
        }
    }

    fn flags(&self) -> [(&'static str, &str); 7] {
        [
            ("oidc-issuer-url", self.issuer.as_str()),
            ("oidc-client-id", self.client_id.as_str()),
            ("oidc-username-claim", self.username_claim.as_ref().map_or("email", |claim| claim.as_str())),
            ("oidc-username-prefix", PREFIX),
            ("oidc-groups-claim", self.groups_claim.as_ref().map_or("groups", |claim| claim.as_str())),
            ("oidc-groups-prefix", PREFIX),
            ("oidc-signing-algs", ALGORITHMS),
        ]
    }

    /// The key of a claim that is left to its default, while kubeadm's `old` settings name another claim.
    pub fn dropped_claim(&self, old: &Settings) -> Option<&'static str> {
        let claims = [
            ("oidc.usernameClaim", "oidc-username-claim", &self.username_claim),
            ("oidc.groupsClaim", "oidc-groups-claim", &self.groups_claim),
        ];
        let changes = |flag: &str| {
            let was = api_server::flag(old, flag).and_then(Value::as_str);
            was.is_some_and(|was| !self.flags().iter().any(|(name, value)| *name == flag && *value == was))
        };
        claims.into_iter().find(|(_, flag, claim)| claim.is_none() && changes(flag)).map(|(key, ..)| key)
    }

    /// Adds the login to kubeadm's settings, with which it goes through a trial. `cas` are the orb's own.
    pub fn add_to(&self, kubeadm: &mut Settings, cas: Option<&str>) {
        let server = kubeadm.entry("apiServer").or_insert(Value::Null);
        let mut append = |key: &str, items: Vec<Value>| {
            let all = [server[key].items(), &items[..]].concat();
            server.put(&[key], all);
        };
        let named = |(name, value): (&str, &str)| json!({"name": name, "value": value});
        append("extraArgs", self.flags().map(named).into());
        if let Some(cas) = cas {
            // Go trusts this file beside the system's folder. The digest restarts the API server when the CAs change.
            let digest = short_digest(cas);
            append("extraEnvs", vec![named(("SSL_CERT_FILE", CAS_FILE)), named(("TRUSTED_CAS_DIGEST", &digest))]);
            let volume = json!({
                "name": "trusted-cas", "hostPath": CAS_FILE, "mountPath": CAS_FILE, "readOnly": true, "pathType": "File",
            });
            append("extraVolumes", vec![volume]);
        }
    }

    /// Logs in with kubelogin, the kubectl plugin `oidc-login`.
    pub fn kubeconfig_user(&self) -> Value {
        let listed = |scopes: &Vec<At<String>>| scopes.iter().map(|scope| scope.value.clone()).collect::<Vec<_>>();
        let scopes = self.scopes.as_ref().map_or_else(|| vec!["email".to_owned(), "groups".to_owned()], listed);
        let mut arguments = vec!["oidc-login".to_owned(), "get-token".to_owned()];
        arguments
            .extend([format!("--oidc-issuer-url={}", self.issuer), format!("--oidc-client-id={}", self.client_id)]);
        arguments.extend(scopes.iter().map(|scope| format!("--oidc-extra-scope={scope}")));
        json!({"exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "kubectl",
            "args": arguments,
            "interactiveMode": "IfAvailable",
        }})
    }
}

pub(super) fn is_plain(text: &str) -> bool {
    (1..=253).contains(&text.len()) && !text.contains(char::is_control) && text.trim() == text
}
