//! A host's own policy, which has the last word on every job.

use std::str::FromStr;

use covey_spec::{Exec, Program, RuleAction, Runner};
use minisign_verify::PublicKey;
use serde::{Deserialize, Serialize};

use crate::danger::{self, CommandText, MAX_SCRIPT_BYTES, RuleSet};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Any, if absent.
    run_as: Option<Vec<String>>,
    auth: Auth,
    pam: Option<Pam>,
    ldap: Option<Ldap>,
    deny: Vec<String>,
    upgrade: Option<bool>,
    /// Those of minisign. With any, a new program needs the signature of one.
    upgrade_keys: Vec<String>,
    /// A signed program may be older than the running one. A supervisor is not told: it has no use
    /// for this, and may be of a version that refuses a policy with a key that it does not know.
    #[serde(skip_serializing)]
    downgrade: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Auth {
    /// The master's grant is enough.
    #[default]
    Fleet,
    Pam,
    Ldap,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PasswordCheck {
    Pam(Pam),
    Ldap(Ldap),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pam {
    pub service: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ldap {
    pub url: String,
    /// With `{user}` in it.
    pub bind_dn: String,
    /// A file of the CAs to trust, in place of the system's.
    pub ca: Option<String>,
}

impl FromStr for Policy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let policy: Self = toml::from_str(text).map_err(|error| error.to_string())?;
        // A file that a failed copy has left empty must not open the host to everything.
        if text.trim().is_empty() {
            return Err("it is empty; for no limits, write auth = \"fleet\" in it".into());
        }
        policy.deny.iter().try_for_each(|pattern| danger::compile(pattern).map(drop))?;
        if let Some(key) = policy.upgrade_keys.iter().find(|it| PublicKey::from_base64(it).is_err())
        {
            return Err(format!(
                "{key:?} in upgrade_keys is not the last line of a minisign public key"
            ));
        }
        if policy.downgrade.is_some() && policy.upgrade_keys.is_empty() {
            return Err("downgrade has no effect without upgrade_keys; remove it".into());
        }
        match (policy.auth, &policy.pam, &policy.ldap) {
            (Auth::Ldap, None, Some(ldap)) => ldap.check()?,
            (Auth::Ldap, _, None) => {
                return Err("auth = \"ldap\" needs an [ldap] table, with url and bind_dn".into());
            }
            (Auth::Pam, _, None) | (Auth::Fleet, None, None) => {}
            _ => return Err("it has a [pam] or [ldap] table that its auth does not use".into()),
        }
        Ok(policy)
    }
}

impl Ldap {
    fn check(&self) -> Result<(), String> {
        let server = self.url.strip_prefix("ldaps://").or(self.url.strip_prefix("ldap://"));
        if server.is_none_or(|it| covey_hosts::with_port(it.trim_end_matches('/'), 0).is_err()) {
            return Err(
                "ldap.url must be like ldaps://HOST:PORT, or ldap://HOST:PORT for StartTLS".into(),
            );
        }
        // Without it, one password would open every account.
        let names_user = self.bind_dn.contains("{user}");
        names_user
            .then_some(())
            .ok_or("ldap.bind_dn must hold {user}, as in uid={user},dc=example,dc=com".into())
    }
}

impl Policy {
    /// `None` if jobs need no password.
    pub fn password_check(&self) -> Option<PasswordCheck> {
        match self.auth {
            Auth::Fleet => None,
            Auth::Pam => Some(PasswordCheck::Pam(
                self.pam.clone().unwrap_or(Pam { service: "covey".into() }),
            )),
            Auth::Ldap => self.ldap.clone().map(PasswordCheck::Ldap),
        }
    }

    pub fn check_user(&self, name: &str) -> Result<(), String> {
        match &self.run_as {
            Some(allowed) if !allowed.iter().any(|it| it == name) => {
                let others = if allowed.is_empty() { "no one".into() } else { allowed.join(", ") };
                Err(format!("this host's policy allows jobs as {others}, and not as {name}"))
            }
            _ => Ok(()),
        }
    }

    /// A new program can waive all else, so a policy with any boundary must say that it allows one.
    pub fn check_upgrade(&self) -> Result<(), String> {
        let is_open = self.run_as.is_none() && self.auth == Auth::Fleet;
        match self.upgrade {
            Some(false) => Err("this host's policy has upgrade = false".into()),
            None if !is_open && self.upgrade_keys.is_empty() => Err(
                "this host's policy limits jobs, and has neither upgrade = true nor upgrade_keys"
                    .into(),
            ),
            _ => Ok(()),
        }
    }

    pub fn upgrade_keys(&self) -> Vec<PublicKey> {
        self.upgrade_keys.iter().flat_map(|it| PublicKey::from_base64(it)).collect()
    }

    pub fn allows_downgrade(&self) -> bool {
        self.downgrade == Some(true)
    }

    pub fn limits_users(&self) -> bool {
        self.run_as.is_some()
    }

    /// Also checks the fleet's rules again. `script` is the start of the job's, if it has one.
    pub fn check_command(&self, exec: &Exec, script: &[u8]) -> Result<(), String> {
        let suspect = CommandText::of(&exec.program, script);
        for pattern in &self.deny {
            if let Some(command) = suspect.find(&danger::compile(pattern)?) {
                return Err(format!("this host's policy denies `{command}`, by {pattern:?}"));
            }
        }
        if let Program::Script(script, _) = &exec.program
            && matches!(script.runner, Runner::Interpreter { .. })
            && script.size_bytes > MAX_SCRIPT_BYTES as u64
            && !self.deny.is_empty()
        {
            return Err("the script is over 1 MiB, too long for this host's policy to check".into());
        }
        let mut findings = RuleSet::new(&exec.rules)?.check(&suspect).into_iter();
        let blocked = findings.find(|it| it.action == RuleAction::Block && !exec.allow_dangerous);
        blocked.map_or(Ok(()), |finding| Err(finding.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use covey_spec::OutputBudget;

    use super::*;

    fn check(policy: &str, command: &str, allow_dangerous: bool) -> Option<String> {
        let exec = Exec {
            program: Program::Shell(command.into()),
            cwd: None,
            env: Default::default(),
            ok_codes: vec![0],
            stdin: false,
            limits: Default::default(),
            output_budget: OutputBudget::for_hosts(1),
            rules: Vec::new(),
            allow_dangerous,
        };
        policy.parse::<Policy>().unwrap().check_command(&exec, &[]).err()
    }

    #[test]
    fn a_host_checks_the_rules_again_and_its_own_denial_cannot_be_waived() {
        let (open, strict) = ("auth = 'fleet'", "deny = ['^reboot']");
        assert_eq!(
            check(open, "reboot", false).unwrap(),
            "`reboot` matches the rule reboot for dangerous commands"
        );
        assert_eq!(
            [check(open, "reboot", true), check(strict, "last reboot", false)],
            [None, None]
        );
        assert_eq!(
            check(strict, "sudo /sbin/reboot", true).unwrap(),
            "this host's policy denies `reboot`, by \"^reboot\""
        );
    }

    #[test]
    fn a_policy_that_cannot_be_kept_is_refused() {
        let ldap =
            |auth, url, dn| format!("auth = '{auth}'\n[ldap]\nurl = '{url}'\nbind_dn = '{dn}'");
        assert!(
            ldap("ldap", "ldaps://a", "uid={user}")
                .parse::<Policy>()
                .unwrap()
                .password_check()
                .is_some()
        );
        let [unused, hostless, shared] = [
            ldap("fleet", "ldaps://a", "uid={user}"),
            ldap("ldap", "ldaps://", "uid={user}"),
            ldap("ldap", "ldaps://a", "uid=a"),
        ];
        for text in [
            "",
            "auth = 'ldap'",
            &unused,
            &hostless,
            &shared,
            "runas = ['a']",
            "run_as = 'a'",
            "deny = ['(']",
            "auth = 'none'",
            "downgrade = false",
        ] {
            assert!(text.parse::<Policy>().is_err(), "{text}");
        }
    }
}
