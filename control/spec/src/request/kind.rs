//! The list of the kinds of job, and what each kind must say about itself.

use std::fmt;

use covey_types::JobId;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::MapAccess;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    EndpointPath, ExecRequest, FlowRequest, JobRequest, JobTimeouts, PingRequest, PullRequest,
    PushRequest, RequestError, ShellRequest, UpgradeRequest, flat,
};
use crate::Pace;

/// The behaviour that differs by kind. [`JobRequest`]'s methods call these.
pub(super) trait KindRules {
    /// The job in words, much as its command line would have it.
    fn describe(&self) -> String;

    /// A field that most kinds share, that `request` sets, and that this kind does not take.
    fn inapplicable_field(&self, _request: &JobRequest) -> Option<&'static str> {
        None
    }

    /// Checks the kind's own fields, and how they go with the rest of `request`.
    fn check(&self, _request: &JobRequest) -> Result<(), RequestError> {
        Ok(())
    }

    /// Applies the kind's defaults and limits to the pace that the user gave.
    fn adjust_pace(&self, _pace: &mut Pace) {}

    fn default_lost_after_ms(&self) -> u64 {
        JobTimeouts::DEFAULT_LOST_AFTER_MS
    }

    /// The texts that may hold path macros.
    fn templates(&self) -> Vec<&String> {
        Vec::new()
    }

    /// Where a transfer's one endpoint that is not among its targets is.
    fn endpoint_path(&self) -> Option<EndpointPath<'_>> {
        None
    }

    /// Short notes for the audit log, on settings that the description leaves out.
    fn audited_settings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Notes for the audit log on what the job runs with, which may be long.
    fn audited_content(&self) -> Vec<String> {
        Vec::new()
    }

    /// Makes the fields those of a retry of the job `_earlier`.
    fn prepare_retry(&mut self, _earlier: JobId, _include_lost: bool) {}

    /// Resets the fields that say how the client was started, and not what it asks for.
    fn forget_client(&mut self) {}
}

/// Defines [`JobKind`] and [`JobAction`] from one list, so that the two cannot differ.
macro_rules! job_kinds {
    ($($kind:ident($request:ident),)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "snake_case")]
        pub enum JobKind {
            $($kind,)*
        }

        /// What a job does, with the fields that only its kind has.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(tag = "kind", rename_all = "snake_case")]
        pub enum JobAction {
            $($kind($request),)*
        }

        $(impl From<$request> for JobAction {
            fn from(request: $request) -> Self {
                Self::$kind(request)
            }
        })*

        impl JobKind {
            pub const ALL: &[Self] = &[$(Self::$kind,)*];

            /// The JSON names of the kind's own fields.
            pub(super) fn field_names(self) -> &'static [&'static str] {
                match self {
                    $(Self::$kind => flat::field_names::<$request>(),)*
                }
            }

            /// Reads the next value of `map` as this kind's field `name`.
            pub(super) fn read_field<'de, M: MapAccess<'de>>(
                self,
                name: &'static str,
                map: &mut M,
            ) -> Result<Value, M::Error> {
                match self {
                    $(Self::$kind => flat::read_field::<$request, M>(name, map),)*
                }
            }

            /// Makes an action of this kind from the kind's own fields of an object.
            pub(super) fn read_action(self, fields: &Value) -> serde_json::Result<JobAction> {
                match self {
                    $(Self::$kind => $request::deserialize(fields).map(JobAction::$kind),)*
                }
            }

            pub(super) fn fields_schema(self, generator: &mut SchemaGenerator) -> Schema {
                match self {
                    $(Self::$kind => $request::json_schema(generator),)*
                }
            }
        }

        impl JobAction {
            pub fn kind(&self) -> JobKind {
                match self {
                    $(Self::$kind(_) => JobKind::$kind,)*
                }
            }

            pub(super) fn rules(&self) -> &dyn KindRules {
                match self {
                    $(Self::$kind(request) => request,)*
                }
            }

            pub(super) fn rules_mut(&mut self) -> &mut dyn KindRules {
                match self {
                    $(Self::$kind(request) => request,)*
                }
            }
        }
    };
}

job_kinds! {
    Ping(PingRequest),
    Exec(ExecRequest),
    Push(PushRequest),
    Pull(PullRequest),
    Flow(FlowRequest),
    Upgrade(UpgradeRequest),
    Shell(ShellRequest),
}

impl Default for JobAction {
    fn default() -> Self {
        Self::Ping(PingRequest {})
    }
}

impl fmt::Display for JobKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
