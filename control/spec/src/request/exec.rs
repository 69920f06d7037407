//! An exec: each host runs a command or a script.

use std::collections::{BTreeMap, BTreeSet};

use covey_types::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::kind::KindRules;
use super::{JobAction, JobRequest, RequestError, shorten};
use crate::{CpuPriority, Exec, ExecError, Limits, OutputBudget, Program, Script};

const MAX_CPUS: f64 = 1e6;
/// The variables that the agent sets for every command.
const RESERVED_VARIABLES: [&str; 4] = ["COVEY_HOST", "COVEY_IP", "COVEY_ZONE", "COVEY_JOB"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ExecRequest {
    /// Text for the OS user's shell. Give exactly one of `command`, `argv` and `script`.
    pub command: Option<String>,
    /// A program and its arguments, which no shell reads.
    pub argv: Option<Vec<String>>,
    /// A program that the master has stored, and sends to each host.
    pub script: Option<ScriptName>,
    /// The folder to start in.
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
    /// The names of the submitter's stored secrets, each of which the command gets as a variable.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub stored_secrets: BTreeSet<String>,
    /// The exit codes that count as `ok`. The default is 0 alone.
    pub ok_codes: Option<Vec<u8>>,
    /// The submitter will send input, and then its end.
    pub stdin: bool,
    /// An earlier job, whose input this one gets too.
    pub stdin_of: Option<JobId>,
    /// At most this many CPUs' worth of time.
    pub cpus: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub priority: Option<CpuPriority>,
    /// The command runs even if a rule for dangerous commands blocks it.
    pub allow_dangerous: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScriptName {
    /// The id that `POST /v1/scripts` gave.
    pub id: String,
    /// The file's name on each host. Its extension may choose the interpreter.
    pub name: String,
    #[serde(default)]
    pub args: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExecRequestError {
    #[error("an exec needs exactly one of command, argv and script")]
    NotOneProgram,
    #[error("{0:?} is not a script's id")]
    ScriptId(String),
    #[error("the limit on CPUs (cpus) must be from 0.01 to a million")]
    Cpus,
    #[error("{0} is given both as a variable and as a secret")]
    VariableAndSecret(String),
    #[error("the secret {0} is given both from a file and from the store")]
    StoredAndSealed(String),
    #[error("{0} is set by Covey, and cannot be given")]
    ReservedVariable(&'static str),
    #[error("give stdin or stdin_of, not both")]
    TwoInputs,
    #[error(transparent)]
    Spec(#[from] ExecError),
}

impl ScriptName {
    /// The hash of the script's content, under which the master stores it.
    pub fn hash(&self) -> Result<blake3::Hash, ExecRequestError> {
        blake3::Hash::from_hex(&self.id).map_err(|_| ExecRequestError::ScriptId(self.id.clone()))
    }
}

impl ExecRequest {
    pub fn has_input(&self) -> bool {
        self.stdin || self.stdin_of.is_some()
    }

    /// What hosts receive, still without the fleet's rules for dangerous commands. `stored_script` is the
    /// one that `self.script` names, and `at_once` is the most hosts that can be running together.
    pub fn to_exec(
        &self,
        stored_script: Option<Script>,
        at_once: u32,
    ) -> Result<Exec, ExecRequestError> {
        let program = match (&self.command, &self.argv, &self.script, stored_script) {
            (Some(command), None, None, _) => Program::Shell(command.clone()),
            (None, Some(argv), None, _) => Program::Argv(argv.clone()),
            (None, None, Some(name), Some(script)) => Program::Script(script, name.args.clone()),
            _ => return Err(ExecRequestError::NotOneProgram),
        };
        let exec = Exec {
            program,
            cwd: self.cwd.clone(),
            env: self.env.clone(),
            ok_codes: self.ok_codes.clone().unwrap_or(vec![0]),
            stdin: self.has_input(),
            limits: Limits {
                millicpus: self.cpus.map(|cpus| (cpus * 1000.0).round() as u64),
                memory_bytes: self.memory_bytes,
                priority: self.priority.unwrap_or_default(),
            },
            output_budget: OutputBudget::for_hosts(at_once),
            rules: Vec::new(),
            allow_dangerous: self.allow_dangerous,
            terminal: None,
            stored_secrets: self.stored_secrets.clone(),
            beside: None,
        };
        exec.check()?;
        Ok(exec)
    }
}

impl JobRequest {
    pub fn as_exec(&self) -> Option<&ExecRequest> {
        match &self.action {
            JobAction::Exec(exec) => Some(exec),
            _ => None,
        }
    }

    pub fn as_exec_mut(&mut self) -> Option<&mut ExecRequest> {
        match &mut self.action {
            JobAction::Exec(exec) => Some(exec),
            _ => None,
        }
    }
}

impl KindRules for ExecRequest {
    fn describe(&self) -> String {
        match (&self.script, &self.argv) {
            (Some(script), _) => format!("exec --script {} {}", script.name, script.args.join(" ")),
            (None, Some(argv)) => format!("exec --argv {}", argv.join(" ")),
            (None, None) => format!("exec {}", self.command.as_deref().unwrap_or_default()),
        }
    }

    fn check(&self, request: &JobRequest) -> Result<(), RequestError> {
        let programs = [self.command.is_some(), self.argv.is_some(), self.script.is_some()];
        if programs.into_iter().filter(|&is_given| is_given).count() != 1 {
            return Err(ExecRequestError::NotOneProgram.into());
        }
        if self.cpus.is_some_and(|cpus| !(0.01..=MAX_CPUS).contains(&cpus)) {
            return Err(ExecRequestError::Cpus.into());
        }
        let mut sealed = request.sealed.clone().unwrap_or_default();
        if let Some(name) = sealed.secrets.intersection(&self.stored_secrets).next() {
            return Err(ExecRequestError::StoredAndSealed(name.clone()).into());
        }
        sealed.secrets.extend(self.stored_secrets.iter().cloned());
        sealed.check()?;
        if let Some(name) = sealed.secrets.iter().find(|&name| self.env.contains_key(name)) {
            return Err(ExecRequestError::VariableAndSecret(name.clone()).into());
        }
        for name in RESERVED_VARIABLES {
            if self.env.contains_key(name) || sealed.secrets.contains(name) {
                return Err(ExecRequestError::ReservedVariable(name).into());
            }
        }
        if self.stdin && self.stdin_of.is_some() {
            return Err(ExecRequestError::TwoInputs.into());
        }
        Ok(())
    }

    fn templates(&self) -> Vec<&String> {
        self.cwd.iter().collect()
    }

    fn audited_settings(&self) -> Vec<String> {
        let mut notes = Vec::from_iter(self.cwd.iter().map(|cwd| format!("in {}", shorten(cwd))));
        notes.extend(
            self.stored_secrets.iter().map(|name| format!("with the stored secret {name}")),
        );
        if self.has_input() {
            notes.push("with input".into());
        }
        if self.allow_dangerous {
            notes.push("with --allow-dangerous".into());
        }
        notes
    }

    fn audited_content(&self) -> Vec<String> {
        let script_hash = self.script.iter().flat_map(ScriptName::hash);
        let mut notes = Vec::from_iter(script_hash.map(|hash| format!("script {hash}")));
        if !self.env.is_empty() {
            let variables = self.env.iter().map(|(name, value)| format!("{name}={value}"));
            notes.push(format!("with {}", shorten(&Vec::from_iter(variables).join(" "))));
        }
        notes
    }

    fn prepare_retry(&mut self, earlier: JobId, _include_lost: bool) {
        self.stdin_of = self.has_input().then_some(earlier);
        self.stdin = false;
    }

    fn forget_client(&mut self) {
        self.stdin = false;
    }
}
