//! A shell: one host runs a command on a terminal, which the submitter attaches to.

use std::collections::BTreeMap;

use covey_types::Key;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::kind::KindRules;
use super::{ExecRequest, ExecRequestError, JobAction, JobRequest, RequestError};
use crate::{Exec, Terminal, WindowSize};

const LOGIN_SHELL: &str = r#"exec "$SHELL" -l"#;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ShellRequest {
    /// Text for the OS user's shell. The default is a login shell.
    pub command: Option<String>,
    pub env: BTreeMap<String, String>,
    /// The terminal's first size. The default is 24 rows of 80 columns.
    pub window: Option<WindowSize>,
    /// The command runs even if a rule for dangerous commands blocks it.
    pub allow_dangerous: bool,
    /// In place of hosts, a workload's instance to enter, like `web/0`. With several tasks, like `web/0/server`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
}

impl ShellRequest {
    /// What the host receives, still without the fleet's rules for dangerous commands.
    pub fn to_exec(&self, client: Key) -> Result<Exec, ExecRequestError> {
        let terminal = Terminal { client, size: self.window.unwrap_or_default() };
        Ok(Exec { terminal: Some(terminal), ..self.as_exec().to_exec(None, 1)? })
    }

    fn as_exec(&self) -> ExecRequest {
        ExecRequest {
            command: Some(self.command.as_deref().unwrap_or(LOGIN_SHELL).into()),
            env: self.env.clone(),
            allow_dangerous: self.allow_dangerous,
            ..ExecRequest::default()
        }
    }
}

impl JobRequest {
    pub fn instance_to_enter(&self) -> Option<&str> {
        match &self.action {
            JobAction::Shell(shell) => shell.instance.as_deref(),
            _ => None,
        }
    }
}

impl KindRules for ShellRequest {
    fn describe(&self) -> String {
        let words = [Some("shell"), self.instance.as_deref(), self.command.as_deref()];
        Vec::from_iter(words.into_iter().flatten()).join(" ")
    }

    /// Nothing would mask a secret in the recording.
    fn inapplicable_field(&self, request: &JobRequest) -> Option<&'static str> {
        request.secret_field()
    }

    fn check(&self, request: &JobRequest) -> Result<(), RequestError> {
        self.as_exec().check(request)
    }

    fn audited_settings(&self) -> Vec<String> {
        self.as_exec().audited_settings()
    }

    fn audited_content(&self) -> Vec<String> {
        self.as_exec().audited_content()
    }

    fn forget_client(&mut self) {
        self.window = None;
    }
}
