//! A host's own policy, which has the last word on every job.

use std::str::FromStr;

use covey_spec::{Exec, Program, RuleAction, Runner};
use minisign_verify::PublicKey;
use serde::{Deserialize, Serialize};

use crate::danger::{self, CommandText, MAX_SCRIPT_BYTES, RuleError, RuleMatch, RuleSet};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// The OS users that jobs may act as. Without the list, any user will do.
    run_as: Option<Vec<String>>,
    auth: Auth,
    pam: Option<Pam>,
    ldap: Option<Ldap>,
    /// Regular expressions for commands that are refused, even with `--allow-dangerous`.
    deny: Vec<String>,
    upgrade: Option<bool>,
    /// Public keys of minisign. If there are any, a new program needs a signature by one of them.
    upgrade_keys: Vec<String>,
    /// A signed program may be older than the running one. A supervisor is not told: it has no use
    /// for this, and may be of a version that refuses a policy with a key that it does not know.
    #[serde(skip_serializing)]
    downgrade: Option<bool>,
    /// Whether the host takes workloads. A supervisor is not told of this either.
    #[serde(skip_serializing)]
    workloads: Option<bool>,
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
    /// The DN to bind as, with `{user}` in place of the user's name.
    pub bind_dn: String,
    /// A file of the CAs to trust, in place of the system's.
    pub ca: Option<String>,
}

/// Why a policy's file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum PolicyError {
    #[error("{0}")]
    Syntax(String),
    #[error("it is empty; for no limits, write auth = \"fleet\" in it")]
    Empty,
    #[error(transparent)]
    Pattern(#[from] RuleError),
    #[error("{0:?} in upgrade_keys is not the last line of a minisign public key")]
    BadUpgradeKey(String),
    #[error("downgrade has no effect without upgrade_keys; remove it")]
    DowngradeWithoutKeys,
    #[error("auth = \"ldap\" needs an [ldap] table, with url and bind_dn")]
    NoLdapTable,
    #[error("it has a [pam] or [ldap] table that its auth does not use")]
    UnusedTable,
    #[error("ldap.url must be like ldaps://HOST:PORT, or ldap://HOST:PORT for StartTLS")]
    BadLdapUrl,
    #[error("ldap.bind_dn must hold {{user}}, as in uid={{user}},dc=example,dc=com")]
    BindDnWithoutUser,
}

/// Why a host's policy refuses a job.
#[derive(Debug, thiserror::Error)]
pub enum PolicyDenial {
    #[error("this host's policy allows jobs as {allowed}, and not as {user}")]
    User { user: String, allowed: String },
    #[error("this host's policy takes no workloads")]
    Workloads,
    #[error("this host's policy has upgrade = false")]
    UpgradeForbidden,
    #[error("this host's policy limits jobs, and has neither upgrade = true nor upgrade_keys")]
    UpgradeNotAllowed,
    #[error("this host's policy denies `{command}`, by {pattern:?}")]
    Command { command: String, pattern: String },
    #[error(
        "this host's policy has deny rules, which cannot be applied to what is typed at a terminal; use `covey exec`"
    )]
    Terminal,
    #[error("the script is over 1 MiB, too long for this host's policy to check")]
    ScriptTooLong,
    #[error(transparent)]
    Dangerous(RuleMatch),
    /// The rules that came with the job cannot be checked.
    #[error(transparent)]
    BadRule(#[from] RuleError),
}

impl FromStr for Policy {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Self, PolicyError> {
        let policy: Self =
            toml::from_str(text).map_err(|error| PolicyError::Syntax(error.to_string()))?;
        // A file that a failed copy has left empty must not open the host to everything.
        if text.trim().is_empty() {
            return Err(PolicyError::Empty);
        }
        for pattern in &policy.deny {
            danger::compile(pattern)?;
        }
        if let Some(key) =
            policy.upgrade_keys.iter().find(|key| PublicKey::from_base64(key).is_err())
        {
            return Err(PolicyError::BadUpgradeKey(key.clone()));
        }
        if policy.downgrade.is_some() && policy.upgrade_keys.is_empty() {
            return Err(PolicyError::DowngradeWithoutKeys);
        }
        match (policy.auth, &policy.pam, &policy.ldap) {
            (Auth::Ldap, None, Some(ldap)) => ldap.check()?,
            (Auth::Ldap, _, None) => return Err(PolicyError::NoLdapTable),
            (Auth::Pam, _, None) | (Auth::Fleet, None, None) => {}
            _ => return Err(PolicyError::UnusedTable),
        }
        Ok(policy)
    }
}

