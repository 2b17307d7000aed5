//! Decides what accounts need. An account that Orbiter logs in to, directly or to jump to other machines, never
//! loses what that login depends on.
//!
//! A key is rotated in two rounds: the new one is added, and the old one goes once a login has used another.

use std::collections::BTreeSet;

use orbiter_engine::model::DesiredUser;
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{Action, WaitKind, WaitReason};

use crate::observe::Account;
use crate::records::UserEntry;
use crate::ssh::SshLogin;

/// `Keys` holds the lines of authorized_keys. `Close` takes back all that its entry lists. `Track` changes only the
/// inventory. So does `UntrackLoginUser`, which replaces `Close` on an account that Orbiter logs in to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UserEdit {
    Create { shell: Option<String> },
    Reopen,
    Shell { shell: String, is_our_login: bool },
    Join(String),
    Leave(String),
    Sudo(bool),
    Keys { old: Vec<String>, new: Vec<String> },
    Close(UserEntry),
    UntrackLoginUser,
    Track,
}

/// An edit that is held back, because Orbiter could not log in afterwards.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case", prefix = "lockout-")]
pub enum Lockout {
    #[error(
        "the key that Orbiter logs in with is not among the `keys` of {0}, so it stays; put a listed key first in \
         `ssh.key`, or list this one"
    )]
    KeyInUse(String),
    #[error(
        "no key of {0} is removed, as Orbiter cannot tell which one it logs in with; log in with a key that has \
         no certificate"
    )]
    KeyUnknown(String),
    #[error("the authorized_keys of {0} cannot be read, and Orbiter logs in as that user; look at the file")]
    Unread(String),
    #[error("{0} keeps {1}, as Orbiter logs in as that user; put it back, or change `ssh.user` first")]
    Privilege(String, String),
}

impl WaitReason for Lockout {
    fn wait_kind(&self) -> WaitKind {
        WaitKind::Blocked
    }
}

#[derive(Default)]
pub struct UserOutcome {
    pub edits: Vec<UserEdit>,
    pub entry: UserEntry,
    pub lockouts: Vec<Lockout>,
}

pub struct UserPlan<'a> {
    pub name: &'a str,
    pub account: Option<&'a Account>,
    pub recorded: Option<&'a UserEntry>,
    pub login: &'a SshLogin,
    /// The logins with which the host serves as a jump host. They run no command, so they need no sudo.
    pub jumps: &'a [SshLogin],
}

