//! A job as a driver gets it: checked, and with this host's values in its paths.

use covey_spec::{Exec, JobSecrets, JobSpec, PathTemplate, PathVariables, TemplateError};
use covey_wire::CheckedJob;

use crate::admission::Admitted;
use crate::context::Context;

/// All that a driver needs to start an operation of the kind `T`.
#[derive(Debug)]
pub struct Prepared<T> {
    pub spec: CheckedJob,
    /// The spec's operation, with the paths that belong to this host expanded. Use this one.
    pub operation: T,
    pub secrets: JobSecrets,
    /// The fleet's epoch, by which transfers order their commits.
    pub epoch: u64,
}

impl<T> Prepared<T> {
    pub(super) fn new(cx: &Context, admitted: Admitted, operation: T) -> Box<Self> {
        let Admitted { spec, secrets, .. } = admitted;
        Box::new(Self { spec, operation, secrets, epoch: cx.journal.epoch() })
    }
}

/// Puts this host's values in place of a path's macros.
pub(super) fn expand_path(
    cx: &Context,
    spec: &JobSpec,
    path: &str,
) -> Result<String, TemplateError> {
    let variables = PathVariables {
        host: &cx.config.name,
        ip: cx.session.ip(),
        zone: cx.session.zone(),
        job: spec.outermost_id(),
        // All steps of a flow get the same date.
        created: spec.flow.map_or(spec.created_at, |flow| flow.created()),
        utc_offset_seconds: spec.utc_offset_seconds,
    };
    path.parse::<PathTemplate>()?.expand(variables)
}

/// Sets the variables that tell a command where, and for which job, it runs.
pub(super) fn add_variables(
    cx: &Context,
    Admitted { spec, labels, .. }: &Admitted,
    exec: &mut Exec,
) {
    for (key, value) in labels {
        let name = format!("COVEY_LABEL_{}", key.to_ascii_uppercase().replace(['-', '.'], "_"));
        exec.env.entry(name).or_insert_with(|| value.clone());
    }
    let variables = [
        ("COVEY_HOST", cx.config.name.clone()),
        ("COVEY_IP", cx.session.ip().into()),
        ("COVEY_ZONE", cx.session.zone().into()),
        ("COVEY_JOB", spec.outermost_id().to_string()),
    ];
    exec.env.extend(variables.map(|(name, value)| (name.into(), value)));
}
