//! A command, as its hosts see it.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

use crate::{PathTemplate, Runner, TemplateError};

/// The limit on a command, its arguments and its variables together. Linux takes 128 KiB in one argument.
const MAX_TEXT_BYTES: usize = 100 << 10;
/// What a word adds to a message, at most.
const WORD_BYTES: usize = 4;
/// The kernel's least share is 1 ms in each period of 100 ms.
const MIN_MILLICPUS: u64 = 10;
const MIN_MEMORY_BYTES: u64 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exec {
    pub program: Program,
    /// The folder to start in, as a [`PathTemplate`].
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
    pub ok_codes: Vec<u8>,
    /// The job has input, which each host asks the master for.
    pub stdin: bool,
    pub limits: Limits,
    #[serde(rename = "share")]
    pub output_budget: OutputBudget,
    /// The fleet's own rules for dangerous commands, which each host checks again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<crate::Rule>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_dangerous: bool,
    /// The command runs on a terminal, and its stdout is that terminal's recording.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terminal: Option<Terminal>,
    /// The names of the submitter's stored secrets that it gets as variables.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub stored_secrets: BTreeSet<String>,
    /// The command runs beside this task: in its sandbox, under its limits and with its variables.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub beside: Option<InstanceTask>,
}

/// A task of one of a workload's instances.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceTask {
    pub instance: covey_types::JobId,
    /// Its place among the instance's tasks, in the order of their names.
    pub number: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terminal {
    /// The key of the one profile that may attach.
    pub client: covey_types::Key,
    pub size: WindowSize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

impl Default for WindowSize {
    fn default() -> Self {
        Self { rows: 24, columns: 80 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    /// Text for the run-as user's shell.
    Shell(String),
    Argv(Vec<String>),
    Script(Script, Vec<String>),
}

/// A program that each host fetches from the master.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Script {
    pub name: String,
    pub size_bytes: u64,
    pub blake3: ByteArray<32>,
    pub runner: Runner,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub millicpus: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub priority: CpuPriority,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Priority")]
pub enum CpuPriority {
    /// Compete with the host's services as an equal
    #[default]
    Production,
    /// Take only what they leave
    Batch,
}

/// How much of the master's memory and time one host's output and input may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputBudget {
    /// How much of the end of each stream the master keeps.
    pub tail_bytes: usize,
    /// The least time between two reports of output.
    pub report_every_ms: u64,
    /// The most script or input in one message.
    pub input_bytes: usize,
}

impl OutputBudget {
    pub const MAX_TAIL_BYTES: usize = 16 << 10;

    /// The budget in a job with this many hosts running at once. Until the floors are reached, all hosts' come to
    /// 32 MiB for each stream's tails, 50,000 reports a second and 64 MiB of input on its way.
    pub fn for_hosts(hosts: u32) -> Self {
        let hosts = hosts.max(1) as usize;
        Self {
            tail_bytes: ((32 << 20) / hosts).clamp(512, Self::MAX_TAIL_BYTES),
            report_every_ms: (hosts as u64 / 50).max(10),
            input_bytes: ((64 << 20) / hosts).clamp(4 << 10, 128 << 10),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExecError {
    #[error("the command is empty")]
    EmptyCommand,
    #[error("argv names no program")]
    EmptyArgv,
    #[error("{0:?} is not a file name")]
    ScriptName(String),
    #[error("a command or variable cannot hold a NUL")]
    Nul,
    #[error("the command and its variables are over 100 KiB; use a script")]
    TooLong,
    #[error("{0:?} is not a variable's name")]
    VariableName(String),
    #[error("there must be from 1 to 256 ok codes")]
    OkCodes,
    #[error("the limit on CPUs must be at least 0.01")]
    CpuLimitTooLow,
    #[error("the limit on memory must be at least 1MB; write it like 512MB")]
    MemoryLimitTooLow,
    #[error(transparent)]
    Cwd(#[from] TemplateError),
}

impl Exec {
    pub fn check(&self) -> Result<(), ExecError> {
        let words = match &self.program {
            Program::Shell(command) if command.trim().is_empty() => {
                return Err(ExecError::EmptyCommand);
            }
            Program::Argv(words) if words.first().is_none_or(String::is_empty) => {
                return Err(ExecError::EmptyArgv);
            }
            Program::Script(script, _) if !is_file_name(&script.name) => {
                return Err(ExecError::ScriptName(script.name.clone()));
            }
            Program::Shell(command) => std::slice::from_ref(command),
            Program::Argv(words) | Program::Script(_, words) => words,
        };
        let texts = || words.iter().chain(self.env.keys()).chain(self.env.values());
        if texts().any(|text| text.contains('\0')) {
            return Err(ExecError::Nul);
        }
        if texts().map(|text| text.len() + WORD_BYTES).sum::<usize>() > MAX_TEXT_BYTES {
            return Err(ExecError::TooLong);
        }
        if let Some(name) = self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            return Err(ExecError::VariableName(name.clone()));
        }
        if !(1..=256).contains(&self.ok_codes.len()) {
            return Err(ExecError::OkCodes);
        }
        if self.limits.millicpus.is_some_and(|millicpus| millicpus < MIN_MILLICPUS) {
            return Err(ExecError::CpuLimitTooLow);
        }
        if self.limits.memory_bytes.is_some_and(|bytes| bytes < MIN_MEMORY_BYTES) {
            return Err(ExecError::MemoryLimitTooLow);
        }
        if let Some(cwd) = &self.cwd {
            cwd.parse::<PathTemplate>()?;
        }
        Ok(())
    }
}

/// Whether a name can only name an entry of the folder that it is put in.
fn is_file_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\0']) && name.len() <= 1024
}