impl UserPlan<'_> {
    fn logins(&self) -> impl Iterator<Item = &SshLogin> {
        self.jumps.iter().chain([self.login]).filter(|login| login.user == self.name)
    }

    fn is_our_login(&self) -> bool {
        self.logins().next().is_some()
    }

    fn runs_our_commands(&self) -> bool {
        self.login.user == self.name
    }

    /// The edit for a user who has left the tree.
    pub fn leave(&self, entry: &UserEntry) -> UserEdit {
        if self.is_our_login() { UserEdit::UntrackLoginUser } else { UserEdit::Close(entry.clone()) }
    }

    pub fn keep(&self, desired: &DesiredUser, tree_paths: BTreeSet<TreePath>) -> UserOutcome {
        let blank = Account { shell: desired.shell.clone().unwrap_or_default(), ..Account::default() };
        let account = self.account.unwrap_or(&blank);
        let recorded = self.recorded.cloned().unwrap_or_default();
        let entry = UserEntry { tree_paths, keys: desired.keys.is_some(), ..recorded };
        let mut outcome = UserOutcome { entry, ..UserOutcome::default() };
        outcome.entry.made |= self.account.is_none() || account.is_closed;
        if self.account.is_none() {
            outcome.edits.push(UserEdit::Create { shell: desired.shell.clone() });
        } else if account.is_closed {
            outcome.edits.push(UserEdit::Reopen);
        }
        self.shell(desired, account, &mut outcome);
        self.privileges(desired, account, &mut outcome);
        let had_keys = self.recorded.is_some_and(|entry| entry.keys);
        match &desired.keys {
            None if !had_keys => {}
            _ if account.is_unread && self.is_our_login() => {
                outcome.entry.keys = had_keys;
                outcome.lockouts.push(Lockout::Unread(self.name.to_owned()));
            }
            Some(keys) => {
                if !had_keys {
                    outcome.entry.original_keys.clone_from(&account.keys);
                }
                // A key that the tree has listed is the tree's to revoke, even if it was there before.
                outcome.entry.original_keys.retain(|line| !keys.keys().any(|key| holds(line, key)));
                let lines = keys.iter().map(|(key, comment)| format!("{key} {comment}").trim_end().to_owned());
                self.keys(lines.collect(), &Vec::from_iter(keys.keys()), account, &mut outcome);
            }
            // The earlier keys come back. The list stays on record until they are seen to be in place.
            None => {
                let mut restored = UserOutcome::default();
                self.keys(outcome.entry.original_keys.clone(), &[], account, &mut restored);
                restored.lockouts.retain(|lockout| !matches!(lockout, Lockout::KeyInUse(_)));
                outcome.entry.keys = !restored.edits.is_empty() || !restored.lockouts.is_empty();
                if !outcome.entry.keys {
                    outcome.entry.original_keys.clear();
                }
                outcome.edits.extend(restored.edits);
                outcome.lockouts.extend(restored.lockouts);
            }
        }
        if outcome.edits.is_empty() && self.recorded != Some(&outcome.entry) {
            outcome.edits.push(UserEdit::Track);
        }
        outcome
    }

    fn shell(&self, desired: &DesiredUser, account: &Account, UserOutcome { edits, entry, .. }: &mut UserOutcome) {
        let shell = desired.shell.clone().or_else(|| entry.original_shell.clone());
        match shell.filter(|shell| *shell != account.shell) {
            Some(shell) => {
                entry.original_shell.get_or_insert_with(|| account.shell.clone());
                edits.push(UserEdit::Shell { shell, is_our_login: self.runs_our_commands() });
            }
            None if desired.shell.is_none() => entry.original_shell = None,
            None => {}
        }
    }

    fn privileges(&self, desired: &DesiredUser, account: &Account, outcome: &mut UserOutcome) {
        let UserOutcome { edits, entry, lockouts } = outcome;
        let mut revoke = |what: String, edit: UserEdit| {
            // root needs no sudo, but sshd's AllowGroups holds for it too.
            let is_harmless = (self.name == "root" || !self.runs_our_commands()) && edit == UserEdit::Sudo(false);
            if self.is_our_login() && !is_harmless {
                lockouts.push(Lockout::Privilege(self.name.to_owned(), what));
            } else {
                edits.push(edit);
            }
        };
        // A group stays listed until the user is seen to have left it.
        entry.groups.retain(|group| account.groups.contains(group));
        for group in entry.groups.difference(&desired.groups) {
            revoke(format!("the group {group}"), UserEdit::Leave(group.clone()));
        }
        if account.sudo && !desired.sudo {
            revoke("`sudo: true`".to_owned(), UserEdit::Sudo(false));
        }
        if desired.sudo && !account.sudo {
            edits.push(UserEdit::Sudo(true));
        }
        for group in desired.groups.difference(&account.groups) {
            entry.groups.insert(group.clone());
            edits.push(UserEdit::Join(group.clone()));
        }
    }

    /// Makes `new` the lines of authorized_keys, together with any line that Orbiter's own login may depend on.
    /// `listed` are the keys that the tree lists. Their lines in `new` replace any other line with the same key.
    fn keys(&self, mut new: Vec<String>, listed: &[&String], account: &Account, outcome: &mut UserOutcome) {
        let old = &account.keys;
        let may_be_ours = |line: &&String| {
            let is_key = !line.trim().is_empty() && !line.trim_start().starts_with('#');
            // The bare key of an authority admits none of its certificates.
            let is_desired =
                new.contains(line) || (!line.contains("cert-authority") && listed.iter().any(|key| holds(line, key)));
            is_key && !is_desired && self.logins().any(|login| login.key.as_ref().is_none_or(|key| holds(line, key)))
        };
        let spared: Vec<_> = old.iter().filter(may_be_ours).cloned().collect();
        let is_held_back = !spared.is_empty();
        new.extend(spared);
        if new != *old || account.is_unread {
            outcome.edits.push(UserEdit::Keys { old: old.clone(), new });
        } else if is_held_back {
            let is_known = self.logins().all(|login| login.key.is_some());
            let reason = if is_known { Lockout::KeyInUse } else { Lockout::KeyUnknown };
            outcome.lockouts.push(reason(self.name.to_owned()));
        }
    }
}

/// Whether a line of authorized_keys has the key, which is `TYPE BASE64`. sshd also takes tabs between fields.
fn holds(line: &str, key: &str) -> bool {
    key.split(' ').nth(1).is_some_and(|blob| line.split_ascii_whitespace().any(|word| word == blob))
}

