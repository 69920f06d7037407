//! Applies the fleet's rules for dangerous commands to a job's command or script.

use covey_access::danger::{CommandText, MAX_SCRIPT_BYTES};
use covey_report::ProblemCode;
use covey_spec::{Operation, Program, RuleAction};

use super::JobEnv;
use crate::error::ApiError;
use crate::store::read_file;

/// Returns the warnings of the rules that match and do not block.
pub(super) fn check_dangers(env: &JobEnv, operation: &Operation) -> Result<Vec<String>, ApiError> {
    let Some(exec) = operation.command() else { return Ok(Vec::new()) };
    let script = match &exec.program {
        Program::Script(script, _) => {
            read_file(&*env.cx.store, (*script.blake3).into(), 0, MAX_SCRIPT_BYTES)?
        }
        Program::Shell(_) | Program::Argv(_) => Vec::new(),
    };
    check_program(env, &exec.program, &script, exec.allow_dangerous)
}

/// Like [`check_dangers`]. `script` is the start of the program's script, if it has one.
pub(crate) fn check_program(
    env: &JobEnv,
    program: &Program,
    script: &[u8],
    allow_dangerous: bool,
) -> Result<Vec<String>, ApiError> {
    let matches = env.access.rules.dangerous().check(&CommandText::of(program, script));
    match matches.iter().find(|it| it.action == RuleAction::Block && !allow_dangerous) {
        Some(blocked) => Err(ApiError::new(
            ProblemCode::DangerousCommand,
            format!("{blocked}; if it is meant, give --allow-dangerous"),
        )),
        None => Ok(matches.iter().map(ToString::to_string).collect()),
    }
}