impl Ldap {
    fn check(&self) -> Result<(), PolicyError> {
        let server = self.url.strip_prefix("ldaps://").or(self.url.strip_prefix("ldap://"));
        if server
            .is_none_or(|server| covey_hosts::with_port(server.trim_end_matches('/'), 0).is_err())
        {
            return Err(PolicyError::BadLdapUrl);
        }
        // Without the user's name in the DN, one password would open every account.
        if !self.bind_dn.contains("{user}") {
            return Err(PolicyError::BindDnWithoutUser);
        }
        Ok(())
    }
}

impl Policy {
    pub fn needs_password(&self) -> bool {
        self.auth != Auth::Fleet
    }

    /// How passwords are checked, or `None` if jobs need no password.
    pub fn password_check(&self) -> Option<PasswordCheck> {
        match self.auth {
            Auth::Fleet => None,
            Auth::Pam => Some(PasswordCheck::Pam(
                self.pam.clone().unwrap_or(Pam { service: "covey".into() }),
            )),
            Auth::Ldap => self.ldap.clone().map(PasswordCheck::Ldap),
        }
    }

    pub fn check_user(&self, name: &str) -> Result<(), PolicyDenial> {
        match &self.run_as {
            Some(allowed) if !allowed.iter().any(|user| user == name) => {
                let allowed = if allowed.is_empty() { "no one".into() } else { allowed.join(", ") };
                Err(PolicyDenial::User { user: name.into(), allowed })
            }
            _ => Ok(()),
        }
    }

    /// A new program can waive all other limits, so a policy that limits users or asks for passwords must
    /// say that it allows upgrades.
    pub fn check_upgrade(&self) -> Result<(), PolicyDenial> {
        let is_open = !self.limits_users() && !self.needs_password();
        match self.upgrade {
            Some(false) => Err(PolicyDenial::UpgradeForbidden),
            None if !is_open && self.upgrade_keys.is_empty() => {
                Err(PolicyDenial::UpgradeNotAllowed)
            }
            _ => Ok(()),
        }
    }

    /// A workload has no password, so a host that asks for one must say that it takes them.
    pub fn check_workloads(&self) -> Result<(), PolicyDenial> {
        if self.workloads.unwrap_or(!self.needs_password()) {
            Ok(())
        } else {
            Err(PolicyDenial::Workloads)
        }
    }

    /// Checks a program against the host's `deny` patterns.
    pub fn check_program(&self, program: &Program) -> Result<(), PolicyDenial> {
        self.check_text(&CommandText::of(program, &[]))
    }

    fn check_text(&self, text: &CommandText) -> Result<(), PolicyDenial> {
        for pattern in &self.deny {
            if let Some(command) = text.find(&danger::compile(pattern)?) {
                return Err(PolicyDenial::Command { command, pattern: pattern.clone() });
            }
        }
        Ok(())
    }

    pub fn upgrade_keys(&self) -> Vec<PublicKey> {
        self.upgrade_keys.iter().flat_map(|key| PublicKey::from_base64(key)).collect()
    }

    pub fn allows_downgrade(&self) -> bool {
        self.downgrade == Some(true)
    }

    pub fn limits_users(&self) -> bool {
        self.run_as.is_some()
    }

    /// Checks a command against the host's `deny` patterns, and again against the fleet's rules. `script`
    /// is the start of the command's script, if it has one.
    pub fn check_command(&self, exec: &Exec, script: &[u8]) -> Result<(), PolicyDenial> {
        if exec.terminal.is_some() && !self.deny.is_empty() {
            return Err(PolicyDenial::Terminal);
        }
        let text = CommandText::of(&exec.program, script);
        self.check_text(&text)?;
        if let Program::Script(script, _) = &exec.program
            && matches!(script.runner, Runner::Interpreter { .. })
            && script.size_bytes > MAX_SCRIPT_BYTES as u64
            && !self.deny.is_empty()
        {
            return Err(PolicyDenial::ScriptTooLong);
        }
        let mut matches = RuleSet::new(&exec.rules)?.check(&text).into_iter();
        match matches.find(|found| found.action == RuleAction::Block) {
            Some(blocked) if !exec.allow_dangerous => Err(PolicyDenial::Dangerous(blocked)),
            _ => Ok(()),
        }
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
            terminal: None,
            stored_secrets: Default::default(),
            beside: None,
        };
        policy
            .parse::<Policy>()
            .unwrap()
            .check_command(&exec, &[])
            .err()
            .map(|denial| denial.to_string())
    }

    #[test]
    fn a_host_checks_the_rules_again_and_its_own_denial_cannot_be_waived() {
        let open = "auth = 'fleet'";
        let strict = "deny = ['^reboot']";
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