/// Only the user and root can read authorized_keys, so a plan shows no more of a line than its key's fingerprint.
fn fingerprint(line: &str) -> String {
    match line.replace('\t', " ").parse::<ssh_key::authorized_keys::Entry>() {
        Ok(entry) => format!("{}\n", entry.public_key().fingerprint(ssh_key::HashAlg::Sha256)),
        Err(_) => "(a line without a key)\n".to_owned(),
    }
}

impl UserEdit {
    pub fn action(&self, name: &str) -> Action {
        Action::safe(match self {
            Self::Create { .. } => format!("create the user {name}"),
            Self::Reopen => format!("reopen the account of {name}"),
            Self::Shell { shell, .. } => format!("give {name} the shell {shell}"),
            Self::Join(group) => format!("add {name} to the group {group}"),
            Self::Leave(group) => format!("take {name} out of the group {group}"),
            Self::Sudo(true) => format!("give {name} sudo"),
            Self::Sudo(false) => format!("take sudo from {name}"),
            Self::Keys { old, new } => {
                let text = |lines: &[String]| lines.iter().map(|line| fingerprint(line)).collect::<String>();
                return Action::safe(format!("set the keys of {name}")).with_diff(&text(old), &text(new));
            }
            Self::Close(entry) if entry.made => format!("close the account of {name}"),
            Self::Close(_) => format!("take back what {name} was given"),
            Self::UntrackLoginUser => format!("stop tracking {name}, who keeps the access that Orbiter's login needs"),
            Self::Track => format!("track the user {name}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The new lines and the lockouts of `ops`, who has the keys `old` and should have only the key B.
    fn rotate(old: &[&str], user: &str, key: Option<&str>) -> (Option<Vec<String>>, Vec<Lockout>) {
        let outcome = keep(&account("", old), None, login(user, key), &with_key_b());
        let new = outcome.edits.into_iter().find_map(|edit| match edit {
            UserEdit::Keys { new, .. } => Some(new),
            _ => None,
        });
        (new, outcome.lockouts)
    }

    fn lines(lines: &[&str]) -> Option<Vec<String>> {
        Some(lines.iter().map(ToString::to_string).collect())
    }

    fn account(shell: &str, keys: &[&str]) -> Account {
        Account { shell: shell.to_owned(), keys: lines(keys).unwrap(), ..Account::default() }
    }

    fn login(user: &str, key: Option<&str>) -> SshLogin {
        SshLogin { user: user.to_owned(), key: key.map(str::to_owned) }
    }

    fn with_key_b() -> DesiredUser {
        DesiredUser { keys: Some([("t B".to_owned(), String::new())].into()), ..DesiredUser::default() }
    }

    fn keep(account: &Account, recorded: Option<&UserEntry>, login: SshLogin, desired: &DesiredUser) -> UserOutcome {
        UserPlan { name: "ops", account: Some(account), recorded, login: &login, jumps: &[] }.keep(desired, [].into())
    }

    #[test]
    fn the_key_in_use_goes_only_after_a_login_with_another() {
        assert_eq!(rotate(&["no-pty t A me", "t C"], "ops", Some("t A")), (lines(&["t B", "no-pty t A me"]), vec![]));
        assert_eq!(rotate(&["t B", "t A"], "ops", Some("t A")), (None, vec![Lockout::KeyInUse("ops".into())]));
        assert_eq!(rotate(&["t B", "t A"], "ops", Some("t B")), (lines(&["t B"]), vec![]));
        assert_eq!(rotate(&["t A"], "root", Some("t A")), (lines(&["t B"]), vec![]));
    }

    #[test]
    fn keys_go_with_their_list_but_for_the_one_in_use() {
        let account = account("", &["t A", "t B"]);
        let entry = UserEntry { keys: true, ..UserEntry::default() };
        for (user, left) in [("root", vec![]), ("ops", vec!["t A".to_owned()])] {
            let outcome = keep(&account, Some(&entry), login(user, Some("t A")), &DesiredUser::default());
            assert_eq!(outcome.edits, [UserEdit::Keys { old: account.keys.clone(), new: left }]);
            assert!(outcome.entry.keys && outcome.lockouts.is_empty());
        }
    }

    #[test]
    fn the_earlier_keys_and_shell_come_back_but_for_a_key_that_the_tree_has_listed() {
        let (before, after) = (account("/bin/false", &["no-pty t A", "t B"]), account("/bin/bash", &["t B"]));
        let desired = DesiredUser { shell: Some(after.shell.clone()), ..with_key_b() };
        let entry = keep(&before, None, login("root", None), &desired).entry;
        let restored = [
            UserEdit::Shell { shell: before.shell.clone(), is_our_login: false },
            UserEdit::Keys { old: after.keys.clone(), new: lines(&["no-pty t A"]).unwrap() },
        ];
        assert_eq!(keep(&after, Some(&entry), login("root", None), &DesiredUser::default()).edits, restored);
    }

    #[test]
    fn the_key_in_use_stays_when_an_earlier_line_with_options_comes_back() {
        let entry = UserEntry { keys: true, original_keys: vec!["no-pty t A".to_owned()], ..UserEntry::default() };
        let account = account("", &["t B"]);
        let outcome = keep(&account, Some(&entry), login("ops", Some("t B")), &DesiredUser::default());
        let new = lines(&["no-pty t A", "t B"]).unwrap();
        assert_eq!(outcome.edits, [UserEdit::Keys { old: account.keys.clone(), new }]);
    }

    #[test]
    fn tabs_may_separate_the_fields_of_a_line() {
        assert_eq!(rotate(&["t\tA\tme"], "ops", Some("t A")), (lines(&["t B", "t\tA\tme"]), vec![]));
        let outcome = keep(&account("", &["t B\tme"]), None, login("root", None), &with_key_b());
        assert_eq!(outcome.entry.original_keys, [""; 0]);
        let shown =
            fingerprint("ssh-ed25519\tAAAAC3NzaC1lZDI1NTE5AAAAIN+02vATWcE4CzTLaJtuUh8kefSNKci3y8s69GHNNthR\tme");
        assert!(shown.starts_with("SHA256:"), "{shown}");
    }

    #[test]
    fn an_authority_stays_although_its_bare_key_is_listed() {
        let both = ["t B", "cert-authority t B"];
        assert_eq!(rotate(&both[1..], "ops", None), (lines(&both), vec![]));
        assert_eq!(rotate(&both, "ops", None), (None, vec![Lockout::KeyUnknown("ops".into())]));
    }

    #[test]
    fn root_keeps_its_groups_while_we_log_in_as_it() {
        let groups = BTreeSet::from(["ssh".to_owned()]);
        let account = Account { groups: groups.clone(), sudo: true, ..Account::default() };
        let (entry, login) = (UserEntry { groups, ..UserEntry::default() }, login("root", None));
        let user =
            UserPlan { name: "root", account: Some(&account), recorded: Some(&entry), login: &login, jumps: &[] };
        let outcome = user.keep(&DesiredUser::default(), [].into());
        assert_eq!(outcome.edits, [UserEdit::Sudo(false)]);
        assert_eq!(outcome.lockouts, [Lockout::Privilege("root".into(), "the group ssh".into())]);
    }

    #[test]
    fn a_jump_login_keeps_its_key_groups_and_account_but_not_sudo() {
        let groups = BTreeSet::from(["ssh".to_owned()]);
        let account = Account { groups: groups.clone(), sudo: true, ..account("", &["t A", "t B", "t C", "t D"]) };
        let entry = UserEntry { groups, ..UserEntry::default() };
        let (direct, jumps) = (login("root", Some("t C")), [login("ops", Some("t A")), login("other", Some("t D"))]);
        let user =
            UserPlan { name: "ops", account: Some(&account), recorded: Some(&entry), login: &direct, jumps: &jumps };
        let outcome = user.keep(&with_key_b(), [].into());
        let keys = UserEdit::Keys { old: account.keys.clone(), new: lines(&["t B", "t A"]).unwrap() };
        assert_eq!(outcome.edits, [UserEdit::Sudo(false), keys]);
        assert_eq!(outcome.lockouts, [Lockout::Privilege("ops".into(), "the group ssh".into())]);
        assert_eq!(user.leave(&entry), UserEdit::UntrackLoginUser);
    }

    #[test]
    fn no_key_goes_while_the_one_in_use_is_unknown() {
        assert_eq!(rotate(&["t A", "# note", "t C"], "ops", None), (lines(&["t B", "t A", "t C"]), vec![]));
        assert_eq!(rotate(&["t B", "t A"], "ops", None), (None, vec![Lockout::KeyUnknown("ops".into())]));
    }
}
