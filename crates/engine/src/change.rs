//! What kinds tell admission: what a step disrupts, which change it carries, and what is wrong with a machine.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The name of the generated secret under which secret values are hashed.
pub(crate) const DIGEST_KEY: &str = "digest-key";

/// What a step does to the machine that it targets. A step counts as the last variant that one of its actions has.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Disruption {
    /// The step cannot take the machine or its login down, so it starts at once.
    #[default]
    None,
    /// The step starts what has stopped, or restores what is known to work. It starts at once, and others wait for it.
    Repair,
    /// The step restores the state from before a failed change. It is admitted like a repair.
    Undo,
    /// The machine stays in service, as with a sysctl, a key or a firewall rule. Maintenance windows do not apply.
    InPlace,
    /// Like `InPlace`, but for one machine of a pool at a time, whatever the budget. The load balancer needs that.
    Reload,
    /// The step creates a machine. It starts at once unless it carries a change, such as a new image.
    Create,
    /// The step rewrites the configuration that new members join with, so no control plane may change meanwhile.
    ClusterWide,
    /// The step adds the machine to etcd.
    AddEtcdMember,
    /// The step removes the etcd member of this name, which no longer serves. It runs on another member.
    RemoveEtcdMember(String),
    /// The step takes the machine, or a service on it, out of service for a while.
    Restart,
    /// Like `Restart`, for a reboot or an OS upgrade. A machine that is down gets no priority for it.
    Maintenance,
    /// The step takes the machine out of service for good.
    Remove,
}

/// A new value for one part of the tree. Machines that are to get the same value have equal changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    /// The part, as people name it: `/etc/sudoers.d/ops`, `the kubelet's settings`.
    pub subject: String,
    /// The digest of the subject and the new value. It is empty for a secret value until the digest key is generated.
    pub id: String,
    /// The id of the value that the machine has now. Going back to that value counts as a repair.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaces: Option<String>,
    /// Why the change cannot be undone, if it cannot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub irreversible: Option<String>,
    /// The latest `retryAfter` that has come for the change. The engine adds that of the machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<Timestamp>,
}

impl Change {
    /// `value` stands for the new value, and may be a digest of it.
    pub fn new(subject: impl Into<String>, value: impl AsRef<[u8]>) -> Self {
        let subject = subject.into();
        Self { id: id_of(&subject, value.as_ref()), subject, replaces: None, irreversible: None, retry_after: None }
    }

    /// `value` stands for the value that the machine has now, in the form that [`Self::new`] takes.
    pub fn replacing(self, value: impl AsRef<[u8]>) -> Self {
        Self { replaces: Some(id_of(&self.subject, value.as_ref())), ..self }
    }

    pub fn irreversible(self, why: impl Into<String>) -> Self {
        Self { irreversible: Some(why.into()), ..self }
    }
}

/// What the last step on a machine found out about the attempt that it was part of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StepOutcome {
    LoginConfirmed,
    LogSaved,
    Failed(ChangeFailed),
}

fn id_of(subject: &str, value: &[u8]) -> String {
    hex::encode(&Sha256::new().chain_update(subject).chain_update([0]).chain_update(value).finalize()[..8])
}

/// The error of a step whose change is at fault, such as a file that fails its check. The change is undone and is not
/// tried again. After any other error, the step is retried.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChangeFailed {
    /// The cause goes to the state branch, so it must quote no log.
    pub cause: String,
    /// See [`Problem::log`].
    pub log: Option<String>,
    /// The service that does not stay running, if that is the cause.
    pub service: Option<String>,
}

/// One way in which a machine does not do its job. A change is judged by the problems that appear with it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// Names what was checked, such as `kubelet`. It stays the same for as long as the problem does.
    pub check: String,
    /// A clause such as `the kubelet is not healthy`. It goes to the state branch, so it must quote no log.
    pub text: String,
    pub severity: Severity,
    /// An `sh` script that prints the last lines of the log that explains the problem.
    pub log: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The check has no result, or rests on other machines. A change is neither proven nor failed by it.
    Unknown,
    /// The check fails, and may yet pass. A change fails if the problem outlasts its deadline.
    Failing,
    /// The check will not pass by itself, as with a crash loop. A change fails at once.
    Fatal,
}

impl Problem {
    pub fn new(severity: Severity, check: impl Into<String>, text: impl Into<String>) -> Self {
        Self { check: check.into(), text: text.into(), severity, log: None }
    }

    pub fn with_log(self, script: impl Into<String>) -> Self {
        Self { log: Some(script.into()), ..self }
    }
}
