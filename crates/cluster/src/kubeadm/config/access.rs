//! The lines of `access`, once they are checked.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::names::Name;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany};

use super::oidc::is_plain;
use crate::kubeadm::spec::Spec;
use crate::kubeadm::spec::access::OidcSpec;

/// The namespace of the people's ServiceAccounts.
pub const NAMESPACE: &str = "orbiter-access";
/// A key of `access` that starts with this names a group of the OIDC issuer.
pub const GROUP: &str = "group:";

#[derive(Default)]
pub struct AccessConfig {
    /// By the person's name, or `group:NAME`.
    pub grants: BTreeMap<String, Grant>,
    pub oidc: Option<OidcSpec>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub role: String,
    pub scope: GrantScope,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GrantScope {
    /// The line has no `namespaces`, which means the whole cluster unless it had some before.
    Unstated,
    WholeCluster,
    Namespaces(BTreeSet<String>),
}

impl AccessConfig {
    pub fn adapt(adapt: &mut Adapt<'_>, spec: &Spec) -> Self {
        let mut grants = BTreeMap::new();
        for (subject, line) in &spec.access {
            check_subject(adapt, subject, spec.oidc.is_some());
            if !is_plain(&line.role) || line.role.contains(['/', '%', ' ']) || line.role.starts_with('.') {
                let message = format!("{:?} is not the name of a ClusterRole", line.role.value);
                adapt.mistake(&line.role.place, message, "write view, edit, admin, cluster-admin or another");
            }
            let scope = line.namespaces.as_ref().map_or(GrantScope::Unstated, |listed| scope(adapt, listed));
            grants.insert(subject.value.clone(), Grant { role: line.role.value.clone(), scope });
        }
        if let Some(oidc) = &spec.oidc {
            oidc.check(adapt, &spec.kubeadm);
        }
        Self { grants, oidc: spec.oidc.clone() }
    }

    /// The subjects whose role holds only in some namespaces.
    pub fn limited(&self) -> BTreeSet<String> {
        let limited = self.grants.iter().filter(|(_, grant)| matches!(grant.scope, GrantScope::Namespaces(_)));
        limited.map(|(subject, _)| subject.clone()).collect()
    }

    /// Whether the subject's line has no `namespaces`.
    pub fn is_unscoped(&self, subject: &str) -> bool {
        self.grants.get(subject).is_some_and(|grant| grant.scope == GrantScope::Unstated)
    }
}

fn check_subject(adapt: &mut Adapt<'_>, subject: &At<String>, has_oidc: bool) {
    let (text, place) = (&subject.value, &subject.place);
    match text.strip_prefix(GROUP) {
        Some(group) if !is_plain(group) => {
            adapt.mistake(place, format!("{text:?} names no group"), "write group:NAME, as the issuer spells it")
        }
        Some(_) if !has_oidc && adapt.is_whole() => {
            adapt.mistake(place, "groups come from a company login, and there is none", "set `oidc`, or list people")
        }
        None if text.parse::<Name>().is_err() => {
            let rule = "use up to 63 lower-case letters, digits, `-` and `.`, or write group:NAME";
            adapt.mistake(place, format!("{text:?} is not a valid name for a person"), rule)
        }
        _ => {}
    }
}

fn scope(adapt: &mut Adapt<'_>, listed: &At<OneOrMany<At<String>>>) -> GrantScope {
    if matches!(&listed.0[..], [only] if only.value == "*") {
        return GrantScope::WholeCluster;
    }
    if listed.0.is_empty() && adapt.is_whole() {
        let suggestion = "list a namespace, write \"*\" for the whole cluster, or delete the whole line";
        adapt.mistake(&listed.place, "an empty list gives access to nothing", suggestion);
    }
    for name in &listed.0 {
        if name.value == NAMESPACE {
            adapt.mistake(&name.place, "a role in this namespace could act as anyone in `access`", "remove it");
        } else if name.parse::<Name>().is_err() || name.contains('.') {
            let message = format!("{:?} is not the name of a namespace", name.value);
            adapt.mistake(&name.place, message, "list each by its name, or write only \"*\"");
        }
    }
    GrantScope::Namespaces(listed.0.iter().map(|name| name.value.clone()).collect())
}
